"""Quantisation with given scales."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from cubesim.engine.vector_math import VectorUnit, apply, vector_unit
from cubesim.errors import invalid
from cubesim.formats.arguments import as_axis, check_broadcasts_to
from cubesim.formats.arrays import as_array
from cubesim.formats.catalog import INT32, UINT8, Format, get_format
from cubesim.formats.convert import allocate_like
from cubesim.formats.rounding import Conversion
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.jit.values import Value
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import Steps
from cubesim.ops.traits import Arguments, Mistake, Roles, Route
from cubesim.ops.vector.call import Operand, elementwise_reference, operand_steps, vector_claims
from cubesim.ops.vector.elementwise import rounded_once
from cubesim.ops.vector.expressions import elementwise_expression
from cubesim.ops.vector.instructions import round_away

OTHER_ROUNDINGS = (
    ("truncated_output", "The codes were truncated", np.trunc),
    ("truncated_output", "The codes were rounded down", np.floor),
    ("rounding_mode", "The codes were rounded with ties away from zero", round_away),
    ("rounding_mode", "A half was added and the sum rounded down, so ties go up", lambda x: np.floor(x + 0.5)),
)
_NO_OFFSET = np.array(-0.0, np.float32)  # adding it changes no value


@Operator
def quantize(
    x: Any,
    scale: Any,
    offset: Any = None,
    dtype: Any = "int8",
    *,
    axis: int = -1,
    divide: bool = True,
    chip: ChipLike = "910b",
) -> Call:
    """`x / scale + offset` (aclnnQuantize), or `x * scale + offset` (aclnnAscendQuant), in float32, cast to `dtype`.

    The cast saturates. `scale` and `offset` are numbers, 1-D along `axis`, or arrays that broadcast to x's shape.
    `dtype` is int8, uint8, int4 or int32, or on the 950 also e4m3fn, e5m2 or hifloat8.
    """
    x, scale = as_array(x, "x"), as_array(scale, "scale")
    offset = _NO_OFFSET if offset is None else as_array(offset, "offset")
    if x.ndim and (after := x.ndim - 1 - as_axis(axis, x.ndim)):
        scale, offset = (each.reshape(-1, *[1] * after) if each.ndim == 1 else each for each in (scale, offset))
    operands = x, scale, offset
    plan, roles = _plan(
        tuple([(each.shape, each.dtype) for each in operands]), get_format(dtype), divide, get_chip(chip)
    )

    def run(operation: Callable[..., Value] = _divided if divide else _multiplied) -> np.ndarray:
        return apply(operation, vector_unit(plan.chip), operands, allocate_like(x, plan.format), plan.output_steps)

    def codes(x: Any, scale: Any, offset: Any) -> Any:
        return (x / scale if divide else x * scale) + offset

    def faulty(formula: Callable[..., Any], **options: Any) -> Callable[[], np.ndarray]:
        return partial(rounded_once, plan.format, formula, *operands, **options)

    def routes(plan: Plan, arguments: Arguments) -> Iterator[Route]:
        if divide:
            yield Route("x times the inverse of the scale", run=partial(run, _times_inverse))
        else:
            yield Route("the chip's multiply-add", run=partial(run, VectorUnit.mul_add))

    def mistakes(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
        words = "multiplied by the scale, not divided" if divide else "divided by the scale, not multiplied"
        yield Mistake("wrong_scale", f"x was {words}", {"divide": not divide})
        if offset is not _NO_OFFSET:
            yield Mistake("wrong_zero_point", "The offset is missing", {"offset": None})
            negated = faulty(lambda x, scale, offset: codes(x, scale, -offset), saturate=True)
            yield Mistake("wrong_zero_point", "The offset was subtracted", run=negated)
            early = faulty(lambda x, scale, offset: codes(x + offset, scale, 0), saturate=True)
            yield Mistake("wrong_zero_point", "The offset was added before the scale", run=early)
        if plan.format.is_integer:
            for cause, explanation, rounding in OTHER_ROUNDINGS:
                yield Mistake(cause, explanation, run=faulty(partial(lambda way, *x: way(codes(*x)), rounding)))
            yield Mistake("saturated_output", "Codes out of range wrapped around", run=faulty(codes, saturate=False))

    named = {"x": x, "scale": scale, "offset": offset}
    expression = partial(elementwise_expression, codes, named, {"scale": "scale", "offset": "zero point"})
    reference = partial(elementwise_reference, codes, *operands)
    return Call(plan, run, reference, None, roles, routes, mistakes, expression=expression)


def saturating_steps(format: Format) -> Steps:
    """A quantiser's cast. One to an integer type needs no step."""
    return () if format.is_integer else (Conversion(format, format.usual_rounding, saturate=True),)


@lru_cache(maxsize=512)
def _plan(signatures: tuple[Any, ...], format: Format, divide: bool, chip: Chip) -> tuple[Plan, Roles]:
    chip.require_cube()
    operands = {name: Operand(*each) for name, each in zip(("x", "scale", "offset"), signatures, strict=True)}
    if format not in (formats := (*chip.vector.quantized_formats, UINT8, INT32)):
        raise invalid(f"dtype is {format}, but quantize on {chip} gives {', '.join(map(str, formats))}")
    for name, each in operands.items():
        check_broadcasts_to(each.shape, name, operands["x"].shape)
    steps = {name: operand_steps(each, name) for name, each in operands.items()}
    claims = vector_claims(chip, approximate=bool(divide))
    plan = Plan(
        "quantize", chip, operands["x"].shape, format, steps, saturating_steps(format), roundings=2, claims=claims
    )
    return plan, Roles(scales=("scale",), determined=True, approximate=int(bool(divide)))


def _divided(unit: VectorUnit, x: Value, scale: Value, offset: Value) -> Value:
    return unit.divide(x, scale) + offset


def _multiplied(unit: VectorUnit, x: Value, scale: Value, offset: Value) -> Value:
    return x * scale + offset


def _times_inverse(unit: VectorUnit, x: Value, scale: Value, offset: Value) -> Value:
    return x * unit.divide(1, scale) + offset
