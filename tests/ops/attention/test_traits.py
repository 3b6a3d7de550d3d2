"""Each route is as accurate as a correct kernel, each mistake is another result, and the heads are the operator."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cubesim import attention, attention_backward, diagnose, mla
from cubesim.ops.invocation import bind
from cubesim.testing.attention_strategies import attention_problems
from tests.ops.attention.data import normal, paged
from tests.oracles import exact as oracle

few = settings(max_examples=settings().max_examples // 5)


def results_of(kind, op, *args, **kwargs):
    """The call, and each of its routes or mistakes with the result that it gives."""
    invocation, bound = bind(op, args, kwargs), op.__signature__.bind(*args, **kwargs)
    bound.apply_defaults()
    ways = getattr(invocation.call, kind)(invocation.plan, bound.arguments)
    return invocation, [(way, (way.run or invocation.changed(**way.changes).run)()) for way in ways]


def flat(result):
    return np.concatenate([oracle.values(x).ravel() for x in (result if isinstance(result, tuple) else [result])])


def from_heads(call):
    out = np.zeros(call.plan.shape)
    for head in call.products():
        (k, v), rows = map(oracle.values, head.keys_and_values()), np.arange(len(head.q))
        weights = np.exp(head.scale * oracle.values(head.q) @ k.T + (head.bias(rows) if head.bias else 0))
        weights *= 1 if head.hidden(rows) is None else ~head.hidden(rows)
        head.place(out)[...] = weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return out


@few
@given(st.booleans().flatmap(lambda backward: attention_problems(backward=backward, kinds=["normal"], max_extent=80)))
def test_routes_are_close_to_the_reference(problem):
    invocation, routes = results_of("routes", problem.op, *problem.args, **problem.kwargs)
    expected = flat(invocation.reference())
    bound = 2.0 ** (4 - min(invocation.plan.format.fraction_bits, 18)) * max(np.abs(expected).max(), 1)
    for result in (invocation.run(), *(result for route, result in routes if not route.convention)):
        np.testing.assert_allclose(flat(result), expected, rtol=0, atol=bound)


@few
@given(attention_problems(max_extent=40))
def test_the_heads_give_the_reference(problem):
    call = attention.prepare(*problem.args, **problem.kwargs)
    np.testing.assert_allclose(from_heads(call), call.reference(), rtol=0, atol=1e-11)


def test_zeros_are_a_convention_only_where_a_row_is_hidden():
    q, k, v = normal(np.random.default_rng(0), (1, 1, 5, 8), (1, 1, 3, 8), (1, 1, 3, 8))
    invocation, [(route, result), *_] = results_of("routes", attention, q, k, v, causal="bottom_right")
    assert route.convention
    assert not result[0, 0, :2].any()
    oracle.assert_same(result[0, 0, 2:], invocation.run()[0, 0, 2:])
    assert not any(route.convention for route, _ in results_of("routes", attention, q, k, v, causal=True)[1])


def test_each_mistake_changes_the_result():
    rng = np.random.default_rng(0)
    dy, q, k, v, bias = normal(rng, *[(2, 4, 6, 8)] * 2, *[(2, 2, 160, 8)] * 2, (6, 160))
    cache, table = paged(rng, k.swapaxes(1, 2), 32)
    pages, latent = {"block_table": table, "kv_lengths": [150, 70]}, (q[:, 0], q[:, 1], cache[:, :, 0], cache[:, :, 1])
    np.testing.assert_allclose(from_heads(mla.prepare(*latent, **pages)), mla.reference(*latent, **pages), atol=1e-13)
    causes = set()
    for op, args, options in (
        (attention, (q, k, v), {"bias": bias, "statistics": "lse"}),
        (attention, (q * 200, k * 200, v), {"mask": rng.random((6, 160)) < 0.5, "block": 16}),
        (attention, (q, cache, cache), pages),
        (attention_backward, (dy, q, k, v), {"causal": True, "mask": rng.random((6, 160)) < 0.2}),
        (mla, latent, pages),
    ):
        invocation, mistakes = results_of("mistakes", op, *args, **options)
        right = flat(invocation.run())
        causes |= {each.cause for each, result in mistakes if not np.array_equal(flat(result), right)}
    assert causes == {
        *("wrong_mask", "wrong_page", "wrong_attribute", "missing_step", "wrong_head", "missing_scale"),
        *("wrong_scale", "swapped_operands", "lost_addend", "operand_precision", "unmasked_tail", "wrong_stride"),
        *("mask_ignored", "mask_misaligned", "intermediate_overflow", "narrow_accumulator", "output_precision"),
    }


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("positive", [False, True])
def test_torchs_own_kernels_are_rounding(fused, positive):
    torch = pytest.importorskip("torch")
    generator, shape = torch.Generator().manual_seed(0), (4, 1, 2, 160, 64)
    data = torch.rand(shape, generator=generator) if positive else 3 * torch.randn(shape, generator=generator)
    dy, *qkv = data.bfloat16()
    q, k, v = leaves = [x.clone().requires_grad_() for x in qkv]
    if fused:
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    else:
        out = (q @ k.mT / 8).masked_fill(torch.ones(160, 160).triu(1) > 0, -torch.inf).float().softmax(
            -1
        ).bfloat16() @ v
    assert diagnose(out, attention, *qkv, causal=True).verdict == "rounding"
    assert (
        diagnose(torch.autograd.grad(out, leaves, dy), attention_backward, dy, *qkv, causal=True).verdict == "rounding"
    )


@pytest.mark.parametrize("format", ["bfloat16", "float32"])
def test_the_routes_excuse_no_fault_in_the_gradients(format):
    operands = normal(np.random.default_rng(0), *[(1, 2, 64, 32)] * 4, format=format)
    dq, dk, dv = attention_backward(*operands)
    for wrong in (
        attention_backward(*operands, kv_lengths=63)._replace(dk=dk, dv=dv),
        (dq, (dk * 1.02).astype(dk.dtype), dv),
    ):
        assert diagnose(wrong, attention_backward, *operands).verdict == "bug"
