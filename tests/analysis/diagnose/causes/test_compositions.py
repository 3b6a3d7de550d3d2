"""Faults in the steps before a composition's last."""

import numpy as np
import pytest

import cubesim
from cubesim import linear, vector
from cubesim.formats.convert import widen
from tests.analysis.diagnose.causes.planting import assert_named, named, normal, product, replaced

X, W, BIAS = normal("fp16", 48, 72), normal("fp16", 72, 72, std=0.1), normal("fp16", 72)
SUMS = product(X, W.T)


@cubesim.operator
def linear_silu(x, w, bias):
    return vector.silu(linear(x, w, bias))


@cubesim.operator
def two_layers(x, w, bias):
    return linear(vector.silu(linear(x, w, bias)), w, bias)


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("cause", "words", "output"),
    [
        ("late_bias", "after the later silu", silu(SUMS) + BIAS),
        (
            "dropped_k_range",
            "k = 21:50",
            silu(replaced(SUMS, np.s_[16:], SUMS - product(X[:, 21:50], W.T[21:50])) + BIAS),
        ),
        ("k_padding", "padded by 8", silu(SUMS + BIAS + product(normal("fp16", 48, 8), W[:8]) * 2)),
    ],
    ids=named,
)
def test_faults_before_an_activation(cause, words, output):
    assert "test_compositions.py" in assert_named(cause, words, output, linear_silu, X, W, BIAS).explanation


def test_a_value_that_no_inner_result_gives_is_not_blamed_on_an_inner_step():
    device = replaced(linear_silu(X, W, BIAS), np.s_[3, 5], -9)  # below the least value of a SiLU
    assert_named(None, "No hypothesis", device, linear_silu, X, W, BIAS)


def test_one_of_two_calls_on_a_line():
    device = product(silu(SUMS), W.T) + widen(BIAS)
    assert_named("missing_bias", "call 1 of linear", device, two_layers, X, W, BIAS)


def test_a_fault_in_code_that_two_steps_share():
    @cubesim.operator
    def layers(x, w):
        hidden = vector.silu(linear(x, w))
        return linear(hidden, w)

    short = replaced(W, np.s_[:, 64:], 0)
    assert_named("dropped_k_range", "In every step", layers(X, short), layers, X, W)
