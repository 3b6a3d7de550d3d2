import json
import math
import pickle
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings

import cubesim
from cubesim import CubeSimError, cast, get_chip, predict, schedules, to_hf32
from cubesim.analysis.predict.survey import survey
from cubesim.testing import strategies


def normal(*shapes, dtype="float32", seed=0):
    random = np.random.default_rng(seed)
    return [cast(random.standard_normal(shape), dtype) for shape in shapes]


def distance(result, other, reference):
    return np.linalg.norm(result.astype(float) - other.astype(float)) / np.linalg.norm(reference)


def test_the_report_holds_the_operators_result_and_its_error():
    a, b = normal((40, 100), (100, 30))
    report = predict(cubesim.matmul, a, b, cube_math_type=3)
    exact = a.astype(float) @ b.astype(float)
    assert report.output.tobytes() == cubesim.matmul(a, b, cube_math_type=3).tobytes()
    assert report.reference == pytest.approx(exact, abs=1e-12)
    assert report.metrics.relative_l2 == pytest.approx(distance(report.output, exact, exact))
    assert not {"budget", "ranges", "variants", "standards", "baseline"} & set(vars(report))


def test_the_budget_follows_the_result_through_its_stages():
    a, b = normal((40, 100), (100, 30))
    report = predict(cubesim.matmul, a, b, cube_math_type="USE_FP16")
    halves = [x.astype(np.float16) for x in (a, b)]
    steps = [report.reference, halves[0].astype(float) @ halves[1].astype(float), cubesim.mmad(*halves), report.output]
    assert [stage.name for stage in report.budget] == ["operand rounding", "accumulation", "output cast"]
    expected = [distance(after, before, report.reference) for before, after in pairwise(steps)]
    assert [stage.relative_l2 for stage in report.budget] == pytest.approx(expected, rel=1e-6)
    assert math.hypot(*expected) == pytest.approx(report.metrics.relative_l2, rel=0.05)


@pytest.mark.parametrize(("saturate", "operand", "output"), [(False, (1, 0), (2, 0)), (True, (0, 1), (0, 2))])
def test_values_out_of_range_are_counted(saturate, operand, output):
    x = np.float32([1e5, 300, 1e-6, 1e-11, 1]).reshape(1, 1, 5)
    w = np.float32([[[300]]])
    report = predict(cubesim.conv1d, x, w, cube_math_type=2, chip=get_chip(saturate=saturate))
    assert list(report.ranges) == [
        ("x", "float16", *operand, 1, 1),
        ("w", "float16", 0, 0, 0, 0),
        ("output", "float16", *output, 1, 0),
    ]
    assert (report.metrics.relative_l2 == math.inf) != saturate
    assert f"saturate = {not saturate}" in str(report)
    if not saturate:
        assert report.tolerance.atol < 1
        assert "mixed" in report.rejected_by


@pytest.mark.parametrize(("depth", "bias", "clipped"), [(2**17 - 1, None, 0), (2**17, None, 1), (2, [2**31 - 9], 1)])
def test_integer_sums_are_exact_until_they_saturate(depth, bias, clipped):
    a = np.full((1, depth), -128, np.int8)
    report = predict(cubesim.matmul, a, a.T, bias and np.int32(bias))
    assert report.reference.item() == depth * 128**2 + sum(bias or ())
    assert (report.metrics.clipped, report.metrics.differing) == (clipped, clipped)


def test_variants_are_the_rival_chips_and_orders():
    x, w = normal((1, 40, 9, 9), (8, 40, 3, 3))
    report = predict(cubesim.conv2d, x, w, cube_math_type=3)
    variants = {variant.name: variant for variant in report.variants}
    rivals = {
        "adder fused(group=4)": get_chip(accumulation=cubesim.Fused(4)),
        "adder fma": get_chip(accumulation="fma"),
        "HF32 truncated, as the golden": get_chip(hf32_rounding="truncate"),
    }
    for name, chip in rivals.items():
        other = cubesim.conv2d(x, w, cube_math_type=3, chip=chip)
        assert variants[name].changed == np.count_nonzero(other != report.output) > 0
        assert variants[name].moved == pytest.approx(distance(other, report.output, report.output), rel=1e-5)
        assert variants[name].legal == ("truncated" not in name)
    assert not any("aligned" in name or "away" in name for name in variants)  # a device has ruled those out
    assert 0 < variants["input channels reversed"].moved < 1e-6


def test_the_k_order_of_a_cancelling_sum_shows():
    a = np.zeros((1, 192))
    a[0, ::64] = 2**24, 1, -(2**24)
    report = predict(cubesim.matmul, cast(a, "bf16"), cast(np.ones((192, 1)), "bf16"))
    assert (report.output.item(), report.reference.item()) == (0, 1)
    assert next(variant for variant in report.variants if variant.name == "K shuffled").relative_l2 == 0


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("offset", [0, 3])
def test_the_tolerance_admits_other_correct_kernels_and_no_bug(dtype, offset):
    a, b = (cast(x + offset, dtype) for x in normal((50, 700), (700, 40)))
    report = predict(cubesim.matmul, a, b)

    def meets(result):
        return np.allclose(result.astype(float), report.reference, *report.tolerance)

    assert meets(cubesim.matmul(a, b, schedule=schedules.Slices(48)))
    assert meets(cubesim.matmul(a[:, ::-1], b[::-1], chip="950"))
    assert meets(cast(a.astype(np.float32) @ b.astype(np.float32), dtype))
    assert not meets(cubesim.matmul(a[:, :-16], b[:-16]))
    assert dtype != "fp32" or not meets(cubesim.matmul(a, b, cube_math_type=3))


