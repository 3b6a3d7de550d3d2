"""Importing this sends code that was written for CUDA to the npu."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from cubesim.torch.npu.repairs import FACTORIES, replace_function

_TAKE_A_DEVICE = "as_tensor eye linspace logspace rand_like randn_like randint_like normal scalar_tensor"
_METHODS = "to new_empty new_zeros new_ones new_full new_tensor"


def _renamed(x: Any) -> Any:
    if isinstance(x, torch.device) and x.type == "cuda":
        return torch.device("npu", x.index)
    return x.replace("cuda", "npu") if isinstance(x, str) and x.partition(":")[0] == "cuda" else x


def _on_the_npu(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_renamed, args), **{name: _renamed(x) for name, x in kwargs.items()})

    return wrapper


def _transfer(torch: Any) -> None:
    for name in (*FACTORIES, *_TAKE_A_DEVICE.split()):
        replace_function(name, _on_the_npu)
    methods = [(torch.Tensor, name) for name in _METHODS.split()]
    methods += [(torch.nn.Module, "to"), (torch.autocast, "__init__"), (torch.amp.GradScaler, "__init__")]
    for owner, name in (*methods, (torch, "load"), (torch.Generator, "__new__")):
        setattr(owner, name, _on_the_npu(getattr(owner, name)))
    torch.Tensor.cuda, torch.Tensor.is_cuda = torch.Tensor.npu, torch.Tensor.is_npu
    torch.nn.Module.cuda = torch.nn.Module.npu
    for name in vars(torch.cuda).keys() & vars(torch.npu).keys():
        if not name.startswith("_"):
            setattr(torch.cuda, name, getattr(torch.npu, name))


_transfer(torch)
