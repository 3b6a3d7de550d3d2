"""Copy a block of a view, bits unchanged, into a dense buffer. This is where im2col happens.

numba finds the runs that lie together in memory, and the generated `copiers` move them.
"""

from dataclasses import dataclass
from enum import IntEnum, auto

import numpy as np

from cubesim.engine import copiers
from cubesim.engine.addressing import TABLE_LENGTH, TABLE_WORDS, Block, Rows, fill_table, locate
from cubesim.engine.copiers import Patch
from cubesim.engine.views import Geometry, View, size_of
from cubesim.jit.integers import round_up
from cubesim.jit.loops import address_of, call, clear_bytes, copy_bytes, numba_kernel, pointer, stack
from cubesim.jit.records import ABSENT

ROWS_AT_ONCE = 64
_SHORTEST_RUN = 4
_LARGEST_MATRIX = 256
_FEWEST_MATRIX_ROWS = 32  # below this, a copier for the shape is not worth compiling


class Layout(IntEnum):
    """How a view lies in memory. It decides only how fast a fetch is."""

    DENSE = auto()  # each row is contiguous
    RUNS = auto()  # rows are made of runs, with a step of 0, 1 or 2 elements
    MATRICES = auto()  # rows are made of small contiguous matrices read by column, as convolution weights are
    ACROSS = auto()  # columns are made of contiguous runs
    SCATTERED = auto()


def layout_of(view: View) -> Layout:
    size, along, down = view.item_size, view.columns[-1], view.rows[-1]
    if len(view.columns) == 1 and view.bounds is None and along.stride in (0, size):
        return Layout.DENSE if along.stride else Layout.RUNS
    if len(view.columns) > 1 and view.bounds is None and size_of(view.rows) >= _FEWEST_MATRIX_ROWS:
        taps = view.columns[-2]
        if (taps.stride, along.stride) == (size, taps.extent * size) and taps.extent * along.extent <= _LARGEST_MATRIX:
            return Layout.MATRICES
    if along.stride in (size, 2 * size) and along.extent >= _SHORTEST_RUN:
        return Layout.RUNS
    if down.stride == size and min(down.extent, size_of(view.columns)) >= copiers.square_side(size):
        return Layout.ACROSS
    return Layout.SCATTERED


def preferred_multiple(view: View) -> int:
    """Blocks are fetched fastest if they start at multiples of this many columns."""
    return size_of(view.columns[-2:]) if layout_of(view) is Layout.MATRICES else 1


@dataclass(frozen=True)
class Source:
    """A view, and how to fetch from it."""

    geometry: Geometry
    fetch: int  # the address of `fetch`, so that it is compiled once
    layout: int
    copier: int
    unit: int  # the columns that the copier takes at once
    element_copier: int
    row_stride: int  # where dense rows are evenly spaced and so can be read in place, or else 0


