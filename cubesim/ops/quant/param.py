"""Fixpipe's 64-bit parameter word."""

from typing import Any

import numpy as np

from cubesim.engine.fixpipe import OFFSET_RANGE, SCALE_MASK, Stages
from cubesim.errors import as_integer, invalid
from cubesim.formats.arrays import as_array, bits_of, format_of, tensors_in_tensors_out
from cubesim.formats.catalog import FLOAT32, INT16, Rounding, get_rounding, with_fraction_bits
from cubesim.formats.convert import cast, convert
from cubesim.formats.rounding import Conversion
from cubesim.ops.vector.call import broadcast_shape

SCALE_FORMAT = with_fraction_bits(FLOAT32, 10)
# What becomes of a scale that is given as a number.
SHORT_SCALE_STEPS = (Conversion(FLOAT32), Conversion(SCALE_FORMAT, Rounding.TRUNCATE))

_SHIFT_AT, _SHIFT_ENABLE_AT, _OFFSET_AT, _SIGNED_AT = 32, 36, 37, 46
_SHIFT_MASK, _OFFSET_MASK = 0xF, 0x1FF
_MAGNITUDE, _SMALLEST_NORMAL, _INF = 0x7FFFFFFF, 0x00800000, 0x7F800000


@tensors_in_tensors_out
def pack_quant_param(
    scale: Any, offset: Any = None, *, signed: bool = True, shift: int = 0, rounding: str = "truncate"
) -> np.ndarray:
    """The uint64 words that Fixpipe reads, as aclnnTransQuantParam packs them. `scale` and `offset` broadcast.

    The scale keeps 10 fraction bits, cut off unless `rounding` is "even" or "away". The offset is rounded and clamped
    to -256..255. `signed` chooses int8 or uint8 output. A `shift` of 1 to 16 enables the 910B's shift of int32 input.
    """
    arrays = {"scale": as_array(scale, "scale"), "offset": as_array(0 if offset is None else offset, "offset")}
    broadcast_shape(arrays)
    for name, x in arrays.items():
        format_of(x, name)
    mode = get_rounding(rounding)
    if mode not in (Rounding.TRUNCATE, Rounding.EVEN, Rounding.AWAY):
        raise invalid(f"rounding must be truncate, even or away, got {rounding!r}")
    flags = bool(signed) << _SIGNED_AT
    if shift := as_integer(shift, "shift", 0, _SHIFT_MASK + 1):
        flags |= (shift - 1) << _SHIFT_AT | 1 << _SHIFT_ENABLE_AT
    whole = cast(arrays["scale"], FLOAT32)
    scales = convert(whole, Conversion(SCALE_FORMAT, mode), to=FLOAT32)
    for each in (whole, scales):
        _check_scales(bits_of(each), "scale")
    words = bits_of(scales).astype(np.uint64) | flags
    return np.asarray(words if offset is None else words | _offset_field(arrays["offset"]))


def as_words(param: Any, name: str) -> np.ndarray:
    """Parameter words from uint64 or int64 values."""
    words = as_array(param, name)
    if words.dtype not in (np.uint64, np.int64):
        raise invalid(f"{name} must hold 64-bit words from pack_quant_param, got {words.dtype}")
    words = bits_of(words)
    _check_scales(np.asarray(words & SCALE_MASK).astype(np.uint32), f"the scale in {name}")
    return words


def unpack(words: np.ndarray) -> Stages:
    """The shift, scale and offset of each word; None for a stage that no word uses."""
    shift = np.where(words >> _SHIFT_ENABLE_AT & 1, (words >> _SHIFT_AT & _SHIFT_MASK) + 1, 0).astype(np.uint8)
    field = np.asarray(words >> _OFFSET_AT & _OFFSET_MASK).astype(np.int16)
    offset = np.where(field > OFFSET_RANGE[1], field - (_OFFSET_MASK + 1), field)
    scale = np.asarray(words & SCALE_MASK).astype(np.uint32).view(np.float32)
    return Stages(shift if shift.any() else None, scale, offset=offset if offset.any() else None)


def short_scales(scales: np.ndarray) -> np.ndarray:
    """The float32 scales that Fixpipe multiplies by, from packed words or from numbers."""
    if scales.dtype in (np.uint64, np.int64):
        bits = np.asarray(bits_of(scales).astype(np.uint32) & np.uint32(SCALE_MASK))
    else:
        bits = np.asarray(bits_of(cast(scales, FLOAT32)) & np.uint32(SCALE_MASK))
    _check_scales(bits, "scale")
    return bits.view(np.float32)


def are_signed(words: np.ndarray) -> np.ndarray:
    return np.asarray(words >> _SIGNED_AT & 1 == 1)


def _offset_field(offset: np.ndarray) -> np.ndarray:
    if np.isnan(cast(offset, FLOAT32)).any():
        raise invalid("offset must not be NaN")
    return (np.clip(cast(offset, INT16), *OFFSET_RANGE) & _OFFSET_MASK).astype(np.uint64) << _OFFSET_AT


def _check_scales(bits: np.ndarray, name: str) -> None:
    size = bits & _MAGNITUDE
    bad = np.flatnonzero((size >= _INF) | ((size > 0) & (size < _SMALLEST_NORMAL)))
    if bad.size:
        place = f" at index {bad[0]}" if bits.ndim else ""
        value = bits.flat[bad[0]].view(np.float32)
        raise invalid(f"{name} is {value!s}{place}; Fixpipe takes zero or a normal float32")
