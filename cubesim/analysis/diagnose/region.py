"""Where the wrong elements lie, in a kernel author's words."""

import math

import numpy as np

from cubesim.analysis.diagnose.groups import TILE
from cubesim.ops.traits import Roles
from cubesim.report.display import counted

_LISTED = 4
_PERIODS = (2, 4, 8, 16, 32, 64, 128, 256)
_PLURALS = {"batch": "batches", "query": "queries"}


def projections(wrong: np.ndarray) -> list[np.ndarray]:
    """Along each axis, the indices that have a wrong element."""
    axes = range(wrong.ndim)
    return [np.flatnonzero(wrong.any(tuple(other for other in axes if other != axis))) for axis in axes]


def bounding_box(wrong: np.ndarray) -> tuple[slice, ...]:
    return tuple(slice(int(hits[0]), int(hits[-1]) + 1) for hits in projections(wrong))


def describe(wrong: np.ndarray, roles: Roles = Roles()) -> str:  # noqa: B008
    hits = projections(wrong)
    if all(len(each) == 1 for each in hits):
        return f"element {[int(each[0]) for each in hits]}"
    names = roles.axes or (("element",) if wrong.ndim == 1 else ("row", "column"))
    names = tuple(_PLURALS.get(name, f"{name}s") for name in (*["batch"] * wrong.ndim, *names)[-wrong.ndim :])
    parts = [_along(*axis) for axis in zip(names, hits, wrong.shape, strict=True) if len(axis[1]) < axis[2]]
    tiles = "" if roles.image_rank or wrong.ndim < 2 else _tiles(wrong, hits)
    return "; ".join(filter(None, [", ".join(parts), tiles])) or "all over the output"


def _runs(hits: np.ndarray) -> list[np.ndarray]:
    """Of consecutive indices. Those past the last that can be listed count as one."""
    return np.split(hits, np.flatnonzero(np.diff(hits) > 1)[:_LISTED] + 1)


def _along(name: str, hits: np.ndarray, extent: int) -> str:
    start, stop, runs = int(hits[0]), int(hits[-1]) + 1, _runs(hits)
    if len(runs) == 1:
        is_tail = stop == extent and start and not start % TILE and stop - start < start & -start
        return f"{name} {start}:{stop} of {extent}{' (the tail)' if is_tail else ''}"
    if len(hits) <= _LISTED:
        mirrored = extent > 2 * len(hits) and np.array_equal(hits, extent - 1 - hits[::-1])
        is_border = mirrored and hits[len(hits) // 2 - 1] < 2
        return f"{name} {' and '.join(map(str, hits))} of {extent}{' (the border)' if is_border else ''}"
    for period in _PERIODS:
        phases = np.unique(hits % period)
        repeats = len(hits) >= 0.9 * len(phases) * (extent // period) and extent >= 2 * period
        if repeats and len(phases) == phases[-1] + 1 - phases[0] <= period // 2:
            return f"{name} {phases[0]}:{phases[-1] + 1} of every {period}"
    if len(runs) <= _LISTED:
        return f"{name} {' and '.join(f'{run[0]}:{run[-1] + 1}' for run in runs)} of {extent}"
    return f"{'some ' if len(hits) < 0.9 * (stop - start) else ''}{name} {start}:{stop} of {extent}"


def _tiles(wrong: np.ndarray, hits: list[np.ndarray]) -> str:
    """The one tile that holds them all; or how many of the 16x16 tiles have any, if the ranges do not say so."""
    rows, columns = hits[-2:]
    # The smallest power of two whose aligned block has both the first and the last index.
    sizes = [max(TILE, 1 << int(each[0] ^ each[-1]).bit_length()) for each in (rows, columns)]
    if all(size < extent for size, extent in zip(sizes, wrong.shape[-2:], strict=True)):
        return f"tile ({rows[0] // sizes[0]}, {columns[0] // sizes[1]}) of size {sizes[0]}x{sizes[1]}"
    hit = wrong
    for axis in (-1, -2):
        hit = np.logical_or.reduceat(hit, np.arange(0, wrong.shape[axis], TILE), axis)
    count, in_ranges = int(np.count_nonzero(hit)), math.prod(len(each) for each in projections(hit))
    is_exact = count == in_ranges and all(len(_runs(each)) <= _LISTED for each in hits)
    return "" if hit.all() or is_exact else f"{count:,} of {counted(hit.size, 'tile')} of size {TILE}x{TILE}"
