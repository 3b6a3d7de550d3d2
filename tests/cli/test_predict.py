import inspect
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import cubesim
from cubesim.cli import main
from cubesim.cli.operators import get_operator
from cubesim.cli.parameters import flags_of
from cubesim.ops.plan import OPERATORS, Operator

UNARY = "relu leaky_relu gelu silu sigmoid tanh exp sqrt ln reduce_sum reduce_max"
UNARY += " reciprocal abs neg round rsqrt exp2 log2 erf to_hf32"
UNARY += " softmax log_softmax swiglu sum mean reduce_min cumsum"
QUANTISERS = ("mx_quantize", "dynamic_quant", "quantize")
EXAMPLES = {
    "conv1d": "2x8x20 4x4x3 4 --groups 2 --padding same",
    "conv2d": "1x4x9x9 4x4x3x3 --stride 2,1 --padding 1 --bias 4 --dtype bf16",
    "conv3d": "1x2x5x5x5 2x2x3x3x3 --dilation 2",
    "conv_transpose1d": "1x4x9 4x3x3 --stride 2 --output-padding 1",
    "conv_transpose2d": "1x4x5x5 4x3x3x3",
    "conv_transpose3d": "1x4x3x3x3 4x3x2x2x2",
    "conv_backward": "1x4x7x7 1x2x9x9 4x2x3x3",
    "matmul": "20x130 130x10 --schedule split_k --out-dtype fp16",
    "mmad": "8x16 16x8 8x8 --hf32",
    "addmm": "8x8 8x16 16x8 --alpha 0.5 --beta -2",
    "grouped_matmul": "12x16 2x16x8 5,12",
    "mx_matmul": "8x64 64x8:e2m1 --bias 8",
    "mx_quantize": "8x64 --dtype e5m2 --scale-alg 1",
    "sparse_matmul": "8x32 16x32 16",
    "quant_matmul": "8x32 32x16 --a-scale 8 --b-scale 16",
    "attention": "1x2x16x64 1x1x32x64 1x1x32x64 --causal bottom_right --scale 2",
    "mla": "1x16x512 1x16x64 2x128x512 2x128x64 [[0,1]] 200",
    "lerp": "8x8 8x8 0.3 --dtype fp16",
    "fixpipe": "8x8 --out-dtype fp16 --relu",
    "atomic_add": "8x8 8x8 8x8",
    "cast": "4x8 bf16 --rounding away --saturate",
    "where": "4x8 4x8 0.5",
    "clip": "4x8 --min -1 --max 2",
    "linear": "2x4x16 8x16 8",
    "baddbmm": "8x8 2x8x16 2x16x8 --alpha 0.5",
    "addbmm": "8x8 2x8x16 2x16x8",
    "attention_backward": "1x2x16x64 1x2x16x64 1x1x32x64 1x1x32x64 --window 4,None",
    "rms_norm": "4x32 32 --eps 1e-5 --dtype bf16",
    "add_rms_norm": "4x32 4x32 32",
    "layer_norm": "4x32 32 --beta 32 --stats",
    "rotary": "4x32 32 4x32 --mode interleave",
    "dynamic_quant": "4x32 --smooth 32",
    "quantize": "4x32 32 --offset 2",
    "mul_add": "8 8 8",
    **dict.fromkeys(("add", "sub", "mul", "divide", "maximum", "minimum"), "4x8 8"),
    **dict.fromkeys(UNARY.split(), "4x8"),
}


@pytest.fixture(autouse=True)
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(line, status=0):
        assert main(line.split()) == status, capsys.readouterr()
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in line else output.err if status == 2 else output.out

    return run


def test_every_operator_and_keyword_is_on_the_command_line():
    public = {name: getattr(cubesim, name) for name in cubesim.__all__}
    assert {name for name, x in (public | vars(cubesim.vector)).items() if isinstance(x, Operator)} <= set(OPERATORS)
    for name in OPERATORS:
        optional = {p.name for p in inspect.signature(get_operator(name)).parameters.values() if p.default != p.empty}
        assert optional <= {"chip", "out", "dtype", "saturate", *(each.name for each in flags_of(OPERATORS[name]))}


