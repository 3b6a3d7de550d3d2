"""Hypothesis strategies for matmul, convolution, and sparse and MX products."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from cubesim.errors import as_integer, invalid
from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, Format, get_format
from cubesim.formats.mx import BLOCK_SIZE, MXArray
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.hardware.sparsity import GROUP, SparseWeights, pack_index, sparse_compress
from cubesim.ops.conv import forward as conv
from cubesim.ops.conv import transpose as conv_transpose
from cubesim.ops.matmul.dense import matmul
from cubesim.ops.matmul.mx import mx_matmul
from cubesim.ops.matmul.sparse import sparse_matmul
from cubesim.testing.drawing import CHIPS, FLOATS, Problem, arrays, extents, one_of, within
from cubesim.testing.samples import Shape


def _draw_options(draw: st.DrawFn, format: Format, chips: Any, cube_math_types: Any) -> dict[str, Any]:
    """A chip that multiplies this format and a cube_math_type, left out where they are the defaults."""
    kind = {FLOAT16: "fp16", BFLOAT16: "bf16", FLOAT32: "fp32"}.get(
        format, "fp8" if "_e" in format.name else format.name
    )
    able = [chip for chip in (chips if isinstance(chips, list | tuple) else [chips]) if get_chip(chip).has(kind)]
    if not able:
        raise invalid(f"none of the chips {chips!r} multiplies {format}")
    options = {"chip": draw(st.sampled_from(able))}
    if format.name in FLOATS and (cube_math_type := draw(one_of(cube_math_types, "cube_math_types"))):
        options["cube_math_type"] = cube_math_type
    return options


def _draw_bias(draw: st.DrawFn, bias: bool | None, format: Format, length: int, values: dict[str, Any]) -> tuple:
    if not (draw(st.booleans()) if bias is None else bias):
        return ()
    bias_format = INT32 if format.is_integer else format if format.name in FLOATS else FLOAT32
    return (draw(arrays(bias_format, length, **values)),)


@st.composite
def matmul_problems(
    draw: st.DrawFn,
    *,
    dtypes: Any = (*FLOATS, "int8"),
    chips: ChipLike | Sequence[ChipLike] = CHIPS,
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
    format = get_format(draw(one_of(dtypes, "dtypes")))
    lengths = [draw(extents(max_extent)) for _ in "mnk"]
    batches: tuple[Shape, Shape] = (), ()
    if draw(st.sampled_from([False, False, True])) if batched is None else batched:
        batches = draw(st.sampled_from([((2,), (2,)), ((3,), ()), ((), (2,)), ((2, 1), (3,))]))
    m, n, k = within(max_products, lengths, math.prod(np.broadcast_shapes(*batches)))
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
    dtypes: Any = FLOATS,
    chips: ChipLike | Sequence[ChipLike] = CHIPS,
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
    format = get_format(draw(one_of(dtypes, "dtypes")))
    rank = as_integer(draw(one_of(ranks, "ranks")), "ranks", 1, 3)
    transposed = draw(st.booleans()) if transposed is None else transposed

    def per_axis(*choices: int) -> tuple[int, ...]:
        return tuple(draw(st.sampled_from(choices)) for _ in range(rank))

    small = [draw(st.sampled_from([1, 1, 2, 3])), draw(st.sampled_from([1, 1, 1, 2, 3, 17])), *per_axis(1, 2, 3, 3, 5)]
    stride, dilation = per_axis(1, 1, 2, 3), per_axis(1, 1, 1, 2, 3)
    # Positions are those of the output, or of the input when transposed.
    lengths = [draw(extents(max_extent)) for _ in range(2 + rank)]
    if small[1] > 1 and draw(st.booleans()):
        lengths[0], lengths[1] = 1, draw(st.sampled_from([1, 2]))  # depthwise
    batch, groups, *kernel = within(max(1, max_products // 32), small)
    inputs, outputs, *positions = within(max_products, lengths, batch * groups * math.prod(kernel))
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
    m, n, groups = within(max_products, [m, n, ceil_div(k, GROUP)], GROUP)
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
    out_dtypes: Any = FLOATS[::-1],
    bias: bool | None = None,
    max_extent: int = 272,
    max_products: int = 1 << 22,
    **values: Any,
) -> Problem:
    """`mx_matmul(a, b[, bias])`, with ragged last blocks. The operands' dtypes may differ where they are as wide.

    Scales are equal, near each other or far apart; with `boundaries`, they reach both ends of e8m0, and with `specials`
    too, NaN. Other parameters are as for `matmul_problems`.
    """
    first = get_format(draw(one_of(dtypes, "dtypes")))
    second = get_format(draw(one_of(dtypes, "dtypes")))
    lengths = [draw(extents(max_extent)), draw(extents(max_extent)), draw(extents(max_extent, tile=BLOCK_SIZE))]
    m, n, k = within(max_products, lengths)
    blocks, operands = ceil_div(k, BLOCK_SIZE), []
    for format, shape, axis in ((first, (m, k), 1), (second if second.bits == first.bits else first, (k, n), 0)):
        spread = draw(st.sampled_from([0, 1, 4, 20]))
        random = np.random.default_rng(draw(st.integers(0, 0xFFFF)))
        scales = random.integers(127 - spread, 128 + spread, (m, blocks) if axis else (blocks, n), np.uint8)
        if values.get("boundaries", True) and draw(st.sampled_from([False, False, False, True])):
            ends = [0, 254, 255] if values.get("specials", True) else [0, 254]
            scales.flat[random.integers(scales.size)] = draw(st.sampled_from(ends))
        operands.append(MXArray.from_block_scales(draw(arrays(format, shape, **values)), scales, axis))
    options = {"chip": "950", "out_dtype": draw(one_of(out_dtypes, "out_dtypes"))}
    return Problem(mx_matmul, (*operands, *_draw_bias(draw, bias, first, n, values)), options)
