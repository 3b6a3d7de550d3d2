"""Faults in scales, in narrow encodings and in casts."""

import numpy as np
import pytest

import cubesim
from cubesim import MXArray, cast, diagnose, layouts, matmul, mx_matmul, quant_matmul, sparse_matmul
from cubesim.formats.convert import widen
from tests.analysis.diagnose.causes.planting import assert_named, integers, named, normal, product, replaced, scales

A, B, TOKEN, CHANNEL = integers(48, 200), integers(200, 96), scales(48), scales(96)
SUMS = product(A, B)


def scaled(token=TOKEN, channel=CHANNEL, sums=SUMS):
    return sums * widen(token)[:, None] * widen(channel)


@pytest.mark.parametrize(
    ("cause", "words", "output"),
    [
        ("missing_scale", "a_scale", scaled(token=np.ones(48))),
        ("misplaced_scale", "b_scale[0:32]", scaled(channel=CHANNEL[np.arange(96) % 32])),
        ("misplaced_scale", "used a_scale[5:21]", scaled(token=replaced(TOKEN, np.s_[32:], np.roll(TOKEN, 27)))),
        ("rounded_scale", "b_scale was rounded to bfloat16", scaled(channel=cast(CHANNEL, "bf16"))),
        ("wrong_scale", "Each row", scaled(token=scales(48, seed=1))),
        ("dropped_k_range", "192:200", scaled(sums=product(A[:, :192], B[:192]))),
        ("unsigned_operand", "a was read as unsigned", scaled(sums=product(A.view("u1"), B))),
        ("intermediate_overflow", "wrapped round in int16", scaled(sums=(SUMS + 2**15) % 2**16 - 2**15)),
        ("truncated_output", "toward zero", cast(scaled(), "fp16", rounding="truncate")),
    ],
    ids=named,
)
def test_w8a8_faults(cause, words, output):
    assert_named(cause, words, output, quant_matmul, A, B, a_scale=TOKEN, b_scale=CHANNEL)


X, W4, GROUPS = normal("fp16", 24, 256), integers(256, 64, bits=4), cast(scales(4, 64), "fp16")


@pytest.mark.parametrize(
    ("cause", "words", "codes", "groups"),
    [
        ("unsigned_operand", "b was read as unsigned", widen(W4) % 16, GROUPS),
        ("swapped_nibbles", "b (along its rows)", W4[:, np.arange(64) ^ 1], GROUPS),
        (
            "packing_axis",
            "packed down its columns",
            layouts.unpack_nibbles(layouts.pack_nibbles(W4, axis=0).reshape(256, 32), "int4"),
            GROUPS,
        ),
        ("misplaced_scale", "first value", W4, GROUPS[[0, 0, 0, 0]]),
        ("misplaced_scale", "k = 64:192 of 256 took other scales", W4, GROUPS[[0, 2, 1, 3]]),
    ],
    ids=named,
)
def test_w4a16_faults(cause, words, codes, groups):
    weights = cast(widen(codes) * widen(groups).repeat(64, 0), "fp16")
    assert_named(cause, words, product(X, weights), quant_matmul, X, W4, b_scale=GROUPS, group_size=64)


def test_mx_faults():
    a, b = (
        cubesim.mx_quantize(normal("fp16", 48, 200), "e2m1"),
        cubesim.mx_quantize(normal("fp16", 200, 80), "e2m1", axis=0),
    )
    swapped = MXArray(a.elements[:, np.arange(200) ^ 1], a.scales)
    assert_named("swapped_nibbles", "two nibbles", mx_matmul(swapped, b), mx_matmul, a, b)
    shifted = MXArray.from_block_scales(b.elements, np.roll(b.block_scales()[:7], -1, 0), 0)
    assert_named("shifted_mx_scales", "scales of b were read 1 block too late", mx_matmul(a, shifted), mx_matmul, a, b)
    assert_named("dropped_k_range", "192:200", mx_matmul(a[:, :192], b[:192]), mx_matmul, a, b)


def test_codes_that_are_decoded_as_other_values():
    a, b = (
        cubesim.mx_quantize(normal("fp16", 32, 64), "e2m1"),
        cubesim.mx_quantize(normal("fp16", 64, 32), "e2m1", axis=0),
    )
    codes = widen(b.elements)
    device = product(a.dequantize(), widen(b.dequantize()) * np.where(abs(codes) == 0.5, 1.5, 1))
    assert_named("operand_format", "took -0.5 for -0.75, 0.5 for 0.75", device, mx_matmul, a, b)


