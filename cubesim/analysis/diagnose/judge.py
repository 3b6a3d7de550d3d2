"""The one judge: whether an output that differs from the simulated one is right all the same.

There are three kinds of call. A determined one must have the simulated bits. A sum of float products may differ by
what another order of summation costs. Any other float result must be as close to float64 as a legal one.
"""

import itertools

import numpy as np

from cubesim.analysis.diagnose import orders
from cubesim.analysis.diagnose.judge_closeness import judge_closeness
from cubesim.analysis.diagnose.judge_order import judge_order
from cubesim.analysis.diagnose.subject import (
    Judgement,
    Outcome,
    differing,
    is_determined,
    is_float_product,
    other_chips,
    other_routes,
    same_bits,
    values_at,
)
from cubesim.formats.catalog import INT32
from cubesim.hardware.chip import INTEGER_KINDS
from cubesim.ops.invocation import Invocation
from cubesim.ops.rivals import rival_chips


def judge(invocation: Invocation, device: np.ndarray, simulated: np.ndarray, outcome: Outcome | None) -> Judgement:
    """`outcome` is that of a float product, if it is at hand."""
    if is_determined(invocation.call):
        return _judge_bits(invocation, device, simulated)
    if is_float_product(invocation.call):
        return judge_order(invocation, device, outcome or Outcome.of(invocation.call))
    return judge_closeness(invocation, device, simulated)


def _judge_bits(invocation: Invocation, device: np.ndarray, simulated: np.ndarray) -> Judgement:
    call, plan = invocation.call, invocation.plan
    rivals = rival_chips(plan.chip, (), plan.claims)
    for choice in itertools.chain(other_routes(invocation), other_chips(invocation, rivals)):
        if same_bits(device, choice.output):
            return Judgement.of_choice(choice)
    wrong = differing(device, simulated)
    if plan.format == INT32 and plan.kind in INTEGER_KINDS:
        points = orders.sample_of(wrong, plan.depth)
        terms, gaps = orders.terms_at(call, points), abs(values_at(device, points) - values_at(simulated, points))
        if terms and np.all(gaps <= [orders.overshoot(row) for row in terms]):
            if len(points) == np.count_nonzero(wrong):
                return Judgement("rounding", "Their sums saturate in some orders, which lose as much.")
            return Judgement("unjudged", "Their sums saturate in some orders, so that the order decides them.")
    unrounded = call.accumulators or call.reference
    return Judgement("bug", "This operator leaves a device no freedom.", wrong=wrong, unrounded=unrounded)
