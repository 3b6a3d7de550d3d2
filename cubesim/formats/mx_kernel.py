"""The kernels of MX quantisation: find each block's largest magnitude, choose its scale, round its elements."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cubesim.formats.arrays import allocate
from cubesim.formats.blocks import ceil_div, round_up
from cubesim.formats.catalog import BFLOAT16, E8M0, FLOAT16, FLOAT32, Format, Rounding
from cubesim.formats.codec import decode, encode, storage_type
from cubesim.formats.rounding import round_to
from cubesim.jit.compiler import Body, Kernel, kernel
from cubesim.jit.flow import Variable, loop
from cubesim.jit.loops import call, clear_bytes, copy_bytes, numba_kernel, pointer
from cubesim.jit.memory import Pointer, local_array
from cubesim.jit.records import pack
from cubesim.jit.spin_pool import spread
from cubesim.jit.target import target
from cubesim.jit.threads import thread_count
from cubesim.jit.values import F32, F64, I32, U8, Value, as_value, constant, maximum, minimum, where

_PIECE_ELEMENTS = 1 << 16
_UNINTERRUPTED_ELEMENTS = 1 << 24
_STRIP_COLUMNS = 1024
_NAN_SCALE = 0xFF
_FRACTION_MASK = (1 << FLOAT32.fraction_bits) - 1


class ScaleRule(Enum):
    """How a block's largest magnitude `amax` gives its scale."""

    FLOOR = auto()  # scale_alg 0, the OCP rule: floor(log2 amax) - emax
    CEIL = auto()  # scale_alg 1: ceil(log2(amax / largest element))
    ABOVE_1_5 = auto()  # scale_alg 2, dst_type_max 6: FLOOR, doubled if the significand in bf16 exceeds 1.5
    ABOVE_1_75 = auto()  # scale_alg 2, dst_type_max 7: the same with 1.75
    CEIL_TO_MAX = auto()  # scale_alg 2, any other dst_type_max: ceil(log2(amax / dst_type_max))


_BFLOAT16_CARRIES = {ScaleRule.ABOVE_1_5: 0x3F, ScaleRule.ABOVE_1_75: 0x1F}


@dataclass(frozen=True)
class Quantizer:
    """What a kernel is compiled for."""

    source: Format
    format: Format
    block_size: int
    rule: ScaleRule
    rounding: Rounding

    def magnitude(self, codes: Value) -> Value:
        """The bits of |x| in float32, which order as the magnitudes do, with NaN on top."""
        return abs(decode(codes, self.source)).bits

    def scale(self, amax: Value, reciprocal: Value, low_bound: Value) -> tuple[Value, Value]:
        """The scale byte and the elements' multiplier, from the bits of the largest magnitude."""
        if self.rule in (ScaleRule.CEIL, ScaleRule.CEIL_TO_MAX):
            ratio = (maximum(amax.view(F32), low_bound) * reciprocal).bits
            exponent, fraction = ratio >> 23, ratio & _FRACTION_MASK
            up = (exponent > 0) & (exponent < 254) & (fraction > 0)
            if self.rule is ScaleRule.CEIL:
                up |= (exponent == 0) & (fraction > 1 << 22)
            vanishes = amax == 0
            scale = where(vanishes, 0, exponent + up.to(I32))
        else:
            top = amax
            if self.rule is not ScaleRule.FLOOR:
                top = round_to(amax.view(F32), BFLOAT16).bits if self.source == FLOAT16 else amax
                top += _BFLOAT16_CARRIES[self.rule] << 16
            scale = maximum((top >> 23) - self.format.max_exponent, 0)
            vanishes = scale == 0
        special = amax >= constant(math.inf, F32).bits
        multiplier = maximum(((254 - scale) << 23).view(F32), E8M0.smallest)
        return where(special, _NAN_SCALE, scale).to(U8), where(special, math.nan, where(vanishes, 0, multiplier))

    def elements(self, codes: Value, multiplier: Value) -> Value:
        scaled = decode(codes, self.source) * multiplier
        if self.source == BFLOAT16 and self.rounding is Rounding.FLOOR:
            # The device multiplies in bf16. Only floor can tell a product that underflows there from one that does not.
            scaled = round_to(scaled, BFLOAT16)
        return encode(round_to(scaled, self.format, self.rounding, saturate=True), self.format)


