"""What users do with the CATLASS examples, from Python and from the command line."""

import json
import re

import numpy as np
import pytest

import cubesim
from cubesim import CubeSimError, Window, catlass, get_chip
from cubesim.cli import main
from tests.catlass.cases import NAMES, WITH_FILES, small
from tests.oracles import exact as oracle

# The first example of each family.
FAMILIES = list({example.family.func: example.name for example in catlass.examples()[::-1]}.values())


def command(capsys, *words):
    status = main(["catlass", *map(str, words)])
    return status, *capsys.readouterr()


def tree(root):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_the_table_has_the_vendors_list():
    numbers = {chip: {example.number for example in catlass.list(chip)} for chip in ("910b", "Ascend950PR")}
    assert [len(each) for each in numbers.values()] == [43, 16]
    assert len(set(NAMES)) == len(NAMES)
    for example in catlass.examples():
        for case in example.cases:
            assert bool(catlass.commands.Launch(example, case).problem.files) == (example.number in WITH_FILES)


@pytest.mark.parametrize("name", NAMES)
def test_every_example_passes_and_its_saved_output_checks(tmp_path, name):
    if catlass.get_example(name).number in WITH_FILES:
        catlass.gen(name, small(name), dir=tmp_path)
    result = catlass.run(name, small(name), output=tmp_path / "out.bin")
    assert result.passed and result.margin <= 1 and not result.nans
    checked = catlass.check(name, small(name), dir=tmp_path, output=tmp_path / "out.bin")
    assert checked.margin == result.margin
    assert checked.agreement.differing == 0 < checked.agreement.count
    assert max(map(len, str(checked).splitlines())) <= 80


@pytest.mark.parametrize("name", FAMILIES)
def test_a_planted_fault_fails_the_check(name):
    output = catlass.run(name, small(name)).output
    faulty = output[0] if isinstance(output, tuple) else output
    place = np.unravel_index(np.abs(oracle.values(faulty)).argmax(), faulty.shape)
    faulty[place] = -faulty[place]
    result = catlass.check(name, small(name), output=output, seed=1)
    assert not result.passed and result.margin > 1
    assert result.agreement.differing == 1 and "fails too" not in str(result)
    assert str(list(map(int, place))) in str(result)


def test_wrong_scales_fail_62(tmp_path):
    _, scales = catlass.run(62, small(62), output=tmp_path / "result_dst.bin").output
    assert (tmp_path / "result_scale.bin").read_bytes() == scales.tobytes()
    (scales * np.float32(1.1)).tofile(tmp_path / "result_scale.bin")
    result = catlass.check(62, small(62), output=tmp_path / "result_dst.bin", seed=1)
    assert [each.passed for each in result.judgements] == [True, False]


def test_a_pass_through_a_hole_in_the_rule_says_so():
    elements, scales = catlass.run(62, small(62)).output
    elements.flat[np.abs(oracle.values(elements)).argmax()] = 0
    result = catlass.check(62, small(62), output=(elements, scales), seed=1)
    assert result.upstream_passed and not result.passed
    assert "lets through 1 error of over 50%" in " ".join(result.notes)


@pytest.mark.parametrize(("quant_type", "gain"), [("float4_e2m1fn_x2", 0), ("float8_e5m2", 1.05)])
def test_55_fails_outputs_that_upstreams_rule_lets_through(quant_type, gain):
    arguments = f"2 32 24 130 0 {quant_type} 0"
    result = catlass.check(55, arguments, output=catlass.run(55, arguments).output * np.float32(gain), seed=1)
    assert [(each.upstream, each.passed) for each in result.judgements] == [(True, True), (False, False)]
    assert not result