def source(view: View | None) -> Source:
    if view is None:
        return ABSENT
    layout, size, bounded = layout_of(view), view.item_size, view.bounds is not None
    if layout is Layout.DENSE:
        return Source(
            view.geometry(), fetch.address, layout, 0, 1, 0, view.rows[0].stride if len(view.rows) == 1 else 0
        )
    copier = element_copier = copiers.element_copier(size, bounded)
    unit = 1
    if layout is Layout.RUNS:
        copier, unit = (
            copiers.run_copier(size, view.columns[-1].stride // size, view.bounds and view.bounds.type),
            copiers.run_lanes(),
        )
    elif layout is Layout.MATRICES:
        copier = copiers.matrix_copier(size, view.columns[-1].extent, view.columns[-2].extent)
        unit = preferred_multiple(view)
    elif layout is Layout.ACROSS:
        copier, unit = copiers.square_copier(size, bounded), copiers.square_side(size)
    return Source(view.geometry(), fetch.address, layout, copier.address, unit, element_copier.address, 0)


@numba_kernel
def fetch(source: Source, data: int, matrix: int, block: Block, to: Rows) -> None:
    """Copy from the matrix at this address, in an array that starts at `data`.

    What lies beyond the view's size or bounds is zero. Up to a vector past each row may be overwritten.
    """
    view, size = source.geometry, source.geometry.item_size
    columns = max(min(block.columns, view.columns.size - block.column), 0)
    rows = max(min(block.rows, view.rows.size - block.row), 0) if columns else 0
    if source.layout == Layout.DENSE:
        for row in range(rows):
            start = matrix + locate(view.rows, block.row + row).offset + block.column * size
            copy_bytes(to.address + row * to.stride, start, columns * size)
    else:
        row_table, column_table = address_of(stack(TABLE_WORDS, np.int64)), address_of(stack(TABLE_WORDS, np.int64))
        for left in range(0, columns, TABLE_LENGTH):
            width = min(columns - left, TABLE_LENGTH)
            fill_table(column_table, view.columns, block.column + left, width)
            for top in range(0, rows, ROWS_AT_ONCE):
                height = min(rows - top, ROWS_AT_ONCE)
                fill_table(row_table, view.rows, block.row + top, height)
                corner = Rows(to.address + top * to.stride + left * size, to.stride)
                patch = Patch(matrix, row_table, height, column_table, width, corner)
                if source.layout == Layout.RUNS:
                    _copy_runs(source, data, patch, block.column + left)
                elif source.layout == Layout.ACROSS:
                    _copy_squares(source, data, patch)
                else:
                    _copy_matrices(source, patch, block.column + left)
    for row in range(0 if columns < block.columns else rows, block.rows):
        filled = columns if row < rows else 0
        clear_bytes(to.address + row * to.stride + filled * size, (block.columns - filled) * size)


def _copy_runs(source: Source, data: int, patch: Patch, first_column: int) -> None:
    """In ascending order, so that each run overwrites what the one before wrote past its end."""
    view, axis = source.geometry, source.geometry.columns.axes[0]
    row_offsets, column_offsets = pointer(patch.row_table, np.int64), pointer(patch.column_table, np.int64)
    lowest = highest = row_offsets[0]
    for row in range(patch.rows):
        lowest, highest = min(lowest, row_offsets[row]), max(highest, row_offsets[row])
    first, last = 0, axis.extent - first_column % axis.extent
    while first < patch.columns:
        # Under "same" padding, each row of an image goes on where the one before it ended.
        while last < patch.columns and column_offsets[last] == column_offsets[last - 1] + axis.stride:
            last += axis.extent
        count = min(last, patch.columns) - first
        # The copier reads padding too, so near an end of the array it must be kept from leaving it.
        start = patch.matrix + column_offsets[first] - data
        least, most = view.low - start, view.high - start - round_up(count, source.unit) * axis.stride
        if least <= lowest and highest <= most:
            call(source.copier, view, _part(patch, view, Block(0, patch.rows, first, count)))
        else:
            for row in range(patch.rows):
                copier = source.copier if least <= row_offsets[row] <= most else source.element_copier
                call(copier, view, _part(patch, view, Block(row, 1, first, count)))
        first, last = last, last + axis.extent


def _copy_squares(source: Source, data: int, patch: Patch) -> None:
    view, side = source.geometry, source.unit
    row_offsets, column_offsets = pointer(patch.row_table, np.int64), pointer(patch.column_table, np.int64)
    lowest = highest = column_offsets[0]
    for column in range(patch.columns):
        lowest, highest = min(lowest, column_offsets[column]), max(highest, column_offsets[column])
    for row in range(0, patch.rows, side):
        height, start = min(patch.rows - row, side), patch.matrix + row_offsets[row] - data
        whole = height == side and view.low <= start + lowest and start + highest + side * view.item_size <= view.high
        for i in range(1, height):
            whole = whole and row_offsets[row + i] == row_offsets[row] + i * view.item_size
        done = patch.columns // side * side if whole else 0
        for column in range(0, done, side):
            call(source.copier, view, _part(patch, view, Block(row, side, column, side)))
        call(source.element_copier, view, _part(patch, view, Block(row, height, done, patch.columns - done)))


def _copy_matrices(source: Source, patch: Patch, first_column: int) -> None:
    """Single elements count as matrices of one."""
    first = min(-first_column % source.unit, patch.columns)
    last = first + (patch.columns - first) // source.unit * source.unit
    for copier, start, stop in (
        (source.element_copier, 0, first),
        (source.copier, first, last),
        (source.element_copier, last, patch.columns),
    ):
        if start < stop:
            call(copier, source.geometry, _part(patch, source.geometry, Block(0, patch.rows, start, stop - start)))


def _part(patch: Patch, view: Geometry, block: Block) -> Patch:
    to = Rows(patch.to.address + block.row * patch.to.stride + block.column * view.item_size, patch.to.stride)
    row_table, column_table = patch.row_table + 8 * block.row, patch.column_table + 8 * block.column
    return Patch(patch.matrix, row_table, block.rows, column_table, block.columns, to)
