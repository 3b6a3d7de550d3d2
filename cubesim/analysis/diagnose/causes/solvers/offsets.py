"""Solve for what was added to the right values: overall, by row or by column."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import FITTED, Hypothesis, simplest
from cubesim.analysis.diagnose.causes.mismatch import Patch, finite, rms
from cubesim.analysis.diagnose.causes.solvers.lines import (
    FEWEST_VALUES,
    LINES,
    coefficients,
    long_enough,
    look_up,
)

_MOST_COPIES = 1 << 10


def repeated_addend(patch: Patch) -> Iterator[Hypothesis]:
    """How often the addend was added: each K slice may have started from it."""
    copies = round(float(np.clip(1 + np.median(finite(patch.error / patch.addend)[patch.wrong]), -1, _MOST_COPIES)))

    def predict(patch: Patch) -> np.ndarray:
        return patch.unrounded + (copies - 1) * patch.addend

    if copies == 0:
        yield Hypothesis(Cause.MISSING_BIAS, "The addend is missing", predict, freedom=6, second_choice=True)
    elif 1 < copies < _MOST_COPIES:
        explanation = f"The addend was added {copies} times"
        yield Hypothesis(Cause.DOUBLED_BIAS, explanation, predict, freedom=6, second_choice=True)


def constant_offset(patch: Patch) -> Iterator[Hypothesis]:
    errors, slack = patch.error[patch.wrong], patch.slack[patch.wrong]
    if len(np.unique(patch.expected[patch.wrong])) < FEWEST_VALUES or np.ptp(errors) > 2 * slack.max():
        return
    middle, doubt = np.average(errors, weights=(slack.min() / slack) ** 2), slack.min() / 2
    offset = simplest(middle - doubt, middle + doubt)
    if abs(offset) > rms(finite(patch.unrounded)) / 100:  # a faint one may be any bias of the arithmetic
        cause = Cause.WRONG_ZERO_POINT if patch.mismatch.format.bits <= 8 else Cause.UNCLEARED_ACCUMULATOR
        explanation = f"{offset:.8g} was added to every element"
        yield Hypothesis(cause, explanation, lambda patch: patch.unrounded + offset, freedom=2 * FITTED)


def line_offsets(patch: Patch) -> Iterator[Hypothesis]:
    """Each row, or each column, has a number added to it. The addends that this implies are looked up."""

    def predict(axis: int, patch: Patch) -> np.ndarray:
        return patch.unrounded + coefficients(patch, np.ones(patch.points.shape), axis, in_fractals=True)

    addends = patch.mismatch.given(patch.mismatch.roles.addends)
    for axis, line in enumerate(LINES):
        if addends and long_enough(patch, axis):
            offsets = coefficients(patch, np.ones(patch.points.shape), axis).reshape(-1)
            explanation = look_up(patch, axis, offsets, addends, added=True) or (
                f"Each {line} has a number of its own added, here from {offsets.min():.4g} to {offsets.max():.4g}"
            )
            yield Hypothesis(
                Cause.MISPLACED_BIAS, explanation, partial(predict, axis), freedom=4 * FITTED, flexible=True
            )
