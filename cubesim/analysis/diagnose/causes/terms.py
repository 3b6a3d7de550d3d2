"""The single products behind a few outputs, so that a hypothesis can be tried without running the operator."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cubesim.analysis.diagnose.case import DiagnosedCase, seen
from cubesim.analysis.diagnose.grading import values_at
from cubesim.formats.arrays import bits_of
from cubesim.formats.mx import MXArray
from cubesim.hardware.sparsity import SparseWeights
from cubesim.ops.conv.geometry import Attributes, geometry
from cubesim.ops.plan import Plan


class Products:
    """Outputs are named by flat indices, `points`. K runs over the left operand's last axis."""

    def __init__(self, case: DiagnosedCase) -> None:
        self.case = case
        self.depth = case.arguments["a"].shape[-1] if "a" in case.arguments else 0

    def at(self, points: np.ndarray, changes: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray, Plan]:
        """For the changed call: the products [points, K] and the addends [points] in float64, and its plan."""
        plan = self.case.prepare(changes).plan if changes else self.case.plan
        arguments = self.case.arguments | dict(changes)
        left, right = (
            seen(factor, plan.operand_steps.get(name, ()))
            for name, factor in zip(self.case.factors, self._factors(points, arguments), strict=True)
        )
        addends = np.zeros(len(points))
        if name := self.case.addend:
            addend = self._spread(np.asarray(arguments[name]))
            addends = seen(values_at(np.broadcast_to(addend, plan.shape), points), plan.operand_steps.get(name, ()))
        return left * right * float(arguments.get("alpha", 1)), addends * float(arguments.get("beta", 1)), plan

    def orders(self) -> Iterator[np.ndarray]:
        """The orders in which a kernel may walk K, the likeliest first."""
        yield np.arange(self.depth)

    def without(self, ks: np.ndarray) -> dict[str, Any]:
        """The changes that zero these products."""
        a = self.case.arguments["a"]
        if isinstance(a, MXArray):
            return {"a": replace(a, elements=_zeroed(a.elements, (..., ks)))}
        return {"a": _zeroed(a, (..., ks))}

    def describe(self, ks: np.ndarray) -> str:
        start, stop = int(ks[0]), int(ks[-1]) + 1
        return f"k = {start}:{stop} of {self.depth}{' (the K tail)' if stop == self.depth <= 2 * start else ''}"

    def _spread(self, addend: np.ndarray) -> np.ndarray:
        return addend

    def _factors(self, points: np.ndarray, arguments: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        a, b = (_dense(arguments[name]) for name in self.case.factors)
        a, b = a[None] if a.ndim == 1 else a, b[None] if b.ndim == 1 else b.swapaxes(-1, -2)
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        *outer, rows, columns = np.unravel_index(points, (*batch, a.shape[-2], b.shape[-2]))
        return _gather(a, batch, (*outer, rows)), _gather(b, batch, (*outer, columns))


class ConvProducts(Products):
    """K runs over a group's input channels, and within each over the taps."""

    def __init__(self, case: DiagnosedCase) -> None:
        super().__init__(case)
        arguments = case.arguments
        x, w, self.transposed = arguments["x"], arguments["w"], "output_padding" in arguments
        given = (arguments[name] for name in ("stride", "padding", "dilation", "groups"))
        attributes = Attributes.parse(w.ndim - 2, *given, self.transposed, arguments.get("output_padding"))  # type: ignore[call-arg]
        self.shapes = geometry((1, *x.shape)[-w.ndim :], w.shape, attributes, case.plan.chip)
        self.groups = self.shapes.groups
        self.channels = w.shape[0] // self.groups if self.transposed else w.shape[1]
        self.kernel = w.shape[2:]
        self.taps = math.prod(self.kernel)
        self.depth = self.channels * self.taps

    def orders(self) -> Iterator[np.ndarray]:
        ks = np.arange(self.depth)
        channel, tap = np.divmod(ks, self.taps)
        block = channel // self.case.plan.chip.unit(str(self.case.plan.kind)).channel_block
        slab = tap // math.prod(self.kernel[-2:])
        orders = (np.lexsort((channel, tap, block, slab)), ks, np.lexsort((channel, tap)))
        return iter({order.tobytes(): order for order in orders}.values())

    def without(self, ks: np.ndarray) -> dict[str, Any]:
        channels, *taps = np.unravel_index(ks, (self.channels, *self.kernel))
        if self.transposed:
            index = (np.arange(self.groups)[:, None] * self.channels + channels, slice(None), *taps)
        else:
            index = (slice(None), channels, *taps)
        return {"w": _zeroed(self.case.arguments["w"], index)}

    def describe(self, ks: np.ndarray) -> str:
        channels, taps = (np.unique(each) for each in np.divmod(ks, self.taps))
        words = [f"input channels {channels[0]}:{channels[-1] + 1} of {self.channels}"]
        if len(channels) == self.channels:
            words = []
        if len(taps) < self.taps:
            words.append(f"kernel taps {taps[0]}:{taps[-1] + 1} of {self.taps}")
        text = ", ".join(words) or "K"
        return text if len(ks) == len(channels) * len(taps) else f"{len(ks)} of the products in {text}"

    def _spread(self, addend: np.ndarray) -> np.ndarray:
        return addend.reshape(-1, *[1] * len(self.kernel))

    def _factors(self, points: np.ndarray, arguments: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        x, w, shape = arguments["x"].reshape(self.shapes.input), arguments["w"], self.shapes.output
        images, outputs, *positions = (each[:, None, None] for each in np.unravel_index(points, shape))
        group, member = np.divmod(outputs, shape[1] // self.groups)
        own = np.arange(self.channels)[:, None]
        channels = group * self.channels + own
        taps = np.unravel_index(np.arange(self.taps), self.kernel)
        inside, places = np.True_, []
        for axis, (position, tap) in enumerate(zip(positions, taps, strict=True)):
            stride, dilation, pad = self.shapes.stride[axis], self.shapes.dilation[axis], self.shapes.low[axis]
            if self.transposed:
                place, skipped = np.divmod(position + pad - tap * dilation, stride)
            else:
                place, skipped = position * stride - pad + tap * dilation, 0 * tap
            inside = inside & (skipped == 0) & (place >= 0) & (place < x.shape[2 + axis])
            places.append(np.clip(place, 0, x.shape[2 + axis] - 1))
        left = (bits_of(x)[(images, channels, *places)] * inside).view(x.dtype)
        right = bits_of(w)[(channels, member, *taps) if self.transposed else (outputs, own, *taps)].view(w.dtype)
        return left.reshape(len(points), -1), right.reshape(len(points), -1)


def products_of(case: DiagnosedCase) -> Products | None:
    """None unless the output is one plain sum of products."""
    arguments = case.arguments
    if not case.factors or case.part is not None or not case.plan.depth:
        return None
    if case.factors[0] == "x":
        return ConvProducts(case)
    irregular = "a_scale" in arguments or "group_ends" in arguments or arguments.get("transpose_a")
    return None if irregular else Products(case)


def _dense(x: Any) -> np.ndarray:
    return x.dequantize() if isinstance(x, MXArray) else x.to_dense().T if isinstance(x, SparseWeights) else x


def _gather(x: np.ndarray, batch: tuple[int, ...], index: tuple[np.ndarray, ...]) -> np.ndarray:
    return np.broadcast_to(bits_of(x), (*batch, *x.shape[-2:]))[index].view(x.dtype)


def _zeroed(x: np.ndarray, index: tuple[Any, ...]) -> np.ndarray:
    copy = x.copy()
    bits_of(copy)[index] = 0
    return copy
