"""Rounding of whole arrays by looking up neighbours in the list of a format's values. Every step is exact in float64.

It is fast enough for every code of a 16-bit format; tests/test_cast.py holds it to the rational oracle.
"""

import math
from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np

from tests.oracles import exact as oracle

# name: bits, the value one step past the largest, what overflow gives
NARROW = {
    "float16": (16, 2.0**16, math.inf),
    "bfloat16": (16, 2.0**128, math.inf),
    "float8_e5m2": (8, 2.0**16, math.inf),
    "float8_e4m3fn": (8, 480.0, math.nan),
    "hifloat8": (8, 49152.0, math.inf),
    "float4_e2m1fn": (4, 8.0, None),
    "float4_e1m2": (4, 2.0, None),
}


def every_code(name):
    structured = name in ("hifloat8", "float4_e1m2")
    dtype = np.dtype([(name, np.uint8)] if structured else getattr(ml_dtypes, name, name))
    return np.arange(16 if "4_" in name or name == "int4" else 256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(
        dtype
    )


@cache
def ladder(name):
    """The magnitudes in order, ending one step past the largest, and whether each one's code is odd."""
    sizes = oracle.values(every_code(name))[: 2 ** (NARROW[name][0] - 1)]
    codes = np.flatnonzero(np.isfinite(sizes))
    codes = codes[np.argsort(sizes[codes])]
    return np.append(sizes[codes], NARROW[name][1]), codes % 2 == 1


def rounded(x, name, mode, saturate):
    x, (rungs, odd), overflow = oracle.values(x), ladder(name), NARROW[name][2]
    size, negative = np.abs(x), np.signbit(x)
    below = np.minimum(np.searchsorted(rungs, size, "right") - 1, len(rungs) - 2)
    low, high = rungs[below], rungs[below + 1]
    tie = (low + high) / 2
    up = {
        "even": (size > tie) | ((size == tie) & odd[below]),
        "away": size >= tie,
        "truncate": False,
        "floor": negative,
        "ceil": ~negative,
        "odd": ~odd[below],
    }[mode]
    result = np.where((up & (size > low)) | (size >= high), high, low)
    inward = {"truncate": True, "odd": True, "floor": ~negative, "ceil": negative}.get(mode, False) & np.isfinite(x)
    clamps = saturate or overflow is None
    result = np.where(result > rungs[-2], np.where(clamps | inward, rungs[-2], overflow or 0), result)
    result = np.where(negative & ((result != 0) | (name != "hifloat8")), -result, result)
    return np.where(np.isnan(x), 0.0 if clamps else np.nan, result)


def to_integer(x, low, high, mode, saturate):
    """One Python float or int."""
    if x != x:
        return 0
    if x in (math.inf, -math.inf):
        return high if x > 0 else low
    whole = int(oracle.to_multiple(x, 1, mode))
    return min(max(whole, low), high) if saturate else (whole - low) % (high - low + 1) + low


def hybrid(x, bits):
    """hifloat8's hybrid rounding of a finite float32 or float16 `x` whose bit pattern is `bits`."""
    size = abs(Fraction(float(x)))
    power = oracle.exponent(size) if size else 0
    if abs(power) <= 3 or power > 15:
        return oracle.round_to(float(x), "hifloat8", "away")
    if power < -23:
        return 0.0
    unit = oracle.TWO ** (max(power, -22) - (abs(power) <= 7) - (abs(power) <= 15))
    compared, threshold = (14, bits % 2**14) if x.dtype == np.float32 else (2, 2 * (bits % 2) + 1)
    whole, dropped = divmod(size / unit, 1)
    result = (whole + (int(dropped * 2**compared) >= threshold)) * unit
    return oracle.round_to(-result if x < 0 else result, "hifloat8")
