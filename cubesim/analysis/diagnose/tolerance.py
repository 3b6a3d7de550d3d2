"""How far each element of a correct output may lie from the simulated one.

With u = 2^-24, K products per output, S = |A| @ |B| + |bias|, and T the number of roundings if the chip's adder may
truncate and otherwise 0, three limits apply to an element's excess:

    typical  u (2 sqrt(K) + 2 T + 2) (|centre| + 1.5 S / sqrt(K))   what legal orders give on ordinary data
    bound    u (3 sqrt(K) + 2 T + 4) S, and at least twice typical  the same if partial sums grow as large as S
    worst    u (2 K + 4) S                                          every rounding falls the same way
"""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from cubesim.analysis.diagnose.case import LERP_OPERANDS, DiagnosedCase, Outcome
from cubesim.analysis.diagnose.grading import ElementTolerance, spacing_at
from cubesim.formats.arrays import allocate, as_array, bits_of, format_of
from cubesim.formats.catalog import FLOAT32, INT32, Format, Rounding, get_format
from cubesim.formats.codec import decode
from cubesim.formats.convert import allocate_like, convert_value, widen
from cubesim.formats.mx import MXArray
from cubesim.formats.rounding import Conversion
from cubesim.hardware.accumulation import Accumulation, Aligned, Exact, Window
from cubesim.hardware.chip import FLOAT_KINDS, INTEGER_KINDS, Chip
from cubesim.hardware.lookup import get_chip
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import F32, Value, where
from cubesim.ops.plan import Plan
from cubesim.ops.vector.call import working_format
from cubesim.report.metrics import is_finite

UNIT = 2.0**-24
_SHORTEST_ROW = 32
_LARGEST_INT8_PRODUCT = 1 << 14
_NEAREST = (Rounding.EVEN, Rounding.AWAY)


def tolerance_of(case: DiagnosedCase, expected: Outcome) -> ElementTolerance:
    plan, shape = case.plan, expected.output.shape
    format = format_of(expected.output, "the output")
    if format.is_integer:
        return ElementTolerance(np.broadcast_to(_integer_slack(case, expected.output), shape), 0.5, 1, 1)
    if case.is_lerp:
        operands = [np.asarray(case.arguments[name]) for name in LERP_OPERANDS]
        formats = tuple(map(format_of, operands, LERP_OPERANDS))
        scale = elementwise(_lerp_scale, (formats,), operands, allocate(shape, FLOAT32))
        return ElementTolerance(scale, 3 * UNIT, 6 * UNIT, 6 * UNIT)
    unit, depth = _unit_roundoff(plan.accumulation), max(plan.depth, 1)
    steady = 2 * _truncations(plan)
    typical = unit * (2 * math.sqrt(depth) + steady + 2)
    bound, worst = unit * (3 * math.sqrt(depth) + steady + 4), unit * (2 * depth + 4)
    if not case.has_centre or plan.kind in INTEGER_KINDS:
        return ElementTolerance(_own_error(case, expected, typical) + _other_route(case, expected, bound), 0.5, 1, 1)
    reach = min(1, 1.5 / math.sqrt(depth))
    flushes = plan.accumulation is not None and plan.accumulation.flush_results
    floor = (depth + 1) * (2.0**-126 if flushes else 2.0**-149 * unit / UNIT)
    return ElementTolerance(_magnitudes(case), typical, bound, max(worst, bound), 1, reach, floor)


def _integer_slack(case: DiagnosedCase, output: np.ndarray) -> np.ndarray:
    """Sums are exact, except that the order matters to those which may saturate. A quantiser may land one step away."""
    if output.itemsize == 1 or case.plan.kind is None:
        return np.array(output.itemsize == 1, np.float32)
    start = abs(widen(np.asarray(case.arguments[case.addend]))).max(initial=0) if case.addend else 0
    overshoot = start + case.plan.depth * _LARGEST_INT8_PRODUCT - INT32.max_value
    if overshoot <= 0:
        return np.zeros(())
    return np.where(abs(widen(output)) + overshoot >= INT32.max_value, overshoot, 0.0)


def _unit_roundoff(model: Accumulation | None) -> float:
    if not isinstance(model, Window):
        return UNIT
    bits = min(model.result_bits or get_format(model.accumulator).fraction_bits, model.alignment_bits)
    return 2.0 ** -(bits + 1)


def _truncations(plan: Plan) -> int:
    """How many roundings of an output may all fall the same way."""
    if plan.kind is None or plan.kind in INTEGER_KINDS:
        return 0
    if isinstance(plan.accumulation, Window):
        return plan.depth
    unit = plan.chip.unit(plan.kind)
    models = (plan.accumulation, *unit.rivals)
    if any(isinstance(model, Aligned) or getattr(model, "rounding", Rounding.EVEN) not in _NEAREST for model in models):
        return plan.roundings
    return 0


