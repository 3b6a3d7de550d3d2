"""Linear interpolation, as aclnnLerp and aclnnLerps compute it."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from cubesim.engine.vector_math import VectorUnit, apply, vector_unit
from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.catalog import BFLOAT16, FLOAT32, FLOAT64, Format, get_format
from cubesim.formats.codec import decode
from cubesim.formats.convert import cast, convert, widen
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
    allocate_for,
    as_number,
    as_output,
    broadcast_shape,
    elementwise_reference,
    operand_steps,
)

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
    chip = get_chip(chip)
    scalar = isinstance(weight, int | float | np.generic)
    arrays = {"start": as_array(start, "start"), "end": as_array(end, "end")}
    arrays["weight"] = as_number(weight, "weight") if scalar else as_array(weight, "weight")
    target = None if out is None else as_output(out)
    working = _working_format(arrays, scalar, chip)
    format = _output_format(target, out_dtype, working, scalar, chip)
    shape = broadcast_shape(arrays)
    if target is not None and target.shape != shape:
        raise invalid(f"out must have the operands' broadcast shape {shape}, got {target.shape}")
    _check_rank([*arrays.values(), *([] if target is None else [target])])

    steps = {name: operand_steps(x, name, working) for name, x in arrays.items()}
    if scalar:
        steps["weight"] = _scalar_steps(working, chip)
    casts = tuple([Conversion(each) for each in dict.fromkeys((working, format)) if each.bits < 32])
    roundings = 3 if chip.fused_multiply_add else 4
    plan = Plan("lerp", chip, shape, format, steps, casts, roundings=roundings, claims=_claims(chip, scalar))

    def compute(format: Format, casts: Steps, into: np.ndarray | None = None) -> np.ndarray:
        inputs = [x.copy() if into is not None and _overlaps(x, into) else x for x in arrays.values()]
        if scalar:
            inputs[-1] = convert(inputs[-1], *steps["weight"], to=FLOAT32)
        into = allocate_for(shape, format, inputs) if into is None else into
        return apply(_lerp, vector_unit(chip), inputs, into, casts)

    def run() -> Any:
        result = compute(format, casts, target)
        return result if out is None else out

    def reference() -> np.ndarray:
        inputs, formats = list(arrays.values()), tuple([format_of(x, name) for name, x in arrays.items()])
        return elementwise(_reference, (formats,), inputs, allocate_for(shape, FLOAT64, inputs))

    return Call(plan, run, reference, lambda: compute(FLOAT32, ()), _ROLES, _routes, _mistakes)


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


def _working_format(arrays: dict[str, np.ndarray], scalar: bool, chip: Chip) -> Format:
    formats = {name: launched(format_of(x, name)) for name, x in arrays.items() if not (scalar and name == "weight")}
    working = formats["start"]
    if working not in chip.vector.lerp_formats:
        raise invalid(f"start is {working}; lerp on {chip} takes {', '.join(map(str, chip.vector.lerp_formats))}")
    for name, format in formats.items():
        if format != working:
            raise invalid(f"{name} must have start's dtype {arrays['start'].dtype}, got {arrays[name].dtype}")
    return working


def _output_format(out: np.ndarray | None, out_dtype: Any, working: Format, scalar: bool, chip: Chip) -> Format:
    format = working if out_dtype is None else get_format(out_dtype, "out_dtype")
    if out is not None:
        if out_dtype is not None and format != format_of(out, "out"):
            raise invalid(f"out is {out.dtype}, but out_dtype is {format}")
        format = format_of(out, "out")
    allowed = (*chip.vector.lerp_formats, FLOAT64) if scalar else (working,)
    if format not in allowed:
        name, weight = "out_dtype" if out is None else "out", "a scalar" if scalar else "an array"
        raise invalid(f"{name} is {format}; with {weight} weight, lerp on {chip} gives {', '.join(map(str, allowed))}")
    return format


def _check_rank(arrays: list[np.ndarray]) -> None:
    rank = max([x.ndim for x in arrays])
    if rank > _MAX_STRIDED_RANK and not all(x.flags.c_contiguous for x in arrays):
        raise invalid(f"lerp takes at most {_MAX_STRIDED_RANK} axes unless every array is contiguous, got {rank}")


def _scalar_steps(working: Format, chip: Chip) -> Steps:
    if not chip.lerp_rounds_scalar:
        return (Conversion(FLOAT32),)
    # The host reaches bfloat16 through float32, but float16 directly.
    return (Conversion(FLOAT32), Conversion(BFLOAT16)) if working == BFLOAT16 else (Conversion(working),)


@lru_cache(maxsize=64)
def _claims(chip: Chip, scalar: bool) -> tuple[Claim, ...]:
    multiply_add = chip.claim("fused_multiply_add") if chip.fused_multiply_add else _UNFUSED
    return (_FORMULA, multiply_add, chip.claim("lerp_rounds_scalar")) if scalar else (_FORMULA, multiply_add)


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

    def rounded(x: Any) -> np.ndarray:
        return widen(cast(x, format))

    def formula(start: np.ndarray, end: np.ndarray, weight: np.ndarray) -> np.ndarray:
        difference = rounded(end - start)
        from_start, from_end = start + rounded(weight * difference), end - rounded(rounded(1 - weight) * difference)
        return rounded(np.where(weight < switch, from_start, from_end))

    operands = [
        convert(as_array(arguments[name], name), *steps, to=FLOAT32) for name, steps in plan.operand_steps.items()
    ]
    return cast(elementwise_reference(formula, *operands), plan.format)
