"""Faults in the walk over K, in the operands' blocks and in their addresses."""

import os
import subprocess

import numpy as np
import pytest
from hypothesis import given

import cubesim
from cubesim import cast, conv2d, conv_backward, diagnose, grouped_matmul, matmul
from cubesim.formats.convert import widen
from cubesim.ops.invocation import bind
from cubesim.testing import strategies
from tests.analysis.diagnose.causes.planting import assert_named, named, normal, product, replaced

A, B = normal("fp16", 96, 200), normal("fp16", 200, 128)
SUMS, TILE = product(A, B), np.s_[32:64, 64:128]


def block(left, right, length=64, rows=0):
    return product(np.roll(A, rows, 0)[:, left : left + length], B[right : right + length])


def read(x, stride, offset=0):
    """With other data past the buffer's end."""
    memory = np.concatenate([x.ravel(), normal("fp16", 4 * x.size)])
    return memory[offset + np.arange(len(x))[:, None] * stride + np.arange(x.shape[1])]


def running_sum(dtype, step):
    total = np.zeros(SUMS.shape)
    for start in range(0, 200, step):
        total = widen(cast(total + block(start, start, step), dtype))
    return total


@pytest.mark.parametrize(
    ("cause", "words", "output"),
    [
        (
            "stale_buffer",
            "128:192 of a was multiplied in place of k = 64:128",
            replaced(SUMS, TILE, SUMS - block(64, 64) + block(128, 64)),
        ),
        ("stale_buffer", "0:32 of b was multiplied in place of k = 64:96", SUMS - block(64, 64, 32) + block(64, 0, 32)),
        ("stale_buffer", "0:64 of both operands", replaced(SUMS, TILE, SUMS - block(128, 128) + block(0, 0))),
        (
            "stale_buffer",
            "128:192 from 32 rows back",
            replaced(SUMS, TILE, SUMS - block(0, 0) + block(128, 0, rows=32)),
        ),
        (
            "stale_buffer",
            "64:96 of 200, a held values",
            SUMS - block(64, 64, 32) + product(normal("fp16", 96, 32), B[64:96]),
        ),
        ("dropped_k_range", "32:64 and 96:128", SUMS - block(32, 32, 32) - block(96, 96, 32)),
        ("k_padding", "still held k = 136:144", SUMS + block(136, 136, 8)),
        ("k_padding", "8 more products", SUMS + product(normal("fp16", 96, 8), normal("fp16", 8, 128))),
        ("uncleared_accumulator", "[0, -64]", replaced(SUMS, TILE, SUMS + np.roll(SUMS, 64, 1))),
        ("uncleared_accumulator", "[-32, 0]", SUMS.reshape(3, 32, 128).cumsum(0).reshape(96, 128)),
        (
            "uncleared_accumulator",
            "not found among the inputs",
            replaced(SUMS, TILE, SUMS + normal("fp32", 96, 128, std=14)),
        ),
        ("wrong_stride", "rows of a were read 192 elements apart", product(read(A, 192), B)),
        ("wrong_stride", "rows of b were read 129 elements apart", product(A, read(B, 129))),
        (
            "wrong_stride",
            "stored 112 elements apart",
            np.append(np.append(SUMS[:-1, :112], SUMS[-1]), np.zeros(95 * 16)).reshape(96, 128),
        ),
        ("wrong_offset", "a was read 8", product(read(A, 200, 8), B)),
        ("narrow_accumulator", "13 slices of 16", running_sum("fp16", 16)),
        ("narrow_accumulator", "kept in bfloat16", running_sum("bf16", 64)),
        ("operand_format", "as bfloat16", product(A.view(cast(A, "bf16").dtype), B)),
    ],
    ids=named,
)
def test_matmul_faults(cause, words, output):
    assert_named(cause, words, output, matmul, A, B)


def test_a_16_bit_running_sum_before_the_bias():
    bias = normal("fp16", 128, std=30)
    assert_named("narrow_accumulator", "13 slices of 16", running_sum("fp16", 16) + bias, matmul, A, B, bias)


def test_a_stale_block_in_a_single_row():
    device = (SUMS - block(64, 64, 32) + block(64, 32, 32))[:1, :32]
    assert_named("stale_buffer", "in place of k = 64:96", device, matmul, A[:1], B[:, :32])


