"""Matrix products of MX operands, on the 950."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from cubesim.engine.arithmetic import MX_BLOCK, REFERENCE, Recipe
from cubesim.engine.dense import Scales, multiply
from cubesim.engine.dynamic_schedule import ScheduleLike
from cubesim.engine.schedules import Schedule, k_ranges
from cubesim.engine.store import Storing
from cubesim.errors import invalid
from cubesim.formats.arrays import allocate, as_array
from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import E2M1, E4M3, FLOAT32, FLOAT64, Format, get_format
from cubesim.formats.convert import widen
from cubesim.formats.mx import MXArray
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import F32, U32, Value
from cubesim.ops.matmul.product import (
    PRODUCT_WITH_BIAS,
    PlannedProduct,
    Signature,
    as_schedule,
    check_start,
    formats_of,
    product_shape,
    signature,
)
from cubesim.ops.matmul.variants import k_orders
from cubesim.ops.plan import Call, Operator
from cubesim.ops.precision import HALVES, Cube, as_start, require_format
from cubesim.ops.products import Factor, Product, matrix_products
from cubesim.ops.traits import Roles

_SCALES = Claim("MX scales", "applied exactly, before the sum", Evidence.ASSUMED)
_WIDENING = Claim("fp4 weights", "widened to e4m3 / 64, and the result multiplied by 64", Evidence.SOURCE)
# The cube has no fp8 by fp4, so kernels copy each nibble's fields into an e4m3 byte, which divides it by 64.
_WIDENING_LOSS = 64.0
_WIDENED = replace(E2M1, name="e2m1 as e4m3", min_exponent=E4M3.min_exponent, max_value=E2M1.max_value / _WIDENING_LOSS)
_LARGEST_FLOAT32_SCALE = 187  # up to this scale byte, no product of fp4 values overflows float32


@Operator
def mx_matmul(
    a: MXArray,
    b: MXArray,
    bias: Any = None,
    *,
    chip: ChipLike = "950",
    out_dtype: Any = "float32",
    schedule: ScheduleLike = None,
) -> Call:
    """`a @ b + bias` for fp8 by fp8, fp4 by fp4, or fp8 by e2m1 (A8W4). Leading axes broadcast.

    Both operands have their blocks along K: the last axis of `a`, and the one before last of `b`. For weights that
    were quantised as [n, k], pass `w.mT`. `bias` broadcasts and starts the accumulators, so it may be the float32
    result of an earlier part of K.
    """
    output = FLOAT32 if out_dtype is None else get_format(out_dtype, "out_dtype")
    return prepare_mx("mx_matmul", PRODUCT_WITH_BIAS, a, b, bias, get_chip(chip), output, as_schedule(schedule))


def prepare_mx(
    operator: str,
    roles: Roles,
    a: MXArray,
    b: MXArray,
    bias: Any,
    chip: Chip,
    output: Format,
    schedule: Schedule | None,
    out: np.ndarray | None = None,
) -> Call:
    _check_blocks(a, "a", -1)
    _check_blocks(b, "b", -2)
    bias = None if bias is None else as_array(bias, roles.addends[0])
    signatures = signature(a.elements), signature(b.elements), signature(bias)
    planned = _plan(operator, roles.addends[0], *signatures, chip, output, schedule)

    def compute(raw: bool) -> np.ndarray:
        scales = _scale_bytes(a), _scale_bytes(b)
        if a.format.bits != b.format.bits:
            return _widened_product(planned, a.elements, b.elements, bias, scales, raw)
        chosen = planned
        if a.format.bits == 4 and max(each.max(initial=0) for each in scales) <= _LARGEST_FLOAT32_SCALE:
            chosen = replace(planned, recipe=_with_few_bits(planned.recipe))
        return chosen.compute(chosen.recipe.raw if raw else chosen.recipe, a.elements, b.elements, bias, scales, out)

    def reference() -> np.ndarray:
        return planned.compute(REFERENCE, a.elements, b.elements, bias, (_scale_bytes(a), _scale_bytes(b)), out)

    def products() -> Iterator[Product]:
        return matrix_products(Factor.of_mx(a), Factor.of_mx(b.mT), bias)

    return Call(
        planned.plan,
        lambda: compute(raw=False),
        reference,
        lambda: compute(raw=True),
        roles,
        k_orders,
        products=products,
    )


def dequantized(x: Any) -> Any:
    """An MXArray's values in float64, or any other operand as it is."""
    return x.dequantize(FLOAT64) if isinstance(x, MXArray) else x