def _magnitudes(case: DiagnosedCase) -> np.ndarray:
    """|A| @ |B| + |bias|, by the operator itself.

    Operands that are not finite count as 0, since they make the same NaN or Inf in any order. On a saturating chip they
    do not, so there they stay and leave the element undecided.
    """
    plan = case.plan
    changes: dict[str, Any] = {}
    for name in filter(None, (*case.factors, case.addend)):
        operand = case.arguments[name]
        settings = plan.operand_steps.get(name, ()), plan.chip.saturate
        if isinstance(operand, MXArray):
            scales = bits_of(operand.scales)
            scales = scales if plan.chip.saturate else np.where(scales == 255, np.uint8(0), scales)
            changes[name] = replace(operand, elements=_absolute(operand.elements, *settings), scales=scales)
        else:
            changes[name] = _absolute(np.asarray(operand), *settings)
    options = {"chip": _quick_chip(plan.chip, plan.kind), "schedule": None}
    options |= {name: abs(case.arguments[name]) for name in ("alpha", "beta") if name in case.arguments}
    changes |= {name: options[name] for name in options if name in case.arguments}
    return case.outcome(changes).centre if case.has_centre else case.prepare(changes).reference()


@lru_cache(maxsize=64)
def _quick_chip(chip: Chip, kind: str) -> Chip:
    keep = kind.startswith("mx") and not isinstance(chip.unit(kind).accumulation, Exact)
    return get_chip(chip, saturate=False, accumulation=None if keep else {kind: "fma"})


def _absolute(x: np.ndarray, steps: tuple[Conversion, ...], keep_specials: bool) -> np.ndarray:
    format = format_of(x, "an operand")
    return elementwise(_absolute_code, (format, steps, keep_specials), [x], allocate_like(x, format))


def _absolute_code(format: Format, steps: tuple[Conversion, ...], keep_specials: bool, code: Value) -> Value:
    value = decode(code, format)
    size = where(value < 0, code & ((1 << (format.bits - 1)) - 1), code)
    return size if keep_specials else where(is_finite(convert_value(value, steps)), size, 0)


def _lerp_scale(formats: tuple[Format, ...], *codes: Value) -> Value:
    start, end, weight = (abs(value.to(F32)) for value in map(decode, codes, formats))
    return (start + end) * (weight + 1)


def _own_error(case: DiagnosedCase, expected: Outcome, relative: float) -> np.ndarray:
    """Without accumulators to go by, a correct kernel may err a few times as much as the simulation does nearby."""
    output, reference = widen(expected.output), case.call.reference()
    error = np.nan_to_num(abs(output - reference), nan=0, posinf=0)
    size = np.nan_to_num(abs(output), nan=0, posinf=0)
    scale = 4 * error + 2 * relative * size
    if case.plan.depth > 1:
        scale = scale.max(-1 if output.shape[-1:] >= (_SHORTEST_ROW,) else None, keepdims=True)
    return scale + 2 * spacing_at(size, expected.steps)


def _other_route(case: DiagnosedCase, expected: Outcome, bound: float) -> np.ndarray | float:
    """What another route to the same result may lose, even where the simulation happens to lose nothing."""
    plan = case.plan

    def of_sizes(name: str) -> np.ndarray:
        sizes = _absolute(as_array(case.arguments[name], name), (), False)
        return np.nan_to_num(case.prepare({name: sizes}).reference(), posinf=0)

    if case.factors:
        return bound * _magnitudes(case) if plan.kind in FLOAT_KINDS else 0
    if plan.operator == "attention":  # each probability is rounded to the operands' format, by a quarter ULP on average
        return 2.0 ** -(plan.format.fraction_bits + 2) * of_sizes("v")
    if case.part == "dbias":
        return bound * of_sizes("grad_output")
    if plan.operator == "reduce_sum":  # another tree in the operand's format, or a chain in float32
        x = as_array(case.arguments["x"], "x")
        unit, root = 2.0 ** -(working_format({"x": x}).fraction_bits + 1), math.sqrt(2**plan.roundings)
        sizes, sums = of_sizes("x"), np.nan_to_num(abs(widen(expected.output)), posinf=0)
        return 4 * unit * math.sqrt(plan.roundings) * (sums + sizes / root) + UNIT * (3 * root + 4) * sizes
    # The activations add 1 to an exponential, which may itself be a last place off.
    return UNIT * plan.roundings if plan.operator in ("gelu", "tanh") else 0
