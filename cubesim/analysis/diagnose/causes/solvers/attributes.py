"""Solve for the value that a numeric attribute, such as a norm's epsilon, really had."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.guess import Guess
from cubesim.analysis.diagnose.causes.hypothesis import FITTED, Hypothesis, simplest
from cubesim.analysis.diagnose.causes.mismatch import Patch, finite, rms
from cubesim.analysis.diagnose.subject import values_at
from cubesim.errors import CubeSimError

_STEPS = 8
_MOST_ELEMENTS = 1 << 22  # each step runs the whole reference


def other_attributes(patch: Patch) -> Iterator[Hypothesis]:
    """An attribute takes the cause of the operator's own mistakes that change it alone."""
    invocation = patch.mismatch.invocation
    if invocation is None or patch.matrix.form or patch.mismatch.expected.size > _MOST_ELEMENTS:
        return
    mistakes = invocation.call.mistakes(invocation.plan, invocation.with_defaults)
    causes = {next(iter(each.changes)): each.cause for each in mistakes if len(each.changes) == 1}
    for name, value in invocation.with_defaults.items():
        if type(value) is float and invocation.call.tape is None:
            with suppress(CubeSimError):  # a step left the legal values
                if (used := _solve(patch, name, value)) is not None:
                    cause = Cause[causes.get(name, Cause.WRONG_ATTRIBUTE).upper()]
                    explanation = f"The device took {name} to be {used:.6g}, not {value:.6g}"
                    guess = Guess(
                        cause,
                        explanation,
                        partial(dict, {name: used}),
                        freedom=FITTED,
                        second_choice=True,
                        keeps_form=False,
                    )
                    yield guess.hypothesis(patch.mismatch)


def _solve(patch: Patch, name: str, value: float) -> float | None:
    """By the secant method, on the float64 reference."""

    def at(number: float) -> np.ndarray:
        assert patch.mismatch.invocation
        return finite(
            values_at(np.atleast_1d(patch.mismatch.invocation.changed(**{name: number}).reference()), patch.points)
            / patch.slack
        )

    patch.mismatch.held.clear()  # to make room for the reference
    own = at(value)
    target = own + patch.error / patch.slack
    previous, before, current = value, own, value + max(abs(value), 1e-6) / 16
    for step in range(_STEPS):
        now = at(current)
        slope, gaps = (now - before) / (current - previous), target - now
        energy = np.square(slope).sum()
        move = (slope * gaps).sum() / energy
        left = rms(gaps - move * slope)
        if not np.isfinite(move) or (not step and left > 0.9 * rms(gaps)):
            return None
        previous, before, current = current, now, float(current + move)
        if abs(move) <= (doubt := 3 * left / np.sqrt(energy) + abs(current) * 1e-7):
            return simplest(current - doubt, current + doubt)
    return None