def test_55_takes_upstreams_files_and_a_distinct_b_per_group(tmp_path):
    catlass.gen(55, small(55), dir=tmp_path)
    shared = catlass.run(55, small(55), dir=tmp_path).output
    for path in (tmp_path / "reference").iterdir():
        path.unlink()
    b = np.fromfile(tmp_path / "data/b_8.bin", np.uint8).reshape(2, -1)
    b[1] ^= 0x80
    b.tofile(tmp_path / "data/b_8.bin")
    result = catlass.run(55, small(55), dir=tmp_path)
    assert result.passed and "was not applied" in str(result)
    assert (result.output[:3] == shared[:3]).all() and np.allclose(result.output[3:], -shared[3:], 2**-7)
    assert not catlass.check(55, small(55), dir=tmp_path, output=shared)


def test_55s_added_check_allows_long_sums():
    assert catlass.run(55, "1 256 256 16384 1 float8_e4m3fn 0")


def test_a_golden_from_other_inputs_is_not_blamed_on_the_device(tmp_path):
    catlass.gen(29, "3 5 7 0 0", dir=tmp_path)
    (tmp_path / "output/expected_data.bin").write_bytes(bytes(60))
    result = catlass.check(29, "3 5 7 0 0", dir=tmp_path, output=catlass.run(29, "3 5 7 0 0").output)
    assert not result and "fails too" in result.notes[-1]


def test_a_zero_tile_of_62_is_nan_unless_casts_saturate(capsys, tmp_path):
    catlass.gen(62, "1 128 128 128", dir=tmp_path)
    (tmp_path / "data/a.bin").write_bytes(bytes(2 * 128 * 128))
    for options, code, nans in (([], 0x7F, 128 * 128), (["--saturate"], 0, 0)):
        words = ["--dir", tmp_path, "--output", tmp_path / "out.bin", "--json", *options, "--", 1, 128, 128, 128]
        assert json.loads(command(capsys, "run", 62, *words)[1])["nans"] == nans
        assert (np.fromfile(tmp_path / "out.bin", np.uint8) & 0x7F == code).all()


@pytest.mark.parametrize("name", [name for name in FAMILIES if not name.startswith("41")])
def test_an_output_of_nan_never_passes(name):
    output = catlass.run(name, small(name)).output
    (output[0] if isinstance(output, tuple) else output)[...] = np.nan
    result = catlass.check(name, small(name), output=output, seed=1)
    assert not result and result.margin == np.inf and result.nans
    assert result.upstream_passed == (catlass.get_example(name).number not in (19, 55, 62))


def test_nan_gets_upstreams_pass_beside_a_failure(capsys, tmp_path):
    output = catlass.run(0, "4 5 6").output
    output[1, 2:4] = np.nan
    output.tofile(tmp_path / "npu.bin")
    words = "check", 0, "--output", tmp_path / "npu.bin", 4, 5, 6
    status, out, _ = command(capsys, *words)
    assert status == 1 and all(text in out for text in ("FAIL with 2 NaNs", "Upstream would pass", "[1, 2]"))
    report = json.loads(command(capsys, *words, "--json")[1])
    assert (report["passed"], report["upstream_passed"], report["nans"]) == (False, True, 2)


def test_a_golden_of_nan_lets_the_rule_pass_only_nan(tmp_path):
    catlass.gen(29, "3 5 7 0 0", dir=tmp_path)
    np.full(15, np.nan, np.float32).tofile(tmp_path / "output/expected_data.bin")
    assert not catlass.run(29, "3 5 7 0 0", dir=tmp_path)
    result = catlass.check(29, "3 5 7 0 0", dir=tmp_path, output=np.full(15, np.nan, np.float16))
    assert result.upstream_passed and result.nans == 15 and result.diagnosis.verdict == "bug"


def test_a_long_sum_fails_mostly_by_its_goldens_error():
    result = catlass.run(0, "256 256 32768")
    ((row, column), output, golden), *_ = result.judgements[0].worst
    exact = result.data["a"][row].astype(np.float64) @ result.data["b"][:, column].astype(np.float64)
    assert result.judgements[0].errors == 1
    assert np.round((np.array([output, golden]) - exact) / (2**-7 * abs(exact)), 2).tolist() == [0.3, -0.94]


