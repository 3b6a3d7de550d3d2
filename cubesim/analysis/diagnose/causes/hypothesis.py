"""What the device may have done, and the test that this must pass on a patch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.mismatch import Mismatch, Patch, Predict, finite, rms

FITTED = 16  # bits of freedom in one number that is read off the data
_GROSS = 8  # an error of this many units says nothing about the right elements beside it
_CAP = 2  # units that one misfit counts for
_VANISHED = 2.0**-40  # of the right value: less than any sum leaves that cancels
_RACE = 0.3  # of the output, at most
_LEAST_SHARE, _NEARLY_ALL = 0.9, 0.95
_NOISE_SHARE = 0.6  # of three standard deviations: the mean distance between two correct results, and a margin


@dataclass(frozen=True)
class Hypothesis:
    """`predict` gives a patch's values before the output's rounding, or None where the hypothesis does not apply.

    Without `predict`, the solver has itself tested its patch, and `support` says how.
    """

    cause: Cause
    explanation: str
    predict: Predict | None = None
    support: str = ""
    freedom: float = 0  # bits of choice that went into fitting it, which the evidence must outweigh
    final: bool = False  # its values are rounded already
    precision: float = 0  # the relative error of the change that it predicts
    second_choice: bool = False  # it loses to any other that fits as well
    stated: bool = False  # it is particular to the operator, so it says more than another that fits as well
    flexible: bool = False  # it is fitted anew to each patch


Solver: TypeAlias = Callable[[Patch], Iterator[Hypothesis]]


class Fit(NamedTuple):
    """A hypothesis against the device, on one patch. Gaps are in units of the output's spacing plus legal noise."""

    holds: bool
    explained: np.ndarray  # the elements, wrong or not, that it brings within rounding
    near: np.ndarray  # or nearly so
    identical: np.ndarray
    misfit: float  # the gaps' squares, as a share of the errors'
    left: float  # the share of the error's size that remains
    bits: float  # how unlikely it is that a false hypothesis hits one wrong element


class _Gaps(NamedTuple):
    """From the device's values to a hypothesis's, and to the right ones."""

    explained: np.ndarray
    gaps: np.ndarray
    errors: np.ndarray
    noise: np.ndarray


def _gaps(hypothesis: Hypothesis, patch: Patch) -> _Gaps | None:
    assert hypothesis.predict
    if (values := hypothesis.predict(patch)) is None:
        return None
    values = np.array(np.broadcast_to(values, patch.points.shape), np.float64)
    rounded = values if hypothesis.final else patch.mismatch.rounded(values)
    gaps, errors = _distance(patch.device, rounded), _distance(patch.device, patch.expected)
    if patch.mismatch.roles.determined and not patch.mismatch.format.is_integer:  # then a zero's sign counts
        for distances, own in ((gaps, rounded), (errors, patch.expected)):
            flipped = (distances == 0) & (own == 0) & (np.signbit(own) != np.signbit(patch.device))
            distances[flipped] = patch.spacing[flipped]
    noise = _noise(hypothesis, patch, values)
    explained = (gaps <= patch.spacing * (noise > 0) + 2 * noise) & ((gaps < errors) | (gaps <= noise) | ~patch.wrong)
    return _Gaps(explained, gaps, errors, noise)


def keeps_right(hypothesis: Hypothesis, patch: Patch) -> bool:
    """Whether nearly all of a patch's right elements are right under the hypothesis too."""
    found = _gaps(hypothesis, patch)
    return bool(found and np.mean(found.explained[~patch.wrong]) >= _NEARLY_ALL)


def fit(hypothesis: Hypothesis, patch: Patch) -> Fit | None:
    if not patch.wrong.any() or (found := _gaps(hypothesis, patch)) is None:
        return None
    explained, gaps, errors, noise = found
    unit = np.maximum(patch.spacing + noise, 1e-150)
    gaps, errors = gaps / unit, errors / unit

    typical = float(np.median(errors[patch.wrong]))
    judged = patch.wrong if typical > _GROSS else np.ones_like(patch.wrong)
    after, before = (np.minimum(x[judged], _CAP) for x in (gaps, errors))
    # Two roundings of nearby values lie as far apart as those values, on average, whatever the spacing.
    allowed = min(_NOISE_SHARE * (noise / unit)[judged].mean() + 0.08 * before.mean(), 0.7 * before.mean())
    holds = after.mean() <= allowed and np.mean(after < _CAP) >= _LEAST_SHARE
    misfit = float(np.square(after).sum() / np.square(before).sum())
    usable = np.isfinite(errors) & judged
    left = rms((gaps * unit)[usable]) / rms((errors * unit)[usable]) if usable.any() else 1
    bits = np.minimum(np.log2(1 + np.maximum(errors[patch.wrong], 1)), FITTED).mean()
    return Fit(bool(holds), explained, gaps <= 2 * _CAP, gaps == 0, misfit, float(np.fmin(left, 9)), float(bits))


