"""Axes, shapes and raw bytes as users pass them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cubesim.errors import as_integer, invalid
from cubesim.formats.arrays import as_array, bits_of, format_of
from cubesim.formats.catalog import INT8, UINT8, Format


def as_axis(axis: Any, rank: int, name: str = "axis") -> int:
    """An axis of an array of this rank, counted from the front."""
    if not rank:
        raise invalid(f"a scalar has no {name}; pass an array of at least one dimension")
    return as_integer(axis, name, -rank, rank - 1) % rank


def as_bytes(data: Any, name: str, *labels: Format) -> np.ndarray:
    """A bytes object, a list of byte values, or an array of uint8, int8 or one of `labels`, as uint8."""
    if isinstance(data, bytes | bytearray | memoryview):
        return np.frombuffer(data, np.uint8)
    array = as_array(data, name)
    if isinstance(data, list | tuple) and array.dtype.kind == "i" and ((array >= 0) & (array < 256)).all():
        return array.astype(np.uint8)
    if format_of(array, name) not in (UINT8, INT8, *labels):
        raise invalid(f"{name} must be {' or '.join(map(str, (UINT8, *labels)))}, got {format_of(array, name)}")
    return bits_of(array)


def as_shape(shape: Any, name: str = "shape") -> tuple[int, ...]:
    """An integer or a sequence of them as a shape."""
    extents = shape if np.iterable(shape) and not isinstance(shape, str) else [shape]
    return tuple(as_integer(extent, f"each extent of {name}", 0) for extent in extents)


def check_broadcasts_to(given: tuple[int, ...], name: str, shape: tuple[int, ...]) -> None:
    if len(given) > len(shape) or any(n not in (1, full) for n, full in zip(given[::-1], shape[::-1], strict=False)):
        raise invalid(f"{name} has shape {given}, which does not broadcast to {shape}")


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"
