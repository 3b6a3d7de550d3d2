"""Sums and extremes along axes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from cubesim.engine.pairs import tree_of_rows
from cubesim.engine.rows import RowProgram
from cubesim.engine.sums import Operation
from cubesim.engine.vector_math import VectorUnit, apply, vector_unit
from cubesim.errors import invalid
from cubesim.formats.arrays import allocate, as_array
from cubesim.formats.blocks import ALL, blocks, ceil_div, chunks, part
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Format
from cubesim.formats.convert import widen
from cubesim.formats.rounding import Conversion
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.hardware.stock.vector import Order
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import Steps, narrowing
from cubesim.ops.products import Factor, Product, matrix_products
from cubesim.ops.traits import Arguments, Mistake, Roles, Route
from cubesim.ops.vector.call import (
    REFERENCE_ELEMENTS,
    Operand,
    float_format,
    operand_steps,
    output_format,
    vector_claims,
    working_format,
)
from cubesim.ops.vector.expressions import Expression, Statistic, operand
from cubesim.ops.vector.rowwise import (
    Axes,
    ChipSum,
    RowKernel,
    Rows,
    as_axes,
    other_axis,
)

_LONGEST_PIECE = 1 << 20  # a longer row is reduced in pieces, and then their results are: a tree is the same either way
_SHORT_ROW, _MANY_VALUES = 32, 1 << 14
_ABSENT: dict[Any, float] = {np.add: 0.0, np.maximum: -np.inf, np.minimum: np.inf}
_TREE = Claim(
    "sum order", "a tree of adjacent pairs", Evidence.DOCUMENTED, "recorded for 64 float32 values on the 910B"
)
_SUM, _EXTREME = Roles(summands=("x",)), Roles(determined=True)
_EXTREMES = {"reduce_max": (VectorUnit.maximum, np.maximum), "reduce_min": (VectorUnit.minimum, np.minimum)}


@Operator
def reduce_sum(
    x: Any,
    axis: Axes = -1,
    *,
    keepdims: bool = False,
    order: str = "tree",
    chip: ChipLike = "910b",
    out_dtype: Any = None,
) -> Call:
    """The sum along an axis, with each addition rounded to x's type.

    `order` is "tree" (adjacent pairs, as the instruction adds them), "lanes", "halving", "fold", "runs" or "chain".
    """
    if order not in tuple(Order):
        raise invalid(f"order must be one of {', '.join(Order)}, got {order!r}")
    return _call("reduce_sum", x, axis, keepdims, order, chip, out_dtype)


@Operator
def reduce_max(
    x: Any, axis: Axes = -1, *, keepdims: bool = False, chip: ChipLike = "910b", out_dtype: Any = None
) -> Call:
    """The largest value along an axis, or NaN if there is one."""
    return _call("reduce_max", x, axis, keepdims, Order.LANES, chip, out_dtype)


@Operator
def reduce_min(
    x: Any, axis: Axes = -1, *, keepdims: bool = False, chip: ChipLike = "910b", out_dtype: Any = None
) -> Call:
    """The smallest value along an axis, or NaN if there is one."""
    return _call("reduce_min", x, axis, keepdims, Order.LANES, chip, out_dtype)


@Operator
def sum(x: Any, axis: Axes = -1, *, keepdims: bool = False, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """The sum as a stock kernel takes it: in float32, in the chip's usual order, with one cast at the end."""
    return _call("sum", x, axis, keepdims, None, chip, out_dtype)


