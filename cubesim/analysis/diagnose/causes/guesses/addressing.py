"""Guesses that a buffer was read at the wrong addresses."""

import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.guess import Guess, buffers_of, misreading, operands, product_at, with_all
from cubesim.analysis.diagnose.causes.guesses.walks import Walk, broadcasts, in_memory, other_pitches, walked
from cubesim.analysis.diagnose.causes.hypothesis import runs
from cubesim.analysis.diagnose.causes.mismatch import TILE_SIZES
from cubesim.formats.arrays import bits_of
from cubesim.formats.blocks import round_up
from cubesim.ops.invocation import Invocation
from cubesim.ops.products import Head
from cubesim.report.display import counted

_MOST_ROWS = 130
_SHORT_OFFSETS = 1 << 16
_ALIGNMENTS = (8, 16, 32, 64, 128, 256, 512)


def taken(axis: int, indices: np.ndarray, x: np.ndarray) -> np.ndarray:
    return bits_of(x).take(indices, axis, mode="clip").view(x.dtype)


def batches(invocation: Invocation) -> Iterator[Guess]:
    names, first = invocation.call.roles.axes, product_at(invocation.call, 0)
    page_size = first.storage.page_size if isinstance(first, Head) and first.storage else None
    for buffer in operands(invocation):
        x = buffer.array
        for axis in (axis for axis in range(x.ndim - 2) if x.shape[axis] > 1):
            if not axis and page_size in x.shape[1:-1]:
                cause = Cause.WRONG_PAGE
            elif len(names) == x.ndim and names[axis] == "head":
                cause = Cause.WRONG_HEAD
            else:
                cause = Cause.WRONG_EXPERT if first and first.label.kind == "expert" else Cause.WRONG_BATCH
            guess, own = misreading(invocation, buffer, cause), np.arange(x.shape[axis])
            readings = {"index 0": 0 * own, "the next index": np.roll(own, -1), "the index before": np.roll(own, 1)}
            for words, indices in readings.items():
                yield guess(f"Along its axis {axis}, {buffer.name} was read at {words}", taken, axis, indices)


def ignored_strides(invocation: Invocation) -> Iterator[Guess]:
    """An argument is a slice of a wider array, whose other values the kernel read too."""
    for buffer in buffers_of(invocation):
        x = buffer.array
        span = x.itemsize + sum((extent - 1) * stride for extent, stride in zip(x.shape, x.strides, strict=True))
        if not x.flags.c_contiguous and min(x.strides) > 0 and span > x.nbytes:
            explanation = f"Operand {buffer.name} is a strided view, but was read as if it were contiguous"
            yield misreading(invocation, buffer, Cause.WRONG_STRIDE)(explanation, _as_contiguous)


def _as_contiguous(x: np.ndarray) -> np.ndarray:
    return as_strided(bits_of(x), (x.size,), (x.itemsize,), writeable=False).view(x.dtype).reshape(x.shape)


