"""aclnnMatmul, and the linear layer."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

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
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import F64, Value
from cubesim.ops.matmul.product import (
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
from cubesim.ops.matmul.tiling import Request, Tiling, stock_tiling
from cubesim.ops.matmul.variants import other_math_types
from cubesim.ops.plan import Call, Operator
from cubesim.ops.precision import HALVES, WIDE_FLOATS, Cube, CubeMathType, get_cube_math_type, promote, require_format
from cubesim.ops.traits import Roles

MAX_RANK = 6

_LINEAR_ROLES = Roles(factors=("x", "w"), addends=("bias",))
_DOT = Claim("order of a dot product", "as on the cube", Evidence.ASSUMED, "two 1-D operands go to the vector unit")
_MUL = Claim("K = 1", "one vector multiply, without HF32", Evidence.SOURCE)


class Options(NamedTuple):
    """The keywords that the stock matmuls share, checked."""

    math_type: CubeMathType
    chip: Chip
    output: Format | None
    schedule: Schedule | None

    @classmethod
    def parse(cls, cube_math_type: Any, chip: ChipLike, out_dtype: Any, schedule: ScheduleLike) -> "Options":
        output = None if out_dtype is None else get_format(out_dtype, "out_dtype")
        return cls(get_cube_math_type(cube_math_type), get_chip(chip), output, as_schedule(schedule))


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
    differ or are 8-bit floats, or int32 for int8 and int4. K is split as the chip's stock kernel splits it, as far as
    that is public. `schedule` gives another order; "plain" is one ascending pass.
    """
    a, b = as_array(a, "a"), as_array(b, "b")
    bias = None if bias is None else as_array(bias, "bias")
    return prepare_matmul(a, b, bias, Options.parse(cube_math_type, chip, out_dtype, schedule))


@Operator
def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    cube_math_type: int | str = 0,
    chip: ChipLike = "910b",
    out_dtype: Any = None,
    schedule: ScheduleLike = None,
) -> Call:
    """`x @ w.T + bias` for `x` [..., k] and `w` [n, k]: a linear layer, with the dtypes and options of `matmul`.

    The leading axes of `x` are the rows of one matrix, and the tiling is that of a transposed right operand.
    """
    x, w = as_array(x, "x"), as_array(w, "w")
    bias = None if bias is None else as_array(bias, "bias")
    options = Options.parse(cube_math_type, chip, out_dtype, schedule)
    planned = plan_linear((x.shape, x.dtype), (w.shape, w.dtype), signature(bias), options)
    return _call(planned, x[None] if x.ndim == 1 else x, w.T, bias)


def prepare_matmul(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None, options: Options) -> Call:
    planned = plan_matmul((a.shape, a.dtype), (b.shape, b.dtype), signature(bias), options)
    return _call(planned, a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b, bias)


def _call(planned: PlannedProduct, a: np.ndarray, b: np.ndarray, bias: np.ndarray | None) -> Call:
    call = planned.call(a, b, bias)
    if planned.plan.kind is None:
        return call._replace(run=lambda: _outer_product(planned, a, b), accumulators=None, accumulators_as=None)
    return call


@lru_cache(maxsize=512)
def plan_linear(x: Signature, w: Signature, bias: Signature | None, options: Options) -> PlannedProduct:
    if len(w[0]) != 2 or x[0][-1:] != w[0][1:] or len(x[0]) > MAX_RANK:
        raise invalid(f"x must be [..., k] with up to {MAX_RANK} axes and w [n, k], got shapes {x[0]} and {w[0]}")
    if bias is not None and bias[0] != w[0][:1]:
        raise invalid(f"bias must have one value per row of w, shape {w[0][:1]}, got {bias[0]}")
    planned = plan_matmul(x, (w[0][::-1], w[1]), bias, options, is_linear=True)
    steps = {{"a": "x", "b": "w"}.get(name, name): each for name, each in planned.plan.operand_steps.items()}
    plan = replace(planned.plan, operator="linear", operand_steps=steps)
    return replace(planned, plan=plan, roles=replace(_LINEAR_ROLES, determined=planned.roles.determined))


