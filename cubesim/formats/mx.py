"""Microscaling (MX) arrays: narrow elements that share one power-of-two scale per block."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from types import EllipsisType, NoneType
from typing import Any, NoReturn

import numpy as np

from cubesim.errors import CubeSimError, as_integer, invalid
from cubesim.formats.arguments import as_axis, as_bytes, as_shape
from cubesim.formats.arrays import as_array, bits_of, format_of
from cubesim.formats.blocks import ALL, ceil_div
from cubesim.formats.catalog import (
    BFLOAT16,
    E1M2,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Format,
    Rounding,
    get_format,
    get_rounding,
)
from cubesim.formats.codec import decode, encode
from cubesim.formats.convert import allocate_like, cast, convert_value
from cubesim.formats.mx_kernel import Quantizer, ScaleRule, quantize
from cubesim.formats.nibbles import pack_nibbles, unpack_nibbles
from cubesim.formats.rounding import Conversion
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import F32, F64, Value

BLOCK_SIZE, MAX_BLOCK_SIZE = 32, 1024
_MAX_RANK = 7
_BASIC_INDICES = (int, np.integer, slice, NoneType, EllipsisType)
_SCALE_ALGS = {E4M3: (0, 1), E5M2: (0, 1), E2M1: (0, 2), E1M2: (0,)}
_USUAL_ELEMENTS = {"mxfp8": E4M3, "mxfp4": E2M1}


@dataclass(frozen=True, eq=False, repr=False)
class MXArray:
    """Elements, one per byte, with an e8m0 scale for every `block_size` of them along `axis`.

    `scales` is in the operator's paired layout: the elements' shape with `axis` counting pairs of blocks, and a new
    last axis of 2. It may be given as uint8. The arrays are held, not copied.
    """

    elements: np.ndarray
    scales: np.ndarray
    axis: int = -1
    block_size: int = BLOCK_SIZE

    def __post_init__(self) -> None:
        elements, scales = as_array(self.elements, "elements"), as_bytes(self.scales, "scales", E8M0)
        format = get_element_format(elements.dtype, "the dtype of elements")
        axis, block_size = as_axis(self.axis, elements.ndim), _block_size(self.block_size)
        expected = _scales_shape(elements.shape, axis, block_size)
        if scales.shape != expected:
            raise invalid(
                f"scales must have shape {expected} for elements of shape {elements.shape} in blocks of {block_size} "
                f"along axis {axis}, got {scales.shape}"
            )
        checked = (elements.view(format.dtype), scales.view(E8M0.dtype), axis, block_size)
        for name, value in zip(("elements", "scales", "axis", "block_size"), checked, strict=True):
            object.__setattr__(self, name, value)

    @classmethod
    def _unchecked(cls, elements: np.ndarray, scales: np.ndarray, axis: int, block_size: int) -> MXArray:
        """From parts that are known to fit, since checking them costs more than a small product."""
        array = object.__new__(cls)
        vars(array).update(elements=elements, scales=scales, axis=axis, block_size=block_size)
        return array

    @classmethod
    def from_bytes(
        cls, data: Any, scales: Any, dtype: Any, shape: Any, *, axis: int = -1, block_size: int = BLOCK_SIZE
    ) -> MXArray:
        """From the device's two buffers, flat or shaped. 4-bit elements are packed along the last axis."""
        format, shape = get_element_format(dtype), as_shape(shape)
        axis, block_size = as_axis(axis, len(shape)), _block_size(block_size)
        data = _shaped(as_bytes(data, "data", format), (*shape[:-1], ceil_div(shape[-1] * format.bits, 8)), "data")
        scales = _shaped(as_bytes(scales, "scales", E8M0), _scales_shape(shape, axis, block_size), "scales")
        elements = unpack_nibbles(data, format, shape[-1]) if format.bits == 4 else data.view(format.dtype)
        return cls(elements, scales, axis, block_size)

    @classmethod
    def from_block_scales(
        cls, elements: Any, scales: Any, axis: int = -1, block_size: int = BLOCK_SIZE, pad: int = 0
    ) -> MXArray:
        """From scales that have one byte per block along `axis`. The byte `pad` completes an odd last pair."""
        scales = as_bytes(scales, "scales", E8M0)
        axis = as_axis(axis, scales.ndim)
        before, blocks, after = scales.shape[:axis], scales.shape[axis], scales.shape[axis + 1 :]
        if blocks % 2:
            spare = np.full((*before, 1, *after), as_integer(pad, "pad", 0, 255), np.uint8)
            scales = np.concatenate([scales, spare], axis)
        paired = np.moveaxis(scales.reshape(*before, ceil_div(blocks, 2), 2, *after), axis + 1, -1)
        if not paired.flags.c_contiguous:
            paired, halves = np.empty(paired.shape, np.uint8), paired
            # One copy would run its inner loop over the two bytes of a pair.
            paired[..., 0], paired[..., 1] = halves[..., 0], halves[..., 1]
        array = cls(elements, paired, axis, block_size)
        if blocks * array.block_size < array.shape[axis]:
            raise invalid(f"scales has {blocks} blocks along axis {axis}, too few for elements of shape {array.shape}")
        return array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape

    @property
    def ndim(self) -> int:
        return self.elements.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.elements.dtype

    @property
    def format(self) -> Format:
        return get_format(self.dtype)

    def packed(self) -> np.ndarray:
        """The elements' bytes as the device stores them: contiguous, and 4-bit ones in pairs along the last axis."""
        return pack_nibbles(self.elements) if self.format.bits == 4 else np.ascontiguousarray(bits_of(self.elements))

    def block_scales(self) -> np.ndarray:
        """The scale bytes as uint8, one per block along `axis`."""
        count = ceil_div(self.shape[self.axis], self.block_size)
        return self.paired_scales()[(*[ALL] * self.axis, slice(count))]

    def paired_scales(self) -> np.ndarray:
        """`block_scales()`, followed by the spare byte of an odd last pair, which the cube also reads."""
        shape = list(self.shape)
        shape[self.axis] = 2 * self.scales.shape[self.axis]
        order = (*range(self.axis + 1), len(shape), *range(self.axis + 1, len(shape)))
        return self.scales.view(np.uint8).transpose(order).reshape(shape)

    def dequantize(self, dtype: Any = "float32") -> np.ndarray:
        """Each element times its scale, rounded once. float32 is exact unless it overflows; scale byte 255 is NaN."""
        format = get_format(dtype)
        if format not in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16):
            raise invalid(f"dtype must be float64, float32, float16 or bfloat16, got {format}")
        scales = np.repeat(self.block_scales(), self.block_size, self.axis)[tuple(map(slice, self.shape))]
        values = allocate_like(self.elements, format)
        return elementwise(_dequantize, (self.format, format), [self.elements, scales], values)

    def transpose(self, *axes: int) -> MXArray:
        """A view with the axes in this order, or reversed."""
        order = [as_axis(axis, self.ndim) for axis in axes] or list(reversed(range(self.ndim)))
        if sorted(order) != list(range(self.ndim)):
            raise invalid(f"axes must name each of the {self.ndim} axes once, got {axes}")
        scales = self.scales.transpose(*order, self.ndim)
        return self._unchecked(self.elements.transpose(order), scales, order.index(self.axis), self.block_size)

    def swapaxes(self, first: int, second: int) -> MXArray:
        order = list(range(self.ndim))
        order[as_axis(first, self.ndim)], order[as_axis(second, self.ndim)] = second, first
        return self.transpose(*order)

    @property
    def T(self) -> MXArray:
        return self.transpose()

    @property
    def mT(self) -> MXArray:
        return self.swapaxes(-1, -2)

    def __getitem__(self, index: Any) -> MXArray:
        """A view by integers, slices, None and `...`. The block axis takes only a slice that starts at a pair."""
        items = list(index) if isinstance(index, tuple) else [index]
        if not all(isinstance(item, _BASIC_INDICES) and not isinstance(item, bool) for item in items):
            raise invalid(f"an MXArray is indexed by integers, slices, None and ..., got {index!r}")
        elements = self.elements[index]
        at = items.index(...) if ... in items else len(items)
        items[at : at + 1] = [slice(None)] * (self.ndim - sum(item not in (None, ...) for item in items))
        position = [i for i, item in enumerate(items) if item is not None][self.axis]
        item, pair = items[position], 2 * self.block_size
        start, stop, step = item.indices(self.shape[self.axis]) if isinstance(item, slice) else (0, 0, 0)
        if step != 1 or (start % pair and start < stop):
            raise invalid(f"the block axis {self.axis} takes a slice from a multiple of {pair}, got {item!r}")
        items[position] = slice(start // pair, ceil_div(stop, pair) if start < stop else 0)
        axis = sum(item is None or isinstance(item, slice) for item in items[:position])
        return MXArray(elements, self.scales[tuple(items)], axis, self.block_size)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("an MXArray has scales; use mx_matmul, its .elements and .scales, or .dequantize()")

    def __repr__(self) -> str:
        return f"MXArray({self.format}, shape={self.shape}, axis={self.axis}, block_size={self.block_size})"


def prepare_mx_quantize(
    x: Any, dtype: Any, axis: int, block_size: int, scale_alg: int, rounding: str, dst_type_max: Any, max_low_bound: Any
) -> tuple[tuple[int, ...], Callable[[], MXArray]]:
    """Check `mx_quantize`'s arguments. Gives the scales' shape, and a function that reads `x` only when called."""
    x, options = as_array(x, "x"), (dtype, axis, block_size, scale_alg, rounding, dst_type_max, max_low_bound)
    check = _remembered_check if all(isinstance(each, Hashable) for each in options) else _check_quantize
    quantizer, axis, largest, shape = check(x.shape, format_of(x, "x"), *options)

    def run() -> MXArray:
        values = cast(x, FLOAT32) if x.dtype == FLOAT64.dtype else x
        elements, scales = quantize(values, axis, quantizer, largest, float(max_low_bound))
        return MXArray._unchecked(elements, scales.view(E8M0.dtype), axis, quantizer.block_size)

    return shape, run


def _check_quantize(
    shape: tuple[int, ...], source: Format, dtype: Any, axis: int, block_size: int, scale_alg: int, rounding: str,
    dst_type_max: Any, max_low_bound: Any,
) -> tuple[Quantizer, int, float, tuple[int, ...]]:  # fmt: skip
    format = get_element_format(dtype)
    if source not in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64):
        raise invalid(f"x must be float16, bfloat16 or float32, got {source}")
    if not 1 <= len(shape) <= _MAX_RANK:
        raise invalid(f"x must have 1 to {_MAX_RANK} axes, got shape {shape}")
    axis, block_size, mode = as_axis(axis, len(shape)), _block_size(block_size), get_rounding(rounding)
    modes = (Rounding.EVEN, Rounding.AWAY, Rounding.FLOOR) if format.bits == 4 else (Rounding.EVEN,)
    if mode not in modes:
        raise invalid(f"rounding must be {' or '.join(modes)} for {format}, got {rounding!r}")
    if format.bits == 4 and shape[-1] % 2:
        raise invalid(f"the last axis of x must have an even length for {format}, got shape {shape}")
    if source.bits >= 32 and (block_size != BLOCK_SIZE or shape[axis] < BLOCK_SIZE):
        raise invalid(
            f"float32 x needs block_size {BLOCK_SIZE} and an axis at least that long, got block_size {block_size} and "
            f"length {shape[axis]}; float16 and bfloat16 have no such limit"
        )
    rule, largest = _scale_rule(format, block_size, scale_alg, dst_type_max, max_low_bound)
    quantizer = Quantizer(FLOAT32 if source == FLOAT64 else source, format, block_size, rule, mode)
    return quantizer, axis, largest, _scales_shape(shape, axis, block_size)


