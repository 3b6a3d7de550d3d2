"""SwiGlu and the rotary embedding, in which each output takes two values of a row. The chips agree on both."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from cubesim.engine.vector_math import VectorUnit, vector_unit
from cubesim.errors import invalid
from cubesim.formats.arguments import as_axis, check_broadcasts_to
from cubesim.formats.arrays import as_array
from cubesim.formats.blocks import ALL
from cubesim.formats.catalog import FLOAT32, Format
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.traits import Arguments, Mistake, Roles, Route
from cubesim.ops.vector.activations import gelu_in_float64, sigmoid_in_float64, silu_in_float64
from cubesim.ops.vector.call import (
    ElementwiseKernel,
    Operand,
    elementwise_reference,
    output_format,
    rounded_to,
    working_format,
)
from cubesim.ops.vector.elementwise import rounded_once
from cubesim.ops.vector.expressions import Expression, Term, elementwise_expression
from cubesim.ops.vector.rowwise import float32_plan, padded_lengths

_SWIGLU_ROLES = Roles(approximate=2)
_ROTARY_ROLES = Roles(summands=("x", "cos", "sin"))
# By mode: the axis along which a pair's two values lie once the last axis is split, and their partners' signs.
_PAIRS = {"half": (-2, np.array([[-1], [1]], np.float32)), "interleave": (-1, np.array([-1, 1], np.float32))}


@Operator
def swiglu(x: Any, axis: int = -1, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`silu(a) * b`, where a and b are the first and second half of `x` along `axis`, in float32 with one cast."""
    x = as_array(x, "x")
    axis = as_axis(axis, x.ndim)
    plan, kernel = _plan_swiglu(x.shape, x.dtype, axis, get_chip(chip), output_format(out_dtype))
    before, half = (ALL,) * axis, plan.shape[axis]
    a, b = x[(*before, slice(half))], x[(*before, slice(half, None))]

    def gated(gate: Callable[..., Any], a: np.ndarray = a, b: np.ndarray = b) -> np.ndarray:
        return rounded_once(plan.format, lambda a, b: gate(a) * b, a, b)

    def expression(_: str) -> Expression:
        def formula(gate: Any, value: Term) -> Term:
            return silu_in_float64(gate).named("the SiLU", "activation") * value  # type: ignore[attr-defined]

        return elementwise_expression(formula, {"the first half": a, "the second half": b}, {})

    def routes(plan: Plan, arguments: Arguments) -> Iterator[Route]:
        if (format := working_format({"x": x})) != FLOAT32:
            narrow = partial(rounded_to, format)
            gates = {
                "SiLU": lambda a: narrow(silu_in_float64(a)),
                "sigmoid and SiLU": lambda a: narrow(a * narrow(sigmoid_in_float64(a))),
            }
            for name, gate in gates.items():
                yield Route(f"{name} cast to {format}", run=partial(gated, gate))

    def with_second_half_at(start: int) -> np.ndarray:
        return gated(silu_in_float64, a, np.roll(x.reshape(-1), half - start).reshape(x.shape)[..., half:])

    def mistakes(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
        run = partial(gated, silu_in_float64, b, a)
        yield Mistake("swapped_operands", "The halves were swapped: the second went through SiLU", run=run)
        for start in padded_lengths(half)[:4] if axis == x.ndim - 1 else ():
            explanation = f"The second half was read from {start} on, not from {half}"
            yield Mistake("wrong_offset", explanation, run=partial(with_second_half_at, start))
        if axis and math.prod(x.shape[:axis]) > 1:
            explanation = "The whole tensor was cut in halves, not each row"
            yield Mistake("wrong_offset", explanation, run=lambda: gated(silu_in_float64, *x.reshape(2, *plan.shape)))
        for limit in (7, 10):  # as some models ask for
            run = partial(rounded_once, plan.format, partial(_clamped_swiglu, limit), a, b)
            yield Mistake(
                "saturated_output", f"The gate was clamped above {limit}, and the other half to +-{limit}", run=run
            )
        for bound, words in ((np.inf, ""), (7, ", clamped at 7")):
            run = partial(rounded_once, plan.format, partial(_clamped_swiglu, bound, alpha=1.702, bias=1), a, b)
            yield Mistake("wrong_formula", f"It was a * sigmoid(1.702 a) * (b + 1){words}, as in gpt-oss", run=run)
        even, odd = (x[(*before, slice(start, None, 2))] for start in (0, 1))
        run = partial(gated, silu_in_float64, even, odd)
        yield Mistake("wrong_formula", "The halves were taken to be interleaved", run=run)
        for name, gate in {"GELU": gelu_in_float64, "sigmoid": sigmoid_in_float64}.items():
            yield Mistake("wrong_formula", f"The gate was {name}, not SiLU", run=partial(gated, gate))

    reference = partial(elementwise_reference, lambda a, b: silu_in_float64(a) * b, a, b)
    return Call(
        plan, partial(kernel.run, a, b), reference, None, _SWIGLU_ROLES, routes, mistakes, expression=expression
    )


def _clamped_swiglu(limit: float, a: np.ndarray, b: np.ndarray, alpha: float = 1, bias: float = 0) -> np.ndarray:
    return silu_in_float64(alpha * np.minimum(a, limit)) / alpha * (np.clip(b, -limit, limit) + bias)


@lru_cache(maxsize=512)
def _plan_swiglu(
    shape: tuple[int, ...], dtype: np.dtype, axis: int, chip: Chip, output: Format | None
) -> tuple[Plan, ElementwiseKernel]:
    if shape[axis] % 2:
        raise invalid(f"axis {axis} of x {shape} must have an even length, to be cut in halves")
    operands = {"x": Operand(shape, dtype)}
    wide = working_format(operands) == FLOAT32
    steps = Claim("swiglu", f"{'(1 / t) * a' if wide else 'a / t'} * b, with t = exp(-a) + 1", Evidence.SOURCE)
    plan = float32_plan("swiglu", chip, operands, output, roundings=4 + wide, claims=(steps,), approximate=True)
    plan = replace(plan, shape=(*shape[:axis], shape[axis] // 2, *shape[axis + 1 :]))
    operation = VectorUnit.swiglu_by_inverse if wide else VectorUnit.swiglu
    return plan, ElementwiseKernel.of(operation, vector_unit(chip), (dtype, dtype), plan)


@Operator
def rotary(x: Any, cos: Any, sin: Any, mode: str = "half", *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`x * cos + rotated * sin` in float32 with one cast. `cos` and `sin` broadcast to x's shape.

    In mode "half", `rotated` is the negated second half of the last axis, followed by the first half. In mode
    "interleave", each pair (x0, x1) becomes (-x1, x0).
    """
    x, cos, sin = as_array(x, "x"), as_array(cos, "cos"), as_array(sin, "sin")
    if mode not in tuple(_PAIRS):
        raise invalid(f"mode must be 'half' or 'interleave', got {mode!r}")
    signatures = (x.shape, x.dtype), (cos.shape, cos.dtype), (sin.shape, sin.dtype)
    axis, signs = _PAIRS[mode]
    plan, kernel = _plan_rotary(signatures, axis, get_chip(chip), output_format(out_dtype))
    pairs, cosines, sines = (each.reshape(_in_pairs(each.shape, axis)) for each in (x, cos, sin))
    partners = pairs[..., ::-1] if axis == -1 else pairs[..., ::-1, :]
    operands = pairs, cosines, partners, signs, sines

    def run() -> np.ndarray:
        return kernel.run(*operands).reshape(plan.shape)

    def reference() -> np.ndarray:
        return elementwise_reference(_rotated, *operands).reshape(plan.shape)

    def variant(formula: Callable[..., Any]) -> Callable[[], np.ndarray]:
        return lambda: rounded_once(plan.format, formula, *operands).reshape(plan.shape)

    def routes(plan: Plan, arguments: Arguments) -> Iterator[Route]:
        if (format := working_format({"x": x})) != FLOAT32:
            narrow = partial(rounded_to, format)
            products = {
                "products": lambda x, table: narrow(x * table),
                "cos, sin and products": lambda x, table: narrow(x * narrow(table)),
            }
            for name, product in products.items():
                yield Route(f"{name} cast to {format}", run=variant(partial(_rotated, product=product)))

    def mistakes(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
        other = "interleave" if mode == "half" else "half"
        yield Mistake("wrong_attribute", f"The pairs were those of mode {other!r}", {"mode": other})
        for cause, explanation, formula in _FAULTY_ROTATIONS:
            yield Mistake(cause, explanation, run=variant(formula))
        if cos.shape == sin.shape:
            yield from _table_mistakes(x.ndim, cos, sin)

    names = "x", "cos", "the other value of x's pair", "the rotation's sign", "sin"
    expression = partial(elementwise_expression, _rotated, dict(zip(names, operands, strict=True)), {})
    return Call(plan, run, reference, None, _ROTARY_ROLES, routes, mistakes, expression=expression)


def _rotated(x: Any, cos: Any, partner: Any, sign: Any, sin: Any, product: Callable[..., Any] = np.multiply) -> Any:
    return product(x, cos) + product(partner * sign, sin)


def _rotated_in_place(x: Any, cos: Any, partner: Any, sign: Any, sin: Any) -> Any:
    return _rotated(x, cos, np.where(sign < 0, partner, _rotated(partner, cos, x, -1, sin)), sign, sin)


_FAULTY_ROTATIONS: tuple[tuple[str, str, Callable[..., Any]], ...] = (
    ("wrong_formula", "The rotation went the other way", lambda x, c, y, sign, s: _rotated(x, c, y, -sign, s)),
    ("wrong_formula", "Neither value of a pair was negated", lambda x, c, y, _, s: _rotated(x, c, y, 1, s)),
    ("stale_buffer", "Each pair's first value was overwritten before the second read it", _rotated_in_place),
)


def _table_mistakes(rank: int, cos: np.ndarray, sin: np.ndarray) -> Iterator[Mistake]:
    def taken(cause: str, words: str, indices: np.ndarray, axis: int) -> Mistake:
        tables = {"cos": cos.take(indices, axis, mode="wrap"), "sin": sin.take(indices, axis, mode="wrap")}
        return Mistake(cause, f"cos and sin were {words}", tables)

    axes = [axis for axis in range(cos.ndim - 1) if cos.shape[axis] > 1]
    for axis in axes:
        positions = np.arange(cos.shape[axis])
        if axis == 0 and len(axes) > 1 and cos.ndim == rank:
            yield taken("wrong_batch", "those of the first batch", 0 * positions, axis)
        else:
            yield taken("wrong_offset", "read one position too early", positions - 1, axis)
            yield taken("wrong_offset", "read one position too late", positions + 1, axis)
    columns = np.arange(cos.shape[-1])
    yield taken("wrong_attribute", "read as if laid out for the other mode", columns // 2, -1)
    yield taken("wrong_attribute", "read as if laid out for the other mode", 2 * columns, -1)


@lru_cache(maxsize=512)
def _plan_rotary(
    signatures: tuple[Any, ...], axis: int, chip: Chip, output: Format | None
) -> tuple[Plan, ElementwiseKernel]:
    operands = {name: Operand(*each) for name, each in zip(("x", "cos", "sin"), signatures, strict=True)}
    shape = operands["x"].shape
    if not shape or shape[-1] % 2:
        raise invalid(f"the last axis of x must have an even length, got shape {shape}")
    for name in ("cos", "sin"):
        given = operands[name].shape
        if given[-1:] != shape[-1:]:
            raise invalid(f"{name} must have a value for each of x's {shape[-1]} columns, got shape {given}")
        check_broadcasts_to(given, name, shape)
    steps = Claim("rotary", "two products and a sum, in float32", Evidence.SOURCE)
    plan = float32_plan("rotary", chip, operands, output, roundings=3, claims=(steps,))
    x, cos, sin = (each.dtype for each in operands.values())
    in_pairs = replace(plan, shape=_in_pairs(shape, axis))
    return plan, ElementwiseKernel.of(VectorUnit.rotate, vector_unit(chip), (x, cos, x, FLOAT32.dtype, sin), in_pairs)


def _in_pairs(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """With the last axis split in two, of which `axis` has length 2."""
    half = shape[-1] // 2
    return (*shape[:-1], half, 2) if axis == -1 else (*shape[:-1], 2, half)
