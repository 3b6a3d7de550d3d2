"""Steps that several kernels share."""

from itertools import product
from typing import Any

import numpy as np

from benchmarks.fault_study.jobs import Run, garbage, spans


def tiles(run: Run, m: int, n: int) -> list[tuple[slice, slice]]:
    return list(product(spans(m, run.tile_m), spans(n, run.tile_n)))


def size(span: slice) -> int:
    return span.stop - span.start


def moved(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def empty(run: Run, *shape: int) -> np.ndarray:
    """A buffer that nothing has cleared."""
    return run.wide(garbage(*shape))


def dot(run: Run, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b`, accumulated over blocks of K."""
    total = np.zeros((len(a), b.shape[1]), run.working)
    for block in run.blocks(len(b)):
        total += run.wide(a[:, block]) @ run.wide(b[block])
    return total


def read(memory: np.ndarray, offset: int, rows: int, columns: int, pitch: int) -> np.ndarray:
    """A strided copy from flat memory, which wraps at its end."""
    return memory.take(offset + pitch * np.arange(rows)[:, None] + np.arange(columns), mode="wrap")


def misread(x: np.ndarray, dtype: Any) -> np.ndarray:
    """A vector's bytes taken as another type, with zeros past their end."""
    return np.frombuffer(x.tobytes() + bytes(8 * x.size), dtype, x.size)


def narrow_sum(run: Run, x: np.ndarray, dtype: Any, lanes: int = 64) -> np.ndarray:
    """The sum along the last axis, which is kept, in lanes that hold only `dtype`."""
    total = np.zeros((*x.shape[:-1], lanes), run.working)
    for span in spans(x.shape[-1], lanes):
        total[..., : size(span)] = run.rounded(total[..., : size(span)] + x[..., span], dtype)
    while total.shape[-1] > 1:
        total = run.rounded(total[..., ::2] + total[..., 1::2], dtype)
    return total


def codes(run: Run, x: np.ndarray, dtype: Any = np.int8) -> np.ndarray:
    """A saturating cast to integers, which the reference leaves out."""
    if run.working is np.float64:
        return x
    return np.clip(np.rint(x), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def silu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-x))


def gelu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))


def turned(x: np.ndarray, mode: str) -> np.ndarray:
    """What a rotary embedding multiplies by the sine."""
    if mode == "half":
        first, second = np.split(x, 2, -1)
        return np.concatenate([-second, first], -1)
    return np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)


def rotary_tables(positions: np.ndarray, width: int, mode: str, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    angles = positions[..., None] * 10000.0 ** (-np.arange(0, width, 2) / width)
    angles = np.concatenate([angles, angles], -1) if mode == "half" else angles.repeat(2, -1)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)
