"""K schedules, addmm, grouped matmul, and the layers of a decoding step."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np

import cubesim
from benchmarks.harness import Row, race

_PEER = "NumPy float64 matmul"


def rows() -> Iterator[Row]:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return cubesim.cast(random.standard_normal(shape, np.float32), "fp16")

    a, b, c = normal(1280, 2048), normal(2048, 1280), normal(1280, 1280)
    wide_a, wide_b, wide_c = (x.astype(np.float64) for x in (a, b, c))
    for name in ("shuffled", "slices", "stream_k"):
        ours = partial(cubesim.matmul, a, b, schedule=name)
        yield race(f"`matmul` fp16 1280x1280x2048, {name}", ours, _PEER, lambda: wide_a @ wide_b, None)
    ours = partial(cubesim.addmm, c, a, b, beta=0.5, alpha=2)
    yield race("`addmm` fp16 1280x1280x2048", ours, _PEER, lambda: 0.5 * wide_c + 2 * (wide_a @ wide_b), None)

    tokens, experts = normal(4096, 512), normal(64, 512, 512)
    wide_tokens, wide_experts = tokens.astype(np.float64), experts.astype(np.float64)
    ends = np.sort(random.integers(0, 4097, 64))
    yield race(
        "`grouped_matmul` fp16, 64 experts of 512x512",
        partial(cubesim.grouped_matmul, tokens, experts, ends),
        f"{_PEER} per group",
        lambda: [wide_tokens[start:stop] @ wide_experts[i] for i, (start, stop) in enumerate(pairwise([0, *ends]))],
        None,
    )

    x, w = normal(1, 4096), normal(4096, 4096)
    codes, scale = random.integers(-128, 128, w.shape, np.int8).T, normal(4096)
    nibbles, group_scales = cubesim.cast(codes >> 4, "int4"), normal(32, 4096)
    wide_x, wide_w = x.astype(np.float64), w.astype(np.float64)
    stock = partial(cubesim.quant_matmul, x, kernel="stock")
    for name, ours in {
        "`linear` fp16, 950": partial(cubesim.linear, x, w, chip="950"),
        "`quant_matmul` W8A16": partial(stock, codes, b_scale=scale),
        "`quant_matmul` W4A16": partial(stock, nibbles, b_scale=group_scales, group_size=128),
    }.items():
        yield race(f"{name}, one row by 4096²", ours, _PEER, lambda: wide_x @ wide_w.T, None)
