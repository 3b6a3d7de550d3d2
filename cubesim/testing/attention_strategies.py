"""Hypothesis strategies for attention problems."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from cubesim.errors import invalid
from cubesim.hardware.lookup import ChipLike
from cubesim.ops.attention.backward import attention_backward
from cubesim.ops.attention.flash import attention
from cubesim.testing.drawing import CHIPS, FLOATS, Problem, arrays, extents, one_of, within

_SHAPES = {
    "BNSD": lambda lengths, heads, size: (len(lengths), heads, max(lengths), size),
    "BSND": lambda lengths, heads, size: (len(lengths), max(lengths), heads, size),
    "BSH": lambda lengths, heads, size: (len(lengths), max(lengths), heads * size),
    "TND": lambda lengths, heads, size: (sum(lengths), heads, size),
}
_FEATURES = ("causal", "window", "mask", "bias", "lengths")


@st.composite
def attention_problems(
    draw: st.DrawFn,
    *,
    dtypes: Any = FLOATS,
    chips: ChipLike | Sequence[ChipLike] = CHIPS,
    kernels: str | Sequence[str] = "flash",
    layouts: str | Sequence[str] = tuple(_SHAPES),
    features: Sequence[str] = _FEATURES,
    backward: bool = False,
    max_extent: int = 272,
    max_products: int = 1 << 22,
    **values: Any,
) -> Problem:
    """`attention(q, k, v)`, or `attention_backward(grad_output, q, k, v)`, with grouped heads.

    Each of `features` is in some of the problems: "causal", "window", "mask", "bias" and unequal "lengths". Other
    keywords go to `arrays`; by default the values are finite and moderate, since a softmax magnifies its scores' error.
    """
    values = {"kinds": ("ones", "normal", "positive"), "boundaries": False, **values}
    dtype, layout = draw(one_of(dtypes, "dtypes")), draw(one_of(layouts, "layouts"))
    if unknown := ({layout} - set(_SHAPES)) | (set(features) - set(_FEATURES)):
        raise invalid(f"layouts are {', '.join(_SHAPES)}, and features {', '.join(_FEATURES)}; got {unknown.pop()!r}")
    chosen = [feature for feature in features if draw(st.integers(0, 2)) == 2]
    batch, key_heads, group = (draw(st.integers(1, most)) for most in (2, 2, 3))
    heads, size = key_heads * group, draw(st.sampled_from([16, 8, 64, 80, 128]))
    queries, keys = within(max_products, [draw(extents(max_extent)) for _ in "qk"], batch * heads * size)
    q_lengths, kv_lengths = (
        [most, *(draw(st.integers(1, most)) if "lengths" in chosen else most for _ in range(batch - 1))]
        for most in (queries, keys)
    )

    options = {"chip": draw(one_of(chips, "chips")), "kernel": draw(one_of(kernels, "kernels")), "layout": layout}
    if layout == "BSH":
        options["heads"] = heads
    if "lengths" in chosen or layout == "TND":
        options |= {"q_lengths": q_lengths, "kv_lengths": kv_lengths}
    if "causal" in chosen:
        options["causal"] = draw(st.sampled_from([True, "bottom_right"]))
    if "window" in chosen:
        options["window"] = draw(st.integers(0, keys)), draw(st.integers(0, keys))
    if "mask" in chosen:
        options["mask"] = np.random.default_rng(draw(st.integers(0, 0xFFFF))).random((batch, 1, queries, keys)) < 0.3
    if "bias" in chosen:
        options["bias"] = draw(arrays(dtype, (heads, queries, keys), **values))

    q_shape, k_shape = _SHAPES[layout](q_lengths, heads, size), _SHAPES[layout](kv_lengths, key_heads, size)
    shapes = (q_shape, q_shape, k_shape, k_shape) if backward else (q_shape, k_shape, k_shape)
    tensors = tuple(draw(arrays(dtype, shape, **values)) for shape in shapes)
    return Problem(attention_backward if backward else attention, tensors, options)
