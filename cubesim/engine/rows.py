"""Run a list of vector instructions on each row of some arrays, while the row is in the cache.

A stock kernel is such a list. `RowProgram` takes it down once, and one numba loop runs any of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cubesim.engine.sums import ORDER_CODES, RUN, Adder, Operation, adder, running_sums, sum_in_pieces
from cubesim.engine.vector_math import VectorUnit, on_codes
from cubesim.formats.catalog import FLOAT32, Format
from cubesim.formats.codec import storage_type
from cubesim.formats.convert import cast
from cubesim.formats.rounding import Conversion
from cubesim.hardware.stock.vector import Order
from cubesim.jit.compiler import Body, kernel
from cubesim.jit.flow import loop, when
from cubesim.jit.integers import ceil_div, round_up
from cubesim.jit.loops import call, numba_kernel, pointer, stack
from cubesim.jit.memory import Pointer
from cubesim.jit.records import pack
from cubesim.jit.spin_pool import ARGUMENTS, Arguments, spread
from cubesim.jit.target import target
from cubesim.jit.threads import SCRATCH_BYTES, for_each, scratch, thread_count
from cubesim.jit.values import I32, I64, Value, vector

_GROUP_ELEMENTS = 1 << 12  # short rows go through each instruction together, up to this many values
_PIECE_ELEMENTS = 1 << 15
_UNINTERRUPTED_ELEMENTS = 1 << 22
_SCRATCH, _NUMBERS = -1, 0  # the arrays that are not the caller's
_EACH_ELEMENT, _EACH_ROW, _SUM, _RUNNING_SUMS = range(4)


class Extent(Enum):
    """What an operand has one value for."""

    ELEMENT = auto()
    ROW = auto()
    COLUMN = auto()
    ALL = auto()


@dataclass(eq=False)
class Slot:
    """An operand or a result of instructions."""

    extent: Extent
    format: Format = FLOAT32
    array: int = _SCRATCH
    offset: int = 0  # in bytes


class _Instruction(NamedTuple):
    kind: int
    slots: tuple[Slot, ...]  # the result, then the operands
    operation: Callable[..., Value]
    unit: VectorUnit
    steps: tuple[Conversion, ...] = ()
    order: Order = Order.TREE
    piece: int = 0


class RowProgram:
    """Instructions on rows of `length` values. Intermediate results are float32."""

    def __init__(self, unit: VectorUnit, length: int) -> None:
        self.unit, self.length = unit, length
        self.inputs: list[Slot] = []
        self.outputs: list[Slot] = []
        self.instructions: list[_Instruction] = []
        self.numbers: list[float] = []

    def input(self, format: Format, extent: Extent = Extent.ELEMENT) -> Slot:
        self.inputs.append(Slot(extent, format))
        return self.inputs[-1]

    def output(self, x: Slot, format: Format = FLOAT32, steps: tuple[Conversion, ...] = ()) -> None:
        """Give `x` as the next result, after the roundings `steps`."""
        self.outputs.append(Slot(x.extent, format))
        last = self.instructions[-1]
        if last.slots[0] is x and last.kind == _EACH_ELEMENT:  # a saved pass; nothing may read `x` after this
            self.instructions[-1] = last._replace(slots=(self.outputs[-1], *last.slots[1:]), steps=last.steps + steps)
        else:
            self._add(self.outputs[-1], VectorUnit.copy, (x,), steps)

    def apply(
        self, operation: Callable[..., Value], *operands: Slot | float, steps: tuple[Conversion, ...] = ()
    ) -> Slot:
        """`operation(unit, *operands)`, after the roundings `steps`. Numbers are rounded to float32."""
        slots = tuple([x if isinstance(x, Slot) else self._number(x) for x in operands])
        result = Slot(Extent.ELEMENT if any(map(_is_wide, slots)) else Extent.ROW)
        self._add(result, operation, slots, steps)
        return result

    def add(self, x: Slot, y: Slot | float) -> Slot:
        return self.apply(VectorUnit.add, x, y)

    def sub(self, x: Slot | float, y: Slot) -> Slot:
        return self.apply(VectorUnit.sub, x, y)

    def mul(self, x: Slot, y: Slot | float) -> Slot:
        return self.apply(VectorUnit.mul, x, y)

    def divide(self, x: Slot | float, y: Slot | float) -> Slot:
        return self.apply(VectorUnit.divide, x, y)

    def copy(self, x: Slot, steps: tuple[Conversion, ...] = ()) -> Slot:
        return self.apply(VectorUnit.copy, x, steps=steps)

    def reduce(
        self,
        terms: Slot,
        order: Order,
        piece: int | None = None,
        operation: Operation = VectorUnit.add,
        unit: VectorUnit | None = None,
    ) -> Slot:
        """Each row's sum, or other reduction. It overwrites `terms`, which must be an intermediate result."""
        total, piece = Slot(Extent.ROW), piece or max(self.length, 1)
        self.instructions.append(_Instruction(_SUM, (total, terms), operation, unit or self.unit, (), order, piece))
        return total

    def largest(self, terms: Slot) -> Slot:
        return self.reduce(terms, Order.LANES, operation=VectorUnit.maximum)

    def smallest(self, terms: Slot) -> Slot:
        return self.reduce(terms, Order.LANES, operation=VectorUnit.minimum)

    def running_sums(self, terms: Slot, unit: VectorUnit | None = None) -> Slot:
        """Likewise in place."""
        self.instructions.append(_Instruction(_RUNNING_SUMS, (terms,), VectorUnit.add, unit or self.unit))
        return terms

    def run(self, rows: int, *arrays: np.ndarray) -> None:
        """`arrays` are the inputs and then the outputs, each C-contiguous."""
        program, numbers, scratch_bytes = _compiled(self)
        size = rows * self.length
        if size < 2 * _PIECE_ELEMENTS:
            _run_rows.run(0, scratch(scratch_bytes), program, rows, rows, numbers, *arrays)
            return
        piece_rows = ceil_div(max(_PIECE_ELEMENTS, min(size >> 8, 1 << 20)), self.length)
        pieces, arguments = ceil_div(rows, piece_rows), (program, rows, piece_rows, numbers, *arrays)
        if scratch_bytes > SCRATCH_BYTES:
            for_each(pieces, lambda piece: _run_rows.run(piece, scratch(scratch_bytes), *arguments))
        else:
            spread(_run_rows, pieces, thread_count(), *arguments, brief=size <= _UNINTERRUPTED_ELEMENTS)

    def _number(self, number: float) -> Slot:
        self.numbers.append(number)
        return Slot(Extent.ALL, FLOAT32, _NUMBERS, 4 * (len(self.numbers) - 1))

    def _add(
        self, result: Slot, operation: Callable[..., Value], operands: tuple[Slot, ...], steps: tuple[Conversion, ...]
    ) -> None:
        kind = _EACH_ELEMENT if _is_wide(result) else _EACH_ROW
        self.instructions.append(_Instruction(kind, (result, *operands), operation, self.unit, steps))


