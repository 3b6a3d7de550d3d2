"""Solve for the K blocks of each operand that were really multiplied with each other."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import FITTED, Hypothesis, runs
from cubesim.analysis.diagnose.causes.mismatch import FRACTAL, Patch, finite, rms
from cubesim.analysis.diagnose.causes.solvers.k_range import range_hypotheses
from cubesim.formats.blocks import ceil_div, in_blocks
from cubesim.ops.products import dots

MOST_BLOCKS = 512
_MOST_PASSES = 12
_MOST_VALUES = 1 << 18  # of each factor
FEWEST_POINTS = 32
SIGMAS = 5


class Centred(NamedTuple):
    """A patch without its row and column means, which on positive data would make every K block look alike."""

    left: np.ndarray
    right: np.ndarray
    error: np.ndarray

    @classmethod
    def of(cls, patch: Patch) -> "Centred":
        most = max(FRACTAL, _MOST_VALUES // patch.matrix.k)
        patch = patch.thinned(most, most)
        left, right = patch.factors
        # Rows and columns count alike, whatever their scales.
        row_sizes, column_sizes = (finite(1 / rms(x, 1)) for x in (left, right))
        left, right, error = left * row_sizes, right * column_sizes, patch.error * row_sizes * column_sizes.T
        if len(left) > 3:
            left, error = left - left.mean(0), error - error.mean(0)
        if len(right) > 3:
            right, error = right - right.mean(0), error - error.mean(1, keepdims=True)
        return cls(left, right, error)


def block_pairs(patch: Patch) -> Iterator[Hypothesis]:
    """Write the error as whole multiples of products of one K block of the left operand with one of the right."""
    if patch.product is None or patch.points.size < FEWEST_POINTS or patch.matrix.k < 2:
        return
    k, centred = patch.matrix.k, Centred.of(patch)
    # Memory grows with the square of the blocks, and only single products are worth the most.
    finest = 1 if k <= MOST_BLOCKS else 1 << (ceil_div(k, MOST_BLOCKS // 2) - 1).bit_length()
    for size in dict.fromkeys((max(FRACTAL, finest), finest)):
        counts, remains = _pursue(centred, size)
        if counts.any() and remains < 0.7:
            yield from _named_pairs(patch, counts, size)
        if remains < 0.05 or patch.points.size < 8 * FEWEST_POINTS:
            return


def _pursue(centred: Centred, size: int) -> tuple[np.ndarray, float]:
    """counts[i, j] is how often left block i met right block j, beyond what is right; and the error's share left."""
    left, right = (in_blocks(x, size).swapaxes(0, 1) for x in centred[:2])  # [blocks, lines, size]
    count, error = len(left), centred.error
    energies = dots(np.square(left).sum(1), np.square(right).sum(1))
    counts, flat_left = np.zeros((count, count), np.float32), left.reshape(count, -1)
    own = np.eye(count, dtype=bool)
    for _ in range(_MOST_PASSES):
        pulls = dots(flat_left, dots(error, right.swapaxes(1, 2)).reshape(count, -1))
        # What a whole step takes off the squared error. A block that met its own partner is far likelier.
        sure = abs(pulls) > np.sqrt(energies) * rms(error) * np.where(own, np.int8(3), np.int8(SIGMAS))
        gains = 2 * abs(pulls) - energies
        sure &= gains > 0
        if not sure.any():
            break
        strength = np.where(sure, np.minimum(abs(pulls) / energies, 1.2), 0)
        # Similar blocks all seem to fit, so each takes only its best partner in one pass.
        strength[~own & (gains < np.where(sure & ~own, gains, 0).max(0))] = 0
        steps = np.sign(pulls) * (strength >= 0.7 * strength.max()) * (strength > 0)
        after = error - _pair_products(left, right, steps) if np.count_nonzero(steps) <= 2 * count else error
        if rms(after) >= rms(error):
            steps = np.sign(pulls) * (np.where(sure, gains, 0) == gains[sure].max())
            after = error - _pair_products(left, right, steps)
        if rms(after) >= rms(error):
            break
        counts += steps
        error = after
        del pulls, gains, strength, steps  # before the next pass makes its own
    return counts, float(rms(error) / rms(centred.error))


