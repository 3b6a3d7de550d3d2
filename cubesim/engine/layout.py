"""Lay a product out for the nest: choose its kernels, and divide the scratch memory."""

import math
from itertools import accumulate
from typing import NamedTuple

from cubesim.engine.arithmetic import ACCUMULATOR_STRIDE, MX_BLOCK, PANEL_ROWS, Arithmetic
from cubesim.engine.blocking import Blocks, Sizes, choose_blocks, choose_streaming_blocks
from cubesim.engine.fetch import ROWS_AT_ONCE, Layout, layout_of, preferred_multiple, source
from cubesim.engine.job import FETCH_MULTIPLE, Grid, Job, Operand, Output, Scratch
from cubesim.engine.micro_kernel import can_stream, micro_kernel, streaming_kernel
from cubesim.engine.operands import CACHE_LINE, SCALE_STRIDE, Decoding
from cubesim.engine.packing import a_packer, b_packer
from cubesim.engine.proof import Kernels, is_monotonic, worth_of_quick_kernel
from cubesim.engine.ranges import accumulator_check
from cubesim.engine.register_block import Grade
from cubesim.engine.store import Storing, destination
from cubesim.engine.views import View, size_of
from cubesim.formats.blocks import ceil_div, round_up
from cubesim.formats.catalog import Format
from cubesim.formats.rounding import Conversion
from cubesim.hardware.accumulation import Window
from cubesim.jit.target import target
from cubesim.jit.values import F32

_SLAB_ROWS = 8 * PANEL_ROWS
_MOST_STREAMING_ROWS = 2 * PANEL_ROWS
_FEWEST_STREAMED = 1 << 13  # elements of B; less is not worth compiling a kernel for
_FEWEST_FOR_SHORT_PANELS = 1 << 17  # the same for a kernel of fewer rows
_SHORTEST_K_MAJOR = 16


class Factor(NamedTuple):
    """An operand, the roundings that it goes through, and its MX scales: one per `MX_BLOCK` of K."""

    view: View
    steps: tuple[Conversion, ...] = ()
    scales: View | None = None
    format: Format | None = None  # by default the view's

    def transposed(self) -> "Factor":
        return self._replace(view=self.view.transposed(), scales=self.scales and self.scales.transposed())

    def decoding(self, arithmetic: Arithmetic, k_major: bool = False) -> Decoding:
        return Decoding(arithmetic, self.format or self.view.format, self.steps, bool(self.scales), k_major)


class Problem(NamedTuple):
    arithmetic: Arithmetic
    a: Factor
    b: Factor
    c: View | None
    out: View
    storing: Storing
    sizes: Sizes


def lay_out(problem: Problem, threads: int) -> tuple[Job, int]:
    """The job, and the bytes of scratch memory that it needs."""
    arithmetic, a, b, c, out, storing, sizes = problem
    decoding = b.decoding(arithmetic, _is_k_major(b.view) and not arithmetic.is_exact)
    few_rows = sizes.rows <= _MOST_STREAMING_ROWS and sizes.columns * sizes.k >= _FEWEST_STREAMED
    streams = few_rows and can_stream(decoding, sizes.k)
    sizes = sizes._replace(k_multiple=math.lcm(sizes.k_multiple, preferred_multiple(a.view)))
    if streams:
        blocks = choose_streaming_blocks(decoding, sizes, b.view.rows[-1].stride, threads)
    else:
        blocks = choose_blocks(arithmetic, sizes, threads)
    grid = Grid(
        tasks=sizes.batches * blocks.down * blocks.across,
        rows=sizes.rows,
        columns=sizes.columns,
        k=sizes.k,
        down=blocks.down,
        across=blocks.across,
        k_block=blocks.k,
        slab_rows=blocks.panel_rows if blocks.k > 4096 or streams else _SLAB_ROWS,
        panel_rows=blocks.panel_rows,
    )
    left, right = _a_operand(a, arithmetic, blocks), _b_operand(b, decoding, blocks, streams)
    output = Output(
        start=source(c),
        destination=destination(out, storing),
        range_check=accumulator_check(arithmetic).address if arithmetic.model else 0,
        direct_stride=out.rows[0].stride if _holds_accumulators(out, storing) else 0,
    )
    kernels = _kernels(arithmetic, blocks.panel_rows, sizes, decoding if streams else None)

    accumulator_row = ACCUMULATOR_STRIDE * arithmetic.accumulator.size
    packed_columns = FETCH_MULTIPLE if streams else blocks.columns
    fetched_k = blocks.k if streams or decoding.k_major else ROWS_AT_ONCE
    parts = Scratch(
        a_codes=grid.slab_rows * left.code_stride,
        b_codes=(FETCH_MULTIPLE if decoding.k_major else max(fetched_k, ROWS_AT_ONCE)) * right.code_stride,
        a_scales=grid.slab_rows * left.scale_stride,
        b_scales=ceil_div(fetched_k, MX_BLOCK) * right.scale_stride if b.scales else 0,
        a_panel=grid.panel_rows * left.packed_stride,
        b_block=packed_columns // arithmetic.panel_columns * right.packed_stride,
        initial=PANEL_ROWS * accumulator_row,
        updated=PANEL_ROWS * accumulator_row,
        kept=blocks.rows * accumulator_row if blocks.k < sizes.k else 0,
        storage=((arithmetic.group or blocks.k) + 1) * target().vector_bytes,
    )
    *offsets, total = accumulate((round_up(size, CACHE_LINE) for size in vars(parts).values()), initial=0)
    return Job(grid, left, right, output, kernels, Scratch(*offsets)), total


