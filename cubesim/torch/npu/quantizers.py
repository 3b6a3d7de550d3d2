"""The npu_* operators that quantise and pack."""

from typing import Any

import torch
from torch import Tensor

from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, bits_of
from cubesim.formats.catalog import INT4, INT8
from cubesim.formats.mx import MXArray
from cubesim.ops.quant.param import pack_quant_param
from cubesim.ops.unmodelled import refuse_unless
from cubesim.ops.vector.casts import mx_quantize
from cubesim.ops.vector.dynamic_quant import dynamic_quant
from cubesim.ops.vector.quantize import quantize
from cubesim.torch.npu.definition import Stored, npu_operator
from cubesim.torch.npu.dtypes import TYPE_CONSTANTS, format_named, read, stored
from cubesim.torch.settings import Settings
from cubesim.torch.table import Lowering, one_call
from cubesim.torch.tensors import HALVES

_MX_ROUNDINGS = {"rint": "even", "round": "away", "floor": "floor"}


@npu_operator("(Tensor, Tensor)")
def npu_dynamic_quant(
    settings: Settings, input: Tensor, *, smooth_scales: Tensor | None = None, group_index: Tensor | None = None,
    dst_type: int | None = None, quant_mode: str = "pertoken", dst_type_max: float = 0.0,
) -> Lowering:  # fmt: skip
    refuse_unless("quant_mode", quant_mode, "pertoken", "pertensor")
    if input.dtype not in HALVES or input.ndim < 2:
        raise invalid(f"input must be 16-bit with two or more axes, got {input.dtype} of shape {tuple(input.shape)}")
    format = INT8 if dst_type is None else format_named(dst_type, "dst_type")
    per_tensor = quant_mode == "pertensor"
    shape = (1,) if per_tensor else input.shape[:-1]
    finish = Stored(
        lambda results: (stored(results[0]), results[1].reshape(shape)),
        lambda results: (read(results[0], format), results[1]),
    )
    options = {
        "smooth": smooth_scales,
        "group_ends": group_index,
        "per_tensor": per_tensor,
        "dst_type_max": dst_type_max,
    }
    return one_call(dynamic_quant, input, format, finish=finish, chip=settings.chip, **options)


@npu_operator("Tensor")
def npu_quantize(
    settings: Settings, input: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int = 1,
    div_mode: bool = True,
) -> Lowering:  # fmt: skip
    format = format_named(dtype, "dtype")
    if div_mode and format == INT4:
        raise invalid("int4 needs div_mode=False")
    if not div_mode and format.is_integer and format not in (INT8, INT4):
        raise invalid(f"div_mode=False gives int8 or int4, not {format}")
    options = {"axis": -1 if scales.numel() == 1 else axis if div_mode else min(axis, -1), "divide": div_mode}
    finish = Stored(stored, lambda codes: read(codes, format))
    return one_call(quantize, input, scales, zero_points, format, finish=finish, chip=settings.chip, **options)


@npu_operator("(Tensor, Tensor)")
def npu_dynamic_mx_quant(
    settings: Settings, input: Tensor, *, axis: int = -1, round_mode: str = "rint",
    dst_type: int = TYPE_CONSTANTS["float4_e2m1fn_x2"], block_size: int = 32, scale_alg: int | None = 0,
    dst_type_max: float = 0.0, max_low_bound: float = 0.0,
) -> Lowering:  # fmt: skip
    refuse_unless("round_mode", round_mode, *_MX_ROUNDINGS)
    settings.chip.unit("mxfp8")
    format = format_named(dst_type, "dst_type")

    def write(result: MXArray) -> tuple[Tensor, Tensor]:
        return stored(result.elements), stored(bits_of(result.scales))

    def as_mx(results: Any) -> MXArray:
        return MXArray(read(results[0], format), results[1], axis, block_size)  # type: ignore[arg-type]

    return one_call(
        mx_quantize, input, format, axis=axis, block_size=block_size, scale_alg=scale_alg or 0,
        rounding=_MX_ROUNDINGS[round_mode], dst_type_max=dst_type_max, max_low_bound=max_low_bound, chip=settings.chip,
        finish=Stored(write, as_mx),
    )  # fmt: skip


@npu_operator("Tensor")
def npu_trans_quant_param(
    settings: Settings, scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0
) -> Lowering:
    refuse_unless("round_mode", round_mode or 0, 0, 1)
    if any(x is not None and x.dtype != torch.float32 for x in (scale, offset)):
        raise invalid("scale and offset must be float32")
    rounding = "even" if round_mode else "truncate"
    return Lowering((), lambda: pack_quant_param(scale, offset, rounding=rounding).view(torch.int64))


@npu_operator("Tensor")
def npu_convert_weight_to_int4pack(settings: Settings, weight: Tensor, inner_k_tiles: int = 0) -> Lowering:
    refuse_unless("inner_k_tiles", inner_k_tiles, 0)
    if weight.dtype != torch.int32 or weight.ndim not in (2, 3) or not weight.is_contiguous():
        raise invalid(f"weight must be a contiguous int32 matrix, got {weight.dtype} of shape {tuple(weight.shape)}")
    return Lowering((), lambda: stored(as_array(weight.to(torch.uint8) & 15, "weight").view(INT4.dtype)))