def two_faults_of_a_real_kernel(device, a, b):
    unwritten, stale = diagnose(device, matmul, a, b).faults
    assert (unwritten.cause, unwritten.region) == ("unwritten_output", np.s_[512:768, 256:896])
    assert "256:384 and 512:896" in unwritten.location
    assert (stale.cause, stale.region) == ("stale_buffer", np.s_[512:768, 448:512])
    assert "k = 192:256 of a was multiplied in place of k = 64:128" in stale.explanation


def test_a_sample_of_a_real_faulty_output_of_a_910b(vectors):
    recording = np.load(vectors / "recordings" / "910b_fp16_gemm.npz")
    largest, rest = diagnose(recording["device"], matmul, recording["a"], recording["b"]).faults
    assert (largest.cause, largest.count) == ("unwritten_output", np.count_nonzero(recording["device"] == 0))
    assert all(448 <= column < 512 for column in recording["columns"][rest.region[1]])


if CATLASS := os.environ.get("CUBESIM_CATLASS"):  # a clone of github.com/hicann/catlass, with its pull requests

    def test_a_real_faulty_output_of_a_910b():
        """From commit b086b51cb28d, examples/03_gemm/01_fp16_rm_gemm/data."""
        blobs = {"5a897fc2": (1024, 1131), "e0363202": (1024, 1234), "4002b150": (1234, 1131)}
        data = {
            subprocess.check_output(["git", "-C", CATLASS, "cat-file", "-p", name]): shape
            for name, shape in blobs.items()
        }
        two_faults_of_a_real_kernel(*(np.frombuffer(x, "f2").reshape(shape) for x, shape in data.items()))


def test_the_same_two_faults_rebuilt_on_positive_data():
    random = np.random.default_rng(0)
    a, b = (random.random(shape, "f4").astype("f2") for shape in ((800, 330), (330, 900)))
    device = matmul(a, b)
    device[512:768, 256:384] = device[512:768, 512:896] = 0
    early = np.hstack([a[512:768, :64], a[512:768, 192:256], a[512:768, 128:]])
    device[512:768, 448:512] = matmul(early, b[:, 448:512])
    two_faults_of_a_real_kernel(device, a, b)


def test_three_faults_are_listed_by_size_with_what_nothing_explains():
    device = replaced(replaced(SUMS, np.s_[:32], SUMS - block(192, 192)), TILE, 2 * SUMS)
    device[80:, :16] *= 1 + normal("fp32", 16, 16) / 4
    faults = diagnose(cast(device, "fp16"), matmul, A, B).faults
    assert [fault.cause for fault in faults] == ["dropped_k_range", "constant_gain", None]
    assert [fault.region for fault in faults] == [np.s_[0:32, 0:128], TILE, np.s_[80:96, 0:16]]
    assert "grow with the values" in faults[2].explanation


def test_two_faults_in_the_same_elements():
    bias = normal("fp16", 128)
    faults = diagnose(cast(SUMS - block(128, 128) + 2 * widen(bias), "fp16"), matmul, A, B, bias).faults
    assert {fault.cause for fault in faults} == {"dropped_k_range", "doubled_bias"}


@pytest.mark.parametrize(
    ("words", "left", "right"),
    [
        ("b was taken from batch 0", range(6), [0] * 6),
        ("batch", [0, 2, 4, 1, 3, 5], range(6)),
        ("batch", *[[5, 3, 1, 2, 0, 4]] * 2),
    ],
)
def test_batches_in_the_wrong_order(words, left, right):
    a, b = normal("fp16", 6, 20, 48), normal("fp16", 6, 48, 24)
    assert_named("wrong_batch", words, product(a[list(left)], b[list(right)]), matmul, a, b)


def test_a_tail_tile_that_takes_its_fractals_at_the_wrong_stride():
    a, b = A[:44, :64], B[:64]
    fractals = np.pad(a[32:], [(0, 4), (0, 0)]).reshape(16, 4, 16).swapaxes(0, 1).reshape(-1, 16)
    misread = fractals[:48].reshape(4, 12, 16).swapaxes(0, 1).reshape(12, 64)  # 12 rows apart, not 16
    assert_named("wrong_stride", "but were read 12", product(np.vstack([a[:32], misread]), b), matmul, a, b)


