"""The 910B's int8 matmul with 2:4 sparse weights."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from cubesim.engine.arithmetic import Arithmetic, Recipe
from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.catalog import INT8
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.hardware.sparsity import SparseWeights, sparse_compress
from cubesim.ops.matmul.mmad import MATRIX_AXES, PlannedProduct, Shape, Signature, check_start, product_shape, signature
from cubesim.ops.plan import Call, Operator
from cubesim.ops.precision import Cube, require_format
from cubesim.ops.traits import Roles

_ROLES = Roles(factors=("a", "weights"), addends=("bias",), axes=MATRIX_AXES)


@Operator
def sparse_matmul(
    a: Any, weights: Any, bias: Any = None, *, chip: ChipLike = "910b", transpose_a: bool = False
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
    if not isinstance(weights, SparseWeights):
        weights = sparse_compress(as_array(weights, "weights"))
    bias = None if bias is None else as_array(bias, "bias")
    planning = (a.shape, weights.shape, signature(bias), get_chip(chip))

    def dense() -> Call:
        terms = weights.terms()
        if len(terms) == 1:
            return _plan(*planning).call(a, terms[0].T, bias)
        # Two values meet one element of A and their sum leaves int8, so each gets a K slot of its own.
        interleaved = np.stack(terms, axis=-1).reshape(weights.shape[0], -1)
        return _plan(*planning, len(terms)).call(np.repeat(a, len(terms), axis=-1), interleaved.T, bias)

    return Call(
        _plan(*planning).plan, lambda: dense().run(), lambda: dense().reference(), lambda: dense().run(), _ROLES
    )


@lru_cache(maxsize=512)
def _plan(a: Shape, weights: Shape, bias: Signature | None, chip: Chip, slots_per_k: int = 1) -> PlannedProduct:
    unit = chip.unit("sparse")
    if a[-1] != weights[1]:
        raise invalid(f"a has K = {a[-1]}, but weights of shape {weights}, which is [n, k], have K = {weights[1]}")
    shape = product_shape(a, weights[::-1])
    model = replace(unit.accumulation, group=slots_per_k * (unit.accumulation.group or unit.channel_block))
    cube = Cube(chip, unit, Recipe(Arithmetic(model, integer=True)), (unit.claim,))
    plan = cube.plan("sparse_matmul", shape, a[-1], ("a", "weights"), more_steps=check_start(bias, "bias", shape, True))
    return PlannedProduct(plan, cube.recipe, shape)
