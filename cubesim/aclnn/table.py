"""One function for each aclnn operator. Its parameters, after the chip, are the vendor's, in the vendor's order."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from cubesim.aclnn.tensors import FLOATS, Target, int_array, tensor
from cubesim.errors import CubeSimError, Status, as_integer, invalid
from cubesim.formats.arrays import format_of
from cubesim.formats.catalog import E1M2, E2M1, E4M3, E5M2, E8M0, FLOAT64, HIFLOAT8, UINT8
from cubesim.formats.mx import prepare_mx_quantize
from cubesim.hardware.chip import Chip
from cubesim.ops.conv.backward import Gradients, conv_backward
from cubesim.ops.conv.forward import conv1d, conv2d, conv3d
from cubesim.ops.conv.transpose import conv_transpose1d, conv_transpose2d, conv_transpose3d
from cubesim.ops.matmul.addmm import addmm
from cubesim.ops.matmul.dense import matmul
from cubesim.ops.plan import Call, Plan
from cubesim.ops.vector.call import as_number, as_output
from cubesim.ops.vector.lerp import lerp

OUTPUTS = frozenset(("out", "output", "gradInput", "gradWeight", "gradBias", "yOut", "mxscaleOut"))
# These may be None, at least in some calls.
OPTIONAL = frozenset(("bias", "outputPadding", "biasSizes", "gradInput", "gradWeight", "gradBias", "roundModeOptional"))

CONV = {1: conv1d, 2: conv2d, 3: conv3d}
CONV_TRANSPOSE = {1: conv_transpose1d, 2: conv_transpose2d, 3: conv_transpose3d}

_CONV_FORMATS = (*FLOATS, HIFLOAT8)  # the operators know which chip has which
_MX_TYPES = {35: E5M2, 36: E4M3, 40: E2M1, 41: E1M2}


def _required(value: Any, name: str, when: str) -> Any:
    if value is None:
        raise CubeSimError(f"{name} is required {when}, got None", Status.PARAM_NULLPTR)
    return value


def _window(rank: int, stride: Any, padding: Any, dilation: Any, transposed: Any, extra: Any) -> dict[str, Any]:
    window = {"stride": int_array(stride, "stride", rank), "dilation": int_array(dilation, "dilation", rank)}
    if transposed:
        window["output_padding"] = int_array(extra, "outputPadding", rank)
    two_sided = rank == 2 or (rank == 1 and not transposed)
    return window | {"padding": int_array(padding, "padding", *(rank, 2 * rank)[: 1 + two_sided])}


def _convolution(
    chip: Chip, input: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: Any,
    outputPadding: Any, groups: Any, output: Any, cubeMathType: Any,
) -> Call:  # fmt: skip
    if transposed:
        _required(outputPadding, "outputPadding", "when transposed")
    formats = (*_CONV_FORMATS, E4M3) if transposed else _CONV_FORMATS
    x, target = tensor(input, "input", range(3, 6), formats), Target(output, "output", formats)
    w, bias = tensor(weight, "weight", formats=formats), None if bias is None else tensor(bias, "bias")
    operator = (CONV_TRANSPOSE if transposed else CONV)[x.ndim - 2]
    options = _window(x.ndim - 2, stride, padding, dilation, transposed, outputPadding)
    options |= {"groups": groups, "cube_math_type": cubeMathType, "chip": chip}
    try:
        return target.receiving(operator.prepare(x, w, bias, out_dtype=target.format, **options))
    except CubeSimError as error:
        if error.status != Status.PARAM_INVALID:  # the vendor finds these later than a wrong output shape
            x, w = (np.broadcast_to(np.float32(0), each.shape) for each in (x, w))
            target.check_shape(operator.plan(x, w, **options).shape)
        raise


def _conv_depthwise_2d(
    chip: Chip, self: Any, weight: Any, kernelSize: Any, bias: Any, stride: Any, padding: Any, dilation: Any, out: Any,
    cubeMathType: Any,
) -> Call:  # fmt: skip
    x = tensor(self, "self", range(4, 5), _CONV_FORMATS)
    shared = (format_of(x, "self"),)
    w, target = tensor(weight, "weight", range(4, 5), shared), Target(out, "out", shared)
    bias = None if bias is None else tensor(bias, "bias", formats=FLOATS if HIFLOAT8 in shared else shared)
    if int_array(kernelSize, "kernelSize", 2) != w.shape[2:]:
        raise invalid(f"kernelSize is {kernelSize}, but weight has shape {w.shape}")
    window = _window(2, stride, int_array(padding, "padding", 2), dilation, False, None)
    return target.receiving(
        conv2d.prepare(x, w, bias, groups=x.shape[1], cube_math_type=cubeMathType, chip=chip, reroute=False, **window)
    )


def _convolution_backward(
    chip: Chip, gradOutput: Any, input: Any, weight: Any, biasSizes: Any, stride: Any, padding: Any, dilation: Any,
    transposed: Any, outputPadding: Any, groups: Any, outputMask: Any, cubeMathType: Any, gradInput: Any,
    gradWeight: Any, gradBias: Any,
) -> Call:  # fmt: skip
    mask = int_array(outputMask, "outputMask", 3)
    given = zip(("gradInput", "gradWeight", "gradBias"), (gradInput, gradWeight, gradBias), mask, strict=True)
    outputs = [(name, _required(x, name, "by outputMask")) if wanted else None for name, x, wanted in given]
    if transposed:
        _required(outputPadding, "outputPadding", "when transposed")
    x = tensor(input, "input", range(3, 6))
    dy, w = tensor(gradOutput, "gradOutput", range(x.ndim, x.ndim + 1)), tensor(weight, "weight")
    options = _window(x.ndim - 2, stride, padding, dilation, transposed, outputPadding)
    options |= {"groups": groups, "transposed": bool(transposed), "cube_math_type": cubeMathType, "chip": chip}
    plan = conv_backward.plan(dy, x, w, output_mask=mask, **options)
    if mask[2] and biasSizes is not None and int_array(biasSizes, "biasSizes", 1) != dy.shape[1:2]:
        raise invalid(f"biasSizes must be [{dy.shape[1]}], got {biasSizes}")
    targets = [output and Target(output[1], output[0]) for output in outputs]
    calls = [
        conv_backward.prepare(dy, x, w, only=only, out_dtype=target.format, **options) if target else None
        for only, target in zip(Gradients._fields, targets, strict=True)
    ]
    for target, call in zip(targets, calls, strict=True):
        if target and call:
            target.check_shape(call.plan.shape)

    def run() -> Gradients:
        results = [call.run() if call else None for call in calls]  # all first: an output may be an input's memory
        return Gradients(*(target and target.write(each) for target, each in zip(targets, results, strict=True)))

    return Call(plan, run, lambda: Gradients(*(call and call.reference() for call in calls)))


def _product(ranks: range) -> Callable[..., Call]:
    def prepare(chip: Chip, self: Any, mat2: Any, out: Any, cubeMathType: Any) -> Call:
        a, b, target = tensor(self, "self", ranks), tensor(mat2, "mat2", ranks), Target(out, "out")
        return target.receiving(matmul.prepare(a, b, cube_math_type=cubeMathType, chip=chip, out_dtype=target.format))

    return prepare


def _addmm(chip: Chip, self: Any, mat1: Any, mat2: Any, beta: Any, alpha: Any, out: Any, cubeMathType: Any) -> Call:
    c, a, b, target = tensor(self, "self", range(1, 3)), tensor(mat1, "mat1"), tensor(mat2, "mat2"), Target(out, "out")
    return target.receiving(
        addmm.prepare(c, a, b, beta=beta, alpha=alpha, cube_math_type=cubeMathType, chip=chip, out_dtype=target.format)
    )


def _inplace_addmm(chip: Chip, selfRef: Any, mat1: Any, mat2: Any, beta: Any, alpha: Any, cubeMathType: Any) -> Call:
    return _addmm(chip, selfRef, mat1, mat2, beta, alpha, as_output(selfRef, "selfRef"), cubeMathType)


def _interpolate(chip: Chip, start: Any, end: Any, weight: Any, out: Any) -> Call:
    start, end, target = tensor(start, "self"), tensor(end, "end"), Target(out, "out", (*FLOATS, FLOAT64))
    call = lerp.prepare(start, end, weight, chip=chip, out=target.array, out_dtype=target.format)
    target.check_shape(call.plan.shape)
    return call


def _lerp(chip: Chip, self: Any, end: Any, weight: Any, out: Any) -> Call:
    return _interpolate(chip, self, end, tensor(weight, "weight"), out)


def _lerps(chip: Chip, self: Any, end: Any, weight: Any, out: Any) -> Call:
    return _interpolate(chip, self, end, as_number(weight, "weight").item(), out)


def _inplace_lerp(chip: Chip, selfRef: Any, end: Any, weight: Any) -> Call:
    return _lerp(chip, selfRef, end, weight, as_output(selfRef, "selfRef"))


def _inplace_lerps(chip: Chip, selfRef: Any, end: Any, weight: Any) -> Call:
    return _lerps(chip, selfRef, end, weight, as_output(selfRef, "selfRef"))


def _mx_quant(
    chip: Chip, x: Any, axis: Any, roundModeOptional: Any, dstType: Any, blocksize: Any, scaleAlg: Any, yOut: Any,
    mxscaleOut: Any,
) -> Call:  # fmt: skip
    return _mx_quant_v3(chip, x, axis, roundModeOptional, dstType, blocksize, scaleAlg, 0, 0, yOut, mxscaleOut)


def _mx_quant_v2(
    chip: Chip, x: Any, axis: Any, roundModeOptional: Any, dstType: Any, blocksize: Any, scaleAlg: Any, dstTypeMax: Any,
    yOut: Any, mxscaleOut: Any,
) -> Call:  # fmt: skip
    return _mx_quant_v3(chip, x, axis, roundModeOptional, dstType, blocksize, scaleAlg, dstTypeMax, 0, yOut, mxscaleOut)


def _mx_quant_v3(
    chip: Chip, x: Any, axis: Any, roundModeOptional: Any, dstType: Any, blocksize: Any, scaleAlg: Any, dstTypeMax: Any,
    maxLowBound: Any, yOut: Any, mxscaleOut: Any,
) -> Call:  # fmt: skip
    if chip.arch != 3510:
        raise invalid(f"MX quantisation needs chip '950', got {chip}")
    if (format := _MX_TYPES.get(as_integer(dstType, "dstType"))) is None:
        known = ", ".join(f"{number} ({format})" for number, format in _MX_TYPES.items())
        raise invalid(f"dstType must be one of {known}, got {dstType}")
    x = tensor(x, "x")
    elements, scales = Target(yOut, "yOut", (format, UINT8)), Target(mxscaleOut, "mxscaleOut", (E8M0, UINT8))
    scales_shape, quantize = prepare_mx_quantize(
        x, format, axis=axis, block_size=blocksize, scale_alg=scaleAlg, dst_type_max=dstTypeMax,
        max_low_bound=maxLowBound, rounding="rint" if roundModeOptional is None else roundModeOptional,
    )  # fmt: skip
    as_bytes = elements.format == UINT8
    elements.check_shape((*x.shape[:-1], x.shape[-1] * format.bits // 8) if as_bytes else x.shape)
    scales.check_shape(scales_shape)

    def run() -> tuple[np.ndarray, np.ndarray]:
        result = quantize()
        scale_codes = result.scales.view((scales.format or E8M0).dtype)
        return elements.write(result.packed() if as_bytes else result.elements), scales.write(scale_codes)

    return Call(Plan("mx_quantize", chip, x.shape, format), run, _no_reference)


def _no_reference() -> NoReturn:
    raise invalid("a quantiser has no float64 reference; compare mx_quantize(...).dequantize() with its input")


OPERATORS: dict[str, Callable[..., Call]] = {
    "Convolution": _convolution,
    "ConvDepthwise2d": _conv_depthwise_2d,
    "ConvolutionBackward": _convolution_backward,
    "Matmul": _product(range(1, 7)),
    "Mm": _product(range(2, 3)),
    "BatchMatMul": _product(range(3, 4)),
    "Addmm": _addmm,
    "InplaceAddmm": _inplace_addmm,
    "Lerp": _lerp,
    "Lerps": _lerps,
    "InplaceLerp": _inplace_lerp,
    "InplaceLerps": _inplace_lerps,
    "DynamicMxQuant": _mx_quant,
    "DynamicMxQuantV2": _mx_quant_v2,
    "DynamicMxQuantV3": _mx_quant_v3,
}