@pytest.mark.parametrize(
    ("example", "arguments"), [(2, "3 40 8 8"), (8, "9 3 4 5"), (47, "3 11 4 5"), (45, "2 3 4 5 0 5 4 7 15 20 30")]
)
def test_unwritten_outputs_are_not_compared(example, arguments):
    output = catlass.run(example, arguments).output
    unwritten = output == 0
    output[unwritten] = np.nan if example == 2 else 77
    result = catlass.check(example, arguments, output=output)
    assert unwritten.any() and result.passed and not result.nans
    assert (result.agreement.count, result.agreement.differing) == ((~unwritten).sum(), 0)


def test_a_rounding_difference_passes_and_is_reported(capsys, tmp_path):
    shape = 256, 512, 1024
    catlass.run(6, shape, output=tmp_path / "npu.bin")  # 04's inputs, with K in another order
    status, out, _ = command(capsys, "check", 4, "--output", tmp_path / "npu.bin", "--", *shape)
    assert status == 0 and "93 of 131,072 elements" in out
    status, out, _ = command(capsys, "check", 0, "--output", tmp_path / "npu.bin", "--json", "--", *shape)
    assert status == 1 and json.loads(out)["rules"][0]["errors"] > 100_000


def test_an_output_whose_groups_along_k_are_all_empty_is_judged():
    output = catlass.run(11, "1 4 4 1", seed=2).output
    assert not output.any()
    assert catlass.check(11, "1 4 4 1", output=output, seed=2).diagnosis.verdict == "exact"
    output[0, 1, 2] = 1
    assert catlass.check(11, "1 4 4 1", output=output, seed=2).diagnosis.verdict == "bug"


def test_a_bug_within_the_rules_tolerance_fails():
    result = catlass.run(0, "64 64 256")
    product = cubesim.mmad(result.data["a"], result.data["b"])
    checked = catlass.check(0, "64 64 256", output=cubesim.cast(product, "fp16", rounding="truncate"))
    assert checked.upstream_passed and not checked.passed
    assert checked.diagnosis.cause == "truncated_output"


def test_a_fault_is_traced_through_an_epilogue():
    data = catlass.run(27, "32 48 272").data
    output = cubesim.vector.gelu(cubesim.mmad(data["a"][:, :256], data["b"][:256]), out_dtype="fp16")
    diagnosis = catlass.check(27, "32 48 272", output=output).diagnosis
    assert diagnosis.cause == "dropped_k_range" and "mmad(" in diagnosis.explanation


@pytest.mark.parametrize("name", NAMES)
def test_every_pipeline_is_diagnosed(name):
    output = catlass.run(name, small(name)).output
    assert catlass.check(name, small(name), output=output, seed=1).diagnosis.verdict == "exact"


@pytest.mark.parametrize("name", ["out.npy", "out.safetensors"])
def test_outputs_may_be_typed_files(tmp_path, name):
    catlass.run(42, "3 4 5", output=tmp_path / name)
    assert catlass.check(42, "3 4 5", output=tmp_path / name).agreement.differing == 0
    with pytest.raises(CubeSimError, match=r"3x4; expected 24 bytes \(bfloat16, 4x3\)"):
        catlass.check(42, "4 3 5", output=tmp_path / name)


@pytest.mark.parametrize("name", ["out.bin", "out.txt", "out", "out.npy"])
def test_an_output_of_any_name_keeps_its_bits(tmp_path, name):
    catlass.run(0, "3 4 5", output=tmp_path / "new" / name)
    assert catlass.check(0, "3 4 5", output=tmp_path / "new" / name).agreement.differing == 0


@pytest.mark.parametrize("damage", ["short", "long", "missing", "misplaced", "directory"])
def test_a_bad_file_gives_one_line(capsys, tmp_path, damage):
    catlass.gen(29, "3 5 7 0 0", dir=tmp_path)
    path = tmp_path / "input" / "b_8.bin"
    path.rename(tmp_path / ("b_8.bin" if damage == "misplaced" else "elsewhere"))
    if damage in ("short", "long"):
        path.write_bytes(bytes(34 if damage == "short" else 36))
    elif damage == "directory":
        path.mkdir()
    status, out, err = command(capsys, "run", 29, "--dir", tmp_path, "--", 3, 5, 7, 0, 0)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert str(path) in err and "expected 35 bytes" in err


