import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cubesim import CubeSimError, attention, mla
from cubesim.ops.attention.mla_tiling import pieces, token_splits, uses_amla
from tests.ops.attention.data import lists, normal, paged
from tests.oracles import exact as oracle
from tests.oracles.attention import mla_row
from tests.oracles.vector import generators

pytestmark = pytest.mark.bits

halves = st.sampled_from(["float16", "bfloat16"])
X = np.ones((2, 4, 8), np.float16)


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


def test_no_queries():
    assert mla(X[:0], X[:0], X, X, [[0]], [3], [0]).shape == (0, 4, 8)


def test_the_reference_takes_float64():
    rest = [[0], [1]], [4, 3]
    q, k = normal(np.random.default_rng(0), X.shape, X.shape)
    np.testing.assert_array_equal(
        mla.reference(q.astype("f8"), q, k, k.astype("f8"), *rest), mla.reference(q, q, k, k, *rest)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mla(X, X, X, X, [[0], [1]], [4, 4], chip="950"), "910B's kernel"),
        (lambda: mla(X, X, X, X, [[0]], [4]), "q has 2 tokens"),
        (lambda: mla(X, X, X, X, [[0], [2]], [4, 4]), "pages 0 to 1"),
        (lambda: mla(X, X, X, X, [[0], [1]], [4, 4], kv_splits=2, amla=True), "splits no keys"),
        (lambda: mla(X, X, X[None], X[None], [[0], [0]], [1, 1]), "one head"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(CubeSimError, match=message):
        call()


def test_the_reference_joins_parts_of_the_keys(monkeypatch):
    operands = *normal(np.random.default_rng(0), (3, 2, 8), (3, 2, 4), (4, 16, 8), (4, 16, 4)), [[2, 0, 3]], [41]
    whole = mla.reference(*operands, q_lengths=[3])
    monkeypatch.setattr("cubesim.ops.attention.mla._GATHERED_KEYS", 10)
    np.testing.assert_allclose(mla.reference(*operands, q_lengths=[3]), whole, rtol=0, atol=1e-14)
