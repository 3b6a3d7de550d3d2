"""Where the wrong elements lie, in a kernel author's words."""

import numpy as np

from cubesim.report.display import counted

TILE = 16
_LISTED = 4
_PERIODS = (2, 4, 8, 16, 32, 64, 128, 256)
_MATRIX_AXES = ("rows", "columns")
_IMAGE_AXES = {1: ("positions",), 2: ("rows", "columns"), 3: ("planes", "rows", "columns")}


def projections(wrong: np.ndarray) -> list[np.ndarray]:
    """Along each axis, the indices that have a wrong element."""
    axes = range(wrong.ndim)
    return [np.flatnonzero(wrong.any(tuple(other for other in axes if other != axis))) for axis in axes]


def bounding_box(wrong: np.ndarray) -> tuple[slice, ...]:
    return tuple(slice(int(hits[0]), int(hits[-1]) + 1) for hits in projections(wrong))


def describe(wrong: np.ndarray, image_rank: int = 0, is_filter: bool = False) -> str:
    """`image_rank` is the number of spatial axes of a convolution's output or filter, or 0 for a matrix."""
    hits = projections(wrong)
    if all(len(each) == 1 for each in hits):
        return f"element {[int(each[0]) for each in hits]}"
    leading = ("filters" if is_filter else "images", "channels")
    names = (*leading, *_IMAGE_AXES[image_rank]) if image_rank else _MATRIX_AXES
    names = ("elements",) if wrong.ndim == 1 else (*["batches"] * wrong.ndim, *names)[-wrong.ndim :]
    parts = [_along(*axis) for axis in zip(names, hits, wrong.shape, strict=True) if len(axis[1]) < axis[2]]
    tiles = "" if image_rank or wrong.ndim < 2 else _tiles(wrong, *hits[-2:])
    return "; ".join(filter(None, [", ".join(parts), tiles])) or "all over the output"


def _along(name: str, hits: np.ndarray, extent: int) -> str:
    start, stop = int(hits[0]), int(hits[-1]) + 1
    if len(hits) == stop - start:
        tail = stop == extent and start and not start % TILE and stop - start < start & -start
        return f"{name} {start}:{stop} of {extent}{' (the tail)' * bool(tail)}"
    if len(hits) <= _LISTED:
        border = (
            extent > 2 * len(hits) and np.array_equal(hits, extent - 1 - hits[::-1]) and hits[len(hits) // 2 - 1] < 2
        )
        return f"{name} {' and '.join(map(str, hits))} of {extent}{' (the border)' * bool(border)}"
    for period in _PERIODS:
        phases = np.unique(hits % period)
        repeats = len(hits) >= 0.9 * len(phases) * (extent // period) and extent >= 2 * period
        if repeats and len(phases) == phases[-1] + 1 - phases[0] <= period // 2:
            return f"{name} {phases[0]}:{phases[-1] + 1} of every {period}"
    return "some " * (len(hits) < 0.9 * (stop - start)) + f"{name} {start}:{stop} of {extent}"


def _tiles(wrong: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> str:
    """The one tile that holds them all, or how many of the 16x16 tiles have any."""
    # The smallest power of two whose aligned block has both the first and the last index.
    sizes = [max(TILE, 1 << int(hits[0] ^ hits[-1]).bit_length()) for hits in (rows, columns)]
    if all(size < extent for size, extent in zip(sizes, wrong.shape[-2:], strict=True)):
        return f"tile ({rows[0] // sizes[0]}, {columns[0] // sizes[1]}) of size {sizes[0]}x{sizes[1]}"
    hit = wrong
    for axis in (-1, -2):
        hit = np.logical_or.reduceat(hit, np.arange(0, wrong.shape[axis], TILE), axis)
    count = int(np.count_nonzero(hit))
    return "" if hit.all() else f"{count:,} of {counted(hit.size, 'tile')} of size {TILE}x{TILE}"
