"""The table's entries for the vector unit's elementwise work."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cubesim import vector
from cubesim.errors import invalid
from cubesim.hardware.chip import Chip
from cubesim.ops.plan import Operator
from cubesim.ops.vector.lerp import lerp
from cubesim.torch.settings import Settings
from cubesim.torch.table import Lowering, entry, one_call

_NUMBERS = "one operation, with a number in float32"
_INSTRUCTIONS = {
    "exp": "exp",
    "exp2": "exp2",
    "log": "ln",
    "log2": "log2",
    "sqrt": "sqrt",
    "rsqrt": "rsqrt",
    "erf": "erf",
}
_ACTIVATIONS = ("silu", "sigmoid", "tanh", "leaky_relu")
_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "div": "divide"}


def _unary(operator: Operator[Any], settings: Settings, x: Tensor, *parameters: Any) -> Lowering:
    return one_call(operator, x, *parameters, chip=settings.chip)


def _binary(
    operator: Operator[Any], settings: Settings, x: Any, y: Any, alpha: Any = 1, rounding_mode: Any = None
) -> Lowering:
    if alpha != 1 or rounding_mode or complex in (type(x), type(y)):
        raise invalid(f"{operator.__name__} takes no alpha, rounding_mode or complex number")
    # As an array, a number is not rounded to the tensor's type first.
    operands = (each if isinstance(each, Tensor) else np.array(each, np.float32) for each in (x, y))
    with np.errstate(over="ignore"):
        return one_call(operator, *operands, chip=settings.chip, out_dtype=torch.result_type(x, y))


for _name, _own in _INSTRUCTIONS.items():
    entry(f"aten::{_name}")(partial(_unary, getattr(vector, _own)))
for _name in _ACTIVATIONS:
    entry(f"aten::{_name}", assumed="the formula of CATLASS's epilogue")(partial(_unary, getattr(vector, _name)))
for _name, _own in _ARITHMETIC.items():
    entry(f"aten::{_name}", assumed=_NUMBERS)(partial(_binary, getattr(vector, _own)))


def gelu_form(chip: Chip, approximate: str) -> str:
    return "tanh" if approximate == "none" and chip.vector.gelu_ignores_approximate else approximate


@entry("aten::gelu")
def _gelu(settings: Settings, x: Tensor, *, approximate: str = "none") -> Lowering:
    return one_call(vector.gelu, x, gelu_form(settings.chip, approximate), chip=settings.chip)


@entry("aten::rsub", assumed=_NUMBERS)
def _subtract_from(settings: Settings, x: Tensor, y: Any, alpha: Any = 1) -> Lowering:
    return _binary(vector.sub, settings, y, x, alpha)


@entry("aten::reciprocal", assumed="a division")
def _reciprocal(settings: Settings, x: Tensor) -> Lowering:
    return _binary(vector.divide, settings, 1, x)


@entry("aten::pow")
def _square(settings: Settings, x: Any, exponent: Any) -> Lowering:
    if isinstance(exponent, Tensor) or exponent != 2:
        raise invalid("only squares are modelled")
    return one_call(vector.mul, x, x, chip=settings.chip)


@entry("aten::lerp", on_cube=True)
def _lerp(settings: Settings, start: Tensor, end: Tensor, weight: Any) -> Lowering:
    if isinstance(weight, Tensor) and not weight.ndim:  # torch_npu passes a CPU scalar tensor as a number
        weight = weight.item()
    return one_call(lerp, start, end, weight, chip=settings.chip)
