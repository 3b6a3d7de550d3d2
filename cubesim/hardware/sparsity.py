"""The 910B's 2:4 sparse int8 weights.

Each group of four weights along K is two values and two indices, each index 0 to 2. The device adds
`v0 * a[4g + i0] + v1 * a[4g + 1 + i1]` for group g.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from cubesim.errors import CubeSimError, as_integer, invalid
from cubesim.formats.arguments import as_axis, as_bytes
from cubesim.formats.arrays import allocate, as_array, format_of, tensors_in_tensors_out
from cubesim.formats.blocks import ceil_div, chunks
from cubesim.formats.catalog import INT8, UINT8, UINT16, UINT32, Format
from cubesim.formats.nibbles import pack_nibbles
from cubesim.hardware.layouts import from_layout, layout_shape, to_layout
from cubesim.jit.elementwise import elementwise
from cubesim.jit.loops import pointer, vectorized_numba_kernel
from cubesim.jit.spin_pool import spread
from cubesim.jit.threads import thread_count
from cubesim.jit.values import I32, U8, U16, U32, Value, maximum, minimum, where

GROUP = 4
_INDEX_SHIFTS = np.array([0, 2, 4, 6], np.uint8)
_TILE_BYTES = 8  # of one row's indices in the tiled layout
_CROWDED = 0x80  # beside a group's index nibble: it has more than two non-zeros
_OVERFLOW, _UNDEFINED = 1, 2  # faults of a group: a dense weight that leaves int8, and index 3
_FIRST, _SECOND, _BOTH = 0x00FF, 0xFF00, 0xFFFF  # masks for a group's pair of values
_PIECE_GROUPS = 1 << 16


@dataclass(frozen=True, eq=False, repr=False)
class SparseWeights:
    """An [n, k] int8 matrix as `values` [n, k/2] and `index` [n, k/8]: four 2-bit indices a byte, the first lowest.

    The arrays are held, not copied. Any indices but 3 are accepted, and mean what they do on the device.
    """

    values: np.ndarray
    index: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", _int8_matrix(self.values, "values", 2))
        object.__setattr__(self, "index", as_bytes(self.index, "index"))
        if self.index.shape != _index_shape(self.values):
            raise invalid(
                f"index must have shape {_index_shape(self.values)} for values of shape {self.values.shape}, got "
                f"{self.index.shape}; use pack_index for unpacked indices and SparseWeights.from_nz for tiled ones"
            )
        for _ in self.decoded():  # it refuses index 3
            pass

    @classmethod
    def from_nz(cls, values: Any, index_nz: Any) -> SparseWeights:
        """From indices in the device's tiled layout, flat or shaped."""
        values, tiles = _int8_matrix(values, "values", 2), as_bytes(index_nz, "index_nz")
        tiled_shape = layout_shape("zN", _index_shape(values), UINT8, c0=_TILE_BYTES)
        if tiles.size != math.prod(tiled_shape):
            raise invalid(
                f"index_nz must be {math.prod(tiled_shape)} bytes, as {tiled_shape}, for values of shape "
                f"{values.shape}, got {tiles.size}"
            )
        return cls(values, from_layout(tiles, "zN", _index_shape(values), c0=_TILE_BYTES))

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], 2 * self.values.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def index_nz(self) -> np.ndarray:
        """The index bytes as the device reads them: [ceil(k/64), ceil(n/16), 16, 8], padded with zeros."""
        return to_layout(self.index, "zN", c0=_TILE_BYTES)

    def to_dense(self) -> np.ndarray:
        """The [n, k] matrix that the device multiplies by.

        It is int8, unless both indices of some group pick one element and their values' sum needs int16.
        """
        dense = allocate(self.shape, INT8)
        for rows, (first, *others) in self.decoded():
            if others and dense.dtype == np.int8:
                dense = dense.astype(np.int16)
            dense[rows] = np.add(first, others[0], dtype=np.int16) if others else first
        return dense

    def decoded(self) -> Iterator[tuple[slice, tuple[np.ndarray, ...]]]:
        """Chunks of rows, each as int8 matrices that add up to it: one, or else one for each value of a group."""
        for (rows,) in chunks(self.shape[:1], weight=self.shape[1]):
            values, index = self.values[rows], self.index[rows]
            dense, faults = _decode(values, index)
            if faults & _UNDEFINED:
                row, slot = np.argwhere(unpack_index(index, values.shape[1]) == 3)[0]
                row, start = rows.start + row, GROUP * (slot // 2)
                raise invalid(
                    f"index[{row}, {slot // len(_INDEX_SHIFTS)}] holds a 3, for the weights at "
                    f"[{row}, {start}:{start + GROUP}]; the device defines only indices 0, 1 and 2"
                )
            yield rows, tuple(_decode(values, index, kept)[0] for kept in (_FIRST, _SECOND)) if faults else (dense,)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("SparseWeights are compressed; use sparse_matmul, .values and .index_nz(), or .to_dense()")

    def __repr__(self) -> str:
        return f"SparseWeights(shape={self.shape})"


def sparse_compress(w: Any, *, prune: bool | str = False) -> SparseWeights:
    """Compress an [n, k] int8 matrix that has at most two non-zeros in each group of four along k.

    A fuller group is refused unless `prune` says which two stay: True or "magnitude" for the largest (the earlier on a
    tie), or "first" for the first two non-zeros, as the vendor's encoder does.
    """
    w = _int8_matrix(w, "w", GROUP)
    if not isinstance(prune, bool | np.bool_ | str) or prune not in (False, True, "magnitude", "first"):
        raise invalid(f"prune must be False, True, 'magnitude' or 'first', got {prune!r}")
    values = allocate((len(w), w.shape[1] // 2), INT8)
    index = allocate(_index_shape(values), UINT8)
    for (rows,) in chunks(w.shape[:1], weight=w.shape[1]):
        groups = _words(w[rows], UINT32)
        if prune in (True, "magnitude"):
            groups = elementwise(_keep_largest, (), [groups], allocate(groups.shape, UINT32))
        nibbles = elementwise(_index_nibble, (not prune,), [groups], allocate(groups.shape, UINT8))
        if nibbles.max(initial=0) >= _CROWDED:
            raise _crowded(w)
        elementwise(_value_pair, (), [groups, nibbles], _words(values[rows], UINT16))
        index[rows] = pack_nibbles(nibbles)
    return SparseWeights(values, index)


def _crowded(w: np.ndarray) -> CubeSimError:
    crowded = np.array([np.count_nonzero(row.reshape(-1, GROUP), axis=1) > 2 for row in w])
    row, group = np.unravel_index(crowded.argmax(), crowded.shape)
    start, stop = GROUP * group, GROUP * (group + 1)
    return invalid(
        f"w[{row}, {start}:{stop}] is {w[row, start:stop].tolist()}, but a 2:4 group has at most two non-zeros "
        f"({crowded.sum()} of {crowded.size} groups have more); sparse_compress(w, prune=True) keeps the largest"
    )


@tensors_in_tensors_out
def pack_index(indices: Any) -> np.ndarray:
    """Indices 0 to 2 along the last axis, four to a byte with the first in bits 1-0. Spare bits are zero."""
    indices = as_array(indices, "indices")
    count = indices.shape[as_axis(-1, indices.ndim)]
    if indices.dtype.kind not in "iu":
        raise invalid(f"indices must be integers, got {indices.dtype}")
    if (wrong := np.argwhere((indices < 0) | (indices > 2))).size:
        raise invalid(f"indices must be 0, 1 or 2, got {indices[tuple(wrong[0])]} at {wrong[0].tolist()}")
    fields = np.zeros((*indices.shape[:-1], count + count % 2), np.uint8)
    fields[..., :count] = indices
    return pack_nibbles(fields[..., 0::2] | (fields[..., 1::2] << 2))


@tensors_in_tensors_out
def unpack_index(index: Any, count: int | None = None) -> np.ndarray:
    """The first `count` (by default all) 2-bit fields of the bytes along the last axis, as uint8."""
    index = as_bytes(index, "index")
    most = len(_INDEX_SHIFTS) * index.shape[as_axis(-1, index.ndim)]
    fields = ((index[..., None] >> _INDEX_SHIFTS) & 3).reshape(*index.shape[:-1], most)
    return fields if count is None else fields[..., : as_integer(count, "count", 0, most)]


def _int8_matrix(x: Any, name: str, column_multiple: int) -> np.ndarray:
    x = as_array(x, name)
    if format_of(x, name) != INT8:
        raise invalid(f"{name} must be int8, the only type that the device has 2:4 sparsity for, got {x.dtype}")
    if x.ndim != 2 or x.shape[1] % column_multiple:
        raise invalid(
            f"{name} must be a matrix whose row length is a multiple of {column_multiple}, got shape {x.shape}"
        )
    return x


def _index_shape(values: np.ndarray) -> tuple[int, int]:
    return values.shape[0], ceil_div(values.shape[1], len(_INDEX_SHIFTS))


def _words(x: np.ndarray, format: Format) -> np.ndarray:
    return np.ascontiguousarray(x).view(format.dtype)


def _decode(values: np.ndarray, index: np.ndarray, kept: int = _BOTH) -> tuple[np.ndarray, int]:
    """The dense matrix of the `kept` values of each group, and the faults met in any group."""
    rows, groups = len(values), values.shape[1] // 2
    dense, piece_rows = allocate((rows, GROUP * groups), INT8), max(_PIECE_GROUPS // max(groups, 1), 1)
    faults = np.zeros(max(ceil_div(rows, piece_rows), 1), np.int64)
    arrays = np.ascontiguousarray(values), np.ascontiguousarray(index), dense, faults
    threads = thread_count() if len(faults) > 1 else 1
    spread(_decode_rows, len(faults), threads, piece_rows, rows, groups, kept, *arrays)
    return dense, int(np.bitwise_or.reduce(faults))


@vectorized_numba_kernel
def _decode_rows(
    piece: int, _scratch: int, piece_rows: int, rows: int, groups: int, kept: int, values: int, index: int, dense: int,
    faults: int,
) -> None:  # fmt: skip
    """By words: an index byte places four values, which make eight weights."""
    found = 0
    for row in range(piece * piece_rows, min((piece + 1) * piece_rows, rows)):
        row_values, row_dense = values + 2 * groups * row, dense + GROUP * groups * row
        nibbles = pointer(index + ceil_div(groups, 2) * row, np.uint8)
        for i in range(groups // 2):
            four = pointer(row_values, np.int32)[i]
            low, high = four & kept, four >> 16 & kept
            pointer(row_dense, np.int64)[i] = _weights(low, nibbles[i] & 15) | _weights(high, nibbles[i] >> 4) << 32
            found |= _faults(low, nibbles[i] & 15) | _faults(high, nibbles[i] >> 4)
        if groups % 2:
            pair, nibble = pointer(row_values, np.uint16)[groups - 1] & kept, nibbles[groups // 2] & 15
            pointer(row_dense, np.uint32)[groups - 1] = _weights(pair, nibble)
            found |= _faults(pair, nibble)
    pointer(faults, np.int64)[piece] = found


def _weights(pair: int, nibble: int) -> int:
    """A group's four weights as the bytes of a word, from its two values and its two indices."""
    first, second = nibble & 3, (nibble >> 2) + 1
    word = ((pair & 255) << 8 * first) + ((pair >> 8) << 8 * second)
    return word & 255 << 8 * first if first == second else word


def _faults(pair: int, nibble: int) -> int:
    first, second = nibble & 3, (nibble >> 2) + 1
    total = (pair & 255) + (pair >> 8)
    wraps = (total ^ pair) & (total ^ pair >> 8) & 128  # the sum's sign is that of neither value
    return (_UNDEFINED if first == 3 or second == GROUP else 0) | (_OVERFLOW if first == second and wraps else 0)


def _positions(nibble: Value) -> tuple[Value, Value]:
    word = nibble.to(U32)
    return word & 3, ((word >> 2) & 3) + 1


def _byte(word: Value, position: Value | int) -> Value:
    return (word << (24 - 8 * position)).bits >> 24


def _keep_largest(group: Value) -> Value:
    # A rank is the magnitude, then earliness, so no two are equal.
    ranks = [abs(_byte(group, i)) * GROUP - i for i in range(GROUP)]
    highs, lows = ([pick(*ranks[:2]), pick(*ranks[2:])] for pick in (maximum, minimum))
    second = maximum(minimum(*highs), maximum(*lows))
    first, *others = (where(rank >= second, group & (255 << 8 * i), 0) for i, rank in enumerate(ranks))
    return sum(others, first)


def _index_nibble(flag_crowded: bool, group: Value) -> Value:
    present = [_byte(group, i) != 0 for i in range(GROUP)]
    first = where(present[0], 0, where(present[1], 1, present[2].to(I32) * 2))
    second = where(present[3], 2, first * 0)
    second = where(present[2] & (first < 2), 1, second)
    second = where(present[1] & present[0], 0, second)
    count = sum((each.to(I32) for each in present[1:]), present[0].to(I32))
    nibble = first | second << 2
    return (where(count > 2, nibble | _CROWDED, nibble) if flag_crowded else nibble).to(U8)


def _value_pair(group: Value, nibble: Value) -> Value:
    first, second = _positions(nibble)
    # A lone non-zero at 1 or 2 has second index 0, which picks an element again or an earlier one.
    return ((_byte(group, first) & 255) | where(second > first, _byte(group, second) << 8, 0)).to(U16)
