"""Linear interpolation, as aclnnLerp and aclnnLerps compute it."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from cubesim.engine.vector_math import VectorUnit, apply, vector_unit
from cubesim.errors import invalid
from cubesim.formats.arrays import as_array
from cubesim.formats.catalog import BFLOAT16, FLOAT32, FLOAT64, Format, get_format
from cubesim.formats.codec import decode
from cubesim.formats.convert import convert
from cubesim.formats.rounding import Conversion
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import F64, Value, where
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import Steps, launched
from cubesim.ops.traits import Arguments, Mistake, Roles, Route
from cubesim.ops.vector.call import (
    Operand,
    allocate_for,
    as_number,
    as_output,
    broadcast_shape,
    operand_steps,
    output_format,
    rounded_number,
    rounded_to,
)
from cubesim.ops.vector.elementwise import rounded_once
from cubesim.ops.vector.expressions import elementwise_expression

_MAX_STRIDED_RANK = 8
_FORMULA = Claim("lerp formula", "from the nearer end, in float32", Evidence.SOURCE)
_UNFUSED = Claim("lerp multiply-add", "unfused", Evidence.ASSUMED, "the vendor's compiler might fuse the steps")
_ROLES = Roles(summands=("start", "end"))


@Operator
def lerp(start: Any, end: Any, weight: Any, *, chip: ChipLike = "910b", out: Any = None, out_dtype: Any = None) -> Call:
    """`start + weight * (end - start)` in float32, from the nearer end: fused on the 950, unfused on the 910B and 910.

    `start` and `end` share a dtype: float16, float32 or (except on the 910) bfloat16. An array `weight` has that
    dtype too. A number is rounded to it, except on the 950, which keeps float32; with a number, the result may be cast
    on to any of those dtypes or float64. `out` may be strided, and may be one of the inputs.
    """
    is_number = isinstance(weight, int | float | np.generic)
    start, end = as_array(start, "start"), as_array(end, "end")
    weight = as_number(weight, "weight") if is_number else as_array(weight, "weight")
    target = None if out is None else as_output(out)
    plan = _plan(
        Operand(start.shape, start.dtype),
        Operand(end.shape, end.dtype),
        None if is_number else Operand(weight.shape, weight.dtype),
        None if target is None else Operand(target.shape, target.dtype),
        output_format(out_dtype),
        get_chip(chip),
    )
    if len(plan.shape) > _MAX_STRIDED_RANK:
        _check_contiguous(start, end, weight, target)

    def compute(format: Format, steps: Steps, into: np.ndarray | None = None) -> np.ndarray:
        inputs = [start, end, weight]
        if is_number:
            inputs[2] = rounded_number(weight.tobytes(), *[step.format for step in plan.operand_steps["weight"]])
        if into is None:
            into = allocate_for(plan.shape, format, inputs)
        else:
            inputs = [x.copy() if _overlaps(x, into) else x for x in inputs]
        return apply(_lerp, vector_unit(plan.chip), inputs, into, steps)

    def run() -> Any:
        result = compute(plan.format, plan.output_steps, target)
        return result if out is None else out

    def reference() -> np.ndarray:
        inputs = [start, end, weight]
        formats = tuple([get_format(x.dtype) for x in inputs])
        return elementwise(_reference, (formats,), inputs, allocate_for(plan.shape, FLOAT64, inputs))

    expression = partial(elementwise_expression, _formula, {"start": start, "end": end, "weight": weight}, {})
    return Call(plan, run, reference, partial(compute, FLOAT32, ()), _ROLES, _routes, _mistakes, expression=expression)


def _formula(start: Any, end: Any, weight: Any) -> Any:
    return start + weight * (end - start)


def _lerp(unit: VectorUnit, start: Value, end: Value, weight: Value) -> Value:
    difference, near_start = end - start, weight < 0.5
    # `end - (1 - w) * d` and `end + (w - 1) * d` differ in the sign of a zero.
    from_end = weight - 1 if unit.fused else -(1 - weight)
    return unit.mul_add(where(near_start, weight, from_end), difference, where(near_start, start, end))


def _reference(formats: tuple[Format, ...], *codes: Value) -> Value:
    start, end, weight = (decode(code, format).to(F64) for code, format in zip(codes, formats, strict=True))
    difference = end - start
    return where(weight < 0.5, start + weight * difference, end - (1 - weight) * difference)


def _overlaps(x: np.ndarray, out: np.ndarray) -> bool:
    """Whether writing one element of `out` might change another element of `x`."""
    return np.may_share_memory(x, out) and x.__array_interface__ != out.__array_interface__


@lru_cache(maxsize=512)
def _plan(
    start: Operand, end: Operand, weight: Operand | None, out: Operand | None, output: Format | None, chip: Chip
) -> Plan:
    """`weight` is None for a number."""
    arrays = {"start": start, "end": end} | ({"weight": weight} if weight else {})
    working, shape = _working_format(arrays, chip), broadcast_shape(arrays)
    format = _output_format(out, output, working, weight is None, chip)
    if out and out.shape != shape:
        raise invalid(f"out must have the operands' broadcast shape {shape}, got {out.shape}")

    steps = {name: operand_steps(x, name, working) for name, x in arrays.items()}
    claims = [_FORMULA, chip.claim("fused_multiply_add") if chip.fused_multiply_add else _UNFUSED]
    if weight is None:
        steps["weight"] = _number_steps(working, chip)
        claims.append(chip.claim("lerp_rounds_scalar"))
    # The result is rounded to the operands' type first, even on its way to a wider one.
    casts = tuple([Conversion(each) for each in dict.fromkeys((working, format)) if each.bits < 32])
    roundings = 3 if chip.fused_multiply_add else 4
    return Plan("lerp", chip, shape, format, steps, casts, roundings=roundings, claims=tuple(claims))


def _working_format(arrays: dict[str, Operand], chip: Chip) -> Format:
    formats = {name: launched(x.format(name)) for name, x in arrays.items()}
    working = formats["start"]
    if working not in chip.vector.lerp_formats:
        raise invalid(f"start is {working}; lerp on {chip} takes {', '.join(map(str, chip.vector.lerp_formats))}")
    for name, format in formats.items():
        if format != working:
            raise invalid(f"{name} must have start's dtype {arrays['start'].dtype}, got {arrays[name].dtype}")
    return working


def _output_format(out: Operand | None, output: Format | None, working: Format, is_number: bool, chip: Chip) -> Format:
    format = out.format("out") if out else output or working
    if out and output and format != output:
        raise invalid(f"out is {out.dtype}, but out_dtype is {output}")
    allowed = (*chip.vector.lerp_formats, FLOAT64) if is_number else (working,)
    if format not in allowed:
        name, weight = "out" if out else "out_dtype", "a scalar" if is_number else "an array"
        raise invalid(f"{name} is {format}; with {weight} weight, lerp on {chip} gives {', '.join(map(str, allowed))}")
    return format


def _number_steps(working: Format, chip: Chip) -> Steps:
    if not chip.lerp_rounds_scalar:
        return (Conversion(FLOAT32),)
    # The host reaches bfloat16 through float32, but float16 directly.
    return (Conversion(FLOAT32), Conversion(BFLOAT16)) if working == BFLOAT16 else (Conversion(working),)


def _check_contiguous(*arrays: np.ndarray | None) -> None:
    given = [x for x in arrays if x is not None]
    if not all(x.flags.c_contiguous for x in given):
        rank = max(x.ndim for x in given)
        raise invalid(f"lerp takes at most {_MAX_STRIDED_RANK} axes unless every array is contiguous, got {rank}")


def _routes(plan: Plan, arguments: Arguments) -> Iterator[Route]:
    yield Route("always from start", run=partial(_step_by_step, plan, arguments, FLOAT32, np.inf))


def _mistakes(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
    explanation = "The operands start and end were exchanged, or the weight was 1 - weight"
    yield Mistake("swapped_operands", explanation, {"start": arguments["end"], "end": arguments["start"]})
    if plan.output_steps:
        narrow = plan.output_steps[0].format
        for switch, words in ((0.5, "as in the vendor's high_performance mode"), (np.inf, "always going from start")):
            run = partial(_step_by_step, plan, arguments, narrow, switch)
            yield Mistake("output_precision", f"Every step was rounded to {narrow}, {words}", run=run)


def _step_by_step(plan: Plan, arguments: Arguments, format: Format, switch: float) -> np.ndarray:
    """Lerp with every step rounded to `format`, going from `end` for weights of `switch` and above."""
    rounded = partial(rounded_to, format)

    def formula(*given: np.ndarray) -> np.ndarray:
        steps = plan.operand_steps.values()
        start, end, weight = (convert(x, *own, to=FLOAT64) for x, own in zip(given, steps, strict=True))
        difference = rounded(end - start)
        from_start, from_end = start + rounded(weight * difference), end - rounded(rounded(1 - weight) * difference)
        return rounded(np.where(weight < switch, from_start, from_end))

    return rounded_once(plan.format, formula, *[as_array(arguments[name], name) for name in plan.operand_steps])
