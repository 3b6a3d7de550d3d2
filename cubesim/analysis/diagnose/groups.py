"""Sums over the rows, columns, tiles and matrices of an output, where a faint fault shows that no element does."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cubesim.formats.blocks import blocks, ceil_div

TILE = 16
_FEWEST_ELEMENTS = 8
_CHUNK_ELEMENTS = 1 << 16
_WIDEST_CHUNK = 1 << 12

Chunk = tuple[slice, slice, slice]


class Grouping(NamedTuple):
    """Each group has this many matrices, rows and columns. None stands for all."""

    name: str
    extents: tuple[int | None, int | None, int | None]

    def steps(self, shape: tuple[int, ...]) -> list[int]:
        return [min(own or extent, extent) for own, extent in zip(self.extents, shape, strict=True)]

    def spread(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """One value a group, in a form that broadcasts to the elements."""
        for axis, step in enumerate(self.steps(shape)):
            if 1 < step < shape[axis]:
                values = values.take(np.arange(shape[axis]) // step, axis)
        return values


_GROUPINGS = (
    Grouping("row", (1, 1, None)),
    Grouping("column", (1, None, 1)),
    Grouping("tile", (1, TILE, TILE)),
    Grouping("matrix", (1, None, None)),
    Grouping("output", (None, None, None)),
)


def as_matrices(x: np.ndarray, image_rank: int = 0) -> np.ndarray:
    """`x` as [matrices, rows, columns]. An image's rows are its channels, and its columns its positions."""
    shape, split = (1, *x.shape), -min(image_rank or 1, x.ndim)
    return x.reshape(math.prod(shape[: split - 1]), shape[split - 1], math.prod(shape[split:]))


def groupings(shape: tuple[int, ...]) -> list[Grouping]:
    """Those that differ for this shape, and whose groups are large enough to tell more than their elements."""
    distinct = {tuple(grouping.steps(shape)): grouping for grouping in _GROUPINGS}
    return [grouping for steps, grouping in distinct.items() if math.prod(steps) >= _FEWEST_ELEMENTS]


def chunks_of_tiles(shape: tuple[int, ...]) -> Iterator[Chunk]:
    matrices, rows, columns = shape
    width = min(columns, _CHUNK_ELEMENTS if rows == 1 else _WIDEST_CHUNK)
    height = min(rows, max(TILE, _CHUNK_ELEMENTS // width // TILE * TILE))
    for some_matrices in blocks(matrices, max(1, _CHUNK_ELEMENTS // (width * height))):
        for some_rows in blocks(rows, height):
            for some_columns in blocks(columns, width):
                yield some_matrices, some_rows, some_columns


def group_sums(
    shape: tuple[int, ...], kinds: Sequence[Grouping], terms: Callable[[Chunk], Sequence[np.ndarray]]
) -> list[np.ndarray]:
    """For each grouping, the sums [terms, *groups] of the float32 arrays that `terms` gives for a chunk."""
    sums: list[np.ndarray] = []
    all_steps = [kind.steps(shape) for kind in kinds]
    for chunk in chunks_of_tiles(shape):
        values = np.stack(terms(chunk))
        sums = sums or [np.zeros((len(values), *map(ceil_div, shape, steps)), np.float32) for steps in all_steps]
        for total, steps in zip(sums, all_steps, strict=True):
            part = values
            for axis in (2, 3, 1):
                part = _sum_runs(part, axis, steps[axis - 1])
            starts = [each.start // step for each, step in zip(chunk, steps, strict=True)]
            total[:, starts[0] :, starts[1] :, starts[2] :][:, : part.shape[1], : part.shape[2], : part.shape[3]] += (
                part
            )
    return sums


def _sum_runs(x: np.ndarray, axis: int, step: int) -> np.ndarray:
    length = x.shape[axis]
    if step == 1 or length == 1:
        return x
    if step >= length:
        return x.sum(axis, keepdims=True)
    if length % step:
        return np.add.reduceat(x, np.arange(0, length, step), axis)
    return x.reshape(*x.shape[:axis], -1, step, *x.shape[axis + 1 :]).sum(axis + 1)
