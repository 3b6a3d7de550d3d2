"""Quantised matmul: narrow operands on the cube, scales on the vector unit or in Fixpipe."""

from functools import lru_cache, partial
from typing import Any

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.arrays import as_array
from cubesim.formats.catalog import BFLOAT16, E4M3, E5M2, FLOAT16, HIFLOAT8, INT4, INT8, UINT8, get_format
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.ops.matmul.mmad import plan_mmad
from cubesim.ops.matmul.product import PlannedProduct, Signature, formats_of, product_shape, signature
from cubesim.ops.plan import Call, Operator
from cubesim.ops.quant.expansion import SplitActivations, plan_expansion, stock_kernel_expands
from cubesim.ops.quant.operands import Operands, holds_words
from cubesim.ops.quant.pipeline import Pipeline, Request, reference
from cubesim.ops.quant.sums import plan_scaled_sums
from cubesim.ops.quant.variants import KERNELS, other_kernels, scale_mistakes
from cubesim.ops.quant.weights import plan_rebuilt_weights
from cubesim.ops.traits import Roles

ROLES = Roles(factors=("a", "b"), addends=("bias",), scales=("a_scale", "b_scale", "b_offset"))

_PARTNERS = {
    **dict.fromkeys((INT8, FLOAT16, BFLOAT16), (INT8, INT4)),
    **dict.fromkeys((E4M3, E5M2), (E4M3, E5M2)),
    INT4: (INT4,),
    HIFLOAT8: (HIFLOAT8,),
}


@Operator
def quant_matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    a_scale: Any = None,
    b_scale: Any = None,
    b_offset: Any = None,
    correction: Any = None,
    group_size: int | None = None,
    block_size: int | None = None,
    scale_unit: str | None = None,
    kernel: str = "catlass",
    chip: ChipLike = "910b",
    out_dtype: Any = None,
) -> Call:
    """`a @ b` of quantised operands, dequantised as the device does. Batch axes broadcast.

    int8 x int8, int8 x int4, int4 x int4 and the 950's 8-bit floats give `acc * b_scale * a_scale + bias`, each step
    in float32, cast to `out_dtype` (float16 by default). An int32 bias starts the accumulator instead.
    `scale_unit="fixpipe"` applies `b_scale`, numbers or packed words, on the way out of the cube.
    A float16 or bfloat16 `a` multiplies `(b + b_offset) * b_scale`, rounded to a's type.

    `kernel="stock"` chooses as npu_quant_matmul and npu_weight_quant_batchmatmul do: Fixpipe where there is only
    `b_scale`, and on the 910B `kernel="expanded"` for int8 x int4 and for 16-bit `a` with few rows. That kernel writes
    `a` as narrow digits. For int8 x int4 it adds `correction`, by default 8 times the sum of each dequantised column.

    A scale is one value, or one per row of `a` or column of `b`. With `group_size` it may change along K, as
    [m, groups] or [groups, n]; `block_size` rows or columns (by default `group_size`) may then share a value.
    """
    a, b, chip = as_array(a, "a"), as_array(b, "b"), get_chip(chip)
    signatures = (a.shape, a.dtype), (b.shape, b.dtype)
    shape = _plan_product(*signatures, chip).matrix_shape
    given = {"a_scale": a_scale, "b_scale": b_scale, "b_offset": b_offset, "correction": correction}
    operands = Operands.parse(a, b, bias, shape, group_size, block_size, given)
    if scale_unit not in (None, "vector", "fixpipe"):
        raise invalid(f"scale_unit must be 'vector' or 'fixpipe', got {scale_unit!r}")
    if not isinstance(kernel, str) or kernel not in KERNELS:
        raise invalid(f"kernel must be one of {', '.join(KERNELS)}, got {kernel!r}")
    scales = tuple([(name, signature(each.values)) for name, each in operands.scales.items()])
    output = None if out_dtype is None else get_format(out_dtype, "out_dtype")
    pipeline = _choose(
        Request(*signatures, signature(operands.bias), scales, operands.group_size, scale_unit, kernel, chip, output)
    )
    accumulator = pipeline.accumulator_format
    return Call(
        pipeline.plan,
        partial(pipeline.run, operands, pipeline.plan.format),
        partial(pipeline.reference, operands),
        None if accumulator is None else partial(pipeline.run, operands, accumulator),
        ROLES,
        partial(other_kernels, quant_matmul),
        partial(scale_mistakes, operands),
        products=partial(pipeline.products, operands),
    )


def unquantized_matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    group_size: Any = None,
    block_size: Any = None,
    out_dtype: Any = None,
    **options: Any,
) -> np.ndarray:
    """`quant_matmul` in float64, of operands that need not have been rounded to their codes."""
    a, b = as_array(a, "a"), as_array(b, "b")
    scales = {name: options.get(name) for name in ROLES.scales}
    operands = Operands.parse(a, b, bias, product_shape(a.shape, b.shape), group_size, block_size, scales)
    requantises = out_dtype is not None and get_format(out_dtype, "out_dtype") in (INT8, UINT8)
    return reference(operands, out_dtype=out_dtype) if requantises else reference(operands)


quant_matmul.unquantized = unquantized_matmul


@lru_cache(maxsize=512)
def _plan_product(a: Signature, b: Signature, chip: Chip) -> PlannedProduct:
    """The bare product, with integer weights entering the cube in a's type."""
    a_format, b_format = formats_of(a, b)
    if b_format not in _PARTNERS.get(a_format, ()):
        raise invalid(
            f"a is {a_format} and b is {b_format}; quant_matmul takes int8, float16 or bfloat16 x int8 or int4, "
            "int4 x int4, and 8-bit floats on the 950"
        )
    return plan_mmad(a, (b[0], a[1]) if b_format.is_integer else b, None, chip)


@lru_cache(maxsize=512)
def _choose(request: Request) -> Pipeline:
    for name, (_, dtype) in request.scales:
        # torch hands words over as int64, but a list of whole numbers is int64 too.
        is_meant = request.scale_unit == "fixpipe" or (request.scale_unit is None and dtype == np.uint64)
        if holds_words(dtype) and not (name == "b_scale" and is_meant):
            raise invalid(
                f"{name} holds 64-bit integers; pass floats, or packed words as b_scale with scale_unit='fixpipe'"
            )
    if request.kernel == "expanded" or (request.kernel == "stock" and stock_kernel_expands(request)):
        planner: Any = plan_expansion
    else:
        planner = plan_scaled_sums if request.a[1].itemsize == 1 else plan_rebuilt_weights
    pipeline = planner(request, _plan_product(request.a, request.b, request.chip))
    if request.scale("correction") and not isinstance(pipeline, SplitActivations):
        raise invalid("correction is only for the kernel that splits int8 a for int4 b; pass kernel='expanded'")
    return pipeline
