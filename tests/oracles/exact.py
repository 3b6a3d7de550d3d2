"""A slow, exact model of the formats and the cube, in Python rationals. It shares no code with cubesim.

Values are Python floats, which hold every value of every format here; sums are `Fraction`s until they are rounded.
"""

import bisect
import math
from fractions import Fraction
from functools import cache

import numpy as np

# name: fraction bits, exponent of the smallest normal, largest value, what overflow gives
FLOATS = {
    "float64": (52, -1022, Fraction(2**53 - 1) * 2**971, math.inf),
    "float32": (23, -126, Fraction(2**24 - 1) * 2**104, math.inf),
    "float16": (10, -14, Fraction(65504), math.inf),
    "bfloat16": (7, -126, Fraction(255) * 2**120, math.inf),
    "float8_e5m2": (2, -14, Fraction(57344), math.inf),
    "float8_e4m3fn": (3, -6, Fraction(448), math.nan),
    "float4_e2m1fn": (1, 0, Fraction(6), None),
    "float4_e1m2": (2, 0, Fraction(7, 4), None),
}
TWO = Fraction(2)


def exponent(x):
    """floor(log2 |x|)."""
    x = abs(Fraction(x))
    guess = x.numerator.bit_length() - x.denominator.bit_length()
    return guess if TWO**guess <= x else guess - 1


def goes_up(mode, excess, low_is_odd, negative):
    """Whether a magnitude that lies `excess` (0 to 1) of the way between two neighbours takes the upper one."""
    half = Fraction(1, 2)
    return (
        excess > 0
        and {
            "even": excess > half or (excess == half and low_is_odd),
            "away": excess >= half,
            "truncate": False,
            "floor": negative,
            "ceil": not negative,
            "odd": not low_is_odd,
        }[mode]
    )


def to_multiple(x, unit, mode):
    whole, excess = divmod(abs(Fraction(x)) / unit, 1)
    return (whole + goes_up(mode, excess, whole % 2 == 1, x < 0)) * unit * (-1 if x < 0 else 1)


def _overflowed(negative, mode, largest, overflow, saturate, infinite):
    inward = mode in ("truncate", "odd", "ceil" if negative else "floor") and not infinite
    size = float(largest) if saturate or inward or overflow is None else overflow
    return -size if negative else size


def round_to(x, name, mode="even", saturate=False, fraction_bits=None):
    """A float, integer or Fraction rounded to a format. `fraction_bits` narrows the format, as HF32 does float32."""
    if name == "hifloat8":
        return _round_to_hifloat8(x, mode, saturate)
    bits, lowest, largest, overflow = FLOATS[name]
    if fraction_bits is not None:
        bits, largest = fraction_bits, (2 - TWO**-fraction_bits) * TWO ** exponent(largest)
    if x != x:
        return 0.0 if saturate or overflow is None else math.nan
    if x == 0:
        return float(x)
    infinite = x in (math.inf, -math.inf)
    rounded = x if infinite else to_multiple(x, TWO ** (max(exponent(x), lowest) - bits), mode)
    if abs(rounded) > largest:
        return _overflowed(x < 0, mode, largest, overflow, saturate, infinite)
    return math.copysign(float(rounded), -1 if x < 0 else 1)


def hf32(x, bits, mode="even"):
    return round_to(x, "float32", mode, fraction_bits=bits)


def _hifloat8_magnitude(code):
    text = f"{code:07b}"
    if text.startswith("0000"):
        return TWO ** (code - 23) if code else Fraction(0)
    prefix, width = next(
        row for row in (("0001", 0), ("001", 1), ("01", 2), ("10", 3), ("11", 4)) if text.startswith(row[0])
    )
    field, fraction = text[len(prefix) :][:width], text[len(prefix) + width :]
    power = int("1" + field[1:], 2) * (-1 if field[0] == "1" else 1) if width else 0
    return TWO**power * (1 + Fraction(int(fraction, 2), 2 ** len(fraction)))


@cache
def _hifloat8_ladder():
    """(magnitude, code), ascending. The last rung, 49152, is the code of Inf."""
    return sorted((_hifloat8_magnitude(code), code) for code in range(128))


