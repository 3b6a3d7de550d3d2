"""The verdict on a float result that has no accumulators to go by."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from cubesim.analysis.diagnose.closeness import Closeness, Failure
from cubesim.analysis.diagnose.grading import UNIT
from cubesim.analysis.diagnose.groups import as_matrices
from cubesim.analysis.diagnose.magnitudes import can_cancel, term_magnitudes
from cubesim.analysis.diagnose.noise import Allowance, Errors, count_errors
from cubesim.analysis.diagnose.subject import (
    Choice,
    Estimate,
    Judgement,
    differing,
    other_chips,
    other_routes,
    same_bits,
    values_at,
)
from cubesim.errors import CubeSimError
from cubesim.formats.arrays import bits_of, format_of
from cubesim.formats.catalog import BFLOAT16, FLOAT32
from cubesim.formats.convert import cast, widen
from cubesim.hardware.accumulation import FMA
from cubesim.hardware.chip import FLOAT_KINDS, INTEGER_KINDS
from cubesim.ops.invocation import Invocation
from cubesim.ops.rivals import host_adders, rival_chips
from cubesim.report.metrics import measure

# After so many samples of the simulation's noise, no more are drawn for an output this many times beyond a limit.
_HOPELESS = {0: 1000, 2: 30, 4: 15, 8: 8, 16: 0}
_HOPELESS_SHARE, _FEWEST_HOPELESS, _FEWEST_GROSS = 0.05, 64, 32
_NEAR_SIMULATION = 0.02
_STRAYING_SHARE = 0.2
_CLEARLY_BEYOND = 1.4
AS_CLOSE = "is as close to float64 as {}, in size and in bias, in every element, row, column and tile."


def judge_closeness(
    invocation: Invocation, device: np.ndarray, simulated: np.ndarray, by_samples: bool = True
) -> Judgement:
    """`by_samples`, an output that narrowly fails is measured against many runs of the simulation."""
    plan, roles = invocation.plan, invocation.call.roles
    reference, notes, free = np.atleast_1d(invocation.reference()), [], None
    if (route := next(iter(invocation.routes()), None)) and route.convention:
        other = invocation.result_of(route)
        free = _convention_followed(device, simulated, other)
        simulated, reference = _patched(simulated, free, other), _patched(reference, free, other)
        notes.append(f"Either the simulation's values or {route.name} are right.")
        del other
    errors = errors_of(invocation, simulated, reference)
    del reference
    shaped = device.reshape(errors.simulated.shape)
    float_terms = 1 if roles.factors and plan.kind in INTEGER_KINDS else max(plan.depth, 1)
    relative = 4 * UNIT * (math.sqrt(float_terms) + 1)
    allowance = Allowance(relative, ulps=roles.approximate, working=roles.working)

    def passing(reason: str) -> Judgement:
        return Judgement("rounding", " ".join([reason, *notes]))

    def as_close(legal: str) -> Judgement:
        if closeness.is_blind and measure(device, simulated).relative_l2 > _NEAR_SIMULATION:
            return Judgement(
                "unjudged", "The simulation itself loses nearly every digit on this data; try milder data."
            )
        return passing(f"The output {AS_CLOSE.format(legal)}")

    within = "Each is a rounding of the float64 result, to within what float32 arithmetic costs."
    if not count_errors(errors.of(shaped, allowance)):
        return passing(within)
    sums_products = bool(roles.factors) and plan.kind in FLOAT_KINDS
    allowance = _with_sizes(allowance, invocation, shaped) if sums_products else allowance._replace(nearby=1)
    closeness = Closeness(errors.with_typical_sizes(), allowance, shaped)
    if not count_errors(closeness.device_errors):
        return passing(within)
    closeness.admit(errors.simulated)
    if (failure := closeness.failure()) and can_cancel(invocation.call):
        with suppress(CubeSimError):  # a function may take another path on other values
            closeness.allow(_with_sizes(allowance, invocation, shaped))
        failure = closeness.failure()
    if not failure:
        return as_close("the simulation")
    # One term's rounding has the shape of a missing term, so only a size that rounding cannot reach tells them apart.
    can_tell_terms = invocation.call.products and failure.ratio > _CLEARLY_BEYOND and not closeness.is_ill_conditioned
    doubt = _bug(closeness, failure, notes, device.shape) if can_tell_terms else None
    kinds = [plan.kind]
    chips = itertools.chain(rival_chips(plan.chip, kinds, plan.claims), host_adders(plan.chip, kinds, [FMA]))
    choices = itertools.chain(other_routes(invocation), other_chips(invocation, chips))
    # A generator would hold each result while it makes the next.
    followed = map(lambda choice: choice._replace(output=_patched(choice.output, free, simulated)), choices)  # noqa: C417
    if found := by_choices(closeness, failure, followed):
        return found._replace(reason=" ".join([found.reason, *notes]), doubt=None if found.cause else doubt)
    if not (failure := _after_more_samples(invocation, closeness) if by_samples else closeness.failure()):
        return as_close("the simulation is on such data")._replace(doubt=doubt)
    return _bug(closeness, failure, notes, device.shape)


def _bug(closeness: Closeness, failure: Failure, notes: list[str], shape: tuple[int, ...]) -> Judgement:
    reason, wrong = " ".join([_shortfall(failure), *notes]), closeness.wrong().reshape(shape)
    return Judgement("bug", reason, wrong=wrong, estimator=partial(_with_noise, closeness.noise))


def _with_noise(level: float, invocation: Invocation, simulated: np.ndarray) -> Estimate:
    errors, accumulators = errors_of(invocation, simulated, invocation.reference()), invocation.call.accumulators
    errors = errors.with_typical_sizes()
    unrounded = np.atleast_1d(accumulators()) if accumulators else errors.reference
    return Estimate(partial(values_at, unrounded), lambda points: level * errors.units_at(points))


def by_choices(closeness: Closeness, failure: Failure, choices: Iterable[Choice]) -> Judgement | None:
    """Admit one legal result after another, until the output is as good as they are. It had this `failure`."""
    for choice in choices:
        words, shape = choice.words, closeness.device.shape
        if same_bits(closeness.device, choice.output.reshape(shape)):
            return Judgement.of_choice(choice.cause, words)
        if not choice.if_followed or _follows(closeness, choice.output.reshape(shape)):
            closeness.admit(choice.output.reshape(shape), words)
        del choice  # before the next is made
        if closeness.failure():
            continue
        if failure.gross > _HOPELESS_SHARE * closeness.device.size:
            reason = f"Many are far off, but a legal choice ({words}) loses as much on this data; try milder data."
            return Judgement("unjudged", reason)
        return Judgement("rounding", f"The output {AS_CLOSE.format(f'a legal choice ({words})')}")
    return None


def _follows(closeness: Closeness, route: np.ndarray) -> bool:
    """Whether it takes this route's roundings, if in float32 it sums in another order."""
    from_route, from_simulation = (
        np.count_nonzero(differing(closeness.device, x)) for x in (route, closeness.errors.simulated)
    )
    return bool(from_route < _STRAYING_SHARE * from_simulation)


