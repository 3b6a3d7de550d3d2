"""aclnnAddmm."""

from dataclasses import replace
from typing import Any

import numpy as np

from cubesim.engine.dynamic_schedule import ScheduleLike
from cubesim.engine.vector_math import VectorUnit, apply, vector_unit
from cubesim.errors import invalid
from cubesim.formats.arguments import check_broadcasts_to
from cubesim.formats.arrays import allocate, as_array, format_of
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Format
from cubesim.formats.convert import cast, widen
from cubesim.formats.tiles import ALL, Tile, part, small_tiles
from cubesim.hardware.chip import Chip
from cubesim.hardware.chips import ASCEND_910B
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.jit.values import F64, Value
from cubesim.ops.matmul.dense import matmul
from cubesim.ops.matmul.mmad import MATRIX_AXES
from cubesim.ops.matmul.routes import k_orders
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import (
    HALVES,
    WIDE_FLOATS,
    CubeMathType,
    get_cube_math_type,
    launched,
    narrowing,
    promote,
    require_format,
)
from cubesim.ops.traits import Roles
from cubesim.ops.vector.call import as_number

_ROLES = Roles(factors=("a", "b"), addends=("c",), scales=("alpha", "beta"), axes=MATRIX_AXES)
_EPSILON = 2.0**-23  # alpha and beta count as 0 or 1 within this

_AS_BIAS = "c starts the accumulators, as a bias."
_NO_PRODUCT = "alpha or K is 0, so the device only scales c."
_NO_C = "beta is 0, so c is not read."
_TWO_KERNELS = "The product is rounded to {} before the vector unit adds c."