def test_it_says_which_standards_reject_a_correct_kernel():
    a, b = normal((64, 512), (512, 64))
    report = predict(cubesim.matmul, a, b, cube_math_type=3)
    assert "mere_mare" in report.rejected_by
    assert "dual_l1" not in report.rejected_by
    verdict = cubesim.compare(report.output, report.reference, dtype="hf32")
    assert report.standards.verdicts["mixed"].checks == verdict.checks
    assert str(report).splitlines()[2].startswith("On this data a correct kernel meets rtol=")
    assert "mere_mare" not in str(report)
    report.shows_standards = True
    assert "correct, yet fails" in str(report)


def test_baselines():
    a, b = normal((20, 64), (64, 20))
    hopper = get_chip(accumulation="hopper")
    tf32 = cubesim.mmad(*(to_hf32(x, chip="950", rounding="away") for x in (a, b)), chip=hopper, hf32=True)
    assert np.array_equal(predict(cubesim.matmul, a, b, cube_math_type=3).baseline.output, tf32)
    fma = cubesim.matmul(a, b, chip=get_chip(accumulation="fma"))
    assert np.array_equal(predict(cubesim.matmul, a, b, baseline="FMA").baseline.output, fma)
    assert np.array_equal(predict(cubesim.matmul, a, b, baseline=a @ b).baseline.output, a @ b)
    fp8 = [cast(x, "e4m3") for x in (a, b)]
    assert "FMAs" in predict(cubesim.matmul, *fp8, chip="950", baseline="ampere").baseline.name


def test_the_callers_arrays_are_neither_written_nor_read_later():
    start, end = normal(50, 50, dtype="fp16")
    saved = start.copy()
    expected = predict(cubesim.lerp, saved, end.copy(), 0.3).to_dict()
    report = predict(cubesim.lerp, start, end, 0.3, out=start)
    assert np.array_equal(start, saved)
    start[:] = end[:] = 0
    assert report.to_dict()["budget"] == expected["budget"]


def test_several_results_have_a_report_each():
    arguments = normal((2, 8, 6, 6), (2, 4, 8, 8), (8, 4, 3, 3))
    report = predict(cubesim.conv_backward, *arguments, output_mask=(True, True, False), cube_math_type=3)
    assert list(report.parts) == ["dx", "dw"]
    assert report.output.dbias is None
    alone = predict(cubesim.conv_backward, *arguments, only="dw", cube_math_type=3)
    assert (report.parts["dw"].metrics, report.parts["dw"].budget) == (alone.metrics, alone.budget)
    assert report.metrics.relative_l2 == max(part.metrics.relative_l2 for part in report.parts.values())


def test_mx_quantisation_counts_what_it_clips():
    x = np.zeros(32, np.float32)
    x[:3] = 500, 1, 1e-5
    report = predict(cubesim.mx_quantize, x, "e4m3")
    assert report.metrics.max_error == 52
    assert report.ranges == (("elements", "float8_e4m3fn", 0, 1, 1, 0),)


def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    a = torch.from_numpy(normal((8, 8))[0]).bfloat16()
    report = predict(cubesim.matmul, a, a)
    assert torch.equal(report.output, cubesim.matmul(a, a))
    assert report.reference.dtype == torch.float64
    assert "8x8" in str(report)


@settings(max_examples=12)
@given(strategies.matmul_problems(max_products=4096) | strategies.conv_problems(transposed=None, max_products=4096))
def test_any_legal_call_has_a_whole_report(problem):
    report = predict(problem.op, *problem.args, **problem.kwargs)
    assert max(map(len, str(report).splitlines())) <= 80
    assert json.loads(json.dumps(report.to_dict()))["shape"] == list(report.output.shape)
    with np.errstate(all="ignore"):
        output = report.output.astype(float)
        finite = np.isfinite(output) & np.isfinite(report.reference)
        assert np.allclose(output[finite], report.reference[finite], *report.tolerance)


