"""A user's composition against the built-in operator, and what analysing one costs."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import cubesim
from benchmarks.harness import Row, race
from cubesim import vector

BLOCK = 128


@cubesim.operator
def flash(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    largest, total, out = np.full((*q.shape[:-1], 1), -np.inf, np.float32), 0.0, 0.0
    for start in range(0, k.shape[-2], BLOCK):
        keys, values = k[..., start : start + BLOCK, :], v[..., start : start + BLOCK, :]
        scores = vector.mul(cubesim.mmad(q, keys.mT), q.shape[-1] ** -0.5)
        previous, largest = largest, vector.maximum(largest, vector.reduce_max(scores, keepdims=True))
        p, decay = vector.exp(vector.sub(scores, largest)), vector.exp(vector.sub(previous, largest))
        total = vector.mul_add(decay, total, vector.reduce_sum(p, keepdims=True))
        out = vector.mul_add(decay, out, cubesim.mmad(cubesim.cast(p, q.dtype), values))
    return vector.divide(out, total, out_dtype=q.dtype)


def rows() -> Iterator[Row]:
    operands = cubesim.cast(np.random.default_rng(0).standard_normal((3, 1, 4, 1024, 128)), "bf16")
    composed, built_in = partial(flash, *operands), partial(cubesim.attention, *operands, block=BLOCK, chip="910b")
    yield race("a composed flash attention, 4x1024x128 bf16", composed, "`attention`", built_in, 0.7)
    yield race("`predict` of it", partial(cubesim.predict, flash, *operands), "the composition", composed, None)
