"""An operator's result as arrays by name, whether it is one array, a tuple of them or an `MXArray`."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cubesim.formats.arrays import format_of
from cubesim.formats.catalog import Format
from cubesim.formats.convert import cast, widen
from cubesim.formats.mx import MXArray
from cubesim.ops.plan import Call
from cubesim.ops.products import of_result

SINGLE = "output"
MX_FIELDS = ("elements", "scales")
MX_VALUES = "values"


class Part(NamedTuple):
    """One array of a result."""

    name: str
    position: int | None  # in a tuple
    field: str | None  # of an MXArray
    shape: tuple[int, ...]
    format: Format

    def entry(self, result: Any) -> Any:
        """The array or `MXArray` that has this part."""
        return result[self.position] if self.position is not None and isinstance(result, tuple | list) else result

    def of(self, result: Any) -> Any:
        """This part of a result, in which an `MXArray` may also be a pair of elements and scales."""
        result = self.entry(result)
        if self.field is None or result is None:
            return result
        if isinstance(result, tuple | list):
            return result[MX_FIELDS.index(self.field)]
        return result.dequantize("float32") if self.field == MX_VALUES else getattr(result, self.field)

    def call(self, whole: Call) -> Call:
        """A call that gives this part alone."""

        def reference() -> Any:
            exact = self.entry(whole.reference())
            if self.field not in MX_FIELDS:
                return exact
            quantized = self.entry(whole.run())
            return exact / scale_of_each(quantized) if self.field == "elements" else widen(quantized.scales)

        plan = replace(whole.plan, shape=self.shape, format=self.format, output_steps=())
        roles = replace(whole.roles, outputs=(), axes=whole.roles.axes if self.shape == whole.plan.shape else ())
        products = None
        if whole.products and self.position is not None and self.field is None:
            products = partial(of_result, whole.products, self.position)
        return whole._replace(
            plan=plan,
            run=lambda: self.of(whole.run()),
            reference=reference,
            accumulators=None,
            accumulators_as=None,
            roles=roles,
            products=products,
        )


def parts_of(result: Any, names: tuple[str, ...], mx_fields: tuple[str, ...]) -> list[Part]:
    """The arrays in a result. `names` are those of a tuple's entries; `mx_fields` says how to take an `MXArray`."""
    entries: list[tuple[str, int | None, Any]] = [(SINGLE, None, result)]
    if isinstance(result, tuple):
        numbered = tuple(f"{SINGLE} {index}" for index in range(len(result)))
        names = names if len(names) == len(result) else getattr(result, "_fields", numbered)
        entries = [(names[index], index, x) for index, x in enumerate(result) if x is not None]
    parts = []
    for name, position, x in entries:
        if not isinstance(x, MXArray):
            parts.append(Part(name, position, None, x.shape, format_of(x, name)))
            continue
        for field in mx_fields:
            array = x.dequantize("float32") if field == MX_VALUES else getattr(x, field)
            title = name if field == MX_VALUES else field if position is None else f"{name} {field}"
            parts.append(Part(title, position, field, array.shape, format_of(array, title)))
    return parts


def scale_of_each(x: MXArray) -> np.ndarray:
    """Every element's scale, in float64."""
    return replace(x, elements=np.broadcast_to(cast(1.0, x.format), x.shape)).dequantize("float64")
