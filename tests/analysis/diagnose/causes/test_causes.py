"""Each cause, planted in a small product, is named; and the report says where."""

import json
import pickle

import numpy as np
import pytest

import cubesim
from cubesim import cast, conv2d, diagnose, get_chip, layouts, matmul, mx_matmul, sparse_matmul
from cubesim.analysis.diagnose.region import describe
from cubesim.cli import main
from cubesim.formats.convert import widen
from tests.analysis.diagnose.causes.planting import normal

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
        ("fused_activation", "ReLU", np.maximum(TOTAL, 0)),
        ("fused_activation", "0.01 times", np.maximum(TOTAL, TOTAL / 100)),
        ("fused_activation", "SiLU", TOTAL / (1 + np.exp(-TOTAL))),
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
        ("unwritten_output", "unrelated", with_tile(normal("fp32", 48, 80) * 14)),
        (None, "unrelated", normal("fp32", 48, 80) * 14),
        (None, "No hypothesis", TOTAL * (1 + 2e-3 * normal("fp32", 48, 80))),
        (None, "No hypothesis", TOTAL * (1 + 3e-4 * np.sign(normal("fp32", 48, 80)))),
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


def test_a_reversed_filter_and_a_wrong_border():
    x, w = normal("fp16", 2, 8, 12, 12), normal("fp16", 20, 8, 3, 3)
    assert "reversed" in diagnose(conv2d(x, w[..., ::-1, ::-1]), conv2d, x, w).explanation
    wrapped = np.pad(np.pad(x, [(0, 0)] * 3 + [(1, 1)], "wrap"), [(0, 0), (0, 0), (1, 1), (0, 0)])
    assert diagnose(conv2d(wrapped, w), conv2d, x, w, padding=1).location == "columns 0 and 11 of 12 (the border)"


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
        (np.s_[96:], "rows 96:100 of 100 (the tail)"),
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


def test_one_arbitrary_value_is_seldom_given_a_cause():
    a, b = normal("fp16", 64), normal("fp16", 64, seed=1)
    assert sum(diagnose(value, matmul, a, b).cause is not None for value in 3 * normal("fp16", 24)) <= 2
