"""What the errors' statistics say, where nothing reproduces them."""

import math
from collections.abc import Iterator

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.scales import is_scaled
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import Patch, rms
from cubesim.analysis.diagnose.causes.solvers.correlations import SIGMAS, factor_sigmas
from cubesim.ops.precision import HALVES

FEWEST_VALUES = 64
UNRELATED = 0.2
_RANK_LINES = 80
_FEWEST_SUMS, _MOST_ROUNDINGS = 1024, 256
_GROSS = 8  # slacks


def rounding_noise(patch: Patch) -> Iterator[Hypothesis]:
    """An operator of several steps errs as if some of them were rounded to 16 bits, though no tried one gives it."""
    mismatch = patch.mismatch
    if mismatch.roles.determined or mismatch.format.bits < 16:
        return
    if _is_plain_sum(patch):
        return  # it has no other steps
    sizes = np.maximum(abs(patch.unrounded), np.median(abs(patch.unrounded)))
    errors = ((patch.device - patch.unrounded) / sizes)[patch.wrong]
    if len(errors) < FEWEST_VALUES or not np.isfinite(errors).all() or patch.wrong.mean() < 0.1:
        return
    typical, largest = np.percentile(abs(errors), [50, 99])
    # Rounding errors differ from each element to the next, and none stands far out.
    erratic = rms(np.diff(errors)) > rms(errors) / 2 and largest < 16 * typical
    if erratic and 2.0**-14 < typical < 2.0**-7 + np.median(patch.spacing / sizes):
        explanation = f"The errors are those of steps that keep about {-math.log2(typical) - 1:.0f} bits"
        support = "They are erratic and bounded, as rounding errors are; which step it is was not found."
        yield Hypothesis(Cause.OUTPUT_PRECISION, explanation, support=support)


def _is_plain_sum(patch: Patch) -> bool:
    roles = patch.mismatch.roles
    return bool(patch.product and (roles.factors or roles.summands)) and not is_scaled(patch.mismatch.invocation)


def running_roundings(patch: Patch) -> Iterator[Hypothesis]:
    """A sum errs as if it were rounded to its 16-bit format several times on the way, though no tried cut gives it."""
    mismatch = patch.mismatch
    if not _is_plain_sum(patch) or mismatch.format not in HALVES or mismatch.wrong.mean() < 0.1:
        return
    patch = patch.thinned(_RANK_LINES, _RANK_LINES)
    if patch.points.size < _FEWEST_SUMS or not np.isfinite(patch.device).all():
        return
    error, right = patch.error, patch.unrounded
    roundings = np.square(np.median(abs(error)) / np.median(abs(mismatch.rounded(right) - right)))
    if not 2 < roundings < min(patch.matrix.k / 2, _MOST_ROUNDINGS) or abs(np.mean(np.sign(error * right))) > 0.1:
        return
    # Large results had large partial sums. But so had many small ones, unlike under a rounding of the result alone.
    (small, large), sizes = _by_size(error, right), _by_size(right, right)
    if 1.2 < large / small < sizes[1] / sizes[0] * 0.75 and all(
        factor_sigmas(patch, error, x) < SIGMAS for x in (0, 1)
    ):
        explanation = f"The errors are those of partial sums that were rounded to {mismatch.format} again and again"
        support = "They are unbiased, grow with the results and follow neither operand; how K was cut was not found."
        yield Hypothesis(Cause.NARROW_ACCUMULATOR, explanation, support=support)


def error_rank(patch: Patch) -> int:
    """Of the errors, beyond rounding; 0 unless it is clearly less than full."""
    if min(patch.points.shape) < 4 or rms(patch.error) < _GROSS * rms(patch.slack):
        return 0
    patch = patch.thinned(_RANK_LINES, _RANK_LINES)
    strengths = np.linalg.svd(patch.error, compute_uv=False)
    floor = rms(patch.slack) * sum(map(math.sqrt, patch.points.shape))
    rank = int(np.count_nonzero(strengths > floor))
    return rank if 0 < rank < len(strengths) - 1 and strengths[rank - 1] > 3 * strengths[rank] else 0


def grows_with(errors: np.ndarray, values: np.ndarray) -> bool:
    """Whether the third of the values that are largest have clearly larger errors than the smallest third."""
    small, large = _by_size(errors, values)
    return bool(large > 2 * small)


def _by_size(errors: np.ndarray, values: np.ndarray) -> tuple[float, float]:
    """The typical error of the smallest third of the values, and of the largest."""
    small, _, large = np.array_split(abs(errors.reshape(-1))[np.argsort(abs(values), None)], 3)
    return np.median(small), np.median(large)
