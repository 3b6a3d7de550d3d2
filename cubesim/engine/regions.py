"""Matrix products of floats in which each region of the output takes K in its own order."""

from collections.abc import Sequence

import numpy as np

from cubesim.engine.arithmetic import MX_BLOCK, Recipe
from cubesim.engine.dense import Scales, multiply
from cubesim.engine.schedules import Partial, Region, Subtotal
from cubesim.engine.store import Storing
from cubesim.formats.arrays import allocate
from cubesim.formats.blocks import ALL, Chunk, chunks, part
from cubesim.formats.catalog import FLOAT32
from cubesim.jit.elementwise import elementwise
from cubesim.jit.threads import for_each
from cubesim.jit.values import F32, Value

_LARGEST_PARALLEL_REGION = 1 << 16  # outputs; larger regions spread over threads by themselves


def multiply_regions(
    recipe: Recipe,
    regions: list[Region],
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray | None,
    out: np.ndarray,
    scales: Scales | None = None,
) -> np.ndarray:
    """`out = c + a @ b`, as `multiply` but for the order."""
    storing = Storing(FLOAT32, recipe.output_steps, recipe.format)

    def accumulate(chunk: Chunk, partial: Partial, start: np.ndarray | None, into: np.ndarray) -> None:
        of_a, of_b = (*chunk[:-1], ALL), (*chunk[:-2], ALL, chunk[-1])
        left, right = part(a, of_a), part(b, of_b)
        if recipe.arithmetic.is_exact:  # order cannot matter, and a partial's ranges leave no gap
            partial = (range(min(ks.start for ks in partial), max(ks.stop for ks in partial)),)
        for ks in partial:
            blocks = slice(ks.start // MX_BLOCK, None if ks.stop == a.shape[-1] else ks.stop // MX_BLOCK)
            some_scales = scales and (part(scales[0], of_a)[..., blocks], part(scales[1], of_b)[..., blocks, :])
            k_block = slice(ks.start, ks.stop)
            multiply(recipe.raw, left[..., k_block], right[..., k_block, :], start, into, some_scales)
            start = into

    def add_up(
        chunk: Chunk, partials: Sequence[Partial | Subtotal], start: np.ndarray | None, total: np.ndarray
    ) -> None:
        term = allocate(total.shape, FLOAT32) if len(partials) > 1 else total
        for i, partial in enumerate(partials):
            initial, into = (None, term) if i else (start, total)
            if isinstance(partial, Subtotal):
                add_up(chunk, partial.partials, initial, into)
            else:
                accumulate(chunk, partial, initial, into)
            if i:
                elementwise(_add, (), [total, term], total)

    def run_region(region: Region) -> None:
        shape = out[..., region.rows, region.columns].shape
        for *batch, rows, columns in chunks(shape, out.ndim - 2, weight=4):  # for the float32 total and terms
            chunk = (*batch, _within(region.rows, rows), _within(region.columns, columns))
            total = allocate(out[chunk].shape, FLOAT32)
            add_up(chunk, region.partials, None if c is None else part(c, chunk), total)
            elementwise(Storing.code, (storing,), [total], out[chunk])

    if len(regions) > 1 and out.size <= _LARGEST_PARALLEL_REGION * len(regions):
        for_each(len(regions), lambda index: run_region(regions[index]))
    else:
        for region in regions:
            run_region(region)
    return out


def _within(outer: slice, inner: slice) -> slice:
    return slice((outer.start or 0) + inner.start, (outer.start or 0) + inner.stop)


def _add(x: Value, y: Value) -> Value:
    return x.view(F32) + y.view(F32)
