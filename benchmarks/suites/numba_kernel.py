"""A user's tiled numba kernel against one call on the whole matrices."""

from collections.abc import Iterator
from functools import partial

import numba
import numpy as np

import cubesim
from benchmarks.harness import Row, race
from benchmarks.suites.matmul import normal
from cubesim.numba import mmad

TILE = 128


@numba.njit
def tiled(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    out = np.zeros((a.shape[0], b.shape[1]), np.float32)
    for i in range(0, a.shape[0], TILE):
        for j in range(0, b.shape[1], TILE):
            for k in range(0, a.shape[1], TILE):
                acc = out[i : i + TILE, j : j + TILE]
                mmad(acc, a[i : i + TILE, k : k + TILE], b[k : k + TILE, j : j + TILE], "fp16", "910b")
    return out


def rows() -> Iterator[Row]:
    a, b = normal(1024, 1024, dtype="fp16"), normal(1024, 1024, dtype="fp16")
    ours, whole = partial(tiled, a.astype(np.float32), b.astype(np.float32)), partial(cubesim.mmad, a, b)
    yield race("`cubesim.numba.mmad` on 128³ tiles of 1024³", ours, "`mmad` on the whole", whole, 0.5)
