"""The convolutions."""

from typing import Any

import numpy as np

from cubesim.aclnn.glue import call_of, composed, receiving, then
from cubesim.aclnn.tensors import FLOATS, Optional, OptionalOut, Out, Target, int_array, tensor
from cubesim.errors import CubeSimError, Status, as_integer, invalid
from cubesim.formats.arrays import format_of
from cubesim.formats.catalog import E4M3, HIFLOAT8
from cubesim.hardware.chip import Chip
from cubesim.ops.conv.backward import Gradients, conv_backward
from cubesim.ops.conv.forward import conv1d, conv2d, conv3d
from cubesim.ops.conv.transpose import conv_transpose1d, conv_transpose2d, conv_transpose3d
from cubesim.ops.plan import Call

CONV = {1: conv1d, 2: conv2d, 3: conv3d}
CONV_TRANSPOSE = {1: conv_transpose1d, 2: conv_transpose2d, 3: conv_transpose3d}

_CONV_FORMATS = (*FLOATS, HIFLOAT8)  # the operators know which chip has which
_GRADIENTS = ("gradInput", "gradWeight", "gradBias")


def _required(value: Any, name: str, when: str) -> Any:
    if value is None:
        raise CubeSimError(f"{name} is required {when}, got None", Status.PARAM_NULLPTR)
    return value


def _window(rank: int, stride: Any, padding: Any, dilation: Any, transposed: Any, extra: Any) -> dict[str, Any]:
    window = {"stride": int_array(stride, "stride", rank), "dilation": int_array(dilation, "dilation", rank)}
    if transposed:
        window["output_padding"] = int_array(extra, "outputPadding", rank)
    two_sided = rank == 2 or (rank == 1 and not transposed)
    lengths = (rank, 2 * rank) if two_sided else (rank,)
    return window | {"padding": int_array(padding, "padding", *lengths)}


