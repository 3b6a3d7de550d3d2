import json
import math
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from cubesim import CubeSimError, cast, compare
from cubesim.analysis.standards.cann import recheck
from cubesim.analysis.standards.catalog import STANDARDS
from cubesim.jit.threads import thread_count
from tests.oracles import compare as oracle_compare

NAN, INF = math.nan, math.inf


def noisy_triples(kind, count):
    """Results, goldens and baselines whose errors lie on both sides of every standard's limits."""
    random = np.random.default_rng(5)
    for _ in range(count):
        size = random.choice([1, 3, 20, 1500])
        g = random.normal(random.choice([0, 4]), 1, size) * 2.0 ** random.choice([-22, -12, -6, 0, 0, 5, 14])
        noise = 2.0 ** random.uniform(-22 if kind == "fp32" else -14, 0)
        scale = abs(g) if random.random() < 0.6 else abs(g).mean()
        a, b = (
            g + scale * level * random.normal(random.choice([0, 0, 1]), 1, size) * (random.random(size) < share)
            for level in (noise, noise * 2.0 ** random.uniform(-2, 1))
            for share in [random.choice([1, 1, 0.02, 0.001])]
        )
        if random.random() < 0.3:
            for x in (a, g, b):
                if random.random() < 0.6:
                    x[0] = random.choice([NAN, INF, INF, -INF, 0])
        yield a.astype(oracle_compare.DTYPES[kind]), g, b.astype(oracle_compare.DTYPES[kind])


@pytest.mark.parametrize("name", oracle_compare.RULES)
def test_each_standard_agrees_with_its_description(name):
    verdicts = []
    with np.errstate(all="ignore"):
        for kind in oracle_compare.DTYPES:
            for a, g, b in noisy_triples(kind, 200):
                expected = bool(oracle_compare.RULES[name](a.astype(float), g, b.astype(float), kind))
                verdict = compare(a, g, standard=name, baseline=b)
                assert verdict.passed == expected, f"{kind} {a} {g} {b}\n{verdict}"
                assert verdict.reason or (verdict.passed and not verdict.metrics.non_finite)
                verdicts.append(expected)
    assert set(verdicts) == {True, False}


def test_every_standard_has_a_second_implementation_or_its_own_test():
    assert set(STANDARDS) - set(oracle_compare.RULES) == {"requant", "exact"}


@pytest.mark.parametrize(
    ("standard", "dtype", "a", "g", "b", "expected"),
    [
        ("CompareData", "fp16", [NAN], [1], None, "unmatched NaN"),
        ("CompareDataBfloat16", "bf16", [NAN], [1], None, "unmatched NaN"),
        ("ComputeErrorMetrics", "fp16", [100], [1], [1], "ratio counts as 0"),
        ("cann_bench", "fp16", [1 + 2**-7], [1], None, "no limit on MERE"),
        ("mere_mare", "fp16", [1 + 2**-7], [1], None, False),
        ("cann_bench", "fp16", [INF], [65000], None, "Inf is read as the largest"),
        ("cann_bench", "fp16", [9, 9, 0], [0, 0, 0], None, "2 errors of over 50%"),
        ("cann_bench", "fp16", [9, 9, 9], [0, 0, 0], None, False),
        ("requant", "e4m3", [-1], [1], None, "wraps in int8"),
        ("mere_mare", "fp16", [0], [2**-26], None, False),
        ("mixed", "fp16", [0], [2**-26], None, True),
        ("mixed", "fp16", [1000], [1000.25], None, True),
        ("dual_l0", "fp16", [1 + 2**-10], [1], [1], True),
        ("dual_l1", "fp16", [1 + 2**-10], [1], [1], False),
        ("dual_l2", "fp16", [1 + 2**-10], [1], [1], False),
        ("single_bm", "fp16", [5, 1], [1, INF], None, "golden holds NaN or Inf"),
        ("cv_fused_double_benchmark", "fp16", [5, 1], [1, 1], [1, NAN], "baseline holds NaN or Inf"),
        ("mixed", "fp16", [0, 0], [1e-3, -1e-3], None, "2 errors of over 50%"),
        ("mixed", "fp16", [NAN, INF, -INF], [NAN, INF, -INF], None, True),
        ("requant", "e4m3", [1.125, NAN, -0.0], [1, -NAN, 0], None, True),
        ("requant", "e4m3", [1.25], [1], None, False),
        ("requant", "hifloat8", [1.125], [1], None, True),
        ("exact", "bf16", [1, NAN], [1 + 2**-9, NAN], None, True),
        ("exact", "bf16", [-0.0], [0], None, False),
        ("equal", "bf16", [-0.0], [0], None, True),
    ],
)
def test_check_cases_and_holes(standard, dtype, a, g, b, expected):
    verdict = compare(cast(a, dtype), np.float64(g), standard=standard, baseline=b and cast(b, dtype))
    assert verdict.passed == bool(verdict) == bool(expected)
    if isinstance(expected, str):
        assert expected in verdict.holes[0]
        assert "only through a hole" in str(verdict)
    else:
        assert not verdict.holes


