"""Buffers that are read at another pitch or width, overrun, shared, or not reloaded."""

import numpy as np

import cubesim
from cubesim import conv2d, linear, matmul, vector
from cubesim.formats.convert import widen
from tests.analysis.diagnose.causes.planting import assert_named, normal, product, replaced

A, B, BIAS = normal("fp16", 64, 48), normal("fp16", 48, 44), normal("fp16", 44)
SUMS = product(A, B)


def test_an_operand_s_tail_is_read_at_another_pitch():
    strips = np.pad(B[:, 32:], [(0, 0), (0, 4)]).reshape(3, 16, 16).swapaxes(1, 2)
    seen = strips.reshape(48, 16)[:36].reshape(3, 12, 16).swapaxes(1, 2).reshape(48, 12)
    words = "last 12 columns of b, strips of 16 along K lay 16 columns apart, but were read 12"
    assert_named("wrong_stride", words, product(A, np.hstack([B[:, :32], seen])), matmul, A, B)


def test_a_convolution_s_tail_is_read_at_another_pitch():
    x, w = normal("fp16", 1, 4, 9, 10), normal("fp16", 16, 4, 1, 1)
    device = conv2d(x, w).reshape(16, 90)
    device[:, 64:] = np.pad(device[:, 64:], [(0, 0), (0, 6)]).ravel()[: 16 * 26].reshape(16, 26)
    assert_named("wrong_stride", "lay 32 elements apart, but were read 26", device.reshape(1, 16, 9, 10), conv2d, x, w)


def test_a_last_tile_runs_into_the_next_row():
    device = SUMS.copy()
    device[1:, :4] = product(A[:-1], np.roll(B, -1, 0)[:, :4])
    assert_named("misplaced_output", "ran 4 columns past the 44", device, matmul, A, B)


def test_weights_of_another_tile_are_stale_only_if_other_tiles_read_them_right():
    b = np.hstack([B, normal("fp16", 48, 20)])
    bias, sums = normal("fp16", 64), product(A, b)
    others = np.roll(sums, -16, 1)
    assert_named(
        "stale_buffer", "only some tiles", replaced(sums, np.s_[16:32, :16], others) + bias, matmul, A, b, bias
    )
    assert_named("wrong_offset", "16 columns further", replaced(sums, np.s_[:, :16], others) + bias, matmul, A, b, bias)


def test_a_bias_is_read_at_another_width():
    seen = np.pad(BIAS, (0, 44)).view(np.float32)
    assert_named("operand_format", "bytes of bias were read as float32", SUMS + seen, matmul, A, B, BIAS)


def test_runs_of_rows_that_are_nan_come_from_padding():
    device = replaced(product(A[:, :40], B[:40]), np.arange(64) % 32 // 4 == 1, np.nan)
    assert_named("k_padding", "pads a sum of 40 terms", device, matmul, A[:, :40], B[:40])


def test_a_later_tile_s_sums_overwrite_results():
    @cubesim.operator
    def activated(x, w, bias):
        return vector.silu(linear(x, w, bias))

    device = replaced(widen(activated(A, B.T, BIAS)), np.s_[28:32], np.roll(SUMS, -4, 0))
    assert_named("stale_buffer", "without bias, as when they share a buffer", device, activated, A, B.T, BIAS)


def test_a_step_s_statistic_spans_two_axes():
    @cubesim.operator
    def normed(x, gamma):
        return vector.mul(vector.rms_norm(x, gamma), x)

    x, gamma = normal("fp16", 8, 2, 32), normal("fp16", 32)
    device = vector.mul(vector.rms_norm(x.reshape(8, 64), np.tile(gamma, 2)).reshape(x.shape), x)
    assert_named("wrong_attribute", "last two axes together", device, normed, x, gamma)


def test_an_offset_wraps_at_16_bits():
    x = normal("fp16", 340, 200)
    seen = x.ravel()[np.arange(x.size) % 2**16].reshape(x.shape)
    assert_named("wrong_offset", "", vector.swiglu(seen), vector.swiglu, x)


def test_a_running_sum_in_16_bits_with_uneven_slices():
    a, b, total = normal("fp16", 48, 200), normal("fp16", 200, 48), np.float16(0)
    for ks in np.array_split(np.random.default_rng(0).permutation(200), 16):
        total = np.float16(total + product(a[:, ks], b[ks]))
    assert_named("narrow_accumulator", "how K was cut was not found", total, matmul, a, b)
    noise = np.random.default_rng(0).standard_normal(total.shape) / 128
    assert cubesim.diagnose(np.float16(product(a, b) + noise), matmul, a, b).cause != "narrow_accumulator"


def test_old_data_in_one_tile_of_sums_of_one_sign():
    a, b = abs(A), abs(B)
    device = replaced(product(a, b), np.s_[16:48, :32], product(a, b) + normal("fp32", 64, 44))
    assert_named("uncleared_accumulator", "values of about 1", device, matmul, a, b)
