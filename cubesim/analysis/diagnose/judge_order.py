"""The verdict on a sum of float products, whose order alone is free."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from cubesim.analysis.diagnose import orders
from cubesim.analysis.diagnose.closeness import Closeness
from cubesim.analysis.diagnose.grading import Grade, OrderTolerance, suspects, unit_roundoff
from cubesim.analysis.diagnose.judge_closeness import AS_CLOSE, by_choices, errors_of
from cubesim.analysis.diagnose.noise import Allowance
from cubesim.analysis.diagnose.subject import (
    Choice,
    Estimate,
    Estimator,
    Judgement,
    Outcome,
    differing,
    other_routes,
    values_at,
    without_noise,
)
from cubesim.errors import CubeSimError
from cubesim.ops.invocation import Invocation
from cubesim.ops.rivals import legal_chips
from cubesim.report.display import counted, percent

_WORST_EXAMINED = 2


def judge_order(invocation: Invocation, device: np.ndarray, outcome: Outcome, by_rivals: bool = True) -> Judgement:
    """Without `by_rivals`, which take more memory, a bug is only a suspicion."""
    tolerance = OrderTolerance.of(invocation)
    grade = tolerance.grade(device, outcome)
    estimator: Estimator = _with_typical_noise
    reason = "No order of summation loses as much on this data."
    wrong: np.ndarray | None
    if (inexact := _off_exact_sums(invocation, tolerance, grade, device, outcome)) is not None:
        (wrong, estimator), reason = inexact, "Every order of summation gives the same sum on this data."
    elif (wrong := suspects(tolerance, grade, device, outcome, invocation.call.roles.image_rank)) is None:
        return _unless_undecided(grade, _usual(grade, device, outcome))
    elif _loops_lose_as_much(invocation, tolerance, grade, device, outcome, wrong):
        passing = Judgement("rounding", "That is more than usual, but plain float32 loops lose as much on this data.")
        return _unless_undecided(grade, passing)
    bug = Judgement("bug", reason, wrong=wrong, estimator=estimator)
    if not by_rivals:
        return bug
    if found := _as_close(invocation, tolerance, grade, device, outcome):
        return found
    if inexact is None and not grade.totals["impossible"] and (found := _by_other_adder(invocation, tolerance, device)):
        return _unless_undecided(grade, found)
    return bug


def _with_typical_noise(invocation: Invocation, simulated: np.ndarray) -> Estimate:
    outcome = Outcome.beside(invocation.call, simulated)
    return Estimate(
        partial(values_at, outcome.accumulators), partial(OrderTolerance.of(invocation).typical_at, outcome)
    )


def _as_close(
    invocation: Invocation, tolerance: OrderTolerance, grade: Grade, device: np.ndarray, outcome: Outcome
) -> Judgement | None:
    """Whether an output that is no other order of the same products is as close to float64 as a legal one."""
    plan = invocation.plan
    # Only a route that is more than another order can lose more than the limits that have failed.
    lossy: Iterator[Choice] = filter(lambda x: tolerance.grade(x.output, outcome).suspicious, other_routes(invocation))
    rounds_more = any(plan.operand_steps.values()) or any(step.format != plan.format for step in plan.output_steps)
    if grade.totals["impossible"] and not rounds_more:  # so far from the exact sum, only such a route can be
        if (first := next(lossy, None)) is None:
            return None
        lossy = itertools.chain([first], lossy)
    errors = errors_of(invocation, outcome.output, invocation.reference()).with_typical_sizes()
    closeness = Closeness(errors, Allowance(), device.reshape(errors.simulated.shape))
    closeness.admit(errors.simulated)
    if not (failure := closeness.failure()):
        return Judgement("rounding", f"That is no other order, but it {AS_CLOSE.format('the simulation')}")
    return by_choices(closeness, failure, lossy)


def _usual(grade: Grade, device: np.ndarray, outcome: Outcome) -> Judgement:
    if not grade.totals["max_score"] and outcome.steps:
        changed = np.flatnonzero(differing(device, outcome.output))
        ends = values_at(device, changed), values_at(outcome.output, changed)
        if np.all((ends[0] + ends[1] == 2 * values_at(outcome.accumulators, changed)) & (ends[0] != ends[1])):
            way = "away from zero" if np.all(abs(ends[0]) > abs(ends[1])) else "the other way"
            return Judgement("rounding", f"Each is a tie, which the output's cast rounded {way}.", "tie_rule")
    used = percent(grade.totals["max_bound"])
    reason = f"The worst uses {used} of what another order of summation may cost, and their mean shows no bias."
    return Judgement("rounding", reason)


def _unless_undecided(grade: Grade, passing: Judgement) -> Judgement:
    if not (count := grade.totals["undecided"]):
        return passing
    reason = f"In {counted(count, 'element')} a partial sum may overflow, so that the order decides the value."
    return Judgement("unjudged", f"{reason} No other element is wrong.")


def _off_exact_sums(
    invocation: Invocation, tolerance: OrderTolerance, grade: Grade, device: np.ndarray, outcome: Outcome
) -> tuple[np.ndarray, Estimator] | None:
    """The wrong elements and their legal noise, if the worst are sums that no order changes."""
    if not grade.totals["max_score"]:
        return None
    unit = unit_roundoff(invocation.plan.accumulation)

    def are_exact(points: np.ndarray) -> np.ndarray:
        terms = orders.terms_at(invocation.call, points) or []
        sums = values_at(outcome.accumulators, points)
        return np.array(
            [orders.is_exact_in_any_order(x, unit) and x.sum() == y for x, y in zip(terms, sums, strict=False)]
        )

    worst = _worst_points(grade, device)
    if not (exact := are_exact(worst)).any():
        return None
    off = tolerance.beyond(0, device, outcome)
    if are_exact(orders.sample_of(off, invocation.plan.depth)).all():
        return off, without_noise
    off = tolerance.beyond(grade.threshold, device, outcome)
    off.flat[worst[exact]] = True
    return off, _with_typical_noise


def _loops_lose_as_much(
    invocation: Invocation,
    tolerance: OrderTolerance,
    grade: Grade,
    device: np.ndarray,
    outcome: Outcome,
    wrong: np.ndarray,
) -> bool:
    if grade.totals["impossible"]:
        return False
    points = np.union1d(orders.sample_of(wrong, invocation.plan.depth), _worst_points(grade, device))
    if not (terms := orders.terms_at(invocation.call, points)):
        return grade.totals["max_bound"] <= 1 and not grade.biased
    accumulators, excess = values_at(outcome.accumulators, points), tolerance.excess_at(device, outcome, points)
    return orders.orders_lose_as_much(terms, accumulators, excess, tolerance.typical_at(outcome, points), grade.biased)


def _by_other_adder(invocation: Invocation, tolerance: OrderTolerance, device: np.ndarray) -> Judgement | None:
    for cause, name, chip in legal_chips(invocation.plan):
        with suppress(CubeSimError):  # the model does not cover these operands
            rival = invocation.on(chip).call
            outcome = Outcome.of(rival)
            if suspects(tolerance, tolerance.grade(device, outcome), device, outcome, rival.roles.image_rank) is None:
                return Judgement("rounding", f"That is more than usual, but it is what {name} gives.", cause)
    return None


def _worst_points(grade: Grade, device: np.ndarray) -> np.ndarray:
    return np.ravel_multi_index(tuple(zip(*grade.totals.worst(_WORST_EXAMINED), strict=True)), device.shape)