def strides(invocation: Invocation) -> Iterator[Guess]:
    """The usual ones, for operands whose addresses cannot be solved for."""
    buffers = [each for each in operands(invocation) if each.array.size > each.array.shape[-1]]
    extents = {extent for buffer in operands(invocation) for extent in buffer.array.shape[-2:]}
    for buffer in buffers:
        x, guess = in_memory(buffer.array), misreading(invocation, buffer, Cause.WRONG_STRIDE)
        (height, width), rows = x.shape[-2:], f"The rows of {buffer.name}"
        padded = _padded(width)
        others = {width + gap for gap in (-16, -8, -1, 1, 8, 16, 32) if width + gap > 0}
        others |= {
            width // 2,
            2 * width,
            width // 16 * 16,
            *extents,
            *(size for size in TILE_SIZES[:5] if size < width),
        }
        for stride in (*padded, *sorted(others - {*padded, 0, width})):
            explanation = f"{rows} were read {stride} elements apart, not {width}"
            for extent in {height, x.size // width if stride in padded or height == 1 else height} - {1}:
                yield guess(explanation, walked, Walk(width, extent, stride), "zeros")
        alike = tuple(each for each in buffers if in_memory(each.array).shape[-1] == width)
        for stride in padded:
            explanation = f"{rows} were padded to {stride} elements, but read {width} apart"
            yield guess(explanation, walked, Walk(width, step=stride, stored=True), "zeros")
            if len(alike) > 1 and buffer is alike[0]:
                names, walk = " and ".join(each.name for each in alike), Walk(width, sys.maxsize, stride)
                explanation = f"The rows of {names} were read {stride} elements apart, not {width}"
                yield Guess(Cause.WRONG_STRIDE, explanation, partial(with_all, alike, walked, walk, "zeros"))


def broadcast_strides(invocation: Invocation) -> Iterator[Guess]:
    """A kernel copies a broadcast operand out to every row, where it may pad the copies unlike the other operand's."""
    shape, roles = invocation.plan.shape, invocation.call.roles
    if len(shape) < 2 or invocation.plan.depth > 1 or roles.factors:
        return

    def copied(walk: Walk, x: np.ndarray) -> np.ndarray:
        return walked(walk, "zeros", np.ascontiguousarray(np.broadcast_to(x, shape)))

    width = shape[-1]
    for buffer in buffers_of(invocation):
        if 1 < buffer.array.size < math.prod(shape) and broadcasts(buffer.array.shape, shape):
            guess = misreading(invocation, buffer, Cause.WRONG_STRIDE)
            for walk in (each for pitch in _padded(width) for each in other_pitches(width, pitch)):
                yield guess(f"The broadcast rows of {buffer.name} {walk.pitches('elements')}", copied, walk)


def _padded(width: int) -> list[int]:
    return sorted({round_up(width, size) for size in _ALIGNMENTS if size <= 8 * width} - {width})


def offsets(invocation: Invocation) -> Iterator[Guess]:
    for buffer in operands(invocation):
        x, name, guess = in_memory(buffer.array), buffer.name, misreading(invocation, buffer, Cause.WRONG_OFFSET)
        for size in (size for size in dict.fromkeys((1, x.shape[-1], 2, 4, 8, 16, 32)) if size < x.size):
            for shift, words in ((size, "far on"), (-size, "early")):
                explanation = f"Operand {name} was read {counted(size, 'element')} too {words}"
                yield guess(explanation, walked, Walk(shift=shift), "zeros")
        for unit, size in {"elements": _SHORT_OFFSETS, "bytes": _SHORT_OFFSETS // x.itemsize}.items():
            if size < x.size:
                explanation = f"The offset into {name} wrapped round at {_SHORT_OFFSETS:,} {unit}, as in 16 bits"
                yield guess(explanation, walked, Walk(1, x.size, step=0, tile=size), "zeros")
        for axis in range(-min(x.ndim, 2), 0):
            for size in (size for size in (1, *TILE_SIZES) if size < x.shape[axis]):
                explanation = f"Every tile read the first {counted(size, ('row', 'column')[axis])} of {name}"
                walk = Walk(x.shape[-1] if axis == -2 else 1, x.shape[axis], step=0, tile=size)
                yield guess(explanation, walked, walk, "zeros")


def missing_halos(invocation: Invocation) -> Iterator[Guess]:
    """A row of an image that two tiles share was taken for padding."""
    roles = invocation.call.roles
    images = [name for name, layout in zip(roles.factors, roles.layouts, strict=False) if layout == "image"]
    for buffer in (each for each in operands(invocation) if each.name in images[:1] and roles.image_rank > 1):
        height = buffer.array.shape[-2]
        periodic = [
            slice(start, None, step) for step in (2, 4, 8, 16, 32) if 2 * step <= height for start in (step - 1, step)
        ]
        for rows in (*periodic, *(slice(row, row + 1) for row in range(min(height, _MOST_ROWS)))):
            explanation = f"Rows {runs(np.arange(height)[rows])} of {buffer.name} were taken for padding"
            yield replace(buffer.guess(Cause.WRONG_PADDING, explanation, zeroed, np.s_[..., rows, :]), freedom=8)


def zeroed(index: tuple[Any, ...], x: np.ndarray) -> np.ndarray:
    copy = x.copy()
    bits_of(copy)[index] = 0
    return copy


def short_sums(invocation: Invocation) -> Iterator[Guess]:
    """Where the single products are not to be had: the last K block, all but that, the first and the second."""
    factors = invocation.call.roles.factors
    if invocation.plan.depth <= 1:
        return
    for buffer in (each for each in operands(invocation) if each.name in factors[:1] or not factors):
        k = buffer.array.shape[-1]
        ranges = {((k - 1) // size * size, k) for size in (1, 8, *TILE_SIZES)}
        if factors:
            ranges |= {(0, start) for start, _ in ranges}
            ranges |= {(block * size, (block + 1) * size) for size in TILE_SIZES for block in (0, 1)}
        for start, stop in sorted((start, stop) for start, stop in ranges if 0 < stop - start < k and stop <= k):
            words = f"The terms of k = {start}:{stop} of {k}" if factors else f"Columns {start}:{stop} of {buffer.name}"
            absent = partial(buffer.with_elements, zeroed, np.s_[..., start:stop])
            yield Guess(Cause.DROPPED_K_RANGE, f"{words} are missing", absent, freedom=4)
            if factors:
                yield Guess(
                    Cause.DOUBLED_K_RANGE, f"{words} were added twice", absent, baseline=dict, weight=-1, freedom=4
                )