def test_the_cap_alone_rejects_a_correctly_rounded_value():
    assert not compare(np.float16([1000]), [1000.25], max_error=0.1)


@pytest.mark.parametrize("dtype", ["fp64", "fp32", "fp16", "bf16", "e4m3", "e5m2", "hifloat8", "e8m0"])
@pytest.mark.parametrize("special", [NAN, INF])
@pytest.mark.parametrize("with_baseline", [False, True])
def test_the_default_fails_on_one_unexpected_special(dtype, special, with_baseline):
    golden = np.ones((50, 100))
    baseline = cast(golden, dtype) if with_baseline else None
    assert compare(cast(golden, dtype), golden, baseline=baseline)
    actual = golden.copy()
    actual[31, 7] = special
    verdict = compare(cast(actual, dtype), golden, baseline=baseline)
    assert not verdict.passed
    assert [element.at for element in verdict.worst] == [(31, 7)]


def test_a_baseline_makes_dual_the_default():
    one = np.float16([1])
    assert [compare(one, one).standard, compare(one, one, baseline=one).standard] == ["mixed", "dual_l1"]
    assert compare(one, one, baseline=one, standard="dual", level="l2").standard == "dual_l2"


@pytest.mark.parametrize(
    ("options", "dtype", "limit"),
    [
        ({"standard": "catlass", "k": 2047}, "fp32", 2**-8),
        ({"standard": "catlass", "k": 2048}, "fp32", 2**-7),
        ({"standard": "catlass_bf16", "k": 2048}, "fp32", 2**-6),
        ({"standard": "single_bm", "type": "high_performance", "k": 2048}, "fp16", 2**-7),
        ({"standard": "high_performance", "k": 16383}, "fp32", 2**-10),
        ({"standard": "high_performance", "k": 16384}, "fp32", 2**-9),
        ({"standard": "high_performance", "k": 16384}, "bf16", 2**-6),
        ({"standard": "single_bm", "fp16_error": "2**-5", "fp32_error": 1, "fp16_eb": "1"}, "fp16", 2**-5),
        ({"dtype": "HF32"}, "fp32", 2**-9 + 2**-10),
        ({"dtype": "bf16"}, "fp32", 2**-5),
        ({"rtol": 0, "atol": "2^-7"}, "fp32", 2**-7),
        ({}, "e4m3", 2**-2 + 2**-4),
        ({"standard": "verify_result", "rtol": 2**-4, "atol": 2**-4, "error_tol": 0}, "fp32", 2**-3),
    ],
)
def test_limits_follow_k_dtype_and_options(options, dtype, limit):
    options = {"dtype": dtype} | options
    assert compare([1 + limit, 1 - limit], [1.0, 1.0], **options)
    assert not compare([1 + limit * 1.01, 1 - limit * 1.01], [1.0, 1.0], **options)


def test_integers_must_be_equal_at_any_size():
    assert not compare(np.int64([2**60 + 1]), np.int64([2**60]))
    assert compare(np.int64([2**60 + 1]), np.int64([2**60]), standard="stand_quantize")
    assert compare(np.int32([7, -3]), [7.0, -3.0], standard="catlass")
    assert compare(np.int32([7, -3, 2**24 + 1]), np.int32([7, -4, 2**24]), standard="catlass").offenders == 2
    assert compare(np.int8([5]), np.int8([7]), standard="cann_bench", threshold=2)
    assert not compare([True, False], [True, True])
    assert not compare(cast([1.5], "e2m1"), [1.0])


def test_a_saturating_device_is_not_judged_on_inf():
    arguments = {"actual": np.float16([65504, 1]), "golden": [1e6, 1], "baseline": np.float16([INF, 1])}
    assert not compare(**arguments)
    assert compare(**arguments, saturating=True)


def test_recheck_needs_many_seeds_and_a_median_not_above_one():
    ratios = np.random.default_rng(0).lognormal(0, 0.3, 300)
    assert [recheck(x).passed for x in (ratios, ratios * 1.3, ratios[:199])] == [True, False, False]