@dataclass(frozen=True)
class _Job:
    """A contiguous array [outer, length, width], in blocks along its middle axis."""

    kernel: int
    tasks: int
    piece_tasks: int
    length: int
    width: int
    blocks: int
    block_size: int
    item_size: int
    largest: float
    low_bound: float


class _Plan(NamedTuple):
    order: tuple[int, ...] | None  # of the axes in memory, unless it is their own
    pairs_shape: tuple[int, ...]
    kernel: Kernel
    job: np.ndarray
    pieces: int


def quantize(
    x: np.ndarray, axis: int, quantizer: Quantizer, largest: float, low_bound: float
) -> tuple[np.ndarray, np.ndarray]:
    """The elements, and the scale bytes in their paired layout."""
    order, pairs_shape, driver, job, pieces = _plan(x.shape, x.strides, axis, quantizer, largest, low_bound)
    x = np.ascontiguousarray(x.transpose(order) if order else x)
    elements, pairs = allocate(x.shape, quantizer.format), np.zeros(pairs_shape, np.uint16)
    if pieces:
        threads = thread_count() if pieces > 1 else 1
        spread(driver, pieces, threads, job, x, elements, pairs, brief=x.size <= _UNINTERRUPTED_ELEMENTS)
    if order:
        back = np.argsort(order)
        elements, pairs = elements.transpose(back), np.ascontiguousarray(pairs.transpose(back))
    return elements, pairs[..., None].view(np.uint8)


@lru_cache(maxsize=256)
def _plan(
    shape: tuple[int, ...], strides: tuple[int, ...], axis: int, quantizer: Quantizer, largest: float, low_bound: float
) -> _Plan:
    order = sorted(range(len(shape)), key=lambda each: -abs(strides[each]))
    if math.prod(shape[each] for each in order[order.index(axis) + 1 :]) < _lanes():
        order.append(order.pop(order.index(axis)))
    shape, axis = tuple([shape[each] for each in order]), order.index(axis)
    outer, length, width = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    size, blocks = quantizer.block_size, ceil_div(length, quantizer.block_size)
    driver, piece = (_along_rows, _row_blocks) if width == 1 else (_down_columns, _column_blocks)
    job = _Job(
        kernel=piece(quantizer).address,
        tasks=outer * blocks * ceil_div(width, _STRIP_COLUMNS),
        piece_tasks=ceil_div(_PIECE_ELEMENTS, size * min(width or 1, _STRIP_COLUMNS)),
        length=length,
        width=width,
        blocks=blocks,
        block_size=size,
        item_size=quantizer.source.dtype.itemsize,
        largest=largest,
        low_bound=low_bound,
    )
    pairs_shape = (*shape[:axis], ceil_div(blocks, 2), *shape[axis + 1 :])
    moved = None if order == sorted(order) else tuple(order)
    return _Plan(moved, pairs_shape, driver, pack(job), ceil_div(job.tasks, job.piece_tasks))


