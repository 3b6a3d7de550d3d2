"""torch_npu's numbers for element types, and its ways to store those that torch lacks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, bits_of, to_tensor
from cubesim.formats.catalog import INT4, INT32, UINT8, Format, get_format
from cubesim.formats.nibbles import pack_nibbles, unpack_nibbles
from cubesim.ops.quant.stored import unpacked

# 256 plus the ACL code, by their names in torch_npu.
TYPE_CONSTANTS = {
    "float32": 256, "float16": 257, "int8": 258, "int32": 259, "uint8": 260, "int64": 265, "uint64": 266,
    "bfloat16": 283, "int4": 285, "hifloat8": 290, "float8_e5m2": 291, "float8_e4m3fn": 292, "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296, "float4_e1m2fn_x2": 297,
}  # fmt: skip
# Through torch's dispatcher, a torch.dtype arrives as its place in ScalarType.
_SCALAR_TYPES = {
    0: "uint8", 1: "int8", 3: "int32", 4: "int64", 5: "float16", 6: "float32", 12: "qint8", 13: "quint8", 14: "qint32",
    15: "bfloat16", 16: "quint4x2", 23: "float8_e5m2", 24: "float8_e4m3fn", 44: "float8_e8m0fnu",
    45: "float4_e2m1fn_x2",
}  # fmt: skip
_NAMES = _SCALAR_TYPES | {number: name for name, number in TYPE_CONSTANTS.items()}
_OWN_NAMES = {
    "qint8": "int8", "quint8": "uint8", "qint32": "int32", "quint4x2": "int4", "float4_e2m1fn_x2": "float4_e2m1fn",
    "float4_e1m2fn_x2": "float4_e1m2",
}  # fmt: skip


def format_named(dtype: Any, name: str) -> Format:
    """From a torch.dtype, or either kind of number for one."""
    text = _NAMES.get(dtype) if isinstance(dtype, int) else str(dtype).removeprefix("torch.")
    if text is None:
        raise invalid(f"cubesim does not model {name} {dtype}")
    return get_format(_OWN_NAMES.get(text, text), name)


def elements(x: Tensor, name: str, dtype: Any = None) -> np.ndarray:
    """A quantised operand, one element a byte. An int32 holds eight int4 values; `dtype` says what bytes hold."""
    if x.dtype == torch.float4_e2m1fn_x2:
        x, dtype = x.view(torch.uint8), x.dtype
    array = as_array(x, name)
    if array.dtype == INT32.dtype and (dtype is None or format_named(dtype, f"{name}'s dtype") == INT4):
        return unpacked(array)
    if dtype is None:
        return array
    format = format_named(dtype, f"{name}'s dtype")
    if array.itemsize != format.dtype.itemsize:
        raise invalid(f"{name} is {array.dtype}, which does not hold {format}")
    return unpacked(array, format) if format.bits == 4 else array.view(format.dtype)


def stored(codes: Any) -> Tensor:
    """int4 goes eight to an int32, other 4-bit types two to a byte, and hifloat8 into bytes."""
    if isinstance(codes, Tensor):
        return codes.contiguous()
    format = get_format(codes.dtype)
    if format.bits == 4:
        count = 8 if format == INT4 else 2
        if codes.shape[-1] % count:
            raise invalid(f"the last axis must be a multiple of {count} to pack {format}, got {codes.shape[-1]}")
        return to_tensor(np.ascontiguousarray(pack_nibbles(codes)).view((INT32 if format == INT4 else UINT8).dtype))
    return to_tensor(np.ascontiguousarray(codes if hasattr(torch, codes.dtype.name) else bits_of(codes)))


def read(codes: Tensor | None, format: Format) -> np.ndarray | None:
    """The way back from `stored`."""
    if codes is None:
        return None
    array = as_array(codes.contiguous(), "the output")
    return unpack_nibbles(array.view(np.uint8), format) if format.bits == 4 else array.view(format.dtype)
