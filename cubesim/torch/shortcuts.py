"""The commonest calls of torch's functions as the one operator that each comes to.

On a decoding step's small tensors, the way down through torch's dispatcher and back into Python costs more than the
operator. Any other form of these calls takes that way, and gets the same result.
"""

from collections.abc import Callable, Iterable
from functools import partial
from types import EllipsisType, NoneType
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing
from torch.autograd import forward_ad
from torch.nn import Parameter, functional

from cubesim.torch.tensors import FLOATS, is_dense

# An operator overload, its arguments and its keywords.
AtenCall: TypeAlias = tuple[Any, tuple[Any, ...], dict[str, Any]]

_aten = torch.ops.aten
_NUMBERS = (int, float)
_BASIC_INDICES = {slice, int, NoneType, EllipsisType}
VIEWS = {getattr(Tensor, name) for name in ("view", "transpose", "permute", "unsqueeze", "squeeze", "expand", "split")}


def are_plain(tensors: Iterable[Any]) -> bool:
    """Whether these are ordinary float tensors, with nothing above the dispatcher that has to see their operator."""
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0 or _is_tracing():
        return False
    for x in tensors:
        if (type(x) is not Tensor and type(x) is not Parameter) or x.dtype not in FLOATS or not is_dense(x):
            return False
    return True


def is_one_product(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether torch would make one product of a linear layer with these."""
    if not are_plain((input, weight) if bias is None else (input, weight, bias)):
        return False
    if bias is not None and not (bias.dtype is input.dtype and bias.shape == weight.shape[:1] and bias.is_contiguous()):
        return False
    return weight.dtype is input.dtype and input.is_contiguous() and weight.is_contiguous()


def is_view(func: Any, args: tuple[Any, ...]) -> bool:
    """Whether a call that may copy is sure to return its first argument's own memory."""
    if func is Tensor.__getitem__:
        return _BASIC_INDICES.issuperset(map(type, args[1] if type(args[1]) is tuple else args[1:]))
    return func is Tensor.reshape and is_dense(args[0]) and args[0].is_contiguous()


def _unary(op: Any, x: Any = None, /, *others: Any, inplace: bool = False, **keywords: Any) -> AtenCall | None:
    return None if others or inplace or keywords or not are_plain((x,)) else (op, (x,), {})


def _binary(op: Any, x: Any, y: Any = None, /, *others: Any, **keywords: Any) -> AtenCall | None:
    return None if others or keywords or not are_plain((x,) if type(y) in _NUMBERS else (x, y)) else (op, (x, y), {})


def _power(x: Any, exponent: Any = None, /, *others: Any, **keywords: Any) -> AtenCall | None:
    return _binary(_aten.pow.Tensor_Scalar, x, exponent, *others, **keywords) if type(exponent) in _NUMBERS else None


def _along(op: Any, x: Any, /, dim: Any = None, keepdim: Any = False, *others: Any, **keywords: Any) -> AtenCall | None:
    plain = type(dim) is int and type(keepdim) is bool and not others and not keywords and are_plain((x,))
    return (op, (x, [dim], keepdim), {}) if plain else None


def _to(x: Any, dtype: Any = None, /, *others: Any, **keywords: Any) -> AtenCall | None:
    plain = type(dtype) is torch.dtype and not others and not keywords and are_plain((x,))
    return (_aten._to_copy.default, (x,), {"dtype": dtype}) if plain and dtype is not x.dtype else None


def _cat(tensors: Any = None, /, dim: Any = 0, **keywords: Any) -> AtenCall | None:
    plain = type(tensors) in (tuple, list) and type(dim) is int and not keywords and are_plain(tensors)
    return (_aten.cat.default, (list(tensors), dim), {}) if plain else None


# Each takes the function's own arguments.
AS_OPERATOR: dict[Any, Callable[..., AtenCall | None]] = {
    **{
        getattr(owner, name): partial(_unary, getattr(_aten, name).default)
        for name in ("neg", "exp", "sqrt", "rsqrt", "sigmoid", "tanh")
        for owner in (torch, Tensor)
    },
    **{getattr(Tensor, name): partial(_binary, getattr(_aten, name).Tensor) for name in ("add", "sub", "mul", "div")},
    functional.silu: partial(_unary, _aten.silu.default),
    functional.gelu: partial(_unary, _aten.gelu.default),
    Tensor.pow: _power,
    Tensor.mean: partial(_along, _aten.mean.dim),
    Tensor.sum: partial(_along, _aten.sum.dim_IntList),
    Tensor.to: _to,
    torch.cat: _cat,
}
