"""Products of quantised matrices, and grouped ones."""

from typing import Any

import numpy as np

from cubesim import vector
from cubesim.aclnn.glue import call_of, then
from cubesim.aclnn.tensors import FLOATS, Optional, OptionalOut, Out, Target, flag, only_tensor, optional, tensor
from cubesim.errors import as_integer, invalid
from cubesim.formats.arrays import format_of
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8, INT32, INT64, UINT64
from cubesim.hardware.chip import Chip
from cubesim.ops.matmul.grouped import grouped_matmul as grouped_product
from cubesim.ops.plan import Call
from cubesim.ops.quant.fixpipe import fixpipe
from cubesim.ops.quant.matmul import quant_matmul
from cubesim.ops.quant.stored import int8_words, scale_or_words, unpacked, with_offset
from cubesim.ops.unmodelled import refuse_unless, refuse_unmodelled

_HALVES = (FLOAT16, BFLOAT16)
_SCALES = (FLOAT32, BFLOAT16, INT64, UINT64)
_RESULTS = (*_HALVES, INT8, INT32)
_GELU_FORMS = {"gelu_erf": "none", "gelu_tanh": "tanh"}


def _integers(x: Any, name: str, transposed: Any = False) -> np.ndarray:
    """int8 or int4. An int32 holds eight int4 values of the contiguous axis."""
    x = tensor(x, name, range(2, 7), (INT8, INT4, INT32))
    x = unpacked(x) if x.dtype == INT32.dtype else x
    return x.swapaxes(-1, -2) if transposed else x


def _scale(x: Any, name: str) -> np.ndarray:
    return scale_or_words(tensor(x, name, formats=_SCALES), name)


def quant_matmul_v3(
    chip: Chip, x1: Any, x2: Any, scale: Any, offset: Optional, bias: Optional, transposeX1: Any, transposeX2: Any,
    out: Out,
) -> Call:  # fmt: skip
    return quant_matmul_v4(chip, x1, x2, scale, offset, None, bias, transposeX1, transposeX2, out)


def quant_matmul_v4(
    chip: Chip, x1: Any, x2: Any, scale: Any, offset: Optional, pertokenScaleOptional: Optional, bias: Optional,
    transposeX1: Any, transposeX2: Any, out: Out,
) -> Call:  # fmt: skip
    a, b = _integers(x1, "x1", flag(transposeX1, "transposeX1")), _integers(x2, "x2", flag(transposeX2, "transposeX2"))
    scale, target = _scale(scale, "scale"), Target(out, "out", _RESULTS)
    bias = optional(bias, "bias", formats=(INT32, *FLOATS))
    format = target.format or (BFLOAT16 if scale.dtype == BFLOAT16.dtype else FLOAT16)
    per_token = optional(pertokenScaleOptional, "pertokenScaleOptional", formats=(FLOAT32,))
    scales = {} if format == INT32 else {"a_scale": per_token, "b_scale": with_offset(scale, offset, format)}
    return target.receiving(call_of(quant_matmul, a, b, bias, kernel="stock", chip=chip, out_dtype=format, **scales))


def quant_matmul_v5(
    chip: Chip, x1: Any, x2: Any, x1Scale: Optional, x2Scale: Any, yScale: Optional, x1Offset: Optional,
    x2Offset: Optional, yOffset: Optional, bias: Optional, transposeX1: Any, transposeX2: Any, groupSize: Any, out: Out,
) -> Call:  # fmt: skip
    refuse_unmodelled(yScale=yScale, x1Offset=x1Offset, yOffset=yOffset)
    refuse_unless("groupSize", groupSize, 0)
    return quant_matmul_v4(chip, x1, x2, x2Scale, x2Offset, x1Scale, bias, transposeX1, transposeX2, out)


def fused_quant_matmul(
    chip: Chip, x1: Any, x2: Any, x1Scale: Any, x2Scale: Any, yScaleOptional: Optional, x1OffsetOptional: Optional,
    x2OffsetOptional: Optional, yOffsetOptional: Optional, biasOptional: Optional, x3Optional: Optional,
    fusedOpType: Any, groupSizeOptional: Optional, out: Out,
) -> Call:  # fmt: skip
    """The kernel was not read: GELU is taken to follow the scales in float32, as the vendor's golden has it."""
    refuse_unmodelled(yScaleOptional=yScaleOptional, x1OffsetOptional=x1OffsetOptional, x3Optional=x3Optional)
    refuse_unmodelled(x2OffsetOptional=x2OffsetOptional, yOffsetOptional=yOffsetOptional)
    refuse_unless("fusedOpType", fusedOpType, *_GELU_FORMS)
    refuse_unless("groupSizeOptional", 0 if groupSizeOptional is None else groupSizeOptional, 0)
    a, b, target = _integers(x1, "x1"), _integers(x2, "x2"), Target(out, "out", _HALVES)
    scales = {"a_scale": tensor(x1Scale, "x1Scale"), "b_scale": tensor(x2Scale, "x2Scale")}
    bias, format = optional(biasOptional, "biasOptional", formats=(INT32, *FLOATS)), target.format or FLOAT16
    call = call_of(quant_matmul, a, b, bias, chip=chip, out_dtype=FLOAT32, **scales)
    form = _GELU_FORMS[fusedOpType]
    return target.receiving(then(call, lambda y: vector.gelu(y, form, chip=chip, out_dtype=format), format=format))


