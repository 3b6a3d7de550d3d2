"""The vector unit's instructions. Each rounds once, to its operands' type."""

import math
from functools import partial
from typing import Any

import numpy as np

from cubesim.engine.vector_math import VectorUnit
from cubesim.errors import invalid
from cubesim.formats.arrays import as_array
from cubesim.formats.catalog import Rounding, get_rounding
from cubesim.formats.convert import widen
from cubesim.formats.rounding import round_to_integer
from cubesim.hardware.lookup import ChipLike
from cubesim.jit.values import Value
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.traits import Arguments, Mistake, Roles, Route
from cubesim.ops.vector.elementwise import Formula, other_multiply_add
from cubesim.ops.vector.expressions import step

_XY = ("x", "y")
_APPROXIMATE = Roles(approximate=1)


def _division_mistakes(plan: Plan, arguments: Arguments) -> list[Mistake]:
    def run() -> Any:
        return mul(arguments["x"], reciprocal(arguments["y"], chip=plan.chip), chip=plan.chip, out_dtype=plan.format)

    explanation = "x was multiplied by the Reciprocal instruction's 8-bit estimate of 1 / y"
    return [Mistake("wrong_formula", explanation, run=run)]


def _true_division(plan: Plan, arguments: Arguments) -> list[Route]:
    return [Route("a true division", run=lambda: divide(1, arguments["x"], chip=plan.chip, out_dtype=plan.format))]


def _to_integer(rounding: Rounding, unit: VectorUnit, x: Value) -> Value:
    return round_to_integer(x, rounding)


def round_away(x: np.ndarray) -> np.ndarray:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_ADD = Formula("add", VectorUnit.add, np.add, _XY)
_SUB = Formula("sub", VectorUnit.sub, np.subtract, _XY)
_MUL = Formula("mul", VectorUnit.mul, np.multiply, _XY)
_MUL_ADD = Formula(
    "mul_add",
    VectorUnit.mul_add,
    lambda a, b, c: a * b + c,
    ("a", "b", "c"),
    Roles(summands=("a", "b", "c")),
    multiply_add=True,
    routes=other_multiply_add,
)
_MAXIMUM = Formula("maximum", VectorUnit.maximum, np.maximum, _XY)
_MINIMUM = Formula("minimum", VectorUnit.minimum, np.minimum, _XY)
_DIVIDE = Formula("divide", VectorUnit.divide, np.divide, _XY, _APPROXIMATE, mistakes=_division_mistakes)
_SQRT = Formula("sqrt", VectorUnit.sqrt, np.sqrt, roles=_APPROXIMATE)
_EXP = Formula("exp", VectorUnit.exp, np.exp, roles=_APPROXIMATE)
_LN = Formula("ln", VectorUnit.ln, np.log, roles=_APPROXIMATE)
_RECIPROCAL = Formula(
    "reciprocal",
    VectorUnit.reciprocal,
    np.reciprocal,
    roles=Roles(),
    claims=lambda chip: (chip.vector.claim("reciprocal"),),
    routes=_true_division,
)
_ABS = Formula("abs", VectorUnit.abs, np.abs)
_NEG = Formula("neg", VectorUnit.neg, np.negative)
_WHERE = Formula("where", VectorUnit.where, np.where, ("condition", *_XY), selector="condition")
_CLIP = Formula("clip", VectorUnit.clip, lambda x, low, high: np.minimum(np.maximum(x, low), high), ("x", "min", "max"))
_ROUND = {
    mode: Formula("round", partial(_to_integer, mode), partial(step, reference))
    for mode, reference in (
        (Rounding.EVEN, np.rint),
        (Rounding.AWAY, round_away),
        (Rounding.FLOOR, np.floor),
        (Rounding.CEIL, np.ceil),
        (Rounding.TRUNCATE, np.trunc),
    )
}


@Operator
def add(x: Any, y: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`x + y`, rounded to the operands' type."""
    return _ADD.call(chip, out_dtype, x, y)


@Operator
def sub(x: Any, y: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`x - y`, rounded to the operands' type."""
    return _SUB.call(chip, out_dtype, x, y)


@Operator
def mul(x: Any, y: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`x * y`, rounded to the operands' type."""
    return _MUL.call(chip, out_dtype, x, y)


@Operator
def mul_add(a: Any, b: Any, c: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`a * b + c`. The 950 rounds once; the 910B rounds the product first."""
    return _MUL_ADD.call(chip, out_dtype, a, b, c)


@Operator
def maximum(x: Any, y: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """The larger of `x` and `y`, or NaN if either is."""
    return _MAXIMUM.call(chip, out_dtype, x, y)


@Operator
def minimum(x: Any, y: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """The smaller of `x` and `y`, or NaN if either is."""
    return _MINIMUM.call(chip, out_dtype, x, y)


@Operator
def divide(x: Any, y: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`x / y`, correctly rounded. The 950 flushes subnormal operands and results to zero."""
    return _DIVIDE.call(chip, out_dtype, x, y)


@Operator
def sqrt(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """The square root, correctly rounded. The 950 reads subnormals as zero."""
    return _SQRT.call(chip, out_dtype, x)


@Operator
def exp(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """e^x, correctly rounded. The 950 flushes subnormal results to zero."""
    return _EXP.call(chip, out_dtype, x)


@Operator
def ln(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """The natural logarithm, correctly rounded. The 950 reads subnormals as zero."""
    return _LN.call(chip, out_dtype, x)


@Operator
def reciprocal(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """The Reciprocal instruction's estimate of `1 / x`, good to 8 bits. `divide(1, x)` is the accurate one."""
    return _RECIPROCAL.call(chip, out_dtype, x)


@Operator
def abs(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`|x|`."""
    return _ABS.call(chip, out_dtype, x)


@Operator
def neg(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`-x`."""
    return _NEG.call(chip, out_dtype, x)


@Operator
def where(condition: Any, x: Any, y: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`x` where `condition` is true or non-zero, otherwise `y`."""
    condition = as_array(condition, "condition")
    mask = condition if condition.dtype == bool else np.asarray(widen(condition) != 0)
    return _WHERE.call(chip, out_dtype, mask.view(np.uint8), x, y)


@Operator
def clip(x: Any, min: Any = None, max: Any = None, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`minimum(maximum(x, min), max)`. A bound may be an array, a number or None."""
    return _CLIP.call(chip, out_dtype, x, -math.inf if min is None else min, math.inf if max is None else max)


@Operator
def round(x: Any, rounding: str = "even", *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """The whole number that `x` rounds to, in its own type: "even", "away", "floor", "ceil" or "truncate"."""
    mode = get_rounding(rounding)
    if mode not in _ROUND:
        raise invalid(f"rounding must be one of {', '.join(_ROUND)}, got {rounding!r}")
    return _ROUND[mode].call(chip, out_dtype, x)