def test_the_output_may_not_replace_an_input(tmp_path):
    catlass.gen(62, small(62), dir=tmp_path)
    before = tree(tmp_path)
    with pytest.raises(CubeSimError, match="would overwrite"):
        catlass.run(62, small(62), dir=tmp_path, output=tmp_path / "data" / "dst.bin")
    assert tree(tmp_path) == before


@pytest.mark.parametrize(
    ("example", "name", "index", "message"),
    [
        (19, "kv_seqlen", 0, "kv_seqlen.bin holds"),
        (19, "block_table", 0, "block_table"),
        (49, "block_table", 1, "block_table"),
    ],
)
def test_files_that_contradict_the_case_are_refused(tmp_path, example, name, index, message):
    arguments = small(19) if example == 19 else "1 2 130 1 1 16 0 0 1 half"
    catlass.gen(example, arguments, dir=tmp_path)
    words = np.fromfile(tmp_path / f"data/{name}.bin", np.int32)
    words[index] = 999
    words.tofile(tmp_path / f"data/{name}.bin")
    with pytest.raises(CubeSimError, match=message):
        catlass.run(example, arguments, dir=tmp_path)


def test_an_interrupted_gen_changes_nothing(tmp_path, monkeypatch):
    catlass.gen(41, "3 5 8 --txt", dir=tmp_path)
    before, calls = tree(tmp_path), []

    def savetxt(stream, *_):
        stream.write(b"1 2")
        calls.append(stream)
        if len(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(np, "savetxt", savetxt)
    assert main(["catlass", "gen", "41", "--dir", str(tmp_path), "--", "4", "6", "16", "--txt"]) == 130
    assert tree(tmp_path) == before


@pytest.mark.parametrize(
    ("example", "first", "second"),
    [
        (41, "3 5 8 --txt --bias", "3 5 8"),
        (41, "3 5 8", "3 5 8 --zeros"),
        (49, "1 2 3 1 1 8 0 1 0 half", "1 2 3 1 1 8 0 0 0 half"),
        (57, "--has_bias", "--shape '2 3 4' --x1_quant_mode default --x2_quant_mode per_channel"),
    ],
)
def test_a_repeated_gen_leaves_no_stale_file(tmp_path, example, first, second):
    for root in ("used", "fresh"):
        (tmp_path / root / "input").mkdir(parents=True)
        (tmp_path / root / "input" / "mine.bin").write_bytes(b"keep")
    catlass.gen(example, first, dir=tmp_path / "used")
    for root in ("used", "fresh"):
        catlass.gen(example, second, dir=tmp_path / root)
    assert tree(tmp_path / "used") == tree(tmp_path / "fresh")
    assert tree(tmp_path / "used")["input/mine.bin"] == b"keep"


def test_the_sparse_generators_switches(tmp_path):
    catlass.gen(41, "3 5 16", dir=tmp_path / "plain")
    catlass.gen(41, "3 5 16 --trans-a --bias --txt", dir=tmp_path)

    def read(name, dtype, root=tmp_path):
        return np.fromfile(root / f"{name}.bin", dtype)

    a = read("input/x1_gm", np.int8).reshape(16, 3)
    assert (a.T.ravel() == read("input/x1_gm", np.int8, tmp_path / "plain")).all()
    golden = read("output/golden", np.int32, tmp_path / "plain").reshape(3, 5) + read("input/bias_gm", np.int32)
    assert (np.loadtxt(tmp_path / "output/golden.txt") == golden).all()
    assert (np.loadtxt(tmp_path / "input/x1_gm.txt") == a).all()
    assert (tmp_path / "input/index_gm.txt").read_text().split() == list(map(str, read("input/index_gm", np.uint8)))
    catlass.gen(41, "3 5 16 --zeros --bias", dir=tmp_path / "zeros")
    sizes = {"x1": 48, "x2": 40, "index": 10, "bias": 20}
    assert tree(tmp_path / "zeros") == {f"input/{name}_gm.bin": bytes(size) for name, size in sizes.items()}
    assert catlass.run(41, "3 5 16 --zeros --bias", dir=tmp_path / "zeros")


@pytest.mark.parametrize("paged", [0, 1])
def test_varied_lengths_are_packed_end_to_end(tmp_path, paged):
    catlass.gen(49, f"3 9 200 2 1 8 1 2 {paged} half", dir=tmp_path)
    sizes = {path.stem: path.stat().st_size for path in (tmp_path / "data").iterdir()}
    q, kv = (np.fromfile(tmp_path / f"data/{name}_seqlen.bin", np.int64) for name in ("q", "kv"))
    assert len(set(kv)) > 1 and (q <= kv).all() and q.max() <= 9 and kv.max() <= 200
    assert sizes["k"] == 16 * (3 * 128 * -(-kv.max() // 128) if paged else kv.sum())
    assert (sizes["mask"], sizes["golden"]) == (q.sum() * kv.max(), q.sum() * 64)


def test_gen_takes_the_generators_own_options(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command(capsys, "gen", 53, "--seed", 7, "--", "--data-root", "there", 40, 50, 64, 0, 1)[0] == 0
    assert command(capsys, "gen", 53, "--seed", 7, 40, 50, 64, 0, 1)[1].split()[0] == "data/input/a_8.bin"
    assert tree(tmp_path / "there" / "data") == tree(tmp_path / "data")
    assert command(capsys, "run", 53, "--seed", 7, "--output", "out.bin", "--", 40, 50, 64, 0, 1)[0] == 0
    assert command(capsys, "check", 53, "--output", "out.bin", "--", 40, 50, 64, 0, 1)[0] == 0
    assert command(capsys, "check", 53, "--output", "out.bin", "--seed", 8, "--", 40, 50, 64, 0, 1)[0] == 1
    assert command(capsys, "gen", 55, "--", *small(55).split(), "--bin", "55_aswt")[0] == 0


@pytest.mark.parametrize(
    ("word", "name"),
    [
        (0, "00_basic_matmul"),
        ("06", "06_optimized_matmul"),
        ("53", "53_ascend950_fp8_mx_matmul"),
        ("64_tanh", "64_ascend950_matmul_evg_tanh"),
        ("21_basic_matmul_preload_zn", "21_basic_matmul_preload_zN"),
        ("sparse", "41_sparse_matmul_tla"),
        ("basic_matmul", "00_basic_matmul"),
        ("./output/bin/15_gemm", "15_gemm"),
    ],
)
def test_examples_go_by_number_or_name(word, name):
    assert catlass.get_example(word).name == name
    assert str(word).startswith(".") or name in [each.name for each in catlass.examples(pattern=word)]
    assert [catlass.get_example(each).name for each in NAMES] == NAMES


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run 23", "no CATLASS example '23'"),
        ("run 64_relu6", "did you mean 64_ascend950_matmul_evg_add or"),
        ("run mx", "did you mean 53_"),
        ("test -k 17,999", "matching '999'"),
        ("gen 0", "has no generator"),
        ("run 0 --chip 950", "written for Ascend 910B"),
        ("run 0 -- 1 2", "expected 3 or 4 arguments, got 2; the arguments are: m n k"),
        ("run 0 -- 1 2 x", "k must be an integer"),
        ("run 0 -- 1 0 3", "n must be at least 1"),
        ("run 0 -- 1 -2 3", "n must be at least 1"),
        ("run 0 --wrong -- 1 2 3", "--wrong"),
        ("run 0 -- 100000 100000 1", r"limit .* 2\^31"),
        ("run 0 --seed -1", "seed must be at least 0"),
        ("run 8 -- 257 1 1 1", "groups must be at most 256"),
        ("run 16 -- 2 1,2 1 1,2", "n_list must have 2 entries"),
        ("gen 19 -- 4 1,2,3,4 128,256,512,1024 16 16 128 half", "num_blocks must be at least 32"),
        ("gen 19 -- 1 5 128 16 16 128 half", "q_lengths must be 1 to 4"),
        ("gen 19 -- 1 1 128 16 16 64 half", "block_size must be 128"),
        ("run 21 -- 4 20 16", "multiples of 16"),
        ("run 25 -- 1 1 1025", "k must be at most 1024"),
        ("run 31 -- 1 1 257", "k must be at most 256"),
        ("run 31 --chip Ascend910B3 -- 1 5376 1", "at most 20 tiles"),
        ("run 33 -- 1 3 9 16 16 3 3 0 0 0 0 1 1 1 1", "larger than the dilated kernel"),
        ("run 56 -- 1 9 9 16 16 4 3 0 0 0 0 1 1 1 1", "blocks of L1"),
        ("run 56 -- 1 9 9 16 16 3 3 0 0 0 0 0 1 1 1", "stride_h must be at least 1"),
        ("gen 38 -- 1 32 16", "n of 64"),
        ("gen 41 -- 1 1 12", "multiple of 8"),
        ("run 44 -- 1 1 2049", "k must be at most 2048"),
        ("run 45 -- 1 2 3 4 0 3 3 3", "lda must be at least 4"),
        ("gen 49 -- 1 9 8 1 1 8 0 2 0 half", "mask 2 needs"),
        ("run 49 -- 1 9 8 1 1 8 1 0 0 half", "takes varied 0"),
        ("run 49 -- 1 9 8 1 1 256 0 0 0 half", "head_size up to 128"),
        ("run 50 -- 2 4 4", "m must be at most 1"),
        ("gen 55 -- 2 3 4 4 0 float8_e5m2 0", "m must be a multiple of groups"),
        ("gen 57 -- --x1_quant_mode default --x2_quant_mode default", "--shape is required"),
        ("gen 57 -- --shape 1,2,3 --x1_quant_mode default --x2_quant_mode per_tensor", "without a bias"),
        ("gen 59 -- 1 2 3 1 1", "trans_a must be 0"),
        ("run 62 -- 1 64 128 128", "m 128 or 256"),
        ("check 0 --output nowhere.bin -- 2 3 4", "nowhere.bin is missing; expected 12 bytes"),
        ("test -k nothing", "no CATLASS example matching 'nothing'"),
        ("test --chip 910", "no CATLASS example for Ascend 910"),
        ("list 5", "unrecognized arguments"),
    ],
)
def test_refusals(capsys, tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    status, out, err = command(capsys, *line.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and re.search(message, err)
    assert not list(tmp_path.iterdir())


def test_upstreams_quoted_lists_and_device_id_are_read():
    quoted = catlass.run(16, [2, "'3,4'", "'5,6'", "'7,8'", 0])
    assert (quoted.output == catlass.run(16, [2, [3, 4], (5, 6), "7, 8"]).output).all()


def test_the_test_list_reports_and_fails(capsys, tmp_path):
    status, out, _ = command(capsys, "test", "-k", "17,gemv,", "--chip", "910b", "--json")
    results = json.loads(out)["results"]
    assert status == 0 and [each["example"] for each in results] == ["17_gemv_aiv", "18_gemv_aic"]
    assert all(0 < each["margin"] < 1 for each in results)
    status, out, _ = command(capsys, "test", "-k", 57)
    assert status == 0 and "1 of 1 case passed" in out and max(map(len, out.splitlines())) <= 80


def test_a_coarse_adder_fails_the_test_list():
    suite = catlass.test(get_chip("910b", accumulation=Window(16, 6)), "31,41")
    assert [result.passed for result in suite.results] == [False, True]
    assert not suite and "1 of 2 cases passed" in str(suite) and "FAIL" in str(suite)


def test_list_shows_chips_and_arguments(capsys):
    status, out, _ = command(capsys, "list")
    assert status == 0 and all(name in out for name in NAMES)
    listed = json.loads(command(capsys, "list", "--chip", 950, "-k", 59, "--json")[1])["examples"]
    assert [(each["chip"], each["arguments"]) for each in listed] == [("950", "m n k trans_a trans_b")]