class _Place(NamedTuple):
    """Where a slot's values for a group of rows start."""

    array: int
    offset: int
    row_step: int


class _Step(NamedTuple):
    kind: int
    first_slot: int
    slots: int
    formula: int
    adder: Adder
    order: int
    piece: int


@dataclass(frozen=True)
class _Program:
    length: int
    group_rows: int
    count: int
    steps: tuple[_Step, ...]
    places: tuple[_Place, ...]  # for each step's slots in turn


@numba_kernel
def _run_rows(piece: int, scratch: int, program: _Program, rows: int, piece_rows: int, arrays: Arguments) -> None:
    addresses, length = stack(ARGUMENTS, np.int64), program.length
    stop = min(rows, (piece + 1) * piece_rows)
    for first_row in range(piece * piece_rows, stop, program.group_rows):
        height = min(program.group_rows, stop - first_row)
        for index in range(program.count):
            step = program.steps[index]
            # An instruction on one value per row takes the whole group as its vector.
            for row in range(1 if step.kind == _EACH_ROW else height):
                for i in range(step.slots):
                    place = program.places[step.first_slot + i]
                    start = scratch if place.array == _SCRATCH else arrays[place.array] + first_row * place.row_step
                    addresses[i] = start + place.offset + row * place.row_step
                if step.kind == _SUM:
                    sum_in_pieces(step.adder, step.order, addresses[1], length, step.piece)
                    pointer(addresses[0], np.float32)[0] = pointer(addresses[1], np.float32)[0]
                elif step.kind == _RUNNING_SUMS:
                    running_sums(step.adder, addresses[0], length)
                else:
                    call(step.formula, addresses, height if step.kind == _EACH_ROW else length)


