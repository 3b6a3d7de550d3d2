"""Every number format, as a record."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from cubesim.errors import invalid

hifloat8 = np.dtype([("hifloat8", np.uint8)])
float4_e1m2 = np.dtype([("float4_e1m2", np.uint8)])


class Rounding(StrEnum):
    EVEN = "even"  # to nearest, ties to the even code
    AWAY = "away"  # to nearest, ties away from zero
    FLOOR = "floor"
    CEIL = "ceil"
    TRUNCATE = "truncate"
    ODD = "odd"  # toward zero, then to the odd code if anything was dropped
    HYBRID = "hybrid"  # hifloat8 only: the input's low bits are the threshold


_VENDOR_ROUNDINGS = {"rint": "even", "none": "even", "round": "away", "trunc": "truncate"}


def get_rounding(rounding: Any, name: str = "rounding") -> Rounding:
    """The mode with this name, or with the vendor's (`rint`, `CAST_TRUNC`, ...)."""
    word = str(rounding).lower().removeprefix("cast_") if isinstance(rounding, str) else ""
    try:
        return Rounding(_VENDOR_ROUNDINGS.get(word, word))
    except ValueError:
        raise invalid(f"{name} must be one of {', '.join(Rounding)}, got {rounding!r}") from None


@dataclass(frozen=True, repr=False)
class Format:
    """A binary number format. Integers have no exponent bits."""

    name: str
    dtype: np.dtype = field(compare=False)
    bits: int
    exponent_bits: int = 0
    fraction_bits: int = 0
    min_exponent: int = 0  # of the smallest normal number
    max_value: float = 0
    signed: bool = True
    inf_code: int | None = None
    nan_code: int | None = None
    usual_rounding: Rounding = Rounding.EVEN
    # A tapered format loses a fraction bit as |exponent| passes each of these.
    taper: tuple[int, ...] = ()
    aliases: tuple[str, ...] = ()

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name

    @property
    def is_integer(self) -> bool:
        return not self.exponent_bits

    @property
    def min_value(self) -> float:
        """The lowest finite value."""
        if self.is_integer:
            return -self.max_value - 1 if self.signed else 0
        return -self.max_value if self.signed else self.smallest

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.max_value)[1] - 1

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        return math.ldexp(1, self.min_exponent - self.fraction_bits + len(self.taper))


def _ieee(name: str, dtype: Any, *aliases: str, exponent_bits: int, fraction_bits: int) -> Format:
    bias = 2 ** (exponent_bits - 1) - 1
    inf_code = (2**exponent_bits - 1) << fraction_bits
    return Format(
        name,
        np.dtype(dtype),
        1 + exponent_bits + fraction_bits,
        exponent_bits,
        fraction_bits,
        min_exponent=1 - bias,
        max_value=math.ldexp(2 - 2.0**-fraction_bits, bias),
        inf_code=inf_code,
        nan_code=inf_code | 1 << (fraction_bits - 1),
        aliases=aliases,
    )


def _integer(dtype: Any, bits: int, *aliases: str) -> Format:
    name = np.dtype(dtype).name
    signed = not name.startswith("u")
    return Format(name, np.dtype(dtype), bits, max_value=2 ** (bits - signed) - 1, signed=signed, aliases=aliases)


