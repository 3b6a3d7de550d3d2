"""The table's entries for operators that work along rows: norms, softmax and sums."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cubesim import vector
from cubesim.errors import invalid
from cubesim.ops.plan import Operator
from cubesim.torch.gradients import as_saved
from cubesim.torch.settings import Settings
from cubesim.torch.table import Lowering, entry, one_call


@entry("aten::native_layer_norm")
def _layer_norm(settings: Settings, x: Tensor, shape: list[int], gamma: Any, beta: Any, eps: float) -> Lowering:
    parameters = [each for each in (gamma, beta) if each is not None]
    if not shape or any(list(each) != shape for each in (x.shape[-len(shape) :], *(p.shape for p in parameters))):
        raise invalid(f"normalized_shape {shape} does not fit")
    if any(each.dtype not in (x.dtype, torch.float32) for each in parameters):
        raise invalid("mixed dtypes")
    saved = parameters[0].dtype if parameters else x.dtype

    def finish(results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        y, mean, rstd = results
        return y.contiguous(), as_saved(mean, saved), as_saved(rstd, saved)

    keywords = {"axes": len(shape), "stats": True, "chip": settings.chip, "out_dtype": x.dtype}
    return one_call(vector.layer_norm, x, gamma, beta, eps, finish=finish, **keywords)


def _softmax(operator: Operator[Any], settings: Settings, x: Tensor, axis: int, half_to_float: bool) -> Lowering:
    out_dtype = torch.float32 if half_to_float else None
    return one_call(operator, x, axis, finish=Tensor.contiguous, chip=settings.chip, out_dtype=out_dtype)


def _reduction(
    operator: Operator[Any], settings: Settings, x: Tensor, axes: Any = None, keepdim: bool = False, dtype: Any = None
) -> Lowering:
    if dtype not in (None, x.dtype, torch.float32):
        raise invalid(f"a sum in {dtype}")
    axis = None if not axes else axes[0] if len(axes) == 1 else tuple(axes)
    return one_call(operator, x, axis, keepdims=keepdim, chip=settings.chip, out_dtype=dtype)


entry("aten::_softmax")(partial(_softmax, vector.softmax))
entry("aten::_log_softmax")(partial(_softmax, vector.log_softmax))
entry("aten::sum")(partial(_reduction, vector.sum))
entry("aten::mean")(partial(_reduction, vector.mean))
