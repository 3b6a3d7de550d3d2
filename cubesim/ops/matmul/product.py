"""The path from checked operands to the engine, which all matmuls share."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cubesim.engine.arithmetic import REFERENCE, Recipe
from cubesim.engine.dense import Scales, multiply
from cubesim.engine.dynamic_schedule import ScheduleLike, get_schedule
from cubesim.engine.regions import multiply_regions
from cubesim.engine.schedules import Plain, Region, Schedule
from cubesim.errors import invalid
from cubesim.formats.arguments import check_broadcasts_to
from cubesim.formats.arrays import allocate, check_size
from cubesim.formats.catalog import Format, get_format
from cubesim.formats.rounding import Conversion
from cubesim.ops.matmul.variants import k_orders
from cubesim.ops.plan import Call, Plan
from cubesim.ops.precision import as_start, start_steps
from cubesim.ops.products import Factor, Product, matrix_products
from cubesim.ops.traits import Mistakes, Roles, nothing

Shape = tuple[int, ...]
# What planning knows of an array.
Signature = tuple[Shape, np.dtype]

PRODUCT_WITH_BIAS = Roles(factors=("a", "b"), addends=("bias",))


def signature(x: np.ndarray | None) -> Any:
    return None if x is None else (x.shape, x.dtype)


def formats_of(a: Signature, b: Signature) -> tuple[Format, Format]:
    return get_format(a[1], "the dtype of a"), get_format(b[1], "the dtype of b")


def as_schedule(schedule: ScheduleLike) -> Schedule | None:
    """None, which leaves the order to the operator, stays None."""
    return None if schedule is None else get_schedule(schedule)


def product_shape(a: Shape, b: Shape) -> Shape:
    """The shape of a product of matrices or batches of them."""
    if min(len(a), len(b)) < 2:
        raise invalid(f"a and b must have at least 2 axes, got shapes {a} and {b}")
    if a[-1] != b[-2]:
        raise invalid(f"a has K = {a[-1]} but b has K = {b[-2]} (shapes {a} and {b})")
    try:
        shape = (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])
    except ValueError:
        raise invalid(f"the batch axes of a and b do not broadcast: shapes {a} and {b}") from None
    check_size(shape, "the output")
    return shape


def check_start(start: Signature | None, name: str, shape: Shape, integer: bool) -> dict[str, tuple[Conversion, ...]]:
    """Check a bias or accumulator against the output's shape, and return its roundings by name."""
    if start is None:
        return {}
    check_broadcasts_to(start[0], name, shape)
    return {name: start_steps(get_format(start[1], f"the dtype of {name}"), name, integer)}


@dataclass(frozen=True)
class PlannedProduct:
    """A planned product of matrices. The result has the plan's shape, which may drop axes of `matrix_shape`."""

    plan: Plan
    recipe: Recipe
    matrix_shape: Shape
    start_steps: tuple[Conversion, ...] = ()
    schedule: Schedule | None = None
    # Whether the schedule takes a batch that shares its b and its bias as one tall matrix.
    tall: bool = False
    roles: Roles = PRODUCT_WITH_BIAS
    mistakes: Mistakes = nothing

    @cached_property
    def regions(self) -> list[Region] | None:
        """None for one ascending pass, or where the order changes nothing."""
        if self.schedule in (None, Plain()) or self.recipe.arithmetic.integer or 0 in self.matrix_shape:
            return None
        *batch, m, n = self.matrix_shape
        rows = m * int(np.prod(batch)) if self.tall else m
        return list(get_schedule(self.schedule).regions(rows, n, self.plan.depth, self.plan.chip.cores))

    def compute(
        self,
        recipe: Recipe,
        a: np.ndarray,
        b: np.ndarray,
        c: np.ndarray | None,
        scales: Scales | None = None,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """The result is written to `out`, a contiguous array, if that has its dtype."""
        start = None if c is None else as_start(c, self.start_steps, recipe)
        if out is None or out.dtype != recipe.format.dtype:
            out = allocate(self.matrix_shape, recipe.format)
        if self.regions is None or recipe is REFERENCE:
            multiply(recipe, a, b, start, out, scales)
        elif self.tall:
            a, b, start = _as_matrix(a), _as_matrix(b), None if start is None else _as_matrix(start)
            multiply_regions(recipe, self.regions, a, b, start, _as_matrix(out))
        else:
            multiply_regions(recipe, self.regions, a, b, start, out, scales)
        return out if self.matrix_shape is self.plan.shape else out.reshape(self.plan.shape)

    def call(self, a: np.ndarray, b: np.ndarray, c: np.ndarray | None, out: np.ndarray | None = None) -> Call:
        return Call(
            self.plan,
            lambda: self.compute(self.recipe, a, b, c, out=out),
            lambda: self.compute(REFERENCE, a, b, c, out=out),
            lambda: self.compute(self.recipe.raw, a, b, c, out=out),
            self.roles,
            k_orders,
            self.mistakes,
            products=lambda: self.products(a, b, c),
            accumulators_as=lambda step: self.compute(self.recipe.rounded_by(step), a, b, c),
        )

    def products(self, a: np.ndarray, b: np.ndarray, c: np.ndarray | None, **factors: Any) -> Iterator[Product]:
        left, right = Factor(a, self.recipe.a_steps), Factor(b.swapaxes(-1, -2), self.recipe.b_steps)
        return matrix_products(left, right, c, **factors)


def _as_matrix(x: np.ndarray) -> np.ndarray:
    return x.reshape(-1, x.shape[-1])