@numba_kernel
def _along_rows(piece: int, scratch: int, job: _Job, x: int, elements: int, scales: int) -> None:
    """Blocks that are contiguous in memory. A task is one block."""
    start, stop = piece * job.piece_tasks, min((piece + 1) * job.piece_tasks, job.tasks)
    whole, rest = job.length // job.block_size, job.length % job.block_size
    for row in range(start // job.blocks, ceil_div(stop, job.blocks)):
        first, last = max(start - row * job.blocks, 0), min(stop - row * job.blocks, job.blocks)
        at, row_scales = row * job.length + first * job.block_size, scales + row * round_up(job.blocks, 2)
        call(job.kernel, job, x + at * job.item_size, elements + at, row_scales + first, min(last, whole) - first)
        if last > whole:  # the ragged block is filled with zeros
            at, codes = row * job.length + whole * job.block_size, scratch + job.block_size * job.item_size
            clear_bytes(scratch, job.block_size * job.item_size)
            copy_bytes(scratch, x + at * job.item_size, rest * job.item_size)
            call(job.kernel, job, scratch, codes, row_scales + whole, 1)
            copy_bytes(elements + at, codes, rest)


@numba_kernel
def _down_columns(piece: int, scratch: int, job: _Job, x: int, elements: int, scales: int) -> None:
    """Blocks that run down rows at least a vector wide. A task is one block of a strip of columns."""
    strips = ceil_div(job.width, _STRIP_COLUMNS)
    for task in range(piece * job.piece_tasks, min((piece + 1) * job.piece_tasks, job.tasks)):
        matrix, block, strip = task // strips // job.blocks, task // strips % job.blocks, task % strips
        left, right = strip * job.width // strips, (strip + 1) * job.width // strips
        at = (matrix * job.length + block * job.block_size) * job.width + left
        rows = min(job.block_size, job.length - block * job.block_size)
        call(job.kernel, job, x + at * job.item_size, elements + at, scratch, rows, right - left)
        pairs = pointer(scales + 2 * (matrix * ceil_div(job.blocks, 2) + block // 2) * job.width, np.uint8)
        for column in range(left, right):
            pairs[2 * column + block % 2] = pointer(scratch, np.uint8)[column - left]


def _lanes() -> int:
    return target().vector_bytes // 4


def _limits(job: _Job) -> tuple[Value, Value]:
    return 1 / as_value(job.largest, F64).to(F32), as_value(job.low_bound, F64).to(F32)


@kernel
def _row_blocks(quantizer: Quantizer) -> Body:
    size, lanes = quantizer.block_size, _lanes()

    def quantize_blocks(job: _Job, x: Value, elements: Value, scales: Value, count: Value) -> None:
        limits = _limits(job)
        for block in loop(0, count):
            source, codes = (
                Pointer(x, storage_type(quantizer.source)) + block * size,
                Pointer(elements, U8) + block * size,
            )
            amax = Variable(constant(0, I32, lanes))
            for i in range(0, size, lanes) if size == 2 * lanes else loop(0, size, lanes):
                amax.value = maximum(amax.value, quantizer.magnitude((source + i).load(lanes)))
            Pointer(scales, U8)[block], multiplier = quantizer.scale(amax.value.max(), *limits)
            for i in range(0, size, lanes) if size == 2 * lanes else loop(0, size, lanes):
                (codes + i).store(quantizer.elements((source + i).load(lanes), multiplier))

    return quantize_blocks


@kernel
def _column_blocks(quantizer: Quantizer) -> Body:
    lanes = _lanes()

    def quantize_strip(job: _Job, x: Value, elements: Value, scales: Value, rows: Value, columns: Value) -> None:
        limits, source = _limits(job), Pointer(x, storage_type(quantizer.source))
        amax, multipliers = local_array(I32, _STRIP_COLUMNS), local_array(F32, _STRIP_COLUMNS)

        def vectors() -> Iterator[Value]:
            return (minimum(i, columns - lanes) for i in loop(0, columns, lanes))  # the last overlaps the one before

        amax.clear(columns)
        for row in loop(0, rows):
            for i in vectors():
                magnitude = quantizer.magnitude((source + (row * job.width + i)).load(lanes))
                (amax + i).store(maximum((amax + i).load(lanes), magnitude))
        for i in vectors():
            scale, multiplier = quantizer.scale((amax + i).load(lanes), *limits)
            (Pointer(scales, U8) + i).store(scale)
            (multipliers + i).store(multiplier)
        for row in loop(0, rows):
            for i in vectors():
                at = row * job.width + i
                codes = quantizer.elements((source + at).load(lanes), (multipliers + i).load(lanes))
                (Pointer(elements, U8) + at).store(codes)

    return quantize_strip