@Operator
def mean(x: Any, axis: Axes = -1, *, keepdims: bool = False, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`sum` in float32, divided by the number of values, with one cast at the end."""
    return _call("mean", x, axis, keepdims, None, chip, out_dtype)


class _Reduction(NamedTuple):
    """What is done to each row."""

    operation: Operation
    ufunc: np.ufunc
    order: Order
    unit: VectorUnit
    divisor: int | None
    steps: Steps
    format: Format

    def run(self, rows: Rows, x: np.ndarray) -> np.ndarray:
        if kernel := self.kernel(rows, x.dtype):
            return kernel.run(x)
        return self._in_pieces(rows, x) if rows.length > _LONGEST_PIECE else self._by_levels(rows, x)

    def kernel(self, rows: Rows, dtype: np.dtype) -> RowKernel | None:
        """None where another way is needed or faster."""
        is_tree = self.order is Order.TREE or self.ufunc is not np.add
        streams = len(rows.axes) == 1 and (rows.length < _SHORT_ROW or rows.axes[0] < len(rows.others))
        by_levels = is_tree and streams and self.divisor is None and math.prod(rows.shape) > _MANY_VALUES
        return None if by_levels or rows.length > _LONGEST_PIECE else _kernel(self, rows, dtype)

    def _by_levels(self, rows: Rows, x: np.ndarray) -> np.ndarray:
        out = allocate(rows.kept, self.format)
        for chunk in chunks(rows.others, rows.axes[0], weight=rows.length):
            totals = tree_of_rows(self.operation, self.unit, rows.last(x)[chunk], _ABSENT[self.ufunc])
            apply(VectorUnit.copy, self.unit, [totals], rows.last(out)[chunk], (*self.steps, Conversion(self.format)))
        return out

    def _in_pieces(self, rows: Rows, x: np.ndarray) -> np.ndarray:
        plain, spans = self._replace(divisor=None, steps=(), format=FLOAT32), blocks(rows.length, _LONGEST_PIECE)
        totals = allocate((*rows.others, len(spans)), FLOAT32)
        for chunk in chunks(rows.others, weight=_LONGEST_PIECE):
            for at, span in enumerate(spans):
                piece = _flattened(rows.last(x)[chunk], len(chunk), span)
                totals[(*chunk, slice(at, at + 1))] = plain.run(Rows.along(piece.shape, -1), piece)
        return self.run(Rows.along(totals.shape, -1), totals)


def _flattened(x: np.ndarray, axis: int, span: slice) -> np.ndarray:
    """A span of the axes from `axis` on, taken as one. Little more than the span is copied."""
    before, inner = (ALL,) * axis, math.prod(x.shape[axis + 1 :])
    first, stop = span.start // inner, ceil_div(span.stop, inner)
    if inner <= _LONGEST_PIECE:
        covering = x[(*before, slice(first, stop))].reshape(*x.shape[:axis], (stop - first) * inner)
        return covering[..., span.start - first * inner : span.stop - first * inner]
    spans = {i: slice(max(span.start - i * inner, 0), min(span.stop - i * inner, inner)) for i in range(first, stop)}
    return np.concatenate([_flattened(np.moveaxis(x, axis, 0)[i], axis, each) for i, each in spans.items()], -1)


class _Planned(NamedTuple):
    plan: Plan
    rows: Rows
    reduction: _Reduction
    kernel: RowKernel | None

    def run(self, x: np.ndarray) -> np.ndarray:
        return (self.kernel.run(x) if self.kernel else self.reduction.run(self.rows, x)).reshape(self.plan.shape)

    def changed(self, x: np.ndarray, **changes: Any) -> np.ndarray:
        """The result of another reduction, or of shorter rows."""
        return self.reduction._replace(**changes).run(Rows.along(x.shape, self.rows.axes), x).reshape(self.plan.shape)

    def reference(self, x: np.ndarray) -> np.ndarray:
        ufunc, divisor = self.reduction.ufunc, self.reduction.divisor
        out = np.full(self.rows.kept, _ABSENT[ufunc])
        with np.errstate(all="ignore"):
            for chunk in chunks(x.shape, limit=16 * REFERENCE_ELEMENTS):
                totals = part(out, chunk)
                ufunc(totals, ufunc.reduce(widen(x[chunk]), self.rows.axes, keepdims=True), out=totals)
            return (out if divisor is None else np.divide(out, divisor, out=out)).reshape(self.plan.shape)

    def products(self, x: np.ndarray) -> Iterator[Product]:
        terms, length = self.rows.last(x).reshape(-1, self.rows.length), self.rows.length
        ones = Factor(np.ones((1, length), np.float32))
        alpha = 1 / (self.reduction.divisor or 1)
        return matrix_products(Factor(terms, self.plan.operand_steps["x"]), ones, alpha=alpha)

    def expression(self, x: np.ndarray, _: str) -> Expression:
        ufunc, divisor = self.reduction.ufunc, self.reduction.divisor
        name = "the mean" if divisor else "the sum" if ufunc is np.add else f"the {ufunc.__name__}"
        return Expression.along(self.rows, Statistic(ufunc, divisor or 1).of(operand("x", x, self.rows), name), False)

    def routes(self, x: np.ndarray, plan: Plan, arguments: Arguments) -> Iterator[Route]:
        wide = vector_unit(plan.chip)
        steps = narrowing(FLOAT32, plan.format, plan.chip)
        if self.reduction.unit != wide:  # a chain of 16-bit additions is no correct kernel's way
            yield Route("sum order halving", run=partial(self.changed, x, order=Order.HALVING))
        for order in (Order.LANES, Order.TREE, Order.CHAIN):
            if (order, wide) != (self.reduction.order, self.reduction.unit):
                run = partial(self.changed, x, order=order, unit=wide, steps=steps)
                yield Route(f"sum order {order}, in float32", run=run)

    def mistakes(self, x: np.ndarray, plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
        yield from other_axis(self.rows, reduces=True)
        if self.reduction.ufunc is np.add:
            for format in (FLOAT16, BFLOAT16):
                for order in (Order.TREE, Order.LANES, Order.CHAIN):
                    run = partial(self.changed, x, unit=vector_unit(plan.chip, format), order=order)
                    yield Mistake("narrow_accumulator", f"The sum was kept in {format} (order {order})", run=run)


def _call(name: str, x: Any, axis: Axes, keepdims: bool, order: str | None, chip: ChipLike, out_dtype: Any) -> Call:
    x = as_array(x, "x")
    planned = _plan(
        name, x.shape, x.dtype, as_axes(axis), bool(keepdims), order, get_chip(chip), output_format(out_dtype)
    )
    run, reference, mistakes = partial(planned.run, x), partial(planned.reference, x), partial(planned.mistakes, x)
    expression = partial(planned.expression, x)
    if name in _EXTREMES:
        return Call(planned.plan, run, reference, None, _EXTREME, mistakes=mistakes, expression=expression)
    routes, products = partial(planned.routes, x), partial(planned.products, x)
    return Call(planned.plan, run, reference, None, _SUM, routes, mistakes, products, expression=expression)


@lru_cache(maxsize=512)
def _plan(
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    axis: Axes,
    keepdims: bool,
    order: str | None,
    chip: Chip,
    output: Format | None,
) -> _Planned:
    """Without an `order`, the stock kernel's."""
    chip.require_cube()
    x, rows = Operand(shape, dtype), Rows.along(shape, axis)
    own = working_format({"x": x})
    working, format = own if order else FLOAT32, float_format(output, own)
    operation, ufunc = _EXTREMES.get(name, (VectorUnit.add, np.add))
    if name in _EXTREMES and not rows.length:
        raise invalid(f"axis {axis} of x {shape} is empty, so {name} has no value")
    claims = vector_claims(chip, approximate=name == "mean") if ufunc is np.add else ()
    if order is None:
        stock = ChipSum.of(chip, "plain_sums", rows.length, own)
        order, claims = stock.order, (*claims, stock.claim)
    elif order == Order.TREE:
        claims = (*claims, _TREE)
    steps = narrowing(working, format, chip)
    plan = Plan(
        name,
        chip,
        rows.kept if keepdims else rows.others,
        format,
        {"x": operand_steps(x, "x", working)},
        steps,
        roundings=max(rows.length - 1, 0).bit_length() if ufunc is np.add else 0,
        claims=claims,
    )
    divisor = rows.length if name == "mean" else None
    reduction = _Reduction(operation, ufunc, Order(order), vector_unit(chip, working), divisor, steps, format)
    return _Planned(plan, rows, reduction, reduction.kernel(rows, dtype))


@lru_cache(maxsize=512)
def _kernel(reduction: _Reduction, rows: Rows, dtype: np.dtype) -> RowKernel:
    x, unit = Operand(rows.shape, dtype), reduction.unit
    program = RowProgram(replace(unit, conversion=Conversion(FLOAT32)), rows.length)
    terms = program.copy(program.input(x.format("x")), operand_steps(x, "x", unit.conversion.format))
    total = program.reduce(terms, reduction.order, operation=reduction.operation, unit=unit)
    if reduction.divisor is not None:
        total = program.divide(total, reduction.divisor)
    program.output(total, reduction.format, (*reduction.steps, Conversion(reduction.format)))
    return RowKernel(rows, program)
