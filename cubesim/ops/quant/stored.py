"""The operands of quantised products, as the vendor's interfaces take them."""

from typing import Any

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.arrays import as_array
from cubesim.formats.catalog import FLOAT32, INT4, INT8, INT64, UINT64, Format
from cubesim.formats.nibbles import unpack_nibbles
from cubesim.ops.quant.param import pack_quant_param


def unpacked(x: np.ndarray, format: Format = INT4) -> np.ndarray:
    """Matrices whose words or bytes hold consecutive 4-bit values of the contiguous axis."""
    axis = -2 if x.ndim > 1 and x.shape[-2] > 1 and x.strides[-2] < x.strides[-1] else -1
    return unpack_nibbles(np.ascontiguousarray(x.swapaxes(axis, -1)).view(np.uint8), format).swapaxes(axis, -1)


def scale_or_words(x: Any, name: str) -> np.ndarray:
    """Floats, or Fixpipe's words, which come as int64."""
    x = as_array(x, name)
    return x.view(UINT64.dtype) if x.dtype == INT64.dtype else x


def with_offset(scale: np.ndarray, offset: Any, output: Format) -> np.ndarray:
    if offset is None:
        return scale
    offset = as_array(offset, "the offset")
    if output != INT8 or not scale.dtype == offset.dtype == FLOAT32.dtype:
        raise invalid("an offset must be float32, and needs a float32 scale and an int8 output")
    return pack_quant_param(scale, offset)


def int8_words(scale: Any, offset: Any, name: str) -> np.ndarray:
    """Fixpipe's words for an int8 output."""
    words = with_offset(scale_or_words(scale, name), offset, INT8).reshape(-1)
    return words if words.dtype == UINT64.dtype else pack_quant_param(words)
