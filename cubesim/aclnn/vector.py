"""The vector unit's operators: lerp, activations, norms and quantisers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cubesim import vector
from cubesim.aclnn.glue import call_of, receiving
from cubesim.aclnn.tensors import FLOATS, Optional, OptionalOut, Out, Target, int_array, optional, tensor
from cubesim.errors import as_integer, invalid
from cubesim.formats.arrays import format_of
from cubesim.formats.catalog import E1M2, E2M1, E4M3, E5M2, E8M0, FLOAT32, FLOAT64, INT8, UINT8
from cubesim.formats.mx import prepare_mx_quantize
from cubesim.hardware.chip import Chip
from cubesim.ops.plan import Call, Operator
from cubesim.ops.unmodelled import refuse_unless
from cubesim.ops.vector.call import as_number, as_output
from cubesim.ops.vector.casts import mx_quantize
from cubesim.ops.vector.dynamic_quant import dynamic_quant as quantize_rows
from cubesim.ops.vector.lerp import lerp as interpolate

_MX_TYPES = {35: E5M2, 36: E4M3, 40: E2M1, 41: E1M2}


def _interpolate(chip: Chip, start: Any, end: Any, weight: Any, out: Any) -> Call:
    start, end, target = tensor(start, "self"), tensor(end, "end"), Target(out, "out", (*FLOATS, FLOAT64))
    arguments = {"start": start, "end": end, "weight": weight, "chip": chip, "out_dtype": target.format}
    call = interpolate.prepare(**arguments, out=target.array)
    target.check_shape(call.plan.shape)
    return call._replace(delegate=(interpolate, arguments))


def lerp(chip: Chip, self: Any, end: Any, weight: Any, out: Out) -> Call:
    return _interpolate(chip, self, end, tensor(weight, "weight"), out)


def lerps(chip: Chip, self: Any, end: Any, weight: Any, out: Out) -> Call:
    return _interpolate(chip, self, end, as_number(weight, "weight").item(), out)


def inplace_lerp(chip: Chip, selfRef: Any, end: Any, weight: Any) -> Call:
    return lerp(chip, selfRef, end, weight, as_output(selfRef, "selfRef"))


def inplace_lerps(chip: Chip, selfRef: Any, end: Any, weight: Any) -> Call:
    return lerps(chip, selfRef, end, weight, as_output(selfRef, "selfRef"))


def _like_input(chip: Chip, operator: Operator[...], x: np.ndarray, out: Any, *args: Any) -> Call:
    return Target(out, "out", (format_of(x, "x"),)).receiving(call_of(operator, x, *args, chip=chip))


def activation(operator: Operator[...]) -> Callable[..., Call]:
    def prepare(chip: Chip, self: Any, out: Out) -> Call:
        return _like_input(chip, operator, tensor(self, "self"), out)

    return prepare


def gelu_v2(chip: Chip, x: Any, approximate: Any, y: Out) -> Call:
    form = "tanh" if as_integer(approximate, "approximate", 0, 1) else "none"
    return _like_input(chip, vector.gelu, tensor(x, "x"), y, form)


def leaky_relu(chip: Chip, self: Any, negativeSlope: Any, out: Out) -> Call:
    slope = as_number(negativeSlope, "negativeSlope").item()
    return _like_input(chip, vector.leaky_relu, tensor(self, "self"), out, slope)


def softmax(chip: Chip, self: Any, dim: Any, out: Out) -> Call:
    return _like_input(chip, vector.softmax, tensor(self, "self"), out, dim)


def swiglu(chip: Chip, x: Any, dim: Any, out: Out) -> Call:
    return _like_input(chip, vector.swiglu, tensor(x, "x"), out, dim)


def rotary(chip: Chip, x: Any, cos: Any, sin: Any, mode: Any, out: Out) -> Call:
    refuse_unless("mode", mode, 0, 1)
    angles = tensor(cos, "cos"), tensor(sin, "sin")
    return _like_input(chip, vector.rotary, tensor(x, "x"), out, *angles, "interleave" if mode else "half")


def _per_row(x: np.ndarray, axes: int) -> tuple[int, ...]:
    return x.shape[: x.ndim - axes] + (1,) * axes


def rms_norm(chip: Chip, x: Any, gamma: Any, epsilon: Any, yOut: Out, rstdOut: Out) -> Call:
    x, gamma = tensor(x, "x"), tensor(gamma, "gamma")
    call = call_of(vector.rms_norm, x, gamma, epsilon, stats=True, chip=chip)
    y, rstd = Target(yOut, "yOut", (call.plan.format,)), Target(rstdOut, "rstdOut", (FLOAT32,))
    return receiving(call, {y: x.shape, rstd: _per_row(x, gamma.ndim)})


def add_rms_norm(chip: Chip, x1: Any, x2: Any, gamma: Any, epsilon: Any, yOut: Out, rstdOut: Out, xOut: Out) -> Call:
    x, gamma = tensor(x1, "x1"), tensor(gamma, "gamma")
    call = call_of(vector.add_rms_norm, x, tensor(x2, "x2"), gamma, epsilon, chip=chip)
    y, total = Target(yOut, "yOut", (call.plan.format,)), Target(xOut, "xOut", (call.plan.format,))
    return receiving(
        call, {y: x.shape, Target(rstdOut, "rstdOut", (FLOAT32,)): _per_row(x, gamma.ndim), total: x.shape}
    )


def layer_norm(
    chip: Chip, input: Any, normalizedShape: Any, weightOptional: Optional, biasOptional: Optional, eps: Any, out: Out,
    meanOutOptional: OptionalOut, rstdOutOptional: OptionalOut,
) -> Call:  # fmt: skip
    x = tensor(input, "input", range(1, 9))
    shape = int_array(normalizedShape, "normalizedShape", *range(1, x.ndim + 1))
    if shape != x.shape[-len(shape) :]:
        raise invalid(f"normalizedShape must be the end of the input's shape {x.shape}, got {normalizedShape}")
    gamma, beta = optional(weightOptional, "weightOptional"), optional(biasOptional, "biasOptional")
    stats = meanOutOptional is not None or rstdOutOptional is not None
    call = call_of(vector.layer_norm, x, gamma, beta, eps, axes=len(shape), stats=stats, chip=chip)
    y, per_row = Target(out, "out", (call.plan.format,)), _per_row(x, len(shape))
    if not stats:
        return y.receiving(call)
    mean, rstd = (
        Target(meanOutOptional, "meanOutOptional", (FLOAT32,)),
        Target(rstdOutOptional, "rstdOutOptional", (FLOAT32,)),
    )
    return receiving(call, {y: x.shape, mean: per_row, rstd: per_row})


def layer_norm_with_mode(
    chip: Chip, input: Any, normalizedShape: Any, weightOptional: Optional, biasOptional: Optional, eps: Any, out: Out,
    meanOutOptional: OptionalOut, rstdOutOptional: OptionalOut, implMode: Any,
) -> Call:  # fmt: skip
    refuse_unless("implMode", implMode, 0)
    outputs = out, meanOutOptional, rstdOutOptional
    return layer_norm(chip, input, normalizedShape, weightOptional, biasOptional, eps, *outputs)


def dynamic_quant(chip: Chip, x: Any, smoothScalesOptional: Optional, yOut: Out, scaleOut: Out) -> Call:
    x, smooth = tensor(x, "x", range(2, 9)), optional(smoothScalesOptional, "smoothScalesOptional")
    codes, scales = Target(yOut, "yOut", (INT8,)), Target(scaleOut, "scaleOut", (FLOAT32,))
    return receiving(call_of(quantize_rows, x, INT8, smooth=smooth, chip=chip), {codes: x.shape, scales: x.shape[:-1]})


def mx_quant(
    chip: Chip, x: Any, axis: Any, roundModeOptional: Optional, dstType: Any, blocksize: Any, scaleAlg: Any, yOut: Out,
    mxscaleOut: Out,
) -> Call:  # fmt: skip
    return mx_quant_v3(chip, x, axis, roundModeOptional, dstType, blocksize, scaleAlg, 0, 0, yOut, mxscaleOut)


def mx_quant_v2(
    chip: Chip, x: Any, axis: Any, roundModeOptional: Optional, dstType: Any, blocksize: Any, scaleAlg: Any,
    dstTypeMax: Any, yOut: Out, mxscaleOut: Out,
) -> Call:  # fmt: skip
    return mx_quant_v3(chip, x, axis, roundModeOptional, dstType, blocksize, scaleAlg, dstTypeMax, 0, yOut, mxscaleOut)


def mx_quant_v3(
    chip: Chip, x: Any, axis: Any, roundModeOptional: Optional, dstType: Any, blocksize: Any, scaleAlg: Any,
    dstTypeMax: Any, maxLowBound: Any, yOut: Out, mxscaleOut: Out,
) -> Call:  # fmt: skip
    if (format := _MX_TYPES.get(as_integer(dstType, "dstType"))) is None:
        known = ", ".join(f"{number} ({format})" for number, format in _MX_TYPES.items())
        raise invalid(f"dstType must be one of {known}, got {dstType}")
    x = tensor(x, "x")
    options = {"axis": axis, "block_size": blocksize, "scale_alg": scaleAlg, "dst_type_max": dstTypeMax}
    options |= {"max_low_bound": maxLowBound, "rounding": "rint" if roundModeOptional is None else roundModeOptional}
    call = call_of(mx_quantize, x, format, chip=chip, **options)
    elements, scales = Target(yOut, "yOut", (format, UINT8)), Target(mxscaleOut, "mxscaleOut", (E8M0, UINT8))
    as_bytes = elements.format == UINT8

    def run() -> tuple[np.ndarray, np.ndarray]:
        result = call.run()
        return result.packed() if as_bytes else result.elements, result.scales.view((scales.format or E8M0).dtype)

    shape = (*x.shape[:-1], x.shape[-1] * format.bits // 8) if as_bytes else x.shape
    return receiving(call._replace(run=run), {elements: shape, scales: prepare_mx_quantize(x, format, **options)[0]})