def weight_quant_matmul_v2(
    chip: Chip, x: Any, weight: Any, antiquantScale: Any, antiquantOffsetOptional: Optional,
    quantScaleOptional: Optional, quantOffsetOptional: Optional, biasOptional: Optional, antiquantGroupSize: Any,
    y: Out,
) -> Call:  # fmt: skip
    a, b = tensor(x, "x", range(2, 3), _HALVES), _integers(weight, "weight")
    options = {
        "bias": optional(biasOptional, "biasOptional"),
        "b_scale": tensor(antiquantScale, "antiquantScale", formats=_HALVES),
        "b_offset": optional(antiquantOffsetOptional, "antiquantOffsetOptional", formats=_HALVES),
        "group_size": as_integer(antiquantGroupSize, "antiquantGroupSize", 0) or None,
        "kernel": "stock",
        "chip": chip,
    }
    if quantScaleOptional is None:
        if quantOffsetOptional is not None:
            raise invalid("quantOffsetOptional needs quantScaleOptional")
        return Target(y, "y", (format_of(a, "x"),)).receiving(call_of(quant_matmul, a, b, **options))
    words = int8_words(_scale(quantScaleOptional, "quantScaleOptional"), quantOffsetOptional, "quantScaleOptional")
    call = call_of(quant_matmul, a, b, out_dtype=FLOAT32, **options)
    call = then(call, lambda sums: fixpipe(sums, INT8, param=words, chip=chip), format=INT8)
    return Target(y, "y", (INT8,)).receiving(call)


def weight_quant_matmul_v3(
    chip: Chip, x: Any, weight: Any, antiquantScale: Any, antiquantOffsetOptional: Optional,
    quantScaleOptional: Optional, quantOffsetOptional: Optional, biasOptional: Optional, antiquantGroupSize: Any,
    innerPrecise: Any, y: Out,
) -> Call:  # fmt: skip
    refuse_unless("innerPrecise", innerPrecise, 0)
    scales = antiquantScale, antiquantOffsetOptional, quantScaleOptional, quantOffsetOptional
    return weight_quant_matmul_v2(chip, x, weight, *scales, biasOptional, antiquantGroupSize, y)


def grouped_matmul_v4(
    chip: Chip, x: Any, weight: Any, biasOptional: Optional, scaleOptional: Optional, offsetOptional: Optional,
    antiquantScaleOptional: Optional, antiquantOffsetOptional: Optional, perTokenScaleOptional: Optional,
    groupListOptional: Any, activationInputOptional: Optional, activationQuantScaleOptional: Optional,
    activationQuantOffsetOptional: Optional, splitItem: Any, groupType: Any, groupListType: Any, actType: Any, out: Out,
    activationFeatureOutOptional: OptionalOut, dynQuantScaleOutOptional: OptionalOut,
) -> Call:  # fmt: skip
    """Each list holds one tensor, in which the groups lie together."""
    refuse_unmodelled(
        offsetOptional=offsetOptional, antiquantScaleOptional=antiquantScaleOptional,
        antiquantOffsetOptional=antiquantOffsetOptional, activationInputOptional=activationInputOptional,
        activationQuantScaleOptional=activationQuantScaleOptional,
        activationQuantOffsetOptional=activationQuantOffsetOptional,
        activationFeatureOutOptional=activationFeatureOutOptional, dynQuantScaleOutOptional=dynQuantScaleOutOptional,
    )  # fmt: skip
    refuse_unless("splitItem", splitItem, 2, 3)
    refuse_unless("groupType", groupType, 0, 2)
    refuse_unless("groupListType", groupListType, 0, 1)
    refuse_unless("actType", actType, 0)
    a, b = (
        tensor(only_tensor(each, name), name, formats=(*FLOATS, INT8)) for name, each in (("x", x), ("weight", weight))
    )
    scale = only_tensor(scaleOptional, "scaleOptional")
    target = Target(only_tensor(out, "out"), "out", (*FLOATS, INT8, INT32))
    options = {
        "bias": optional(only_tensor(biasOptional, "biasOptional"), "biasOptional", formats=(INT32, *FLOATS)),
        "a_scale": optional(only_tensor(perTokenScaleOptional, "perTokenScaleOptional"), "perTokenScaleOptional"),
        "b_scale": None if scale is None else _scale(scale, "scaleOptional"),
        "axis": "k" if groupType else "m",
        "kernel": "stock",
        "counts": bool(groupListType),
    }
    groups = tensor(groupListOptional, "groupListOptional", range(1, 2), (INT64,))
    return target.receiving(call_of(grouped_product, a, b, groups, chip=chip, out_dtype=target.format, **options))
