"""Arrays seen as batches of matrices, without moving any data.

Each of a view's three indices runs over one or more axes, each with its own stride. That covers transposes,
broadcasting, folded batch axes, and im2col in any K order. Axes also move a set of coordinates, packed into one
word; an element whose coordinates leave their bounds reads as zero, which is how padding works.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.catalog import Format, get_format
from cubesim.jit.values import I32, I64, Type, Value, as_value


class Strided(NamedTuple):
    """An array without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    def axes(self, shape: tuple[int, ...] | None = None) -> list[Axis]:
        """One axis per axis, after broadcasting to `shape`."""
        own = [stride if extent != 1 else 0 for extent, stride in zip(self.shape, self.strides, strict=True)]
        shape = self.shape if shape is None else shape
        return [Axis(*pair) for pair in zip(shape, [0] * (len(shape) - len(own)) + own, strict=True)]

    def span(self) -> tuple[int, int]:
        """The byte offsets between which the array's memory lies."""
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return low, high + self.dtype.itemsize


def strided(x: np.ndarray) -> Strided:
    return Strided(x.shape, x.strides, x.dtype)


class Axis(NamedTuple):
    extent: int
    stride: int  # in bytes
    move: int = 0  # of the packed coordinates


def merged(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The same index in as few axes as possible. Axes are listed slowest first."""
    result: list[Axis] = []
    for axis in axes:
        if result and result[-1][1:] == (axis.stride * axis.extent, axis.move * axis.extent):
            result[-1] = Axis(result[-1].extent * axis.extent, axis.stride, axis.move)
        elif axis.extent != 1:
            result.append(axis)
    return tuple(result) or (Axis(1, 0),)


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


@dataclass
class Bounds:
    """Coordinates packed into one word, each under a guard bit that is set exactly while it is not negative."""

    origin: int = 0
    limits: int = 0
    guards: int = 0

    def add(self, first: int, last: int, length: int) -> int:
        """Add a coordinate that runs from `first` to `last` and is valid below `length`. Returns its unit move."""
        if first >= 0 and last < length:
            return 0
        unit = 1 << self.guards.bit_length()
        guard = unit << max(length - first, last + 1, length).bit_length()
        if guard.bit_length() > 62:
            raise invalid("the padded input is too large: the product of its extents must stay below 2^54")
        self.origin += guard + first * unit
        self.limits += length * unit
        self.guards += guard
        return unit

    def contain(self, vector_coordinates: Value, coordinates: Value) -> Value:
        """In generated code, whether the sums of these coordinates are within bounds."""
        shifted = coordinates + self.origin
        low, high, guards = (
            as_value(x, I64).to(vector_coordinates.type) for x in (shifted, shifted - self.limits, self.guards)
        )
        return ((~(vector_coordinates + low) | (vector_coordinates + high)) & guards) == 0

    @property
    def type(self) -> Type:
        """An integer type that holds the coordinates."""
        return I32 if self.guards < 2**31 else I64


@dataclass(frozen=True)
class View:
    """`array` as a batch of matrices."""

    array: Strided
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    offset: int = 0
    bounds: Bounds | None = None

    @classmethod
    def of(
        cls,
        array: Strided,
        batch: Iterable[Axis],
        rows: Iterable[Axis],
        columns: Iterable[Axis],
        offset: int = 0,
        bounds: Bounds | None = None,
    ) -> View:
        return cls(
            array, merged(batch), merged(rows), merged(columns), offset, bounds if bounds and bounds.guards else None
        )

    @property
    def item_size(self) -> int:
        return self.array.dtype.itemsize

    @property
    def format(self) -> Format:
        return get_format(self.array.dtype)

    def transposed(self) -> View:
        return replace(self, rows=self.columns, columns=self.rows)

    def geometry(self) -> Geometry:
        indices = [Index(size_of(axes), len(axes), axes[::-1]) for axes in (self.batch, self.rows, self.columns)]
        return Geometry(self.offset, self.item_size, *self.array.span(), self.bounds or Bounds(), *indices)


@dataclass(frozen=True)
class Index:
    size: int
    axis_count: int
    axes: tuple[Axis, ...]  # fastest first


@dataclass(frozen=True)
class Geometry:
    """A `View` as kernels read it."""

    offset: int
    item_size: int
    low: int  # the array's memory lies between these byte offsets
    high: int
    bounds: Bounds
    batch: Index
    rows: Index
    columns: Index
