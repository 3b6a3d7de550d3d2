"""The functions that a dump may name. A dump is untrusted, so nothing else is ever called."""

import inspect
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cubesim.errors import invalid
from cubesim.torch.npu.operators import NPU_OPERATORS

_PRODUCTS = """
    linear bilinear matmul mm bmm mv dot vdot inner outer addmm addmv addr addbmm baddbmm einsum tensordot conv1d conv2d
    conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution scaled_dot_product_attention
    multi_head_attention_forward linalg.matmul linalg.vecdot
"""
_ELEMENTWISE = """
    add sub rsub subtract mul multiply div divide true_divide floor_divide remainder fmod pow square sqrt rsqrt
    reciprocal exp exp2 expm1 log log2 log10 log1p logit logaddexp xlogy sin cos tan asin acos atan atan2 sinh cosh tanh
    asinh acosh atanh erf erfc erfinv lerp addcmul addcdiv abs neg sign floor ceil round trunc frac clamp clamp_min
    clamp_max clip maximum minimum nan_to_num sigmoid logsigmoid silu gelu mish relu relu6 leaky_relu prelu elu selu
    celu glu softplus softsign hardtanh hardsigmoid hardswish threshold
    eq ne lt le gt ge isnan isinf isfinite isin logical_and logical_or logical_xor logical_not bitwise_and bitwise_or
    bitwise_xor bitwise_not __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __div__ __rdiv__ __truediv__ __floordiv__
    __mod__ __pow__ __rpow__ __matmul__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __and__ __or__ __xor__ __lshift__
    __rshift__
"""
_REDUCTIONS = """
    sum nansum mean prod cumsum cumprod var std var_mean std_mean norm linalg.norm linalg.vector_norm logsumexp amax
    amin max min argmax argmin sort argsort topk all any count_nonzero diff softmax log_softmax normalize layer_norm
    rms_norm group_norm instance_norm batch_norm cosine_similarity avg_pool1d avg_pool2d avg_pool3d max_pool1d
    max_pool2d max_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d interpolate
    grid_sample cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy
    binary_cross_entropy_with_logits index_add scatter_add fold
"""
_MOVES = """
    reshape reshape_as view_as flatten unflatten ravel squeeze unsqueeze transpose swapaxes t permute movedim expand
    expand_as broadcast_to repeat tile repeat_interleave cat concat concatenate stack hstack vstack chunk split
    split_with_sizes tensor_split unbind narrow select index_select gather take_along_dim scatter index_put index_copy
    index_fill masked_fill masked_scatter masked_select where nonzero tril triu diag diagonal flip roll pad unfold
    pixel_shuffle pixel_unshuffle clone embedding one_hot searchsorted bucketize fill_ arange linspace eye full
    full_like
"""
_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_ALLOWED = frozenset(" ".join((_PRODUCTS, _ELEMENTWISE, _REDUCTIONS, _MOVES, _DROPOUTS)).split())
_NAMESPACES = {"Functional": functional, "Tensor": Tensor, "Torch": torch}

_CASTS = "to type_as float double half bfloat16 long int short char byte bool numpy resolve_neg"
CASTS = {f"Tensor.{name}" for name in _CASTS.split()} | {"NPU.npu_dtype_cast", "NPU.npu_format_cast"}
# These may pick any of several equal values. With the position of `dim`, and its default.
_PICKS: dict[str, tuple[int, int | None]] = {"topk": (2, -1), "sort": (1, -1), "argsort": (1, -1)}
_PICKS |= dict.fromkeys(("max", "min", "argmax", "argmin"), (1, None))
PICKS = {f"{prefix}.{name}": axis for prefix in ("Tensor", "Torch") for name, axis in _PICKS.items()}

_RANDOM = re.compile(r"rand|bernoulli|multinomial|normal_?$|uniform|exponential|poisson$|gumbel|rrelu|dropout")
_IN_PLACE_OPERATOR = re.compile(r"__i(?=(add|sub|mul|div|floordiv|mod|pow|and|or|xor|lshift|rshift)__)")
_SDPA_DROPOUT = 4


def plain_form(api: str) -> str:
    """The call that returns what an in-place one writes, such as "Tensor.add" for "Tensor.add_"."""
    prefix, _, name = api.partition(".")
    plain = _IN_PLACE_OPERATOR.sub("__", name) if name.endswith("__") else name.removesuffix("_")
    return f"{prefix}.{plain}" if plain in _ALLOWED else api


def function_of(api: str) -> Callable[..., Any]:
    """By msprobe's name, such as "Functional.linear"."""
    prefix, _, name = api.partition(".")
    if api in OWN:
        return OWN[api]
    if prefix in _NAMESPACES and name in _ALLOWED:
        namespace = torch.linalg if name.startswith("linalg.") else _NAMESPACES[prefix]
        if function := getattr(namespace, name.removeprefix("linalg."), None):
            return function
    if prefix == "NPU" and name in NPU_OPERATORS:
        return NPU_OPERATORS[name]
    if prefix == "Distributed":
        raise invalid("it communicates with other ranks")
    raise invalid("it is random" if _RANDOM.search(name) else "cubesim has no model of it")


def checked_call(api: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call it out of place. A call that draws random numbers is refused."""
    function = function_of(api)
    if signature := _signature(function):
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        named = bound.arguments
        if named.get("inplace"):
            named["inplace"] = False
        args, kwargs = list(bound.args), bound.kwargs
    elif function is functional.scaled_dot_product_attention:
        named = {"dropout_p": args[_SDPA_DROPOUT]} if len(args) > _SDPA_DROPOUT else kwargs
    else:
        named = {"dropout_p": 1} if "dropout" in api else {}
    if named.get("training", True) and named.get("p" if "dropout" in api else "dropout_p"):
        raise invalid("it is random")
    return function(*args, **kwargs)


@cache
def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    """Of those functions in torch.nn.functional that are written in Python."""
    is_python = inspect.isfunction(function) and function.__module__ == functional.__name__
    return inspect.signature(function) if is_python else None


def _linear_then_bias(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.linear(x, weight) + bias


def _rms_norm(x: Tensor, weight: Tensor, eps: float, offset: int, rounds_twice: bool) -> Tensor:
    """As language models write it out. Llama rounds before the weight, and Gemma adds 1 to the weight."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normal = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return weight * normal.to(x.dtype) if rounds_twice else (normal * (offset + weight.to(wide.dtype))).to(x.dtype)


# What a dump implies without naming it.
CAST, LINEAR_THEN_BIAS, RMS_NORM = "cast", "linear, then bias", "RMS norm"
OWN: dict[str, Callable[..., Any]] = {
    CAST: lambda x, dtype: x.to(dtype),
    LINEAR_THEN_BIAS: _linear_then_bias,
    RMS_NORM: _rms_norm,
}
