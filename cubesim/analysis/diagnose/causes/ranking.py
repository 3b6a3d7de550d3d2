"""Which of several hypotheses that hold comes first."""

from dataclasses import dataclass

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import Patch

ONE_NUMBER = (Cause.CONSTANT_GAIN, Cause.UNCLEARED_ACCUMULATOR, Cause.WRONG_ZERO_POINT)
_LOOSE = 0.5


@dataclass(frozen=True)
class Trial:
    """A hypothesis that holds on `patch`."""

    hypothesis: Hypothesis
    patch: Patch
    coverage: float = 1  # the share of the sampled wrong elements that it explains
    misfit: float = 0
    whole: bool = False  # it fits the right elements too
    earlier: Hypothesis | None = None  # another fault of the same elements
    left: float = 0  # the share of the error's size that remains

    @property
    def is_loose(self) -> bool:
        """Where the errors are a few last places, numbers that are fitted to each line take off enough of any."""
        return self.hypothesis.flexible and self.left > _LOOSE

    @property
    def is_narrow(self) -> bool:
        """It explains one line of many, which may be a special case of what befell them all."""
        return self.coverage < 0.2 and min(self.patch.points.shape) == 1


def as_good(trial: Trial, other: Trial) -> bool:
    return trial.coverage >= other.coverage - 0.05 and trial.misfit <= 1.04 * other.misfit + 0.002


def ranked(trials: list[Trial]) -> list[Trial]:
    """Of those that explain the most and fit the closest, the one that needs the fewest excuses comes first."""
    # A factor for each row fits much else, so it competes only with one number for them all.
    if any(not (each.hypothesis.flexible or each.is_narrow or each.hypothesis.cause in ONE_NUMBER) for each in trials):
        trials = [each for each in trials if not each.hypothesis.flexible]
    widest = max(each.coverage for each in trials)
    closest = min((each for each in trials if each.coverage >= widest - 0.05), key=lambda each: each.misfit)

    def key(trial: Trial) -> tuple[float, ...]:
        each = trial.hypothesis
        if as_good(trial, closest):
            # Many a mistake gives zeros in some places, but then it changes the right elements too.
            particular = each.stated or (each.cause is Cause.UNWRITTEN_OUTPUT and not trial.whole)
            return 0, each.flexible, not trial.whole, each.second_choice, not particular, each.cause.rank
        return 1, -trial.coverage, trial.misfit

    return sorted(trials, key=key)
