"""The bare matrix instruction."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from cubesim.engine.dynamic_schedule import ScheduleLike
from cubesim.engine.schedules import Schedule
from cubesim.formats.arrays import as_array
from cubesim.formats.catalog import FLOAT32, get_format
from cubesim.formats.mx import MXArray
from cubesim.hardware.accumulation import Window
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.ops.matmul.mx import prepare_mx, unquantized_mx
from cubesim.ops.matmul.product import (
    PlannedProduct,
    Signature,
    as_schedule,
    check_start,
    formats_of,
    product_shape,
    signature,
)
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import Cube
from cubesim.ops.traits import Arguments, Mistake, Roles

_ROLES = Roles(factors=("a", "b"), addends=("c",))


@Operator
def mmad(
    a: Any, b: Any, c: Any = None, *, chip: ChipLike = "910b", hf32: bool = False, schedule: ScheduleLike = None
) -> Call:
    """`c + a @ b` as the cube's Mmad instruction computes it, returning the float32 or int32 accumulators.

    Nothing is promoted, cast or rerouted, so the operands must be a pair that the cube has; on the 950, two MXArrays
    are one. `c` broadcasts and is the accumulators' starting value. Leading axes are batches. Any size is taken, as a
    chain of instructions would.
    """
    if isinstance(a, MXArray) or isinstance(b, MXArray):
        return prepare_mx("mmad", _ROLES, a, b, c, get_chip(chip), FLOAT32, as_schedule(schedule))
    a, b = as_array(a, "a"), as_array(b, "b")
    c = None if c is None else as_array(c, "c")
    planned = plan_mmad(signature(a), signature(b), signature(c), get_chip(chip), bool(hf32), as_schedule(schedule))
    return planned.call(a, b, c)


mmad.unquantized = unquantized_mx


@lru_cache(maxsize=512)
def plan_mmad(
    a: Signature, b: Signature, c: Signature | None, chip: Chip, hf32: bool = False, schedule: Schedule | None = None
) -> PlannedProduct:
    cube = Cube.set_up(chip, formats_of(a, b), hf32="mmad_hf32_rounding" if hf32 else None)
    if isinstance(model := cube.unit.accumulation, Window):
        accumulator = get_format(model.accumulator)
        cube = cube.writing(accumulator, accumulator)
    shape = product_shape(a[0], b[0])
    steps = check_start(c, "c", shape, cube.recipe.arithmetic.integer)
    plan = cube.plan("mmad", shape, a[0][-1], more_steps=steps)
    return PlannedProduct(plan, cube.recipe, shape, steps.get("c", ()), schedule, roles=_ROLES, mistakes=_other_mode)


def _other_mode(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
    if plan.kind == "fp32":
        yield Mistake("cube_math_type", "The output was computed with HF32 switched on", {"hf32": True})
    elif plan.kind == "hf32":
        yield Mistake("cube_math_type", "The output was computed with HF32 switched off", {"hf32": False})
