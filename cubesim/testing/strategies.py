"""Hypothesis strategies for arrays, and for legal problems whose shapes straddle tile edges.

An array costs a few draws whatever its size: a kind, a seed and some planted boundary values. Failures shrink
towards small shapes, arrays of ones and default options.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cubesim.errors import CubeSimError, as_integer, invalid
from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, Format, get_format
from cubesim.formats.convert import widen
from cubesim.formats.mx import BLOCK_SIZE, MXArray
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.hardware.sparsity import GROUP, SparseWeights, pack_index, sparse_compress
from cubesim.ops.conv import forward as conv
from cubesim.ops.conv import transpose as conv_transpose
from cubesim.ops.matmul.dense import matmul
from cubesim.ops.matmul.mx import mx_matmul
from cubesim.ops.matmul.sparse import sparse_matmul
from cubesim.ops.plan import Operator
from cubesim.testing.samples import KINDS, Shape, boundary_values, sample

try:
    from hypothesis import strategies as st
except ImportError:
    raise CubeSimError("cubesim.testing.strategies needs hypothesis: pip install hypothesis") from None

TILE = 16
_MAX_PLANTED = 3
_SHOWN_ELEMENTS = 8
_CHIPS = ("910b", "950")
_FLOATS = ("float16", "bfloat16", "float32")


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
    kind = draw(_one_of(kinds, "kinds"))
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


def _within(max_products: int, lengths: list[int], factor: int = 1) -> list[int]:
    """Step the longest length down from one tile edge to the next, until the product is small enough."""
    while factor * math.prod(lengths) > as_integer(max_products, "max_products", 1) and max(lengths) > 1:
        longest = max(lengths)
        step = TILE if longest > TILE + 1 else max(1, longest // 2)
        lengths[lengths.index(longest)] -= step
    return lengths


def _one_of(choices: Any, name: str) -> st.SearchStrategy:
    """One name, dtype or chip stands for itself."""
    if not isinstance(choices, list | tuple | range):
        return st.just(choices)
    if not choices:
        raise invalid(f"{name} must not be empty")
    return st.sampled_from(choices)


def _draw_options(draw: st.DrawFn, format: Format, chips: Any, cube_math_types: Any) -> dict[str, Any]:
    """A chip that multiplies this format and a cube_math_type, left out where they are the defaults."""
    kind = {FLOAT16: "fp16", BFLOAT16: "bf16", FLOAT32: "fp32"}.get(
        format, "fp8" if "_e" in format.name else format.name
    )
    able = [chip for chip in (chips if isinstance(chips, list | tuple) else [chips]) if get_chip(chip).has(kind)]
    if not able:
        raise invalid(f"none of the chips {chips!r} multiplies {format}")
    options = {"chip": draw(st.sampled_from(able))}
    if format.name in _FLOATS and (cube_math_type := draw(_one_of(cube_math_types, "cube_math_types"))):
        options["cube_math_type"] = cube_math_type
    return options


def _draw_bias(draw: st.DrawFn, bias: bool | None, format: Format, length: int, values: dict[str, Any]) -> tuple:
    if not (draw(st.booleans()) if bias is None else bias):
        return ()
    bias_format = INT32 if format.is_integer else format if format.name in _FLOATS else FLOAT32
    return (draw(arrays(bias_format, length, **values)),)


@st.composite
def matmul_problems(
    draw: st.DrawFn,
    *,
    dtypes: Any = (*_FLOATS, "int8"),
    chips: ChipLike | Sequence[ChipLike] = _CHIPS,
    cube_math_types: int | Sequence[int] = range(4),
    bias: bool | None = None,
    batched: bool | None = None,
    max_extent: int = 272,
    max_products: int = 1 << 22,
    **values: Any,
) -> Problem:
    """`matmul(a, b[, bias])` with at most `max_products` multiplications. None for `bias` or `batched` means either.

    Other keywords (`kinds`, `boundaries`, `specials`) go to `arrays`.
    """
    format = get_format(draw(_one_of(dtypes, "dtypes")))
    lengths = [draw(extents(max_extent)) for _ in "mnk"]
    batches: tuple[Shape, Shape] = (), ()
    if draw(st.sampled_from([False, False, True])) if batched is None else batched:
        batches = draw(st.sampled_from([((2,), (2,)), ((3,), ()), ((), (2,)), ((2, 1), (3,))]))
    m, n, k = _within(max_products, lengths, math.prod(np.broadcast_shapes(*batches)))
    a, b = draw(arrays(format, (*batches[0], m, k), **values)), draw(arrays(format, (*batches[1], k, n), **values))
    operands = (a, b, *_draw_bias(draw, bias, format, n, values))
    return Problem(matmul, operands, _draw_options(draw, format, chips, cube_math_types))


@st.composite
def conv_problems(
    draw: st.DrawFn,
    *,
    ranks: int | Sequence[int] = (1, 2, 3),
    transposed: bool | None = False,
    uneven_padding: bool = True,
    dtypes: Any = _FLOATS,
    chips: ChipLike | Sequence[ChipLike] = _CHIPS,
    cube_math_types: int | Sequence[int] = range(4),
    bias: bool | None = None,
    max_extent: int = 50,
    max_products: int = 1 << 22,
    **values: Any,
) -> Problem:
    """`conv1d`, `conv2d` or `conv3d(x, w[, bias])`, or their transposes, with every attribute as a keyword.

    With `uneven_padding`, some paddings are (before, after) for each axis, which torch does not take. `max_extent`
    limits channels and positions per axis. The other parameters are those of `matmul_problems`.
    """
    format = get_format(draw(_one_of(dtypes, "dtypes")))
    rank = as_integer(draw(_one_of(ranks, "ranks")), "ranks", 1, 3)
    transposed = draw(st.booleans()) if transposed is None else transposed

    def per_axis(*choices: int) -> tuple[int, ...]:
        return tuple(draw(st.sampled_from(choices)) for _ in range(rank))

    small = [draw(st.sampled_from([1, 1, 2, 3])), draw(st.sampled_from([1, 1, 1, 2, 3, 17])), *per_axis(1, 2, 3, 3, 5)]
    stride, dilation = per_axis(1, 1, 2, 3), per_axis(1, 1, 1, 2, 3)
    # Positions are those of the output, or of the input when transposed.
    lengths = [draw(extents(max_extent)) for _ in range(2 + rank)]
    if small[1] > 1 and draw(st.booleans()):
        lengths[0], lengths[1] = 1, draw(st.sampled_from([1, 2]))  # depthwise
    batch, groups, *kernel = _within(max(1, max_products // 32), small)
    inputs, outputs, *positions = _within(max_products, lengths, batch * groups * math.prod(kernel))
    reach = [step * (taps - 1) for step, taps in zip(dilation, kernel, strict=True)]
    spans = [(count - 1) * step + far + 1 for count, step, far in zip(positions, stride, reach, strict=True)]
    low = [
        draw(st.integers(0, min(far + (not transposed), (span - 1) // 2)))
        for far, span in zip(reach, spans, strict=True)
    ]
    high, padding = low, tuple(low)
    if uneven_padding and (rank == 2 or (rank == 1 and not transposed)) and draw(st.booleans()):
        high = [
            draw(st.integers(0, min(far, span - 1 - pad))) for far, span, pad in zip(reach, spans, low, strict=True)
        ]
    if high != low:
        padding = tuple(pad for pair in zip(low, high, strict=True) for pad in pair)
    spare = tuple(draw(st.integers(0, step - 1)) for step in stride)
    attributes = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        op = getattr(conv_transpose, f"conv_transpose{rank}d")
        attributes["output_padding"] = spare
        sizes, w_shape = positions, (groups * inputs, outputs, *kernel)
    else:
        op = getattr(conv, f"conv{rank}d")
        sizes = [span - lo + extra - hi for span, lo, hi, extra in zip(spans, low, high, spare, strict=True)]
        w_shape = (groups * outputs, inputs, *kernel)
    x, w = draw(arrays(format, (batch, groups * inputs, *sizes), **values)), draw(arrays(format, w_shape, **values))
    operands = (x, w, *_draw_bias(draw, bias, format, groups * outputs, values))
    return Problem(op, operands, attributes | _draw_options(draw, format, chips, cube_math_types))


@st.composite
def sparse_problems(
    draw: st.DrawFn, *, bias: bool | None = None, max_extent: int = 272, max_products: int = 1 << 22, **values: Any
) -> Problem:
    """`sparse_matmul(a, weights[, bias])`, whose groups have zero, one or two non-zeros in every position.

    Some weights have indices that no encoder makes but the device accepts. Parameters are as for `matmul_problems`.
    """
    m, n, k = (draw(extents(max_extent)) for _ in "mnk")
    m, n, groups = _within(max_products, [m, n, ceil_div(k, GROUP)], GROUP)
    k = GROUP * groups
    a, w = draw(arrays(INT8, (m, k), **values)), draw(arrays(INT8, (n, k), **values))
    pattern = draw(st.sampled_from(["pruned", "thinned", "any indices"]))
    random = np.random.default_rng(draw(st.integers(0, 0xFFFF)))
    if pattern == "any indices":
        weights = SparseWeights(w[:, : k // 2].copy(), pack_index(random.integers(0, 3, (n, k // 2))))
    else:
        weights = sparse_compress(w if pattern == "pruned" else w * (random.random(w.shape) < 0.4), prune=True)
    return Problem(sparse_matmul, (a, weights, *_draw_bias(draw, bias, INT8, n, values)), {"chip": "910b"})


@st.composite
def mx_problems(
    draw: st.DrawFn,
    *,
    dtypes: Any = ("e4m3", "e5m2", "e2m1", "e1m2"),
    out_dtypes: Any = _FLOATS[::-1],
    bias: bool | None = None,
    max_extent: int = 272,
    max_products: int = 1 << 22,
    **values: Any,
) -> Problem:
    """`mx_matmul(a, b[, bias])`, with ragged last blocks. The operands' dtypes may differ where they are as wide.

    Scales are equal, near each other or far apart; with `boundaries`, they reach both ends of e8m0, and with `specials`
    too, NaN. Other parameters are as for `matmul_problems`.
    """
    first = get_format(draw(_one_of(dtypes, "dtypes")))
    second = get_format(draw(_one_of(dtypes, "dtypes")))
    lengths = [draw(extents(max_extent)), draw(extents(max_extent)), draw(extents(max_extent, tile=BLOCK_SIZE))]
    m, n, k = _within(max_products, lengths)
    blocks, operands = ceil_div(k, BLOCK_SIZE), []
    for format, shape, axis in ((first, (m, k), 1), (second if second.bits == first.bits else first, (k, n), 0)):
        spread = draw(st.sampled_from([0, 1, 4, 20]))
        random = np.random.default_rng(draw(st.integers(0, 0xFFFF)))
        scales = random.integers(127 - spread, 128 + spread, (m, blocks) if axis else (blocks, n), np.uint8)
        if values.get("boundaries", True) and draw(st.sampled_from([False, False, False, True])):
            ends = [0, 254, 255] if values.get("specials", True) else [0, 254]
            scales.flat[random.integers(scales.size)] = draw(st.sampled_from(ends))
        operands.append(MXArray.from_block_scales(draw(arrays(format, shape, **values)), scales, axis))
    options = {"chip": "950", "out_dtype": draw(_one_of(out_dtypes, "out_dtypes"))}
    return Problem(mx_matmul, (*operands, *_draw_bias(draw, bias, first, n, values)), options)