@kernel
def _one_pass(
    operation: Callable[..., Value],
    unit: VectorUnit,
    steps: tuple[Conversion, ...],
    formats: tuple[Format, ...],
    varying: tuple[bool, ...],
) -> Body:
    """An instruction on `count` values. An operand that is not `varying` is one value for all."""
    lanes = target().vector_bytes // 4

    def body(addresses: Value, count: Value) -> None:
        out, *operands = [Pointer(Pointer(addresses, I64)[i], storage_type(each)) for i, each in enumerate(formats)]
        sources = [x if varies else x[0].splat(lanes) for x, varies in zip(operands, varying[1:], strict=True)]

        def compute(start: Value, mask: Value | None = None) -> None:
            codes = [(x + start).load(lanes, mask) if isinstance(x, Pointer) else x for x in sources]
            (out + start).store(on_codes(operation, unit, steps, formats, *codes), mask)

        whole = count & -lanes
        for start in loop(0, whole, lanes):
            compute(start)
        with when(whole < count):
            compute(whole, vector(range(lanes), I32) < (count - whole).to(I32))

    return body


@lru_cache(maxsize=1024)
def _compiled(program: RowProgram) -> tuple[np.ndarray, np.ndarray, int]:
    """The packed `_Program`, its numbers, and the bytes of scratch memory that it needs."""
    for array, slot in enumerate((*program.inputs, *program.outputs), 1):
        slot.array = array
    padded = round_up(max(program.length, 1), 16)  # each row of an intermediate result starts a cache line
    group_rows = max(1, _GROUP_ELEMENTS // padded)
    scratch_bytes = _place_intermediates(program.instructions, group_rows, padded)

    steps: list[_Step] = []
    places: list[_Place] = []
    for each in program.instructions:
        formula, pieces = 0, Adder(0, 0, 0)
        if each.kind in (_EACH_ELEMENT, _EACH_ROW):
            formats = tuple([slot.format for slot in each.slots])
            varying = tuple([x.extent is Extent.ROW if each.kind == _EACH_ROW else _is_wide(x) for x in each.slots])
            formula = _one_pass(each.operation, each.unit, each.steps, formats, varying).address
        else:
            pieces = adder(each.unit, each.operation)
        steps.append(
            _Step(each.kind, len(places), len(each.slots), formula, pieces, ORDER_CODES[each.order], each.piece)
        )
        for slot in each.slots:
            size, length = slot.format.dtype.itemsize, padded if slot.array == _SCRATCH else program.length
            row_step = {Extent.ELEMENT: size * length, Extent.ROW: size}.get(slot.extent, 0)
            places.append(_Place(slot.array, slot.offset, row_step))
    packed = pack(_Program(program.length, group_rows, len(steps), tuple(steps), tuple(places)))
    return packed, cast(np.array(program.numbers, np.float64), FLOAT32), scratch_bytes


def _place_intermediates(instructions: list[_Instruction], group_rows: int, length: int) -> int:
    """Give each its offset in scratch memory, reusing that of one which is read no more. Returns the bytes taken."""
    last_use = {slot: i for i, each in enumerate(instructions) for slot in each.slots}
    free: list[int] = []
    end = 0
    for i, (result, *operands) in enumerate([each.slots for each in instructions]):
        free += {x.offset for x in operands if x.array == _SCRATCH and _is_wide(x) and last_use[x] == i}
        if result.array != _SCRATCH or not operands:
            continue
        if _is_wide(result) and free:
            result.offset = free.pop()
        else:
            result.offset = end
            end += 4 * round_up(group_rows * length + RUN if _is_wide(result) else group_rows, 16)
    return end


def _is_wide(slot: Slot) -> bool:
    return slot.extent in (Extent.ELEMENT, Extent.COLUMN)