def test_a_quantiser_stores_its_scales_in_the_wrong_places():
    x = cast(widen(normal("fp16", 32, 128)) * np.geomspace(1, 100, 128), "fp16")
    right = cubesim.mx_quantize(x, "e4m3")
    device = MXArray(right.elements, right.scales[..., ::-1].copy())
    assert diagnose(device, cubesim.mx_quantize, x, "e4m3").cause == "shifted_mx_scales"


def test_zero_points_of_each_group():
    weights = (widen(W4) + widen(integers(4, 64, bits=4)).repeat(64, 0)) * widen(GROUPS).repeat(64, 0)
    options = {"b_scale": GROUPS, "group_size": 64}
    assert_named("wrong_zero_point", "K group of 64", product(X, weights), quant_matmul, X, W4, **options)


def test_an_offset_that_is_added_in_int8():
    a, scale, offset = normal("fp16", 48, 200), cast(CHANNEL, "fp16"), integers(96) // 8
    device = quant_matmul(a, B + offset, b_scale=scale)
    assert_named(
        "intermediate_overflow", "in int8", device, quant_matmul, a, B, b_scale=scale, b_offset=np.half(offset)
    )


def test_garbage_from_a_call_with_a_nan_scale():
    a, scale = normal("fp16", 48, 200), replaced(cast(CHANNEL, "fp16"), 0, np.nan)
    diagnosis = diagnose(normal("fp16", 48, 96), quant_matmul, a, B, b_scale=scale)
    assert (diagnosis.verdict, diagnosis.cause) in (("bug", None), ("bug", "unwritten_output"))


def test_too_few_sparse_results_for_a_regression():
    a, w = integers(2, 64), cubesim.sparse_compress(integers(1, 64), prune=True)
    assert_named(None, "No hypothesis", sparse_matmul(a, w) + np.int32([[1001], [-77]]), sparse_matmul, a, w)


def test_sparse_faults():
    w = replaced(np.zeros((96, 200), np.int8), np.s_[:, 3::4], B.T)
    assert_named(
        "wrong_sparse_indices", "indices", matmul(A, np.roll(w, -3, 1).T), sparse_matmul, A, cubesim.sparse_compress(w)
    )
    shuffled = np.random.default_rng(0).permuted(w.reshape(96, 50, 4), axis=2).reshape(w.shape)
    assert_named("wrong_sparse_indices", "groups of 4", matmul(A, shuffled.T), sparse_matmul, A, w)
    moved = w.copy()
    moved[17, 41], moved[17, 43] = w[17, 43], 0
    diagnosis = assert_named(
        "wrong_sparse_indices", "[17, 43] was multiplied by k = 41", matmul(A, moved.T), sparse_matmul, A, w
    )
    assert diagnosis.region[1] == slice(17, 18)


def test_an_int32_sum_that_wraps():
    a, b, bias = np.int8([[1]]), np.int8([[2]]), np.int32([2**31 - 1])
    assert_named("saturated_output", "wrapped", a.astype(np.int32) @ b + bias, matmul, a, b, bias)


def test_casts_and_quantisers():
    x = widen(normal("fp16", 64, 128, std=20)).astype(np.float32)
    assert_named("truncated_output", "truncated", cast(x, "e4m3", rounding="truncate"), cubesim.cast, x, "e4m3")
    assert_named("rounding_mode", "away", cast(x, "bf16", rounding="away"), cubesim.cast, x, "bf16")
    assert_named("rounding_mode", "half", np.floor(x + 0.5), cubesim.fixpipe, x, "int8", scale=1.0)
    assert_named("wrong_scale", "multiplied", np.rint(x * 0.001), cubesim.quantize, x, 0.001)
    half, peaks = x.astype(np.float16), abs(x).max(1)
    for cause, limit, rounding in (("truncated_output", 127, "truncate"), ("wrong_scale", 128, "even")):
        device = cast(x * (limit / peaks[:, None]), "int8", rounding=rounding), peaks / limit
        assert diagnose(device, cubesim.dynamic_quant, half).cause == cause
