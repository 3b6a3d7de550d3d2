"""Where a view's elements lie. These functions are compiled by numba, with the kernels that call them."""

from typing import NamedTuple

from cubesim.engine.views import Geometry, Index
from cubesim.jit.loops import Inline
from cubesim.jit.memory import Pointer
from cubesim.jit.values import I64, Value, vector

# A table holds the byte offsets of consecutive indices, and `COORDINATES` words further on, their coordinates.
TABLE_LENGTH = 512
COORDINATES = TABLE_LENGTH + 16  # tables are written and read a vector at a time
TABLE_WORDS = 2 * COORDINATES
_TABLE_LANES = 8


class Block(NamedTuple):
    """A part of a matrix."""

    row: int
    rows: int
    column: int
    columns: int


class Rows(NamedTuple):
    """Contiguous rows in memory, `stride` bytes apart."""

    address: int
    stride: int


class Place(NamedTuple):
    offset: int
    coordinates: int


def locate(index: Index, number: int) -> Place:
    offset, coordinates = 0, 0
    for i in range(index.axis_count):
        axis = index.axes[i]
        rest = number // axis.extent if number >= axis.extent else 0  # skips most divisions
        position = number - rest * axis.extent
        offset += position * axis.stride
        coordinates += position * axis.move
        number = rest
    return Place(offset, coordinates)


def matrix_offset(view: Geometry, batch: int) -> int:
    return view.offset + locate(view.batch, batch).offset


def fill_table(table: int, index: Index, first: int, count: int) -> None:
    """List `count` indices from `first` on, a run of the fastest axis at a time."""
    axis, done = index.axes[0], 0
    run = axis.extent - first % axis.extent
    while done < count:
        start, run = locate(index, first + done), min(run, count - done)
        for i in range(0, run, _TABLE_LANES):
            _count_up(table, done + i, start.offset + i * axis.stride, axis.stride)
            _count_up(table, COORDINATES + done + i, start.coordinates + i * axis.move, axis.move)
        done += run
        run = axis.extent


@Inline
def _count_up(table: Value, place: Value, first: Value, step: Value) -> None:
    (Pointer(table, I64) + place).store(vector(range(_TABLE_LANES), I64) * step + first)
