"""Operands for an operator, from what tensor files hold or from a shape alone."""

import math
from collections.abc import Sequence

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.arguments import shape_text
from cubesim.formats.arrays import allocate, format_of
from cubesim.formats.blocks import blocks, ceil_div, chunks, part
from cubesim.formats.catalog import FLOAT32, INT8, INT32, UINT8, Format
from cubesim.formats.convert import cast, widen
from cubesim.formats.mx import BLOCK_SIZE, MXArray
from cubesim.hardware.sparsity import SparseWeights

_DRAWN_AT_ONCE = 1 << 22


def random_tensor(shape: tuple[int, ...], format: Format, seed: int | Sequence[int]) -> np.ndarray:
    """Standard normal floats, or uniform integers of at most 8 bits."""
    if np.min(seed) < 0:
        raise invalid(f"the seed must not be negative, got {np.min(seed)}")
    generator, x = np.random.default_rng(seed), allocate(shape, format, "the random tensor")
    byte = INT8 if format.signed else UINT8
    low, high = int(max(format.min_value, byte.min_value)), int(min(format.max_value, byte.max_value))
    for chunk in blocks(x.size, _DRAWN_AT_ONCE):
        flat = x.reshape(-1)[chunk]
        if format.is_integer:
            flat[...] = cast(generator.integers(low, high, flat.size, np.int16, endpoint=True), format)
        else:
            flat[...] = cast(generator.standard_normal(flat.size, np.float32), format)
    return x


def plausible_scales(normal: np.ndarray) -> np.ndarray:
    """Positive, and of the size that undoes the range of random int8 operands, as real scales would."""
    return (0.5 + abs(normal)) / 128


def addend_format(factors: Format) -> Format:
    """That of a bias beside such operands."""
    if factors.is_integer:
        return INT32
    return factors if factors.bits >= 16 else FLOAT32


def cast_within_range(x: np.ndarray, format: Format, name: str) -> np.ndarray:
    """A reference would start from the result, so no report would show an overflow here."""
    if format_of(x, name).is_integer != format.is_integer:
        raise invalid(f"{name} holds {x.dtype}, not {format}; if those are its bits, add :{format} to its name")
    result, lost = cast(x, format), 0
    for chunk in chunks(x.shape, weight=4):
        before, after = widen(part(x, chunk)), widen(part(result, chunk))
        beyond = before != after if format.is_integer else np.isfinite(before) & ~np.isfinite(after)
        lost += int(np.count_nonzero(beyond))
    if lost:
        raise invalid(f"{name} has {lost:,} {'value' if lost == 1 else 'values'} beyond the range of {format}")
    return result


def mx_as_stored(elements: np.ndarray, scales: np.ndarray, axis: int, transposed: bool, name: str) -> MXArray:
    """Scales come in pairs along K, which is `axis`. They are `transposed` if the elements' file was."""
    shape = [*np.atleast_2d(elements).shape, 2]
    shape[axis - 1] = ceil_div(shape[axis - 1], 2 * BLOCK_SIZE)
    if transposed:
        shape[-3:-1] = shape[-2], shape[-3]
    if scales.shape not in (tuple(shape), (math.prod(shape),)):
        raise invalid(f"{name} must be {shape_text(shape)} bytes, got {shape_text(scales.shape)}")
    scales = scales.reshape(shape)
    return MXArray(elements, scales.swapaxes(-2, -3) if transposed else scales, axis)


def sparse_as_stored(values: np.ndarray, index: np.ndarray) -> SparseWeights:
    """A flat index is in the device's tiled order."""
    return SparseWeights(values, index) if index.ndim == 2 else SparseWeights.from_nz(values, index)
