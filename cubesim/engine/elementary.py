"""exp, ln and erf inside a kernel, so close in float64 that one more rounding gives the correctly rounded float32.

They use only float64 additions, multiplications and one division, so every host gives the same bits.
"""

import math
from collections.abc import Sequence

from cubesim.jit.values import F64, Value, maximum, minimum, where

# ln 2 in two parts. The first has 32 bits, so its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")
_ROUNDS_TO_INTEGER = 1.5 * 2.0**52
_EXP_LIMIT = 110.0  # beyond it, float32 has only 0 or Inf to offer
_ERF_LIMIT = 4.0  # beyond it, erf rounds to 1 in float32
_FRACTION_BITS, _BIAS = 52, 1023
_BITS_OF_ROOT_HALF = 0x3FE6A09E667F3BCD


def exp(x: Value) -> Value:
    """e^x of float32 values, as float64."""
    wide = minimum(_EXP_LIMIT, maximum(-_EXP_LIMIT, x)).to(F64)
    shifted = wide * (1 / (_LN2_HIGH + _LN2_LOW)) + _ROUNDS_TO_INTEGER
    power = shifted - _ROUNDS_TO_INTEGER
    rest = (wide - power * _LN2_HIGH) - power * _LN2_LOW
    series = rest + rest * rest * _polynomial(rest, [1 / math.factorial(n) for n in range(2, 14)])
    return (series + 1) * ((shifted.bits + _BIAS) << _FRACTION_BITS).view(F64)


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