def _pair_products(left: np.ndarray, right: np.ndarray, counts: np.ndarray) -> np.ndarray:
    lefts, rights = np.nonzero(counts)
    return dots(np.concatenate(left[lefts] * counts[lefts, rights, None, None], 1), np.concatenate(right[rights], 1))


def _named_pairs(patch: Patch, counts: np.ndarray, size: int) -> Iterator[Hypothesis]:
    k, own = patch.matrix.k, np.diag(counts)

    def predict(patch: Patch) -> np.ndarray | None:
        if patch.product is None or patch.matrix.k != k:
            return None
        left, right = (in_blocks(x, size).swapaxes(0, 1) for x in patch.factors)
        return patch.unrounded + _pair_products(left, right, counts)

    def ks(chosen: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(np.arange(k) // size, chosen))

    lost, extra = np.flatnonzero(own < 0), np.flatnonzero(own > 0)
    lefts, rights = np.nonzero((counts > 0) & ~np.eye(len(counts), dtype=bool))
    freedom = FITTED + int(np.count_nonzero(counts))
    if np.count_nonzero(counts) > len(lost) + len(extra) + len(lefts):
        return
    if not len(lefts) and not (len(lost) and len(extra)):
        if (abs(own) <= 1).all():
            yield from range_hypotheses(patch, ks(np.flatnonzero(own)), int(np.sign(own.sum())), freedom)
        elif own.min() == 0 and np.ptp(own):
            explanation = f"The products of k = {runs(ks(extra))} of {k} were added up to {own.max() + 1:g} times"
            yield Hypothesis(Cause.DOUBLED_K_RANGE, explanation, predict, freedom=freedom)
        return
    if not len(lost):
        return
    if not len(lefts):
        name, used, meant = "both operands", extra, lost
    else:
        # The block that kept its place is the one whose own product is missing.
        side = int(np.isin(lefts, lost).sum() > np.isin(rights, lost).sum())
        name = patch.mismatch.operand_name(side)
        used, meant = (rights, lefts) if side else (lefts, rights)
    shifts = (used - meant) * size if len(used) == len(meant) else np.zeros(1)
    shift = int(np.median(shifts))
    explanation = f"The block k = {runs(ks(used))} of {name} was multiplied in place of k = {runs(ks(meant))}"
    steady = shift and np.mean(shifts == shift) >= 0.75 and np.ptp(meant) < 1.25 * len(meant)
    if steady and (shift % FRACTAL or len(lost) * size + abs(shift) >= k > 3 * abs(shift)):
        explanation = (
            f"In k = {runs(ks(meant))}, {name} was read {abs(shift)} too {'late' if shift > 0 else 'early'} along K"
        )
        lagging = shift < 0 and not shift % FRACTAL  # as a buffer that is always a block behind
        yield Hypothesis(Cause.WRONG_OFFSET, explanation, predict, freedom=freedom, second_choice=lagging)
    # A race spoils a block or two, and a buffer that lags does so steadily.
    if len(lost) >= 0.6 * len(own) > 2 and size >= FRACTAL and not (steady and 2 * len(used) > len(lost)):
        cause = Cause.WRONG_OFFSET if 2 * len(used) > len(lost) else Cause.WRONG_STRIDE
        explanation += ", as when K's blocks or fractals are taken to lie another distance apart"
        yield Hypothesis(cause, explanation, predict, freedom=freedom)
    elif size < FRACTAL:
        yield Hypothesis(Cause.WRONG_OFFSET, explanation, predict, freedom=freedom, flexible=True)
    else:
        when = "is refilled too early" if shift > 0 else "still holds an earlier block"
        yield Hypothesis(Cause.STALE_BUFFER, f"{explanation}, as when a buffer {when}", predict, freedom=freedom)
