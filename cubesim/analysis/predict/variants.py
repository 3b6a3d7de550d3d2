"""Other results that a correct kernel might give, and the tolerance that covers them all."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cubesim.engine.scan import Terms, scan
from cubesim.engine.schedules import Plain, Shuffled, SplitK, StreamK
from cubesim.errors import CubeSimError
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.catalog import FLOAT32, Format, Rounding
from cubesim.formats.convert import cast
from cubesim.hardware.accumulation import FMA, GPUS, Fused, TwoStep
from cubesim.hardware.chip import FLOAT_KINDS, Chip
from cubesim.hardware.evidence import Evidence
from cubesim.hardware.lookup import get_chip
from cubesim.jit.values import Value, where
from cubesim.ops.invocation import Invocation
from cubesim.ops.vector.lerp import lerp
from cubesim.report.metrics import Metrics, is_finite, measure

BASELINES = (*GPUS, "fma")

_TRUNCATING = "HF32 truncated, as the golden"
_UNSETTLED = (Evidence.GOLDEN, Evidence.FITTED, Evidence.ASSUMED)
_TILE = (128, 256, 64)  # short in K, so that short sums have other orders too
_K_ORDERS = {
    "K shuffled": Shuffled(tile=_TILE, first_task=1),
    "K split in 2": SplitK(2, tile=_TILE),
    "K split in 8": SplitK(8, tile=_TILE),
    "stream-K": StreamK(tile=_TILE),
}
_SAFETY = 2


class Variant(NamedTuple):
    """The result under another hypothesis about the hardware, or in another order of K."""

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
    rtol = _rtol(format_of(output, "the output"), total)
    found = []
    for name, other in (*_hypotheses(invocation, total), *_k_orders(invocation)):
        try:
            other.plan  # noqa: B018
        except CubeSimError:  # the operator has no such variant
            continue
        result = other.run()
        move, error = measure(result, output), measure(result, reference)
        atol = _atol(result, reference, rtol)
        legal = name != _TRUNCATING and other.plan.chip.saturate == invocation.plan.chip.saturate
        found.append(Variant(name, legal, move.differing, move.relative_l2, error.relative_l2, atol))
    return tuple(found)


def tolerance(
    invocation: Invocation, output: np.ndarray, reference: np.ndarray, total: Metrics, others: tuple[Variant, ...]
) -> Tolerance:
    """Twice what the predicted output and its legal variants need, over their finite elements."""
    format = format_of(output, "the output")
    rtol = _rtol(format, total)
    atol = max([_atol(output, reference, rtol), *(each.atol for each in others if each.legal)])
    if not format.is_integer:
        # A few variants on a few elements can all be lucky, so allow for a random walk of the accumulator.
        walk = math.sqrt(invocation.plan.roundings) * 2.0 ** -(FLOAT32.fraction_bits + 1) * total.reference_rms
        atol = max(atol, walk, format.smallest)
    return Tolerance(rtol, _round_up(_SAFETY * atol))


def simulated_baseline(
    invocation: Invocation, model: str, reference: np.ndarray, format: Format
) -> tuple[str, np.ndarray]:
    """What stands in for the GPU or CPU of a dual-benchmark standard, and its result."""
    plan = invocation.plan
    if invocation.operator is lerp:
        return "a GPU's fused float32 lerp", invocation.changed(chip="950").run()
    if plan.kind not in FLOAT_KINDS:
        return "the correctly rounded reference", cast(reference, format)
    if model in GPUS and plan.kind in GPUS[model]:
        gpu = get_chip(plan.chip, accumulation=model, hf32_rounding="even")  # libraries round to tf32 first
        return f"a simulated {model.title()} GPU", invocation.changed(chip=gpu).run()
    return "a chain of float32 FMAs", invocation.changed(chip=get_chip(plan.chip, accumulation="fma")).run()


def _hypotheses(invocation: Invocation, total: Metrics) -> Iterator[tuple[str, Invocation]]:
    plan, chip = invocation.plan, invocation.plan.chip
    chips: dict[str, Chip] = {}
    if plan.kind in FLOAT_KINDS and (unit := chip.unit(plan.kind)).evidence in _UNSETTLED:
        model = unit.accumulation
        rivals = {str(rival): rival for rival in unit.rivals}
        if isinstance(model, Fused):
            rivals |= {str(TwoStep(model.group)): TwoStep(model.group)} | ({"fma": FMA} if model.group != 1 else {})
        chips |= {f"adder {name}": get_chip(chip, accumulation={unit.kind: rival}) for name, rival in rivals.items()}
    for claim in plan.claims:
        other: Any = None
        if claim.subject.endswith("hf32_rounding") and claim.evidence in _UNSETTLED:
            other = Rounding.AWAY if claim.value == Rounding.EVEN else Rounding.EVEN
        elif claim.subject in ("hf32_flushes_subnormals", "fused_multiply_add") and claim.evidence in _UNSETTLED:
            other = not getattr(chip, claim.subject)
        elif claim.subject == "saturate" and (total.overflows or chip.saturate):
            other = not chip.saturate
        if other is not None:
            chips[f"{claim.subject} = {other}"] = replace(chip, **{claim.subject: other})
    if plan.kind == "hf32" and chip.conv_hf32_rounding is not Rounding.TRUNCATE:
        chips[_TRUNCATING] = get_chip(chip, hf32_rounding="truncate")
    return ((name, invocation.changed(chip=each)) for name, each in chips.items())


def _k_orders(invocation: Invocation) -> Iterator[tuple[str, Invocation]]:
    plan, arguments = invocation.plan, invocation.arguments
    if plan.kind not in FLOAT_KINDS:
        return
    if invocation.takes("schedule") and plan.depth > _TILE[2]:
        orders = ({} if arguments.get("schedule") is None else {"K ascending": Plain()}) | _K_ORDERS
        yield from ((name, invocation.changed(schedule=schedule)) for name, schedule in orders.items())
    elif plan.operator in ("conv1d", "conv2d", "conv3d") and arguments.get("groups", 1) == 1:
        x, w = (as_array(arguments[name], name) for name in "xw")
        yield "input channels reversed", invocation.changed(x=np.flip(x, 1 - w.ndim), w=np.flip(w, 1))


def _rtol(format: Format, total: Metrics) -> float:
    if format.is_integer:
        return 0.0
    typical = total.finite_relative_l2 if math.isfinite(total.finite_relative_l2) else 0
    return _round_up(_SAFETY * max(2.0 ** -(format.fraction_bits + 1), typical))


def _atol(result: np.ndarray, reference: np.ndarray, rtol: float) -> float:
    return scan(_excess_terms, (result, reference), rtol=rtol / _SAFETY)["max_excess"]


def _excess_terms(a: Value, g: Value, *, rtol: Value) -> Terms:
    return {"max_excess": where(is_finite(a) & is_finite(g), abs(a - g) - rtol * abs(g), 0)}


def _round_up(value: float) -> float:
    """To one significant digit."""
    if not 0 < value < math.inf:
        return value
    digit, exponent = f"{value:.12e}".split("e")
    return float(f"{math.ceil(float(digit))}e{exponent}")
