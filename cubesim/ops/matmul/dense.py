"""aclnnMatmul."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from cubesim.engine.arithmetic import Recipe
from cubesim.engine.dynamic_schedule import ScheduleLike
from cubesim.engine.schedules import Schedule
from cubesim.engine.vector_math import store
from cubesim.errors import invalid
from cubesim.formats.arrays import allocate, as_array, format_of
from cubesim.formats.catalog import FLOAT16, FLOAT32, INT32, Format, get_format
from cubesim.formats.codec import decode
from cubesim.formats.convert import convert_value
from cubesim.formats.rounding import Conversion
from cubesim.hardware.chip import Chip
from cubesim.hardware.chips import ASCEND_910B
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import F64, Value
from cubesim.ops.matmul.mmad import (
    PRODUCT_WITH_BIAS,
    PlannedProduct,
    Shape,
    Signature,
    as_schedule,
    check_start,
    formats_of,
    product_shape,
    signature,
)
from cubesim.ops.plan import Call, Operator
from cubesim.ops.precision import HALVES, WIDE_FLOATS, Cube, CubeMathType, get_cube_math_type, promote, require_format

MAX_RANK = 6

_VECTOR_ROLES = replace(PRODUCT_WITH_BIAS, axes=())
_DOT = Claim("order of a dot product", "as on the cube", Evidence.ASSUMED, "two 1-D operands go to the vector unit")
_MUL = Claim("K = 1", "one vector multiply, without HF32", Evidence.SOURCE)


@Operator
def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    cube_math_type: int | str = 0,
    chip: ChipLike = "910b",
    out_dtype: Any = None,
    schedule: ScheduleLike = None,
) -> Call:
    """`a @ b + bias` as aclnnMatmul computes it, with NumPy's broadcasting and 1-D rules.

    `bias` has one value per column and starts the accumulators. The output has the operands' dtype, or float32 if they
    differ or are 8-bit floats, or int32 for int8 and int4. `schedule` takes K in another order than ascending.
    """
    a, b = as_array(a, "a"), as_array(b, "b")
    bias = None if bias is None else as_array(bias, "bias")
    planned = _plan(
        (a.shape, a.dtype),
        (b.shape, b.dtype),
        signature(bias),
        get_cube_math_type(cube_math_type),
        get_chip(chip),
        None if out_dtype is None else get_format(out_dtype, "out_dtype"),
        as_schedule(schedule),
    )
    roles = PRODUCT_WITH_BIAS if min(a.ndim, b.ndim) > 1 else _VECTOR_ROLES
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    call = planned.call(a, b, bias, roles)
    if planned.plan.kind is None:
        return call._replace(
            run=lambda: _outer_product(planned, a, b), accumulators=None, roles=replace(roles, determined=True)
        )
    return call


def check_bias(bias: Signature | None, shape: Shape, integer: bool) -> dict[str, tuple[Conversion, ...]]:
    if bias is not None and (bias[0][-1:] != shape[-1:] or bias[0][-2:-1] not in ((), (1,))):
        raise invalid(f"bias must have one value per column, shape ({shape[-1]},), got {bias[0]}; addmm takes more")
    return check_start(bias, "bias", shape, integer)


@lru_cache(maxsize=512)
def _plan(
    a: Signature,
    b: Signature,
    bias: Signature | None,
    math_type: CubeMathType,
    chip: Chip,
    output: Format | None,
    schedule: Schedule | None,
) -> PlannedProduct:
    sources, ranks = formats_of(a, b), (len(a[0]), len(b[0]))
    if not 1 <= min(ranks) <= max(ranks) <= MAX_RANK:
        raise invalid(f"a and b must have 1 to {MAX_RANK} axes, got shapes {a[0]} and {b[0]}")
    is_dot = ranks == (1, 1)
    cube, on_vector_unit = _set_up(chip, sources, CubeMathType.KEEP_DTYPE if is_dot else math_type, output, is_dot)

    matrix_shape = product_shape((1, *a[0]) if ranks[0] == 1 else a[0], (*b[0], 1) if ranks[1] == 1 else b[0])
    shape = matrix_shape
    if 1 in ranks:
        shape = (*shape[:-2], *shape[-2:-1] * (ranks[0] > 1), *shape[-1:] * (ranks[1] > 1))
    steps, depth = check_bias(bias, matrix_shape, cube.recipe.arithmetic.integer), a[0][-1]

    if depth == 1 and bias is None and on_vector_unit is not None and not is_dot:
        plan = replace(on_vector_unit.plan("matmul", shape, 1), kind=None, accumulation=None, claims=(_MUL,))
        recipe = on_vector_unit.recipe
        if on_vector_unit.unit.kind == "fp32":  # the product is exact until its first output step
            recipe = replace(recipe, output_steps=(Conversion(FLOAT32), *recipe.output_steps))
        return PlannedProduct(plan, recipe, matrix_shape)
    notes = () if schedule or is_dot else _split_notes(cube, sources, math_type, matrix_shape, depth)
    plan = cube.plan("matmul", shape, depth, more_steps=steps, claims=(_DOT,) * is_dot, notes=notes)
    return PlannedProduct(plan, cube.recipe, matrix_shape, steps.get("bias", ()), schedule)


def _set_up(
    chip: Chip, sources: tuple[Format, Format], math_type: CubeMathType, output: Format | None, is_dot: bool
) -> tuple[Cube, Cube | None]:
    """The cube for these operands, and the same without HF32 if the vector unit could stand in for it."""
    if not all(source in WIDE_FLOATS for source in sources):
        cube = Cube.set_up(chip, sources)
        if cube.recipe.arithmetic.integer:
            require_format("out_dtype", output or INT32, (INT32,), "integer matmul (quant_matmul dequantises)")
            return cube, None
        require_format("out_dtype", output or FLOAT32, (FLOAT32, *HALVES, *dict.fromkeys(sources)), "8-bit matmul")
        return cube.writing(*[output or FLOAT32] * 2), None

    promoted = promote(*sources)
    output = output or promoted
    require_format("out_dtype", output, (FLOAT32, *HALVES), "matmul")
    compute = FLOAT16 if promoted == FLOAT32 and math_type == CubeMathType.USE_FP16 else promoted
    written = FLOAT32 if promoted in HALVES and output == FLOAT32 and not is_dot else compute
    cube = Cube.set_up(chip, sources, compute, "matmul_hf32_rounding" if math_type.allows_hf32 else None)
    plain = Cube.set_up(chip, sources, compute).writing(written, output) if written == compute else None
    return cube.writing(written, output), plain


def _split_notes(
    cube: Cube, sources: tuple[Format, Format], math_type: CubeMathType, shape: Shape, depth: int
) -> tuple[str, ...]:
    """Where the real operator probably leaves the single ascending pass over K."""
    if cube.recipe.arithmetic.integer:
        return ()
    cores, tiles = cube.chip.cores, -(-shape[-2] // 128) * -(-shape[-1] // 128)
    forced = math_type == CubeMathType.USE_FP32_ADD and promote(*sources) == FLOAT32 and len(shape) == 2
    if cube.chip.arch == ASCEND_910B.arch:
        splits = depth >= 27392 or (depth >= 384 * cores and tiles < cores / 2) or (forced and depth >= 2048)
    elif forced and 1 in shape:
        return ("The device runs this on the vector unit, in an unknown order: the result is an estimate.",)
    else:
        item_size = 32 // cube.unit.channel_block
        splits = depth >= max(8192, 256 * cores) // item_size and -(-shape[-2] // 256) * -(-shape[-1] // 256) < cores
    note = (
        "The device probably splits K across cores at this shape, so one pass is an estimate of its bits; "
        "pass schedule= if you know the tiling."
    )
    return (note,) * splits


def _outer_product(planned: PlannedProduct, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    out = allocate(planned.matrix_shape, planned.plan.format)
    settings = (planned.recipe, format_of(a, "a"), format_of(b, "b"))
    return elementwise(_multiply, settings, [a, b], out).reshape(planned.plan.shape)


def _multiply(recipe: Recipe, a_format: Format, b_format: Format, a: Value, b: Value) -> Value:
    left, right = convert_value(decode(a, a_format), recipe.a_steps), convert_value(decode(b, b_format), recipe.b_steps)
    return store(left.to(F64) * right.to(F64), recipe.output_steps, recipe.format)
