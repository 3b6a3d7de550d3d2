"""cubesim.testing, as users would use it."""

import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

from cubesim import CubeSimError, cast, get_chip, matmul
from cubesim.formats.catalog import FLOAT32, FORMATS
from cubesim.formats.convert import widen
from cubesim.testing import Mismatch, assert_matches, strategies
from cubesim.testing.samples import sample

SEARCH = settings(max_examples=400, derandomize=True, database=None)


@given(st.data(), st.sampled_from(FORMATS), st.sampled_from([(), (0, 3), (5,), (3, 17)]))
def test_arrays_have_the_dtype_and_shape_and_are_finite_on_request(data, format, shape):
    x = data.draw(strategies.arrays(format.name, shape, specials=False))
    assert (x.dtype, x.shape) == (format.dtype, shape)
    assert np.isfinite(widen(x)).all()


@pytest.mark.parametrize(
    "wanted", [np.isnan, np.isinf, lambda x: (x != 0) & (abs(x) < 2.0**-14), lambda x: x == -65504]
)
def test_arrays_reach_the_special_values(wanted):
    assert wanted(widen(find(strategies.arrays("fp16", 6), lambda x: wanted(widen(x)).any(), settings=SEARCH))).any()


@pytest.mark.parametrize("dropped_bits", [12, 13, 16])
def test_ties_are_common(dropped_bits):
    low_bits = sample("ties", FLOAT32, (4000,), 0).view(np.uint32) % (1 << dropped_bits)
    assert np.mean(low_bits == 1 << (dropped_bits - 1)) > 0.02


CAP = 5000


@given(
    strategies.matmul_problems(dtypes=("bf16", "int4", "e5m2"), max_products=CAP)
    | strategies.conv_problems(transposed=None, max_products=CAP)
    | strategies.sparse_problems(max_products=CAP)
    | strategies.mx_problems(max_products=CAP)
)
@settings(max_examples=200)
def test_problems_are_legal_and_within_the_cap(problem):
    plan = problem.op.plan(*problem.args, **problem.kwargs)
    if "transpose" in plan.operator:
        x, w = problem.args[:2]
        assert 0 < x.size * w[0].size <= CAP
    else:
        assert 0 < math.prod(plan.shape) * plan.depth <= CAP
    assert repr(problem).startswith(plan.operator)


@pytest.mark.parametrize("length", [15, 16, 17, 127, 129, 256])
def test_extents_straddle_tile_edges(length):
    assert find(strategies.extents(), lambda extent: extent == length, settings=SEARCH) == length


def test_a_tail_bug_shrinks_to_the_smallest_problem_and_is_diagnosed():
    def failure(problem):
        a, b = problem.args
        whole = max(len(b) // 16 * 16, 16)
        try:
            assert_matches(matmul(a[:, :whole], b[:whole], **problem.kwargs), matmul, a, b, **problem.kwargs)
        except Mismatch as error:
            return error
        return None

    problems = strategies.matmul_problems(dtypes="fp16", bias=False, batched=False, max_products=1 << 16)
    smallest = find(problems, failure, settings=SEARCH)
    assert repr(smallest) == "matmul(float16[1x17] of 1, float16[17x1] of 1, chip='910b')"
    assert failure(smallest).diagnosis.cause == "dropped_k_range"
    assert "k = 16:17" in str(failure(smallest))
    assert "too uniform" in failure(smallest).diagnosis.explanation


def test_assert_matches_accepts_rounding_unless_told_not_to():
    a, b = (cast(np.random.default_rng(0).standard_normal(shape), "fp32") for shape in ((8, 64), (64, 8)))
    output = matmul(a, b, chip=get_chip(accumulation="fma"))
    assert assert_matches(output, matmul, a, b).verdict == "rounding"
    with pytest.raises(AssertionError, match="rounding"):
        assert_matches(output, matmul, a, b, exact=True)


@pytest.mark.parametrize(
    ("strategy", "words"),
    [
        (strategies.arrays("fp16", 3, kinds="odd"), "kinds must be among"),
        (strategies.arrays("fp12", 3), "fp12"),
        (strategies.matmul_problems(dtypes="e4m3", chips="910b"), "none of the chips"),
        (strategies.conv_problems(ranks=()), "ranks must not be empty"),
    ],
)
def test_bad_parameters_are_refused(strategy, words):
    with pytest.raises(CubeSimError, match=words):
        find(strategy, lambda _: True, settings=SEARCH)


def test_only_the_strategies_need_hypothesis():
    script = "import sys; sys.modules['hypothesis'] = None; import cubesim.testing as t; t.assert_matches; t.strategies"
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert stderr.splitlines()[-1].endswith("cubesim.testing.strategies needs hypothesis: pip install hypothesis")


@given(strategies.conv_problems(ranks=2, uneven_padding=False, max_products=1 << 10))
def test_paddings_can_be_kept_to_torch_s_form(problem):
    assert len(problem.kwargs["padding"]) == 2
