"""The cube's main loop and the few helpers that several kernels share."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from benchmarks.fault_study.jobs import Run, spans


def tiles(run: Run, m: int, n: int) -> Iterator[tuple[slice, slice]]:
    return product(spans(m, run.tile_m), spans(n, run.tile_n))


def size(span: slice) -> int:
    return span.stop - span.start


def dot(run: Run, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b` in K blocks, which are dealt to `run.splits` accumulators."""
    partials = np.zeros((run.splits, a.shape[0], b.shape[1]), run.working)
    for turn, block in enumerate(run.blocks(a.shape[1])):
        partials[turn % run.splits] += run.wide(a[:, block]) @ run.wide(b[block])
    return partials.sum(0)


def integer_dot(run: Run, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    partials = [a[:, block].astype(np.float64) @ b[block].astype(np.float64) for block in run.blocks(a.shape[1])]
    return sum(partials).astype(np.int32)


def strided(x: np.ndarray, pitch: int) -> np.ndarray:
    """A matrix's memory, read with `pitch` elements from row to row."""
    return np.take(x, np.arange(len(x))[:, None] * pitch + np.arange(x.shape[1]), mode="wrap")


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def gelu_argument(x: np.ndarray) -> np.ndarray:
    """What the tanh form of GELU takes the tanh of."""
    return 0.7978845608028654 * (x + 0.044715 * x * x * x)
