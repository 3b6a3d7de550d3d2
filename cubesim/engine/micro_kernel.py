"""The micro-kernels: a register block of accumulators, run over a K block.

A micro-kernel takes a `Panel`. It may compute more rows and columns than asked, within the panel's padding. It returns
whether its result is in doubt: an FMA chain gave -0, or a streaming kernel met an extreme value.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from cubesim.engine.addressing import Rows
from cubesim.engine.arithmetic import ACCUMULATOR_STRIDE, MX_BLOCK, Arithmetic
from cubesim.engine.operands import CACHE_LINE, CodeReader, Decoding, scale_codes
from cubesim.engine.ranges import OPERAND_EXPONENTS, SCALE_EXPONENTS, RangeWatch
from cubesim.engine.register_block import Columns, Grade, RegisterBlock
from cubesim.engine.steps import Cells, settle, step
from cubesim.formats.catalog import FLOAT32
from cubesim.hardware.accumulation import Aligned, Window
from cubesim.jit.compiler import Body, kernel
from cubesim.jit.flow import Variable, loop
from cubesim.jit.memory import Pointer
from cubesim.jit.target import target
from cubesim.jit.values import F32, F64, I32, I64, Type, Value, as_value, constant, minimum, where

# With this many accumulators, half of them can keep the multipliers busy while the other half is being rounded.
_ENOUGH_TO_HALVE = 18


class Panel(NamedTuple):
    a: Rows
    b: Rows  # a packed panel; or for a streaming kernel, the codes
    b_scales: int  # for a streaming kernel
    before: int  # the accumulators, in rows of `ACCUMULATOR_STRIDE`
    after: Rows
    rows: int
    columns: int
    k: int
    storage: int  # for exact sums


@kernel
def micro_kernel(arithmetic: Arithmetic, grade: Grade, rows: int, vectors: int) -> Body:
    """For a packed panel of B."""
    columns = vectors * _lanes(arithmetic, grade)
    # Where a step ends in no rounding of its own, any number of products can be taken as one.
    group = None if grade is Grade.QUICK and _is_seamless(arithmetic) else arithmetic.group

    def body(panel: Panel) -> Value:
        return _run(arithmetic, grade, panel, (rows, vectors), group, lambda j: _Packed(arithmetic, panel, j, columns))

    return body


@kernel
def streaming_kernel(decoding: Decoding, rows: int) -> Body:
    """For so few rows of A that packing B would cost more than the products: it decodes B as it goes."""
    arithmetic, format = decoding.arithmetic, decoding.format
    words = target().vector_bytes // 4
    columns = words if decoding.k_major else arithmetic.panel_columns

    def body(panel: Panel) -> Value:
        code_lanes = words * 32 // format.bits if decoding.k_major else columns
        watches = [RangeWatch(arithmetic, FLOAT32, SCALE_EXPONENTS, columns)]
        if format.nan_code is not None and arithmetic.model is not None:
            watches.append(RangeWatch(arithmetic, format, OPERAND_EXPONENTS, code_lanes))
        shape = rows, columns // arithmetic.lanes
        doubt = _run(
            arithmetic, Grade.QUICK, panel, shape, _streaming_step(decoding),
            lambda column: _Streamed(decoding, panel, column, columns, *watches),
        )  # fmt: skip
        for watch in watches:
            doubt |= watch.met_extreme()
        return doubt

    return body


def can_stream(decoding: Decoding, k: int) -> bool:
    arithmetic, format, size = decoding.arithmetic, decoding.format, decoding.format.dtype.itemsize
    if size > 4 or format.taper or arithmetic.is_exact or isinstance(arithmetic.model, Window):
        return False
    # Only the codes are watched, so a rounding must not overflow. Nor may it be the CPU's, which heeds the direction.
    if any(step.format.max_exponent < FLOAT32.max_exponent or step.format == FLOAT32 for step in decoding.steps):
        return False
    if decoding.scaled and (arithmetic.model is None or _streaming_step(decoding) % MX_BLOCK):
        return False
    step_bytes = _streaming_step(decoding) * size
    return k % _streaming_step(decoding) == 0 and step_bytes % 4 == 0 and CACHE_LINE % step_bytes == 0


def _streaming_step(decoding: Decoding) -> int:
    group = None if _is_seamless(decoding.arithmetic) else decoding.arithmetic.group
    return group or CACHE_LINE // decoding.format.dtype.itemsize


def _is_seamless(arithmetic: Arithmetic) -> bool:
    return arithmetic.integer or arithmetic.is_fma_chain


def _compute_type(arithmetic: Arithmetic, grade: Grade) -> Type:
    if arithmetic.integer:
        return I32
    return F32 if grade is Grade.QUICK and arithmetic.element != F64 else F64


def _lanes(arithmetic: Arithmetic, grade: Grade) -> int:
    return target().vector_bytes // _compute_type(arithmetic, grade).size


class _Packed:
    """`Columns` of a packed panel."""

    def __init__(self, arithmetic: Arithmetic, panel: Panel, column: Value, columns: int) -> None:
        self._arithmetic, self._columns = arithmetic, columns
        self._start = Pointer(panel.b.address, arithmetic.element) + column
        self.k_per_read, self.has_scales = arithmetic.products_per_element, arithmetic.sums_blocks_as_integers

    def prepare(self, k: Value) -> None:
        pass

    def read(self, first: Value, index: Value | int) -> list[Value]:
        row = self._arithmetic.packed_length(first) + index
        return [(self._start + row * self._arithmetic.panel_columns).load(self._columns)]

    def scale(self, k: Value) -> Value:
        return self.read(k, MX_BLOCK // self.k_per_read)[0].view(F32)


class _Streamed(CodeReader):
    """`Columns` of codes."""

    def __init__(
        self, decoding: Decoding, panel: Panel, column: Value, columns: int, scale_watch: RangeWatch,
        code_watch: RangeWatch | None = None,
    ) -> None:  # fmt: skip
        super().__init__(decoding, panel.b, column, columns, code_watch.see if code_watch else lambda _: None)
        self._scales, self._column, self._scale_watch = panel.b_scales, column, scale_watch
        self.has_scales = decoding.scaled
        # Ordinary fp8 needs only its fields moved to float32's places, if the scales make up for the other bias.
        self._defers_bias = decoding.scaled and decoding.format.bits == 8 and not decoding.steps

    def _value(self, codes: Value) -> Value:
        if not self._defers_bias:
            return super()._value(codes)
        shift = FLOAT32.fraction_bits - self._decoding.format.fraction_bits
        return ((codes.bits.to(I32) << shift) & (1 << 31 | 0x7F << shift)).view(F32)

    def scale(self, k: Value) -> Value:
        scale = self._decoding.scale(scale_codes(self._scales, k, self._column, self._columns))
        self._scale_watch.see(scale)
        if self._defers_bias:
            return scale.to(F64) * 2.0 ** (self._decoding.format.min_exponent - FLOAT32.min_exponent)
        return scale


def _run(
    arithmetic: Arithmetic, grade: Grade, panel: Panel, shape: tuple[int, int], group: int | None,
    columns_from: Callable[[Value], Columns],
) -> Value:  # fmt: skip
    """Load, update and store each register block of this many rows and vectors. Returns whether a chain gave -0."""
    (rows, vectors), type, lanes = shape, _compute_type(arithmetic, grade), _lanes(arithmetic, grade)
    lowest = Variable(constant(0, I32, lanes))  # as an integer, -0 is the lowest float
    for row in loop(0, panel.rows, rows):
        for column in loop(0, panel.columns, vectors * lanes):
            a_rows = [Pointer(panel.a.address + (row + i) * panel.a.stride, arithmetic.element) for i in range(rows)]
            cells = [(row + i, column + j * lanes) for i in range(rows) for j in range(vectors)]
            before = Pointer(panel.before, arithmetic.accumulator)
            start = [(before + (i * ACCUMULATOR_STRIDE + j)).load(lanes).to(type) for i, j in cells]
            if grade is Grade.QUICK and arithmetic.integer:
                excess = [a_row[arithmetic.packed_length(panel.k)] for a_row in a_rows]
                start = [c - excess[cell // vectors] for cell, c in enumerate(start)]
            block = RegisterBlock(
                arithmetic, grade, a_rows, columns_from(column), vectors, lanes, type, Pointer(panel.storage, F64),
                first=constant(0, I64), length=group or panel.k,
            )  # fmt: skip
            for (i, j), result in zip(cells, _accumulate(block, start, panel.k), strict=True):
                after = Pointer(panel.after.address + i * panel.after.stride, arithmetic.accumulator)
                (after + j).store(result.to(arithmetic.accumulator))
                if grade is Grade.QUICK and arithmetic.is_fma_chain:
                    lowest.value = minimum(lowest.value, result.bits)
    return (lowest.value == constant(-0.0, F32).bits).any()


def _accumulate(block: RegisterBlock, start: Cells, k: Value | int) -> Cells:
    """Take every step. The last stands apart, since only there does the sign of zero count."""
    arithmetic, accumulators = block.arithmetic, [Variable(c) for c in start]
    in_steps = isinstance(block.length, int)
    rounds_cheaply = not isinstance(arithmetic.model, Aligned) or arithmetic.sums_blocks_as_integers
    halve = len(start) >= _ENOUGH_TO_HALVE and in_steps and rounds_cheaply and isinstance(block.b, _Packed)
    rows = len(block.a_rows) // 2 if halve else len(block.a_rows)

    def take_step(first: Value, finish: Callable[[Value], Value]) -> None:
        block.b.prepare(first)
        for row in range(0, len(block.a_rows), rows):
            cells = accumulators[row * block.vectors : (row + rows) * block.vectors]
            part = replace(block, a_rows=block.a_rows[row : row + rows], first=first)
            for cell, total in zip(cells, step(arithmetic, part, [cell.value for cell in cells]), strict=True):
                cell.value = finish(total)

    def rounded(total: Value) -> Value:
        return settle(arithmetic, total, block.ordinary)

    def signed_and_rounded(total: Value) -> Value:
        if arithmetic.integer or (block.ordinary and arithmetic.is_fma_chain):
            return total
        if isinstance(arithmetic.model, Window):  # a GPU makes even an underflow +0
            return _positive_zero(rounded(total))
        return rounded(_positive_zero(total))

    last = as_value(k - block.length, I64)
    if in_steps:
        for first in loop(0, last, block.length):
            take_step(first, rounded)
    take_step(last, signed_and_rounded)
    return [cell.value for cell in accumulators]


def _positive_zero(x: Value) -> Value:
    return where(x == 0, 0, x)
