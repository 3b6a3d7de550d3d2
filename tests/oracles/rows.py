"""The stock row operators in NumPy's float32, from their published steps. It shares no code with cubesim.

Each takes a matrix of rows, and gives a tuple of the values of its results.
"""

import math

import numpy as np

from tests.oracles import cast
from tests.oracles.vector import Unit

f32 = np.float32
ONE, NOTHING = f32(1), f32(-0.0)
LARGEST = {"int8": 127, "int4": 7, "float8_e4m3fn": 448, "float8_e5m2": 57344, "hifloat8": 32768}


def tree(x):
    while x.shape[-1] != 1:
        x = _padded(x, max(2, x.shape[-1] + x.shape[-1] % 2))
        x = x[..., 0::2] + x[..., 1::2]
    return x


def chain(x):
    return np.add.accumulate(x, -1)[..., -1:]


def lanes(x):
    return tree(x if x.shape[-1] <= 64 else np.add.accumulate(_runs(x, -0.0), -2)[..., -1, :])


def runs(x):
    return tree(x) if x.shape[-1] <= 64 else chain(tree(_runs(x, 0.0))[..., 0])


def halving(x):
    if x.shape[-1] > 64:
        x = _onto(x, 2 ** int(math.log2(x.shape[-1])))
    while x.shape[-1] > 64:
        x = np.add(*np.split(x, 2, -1))
    return tree(x)


def fold(x):
    if x.shape[-1] > 64:
        x = tree(_runs(_onto(x, 2 ** int(math.log2(x.shape[-1] - 1))), 0.0))[..., 0]
    return tree(x[..., :64] + x[..., 64:] if x.shape[-1] == 128 else x)


ORDERS = {order.__name__: order for order in (tree, lanes, halving, fold, runs, chain)}


def _padded(x, length, fill=0.0):
    return np.concatenate([x, np.full((*x.shape[:-1], length - x.shape[-1]), fill, x.dtype)], -1)


def _runs(x, fill):
    return _padded(x, 64 * math.ceil(x.shape[-1] / 64), fill).reshape(*x.shape[:-1], -1, 64)


def _onto(x, power):
    return x[..., :power] + _padded(x[..., power:], power, -0.0)


def rounded(x, format, mode="even"):
    return x if format == "float32" else cast.rounded(x.astype(np.float64), format, mode, False).astype(f32)


def _flushed(x, chip):
    x = np.asarray(x, f32)
    return np.where(abs(x) < f32(2.0**-126), np.copysign(f32(0), x), x) if chip == "950" else x


def divide(x, y, chip):
    return _flushed(_flushed(x, chip) / _flushed(y, chip), chip)


def exp(x, chip):
    return _flushed(np.exp(x.astype(np.float64)), chip)


def _each(function, *arrays):
    return np.vectorize(lambda *x: function(*map(float, x)), otypes=[f32])(*arrays)


def _refined_rsqrt(v):
    unit = Unit("950")
    if v in (0, math.inf):
        return 0.0 if v else math.inf
    r = unit.divide(1.0, v)
    y = unit.sqrt(r)
    z = unit.mul(y, unit.mul_add(unit.mul(unit.mul(-0.5, v), y), y, 1.5))
    e = unit.mul_add(v, unit.mul_add(-z, z, r), unit.mul_add(-v, r, 1.0))
    return unit.mul_add(unit.mul(e, z), 0.5, z)


def _rstd(variance, eps, chip):
    return _each(_refined_rsqrt, variance + f32(eps)) if chip == "950" else 1 / np.sqrt(variance + f32(eps))


def _rms_sum(squares, format, chip):
    n, limit = squares.shape[-1], 10240 if format == "float32" else 12288
    if chip == "950" or n <= limit:
        return (fold if chip == "950" else lanes if n <= 2000 else halving)(squares)
    size = 16 * math.ceil(n / (16 * math.ceil(n / limit)))
    while 1 <= n % size <= 15:
        size -= 16
    return chain(np.concatenate([halving(squares[..., i : i + size]) for i in range(0, n, size)], -1))


def rms_norm(x, gamma=ONE, eps=1e-6, *, format, chip):
    rstd = _rstd(_rms_sum(x * x, format, chip) * (1 / f32(x.shape[-1])), eps, chip)
    return rounded(x * rstd * gamma, format), rstd