def _round_to_hifloat8(x, mode, saturate):
    if x != x:
        return 0.0 if saturate else math.nan
    ladder = _hifloat8_ladder()
    if abs(x) < ladder[-1][0]:
        size = abs(Fraction(x))
        index = bisect.bisect_right(ladder, (size, 128)) - 1
        (low, code), (high, _) = ladder[index : index + 2]
        size = high if goes_up(mode, (size - low) / (high - low), code % 2 == 1, x < 0) else low
        if size <= 32768:
            return float(-size if x < 0 else size)
    return _overflowed(x < 0, mode, 32768, math.inf, saturate, x in (math.inf, -math.inf))


def _structured_value(name, code):
    if name == "float4_e1m2":
        return math.copysign((code & 7) / 4, -(code & 8) or 1)
    if code == 0x80:
        return math.nan
    size = math.inf if code & 0x7F == 0x6F else float(_hifloat8_magnitude(code & 0x7F))
    return -size if code & 0x80 else size


def format_name(x):
    return x.dtype.names[0] if x.dtype.names else x.dtype.name


def values(x):
    """An array of any float format as float64."""
    x = np.asarray(x)
    if x.dtype.names:
        return np.array([_structured_value(format_name(x), code) for code in range(256)])[x.view(np.uint8)]
    with np.errstate(invalid="ignore"):
        return x.astype(np.float64)


def rounded(x, name, mode="even", saturate=False, fraction_bits=None):
    """`round_to` on every element, as float64."""
    x = values(x)
    return np.array([round_to(v, name, mode, saturate, fraction_bits) for v in x.ravel().tolist()]).reshape(x.shape)


def assert_same(actual, expected):
    """Equal shapes and values. Zeros must agree in sign; NaNs are compared by class."""
    actual, expected = values(actual), values(expected)
    assert actual.shape == expected.shape
    same = (actual.view(np.int64) == expected.view(np.int64)) | (np.isnan(actual) & np.isnan(expected))
    if not same.all():
        at = tuple(np.argwhere(~same)[0].tolist())
        got, want = float(actual[at]), float(expected[at])
        raise AssertionError(f"{(~same).sum()} differ; at {at}: {got} ({got.hex()}), not {want} ({want.hex()})")


def total(terms):
    """The exact sum of floats: a Fraction, or Inf or NaN."""
    special = [term for term in terms if not math.isfinite(term)]
    return sum(special) if special else sum(map(Fraction, terms), Fraction(0))


def fused(c, products, mode="even"):
    return round_to(total([c, *products]), "float32", mode)


def two_step(c, products, mode="even"):
    return fused(c, [fused(0.0, products, mode)], mode)


def aligned(c, products, mode="truncate"):
    s = total(products)
    if isinstance(s, float) or not math.isfinite(c):
        return c + (s if isinstance(s, float) else 0)
    unit = TWO ** (max((exponent(term) for term in (c, s) if term), default=0) - 23)
    return round_to(to_multiple(c, unit, mode) + to_multiple(s, unit, mode), "float32")


def dot(a, b, c=0.0, *, group, step=fused, saturate=False):
    """One output of the cube. `group=None` takes all of K at once."""
    products = [x * y for x, y in zip(a, b, strict=True)]  # exact: operands have at most 24 bits
    products = [math.copysign(math.inf, p) if abs(p) >= 2.0**128 else p for p in products]
    for start in range(0, len(products), group or len(products) or 1):
        c = step(c, products[start:][:group])
        if saturate:
            c = round_to(c, "float32", saturate=True)
    return c


def matmul(a, b, c=0.0, **model):
    """The float32 accumulators of a 2-D product, as float64. `c` broadcasts."""
    a, b = values(a), values(b)
    c = np.broadcast_to(values(c), (a.shape[0], b.shape[1]))
    result = np.empty(c.shape)
    for i, j in np.ndindex(c.shape):
        result[i, j] = dot(a[i].tolist(), b[:, j].tolist(), float(c[i, j]), **model)
    return result


def integer_matmul(a, b, c=0, *, group=32):
    a, b = np.asarray(a).astype(np.int64), np.asarray(b).astype(np.int64)
    result = np.zeros((a.shape[0], b.shape[1]), np.int64) + c
    for start in range(0, a.shape[1], group):
        result = np.clip(result + a[:, start : start + group] @ b[start : start + group], -(2**31), 2**31 - 1)
    return result
