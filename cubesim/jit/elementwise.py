"""Apply a vector formula to every element of broadcast arrays, in one pass.

The arrays are walked in two-dimensional chunks. A formula's own kernel only meets rows that are contiguous or one
repeated value; a chunk of any other array is staged in a buffer first.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from cubesim.jit.compiler import Body, kernel
from cubesim.jit.flow import Variable, branch, loop
from cubesim.jit.integers import ceil_div
from cubesim.jit.loops import address_of, call, numba_kernel, stack
from cubesim.jit.memory import Pointer
from cubesim.jit.records import from_words, pack
from cubesim.jit.spin_pool import ARGUMENTS, Arguments, spread
from cubesim.jit.target import target
from cubesim.jit.threads import thread_count
from cubesim.jit.values import I32, I64, Type, Value, constant, vector, where

Layout: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], int]  # an array's shape, strides and item size

MOST_ARRAYS = ARGUMENTS - 2  # with the output; the walk and its pieces take two
_BUFFER_BYTES = 1 << 15
_CHUNK_ELEMENTS = 1 << 14
_TRANSPOSED_WIDTH = 64
_PREFETCH_BYTES = 2048
_NARROW = 8  # rows up to this long are run end to end as one
_PIECES_PER_THREAD = 4
_THREAD_ELEMENTS = 1 << 16  # fewer are not worth a thread
_UNINTERRUPTED_ELEMENTS = 1 << 22


class _Access(NamedTuple):
    """How an array's chunk lies in memory, and how the formula sees it. Distances are in bytes."""

    copier: int  # 0 unless the chunk is staged
    buffer: int
    step: int
    row_step: int
    seen_step: int
    seen_row_step: int


@dataclass(frozen=True)
class _Walk:
    formula: int
    arrays: int  # the output, then the inputs
    accesses: tuple[_Access, ...]
    chunks: int
    # The grid of chunks. Its first two axes are the columns and the rows.
    axes: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # [axes, arrays]
    columns: int
    rows: int
    width: int
    height: int
    joins_rows: int


def elementwise(
    formula: Callable[..., Value], settings: tuple[Hashable, ...], inputs: Sequence[np.ndarray], out: np.ndarray
) -> np.ndarray:
    """Set `out` to `formula(*settings, *inputs)` and return it. The inputs must broadcast to its shape.

    The formula takes and returns vectors of raw bits (unsigned integers of each array's item size). It is compiled
    once per settings, so it must be a module-level function. `out` may be an input, but must not overlap one otherwise.
    """
    arrays = (out, *inputs)
    prepare(formula, settings, tuple([(x.shape, x.strides, x.itemsize) for x in arrays]))(*arrays)
    return out


def copy(x: np.ndarray, out: np.ndarray) -> np.ndarray:
    """`out[...] = x` for items of one size, and faster than that where their axes lie in different orders."""
    return elementwise(_unchanged, (), [x], out)


def _unchanged(code: Value) -> Value:
    return code


