"""Run micro-kernels, and prove each result to be the model's. numba compiles this with the nest.

Products are exact in float64, but sums need not be. So a kernel runs with the CPU rounding upwards:

1. If the inexact flag is still clear afterwards, nothing rounded and the result is exact.
2. Otherwise the kernel runs again, rounding downwards. A step never decreases when its inputs increase, so the two
   runs enclose the model's result: where they agree, they are it.
3. What remains, such as a tie hidden below float64, is redone with exact sums.
"""

from dataclasses import dataclass
from enum import IntEnum, auto

import numpy as np

from cubesim.engine.addressing import Rows
from cubesim.engine.arithmetic import ACCUMULATOR_STRIDE, PANEL_ROWS, Arithmetic
from cubesim.engine.micro_kernel import Panel
from cubesim.hardware.accumulation import Aligned
from cubesim.jit.floatenv import Direction, set_direction, was_inexact
from cubesim.jit.loops import Inline, address_of, call, stack
from cubesim.jit.memory import Pointer
from cubesim.jit.target import target
from cubesim.jit.values import F32, I32, Value, constant, vector

_round_upwards = Inline(lambda: set_direction(Direction.UP))
_round_to_nearest = Inline(lambda: set_direction(Direction.NEAREST))
_round_downwards = Inline(lambda: set_direction(Direction.DOWN))
_was_inexact = Inline(was_inexact)
_LOWER_LENGTH = PANEL_ROWS * ACCUMULATOR_STRIDE


class Quick(IntEnum):
    """What the quick kernel's result is worth."""

    FINAL = auto()  # integers and references: there is nothing to prove
    EXACT = auto()  # float32 instructions are the model, except that they sum negative zeros to -0
    EXACT_OR_USELESS = auto()  # it works in float32, and if that rounds, the general kernel has to run
    PROVABLE = auto()  # it works in float64


def worth_of_quick_kernel(arithmetic: Arithmetic) -> Quick:
    if arithmetic.accumulator != F32:
        return Quick.FINAL
    if arithmetic.is_exact_in_float32:
        return Quick.EXACT
    return Quick.EXACT_OR_USELESS if arithmetic.sums_blocks_as_integers else Quick.PROVABLE


def is_monotonic(arithmetic: Arithmetic) -> bool:
    return not isinstance(arithmetic.model, Aligned)  # there, a larger sum can coarsen its grid


@dataclass(frozen=True)
class Kernels:
    """The addresses of a product's micro-kernels, or 0, and what the proof must know of them."""

    quick: int
    ragged: int  # the quick kernel for a narrower last panel
    short: int  # and for a last panel of A with fewer rows
    general: int
    exact: int
    streaming: int
    worth: int
    monotonic: int
    panel_rows: int
    panel_columns: int
    vector_columns: int
    element_size: int


def start_rounding(kernels: Kernels, extreme: int) -> None:
    """Set the direction that `run_panel` and `stream_panel` expect and leave."""
    if kernels.worth != Quick.FINAL and (extreme or kernels.worth != Quick.EXACT):
        _round_upwards()


def stop_rounding(kernels: Kernels) -> None:
    if kernels.worth != Quick.FINAL:
        _round_to_nearest()


def run_panel(kernels: Kernels, panel: Panel, extreme: int) -> None:
    if extreme:
        kernel = kernels.general
    elif panel.columns < kernels.panel_columns:
        kernel = kernels.ragged
    else:
        kernel = kernels.short if panel.rows < kernels.panel_rows else kernels.quick
    gave_negative_zero = call(kernel, panel)
    if kernels.worth == Quick.FINAL:
        return
    if kernels.worth == Quick.EXACT and not extreme:
        if gave_negative_zero:
            _redo_negative_zeros(kernels, panel)
        return
    if not _was_inexact():
        return
    if kernels.worth == Quick.EXACT_OR_USELESS and not extreme:
        _round_upwards()
        kernel = kernels.general
        call(kernel, panel)
        if not _was_inexact():
            return
    lower = address_of(stack(_LOWER_LENGTH, np.float32))
    if kernels.monotonic:
        _run_downwards(kernel, panel, lower)
    for row in range(panel.rows):
        for column in range(0, panel.columns, kernels.vector_columns):
            if not kernels.monotonic or _disagree(panel.after, lower, row, column, panel.columns):
                _redo_exactly(kernels, panel, row, column)
    _round_upwards()


def stream_panel(kernels: Kernels, panel: Panel) -> bool:
    """Whether the streaming kernel's result is proven. If not, B has to be packed after all."""
    if call(kernels.streaming, panel):
        return False
    if kernels.worth == Quick.FINAL or kernels.worth == Quick.EXACT or not _was_inexact():
        return True
    if not kernels.monotonic:
        return False
    lower = address_of(stack(_LOWER_LENGTH, np.float32))
    _run_downwards(kernels.streaming, panel, lower)
    _round_upwards()
    for row in range(panel.rows):
        for column in range(0, panel.columns, kernels.vector_columns):
            if _disagree(panel.after, lower, row, column, panel.columns):
                return False
    return True


def _run_downwards(kernel: int, panel: Panel, lower: int) -> None:
    _round_downwards()
    a, b, scales, before, _, rows, columns, k, storage = panel
    call(kernel, Panel(a, b, scales, before, Rows(lower, 4 * ACCUMULATOR_STRIDE), rows, columns, k, storage))


def _redo_negative_zeros(kernels: Kernels, panel: Panel) -> None:
    for row in range(panel.rows):
        for column in range(0, panel.columns, kernels.vector_columns):
            if _has_negative_zero(panel.after, row, column, panel.columns):
                _redo_exactly(kernels, panel, row, column)


def _redo_exactly(kernels: Kernels, panel: Panel, row: int, column: int) -> None:
    """One vector of float32 accumulators."""
    _round_to_nearest()
    a = Rows(panel.a.address + row * panel.a.stride, 0)
    b = Rows(panel.b.address + column * kernels.element_size, 0)
    before = panel.before + 4 * (row * ACCUMULATOR_STRIDE + column)
    after = Rows(panel.after.address + row * panel.after.stride + 4 * column, 0)
    call(kernels.exact, Panel(a, b, 0, before, after, 1, kernels.vector_columns, panel.k, panel.storage))


@Inline
def _disagree(after: Rows, lower: Value, row: Value, column: Value, columns: Value) -> Value:
    x = _vector_at(after, row, column)
    y = (Pointer(lower, F32) + (row * ACCUMULATOR_STRIDE + column)).load(x.lanes)
    return _any_before(columns - column, (x.bits != y.bits) & ((x == x) | (y == y)))


@Inline
def _has_negative_zero(after: Rows, row: Value, column: Value, columns: Value) -> Value:
    return _any_before(columns - column, _vector_at(after, row, column).bits == constant(-0.0, F32).bits)


def _vector_at(rows: Rows, row: Value, column: Value) -> Value:
    return (Pointer(rows.address + row * rows.stride, F32) + column).load(target().vector_bytes // 4)


def _any_before(count: Value, mask: Value) -> Value:
    return (mask & (vector(range(mask.lanes), I32) < count.to(I32))).any()
