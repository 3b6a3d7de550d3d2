"""An ATK plugin whose goldens are the simulated device, under the names that the vendor's case files select.

Give this file to `atk ... -p`. The environment variable CUBESIM_CHIP names the chip; the default is 910b.
ATK reads each registered name from its class's source text, so every decorator needs its string literal.
"""

import ctypes
import os
from typing import Any

from atk.tasks.api_execute import register
from atk.tasks.api_execute.aclnn_base_api import AclnnBaseApi
from atk.tasks.api_execute.base_api import BaseApi
from atk.tasks.backends.lib_interface.acl_wrapper import AclFormat, TensorPtr

from cubesim import aclnn


def _has_no_bias(inputs: dict[str, Any]) -> bool:
    return "bias" in inputs and (inputs["bias"] is None or not any(inputs["bias"].shape))


class _Golden:
    operator: str

    def __call__(self, input_data: Any, with_output: bool = False) -> Any:
        names, output = aclnn.parameters(self.operator), aclnn.outputs(self.operator)[0]
        inputs = dict(zip(names, input_data.args, strict=False)) | dict(input_data.kwargs)
        given = inputs.get(output)  # it only describes the result, and the device may be writing to it
        inputs[output] = aclnn.Output() if given is None else aclnn.Output(tuple(given.shape), given.dtype)
        if _has_no_bias(inputs):
            del inputs["bias"]
        return aclnn.run(self.operator, *map(inputs.get, names), chip=os.environ.get("CUBESIM_CHIP") or None)


class _DeviceCall(AclnnBaseApi):
    """ATK lists a case's inputs and then an output; the C function wants its own order."""

    operator: str

    def init_by_input_data(self, input_data: Any) -> tuple[list[Any], list[Any]]:
        values, _ = super().init_by_input_data(input_data)
        names, output = aclnn.parameters(self.operator), aclnn.outputs(self.operator)[0]
        in_file = [name for name in input_data.kwargs if name in names]
        arguments = {output: values[-1]} | dict(zip(in_file, values, strict=False))
        arguments["cubeMathType"] = ctypes.c_int8(input_data.kwargs["cubeMathType"])
        if _has_no_bias(input_data.kwargs):
            arguments["bias"] = TensorPtr()
        return [arguments[name] for name in names], [arguments[output]]


class _DeviceConvolution(_DeviceCall):
    def get_format(self, input_data: Any, index: int | None = None, name: str | None = None) -> Any:
        return getattr(AclFormat, f"ACL_FORMAT_{input_data.kwargs.get('format', 'NCHW')}")


@register("golden_conv")
class ConvolutionGolden(_Golden, BaseApi):
    operator = "Convolution"


@register("golden_conv_depthwise_2d")
class ConvDepthwise2dGolden(_Golden, BaseApi):
    operator = "ConvDepthwise2d"


@register("executor_matmul")
class MatmulGolden(_Golden, BaseApi):
    operator = "Matmul"


@register("executor_mm")
class MmGolden(_Golden, BaseApi):
    operator = "Mm"


@register("executor_batch_matmul")
class BatchMatMulGolden(_Golden, BaseApi):
    operator = "BatchMatMul"


@register("execute_addmm")
class AddmmGolden(_Golden, BaseApi):
    operator = "Addmm"


@register("cubesim_lerp")
class LerpGolden(_Golden, BaseApi):
    operator = "Lerp"


@register("cubesim_lerps")
class LerpsGolden(_Golden, BaseApi):
    operator = "Lerps"


@register("aclnn_conv")
class ConvolutionCall(_DeviceConvolution):
    operator = "Convolution"


@register("aclnn_conv_depthwise_2d")
class ConvDepthwise2dCall(_DeviceConvolution):
    operator = "ConvDepthwise2d"


@register("executor_aclnn_matmul")
class MatmulCall(_DeviceCall):
    operator = "Matmul"


@register("executor_aclnn_mm")
class MmCall(_DeviceCall):
    operator = "Mm"


@register("executor_aclnn_batch_matmul")
class BatchMatMulCall(_DeviceCall):
    operator = "BatchMatMul"


@register("execute_aclnn_addmm")
class AddmmCall(_DeviceCall):
    operator = "Addmm"
