"""The last, short tile of a matrix was put into its buffer at one pitch, and taken out at another; or stored whole."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.walks import Walk, other_pitches
from cubesim.analysis.diagnose.causes.hypothesis import FITTED, Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import FRACTAL, TILE_SIZES, Patch
from cubesim.analysis.diagnose.causes.solvers.lines import LINES
from cubesim.analysis.diagnose.subject import values_at
from cubesim.formats.blocks import round_up
from cubesim.ops.products import dots

_ALIGNMENTS = (8, 16, 32)
_FEWEST_MOVED = 4


class _Tail(NamedTuple):
    """The tiles from `start` on along `axis`. Their buffer holds runs along it: rows, or columns of fractals."""

    axis: int
    start: int
    breadth: int  # of a tile, along the other axis
    walk: Walk


def tail_pitches(patch: Patch) -> Iterator[Hypothesis]:
    few = patch.thinned(12, 12)
    telling = few.wrong & (abs(few.error) > 4 * few.slack)
    if np.count_nonzero(telling) < _FEWEST_MOVED:
        return
    for tail in _tails(few):
        values = _read(tail, few)
        hits = telling & (abs(values - few.device) < abs(few.error) / 4)
        if hits.sum() > telling.sum() / 2 and np.count_nonzero(values[hits]) >= _FEWEST_MOVED:
            runs, unit = f"{LINES[tail.axis]}s", "elements"
            if _side_by_side(tail, few) > 1:
                runs, unit = "columns of fractals", "rows"
            tiles = f"In the tiles of the last {tail.walk.unit} {LINES[1 - tail.axis]}s"
            explanation = f"{tiles}, the buffer's {runs} {tail.walk.pitches(unit)}"
            yield Hypothesis(Cause.WRONG_STRIDE, explanation, partial(_read, tail), freedom=FITTED, final=True)


def spilled_rows(patch: Patch) -> Iterator[Hypothesis]:
    """A last tile that is not cut to the matrix's width reads on into the next k, and writes on into the next row."""
    width = patch.matrix.shape[1]
    spill = next((each for each in sorted(-width % size for size in TILE_SIZES) if patch.columns[-1] < each), width)
    if patch.product is None or patch.matrix.strides != (width, 1) or spill >= width:
        return

    def predict(patch: Patch) -> np.ndarray | None:
        if patch.product is None:
            return None
        above = replace(patch, rows=np.maximum(patch.rows - 1, 0))
        spilled = dots(above.factors[0], np.roll(patch.factors[1], -1, 1))
        return np.where((patch.rows[:, None] > 0) & (patch.columns < spill), spilled, patch.unrounded)

    explanation = f"The last tile ran {spill} columns past the {width} of each row, and on into the next row"
    yield Hypothesis(Cause.MISPLACED_OUTPUT, explanation, predict, freedom=8, stated=True)


def _tails(patch: Patch) -> Iterator[_Tail]:
    """Those that the patch reaches into. The other pitch is the tail's length aligned, or a whole tile's."""
    for axis, lines in enumerate((patch.rows, patch.columns)):
        extent, across = patch.matrix.shape[axis], patch.matrix.shape[1 - axis]
        tails = {
            (extent % size, round_up(extent % size, alignment))
            for size in TILE_SIZES
            for alignment in (*_ALIGNMENTS, size)
            if lines[len(lines) // 2] >= extent - extent % size > 0 and extent % size % alignment
        }
        breadths = [*(size for size in TILE_SIZES if size < across), across]
        for (length, pitch), breadth in itertools.product(sorted(tails), breadths):
            yield from (_Tail(axis, extent - length, breadth, walk) for walk in other_pitches(length, pitch))


def _side_by_side(tail: _Tail, patch: Patch) -> int:
    """A convolution's rows are its positions, which follow one another in memory."""
    return 1 if tail.axis or patch.mismatch.roles.image_rank else FRACTAL


def _read(tail: _Tail, patch: Patch) -> np.ndarray:
    """Zeros lie in the padding, and beyond the tile."""
    axis, matrix, length = tail.axis, patch.matrix, tail.walk.unit
    indices = patch.rows[:, None], patch.columns
    along, across, side_by_side = indices[axis] - tail.start, indices[1 - axis], _side_by_side(tail, patch)
    own_run = across % tail.breadth // side_by_side
    used = tail.walk.addresses(own_run * length + along)
    run, place = np.divmod(used, length)
    line = across + (run - own_run) * side_by_side
    held = (used >= 0) & (line // tail.breadth == across // tail.breadth) & (line < matrix.shape[1 - axis])
    held &= tail.start + place < matrix.shape[axis]
    points = matrix.start + (tail.start + place) * matrix.strides[axis] + line * matrix.strides[1 - axis]
    moved = np.where(held, values_at(patch.mismatch.expected, np.where(held, points, 0)), 0)
    return np.where(along >= 0, moved, patch.expected)
