"""The ways round torch's dispatcher, which only calls without autograd take."""

import pytest

from cubesim import CubeSimError
from tests.torch.common import F, assert_same, normal, simulate, torch


def program(x, w, bias):
    h = F.linear(x, w, bias)
    wide = h.to(torch.float32)
    h = bias * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
    h = torch.cat((-h[..., 8:], h[..., :8]), dim=-1) - F.silu(h) / h.sum(1, True).sigmoid() + 0.1
    heads = h.reshape(2, 3, 2, 8).transpose(1, 2)
    F.silu(h, inplace=True)
    return F.scaled_dot_product_attention(heads, heads, heads)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_shortcuts_change_no_result_and_no_row(dtype):
    operands, runs = (normal(2, 3, 24, dtype=dtype), normal(16, 24, dtype=dtype), normal(16, dtype=dtype)), []
    for takes_shortcuts in (True, False):
        with torch.set_grad_enabled(not takes_shortcuts), simulate() as trace:
            y = program(*operands)
        with torch.set_grad_enabled(not takes_shortcuts), simulate(trace=False) as counted:
            assert_same(program(*operands), y)
        runs.append((y, trace.reference(y), trace.report().in_order, counted.report().counts))
    assert_same(runs[0][:2], runs[1][:2])
    assert runs[0][2:] == runs[1][2:]


def test_a_linear_layer_reads_its_tensors_anew():
    x, w = normal(1, 8), normal(4, 8)
    with torch.no_grad(), simulate(trace=False):
        before = F.linear(x, w)
        w.numpy()[...] *= 2  # which torch cannot see
        assert_same(F.linear(x, w), 2 * before)
        assert_same(F.linear(x._neg_view(), w), -2 * before)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            F.linear(normal(1, 7), w)


def test_a_torch_that_lacks_a_hook_is_refused_by_name(monkeypatch):
    from cubesim.torch.hooks import check_hooks

    monkeypatch.setattr(torch, "__version__", "9.1.0")
    check_hooks()
    monkeypatch.delattr(torch._C, "_has_storage")
    with pytest.raises(CubeSimError, match=r"needs torch\._C\._has_storage, which torch 9\.1\.0 lacks"):
        check_hooks()