@pytest.mark.parametrize("shapes", [((0, 4), (4, 3)), ((2, 0), (0, 3)), ((4,), (4,)), ((3, 1), (1, 2))])
def test_empty_scalar_and_rerouted_results(shapes):
    report = predict(cubesim.matmul, *(x.astype(float) / 3 for x in normal(*shapes)))
    assert report.metrics.relative_l2 < 1e-6
    assert "correct kernel meets" in report._repr_html_()
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_the_survey_is_predict_under_every_setting():
    x, w = normal((1, 16, 12, 12), (16, 16, 3, 3))
    table = survey(cubesim.conv2d, x, w, padding=1)
    rows = {(row.setting.chip.name, row.setting.cube_math_type, row.setting.truncating): row for row in table.rows}
    assert len(rows) == 12
    for (name, type, truncating), row in rows.items():
        chip = get_chip(name, hf32_rounding="truncate" if truncating else None)
        assert row.metrics == predict(cubesim.conv2d, x, w, padding=1, cube_math_type=type, chip=chip).metrics
    rounded, truncated = (rows["910b", 3, truncating].metrics for truncating in (False, True))
    assert truncated.bias < -3e-4 < -abs(rounded.bias) * 10
    assert rounded.effective_bits - rows["950", 3, False].metrics.effective_bits == pytest.approx(1, abs=0.1)
    assert rows["910b", 3, False].tolerance == predict(cubesim.conv2d, x, w, padding=1, cube_math_type=3).tolerance
    assert "recorded: even" in str(table)
    assert "FAIL" not in str(table)


def test_the_survey_names_overflow_and_refusals():
    big = np.full((2, 2), 300, np.float32)
    assert "Type 2: overflow 4 in output" in str(survey(cubesim.matmul, big, big))
    table = survey(cubesim.matmul, cast(big, "e4m3"), cast(big, "e4m3"))
    assert {row.setting.chip.name for row in table.rows} == {"950"}
    assert "refused: a is float8_e4m3fn" in str(table)
    with pytest.raises(CubeSimError, match=r"\(2, 2\)"):
        survey(cubesim.matmul, big, np.ones((3, 3)))


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        (np.matmul, {}, "op must be an operator"),
        ("matmul", {}, "such as cubesim.matmul.*got 'matmul'"),
        (cubesim.matmul, {"stride": 2}, "matmul: .*'stride'"),
        (cubesim.matmul, {"baseline": "volta"}, "ampere, hopper, fma"),
        (cubesim.matmul, {"baseline": np.ones(3)}, r"output's shape \(2, 2\)"),
    ],
)
def test_refusals(op, options, message):
    with pytest.raises(CubeSimError, match=message):
        predict(op, np.ones((2, 2)), np.ones((2, 2)), **options)


def test_one_standard_s_verdict_is_the_one_in_the_report():
    a = np.random.default_rng(0).standard_normal((32, 32), np.float32)
    report = cubesim.predict(cubesim.matmul, a, a, cube_math_type=3)
    for name, verdict in report.standards.verdicts.items():
        assert report.judge(name).summary() == verdict.summary()


def test_lerp_s_baseline_rounds_as_a_kernel_does():
    start, end, weight = np.random.default_rng(0).standard_normal((3, 4096), np.float32)
    report = cubesim.predict(cubesim.lerp, start, end, weight)
    assert np.any(report.baseline.output != report.reference.astype(np.float32))
    assert report.baseline.metrics.relative_l2 < 1e-7


def test_an_aclnn_call_s_output_is_not_written_to_or_shared_with_variants():
    a, out = np.random.default_rng(0).standard_normal((64, 64), np.float32), np.zeros((64, 64), np.float32)
    for target in (out, cubesim.aclnn.Output()):
        report = cubesim.predict(cubesim.aclnn.run, "Matmul", a, a, target, 0)
        assert str(report).startswith("matmul(64x64, 64x64")
        assert any(variant.changed for variant in report.variants)
        assert np.array_equal(report.output, cubesim.matmul(a, a))
    assert not out.any()


def test_the_tolerance_admits_the_last_place_of_an_approximate_instruction_only():
    x = cast(np.linspace(0.01, 9, 999), "fp16")
    for op, admitted in ((cubesim.vector.sqrt, True), (cubesim.vector.relu, False)):
        report = predict(op, x)
        above = np.nextafter(report.output, np.float16(np.inf))
        above = above if admitted else np.nextafter(above, np.float16(np.inf))
        assert np.allclose(above.astype(float), report.reference, *report.tolerance) == admitted


def scaled_product(a, b):
    narrow = cast(a, "bf16")
    product = cubesim.matmul(narrow, cast(b, "bf16"), out_dtype="fp32")
    return cast(cubesim.vector.mul(product, 4000.0), "fp16")


def test_a_plain_function_has_its_error_and_its_overflow_by_line():
    a, b = normal((16, 64), (64, 16))
    b = cast(cast(b, "bf16"), "fp32")
    report = predict(scaled_product, a / 8, b)
    largest = max(report.budget, key=lambda stage: stage.relative_l2)
    assert "narrow = " in largest.how
    assert largest.relative_l2 == pytest.approx(report.metrics.relative_l2, rel=0.05)
    first = predict(scaled_product, a, b).ranges[0]
    assert first.array.endswith(f"line {scaled_product.__code__.co_firstlineno + 3}")
    assert first.overflows > 0
    rows = survey(scaled_product, a / 8, b).rows
    assert [(row.setting.chip.name, row.setting.cube_math_type) for row in rows] == [("910b", None), ("950", None)]
