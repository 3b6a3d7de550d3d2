"""npu_rms_norm, npu_add_rms_norm, npu_swiglu and npu_rotary_mul, with their gradients."""

from typing import Any

import numpy as np
from torch import Tensor

from cubesim import vector
from cubesim.errors import invalid
from cubesim.hardware.chip import Chip
from cubesim.ops.compose import operator
from cubesim.ops.unmodelled import refuse_unmodelled
from cubesim.ops.vector.casts import cast
from cubesim.torch.npu.definition import Stored, npu_operator
from cubesim.torch.settings import Settings
from cubesim.torch.table import Lowering, one_call

# The steps are those of ops-nn's rms_norm_grad and ops-transformer's rotary_position_embedding_grad.
_ASSUMED = "the order of its float32 sums"
_ROTARY_LIMIT = 896


def _several(count: int) -> Stored:
    """Results are contiguous. A user may hand the first alone to `diagnose`."""
    return Stored(
        lambda results: tuple(each.contiguous() for each in results),
        lambda results: (results, *[None] * (count - 1)) if isinstance(results, Tensor) else tuple(results),
    )


@npu_operator("(Tensor, Tensor)")
def npu_rms_norm(settings: Settings, input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Lowering:
    options = {"stats": True, "chip": settings.chip, "out_dtype": input.dtype}
    return one_call(vector.rms_norm, input, gamma, epsilon, finish=_several(2), **options)


@npu_operator("(Tensor, Tensor, Tensor)")
def npu_add_rms_norm(settings: Settings, x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Lowering:
    return one_call(vector.add_rms_norm, x1, x2, gamma, epsilon, finish=_several(3), chip=settings.chip)


@npu_operator("Tensor")
def npu_swiglu(settings: Settings, input: Tensor, dim: int = -1) -> Lowering:
    return one_call(vector.swiglu, input, dim, finish=Tensor.contiguous, chip=settings.chip)


@npu_operator("Tensor")
def npu_rotary_mul(
    settings: Settings, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Lowering:
    refuse_unmodelled(rotate=rotate)
    if rotary_mode not in ("half", "interleave"):
        raise invalid(f"The rotary_mode of npu_rotary_mul should be half or interleave, but got {rotary_mode}")
    if input.ndim and input.shape[-1] >= _ROTARY_LIMIT:
        raise invalid(f"the last axis must be under {_ROTARY_LIMIT}, got {input.shape[-1]}")
    cos, sin = r1.to(input.dtype), r2.to(input.dtype)
    return one_call(vector.rotary, input, cos, sin, rotary_mode, finish=Tensor.contiguous, chip=settings.chip)


def _product(x: Any, y: Any, chip: Chip, dtype: Any = np.float32) -> Any:
    """In float32, also of two 16-bit operands."""
    return vector.mul(x if x.dtype == np.float32 else cast(x, np.float32), y, chip=chip, out_dtype=dtype)


def _summed_to(x: Any, shape: tuple[int, ...], chip: Chip, dtype: Any) -> Any:
    """The gradient of an operand that was broadcast from this shape."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, extent in enumerate(padded) if extent == 1)
    return vector.sum(x[None], (0, *(axis + 1 for axis in axes)), chip=chip, out_dtype=dtype).reshape(shape)


@operator
def rms_norm_backward(dy: Any, x: Any, gamma: Any, rstd: Any, *, chip: Chip) -> tuple[Any, Any]:
    normalised, scaled = _product(x, rstd, chip), _product(dy, gamma, chip)
    mean = vector.mean(_product(scaled, normalised, chip), tuple(range(-gamma.ndim, 0)), keepdims=True, chip=chip)
    dx = _product(vector.sub(scaled, _product(normalised, mean, chip), chip=chip), rstd, chip, x.dtype)
    return dx, _summed_to(_product(dy, normalised, chip), gamma.shape, chip, np.float32)


@operator
def swiglu_backward(dy: Any, x: Any, axis: int, *, chip: Chip) -> Any:
    """In the order of ops-nn's swi_glu_grad_bf16.hpp."""
    gate, value = np.split(x, 2, axis)
    sigmoid = vector.sigmoid(gate, chip=chip, out_dtype=np.float32)
    sigmoid_slope = _product(sigmoid, vector.sub(1.0, sigmoid, chip=chip), chip)
    slope = vector.add(_product(sigmoid_slope, gate, chip), sigmoid, chip=chip)
    halves = (
        _product(_product(slope, dy, chip), value, chip, x.dtype),
        _product(_product(sigmoid, gate, chip), dy, chip, x.dtype),
    )
    return np.concatenate(halves, axis)


@operator
def rotary_backward(dy: Any, x: Any, cos: Any, sin: Any, mode: str, *, chip: Chip) -> tuple[Any, ...]:
    size = x.shape[-1]
    places = np.arange(size)
    partners = (places + size // 2) % size if mode == "half" else places ^ 1
    signs = np.where(places < partners, np.float32(-1), np.float32(1))  # rotated = x[partners] * signs
    through_sin = _product(_product(dy, sin, chip), signs, chip)[..., partners]
    dx = vector.add(_product(dy, cos, chip), through_sin, chip=chip, out_dtype=x.dtype)
    by_sin = _product(dy, _product(x[..., partners], signs, chip), chip)
    return dx, _summed_to(_product(dy, x, chip), cos.shape, chip, x.dtype), _summed_to(by_sin, sin.shape, chip, x.dtype)


@npu_operator("(Tensor, Tensor)", assumed=_ASSUMED)
def npu_rms_norm_backward(settings: Settings, dy: Tensor, input: Tensor, gamma: Tensor, rstd: Tensor) -> Lowering:
    return one_call(rms_norm_backward, dy, input, gamma, rstd, finish=_several(2), chip=settings.chip)


@npu_operator("Tensor")
def npu_swiglu_backward(settings: Settings, grad_output: Tensor, input: Tensor, dim: int = -1) -> Lowering:
    return one_call(swiglu_backward, grad_output, input, dim, finish=Tensor.contiguous, chip=settings.chip)


@npu_operator("(Tensor, Tensor, Tensor)", assumed=_ASSUMED)
def npu_rotary_mul_backward(
    settings: Settings, grad: Tensor, input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half"
) -> Lowering:
    (forward,) = npu_rotary_mul.lower(input, r1, r2, rotary_mode, chip=settings.chip).calls
    return one_call(rotary_backward, grad, *forward.args, finish=_several(3), chip=settings.chip)


def _rms_norm_derivative(grad: Tensor, results: Any, given: dict[str, Any]) -> dict[str, Tensor]:
    dx, dgamma = npu_rms_norm_backward(grad, given["input"], given["gamma"], results[1])
    return {"input": dx, "gamma": dgamma}


def _swiglu_derivative(grad: Tensor, results: Any, given: dict[str, Any]) -> dict[str, Tensor]:
    return {"input": npu_swiglu_backward(grad, given["input"], given["dim"])}


def _rotary_derivative(grad: Tensor, results: Any, given: dict[str, Any]) -> dict[str, Tensor]:
    names = ("input", "r1", "r2")
    gradients = npu_rotary_mul_backward(grad, *(given[name] for name in names), given["rotary_mode"])
    return dict(zip(names, gradients, strict=True))


npu_rms_norm.derivative = _rms_norm_derivative
npu_swiglu.derivative = _swiglu_derivative
npu_rotary_mul.derivative = _rotary_derivative
