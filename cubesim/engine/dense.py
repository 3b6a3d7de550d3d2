"""Matrix products of arrays, in one pass over K or by a K schedule."""

from functools import lru_cache
from typing import TypeAlias

import numpy as np

from cubesim.engine.arithmetic import Recipe
from cubesim.engine.packing import MX_BLOCK
from cubesim.engine.product import Factor, Product
from cubesim.engine.schedules import Partial, Region
from cubesim.engine.store import Storing
from cubesim.engine.views import Strided, View, strided
from cubesim.formats.arrays import allocate
from cubesim.formats.blocks import ALL, Chunk, chunks, part
from cubesim.formats.catalog import FLOAT32
from cubesim.jit.elementwise import elementwise
from cubesim.jit.threads import for_each
from cubesim.jit.values import F32, Value

# MX scale bytes of A as [..., m, blocks] and of B as [..., blocks, n].
Scales: TypeAlias = tuple[np.ndarray, np.ndarray]

_LARGEST_PARALLEL_REGION = 1 << 16  # outputs; larger regions spread over threads by themselves


def multiply(
    recipe: Recipe, a: np.ndarray, b: np.ndarray, c: np.ndarray | None, out: np.ndarray, scales: Scales | None = None
) -> np.ndarray:
    """`out = c + a @ b`. Batch axes and `c` broadcast; `c` has the accumulator's type and may be `out` itself."""
    if not out.size:
        return out
    scale_arrays = scales and (strided(scales[0]), strided(scales[1]))
    product = _product(recipe, strided(a), strided(b), None if c is None else strided(c), strided(out), scale_arrays)
    return product.run(a, b, c, out, scales)


@lru_cache(maxsize=512)
def _product(
    recipe: Recipe, a: Strided, b: Strided, c: Strided | None, out: Strided, scales: tuple[Strided, Strided] | None
) -> Product:
    batch = out.shape[:-2]
    # When every matrix of A meets the same B, they are one tall matrix, and B is packed once.
    shared_b = not any(digit.stride for x in (b, *(scales or ())[1:]) for digit in x.digits()[:-2])

    def view(x: Strided, matrix: tuple[int, ...] | None = None, is_b: bool = False) -> View:
        *outer, rows, columns = x.digits(batch + (matrix or x.shape[-2:]))
        if shared_b:
            return View.of(x, [], [rows] if is_b else [*outer, rows], [columns])
        return View.of(x, outer, [rows], [columns])

    return Product(
        recipe.arithmetic,
        Factor(view(a), recipe.a_steps, scales and view(scales[0])),
        Factor(view(b, is_b=True), recipe.b_steps, scales and view(scales[1], is_b=True), recipe.b_format),
        c and view(c, out.shape[-2:]),
        view(out),
        recipe.output_steps,
    )


def multiply_regions(
    recipe: Recipe,
    regions: list[Region],
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray | None,
    out: np.ndarray,
    scales: Scales | None = None,
) -> np.ndarray:
    """`multiply` for floats, with each region of the output taking K in its own order."""
    start = None if c is None else np.broadcast_to(c, out.shape)
    storing = Storing(FLOAT32, recipe.output_steps, recipe.format)

    def accumulate(chunk: Chunk, partial: Partial, initial: np.ndarray | None, into: np.ndarray) -> None:
        of_a, of_b = (*chunk[:-1], ALL), (*chunk[:-2], ALL, chunk[-1])
        left, right = part(a, of_a), part(b, of_b)
        if recipe.arithmetic.is_exact:  # order cannot matter, and a partial's ranges leave no gap
            partial = (range(min(ks.start for ks in partial), max(ks.stop for ks in partial)),)
        for ks in partial:
            k_block = slice(ks.start, ks.stop)
            blocks = slice(ks.start // MX_BLOCK, None if ks.stop == a.shape[-1] else ks.stop // MX_BLOCK)
            some_scales = scales and (part(scales[0], of_a)[..., blocks], part(scales[1], of_b)[..., blocks, :])
            multiply(recipe.raw, left[..., k_block], right[..., k_block, :], initial, into, some_scales)
            initial = into

    def run_chunk(chunk: Chunk, first: Partial, *others: Partial) -> None:
        total, term = allocate((2, *out[chunk].shape), FLOAT32)
        accumulate(chunk, first, None if start is None else start[chunk], total)
        for partial in others:
            accumulate(chunk, partial, None, term)
            elementwise(_add, (), [total, term], total)
        elementwise(Storing.code, (storing,), [total], out[chunk])

    def run_region(region: Region) -> None:
        for *batch, rows, columns in chunks(out[..., region.rows, region.columns].shape, out.ndim - 2):
            run_chunk((*batch, _within(region.rows, rows), _within(region.columns, columns)), *region.partials)

    if out.size <= _LARGEST_PARALLEL_REGION * len(regions):
        for_each(len(regions), lambda index: run_region(regions[index]))
    else:
        for region in regions:
            run_region(region)
    return out


def _within(outer: slice, inner: slice) -> slice:
    return slice((outer.start or 0) + inner.start, (outer.start or 0) + inner.stop)


def _add(x: Value, y: Value) -> Value:
    return x.view(F32) + y.view(F32)
