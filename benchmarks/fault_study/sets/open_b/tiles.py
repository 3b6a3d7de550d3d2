"""Steps that several kernels share."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from benchmarks.fault_study.jobs import Run, spans


def tiles(run: Run, m: int, n: int) -> Iterator[tuple[slice, slice]]:
    return product(spans(m, run.tile_m), spans(n, run.tile_n))


def gemm(run: Run, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The accumulators of `a @ b`, one K block at a time."""
    a, b = run.wide(a), run.wide(b)
    return sum(a[..., block] @ b[..., block, :] for block in run.blocks(a.shape[-1]))


def integer_gemm(run: Run, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """int32 accumulators; float64 holds these sums exactly."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    return sum((a[:, block] @ b[block]).astype(np.int32) for block in run.blocks(len(b)))


def with_pitch(x: np.ndarray, pitch: int) -> np.ndarray:
    """A matrix's memory, read as if its rows were `pitch` elements apart."""
    return np.take(x, np.arange(len(x))[:, None] * pitch + np.arange(x.shape[1]), mode="wrap")


def to_int8(run: Run, x: np.ndarray) -> np.ndarray:
    return x if run.working is np.float64 else np.clip(np.rint(x), -128, 127).astype(np.int8)


def silu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-x))


def tanh_gelu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