def _is_k_major(b: View) -> bool:
    """Whether B is better read as its transpose."""
    if b.item_size > 4 or min(size_of(b.rows), 2 * size_of(b.columns)) < _SHORTEST_K_MAJOR:
        return False
    return layout_of(b) >= Layout.ACROSS > layout_of(b.transposed())


# In each fetched or packed row, spare cache lines take overrunning vectors and spread the rows over the cache's sets.
def _a_operand(a: Factor, arithmetic: Arithmetic, blocks: Blocks) -> Operand:
    k = round_up(blocks.k, FETCH_MULTIPLE)
    return Operand(
        codes=source(a.view),
        scales=source(a.scales),
        packer=a_packer(a.decoding(arithmetic)).address,
        k_major=False,
        k_multiple=target().vector_bytes // 4,
        code_stride=k * a.view.item_size + 2 * CACHE_LINE,
        scale_stride=k // MX_BLOCK + CACHE_LINE,
        packed_stride=arithmetic.packed_length(k) * arithmetic.element.size + CACHE_LINE,
    )


def _b_operand(b: Factor, decoding: Decoding, blocks: Blocks, streams: bool) -> Operand:
    arithmetic, size = decoding.arithmetic, b.view.item_size
    columns = FETCH_MULTIPLE if streams else blocks.columns
    width, one_vector = arithmetic.panel_columns, target().vector_bytes // 4
    if size_of(b.view.columns) <= one_vector and size_of(b.view.batch) > 1 and not streams:
        width = one_vector
    row_bytes = arithmetic.panel_columns * arithmetic.element.size
    return Operand(
        codes=source(b.view.transposed() if decoding.k_major else b.view),
        scales=source(b.scales),
        packer=b_packer(decoding, width).address,
        k_major=decoding.k_major,
        k_multiple=CACHE_LINE // size,
        code_stride=round_up(blocks.k if decoding.k_major else columns, FETCH_MULTIPLE) * size + 2 * CACHE_LINE,
        scale_stride=SCALE_STRIDE,
        packed_stride=arithmetic.packed_length(round_up(blocks.k, 4)) * row_bytes,
        packed_part=arithmetic.packed_length(ROWS_AT_ONCE) * row_bytes,
        column_multiple=width,
    )


def _holds_accumulators(out: View, storing: Storing) -> bool:
    unchanged = storing.format == storing.accumulator and not storing.steps and not storing.positive_zero
    ascending = all(axis.stride > 0 for axis in out.columns) and out.columns[-1].stride == out.item_size
    return unchanged and len(out.rows) == 1 and ascending and len(out.columns) <= 2


def _kernels(arithmetic: Arithmetic, rows: int, sizes: Sizes, streamed: Decoding | None) -> Kernels:
    width, lanes = arithmetic.panel_columns, arithmetic.lanes
    vectors, last_vectors = ceil_div(min(sizes.columns, width), lanes), ceil_div(sizes.columns % width or width, lanes)
    last_rows = rows
    if sizes.batches * sizes.columns * sizes.k >= _FEWEST_FOR_SHORT_PANELS and not streamed:
        last_rows = min(round_up(sizes.rows % rows or rows, 2), rows)
    shapes = [(rows, vectors), (rows, last_vectors), (last_rows, vectors)]
    if isinstance(arithmetic.model, Window):  # it needs several registers for each accumulator
        shapes = [(min(rows, 3), width // lanes // (2 if width > 2 * lanes else 1))] * 3
    quick, ragged, short = (micro_kernel(arithmetic, Grade.QUICK, *shape).address for shape in shapes)
    return Kernels(
        quick=quick,
        ragged=ragged,
        short=short,
        general=micro_kernel(arithmetic, Grade.GENERAL, rows, 1).address if arithmetic.model else 0,
        exact=micro_kernel(arithmetic, Grade.EXACT, 1, 1).address if arithmetic.accumulator == F32 else 0,
        streaming=streaming_kernel(streamed, rows).address if streamed else 0,
        worth=worth_of_quick_kernel(arithmetic),
        monotonic=is_monotonic(arithmetic),
        panel_rows=rows,
        panel_columns=width,
        vector_columns=target().vector_bytes // 4,
        element_size=arithmetic.element.size,
    )
