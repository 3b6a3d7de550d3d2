"""Each cause, planted by hand, is named; and the report says where."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given

import cubesim
from cubesim import cast, conv2d, diagnose, get_chip, layouts, lerp, matmul, mx_matmul, sparse_matmul
from cubesim.analysis.diagnose.case import DiagnosedCase
from cubesim.analysis.diagnose.causes.terms import products_of
from cubesim.analysis.diagnose.region import describe
from cubesim.cli import main
from cubesim.formats.convert import widen
from cubesim.ops.invocation import bind
from cubesim.testing import strategies
from tests.analysis.diagnose.test_verdict import normal

A, B, BIAS = normal("fp16", 48, 200), normal("fp16", 200, 80), normal("fp16", 80)
SUMS = widen(A) @ widen(B)
TOTAL = SUMS + BIAS


def part(start, stop):
    return widen(A[:, start:stop]) @ widen(B[start:stop])


def merged(order):
    total = np.zeros(SUMS.shape, np.float16)
    for start in order:
        total += (part(start, start + 64) + (start == 0) * BIAS).astype(np.float16)
    return total


def with_tile(values):
    output = TOTAL.copy()
    output[16:32, 32:64] = np.broadcast_to(values, TOTAL.shape)[16:32, 32:64]
    return output


@pytest.mark.parametrize(
    ("cause", "words", "output"),
    [
        ("truncated_output", "toward zero", cast(TOTAL, "fp16", rounding="truncate")),
        ("truncated_output", "rounded down", cast(TOTAL, "fp16", rounding="floor")),
        ("saturated_output", "ReLU", np.maximum(TOTAL, 0)),
        ("saturated_output", "[-inf, 6]", np.minimum(TOTAL, 6)),
        ("output_precision", "through bfloat16", cast(TOTAL, "bf16")),
        ("split_k_16_bit", "4 slices of 64", merged([0, 64, 128, 192])),
        ("split_k_16_bit", "4 slices of 64", merged([128, 0, 192, 64])),
        ("dropped_k_range", "192:200 of 200 (the K tail)", TOTAL - part(192, 200)),
        ("dropped_k_range", "37:101", with_tile(TOTAL - part(37, 101))),
        ("doubled_k_range", "64:128", TOTAL + part(64, 128)),
        ("missing_bias", "missing", SUMS),
        ("doubled_bias", "twice", with_tile(TOTAL + BIAS)),
        ("doubled_bias", "5 times", TOTAL + 4 * widen(BIAS)),
        ("misplaced_bias", "by row", SUMS + BIAS[:48, None]),
        ("misplaced_bias", "bias[0:32]", SUMS + BIAS[np.arange(80) % 32]),
        ("late_bias", "after", SUMS.astype(np.float16) + BIAS),
        ("transposed_operand", "b was stored column-major", widen(A) @ widen(B.T.reshape(B.shape)) + BIAS),
        ("transposed_operand", "a was stored row-major", widen(A.reshape(200, 48).T) @ widen(B) + BIAS),
        (
            "fractal_operand",
            "zN",
            widen(A) @ widen(layouts.to_layout(B, "zN").ravel()[: B.size].reshape(B.shape)) + BIAS,
        ),
        ("transposed_output", "transposed", TOTAL.T),
        ("fractal_output", "zN", TOTAL.reshape(48, 5, 16).transpose(1, 0, 2)),
        ("misplaced_output", "[16, 0]", with_tile(np.roll(TOTAL, -16, 0))),
        ("constant_gain", "0.125 times", TOTAL / 8),
        ("constant_gain", "1.003 times", with_tile(TOTAL * 1.003)),
        ("unwritten_output", "0x0000", with_tile(0)),
        ("unwritten_output", "nan", with_tile(np.nan)),
        ("unwritten_output", "hold 7", with_tile(7)),
        (None, "unrelated", with_tile(normal("fp32", 48, 80) * 14)),
        (None, "No hypothesis", TOTAL * (1 + 2e-3 * normal("fp32", 48, 80))),
        (None, "No hypothesis", TOTAL * (1 + 3e-4 * np.sign(normal("fp32", 48, 80)))),
        (None, "two faults", np.vstack([SUMS[:30], TOTAL[30:] + normal("fp32", 18, 80)])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_matmul_faults(cause, words, output):
    diagnosis = diagnose(cast(output, "fp16"), matmul, A, B, BIAS)
    assert (diagnosis.verdict, diagnosis.cause) == ("bug", cause), diagnosis
    assert words in diagnosis.explanation
    assert max(map(len, str(diagnosis).splitlines())) <= 80


@pytest.mark.parametrize(
    ("cause", "meant", "ran"),
    [
        ("cube_math_type", {}, {"cube_math_type": 3}),
        ("cube_math_type", {"cube_math_type": 3}, {}),
        ("cube_math_type", {"cube_math_type": 3}, {"cube_math_type": 2}),
        ("chip", {"cube_math_type": 3}, {"cube_math_type": 3, "chip": "950"}),
        ("hf32_rule", {"cube_math_type": 3}, {"cube_math_type": 3, "chip": get_chip(hf32_rounding="truncate")}),
    ],
)
def test_other_settings(cause, meant, ran):
    args = normal("fp32", 2, 24, 9, 9), normal("fp32", 20, 24, 3, 3), normal("fp32", 20)
    diagnosis = diagnose(conv2d(*args, **ran), conv2d, *args, **meant)
    assert diagnosis.cause == cause
    assert "bit for bit" in diagnosis.explanation


def test_the_vendor_golden_is_recognised():
    x, w, bias = normal("fp32", 2, 24, 9, 9), normal("fp32", 20, 24, 3, 3), normal("fp32", 20) * 10
    golden = conv2d(*(cubesim.to_hf32(each, rounding="truncate") for each in (x, w, bias)))
    assert "vendor's convolution golden" in diagnose(golden, conv2d, x, w, bias, cube_math_type=3).explanation


def test_saturation_where_overflow_was_expected():
    a, b = A * np.float16(100), B * np.float16(30)
    diagnosis = diagnose(matmul(a, b, chip=get_chip(saturate=True)), matmul, a, b)
    assert diagnosis.cause == "saturated_output"
    assert np.array_equal(diagnosis.wrong, np.isinf(matmul(a, b)))


@pytest.mark.parametrize(
    ("op", "w_shape", "dropped", "words"),
    [
        (conv2d, (20, 40, 3, 3), np.s_[:, 32:], "input channels 32:40 of 40"),
        (conv2d, (20, 40, 3, 3), np.s_[:, :, 2], "kernel taps 6:9 of 9"),
        (conv2d, (20, 40, 3, 3), np.s_[:, 16:32, 1, 1], "input channels 16:32 of 40, kernel taps 4:5 of 9"),
        (cubesim.conv_transpose2d, (40, 20, 3, 3), np.s_[32:], "input channels 32:40 of 40"),
    ],
)
def test_k_ranges_of_convolutions_are_channels_and_taps(op, w_shape, dropped, words):
    x, w = normal("fp16", 2, 40, 9, 9), normal("fp16", *w_shape)
    faulty = w.copy()
    faulty[dropped] = 0
    diagnosis = diagnose(op(x, faulty, stride=2, padding=1), op, x, w, stride=2, padding=1)
    assert diagnosis.cause == "dropped_k_range"
    assert words in diagnosis.explanation


def test_a_reversed_filter_and_a_wrong_border():
    x, w = normal("fp16", 2, 8, 12, 12), normal("fp16", 20, 8, 3, 3)
    assert "reversed" in diagnose(conv2d(x, w[..., ::-1, ::-1]), conv2d, x, w).explanation
    wrapped = np.pad(np.pad(x, [(0, 0)] * 3 + [(1, 1)], "wrap"), [(0, 0), (0, 0), (1, 1), (0, 0)])
    assert diagnose(conv2d(wrapped, w), conv2d, x, w, padding=1).location == "columns 0 and 11 of 12 (the border)"


@given(
    strategies.conv_problems(transposed=None, dtypes="float16", kinds="integers", boundaries=False, max_products=4096)
    | strategies.matmul_problems(dtypes="float16", kinds="integers", boundaries=False, max_products=4096)
)
def test_sampled_products_add_up_to_the_reference(problem):
    invocation = bind(problem.op, problem.args, problem.kwargs)
    reference = invocation.reference()
    terms, addends, _ = products_of(DiagnosedCase(invocation)).at(np.arange(reference.size), {})
    assert np.array_equal(terms.sum(1) + addends, reference.ravel())


def test_swapped_nibbles_of_int4_and_a_quantised_k_tail():
    a, b = cast(widen(A) * 3, "int4"), cast(widen(B) * 3, "int4")
    assert diagnose(matmul(a, b[:, np.arange(80) ^ 1]), matmul, a, b).cause == "swapped_nibbles"
    short = cubesim.quant_matmul(a[:, :192], b[:192], b_scale=0.01)
    assert "192:200" in diagnose(short, cubesim.quant_matmul, a, b, b_scale=0.01).explanation


def test_mx_faults():
    a, b = cubesim.mx_quantize(A, "e2m1"), cubesim.mx_quantize(B, "e2m1", axis=0)
    swapped = cubesim.MXArray(a.elements[:, np.arange(200) ^ 1], a.scales)
    assert diagnose(mx_matmul(swapped, b), mx_matmul, a, b).cause == "swapped_nibbles"
    shifted = cubesim.MXArray.from_block_scales(b.elements, np.roll(b.block_scales()[:7], -1, 0), 0)
    diagnosis = diagnose(mx_matmul(a, shifted), mx_matmul, a, b)
    assert diagnosis.cause == "shifted_mx_scales"
    assert "scales of b were read 1 block too late" in diagnosis.explanation


def test_sparse_faults():
    a, w = cast(widen(A) * 30, "int8"), np.zeros((80, 200), np.int8)
    w[:, 3::4] = cast(widen(B[::4].T) * 30, "int8")
    weights = cubesim.sparse_compress(w)
    diagnosis = diagnose(matmul(a, np.roll(w, -3, 1).T), sparse_matmul, a, weights)
    assert diagnosis.cause == "wrong_sparse_indices"
    moved = w.copy()
    moved[17, 41], moved[17, 43] = w[17, 43], 0
    diagnosis = diagnose(matmul(a, moved.T), sparse_matmul, a, w)
    assert (diagnosis.cause, diagnosis.region[1]) == ("wrong_sparse_indices", slice(17, 18))
    assert "[17, 43] was multiplied by k = 41" in diagnosis.explanation


def test_lerp_faults():
    start, end, weight = A, normal("fp16", 48, 200, seed=1), np.float16(0.3)
    outputs = {
        "chip": lerp(start, end, 0.3, chip="950"),
        "swapped_operands": lerp(end, start, 0.3),
        "output_precision": start + weight * (end - start),
        "truncated_output": cast(widen(start) + weight * (widen(end) - start), "fp16", rounding="truncate"),
    }
    assert [diagnose(output, lerp, start, end, 0.3).cause for output in outputs.values()] == list(outputs)
    wide = start.astype(np.float32), end.astype(np.float32)
    assert diagnose(lerp(*wide, 0.3, chip="950"), lerp, *wide, 0.3).verdict == "rounding"


def test_the_textbook_lerp_in_16_bits_is_named():
    start, end, weight = normal("fp16", 8, 40), normal("fp16", 8, 40, seed=1), np.float16(0.75)
    assert diagnose(start + weight * (end - start), lerp, start, end, weight).cause == "output_precision"


def test_causes_that_the_data_cannot_tell_apart_are_all_listed():
    a = np.hstack([A[:, :64], A[:, :64]])
    b = np.vstack([B[:64], B[:64]])
    diagnosis = diagnose(matmul(a[:, :64], b[:64]), matmul, a, b)
    assert [diagnosis.cause, *(each.cause for each in diagnosis.alternatives)] == ["dropped_k_range", "constant_gain"]


@pytest.mark.parametrize(
    ("index", "words"),
    [
        (np.s_[:], "all over the output"),
        (np.s_[3, 5], "element [3, 5]"),
        (np.s_[96:], "rows 96:100 of 100 (the tail); 8 of 56 tiles of size 16x16"),
        (np.s_[32:64, 64:128], "rows 32:64 of 100, columns 64:128 of 128; tile (1, 1) of size 32x64"),
        (np.s_[:, 15::16], "columns 15:16 of every 16"),
        (np.s_[1::2], "rows 1:2 of every 2"),
    ],
)
def test_regions_in_words(index, words):
    wrong = np.zeros((100, 128), bool)
    wrong[index] = True
    assert describe(wrong) == words


def test_the_report_as_data_a_picture_and_a_pickle(tmp_path):
    diagnosis = diagnose(cast(with_tile(0), "fp16"), matmul, A, B, BIAS)
    assert diagnosis.region == (slice(16, 32), slice(32, 64))
    assert diagnosis.wrong[diagnosis.region].all()
    assert json.loads(json.dumps(diagnosis.to_dict()))["region"] == [[16, 32], [32, 64]]
    assert str(pickle.loads(pickle.dumps(diagnosis))) == str(diagnosis)
    assert "bug: unwritten_output" in diagnosis._repr_html_()
    pytest.importorskip("matplotlib")
    diagnosis.plot(tmp_path / "wrong.png")
    assert (tmp_path / "wrong.png").read_bytes().startswith(b"\x89PNG")


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    B.tofile("b.bin")
    matmul(A, B).tofile("right.bin")
    matmul(A[:, :192], B[:192]).tofile("wrong.bin")
    matmul(A[1:], B).tofile("short.bin")
    command = ["diagnose", "matmul", "a.npy", "b.bin:200x80", "--output"]
    assert main([*command, "right.bin"]) == 0
    assert capsys.readouterr().out.startswith("exact")
    assert main([*command, "wrong.bin", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["cause"] == "dropped_k_range"
    for bad in (
        ["short.bin"],
        ["absent.bin"],
        ["right.bin", "--output", "right.bin"],
        ["right.bin", "--plot", "x.doc"],
    ):
        assert main([*command, *bad]) == 2
        assert len(capsys.readouterr().err.splitlines()) == 1


def test_the_command_with_several_results(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    args = normal("fp16", 2, 8, 6, 6), normal("fp16", 2, 4, 8, 8), normal("fp16", 8, 4, 3, 3)
    for name, x in zip(("dy", "x", "w"), args, strict=True):
        np.save(name, x)
    (2 * cubesim.conv_backward(*args)[1]).tofile("dw.bin")
    assert main(["diagnose", "conv_backward", "dy.npy", "x.npy", "w.npy", "--output", "-", "--output", "dw.bin"]) == 1
    assert "dw of conv_backward" in capsys.readouterr().out


def test_the_command_takes_a_sparse_kernel_s_own_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    a, w = np.random.default_rng(0).integers(-9, 9, (2, 32, 128), np.int8)
    weights = cubesim.sparse_compress(w, prune=True)
    files = {"a": a, "values": weights.values, "tiled": weights.index_nz(), "rows": weights.index}
    for name, x in (files | {"out": sparse_matmul(a, weights)}).items():
        x.tofile(f"{name}.bin")
    command = ["diagnose", "sparse_matmul", "a.bin:32x128", "values.bin:32x64", "--output", "out.bin"]
    assert [main([*command, "--index", index]) for index in ("tiled.bin", "rows.bin:32x16", "rows.bin")] == [0, 0, 1]
    assert main(command) == 2
    assert "add --index" in capsys.readouterr().err


@pytest.mark.parametrize("n", [4, 10])  # with 4 columns, the scales have one shape in both orders
def test_the_command_reads_mx_scales_in_their_operand_s_order(tmp_path, monkeypatch, capsys, n):
    monkeypatch.chdir(tmp_path)
    x = cast(widen(normal("fp32", n, 200)) * np.geomspace(1, 1e3, 200), "fp32")
    a, b = cubesim.mx_quantize(x, "e2m1"), cubesim.mx_quantize(x.T, "e2m1", axis=0)
    files = {"nk": a.packed(), "nk_s": a.scales, "kn": b.packed(), "kn_s": b.scales, "out": mx_matmul(a, b)}
    for name, data in files.items():
        data.tofile(f"{name}.bin")
    command = f"diagnose mx_matmul --dtype e2m1 --output out.bin --a-scale nk_s.bin nk.bin:{n}x200"
    assert main(f"{command} kn.bin:200x{n} --b-scale kn_s.bin".split()) == 0
    assert main(f"{command} nk.bin:200x{n}:transposed --b-scale nk_s.bin".split()) == 0
    assert main(f"{command} nk.bin:200x{n}:transposed --b-scale nk_s.bin:{n}x4x2".split()) == 0
    assert main(f"{command} kn.bin:200x{n} --b-scale kn.bin".split()) == 2
    assert f"--b-scale must be 4x{n}x2 bytes" in capsys.readouterr().err


def test_an_int32_sum_that_wraps_is_named():
    a, b, bias = np.int8([[1]]), np.int8([[2]]), np.int32([2**31 - 1])
    diagnosis = diagnose(a.astype(np.int32) @ b + bias, matmul, a, b, bias)
    assert (diagnosis.cause, "wrapped" in diagnosis.explanation) == ("saturated_output", True)


def test_one_arbitrary_value_is_seldom_given_a_cause():
    a, b = normal("fp16", 64), normal("fp16", 64, seed=1)
    assert sum(diagnose(value, matmul, a, b).cause is not None for value in 3 * normal("fp16", 60)) <= 7