def test_worst_elements_are_found_in_every_block():
    golden = np.ones((3, 700, 500))
    actual = golden.astype(np.float32)
    planted = {(2, 699, 499): NAN, (0, 0, 0): 9, (1, 600, 3): 5, (1, 600, 4): 5, (0, 530, 1): 2, (2, 0, 0): 1.5}
    for place, value in planted.items():
        actual[place] = value
    verdict = compare(np.asfortranarray(actual), golden)
    assert [element.at for element in verdict.worst] == list(planted)[:5]
    assert (verdict.worst[1].actual, verdict.worst[1].golden, verdict.offenders) == (9, 1, 6)
    assert "[2, 699, 499]" in str(verdict)


@pytest.mark.parametrize("standard", ["catlass", "mixed", "exact", "single_bm"])
def test_where_leaves_out_unwritten_groups(standard):
    golden = np.ones((3, 4, 5))
    actual = golden.astype(np.float16)
    actual[1] = 77
    assert not compare(actual, golden, standard=standard)
    verdict = compare(actual, golden, standard=standard, where=np.array([True, False, True])[:, None, None])
    assert (verdict.passed, verdict.metrics.count, verdict.worst) == (True, 40, ())


def test_all_standards_side_by_side():
    golden = np.random.default_rng(0).normal(size=(40, 40))
    actual = golden.astype(np.float16)
    actual[3, 3] = NAN
    table = compare(actual, golden, standard="all", k=64)
    assert not table.passed
    assert "dual_l1" in table.skipped
    for name, verdict in table.verdicts.items():
        assert str(verdict) == str(compare(actual, golden, standard=name, k=64))
    assert table.verdicts["catlass"].holes
    assert max(map(len, str(table).splitlines())) <= 80
    assert json.loads(json.dumps(table.to_dict()))["verdicts"]["mixed"]["passed"] is False
    assert pickle.loads(pickle.dumps(compare(actual, golden))).offenders == 1


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_scalars_and_empty_arrays(shape):
    x = np.ones(shape, np.float16)
    verdicts = compare(x, x, baseline=x, standard="all").verdicts
    assert [name for name, verdict in verdicts.items() if not verdict] == ["catlass_metrics"] * (x.size == 0)


def test_memory_does_not_grow_with_the_arrays():
    shape = (10_000, 10_000)
    golden = np.broadcast_to(np.linspace(1, 2, shape[1], dtype=np.float32), shape)
    actual = np.broadcast_to(golden[0].astype(ml_dtypes.bfloat16), shape)
    compare(actual[:2], golden[:2])
    tracemalloc.start()
    try:
        verdict = compare(actual, golden)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (verdict.passed, verdict.metrics.count) == (True, 10**8)
    assert peak < 2**23 + 2**21 * thread_count()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"golden": np.ones(3)}, r"shape \(2,\), but golden has shape \(3,\)"),
        ({"golden": ["a", "b"]}, "dtype of golden"),
        ({"standard": "mxed"}, "one of mixed, mere_mare"),
        ({"standard": "default"}, "not known"),
        ({"standard": "dual"}, "needs a baseline"),
        ({"standard": "requant"}, "is for e4m3, e5m2, hifloat8 results, got float16"),
        ({"rtoll": 1}, "takes rtol, atol, max_error"),
        ({"standard": "all", "rtoll": 1}, "'rtoll'"),
        ({"rtol": "tight"}, "rtol must be a number"),
        ({"rtol": NAN}, "rtol must be a number"),
        ({"standard": "equal", "threshold": "x"}, "threshold must be a number"),
        ({"standard": "single_bm", "type": "fast"}, "high_precision"),
        ({"k": -1}, "k must be at least 0"),
        ({"where": [1, 0]}, "where must be booleans"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(CubeSimError, match=message):
        compare(**{"actual": np.float16([1, 2]), "golden": [1.0, 2.0]} | options)


def test_the_default_fails_what_a_named_standard_lets_through():
    small, nans = np.full(99, 1e-3), np.full(99, np.nan, np.float16)
    holes = [
        (np.zeros(99, np.float16), small, "mixed", {}),
        ((0.8 * small).astype(np.float16), small, "mixed", {}),
        (nans, np.ones(99), "dual", {"baseline": nans}),
    ]
    for actual, golden, standard, options in holes:
        assert compare(actual, golden, standard=standard, **options).passed
        verdict = compare(actual, golden, **options)
        assert not verdict.passed
        assert verdict.reason.startswith("hole: ")
        assert not compare(actual, golden, standard="all", **options).passed
    assert compare(small.astype(np.float16), small).passed
    assert compare(np.zeros(99, np.float16), np.full(99, 1e-9)).passed  # which is correctly rounded
    with pytest.raises(CubeSimError, match="nothing to judge"):
        compare(small, small, where=np.zeros(99, bool))


def test_a_golden_of_zeros_has_no_ulps_to_count():
    assert "e+" not in str(compare(np.full(9, 0.01, np.float32), np.zeros(9)))
