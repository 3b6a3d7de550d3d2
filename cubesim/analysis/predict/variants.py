"""Other results that a correct kernel might give, and the tolerance that covers them all."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cubesim.engine.scan import Terms, scan
from cubesim.errors import CubeSimError
from cubesim.formats.arrays import format_of
from cubesim.formats.catalog import FLOAT32, Format, Rounding
from cubesim.formats.convert import cast
from cubesim.hardware.accumulation import FMA, GPUS
from cubesim.hardware.chip import FLOAT_KINDS
from cubesim.hardware.chips import CHIPS
from cubesim.hardware.lookup import get_chip
from cubesim.jit.values import Value, where
from cubesim.ops.invocation import Invocation
from cubesim.ops.rivals import host_adders, rival_chips
from cubesim.report.metrics import Metrics, is_finite, measure

BASELINES = (*GPUS, "fma")

_UNIT = 2.0 ** -(FLOAT32.fraction_bits + 1)
_SAFETY = 2
_DWARFS = 16


class Variant(NamedTuple):
    """The result under another hypothesis about the hardware, or by another legal route."""

    name: str
    legal: bool  # whether a correct kernel might give it in this mode of the chip
    changed: int  # elements that differ from the predicted output
    moved: float  # relative L2 distance from the predicted output
    relative_l2: float  # from the float64 reference
    atol: float  # what it needs beside the recommended rtol, with no margin


class Tolerance(NamedTuple):
    """For |result - reference| <= atol + rtol |reference|, as `np.allclose` has it."""

    rtol: float
    atol: float


def variants(invocation: Invocation, output: np.ndarray, reference: np.ndarray, total: Metrics) -> tuple[Variant, ...]:
    rtol = _rtol(invocation, output, total)
    found = []
    for name, legal, run in _candidates(invocation, total):
        try:
            result = np.asarray(run())
        except CubeSimError:  # the operator has no such variant
            continue
        move, error = measure(result, output), measure(result, reference)
        atol = _atol(result, reference, rtol / _SAFETY)
        found.append(Variant(name, legal, move.differing, move.relative_l2, error.relative_l2, atol))
        del result  # before the next is made
    return tuple(found)


def tolerance(
    invocation: Invocation,
    output: np.ndarray,
    reference: np.ndarray,
    total: Metrics,
    others: Callable[[], tuple[Variant, ...]],
) -> Tolerance:
    """Twice what the predicted output and its legal variants need, over their finite elements."""
    plan, format = invocation.plan, format_of(output, "the output")
    rtol = _rtol(invocation, output, total)
    atol, unit = _atol(output, reference, rtol / _SAFETY), _UNIT * total.reference_rms
    # Where the rounding of a product's operands dwarfs that of its sum, the safety factor covers every other order.
    rounds_operands = invocation.call.accumulators is not None and any(plan.operand_steps.values())
    if not (rounds_operands and atol > _DWARFS * math.sqrt(plan.depth) * unit > 0):
        atol = max([atol, *(each.atol for each in others() if each.legal)])
    if not format.is_integer:
        # A few variants on a few elements can all be lucky, so allow for a random walk of the accumulator.
        atol = max(atol, math.sqrt(plan.roundings) * unit, format.smallest)
    return Tolerance(rtol, _round_up(_SAFETY * atol))


def simulated_baseline(
    invocation: Invocation, model: str, reference: np.ndarray, format: Format
) -> tuple[str, np.ndarray]:
    """What stands in for the GPU or CPU of a dual-benchmark standard, and its result."""
    plan, call = invocation.plan, invocation.call
    if plan.kind is None and call.accumulators and call.roles.summands and not call.roles.determined:
        fusing = next(chip for chip in CHIPS if chip.fused_multiply_add)
        return f"a GPU's fused float32 {plan.operator}", invocation.on(fusing).run()
    if plan.kind not in FLOAT_KINDS:
        return "the correctly rounded reference", cast(reference, format)
    if model in GPUS and plan.kind in GPUS[model]:
        gpu = get_chip(plan.chip, accumulation=model, hf32_rounding="even")  # libraries round to tf32 first
        return f"a simulated {model.title()} GPU", invocation.on(gpu).run()
    return "a chain of float32 FMAs", invocation.on(get_chip(plan.chip, accumulation="fma")).run()


def _candidates(invocation: Invocation, total: Metrics) -> Iterator[tuple[str, bool, Callable[[], Any]]]:
    """The name of each variant, whether it is legal, and what runs it."""
    plan, chip = invocation.plan, invocation.plan.chip
    for rival in (*rival_chips(chip, [plan.kind], plan.claims), *host_adders(chip, [plan.kind], [FMA])):
        yield rival.name, True, invocation.on(rival.chip).run
    if (total.overflows or chip.saturate) and any(claim.subject == "saturate" for claim in plan.claims):
        yield f"saturate = {not chip.saturate}", False, invocation.on(get_chip(chip, saturate=not chip.saturate)).run
    if plan.kind == "hf32" and chip.conv_hf32_rounding is not Rounding.TRUNCATE:
        yield "HF32 truncated, as the golden", False, invocation.on(get_chip(chip, hf32_rounding="truncate")).run
    for route in invocation.routes():
        # A convention changes a few elements by any amount, and is no error for a tolerance to cover.
        yield route.name, not (route.convention or route.if_followed), partial(invocation.result_of, route)


def _rtol(invocation: Invocation, output: np.ndarray, total: Metrics) -> float:
    format, roles = format_of(output, "the output"), invocation.call.roles
    if format.is_integer:
        return 0.0
    typical = total.finite_relative_l2 if math.isfinite(total.finite_relative_l2) else 0
    approximation = roles.approximate * 2.0**-roles.working.fraction_bits
    return _round_up(_SAFETY * max(2.0 ** -(format.fraction_bits + 1), typical) + _SAFETY * approximation)


def _atol(result: np.ndarray, reference: np.ndarray, rtol: float) -> float:
    return scan(_excess_terms, (result, reference), rtol=rtol)["max_excess"]


def _excess_terms(a: Value, g: Value, *, rtol: Value) -> Terms:
    return {"max_excess": where(is_finite(a) & is_finite(g), abs(a - g) - rtol * abs(g), 0)}


def _round_up(value: float) -> float:
    """To one significant digit."""
    if not 0 < value < math.inf:
        return value
    digit, exponent = f"{value:.12e}".split("e")
    return float(f"{math.ceil(float(digit))}e{exponent}")
