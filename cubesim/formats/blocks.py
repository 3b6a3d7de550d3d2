"""Ceiling division, and cutting ranges and arrays into parts.

A *block* has a length that the hardware or a format fixes. A *chunk* is a part of an array, cut only to bound memory.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from cubesim.jit.integers import ceil_div, round_up

__all__ = ["ALL", "Chunk", "blocks", "ceil_div", "chunks", "chunks_that_fit", "in_blocks", "part", "round_up"]

Chunk: TypeAlias = tuple[slice, ...]

ALL = slice(None)
CHUNK_ELEMENTS = 1 << 22


def blocks(length: int, size: int) -> list[slice]:
    """`range(length)` in slices of `size`. The last may be shorter."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def in_blocks(x: np.ndarray, size: int, axis: int = -1) -> np.ndarray:
    """`x` with one axis made into two, [blocks, size]. Zeros fill the last block."""
    axis %= x.ndim
    count = ceil_div(x.shape[axis], size)
    if missing := count * size - x.shape[axis]:
        x = np.concatenate([x, np.zeros((*x.shape[:axis], missing, *x.shape[axis + 1 :]), x.dtype)], axis)
    return x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])


def chunks(
    shape: tuple[int, ...], free_axes: int | None = None, weight: int = 1, limit: int | None = None
) -> Iterator[Chunk]:
    """Chunks of at most `limit` elements, where each entry of `shape` stands for `weight` elements.

    Without `free_axes`, they are consecutive runs of a C-ordered array.
    """
    most = limit or CHUNK_ELEMENTS
    if 0 < math.prod(shape) * weight <= most:  # the usual small call
        return iter([tuple([slice(0, extent) for extent in shape])])
    in_order = len(shape) if free_axes is None else free_axes
    return chunks_that_fit(shape, lambda *extents: math.prod(extents) * weight <= most, in_order)


def chunks_that_fit(shape: tuple[int, ...], fits: Callable[..., bool], free_axes: int) -> Iterator[Chunk]:
    """Halve axes until `fits(*extents)`: the first `free_axes` in order, then whichever is the longest."""
    pending = [tuple([slice(0, extent) for extent in shape])] if all(shape) else []
    while pending:
        chunk = pending.pop()
        extents = [each.stop - each.start for each in chunk]
        if max(extents, default=1) == 1 or fits(*extents):
            yield chunk
            continue
        axis = next((i for i in range(free_axes) if extents[i] > 1), extents.index(max(extents)))
        start, stop = chunk[axis].start, chunk[axis].stop
        for half in (slice((start + stop) // 2, stop), slice(start, (start + stop) // 2)):
            pending.append((*chunk[:axis], half, *chunk[axis + 1 :]))


def part(x: np.ndarray, chunk: Chunk) -> np.ndarray:
    """The part of an array that broadcasts to a chunk of the full shape."""
    index = [ALL if extent == 1 else each for extent, each in zip(x.shape[::-1], chunk[::-1], strict=False)]
    key: Any = (..., *index[::-1])
    return x[key]
