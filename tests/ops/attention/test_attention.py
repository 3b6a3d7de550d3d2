import tracemalloc
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cubesim import CubeSimError, attention, get_chip, mla
from cubesim.engine.softmax import Softmax
from cubesim.engine.vector_math import vector_unit
from cubesim.formats.catalog import FLOAT16
from cubesim.ops.attention import online_softmax
from cubesim.ops.attention.mla_tiling import pieces, token_splits, uses_amla
from tests.oracles import exact as oracle
from tests.oracles.vector import DTYPES, Unit, attention_row, generators, mla_row

pytestmark = pytest.mark.bits

halves = st.sampled_from(["float16", "bfloat16"])
few = settings(max_examples=settings().max_examples // 3)


def normal(rng, *shapes, format="float16"):
    return [rng.standard_normal(shape).astype(DTYPES[format]) for shape in shapes]


def lists(*arrays):
    return [oracle.values(x).tolist() for x in arrays]


def paged(rng, sequences, page_size):
    """[batch, keys, ...] as shuffled pages, and their table."""
    batch, keys, *rest = sequences.shape
    order = rng.permutation(batch * keys // page_size)
    cache = np.empty((len(order), page_size, *rest), sequences.dtype)
    cache[order] = sequences.reshape(cache.shape)
    return cache, order.reshape(batch, -1)


@few
@given(generators, halves, st.sampled_from([1, 64, 65, 128, 190, 300]), st.sampled_from([0, 0.5, 1]), st.floats(0.1, 9))
def test_attention_follows_the_kernel(rng, format, keys, hidden_share, scale):
    q, k, v = normal(rng, (1, 1, 1, 18), (1, 1, keys, 18), (1, 1, keys, 17), format=format)
    mask = rng.random(keys) < hidden_share
    expected = attention_row(*lists(q[0, 0, 0], k[0, 0], v[0, 0]), mask, scale, format)
    oracle.assert_same(attention(q, k, v, mask=mask, scale=scale)[0, 0, 0], expected)


@pytest.mark.parametrize("special", [1, np.inf, np.nan])
@pytest.mark.parametrize("visible", [slice(0, 5), slice(130, 140), slice(0, 0)])
def test_hidden_blocks_act_as_if_computed(visible, special):
    q, k, v = normal(np.random.default_rng(0), (1, 1, 1, 2), (1, 1, 400, 2), (1, 1, 400, 2))
    mask = np.ones(400, np.uint8)
    mask[visible], v[0, 0, 300, 0] = 0, special
    expected = attention_row(*lists(q[0, 0, 0], k[0, 0], v[0, 0]), mask, 2**-0.5, "float16")
    oracle.assert_same(attention(q, k, v, mask=mask)[0, 0, 0], expected)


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
    monkeypatch.setattr(online_softmax, "_SPAN_SCORES", 1)
    oracle.assert_same(attention(q, k, v), expected)


@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_is_torch_in_float64(causal):
    torch = pytest.importorskip("torch")
    q, k, v = map(torch.from_numpy, normal(np.random.default_rng(0), (2, 4, 200, 32), *[(2, 2, 200, 32)] * 2))
    wide = (x.double() for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=causal, enable_gqa=True)
    assert (attention.reference(q, k, v, causal=causal) - expected).abs().max() < 1e-13
    assert (attention(q, k, v, causal=causal) - expected).abs().max() < 2e-3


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


@pytest.mark.parametrize(
    ("heads", "keys", "options"),
    [
        (2, 1, {}),
        (2, 300, {}),
        (2, 600, {"kv_splits": 3}),
        (128, 768, {}),
        (128, 900, {"kv_splits": 1}),
        (128, 1100, {"amla": True}),
        (2, 400, {"amla": True}),
    ],
)
@settings(max_examples=settings().max_examples // 20)
@given(rng=generators, format=halves, scale=st.sampled_from([1 / 24, 0.7, 5]))
def test_mla_follows_the_kernel(heads, keys, options, rng, format, scale):
    q, rows = normal(rng, (1, heads, 7), (1, 1152, 7), format=format)
    cache, table = paged(rng, rows, 128)
    result = mla(q[..., :5], q[..., 5:], cache[..., :5], cache[..., 5:], table, [keys], scale=scale, **options)
    splits = options.get("kv_splits", 24 if heads == 128 and not options else 1)
    model = {"block": 512 if heads == 128 else 128, "splits": splits, "amla": "amla" in options}
    oracle.assert_same(result[0, 1], mla_row(*lists(q[0, 1], rows[0, :keys]), 5, scale, format, **model))


def test_mla_sums_a_wide_block_as_one_tree():
    # The totals are compared, since the 16-bit result hides nearly every change of order.

    chip, unit = get_chip("910b"), Unit("910b")
    softmax = Softmax(vector_unit(chip), chip.cast(FLOAT16), -np.inf)
    for keys in (256, 320, 512):
        q, k = normal(np.random.default_rng(keys), (1, 6, 1), (keys, 1))
        state = online_softmax.OnlineSoftmax(softmax, chip, 512, np.ones((), np.float32), q, 1)
        state.absorb(k, k)
        for scores, total in zip(oracle.values(q[0]) @ oracle.values(k).T, state.totals.ravel(), strict=True):
            p = [unit.exp(unit.sub(s, scores.max())) for s in scores]
            in_turn = reduce(unit.add, [unit.tree(p[i : i + 64]) for i in range(0, keys, 64)])
            assert total == (in_turn if keys == 320 else unit.tree(p))


@pytest.mark.parametrize(("heads", "q_lengths"), [(3, [2, 0, 1]), (128, [4, 4, 4]), (128, [1, 2, 1])])
def test_mla_is_close_to_its_reference(heads, q_lengths):
    rng, lengths = np.random.default_rng(0), [1200, 130, 700]
    q, rows = normal(rng, (sum(q_lengths), heads, 24), (3, 1280, 24))
    cache, table = paged(rng, rows[:, :, None], 128)
    call = mla.prepare(q[..., :16], q[..., 16:], cache[..., :16], cache[..., 16:], table, lengths, q_lengths)
    assert ("AMLA" in call.plan.notes[0]) == (sum(q_lengths) == 12)
    assert np.abs(call.run() - call.reference()).max() < 2e-3
    last = attention.reference(q[None, None, -1], rows[None, None, 2, :700], rows[None, None, 2, :700, :16])
    np.testing.assert_allclose(call.reference()[-1], last[0, 0], atol=1e-13)


def test_the_mla_vector(vectors):
    def read(name, shape, dtype=np.float16):
        return np.fromfile(vectors / "catlass" / "19_mla" / "data" / f"{name}.bin", dtype).reshape(shape)

    tensors = [read(name, (2, 2, -1) if name[0] == "q" else (2, 128, 1, -1)) for name in ("q", "q_rope", "k", "k_rope")]
    call = mla.prepare(*tensors, [0, 1], 141, 2)
    golden = read("golden", (2, 2, 512), np.float32).astype(np.float64)
    assert np.abs(call.reference() - golden).max() < 1e-6

    def metrics(x):
        relative = np.abs(x - golden) / (np.abs(golden) + 1e-7)
        return np.array([relative.max(), relative.mean(), np.sqrt(np.mean((x - golden) ** 2))])

    assert (metrics(call.run()) / metrics(read("cpu_low", golden.shape))).round(2).tolist() == [1.13, 1.09, 1.04]


def test_the_tiling_rule():
    assert token_splits(16, [1], [6143], 24) == [[1]]
    assert token_splits(16, [1], [6143], 20) == [[8]]
    assert token_splits(16, [1, 1, 1], [600, 8192, 1500], 24) == [[1], [8], [3]]
    assert token_splits(16, [1] * 19, [8192] * 19, 24) == [[2]] * 5 + [[1]] * 14
    assert token_splits(16, [1] * 20, [8192] * 20, 24) == [[1]] * 20
    assert token_splits(16, [2], [8192], 24) == [[1, 1]]
    assert token_splits(128, [1, 1], [1024, 2048], 24) == [[2], [22]]
    assert token_splits(128, [4] * 6, [2048] * 6, 24) == [[1] * 4] * 6
    assert token_splits(128, [4] * 5 + [3, 3], [4096] * 6 + [512], 24) == [[1] * 4] * 5 + [[1] * 3, [1, 23, 23]]
    assert [uses_amla(128, [1] * n, 24) for n in (10, 11, 24, 48)] == [False, True, False, True]
    assert not uses_amla(64, [1] * 11, 24)
    assert pieces(1100, 4) == [slice(0, 384), slice(384, 768), slice(768, 1100)]


X = np.ones((1, 2, 4, 8), np.float16)
LATENT = (X[0], X[0], X[0], X[0])


def test_no_queries():
    assert attention(X[:, :, :0], X, X).shape == attention.reference(X[:, :, :0], X, X).shape == (1, 2, 0, 8)
    assert attention(X[:0], X[:0], X[:0]).shape == (0, 2, 4, 8)
    assert mla(X[0, :0], X[0, :0], X[0], X[0], [[0]], [3], [0]).shape == (0, 4, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attention(X, X, X, chip="910b"), "950's kernel"),
        (lambda: attention(X.astype(np.float32), X, X), "q is float32"),
        (lambda: attention(X, X, X.astype(DTYPES["bfloat16"])), "v must have q's dtype"),
        (lambda: attention(X[0], X, X), "four axes"),
        (lambda: attention(X, X[..., :4], X), "head size"),
        (lambda: attention(X[:, :1], X, X), "multiple"),
        (lambda: attention(X, X[:, :, :0], X[:, :, :0]), "no keys"),
        (lambda: attention(X, X, X, mask=np.zeros((4, 4))), "boolean or integer"),
        (lambda: attention(X, X, X, mask=np.zeros((4, 5), bool)), "mask has shape"),
        (lambda: attention(X, X, X, causal="yes"), "causal"),
        (lambda: attention(X, X, X, layout="TND"), "layout"),
        (lambda: attention(X, X, X, scale=np.nan), "finite"),
        (lambda: attention(X, X, X, kv_lengths=[5]), r"kv_lengths\[0\] must be from 1 to 4"),
        (lambda: attention(X, X, X, layout="BSND", block_table=[[0]]), "kv_lengths is required"),
        (lambda: attention(X, X, X, layout="BSND", block_table=[[0, -1]], kv_lengths=3), r"block_table\[0, 1\] is -1"),
        (lambda: mla(*LATENT, [[0], [1]], [4, 4], chip="950"), "910B's kernel"),
        (lambda: mla(*LATENT, [[0]], [4]), "q has 2 tokens"),
        (lambda: mla(*LATENT, [[0], [2]], [4, 4]), "pages 0 to 1"),
        (lambda: mla(*LATENT, [[0], [1]], [4, 4], kv_splits=2, amla=True), "splits no keys"),
        (lambda: mla(X[0], X[0], X, X, [[0], [0]], [1, 1]), "one head"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(CubeSimError, match=message):
        call()
