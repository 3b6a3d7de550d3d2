"""The one judge: whether an output that differs from the simulated one is right all the same.

There are three kinds of call. A determined one must have the simulated bits. A sum of float products may differ by
what another order of summation costs. Any other float result must be as close to float64 as a legal one.
"""

import numpy as np

from cubesim.analysis.diagnose import orders
from cubesim.analysis.diagnose.cutting import Subcall
from cubesim.analysis.diagnose.judge_closeness import judge_closeness
from cubesim.analysis.diagnose.judge_order import judge_order
from cubesim.analysis.diagnose.subcalls import Room, Subcalls
from cubesim.analysis.diagnose.subject import (
    SEVERITY,
    Judgement,
    Outcome,
    differing,
    is_determined,
    is_float_product,
    other_chips,
    same_bits,
    values_at,
)
from cubesim.formats.catalog import INT32
from cubesim.hardware.chip import INTEGER_KINDS
from cubesim.ops.invocation import Invocation
from cubesim.ops.rivals import rival_chips

_ACCUMULATOR_BYTES = 8  # for each output: with its magnitude and two masks


class Simulation:
    """A call's result. A float product's accumulators come with it if there is room, until the judge takes them."""

    def __init__(self, invocation: Invocation) -> None:
        call, self._outcome = invocation.call, None
        if is_float_product(call) and Room.of(invocation, [call.plan]).holds(_ACCUMULATOR_BYTES):
            self._outcome = Outcome.of(call)
        self.result = call.run() if self._outcome is None else self._outcome.output.reshape(call.plan.shape)

    def take_outcome(self) -> Outcome | None:
        outcome, self._outcome = self._outcome, None
        return outcome


def judge(subcalls: Subcalls, device: np.ndarray, simulation: Simulation) -> Judgement:
    invocation, simulated = subcalls.invocation, np.atleast_1d(subcalls.simulated)
    if is_determined(invocation.call):
        return _judge_bits(subcalls, device)
    if outcome := simulation.take_outcome():
        fits = subcalls.room.subcalls == 1
        if (judgement := judge_order(invocation, device, outcome, by_rivals=fits)).verdict != "bug" or fits:
            return judgement
        del outcome, judgement
    if len(subcalls.all) == 1:
        return _judge_floats(invocation, device, simulated)
    judged: list[tuple[Subcall, Judgement]] = []
    for each in (each for each in subcalls if not same_bits(device[each.chunk], simulated[each.chunk])):
        # In a run of bugs, only the wrong elements are still in question.
        is_settled = [judgement.verdict for _, judgement in judged[-2:]] == ["bug", "bug"]
        judged.append((each, _judge_floats(each.invocation, each.of(device), each.of(simulated), is_settled)))
    return _joined(judged, device.shape)


def _judge_floats(
    invocation: Invocation, device: np.ndarray, simulated: np.ndarray, is_settled: bool = False
) -> Judgement:
    if is_float_product(invocation.call):
        return judge_order(invocation, device, Outcome.beside(invocation.call, simulated))
    return judge_closeness(invocation, device, simulated, by_samples=not is_settled)


def _joined(judged: list[tuple[Subcall, Judgement]], shape: tuple[int, ...]) -> Judgement:
    """That of the worst subcall, with the wrong elements of all."""

    def severity(each: Judgement) -> tuple[int, int, bool]:
        wrong = 0 if each.wrong is None else int(np.count_nonzero(each.wrong))
        return SEVERITY.index(each.verdict), wrong, each.cause is None

    subcall, worst = max(judged, key=lambda pair: severity(pair[1]))
    if any(each.cause != worst.cause for _, each in judged):
        worst = worst._replace(cause=None)
    box = ", ".join(f"{span.start}:{span.stop}" for span in subcall.chunk)
    worst = worst._replace(
        reason=f"{worst.reason} It was judged by chunks; these words are for [{box}], and no chunk has a worse verdict."
    )
    if worst.verdict != "bug":
        doubts = [(subcall, each.doubt) for subcall, each in judged if each.doubt]
        return worst._replace(doubt=_joined(doubts, shape) if doubts else None)
    wrong = np.zeros(shape, bool)
    for subcall, each in judged:
        wrong[subcall.chunk] = False if each.wrong is None else each.wrong
    return worst._replace(wrong=wrong)


def _judge_bits(subcalls: Subcalls, device: np.ndarray) -> Judgement:
    invocation, simulated = subcalls.invocation, np.atleast_1d(subcalls.simulated)
    call, plan = invocation.call, invocation.plan
    if route := subcalls.route_to(device):
        return Judgement.of_choice("other_route", route.name)
    for choice in other_chips(invocation, rival_chips(plan.chip, (), plan.claims)):
        if same_bits(device, choice.output):
            return Judgement.of_choice(choice.cause, choice.words)
    wrong = differing(device, simulated)
    if plan.format == INT32 and plan.kind in INTEGER_KINDS:
        points = orders.sample_of(wrong, plan.depth)
        terms, gaps = orders.terms_at(call, points), abs(values_at(device, points) - values_at(simulated, points))
        if terms and np.all(gaps <= [orders.overshoot(row) for row in terms]):
            if len(points) == np.count_nonzero(wrong):
                return Judgement("rounding", "Their sums saturate in some orders, which lose as much.")
            return Judgement("unjudged", "Their sums saturate in some orders, so that the order decides them.")
    return Judgement("bug", "This operator leaves a device no freedom.", wrong=wrong)
