"""What the errors' statistics say, where nothing reproduces them."""

import math
from collections.abc import Iterator

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.scales import is_scaled
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import Patch, rms

FEWEST_VALUES = 64
UNRELATED = 0.2
_RANK_LINES = 80
_GROSS = 8  # slacks


def rounding_noise(patch: Patch) -> Iterator[Hypothesis]:
    """An operator of several steps errs as if some of them were rounded to 16 bits, though no tried one gives it."""
    mismatch = patch.mismatch
    if mismatch.roles.determined or mismatch.format.bits < 16:
        return
    plain = patch.product and (mismatch.roles.factors or mismatch.roles.summands)
    if plain and not is_scaled(mismatch.invocation):
        return  # a plain sum has no other steps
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
    small, _, large = np.array_split(abs(errors.reshape(-1))[np.argsort(abs(values), None)], 3)
    return bool(np.median(large) > 2 * np.median(small))
