"""The private parts of torch that torch mode stands on. A release that has them all is accepted, tested or not."""

import pkgutil

import torch

from cubesim.errors import CubeSimError

TESTED = "2.13"

_HOOKS = {
    "torch._C": """
        DisableTorchFunction _DisableTorchDispatch _are_functorch_transforms_active _current_autograd_node
        _dispatch_has_kernel_for_dispatch_key _dynamo.eval_frame.get_eval_frame_callback
        _get_mkldnn_enabled _has_storage _is_tracing _len_torch_dispatch_stack _len_torch_function_stack
        _pop_torch_dispatch_stack _push_on_torch_dispatch_stack _set_mkldnn_enabled _ExcludeDispatchKeyGuard
        _ForceDispatchKeyGuard _dispatch_has_kernel _dispatch_tls_local_exclude_set _dispatch_tls_local_include_set
    """,
    "torch": """
        Tensor._is_zerotensor Tensor._neg_view library.Library._destroy ops.aten._safe_softmax
        ops.aten._scaled_dot_product_attention_math ops.aten.mm.default._op_dk overrides.redispatch_function
    """,
    "torch._prims_common": "suggest_memory_format",
    "torch.autograd": "_get_sequence_nr forward_ad._current_level graph._engine_run_backward",
    "torch.utils._python_dispatch": "TorchDispatchMode _get_current_dispatch_mode_stack",
}


def check_hooks() -> None:
    """Refuse now, and not in the middle of a model."""
    for module, names in _HOOKS.items():
        for name in names.split():
            try:
                pkgutil.resolve_name(f"{module}:{name}")
            except (ImportError, AttributeError):
                raise CubeSimError(
                    f"cubesim.torch needs {module}.{name}, which torch {torch.__version__} lacks; use torch {TESTED}"
                ) from None


check_hooks()