@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator_has_a_report(run, name):
    typed = "cube_math_type" in inspect.signature(get_operator(name)).parameters
    line = f"predict {name} {EXAMPLES[name]}" + " --cube-math-type 0" * typed
    text = run(line)
    assert "rel L2" in text
    assert max(map(len, text.splitlines())) <= 80
    assert run(f"{line} --json")["metrics"]["relative_l2"] < (0.1 if name in QUANTISERS else 0.005)


def test_without_a_type_both_chips_show_all_types(run):
    line = "predict conv2d 1x8x10x10 8x8x3x3 --padding 1"
    text = run(line)
    assert [text.count(word) for word in ("KEEP_DTYPE", "USE_FP16", "USE_HF32", "HF32, truncating")] == [2] * 4
    rows = run(f"{line} --chip 950 --json")["rows"]
    assert [(row["chip"], row["cube_math_type"]) for row in rows] == [("950", n) for n in (0, 1, 2, 3, 3, 4)]
    assert rows[3]["metrics"] == run(f"{line} --chip 950 --cube-math-type use_hf32 --json")["metrics"]
    assert rows[4]["metrics"] == run(f"{line} --chip 950 --cube-math-type 3 --hf32-rounding truncate --json")["metrics"]
    assert rows != run(f"{line} --chip 950 --seed 1 --json")["rows"]


def test_files_give_what_python_gives(run):
    a, b = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
    np.save("a.npy", a)
    b.tofile("b.bin")
    halves = a.astype(np.float16), b.astype(np.float16)
    line = "predict matmul a.npy b.bin:fp32:32x32 --cube-math-type 0 --json"
    assert run(line)["metrics"] == cubesim.predict(cubesim.matmul, a, b).metrics.to_dict()
    assert run(f"{line} --dtype fp16")["metrics"] == cubesim.predict(cubesim.matmul, halves[0], b).metrics.to_dict()

    left, right = cubesim.mx_quantize(a, "e4m3"), cubesim.mx_quantize(b, "e4m3", axis=0)
    cubesim.save("elements.npy", left.elements)
    cubesim.save("scales.npy", left.scales)
    report = run("predict mx_matmul elements.npy b.bin:fp32:32x32 --a-scale scales.npy --json")
    assert report["metrics"] == cubesim.predict(cubesim.mx_matmul, left, right).metrics.to_dict()
    assert list(report["quantization"]) == ["b"]


KERNEL = """
from cubesim import matmul, vector
from sibling import EPS

def fused(x, gamma, w, *, eps=EPS, wide=False, rows: int | None = None):
    return matmul(vector.rms_norm(x, gamma, eps)[:rows], w, out_dtype="fp32" if wide else None)
"""


