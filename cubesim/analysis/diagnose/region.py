"""Where the wrong elements lie, in a kernel author's words."""

import math
from typing import NamedTuple

import numpy as np

from cubesim.analysis.diagnose.groups import TILE
from cubesim.formats.blocks import in_blocks
from cubesim.ops.traits import Roles
from cubesim.report.display import counted

_LISTED = 4
_PERIODS = (2, 4, 8, 16, 32, 64, 128, 256)
_PLURALS = {"batch": "batches", "query": "queries"}


class _Hits(NamedTuple):
    """The indices along one axis that have a wrong element. As a list they could outweigh the output."""

    mask: np.ndarray
    start: int
    stop: int
    total: int

    @classmethod
    def along(cls, wrong: np.ndarray, axis: int) -> "_Hits":
        mask = np.asarray(wrong.any(tuple(other for other in range(wrong.ndim) if other != axis)))
        return cls(mask, int(mask.argmax()), len(mask) - int(mask[::-1].argmax()), int(np.count_nonzero(mask)))

    def runs(self) -> list[tuple[int, int]]:
        """Of consecutive indices: those that can be listed, and one more."""
        found, start = list[tuple[int, int]](), self.start
        while start < self.stop and len(found) <= _LISTED:
            stop = start + int(self.mask[start : self.stop].argmin() or self.stop - start)
            found.append((start, stop))
            start = stop + int(self.mask[stop:].argmax()) if stop < self.stop else stop
        return found


def _projections(wrong: np.ndarray) -> list[_Hits]:
    return [_Hits.along(wrong, axis) for axis in range(wrong.ndim)]


def bounding_box(wrong: np.ndarray) -> tuple[slice, ...]:
    return tuple(slice(hits.start, hits.stop) for hits in _projections(wrong))


def describe(wrong: np.ndarray, roles: Roles = Roles()) -> str:  # noqa: B008
    hits = _projections(wrong)
    if all(each.total == 1 for each in hits):
        return f"element {[each.start for each in hits]}"
    names = roles.axes or (("element",) if wrong.ndim == 1 else ("row", "column"))
    names = tuple(_PLURALS.get(name, f"{name}s") for name in (*["batch"] * wrong.ndim, *names)[-wrong.ndim :])
    parts = [_along(name, each) for name, each in zip(names, hits, strict=True) if each.total < len(each.mask)]
    tiles = "" if roles.image_rank or wrong.ndim < 2 else _tiles(wrong, hits)
    return "; ".join(filter(None, [", ".join(parts), tiles])) or "all over the output"


def _along(name: str, hits: _Hits) -> str:
    (mask, start, stop, total), extent, runs = hits, len(hits.mask), hits.runs()
    if len(runs) == 1:
        is_tail = stop == extent and start and not start % TILE and stop - start < start & -start
        return f"{name} {start}:{stop} of {extent}{' (the tail)' if is_tail else ''}"
    if total <= _LISTED:
        indices = np.flatnonzero(mask)
        is_border = extent > 2 * total and np.array_equal(mask, mask[::-1]) and indices[total // 2 - 1] < 2
        return f"{name} {' and '.join(map(str, indices))} of {extent}{' (the border)' if is_border else ''}"
    for period in _PERIODS:
        phases = np.flatnonzero(in_blocks(mask, period).any(0))
        repeats = total >= 0.9 * len(phases) * (extent // period) and extent >= 2 * period
        if repeats and len(phases) == phases[-1] + 1 - phases[0] <= period // 2:
            return f"{name} {phases[0]}:{phases[-1] + 1} of every {period}"
    if len(runs) <= _LISTED:
        return f"{name} {' and '.join(f'{first}:{last}' for first, last in runs)} of {extent}"
    return f"{'some ' if total < 0.9 * (stop - start) else ''}{name} {start}:{stop} of {extent}"


def _tiles(wrong: np.ndarray, hits: list[_Hits]) -> str:
    """The one tile that holds them all; or how many of the 16x16 tiles have any, if the ranges do not say so."""
    rows, columns = hits[-2:]
    # The smallest power of two whose aligned block has both the first and the last index.
    sizes = [max(TILE, 1 << (each.start ^ each.stop - 1).bit_length()) for each in (rows, columns)]
    if all(size < extent for size, extent in zip(sizes, wrong.shape[-2:], strict=True)):
        return f"tile ({rows.start // sizes[0]}, {columns.start // sizes[1]}) of size {sizes[0]}x{sizes[1]}"
    hit = wrong
    for axis in (-1, -2):
        hit = np.logical_or.reduceat(hit, np.arange(0, wrong.shape[axis], TILE), axis)
    count, in_ranges = int(np.count_nonzero(hit)), math.prod(each.total for each in _projections(hit))
    is_exact = count == in_ranges and all(len(each.runs()) <= _LISTED for each in hits)
    return "" if hit.all() or is_exact else f"{count:,} of {counted(hit.size, 'tile')} of size {TILE}x{TILE}"
