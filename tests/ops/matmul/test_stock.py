"""The stock operators' K tiling, the linear layer, the batched forms of addmm, and lists of counts."""

import numpy as np
import pytest
from hypothesis import given, settings

from cubesim import (
    CubeSimError,
    addbmm,
    baddbmm,
    cast,
    get_chip,
    grouped_matmul,
    linear,
    matmul,
    mmad,
    mx_matmul,
    mx_quantize,
)
from cubesim.ops.matmul.tiling import _LastRound
from cubesim.schedules import SlicesOverCores
from cubesim.testing.matmul_strategies import addmm_problems, grouped_problems, linear_problems
from tests.ops.matmul.test_schedules import BF16, F16, F32, spread
from tests.oracles import exact as oracle

pytestmark = pytest.mark.bits

few = settings(max_examples=settings().max_examples // 4)


def summed(row, column, parts, start=0.0, group=16):
    """A (low, high) part of K has an accumulator of its own, and a list of parts is added up in float32."""
    if isinstance(parts, tuple):
        return oracle.dot(*(oracle.values(x[slice(*parts)]).tolist() for x in (row, column)), start, group=group)
    total = summed(row, column, parts[0], start, group)
    for part in parts[1:]:
        total = oracle.fused(total, [summed(row, column, part, 0.0, group)])
    return total


def cut(k, length, start=0):
    return [(low, min(low + length, k)) for low in range(start, k, length)]


def repeated(m, k, n, dtype):
    """Operands whose outputs all have the same terms, and take no memory."""
    row, column = spread((k,), dtype), spread((k,), dtype, seed=1)
    return np.broadcast_to(row, (m, k)), np.broadcast_to(column[:, None], (k, n))


@pytest.mark.parametrize(
    ("chip", "dtype", "m", "k", "n", "parts"),
    [
        ("950", BF16, 2, 4096, 4096, cut(4096, 2048)),
        ("950", BF16, 2, 4096, 1024, cut(4096, 512)),
        ("950", BF16, 2, 4096, 4864, cut(4096, 4096)),
        ("950", BF16, 2, 3840, 16, cut(3840, 3840)),
        ("950", BF16, 2, 3841, 16, cut(3841, 121)),
        ("Ascend950PR_9599", BF16, 2, 4352, 16, cut(4352, 4352)),
        ("Ascend950PR_9579", BF16, 2, 4000, 2560, cut(4000, 2000)),  # ten tiles count as 14
        ("950", F32, 33, 3500, 257, [(0, 1024), (1024, 2048), (2048, 3500)]),
        ("950", F32, 2, 2048, 8200, cut(2048, 2048)),  # A stays in L1
        (get_chip("950", cores=2), F32, 2, 4200, 2, [[(0, 1024), (1024, 2100)], [(2100, 3124), (3124, 4200)]]),
        (get_chip(cores=4), BF16, 2, 2200, 2, [cut(768, 384), cut(1536, 384, 768), (1536, 1920), (1920, 2200)]),
        (get_chip(cores=4), BF16, 2, 1535, 2, cut(1535, 1535)),
    ],
)
def test_the_stock_tiling_splits_k(chip, dtype, m, k, n, parts):
    (a, b), bias = repeated(m, k, n, dtype), np.full(n, 3, F32)
    expected = summed(a[0], b[:, 0], parts, 3.0, group=1 if dtype == F32 else 16)
    assert (matmul(a, b, bias, chip=chip, out_dtype=F32) == expected).all()
    assert (
        matmul(a, b, bias, chip=chip, out_dtype=F32, schedule="plain") == mmad(a[:1], b[:, :1], 3.0, chip=chip)
    ).all()


def test_only_the_last_rounds_tiles_are_split():
    # 9 x 2 tiles on 4 cores leave two over. The last band has five rows, and runs from right to left.
    planned = _LastRound(2048, False).regions(2304, 512, 4096, 4)
    assert [(each.rows, each.columns) for each in planned if len(each.partials) == 2] == [
        (slice(1792, 2304), slice(0, 256))
    ]
    a, b = repeated(768, 4096, 256, BF16)
    result = matmul(a.reshape(3, 256, -1), b, chip=get_chip("950", cores=2), out_dtype=F32)
    whole, halves = (summed(a[0], b[:, 0], cut(4096, length)) for length in (4096, 2048))
    assert whole != halves and (result[:2] == whole).all() and (result[2] == halves).all()


def test_a_batch_shares_the_cores():
    a, b = (np.stack([x, x]) for x in repeated(2, 4096, 2, BF16))
    assert (matmul(a, b, chip="950", out_dtype=F32) == summed(a[0, 0], b[0, :, 0], cut(4096, 256))).all()


def test_an_exact_adder_is_not_tiled():
    a, b = repeated(1, 8192, 1, BF16)
    result = matmul(a, b, chip=get_chip("950", accumulation="exact"), out_dtype=F32)
    assert result == summed(a[0], b[:, 0], (0, 8192), group=None)


def test_the_910b_says_where_a_closed_selector_decides():
    a, b = repeated(16, 9216, 16, F16)
    (note,) = matmul.plan(a, b).notes
    assert "closed library" in note and "SlicesOverCores(length=384)" in note
    oracle.assert_same(matmul(a, b), matmul(a, b, schedule="plain"))
    oracle.assert_same(matmul(a, b, out_dtype=F32), matmul(a, b, out_dtype=F32, schedule=SlicesOverCores()))
    # MatMulV3 does not split a linear layer of this shape, nor anything short.
    assert not linear.plan(a, b.T).notes and not matmul.plan(a[:, :4096], b[:4096]).notes
    oracle.assert_same(linear(a, b.T, out_dtype=F32), mmad(a, b))
    assert "does not model" in matmul.plan(*repeated(16, 9216, 10240, F16)).notes[0]
    wide = repeated(300, 2048, 3000, F32)
    assert any("shared among the cores" in claim.value for claim in matmul.plan(*wide, cube_math_type=4).claims)


@few
@given(linear_problems(max_extent=20, cube_math_types=0))
def test_linear(problem):
    (x, w, *bias), chip = problem.args, problem.kwargs["chip"]
    group = 16 if x.itemsize == 2 else {"910b": 4, "950": 1}[chip]
    sums = oracle.matmul(x.reshape(-1, x.shape[-1]), w.T, *map(oracle.values, bias), group=group)
    expected = oracle.rounded(sums, x.dtype.name).reshape(*x.shape[:-1], len(w))
    assert np.array_equal(oracle.values(problem.run()), expected, equal_nan=True)


@pytest.mark.parametrize("chip", ["910b", "950"])
@pytest.mark.parametrize("beta", [0, 1, 0.5])
def test_baddbmm_and_addbmm(chip, beta):
    c, a, b = (spread(shape, F16, binades=2) for shape in ((4,), (3, 2, 40), (3, 40, 4)))
    sums, start = np.array([oracle.matmul(*pair, group=16) for pair in zip(a, b, strict=True)]), beta * oracle.values(c)
    products = sums if chip == "910b" else oracle.rounded(sums, F16)
    expected = oracle.rounded(start + products / 4, F32 if chip == "910b" else F16)
    oracle.assert_same(baddbmm(c, a, b, beta=beta, alpha=0.25, chip=chip), oracle.rounded(expected, F16))
    total = oracle.rounded(oracle.rounded(sums, F16).sum(0), F16)
    oracle.assert_same(addbmm(c, a, b, beta=beta, alpha=0.25, chip=chip), oracle.rounded(start + total / 4, F16))


def test_the_910b_scales_attention_scores_before_they_overflow():
    q = np.full((1, 2, 128), 30, F16)
    scores = [
        baddbmm(np.zeros(2, F16), q, q.swapaxes(1, 2), beta=0, alpha=128**-0.5, chip=chip)[0, 0, 0]
        for chip in ("910b", "950")
    ]
    assert scores == [10184, np.inf]


@few
@given(addmm_problems(max_extent=40, kinds="normal", boundaries=False, cube_math_types=0))
def test_the_addmm_family_is_near_float64(problem):
    (c, a, b), alpha, beta = map(oracle.values, problem.args), problem.kwargs["alpha"], problem.kwargs["beta"]
    product, size = ((x @ y).sum(0) if problem.op is addbmm else x @ y for x, y in ((a, b), (abs(a), abs(b))))
    exact, size = beta * c + alpha * product, abs(beta * c) + abs(alpha) * size
    assert (abs(problem.op.reference(*problem.args, **problem.kwargs) - exact) <= 1e-14 * size).all()
    assert (abs(oracle.values(problem.run()) - exact) <= 2**-6 * size + 1e-7).all()


@few
@given(grouped_problems(quantised=False, max_extent=30))
def test_counts_and_ends_give_the_same(problem):
    (a, b, listed, *bias), counts = problem.args, problem.kwargs["counts"]
    other = np.cumsum(listed) if counts else np.diff(listed, prepend=0)
    oracle.assert_same(problem.run(), grouped_matmul(a, b, other, *bias, **problem.kwargs | {"counts": not counts}))


def test_a_list_that_looks_like_counts_must_say_which_it_is():
    a, b = np.ones((8, 2), F16), np.ones((2, 2, 1), F16)
    for listed in ([4, 4], [3, 5], [6, 2]):
        with pytest.raises(CubeSimError, match="counts=True"):
            grouped_matmul(a, b, listed)
    filled = [np.count_nonzero(grouped_matmul(a, b, [3, 5], counts=counts)) for counts in (True, False)]
    assert filled == [8, 5] and grouped_matmul(a, b, [0, 8]).all()
    with pytest.raises(CubeSimError, match="count 1 is 6"):
        grouped_matmul(a, b, [3, 6], counts=True)


@pytest.mark.parametrize("formats", [("e4m3", "e5m2"), ("e2m1", "e2m1"), ("e4m3", "e2m1")])
def test_mx_products_chain_through_an_accumulator(formats):
    a, b = mx_quantize(spread((3, 200)), formats[0]), mx_quantize(spread((200, 6)), formats[1], axis=0)
    first = mmad(a[:, :128], b[:128], chip="950")
    oracle.assert_same(mmad(a[:, 128:], b[128:], first, chip="950"), mx_matmul(a, b))
    oracle.assert_same(mx_matmul(a[:, 128:], b[128:], first, out_dtype=BF16), cast(mx_matmul(a, b), BF16))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: linear(x, x.T), r"w \[n, k\]"),
        (lambda x: linear(x, x, x[0]), "one value per row of w"),
        (lambda x: baddbmm(0, x, x.T), "c is int64"),
        (lambda x: baddbmm(0.0, x, x.T), "batches of matrices"),
        (lambda x: addbmm(0.0, x[None], np.stack([x.T] * 2)), "equally many"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(CubeSimError, match=words):
        call(np.ones((2, 3), F16))
