"""The operands of a grouped matmul, checked and cut into their groups."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, check_size, format_of
from cubesim.formats.mx import MXArray
from cubesim.ops.matmul.product import Shape
from cubesim.ops.vector.call import as_number


@dataclass(frozen=True)
class Groups:
    a: Any  # an array or an MXArray, as is b
    b: Any
    bias: np.ndarray | None
    scales: dict[str, np.ndarray]  # those that are given
    spans: list[slice]  # of M or of K
    along_m: bool

    @classmethod
    def parse(
        cls, a: Any, b: Any, group_list: Any, counts: Any, axis: Any, bias: Any, scales: dict[str, Any]
    ) -> "Groups":
        a, b = (x if isinstance(x, MXArray) else as_array(x, name) for x, name in ((a, "a"), (b, "b")))
        if str(axis).lower() not in ("m", "k"):
            raise invalid(f"axis must be 'm' or 'k', got {axis!r}")
        along_m = axis.lower() == "m"
        if (a.ndim, b.ndim) != (2, 3 if along_m else 2):
            wanted = "[groups, k, n]" if along_m else "[k, n]"
            raise invalid(f"along {axis}, a must be [m, k] and b {wanted}, got shapes {a.shape} and {b.shape}")
        (m, k), n = a.shape, b.shape[-1]
        if k != b.shape[-2]:
            raise invalid(f"a has K = {k} but b has K = {b.shape[-2]} (shapes {a.shape} and {b.shape})")
        spans = _spans(group_list, counts, m if along_m else k, axis)
        if along_m and len(spans) != b.shape[0]:
            raise invalid(f"group_ends lists {len(spans)} groups, but b has {b.shape[0]} matrices")
        if not along_m:
            _check_mx_starts(a, b, spans)
        if bias is not None and (bias := as_array(bias, "bias")).shape != (len(spans), n):
            raise invalid(f"bias must be [groups, n] = {(len(spans), n)}, got shape {bias.shape}")
        given = {}
        for name, x in scales.items():
            if x is not None:
                given[name] = x = as_number(x, name) if isinstance(x, int | float) else as_array(x, name)
                axis_name, length = ("m", m) if name == "a_scale" and along_m else ("groups", len(spans))
                if x.ndim and len(x) != length:
                    raise invalid(f"{name} must be one number, or start with {axis_name} = {length}, got {x.shape}")
        groups = cls(a, b, bias, given, spans, along_m)
        check_size(groups.shape, "the output")
        return groups

    @cached_property
    def sizes(self) -> list[int]:
        return [span.stop - span.start for span in self.spans]

    @property
    def extent(self) -> int:
        """The length of the axis that is cut."""
        return self.a.shape[0 if self.along_m else 1]

    @property
    def shape(self) -> Shape:
        """The output's."""
        matrix = self.a.shape[0], self.b.shape[-1]
        return matrix if self.along_m else (len(self.spans), *matrix)

    @property
    def is_mx(self) -> bool:
        return isinstance(self.a, MXArray) or isinstance(self.b, MXArray)

    @property
    def is_quantised(self) -> bool:
        if self.is_mx:
            return False
        return bool(self.scales) or (format_of(self.b, "b").is_integer and self.a.dtype != self.b.dtype)

    def place(self, index: int) -> slice | int:
        """Where a group's result lies in the output."""
        return self.spans[index] if self.along_m else index

    def operands(self, index: int, rows: slice) -> tuple[Any, Any, np.ndarray | None]:
        """a, b and the bias for some of a group's rows."""
        span, bias = self.spans[index], None if self.bias is None else self.bias[index]
        return (self.a[span][rows], self.b[index], bias) if self.along_m else (self.a[rows, span], self.b[span], bias)

    def scales_of(self, index: int, rows: slice) -> dict[str, Any]:
        chosen = {}
        for name, x in self.scales.items():
            if x.ndim:
                x = x[self.place(index) if name == "a_scale" else index]
            chosen[name] = x[rows] if name == "a_scale" and x.ndim else x
        return chosen


def _spans(group_list: Any, counts: Any, extent: int, axis: str) -> list[slice]:
    listed = as_array(group_list, "group_ends")
    if listed.ndim != 1 or not listed.size or listed.dtype.kind not in "iu":
        raise invalid(f"group_ends must be a list of one or more integers, got {listed.dtype} of shape {listed.shape}")
    if counts not in (None, True, False):
        raise invalid(f"counts must be True, False or None, got {counts!r}")
    numbers = listed.tolist()
    if counts is None and sum(numbers) == extent != numbers[-1]:
        raise invalid(
            f"group_ends adds up to {axis} = {extent} but does not end there, so it looks like counts; "
            "pass counts=True if it holds the groups' sizes, or counts=False if it is cumulative"
        )
    spans = [slice(start, stop) for start, stop in pairwise([0, *(accumulate(numbers) if counts else numbers)])]
    for index, span in enumerate(spans):
        if span.start <= span.stop <= extent:
            continue
        if counts:
            left = extent - span.start
            raise invalid(f"count {index} is {numbers[index]}, but must be from 0 to the {left} that {axis} has left")
        raise invalid(
            f"group_ends[{index}] is {span.stop}, but must be from {span.start} to {axis} = {extent}; "
            "the ends are cumulative, unless counts=True says that they are sizes"
        )
    return spans


def _check_mx_starts(a: Any, b: Any, spans: list[slice]) -> None:
    pair = max(2 * x.block_size if isinstance(x, MXArray) else 1 for x in (a, b))
    for index, span in enumerate(spans):
        if span.start % pair and span.start < span.stop:
            raise invalid(f"group {index} starts at K = {span.start}, but MX groups start at multiples of {pair}")