FLOAT64 = _ieee("float64", np.float64, "fp64", "f64", "double", exponent_bits=11, fraction_bits=52)
FLOAT32 = _ieee("float32", np.float32, "fp32", "f32", "float", "single", exponent_bits=8, fraction_bits=23)
FLOAT16 = _ieee("float16", np.float16, "fp16", "f16", "half", exponent_bits=5, fraction_bits=10)
BFLOAT16 = _ieee("bfloat16", ml_dtypes.bfloat16, "bf16", exponent_bits=8, fraction_bits=7)
E5M2 = _ieee("float8_e5m2", ml_dtypes.float8_e5m2, "e5m2", "fp8_e5m2", exponent_bits=5, fraction_bits=2)
E4M3 = Format(
    "float8_e4m3fn", np.dtype(ml_dtypes.float8_e4m3fn), aliases=("e4m3", "e4m3fn", "fp8_e4m3", "fp8_e4m3fn"),
    bits=8, exponent_bits=4, fraction_bits=3, min_exponent=-6, max_value=448.0, nan_code=0x7F,
)  # fmt: skip
HIFLOAT8 = Format(
    "hifloat8", hifloat8, aliases=("hif8",),
    bits=8, exponent_bits=4, fraction_bits=3, min_exponent=-22, max_value=32768.0, inf_code=0x6F, nan_code=0x80,
    usual_rounding=Rounding.AWAY, taper=(3, 7, 15),
)  # fmt: skip
E2M1 = Format(
    "float4_e2m1fn", np.dtype(ml_dtypes.float4_e2m1fn), aliases=("e2m1", "e2m1fn", "fp4_e2m1", "float4_e2m1"),
    bits=4, exponent_bits=2, fraction_bits=1, min_exponent=0, max_value=6.0,
)  # fmt: skip
E1M2 = Format(
    "float4_e1m2", float4_e1m2, aliases=("e1m2", "fp4_e1m2"),
    bits=4, exponent_bits=1, fraction_bits=2, min_exponent=0, max_value=1.75,
)  # fmt: skip
E8M0 = Format(
    "float8_e8m0fnu", np.dtype(ml_dtypes.float8_e8m0fnu), aliases=("e8m0", "float8_e8m0"),
    bits=8, exponent_bits=8, fraction_bits=0, min_exponent=-127, max_value=2.0**127, nan_code=0xFF,
    signed=False, usual_rounding=Rounding.TRUNCATE,
)  # fmt: skip
INT4 = _integer(ml_dtypes.int4, 4, "s4")
INT8, UINT8 = _integer(np.int8, 8, "s8"), _integer(np.uint8, 8)
INT16, UINT16 = _integer(np.int16, 16, "s16"), _integer(np.uint16, 16)
INT32, UINT32 = _integer(np.int32, 32, "s32"), _integer(np.uint32, 32)
INT64, UINT64 = _integer(np.int64, 64, "s64"), _integer(np.uint64, 64)

FORMATS = (
    *(FLOAT64, FLOAT32, FLOAT16, BFLOAT16, E4M3, E5M2, HIFLOAT8, E2M1, E1M2, E8M0),
    *(INT4, INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64),
)
_BY_NAME = {name: format for format in FORMATS for name in (format.name, *format.aliases)}
_BY_DTYPE = {format.dtype: format for format in FORMATS}


@cache
def with_fraction_bits(format: Format, fraction_bits: int) -> Format:
    """`format` with its low fraction bits always zero, as HF32 is to float32. It is a rounding target only."""
    if fraction_bits == format.fraction_bits:
        return format
    return replace(
        format,
        name=f"e{format.exponent_bits}m{fraction_bits}",
        fraction_bits=fraction_bits,
        max_value=math.ldexp(2 - 2.0**-fraction_bits, format.max_exponent),
    )


def get_format(dtype: Any, name: str = "dtype") -> Format:
    """The format of a NumPy, ml_dtypes, en_dtypes or torch dtype, or of its name in any letter case."""
    if isinstance(dtype, np.dtype):
        if found := _BY_DTYPE.get(dtype):
            return found
        word = dtype.name
    elif isinstance(dtype, Format):
        return dtype
    elif isinstance(dtype, type):
        word = np.dtype(dtype).name
    else:
        word = str(dtype).strip().lower().removeprefix("torch.")
    if word not in _BY_NAME:
        known = ", ".join(format.name for format in FORMATS)
        raise invalid(f"{name} is {word!r}, which is none of cubesim's formats: {known}")
    return _BY_NAME[word]