@Operator
def addmm(
    c: Any,
    a: Any,
    b: Any,
    *,
    beta: float = 1,
    alpha: float = 1,
    cube_math_type: int | str = 0,
    chip: ChipLike = "910b",
    out_dtype: Any = None,
    schedule: ScheduleLike = None,
) -> Call:
    """`beta * c + alpha * (a @ b)` for matrices, as aclnnAddmm computes it. `c` broadcasts.

    With alpha and beta 1, a `c` of shape [n] or [1, n] starts the accumulators. Otherwise the product is rounded and
    the vector unit finishes; the plan's notes say which. The output has the dtype that `matmul(a, b)` has.
    """
    c, a, b, chip = as_array(c, "c"), as_array(a, "a"), as_array(b, "b"), get_chip(chip)
    for name, x in (("c", c), ("a", a), ("b", b)):
        require_format(name, format_of(x, name), WIDE_FLOATS, "addmm")
    if (a.ndim, b.ndim) != (2, 2):
        raise invalid(f"a and b must be matrices, got shapes {a.shape} and {b.shape}; matmul takes batches")
    given_beta, given_alpha = as_number(beta, "beta"), as_number(alpha, "alpha")
    beta32, alpha32 = cast(given_beta, FLOAT32), cast(given_alpha, FLOAT32)
    beta, alpha = float(widen(beta32)), float(widen(alpha32))
    math_type = get_cube_math_type(cube_math_type)

    def product(format: Any, bias: np.ndarray | None = None, tile: Tile = (ALL, ALL)) -> Call:
        options: dict[str, Any] = {"cube_math_type": math_type, "chip": chip, "out_dtype": format, "schedule": schedule}
        return matmul.prepare(a[tile[0]], b[:, tile[1]], bias, **options)

    plain = product(out_dtype)
    shape, output = plain.plan.shape, plain.plan.format
    check_broadcasts_to(c.shape, "c", shape)
    own, promoted = launched(format_of(c, "c")), promote(format_of(a, "a"), format_of(b, "b"))
    c_steps = {"c": narrowing(format_of(c, "c"), own, chip)}

    def reference() -> np.ndarray:
        with np.errstate(all="ignore"):
            total = given_alpha * plain.reference() if given_alpha else np.zeros(shape)
            return total + given_beta * widen(c) if given_beta else total

    def scaled(
        x: np.ndarray, factor: np.ndarray, working: Format, format: Format, shape: tuple[int, ...]
    ) -> np.ndarray:
        steps = narrowing(working, format, chip)
        return apply(_times, vector_unit(chip, working), [x, factor], allocate(shape, format), steps)

    if not a.shape[1] or _near(alpha, 0):
        steps = narrowing(FLOAT32, own, chip) + narrowing(own, output, chip)
        plan = Plan("addmm", chip, shape, output, c_steps, steps, roundings=1, notes=(_NO_PRODUCT,))
        return Call(plan, lambda: scaled(c, beta32, own, output, shape), reference, roles=_ROLES)

    on_910b, same16 = chip.arch == ASCEND_910B.arch, promoted in HALVES
    if (
        _near(alpha, 1)
        and _near(beta, 1)
        and c.shape in ((shape[1],), (1, shape[1]))
        and not (on_910b and same16 and output == FLOAT32)
        and (format_of(a, "a"), own) != (BFLOAT16, FLOAT16)
    ):
        call = product(output, c)
        return call._replace(plan=_as_addmm(call.plan, c_steps, _AS_BIAS), reference=reference, roles=_ROLES)

    written = FLOAT16 if promoted == FLOAT32 and math_type == CubeMathType.USE_FP16 else promoted
    if same16 and (output == FLOAT32 or math_type == CubeMathType.USE_FP32_ADD):
        own = written = FLOAT32
    if _near(beta, 0):
        call = product(written)
        steps = call.plan.output_steps + narrowing(written, output, chip)
        plan = _as_addmm(call.plan, {}, _NO_C, format=output, output_steps=steps)
        return Call(
            plan, lambda: scaled(call.run(), alpha32, written, output, shape), reference, None, _ROLES, k_orders
        )

    if same16 and on_910b and math_type in (CubeMathType.KEEP_DTYPE, CubeMathType.USE_HF32):
        written = FLOAT32
    call, working = product(written), promote(own, written)
    cast_steps = narrowing(working, output, chip)
    plan = _as_addmm(
        call.plan,
        c_steps,
        _TWO_KERNELS.format(written),
        format=output,
        output_steps=call.plan.output_steps + narrowing(FLOAT32, working, chip) + cast_steps,
        roundings=call.plan.roundings + 1,
        claims=call.plan.claims + _sum_claims(chip) * (not _near(alpha, 1)),
    )

    def run() -> np.ndarray:
        # A schedule, and the route that K = 1 takes, depend on the whole shape.
        out, in_tiles = allocate(shape, output), schedule is None and a.shape[1] > 1
        for tile in small_tiles(shape, 0) if in_tiles else [(ALL, ALL)]:
            start = part(c, tile)
            start = start if beta == 1 else scaled(start, beta32, own, own, start.shape)
            operands = [start, product(written, tile=tile).run(), *[alpha32] * (not _near(alpha, 1))]
            apply(_sum, vector_unit(chip, working), operands, out[tile], cast_steps)
        return out

    return Call(plan, run, reference, None, _ROLES, k_orders)


def _near(value: float, target: float) -> bool:
    return abs(value - target) <= _EPSILON


def _as_addmm(plan: Plan, c_steps: dict[str, Any], note: str, **changes: Any) -> Plan:
    steps = {name: plan.operand_steps[name] for name in "ab"} | c_steps
    return replace(plan, operator="addmm", operand_steps=steps, notes=(note, *plan.notes), **changes)


def _sum_claims(chip: Chip) -> tuple[Claim, ...]:
    return (Claim("c + alpha * product", "fused" if chip.fused_multiply_add else "unfused", Evidence.ASSUMED),)


def _times(unit: VectorUnit, x: Value, factor: Value) -> Value:
    """The factor is float32 whatever the unit's format is, so only float64 holds the product."""
    return unit.round(x.to(F64) * factor.to(F64))


def _sum(unit: VectorUnit, start: Value, product: Value, alpha: Value | None = None) -> Value:
    if alpha is None:
        return unit.add(start, product)
    return unit.mul_add(product, alpha, start) if unit.fused else unit.add(start, _times(unit, product, alpha))
