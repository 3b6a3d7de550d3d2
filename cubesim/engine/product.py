"""A batch of matrix products, ready to run: `out = store(c + a @ b)` under an `Arithmetic`."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cubesim.engine.arithmetic import MX_BLOCK, Arithmetic
from cubesim.engine.blocking import Sizes
from cubesim.engine.job import Grid
from cubesim.engine.layout import Factor, Problem, lay_out
from cubesim.engine.nest import nest
from cubesim.engine.store import Storing
from cubesim.engine.views import View, size_of
from cubesim.errors import invalid
from cubesim.formats.blocks import blocks, ceil_div, round_up
from cubesim.formats.rounding import Conversion
from cubesim.hardware.accumulation import Window
from cubesim.jit.records import pack
from cubesim.jit.spin_pool import spread
from cubesim.jit.target import target
from cubesim.jit.threads import SCRATCH_BYTES, abandoned, for_each, scratch, thread_count

MAX_K = 1 << 32
MAX_EXACT_K = 1 << 21  # all of K is packed at once
MAX_PRODUCTS = 1 << 50

# Work is counted in float64 multiply-adds.
_THREAD_WORK = 1 << 20  # less is not worth a thread
_PIECE_WORK = 1 << 29  # short enough for Ctrl-C, even on the exact path
_PIECES_PER_THREAD = 8


class _Prepared(NamedTuple):
    job: np.ndarray  # packed
    grid: Grid
    scratch_bytes: int


class Product:
    """Holds everything but the data. `c`, if there is one, must have the accumulator's type."""

    def __init__(
        self,
        arithmetic: Arithmetic,
        a: Factor,
        b: Factor,
        c: View | None,
        out: View,
        output_steps: tuple[Conversion, ...] = (),
        positive_zero: bool = False,
    ) -> None:
        # Vectors run along the columns, so a product with very few is taken the other way round.
        self._swapped = size_of(out.columns) < min(size_of(out.rows), arithmetic.lanes // 2)
        if self._swapped:
            a, b, c, out = b.transposed(), a.transposed(), c and c.transposed(), out.transposed()
            arithmetic = arithmetic.swapped()
        gpu_nan = isinstance(arithmetic.model, Window)
        storing = Storing(arithmetic.accumulator_format, output_steps, out.format, gpu_nan, positive_zero)

        batches, rows, columns = (size_of(axes) for axes in (out.batch, out.rows, out.columns))
        k = size_of(a.scales.columns) * MX_BLOCK if a.scales else size_of(a.view.columns)
        if k > (MAX_EXACT_K if arithmetic.is_exact else MAX_K):
            raise invalid(f"each output sums {k} products; the limit is 2^32, or 2^21 with accumulation='exact'")
        if (products := batches * rows * columns * k) > MAX_PRODUCTS:
            raise invalid(f"this call needs {products:.2g} multiplications; the limit is 2^50")
        k_multiple = math.lcm(arithmetic.group or 1, MX_BLOCK if a.scales else 1)
        if arithmetic.integer:
            k_multiple = math.lcm(k_multiple, target().vector_bytes)
        sizes = Sizes(batches, rows, columns, round_up(max(k, 1), k_multiple), k_multiple)
        self._problem = Problem(arithmetic, a, b, c, out, storing, sizes)
        # Packing an element costs about as much as eight multiply-adds, and storing one as sixteen.
        cost = (rows + 8) * (columns + 8) * sizes.k + 16 * rows * columns
        self._work = batches * cost // arithmetic.products_per_element if rows and columns else 0
        self._prepared = lru_cache(maxsize=4)(self._prepare)

    def run(
        self,
        a: np.ndarray,
        b: np.ndarray,
        c: np.ndarray | None,
        out: np.ndarray,
        scales: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> np.ndarray:
        """Fill `out` and return it. The arrays must have the strides that the views were made for.

        An address may stand for an array.
        """
        if not self._work:
            return out
        a_scales, b_scales = scales or (None, None)
        arrays = (b, a, c, out, b_scales, a_scales) if self._swapped else (a, b, c, out, a_scales, b_scales)
        threads = 1 if self._work < 2 * _THREAD_WORK else min(thread_count(), self._work // _THREAD_WORK)
        job, grid, scratch_bytes = prepared = self._prepared(threads)
        if self._work > _PIECE_WORK or scratch_bytes > SCRATCH_BYTES:
            self._run_interruptibly(prepared, threads, arrays)
        elif threads == 1:
            nest.run(0, scratch(), job, grid.tasks, 0, grid.k, *arrays)
        else:
            piece_tasks = ceil_div(grid.tasks, _PIECES_PER_THREAD * threads)
            spread(nest, ceil_div(grid.tasks, piece_tasks), threads, job, piece_tasks, 0, grid.k, *arrays)
        return out

    def _prepare(self, threads: int) -> _Prepared:
        job, scratch_bytes = lay_out(self._problem, threads)
        return _Prepared(pack(job), job.grid, scratch_bytes)

    def _run_interruptibly(self, prepared: _Prepared, threads: int, arrays: tuple[np.ndarray | None, ...]) -> None:
        """Return to Python after each piece of work, which is several short tasks or some K blocks of a long one."""
        job, grid, scratch_bytes = prepared
        piece_tasks = ceil_div(grid.tasks, max(self._work // _PIECE_WORK, _PIECES_PER_THREAD * threads))
        calls = 1 if piece_tasks > 1 else ceil_div(self._work, grid.tasks * _PIECE_WORK)
        k_ranges, run = blocks(grid.k, round_up(ceil_div(grid.k, calls), grid.k_block)), nest.run

        def run_piece(piece: int) -> None:
            memory = scratch(scratch_bytes)
            for ks in k_ranges:
                if not abandoned():
                    run(piece, memory, job, piece_tasks, ks.start, ks.stop, *arrays)

        for_each(ceil_div(grid.tasks, piece_tasks), run_piece)