def add_rms_norm(x1, x2, gamma, eps=1e-6, *, format, chip):
    x = x1 + x2
    if chip == "950":
        return *rms_norm(x, gamma, eps, format=format, chip=chip), rounded(x, format)
    if not (format == "bfloat16" and x.shape[-1] > 2000 and len(x) > 48):
        x = rounded(x, format)
    rstd = _rstd(lanes(x * x * (1 / f32(x.shape[-1]))), eps, chip)
    return rounded(rounded(x * rstd, format) * gamma, format), rstd, rounded(x, format)


def layer_norm(x, gamma=ONE, beta=NOTHING, eps=1e-5, *, format, chip):
    n, w = f32(x.shape[-1]), f32(2 ** math.ceil(math.log2(x.shape[-1])))
    average = (lambda terms: fold(terms / w) * (w / n)) if chip == "950" else lambda terms: runs(terms * (1 / n))
    mean = average(x)
    d = x - mean
    rstd = _rstd(average(d * d), eps, chip)
    if chip == "950":
        return rounded(_fma(d * rstd, gamma, beta), format), mean, rstd
    return rounded(d * rstd * gamma + beta, format, "away" if format == "bfloat16" else "even"), mean, rstd


def _fma(a, b, c):
    """float64 holds the product, and settles the sum unless that lands on a float32 tie."""
    a, b, c = np.broadcast_arrays(a, b, c)
    close = a.astype(np.float64) * b + c
    result, unsettled = close.astype(f32), close.view(np.int64) & (2**28 - 1) == 0
    unsettled &= result != close
    result[unsettled] = _each(Unit("950").mul_add, a[unsettled], b[unsettled], c[unsettled])
    return result


def softmax(x, *, format, chip):
    e = exp(x - x.max(-1, keepdims=True), chip)
    return (rounded(divide(e, fold(e), chip), format),)


def log_softmax(x, *, format, chip):
    d = x - x.max(-1, keepdims=True)
    return (rounded(d - _each(Unit(chip).ln, fold(exp(d, chip))), format),)


def swiglu(x, *, format, chip):
    a, b = np.split(x, 2, -1)
    t = exp(-a, chip) + 1
    return (rounded((divide(1, t, chip) * a if format == "float32" else divide(a, t, chip)) * b, format),)


def rotary(x, cos, sin, mode="half", *, format, chip):
    if mode == "half":
        first, second = np.split(x, 2, -1)
        rotated = np.concatenate([-second, first], -1)
    else:
        rotated = np.stack([-x[..., 1::2], x[..., 0::2]], -1).reshape(x.shape)
    return (rounded(x * cos + rotated * sin, format),)


def mean(x, *, format, chip):
    return (rounded(divide((fold if chip == "950" else lanes)(x), x.shape[-1], chip), format)[..., 0],)


def cumsum(x, *, format, chip):
    return (rounded(np.add.accumulate(x, -1), format),)


def _codes(z, dtype):
    if dtype.startswith("int"):
        return np.clip(np.rint(np.nan_to_num(z)), -LARGEST[dtype] - 1, LARGEST[dtype]) + f32(0)
    return cast.rounded(z.astype(np.float64), dtype, "away" if dtype == "hifloat8" else "even", True)


def dynamic_quant(x, dtype="int8", smooth=ONE, symmetric=True, *, format, chip):
    z, q = x * smooth, f32(LARGEST[dtype])
    if symmetric:
        peak = abs(z).max(-1, keepdims=True)
        scale = peak * (1 / q)
        return _codes(divide(z, scale, chip) if chip == "950" else z * (q / peak), dtype), scale[..., 0]
    high, low = z.max(-1, keepdims=True), z.min(-1, keepdims=True)
    scale = (high - low) * (1 / (2 * q + 1)) if chip == "950" else np.maximum((high - low) / (2 * q + 1), f32(1e-12))
    offset = q - divide(high, scale, chip)
    codes = _codes((divide(z, scale, chip) if chip == "950" else z * (1 / scale)) + offset, dtype)
    return codes, scale[..., 0], offset[..., 0]


def quantize(x, scale, offset=NOTHING, dtype="int8", *, format, chip, **options):
    return (_codes((divide(x, scale, chip) if options.get("divide", True) else x * scale) + offset, dtype),)
