"""The cube engine, through `mmad`: every model on every kind of data, and every route through the loop nest."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cubesim
from cubesim import Aligned, Fused, TwoStep, cast, get_chip, mmad
from cubesim.engine.arithmetic import Arithmetic, Recipe
from cubesim.engine.dense import prepare
from cubesim.formats.catalog import get_format
from cubesim.testing import strategies
from cubesim.testing.samples import sample
from tests.oracles import exact as oracle

pytestmark = pytest.mark.bits

LARGEST = float(np.finfo(np.float32).max)
MODELS = {
    "fp16": ("fp16", None, {"group": 16}),
    "bf16": ("bf16", None, {"group": 16}),
    "fp32 chain": ("fp32", None, {"group": 1}),
    "fp32 in fours": ("fp32", Fused(4), {"group": 4}),
    "odd group": ("bf16", Fused(3), {"group": 3}),
    "exact": ("bf16", "exact", {"group": None}),
    "truncating": ("fp32", Fused(4, "truncate"), {"group": 4, "step": partial(oracle.fused, mode="truncate")}),
    "rounding down": ("bf16", Fused(4, "floor"), {"group": 4, "step": partial(oracle.fused, mode="floor")}),
    "two step": ("bf16", TwoStep(8), {"group": 8, "step": oracle.two_step}),
    "aligned": ("bf16", Aligned(16), {"group": 16, "step": oracle.aligned}),
    "aligned down": ("e5m2", Aligned(32, "floor"), {"group": 32, "step": partial(oracle.aligned, mode="floor")}),
    "e4m3": ("e4m3", None, {"group": 32, "step": oracle.aligned}),
    "hifloat8": ("hifloat8", None, {"group": 32, "step": oracle.aligned}),
}


def row_and_column(products, k_length=16, dtype="bf16"):
    """Operands whose products at these K are these pairs multiplied."""
    a, b = np.zeros((1, k_length)), np.zeros((k_length, 1))
    for k, (left, right) in products.items():
        a[0, k], b[k, 0] = left, right
    return cast(a, dtype), cast(b, dtype)


def assert_everywhere(row, column, c, expected, **options):
    """The same sum alone, and scattered over several register blocks among columns of zeros."""
    oracle.assert_same(mmad(row, column, np.float32(c), **options), [[expected]])
    b, columns = np.zeros((len(column), 70), column.dtype), [1, 19, 38, 63, 69]
    b[:, columns] = column
    oracle.assert_same(mmad(row.repeat(7, 0), b, np.float32(c), **options)[:, columns], np.full((7, 5), expected))


@pytest.mark.parametrize(
    ("products", "c", "expected"),
    [
        ({0: (-(2.0**24), 1), 63: (0.5, 1)}, 2.0**24, 0.5),
        ({0: (2.0**100, 1), 1: (1, 1), 2: (-(2.0**100), 1)}, 0, 1),
        ({0: (2.0**100, 1), 1: (-(2.0**100), 1)}, 1, 1),
        ({0: (2.0**-24, 1), 1: (2.0**-39, 2.0**-39)}, 1, 1 + 2.0**-23),
        ({0: (2.0**-24, 3), 1: (-(2.0**-39), 2.0**-39)}, 1, 1 + 2.0**-23),
        ({0: (2.0**64, 2.0**64)}, -(2.0**127), np.inf),
        ({0: (2.0**64, 2.0**64), 1: (2.0**64, -(2.0**64))}, 0, np.nan),
        ({0: (2.0**127, 1), 1: (2.0**127, 1), 2: (2.0**127, -1)}, 0, 2.0**127),
        ({0: (2.0**127, 1), 1: (2.0**127, 1), 16: (2.0**127, -1)}, 0, np.inf),
        ({0: (2.0**-75, 2.0**-75), 16: (2.0**-75, 2.0**-75)}, 0, 0.0),
        ({0: (2.0**-75, 2.0**-75), 1: (2.0**-75, 2.0**-75)}, 0, 2.0**-149),
        ({63: (-(2.0**-80), 2.0**-80)}, 0, -0.0),
        ({0: (-(2.0**-80), 2.0**-80)}, 0, 0.0),
        ({0: (np.inf, 0)}, 0, np.nan),
        ({0: (2.0**30, 2.0**100), 1: (2.0**30, -(2.0**100))}, 0, np.nan),
        ({0: (2.0**100, 2.0**30), 1: (2.0**100, -(2.0**30))}, 0, np.nan),
        ({61: (2.0**-50, 2.0**-50), 62: (-(2.0**-85), 2.0**-85), 63: (-(2.0**-50), 2.0**-50)}, 0, -0.0),
        ({0: (2.0**103, 1), 1: (-1, 1), 16: (-np.inf, 1)}, LARGEST, -np.inf),
    ],
)
def test_worked_bf16_sums(products, c, expected):
    assert_everywhere(*row_and_column(products, 64), c, expected)
    if 63 not in products:  # a later group of zeros would clear the sign of zero
        assert_everywhere(*row_and_column(products, 600), c, expected)


TINY, NEXT = 2.0**-60, 1 + 2.0**-23


@pytest.mark.parametrize(
    ("options", "dtype", "products", "c", "expected"),
    [
        # The first step leaves -2^-166, which float32 cannot hold.
        (
            {"accumulation": Fused(4, "truncate")},
            "fp32",
            {0: (-NEXT * TINY, NEXT * TINY), 1: ((1 + 2.0**-22) * TINY, TINY), 4: (TINY, TINY)},
            0,
            TINY**2,
        ),
        ({"accumulation": Fused(4, "floor")}, "bf16", {0: (-(2.0**-30), 1)}, -1, -NEXT),
        ({"accumulation": Fused(16, flush_results=True)}, "bf16", {}, 2.0**-127, 0),
        # The group's own sum overflows, and only the step saturates.
        ({"accumulation": TwoStep(8), "saturate": True}, "bf16", {0: (2.0**127, 1), 1: (2.0**127, 1)}, -1e38, LARGEST),
        # Sums rounded up and down both give 1 + 2^-23, although the exact one lies between them.
        (
            {"accumulation": Aligned(16, "even")},
            "bf16",
            {0: (2.0**28, 1), 1: (1, 1), 2: (-(2.0**-40), 1), 3: (-(2.0**28), 1)},
            1.375 * 2.0**-23,
            1 + 2.0**-22,
        ),
    ],
)
def test_worked_sums_of_other_models(options, dtype, products, c, expected):
    assert_everywhere(*row_and_column(products, 16, dtype), c, expected, chip=get_chip(**options))


def test_float64_operands_round_to_nearest_in_every_row():
    a = np.random.default_rng(0).standard_normal((20, 300))
    oracle.assert_same(mmad(a, a.T), mmad(cast(a, "fp32"), cast(a.T, "fp32")))


def test_integers_that_start_high_saturate_in_time():
    a = np.full((1, 70_000), -128, np.int8)
    assert mmad(a, a.T, np.int32(2**30 - 1)).item() == 2**31 - 1


@pytest.mark.parametrize("piece_work", [1 << 29, 1 << 10])
def test_a_tiny_accumulator_survives_every_k_block(piece_work, monkeypatch):
    monkeypatch.setattr(cubesim.engine.product, "_PIECE_WORK", piece_work)
    zeros = cubesim.MXArray(cast(np.zeros((1, 2560)), "e2m1"), np.full((1, 40, 2), 127, np.uint8))
    assert cubesim.mx_matmul(zeros, zeros.mT, np.float32([2.0**-140])).item() == 2.0**-140


def test_fp4_sums_that_float32_cannot_hold():
    elements = np.zeros((2, 64))
    elements[:, 0], elements[:, 32] = 1, (1, -1)
    x = cubesim.MXArray(cast(elements, "e2m1"), np.uint8([[[127, 112]]] * 2))  # 1 and 2^-15
    assert cubesim.mx_matmul(x, x.mT).tolist() == [[1, 1 - 2.0**-24], [1 - 2.0**-24, 1]]


def test_window_models_keep_each_operands_format_when_the_product_is_transposed():
    a = cast(np.random.default_rng(0).integers(-3, 4, (20, 32)) * 2.0**-9, "e4m3")  # all subnormal
    b = sample("normal", get_format("e5m2"), (32, 20), 1)
    chip = get_chip("950", accumulation=cubesim.Window(32, 4))
    oracle.assert_same(mmad(a, b[:, :1], chip=chip), mmad(a, b, chip=chip)[:, :1])


@pytest.mark.parametrize("name", MODELS)
@given(data=st.data(), k_length=strategies.extents(70))
def test_each_model_gives_the_oracles_bits(name, data, k_length):
    dtype, accumulation, rule = MODELS[name]
    saturate = name in ("bf16", "fp32 chain", "aligned") and data.draw(st.booleans())
    a, b = data.draw(strategies.arrays(dtype, (3, k_length))), data.draw(strategies.arrays(dtype, (k_length, 5)))
    c = data.draw(st.none() | strategies.arrays("fp32", (3, 5)))
    result = mmad(a, b, c, chip=get_chip("950", accumulation=accumulation, saturate=saturate))
    oracle.assert_same(result, oracle.matmul(a, b, 0.0 if c is None else c, saturate=saturate, **rule))


@pytest.mark.parametrize("name", ["bf16", "fp32 in fours", "exact", "aligned", "truncating", "two step"])
@given(seed=st.integers(0, 1 << 16))
def test_cancellation_and_ties_hidden_below_float64(name, seed):
    """Sums of a few powers of two, in range for the quick kernels, land on ties that a far smaller term decides."""
    dtype, accumulation, rule = MODELS[name]
    random = np.random.default_rng(seed)
    a = random.choice([0, 0, 0, 1, -1], (3, 32)) * 2.0 ** random.choice([40, 16, 0, -24, -39], (3, 32))
    b = random.choice([1, -1], (32, 5)) * 2.0 ** random.choice([0, 0, 0, 0, -38], (32, 5))
    a, b = cast(a, dtype), cast(b, dtype)
    oracle.assert_same(mmad(a, b, chip=get_chip(accumulation=accumulation)), oracle.matmul(a, b, **rule))


@pytest.mark.parametrize("chip", ["910b", "950"])
def test_an_exact_zero_sum_is_positive(chip):
    a, b = np.full((2, 8), -0.0, np.float32), np.ones((8, 3), np.float32)
    oracle.assert_same(mmad(a, b, np.float32(-0.0), chip=chip), np.zeros((2, 3)))


def test_saturation_acts_after_each_step():
    chip = get_chip(saturate=True)
    a, b = row_and_column({0: (np.inf, 1), 16: (-(2.0**127), 1)}, 32)
    assert mmad(a, b, chip=chip).item() == LARGEST - 2.0**127
    a, b = row_and_column({0: (np.nan, 1), 16: (3, 1)}, 32)
    assert mmad(a, b, chip=chip).item() == 3


@pytest.mark.parametrize("copies", [(1, 1), (4, 32)])  # whole register blocks write straight to the output
@pytest.mark.parametrize("k_length", [2, 600])
def test_nan_has_the_same_bits_however_it_arose(copies, k_length):
    a = np.tile(np.float16([[np.inf, -np.inf], [-np.nan, 1], [np.inf, 0]]), (copies[0], 1))
    b = np.tile(np.float16([[1, 0], [1, 1]]), copies[1])
    a, b = np.pad(a, ((0, 0), (0, k_length - 2))), np.pad(b, ((0, k_length - 2), (0, 0)))
    result = mmad(a, b)
    assert set(result[np.isnan(result)].view(np.uint32).tolist()) == {0x7FC00000}


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4])
@given(data=st.data(), m=strategies.extents(14), n=strategies.extents(70), k=strategies.extents(200))
def test_integers_saturate_after_each_group(dtype, data, m, n, k):
    a, b = data.draw(strategies.arrays(dtype, (m, k))), data.draw(strategies.arrays(dtype, (k, n)))
    c = np.array(data.draw(st.lists(st.sampled_from([0, 5, 2**31 - 40, 40 - 2**31]), min_size=n, max_size=n)), np.int32)
    assert np.array_equal(mmad(a, b, c), oracle.integer_matmul(a, b, c, group=32 if dtype is np.int8 else 64))


def test_a_long_integer_sum_saturates_and_comes_back():
    a, b = np.full((2, 140_000), -128, np.int8), np.full((140_000, 2), -128, np.int8)
    b[-32:, 1] = 1
    assert mmad(a, b).tolist() == [[2**31 - 1, 2**31 - 1 - 32 * 128]] * 2


def _layouts(x):
    """The same values behind different strides."""
    padded = np.zeros((x.shape[0] * 3, x.shape[1] * 2), x.dtype)
    padded[::3, ::2] = x
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    unaligned[...] = x
    return [x, np.asfortranarray(x), padded[::3, ::2], x[::-1, ::-1].copy()[::-1, ::-1], unaligned]


@pytest.mark.parametrize("dtype", ["fp16", "fp32", "int8", "float64"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (1, 530, 300), (70, 3, 1100), (1063, 33, 17), (53, 601, 531)])
def test_small_integers_are_exact_at_any_shape_and_strides(dtype, m, n, k):
    a, b = (sample("integers", get_format(dtype), shape, seed) for seed, shape in enumerate([(m, k), (k, n)]))
    c = sample("integers", get_format("int32" if dtype == "int8" else "fp32"), (m, n), 2)
    expected = a.astype(np.float64) @ b.astype(np.float64) + c
    for layout in zip(_layouts(a), _layouts(b), _layouts(c), strict=True):
        assert np.array_equal(mmad(*layout), expected)


@pytest.mark.parametrize("name", ["fp16", "fp32 chain", "fp32 in fours", "odd group", "exact", "e4m3"])
def test_no_block_size_or_thread_count_changes_a_bit(name, monkeypatch):
    dtype, accumulation, rule = MODELS[name]
    chip = get_chip("950", accumulation=accumulation)
    a, b = sample("normal", get_format(dtype), (101, 777), 0), sample("normal", get_format(dtype), (777, 293), 1)
    results = set()
    for threads in ("1", "2", "7"):
        monkeypatch.setenv("CUBESIM_NUM_THREADS", threads)
        results.add((result := mmad(a, b, chip=chip)).tobytes())
    assert len(results) == 1
    rows, columns = [0, 50, 100], [0, 160, 292]
    oracle.assert_same(result[np.ix_(rows, columns)], oracle.matmul(a[rows], b[:, columns], **rule))


@pytest.mark.parametrize(("m", "n", "k"), [(512, 576, 576), (1, 4096, 4096), (64, 3136, 576)])
def test_a_middling_product_keeps_most_of_64_threads_busy(m, n, k):
    a, b = np.empty((m, k), np.float16), np.empty((n, k), np.float16).T
    product = prepare(Recipe(Arithmetic(Fused(16))), a, b, None, np.empty((m, n), np.float32))
    assert product._prepared(64).grid.tasks >= 56


def test_one_extreme_value_leaves_its_neighbours_exact():
    a, b = sample("normal", get_format("bf16"), (20, 600), 0), sample("normal", get_format("bf16"), (600, 70), 1)
    clean = mmad(a, b)
    a[7, 300], b[10, 40] = np.nan, 2.0**100
    result = mmad(a, b)
    assert np.isnan(result[7]).all()
    oracle.assert_same(np.delete(np.delete(result, 7, 0), 40, 1), np.delete(np.delete(clean, 7, 0), 40, 1))


def test_a_task_resumed_across_calls_keeps_its_accumulators(monkeypatch):
    a, b = sample("normal", get_format("fp16"), (40, 3000), 0), sample("normal", get_format("fp16"), (3000, 50), 1)
    whole = mmad(a, b)
    monkeypatch.setattr(cubesim.engine.product, "_PIECE_WORK", 1 << 18)
    oracle.assert_same(mmad(a, b), whole)


@pytest.mark.parametrize("threads", ["1", "3"])
def test_flush_to_zero_set_by_another_library_changes_nothing(threads, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("CUBESIM_NUM_THREADS", threads)
    a, b = sample("subnormal", get_format("fp32"), (200, 200), 0), sample("normal", get_format("fp32"), (200, 200), 1)
    expected = {chip: mmad(a, b, chip=chip) for chip in ("910b", "950")}
    oracle.assert_same(expected["910b"][:2, :2], oracle.matmul(a[:2], b[:, :2], group=4))
    torch.set_flush_denormal(True)
    try:
        results = {chip: mmad(a, b, chip=chip).tobytes() for chip in expected}
        still_flushing = np.float32(2.0**-126) * np.float32(0.5) == 0
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing
    assert results == {chip: result.tobytes() for chip, result in expected.items()}
