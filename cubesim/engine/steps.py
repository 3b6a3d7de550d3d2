"""Each accumulation model's step: how a group of products joins the accumulators.

Nothing here raises the inexact flag or heeds the rounding direction, except the sums that `Group` makes.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from cubesim.engine.arithmetic import Arithmetic
from cubesim.formats.catalog import FLOAT32
from cubesim.formats.rounding import round_in_range, round_to_integer
from cubesim.hardware.accumulation import Aligned, TwoStep, Window
from cubesim.jit.floatenv import quietly_round_to_float32
from cubesim.jit.target import target
from cubesim.jit.values import F32, F64, I32, Value, constant, copysign, maximum, where

Cells = list[Value]  # one vector for each accumulator of a register block


class Group(Protocol):
    """The operands of one group, for every cell of a register block."""

    @property
    def ordinary(self) -> bool:
        """Whether no operand or accumulator is NaN, Inf or near an end of float32's range."""

    def fold(
        self,
        start: Cells,
        update: Callable[[int, Value, Value, Value], Value],
        prepare: Callable[[Value, int], Value] | None = None,
    ) -> Cells:
        """Apply `update(cell, state, a, b)` for each K, after `prepare(operand, side)` on each operand."""

    def product(self, a: Value, b: Value) -> Value: ...

    def sum(self, start: Cells) -> Cells:
        """`start` plus the products."""

    def add(self, x: Value, y: Value) -> Value: ...


def step(arithmetic: Arithmetic, group: Group, accumulators: Cells) -> Cells:
    """The new accumulators, before the rounding that `settle` does."""
    model = arithmetic.model
    zeros = [constant(0, c.type, c.lanes) for c in accumulators]
    if isinstance(model, Window):
        return _window(arithmetic, model, group, accumulators, zeros)
    if isinstance(model, Aligned):
        return [_aligned(model, group, c, s) for c, s in zip(accumulators, group.sum(zeros), strict=True)]
    if isinstance(model, TwoStep):
        return _join_late(arithmetic, group, accumulators, group.sum(zeros))
    return group.sum(accumulators)


def settle(arithmetic: Arithmetic, total: Value, ordinary: bool, saturate: bool = True) -> Value:
    """Round a step's result to the accumulator's format."""
    if arithmetic.model is None or total.type != F64:
        return total
    rule = arithmetic.step_rounding
    if arithmetic.rounds_as_float32 and target().has_avx512 and (ordinary or not rule.saturate):
        return quietly_round_to_float32(total)
    if ordinary and rule.format.max_exponent == FLOAT32.max_exponent:
        return round_in_range(total, rule.format.fraction_bits, rule.rounding)
    if isinstance(arithmetic.model, Window):  # it overflows to Inf even when it rounds toward zero
        total = where(abs(total) >= 2.0 ** (rule.format.max_exponent + 1), copysign(math.inf, total), total)
    return (rule if saturate else replace(rule, saturate=False)).apply(total)


def _join_late(arithmetic: Arithmetic, group: Group, accumulators: Cells, sums: Cells) -> Cells:
    rounded = [settle(arithmetic, s, group.ordinary, saturate=False) for s in sums]
    return [group.add(c, s) for c, s in zip(accumulators, rounded, strict=True)]


def _binade(x: Value) -> Value:
    """2^floor(log2 |x|), and 0 for 0."""
    return (x.bits & constant(math.inf, x.type).bits).view(x.type)


def _grid(top: Value, bits: int) -> tuple[Value, Value]:
    """The unit `bits` below the power of two `top`, and its reciprocal."""
    one, below = (constant(number, top.type).bits for number in (1, 2.0**-bits))
    unit = top.bits + (below - one)
    return unit.view(top.type), (one - unit + one).view(top.type)


def _lowest_top(x: Value) -> float:
    """Stands in for the exponent of zero: below that of any term, with room for the grid under it."""
    return 2.0**-900 if x.type == F64 else 2.0**-100


def _aligned(model: Aligned, group: Group, c: Value, s: Value) -> Value:
    top = maximum(maximum(_binade(c).bits, _binade(s).bits), constant(_lowest_top(c), c.type).bits).view(c.type)
    unit, per_unit = _grid(top, FLOAT32.fraction_bits)
    total = (round_to_integer(c * per_unit, model.align) + round_to_integer(s * per_unit, model.align)) * unit
    return total if group.ordinary else _unless_special(total, c, s)


def _unless_special(total: Value, c: Value, s: Value) -> Value:
    """`total`, or what IEEE addition makes of any Inf or NaN in `c` and `s`."""
    special = where(abs(c) < math.inf, 0, c) + where(abs(s) < math.inf, 0, s)
    return where(special == 0, total, special)


def _window(arithmetic: Arithmetic, model: Window, group: Group, accumulators: Cells, zeros: Cells) -> Cells:
    def own_binade(x: Value, min_exponent: int) -> Value:
        return where(x == 0, 0, maximum(_binade(x), 2.0**min_exponent))  # subnormals are not normalised

    floor = max(_lowest_top(zeros[0]), 0 if model.min_exponent is None else 2.0**model.min_exponent)
    terms = zeros if model.late_join else accumulators
    tops = [maximum(own_binade(c, arithmetic.step_rounding.format.min_exponent), floor) for c in terms]
    if model.renormalise:
        tops = group.fold(tops, lambda _, top, a, b: maximum(_binade(a * b), top))
    else:
        tops = group.fold(
            tops,
            lambda _, top, a, b: maximum(a * b, top),
            lambda operand, side: own_binade(operand, arithmetic.min_exponents[side]),
        )
    grids = [_grid(top, model.alignment_bits) for top in tops]

    in_float32 = zeros[0].type == F32

    def cut(cell: int, term: Value) -> Value:
        units = term * grids[cell][1]
        return units.to(I32) if in_float32 else round_to_integer(units, model.align)

    counts = group.fold(
        [zero.to(I32) if in_float32 else zero for zero in zeros], lambda cell, count, a, b: count + cut(cell, a * b)
    )
    sums = [(count.to(F64) + cut(i, terms[i]).to(F64)) * grids[i][0].to(F64) for i, count in enumerate(counts)]
    if in_float32:
        return [settle(arithmetic, total, ordinary=True).to(F32) for total in sums]
    specials = zeros
    if not group.ordinary:
        specials = group.fold(zeros, lambda _, s, a, b: _unless_special(s, s, group.product(a, b)))
    if not group.ordinary or model.accumulator != FLOAT32.name:
        sums = [_unless_special(*cell) for cell in zip(sums, terms, specials, strict=True)]
    return _join_late(arithmetic, group, accumulators, sums) if model.late_join else sums