_remembered_check = lru_cache(maxsize=256, typed=True)(_check_quantize)


def _scale_rule(
    format: Format, block_size: int, scale_alg: Any, dst_type_max: Any, max_low_bound: Any
) -> tuple[ScaleRule, float]:
    """The rule, and the element value that it takes a block's largest magnitude to at most."""
    scale_alg = as_integer(scale_alg, "scale_alg")
    if scale_alg not in _SCALE_ALGS[format]:
        raise invalid(f"scale_alg must be {' or '.join(map(str, _SCALE_ALGS[format]))} for {format}, got {scale_alg}")
    if not isinstance(dst_type_max, Real) or (dst_type_max and not (format == E2M1 and 6 <= float(dst_type_max) <= 12)):
        raise invalid(f"dst_type_max must be 0, or 6 to 12 for {E2M1}, got {dst_type_max!r} for {format}")
    if not isinstance(max_low_bound, Real) or not 0 <= float(max_low_bound) <= FLOAT32.max_value:
        raise invalid(f"max_low_bound must be a finite float32 of at least 0, got {max_low_bound!r}")
    if max_low_bound and scale_alg != 1:
        raise invalid(f"max_low_bound must be 0 unless scale_alg is 1, got {max_low_bound!r}")
    if scale_alg != 2:
        return ScaleRule.CEIL if scale_alg else ScaleRule.FLOOR, format.max_value
    if block_size != BLOCK_SIZE:
        raise invalid(f"block_size must be {BLOCK_SIZE} with scale_alg 2, got {block_size}")
    largest = float(dst_type_max) or format.max_value
    return {6.0: ScaleRule.ABOVE_1_5, 7.0: ScaleRule.ABOVE_1_75}.get(largest, ScaleRule.CEIL_TO_MAX), largest


