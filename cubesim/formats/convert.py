"""Casts of whole arrays, each with one rounding."""

import math
from typing import Any

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.arrays import allocate, as_array, format_of
from cubesim.formats.catalog import FLOAT16, FLOAT32, FLOAT64, Format, Rounding, get_format, get_rounding
from cubesim.formats.codec import decode, decode_integer, encode, storage_type
from cubesim.formats.rounding import Conversion, integer_to_float64, round_to, round_to_integer
from cubesim.jit.elementwise import elementwise
from cubesim.jit.target import target
from cubesim.jit.values import F16, F32, F64, I64, Value, maximum, minimum, where


def cast(x: Any, dtype: Any, *, rounding: str | None = None, saturate: bool | None = None) -> np.ndarray:
    """The arithmetic of the `cast` operator."""
    x, format = as_array(x, "x"), get_format(dtype)
    settings = cast_settings(format_of(x, "x"), format, rounding, saturate)
    return elementwise(cast_formula, settings, [x], allocate_like(x, format))


def cast_settings(
    source: Format, format: Format, rounding: str | None, saturate: bool | None
) -> tuple[Format, Format, Rounding, bool]:
    """The settings of `cast_formula`, checked and with their defaults."""
    mode = format.usual_rounding if rounding is None else get_rounding(rounding)
    if mode is Rounding.HYBRID and (not format.taper or source == FLOAT64 or (source.is_integer and source.bits > 16)):
        raise invalid(f"hybrid rounding takes float32 or narrower to hifloat8, got {source} to {format}")
    saturate = format.is_integer if saturate is None else bool(saturate) and (format.is_integer or format.bits < 32)
    return source, format, mode, saturate


def convert(x: np.ndarray, *conversions: Conversion, to: Format | None = None) -> np.ndarray:
    """Apply the roundings in turn and store the result as `to`, which must hold it (by default the last format)."""
    format = to or conversions[-1].format
    return elementwise(convert_code, (format_of(x, "x"), conversions, format), [x], allocate_like(x, format))


def widen(x: np.ndarray, format: Format = FLOAT64) -> np.ndarray:
    """`x` as `format`, which must hold its values; not copied if it is that already. Safe under flush-to-zero."""
    return x if x.dtype == format.dtype else convert(x, to=format)


def allocate_like(x: np.ndarray, format: Format) -> np.ndarray:
    """An uninitialised array of x's shape, with its axes in the same order in memory."""
    if x.flags.c_contiguous or 0 in x.strides:
        return allocate(x.shape, format)
    order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
    return allocate(tuple(x.shape[axis] for axis in order), format).transpose(np.argsort(order))


def convert_value(value: Value, conversions: tuple[Conversion, ...]) -> Value:
    """Apply the roundings in turn, inside a kernel that rounds to nearest: the CPU's own casts do the usual ones."""
    for conversion in conversions:
        if value.type == F64 and conversion == Conversion(FLOAT32):
            value = value.to(F32)
        elif value.type == F32 and conversion == Conversion(FLOAT16) and target().has("f16c"):
            value = value.to(F16).to(F32)
        elif conversion.format != FLOAT64:
            value = conversion.apply(value)
    return value


def convert_code(source: Format, conversions: tuple[Conversion, ...], format: Format, code: Value) -> Value:
    """From stored bits through the roundings to stored bits, inside a kernel."""
    if source == format and not conversions:
        return code
    return encode(convert_value(decode(code, source), conversions), format)


def cast_formula(source: Format, format: Format, rounding: Rounding, saturate: bool, code: Value) -> Value:
    if source.is_integer and format.is_integer:
        return _integer_to_integer(decode_integer(code, source), source, format, saturate)
    if source.is_integer and source.bits == 64:
        # Rounding to odd keeps what a second, narrower rounding needs.
        value = integer_to_float64(decode_integer(code, source), rounding if format == FLOAT64 else Rounding.ODD)
    else:
        value = decode(code, source)
    if format.is_integer:
        return _float_to_integer(round_to_integer(value, rounding), format, saturate)
    if rounding is Rounding.HYBRID:
        return encode(round_to(value, format, rounding, saturate, FLOAT16 if source == FLOAT16 else FLOAT32), format)
    return encode(convert_value(value, (Conversion(format, rounding, saturate),)), format)


def _integer_to_integer(value: Value, source: Format, format: Format, saturate: bool) -> Value:
    if saturate:
        low, high = max(source.min_value, format.min_value), min(source.max_value, format.max_value)
        value = minimum(maximum(value, low), high)
    return value.to(storage_type(format)) & ((1 << format.bits) - 1)


def _float_to_integer(whole: Value, format: Format, saturate: bool) -> Value:
    limit = float(format.max_value + 1)
    inside = (whole >= format.min_value) & (whole < limit)
    code = encode(where(inside, whole, 0), format)
    code = where(whole >= limit, format.max_value, code)
    code = where(whole < format.min_value, int(format.min_value) & ((1 << format.bits) - 1), code)
    if saturate:
        return code
    wide = whole.to(F64)
    low = wide - round_to_integer(wide * 2.0**-64, Rounding.EVEN) * 2.0**64
    finite = abs(wide) < math.inf
    wrapped = where(finite, where(low < 2.0**63, low, -low), 0).to(I64)
    return where(finite, wrapped.to(code.type) & ((1 << format.bits) - 1), code)
