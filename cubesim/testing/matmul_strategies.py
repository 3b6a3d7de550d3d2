"""Hypothesis strategies for the linear layer, and for scaled, quantised and grouped products."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from cubesim.errors import invalid
from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import FLOAT32, INT4, INT32, Format, get_format
from cubesim.formats.convert import cast
from cubesim.hardware.lookup import ChipLike
from cubesim.ops.matmul.addmm import addbmm, addmm, baddbmm
from cubesim.ops.matmul.dense import linear
from cubesim.ops.matmul.grouped import grouped_matmul
from cubesim.ops.quant.matmul import quant_matmul
from cubesim.testing.cube_strategies import matmul_problems
from cubesim.testing.drawing import Problem, arrays, extents, one_of, within

_SCHEMES = {
    "w8a8": ("int8", "int8"),
    "w4a8": ("int8", "int4"),
    "w8a16": (None, "int8"),
    "w4a16": (None, "int4"),
}
_HALVES = ("float16", "bfloat16")
FLOATS = (*_HALVES, "float32")


@st.composite
def linear_problems(draw: st.DrawFn, *, dtypes: Any = FLOATS, **options: Any) -> Problem:
    """`linear(x, w[, bias])`, where `x` has one to three axes. The parameters are those of `matmul_problems`."""
    problem = draw(matmul_problems(dtypes=dtypes, batched=False, **options))
    x, w, *bias = problem.args
    x = draw(st.sampled_from([x, x[None], x[:, None], x[0]]))
    return Problem(linear, (x, np.ascontiguousarray(w.T), *bias), problem.kwargs)


@st.composite
def addmm_problems(draw: st.DrawFn, *, dtypes: Any = FLOATS, **options: Any) -> Problem:
    """`addmm`, `baddbmm` or `addbmm(c, a, b)`. The parameters are those of `matmul_problems`."""
    problem = draw(matmul_problems(dtypes=dtypes, batched=False, bias=True, **options))
    (a, b, row), op = problem.args, draw(st.sampled_from([addmm, baddbmm, addbmm]))
    c = draw(st.sampled_from([row, row[:1], np.resize(row, (len(a), len(row) + 1))[:, 1:].copy()]))
    if op is not addmm:
        a, b = np.stack([a, a[::-1]]), np.stack([b, b[::-1]])
    factors = {name: draw(st.sampled_from([1, 1, 0, -2, 0.3])) for name in ("alpha", "beta")}
    return Problem(op, (c, a, b), problem.kwargs | factors)


@st.composite
def quant_problems(
    draw: st.DrawFn,
    *,
    schemes: str | Sequence[str] = tuple(_SCHEMES),
    kernels: str | Sequence[str] = ("stock", "catlass"),
    chips: ChipLike | Sequence[ChipLike] = ("910b", "950"),
    max_extent: int = 272,
    max_products: int = 1 << 22,
    **values: Any,
) -> Problem:
    """`quant_matmul(a, b[, bias])` under the `schemes` "w8a8", "w4a8", "w8a16" and "w4a16".

    Scales are per token, per channel or per group. Half the shapes are aligned as the stock kernels for few rows need.
    Other keywords go to `arrays`.
    """
    scheme = draw(one_of(schemes, "schemes"))
    if scheme not in _SCHEMES:
        raise invalid(f"schemes must be among {', '.join(_SCHEMES)}, got {scheme!r}")
    half = get_format(draw(st.sampled_from(_HALVES)))
    a_format, b_format = get_format(_SCHEMES[scheme][0] or half), get_format(_SCHEMES[scheme][1])
    m, n, k = within(max_products, [draw(extents(max_extent)) for _ in "mnk"])
    if min(n, k) >= 64 and draw(st.booleans()):
        m, n, k = 1 + m % 8, n // 64 * 64, k // 64 * 64
    a, b = draw(arrays(a_format, (m, k), **values)), draw(arrays(b_format, (k, n), **values))
    random = np.random.default_rng(draw(st.integers(0, 0xFFFF)))

    def numbers(shape: tuple[int, ...], size: float, format: Format = FLOAT32) -> np.ndarray:
        return cast(random.uniform(size / 2, size, shape), format)

    options = {"kernel": draw(one_of(kernels, "kernels")), "chip": draw(one_of(chips, "chips"))}
    shape: tuple[int, ...] = (n,)
    if b_format == INT4 and k > 64 and draw(st.booleans()):
        options["group_size"], shape = 64, (ceil_div(k, 64), n)
    if a_format == half:
        options["b_scale"] = numbers(shape, 0.01, half)
        if draw(st.booleans()):
            options["b_offset"] = numbers(shape, 3, half)
    else:
        options |= {"b_scale": numbers(shape, 0.01), "out_dtype": half.name}
        if draw(st.booleans()):
            options["a_scale"] = numbers((m,), 0.01)
    biases = [(), (numbers((n,), 1),), *([(numbers((n,), 1000, INT32),)] if scheme == "w8a8" else [])]
    return Problem(quant_matmul, (a, b, *draw(st.sampled_from(biases))), options)


@st.composite
def grouped_problems(draw: st.DrawFn, *, quantised: bool | None = None, **options: Any) -> Problem:
    """`grouped_matmul(a, b, group_ends[, bias])` along M, with ends or counts, and often with empty groups.

    Other keywords go to `quant_problems` if `quantised`, and otherwise to `matmul_problems`. None means either.
    """
    quantised = draw(st.booleans()) if quantised is None else quantised
    problem = draw(quant_problems(**options) if quantised else matmul_problems(batched=False, **options))
    (a, b, *bias), groups = problem.args, draw(st.integers(1, 4))

    def for_each_group(x: np.ndarray) -> np.ndarray:
        return np.stack([x.take(np.arange(group, group + x.shape[-1]), -1, mode="wrap") for group in range(groups)])

    ends = np.array([*sorted(draw(st.integers(0, len(a))) for _ in range(groups - 1)), len(a)])
    counts = draw(st.booleans())
    kwargs = {name: for_each_group(x) if name.startswith("b_") else x for name, x in problem.kwargs.items()}
    operands = a, for_each_group(b), np.diff(ends, prepend=0) if counts else ends, *map(for_each_group, bias)
    return Problem(grouped_matmul, operands, kwargs | {"counts": counts})
