"""The generated pieces of a fetch: each copies a `Patch` of one item size and one layout in memory."""

from typing import NamedTuple

from cubesim.engine.addressing import COORDINATES, Rows
from cubesim.engine.views import Geometry
from cubesim.jit.compiler import Body, kernel
from cubesim.jit.flow import loop
from cubesim.jit.memory import Pointer
from cubesim.jit.target import target
from cubesim.jit.values import I64, Type, Value, where


class Patch(NamedTuple):
    """Some rows and columns of a matrix, as the addresses of their first table entries, and where they go."""

    matrix: int
    row_table: int
    rows: int
    column_table: int
    columns: int
    to: Rows


class _Copy:
    def __init__(self, patch: Patch, item_size: int) -> None:
        self.patch, self.type = patch, Type("u", 8 * item_size)
        self.row_offsets, self.column_offsets = Pointer(patch.row_table, I64), Pointer(patch.column_table, I64)
        self.row_coordinates, self.column_coordinates = (
            self.row_offsets + COORDINATES,
            self.column_offsets + COORDINATES,
        )

    def source(self, offset: Value) -> Pointer:
        return Pointer(self.patch.matrix + offset, self.type)

    def target(self, row: Value | int) -> Pointer:
        return Pointer(self.patch.to.address + row * self.patch.to.stride, self.type)


def run_lanes() -> int:
    return target().vector_bytes // 4


@kernel
def run_copier(item_size: int, step: int, coordinate_type: Type | None) -> Body:
    """For columns that lie `step` elements apart. It reads and writes whole vectors, so up to one past the run."""
    lanes = run_lanes()

    def copy_run(view: Geometry, patch: Patch) -> None:
        copy = _Copy(patch, item_size)
        first = copy.column_offsets[0]
        for column in loop(0, patch.columns, lanes):
            coordinates = (
                (copy.column_coordinates + column).load(lanes).to(coordinate_type) if coordinate_type else None
            )
            for row in loop(0, patch.rows):
                source = copy.source(first + copy.row_offsets[row]) + column * step
                values = source.load(lanes * step).shuffle(range(0, lanes * step, step)) if step else source[0]
                if coordinates is not None:
                    values = where(view.bounds.contain(coordinates, copy.row_coordinates[row]), values, 0)
                (copy.target(row) + column).store(values.splat(lanes))

    return copy_run


@kernel
def element_copier(item_size: int, bounded: bool) -> Body:
    """For any layout. It touches nothing outside the patch or its bounds."""

    def copy_elements(view: Geometry, patch: Patch) -> None:
        copy = _Copy(patch, item_size)
        for row in loop(0, patch.rows):
            row_offset, row_coordinates, to = copy.row_offsets[row], copy.row_coordinates[row], copy.target(row)
            whole = patch.columns & -4
            for start, stop, unrolled in ((0, whole, 4), (whole, patch.columns, 1)):
                for first in loop(start, stop, unrolled):
                    for column in (first + i for i in range(unrolled)):
                        source = copy.source(row_offset + copy.column_offsets[column])
                        if bounded:
                            inside = view.bounds.contain(copy.column_coordinates[column], row_coordinates)
                            to[column] = 0
                            source = Pointer(where(inside, source.address, (to + column).address), copy.type)
                        to[column] = source[0]

    return copy_elements


@kernel
def matrix_copier(item_size: int, height: int, width: int) -> Body:
    """For rows made of small contiguous matrices that are read by column, as convolution weights are."""
    order = [row * width + column for column in range(width) for row in range(height)]

    def copy_matrices(_: Geometry, patch: Patch) -> None:
        copy = _Copy(patch, item_size)
        for row in loop(0, patch.rows):
            for column in loop(0, patch.columns, len(order)):
                matrix = copy.source(copy.row_offsets[row] + copy.column_offsets[column]).load(len(order))
                (copy.target(row) + column).store(matrix.shuffle(order))

    return copy_matrices


def square_side(item_size: int) -> int:
    return 16 if item_size < 4 else 8


@kernel
def square_copier(item_size: int, bounded: bool) -> Body:
    """For a square whose columns are contiguous."""
    side = square_side(item_size)

    def copy_square(view: Geometry, patch: Patch) -> None:
        copy = _Copy(patch, item_size)
        lines = [copy.source(copy.row_offsets[0] + copy.column_offsets[i]).load(side) for i in range(side)]
        if bounded:
            rows = copy.row_coordinates.load(side)
            lines = [where(view.bounds.contain(rows, copy.column_coordinates[i]), x, 0) for i, x in enumerate(lines)]
        for row, line in enumerate(transposed(lines)):
            copy.target(row).store(line)

    return copy_square


def transposed(lines: list[Value]) -> list[Value]:
    """Transpose a square of vectors. Each round interleaves pairs in the way that takes a CPU one instruction."""
    side = len(lines)
    segment = min(16 // lines[0].type.size, side)  # the cheapest shuffles stay within 128 bits
    for size, unit in ((segment, 1), (side // segment, segment)):  # within segments, then of whole segments
        span = size * unit
        halves = [
            [start + (first + i) * unit + other + lane
             for start in range(0, side, span) for i in range(size // 2) for other in (0, side) for lane in range(unit)]
            for first in (0, size // 2)
        ]  # fmt: skip
        for _ in range(size.bit_length() - 1):
            mixed = list(lines)
            for start in range(0, side, span):
                for i in range(span // 2):
                    x, y = lines[start + i], lines[start + i + span // 2]
                    place = start + i // unit * 2 * unit + i % unit
                    mixed[place], mixed[place + unit] = (x.shuffle(half, y) for half in halves)
            lines = mixed
    return lines
