"""AMLA: an online softmax that rescales its output by adding to the float32 bits instead of multiplying."""

import math

from cubesim.engine.vector_math import VectorUnit
from cubesim.formats.catalog import BFLOAT16, Rounding
from cubesim.formats.rounding import Conversion, round_to, round_to_integer
from cubesim.jit.memory import Pointer
from cubesim.jit.values import F32, I32, Value, constant, maximum, minimum, where

_LN2 = float.fromhex("0x1.62e43p-1")  # in float32


def terms(unit: VectorUnit, weights: Conversion, peak: Value) -> tuple[Value, Value, Value]:
    """Split exp(peak) into 2^-n and a factor near 1: n, the factor, and the factor in the weights' format."""
    inverse = 1 / constant(_LN2, F32)
    power = round_to_integer(peak * -inverse, Rounding.AWAY)
    factor = unit.exp((power + peak * inverse) * _LN2)
    rounding = Rounding.AWAY if weights.format == BFLOAT16 else Rounding.EVEN
    return power, factor, round_to(factor, weights.format, rounding, weights.saturate)


def step(unit: VectorUnit, weights: Conversion, before: Value, peak: Value, residue: Pointer) -> Value:
    """The integer that, added to a float32's bits, moves it from the scale of `before` to that of `peak`."""
    power, factor, rounded = terms(unit, weights, peak)
    previous, current = residue[0], unit.divide(factor, rounded)
    residue[0] = where(before == -math.inf, 1, current)
    correction = (unit.divide(previous, current) - 1) * 1.5 + 1e-6
    bits = (correction + unit.maximum(power - terms(unit, weights, before)[0], -30)) * 2.0**23
    bits = where(bits != bits, 0, minimum(maximum(bits, -(2.0**31)), 2.0**31 - 128))
    return round_to_integer(bits, Rounding.AWAY).to(I32)