def convolution(
    chip: Chip, input: Any, weight: Any, bias: Optional, stride: Any, padding: Any, dilation: Any, transposed: Any,
    outputPadding: Optional, groups: Any, output: Out, cubeMathType: Any,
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
        return target.receiving(call_of(operator, x, w, bias, out_dtype=target.format, **options))
    except CubeSimError as error:
        if error.status != Status.PARAM_INVALID:  # the vendor finds these later than a wrong output shape
            x, w = (np.broadcast_to(np.float32(0), each.shape) for each in (x, w))
            target.check_shape(operator.plan(x, w, **options).shape)
        raise


def conv_depthwise_2d(
    chip: Chip, self: Any, weight: Any, kernelSize: Any, bias: Optional, stride: Any, padding: Any, dilation: Any,
    out: Out, cubeMathType: Any,
) -> Call:  # fmt: skip
    x = tensor(self, "self", range(4, 5), _CONV_FORMATS)
    shared = (format_of(x, "self"),)
    w, target = tensor(weight, "weight", range(4, 5), shared), Target(out, "out", shared)
    bias = None if bias is None else tensor(bias, "bias", formats=FLOATS if HIFLOAT8 in shared else shared)
    if int_array(kernelSize, "kernelSize", 2) != w.shape[2:]:
        raise invalid(f"kernelSize is {kernelSize}, but weight has shape {w.shape}")
    window = _window(2, stride, int_array(padding, "padding", 2), dilation, False, None)
    return target.receiving(
        call_of(conv2d, x, w, bias, groups=x.shape[1], cube_math_type=cubeMathType, chip=chip, reroute=False, **window)
    )


def convolution_backward(
    chip: Chip, gradOutput: Any, input: Any, weight: Any, biasSizes: Optional, stride: Any, padding: Any, dilation: Any,
    transposed: Any, outputPadding: Optional, groups: Any, outputMask: Any, cubeMathType: Any, gradInput: OptionalOut,
    gradWeight: OptionalOut, gradBias: OptionalOut,
) -> Call:  # fmt: skip
    mask = int_array(outputMask, "outputMask", 3)
    given = zip(_GRADIENTS, (gradInput, gradWeight, gradBias), mask, strict=True)
    outputs = {name: _required(x, name, "by outputMask") if wanted else None for name, x, wanted in given}
    if transposed:
        _required(outputPadding, "outputPadding", "when transposed")
    x = tensor(input, "input", range(3, 6))
    dy, w = tensor(gradOutput, "gradOutput", range(x.ndim, x.ndim + 1)), tensor(weight, "weight")
    options = _window(x.ndim - 2, stride, padding, dilation, transposed, outputPadding)
    options |= {"groups": groups, "transposed": bool(transposed), "cube_math_type": cubeMathType, "chip": chip}
    targets = [Target(output, name) for name, output in outputs.items()]
    call = _gradients(dy, x, w, targets, mask, options)
    if mask[2] and biasSizes is not None and int_array(biasSizes, "biasSizes", 1) != dy.shape[1:2]:
        raise invalid(f"biasSizes must be [{dy.shape[1]}], got {biasSizes}")
    return receiving(call, dict(zip(targets, (x.shape, w.shape, dy.shape[1:2]), strict=True)))


def _gradients(dy: Any, x: Any, w: Any, targets: list[Target], mask: Any, options: dict[str, Any]) -> Call:
    formats = {name: each.format for name, each, wanted in zip(Gradients._fields, targets, mask, strict=True) if wanted}
    if len(set(formats.values())) <= 1:
        return call_of(
            conv_backward, dy, x, w, output_mask=mask, out_dtype=next(iter(formats.values()), None), **options
        )

    def conv_gradients(dy: Any, x: Any, w: Any) -> Gradients:
        found = {name: conv_backward(dy, x, w, only=name, out_dtype=each, **options) for name, each in formats.items()}
        return Gradients._make(map(found.get, Gradients._fields))

    first, *_ = (
        conv_backward.prepare(dy, x, w, only=name, out_dtype=each, **options) for name, each in formats.items()
    )
    return composed(conv_gradients, first, first.plan.shape, None, dy=dy, x=x, w=w)


def _channels_first(x: Any, name: str) -> np.ndarray:
    """[time, batch, channel] as [batch, channel, time]."""
    return tensor(x, name, range(3, 4)).transpose(1, 2, 0)


def conv_tbc(chip: Chip, self: Any, weight: Any, bias: Any, pad: Any, out: Out, cubeMathType: Any) -> Call:
    x, w, target = _channels_first(self, "self"), tensor(weight, "weight", range(3, 4)).T, Target(out, "out")
    options = {"padding": as_integer(pad, "pad", 0), "cube_math_type": cubeMathType, "chip": chip}
    call = call_of(conv1d, x, w, tensor(bias, "bias"), out_dtype=target.format, **options)
    batch, channels, time = call.plan.shape
    return target.receiving(then(call, lambda y: y.transpose(2, 0, 1), (time, batch, channels)))


def conv_tbc_backward(
    chip: Chip, self: Any, input: Any, weight: Any, bias: Any, pad: Any, cubeMathType: Any, gradInput: Out,
    gradWeight: Out, gradBias: Out,
) -> Call:  # fmt: skip
    dy, x, w = _channels_first(self, "self"), _channels_first(input, "input"), tensor(weight, "weight", range(3, 4))
    if tensor(bias, "bias").shape != w.shape[2:]:
        raise invalid(f"bias must have shape {w.shape[2:]}, got {np.shape(bias)}")
    call = call_of(conv_backward, dy, x, w.T, padding=as_integer(pad, "pad", 0), cube_math_type=cubeMathType, chip=chip)
    shapes, formats = (x.transpose(2, 0, 1).shape, w.shape, w.shape[2:]), (call.plan.format,)
    call = then(call, lambda found: Gradients(found.dx.transpose(2, 0, 1), found.dw.T, found.dbias), shapes[0])
    given = zip(_GRADIENTS, (gradInput, gradWeight, gradBias), shapes, strict=True)
    return receiving(call, {Target(output, name, formats): shape for name, output, shape in given})
