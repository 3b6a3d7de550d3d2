"""Steps that several kernels share."""

import numpy as np

from benchmarks.fault_study.jobs import Run


def product(run: Run, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The accumulators of `a @ b`, one block of K at a time."""
    a, b = run.wide(a), run.wide(b)
    return sum(a[..., block] @ b[..., block, :] for block in run.blocks(a.shape[-1]))


def strided(x: np.ndarray, shape: tuple[int, int], pitch: int, offset: int = 0) -> np.ndarray:
    """A matrix read from the memory of `x`, with `pitch` elements from row to row."""
    return x.ravel().take(offset + pitch * np.arange(shape[0])[:, None] + np.arange(shape[1]), mode="wrap")


def codes(run: Run, x: np.ndarray) -> np.ndarray:
    """Saturated 8-bit integers, which the reference neither rounds nor clamps."""
    return x if run.working is np.float64 else np.clip(np.rint(x), -128, 127).astype(np.int8)


def silu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-x))


def gelu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