def test_a_function_in_a_file_is_an_operator(run, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("my_kernel.py").write_text(KERNEL)
    Path("sibling.py").write_text("EPS = 1e-6")
    report = run("predict my_kernel.py:fused 8x32 32 32x16 --dtype bf16 --wide --rows 4 --eps 0.1 --chip 950 --json")
    assert (report["shape"], report["dtype"], report["chip"]) == ([4, 16], "float32", "950")
    x, gamma, w = np.float16(np.random.default_rng(0).standard_normal((3, 32, 32)))
    y = cubesim.matmul(cubesim.vector.rms_norm(x, gamma[0]), w)
    np.savez("all.npz", x=x, gamma=gamma[0], w=w, y=y, wrong=y[::-1])
    run("diagnose my_kernel.py:fused all.npz:x all.npz:gamma all.npz:w --output all.npz:y")
    run("diagnose my_kernel.py:fused all.npz:x all.npz:gamma all.npz:w --output all.npz:wrong", 1)
    assert "fused takes X GAMMA W, got 1" in run("predict my_kernel.py:fused 8x32", 2)
    assert "no function named 'other'" in run("predict my_kernel.py:other 8x32", 2)
    Path("broken.py").write_text("import cubesim\nimport absent_module")
    assert "broken.py, line 2: ModuleNotFoundError" in run("predict broken.py:f 8x32", 2)


def test_help_lists_the_named_operators_options(capsys):
    with pytest.raises(SystemExit):
        main(["predict", "attention_backward", "--help"])
    text = capsys.readouterr().out
    assert "GRAD_OUTPUT Q K V" in text and "--with-output" in text and "--stride" not in text


def test_dtype_never_changes_what_a_file_means(run):
    np.save("large.npy", np.float32([[1e6, 1], [1, 1]]))
    np.save("bits.npy", np.ones((2, 2), np.float16).view(np.uint16))
    assert "a has 1 value beyond the range" in run("predict matmul large.npy 2x2 --dtype fp16", 2)
    assert "add :float16 to its name" in run("predict matmul bits.npy 2x2 --dtype fp16", 2)
    assert (
        run("predict matmul bits.npy:float16 bits.npy:fp16 --cube-math-type 0 --json")["metrics"]["reference_max"] == 2
    )


@pytest.mark.parametrize("words", ["matmul 32x32 32x32", "conv2d 4x8x8 4x4x3x3 --cube-math-type 2", "mx_quantize 4x32"])
def test_plots(run, words):
    pytest.importorskip("matplotlib")
    run(f"predict {words} --plot error.png")
    assert Path("error.png").read_bytes().startswith(b"\x89PNG")


def test_compare_reads_raw_files_and_exits_with_its_verdict(run):
    golden = np.random.default_rng(0).standard_normal((20, 30))
    actual = golden.astype(np.float16)
    np.save("golden.npy", golden)
    actual.tofile("good.bin")
    actual[7, 11] = np.nan
    actual.tofile("bad.bin")
    assert run("compare good.bin golden.npy --dtype fp16").startswith("PASS: 20x30 float16 by mixed")
    assert run("compare bad.bin golden.npy --dtype fp16 --json", 1)["worst"][0]["index"] == [7, 11]
    assert "only through a hole" in run("compare bad.bin:fp16 golden.npy --standard catlass")
    assert "cann_bench" in run("compare bad.bin:fp16 golden.npy --standard all", 1)
    assert "dual_l2" in run("compare good.bin:fp16 golden.npy --baseline good.bin --set level=L2")
    run("compare good.bin:fp16 golden.npy --set rtol=2**-14 --set atol=0", 1)
    golden.astype(np.float32).tofile("golden.bin")
    assert "golden.bin:DTYPE" in run("compare good.bin golden.bin --dtype fp16", 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict conv 4x4", "unknown OP 'conv'. Did you mean conv"),
        ("predict matmul 4x4", "matmul takes A B [BIAS], got 1 tensor"),
        ("predict matmul 4x4 4x4 --stride 2", "matmul has no option --stride"),
        ("predict matmul 4x4 5x4", "(5, 4)"),
        ("predict matmul 4x4 missing.npy", "neither a file nor a shape"),
        ("predict matmul 4x4 4x4 --cube-math-type 7", "cube_math_type must be one of"),
        ("predict matmul 4x4 4x4 --plot error.txt", "must end in .png"),
        ("predict matmul 4x4 4x4 --plot no/error.png", "does not exist"),
        ("predict conv2d 1x1x4x4 1x1x3x3 --stride two", "stride"),
        ("predict grouped_matmul 4x4 1x4x4 four", "group_ends must be a file, or integers"),
        ("predict mx_quantize 4x32 --chip 910b", "only the 950"),
        ("compare 4x4 4x5", "but golden has shape (4, 5)"),
        ("compare 4x4 4x4 --set k=3", "NAME one of"),
    ],
)
def test_bad_input_gets_one_line(run, line, message):
    error = run(line, 2)
    assert message in error
    assert error.count("\n") == 1
