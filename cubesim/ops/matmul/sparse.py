"""The 910B's int8 matmul with 2:4 sparse weights."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from cubesim.engine.arithmetic import REFERENCE, Arithmetic, Recipe
from cubesim.engine.dense import multiply
from cubesim.errors import invalid
from cubesim.formats.arrays import allocate, as_array, format_of
from cubesim.formats.blocks import ALL, chunks, part
from cubesim.formats.catalog import INT8
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.hardware.sparsity import SparseWeights, sparse_compress
from cubesim.ops.matmul.product import Shape, Signature, check_start, product_shape, signature
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import Cube, as_start, require_format
from cubesim.ops.products import Factor, Product, matrix_products
from cubesim.ops.traits import Roles

_ROLES = Roles(factors=("a", "weights"), addends=("bias",))


@Operator
def sparse_matmul(
    a: Any, weights: SparseWeights | np.ndarray, bias: Any = None, *, chip: ChipLike = "910b", transpose_a: bool = False
) -> Call:
    """`bias + a @ w.T` in saturating int32, with the [n, k] weights decoded from their values and 2-bit indices.

    `a` is int8 [..., m, k], or [..., k, m] with `transpose_a`. `weights` is a `SparseWeights`, or a dense int8 matrix
    that `sparse_compress` accepts. `bias` broadcasts and is the accumulators' starting value.
    """
    a = as_array(a, "a")
    require_format("a", format_of(a, "a"), (INT8,), "sparse_matmul")
    if a.ndim < 2:
        raise invalid(f"a must have at least 2 axes, got shape {a.shape}")
    a = a.swapaxes(-1, -2) if transpose_a else a
    sparse = weights if isinstance(weights, SparseWeights) else sparse_compress(as_array(weights, "weights"))
    bias = None if bias is None else as_array(bias, "bias")
    plan, recipe = _plan(a.shape, sparse.shape, signature(bias), get_chip(chip))

    def compute(recipe: Recipe) -> np.ndarray:
        out, start = allocate(plan.shape, recipe.format), as_start(bias, (), recipe)
        for columns, terms in sparse.decoded():  # a few rows of the weights at a time
            own_start = None if start is None else part(start, (columns,))
            if len(terms) == 1:
                multiply(recipe, a, terms[0].T, own_start, out[..., columns])
            else:
                _multiply_both_values(recipe, a, terms, own_start, out[..., columns])
        return out

    def products() -> Iterator[Product]:
        return matrix_products(Factor(a), Factor(sparse.to_dense()), bias)

    def run() -> np.ndarray:
        return compute(recipe)

    return Call(plan, run, lambda: compute(REFERENCE), run, _ROLES, products=products)


@lru_cache(maxsize=512)
def _plan(a: Shape, weights: Shape, bias: Signature | None, chip: Chip) -> tuple[Plan, Recipe]:
    cube = Cube.of_unit(chip, chip.unit("sparse"), (INT8, INT8))
    if a[-1] != weights[1]:
        raise invalid(f"a has K = {a[-1]}, but weights of shape {weights}, which is [n, k], have K = {weights[1]}")
    shape = product_shape(a, weights[::-1])
    steps = check_start(bias, "bias", shape, integer=True)
    return cube.plan("sparse_matmul", shape, a[-1], ("a", "weights"), more_steps=steps), cube.recipe


def _multiply_both_values(
    recipe: Recipe, a: np.ndarray, terms: tuple[np.ndarray, ...], start: np.ndarray | None, out: np.ndarray
) -> None:
    """Two values meet one element of a and their sum leaves int8, so each gets a place in K of its own."""
    if (model := recipe.arithmetic.model) is not None:
        recipe = Recipe(Arithmetic(replace(model, group=2 * (model.group or 1)), integer=True))
    interleaved = np.stack(terms, axis=-1).reshape(len(terms[0]), -1)
    for rows in chunks(out.shape[:-1], weight=a.shape[-1]):
        own_start = None if start is None else part(start, (*rows, ALL))
        multiply(recipe, np.repeat(a[rows], 2, axis=-1), interleaved.T, own_start, out[rows])
