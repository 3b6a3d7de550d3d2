"""The one judge: whether an output that differs from the simulated one is right all the same.

There are three kinds of call. A determined one must have the simulated bits. A sum of float products may differ by
what another order of summation costs. Any other float result must be as close to float64 as a legal one.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from cubesim.analysis.diagnose import orders
from cubesim.analysis.diagnose.closeness import Closeness, Failure
from cubesim.analysis.diagnose.grading import UNIT, Grade, OrderTolerance, suspects, unit_roundoff
from cubesim.analysis.diagnose.groups import as_matrices
from cubesim.analysis.diagnose.magnitudes import term_magnitudes
from cubesim.analysis.diagnose.noise import Allowance, Errors, size_bits
from cubesim.analysis.diagnose.subject import (
    Choice,
    Outcome,
    differing,
    is_determined,
    is_float_product,
    other_chips,
    other_routes,
    same_bits,
    values_at,
)
from cubesim.errors import CubeSimError
from cubesim.formats.arrays import bits_of, format_of
from cubesim.formats.catalog import BFLOAT16, FLOAT32, INT32
from cubesim.formats.convert import cast, widen
from cubesim.hardware.accumulation import FMA
from cubesim.hardware.chip import FLOAT_KINDS, INTEGER_KINDS
from cubesim.ops.invocation import Invocation
from cubesim.ops.rivals import host_adders, legal_chips, rival_chips
from cubesim.report.display import counted, percent

Noise = Callable[[np.ndarray], np.ndarray]

_WORST_EXAMINED = 2
# After so many samples of the simulation's noise, no more are drawn for an output this many times beyond a limit.
_HOPELESS = {0: 1000, 2: 30, 4: 10, 8: 3, 16: 0}
_HOPELESS_SHARE, _FEWEST_HOPELESS = 0.05, 64
_AS_CLOSE = "is as close to float64 as {}, in size and in bias, in every element, row, column and tile."


class Judgement(NamedTuple):
    verdict: Literal["rounding", "bug", "unjudged"]
    reason: str
    cause: str | None = None  # the legal choice that gives a passing output, if it came to light
    # For a bug: the wrong elements, the values before the last rounding, and a correct result's noise at flat indices.
    wrong: np.ndarray | None = None
    unrounded: Callable[[], np.ndarray] | None = None
    noise: Noise = np.zeros_like


def judge(invocation: Invocation, device: np.ndarray, simulated: np.ndarray, outcome: Outcome | None) -> Judgement:
    """`outcome` is that of a float product, if it is at hand."""
    if is_determined(invocation.call):
        return _judge_bits(invocation, device, simulated)
    if is_float_product(invocation.call):
        return _judge_order(invocation, device, outcome or Outcome.of(invocation.call))
    return _judge_closeness(invocation, device, simulated)


def _judge_bits(invocation: Invocation, device: np.ndarray, simulated: np.ndarray) -> Judgement:
    call, plan = invocation.call, invocation.plan
    rivals = rival_chips(plan.chip, (), plan.claims)
    for cause, words, output in itertools.chain(other_routes(invocation), other_chips(invocation, rivals)):
        if same_bits(device, output):
            return Judgement("rounding", f"They are the bits of a legal choice: {words}.", cause)
    wrong = differing(device, simulated)
    if plan.format == INT32 and plan.kind in INTEGER_KINDS:
        points = orders.sample_of(wrong, plan.depth)
        terms, gaps = orders.terms_at(call, points), abs(values_at(device, points) - values_at(simulated, points))
        if terms and np.all(gaps <= [orders.overshoot(row) for row in terms]):
            if len(points) == np.count_nonzero(wrong):
                return Judgement("rounding", "Their sums saturate in some orders, which lose as much.")
            return Judgement("unjudged", "Their sums saturate in some orders, so that the order decides them.")
    unrounded = partial(_unrounded, call.accumulators or call.reference)
    return Judgement("bug", "This operator leaves a device no freedom.", wrong=wrong, unrounded=unrounded)


def _judge_order(invocation: Invocation, device: np.ndarray, outcome: Outcome) -> Judgement:
    tolerance = OrderTolerance.of(invocation)
    grade = tolerance.grade(device, outcome)
    wrong = suspects(tolerance, grade, device, outcome, invocation.call.roles.image_rank)
    noise: Noise = partial(tolerance.typical_at, outcome)
    reason = "No order of summation loses as much on this data."
    if (inexact := _off_exact_sums(invocation, tolerance, grade, device, outcome)) is not None:
        wrong, noise, reason = inexact, np.zeros_like, "Every order of summation gives the same sum on this data."
    elif wrong is None:
        return _unless_undecided(grade, _usual(grade, device, outcome))
    elif not grade.totals["impossible"] and (excuse := _excuse(invocation, tolerance, grade, device, outcome, wrong)):
        return _unless_undecided(grade, excuse)
    errors = _errors(invocation, outcome.output, invocation.reference()).with_typical_sizes()
    closeness = Closeness(errors, Allowance(), device.reshape(errors.simulated.shape))
    closeness.admit(errors.simulated)
    if closeness.failure() is None:
        return Judgement("rounding", f"That is no other order, but it {_AS_CLOSE.format('the simulation')}")
    # Only a route that is more than another order can lose more than the limits that have failed.
    lossy = (each for each in other_routes(invocation) if tolerance.grade(each.output, outcome).suspicious)
    return _by_choices(closeness, lossy) or Judgement("bug", reason, None, wrong, lambda: outcome.accumulators, noise)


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
) -> np.ndarray | None:
    """The elements that no rounding of the simulated sum gives, if the worst are sums that no order changes."""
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
    if not are_exact(orders.sample_of(off, invocation.plan.depth)).all():
        off = tolerance.beyond(grade.threshold, device, outcome)
        off.flat[worst[exact]] = True
    return off


def _excuse(
    invocation: Invocation,
    tolerance: OrderTolerance,
    grade: Grade,
    device: np.ndarray,
    outcome: Outcome,
    wrong: np.ndarray,
) -> Judgement | None:
    """Why an output that is further off than usual is right, if it is."""
    points = np.union1d(orders.sample_of(wrong, invocation.plan.depth), _worst_points(grade, device))
    if terms := orders.terms_at(invocation.call, points):
        accumulators, excess = values_at(outcome.accumulators, points), tolerance.excess_at(device, outcome, points)
        as_much = orders.orders_lose_as_much(
            terms, accumulators, excess, tolerance.typical_at(outcome, points), grade.biased
        )
    else:
        as_much = grade.totals["max_bound"] <= 1 and not grade.biased
    if as_much:
        return Judgement("rounding", "That is more than usual, but plain float32 loops lose as much on this data.")
    for cause, name, chip in legal_chips(invocation.plan):
        with suppress(CubeSimError):  # the model does not cover these operands
            rival = invocation.on(chip).call
            if is_float_product(rival) and not tolerance.grade(device, Outcome.of(rival)).suspicious:
                return Judgement("rounding", f"That is more than usual, but it is what {name} gives.", cause)
    return None


def _worst_points(grade: Grade, device: np.ndarray) -> np.ndarray:
    return np.ravel_multi_index(tuple(zip(*grade.totals.worst(_WORST_EXAMINED), strict=True)), device.shape)


def _by_choices(closeness: Closeness, choices: Iterable[Choice]) -> Judgement | None:
    """Admit one legal result after another, until the output is as good as they are."""
    for cause, words, output in choices:
        if same_bits(closeness.device, shaped := output.reshape(closeness.device.shape)):
            return Judgement("rounding", f"They are the bits of a legal choice: {words}.", cause)
        closeness.admit(shaped, words)
        if closeness.failure() is None:
            return Judgement("rounding", f"The output {_AS_CLOSE.format(f'a legal choice ({words})')}")
    return None


def _judge_closeness(invocation: Invocation, device: np.ndarray, simulated: np.ndarray) -> Judgement:
    plan, roles = invocation.plan, invocation.call.roles
    reference, notes = np.atleast_1d(invocation.reference()), []
    for route in itertools.takewhile(lambda route: route.convention, invocation.routes()):
        simulated, reference = _by_convention(device, simulated, reference, invocation.result_of(route))
        notes.append(f"Either the simulation's values or {route.name} are right.")
    errors = _errors(invocation, simulated, reference)
    del reference
    shaped = device.reshape(errors.simulated.shape)
    relative = 4 * UNIT * (math.sqrt(1 if plan.kind in INTEGER_KINDS and roles.factors else max(plan.depth, 1)) + 1)
    allowance = Allowance(relative, ulps=roles.approximate, working=roles.working)

    def passing(reason: str, cause: str | None = None) -> Judgement:
        return Judgement("rounding", " ".join([reason, *notes]), cause)

    within = "Each is a rounding of the float64 result, to within what float32 arithmetic costs."
    if not size_bits(errors.of(shaped, allowance)).any():
        return passing(within)
    sums_products = bool(roles.factors) and plan.kind in FLOAT_KINDS
    allowance = _with_sizes(allowance, invocation, shaped) if sums_products else allowance._replace(nearby=1)
    closeness = Closeness(errors.with_typical_sizes(), allowance, shaped)
    if not size_bits(closeness.device_errors).any():
        return passing(within)
    closeness.admit(errors.simulated)
    if roles.summands and closeness.failure():
        closeness.allow(_with_sizes(allowance, invocation, shaped))
    if closeness.failure() is None:
        return passing(f"The output {_AS_CLOSE.format('the simulation')}")
    kinds = [plan.kind]
    chips = itertools.chain(rival_chips(plan.chip, kinds, plan.claims), host_adders(plan.chip, kinds, [FMA]))
    if found := _by_choices(closeness, itertools.chain(other_routes(invocation), other_chips(invocation, chips))):
        return passing(found.reason, found.cause)
    if not (failure := _after_more_samples(invocation, closeness)):
        return passing(f"The output {_AS_CLOSE.format('the simulation is on such data')}")
    return Judgement(
        "bug",
        " ".join([_shortfall(failure), *notes]),
        wrong=closeness.wrong().reshape(device.shape),
        unrounded=partial(_unrounded, invocation.call.accumulators or partial(errors.reference.reshape, device.shape)),
        noise=closeness.noise_at,
    )


def _errors(invocation: Invocation, simulated: np.ndarray, reference: np.ndarray) -> Errors:
    plan, format = invocation.plan, format_of(simulated, "the output")
    if format.bits <= 16:
        reference = cast(reference, FLOAT32)  # to save memory
    clamps = format.is_integer or format.bits < 8 or (plan.chip.saturate and format.bits < 32)
    rank = invocation.call.roles.image_rank
    return Errors(as_matrices(simulated, rank), as_matrices(np.atleast_1d(reference), rank), clamps)


def _with_sizes(allowance: Allowance, invocation: Invocation, shaped: np.ndarray) -> Allowance:
    """Room for the error of sums whose terms cancel."""
    sizes = term_magnitudes(invocation)
    sizes = sizes if sizes.flags.writeable else sizes.copy()
    sizes *= min(1, 1.5 / math.sqrt(max(invocation.plan.depth, 1)))
    np.nan_to_num(sizes, copy=False, posinf=0, neginf=0)
    return allowance._replace(sizes=cast(sizes, BFLOAT16).reshape(shaped.shape))


def _by_convention(
    device: np.ndarray, simulated: np.ndarray, reference: np.ndarray, other: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The simulated output and the reference, with the values of the convention that the device seems to follow."""
    free = differing(simulated, other)
    candidates = [x[free] for x in (simulated, other)]
    distances = [np.nan_to_num(abs(widen(device[free]) - widen(x)), nan=math.inf).sum() for x in candidates]
    chosen = candidates[int(distances[1] < distances[0] or same_bits(device[free], candidates[1]))]
    simulated, reference = simulated.copy(), reference if reference.flags.writeable else reference.copy()
    simulated[free], reference[free] = chosen, widen(chosen)
    return simulated, reference


