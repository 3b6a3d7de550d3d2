"""A batch of matrix products, ready to run: `out = store(c + a @ b)` under an `Arithmetic`."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cubesim.engine.arithmetic import ACCUMULATOR_STRIDE, PANEL_ROWS, Arithmetic
from cubesim.engine.blocking import Blocks, choose_blocks, up
from cubesim.engine.fetch import MAX_ROWS, fetcher, preferred_multiple
from cubesim.engine.nest import FETCH_MULTIPLE, Job, nest_kernel
from cubesim.engine.packing import MX_BLOCK, Packing, a_packer, b_packer
from cubesim.engine.proof import row_kernel
from cubesim.engine.store import Storing, store_kernel
from cubesim.engine.tiles import Grade, tile_kernel
from cubesim.engine.views import VIEW_WORDS, View, size_of
from cubesim.errors import invalid
from cubesim.formats.catalog import Format
from cubesim.formats.rounding import Conversion
from cubesim.hardware.accumulation import Window
from cubesim.jit.spin_pool import spread
from cubesim.jit.target import target
from cubesim.jit.threads import SCRATCH_BYTES, abandoned, for_each, scratch, thread_count
from cubesim.jit.values import F32

MAX_DEPTH = 1 << 32
MAX_EXACT_DEPTH = 1 << 21  # all of K is packed at once
MAX_PRODUCTS = 1 << 50

_SLAB_ROWS = 8 * PANEL_ROWS
_CACHE_LINE = 64
# Work is counted in float64 multiply-adds.
_THREAD_WORK = 1 << 20  # less is not worth a thread
_PIECE_WORK = 1 << 29  # short enough for Ctrl-C, even on the exact path
_PIECES_PER_THREAD = 8


class Factor(NamedTuple):
    """An operand, the roundings that it goes through, and its MX scales: one per `MX_BLOCK` of K."""

    view: View
    steps: tuple[Conversion, ...] = ()
    scales: View | None = None
    format: Format | None = None  # by default the view's

    def transposed(self) -> "Factor":
        return self._replace(view=self.view.transposed(), scales=self.scales and self.scales.transposed())

    def packing(self, arithmetic: Arithmetic) -> Packing:
        return Packing(arithmetic, self.format or self.view.format, self.steps, bool(self.scales))


@dataclass(frozen=True)
class _Layout:
    words: np.ndarray
    address: int
    blocks: Blocks
    tasks: int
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
        self._arithmetic, self._a, self._b, self._c, self._out = arithmetic, a, b, c, out
        gpu_nan = isinstance(arithmetic.model, Window)
        self._storing = Storing(arithmetic.accumulator_format, output_steps, out.format, gpu_nan, positive_zero)

        self._batches, self._rows, self._columns = (size_of(digits) for digits in (out.batch, out.rows, out.columns))
        self._depth_multiple = math.lcm(arithmetic.group or 1, MX_BLOCK if a.scales else 1)
        if arithmetic.integer:
            self._depth_multiple = math.lcm(self._depth_multiple, target().vector_bytes)
        depth = size_of(a.scales.columns) * MX_BLOCK if a.scales else size_of(a.view.columns)
        self._depth = up(max(depth, 1), self._depth_multiple)
        self._check_size(depth)
        # Packing an element costs about as much as eight multiply-adds, and storing one as sixteen.
        cost = (self._rows + 8) * (self._columns + 8) * self._depth + 16 * self._rows * self._columns
        self._work = self._batches * cost // (4 if arithmetic.integer else 1)
        self._layout = lru_cache(maxsize=4)(self._lay_out)

    def _check_size(self, depth: int) -> None:
        if depth > (MAX_EXACT_DEPTH if self._arithmetic.is_exact else MAX_DEPTH):
            raise invalid(f"each output sums {depth} products; the limit is 2^32, or 2^21 with accumulation='exact'")
        if (products := self._batches * self._rows * self._columns * depth) > MAX_PRODUCTS:
            raise invalid(f"this call needs {products:.2g} multiplications; the limit is 2^50")

    def run(
        self,
        a: np.ndarray,
        b: np.ndarray,
        c: np.ndarray | None,
        out: np.ndarray,
        scales: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> np.ndarray:
        """Fill `out` and return it. The arrays must have the strides that the views were made for."""
        if not out.size:
            return out
        order = -1 if self._swapped else 1
        addresses = (
            *(a.ctypes.data, b.ctypes.data)[::order],
            0 if c is None else c.ctypes.data,
            out.ctypes.data,
            *((0, 0) if scales is None else (scales[0].ctypes.data, scales[1].ctypes.data)[::order]),
        )
        threads = 1 if self._work < 2 * _THREAD_WORK else min(thread_count(), self._work // _THREAD_WORK)
        layout, nest = self._layout(threads), nest_kernel()
        if self._work > _PIECE_WORK or layout.scratch_bytes > SCRATCH_BYTES:
            self._run_interruptibly(layout, threads, addresses)
        elif threads == 1:
            memory = scratch()
            nest.run(0, memory, layout.address, layout.tasks, 0, self._depth, *addresses)
        else:
            piece_tasks = -(-layout.tasks // (_PIECES_PER_THREAD * threads))
            arguments = (layout.address, piece_tasks, 0, self._depth, *addresses)
            spread(nest, -(-layout.tasks // piece_tasks), threads, *arguments)
        return out

    def _run_interruptibly(self, layout: _Layout, threads: int, addresses: tuple[int, ...]) -> None:
        """Return to Python after each piece of work, which is several short tasks or a stretch of a long one."""
        piece_tasks = -(-layout.tasks // max(self._work // _PIECE_WORK, _PIECES_PER_THREAD * threads))
        stretches = 1 if piece_tasks > 1 else -(-self._work // (layout.tasks * _PIECE_WORK))
        stretch, run = up(-(-self._depth // stretches), layout.blocks.depth), nest_kernel().run

        def run_piece(piece: int) -> None:
            memory = scratch(layout.scratch_bytes)
            for k in range(0, self._depth, stretch):
                if not abandoned():
                    run(piece, memory, layout.address, piece_tasks, k, min(k + stretch, self._depth), *addresses)

        for_each(-(-layout.tasks // piece_tasks), run_piece)

    def _lay_out(self, threads: int) -> _Layout:
        arithmetic, a, b = self._arithmetic, self._a, self._b
        multiple = math.lcm(self._depth_multiple, preferred_multiple(a.view))
        blocks = choose_blocks(arithmetic, self._batches, self._rows, self._columns, self._depth, multiple, threads)
        tile_rows = 1 if self._rows == 1 else PANEL_ROWS
        slab_rows = tile_rows if blocks.depth > 4096 else _SLAB_ROWS
        width, element_size = arithmetic.panel_columns, arithmetic.element.size
        product_bytes = element_size // arithmetic.products_per_element
        fetched_depth, fetched_columns = up(blocks.depth, FETCH_MULTIPLE), up(blocks.columns, FETCH_MULTIPLE)
        # A spare cache line per row takes overrunning vectors, and spreads rows over the cache's sets.
        strides = {
            "a_stride": a.view.rows[-1].stride,
            "b_stride": b.view.rows[-1].stride,
            "out_stride": self._out.rows[0].stride if self._writes_accumulators() else 0,
            "a_code_bytes": fetched_depth * a.view.item_size + 2 * _CACHE_LINE,
            "b_code_bytes": fetched_columns * b.view.item_size + 2 * _CACHE_LINE,
            "scale_bytes": max(fetched_columns, fetched_depth // MX_BLOCK) + _CACHE_LINE,
            "a_row_bytes": fetched_depth * product_bytes + _CACHE_LINE,
            "b_k_bytes": MAX_ROWS * width * product_bytes,
            "b_panel_bytes": blocks.depth * width * product_bytes,
        }
        accumulator_row = ACCUMULATOR_STRIDE * arithmetic.accumulator.size
        sizes = {
            "a_codes": slab_rows * strides["a_code_bytes"],
            "b_codes": MAX_ROWS * strides["b_code_bytes"],
            "scale_codes": max(slab_rows, 2) * strides["scale_bytes"],
            "a_panel": tile_rows * strides["a_row_bytes"],
            "b_block": blocks.columns // width * strides["b_panel_bytes"],
            "initial": PANEL_ROWS * accumulator_row,
            "updated": PANEL_ROWS * accumulator_row,
            "accumulators": blocks.rows * accumulator_row if blocks.depth < self._depth else 0,
            "storage": ((arithmetic.group or blocks.depth) + 1) * target().vector_bytes,
        }
        offsets, scratch_bytes = {}, 0
        for name, size in sizes.items():
            offsets[name], scratch_bytes = scratch_bytes, scratch_bytes + up(size, _CACHE_LINE)

        views = {"a": a.view, "b": b.view, "c": self._c, "out": self._out, "a_scales": a.scales, "b_scales": b.scales}
        movers = {
            name: fetcher(view, may_lend=name in ("a", "b")).address if view and name != "out" else 0
            for name, view in views.items()
        }
        job = Job(
            **dict(zip(Job._fields, self._tiles(tile_rows), strict=False)),
            run_row=row_kernel(arithmetic).address,
            pack_a=a_packer(a.packing(arithmetic)).address,
            pack_b=b_packer(b.packing(arithmetic)).address,
            **movers | {"out": store_kernel(self._storing).address},
            tasks=self._batches * blocks.down * blocks.across,
            rows=self._rows,
            columns=self._columns,
            depth=self._depth,
            down=blocks.down,
            across=blocks.across,
            block_depth=blocks.depth,
            slab_rows=slab_rows,
            tile_rows=tile_rows,
            panel_columns=width,
            accumulator_size=arithmetic.accumulator.size,
            **strides,
            **offsets,
        )
        words = list(job)
        for view in views.values():
            words += view.words() if view else [0] * VIEW_WORDS
        packed = np.array(words, np.int64)
        return _Layout(packed, packed.ctypes.data, blocks, job.tasks, scratch_bytes)

    def _writes_accumulators(self) -> bool:
        out, storing = self._out, self._storing
        unchanged = storing.format == storing.accumulator and not storing.steps and not storing.positive_zero
        ascending = all(digit.stride > 0 for digit in out.columns) and out.columns[-1].stride == out.item_size
        return unchanged and len(out.rows) == 1 and ascending and len(out.columns) <= 2

    def _tiles(self, tile_rows: int) -> list[int]:
        """The quick tile, the quick tile for the last panel, the general tile and the exact one."""
        arithmetic = self._arithmetic
        width, lanes = arithmetic.panel_columns, arithmetic.lanes
        last_vectors = -(-(self._columns % width or width) // lanes)
        shapes = [(tile_rows, last_vectors if self._columns < width else width // lanes), (tile_rows, last_vectors)]
        if isinstance(arithmetic.model, Window):  # it needs several registers for each accumulator
            shapes = [(min(tile_rows, 3), width // lanes // (2 if width > 2 * lanes else 1))] * 2
        tiles = [tile_kernel(arithmetic, Grade.QUICK, *shape) for shape in shapes]
        general = tile_kernel(arithmetic, Grade.GENERAL, tile_rows, 1).address if arithmetic.model else 0
        exact = tile_kernel(arithmetic, Grade.EXACT, 1, 1).address if arithmetic.accumulator == F32 else 0
        return [*(tile.address for tile in tiles), general, exact]
