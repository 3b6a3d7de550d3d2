"""The convolution golden of the vendor's ATK suite."""

from typing import Any

import numpy as np

from cubesim.aclnn.conv import CONV, CONV_TRANSPOSE
from cubesim.errors import as_integer, invalid
from cubesim.formats.arrays import as_array, format_of, tensors_in_tensors_out
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format, Rounding
from cubesim.formats.convert import convert
from cubesim.formats.rounding import Conversion
from cubesim.hardware.chips import ASCEND_910B
from cubesim.hardware.lookup import get_chip
from cubesim.ops.precision import CubeMathType, get_cube_math_type

# A float32 FMA chain, as on a CPU. The 950 has the fewer limits on shapes.
_HOST = get_chip("950", accumulation="fma")
_MASK = ASCEND_910B.hf32(Rounding.TRUNCATE)


@tensors_in_tensors_out
def conv_golden(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: Any = 0,
    cube_math_type: Any = 0,
) -> np.ndarray:
    """What the vendor's `golden_conv` script gives, which is not what the device gives.

    It truncates float32 operands and the bias to HF32, does not round the result of `cube_math_type` 2 to float16, and
    ignores `cube_math_type` when transposed. Sums are float32 in an order of their own, as the script's are. A bias
    without axes is no bias, and six pads are (left, right, top, bottom, front, back).
    """
    arrays = {"x": as_array(x, "x"), "w": as_array(w, "w")}
    if bias is not None and any((bias := as_array(bias, "bias")).shape):
        arrays["bias"] = bias
    formats = {name: _format(array, name) for name, array in arrays.items()}
    rank = arrays["x"].ndim - 2
    if rank not in (1, 2, 3):
        raise invalid(f"x must have 3, 4 or 5 axes, got shape {arrays['x'].shape}")
    format = formats["x"] if transposed or formats["x"] == formats["w"] else FLOAT32
    steps = (Conversion(FLOAT32), *(() if transposed else _operand_steps(format, cube_math_type)))
    x, *others = (convert(array, *steps, to=FLOAT32) for array in arrays.values())

    options = {"stride": stride, "dilation": dilation, "groups": groups, "chip": _HOST, "out_dtype": format}
    if transposed:
        return CONV_TRANSPOSE[rank](x, *others, padding=padding, output_padding=output_padding, **options)
    if rank == 3 and np.shape(padding) == (6,):
        pads = [as_integer(pad, "each entry of padding", 0) for pad in padding]
        x, padding = np.pad(x, [(0, 0), (0, 0), pads[4:], pads[2:4], pads[:2]]), 0
    return CONV[rank](x, *others, padding=padding, **options)


def _format(array: np.ndarray, name: str) -> Format:
    format = format_of(array, name)
    if format not in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64):
        raise invalid(f"{name} must be float16, bfloat16 or float32, got {format}")
    return FLOAT32 if format == FLOAT64 else format


def _operand_steps(format: Format, cube_math_type: Any) -> tuple[Conversion, ...]:
    if isinstance(cube_math_type, int | np.integer) and cube_math_type not in list(CubeMathType):
        return ()  # the script takes any other number as 0
    mode = get_cube_math_type(cube_math_type)
    if mode == CubeMathType.USE_FP16:
        return (Conversion(FLOAT16),)
    truncates = format == FLOAT32 and mode in (CubeMathType.ALLOW_FP32_DOWN_PRECISION, CubeMathType.USE_HF32)
    return (_MASK,) if truncates else ()
