"""The stock kernels that write a as narrow digits, one output at a time. It shares no code with cubesim."""

import math
from fractions import Fraction

import numpy as np

from tests.oracles import exact as oracle
from tests.oracles.vector import Unit, f32

UNIT, HALF = Unit("910b"), Unit("910b", "float16")
add, sub, mul, divide = UNIT.add, UNIT.sub, UNIT.mul, UNIT.divide


def _digit(x):
    return 0 if math.isnan(x) else int(oracle.to_multiple(Fraction(x), 1, "away"))


def _dot(digits, column):
    return f32(sum(digit * int(weight) for digit, weight in zip(digits, column, strict=True)))


def _row_sum(row):
    runs = [row[start : start + 64] + [0.0] * (start + 64 - len(row)) for start in range(0, len(row), 64)]
    last = [runs.pop()] if len(row) >= 4096 and len(row) % 64 else []
    while len(row) >= 4096 and len(runs) > 1:
        half = len(runs) // 2
        runs = [list(map(add, runs[i], runs[i + half])) for i in range(half)] + runs[2 * half :]
    lanes, *others = runs + last
    for run in others:
        lanes = list(map(add, lanes, run))
    while len(lanes) > 1:
        lanes = list(map(add, lanes[::2], lanes[1::2]))
    return lanes[0]


def w8a16(a, b, scale, offset, bias):
    """The float32 results, before their cast."""
    first, second = f32(127.499), f32(2 * 127.499 * 127.499)
    result = np.zeros((len(a), b.shape[1]))
    for i, row in enumerate(oracle.values(a).tolist()):
        top, row_sum = max(map(abs, row)), _row_sum(row)
        z = [divide(x, top) if len(row) < 128 else mul(x, divide(1.0, top)) for x in row]
        coarse = [_digit(mul(x, first)) for x in z]
        fine = [_digit(mul(sub(x, mul(d, divide(1.0, first))), second)) for x, d in zip(z, coarse, strict=True)]
        for j, column in enumerate(b.T.tolist()):
            c = add(mul(_dot(coarse, column), divide(1.0, first)), mul(_dot(fine, column), divide(1.0, second)))
            result[i, j] = add(mul(add(mul(c, top), mul(row_sum, offset[j])), scale[j]), bias[j])
    return result


def w4a16(a, b, scales, offsets, bias, size):
    first, step = f32(7.49), f32(14.98)
    units = [first, mul(first, step), mul(mul(first, step), step)]
    result = np.zeros((len(a), b.shape[1]))
    for i, whole_row in enumerate(oracle.values(a).tolist()):
        for group, start in enumerate(range(0, len(whole_row), size)):
            row = whole_row[start : start + size]
            top, row_sum, digits = max(map(abs, row)), _row_sum(row), []
            rest = [mul(divide(x, top), first) for x in row]
            for _ in units:
                digits.append([_digit(x) for x in rest])
                rest = [mul(sub(x, d), step) for x, d in zip(rest, digits[-1], strict=True)]
            assert max(abs(d) for each in digits for d in each) <= 7
            for j, column in enumerate(oracle.values(b[start : start + size]).T.tolist()):
                c = 0.0
                for each, unit in zip(digits, units, strict=True):
                    c = add(c, mul(_dot(each, column), divide(1.0, unit)))
                scale = scales[group, j]
                term = add(mul(row_sum, mul(scale, offsets[group, j])), mul(mul(c, scale), top))
                result[i, j] = add(result[i, j], term)
    return np.vectorize(add)(result, bias)


def w4a8(a, b, scales, correction, token_scales, size):
    """`scales` are [groups, n], and already cut to 10 fraction bits."""
    result = np.zeros((len(a), b.shape[1]))
    for i, j in np.ndindex(result.shape):
        high = low = 0.0
        for group, start in enumerate(range(0, len(b), size)):
            row, column = a[i, start : start + size].tolist(), oracle.values(b[start : start + size, j]).tolist()
            high = HALF.add(high, HALF.round(mul(_dot([x // 16 for x in row], column), scales[group, j])))
            low = HALF.add(low, HALF.round(mul(_dot([x % 16 - 8 for x in row], column), scales[group, j])))
        result[i, j] = mul(add(add(16 * high, low), correction[j]), token_scales[i])
    return result
