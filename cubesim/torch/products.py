"""The table's entries for matrix products and convolutions."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from cubesim.errors import invalid
from cubesim.ops.conv.backward import Gradients, conv_backward
from cubesim.ops.conv.forward import conv1d, conv2d, conv3d
from cubesim.ops.conv.transpose import conv_transpose1d, conv_transpose2d, conv_transpose3d
from cubesim.ops.matmul.addmm import addbmm, addmm, baddbmm
from cubesim.ops.matmul.dense import linear, matmul
from cubesim.ops.plan import Operator
from cubesim.torch.settings import Settings
from cubesim.torch.table import Lowering, OperatorCall, entry, one_call

_RANKS = {"mm": (2, 2), "_int_mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1), "vdot": (1, 1)}
_CONVOLUTIONS = {3: (conv1d, conv_transpose1d), 4: (conv2d, conv_transpose2d), 5: (conv3d, conv_transpose3d)}


@entry("aten::linear", on_cube=True)
def _linear(settings: Settings, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Lowering:
    return one_call(linear, x, w, bias, cube_math_type=settings.matmul, chip=settings.chip)


def _is_linear(a: Tensor, b: Tensor, out_dtype: Any) -> bool:
    """The device's tiling depends on whether b is stored transposed."""
    return a.ndim == b.ndim == 2 and out_dtype is None and b.is_floating_point() and b.T.is_contiguous()


def _product(ranks: tuple[int, int], settings: Settings, a: Tensor, b: Tensor, out_dtype: Any = None) -> Lowering:
    if (a.ndim, b.ndim) != ranks or (a.ndim == 3 and len(a) != len(b)):
        raise invalid(f"shapes {tuple(a.shape)} and {tuple(b.shape)}")
    if _is_linear(a, b, out_dtype):
        return _linear(settings, a, b.T)
    return one_call(matmul, a, b, cube_math_type=settings.matmul, chip=settings.chip, out_dtype=out_dtype)


def _scaled_sum(
    operator: Operator[Any], settings: Settings, c: Tensor, a: Tensor, b: Tensor, out_dtype: Any = None, **factors: Any
) -> Lowering:
    if operator is addmm and not factors and c.shape == b.shape[1:] and _is_linear(a, b, out_dtype):
        return _linear(settings, a, b.T, c)
    options = {"cube_math_type": settings.matmul, "chip": settings.chip, "out_dtype": out_dtype}
    return one_call(operator, c, a, b, **factors, **options)


for _name, _ranks in _RANKS.items():
    entry(f"aten::{_name}", on_cube=True)(partial(_product, _ranks))
for _operator in (addmm, baddbmm, addbmm):
    entry(f"aten::{_operator.__name__}", on_cube=True)(partial(_scaled_sum, _operator))


@entry("aten::addmv", on_cube=True)
def _addmv(settings: Settings, c: Tensor, a: Tensor, vector: Tensor, **factors: Any) -> Lowering:
    if (a.ndim, vector.ndim) != (2, 1):
        raise invalid(f"shapes {tuple(a.shape)} and {tuple(vector.shape)}")
    return _scaled_sum(addmm, settings, c, vector[None], a.T, **factors)._replace(finish=lambda row: row.squeeze_(0))


@entry("aten::convolution", "aten::_convolution", on_cube=True)
def _convolution(settings: Settings, x: Tensor, w: Tensor, bias: Tensor | None, *attributes: Any) -> Lowering:
    if w.ndim not in _CONVOLUTIONS:
        raise invalid(f"weights with {w.ndim} axes")
    keywords = _conv_keywords(settings, *attributes)
    transposed = keywords.pop("transposed")
    if not transposed:
        del keywords["output_padding"]
    return one_call(_CONVOLUTIONS[w.ndim][transposed], x, w, bias, finish=partial(_laid_out_like, (x, w)), **keywords)


@entry("aten::convolution_backward", on_cube=True)
def _convolution_backward(settings: Settings, grad: Tensor, x: Tensor, w: Tensor, _sizes: Any, *rest: Any) -> Lowering:
    *attributes, mask = rest
    keywords = _conv_keywords(settings, *attributes)
    wanted = [name for name, flag in zip(Gradients._fields, mask, strict=True) if flag]

    def finish(*gradients: Tensor) -> tuple[Tensor | None, ...]:
        by_name = {name: _laid_out_like((grad, x, w), each) for name, each in zip(wanted, gradients, strict=True)}
        return tuple(map(by_name.get, Gradients._fields))

    calls = (OperatorCall(conv_backward, (grad, x, w), {**keywords, "only": name}) for name in wanted)
    return Lowering(tuple(calls), finish)


def _conv_keywords(settings: Settings, *attributes: Any) -> dict[str, Any]:
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    # A list of one stands for every axis. `_convolution` has cuDNN's flags after these.
    values = (each[0] if isinstance(each, list) and len(each) == 1 else each for each in attributes)
    return dict(zip(names, values, strict=False), cube_math_type=settings.conv, chip=settings.chip)


def _laid_out_like(operands: tuple[Tensor, ...], result: Tensor) -> Tensor:
    """Channels last if torch's own result would be, since models call `view` on it."""
    for operand in operands if result.ndim > 3 else ():
        if (layout := suggest_memory_format(operand)) != torch.contiguous_format:
            return result.contiguous(memory_format=layout)
    return result
