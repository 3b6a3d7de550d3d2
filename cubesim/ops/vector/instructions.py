"""The vector unit's instructions, and the epilogues built from them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cubesim.engine.vector_math import GELU_CUBIC, VectorUnit, apply_to_pairs, vector_unit
from cubesim.errors import invalid
from cubesim.formats.arguments import as_axis
from cubesim.formats.arrays import allocate, as_array
from cubesim.formats.convert import allocate_like, cast, convert
from cubesim.formats.tiles import ALL, small_tiles
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike
from cubesim.jit.elementwise import copy
from cubesim.jit.values import Value
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import narrowing
from cubesim.ops.vector.call import (
    as_number,
    elementwise_call,
    float_format,
    in_float64,
    operand_steps,
    vector_chip,
    vector_claims,
    working_format,
)

_TREE = Claim("sum order", "a tree of adjacent pairs", Evidence.DOCUMENTED, "that absent lanes count as 0 is assumed")


@Operator
def add(x: Any, y: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`x + y`, rounded to the operands' type."""
    return elementwise_call(VectorUnit.add, np.add, {"x": x, "y": y}, chip, out_dtype)


@Operator
def sub(x: Any, y: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`x - y`, rounded to the operands' type."""
    return elementwise_call(VectorUnit.sub, np.subtract, {"x": x, "y": y}, chip, out_dtype)


@Operator
def mul(x: Any, y: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`x * y`, rounded to the operands' type."""
    return elementwise_call(VectorUnit.mul, np.multiply, {"x": x, "y": y}, chip, out_dtype)


@Operator
def mul_add(a: Any, b: Any, c: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`a * b + c`. The 950 rounds once; the 910B rounds the product first."""
    operands = {"a": a, "b": b, "c": c}
    return elementwise_call(VectorUnit.mul_add, lambda a, b, c: a * b + c, operands, chip, out_dtype, multiply_add=True)


@Operator
def maximum(x: Any, y: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """The larger of `x` and `y`, or NaN if either is."""
    return elementwise_call(VectorUnit.maximum, np.maximum, {"x": x, "y": y}, chip, out_dtype)


@Operator
def minimum(x: Any, y: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """The smaller of `x` and `y`, or NaN if either is."""
    return elementwise_call(VectorUnit.minimum, np.minimum, {"x": x, "y": y}, chip, out_dtype)


@Operator
def divide(x: Any, y: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`x / y`, correctly rounded. The 950 flushes subnormal operands and results to zero."""
    return elementwise_call(VectorUnit.divide, np.divide, {"x": x, "y": y}, chip, out_dtype, approximate=True)


@Operator
def sqrt(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """The square root, correctly rounded. The 950 reads subnormals as zero."""
    return elementwise_call(VectorUnit.sqrt, np.sqrt, {"x": x}, chip, out_dtype, approximate=True)


@Operator
def exp(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """e^x, correctly rounded. The 950 flushes subnormal results to zero."""
    return elementwise_call(VectorUnit.exp, np.exp, {"x": x}, chip, out_dtype, approximate=True)


@Operator
def ln(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """The natural logarithm, correctly rounded. The 950 reads subnormals as zero."""
    return elementwise_call(VectorUnit.ln, np.log, {"x": x}, chip, out_dtype, approximate=True)


@Operator
def relu(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`max(x, 0)`. Every zero is +0, and NaN stays NaN."""
    return elementwise_call(VectorUnit.relu, lambda x: np.where(x <= 0, 0.0, x), {"x": x}, chip, out_dtype)


@Operator
def leaky_relu(x: Any, negative_slope: float = 0.01, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`x * negative_slope` in float32 where x is negative, otherwise `x`."""
    operands = {"x": x, "negative_slope": as_number(negative_slope, "negative_slope").item()}
    return elementwise_call(VectorUnit.leaky_relu, _leaky_relu, operands, chip, out_dtype, float32_steps=1)


@Operator
def sigmoid(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`1 / (exp(-x) + 1)`, with every step rounded to float32."""
    return elementwise_call(VectorUnit.sigmoid, _sigmoid, {"x": x}, chip, out_dtype, float32_steps=3, approximate=True)


@Operator
def silu(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`x / (exp(-x) + 1)`, with every step rounded to float32."""
    return elementwise_call(VectorUnit.silu, _silu, {"x": x}, chip, out_dtype, float32_steps=3, approximate=True)


@Operator
def gelu(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """GELU in its tanh form, as `x / (exp(c2 * mul_add(x, c1, x * x * x)) + 1)` with every step rounded to float32."""
    return elementwise_call(
        VectorUnit.gelu, _gelu, {"x": x}, chip, out_dtype, float32_steps=8, multiply_add=True, approximate=True
    )


@Operator
def tanh(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`(e - 1) / (e + 1)` with `e = exp(2x)` and x clamped to ±8.8, with every step rounded to float32."""
    return elementwise_call(VectorUnit.tanh, np.tanh, {"x": x}, chip, out_dtype, float32_steps=4, approximate=True)


@Operator
def reduce_sum(
    x: Any, axis: int = -1, *, keepdims: bool = False, chip: ChipLike = "910b", out_dtype: Any = None
) -> Call:
    """The sum along an axis as a tree of adjacent pairs, each rounded to x's type. An absent partner counts as 0."""
    return _reduction("reduce_sum", VectorUnit.add, np.add, x, axis, keepdims, chip, out_dtype)


@Operator
def reduce_max(
    x: Any, axis: int = -1, *, keepdims: bool = False, chip: ChipLike = "910b", out_dtype: Any = None
) -> Call:
    """The largest value along an axis, or NaN if there is one."""
    return _reduction("reduce_max", VectorUnit.maximum, np.maximum, x, axis, keepdims, chip, out_dtype)


def _reduction(
    name: str,
    operation: Callable[..., Value],
    ufunc: np.ufunc,
    x: Any,
    axis: int,
    keepdims: bool,
    chip: ChipLike,
    out_dtype: Any,
) -> Call:
    x, chip, summing = as_array(x, "x"), vector_chip(chip), ufunc is np.add
    axis = as_axis(axis, x.ndim)
    if not x.shape[axis] and not summing:
        raise invalid(f"axis {axis} of x {x.shape} is empty, so it has no largest value")
    working = working_format({"x": x})
    format = float_format(out_dtype, working)

    plan = Plan(
        name,
        chip,
        _replaced(x.shape, axis, 1) if keepdims else _replaced(x.shape, axis),
        format,
        {"x": operand_steps(x, "x", working)},
        narrowing(working, format, chip),
        roundings=max(x.shape[axis] - 1, 0).bit_length() if summing else 0,
        claims=(*vector_claims(chip), _TREE) if summing else (),
    )

    def tree(part: np.ndarray) -> np.ndarray:
        level = part if part.dtype == working.dtype else cast(part, working)
        while (length := level.shape[axis]) != 1:
            if length % 2 or not length:
                absent = cast(np.full(_replaced(part.shape, axis, 1), 0 if summing else -math.inf), working)
                level = np.concatenate([level, absent], axis)
            else:
                halved = allocate_like(np.split(level, 2, axis)[0], working)
                level = apply_to_pairs(operation, vector_unit(chip, working), level, axis, halved)
        return convert(level, *plan.output_steps, to=format)

    def run() -> np.ndarray:
        out = allocate(_replaced(x.shape, axis, 1), format)
        for tile in small_tiles(out.shape, axis, weight=x.shape[axis]):
            copy(tree(x[_replaced(tile, axis, ALL)]), out[tile])
        return out.reshape(plan.shape)

    return Call(plan, run, lambda: in_float64(lambda x: ufunc.reduce(x, axis).reshape(plan.shape), x))


def _replaced(items: tuple[Any, ...], axis: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:axis], *new, *items[axis + 1 :])


def _leaky_relu(x: np.ndarray, slope: np.ndarray) -> np.ndarray:
    return np.where(x < 0, x * slope, x)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _silu(x: np.ndarray) -> np.ndarray:
    return x * _sigmoid(x)


def _gelu(x: np.ndarray) -> np.ndarray:
    return x * _sigmoid(math.sqrt(8 / math.pi) * (x + GELU_CUBIC * x * x * x))
