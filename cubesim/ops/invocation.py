"""An operator with its arguments by name, so that it can be run again with some of them changed."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from cubesim.errors import CubeSimError, invalid
from cubesim.formats.arguments import shape_text
from cubesim.formats.arrays import as_array, format_of, is_tensor
from cubesim.formats.mx import MXArray
from cubesim.hardware.chip import Chip
from cubesim.hardware.sparsity import SparseWeights
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.results import MX_VALUES, Part, parts_of
from cubesim.ops.traits import Mistake, Route


@dataclass(frozen=True, eq=False)
class Invocation:
    """With a `part`, it stands for that one of the operator's several results."""

    operator: Operator[Any]
    arguments: Mapping[str, Any]
    part: Part | None = None

    @cached_property
    def call(self) -> Call:
        bound = inspect.BoundArguments(self.operator.__signature__, dict(self.arguments))
        call = self.operator.prepare(*bound.args, **bound.kwargs)
        return call if self.part is None else self.part.call(call)

    @property
    def plan(self) -> Plan:
        return self.call.plan

    @cached_property
    def with_defaults(self) -> dict[str, Any]:
        """Every argument by name, given or not."""
        parameters = self.operator.__signature__.parameters.values()
        return {each.name: each.default for each in parameters if each.default is not each.empty} | dict(self.arguments)

    def takes(self, parameter: str) -> bool:
        return parameter in self.operator.__signature__.parameters

    def changed(self, **arguments: Any) -> "Invocation":
        return replace(self, arguments={**self.arguments, **arguments})

    def on(self, chip: Chip) -> "Invocation":
        """The same call on another chip, if the operator takes one."""
        return self.changed(chip=chip) if self.takes("chip") else self

    def run(self) -> Any:
        return self.call.run()

    def reference(self) -> Any:
        return self.call.reference()

    def routes(self) -> Iterable[Route]:
        return self.call.routes(self.plan, self.with_defaults)

    def result_of(self, other: Route | Mistake) -> Any:
        """What a route or a mistake of this call gives."""
        return self.pick(other.run()) if other.run else self.changed(**other.changes).run()

    def pick(self, result: Any) -> Any:
        """This invocation's part of a result of the whole operator."""
        return result if self.part is None else self.part.of(result)

    def pick_reference(self, reference: Any) -> Any:
        """The same for a result in float64, which has plain values in place of an `MXArray`."""
        return reference if self.part is None else self.part.entry(reference)

    def split(self, result: Any, mx_fields: tuple[str, ...] = (MX_VALUES,)) -> list[tuple[Part, "Invocation"]]:
        """Each array in this call's `result`, with an invocation that gives it alone."""
        roles, parts = self.call.roles, parts_of(result, self.call.roles.outputs, mx_fields)
        if roles.selector and roles.outputs:
            return [(part, self.changed(**{roles.selector: part.name})) for part in parts]
        if isinstance(result, np.ndarray | np.generic):
            return [(parts[0], self)]
        return [(part, self._narrowed(part)) for part in parts]

    def _narrowed(self, part: Part) -> "Invocation":
        narrowed = replace(self, part=part)
        vars(narrowed)["call"] = part.call(self.call)  # preparing a composition again would run it again
        return narrowed

    def __reduce__(self) -> tuple[Any, ...]:
        return Invocation, (self.operator, self.arguments, self.part)  # the cached call holds closures

    def __str__(self) -> str:
        """Such as "conv2d(8x64x56x56, 64x64x3x3, padding=1) in float32"."""
        parameters = self.operator.__signature__.parameters
        dtypes = {name: dtype for name, x in self.arguments.items() if (dtype := _dtype_text(x))}
        usual = next(iter(dtypes.values()), "")
        words = []
        for name, x in self.arguments.items():
            text = _text(x) + (f" {dtypes[name]}" if dtypes.get(name, usual) != usual else "")
            if parameters[name].default is inspect.Parameter.empty:
                words.append(text)
            elif name != "chip" and text != str(parameters[name].default):
                words.append(f"{name}={text}")
        call = f"{self.operator.__name__}({', '.join(words)})"
        return f"{call} in {usual}" if usual else call


def bind(operator: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], copy: bool = True) -> Invocation:
    """None of the caller's arrays is written to. With `copy`, those that the caller could still change are copied."""
    from cubesim.ops.compose import Composition, as_operator  # which is built on this module

    operator = as_operator(operator, *args, **kwargs)
    try:
        given = operator.__signature__.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise invalid(f"{operator.__name__}: {error}") from None
    arguments = {name: _as_argument(x, name, copy) for name, x in given.items()}
    if not isinstance(operator, Composition) and arguments.pop("out", None) is not None:
        arguments["out_dtype"] = operator.plan(*args, **kwargs).format
    invocation = Invocation(operator, arguments)
    with suppress(CubeSimError):  # a survey goes on to the settings that accept these arguments
        while delegate := invocation.call.delegate:
            inner, given = delegate
            invocation = Invocation(inner, {name: _as_argument(x, name, False) for name, x in given.items()})
    return invocation


def _as_argument(x: Any, name: str, copy: bool) -> Any:
    if type(x) is tuple:
        return tuple(_as_argument(each, name, copy) for each in x)
    if not isinstance(x, np.ndarray) and not is_tensor(x):
        return x
    x = as_array(x, name)
    return x.copy("K") if copy and x.flags.writeable else x


def _dtype_text(x: Any) -> str:
    if isinstance(x, MXArray):
        return f"MX {x.format}"
    if isinstance(x, SparseWeights):
        return "2:4 int8"
    return "" if not isinstance(x, np.ndarray) else "bool" if x.dtype == bool else format_of(x, "x").name


def _text(x: Any) -> str:
    if isinstance(x, tuple) and any(isinstance(each, np.ndarray) for each in x):
        return ", ".join(map(_text, x))
    if isinstance(x, np.ndarray | MXArray | SparseWeights):
        return shape_text(x.shape)
    text = str(getattr(x, "__name__", None) or getattr(x, "name", x)).replace(", ", ",")
    return text if len(text) <= 40 else f"{text[:37]}..."
