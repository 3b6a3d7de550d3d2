"""The orders in which the vector unit sums a row, as numba functions.

They work in place on float32 values in memory, and leave the result in the first. The memory must go on for `RUN`
values past the last. An `Adder` brings the operation and its rounding, so the same orders find maxima and 16-bit sums.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from cubesim.engine import vector_math
from cubesim.engine.vector_math import VectorUnit
from cubesim.hardware.stock.vector import Order
from cubesim.jit.compiler import Body, kernel
from cubesim.jit.integers import ceil_div
from cubesim.jit.loops import call, pointer
from cubesim.jit.memory import Pointer
from cubesim.jit.values import F32, I32, Value, constant, vector, where

RUN = 64  # float32 values in one of the device's registers
ORDER_CODES = {order: code for code, order in enumerate(Order)}
_TREE, _LANES, _HALVING, _FOLD, _RUNS, _CHAIN = ORDER_CODES.values()

Operation = Callable[[VectorUnit, Value, Value], Value]


class Adder(NamedTuple):
    """The addresses of an operation's register-level pieces."""

    add_run: int
    tree_of_run: int
    add_one: int


@cache
def adder(unit: VectorUnit, operation: Operation = VectorUnit.add) -> Adder:
    return Adder(*[piece(unit, operation).address for piece in (_add_run, _tree_of_run, _add_one)])


def sum_in_pieces(adder: Adder, order: int, values: int, count: int, piece: int) -> None:
    """Sum each `piece` values in the order with this code, and add those sums from left to right."""
    if count == 0:
        pointer(values, np.float32)[0] = 0
    for start in range(0, count, piece):
        first, length = values + 4 * start, min(piece, count - start)
        if order == _TREE:
            tree(adder, first, length)
        elif order == _LANES:
            lanes(adder, first, length)
        elif order == _HALVING:
            halving(adder, first, length)
        elif order == _FOLD:
            fold(adder, first, length)
        else:
            chain(adder, first, _trees(adder, first, length) if order == _RUNS else length)
        if start:
            call(adder.add_one, values, first)


def tree(adder: Adder, values: int, count: int) -> None:
    """Add adjacent pairs until one value is left. A missing partner is 0."""
    while count > 1:
        count = _trees(adder, values, count)


def lanes(adder: Adder, values: int, count: int) -> None:
    """Add the runs of 64 element by element, from first to last, and take the tree of the 64 results."""
    for start in range(RUN, count, RUN):
        call(adder.add_run, values, values + 4 * start, count - start)
    tree(adder, values, min(count, RUN))


def halving(adder: Adder, values: int, count: int) -> None:
    """Add what lies past a power of two to the first values, until 64 are left. Take their tree."""
    while count > RUN:
        count = _fold_once(adder, values, count)
    tree(adder, values, count)


def fold(adder: Adder, values: int, count: int) -> None:
    """One step of `halving`, then the tree of each run of 64, then `halving` of those sums."""
    if count > RUN:
        count = _trees(adder, values, _fold_once(adder, values, count))
    halving(adder, values, count)


def chain(adder: Adder, values: int, count: int) -> None:
    """Add from left to right."""
    for i in range(1, count):
        call(adder.add_one, values, values + 4 * i)


def running_sums(adder: Adder, values: int, count: int) -> None:
    """Replace each value by the sum, from left to right, up to it."""
    for i in range(1, count):
        call(adder.add_one, values + 4 * i, values + 4 * (i - 1))


def _fold_once(adder: Adder, values: int, count: int) -> int:
    """Add value P + i to value i, where P is the largest power of two below `count`. Returns P."""
    power = RUN
    while 2 * power < count:
        power *= 2
    for start in range(0, count - power, RUN):
        call(adder.add_run, values + 4 * start, values + 4 * (power + start), count - power - start)
    return power


def _trees(adder: Adder, values: int, count: int) -> int:
    """Replace the runs of 64 by their trees. Returns how many those are."""
    runs = ceil_div(count, RUN)
    for run in range(runs):
        call(adder.tree_of_run, values + 4 * run, values + 4 * RUN * run, count - RUN * run, count)
    return runs


def _first(count: Value) -> Value:
    return vector(range(RUN), I32) < where(count < RUN, count, RUN).to(I32)


@kernel
def _add_run(unit: VectorUnit, operation: Operation) -> Body:
    def body(totals: Value, terms: Value, count: Value) -> None:
        old, new = Pointer(totals, F32).load(RUN), Pointer(terms, F32).load(RUN)
        Pointer(totals, F32).store(where(_first(count), operation(unit, old, new), old))

    return body


@kernel
def _tree_of_run(unit: VectorUnit, operation: Operation) -> Body:
    def body(total: Value, terms: Value, left: Value, count: Value) -> None:
        if operation is VectorUnit.add:
            # A power of two has no missing partner, and adding -0 changes nothing.
            absent = where(count & (count - 1) == 0, constant(-0.0, F32), 0)
        else:
            absent = constant(-math.inf if operation is VectorUnit.maximum else math.inf, F32)
        run = where(_first(left), Pointer(terms, F32).load(RUN), absent)
        Pointer(total, F32)[0] = vector_math.tree(run, lambda x, y: operation(unit, x, y))

    return body


@kernel
def _add_one(unit: VectorUnit, operation: Operation) -> Body:
    def body(total: Value, term: Value) -> None:
        Pointer(total, F32)[0] = operation(unit, Pointer(total, F32)[0], Pointer(term, F32)[0])

    return body
