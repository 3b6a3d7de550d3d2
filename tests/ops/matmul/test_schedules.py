"""Schedules as matmul runs them, addmm and grouped_matmul, against the exact oracle."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cubesim
from cubesim import CubeSimError, addmm, cast, get_chip, grouped_matmul, matmul
from cubesim.schedules import Plain, Shuffled, Slices, SplitK, StreamK
from cubesim.testing import strategies
from tests.oracles import exact as oracle
from tests.oracles import schedules as spec

pytestmark = pytest.mark.bits

F32, F16, BF16 = "float32", "float16", "bfloat16"


def spread(shape, dtype=BF16, seed=0, binades=6):
    """Magnitudes far enough apart that the order of a float32 sum shows."""
    random = np.random.default_rng((seed, *shape))
    return cast(np.ldexp(random.standard_normal(shape), random.integers(-binades, binades + 1, shape)), dtype)


@given(spec.schedules(), st.integers(1, 7), st.integers(1, 7), st.integers(0, 150), st.integers(1, 7), st.booleans())
def test_matmul_follows_the_schedule(schedule, m, n, k, cores, biased):
    a, b, bias = spread((m, k)), spread((k, n), seed=1), spread((n,), F32) if biased else None
    result = matmul(a, b, bias, schedule=schedule, chip=get_chip(cores=cores), out_dtype=F32)
    oracle.assert_same(result, spec.matmul(a, b, bias, schedule, cores, group=16))


@pytest.mark.parametrize("schedule", [Slices(40), *(kind(tile=(2, 2, 32)) for kind in (Shuffled, StreamK))])
def test_schedules_with_batches_and_the_output_cast(schedule):
    a, b = spread((2, 5, 100)), spread((100, 3))
    expected = [oracle.rounded(spec.matmul(each, b, None, schedule, 4, group=16), BF16) for each in a]
    oracle.assert_same(matmul(a, b, schedule=schedule, chip=get_chip(cores=4)), expected)


def test_the_order_of_k_tiles_decides_a_cancelling_sum():
    a = np.zeros((2, 768))
    a[:, ::256] = 2.0**24, 1, -(2.0**24)
    a, b = cast(a, BF16), cast(np.ones((768, 1)), BF16)
    assert matmul(a, b).tolist() == [[0], [0]]
    assert matmul(a, b, schedule=Shuffled(tile=(1, 1, 256))).tolist() == [[0], [1]]
    assert matmul(a, b, schedule=Shuffled(first_task=1)).tolist() == [[1], [1]]


def test_the_core_count_comes_from_the_chip():
    a, b = spread((640, 4096)), spread((4096, 768))
    for chip, factor in (("Ascend910B1", 3), ("Ascend910B3", 4)):
        automatic = matmul(a, b, schedule="split_k", chip=chip, out_dtype=F32)[:2, :8]
        oracle.assert_same(automatic, matmul(a[:2], b[:, :8], schedule=SplitK(factor), out_dtype=F32))


def test_the_plan_says_where_the_device_splits_k():
    a, b = np.zeros((16, 27392), F16), np.zeros((27392, 16), F16)
    assert any("splits K" in note for note in addmm.plan(a[0, :16], a, b).notes)
    assert not matmul.plan(a, b, schedule=SplitK()).notes
    assert not matmul.plan(a[:, :512], b[:512]).notes


def _times(factor, x):
    return factor * x if not (factor and x and np.isfinite(x)) else Fraction(factor) * Fraction(x)


def expected_addmm(c, a, b, beta, alpha, math_type, chip, out):
    """The table of aclnnAddmm, row by row."""
    same16 = a.dtype == b.dtype and a.itemsize == 2
    compute = a.dtype.name if same16 else F16 if math_type == 2 else F32
    hf32, own = compute == F32 and math_type in (1, 3), c.dtype.name
    written = F32 if same16 and out == F32 else compute
    bits = {"910b": 11, "950": 10}[chip]
    left, right = (oracle.rounded(x, compute, *(("away", False, bits) if hf32 else ())) for x in (a, b))
    group = 16 if compute != F32 else 8 if hf32 else {"910b": 4, "950": 1}[chip]
    full = np.broadcast_to(oracle.values(c), (len(a), b.shape[1]))

    def each(formula, *arrays):
        return oracle.rounded(np.vectorize(formula, [float])(*arrays), out)

    if not len(b) or alpha == 0:
        return each(lambda c: oracle.round_to(_times(beta, c), own), full)
    is_row = c.shape in ((b.shape[1],), (1, b.shape[1]))
    barred = (chip == "910b" and same16 and out == F32) or (a.dtype.name, own) == (BF16, F16)
    if alpha == beta == 1 and is_row and not barred:
        return each(lambda total: oracle.round_to(total, written), oracle.matmul(left, right, c, group=group))
    if same16 and (out == F32 or math_type == 4):
        own = written = F32
    if same16 and beta and chip == "910b" and math_type in (0, 3):
        written = F32
    product = oracle.rounded(oracle.matmul(left, right, group=group), written)
    if beta == 0:
        return each(lambda t: oracle.round_to(_times(alpha, t), written), product)
    working = own if own == written else F32

    def last_row(c, t):
        s, term = oracle.round_to(_times(beta, c), own), _times(alpha, t)
        term = oracle.round_to(term, working) if chip == "910b" else term
        ordinary = s and term and np.isfinite([s, float(term)]).all()
        return oracle.round_to(
            Fraction(s) + Fraction(term) if ordinary else term if s == 0 != term else s + term, working
        )

    return each(last_row, full, product)


FACTORS = st.sampled_from((1, 1, 1, 0, -2, float(np.float32(0.3))))


@pytest.mark.parametrize("chip", ["910b", "950"])
@given(
    st.sampled_from([(F16,) * 3, (BF16,) * 3, (F32,) * 3, (F32, F16, F16), (F16, BF16, BF16), (BF16, F16, BF16)]),
    st.sampled_from([(3,), (1, 3), (4, 1), (4, 3), (1,)]),
    st.sampled_from((0, 2, 35, 35, 35)),
    FACTORS, FACTORS, st.integers(0, 4), st.sampled_from((None, None, F32)),
)  # fmt: skip
def test_addmm(chip, dtypes, c_shape, k, beta, alpha, math_type, out):
    c, a, b = (spread(shape, dtype, binades=2) for shape, dtype in zip((c_shape, (4, k), (k, 3)), dtypes, strict=True))
    result = addmm(c, a, b, beta=beta, alpha=alpha, cube_math_type=math_type, chip=chip, out_dtype=out)
    out = out or (dtypes[1] if dtypes[1] == dtypes[2] else F32)
    assert result.dtype.name == out
    oracle.assert_same(result, expected_addmm(c, a, b, beta, alpha, math_type, chip, out))


@pytest.mark.parametrize(
    ("chip", "math_type", "c_shape", "out", "expected"),
    [
        ("910b", 0, (1,), F16, 1),  # a bias
        ("950", 1, (1, 1), F16, 1),
        ("910b", 0, (2, 1), F16, 1),  # the product stays float32
        ("910b", 3, (2, 1), F16, 1),
        ("910b", 1, (2, 1), F16, 0),  # 2049 is rounded to float16 first
        ("950", 0, (2, 1), F16, 0),
        ("950", 4, (2, 1), F16, 1),
        ("950", 0, (2, 1), F32, 1),
    ],
)
def test_where_addmm_rounds_the_product(chip, math_type, c_shape, out, expected):
    a, b, c = np.array([[2048, 1]] * 2, F16), np.ones((2, 1), F16), np.full(c_shape, -2048, F16)
    assert addmm(c, a, b, chip=chip, cube_math_type=math_type, out_dtype=out).tolist() == [[expected]] * 2


def test_addmm_fuses_on_the_950_only():
    one, third = np.ones((2, 2), F32), np.float32(1 / 3)
    results = [addmm(-one, 1.5 * one, one, alpha=third, chip=chip)[0, 0] for chip in ("910b", "950")]
    assert results == [0, 3 * float(third) - 1]


def test_addmm_factors_near_0_and_1():
    a, nan = np.ones((2, 2), F16), np.full(2, np.nan, F16)
    assert addmm(nan, a, a, beta=2.0**-23).tolist() == [[2, 2]] * 2
    assert np.isnan(addmm(nan, a, a, beta=2.0**-22)).all()
    assert addmm(a, a * nan, a, alpha=1e-8, beta=3).tolist() == [[3, 3]] * 2
    assert "as a bias" in addmm.plan(nan, a, a, alpha=1 + 2.0**-23).notes[0]
    assert addmm.reference(nan, a, a, beta=0, alpha=0.1).tolist() == [[0.2, 0.2]] * 2


@given(st.data(), st.sampled_from((F16, F32, "float64")), st.sampled_from([(3,), (4, 3)]), FACTORS, FACTORS)
def test_addmm_is_near_its_reference(data, dtype, c_shape, beta, alpha):
    ordinary = {"kinds": ("normal",), "boundaries": False, "specials": False}
    c, a, b = (data.draw(strategies.arrays(dtype, shape, **ordinary)) for shape in (c_shape, (4, 20), (20, 3)))
    options = {"beta": beta, "alpha": alpha, "schedule": Slices(16)}
    wide = [x.astype(np.float64) for x in (c, a, b)]
    exact, size = beta * wide[0] + alpha * (wide[1] @ wide[2]), 2 * (abs(wide[0]) + abs(wide[1]) @ abs(wide[2]))
    assert (abs(addmm.reference(c, a, b, **options) - exact) <= 1e-14 * size).all()
    assert (abs(addmm(c, a, b, **options) - exact) <= (2**-10 if dtype == F16 else 2**-21) * size).all()


ENDS = st.lists(st.integers(0, 9), min_size=1, max_size=12).map(sorted)


def advanced(schedule, m, n):
    if isinstance(schedule, Plain | Slices):
        return schedule
    tiles = spec.tasks("row", len(range(0, m, schedule.tile[0])), len(range(0, n, schedule.tile[1])))
    return replace(schedule, first_task=schedule.first_task + len(tiles))


@given(ENDS, spec.schedules(), st.booleans())
def test_groups_of_m(ends, schedule, biased):
    a, b, bias = spread((9, 70)), spread((len(ends), 70, 4)), spread((len(ends), 4), F32) if biased else None
    result = grouped_matmul(a, b, ends, bias, schedule=schedule, chip=get_chip(cores=5), out_dtype=F32)
    expected, exact = np.zeros((2, 9, 4))
    for index, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)):
        own = bias[index] if biased else None
        expected[start:stop] = spec.matmul(a[start:stop], b[index], own, schedule, 5, group=16)
        exact[start:stop] = oracle.values(a[start:stop]) @ oracle.values(b[index]) + (own if biased else 0)
        schedule = advanced(schedule, stop - start, 4)
    oracle.assert_same(result, expected)
    np.testing.assert_allclose(grouped_matmul.reference(a, b, ends, bias), exact, atol=1e-9)


@given(ENDS, spec.schedules(), st.booleans())
def test_groups_of_k(ends, schedule, count_empty):
    a, b, ends = spread((3, 200)), spread((200, 4)), [21 * end for end in ends]
    options = {"schedule": schedule, "count_empty_groups": count_empty, "chip": get_chip(cores=5), "out_dtype": F32}
    result = grouped_matmul(a, b, ends, axis="k", **options)
    for start, stop, actual in zip([0, *ends], ends, result, strict=False):
        oracle.assert_same(actual, spec.matmul(a[:, start:stop], b[start:stop], None, schedule, 5, group=16))
        schedule = advanced(schedule, 3, 4) if start < stop or count_empty else schedule


def test_a_group_of_one_k_stays_on_the_cube():
    a, b = np.array([[1 + 2.0**-20, -0.0]], F32), np.ones((2, 1), F32)
    oracle.assert_same(grouped_matmul(a, b, [1, 2], axis="k", cube_math_type=3), [[[1.0]], [[0.0]]])


def test_integer_groups():
    random = np.random.default_rng(0)
    a, b = random.integers(-128, 128, (40, 50), np.int8), random.integers(-128, 128, (40, 50, 6), np.int8)
    by_row = grouped_matmul(a, b, np.arange(1, 41))
    assert by_row.dtype == np.int32
    assert np.array_equal(by_row, np.einsum("gk,gkn->gn", a.astype(int), b.astype(int)))
    by_k = grouped_matmul(a, b[0], [1, 1, 50], axis="k")
    assert np.array_equal(by_k, [oracle.integer_matmul(a[:, s], b[0, s]) for s in np.s_[:1, :0, 1:]])


@pytest.mark.parametrize("dtype", ["e4m3", "e2m1"])
def test_mx_groups(dtype):
    a = cubesim.mx_quantize(spread((5, 200)), dtype)
    b = cubesim.mx_quantize(spread((2, 200, 4)), dtype, axis=1)
    left, right = a.dequantize(), b.dequantize()
    model = {"group": 32 if dtype == "e4m3" else 64, "step": oracle.aligned}
    rows = [oracle.matmul(left[:2], right[0], **model), oracle.matmul(left[2:], right[1], **model)]
    oracle.assert_same(grouped_matmul(a, b, [2, 5]), np.vstack(rows))
    depths = [oracle.matmul(left[:, s], right[0, s], **model) for s in np.s_[:64, :0, 64:, :0]]
    oracle.assert_same(grouped_matmul(a, b[0], [64, 64, 200, 200], axis="k"), depths)
    with pytest.raises(CubeSimError, match="group 1 starts at K = 40"):
        grouped_matmul(a, b[0], [40, 200], axis="k")


def ones(*shape, dtype=F16):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: addmm(ones(3), ones(2, 2), ones(2, 2)), r"c has shape \(3,\)"),
        (lambda: addmm(ones(2), ones(1, 2, 2), ones(2, 2)), "must be matrices"),
        (lambda: addmm(ones(2, dtype="int8"), ones(2, 2), ones(2, 2)), "c is int8"),
        (lambda: addmm(ones(2), ones(2, 2), ones(2, 2), alpha=[1, 2]), "alpha must be one real number"),
        (lambda: grouped_matmul(ones(4, 2), ones(2, 2, 2), [3, 1]), "cumulative"),
        (lambda: grouped_matmul(ones(4, 2), ones(2, 2, 2), [3, 5]), "m = 4"),
        (lambda: grouped_matmul(ones(4, 2), ones(2, 2, 2), [4]), "1 groups, but b has 2"),
        (lambda: grouped_matmul(ones(4, 2), ones(2, 2, 2), [1.0, 2.0]), "integers"),
        (lambda: grouped_matmul(ones(4, 2), ones(2, 3, 2), [1, 2]), "K = 2"),
        (lambda: grouped_matmul(ones(4, 2), ones(3, 2), [1, 2], axis="k"), "K = 2"),
        (lambda: grouped_matmul(ones(4, 2), ones(2, 2), [1, 2]), r"\[groups, k, n\]"),
        (lambda: grouped_matmul(ones(4, 2), ones(2, 2), [1, 2], axis="n"), "axis"),
        (lambda: grouped_matmul(ones(4, 2), ones(2, 2, 2), [1, 2], ones(2)), "bias"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(CubeSimError, match=message):
        call()
