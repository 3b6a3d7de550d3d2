import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cubesim import CubeSimError, attention, attention_backward
from cubesim.ops.attention import backward
from tests.ops.attention.data import lists, normal
from tests.oracles import attention as model
from tests.oracles import exact as oracle
from tests.oracles.vector import generators

pytestmark = pytest.mark.bits

formats = st.sampled_from(["float16", "bfloat16", "float32"])
chips = st.sampled_from(["910b", "950"])


@pytest.mark.parametrize(("group", "queries", "keys"), [(2, 9, 18), (1, 520, 1), (1, 1, 520)])
@settings(max_examples=max(settings().max_examples // 20, 2))
@given(rng=generators, format=formats, chip=chips)
def test_gradients_follow_the_kernel(group, queries, keys, rng, format, chip):
    shapes = (1, group, queries, 2), (1, group, queries, 3), (1, 1, keys, 3), (1, 1, keys, 2), (queries, keys)
    dy, q, k, v, bias = normal(rng, *shapes, format=format)
    mask = rng.random((queries, keys)) < 0.2
    options = {"mask": mask, "bias": bias, "scale": 0.7, "kernel": "flash", "chip": chip}
    saved = attention(q, k, v, statistics="max_sum", **options)
    kernel, (key_rows, value_rows, biases) = model.FLASH_910B.but(chip=chip), lists(k[0, 0], v[0, 0], bias)
    heads = [
        [
            (
                query,
                gradient,
                output,
                model.scores(kernel, format, query, key_rows, mask[i], 0.7, biases[i]),
                *statistics,
            )
            for i, (query, gradient, output, *statistics) in enumerate(
                zip(*lists(*(x[0, h] for x in (q, dy, *saved))), strict=True)
            )
        ]
        for h in range(group)
    ]
    dq, dk, dv = model.attention_gradients(chip, format, 0.7, heads, key_rows, value_rows)
    for given_back in (saved._asdict(), {}):
        result = attention_backward(dy, q, k, v, **given_back, **options)
        for actual, expected in zip((result.dq[0], result.dk[0, 0], result.dv[0, 0]), (dq, dk, dv), strict=True):
            oracle.assert_same(actual, expected)


@settings(max_examples=settings().max_examples // 6)
@given(generators, formats, chips, st.sampled_from([(5, 40), (70, 30), (600, 600)]), st.sampled_from([None, 20]))
def test_gradients_are_close_to_autograd_in_float64(rng, format, chip, lengths, before):
    torch = pytest.importorskip("torch")
    queries, keys = lengths
    dy, q, k, v = normal(rng, *[(1, 4, queries, 8)] * 2, *[(1, 2, keys, 8)] * 2, format=format)
    wide = [torch.from_numpy(oracle.values(x)).requires_grad_() for x in (q, k, v)]
    seen = torch.ones(lengths, dtype=torch.bool).tril(keys - queries).triu(keys - queries - (before or 1000))
    out = torch.nn.functional.scaled_dot_product_attention(*wide, seen, enable_gqa=True)
    expected = torch.autograd.grad(out, wide, torch.from_numpy(oracle.values(dy)))
    call = attention_backward.prepare(dy, q, k, v, causal="bottom_right", window=(before, None), chip=chip)
    ulp = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-20}[format]
    for result, reference, wanted in zip(call.run(), call.reference(), expected, strict=True):
        np.testing.assert_allclose(reference, wanted, rtol=0, atol=1e-12)
        np.testing.assert_allclose(oracle.values(result), wanted, rtol=0, atol=2 * ulp * wanted.abs().max().item())


def test_each_sequence_has_its_own_gradients():
    dy, q, k, v = normal(np.random.default_rng(0), *[(3, 9, 4, 8)] * 2, *[(3, 12, 2, 8)] * 2)
    options = {"q_lengths": [9, 0, 4], "kv_lengths": [5, 3, 12], "causal": True}
    real_q, real_k = (np.arange(n) < np.c_[options[name]] for n, name in ((9, "q_lengths"), (12, "kv_lengths")))
    padded = attention_backward(dy, q, k, v, layout="BSND", **options)
    packed = attention_backward(dy[real_q], q[real_q], k[real_k], v[real_k], layout="TND", **options)
    alone = attention_backward(dy[2:, :4], q[2:, :4], k[2:], v[2:], layout="BSND", causal=True)
    for x, y, z, real in zip(padded, packed, alone, (real_q, real_k, real_k), strict=True):
        oracle.assert_same(x[real], y)
        oracle.assert_same(x[2, real[2]], z[0])
        assert not x[~real].any()


X = np.ones((1, 2, 4, 8), np.float16)
ROWS = np.ones((1, 2, 4), np.float32)


@pytest.mark.parametrize(
    ("grad_output", "saved", "message"),
    [
        (X[..., :4], {}, r"grad_output must be float16 of shape \(1, 2, 4, 8\)"),
        (X.astype(np.float32), {}, "grad_output must have q's dtype"),
        (X, {"row_max": ROWS}, "together"),
        (X, {"row_max": ROWS, "row_sum": ROWS[..., None]}, r"row_sum must be float32 of shape \(1, 2, 4\)"),
    ],
)
def test_refusals(grad_output, saved, message):
    with pytest.raises(CubeSimError, match=message):
        attention_backward(grad_output, X, X, X, **saved)


@pytest.mark.parametrize("options", [{}, {"window": (600, 0)}])
def test_several_passes_over_the_keys_change_no_bit(options, monkeypatch):
    operands = normal(np.random.default_rng(0), *[(1, 2, 5, 4)] * 2, *[(1, 1, 1300, 4)] * 2)
    whole = attention_backward(*operands, **options)
    monkeypatch.setattr(backward, "_MOST_SUM_BYTES", 1)
    for gradient, expected in zip(attention_backward(*operands, **options), whole, strict=True):
        oracle.assert_same(gradient, expected)
