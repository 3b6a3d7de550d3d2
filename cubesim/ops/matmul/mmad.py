"""The bare matrix instruction, and the path from checked operands to the engine that all matmuls share."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from cubesim.engine.arithmetic import REFERENCE, Recipe
from cubesim.engine.dense import Scales, multiply, multiply_regions
from cubesim.engine.dynamic_schedule import ScheduleLike, get_schedule
from cubesim.engine.schedules import Plain, Schedule
from cubesim.errors import invalid
from cubesim.formats.arguments import check_broadcasts_to
from cubesim.formats.arrays import allocate, as_array, check_size
from cubesim.formats.catalog import Format, get_format
from cubesim.formats.rounding import Conversion
from cubesim.hardware.accumulation import Window
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.ops.matmul.routes import k_orders
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import Cube, as_start, start_steps
from cubesim.ops.traits import Roles

MATRIX_AXES = ("row", "column")
PRODUCT_WITH_BIAS = Roles(factors=("a", "b"), addends=("bias",), axes=MATRIX_AXES)
_ROLES = Roles(factors=("a", "b"), addends=("c",), axes=MATRIX_AXES)

Shape = tuple[int, ...]
# What planning knows of an array.
Signature = tuple[Shape, np.dtype]


@Operator
def mmad(
    a: Any, b: Any, c: Any = None, *, chip: ChipLike = "910b", hf32: bool = False, schedule: ScheduleLike = None
) -> Call:
    """`c + a @ b` as the cube's Mmad instruction computes it, returning the float32 or int32 accumulators.

    Nothing is promoted, cast or rerouted, so the operands must be a pair that the cube has. `c` broadcasts and is the
    accumulators' starting value. Leading axes are batches. Any size is taken, as a chain of instructions would.
    """
    a, b = as_array(a, "a"), as_array(b, "b")
    c = None if c is None else as_array(c, "c")
    planned = _plan(signature(a), signature(b), signature(c), get_chip(chip), bool(hf32), as_schedule(schedule))
    return planned.call(a, b, c, _ROLES)


def signature(x: np.ndarray | None) -> Any:
    return None if x is None else (x.shape, x.dtype)


def formats_of(a: Signature, b: Signature) -> tuple[Format, Format]:
    return get_format(a[1], "the dtype of a"), get_format(b[1], "the dtype of b")


def as_schedule(schedule: ScheduleLike) -> Schedule | None:
    """None for a single ascending pass."""
    resolved = None if schedule is None else get_schedule(schedule)
    return None if resolved == Plain() else resolved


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

    def compute(
        self, recipe: Recipe, a: np.ndarray, b: np.ndarray, c: np.ndarray | None, scales: Scales | None = None
    ) -> np.ndarray:
        start = None if c is None else as_start(c, self.start_steps, recipe)
        out = allocate(self.matrix_shape, recipe.format)
        if self.schedule is None or recipe is REFERENCE or recipe.arithmetic.integer or not out.size:
            multiply(recipe, a, b, start, out, scales)
        else:
            regions = self.schedule.regions(out.shape[-2], out.shape[-1], a.shape[-1], self.plan.chip.cores)
            multiply_regions(recipe, list(regions), a, b, start, out, scales)
        return out if self.matrix_shape is self.plan.shape else out.reshape(self.plan.shape)

    def call(self, a: np.ndarray, b: np.ndarray, c: np.ndarray | None, roles: Roles = PRODUCT_WITH_BIAS) -> Call:
        return Call(
            self.plan,
            lambda: self.compute(self.recipe, a, b, c),
            lambda: self.compute(REFERENCE, a, b, c),
            lambda: self.compute(self.recipe.raw, a, b, c),
            roles,
            k_orders,
        )


@lru_cache(maxsize=512)
def _plan(
    a: Signature, b: Signature, c: Signature | None, chip: Chip, hf32: bool, schedule: Schedule | None
) -> PlannedProduct:
    cube = Cube.set_up(chip, formats_of(a, b), hf32="mmad_hf32_rounding" if hf32 else None)
    if isinstance(model := cube.unit.accumulation, Window):
        cube = cube.writing(*[get_format(model.accumulator)] * 2)
    shape = product_shape(a[0], b[0])
    steps = check_start(c, "c", shape, cube.recipe.arithmetic.integer)
    plan = cube.plan("mmad", shape, a[0][-1], more_steps=steps)
    return PlannedProduct(plan, cube.recipe, shape, steps.get("c", ()), schedule)
