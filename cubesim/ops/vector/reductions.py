"""Sums and extremes along an axis."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cubesim.engine.vector_math import VectorUnit, apply_to_pairs, vector_unit
from cubesim.errors import invalid
from cubesim.formats.arguments import as_axis
from cubesim.formats.arrays import allocate, as_array
from cubesim.formats.blocks import ALL, chunks
from cubesim.formats.convert import allocate_like, cast, convert, widen
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike
from cubesim.jit.elementwise import copy
from cubesim.jit.values import Value
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import narrowing
from cubesim.ops.traits import Roles
from cubesim.ops.vector.call import (
    float_format,
    operand_steps,
    vector_chip,
    vector_claims,
    working_format,
)

_TREE = Claim("sum order", "a tree of adjacent pairs", Evidence.DOCUMENTED, "that absent lanes count as 0 is assumed")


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
        for tile in chunks(out.shape, axis, weight=x.shape[axis]):
            copy(tree(x[_replaced(tile, axis, ALL)]), out[tile])
        return out.reshape(plan.shape)

    roles = Roles(summands=("x",)) if summing else Roles(determined=True)
    return Call(plan, run, lambda: ufunc.reduce(widen(x), axis).reshape(plan.shape), roles=roles)


def _replaced(items: tuple[Any, ...], axis: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:axis], *new, *items[axis + 1 :])
