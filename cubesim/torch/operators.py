"""The aten operators that the chip runs, as cubesim calls."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, to_tensor
from cubesim.formats.mx import BLOCK_SIZE, mx_quantize
from cubesim.ops.conv.backward import Gradients, conv_backward
from cubesim.ops.conv.forward import conv1d, conv2d, conv3d
from cubesim.ops.conv.transpose import conv_transpose1d, conv_transpose2d, conv_transpose3d
from cubesim.ops.matmul.addmm import addmm
from cubesim.ops.matmul.dense import matmul
from cubesim.ops.matmul.mx import mx_matmul
from cubesim.ops.plan import Call
from cubesim.ops.vector.lerp import lerp
from cubesim.torch.settings import Settings

# One for each output, or None for one that is not asked for.
Calls: TypeAlias = tuple[Call | None, ...]

_CONVOLUTIONS = {3: (conv1d, conv_transpose1d), 4: (conv2d, conv_transpose2d), 5: (conv3d, conv_transpose3d)}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def obstacle(name: str, args: tuple[Any, ...]) -> str | None:
    """Why these operands cannot go to the chip, if they cannot."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    if name == "lerp" and not tensors[-1].dim():
        tensors = tensors[:2]  # a 0-d weight may have any dtype
    for x in tensors:
        if not is_dense(x):
            return "not a dense CPU tensor"
        if x.dtype not in ((torch.int8,) if name == "_int_mm" else _FLOATS):
            return f"the chip does not take {str(x.dtype).removeprefix('torch.')} here"
    return "mixed dtypes" if len({x.dtype for x in tensors}) > 1 else None


def is_dense(x: Tensor) -> bool:
    return x.is_cpu and x.layout == torch.strided and not x.is_nested


def as_result(name: str, array: np.ndarray, args: tuple[Any, ...]) -> Tensor:
    """The tensor laid out as torch's own would be, since models call `view` on it."""
    result = to_tensor(array)
    if name.startswith("convolution") and result.dim() > 3:
        for operand in args[:3]:
            if operand is not None and (layout := suggest_memory_format(operand)) != torch.contiguous_format:
                return result.contiguous(memory_format=layout)
    return result


def _product(ranks: tuple[int, int], settings: Settings, a: Tensor, b: Tensor, out_dtype: Any = None) -> Calls:
    if (a.dim(), b.dim()) != ranks or a.shape[:-2] != b.shape[:-2]:
        raise invalid(f"shapes {tuple(a.shape)} and {tuple(b.shape)}")
    return (matmul.prepare(a, b, cube_math_type=settings.matmul, chip=settings.chip, out_dtype=out_dtype),)


def _addmm(settings: Settings, c: Tensor, a: Tensor, b: Tensor, out_dtype: Any = None, **factors: Any) -> Calls:
    return (addmm.prepare(c, a, b, **factors, cube_math_type=settings.matmul, chip=settings.chip, out_dtype=out_dtype),)


def _convolution(settings: Settings, x: Tensor, w: Tensor, bias: Tensor | None, *attributes: Any) -> Calls:
    if w.dim() not in _CONVOLUTIONS:
        raise invalid(f"weights with {w.dim()} axes")
    keywords = _conv_keywords(settings, *attributes)
    transposed = keywords.pop("transposed")
    if not transposed:
        del keywords["output_padding"]
    return (_CONVOLUTIONS[w.dim()][transposed].prepare(x, w, bias, **keywords),)


def _convolution_backward(settings: Settings, grad: Tensor, x: Tensor, w: Tensor, _sizes: Any, *rest: Any) -> Calls:
    *attributes, wanted = rest
    gradient = partial(conv_backward.prepare, grad, x, w, **_conv_keywords(settings, *attributes))
    return tuple(gradient(only=name) if flag else None for name, flag in zip(Gradients._fields, wanted, strict=True))


def _conv_keywords(settings: Settings, *attributes: Any) -> dict[str, Any]:
    names = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    # A list of one stands for every axis.
    values = (each[0] if isinstance(each, list) and len(each) == 1 else each for each in attributes)
    return dict(zip(names, values, strict=True), cube_math_type=settings.conv, chip=settings.chip)


def _lerp(settings: Settings, start: Tensor, end: Tensor, weight: Any) -> Calls:
    if isinstance(weight, Tensor) and not weight.dim():  # torch_npu passes a CPU scalar tensor as a number
        weight = weight.item()
    return (lerp.prepare(start, end, weight, chip=settings.chip),)


def mx_linear(settings: Settings, *operands: Tensor) -> Call:
    """`x @ w` or `bias + x @ w`, with both operands quantised along K."""
    assert settings.mx is not None
    *bias, x, w = operands
    # The quantiser refuses some short or odd K. Zeros change neither a scale nor a sum.
    padding = -x.shape[-1] % BLOCK_SIZE if x.shape[-1] else BLOCK_SIZE
    a, b = (
        mx_quantize(
            torch.nn.functional.pad(operand, (0, padding)) if padding else operand,
            format,
            scale_alg=settings.mx.scale_alg,
        )
        for operand, format in ((x, settings.mx.activations), (w.mT, settings.mx.weights))
    )
    return mx_matmul.prepare(a, b.mT, *bias, chip=settings.chip, out_dtype=as_array(x, "x").dtype)


OPERATORS: dict[str, Callable[..., Calls]] = {
    "mm": partial(_product, (2, 2)),
    "_int_mm": partial(_product, (2, 2)),
    "bmm": partial(_product, (3, 3)),
    "mv": partial(_product, (2, 1)),
    "dot": partial(_product, (1, 1)),
    "vdot": partial(_product, (1, 1)),
    "addmm": _addmm,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "lerp": _lerp,
}


def _baddbmm(c: Tensor, a: Tensor, b: Tensor, out_dtype: Any = None, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = torch.bmm(a, b) if out_dtype is None else torch.bmm(a, b, out_dtype)
    scaled = product if alpha == 1 else product * alpha
    return scaled.add(c.expand_as(scaled), alpha=beta) if beta else scaled


def _addbmm(c: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(c, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


def _addmv(c: Tensor, a: Tensor, vector: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(c, vector[None], a.T, **factors)[0]


def _foreach_lerp(starts: list[Tensor], ends: list[Tensor], weight: Any) -> list[Tensor]:
    weights = weight if isinstance(weight, list) else [weight] * len(starts)
    return [torch.lerp(*operands) for operands in zip(starts, ends, weights, strict=True)]


# Operators that are written with those above.
REWRITES: dict[str, Callable[..., Any]] = {
    "baddbmm": _baddbmm,
    "addbmm": _addbmm,
    "addmv": _addmv,
    "_foreach_lerp": _foreach_lerp,
    "_convolution": lambda *args: torch.convolution(*args[:9]),
}
