"""Steps that the kernels share."""

from typing import Any

import numpy as np

from benchmarks.fault_study.jobs import Run, spans


def cube(run: Run, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A product accumulated over K blocks, in `run.splits` partial sums."""
    a, b, blocks = run.wide(a), run.wide(b), run.blocks(a.shape[-1])
    return sum(sum(a[..., k] @ b[..., k, :] for k in blocks[split :: run.splits]) for split in range(run.splits))


def tiles(run: Run, m: int, n: int) -> list[tuple[slice, slice]]:
    return [(rows, columns) for rows in spans(m, run.tile_m) for columns in spans(n, run.tile_n)]


def strided(x: np.ndarray, stride: int, width: int | None = None) -> np.ndarray:
    """The rows of x, read `stride` elements apart. Reads past the end wrap around."""
    starts = np.arange(x.size // x.shape[-1])[:, None] * stride
    return x.take(starts + np.arange(width or x.shape[-1]), mode="wrap").reshape(*x.shape[:-1], -1)


def padded(x: np.ndarray, multiple: int, value: float = 0) -> np.ndarray:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % multiple)], constant_values=value)


def misread(x: np.ndarray, dtype: Any) -> np.ndarray:
    """The bytes of x, taken as another dtype."""
    return np.resize(np.ascontiguousarray(x).ravel().view(dtype), x.shape)


def codes(run: Run, x: np.ndarray) -> np.ndarray:
    return x if run.working is np.float64 else np.clip(np.rint(x), -128, 127).astype(np.int8)


def silu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-x))


def gelu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))


def rstd(run: Run, x: np.ndarray, eps: float = 1e-6) -> np.ndarray:
    return 1 / np.sqrt(run.sum(x * x) / x.shape[-1] + eps)
