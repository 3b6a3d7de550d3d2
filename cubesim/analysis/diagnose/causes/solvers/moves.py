"""Look the device's values up in the right output: blocks that were moved, repeated, or added to another."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.walks import Walk
from cubesim.analysis.diagnose.causes.hypothesis import FITTED, Hypothesis, is_island
from cubesim.analysis.diagnose.causes.mismatch import FRACTAL, TILE_SIZES, Mismatch, Patch, finite, rms, spread
from cubesim.analysis.diagnose.causes.solvers.foreign_blocks import matrix_cause
from cubesim.analysis.diagnose.causes.solvers.lines import coefficients
from cubesim.analysis.diagnose.subject import values_at
from cubesim.formats.blocks import blocks
from cubesim.formats.catalog import FLOAT32, FLOAT64
from cubesim.formats.convert import widen

_VOTERS, _FEWEST_VOTERS = 12, 4
_MOST_MATCHES = 1 << 17
_CHUNK_ELEMENTS = 1 << 17
_RUN, _PLACES = 8, 6


def moved_blocks(patch: Patch) -> Iterator[Hypothesis]:
    mismatch = patch.mismatch
    voters = _voters(patch)
    points, device, error, slack = (x[voters] for x in (patch.points, patch.device, patch.error, patch.slack))
    if len(np.unique(device)) < _FEWEST_VOTERS or np.median(abs(error) / slack) < 4:
        return
    if offset := _offset(mismatch.expected, points, device, 3 * slack + np.median(patch.noise)):
        yield from _moved(patch, int(points[0]), offset)
        return
    if not patch.unrounded[patch.wrong].any():
        return  # nothing shows that any result was added to the old data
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
    """Short runs of the device's memory are right, but each belongs somewhere else. Their neighbours tell why."""
    mismatch, shape = patch.mismatch, patch.mismatch.expected.shape
    points, width = patch.points[patch.wrong & (patch.device != 0)], shape[-1]
    starts = [int(each - each % width % _RUN) for each in points[spread(len(points), _PLACES)]]
    steps = dict.fromkeys([1, *(math.prod(shape[axis:]) for axis in range(1, len(shape))), -1])
    for step in steps:
        moved = {start: offset for start in starts[: _PLACES // 2] if (offset := _run_offset(mismatch, start, step))}
        if not moved:
            continue
        moved |= {start: offset for start in starts[_PLACES // 2 :] if (offset := _run_offset(mismatch, start, step))}
        if len(moved) < 2:
            continue
        support = "The sampled runs were found in the right output."
        if step != 1:
            explanation = f"Results that belong {step:+} elements apart lie side by side"
            yield Hypothesis(Cause.TRANSPOSED_OUTPUT, explanation, support=support)
            return
        pitch = math.prod(shape[-max(mismatch.roles.image_rank, 1) :])
        beside, below, above = (
            [found - offset for start, offset in moved.items() if (found := _run_offset(mismatch, start + distance))]
            for distance in (FRACTAL, pitch, -pitch)
        )
        drift = np.sign(np.diff([moved[start] for start in sorted(moved)]))
        line = "channel" if mismatch.roles.image_rank else "row"
        drifts = abs(drift.sum()) >= 3
        if beside and np.median(beside) == width - FRACTAL != 0:
            cause, words = Cause.FRACTAL_OUTPUT, "each 16 belong a row below the 16 before, as in a fractal"
        elif np.count_nonzero(below or above) > len(below or above) / 2 or drifts:
            cause, words = Cause.WRONG_STRIDE, f"their distance from their own changes with each {line}"
        else:
            cause, words = Cause.MISPLACED_OUTPUT, "one belongs {:+} elements on, another {:+}".format(*moved.values())
        yield Hypothesis(cause, f"Runs of right results lie in the wrong places: {words}", support=support)
        return


def _run_offset(mismatch: Mismatch, start: int, step: int = 1) -> int:
    """How far from `start` the right output has the device's run of values, `step` apart; or 0."""
    columns = np.arange(start, min(start + _RUN, mismatch.device.size))
    if start < 0 or len(columns) < _RUN:
        return 0
    run = Patch(mismatch, mismatch.plain, np.zeros(1, np.int64), columns)
    if len(np.unique(run.device)) <= _RUN // 2 or np.std(run.device) < 6 * np.median(run.slack):
        return 0
    return _offset(mismatch.expected, start + step * np.arange(_RUN), run.device[0], 2 * run.slack[0], share=1)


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
    mismatch = patch.mismatch
    predict = partial(_shifted, mismatch.expected, offset=offset)
    (own, *place), (other, *source) = (
        mismatch.holding(each % mismatch.device.size) for each in (point, point + offset)
    )
    if other is not own and place == source and other.label.text and own.k and own.shape == other.shape:
        explanation = f"The result of {other.label.text} lies in the place of {own.label.text}"
        yield Hypothesis(
            matrix_cause(own, other),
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
    is_stale = repeated and offset < 0 and is_island(mismatch)
    yield Hypothesis(
        Cause.MISPLACED_OUTPUT, explanation, predict, freedom=2 * FITTED, final=True, second_choice=is_stale
    )
    if is_stale:
        explanation += ", as when a buffer is read before it is refilled"
        yield Hypothesis(Cause.STALE_BUFFER, explanation, predict, freedom=2 * FITTED, final=True)

    shape = mismatch.expected.shape
    for axis in range(len(shape) - 1):
        length = math.prod(shape[axis + 1 :])
        lines = "rows" if axis == len(shape) - 2 else f"indices along axis {axis}"
        inside = axis == len(shape) - 2 or mismatch.roles.image_rank or length == patch.matrix.strides[0]
        cause = Cause.WRONG_STRIDE if inside else Cause.WRONG_BATCH
        line, within = divmod(point + offset, length)
        if line and not (point - within) % line and (stride := (point - within) // line) > 0:
            explanation = f"The output's {lines} were stored {stride} elements apart, not {length}"
            predict = partial(_stored_apart, length, stride)
            yield Hypothesis(cause, explanation, predict, freedom=2 * FITTED, final=True, second_choice=True)
        line = point // length
        if line and not offset % line and (stride := length + offset // line) > 0:
            explanation = f"The {lines} hold the results that belong {stride} elements apart, not {length}"
            predict = partial(_loaded_apart, Walk(length, math.prod(shape[: axis + 1]), stride))
            yield Hypothesis(cause, explanation, predict, freedom=2 * FITTED, final=True, second_choice=True)


def _stored_apart(length: int, stride: int, patch: Patch) -> np.ndarray:
    """Zeros lie between the lines, and of two that overlap the later one wins."""
    expected = patch.mismatch.expected
    lines = np.minimum(patch.points // stride, expected.size // length - 1)
    places = patch.points - lines * stride
    return np.where(places < length, values_at(expected, lines * length + np.minimum(places, length - 1)), 0)


def _loaded_apart(walk: Walk, patch: Patch) -> np.ndarray:
    return values_at(patch.mismatch.expected, walk.addresses(patch.points) % patch.mismatch.expected.size)


def _distance(mismatch: Mismatch, point: int, offset: int) -> str:
    shape = mismatch.device.shape
    steps = np.subtract(
        np.unravel_index((point + offset) % mismatch.device.size, shape), np.unravel_index(point, shape)
    )
    return f"{steps.tolist()} further on ({offset:+} elements)"


def mixed_rows(patch: Patch) -> Iterator[Hypothesis]:
    """Each row is a blend of its own result and an earlier tile's, as from running sums that were never reset."""
    mismatch, matrix, few = patch.mismatch, patch.matrix, patch.thinned(8, 128)
    if len(few.columns) < FRACTAL or rms(few.error) < 4 * rms(few.slack) or np.std(few.device) < 4 * rms(few.slack):
        return
    distances = [size * matrix.strides[0] for size in (1, *TILE_SIZES) if size <= few.rows[-1]]
    distances += [matrix.start - each.start for each in mismatch.products[max(matrix.number - 1, 0) : matrix.number]]
    for source, distance in itertools.product((mismatch.expected, mismatch.device), filter(None, distances)):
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
