"""Gradients that torch computes, but not as its CPU kernels would by themselves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cubesim.hardware.chip import Chip
from cubesim.torch.elementwise import gelu_form

_aten = torch.ops.aten


def _gelu(chip: Chip, grad: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return _aten.gelu_backward(grad, x, approximate=gelu_form(chip, approximate))


# By aten name. Each takes the chip and the operator's arguments.
STAND_INS: dict[str, Callable[..., Any]] = {"gelu_backward": _gelu}
