"""Faults in one step of a vector operator's formula, and in the statistics of its rows."""

import numpy as np
import pytest

from cubesim import MXArray, cast, diagnose, dynamic_quant, mx_quantize, quantize, vector
from cubesim.formats.convert import widen
from tests.analysis.diagnose.causes.planting import assert_named, named, normal, replaced, scales

X, Y, GAMMA = normal("fp16", 24, 420), normal("fp16", 24, 420, seed=1), normal("fp16", 420)
WIDE, ROW, COLUMN = widen(X), np.arange(24), np.arange(420)
SQUARES, POWERS = np.square(WIDE), np.exp(WIDE - WIDE.max(1, keepdims=True))


def sums(terms):
    return terms.sum(1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("cause", "words", "total"),
    [
        ("dropped_k_range", "80:160 of 420", sums(SQUARES[:, COLUMN // 80 != 1])),
        ("doubled_k_range", "0:48 of 420", sums(SQUARES) + sums(SQUARES[:, :48])),
        ("unmasked_tail", "not cleared", sums(SQUARES) + sums(SQUARES[:, 340:400])),
        ("unmasked_tail", "28 values of the next row", sums(SQUARES) + sums(SQUARES[np.minimum(ROW + 1, 23), :28])),
        ("unmasked_tail", "more in it than its 420", sums(SQUARES) + sums(np.square(widen(Y[:, :28])))),
        ("stale_buffer", "0:96 in place of 192:288", sums(SQUARES[:, np.r_[:192, :96, 288:420]])),
        ("stale_buffer", "the row 6 before", sums(SQUARES)[np.where(ROW < 6, ROW, ROW - 6)]),
        ("uncleared_accumulator", "within each 6 rows", sums(SQUARES).reshape(4, 6).cumsum(1).reshape(24, 1)),
        ("wrong_divisor", "divided by 480, not 420", sums(SQUARES) * 420 / 480),
    ],
    ids=named,
)
def test_the_sum_that_a_norm_used_is_looked_up(cause, words, total):
    assert_named(cause, words, WIDE / np.sqrt(total / 420 + 1e-6) * widen(GAMMA), vector.rms_norm, X, GAMMA)


def test_variances_that_are_computed_another_way():
    means = np.hstack([each.mean(1, keepdims=True) + 0 * each for each in np.split(WIDE, [144, 288], 1)])
    device = (WIDE - WIDE.mean(1, keepdims=True)) / np.sqrt(sums(np.square(WIDE - means)) / 420 + 1e-5)
    assert_named("wrong_formula", "each block's own mean", device, vector.layer_norm, X)
    x = np.float32(WIDE + 200)
    variance = np.square(x).mean(1, keepdims=True) - np.square(x.mean(1, keepdims=True))
    device = (x - widen(x).mean(1, keepdims=True)) / np.sqrt(variance + 1e-5)
    assert_named("wrong_formula", "E[x^2] - E[x]^2", device, vector.layer_norm, x)


def test_softmax_faults():
    peaks = np.maximum.accumulate(WIDE, 1)[:, np.minimum(COLUMN // 96 * 96 + 95, 419)]
    assert_named("missing_rescale", "blocks of 96", POWERS / sums(np.exp(WIDE - peaks)), vector.softmax, X)
    assert_named("dropped_k_range", "0:384", np.log(POWERS / sums(POWERS[:, 384:])).T, vector.log_softmax, X.T, 0)
    padded = sums(POWERS) + 60 * np.exp(-WIDE.max(1, keepdims=True))
    assert_named("unmasked_tail", "60 zeros", POWERS / padded, vector.softmax, X)


def test_a_sum_that_is_not_rescaled_after_hidden_blocks():
    x = replaced(X, np.s_[::2, :130], -np.inf)
    peaks = np.maximum.accumulate(widen(x), 1)[:, np.minimum(COLUMN // 64 * 64 + 63, 419)].clip(-1e9)
    device = np.exp(x - peaks[:, -1:]) / sums(np.exp(x - peaks))
    assert_named("missing_rescale", "blocks of 64", device, vector.softmax, x)


def test_a_mean_whose_sum_overflows():
    assert_named("intermediate_overflow", "the sum behind the mean", np.full(24, np.inf), vector.mean, 300 * abs(X))


def test_faults_of_extremes_and_running_sums():
    x = normal("fp16", 96, 100)
    assert_named("dropped_k_range", "80:100", x[:, :80].max(1), vector.reduce_max, x)
    with_nan = replaced(x, np.s_[5, 7], np.nan)
    assert_named("wrong_formula", "skips NaN", np.nanmin(with_nan, 1), vector.reduce_min, with_nan)
    own = WIDE[:, :400].reshape(24, 5, 80).cumsum(2)
    own[:, 1:] += own[:, :-1, -1:].copy()
    assert_named("dropped_k_range", "the block before alone", own.reshape(24, 400), vector.cumsum, X[:, :400])


GATE, VALUE = WIDE[:, :210], WIDE[:, 210:]


@pytest.mark.parametrize(
    ("cause", "words", "output", "call"),
    [
        ("wrong_attribute", "was 0.1, not 0.01", np.where(WIDE < 0, 0.1, 1) * WIDE, (vector.leaky_relu, X)),
        ("rounding_mode", "ties away", np.floor(8 * abs(WIDE) + 0.5), (vector.round, 8 * abs(X))),
        ("wrong_epsilon", "0.001 was added", (abs(WIDE) + 1e-3) ** -0.5, (vector.rsqrt, abs(X))),
        ("wrong_formula", "a ReLU", np.maximum(WIDE, 0), (vector.gelu, X)),
        ("doubled_addend", "y was multiplied by 2", WIDE + 2 * widen(Y), (vector.add, X, Y)),
        ("missing_activation", "SiLU", GATE * VALUE, (vector.swiglu, X)),
        ("wrong_formula", "1 was added to the second", GATE * sigmoid(GATE) * (VALUE + 1), (vector.swiglu, X)),
        ("saturated_output", "+-1.5", GATE * sigmoid(GATE) * VALUE.clip(-1.5, 1.5), (vector.swiglu, X)),
    ],
    ids=named,
)
def test_one_step_of_an_elementwise_formula(cause, words, output, call):
    assert_named(cause, words, output, *call)


def test_rotary_faults():
    x, angles = np.float32(X).reshape(2, 12, 420), np.tile(np.float32(Y[:, :210]), 2).reshape(2, 12, 420)
    cos, sin = np.cos(angles), np.sin(angles)
    narrow = (cast(cast(each, "bf16"), "fp32") for each in (cos, sin))
    assert_named("operand_precision", "bfloat16", vector.rotary(x, *narrow), vector.rotary, x, cos, sin)
    assert_named("wrong_batch", "first batch", vector.rotary(x, cos[0], sin[0]), vector.rotary, x, cos, sin)


def test_quantiser_faults():
    own = dynamic_quant(X)[1]
    for cause, used in (("misplaced_scale", own[ROW % 10]), ("rounded_scale", widen(cast(own, "bf16")))):
        assert diagnose((cast(WIDE / used[:, None], "int8"), own), dynamic_quant, X).cause == cause
    scale, offset = scales(420), np.float32(4 * GAMMA)
    assert_named("wrong_zero_point", "truncation", WIDE / scale + np.trunc(offset), quantize, X, scale, offset)


def test_mx_quantiser_faults():
    x = X[:, :384]
    right = mx_quantize(x, "e4m3")
    for cause, change in (("saturated_output", 0), ("wrong_scale", 1)):
        exponents = right.block_scales() + np.uint8(change)
        elements = cast(widen(x) / np.exp2(exponents - 127.0).repeat(32, 1), "e4m3")
        assert diagnose(MXArray.from_block_scales(elements, exponents, 1), mx_quantize, x, "e4m3").cause == cause


def test_a_division_by_the_reciprocal_instruction():
    x = normal("fp32", 16, 64)
    assert_named("wrong_formula", "Reciprocal instruction", vector.reciprocal(1 + np.exp(-x)), vector.sigmoid, x)


def test_scratch_data_in_place_of_the_normalised_values():
    x, gamma = normal("fp16", 16, 256), normal("fp16", 256)
    right, scratch = vector.rms_norm(x, gamma), widen(normal("fp16", 16, 256, seed=1, std=4)) * widen(gamma)
    device = replaced(right, np.s_[:, :64], scratch)
    assert_named("stale_buffer", "what gamma multiplies", device, vector.rms_norm, x, gamma)
