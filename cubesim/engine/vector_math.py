"""The vector unit's arithmetic, for use inside kernels, and one pass of it over arrays."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from cubesim.engine import elementary
from cubesim.formats.catalog import FLOAT32, Format, Rounding, get_format
from cubesim.formats.codec import decode, encode
from cubesim.formats.convert import cast_formula, convert_value
from cubesim.formats.rounding import Conversion, flush_subnormals, round_to_integer
from cubesim.hardware.chip import Chip
from cubesim.jit.elementwise import prepare
from cubesim.jit.values import (
    F32,
    F64,
    U32,
    Operand,
    Type,
    Value,
    as_value,
    constant,
    elementwise_intrinsic,
    fma,
    where,
)

GELU_CUBIC = 0.044715
_GELU_SLOPE = 1.595769121
_TANH_LIMIT = 8.8
_LN2 = float.fromhex("0x1.62e42fefa39efp-1")


@dataclass(frozen=True)
class VectorUnit:
    """Instructions on one working format. Values are held in float32, and every instruction rounds its result."""

    conversion: Conversion
    fused: bool
    flushes: bool  # exp, ln, sqrt and divide read and write subnormals as zero

    def round(self, x: Value) -> Value:
        return convert_value(x, (self.conversion,)).to(F32)

    # float32 has over twice the bits of either 16-bit format, so rounding twice changes nothing in these.
    def add(self, x: Value, y: Value) -> Value:
        return self.round(x + y)

    def sub(self, x: Value, y: Value) -> Value:
        return self.round(x - y)

    def mul(self, x: Value, y: Value) -> Value:
        return self.round(x * y)

    def divide(self, x: Operand, y: Value) -> Value:
        return self._flush(self.round(self._flush(as_value(x, F32)) / self._flush(y)))

    def sqrt(self, x: Value) -> Value:
        return self.round(elementwise_intrinsic("sqrt", self._flush(x)))

    def mul_add(self, a: Value, b: Operand, c: Value) -> Value:
        if not self.fused:
            return self.add(self.round(a * b), c)
        if self.conversion.format == FLOAT32:
            return fma(a, b, c)
        return self.round(elementary.sum_to_odd(a.to(F64) * as_value(b, F32).to(F64), c.to(F64)))

    def exp(self, x: Value) -> Value:
        return self._flush(self.round(elementary.exp(x)))

    def ln(self, x: Value) -> Value:
        return self.round(elementary.ln(self._flush(x)))

    def maximum(self, x: Value, y: Operand) -> Value:
        """NaN propagates, and +0 is above -0."""
        return elementwise_intrinsic("maximum", x, y)

    def minimum(self, x: Value, y: Operand) -> Value:
        return elementwise_intrinsic("minimum", x, y)

    def copy(self, x: Value) -> Value:
        return x

    def abs(self, x: Value) -> Value:
        return abs(x)

    def neg(self, x: Value) -> Value:
        return -x

    def where(self, condition: Value, x: Value, y: Value) -> Value:
        return where(condition != 0, x, y)

    def clip(self, x: Value, low: Value, high: Value) -> Value:
        return self.minimum(self.maximum(x, low), high)

    def reciprocal(self, x: Value) -> Value:
        """The 8-bit estimate. With |x| = m 2^e and m in [0.5, 1), it looks up floor(512 m)."""
        wide = self._flush(x).to(F64)  # in which a float32 subnormal is normal
        index = ((wide.bits >> 44) & 255 | 256).to(F32)
        entry = _floor((_floor(2.0**19 / (2 * index + 1)) + 1) * 0.5)
        power = (wide.bits & (-1 << 52)).view(F64)  # 2^(e - 1), with x's sign
        return self._flush(self.round(where(wide != wide, wide, entry.to(F64) / (power * 512))))

    # The functions below are float32 programs.
    def rsqrt(self, x: Value) -> Value:
        return self.divide(1, self.sqrt(x))

    def refined_rsqrt(self, x: Value) -> Value:
        """A Newton step and a correction bring 1 / sqrt(x) to the correctly rounded value."""
        inverse = self.divide(1, x)
        guess = self.sqrt(inverse)
        root = guess * fma(x * -0.5 * guess, guess, 1.5)
        error = fma(x, fma(-root, root, inverse), fma(-x, inverse, 1))
        return where(x == math.inf, 0, where(x == 0, math.inf, fma(error * root, 0.5, root)))

    def exp2(self, x: Value) -> Value:
        return self.exp(x * _LN2)

    def log2(self, x: Value) -> Value:
        return self.ln(x) * (1 / _LN2)

    def erf(self, x: Value) -> Value:
        return self.round(elementary.erf(x))

    def relu(self, x: Value) -> Value:
        return where(x <= 0, 0, x)

    def leaky_relu(self, x: Value, slope: Value) -> Value:
        return where(x < 0, x * slope, x)

    def sigmoid(self, x: Value) -> Value:
        return self.divide(1, self.exp(-x) + 1)

    def silu(self, x: Value) -> Value:
        return self.divide(x, self.exp(-x) + 1)

    def swiglu(self, gate: Value, x: Value) -> Value:
        return self.silu(gate) * x

    def swiglu_by_inverse(self, gate: Value, x: Value) -> Value:
        return self.sigmoid(gate) * gate * x

    def rotate(self, x: Value, cos: Value, partner: Value, sign: Value, sin: Value) -> Value:
        return x * cos + partner * sign * sin

    def gelu(self, x: Value) -> Value:
        cubic = self.mul_add(x, 1 / GELU_CUBIC, x * x * x)
        return self.divide(x, self.exp(cubic * (-_GELU_SLOPE * GELU_CUBIC)) + 1)

    def gelu_erf(self, x: Value) -> Value:
        return x * 0.5 * (self.erf(x * math.sqrt(0.5)) + 1)

    def tanh(self, x: Value) -> Value:
        power = self.exp(self.maximum(self.minimum(x, _TANH_LIMIT), -_TANH_LIMIT) * 2)
        return self.divide(power - 1, power + 1)

    def _flush(self, x: Value) -> Value:
        return flush_subnormals(x, self.conversion.format) if self.flushes else x


def _floor(x: Value) -> Value:
    return round_to_integer(x, Rounding.FLOOR)


@lru_cache(maxsize=256)
def vector_unit(chip: Chip, format: Format = FLOAT32) -> VectorUnit:
    return VectorUnit(chip.cast(format), chip.fused_multiply_add, chip.vector_flushes_subnormals)


def load(code: Value, format: Format) -> Value:
    """A stored value as float32, rounded if the format is wider."""
    return decode(code, format).to(F32)


def store(value: Value, steps: tuple[Conversion, ...], format: Format) -> Value:
    """The code of a result. Which NaN an operation yields depends on the CPU, so all become the same one."""
    # Chosen among integers: LLVM takes any float NaN to be as good as another.
    bits = where(value != value, constant(math.nan, value.type).bits, value.bits)
    return encode(convert_value(bits.view(value.type), steps), format)


def apply(
    operation: Callable[..., Value],
    unit: VectorUnit,
    operands: Sequence[np.ndarray],
    out: np.ndarray,
    steps: tuple[Conversion, ...] = (),
) -> np.ndarray:
    """Set `out` to `operation(unit, *operands)` after the roundings in `steps`. The operands broadcast."""
    _prepare(operation, unit, steps, *[(x.shape, x.strides, x.dtype) for x in (out, *operands)])(out, *operands)
    return out


@lru_cache(maxsize=1024)
def _prepare(
    operation: Callable[..., Value], unit: VectorUnit, steps: tuple[Conversion, ...], *arrays: Any
) -> Callable[..., object]:
    """From each array's shape, strides and dtype, which hash faster than formats do."""
    formats = tuple([get_format(dtype, "the dtype of an operand") for _, _, dtype in arrays])
    layouts = tuple([(shape, strides, dtype.itemsize) for shape, strides, dtype in arrays])
    return prepare(on_codes, (operation, unit, steps, formats), layouts)


def tree(x: Value, operation: Callable[[Value, Value], Value]) -> Value:
    """Combine adjacent lanes until one is left. The lane count is a power of two."""
    while x.lanes > 1:
        first, second = halves(x.view(Type("u", 2 * x.type.bits)))
        x = operation(first.view(x.type), second.view(x.type))
    return x


def halves(pair: Value) -> tuple[Value, Value]:
    half = Type("u", pair.type.bits // 2)
    return pair.to(half), (pair >> half.bits).to(half)


def on_codes(
    operation: Callable[..., Value],
    unit: VectorUnit,
    steps: tuple[Conversion, ...],
    formats: tuple[Format, ...],
    *codes: Value,
) -> Value:
    """The elementwise formula of an operation. `formats` are those of its result and its operands.

    An integer result is rounded to nearest even, and saturates.
    """
    result = operation(unit, *map(load, codes, formats[1:]))
    if formats[0].is_integer:
        return cast_formula(FLOAT32, formats[0], Rounding.EVEN, True, result.view(U32))
    return store(result, steps, formats[0])