def _after_more_samples(invocation: Invocation, closeness: Closeness) -> Failure | None:
    """The simulation may have been lucky where the device was not, so sample its noise on almost the same operands."""
    shape, samples, failure = closeness.device.shape, _perturbed(invocation), closeness.failure()
    large = closeness.device.size >= _FEWEST_HOPELESS
    for (drawn, hopeless), (wanted, _) in itertools.pairwise(_HOPELESS.items()):
        if not failure or (large and (failure.ratio > hopeless or (drawn and failure.share > _HOPELESS_SHARE))):
            break
        for other in itertools.islice(samples, wanted - drawn):
            with suppress(CubeSimError):  # a function may take another path on other data
                errors = _errors(invocation, np.atleast_1d(other.run()), np.atleast_1d(other.reference()))
                if errors.simulated.shape == shape:
                    errors = errors._replace(rows=closeness.errors.rows, columns=closeness.errors.columns)
                    closeness.admit(errors.simulated, errors=errors)
        failure = closeness.failure()
    return failure


def _perturbed(invocation: Invocation) -> Iterator[Invocation]:
    """The call with the last two bits of its float operands drawn afresh, again and again."""
    random = np.random.default_rng(0)

    def perturbed(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(perturbed, x))
        if not _is_float_array(x):
            return x
        flips = random.integers(4, size=x.shape, dtype=np.uint8) * (np.isfinite(x) & (x != 0))
        return np.asarray(bits_of(x) ^ flips).view(x.dtype)

    arrays = {name: x for name, x in invocation.arguments.items() if type(x) is tuple or _is_float_array(x)}
    while arrays:
        yield invocation.changed(**{name: perturbed(x) for name, x in arrays.items()})


def _is_float_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.itemsize > 1 and not format_of(x, "an operand").is_integer


def _shortfall(failure: Failure) -> str:
    if failure.place == "element":
        return "Some elements are further from float64 than any legal route puts them."
    where = "the output as a whole" if failure.place == "output" else f"a {failure.place}"
    fact = "is biased" if failure.biased else "is further from float64"
    return f"The error of {where} {fact}, by {failure.ratio:.2g} times what any legal route allows."


def _unrounded(compute: Callable[[], np.ndarray]) -> np.ndarray:
    return np.atleast_1d(compute())
