"""The one blocked loop nest, in numba.

A task is one block of one output matrix. For each K block it packs a block of B, which stays in the L2 cache, and runs
small panels of A along it. With very few rows of A, it streams B's codes instead of packing them. Tasks share nothing
and none splits K, so no block size or thread count can change a bit.
"""

from typing import NamedTuple

from cubesim.engine.addressing import Block, Rows, locate, matrix_offset
from cubesim.engine.arithmetic import ACCUMULATOR_STRIDE, MX_BLOCK
from cubesim.engine.fetch import ROWS_AT_ONCE, Source
from cubesim.engine.job import FETCH_MULTIPLE, Arrays, Job
from cubesim.engine.micro_kernel import Panel
from cubesim.engine.proof import run_panel, start_rounding, stop_rounding, stream_panel
from cubesim.engine.ranges import SAFE_K
from cubesim.engine.store import store
from cubesim.jit.integers import ceil_div, round_up
from cubesim.jit.loops import call, clear_bytes, copy_bytes, numba_kernel


class _Task(NamedTuple):
    scratch: int
    data: Arrays
    matrices: Arrays  # where the task's own matrices start
    block: Block
    direct: int  # the address of its block of the output, if micro-kernels can write there, or else 0


class _KBlock(NamedTuple):
    first: int
    length: int


@numba_kernel
def nest(piece: int, scratch: int, job: Job, piece_tasks: int, first_k: int, last_k: int, data: Arrays) -> None:
    """Run a piece's tasks over a range of K. One task's K may be taken in several calls with the same scratch."""
    grid = job.grid
    clear_bytes(scratch + job.scratch.initial, grid.panel_rows * _accumulator_stride(job))
    for index in range(piece * piece_tasks, min((piece + 1) * piece_tasks, grid.tasks)):
        task = _task(job, scratch, data, index)
        # Until a task meets an extreme value, its accumulators cannot be extreme either and need no check.
        met_extreme = first_k > 0
        for k in range(first_k, last_k, grid.k_block):
            ks = _KBlock(k, min(last_k - k, grid.k_block))
            b_extreme = 0 if job.kernels.streaming else _pack_b(job, task, ks, task.block.column, task.block.columns)
            for slab in range(0, task.block.rows, grid.slab_rows):
                slab_rows = min(task.block.rows - slab, grid.slab_rows)
                codes, scales = _fetch_a(job, task, ks, slab, round_up(slab_rows, grid.panel_rows))
                for row in range(0, slab_rows, grid.panel_rows):
                    a_codes = Rows(codes.address + row * codes.stride, codes.stride)
                    a_scales = Rows(scales.address + row * scales.stride, scales.stride)
                    a_panel = Rows(scratch + job.scratch.a_panel, job.a.packed_stride)
                    extreme = b_extreme | call(job.a.packer, a_codes, a_scales, grid.panel_rows, ks.length, a_panel)
                    rows = min(slab_rows - row, grid.panel_rows)
                    met_extreme |= _run_rows(job, task, ks, slab + row, rows, extreme, met_extreme)