@lru_cache(maxsize=512)
def plan_matmul(
    a: Signature, b: Signature, bias: Signature | None, options: Options, is_linear: bool = False
) -> PlannedProduct:
    math_type, chip, output, schedule = options
    if not all(1 <= len(shape) <= MAX_RANK for shape in (a[0], b[0])):
        raise invalid(f"a and b must have 1 to {MAX_RANK} axes, got shapes {a[0]} and {b[0]}")
    a_is_vector, b_is_vector, k = len(a[0]) == 1, len(b[0]) == 1, a[0][-1]
    is_dot = a_is_vector and b_is_vector
    cube, on_vector_unit = _set_up(chip, formats_of(a, b), CubeMathType.KEEP_DTYPE if is_dot else math_type, output)
    if is_dot and cube.unit.kind in ("fp16", "bf16"):  # it is written in its operands' type, whatever the output's
        cube = cube.writing(formats_of(a, b)[0], cube.recipe.format)

    shape = matrix_shape = product_shape((1, k) if a_is_vector else a[0], (*b[0], 1) if b_is_vector else b[0])
    *batch, m, n = matrix_shape
    if a_is_vector or b_is_vector:
        shape = (*batch, *([] if a_is_vector else [m]), *([] if b_is_vector else [n]))
    steps = _check_bias(bias, matrix_shape, cube.recipe.arithmetic.integer)

    if k == 1 and bias is None and on_vector_unit is not None and not is_dot:
        return _plan_outer_product(on_vector_unit, shape, matrix_shape)

    # The device takes a batch that shares its b as one tall matrix.
    shares_b = math.prod(b[0][:-2]) == 1 and (bias is None or math.prod(bias[0]) == n)
    if is_dot or schedule is not None:
        tiling, tall = Tiling(schedule, (_DOT,) if is_dot else ()), is_linear
    else:
        count, rows = (1, math.prod(batch) * m) if shares_b else (math.prod(batch), m)
        fp32_add, equal_batches = math_type == CubeMathType.USE_FP32_ADD, shares_b or a[0][:-2] == b[0][:-2]
        request = Request(count, rows, n, k, fp32_add, is_linear, bias is not None, equal_batches)
        tiling, tall = stock_tiling(cube, request), shares_b
    plan = cube.plan("matmul", shape, k, more_steps=steps, claims=tiling.claims, notes=tiling.notes)
    return PlannedProduct(
        plan, cube.recipe, matrix_shape, steps.get("bias", ()), tiling.schedule, tall, mistakes=other_math_types
    )


def _check_bias(bias: Signature | None, shape: Shape, integer: bool) -> dict[str, tuple[Conversion, ...]]:
    if bias is not None and (bias[0][-1:] != shape[-1:] or bias[0][-2:-1] not in ((), (1,))):
        raise invalid(f"bias must have one value per column, shape ({shape[-1]},), got {bias[0]}; addmm takes more")
    return check_start(bias, "bias", shape, integer)


def _set_up(
    chip: Chip, sources: tuple[Format, Format], math_type: CubeMathType, output: Format | None
) -> tuple[Cube, Cube | None]:
    """The cube for these operands, and the same without HF32 if the vector unit could stand in for it."""
    if not all(source in WIDE_FLOATS for source in sources):
        cube = Cube.set_up(chip, sources)
        if cube.recipe.arithmetic.integer:
            require_format("out_dtype", output or INT32, (INT32,), "integer matmul (quant_matmul dequantises)")
            return cube, None
        output = output or FLOAT32
        require_format("out_dtype", output, (FLOAT32, *HALVES, *dict.fromkeys(sources)), "8-bit matmul")
        return cube.writing(output, output), None

    promoted = promote(*sources)
    output = output or promoted
    require_format("out_dtype", output, (FLOAT32, *HALVES), "matmul")
    compute = FLOAT16 if promoted == FLOAT32 and math_type == CubeMathType.USE_FP16 else promoted
    written = FLOAT32 if promoted in HALVES and output == FLOAT32 else compute
    cube = Cube.set_up(chip, sources, compute, "matmul_hf32_rounding" if math_type.allows_hf32 else None)
    plain = Cube.set_up(chip, sources, compute).writing(written, output) if written == compute else None
    return cube.writing(written, output), plain


def _plan_outer_product(cube: Cube, shape: Shape, matrix_shape: Shape) -> PlannedProduct:
    plan = replace(cube.plan("matmul", shape, 1), kind=None, accumulation=None, claims=(_MUL,))
    recipe = cube.recipe
    if cube.unit.kind == "fp32":  # the product is exact until its first output step
        recipe = replace(recipe, output_steps=(Conversion(FLOAT32), *recipe.output_steps))
    roles = replace(PRODUCT_WITH_BIAS, determined=True)
    return PlannedProduct(plan, recipe, matrix_shape, roles=roles, mistakes=other_math_types)


def _outer_product(planned: PlannedProduct, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    out = allocate(planned.matrix_shape, planned.plan.format)
    settings = (planned.recipe, format_of(a, "a"), format_of(b, "b"))
    return elementwise(_multiply, settings, [a, b], out).reshape(planned.plan.shape)


def _multiply(recipe: Recipe, a_format: Format, b_format: Format, a: Value, b: Value) -> Value:
    left, right = convert_value(decode(a, a_format), recipe.a_steps), convert_value(decode(b, b_format), recipe.b_steps)
    return store(left.to(F64) * right.to(F64), recipe.output_steps, recipe.format)
