"""Cut a product into tasks that fit the caches and keep every thread busy."""

import math
from typing import NamedTuple

from cubesim.engine.arithmetic import MAX_COLUMNS, PANEL_ROWS, Arithmetic
from cubesim.engine.job import FETCH_MULTIPLE
from cubesim.engine.operands import Decoding
from cubesim.formats.blocks import ceil_div, round_up

_LONGEST_K_BLOCK = 1024
_A_ROW_BYTES = 2048  # a panel of A stays in L1
_B_BLOCK_BYTES = 512 * 1024  # a block of B stays in L2
_MAX_ROWS = 1056
_MOST_UNINTERRUPTED = 1 << 30  # multiply-adds that run without a chance for Ctrl-C
_PACKING_COST = 12  # of an element, in multiply-adds
_LONGEST_STREAM = 4096
_STREAMED_BYTES = 256 * 1024  # of rows of B that are read side by side


class Sizes(NamedTuple):
    batches: int
    rows: int
    columns: int
    k: int
    k_multiple: int  # K can be cut only at these


class Blocks(NamedTuple):
    """A matrix is cut `down` by `across`, as evenly as whole panels allow. The sizes are those of the largest block."""

    down: int
    across: int
    rows: int
    columns: int
    k: int
    panel_rows: int


def _even_split(length: int, parts: int, multiple: int) -> int:
    return round_up(ceil_div(length, parts), multiple)


def choose_blocks(arithmetic: Arithmetic, sizes: Sizes, threads: int) -> Blocks:
    batches, rows, columns, k, k_multiple = sizes
    width, panel_rows = arithmetic.panel_columns, 1 if rows == 1 else PANEL_ROWS
    product_bytes = arithmetic.packed_length(_LONGEST_K_BLOCK) * arithmetic.element.size / _LONGEST_K_BLOCK
    longest = k if arithmetic.is_exact else max(min(int(_A_ROW_BYTES / product_bytes), _LONGEST_K_BLOCK), k_multiple)
    k_block = _even_split(k, ceil_div(k, longest), k_multiple)
    widest = min(max(int(_B_BLOCK_BYTES / (k_block * product_bytes)) // width, 1) * width, MAX_COLUMNS)
    tallest = min(max(_MOST_UNINTERRUPTED // (k_block * widest), PANEL_ROWS), _MAX_ROWS)
    least_down, least_across = ceil_div(rows, tallest), ceil_div(columns, widest)

    def cut(across: int) -> Blocks:
        """With enough blocks down for the tasks to go round the threads evenly, or nearly."""
        down = min(round_up(batches * across * least_down, threads) // (batches * across), ceil_div(rows, PANEL_ROWS))
        height, length = _even_split(rows, down, PANEL_ROWS), _even_split(columns, across, width)
        return Blocks(down, across, height, length, k_block, panel_rows)

    def duration(blocks: Blocks) -> float:
        """When the last thread finishes: its share of the work, and of what uneven blocks leave over."""
        height, length = rows / blocks.down, columns / blocks.across
        mean = height * length + _PACKING_COST * (height + length)
        excess = min(blocks.rows, rows) * min(blocks.columns, columns) - height * length
        return ceil_div(batches * blocks.down * blocks.across, threads) * mean + excess

    most_across = min(least_across + threads, ceil_div(columns, width))
    return min(map(cut, range(least_across, most_across + 1)), key=duration)


def choose_streaming_blocks(decoding: Decoding, sizes: Sizes, k_stride: int, threads: int) -> Blocks:
    """Blocks that read B in long runs: all of K where it is contiguous, or else a few stored rows at a time."""
    batches, rows, columns, k, k_multiple = sizes
    width, passes = decoding.arithmetic.panel_columns, ceil_div(rows, PANEL_ROWS)
    panel_rows = 1 if rows == 1 else _even_split(rows, passes, 2)
    longest = _LONGEST_STREAM if decoding.k_major else min(_STREAMED_BYTES // max(abs(k_stride), 1), _LONGEST_K_BLOCK)
    k_block = _even_split(k, ceil_div(k, max(longest, 1)), math.lcm(k_multiple, FETCH_MULTIPLE))
    across = ceil_div(columns, MAX_COLUMNS)
    if passes > 1:  # the second reads from the cache
        across = max(across, ceil_div(columns * k_block * decoding.format.dtype.itemsize, _B_BLOCK_BYTES))
    across = min(round_up(batches * across, threads) // batches, ceil_div(columns, width))
    length = _even_split(columns, across, width)
    return Blocks(1, across, passes * panel_rows, length, k_block, panel_rows)