def _task(job: Job, scratch: int, data: Arrays, index: int) -> _Task:
    grid, out = job.grid, job.output.destination.geometry
    batch, row, rows, column, columns = index, 0, grid.rows, 0, grid.columns
    if grid.down * grid.across > 1:  # spares batches of small matrices the divisions
        batch = index // (grid.down * grid.across)
        row, rows = _share(grid.rows, grid.panel_rows, grid.down, index % grid.down)
        column, columns = _share(grid.columns, job.kernels.panel_columns, grid.across, index // grid.down % grid.across)
    matrices = Arrays(
        data.a + matrix_offset(job.a.codes.geometry, batch),
        data.b + matrix_offset(job.b.codes.geometry, batch),
        data.c + matrix_offset(job.output.start.geometry, batch),
        data.out + matrix_offset(out, batch),
        data.a_scales + matrix_offset(job.a.scales.geometry, batch),
        data.b_scales + matrix_offset(job.b.scales.geometry, batch),
    )
    direct = 0
    if job.output.direct_stride and columns % job.kernels.panel_columns == 0:
        first, last = locate(out.columns, column).offset, locate(out.columns, column + columns - 1).offset
        if last - first == (columns - 1) * out.item_size:
            direct = matrices.out + row * job.output.direct_stride + first
    return _Task(scratch, data, matrices, Block(row, rows, column, columns), direct)


def _share(length: int, unit: int, parts: int, part: int) -> tuple[int, int]:
    """The start and size of one of `parts` nearly equal runs of whole units."""
    units = ceil_div(length, unit)
    start, stop = min(part * units // parts * unit, length), min((part + 1) * units // parts * unit, length)
    return start, stop - start


def _accumulator_stride(job: Job) -> int:
    return ACCUMULATOR_STRIDE * job.output.destination.accumulator_size


def _fetched(source: Source, data: int, matrix: int, block: Block, buffer: Rows) -> Rows:
    """A block as dense rows: in place if it is that already, or else copied to the buffer."""
    view = source.geometry
    inside = block.row + block.rows <= view.rows.size and block.column + block.columns <= view.columns.size
    if source.row_stride and inside:
        return Rows(matrix + block.row * source.row_stride + block.column * view.item_size, source.row_stride)
    call(source.fetch, source, data, matrix, block, buffer)
    return buffer


def _fetch_a(job: Job, task: _Task, ks: _KBlock, row: int, rows: int) -> tuple[Rows, Rows]:
    """The codes and the scale bytes of some of the task's rows."""
    a, top = job.a, task.block.row + row
    codes = Rows(task.scratch + job.scratch.a_codes, a.code_stride)
    scales = Rows(task.scratch + job.scratch.a_scales, a.scale_stride)
    if a.scales.fetch:
        blocks = Block(top, rows, ks.first // MX_BLOCK, ks.length // MX_BLOCK)
        scales = _fetched(a.scales, task.data.a_scales, task.matrices.a_scales, blocks, scales)
    block = Block(top, rows, ks.first, round_up(ks.length, a.k_multiple))
    return _fetched(a.codes, task.data.a, task.matrices.a, block, codes), scales


def _fetch_b(job: Job, task: _Task, ks: _KBlock, column: int, columns: int) -> Rows:
    """The codes of some columns. Their scale bytes go to the scratch memory."""
    b, columns = job.b, round_up(columns, job.b.column_multiple)
    if b.scales.fetch:
        blocks = Block(ks.first // MX_BLOCK, ks.length // MX_BLOCK, column, columns)
        scales = Rows(task.scratch + job.scratch.b_scales, b.scale_stride)
        call(b.scales.fetch, b.scales, task.data.b_scales, task.matrices.b_scales, blocks, scales)
    block = Block(ks.first, ks.length, column, columns)
    if b.k_major:
        block = Block(column, columns, ks.first, round_up(ks.length, b.k_multiple))
    buffer = Rows(task.scratch + job.scratch.b_codes, b.code_stride)
    return _fetched(b.codes, task.data.b, task.matrices.b, block, buffer)


def _pack_b(job: Job, task: _Task, ks: _KBlock, first_column: int, columns: int) -> int:
    """Pack in parts of a few stored rows, which stay in the cache after their fetch. Returns whether any is extreme."""
    b, extreme, scales = job.b, 0, task.scratch + job.scratch.b_scales
    part_k, part_columns = (ks.length, FETCH_MULTIPLE) if b.k_major else (ROWS_AT_ONCE, columns)
    for k in range(0, ks.length, part_k):
        for column in range(0, columns, part_columns):
            length, width = min(ks.length - k, part_k), min(columns - column, part_columns)
            codes = _fetch_b(job, task, _KBlock(ks.first + k, length), first_column + column, width)
            place = column // job.kernels.panel_columns * b.packed_stride + k // ROWS_AT_ONCE * b.packed_part
            panels = Rows(task.scratch + job.scratch.b_block + place, b.packed_stride)
            extreme |= call(b.packer, codes, scales, length, width, panels)
    return extreme


def _run_rows(job: Job, task: _Task, ks: _KBlock, row: int, rows: int, extreme: int, met_extreme: bool) -> bool:
    """Take the packed panel of A along the task's columns. Returns whether any value was extreme."""
    output, block, stride = job.output, task.block, _accumulator_stride(job)
    kept, updated = task.scratch + job.scratch.kept + row * stride, task.scratch + job.scratch.updated
    fetched_columns = round_up(block.columns, FETCH_MULTIPLE)
    before, doubtful = kept, met_extreme or ks.first + ks.length > SAFE_K
    if ks.first == 0:
        before, doubtful = task.scratch + job.scratch.initial, output.start.fetch != 0
        if doubtful:
            start = Block(block.row + row, job.grid.panel_rows, block.column, fetched_columns)
            call(output.start.fetch, output.start, task.data.c, task.matrices.c, start, Rows(before, stride))
    if doubtful and output.range_check:
        extreme |= call(output.range_check, before, rows, block.columns)

    finished = ks.first + ks.length == job.grid.k
    direct = finished and task.direct != 0 and rows == job.grid.panel_rows
    in_place = not finished and not job.kernels.exact  # a proof needs the accumulators from before
    after = Rows(kept if in_place else updated, stride)
    if direct:
        after = Rows(task.direct + row * output.direct_stride, output.direct_stride)
    a, scales = Rows(task.scratch + job.scratch.a_panel, job.a.packed_stride), task.scratch + job.scratch.b_scales
    storage = task.scratch + job.scratch.storage
    whole_row = Panel(a, Rows(0, 0), scales, before, after, rows, block.columns, ks.length, storage)
    if job.kernels.streaming:
        extreme |= _run_streaming(job, task, ks, whole_row, extreme)
    else:
        _run_packed(job, task, whole_row, extreme)

    if finished and (extreme or not direct):  # only extreme values can give a NaN, whose bits the store settles
        store(output.destination, task.matrices.out, Block(block.row + row, rows, block.column, block.columns), after)
    if not finished and not in_place:
        for i in range(job.grid.panel_rows):
            copy_bytes(kept + i * stride, updated + i * stride, fetched_columns * output.destination.accumulator_size)
    return extreme != 0


def _run_packed(job: Job, task: _Task, row: Panel, extreme: int) -> None:
    """Run each packed panel of B."""
    width = job.kernels.panel_columns
    start_rounding(job.kernels, extreme)
    for index in range(ceil_div(row.columns, width)):
        b = Rows(task.scratch + job.scratch.b_block + index * job.b.packed_stride, 0)
        run_panel(job.kernels, _some_columns(job, row, b, index * width, width), extreme)
    stop_rounding(job.kernels)


def _run_streaming(job: Job, task: _Task, ks: _KBlock, row: Panel, extreme: int) -> int:
    """Stream a few columns of B at a time, and pack only those in doubt. Returns whether any was extreme."""
    found = 0
    start_rounding(job.kernels, extreme)
    for first in range(0, row.columns, FETCH_MULTIPLE):
        column, columns = task.block.column + first, min(row.columns - first, FETCH_MULTIPLE)
        panel = _some_columns(job, row, _fetch_b(job, task, ks, column, columns), first, columns)
        if extreme or not stream_panel(job.kernels, panel):
            stop_rounding(job.kernels)
            b_extreme = _pack_b(job, task, ks, column, columns)
            _run_packed(job, task, panel, extreme | b_extreme)
            found |= b_extreme
            start_rounding(job.kernels, extreme)
    stop_rounding(job.kernels)
    return found


def _some_columns(job: Job, row: Panel, b: Rows, first: int, most: int) -> Panel:
    offset, columns = first * job.output.destination.accumulator_size, min(row.columns - first, most)
    after = Rows(row.after.address + offset, row.after.stride)
    return Panel(row.a, b, row.b_scales, row.before + offset, after, row.rows, columns, row.k, row.storage)
