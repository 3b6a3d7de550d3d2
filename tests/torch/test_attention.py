"""scaled_dot_product_attention takes the routes that it takes on the NPU."""

import pytest

import cubesim
from tests.torch.common import GRAD_MODES, F, assert_same, normal, simulate, torch

FIRST_SEES_NOTHING = torch.arange(9) < torch.arange(7)[:, None]


def operands(dtype, key_heads=4):
    return [normal(2, *shape, dtype=dtype, grad=True) for shape in ((4, 7, 8), (key_heads, 9, 8), (key_heads, 9, 8))]


def with_gradients(tensors, **keywords):
    result = F.scaled_dot_product_attention(*tensors, **keywords)
    return [result, *torch.autograd.grad(result, tensors, torch.ones_like(result))]


@GRAD_MODES
@pytest.mark.parametrize("chip", ["910b", "950"])
def test_four_axes_go_to_flash_attention_score(mode, chip):
    q, k, v = operands(torch.float16, 2)
    with mode(), simulate(chip):
        causal = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        masked = F.scaled_dot_product_attention(q, k, v, FIRST_SEES_NOTHING, enable_gqa=True)
    assert_same(causal, cubesim.attention(q, k, v, causal=True, kernel="flash", chip=chip))
    assert_same(masked, cubesim.attention(q, k, v, mask=~FIRST_SEES_NOTHING, kernel="flash", chip=chip))


def test_its_gradients_are_the_backward_kernels():
    tensors = operands(torch.bfloat16)
    with simulate():
        result, *gradients = with_gradients(tensors, is_causal=True)
    expected = cubesim.attention_backward(torch.ones_like(result), *tensors, causal=True, chip="910b")
    assert_same(gradients, list(expected))


def test_a_float_mask_goes_to_the_math_version_in_float32():
    q, k, v = operands(torch.float16)
    with simulate() as trace:
        result = F.scaled_dot_product_attention(q, k, v, torch.zeros(7, 9).half(), scale=1)
    weights = cubesim.vector.softmax(cubesim.matmul(q.float(), k.float().mT))
    assert_same(result, cubesim.matmul(weights, v.float()).half())
    assert trace.report().counts.in_torch == 0


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-2)])
@pytest.mark.parametrize(
    "keywords",
    [
        {"is_causal": True},
        {"scale": 0.1, "enable_gqa": True},
        {"attn_mask": FIRST_SEES_NOTHING},
        {"attn_mask": torch.linspace(-2, 2, 18).view(2, 1, 1, 9)},
        {"dropout_p": 1e-12, "is_causal": True, "enable_gqa": True},
    ],
)
def test_options_and_gradients_mean_what_they_do_in_torch(dtype, tolerance, keywords):
    tensors = operands(dtype, 2 if "enable_gqa" in keywords else 4)
    with simulate() as trace:
        results = with_gradients(tensors, **keywords)
    wide = {name: x.double() if getattr(x, "dtype", None) == torch.float32 else x for name, x in keywords.items()}
    expected = with_gradients([x.detach().double().requires_grad_() for x in tensors], **wide)
    torch.testing.assert_close(results, expected, rtol=0, atol=tolerance, check_dtype=False)
    torch.testing.assert_close(list(map(trace.reference, results)), expected, rtol=0, atol=1e-10)


def test_a_backward_pass_after_the_block_is_torchs():
    tensors = operands(torch.float32, 2)
    with simulate():
        result = F.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True)
    expected = with_gradients(tensors, is_causal=True, enable_gqa=True)[1:]
    torch.testing.assert_close(list(torch.autograd.grad(result.sum(), tensors)), expected)


@pytest.mark.parametrize("queries", [2, 4])
def test_a_lazy_mask_means_what_it_does_in_torch(queries):
    from torch.nn.attention.bias import causal_lower_right

    q, k, lazy = normal(2, queries, 8), normal(2, 4, 8), causal_lower_right(queries, 4)
    spelled_out = torch.ones(queries, 4, dtype=torch.bool).tril(4 - queries)
    with simulate():
        results = [F.scaled_dot_product_attention(q, k, k, mask) for mask in (lazy, spelled_out)]
    assert_same(*results)
    torch.testing.assert_close(results[0], F.scaled_dot_product_attention(q, k, k, spelled_out))
