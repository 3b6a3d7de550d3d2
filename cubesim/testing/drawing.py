"""What all strategies are made of: a problem, its arrays and its lengths."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st

from cubesim.errors import as_integer, invalid
from cubesim.formats.catalog import get_format
from cubesim.formats.convert import widen
from cubesim.formats.mx import MXArray
from cubesim.hardware.sparsity import SparseWeights
from cubesim.ops.plan import Operator
from cubesim.testing.samples import KINDS, boundary_values, sample

TILE = 16
_MAX_PLANTED = 3
_SHOWN_ELEMENTS = 8
CHIPS = ("910b", "950")
FLOATS = ("float16", "bfloat16", "float32")


@dataclass(frozen=True, eq=False)
class Problem:
    """One legal call: `op(*args, **kwargs)`."""

    op: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, **changes: Any) -> Any:
        """The simulated result, with any keywords changed."""
        return self.op(*self.args, **self.kwargs | changes)

    def __repr__(self) -> str:
        keywords = (f"{name}={value!r}" for name, value in self.kwargs.items())
        return f"{self.op.__name__}({', '.join([*map(_brief, self.args), *keywords])})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


def _brief(argument: Any) -> str:
    if isinstance(argument, SparseWeights):
        return f"2:4 {_brief(argument.to_dense())}"
    if isinstance(argument, MXArray):
        return f"MX {_brief(argument.elements)} with scale bytes {_brief(argument.block_scales())}"
    if not isinstance(argument, np.ndarray):
        return repr(argument)
    label = f"{get_format(argument.dtype)}[{'x'.join(map(str, argument.shape))}]"
    distinct = np.unique(widen(argument))
    if distinct.size == 1:
        return f"{label} of {distinct[0]:.10g}"
    return f"{label} {widen(argument).tolist()}" if argument.size <= _SHOWN_ELEMENTS else label


@st.composite
def arrays(
    draw: st.DrawFn,
    dtype: Any,
    shape: int | Sequence[int] | st.SearchStrategy,
    *,
    kinds: Sequence[str] = tuple(KINDS),
    boundaries: bool = True,
    specials: bool = True,
) -> np.ndarray:
    """Arrays of any of cubesim's formats. `dtype` and `shape` may be strategies.

    `kinds` are any of "ones", "integers", "normal", "positive", "ties", "wide", "subnormal" and "extreme". With
    `boundaries`, a few elements may be zeros or the format's least and largest values; with `specials` too, Inf or NaN.
    """
    format = get_format(draw(dtype) if isinstance(dtype, st.SearchStrategy) else dtype)
    drawn = draw(shape) if isinstance(shape, st.SearchStrategy) else shape
    sizes = tuple(as_integer(size, "shape", 0) for size in np.atleast_1d(drawn))
    kind = draw(one_of(kinds, "kinds"))
    if kind not in KINDS:
        raise invalid(f"kinds must be among {', '.join(KINDS)}, got {kind!r}")
    x = sample(kind, format, sizes, draw(st.integers(0, 0xFFFF)))
    if boundaries and x.size and draw(st.booleans()):
        values = boundary_values(format, specials)
        # A position does not depend on the shape's draw, so that the two shrink apart. Odd ones count from the end.
        spots = st.tuples(st.integers(0, 0xFFFF), st.integers(0, len(values) - 1))
        for position, choice in draw(st.lists(spots, min_size=1, max_size=_MAX_PLANTED)):
            x.reshape(-1)[(~(position // 2) if position % 2 else position // 2) % x.size] = values[choice]
    return x


@st.composite
def extents(draw: st.DrawFn, max_extent: int = 272, *, tile: int = TILE) -> int:
    """Lengths from 1, most of them tiny or within one of a multiple of `tile`."""
    length = draw(st.integers(1, as_integer(max_extent, "max_extent", 1)))
    tile = as_integer(tile, "tile", 1)
    if length < 4:
        return length
    multiple, power = max(length // tile * tile, tile), 1 << (length.bit_length() - 1)
    beside = length % 3 - 1
    return max(1, min(max_extent, draw(st.sampled_from([length, multiple + beside, power + beside, 1 + length % 4]))))


def within(max_products: int, lengths: list[int], factor: int = 1) -> list[int]:
    """Step the longest length down from one tile edge to the next, until the product is small enough."""
    while factor * math.prod(lengths) > as_integer(max_products, "max_products", 1) and max(lengths) > 1:
        longest = max(lengths)
        step = TILE if longest > TILE + 1 else max(1, longest // 2)
        lengths[lengths.index(longest)] -= step
    return lengths


def one_of(choices: Any, name: str) -> st.SearchStrategy:
    """One name, dtype or chip stands for itself."""
    if not isinstance(choices, list | tuple | range):
        return st.just(choices)
    if not choices:
        raise invalid(f"{name} must not be empty")
    return st.sampled_from(choices)