def unquantized_mx(a: Any, b: Any, bias: Any = None, c: Any = None, **options: Any) -> np.ndarray:
    """The product in float64, of operands that need not have been quantised. `mmad` calls its bias `c`."""
    a, b, start = as_array(dequantized(a), "a"), as_array(dequantized(b), "b"), c if bias is None else bias
    out = allocate(product_shape(a.shape, b.shape), FLOAT64)
    return multiply(REFERENCE, a, b, None if start is None else widen(as_array(start, "bias")), out)


mx_matmul.unquantized = unquantized_mx


def _check_blocks(x: Any, name: str, axis: int) -> None:
    if not isinstance(x, MXArray):
        raise invalid(f"{name} must be an MXArray, got {type(x).__name__}; mx_quantize makes one")
    if x.ndim < 2:
        raise invalid(f"{name} must have at least 2 axes, got shape {x.shape}")
    if x.axis != x.ndim + axis:
        raise invalid(
            f"{name} has its blocks along axis {x.axis}, but they must run along K: quantise with axis={axis}"
        )


def _scale_bytes(x: MXArray) -> np.ndarray:
    """One byte per 32 of K, with K padded to a multiple of 64 as the instruction needs."""
    scales = x.paired_scales()
    if x.block_size == MX_BLOCK:
        return scales
    pairs = ceil_div(x.shape[x.axis], 2 * MX_BLOCK)
    return scales.take(np.arange(2 * pairs) // (x.block_size // MX_BLOCK), x.axis)


@lru_cache(maxsize=256)
def _plan(
    operator: str,
    bias_name: str,
    a: Signature,
    b: Signature,
    bias: Signature | None,
    chip: Chip,
    output: Format,
    schedule: Schedule | None,
) -> PlannedProduct:
    formats = formats_of(a, b)
    widened = formats[0].bits != formats[1].bits
    if widened and formats[1] != E2M1:
        raise invalid(f"MX products are fp8 by fp8, fp4 by fp4 or fp8 by e2m1, got {formats[0]} by {formats[1]}")
    require_format("out_dtype", output, (FLOAT32, *HALVES), "mx_matmul")
    unit = chip.unit(f"mxfp{formats[0].bits}")
    cube = Cube.of_unit(chip, unit, formats).writing(output, output)
    shape, k = product_shape(a[0], b[0]), a[0][-1]
    regions = () if schedule is None else schedule.regions(shape[-2], shape[-1], k, chip.cores)
    if any(ks.start % (2 * MX_BLOCK) for region in regions for ks in k_ranges(region.partials)):
        raise invalid(f"an MX product can only be cut at multiples of {2 * MX_BLOCK} in K, got {schedule}")
    steps = check_start(bias, bias_name, shape, integer=False)
    plan = cube.plan(operator, shape, k, more_steps=steps, claims=(_SCALES, _WIDENING) if widened else (_SCALES,))
    recipe = replace(cube.recipe, b_format=_WIDENED if widened else None)
    return PlannedProduct(plan, recipe, shape, steps.get(bias_name, ()), schedule)


@lru_cache(maxsize=64)
def _with_few_bits(recipe: Recipe) -> Recipe:
    return replace(recipe, arithmetic=replace(recipe.arithmetic, few_bits=True))


def _widened_product(
    planned: PlannedProduct, a: np.ndarray, b: np.ndarray, bias: np.ndarray | None, scales: Scales, raw: bool
) -> np.ndarray:
    recipe = planned.recipe
    start = as_start(bias, planned.start_steps, recipe)
    if start is not None:
        start = elementwise(
            _times, (1 / _WIDENING_LOSS, Storing(FLOAT32, (), FLOAT32)), [start], allocate(start.shape, FLOAT32)
        )
    sums = planned.compute(recipe.raw, a, b, start, scales)
    final = recipe.raw if raw else recipe
    out = sums if final.format == FLOAT32 else allocate(sums.shape, final.format)
    return elementwise(_times, (_WIDENING_LOSS, Storing(FLOAT32, final.output_steps, final.format)), [sums], out)


def _times(factor: float, storing: Storing, x: Value) -> Value:
    return storing.code((x.view(F32) * factor).view(U32))
