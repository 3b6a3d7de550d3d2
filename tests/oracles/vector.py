"""The vector unit and the kernels made of it, one Python float at a time. It shares no code with cubesim."""

import decimal
import math
import struct
from dataclasses import dataclass
from fractions import Fraction

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from tests.oracles import exact as oracle

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
_DIGITS = decimal.Context(prec=40)


def f32(x):
    return oracle.round_to(x, "float32")


@dataclass(frozen=True)
class Unit:
    chip: str
    format: str = "float32"
    saturate: bool = False

    def round(self, x):
        return oracle.round_to(x, self.format, saturate=self.saturate and self.format != "float32")

    def flush(self, x):
        tiny = self.chip == "950" and abs(x) < 2.0 ** oracle.FLOATS[self.format][1]
        return math.copysign(0, x) if tiny else x

    def add(self, x, y):
        # float64 settles Inf, NaN and the sign of a zero.
        return self.round(Fraction(x) + Fraction(y) if math.isfinite(x + y) and x + y else x + y)

    def sub(self, x, y):
        return self.add(x, -y)

    def mul(self, x, y):
        return self.round(f32(x * y) if self.format == "bfloat16" else x * y)

    def mul_add(self, a, b, c):
        return self.add(a * b if self.chip == "950" else self.mul(a, b), c)

    def divide(self, x, y):
        x, y = self.flush(x), self.flush(y)
        with np.errstate(all="ignore"):
            quotient = float(np.float64(x) / y)
        return self.flush(self.round(Fraction(x) / Fraction(y) if math.isfinite(quotient) and quotient else quotient))

    def sqrt(self, x):
        x = self.flush(x)
        return self.round(Fraction(_DIGITS.sqrt(decimal.Decimal(x))) if 0 < x < math.inf else math.nan if x < 0 else x)

    def exp(self, x):
        if not abs(x) < 200:
            return self.round(0.0 if x < 0 else x * math.inf)
        return self.flush(self.round(Fraction(_DIGITS.exp(decimal.Decimal(x)))))

    def ln(self, x):
        x = self.flush(x)
        if not 0 < x < math.inf:
            return self.round(-math.inf if x == 0 else x if x > 0 else math.nan)
        return self.round(Fraction(_DIGITS.ln(decimal.Decimal(x))))

    def maximum(self, x, y):
        return math.nan if x != x or y != y else max(x, y, key=lambda v: (v, math.copysign(1, v)))

    def minimum(self, x, y):
        return -self.maximum(-x, -y)

    def tree(self, terms):
        terms = list(terms) or [0.0]
        while len(terms) > 1:
            terms = [self.add(x, y) for x, y in zip(terms[::2], [*terms[1::2], 0.0], strict=False)]
        return terms[0]

    def abs(self, x):
        return abs(x)

    def neg(self, x):
        return -x

    def clip(self, x, low, high):
        return self.minimum(self.maximum(x, low), high)

    def where(self, condition, x, y):
        return x if condition else y

    def reciprocal(self, x):
        x = self.flush(x)
        if not 0 < abs(x) < math.inf:
            return self.divide(1.0, x)
        m, e = math.frexp(abs(x))
        entry = (2**19 // (2 * math.floor(512 * m) + 1) + 1) // 2
        return self.flush(self.round(math.copysign(math.ldexp(entry / 256, -e), x)))

    def rsqrt(self, x):
        return self.divide(1.0, self.sqrt(x))

    def exp2(self, x):
        return self.exp(self.mul(x, f32(math.log(2))))

    def log2(self, x):
        return self.mul(self.ln(x), f32(math.log2(math.e)))

    def erf(self, x):
        return self.round(math.erf(x))

    def gelu_erf(self, x):
        return self.mul(self.mul(x, 0.5), self.add(self.erf(self.mul(x, f32(2**-0.5))), 1.0))

    def relu(self, x):
        return self.maximum(x, 0.0)

    def leaky_relu(self, x):
        return self.mul(x, f32(0.01)) if x < 0 else x

    def sigmoid(self, x):
        return self.divide(1.0, self.add(self.exp(-x), 1.0))

    def silu(self, x):
        return self.divide(x, self.add(self.exp(-x), 1.0))

    def gelu(self, x):
        u = self.mul_add(x, from_bits(0x41B2E92F), self.mul(self.mul(x, x), x))
        return self.divide(x, self.add(self.exp(self.mul(u, from_bits(0xBD922279))), 1.0))

    def tanh(self, x):
        e = self.exp(self.mul(self.maximum(self.minimum(x, f32(8.8)), -f32(8.8)), 2.0))
        return self.divide(self.sub(e, 1.0), self.add(e, 1.0))

    def lerp(self, s, e, w):
        d = self.sub(e, s)
        if w < 0.5:
            return self.mul_add(w, d, s)
        return (
            self.mul_add(self.sub(w, 1.0), d, e) if self.chip == "950" else self.sub(e, self.mul(self.sub(1.0, w), d))
        )


def from_bits(bits):
    return struct.unpack("<f", struct.pack("<I", bits % 2**32))[0]


def to_bits(x):
    return struct.unpack("<I", struct.pack("<f", x))[0]


def each(function, *arrays):
    """`function` on every element of broadcast arrays."""
    arrays = np.broadcast_arrays(*map(oracle.values, arrays))
    rows = zip(*(x.ravel().tolist() for x in arrays), strict=True)
    return np.array([function(*row) for row in rows], np.float64).reshape(arrays[0].shape)


def floats(rng, shape, name):
    """Ordinary values, any bit pattern, and the format's corners, mixed."""
    dtype, info = np.dtype(DTYPES[name]), ml_dtypes.finfo(DTYPES[name])
    corners = [0, 0.5, 1, math.inf, math.nan, *map(float, (info.max, info.tiny, info.smallest_subnormal))]
    kinds = [
        (rng.standard_normal(shape) * rng.choice([0.1, 1, 3, 40], shape)).astype(dtype),
        rng.integers(0, 256**dtype.itemsize, shape, f"u{dtype.itemsize}").view(dtype),
        (rng.choice(corners, shape) * rng.choice([-1, 1], shape)).astype(dtype),
    ]
    codes = [x.view(f"u{dtype.itemsize}") for x in kinds]
    return np.choose(rng.choice(3, shape, p=[0.6, 0.2, 0.2]), codes).view(dtype)


generators = st.integers(0, 2**32).map(np.random.default_rng)
