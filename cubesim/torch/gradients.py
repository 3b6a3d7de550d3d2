"""Gradients that torch computes, but not as its CPU kernels would by themselves."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from cubesim.hardware.chip import Chip
from cubesim.torch.elementwise import gelu_form
from cubesim.torch.tensors import map_leaves

_aten = torch.ops.aten
_unrounded: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()


def as_saved(statistic: Tensor, dtype: torch.dtype) -> Tensor:
    """A norm's mean or rstd in the type that the CPU's gradient needs, should that run after the block.

    The NPU keeps them in float32, and so does the gradient here.
    """
    saved = statistic.to(dtype)
    if saved is not statistic:
        _unrounded[saved.untyped_storage()] = statistic
    return saved


def _gelu(chip: Chip, grad: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return _aten.gelu_backward(grad, x, approximate=gelu_form(chip, approximate))


def _layer_norm(chip: Chip, grad: Tensor, x: Tensor, shape: list[int], mean: Tensor, rstd: Tensor, *rest: Any) -> Any:
    statistics = [_unrounded.get(each.untyped_storage()) for each in (mean, rstd)]
    if any(each is None for each in statistics):
        return _aten.native_layer_norm_backward(grad, x, shape, mean, rstd, *rest)
    wide = map_leaves(
        lambda each: each.float() if isinstance(each, Tensor) else each, (grad, x, shape, *statistics, *rest)
    )
    return tuple(None if each is None else each.to(x.dtype) for each in _aten.native_layer_norm_backward(*wide))


# By aten name. Each takes the chip and the operator's arguments.
STAND_INS: dict[str, Callable[..., Any]] = {"gelu_backward": _gelu, "native_layer_norm_backward": _layer_norm}
