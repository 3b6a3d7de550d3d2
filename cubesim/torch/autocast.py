"""torch_npu's autocast lists (torch_npu/csrc/aten/AutoCastOps.cpp), as kernels for a dispatch key."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _dispatch_has_kernel
from torch.library import Library, fallthrough_kernel

from cubesim.torch.tensors import map_leaves, tensors_in

TO_16_BITS = """
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc convolution _convolution prelu
    addmm addmv addr matmul einsum mm mv linear addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell scaled_dot_product_attention
""".split()  # noqa: SIM905
TO_FLOAT32 = """
    acos asin cosh sinh tan erfinv exp expm1 log log2 log10 log1p reciprocal rsqrt pow softplus layer_norm
    native_layer_norm group_norm frobenius_norm nuclear_norm cosine_similarity dist pdist cdist renorm logsumexp kl_div
    binary_cross_entropy_with_logits nll_loss nll_loss2d poisson_nll_loss cosine_embedding_loss hinge_embedding_loss
    l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss
""".split()  # noqa: SIM905
TO_FLOAT32_UNLESS_DTYPE_IS_GIVEN = """
    sum prod cumsum cumprod softmax log_softmax norm linalg_vector_norm linalg_matrix_norm
""".split()  # noqa: SIM905
TO_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put tensordot scatter_add".split()  # noqa: SIM905
REFUSED = ["binary_cross_entropy"]

# Torch mode borrows a key that has no kernels in torch, since the CPU's and the device's are taken.
_BORROWED = DispatchKey.AutocastIPU  # type: ignore[attr-defined]
_BORROWED_SET, _CPU_SET = DispatchKeySet(_BORROWED), DispatchKeySet(DispatchKey.AutocastCPU)

Policy = Callable[[Any, str, tuple[Any, ...], dict[str, Any]], torch.dtype | None]


def register_autocast(key: DispatchKey, device_type: str) -> tuple[Library, ...]:
    """Cast the tensors of `device_type` by the NPU's lists on this key, for as long as the result is kept."""
    listed, others = Library("aten", "IMPL"), Library("_", "IMPL")
    others.fallback(fallthrough_kernel, key.name)
    policies: list[tuple[list[str], Policy]] = [
        (TO_16_BITS, lambda op, device_type, args, kwargs: torch.get_autocast_dtype(device_type)),
        (TO_FLOAT32, lambda op, device_type, args, kwargs: torch.float32),
        (TO_FLOAT32_UNLESS_DTYPE_IS_GIVEN, _float32_by_default),
        (TO_WIDEST, _widest),
        (REFUSED, _refuse),
    ]
    for names, policy in policies:
        for packet in (getattr(torch.ops.aten, name) for name in names):
            for op in (getattr(packet, overload) for overload in packet.overloads()):
                if _dispatch_has_kernel(op.name()) and not op._schema.is_mutable:
                    listed.impl(op, partial(_cast_and_run, op, policy, DispatchKeySet(key), device_type), key.name)
    return listed, others


def following_the_npu() -> AbstractContextManager[Any]:
    """For one call under `torch.autocast("cpu")`: the NPU's lists take the place of the CPU's."""
    _register_for_torch_mode()
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    return torch._C._ForceDispatchKeyGuard(included | _BORROWED_SET, (excluded | _CPU_SET) - _BORROWED_SET)


def cast_floats(dtype: torch.dtype, device_type: str, arguments: Any) -> Any:
    return map_leaves(lambda x: x.to(dtype) if _is_eligible(x, device_type) else x, arguments)


@cache
def _register_for_torch_mode() -> tuple[Library, ...]:
    return register_autocast(_BORROWED, "cpu")


def _cast_and_run(op: Any, policy: Policy, key: DispatchKeySet, device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(key):
        if dtype := policy(op, device_type, args, kwargs):
            args, kwargs = cast_floats(dtype, device_type, (args, kwargs))
        return op(*args, **kwargs)


def _is_eligible(x: Any, device_type: str) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64 and x.device.type == device_type


def _float32_by_default(op: Any, device_type: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype | None:
    names = (each.name for each in op._schema.arguments)
    return torch.float32 if dict(zip(names, args, strict=False), **kwargs).get("dtype") is None else None


def _widest(op: Any, device_type: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype:
    dtypes = (x.dtype for x in tensors_in(args) if _is_eligible(x, device_type))
    return reduce(torch.promote_types, dtypes, torch.get_autocast_dtype(device_type))


def _refuse(op: Any, device_type: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    raise RuntimeError(f"the NPU refuses {op.overloadpacket.__name__} under autocast; use the form that takes logits")
