"""scaled_dot_product_attention, routed as torch_npu routes it (op-plugin, ScaledDotProductAttentionKernelNpuOpApi.cpp).

FlashAttentionScore is a torch operator of its own here, so that the table, autograd and the float64 run can meet it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cubesim.ops.attention.backward import attention_backward
from cubesim.ops.attention.flash import attention
from cubesim.torch.settings import Settings
from cubesim.torch.table import Lowering, entry, one_call
from cubesim.torch.tensors import FLOATS

MAX_HEAD_SIZE, MAX_HEADS = 512, 2048

_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor? hidden, bool causal, float scale"
_library = torch.library.Library("cubesim", "FRAGMENT")
_library.define(f"attention({_ARGUMENTS}) -> Tensor")
_library.define(f"attention_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
_aten, _own = torch.ops.aten, torch.ops.cubesim


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    max_head_size: int = MAX_HEAD_SIZE,
    run: Callable[[Any, tuple[Any, ...]], Tensor] = lambda op, args: op(*args),
) -> Tensor:
    """Runs above autograd and below autocast, on tensors of any device. Without autograd, `run` calls the operator."""
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(f"query, key and value must have one dtype, got {query.dtype}, {key.dtype}, {value.dtype}")
    if attn_mask is not None and attn_mask.dtype != torch.bool and not attn_mask.is_floating_point():
        raise RuntimeError(f"attn_mask must be boolean or floating point, got {attn_mask.dtype}")
    if attn_mask is not None and is_causal:
        raise RuntimeError("attn_mask must not be given when is_causal is True")
    if not takes_fused_kernel(query, key, value, attn_mask, max_head_size):
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = _as_bias(~attn_mask, query.dtype)
        return _aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    hidden = None if attn_mask is None else ~attn_mask
    factor = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if dropout_p:
        weights = functional.dropout(_probabilities(query.float(), key.float(), hidden, is_causal, factor), dropout_p)
        return weights.to(value.dtype) @ _for_each_head(value, query)
    if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return _FusedAttention.apply(query, key, value, hidden, is_causal, factor)
    return run(_own.attention.default, (query, key, value, hidden, is_causal, factor))


def takes_fused_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, max_head_size: int) -> bool:
    """The rest, and so any float mask, goes to torch's own version, which widens 16-bit operands to float32."""
    if not q.ndim == k.ndim == v.ndim == 4 or q.dtype not in FLOATS or (mask is not None and mask.dtype != torch.bool):
        return False
    (batch, heads, _, size), k_shape = q.shape, k.shape
    if not q.numel() or not v.numel() or k_shape[0] != batch or k_shape[:3] != v.shape[:3] or k_shape[3] != size:
        return False
    fits = size <= max_head_size and (q.dtype != torch.float32 or size % 4 == 0)
    return fits and heads <= MAX_HEADS and heads % k_shape[1] == 0


class _FusedAttention(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor | None, causal: bool, scale: float) -> Tensor:
        return _own.attention.default(q, k, v, hidden, causal, scale)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:4])
        ctx.options = inputs[4:]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *_own.attention_backward.default(grads[0], *ctx.saved_tensors, *ctx.options), None, None, None


@entry("cubesim::attention", on_cube=True)
def _forward(settings: Settings, *arguments: Any) -> Lowering:
    *tensors, hidden, causal, scale = arguments
    return one_call(attention, *tensors, mask=hidden, causal=causal, scale=scale, kernel="flash", chip=settings.chip)


@entry("cubesim::attention_backward", on_cube=True)
def _backward(settings: Settings, *arguments: Any) -> Lowering:
    (call,) = _forward(settings, *arguments).calls
    return Lowering((call._replace(operator=attention_backward),))


def _as_bias(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return hidden.new_zeros(hidden.shape, dtype=dtype).masked_fill(hidden, -math.inf)


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _probabilities(q: Tensor, k: Tensor, hidden: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = q @ _for_each_head(k, q).mT * scale
    if causal:
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return _aten._safe_softmax(scores if hidden is None else scores.masked_fill(hidden, -math.inf), -1)


# Torch's own kernels, for the float64 run and for a backward pass that starts after the block has ended.


@torch.library.impl(_library, "attention", "CPU")
def _forward_in_torch(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor | None, causal: bool, scale: float) -> Tensor:
    mask = None if hidden is None else (~hidden).expand(*q.shape[:3], k.shape[2])
    return functional.scaled_dot_product_attention(q, k, v, mask, 0, causal, scale=scale, enable_gqa=True).contiguous()


@torch.library.impl(_library, "attention_backward", "CPU")
def _backward_in_torch(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *tensors, hidden, causal, scale = arguments
    dtype = grad.dtype
    grad, q, k, v = (x.to(torch.promote_types(dtype, torch.float32)) for x in (grad, *tensors))
    p = _probabilities(q, k, hidden, causal, scale)
    dp = grad @ _for_each_head(v, q).mT
    ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * scale
    dk, dv = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (ds.mT @ q, p.mT @ grad))
    return tuple(x.to(dtype) for x in (ds @ _for_each_head(k, q), dk, dv))
