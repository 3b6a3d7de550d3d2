"""Look the device's values up in the right output: blocks that were moved, repeated, or added to another."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import FITTED, Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import FRACTAL, TILE_SIZES, Mismatch, Patch, finite, rms
from cubesim.analysis.diagnose.causes.solvers.foreign_blocks import MATRIX_CAUSES
from cubesim.analysis.diagnose.causes.solvers.lines import coefficients
from cubesim.analysis.diagnose.subject import values_at
from cubesim.formats.blocks import blocks
from cubesim.formats.catalog import FLOAT32, FLOAT64
from cubesim.formats.convert import widen

_VOTERS, _FEWEST_VOTERS = 12, 4
_MOST_MATCHES = 1 << 17
_CHUNK_ELEMENTS = 1 << 17
_RUN = 8


def moved_blocks(patch: Patch) -> Iterator[Hypothesis]:
    mismatch = patch.mismatch
    voters = _voters(patch)
    points, device, error, slack = (x[voters] for x in (patch.points, patch.device, patch.error, patch.slack))
    if len(np.unique(device)) < _FEWEST_VOTERS or np.median(abs(error) / slack) < 4:
        return
    if offset := _offset(mismatch.expected, points, device, 3 * slack + np.median(patch.noise)):
        yield from _moved(patch, int(points[0]), offset)
        return
    # What the accumulator held: another tile's result, which may itself have been added to.
    precision = 0 if mismatch.format.is_integer else 2.0**-mismatch.format.fraction_bits
    reach = 2 * slack + abs(error) * precision + np.median(patch.noise)
    for source in (mismatch.expected, mismatch.device):
        if offset := _offset(source, points, error, reach):
            explanation = (
                f"The result that belongs {_distance(mismatch, int(points[0]), offset)} was still in the accumulator"
            )
            predict = partial(
                lambda source, offset, patch: patch.unrounded + _shifted(source, patch, offset), source, offset
            )
            yield Hypothesis(Cause.UNCLEARED_ACCUMULATOR, explanation, predict, freedom=2 * FITTED, precision=precision)


def scattered_runs(patch: Patch) -> Iterator[Hypothesis]:
    """Short runs of the device's memory are right, but each belongs somewhere else."""
    mismatch = patch.mismatch
    offsets: list[int] = []
    for start in patch.points[patch.wrong][:: max(1, np.count_nonzero(patch.wrong) // 3)][:3] // _RUN * _RUN:
        run = Patch(
            mismatch, mismatch.plain, np.zeros(1, np.int64), np.arange(start, min(start + _RUN, mismatch.device.size))
        )
        if len(np.unique(run.device)) > _RUN // 2 and np.median(abs(run.error) / run.slack) >= 8:
            offsets += filter(
                None, [_offset(mismatch.expected, run.points[0], run.device[0], 3 * run.slack[0], share=1)]
            )
    if len(offsets) >= 2:
        explanation = (
            f"Runs of right results lie in the wrong places: one belongs {offsets[0]:+} elements on, "
            f"another {offsets[1]:+}"
        )
        yield Hypothesis(
            Cause.MISPLACED_OUTPUT, explanation, support="The sampled runs were found in the right output."
        )


def _voters(patch: Patch) -> tuple[np.ndarray, np.ndarray]:
    """Some wrong elements from the middle of a patch that lie close together in memory."""
    rows, columns = np.nonzero(patch.wrong & np.isfinite(patch.device))
    order = np.argsort(patch.points[rows, columns])
    chosen = order[len(order) // 2 // len(patch.columns) * len(patch.columns) :][:_VOTERS]
    return rows[chosen], columns[chosen]


def _offset(source: np.ndarray, points: np.ndarray, values: np.ndarray, reach: np.ndarray, share: float = 0.75) -> int:
    """The distance from `points` at which most of the values lie in `source`, or 0."""
    # The largest value is the rarest, and the likeliest to be told from its neighbours.
    lead, flat, matches = int(np.argmax(abs(values) / reach)), source.reshape(-1), []
    for chunk in blocks(flat.size, _CHUNK_ELEMENTS):
        wide = widen(flat[chunk], FLOAT32 if flat.itemsize <= 2 else FLOAT64)
        matches.append(chunk.start + np.flatnonzero(abs(wide - float(values[lead])) <= float(reach[lead])))
    offsets = np.concatenate(matches) - points[lead]
    offsets = offsets[np.argsort(abs(offsets), kind="stable")[:_MOST_MATCHES]]
    misses = np.zeros(len(offsets), np.int64)
    for point, value, allowed in zip(points, values, reach, strict=True):
        misses += ~(abs(values_at(flat, np.clip(point + offsets, 0, flat.size - 1)) - value) <= allowed)
        kept = (misses <= (1 - share) * len(points)) & (offsets != 0)
        offsets, misses = offsets[kept], misses[kept]
    return int(offsets[misses.argmin()]) if len(offsets) else 0


def _shifted(source: np.ndarray, patch: Patch, offset: int) -> np.ndarray:
    return values_at(source, (patch.points + offset) % source.size)


def _moved(patch: Patch, point: int, offset: int) -> Iterator[Hypothesis]:
    mismatch, width = patch.mismatch, patch.mismatch.plain.shape[1]
    predict = partial(_shifted, mismatch.expected, offset=offset)
    (own, *place), (other, *source) = (
        mismatch.holding(each % mismatch.device.size) for each in (point, point + offset)
    )
    if other is not own and place == source and other.label.text and own.k:
        explanation = f"The result of {other.label.text} lies in the place of {own.label.text}"
        yield Hypothesis(
            MATRIX_CAUSES.get(own.label.kind, Cause.WRONG_BATCH),
            explanation,
            predict,
            freedom=FITTED,
            final=True,
            precision=2.0**-22,
        )
    if not patch.matrix.k:
        explanation = f"An empty sum holds the result that belongs {_distance(mismatch, point, offset)}"
        yield Hypothesis(Cause.UNCLEARED_ACCUMULATOR, explanation, predict, freedom=2 * FITTED, final=True)
        return
    repeated = not mismatch.wrong.flat[(point + offset) % mismatch.device.size]
    explanation = (
        f"The elements {'repeat' if repeated else 'hold'} the results that belong {_distance(mismatch, point, offset)}"
    )
    yield Hypothesis(Cause.MISPLACED_OUTPUT, explanation, predict, freedom=2 * FITTED, final=True)

    row, column = divmod(point + offset, width)
    if row and not (point - column) % row and (stride := (point - column) // row) > 0:
        explanation = f"The output's rows were stored {stride} elements apart, not {width}"
        yield Hypothesis(
            Cause.WRONG_STRIDE,
            explanation,
            partial(_strided, stride),
            freedom=2 * FITTED,
            final=True,
            second_choice=True,
        )


def _strided(stride: int, patch: Patch) -> np.ndarray:
    """Zeros lie between the rows, and of two that overlap the later one wins."""
    height, width = patch.mismatch.plain.shape
    rows = np.minimum(patch.points // stride, height - 1)
    columns = patch.points - rows * stride
    return np.where(
        columns < width, values_at(patch.mismatch.expected, rows * width + np.minimum(columns, width - 1)), 0
    )


def _distance(mismatch: Mismatch, point: int, offset: int) -> str:
    shape = mismatch.device.shape
    steps = np.subtract(
        np.unravel_index((point + offset) % mismatch.device.size, shape), np.unravel_index(point, shape)
    )
    return f"{steps.tolist()} further on ({offset:+} elements)"


def mixed_rows(patch: Patch) -> Iterator[Hypothesis]:
    """Each row is a blend of its own result and an earlier tile's, as from running sums that were never reset."""
    mismatch, matrix, few = patch.mismatch, patch.matrix, patch.thinned(8, 128)
    if len(few.columns) < FRACTAL or rms(few.error) < 4 * rms(few.slack):
        return
    distances = [size * matrix.strides[0] for size in (1, *TILE_SIZES) if size <= few.rows[-1]]
    distances += [matrix.start - each.start for each in mismatch.products[max(matrix.number - 1, 0) : matrix.number]]
    for source, distance in itertools.product((mismatch.expected, mismatch.device), distances):
        basis = finite(np.stack([few.unrounded, _shifted(source, few, -distance)], -1))
        shares = np.linalg.pinv(basis) @ few.error[..., None]
        left = rms(few.error - (basis @ shares)[..., 0])
        alone = rms(few.error - basis[..., 0] * coefficients(few, basis[..., 0], 1))
        if left <= min(2 * rms(few.slack), alone / 4):
            where = _distance(mismatch, int(few.points.flat[-1]), -distance)
            explanation = f"Each row is a blend of its own result and the one that belongs {where}"
            yield Hypothesis(
                Cause.UNCLEARED_ACCUMULATOR, explanation, support="Two numbers a row reproduce the sampled rows."
            )
            return
