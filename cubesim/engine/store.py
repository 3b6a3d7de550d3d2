"""Write accumulators to the output, through its casts."""

from dataclasses import dataclass

import numpy as np

from cubesim.engine.addressing import Block, Rows, locate
from cubesim.engine.arithmetic import PANEL_ROWS
from cubesim.engine.views import Geometry, View
from cubesim.formats.catalog import Format
from cubesim.formats.codec import decode, storage_type
from cubesim.formats.convert import convert_code
from cubesim.formats.rounding import Conversion
from cubesim.jit.compiler import Body, kernel
from cubesim.jit.flow import branch, loop
from cubesim.jit.loops import call, stack
from cubesim.jit.memory import Pointer, local_array
from cubesim.jit.target import target
from cubesim.jit.values import I64, Value, minimum, where


@dataclass(frozen=True)
class Storing:
    accumulator: Format
    steps: tuple[Conversion, ...]
    format: Format
    all_ones_nan: bool = False  # as NVIDIA GPUs write it
    positive_zero: bool = False  # K ends in a group of padding that was skipped, which would have made -0 into +0

    def code(self, bits: Value) -> Value:
        if self.accumulator.is_integer:
            return bits
        value = decode(bits, self.accumulator)
        if self.positive_zero:
            bits = where(value == 0, 0, bits)
        # Which NaN an addition passes on differs between CPUs.
        code = convert_code(self.accumulator, self.steps, self.format, where(value != value, self.nan, bits))
        if self.all_ones_nan and not any(step.saturate for step in self.steps):
            code = where(value != value, (1 << (self.format.bits - 1)) - 1, code)
        return code

    @property
    def nan(self) -> int:
        assert self.accumulator.nan_code is not None
        return self.accumulator.nan_code


@dataclass(frozen=True)
class Destination:
    """An output, and the `_converter` for it."""

    geometry: Geometry
    converter: int
    accumulator_size: int


def destination(view: View, storing: Storing) -> Destination:
    return Destination(view.geometry(), _converter(storing).address, storing.accumulator.dtype.itemsize)


def store(out: Destination, matrix: int, block: Block, accumulators: Rows) -> None:
    """In numba: write a panel's rows to the matrix at this address, one evenly spaced run of columns at a time."""
    view, row_offsets = out.geometry, stack(PANEL_ROWS, np.int64)
    for row in range(block.rows):
        row_offsets[row] = locate(view.rows, block.row + row).offset
    fastest, done = view.columns.axes[0], 0
    while done < block.columns:
        column = block.column + done
        count = min(fastest.extent - column % fastest.extent, block.columns - done)
        source = Rows(accumulators.address + done * out.accumulator_size, accumulators.stride)
        start = matrix + locate(view.columns, column).offset
        call(out.converter, source, start, row_offsets, fastest.stride, block.rows, count)
        done += count


@kernel
def _converter(storing: Storing) -> Body:
    lanes, type = target().vector_bytes // 4, storage_type(storing.format)

    def convert(source: Rows, start: Value, row_offsets: Value, step: Value, rows: Value, count: Value) -> None:
        staged = local_array(type, lanes)
        for row in loop(0, rows):
            accumulators = Pointer(source.address + row * source.stride, storage_type(storing.accumulator))
            row_start = start + Pointer(row_offsets, I64)[row]
            for column in loop(0, count, lanes):
                codes = storing.code((accumulators + column).load(lanes))
                with branch((step == type.size) & (column + lanes <= count), likely=True) as (whole, by_lane):
                    with whole:
                        (Pointer(row_start, type) + column).store(codes)
                    with by_lane:
                        staged.store(codes)
                        for lane in loop(0, minimum(count - column, lanes)):
                            Pointer(row_start + (column + lane) * step, type)[0] = staged[lane]

    return convert