@lru_cache(maxsize=1024)
def prepare(
    formula: Callable[..., Value], settings: tuple[Hashable, ...], arrays: tuple[Layout, ...]
) -> Callable[..., object]:
    """`elementwise` as a function of `(out, *inputs)`, which must have exactly these layouts."""
    if len(arrays) > MOST_ARRAYS:
        raise TypeError(f"{formula.__name__} has {len(arrays)} arrays, but a pass takes at most {MOST_ARRAYS}")
    size = math.prod(arrays[0][0])
    if not size:
        return lambda *_: None
    walk = _plan(formula, settings, arrays)
    packed = pack(walk)
    if size < 2 * _THREAD_ELEMENTS:
        return partial(_walk.run, 0, 0, packed, walk.chunks)

    def run(*data: np.ndarray) -> None:
        threads = min(thread_count(), size // _THREAD_ELEMENTS)
        # Few and long, since threads that first touch one page of the output together wait for each other.
        piece_chunks = ceil_div(walk.chunks, max(size // _UNINTERRUPTED_ELEMENTS, _PIECES_PER_THREAD * threads))
        pieces = ceil_div(walk.chunks, piece_chunks)
        spread(_walk, pieces, threads, packed, piece_chunks, *data, brief=size <= _UNINTERRUPTED_ELEMENTS)

    return run


def _plan(formula: Callable[..., Value], settings: tuple[Hashable, ...], arrays: tuple[Layout, ...]) -> _Walk:
    shapes, strides, sizes = zip(*arrays, strict=True)
    along, *others = _axes(shapes, strides)
    columns, *steps = along
    # An array that is transposed against the output is read along its own fastest axis.
    crossed = [axis for axis in others for i, step in enumerate(steps, 1) if abs(axis[i]) == sizes[i - 1] < abs(step)]
    tiny = columns * others[0][0] < _TRANSPOSED_WIDTH
    down = max(others) if tiny else (crossed or others)[0]
    others.remove(down)
    rows, *row_steps = down

    joins_rows = columns <= _NARROW < rows
    staged_sizes = [
        0 if step in (0, size) and (not joins_rows or row_step == columns * step) else size
        for size, step, row_step in zip(sizes, steps, row_steps, strict=True)
    ]
    room = _BUFFER_BYTES // sum(staged_sizes) if any(staged_sizes) else _CHUNK_ELEMENTS
    height = min(rows, room // min(columns, _TRANSPOSED_WIDTH if crossed else room))
    width = min(columns, room // height)
    accesses = [
        _Access(_copier(size).address, sum(staged_sizes[:i]) * room, step, row_step, size, size * width)
        if size
        else _Access(0, 0, step, row_step, step, row_step)
        for i, (size, step, row_step) in enumerate(zip(staged_sizes, steps, row_steps, strict=True))
    ]
    grid = [
        [ceil_div(extent, side), *(side * step for step in rest)]
        for (extent, *rest), side in ((along, width), (down, height))
    ] + others

    return _Walk(
        formula=_formula_kernel(formula, settings, sizes).address,
        arrays=len(arrays),
        accesses=tuple(accesses),
        chunks=math.prod(axis[0] for axis in grid),
        axes=len(grid),
        extents=tuple([axis[0] for axis in grid]),
        strides=tuple([stride for axis in grid for stride in axis[1:]]),
        columns=columns,
        rows=rows,
        width=width,
        height=height,
        joins_rows=joins_rows,
    )


def _axes(shapes: Sequence[tuple[int, ...]], strides: Sequence[tuple[int, ...]]) -> list[list[int]]:
    """Two or more axes, merged where they can be, as an extent and each array's stride. The output's fastest leads."""
    broadcast = [
        [0] * (len(shapes[0]) - len(shape)) + [step if n > 1 else 0 for n, step in zip(shape, steps, strict=True)]
        for shape, steps in zip(shapes, strides, strict=True)
    ]
    merged: list[list[int]] = []
    for extent, *steps in sorted(zip(shapes[0], *broadcast, strict=True), key=lambda axis: abs(axis[1])):
        if merged and steps == [step * merged[-1][0] for step in merged[-1][1:]]:
            merged[-1][0] *= extent
        elif extent > 1:
            merged.append([extent, *steps])
    return merged + [[1] + [0] * len(shapes)] * (2 - len(merged))


@numba_kernel
def _walk(piece: int, _scratch: int, walk: _Walk, piece_chunks: int, arrays: Arguments) -> None:
    """Run the formula on each chunk of a piece."""
    buffers = address_of(stack(_BUFFER_BYTES, np.uint8))
    # For each array: where its chunk starts, where the formula sees it, and which chunk its buffer holds.
    corners, seen, held = stack(ARGUMENTS, np.int64), stack(ARGUMENTS, np.int64), stack(ARGUMENTS, np.int64)
    for array in range(walk.arrays):
        held[array] = 0
    for chunk in range(piece * piece_chunks, min((piece + 1) * piece_chunks, walk.chunks)):
        for array in range(walk.arrays):
            corners[array] = arrays[array]
        rest = chunk
        for axis in range(walk.axes):
            rest, index = rest // walk.extents[axis], rest % walk.extents[axis]
            for array in range(walk.arrays):
                corners[array] += index * walk.strides[axis * walk.arrays + array]
        width = min(walk.width, walk.columns - chunk % walk.extents[0] * walk.width)
        height = min(walk.height, walk.rows - chunk // walk.extents[0] % walk.extents[1] * walk.height)

        for array in range(walk.arrays):
            way, corner = walk.accesses[array], corners[array]
            seen[array] = buffers + way.buffer if way.copier else corner
            if way.copier and array > 0 and held[array] != corner:  # a broadcast input meets one chunk again and again
                staged = seen[array], way.seen_step, way.seen_row_step
                call(way.copier, (corner, way.step, way.row_step), staged, width, height)
                held[array] = corner if width == walk.width and height == walk.height else 0
        if walk.joins_rows:
            call(walk.formula, seen, walk.accesses, width * height, 1)
        else:
            call(walk.formula, seen, walk.accesses, width, height)
        out = walk.accesses[0]
        if out.copier:
            staged = seen[0], out.seen_step, out.seen_row_step
            call(out.copier, staged, (corners[0], out.step, out.row_step), width, height)


@kernel
def _copier(item_size: int) -> Body:
    type = Type("u", 8 * item_size)

    def body(
        source: Value, step: Value, row_step: Value, to: Value, to_step: Value, to_row_step: Value, width: Value,
        height: Value,
    ) -> None:  # fmt: skip
        (inner, outer), (step, row_step), (to_step, to_row_step) = (
            (where(width > height, along, down), where(width > height, down, along))
            for along, down in ((width, height), (step, row_step), (to_step, to_row_step))
        )
        for row in loop(0, outer):
            whole = inner & -4
            for start, stop, unrolled in ((0, whole, 4), (whole, inner, 1)):
                for first in loop(start, stop, unrolled):
                    for i in (first + each for each in range(unrolled)):
                        item = Pointer(source + row * row_step + i * step, type)[0]
                        Pointer(to + row * to_row_step + i * to_step, type)[0] = item

    return body


@kernel
def _formula_kernel(formula: Callable[..., Value], settings: tuple[Hashable, ...], sizes: tuple[int, ...]) -> Body:
    types, lanes = [Type("u", 8 * size) for size in sizes], target().vector_bytes // 4

    def body(addresses: Value, accesses: Value, width: Value, height: Value) -> None:
        starts = [Pointer(addresses, I64)[i] for i in range(len(types))]
        words = (Pointer(accesses, I64)[i] for i in itertools.count())
        ways = [from_words(_Access, words) for _ in types]
        for row in loop(0, height):
            rows = [Pointer(s + row * way.seen_row_step, t) for s, way, t in zip(starts, ways, types, strict=True)]
            for column in loop(0, width, lanes):
                left = width - column
                operands = [_read(rows[i], ways[i].seen_step == 0, column, left, lanes) for i in range(1, len(rows))]
                result = formula(*settings, *operands).view(types[0])
                with branch(left >= lanes, likely=True) as (whole, last):
                    with whole:
                        (rows[0] + column).store(result)
                    with last:
                        (rows[0] + column).store(result, _first(left, lanes))

    return body


def _read(row: Pointer, repeats: Value, column: Value, left: Value, lanes: int) -> Value:
    result = Variable(constant(0, row.type, lanes))
    with branch(repeats) as (repeated, contiguous):
        with repeated:
            result.value = row[0]
        with contiguous, branch(left >= lanes, likely=True) as (whole, last):
            with whole:
                result.value = (row + column).load(lanes)
                (row + (column + _PREFETCH_BYTES // row.type.size)).prefetch()
            with last:
                result.value = (row + column).load(lanes, _first(left, lanes))
    return result.value


def _first(count: Value, lanes: int) -> Value:
    return vector(range(lanes), I32) < count.to(I32)
