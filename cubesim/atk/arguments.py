"""From a case's inputs to the arguments of its aclnn call, with the changes that the vendor's plugins make."""

from dataclasses import replace
from typing import Any

import numpy as np

from cubesim import aclnn
from cubesim.analysis.sweep.cases import Apply, Seeded
from cubesim.atk.inputs import Input
from cubesim.errors import CubeSimError
from cubesim.formats.catalog import FLOAT32, INT4, INT32, INT64
from cubesim.ops.quant.param import pack_quant_param

# Inputs that choose a layout or a way to call, which changes no value.
_FOR_THE_PLUGIN = ("isNz", "kernelType", "elementwiseAffine")
# The vendor's files give these a value, and their plugins pass nothing, or 0.
_UNUSED: dict[str, dict[str, Any]] = {
    "QuantMatmulV3": dict.fromkeys(("offset", "bias")),
    "QuantMatmulWeightNz": dict.fromkeys(("x1Scale", "yScale", "x1Offset", "x2Offset", "yOffset")),
    "WeightQuantBatchMatmulV2": dict.fromkeys(("quantScaleOptional", "quantOffsetOptional")),
    "WeightQuantBatchMatmulV3": dict.fromkeys(("quantScaleOptional", "quantOffsetOptional")),
    "FusedQuantMatmul": {"groupSizeOptional": 0},
    "FusedQuantMatmulWeightNz": {"groupSizeOptional": 0},
}
_TRANSPOSES = {"transposeX1": "x1", "transposeX2": "x2"}


def arguments_for(operator: str, inputs: list[Input]) -> list[Any]:
    parameters, optional = aclnn.parameters(operator), aclnn.optional(operator)
    by_strides = {each.name: each.value for each in inputs if each.name in _TRANSPOSES and each.name not in parameters}
    values = _matched(operator, [each for each in inputs if each.name not in (*_FOR_THE_PLUGIN, *by_strides)])
    for name in aclnn.outputs(operator):
        if name in values or "Optional" not in name:
            values[name] = _output(values.get(name))
    for name in parameters:
        if name not in values and name not in optional:
            raise CubeSimError(f"'inputs' has no entry named {name!r}")
        if name in optional and isinstance(values.get(name), Seeded) and not any(values[name].shape):
            values[name] = None
    if "QuantMatmul" in operator:
        values = {name: _quantized_operand(name, x) for name, x in values.items()}
    for flag, transposed in by_strides.items():
        if transposed and (name := _TRANSPOSES[flag]) in values:
            values[name] = Apply(np.swapaxes, values[name], -1, -2)
    return [(values | _UNUSED.get(operator, {})).get(name) for name in parameters]


def _matched(operator: str, inputs: list[Input]) -> dict[str, Any]:
    """By name if the file uses the vendor's names, otherwise by position."""
    parameters, outputs = aclnn.parameters(operator), aclnn.outputs(operator)
    by_stem = {_stem(name): name for name in parameters}
    names = [by_stem.get(_stem(each.name), "") for each in inputs]
    if "" in names or len(set(names)) < len(names):
        names = [name for name in parameters if name not in outputs or len(inputs) == len(parameters)]
        if len(inputs) != len(names):
            raise CubeSimError(f"'inputs' has {len(inputs)} entries, but aclnn{operator} takes {', '.join(names)}")
    return {name: each.value for name, each in zip(names, inputs, strict=True)}


def _output(described: Any) -> aclnn.Output:
    """An output without axes gives only its dtype."""
    return aclnn.Output(described.shape or None, described.dtype) if isinstance(described, Seeded) else aclnn.Output()


def _stem(name: str) -> str:
    return name.removesuffix("Optional").lower()


def _quantized_operand(name: str, x: Any) -> Any:
    """The plugins pack an int32 operand's values as int4. An int64 scale stands for Fixpipe's words."""
    if isinstance(x, Seeded) and x.dtype == INT32 and name in _TRANSPOSES.values():
        return replace(x, dtype=INT4)
    if isinstance(x, Seeded) and x.dtype == INT64:
        return Apply(pack_quant_param, replace(x, dtype=FLOAT32))
    return x