def explained_lines(patch: Patch, result: Fit) -> Patch | None:
    """The whole rows or columns that a hypothesis does explain, where a patch straddles two faults."""
    hits = result.explained & patch.wrong
    if result.bits < 5 or hits.sum() < max(2 * _GROSS, patch.wrong.sum() / 3):
        return None
    rows, columns = ((hits == patch.wrong).all(axis) & hits.any(axis) for axis in (1, 0))
    core = (
        replace(patch, rows=patch.rows[rows])
        if rows.mean() > columns.mean()
        else replace(patch, columns=patch.columns[columns])
    )
    return core if patch.points.size / 3 <= core.points.size < patch.points.size else None


def is_faint(patch: Patch) -> bool:
    errors = _distance(patch.device, patch.expected)
    return bool((errors <= _CAP * (patch.spacing + patch.noise))[patch.wrong].all() and patch.noise.any())


def is_island(mismatch: Mismatch) -> bool:
    """A race strikes a few tiles anywhere. A wrong offset strikes a tail, or all from some tile on."""
    return bool(not mismatch.wrong.flat[-1] and np.count_nonzero(mismatch.wrong) < _RACE * mismatch.wrong.size)


def within_noise(patch: Patch) -> bool:
    """Whether a patch needs no hypothesis."""
    unit = np.maximum(patch.spacing + patch.noise, 1e-150)
    errors = np.minimum(_distance(patch.device, patch.expected) / unit, _CAP)
    return bool(errors.mean() <= _NOISE_SHARE * (patch.noise / unit).mean() and np.mean(errors < _CAP) >= 0.98)


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    distance = abs(a - b)
    if (undefined := np.isnan(distance)).any():
        distance[undefined] = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.inf)[undefined]
    return distance


def _noise(hypothesis: Hypothesis, patch: Patch, values: np.ndarray) -> np.ndarray:
    """Legal noise grows and shrinks with the values that it is on."""
    values, right, mismatch = finite(values), finite(patch.unrounded), patch.mismatch
    few = np.s_[:: 1 + len(values) // 32, :: 1 + values.shape[1] // 32]
    relative = (
        min(float(finite(np.median(patch.noise[few]) / np.median(abs(right[few])))), 1 / 16) + hypothesis.precision
    )
    if not hypothesis.final and not mismatch.format.is_integer:
        relative += 2.0**-23 + mismatch.inexactness
    if hypothesis.flexible and not mismatch.format.is_integer:
        relative += 2.0 ** -(mismatch.format.fraction_bits + 2)  # it was fitted to rounded values
    change = abs(values - right)
    shrinkage = np.fmin(4 * rms(values, 1) / rms(right, 1), 1)
    nearby = np.minimum(
        rms(change, 1), 8 * np.median(change[:, few[1]], 1, keepdims=True)
    )  # an outlier excuses no other
    noise = (patch.noise + relative * (change + nearby)) * shrinkage
    if not hypothesis.final:
        noise += abs(right) * 2.0**-23 * (patch.noise > 0)
    if hypothesis.freedom >= FITTED:  # half of all random bit patterns are within noise of zero, or of any tiny number
        sizes = abs(patch.device)
        noise = np.where((sizes > 0) & (sizes < _VANISHED * abs(right)), np.minimum(noise, sizes / 4), noise)
    return noise


def simplest(low: float, high: float) -> float:
    """The shortest decimal in an interval."""
    guesses = [float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18)]
    return next((guess for guess in guesses if low <= guess <= high), guesses[-1])


def runs(indices: np.ndarray) -> str:
    """Ascending indices as "0:16, 32:48 and 64:80"."""
    parts = [f"{run[0]}:{run[-1] + 1}" for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)]
    if len(parts) > 4:
        parts[3:] = [f"{len(parts) - 3} more ranges"]
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
