"""Faults of vector operators, of compositions, and of outputs that come without an operator."""

import numpy as np
import pytest

import cubesim
from cubesim import cast, diagnose, lerp, vector
from cubesim.formats.convert import widen
from tests.analysis.diagnose.causes.planting import assert_named, named, normal, product, replaced

X, Y, GAMMA = normal("fp16", 48, 200), normal("fp16", 48, 200, seed=1), normal("fp16", 200)


def rms_norm(gamma=GAMMA, length=200, rows=slice(None), eps=1e-6):
    x = widen(X)
    return x / np.sqrt(np.square(x).sum(1, keepdims=True) / length + eps)[rows] * widen(gamma)


@pytest.mark.parametrize(
    ("cause", "words", "output"),
    [
        ("missing_scale", "gamma", rms_norm(np.ones(200))),
        ("misplaced_scale", "64, each read gamma at the first", rms_norm(GAMMA[np.arange(200) % 64])),
        ("wrong_divisor", "", rms_norm(length=256)),
        ("stale_buffer", "row 1 before", rms_norm(rows=np.r_[0, :47])),
        ("misplaced_scale", "tile of 20 rows", rms_norm(rows=np.arange(48) % 20)),
        ("wrong_epsilon", "eps was 0.05,", rms_norm(eps=0.05)),
        ("misplaced_output", "[-8, 0]", replaced(rms_norm(), np.s_[40:], np.roll(rms_norm(), 8, 0))),
    ],
    ids=named,
)
def test_norm_faults(cause, words, output):
    assert_named(cause, words, output, vector.rms_norm, X, GAMMA)


def test_one_operand_of_an_addition_is_stale():
    device = replaced(X + Y, np.s_[16:24], X + np.roll(Y, 8, 0))
    assert assert_named("stale_buffer", "1,600 elements back", device, vector.add, X, Y).region[0] == slice(16, 24)


def test_reduction_faults():
    x = normal("fp16", 256, 200)
    assert_named("dropped_k_range", "192:200", widen(x)[:, :192].sum(1), vector.sum, x)
    assert_named("unmasked_tail", "first 8", widen(x).sum(1) + np.append(widen(x)[1:, :8].sum(1), 0), vector.sum, x)
    assert_named("narrow_accumulator", "float16", x.cumsum(1)[:, -1], vector.sum, x)


def test_a_zero_in_a_maximum_is_not_taken_for_unwritten_output():
    assert_named("unmasked_tail", "the number 0,", np.zeros(48), vector.reduce_max, -abs(X))


def test_a_layer_norm_with_other_rows_means():
    x, beta = widen(X) + np.arange(48)[:, None] % 3, Y[0]
    device = (x - np.roll(x.mean(1, keepdims=True), 4)) / x.std(1, keepdims=True) * widen(GAMMA) + beta
    assert_named("stale_buffer", "mean of the row 4 before", device, vector.layer_norm, cast(x, "fp16"), GAMMA, beta)


def test_an_unknown_formula_is_told_from_noise():
    x = widen(X)
    assert_named("wrong_formula", "function of its operand", x / (1 + np.exp(-3 * x)), vector.gelu, X)
    assert_named(None, "grow with the values", widen(vector.gelu(X)) * (1 + widen(Y) / 8), vector.gelu, X)


def test_faults_of_an_activation_s_steps():
    x, wide = np.float32(X), widen(X)
    assert_named("missing_step", "unchanged", replaced(vector.gelu(x), np.s_[:, 192:], x), vector.gelu, x)
    assert_named(
        "output_precision",
        "exp(negative(x)))) was rounded to float16",
        wide * np.float16(vector.sigmoid(x)),
        vector.silu,
        x,
    )
    with np.errstate(all="ignore"):
        powers = np.exp(2 * np.float32(20 * x))
        assert_named("intermediate_overflow", "above about 4", (powers - 1) / (powers + 1), vector.tanh, 20 * x)


def test_lerp_faults():
    weight = np.float16(0.75)
    assert_named("swapped_operands", "exchanged", lerp(Y, X, weight), lerp, X, Y, weight)
    truncated = cast(widen(X) + weight * (widen(Y) - X), "fp16", rounding="truncate")
    assert_named("truncated_output", "toward zero", truncated, lerp, X, Y, weight)


def layer(x, gamma, w, *, chip="910b"):
    normed = vector.rms_norm(x, gamma, chip=chip)
    wide = cubesim.matmul(normed, w, chip=chip)
    return vector.swiglu(wide, chip=chip)


W = normal("fp16", 200, 64, std=0.1)


@pytest.mark.parametrize(
    ("cause", "source", "arguments"),
    [
        ("missing_scale", "vector.rms_norm", (X, np.ones_like(GAMMA), W)),
        ("dropped_k_range", "cubesim.matmul", (X, GAMMA, replaced(W, np.s_[192:], 0))),
        ("stale_buffer", "cubesim.matmul", (X, GAMMA, W[np.r_[:64, :64, 128:200]])),
        ("swapped_operands", "vector.swiglu", (X, GAMMA, np.roll(W, 32, 1))),
    ],
    ids=named,
)
def test_a_composition_s_faulty_line_is_named(cause, source, arguments):
    diagnosis = diagnose(layer(*arguments), layer, X, GAMMA, W)
    assert diagnosis.cause == cause, diagnosis
    assert source in diagnosis.explanation


def online_mean(scores, values, *, rescale=True, blocks=4):
    top = total = output = None
    for start in range(0, 50 * blocks, 50):
        own = scores[:, start : start + 50]
        old, top = top, vector.reduce_max(scores[:, : start + 50], keepdims=True)
        weights = vector.exp(vector.sub(own, top))
        sums, products = vector.sum(weights, keepdims=True), cubesim.matmul(weights, values[start : start + 50])
        if old is not None:
            decay = vector.exp(vector.sub(old, top))
            sums = vector.mul_add(total, decay, sums)
            output = vector.mul(output, decay) if rescale else output
            products = vector.add(output, products)
        total, output = sums, products
    return vector.divide(output, total)


@pytest.mark.parametrize(
    ("cause", "fault"), [("missing_rescale", {"rescale": False}), ("dropped_k_range", {"blocks": 3})]
)
def test_faults_in_a_composition_s_loop(cause, fault):
    assert diagnose(online_mean(X, W, **fault), online_mean, X, W).cause == cause


def test_arrays_alone():
    reference = product(X, W)
    expected = cast(reference, "fp16")
    device = replaced(replaced(expected, np.s_[:16], 0), np.s_[32:, :32], np.roll(expected, -32, 1))
    faults = diagnose(device, expected=expected, reference=reference).faults
    assert [fault.cause for fault in faults] == ["unwritten_output", "misplaced_output"]
