import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cubesim import CubeSimError, attention, cast, get_chip, vector
from cubesim.ops.attention import online_softmax
from tests.ops.attention.data import lists, normal, paged
from tests.oracles import attention as model
from tests.oracles import exact as oracle
from tests.oracles.vector import DTYPES, generators

pytestmark = pytest.mark.bits

formats = st.sampled_from(["float16", "bfloat16", "float32"])
few = settings(max_examples=settings().max_examples // 3)
very_few = settings(max_examples=max(settings().max_examples // 20, 2))
KERNELS = [("910b", "flash"), ("910b", "infer"), ("950", "flash"), ("950", "catlass")]


def assert_row_follows(kernel, result, at, q, k, v, hidden, scale, **bias):
    """`at` is the row's index in the output and the statistics."""
    format = oracle.format_name(q)
    q, k, v = lists(q, k, v)
    expected = model.attention_row(kernel, format, model.scores(kernel, format, q, k, hidden, scale, **bias), v)
    for actual, wanted in zip(result, expected, strict=True):
        oracle.assert_same(np.atleast_1d(actual[at]), np.atleast_1d(wanted))


@pytest.mark.parametrize(
    ("chip", "name", "kernel"),
    [
        ("910b", "flash", model.FLASH_910B),
        ("910b", "infer", model.INFER_GENERAL),
        ("950", "flash", model.FLASH_950),
        ("950", "catlass", model.CATLASS),
        ("910b", "catlass", model.CATLASS.but(chip="910b")),
    ],
)
@settings(max_examples=settings().max_examples // 6)
@given(
    rng=generators,
    format=formats,
    keys=st.sampled_from([1, 64, 65, 128, 190]),
    block=st.sampled_from([7, 64, 100, 128]),
    hidden_share=st.sampled_from([0, 0.5, 1]),
    scale=st.floats(0.1, 9),
    scale_bias=st.sampled_from([None, False, True]),
)
def test_each_kernel_follows_its_steps(chip, name, kernel, rng, format, keys, block, hidden_share, scale, scale_bias):
    q, k, v, bias = normal(rng, (1, 1, 1, 18), (1, 1, keys, 18), (1, 1, keys, 3), (keys,), format=format)
    mask, bias = rng.random(keys) < hidden_share, None if scale_bias is None else bias
    options = {"mask": mask, "bias": bias, "scale": scale, "scale_bias": scale_bias, "statistics": "max_sum"}
    result = attention(q, k, v, **options, kernel=name, block=block, chip=chip)
    kernel = kernel.but(block=block, result="even" if (name, format) == ("infer", "bfloat16") else "away")
    added = {} if bias is None else {"bias": lists(bias)[0], "scale_bias": scale_bias}
    assert_row_follows(kernel, result, (0, 0, 0), q[0, 0, 0], k[0, 0], v[0, 0], mask, scale, **added)


@pytest.mark.parametrize(
    ("chip", "name", "heads", "queries", "keys", "kernel"),
    [
        ("910b", "flash", 1, 1, 500, model.FLASH_910B),
        ("910b", "flash", 1, 1, 1024, model.FLASH_910B),
        ("910b", "flash", 1, 8, 1024, model.FLASH_910B.but(total=model.sum_by_lanes_or_halves)),
        ("910b", "flash", 1, 8, 1030, model.FLASH_910B.but(block=640)),
        ("910b", "infer", 1, 1, 1100, model.INFER_GENERAL.but(block=8192)),
        ("910b", "infer", 1, 17, 600, model.INFER_GENERAL),
        ("950", "flash", 32, 1, 200, model.FLASH_950.but(total=model.sum_by_quarters)),
        ("950", "flash", 1, 1, 1100, model.FLASH_950.but(block=256)),
    ],
)
@very_few
@given(rng=generators)
def test_the_shape_chooses_blocks_and_sums(chip, name, heads, queries, keys, kernel, rng):
    q, k, v = normal(rng, (1, heads, queries, 2), (1, 1, keys, 2), (1, 1, keys, 1))
    result = attention(q, k, v, scale=0.3, kernel=name, statistics="max_sum", chip=chip)
    assert_row_follows(kernel, result, (0, 0, 0), q[0, 0, 0], k[0, 0], v[0, 0], [False] * keys, 0.3)


@very_few
@given(generators, st.sampled_from([256, 320, 700]))
def test_grouped_heads_in_tnd_take_the_tnd_kernel(rng, keys):
    q, k, v = normal(rng, (2, 2, 2), (keys, 1, 2), (keys, 1, 2))
    options = {"layout": "TND", "causal": "bottom_right", "kernel": "infer", "statistics": "max_sum", "chip": "910b"}
    result = attention(q, k, v, scale=0.3, **options)
    assert_row_follows(model.INFER_TND, result, (0, 1), q[0, 1], k[:, 0], v[:, 0], np.arange(keys) == keys - 1, 0.3)


@very_few
@given(generators, st.sampled_from([30, 300, 700]))
def test_the_high_performance_mode_is_wholly_float16(rng, keys):
    q, k, v = normal(rng, (1, 1, 2), (keys, 1, 2), (keys, 1, 2))
    options = {"layout": "TND", "high_performance": True, "kernel": "infer", "statistics": "max_sum", "chip": "910b"}
    kernel = model.INFER_TND.but(working="float16", total=model.sum_by_wide_lanes)
    result = attention(q, k, v, scale=0.3, **options)
    assert_row_follows(kernel, result, (0, 0), q[0, 0], k[:, 0], v[:, 0], [False] * keys, 0.3)


@pytest.mark.parametrize("format", ["float16", "bfloat16"])
def test_weights_round_ties_away(format):
    scores = -np.linspace(0, 17, 1 << 21, dtype=np.float32)
    weights = vector.exp(scores)
    ties = cast(weights, format, rounding="away") != cast(weights, format)
    assert ties.sum() > 5
    # Each query weighs a value of 0 by 1, and a value of 1 by a tie.
    bias, v = np.stack([0 * scores[ties], scores[ties]], -1), np.array([[[[0], [1]]]], DTYPES[format])
    result = attention(np.zeros((1, 1, len(bias), 1), v.dtype), v, v, bias=bias)
    rounded = oracle.rounded(oracle.values(weights[ties]), format, "away").astype(np.float32)
    oracle.assert_same(result[0, 0, :, 0], oracle.rounded(oracle.values(rounded / (1 + weights[ties])), format, "away"))


def test_a_tile_of_queries_visits_only_the_keys_that_it_sees():
    q, k, v = normal(np.random.default_rng(0), *[(1, 1, 400, 2)] * 3)
    v[0, 0, [77, 256]] = np.nan
    result = attention(q, k, v, causal=True, window=(50, None), scale=1, block=100, statistics="max_sum", chip="910b")
    key = np.arange(78, 256)  # from the first that query 128 sees to the last that query 255 sees
    kernel, hidden = model.FLASH_910B.but(block=100), (key < 150) | (key > 200)
    assert_row_follows(kernel, result, (0, 0, 200), q[0, 0, 200], k[0, 0, key], v[0, 0, key], hidden, 1)


@pytest.mark.parametrize("special", [1, np.inf, np.nan])
@pytest.mark.parametrize("visible", [slice(0, 5), slice(130, 140), slice(0, 0)])
def test_hidden_blocks_act_as_if_computed(visible, special):
    q, k, v = normal(np.random.default_rng(0), (1, 1, 1, 2), (1, 1, 400, 2), (1, 1, 400, 2))
    mask = np.ones(400, np.uint8)
    mask[visible], v[0, 0, 300, 0] = 0, special
    result = attention(q, k, v, mask=mask, statistics="max_sum")
    assert_row_follows(model.CATLASS, result, (0, 0, 0), q[0, 0, 0], k[0, 0], v[0, 0], mask, 2**-0.5)


@few
@given(generators, st.sampled_from([False, True, "bottom_right"]), st.sampled_from([1, 3, 150]), st.booleans())
def test_each_row_is_the_same_however_it_arrives(rng, causal, queries, with_mask):
    q, k, v = normal(rng, (2, queries, 6, 8), (2, 320, 2, 8), (2, 320, 2, 8))
    lengths, mask = rng.integers(1, 321, 2), rng.random((2, 1, queries, 320)) < 0.3 * with_mask
    options = {"mask": mask if with_mask else None, "causal": causal, "kv_lengths": lengths}
    result = attention(q, k, v, layout="BSND", **options)
    oracle.assert_same(attention(*(x.swapaxes(1, 2) for x in (q, k, v)), **options).swapaxes(1, 2), result)
    cache, table = paged(rng, np.stack([k, v], 2), 32)
    oracle.assert_same(
        attention(q, cache[:, :, 0], cache[:, :, 1], block_table=table, layout="BSND", **options), result
    )
    for b, i, h in rng.integers(0, q.shape[:3], (6, 3)):
        n = lengths[b]
        last = {False: n, True: i, "bottom_right": i + n - queries}[causal]
        hidden = mask[b, 0, i, :n] | (np.arange(n) > last)
        alone = attention(q[None, None, None, b, i, h], *(x[None, None, b, :n, h // 3] for x in (k, v)), mask=hidden)
        oracle.assert_same(alone[0, 0, 0], result[b, i, h])


def test_span_length_changes_no_bit(monkeypatch):
    q, k, v = normal(np.random.default_rng(0), (3, 4, 9, 16), (3, 2, 700, 16), (3, 2, 700, 16))
    expected = attention(q, k, v)
    monkeypatch.setattr(online_softmax, "SPAN_SCORES", 1)
    oracle.assert_same(attention(q, k, v), expected)


@few
@given(generators, st.sampled_from(KERNELS), st.sampled_from([{}, {"causal": "bottom_right"}, {"window": (9, 2)}]))
def test_layouts_agree_on_sequences_of_any_length(rng, kernel, options):
    q, k, v = normal(rng, (3, 20, 4, 8), (3, 160, 2, 8), (3, 160, 2, 4))
    q_lengths, kv_lengths = rng.integers(0, 21, 3), rng.integers(0, 161, 3)
    options = options | {"chip": kernel[0], "kernel": kernel[1], "block": 48, "zero_hidden_rows": True}
    options |= {"q_lengths": q_lengths, "kv_lengths": kv_lengths, "statistics": "lse"}
    out, lse = attention(q, k, v, layout="BSND", **options)
    merged = [x.reshape(*x.shape[:2], -1) for x in (q, k, v)]
    oracle.assert_same(attention(*merged, layout="BSH", heads=4, **options).output.reshape(out.shape), out)
    by_sequence = attention(*(x.swapaxes(0, 1) for x in merged), layout="SBH", heads=4, **options)
    oracle.assert_same(by_sequence.output.swapaxes(0, 1).reshape(out.shape), out)
    oracle.assert_same(by_sequence.lse, lse)

    real_q, real_k = np.arange(20) < q_lengths[:, None], np.arange(160) < kv_lengths[:, None]
    assert not out[~real_q].any()
    packed = attention(q[real_q], k[real_k], v[real_k], layout="TND", **options)
    oracle.assert_same(packed.output, out[real_q])
    oracle.assert_same(packed.lse, lse.swapaxes(1, 2)[real_q])
    cache, table = paged(rng, np.concatenate(merged[1:], -1), 32)
    from_pages = attention(q[real_q], cache[..., :16], cache[..., 16:], block_table=table, layout="TND", **options)
    oracle.assert_same(from_pages.output, packed.output)


@few
@given(generators, st.sampled_from(KERNELS), formats, st.sampled_from([(3, 300), (140, 140), (200, 60)]), st.data())
def test_the_result_is_close_to_torch_in_float64(rng, kernel, format, lengths, data):
    torch = pytest.importorskip("torch")
    (queries, keys), sides = lengths, st.none() | st.integers(-3, 70)
    q, k, v, bias = normal(rng, (2, 4, queries, 8), *[(2, 2, keys, 8)] * 2, (4, 1, keys), format=format)
    mask, (before, after) = rng.random((2, 1, queries, keys)) < 0.2, data.draw(st.tuples(sides, sides))
    align = data.draw(st.sampled_from([None, "top_left"]))
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (0 if align else keys - queries)
    hidden = mask | (ahead < -(1000 if before is None else before)) | (ahead > (1000 if after is None else after))
    wide = [oracle.values(x) for x in (q, k, v)]
    added = torch.from_numpy(np.where(hidden, -np.inf, oracle.values(bias)))
    expected = torch.nn.functional.scaled_dot_product_attention(*map(torch.from_numpy, wide), added, enable_gqa=True)
    options = {"mask": mask, "bias": bias, "window": (before, after), "align": align, "zero_hidden_rows": True}
    options |= {"chip": kernel[0], "kernel": kernel[1]}
    np.testing.assert_allclose(attention.reference(q, k, v, **options), expected, rtol=0, atol=1e-13)
    np.testing.assert_allclose(attention.reference(wide[0], k, wide[2], **options), expected, rtol=0, atol=1e-13)
    bound = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-19}[format] * np.abs(wide[2]).max()
    np.testing.assert_allclose(oracle.values(attention(q, k, v, **options)), expected, rtol=0, atol=bound)


@pytest.mark.parametrize(("chip", "kernel"), KERNELS)
def test_a_bias_of_minus_infinity_hides_its_key(chip, kernel):
    q, k, v = normal(np.random.default_rng(0), (1, 2, 3, 8), (1, 2, 300, 8), (1, 2, 300, 8))
    hidden, options = np.arange(300) < np.array([[0], [200], [300]]), {"chip": chip, "kernel": kernel, "block": 128}
    biased = attention(q, k, v, bias=np.where(hidden, -np.inf, 0).astype("f4"), **options)
    oracle.assert_same(biased, attention(q, k, v, mask=hidden, **options))
    assert biased[0, :, 2].any() == (kernel == "catlass")


def test_log_sum_exp_is_made_of_the_maximum_and_the_sum():
    q, k, v = normal(np.random.default_rng(0), (1, 2, 12, 8), (1, 2, 9, 8), (1, 2, 9, 8))
    options = {"causal": "bottom_right", "chip": "910b"}
    _, row_max, row_sum = attention(q, k, v, statistics="max_sum", **options)
    lse = attention(q, k, v, statistics="lse", **options).lse
    oracle.assert_same(lse, vector.add(vector.ln(row_sum), row_max))
    assert (lse[..., :3] == np.inf).all()
    np.testing.assert_allclose(lse, attention.reference(q, k, v, statistics="lse", **options).lse, rtol=0, atol=2e-6)


def test_nan_propagates_unless_the_chip_saturates():
    q, k, v = normal(np.random.default_rng(0), (1, 1, 2, 4), (1, 1, 200, 4), (1, 1, 200, 4))
    q[0, 0, 0, 0] = np.nan
    assert np.isnan(attention(q, k, v)[0, 0]).tolist() == [[True] * 4, [False] * 4]
    assert np.isfinite(attention(q, k, v, chip=get_chip("950", saturate=True))).all()


def test_memory_does_not_hold_the_scores(monkeypatch):
    monkeypatch.setenv("CUBESIM_NUM_THREADS", "1")
    (x,) = normal(np.random.default_rng(0), (1, 1, 4096, 4))
    attention(x[:, :, :300], x, x, causal=True)
    tracemalloc.start()
    attention(x, x, x, causal=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * 4096 // 2


X = np.ones((1, 2, 4, 8), np.float16)


def test_no_queries():
    assert attention(X[:, :, :0], X, X).shape == attention.reference(X[:, :, :0], X, X).shape == (1, 2, 0, 8)
    assert attention(X[:0], X[:0], X[:0]).shape == (0, 2, 4, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attention(X, X, X, chip="910"), "lerp only"),
        (lambda: attention(X, X, X, kernel="fast"), "flash, infer, catlass"),
        (lambda: attention(X, X, X, block=0), "block must be at least 1"),
        (lambda: attention(X, X, X, statistics=True), "statistics"),
        (lambda: attention(X, X, X, window=3), r"\(before, after\)"),
        (lambda: attention(X, X, X, causal="top_left", align="bottom_right"), "agree"),
        (lambda: attention(X, X, X, bias=np.zeros((4, 4), bool)), "mask= hides"),
        (lambda: attention(X, X, X, bias=np.zeros((3, 4))), "bias has shape"),
        (lambda: attention(X[0], X[0], X[0], layout="BSH"), "heads is required"),
        (lambda: attention(X[0], X[0], X[0], layout="BSH", heads=3), "does not hold 3 heads"),
        (lambda: attention(X[0], X[0], X[0], layout="TND", q_lengths=[1, 2], kv_lengths=1), "not running totals"),
        (lambda: attention(X.astype(np.int8), X, X), "q is int8"),
        (lambda: attention(X, X, X.astype(DTYPES["bfloat16"])), "v must have q's dtype"),
        (lambda: attention(X[0], X, X), "four axes"),
        (lambda: attention(X, X[..., :4], X), "head size"),
        (lambda: attention(X[:, :1], X, X), "multiple"),
        (lambda: attention(X, X[:, :, :0], X[:, :, :0]), "no keys"),
        (lambda: attention(X, X, X, mask=np.zeros((4, 4))), "boolean or integer"),
        (lambda: attention(X, X, X, mask=np.zeros((4, 5), bool)), "mask has shape"),
        (lambda: attention(X, X, X, causal="yes"), "causal"),
        (lambda: attention(X, X, X, layout="TND"), "three axes"),
        (lambda: attention(X, X, X, scale=np.nan), "finite"),
        (lambda: attention(X, X, X, kv_lengths=[5]), r"kv_lengths\[0\] must be from 1 to 4"),
        (lambda: attention(X, X, X, layout="BSND", block_table=[[0]]), "kv_lengths is required"),
        (lambda: attention(X, X, X, layout="BSND", block_table=[[0, -1]], kv_lengths=3), r"block_table\[0, 1\] is -1"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(CubeSimError, match=message):
        call()
