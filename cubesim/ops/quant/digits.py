"""Rows of 16-bit floats as a few integer digits each, in units of the row's largest value."""

from functools import lru_cache

import numpy as np

from cubesim.engine.rows import RowProgram
from cubesim.engine.vector_math import VectorUnit
from cubesim.formats.arrays import format_of
from cubesim.formats.catalog import INT8, Format, Rounding
from cubesim.formats.rounding import round_to_integer
from cubesim.jit.values import Value, maximum, minimum, where

# The largest first digit, and what each later digit is finer by: both just short of rounding out of range.
INT8_FIRST, INT8_SECOND = np.float32(127.499), np.float32(2 * 127.499**2)
_INT4_FIRST, _INT4_STEP = np.float32(7.49), np.float32(14.98)
INT4_UNITS = np.cumprod([_INT4_FIRST, _INT4_STEP, _INT4_STEP])
LANES = 64


def expand(unit: VectorUnit, x: np.ndarray, int4: bool) -> tuple[np.ndarray, np.ndarray]:
    """The digits as int8 [digits, ..., length], and each row's largest magnitude as float32 [..., 1]."""
    digits, largest = np.empty((3 if int4 else 2, *x.shape), np.int8), np.zeros((*x.shape[:-1], 1), np.float32)
    if x.size:
        program = _program(unit, format_of(x, "a"), x.shape[-1], int4)
        program.run(largest.size, np.ascontiguousarray(x), largest, *[digits[i] for i in range(len(digits))])
    return digits, largest


@lru_cache(maxsize=256)
def _program(unit: VectorUnit, format: Format, length: int, int4: bool) -> RowProgram:
    program = RowProgram(unit, length)
    x = program.input(format)
    largest = program.largest(program.apply(VectorUnit.abs, x))
    program.output(largest)
    # The int8 kernel takes one row at a time, and divides only one that is shorter than two vectors.
    z = program.apply(_divided if int4 or length < 2 * LANES else _times_inverse, x, largest)
    for digit in (_first_of_three, _second_of_three, _third_of_three) if int4 else (_first_of_two, _second_of_two):
        program.output(program.apply(digit, z), INT8)
    return program


def _divided(unit: VectorUnit, x: Value, largest: Value) -> Value:
    return x / largest


def _times_inverse(unit: VectorUnit, x: Value, largest: Value) -> Value:
    return x * (1 / largest)


def _nearest(x: Value) -> Value:
    """The nearest int8, with ties away from zero. The NaN that a row of zeros gives becomes 0."""
    return minimum(maximum(round_to_integer(where(x == x, x, 0), Rounding.AWAY), INT8.min_value), INT8.max_value)


def _first_of_two(unit: VectorUnit, z: Value) -> Value:
    return _nearest(z * float(INT8_FIRST))


def _second_of_two(unit: VectorUnit, z: Value) -> Value:
    return _nearest((z - _first_of_two(unit, z) * float(1 / INT8_FIRST)) * float(INT8_SECOND))


def _rest(x: Value) -> Value:
    return (x - _nearest(x)) * float(_INT4_STEP)


def _first_of_three(unit: VectorUnit, z: Value) -> Value:
    return _nearest(z * float(_INT4_FIRST))


def _second_of_three(unit: VectorUnit, z: Value) -> Value:
    return _nearest(_rest(z * float(_INT4_FIRST)))


def _third_of_three(unit: VectorUnit, z: Value) -> Value:
    return _nearest(_rest(_rest(z * float(_INT4_FIRST))))
