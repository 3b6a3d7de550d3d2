"""npu_quant_matmul and npu_weight_quant_batchmatmul."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, bits_of, format_of
from cubesim.formats.catalog import E8M0, FLOAT32, INT4, INT8, INT32, UINT8, Format
from cubesim.formats.mx import BLOCK_SIZE, MXArray
from cubesim.ops.compose import operator
from cubesim.ops.matmul.mx import mx_matmul
from cubesim.ops.quant.fixpipe import fixpipe
from cubesim.ops.quant.matmul import quant_matmul
from cubesim.ops.quant.param import are_signed
from cubesim.ops.quant.stored import int8_words, scale_or_words, with_offset
from cubesim.ops.unmodelled import refuse_unless, refuse_unmodelled
from cubesim.torch.npu.definition import Stored, npu_operator
from cubesim.torch.npu.dtypes import elements, format_named, read, stored
from cubesim.torch.settings import Settings
from cubesim.torch.table import Lowering, one_call
from cubesim.torch.tensors import HALVES

_MAX_LAST_AXIS = 65535


def is_microscaled(scale: Tensor | None, dtype: Any) -> bool:
    if dtype is not None:
        return format_named(dtype, "scale_dtype") == E8M0
    return scale is not None and scale.dtype == torch.float8_e8m0fnu


def microscaled(x: np.ndarray, scales: Any, axis: int) -> MXArray:
    if scales is None:
        raise invalid("microscaled operands need the scales of both sides")
    scale_bytes = bits_of(as_array(scales, "the scales"))
    if scale_bytes.ndim == x.ndim and scale_bytes.shape[axis] * BLOCK_SIZE >= x.shape[axis]:
        return MXArray.from_block_scales(x, scale_bytes, axis)
    paired = scale_bytes.shape[-3:]
    return MXArray(
        x, np.broadcast_to(scale_bytes, x.shape[:-2] + paired) if scale_bytes.ndim == 3 else scale_bytes, axis
    )


def written_format(output: Format, scale: np.ndarray | None) -> Format:
    """Fixpipe saturates to uint8 if its words say so, whatever the type of the tensor that it writes to."""
    is_unsigned = scale is not None and scale.dtype == np.uint64 and not are_signed(scale).any()
    return UINT8 if output == INT8 and is_unsigned else output


def stored_as(output: Format, written: Format) -> Stored:
    return Stored(lambda y: stored(y) if output == written else y.view(torch.int8), lambda y: read(y, written))


@npu_operator("Tensor", on_cube=True)
def npu_quant_matmul(
    settings: Settings, x1: Tensor, x2: Tensor, scale: Tensor, *, offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None, bias: Tensor | None = None, output_dtype: int | None = None,
    x1_dtype: int | None = None, x2_dtype: int | None = None, pertoken_scale_dtype: int | None = None,
    scale_dtype: int | None = None, group_sizes: list[int] | None = None, y_scale: Tensor | None = None,
) -> Lowering:  # fmt: skip
    refuse_unmodelled(y_scale=y_scale)
    for name, x in (("x1", x1), ("x2", x2)):
        if not 2 <= x.ndim <= 6 or x.shape[-1 if x.stride(-1) == 1 else -2] > _MAX_LAST_AXIS:
            raise invalid(f"{name} must have 2 to 6 axes, the last at most {_MAX_LAST_AXIS}, got {tuple(x.shape)}")
    if group_sizes and len(group_sizes) != 3:
        raise invalid(f"group_sizes must be [m, n, k], got {group_sizes}")
    rows, columns, group_size = group_sizes or (0, 0, 0)
    a, b = elements(x1, "x1", x1_dtype), elements(x2, "x2", x2_dtype)
    output = INT8 if output_dtype is None else format_named(output_dtype, "output_dtype")
    b_scale = None if is_microscaled(scale, scale_dtype) else scale_or_words(scale, "scale")
    written = written_format(output, b_scale)
    options: dict[str, Any] = {"chip": settings.chip, "out_dtype": written, "finish": stored_as(output, written)}
    if b_scale is None:
        refuse_unmodelled(offset=offset)
        refuse_unless("a microscaled group size", group_size, 0, BLOCK_SIZE)
        return one_call(mx_matmul, microscaled(a, pertoken_scale, -1), microscaled(b, scale, -2), bias, **options)
    if output == INT32:  # the accumulators themselves
        refuse_unmodelled(offset=offset, pertoken_scale=pertoken_scale)
        return one_call(quant_matmul, a, b, bias, kernel="stock", **options)
    if (format_of(a, "x1"), format_of(b, "x2")) == (INT8, INT4):
        if offset is None:
            raise invalid("int8 by int4 needs an offset: 8 times the sum of each dequantised column")
        options["correction"] = offset
    else:
        b_scale = with_offset(b_scale, offset, output)
    if group_size:
        options |= {"group_size": group_size, "block_size": max(rows, columns, 1)}
    return one_call(quant_matmul, a, b, bias, a_scale=pertoken_scale, b_scale=b_scale, kernel="stock", **options)


@operator
def requantised_matmul(
    x: Any, weight: Any, bias: Any, words: Any, b_scale: Any, b_offset: Any, group_size: Any, *, chip: Any
) -> Any:
    scales = {"b_scale": b_scale, "b_offset": b_offset, "group_size": group_size}
    sums = quant_matmul(x, weight, bias, kernel="stock", chip=chip, out_dtype=FLOAT32, **scales)
    return fixpipe(sums, INT8, param=words, chip=chip)


@npu_operator("Tensor", on_cube=True)
def npu_weight_quant_batchmatmul(
    settings: Settings, x: Tensor, weight: Tensor, antiquant_scale: Tensor, antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None, quant_offset: Tensor | None = None, bias: Tensor | None = None,
    antiquant_group_size: int = 0, inner_precise: int = 0, weight_dtype: int | None = None,
) -> Lowering:  # fmt: skip
    refuse_unless("inner_precise", inner_precise, 0)
    if x.dtype not in HALVES or x.ndim != 2 or weight.ndim != 2:
        raise invalid(
            f"x and weight must be matrices, and x 16-bit; got {x.dtype} {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    if antiquant_group_size and (antiquant_group_size % 32 or not 0 < antiquant_group_size < x.shape[1]):
        raise invalid(f"antiquant_group_size must be 0, or a multiple of 32 below k; got {antiquant_group_size}")
    if bias is not None and bias.dtype != (wanted := x.dtype if x.dtype == torch.float16 else torch.float32):
        raise invalid(f"bias must be {wanted} for {x.dtype} x, got {bias.dtype}")
    b = elements(weight, "weight", weight_dtype)
    options: dict[str, Any] = {
        "b_scale": antiquant_scale,
        "b_offset": antiquant_offset,
        "group_size": antiquant_group_size or None,
    }
    if quant_scale is not None:
        words = int8_words(quant_scale, quant_offset, "quant_scale")
        return one_call(requantised_matmul, x, b, bias, words, chip=settings.chip, **options)
    if quant_offset is not None:
        raise invalid("quant_offset needs quant_scale")
    return one_call(quant_matmul, x, b, bias, kernel="stock", chip=settings.chip, **options)
