"""Between a format's stored bits and the values that kernels compute with. Both directions are exact."""

import math

from cubesim.formats.catalog import BFLOAT16, E4M3, E5M2, E8M0, FLOAT16, FLOAT32, FLOAT64, HIFLOAT8, Format
from cubesim.jit.target import target
from cubesim.jit.values import (
    F16,
    F32,
    F64,
    I16,
    I32,
    U32,
    Type,
    Value,
    constant,
    copysign,
    leading_zeros,
    maximum,
    where,
)


def storage_type(format: Format) -> Type:
    return Type("u", 8 * format.dtype.itemsize)


def decode_integer(code: Value, format: Format) -> Value:
    """The value of an integer code, in a type of the storage's width."""
    spare = code.type.bits - format.bits
    return (code.bits << spare) >> spare if format.signed else code.view(storage_type(format))


def decode(code: Value, format: Format) -> Value:
    """The value of a code: float64 for float64 and for integers past 16 bits, otherwise float32."""
    if format.is_integer:
        return decode_integer(code, format).to(F64 if format.bits > 16 else F32)
    if format in (FLOAT64, FLOAT32):
        return code.view(Type("f", format.bits))
    if format == FLOAT16 and target().has("f16c"):
        return code.view(F16).to(F32)
    if format in (E4M3, E5M2) and target().has("f16c"):
        return _through_float16(code, format)
    word = code.view(storage_type(format)).to(I32)
    if format == BFLOAT16:
        return (word << 16).view(F32)
    if format == E8M0:
        return where(word == format.nan_code, math.nan, maximum((word << 23).view(F32), format.smallest))

    size = word & ((1 << (format.bits - 1)) - 1)
    value = _hifloat8_value(size) if format == HIFLOAT8 else _plain_value(size, format)
    if format.inf_code is not None:
        value = where(size == format.inf_code, math.inf, value)
    value = copysign(value, (word << (32 - format.bits)).view(F32))
    if format == HIFLOAT8:
        return where(word == format.nan_code, math.nan, value)
    if format.nan_code is not None:
        value = where(size > (format.inf_code or format.nan_code - 1), math.nan, value)
    return value


def encode(value: Value, format: Format) -> Value:
    """The code of a float that `format` holds exactly."""
    storage = storage_type(format)
    if format.is_integer:
        whole = value.to(Type("i" if format.signed or format.bits < 32 else "u", max(format.bits, 32)))
        return whole.to(storage) & ((1 << format.bits) - 1)
    if format in (FLOAT64, FLOAT32):
        return value.to(Type("f", format.bits)).view(storage)
    value = value.to(F32)
    if format == FLOAT16 and target().has("f16c"):
        half = value.to(F16).view(storage)
        return where(value != value, half & 0x8000 | format.nan_code, half)
    size = abs(value)
    if format == BFLOAT16:
        code = size.bits >> 16
    elif format == E8M0:
        code = size.bits >> 23
    else:
        code = _hifloat8_code(size) if format == HIFLOAT8 else _plain_code(size, format)
        if format.inf_code is not None:
            code = where(size == math.inf, format.inf_code, code)
    if format.nan_code is not None:
        code = where(value != value, format.nan_code, code)
    if format.signed:
        sign = (value.bits >> 31) & (1 << (format.bits - 1))
        code |= where(size == 0, 0, sign) if format == HIFLOAT8 else sign
    return code.to(storage)


def _rebias(format: Format) -> int:
    """The float32 exponent field of the format's exponent field 0."""
    return (format.min_exponent - 1 + 127) << 23


def _through_float16(code: Value, format: Format) -> Value:
    """With its fields moved to float16's places, an 8-bit float is only scaled by the difference of the biases."""
    shift = FLOAT16.fraction_bits - format.fraction_bits
    half = (code.bits.to(I16) << shift) & (0x8000 | 0x7F << shift)
    value = half.view(F16).to(F32) * 2.0 ** (format.min_exponent - FLOAT16.min_exponent)
    return where(code.bits & 0x7F > (format.inf_code or 0x7E), math.nan, value)


def _plain_value(size: Value, format: Format) -> Value:
    normal = ((size << (23 - format.fraction_bits)) + _rebias(format)).view(F32)
    return where(size < (1 << format.fraction_bits), size.to(F32) * format.smallest, normal)


def _plain_code(size: Value, format: Format) -> Value:
    normal = (size.bits - _rebias(format)) >> (23 - format.fraction_bits)
    # In a float32 whose last place is the smallest subnormal, the fraction is the code.
    anchor = constant(format.smallest * 2**23, F32)
    return where(size < 2.0**format.min_exponent, (size + anchor).bits - anchor.bits, normal)


# hifloat8 is a prefix that gives the exponent's width, the exponent's sign, its magnitude without the leading 1,
# and the fraction. The prefixes 11, 10, 01, 001 and 0001 mean widths 4 to 0; under 0000 are bare powers of two.
_HIFLOAT8_TINY_BIAS = 23


def _hifloat8_fraction_bits(exponent_width: Value) -> Value:
    return 5 - maximum(exponent_width, 2)


def _hifloat8_value(size: Value) -> Value:
    exponent_width = where(size >= 32, (size >> 5) + 1, size >> 4)
    fraction_bits = _hifloat8_fraction_bits(exponent_width)
    field = (size >> fraction_bits) & ((1 << exponent_width) - 1)
    leading = (1 << exponent_width) >> 1
    exponent = where(field >= leading, -field, field | leading)
    normal = ((exponent + 127) << 23) | ((size << (23 - fraction_bits)) & 0x7FFFFF)
    tiny = where(size == 0, 0, (size - _HIFLOAT8_TINY_BIAS + 127) << 23)
    return where(size < 8, tiny, normal).view(F32)


def _hifloat8_code(size: Value) -> Value:
    exponent = (size.bits >> 23) - 127
    magnitude = abs(exponent) & 15
    exponent_width = 32 - leading_zeros(magnitude.view(U32)).bits
    fraction_bits = _hifloat8_fraction_bits(exponent_width)
    prefix = where(exponent_width >= 2, (exponent_width - 1) << 5, 8 << exponent_width)
    field = where(exponent < 0, magnitude, magnitude - ((1 << exponent_width) >> 1))
    normal = prefix | (field << fraction_bits) | ((size.bits & 0x7FFFFF) >> (23 - fraction_bits))
    return where(exponent < -15, maximum(exponent + _HIFLOAT8_TINY_BIAS, 0), normal)
