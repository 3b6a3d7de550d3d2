"""The interpreter's float operations, as cubesim's operators."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from cubesim import vector
from cubesim.errors import invalid
from cubesim.formats.catalog import BFLOAT16, E2M1, E8M0, FLOAT32, get_format
from cubesim.formats.convert import cast, widen
from cubesim.formats.mx import BLOCK_SIZE, MXArray
from cubesim.formats.nibbles import unpack_nibbles
from cubesim.hardware.chip import Chip
from cubesim.ops.matmul.mmad import mmad
from cubesim.triton.handles import dtype_of, handle_of, values_of

_ROUNDINGS = {"RTZ": "truncate", "RTA": "away"}
_SYMBOL = re.compile(r"__hmf_(?:fast_)?(\w+?)(?:_rn)?(?:_fp32|_fp16|Dh|Db|f)?$")
# Library functions that torch has under another name, or not at all.
_LIBRARY: dict[str, Callable[..., torch.Tensor]] = {
    "recip": torch.reciprocal,
    "rcp": torch.reciprocal,
    "rint": torch.round,
    "nearbyint": torch.round,
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "finite": torch.isfinite,
    "exp10": lambda x: 10**x,
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "ilogb": lambda x: x.frexp().exponent - 1,
}


def _on_vector_unit(operator: Callable[..., np.ndarray], in_float64: Callable[..., np.ndarray]) -> Any:
    def method(self: "Arithmetic", *operands: TensorHandle) -> TensorHandle:
        values, result_type = [values_of(operand) for operand in operands], operands[0].dtype
        if result_type.is_bf16() and self.chip.vector.triton_keeps_bfloat16_wide:
            wide = operator(*(widen(self.unrounded(operand), FLOAT32) for operand in operands), chip=self.chip)
            result = handle_of(cast(wide, BFLOAT16, saturate=self.chip.saturate), result_type)
            result.attr["unrounded"] = wide, self.loop_edges
            return result
        if values[0].itemsize == 8:
            return handle_of(in_float64(*values), result_type)
        return handle_of(operator(*values, chip=self.chip, out_dtype=values[0].dtype), result_type)

    return method


def _correctly_rounded(function: Callable[..., torch.Tensor]) -> Any:
    return lambda self, x: self.rounded(function, [x], x.dtype)


class Arithmetic:
    """The builder's methods that compute with floats."""

    chip: Chip
    loop_edges: int  # counts the starts and ends of iterations

    create_fadd = _on_vector_unit(vector.add, np.add)
    create_fsub = _on_vector_unit(vector.sub, np.subtract)
    create_fmul = _on_vector_unit(vector.mul, np.multiply)
    create_fdiv = create_precise_divf = _on_vector_unit(vector.divide, np.divide)
    create_fma = _on_vector_unit(vector.mul_add, lambda a, b, c: a * b + c)
    create_exp = _on_vector_unit(vector.exp, np.exp)
    create_exp2 = _on_vector_unit(vector.exp2, np.exp2)
    create_log = _on_vector_unit(vector.ln, np.log)
    create_log2 = _on_vector_unit(vector.log2, np.log2)
    create_sqrt = create_precise_sqrt = _on_vector_unit(vector.sqrt, np.sqrt)
    create_rsqrt = _on_vector_unit(vector.rsqrt, lambda x: 1 / np.sqrt(x))
    create_erf = _on_vector_unit(vector.erf, vector.erf.reference)
    create_sin, create_cos = _correctly_rounded(torch.sin), _correctly_rounded(torch.cos)

    def unrounded(self, x: TensorHandle) -> np.ndarray:
        """The compiler drops a cast to bfloat16 that is undone at once, but not across the edge of a loop."""
        wide, loop_edges = x.attr.get("unrounded", (None, None))
        return wide if loop_edges == self.loop_edges else values_of(x)

    def create_maxnumf(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self.binary_op(left, right, np.fmax)

    def create_minnumf(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self.binary_op(left, right, np.fmin)

    # What reaches these three is exact: integer arithmetic, comparisons, floor, the remainder and the like.
    def unary_op(self, x: TensorHandle, function: Callable[..., np.ndarray]) -> TensorHandle:
        return handle_of(function(values_of(x)), x.dtype)

    def binary_op(self, left: TensorHandle, right: TensorHandle, function: Callable[..., np.ndarray]) -> TensorHandle:
        values = values_of(left)
        result = function(values, values_of(right))
        return handle_of(result if result.dtype == bool else result.astype(values.dtype, copy=False), left.dtype)

    def ternary_op(self, first: Any, second: Any, third: Any, function: Callable[..., np.ndarray]) -> TensorHandle:
        result = function(values_of(first), values_of(second), values_of(third))
        return handle_of(result.astype(values_of(third).dtype, copy=False), third.dtype)

    def constant(self, value: float, triton_type: Any) -> TensorHandle:
        return handle_of(cast(np.array([value], np.float64), dtype_of(triton_type)), triton_type)

    def get_bf16(self, value: float) -> TensorHandle:
        return self.constant(value, tl.bfloat16)

    def get_fp8e4nv(self, value: float) -> TensorHandle:
        return self.constant(value, tl.float8e4nv)

    def get_fp8e5(self, value: float) -> TensorHandle:
        return self.constant(value, tl.float8e5)

    def cast_impl(self, source: TensorHandle, target: Any, mode: Any = None, saturate: bool = False) -> TensorHandle:
        x, dtype = self.unrounded(source) if target.scalar.is_fp32() else values_of(source), dtype_of(target)
        x = x.view(np.uint8) if x.dtype == bool else x
        if x.size > 1 and not self.chip.has("fp8"):
            for side in (source.dtype.scalar, target.scalar):
                if side.is_fp8() or side.is_fp64():
                    raise invalid(f"{self.chip} cannot cast to or from {side}; that takes chip='950'")
        if target.scalar.is_floating():
            rounding = _ROUNDINGS.get(getattr(mode, "name", ""), "even")
            result = cast(x, dtype, rounding=rounding, saturate=saturate or self.chip.saturate)
        elif x.dtype.kind in "iu" and not saturate:
            result = x.astype(dtype)
        else:  # only a narrow integer wraps around
            result = cast(x, dtype, rounding="truncate", saturate=saturate or dtype.itemsize >= 4)
        handle = handle_of(result, target)
        handle.attr["cast"] = source, mode
        return handle

    create_fp_to_fp = cast_impl

    def create_annotation_mark(self, handle: TensorHandle, name: str, value: Any) -> None:
        """The other hints concern speed alone."""
        if name == "overflow_mode" and value == "saturate" and "cast" in handle.attr:
            source, mode = handle.attr["cast"]
            handle.data = self.cast_impl(source, handle.dtype, mode, saturate=True).data

    def create_dot(self, a: TensorHandle, b: TensorHandle, start: TensorHandle, precision: Any, _: int) -> TensorHandle:
        hf32 = a.dtype.is_fp32() and precision.name in ("TF32", "HF32")
        total = mmad(values_of(a), values_of(b), _accumulator(start), chip=self.chip, hf32=hf32)
        return self._stored_like(total, start)

    def create_dot_scaled(
        self, a: Any, a_scale: Any, a_format: Any, b: Any, b_scale: Any, b_format: Any, _: bool, *rest: Any
    ) -> TensorHandle:
        a_packs_k, b_packs_k, start = rest
        left = _scaled_operand(a, a_scale, a_format.name, -1 if a_packs_k else -2, -1)
        right = _scaled_operand(b, b_scale, b_format.name, -2 if b_packs_k else -1, -2)
        if isinstance(left, MXArray) and isinstance(right, MXArray) and self.chip.has("mxfp8"):
            return self._stored_like(mmad(left, right, _accumulator(start), chip=self.chip), start)
        # Otherwise the vector unit applies the scales, in the 16-bit type of either operand.
        half = next((x.dtype for x in (left, right) if not isinstance(x, MXArray)), dtype_of(tl.bfloat16))
        left, right = (cast(x.dequantize() if isinstance(x, MXArray) else x, half) for x in (left, right))
        return self._stored_like(mmad(left, right, _accumulator(start), chip=self.chip), start)

    def _stored_like(self, total: np.ndarray, start: TensorHandle) -> TensorHandle:
        dtype = dtype_of(start.dtype)
        return handle_of(
            total if total.dtype == dtype else cast(total, dtype, saturate=self.chip.saturate), start.dtype
        )

    def create_extern_elementwise(self, _: str, __: str, symbol: str, args: Any, result_type: Any, *___: Any) -> Any:
        name = match[1] if (match := _SYMBOL.match(symbol)) else symbol
        names = (name, f"{name}f")  # the suffix of float32 may belong to the name, as in erf
        found = (_LIBRARY.get(each) or getattr(torch.special, each, getattr(torch, each, None)) for each in names)
        function = next((each for each in found if callable(each)), None)
        if function is None or not args[0].dtype.is_floating():
            raise invalid(f"cubesim.triton does not model the library function {symbol}")
        if name == "nextafter":
            return self.binary_op(*args, np.nextafter)  # type: ignore[call-arg]
        return self.rounded(function, args, result_type)

    def rounded(self, function: Callable[..., torch.Tensor], args: list[TensorHandle], result_type: Any) -> Any:
        """A library function, taken to be correctly rounded."""
        result = function(*(torch.tensor(widen(values_of(arg)), device="cpu") for arg in args)).numpy()
        dtype = dtype_of(result_type)
        return handle_of(result.astype(dtype) if dtype.kind in "biu" else cast(result, dtype), result_type)


def _accumulator(start: TensorHandle) -> np.ndarray:
    return start.data if start.dtype.is_int() else widen(values_of(start), FLOAT32)


def _scaled_operand(x: TensorHandle, scale: Any, name: str, packed_axis: int, k_axis: int) -> np.ndarray | MXArray:
    """Scales are `[rows or columns, blocks of K]`."""
    elements = values_of(x)
    if name == "E2M1":
        elements = np.moveaxis(unpack_nibbles(np.moveaxis(elements, packed_axis, -1), E2M1), -1, packed_axis)
    rows = np.moveaxis(elements, k_axis, -1)
    if elements.itemsize == 2:
        if scale is None:
            return elements
        factors = _scale_bytes(scale).view(E8M0.dtype).repeat(rows.shape[-1] // scale.data.shape[-1], -1)
        return np.moveaxis(vector.mul(rows, factors, out_dtype=get_format(elements.dtype)), -1, k_axis)
    ones = np.full((*rows.shape[:-1], max(rows.shape[-1] // BLOCK_SIZE, 1)), 127, np.uint8)
    scales = ones if scale is None else _scale_bytes(scale)
    return MXArray.from_block_scales(elements, np.moveaxis(scales, -1, k_axis), k_axis)


def _scale_bytes(scale: TensorHandle) -> np.ndarray:
    """uint8 scales are e8m0 bytes, and int8 scales are the exponents themselves."""
    return scale.data if scale.data.dtype == np.uint8 else (scale.data.astype(np.int16) + 127).astype(np.uint8)
