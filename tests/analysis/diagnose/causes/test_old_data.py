"""Data that is not among the inputs: added to the sums, in their place, or round a convolution's image."""

import numpy as np
import pytest

from cubesim import attention, conv1d, conv2d, conv_transpose1d, matmul, vector
from cubesim.formats.convert import widen
from tests.analysis.diagnose.causes.planting import assert_named, named, normal, product, replaced

A, B, BIAS = abs(normal("fp16", 64, 168)), abs(normal("fp16", 168, 80)), normal("fp16", 80)
SUMS, OLD = product(A, B) + BIAS, widen(normal("fp32", 64, 80))
FOREIGN_BLOCK = product(A[:, 32:64], 30 * normal("fp16", 32, 80) - B[32:64])


@pytest.mark.parametrize(
    ("cause", "words", "output"),
    [
        ("uncleared_accumulator", "not found among the inputs", SUMS + 10 * OLD),
        (None, "No hypothesis", SUMS * (1 + OLD / 50)),
        ("k_padding", "padded by 88", SUMS + product(normal("fp16", 64, 88), normal("fp16", 88, 80))),
        ("k_padding", "Scattered lines", replaced(SUMS, np.s_[5::16], np.nan)),
        ("stale_buffer", "in place of b", replaced(SUMS, np.s_[32:, 48:], SUMS + FOREIGN_BLOCK)),
        ("unwritten_output", "unrelated", replaced(SUMS, np.s_[:, 79], OLD)),
        ("unwritten_output", "last few", replaced(SUMS, np.s_[-1, -3:], OLD)),
        ("unwritten_output", "addend alone", replaced(SUMS, np.s_[48:], BIAS)),
        ("dropped_k_range", "with the addend", product(A[:, 128:], B[128:])),
    ],
    ids=named,
)
def test_on_positive_data(cause, words, output):
    assert_named(cause, words, output, matmul, A, B, BIAS)


def test_the_tiny_values_among_random_bits_are_no_gain():
    a, b = normal("fp32", 17, 1), normal("fp32", 1, 40)
    bits = np.random.default_rng(0).integers(0, 2**32, (17, 40), np.uint32).view(np.float32)
    assert_named("unwritten_output", "random bits", replaced(matmul(a, b), np.s_[8:, 16:], bits), matmul, a, b)


def test_a_vector_operator_s_tail():
    x = normal("fp16", 64, 80, seed=1)
    assert_named("unwritten_output", "unrelated", replaced(2 * widen(x), np.s_[:, 64:], OLD), vector.add, x, x)
    assert_named("unwritten_output", "unrelated", replaced(vector.exp(x), np.s_[:, 40:], OLD), vector.exp, x)


def test_samples_that_no_tap_reaches():
    x, w = normal("fp16", 1, 8, 20), normal("fp16", 8, 16, 2)
    device = replaced(conv_transpose1d(x, w, stride=3), np.s_[..., 2::3], normal("fp16", 16, 59))
    assert_named("unwritten_output", "empty sum", device, conv_transpose1d, x, w, stride=3)


def test_queries_without_keys_hold_the_same_old_data_in_each_head():
    q, k = normal("fp16", 1, 2, 48, 64), normal("fp16", 1, 2, 32, 64)
    options = {"causal": "bottom_right", "zero_hidden_rows": True}
    device = replaced(attention(q, k, k, **options), np.s_[:, :, :16], normal("fp16", 48, 64))
    assert_named("unwritten_output", "empty sum", device, attention, q, k, k, **options)


X, W = normal("fp16", 1, 48, 64), normal("fp16", 48, 1, 4)


@pytest.mark.parametrize(
    ("cause", "words", "start", "state"),
    [
        ("wrong_padding", "did not hold zeros", 0, normal("fp16", 1, 48, 3)),
        ("wrong_padding", "positions 32:35, part of each window was taken for padding", 32, 0 * X[..., :3]),
        ("wrong_offset", "positions 32:35, part of each window was read from elsewhere", 32, X[..., 28:31]),
    ],
    ids=named,
)
def test_the_state_that_a_depthwise_tile_starts_from(cause, words, start, state):
    options = {"padding": (3, 0), "groups": 48}
    device = conv1d(X, W, **options)
    device[..., start:] = conv1d(np.concatenate([state, X[..., start:]], -1), W, groups=48)
    assert_named(cause, words, device, conv1d, X, W, **options)


def test_one_axis_s_dilation():
    x, w = normal("fp16", 1, 8, 9, 12), normal("fp16", 8, 8, 3, 3)
    device = conv2d(x, w, dilation=(1, 2))[..., :6]
    assert_named("wrong_attribute", "dilation was (1, 2)", device, conv2d, x, w, dilation=(1, 3))