def test_alpha_that_scales_the_addend_too():
    c = normal("fp16", 96, 128, std=8)
    assert_named("wrong_scale", "addend 1.5 times", 1.5 * (SUMS + c), cubesim.addmm, c, A, B, alpha=1.5)


def test_nans_in_the_padding_of_some_rows():
    assert_named("k_padding", "NaN", replaced(SUMS, [3, 4, 21, 50, 77], np.nan), matmul, A, B)


def test_an_empty_group_keeps_the_accumulator_of_the_one_before():
    device = grouped_matmul(A, B, [120, 120, 200], axis="k")[[0, 0, 2]]
    assert_named("uncleared_accumulator", "empty sum", device, grouped_matmul, A, B, [120, 120, 200], axis="k")
    device[1] = normal("fp16", 96, 128)
    assert_named("unwritten_output", "empty sum", device, grouped_matmul, A, B, [120, 120, 200], axis="k")


def test_the_wrong_expert():
    a, b, ends = normal("bf16", 60, 64), normal("bf16", 3, 64, 32), [20, 50, 60]
    diagnosis = assert_named(
        "wrong_expert", "from group 0", grouped_matmul(a, b, [27, 50, 60]), grouped_matmul, a, b, ends
    )
    assert diagnosis.region == np.s_[20:27, 0:32]


X, W = normal("fp16", 2, 40, 9, 9), normal("fp16", 20, 40, 3, 3)


@pytest.mark.parametrize(
    ("op", "w", "dropped", "words"),
    [
        (conv2d, W, np.s_[:, 32:], "input channels 32:40 of 40"),
        (conv2d, W, np.s_[:, :, 2], "kernel taps 6:9 of 9"),
        (conv2d, W, np.s_[..., 2], "kernel taps 2:3, 5:6 and 8:9 of 9"),
        (conv2d, W, np.s_[:, 16:32, 1, 1], "input channels 16:32 of 40, kernel taps 4:5 of 9"),
        (cubesim.conv_transpose2d, W.swapaxes(0, 1), np.s_[32:], "input channels 32:40 of 40"),
    ],
)
def test_k_ranges_of_convolutions_are_channels_and_taps(op, w, dropped, words):
    options = {"stride": 2, "padding": 1}
    assert_named("dropped_k_range", words, op(X, replaced(w, dropped, 0), **options), op, X, w, **options)


def test_an_input_row_between_two_tiles_is_not_loaded():
    assert_named("wrong_padding", "Rows 4:5 of x", conv2d(replaced(X, np.s_[:, :, 4], 0), W), conv2d, X, W)


def test_old_data_in_a_convolution_s_padding():
    padded = normal("fp16", 2, 40, 11, 11)
    padded[..., 1:-1, 1:-1] = X
    assert_named("wrong_padding", "did not hold zeros", conv2d(padded, W), conv2d, X, W, padding=1)


@pytest.mark.parametrize(
    ("only", "dropped", "words"), [("dx", np.s_[:, 16:], "channels 16:20 of 20"), ("dw", 1, "images 1:2 of 2")]
)
def test_k_ranges_of_gradients(only, dropped, words):
    dy = normal("fp16", 2, 20, 7, 7)
    device = conv_backward(replaced(dy, dropped, 0), X, W, only=only)
    assert_named("dropped_k_range", words, device, conv_backward, dy, X, W, only=only)


@given(
    strategies.conv_problems(transposed=None, dtypes="float16", kinds="integers", boundaries=False, max_products=4096)
    | strategies.matmul_problems(dtypes="float16", kinds="integers", boundaries=False, max_products=4096)
)
def test_products_add_up_to_the_reference(problem):
    call = bind(problem.op, problem.args, problem.kwargs).call
    total = np.full(call.plan.shape, np.nan)
    for each in call.products():
        rows, columns = map(np.arange, each.place(total).shape)
        each.place(total)[...] = each.left(rows) @ each.right(columns).T + (
            each.addend(rows, columns) if each.addend else 0
        )
    assert np.array_equal(total, call.reference())
