"""Offsets and strides that are on no list are solved for."""

import numpy as np
import pytest

from cubesim import cast, conv2d, diagnose, grouped_matmul, matmul, vector
from cubesim.formats.convert import widen
from tests.analysis.diagnose.causes.planting import assert_named, named, normal, product, replaced

A, B = normal("fp16", 64, 104), normal("fp16", 104, 72)
SUMS = product(A, B)


def read(x, addresses):
    """With other data past the buffer's end."""
    return np.concatenate([x.ravel(), normal("fp16", 4 * x.size)])[addresses].reshape(x.shape)


def lines(count, length, stride):
    return np.arange(count)[:, None] * stride + np.arange(length)


def tail_with_padded_pitch():
    tail = np.pad(SUMS[:, 48:], [(0, 0), (0, 8)]).ravel()[: 64 * 24].reshape(64, 24)
    return np.hstack([SUMS[:, :48], tail])


@pytest.mark.parametrize(
    ("cause", "words", "output"),
    [
        ("wrong_stride", "rows of a were read 91 elements apart", product(read(A, lines(64, 104, 91)), B)),
        ("wrong_stride", "rows of b were read 136 elements apart", product(A, read(B, lines(104, 72, 136)))),
        ("wrong_offset", "a were read from 339 elements further on", product(read(A, np.arange(A.size) + 339), B)),
        ("wrong_offset", "Each 4096 elements of b", product(A, read(B, np.arange(B.size) % 4096))),
        (
            "wrong_offset",
            "another distance apart",
            product(A, B[np.arange(104) // 16 * 8 // 16 * 16 + np.arange(104) % 16]),
        ),
        ("wrong_stride", "changes with each row", tail_with_padded_pitch()),
        ("transposed_output", "+72 elements apart", np.hstack([SUMS[:, :64].T, SUMS[:, 64:]])),
        ("stale_buffer", "before it is refilled", replaced(SUMS, np.s_[32:48, :32], np.roll(SUMS, 16, 0))),
    ],
    ids=named,
)
def test_matmul_addresses(cause, words, output):
    diagnosis = diagnose(cast(output, "fp16"), matmul, A, B)
    assert diagnosis.cause == cause, diagnosis
    assert words in diagnosis.explanation


def test_a_tail_tile_s_buffer_is_read_at_another_pitch():
    a, b = A[:44], B[:, :64]
    sums = product(a, b)
    fractals = np.pad(sums[32:], [(0, 4), (0, 0)]).reshape(16, 4, 16).swapaxes(0, 1)
    packed = fractals.reshape(64, 16)[:48].reshape(4, 12, 16).swapaxes(0, 1).reshape(12, 64)
    words = "last 12 rows, the buffer's columns of fractals lay 16 rows apart, but were read 12"
    assert_named("wrong_stride", words, np.vstack([sums[:32], packed]), matmul, a, b)
    rows = np.pad(SUMS[:, 64:], [(0, 0), (0, 8)]).ravel()[: 64 * 8].reshape(64, 8)
    words = "last 8 columns, the buffer's rows lay 16 elements apart"
    assert_named("wrong_stride", words, np.hstack([SUMS[:, :64], rows]), matmul, A, B)


def test_a_broadcast_operand_is_copied_at_a_padded_pitch():
    x, y = normal("fp16", 20, 44), normal("fp16", 44)
    copies = np.resize(np.pad(y, (0, 4)), x.shape)
    assert_named("wrong_stride", "broadcast rows of y lay 48", vector.mul(x, copies), vector.mul, x, y)


def test_a_slice_of_a_wider_array_is_read_as_contiguous():
    wide = normal("fp16", 64, 131)
    device = product(wide.ravel()[: A.size].reshape(A.shape), B)
    assert_named("wrong_stride", "strided view", device, matmul, wide[:, :104], B)
    assert_named("wrong_stride", "lay 131 elements apart", device, matmul, wide[:, :104].copy(), B)


def test_the_stride_between_experts():
    b, ends = normal("fp16", 3, 104, 72), [20, 41, 64]
    device = grouped_matmul(A, read(b, lines(3, 104 * 72, 100 * 72 + 5)), ends)
    assert_named("wrong_expert", "7205 elements apart", device, grouped_matmul, A, b, ends)


def test_the_stride_between_a_convolution_s_channels():
    x, w = normal("fp16", 1, 16, 10, 10), normal("fp16", 24, 16, 3, 3)
    device = conv2d(read(x, lines(16, 100, 97)), w)
    assert_named("wrong_stride", "axis 1 of x were read 97 elements apart", device, conv2d, x, w)


def test_operands_of_vector_operators():
    x, y = normal("fp16", 40, 192), normal("fp16", 40, 192, seed=1)
    restarted = read(y, np.arange(y.size) % 2500)
    assert_named("wrong_offset", "Each 2500 elements of y", widen(x) * widen(restarted), vector.mul, x, y)
    early = vector.swiglu(replaced(x, np.s_[8:16, 96:], np.roll(x, -8, 0)))
    assert_named("stale_buffer", "columns 96:192", early, vector.swiglu, x)
