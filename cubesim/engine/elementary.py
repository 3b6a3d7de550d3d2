"""exp, ln and erf inside a kernel, so close in float64 that one more rounding gives the correctly rounded float32.

They use only float64 arithmetic. exp fuses multiply-adds where the host can; for every float32 input, both forms
round to the same bits.
"""

import math
from collections.abc import Sequence

from cubesim.jit.target import target
from cubesim.jit.values import F64, Value, fma, maximum, minimum, where

# ln 2 in two parts. The first has 32 bits, so its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")
_ROUNDS_TO_INTEGER = 1.5 * 2.0**52
_EXP_LIMIT = 110.0  # beyond it, float32 has only 0 or Inf to offer
_ERF_LIMIT = 4.0  # beyond it, erf rounds to 1 in float32
# A Chebyshev fit of (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2, the constant term first.
_EXP_SERIES = (
    0.5, 0.16666666666648292, 0.04166666666665136, 0.008333333353726484, 0.0013888888905879116,
    0.0001984120873835699, 2.4801536393539694e-05, 2.7625112348132093e-06, 2.761380417063004e-07,
)  # fmt: skip
_FRACTION_BITS = 52
_BITS_OF_ROOT_HALF = 0x3FE6A09E667F3BCD


def exp(x: Value) -> Value:
    """e^x of float32 values, as float64."""
    wide = minimum(_EXP_LIMIT, maximum(-_EXP_LIMIT, x)).to(F64)
    shifted = _mul_add(wide, 1 / (_LN2_HIGH + _LN2_LOW), _ROUNDS_TO_INTEGER)
    power = shifted - _ROUNDS_TO_INTEGER
    rest = _mul_add(power, -_LN2_LOW, _mul_add(power, -_LN2_HIGH, wide))
    square = rest * rest
    series: Value | float = _EXP_SERIES[-1]
    for low, high in zip(_EXP_SERIES[-3::-2], _EXP_SERIES[-2::-2], strict=True):
        series = _mul_add(square, series, _mul_add(rest, high, low))
    return (_mul_add(square, series, rest + 1).bits + (shifted.bits << _FRACTION_BITS)).view(F64)


def _mul_add(a: Value, b: Value | float, c: Value | float) -> Value:
    return fma(a, b, c) if target().has("fma") else a * b + c


def ln(x: Value) -> Value:
    """The natural logarithm of float32 values, as float64."""
    wide = x.to(F64)
    power = (wide.bits - _BITS_OF_ROOT_HALF) >> _FRACTION_BITS
    excess = (wide.bits - (power << _FRACTION_BITS)).view(F64) - 1
    # With s = f / (2 + f), ln(1 + f) = 2 atanh(s) = f - f^2/2 + s (f^2/2 + 2 s^2/3 + 2 s^4/5 + ...).
    # The first two terms are exact, since f has 24 bits.
    ratio = excess / (excess + 2)
    square, half_square = ratio * ratio, excess * excess * 0.5
    tail = ratio * (half_square + square * _polynomial(square, [2 / n for n in range(3, 25, 2)]))
    high, low = two_sum(power.to(F64) * _LN2_HIGH, excess - half_square)
    result = sum_to_odd(high, low + (tail + power.to(F64) * _LN2_LOW))
    return where(wide > 0, where(wide == math.inf, wide, result), where(wide == 0, -math.inf, wide * math.nan))


def erf(x: Value) -> Value:
    """The error function of float32 values, as float64."""
    wide = minimum(_ERF_LIMIT, maximum(-_ERF_LIMIT, x)).to(F64)
    # erf(x) = 2 / sqrt(pi) * exp(-x^2) * the sum of x (2 x^2)^n / (2n + 1)!!, in which nothing cancels.
    coefficients = [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(58)]
    return wide * _polynomial(wide * wide, coefficients) * exp(-wide * wide) * (2 / math.sqrt(math.pi))


def sum_to_odd(x: Value, y: Value) -> Value:
    """`x + y`, moved to the odd neighbour if inexact, so that a narrower rounding sees the exact sum."""
    total, error = two_sum(x, y)
    toward_zero = total.bits + ((total.bits ^ error.bits) >> (total.type.bits - 1))
    return where(abs(error) > 0, (toward_zero | 1).view(total.type), total)


def two_sum(x: Value, y: Value) -> tuple[Value, Value]:
    """Knuth's two-sum: the rounded sum and its exact error."""
    total = x + y
    part_of_y = total - x
    return total, (x - (total - part_of_y)) + (y - part_of_y)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Estrin's scheme, whose dependency chain is far shorter than Horner's. The constant term comes first."""
    terms: list[Value | float] = list(coefficients)
    while len(terms) > 2:
        pairs = [x * high + low for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return x * terms[1] + terms[0]