def get_element_format(dtype: Any, name: str = "dtype") -> Format:
    """An MX element type. "mxfp8" means e4m3fn, and "mxfp4" e2m1."""
    with suppress(CubeSimError):
        format = get_format(_USUAL_ELEMENTS.get(dtype.lower(), dtype) if isinstance(dtype, str) else dtype)
        if format in _SCALE_ALGS:
            return format
    raise invalid(f"{name} must be one of {', '.join(map(str, (*_SCALE_ALGS, *_USUAL_ELEMENTS)))}, got {dtype}")


def _block_size(block_size: Any) -> int:
    size = as_integer(block_size, "block_size", BLOCK_SIZE, MAX_BLOCK_SIZE)
    if size % BLOCK_SIZE:
        raise invalid(f"block_size must be a multiple of {BLOCK_SIZE}, got {size}")
    return size


def _scales_shape(shape: tuple[int, ...], axis: int, block_size: int) -> tuple[int, ...]:
    return (*shape[:axis], ceil_div(shape[axis], 2 * block_size), *shape[axis + 1 :], 2)


def _shaped(data: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    if data.shape not in (shape, (math.prod(shape),)):
        raise invalid(f"{name} must be {math.prod(shape)} bytes, flat or of shape {shape}, got shape {data.shape}")
    return data.reshape(shape)


def _dequantize(source: Format, format: Format, element: Value, scale: Value) -> Value:
    wide = F64 if format == FLOAT64 else F32
    value = decode(element, source).to(wide) * decode(scale, E8M0).to(wide)
    return encode(convert_value(value, (Conversion(format),)), format)
