"""Matrix products of arrays."""

from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from cubesim.engine.arithmetic import Recipe
from cubesim.engine.layout import Factor
from cubesim.engine.product import Product
from cubesim.engine.views import Strided, View

# MX scale bytes of A as [..., m, blocks] and of B as [..., blocks, n].
Scales: TypeAlias = tuple[np.ndarray, np.ndarray]


def multiply(
    recipe: Recipe, a: np.ndarray, b: np.ndarray, c: np.ndarray | None, out: np.ndarray, scales: Scales | None = None
) -> np.ndarray:
    """`out = c + a @ b`. Batch axes and `c` broadcast; `c` has the accumulator's type and may be `out` itself."""
    return prepare(recipe, a, b, c, out, scales).run(a, b, c, out, scales) if out.size else out


def prepare(
    recipe: Recipe, a: np.ndarray, b: np.ndarray, c: np.ndarray | None, out: np.ndarray, scales: Scales | None = None
) -> Product:
    """The product that `multiply` runs, for any arrays of these shapes, strides and dtypes. `out` is not empty."""
    return product_for(
        recipe,
        (a.shape, a.strides, a.dtype),
        (b.shape, b.strides, b.dtype),
        None if c is None else (c.shape, c.strides, c.dtype),
        (out.shape, out.strides, out.dtype),
        *[(x.shape, x.strides, x.dtype) for x in scales or ()],
    )


@lru_cache(maxsize=512)
def product_for(recipe: Recipe, *layouts: Any) -> Product:
    """From the shape, strides and dtype of a, b, c or None, out, and any scales."""
    a, b, c, out, *scale_arrays = [layout and Strided(*layout) for layout in layouts]
    scales = scale_arrays or None
    batch = out.shape[:-2]
    # When every matrix of A meets the same B, they are one tall matrix, and B is packed once.
    shared_b = not any(axis.stride for x in (b, *(scales or ())[1:]) for axis in x.axes()[:-2])

    def view(x: Strided, matrix: tuple[int, ...] | None = None, is_b: bool = False) -> View:
        *outer, rows, columns = x.axes(batch + (matrix or x.shape[-2:]))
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