def errors_of(invocation: Invocation, simulated: np.ndarray, reference: np.ndarray) -> Errors:
    plan, format = invocation.plan, format_of(simulated, "the output")
    if format.bits <= 16:
        reference = cast(reference, FLOAT32)  # to save memory
    clamps = format.is_integer or format.bits < 8 or (plan.chip.saturate and format.bits < 32)
    rank = invocation.call.roles.image_rank
    return Errors(as_matrices(simulated, rank), as_matrices(np.atleast_1d(reference), rank), clamps)


def _with_sizes(allowance: Allowance, invocation: Invocation, shaped: np.ndarray) -> Allowance:
    """Room for the error of sums whose terms cancel."""
    sizes = term_magnitudes(invocation)
    sizes *= min(1, 1.5 / math.sqrt(max(invocation.plan.depth, 1)))
    np.nan_to_num(sizes, copy=False, posinf=0, neginf=0)
    return allowance._replace(sizes=cast(sizes, BFLOAT16).reshape(shaped.shape))


def _convention_followed(device: np.ndarray, simulated: np.ndarray, other: np.ndarray) -> np.ndarray | None:
    """Where another convention gives other values, if the device is nearer to those than to the simulation's."""
    free = differing(simulated, other)
    found, ours, theirs = (widen(x[free]) for x in (device, simulated, other))
    votes = np.count_nonzero((found == theirs) | (abs(found - theirs) < abs(found - ours)))
    return free if 2 * votes > found.size else None


def _patched(x: np.ndarray, where: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    return x if where is None else np.where(where, cast(values, x.dtype), x)


def _after_more_samples(invocation: Invocation, closeness: Closeness) -> Failure | None:
    """The simulation may have been lucky where the device was not, so sample its noise on almost the same operands."""
    size, samples, failure = closeness.device.size, _perturbed(invocation), closeness.failure()
    for (drawn, hopeless), (wanted, _) in itertools.pairwise(_HOPELESS.items()):
        if not failure or failure.gross >= _FEWEST_GROSS:
            break
        widespread = drawn > 0 and failure.beyond > _HOPELESS_SHARE * size
        if size >= _FEWEST_HOPELESS and (failure.ratio > hopeless or widespread):
            break
        for other in itertools.islice(samples, wanted - drawn):
            with suppress(CubeSimError):  # a function may take another path on other data
                _admit_sample(invocation, other, closeness)
        failure = closeness.failure()
    return failure


def _admit_sample(invocation: Invocation, other: Invocation, closeness: Closeness) -> None:
    errors = errors_of(invocation, np.atleast_1d(other.run()), np.atleast_1d(other.reference()))
    if errors.simulated.shape == closeness.device.shape:
        errors = closeness.errors._replace(simulated=errors.simulated, reference=errors.reference)
        closeness.admit(errors.simulated, errors=errors)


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
    figure = "bias" if failure.biased else "error"
    return f"The {figure} of {where} against float64 is {failure.ratio:.1f} times what the legal routes allow."
