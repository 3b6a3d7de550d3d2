"""Kernels written out here, right and wrong, against the routes and mistakes that the operators state."""

import numpy as np
import pytest

import cubesim
from cubesim import cast, dynamic_quant, quantize, vector

rng = np.random.default_rng(0)
X16, Y16 = cast(rng.standard_normal((2, 24, 200)) + 0.3, "fp16")
G16, SMALL16 = cast(1 + rng.standard_normal(200) / 4, "fp16"), X16 / np.float16(100)
X, Y, G, SMALL = (each.astype(np.float32) for each in (X16, Y16, G16, SMALL16))


def mean(x):
    return x.mean(-1, keepdims=True)


def silu(x):
    return x / (1 + np.exp(-x))


def softmax(x):
    return (e := np.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)


CENTRED, ROTATED = X - mean(X), np.hstack([-X[:, 100:], X[:, :100]])
RIGHT = {
    "rms_norm cast before gamma": ((X / np.sqrt(mean(X * X) + 1e-6)).astype("f2") * G16, vector.rms_norm, X16, G16),
    "layer_norm in NumPy": (CENTRED / np.sqrt(mean(CENTRED**2) + 1e-5) * G + Y[0], vector.layer_norm, X, G, Y[0]),
    "softmax in NumPy": (softmax(X), vector.softmax, X),
    "swiglu in two kernels": (silu(X[:, :100]).astype("f2") * X16[:, 100:], vector.swiglu, X16),
    "rotary in float16": (X16 * Y16 + ROTATED.astype("f2") * G16, vector.rotary, X16, Y16, G16),
    "a running sum": (X.cumsum(1)[:, -1], vector.reduce_sum, X),
    "reciprocal by division": (1 / X, vector.reciprocal, X),
}
WRONG = {
    "wrong_epsilon": (SMALL / (np.sqrt(mean(SMALL**2)) + 1e-6) * G, vector.rms_norm, SMALL, G),
    "wrong_divisor": (CENTRED / np.sqrt(X.var(1, ddof=1, keepdims=True) + 1e-5), vector.layer_norm, X),
    "unmasked_tail": (softmax(np.pad(X, [(0, 0), (0, 56)]))[:, :200], vector.softmax, X),
    "swapped_operands": ((silu(X[:, 100:]) * X[:, :100]).astype("f2"), vector.swiglu, X16),
    "wrong_formula": (X * Y - ROTATED * G, vector.rotary, X, Y, G),
    "narrow_accumulator": (X16.cumsum(1).astype("f4"), vector.cumsum, X),
    "wrong_zero_point": (np.rint(X * 8 - 3).astype("i1"), quantize, X, 0.125, 3),
    "truncated_output": (cast(X, "e4m3", rounding="truncate"), cast, X, "e4m3"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_correct_kernel_passes(name):
    diagnosis = cubesim.diagnose(*RIGHT[name])
    assert diagnosis.verdict == "rounding", str(diagnosis)


@pytest.mark.parametrize("cause", WRONG)
def test_a_typical_mistake_is_named(cause):
    diagnosis = cubesim.diagnose(*WRONG[cause])
    assert (diagnosis.verdict, diagnosis.cause) == ("bug", cause), str(diagnosis)


@pytest.mark.parametrize(("limit", "passes"), [(127, True), (128, False)])
def test_a_quantiser_may_divide_but_must_keep_its_limit(limit, passes):
    scales = abs(X).max(1) / np.float32(limit)
    codes = np.rint(X / scales[:, None]).clip(-128, 127).astype("i1")
    assert cubesim.diagnose((codes, scales), dynamic_quant, X16).passed == passes


def test_casts_are_the_identity_in_a_compositions_reference():
    @cubesim.operator
    def kernel(x):
        narrow = cast(vector.mul(x, 1 / 3), "bf16")
        return cubesim.mx_quantize(cubesim.cast(cubesim.to_hf32(narrow), "bf16"), "e4m3", block_size=64).dequantize()

    assert np.array_equal(kernel.reference(X), X.astype(np.float64) * (1 / 3))
