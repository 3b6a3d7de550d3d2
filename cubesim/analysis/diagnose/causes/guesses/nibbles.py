"""Guesses that 4-bit operands were unpacked in another order."""

from collections import ChainMap
from collections.abc import Iterator
from functools import partial
from itertools import permutations, product
from typing import Any

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.guess import Buffer, Guess, operands
from cubesim.formats.arrays import bits_of, format_of
from cubesim.formats.blocks import in_blocks
from cubesim.ops.invocation import Invocation
from cubesim.ops.traits import Arguments

# The order of eight nibbles in a word, as weight packers and unpackers for vector units have it.
_NIBBLE_ORDERS = {
    "reversed": (7, 6, 5, 4, 3, 2, 1, 0),
    "interleaved": (0, 2, 4, 6, 1, 3, 5, 7),
    "de-interleaved": (0, 4, 1, 5, 2, 6, 3, 7),
}


def packings(invocation: Invocation) -> Iterator[Guess]:
    numbers = (each for each in operands(invocation) if each.array.dtype != bool)
    buffers = [each for each in numbers if format_of(each.array, each.name).bits == 4]
    ways = {"along its rows": -1, "down its columns": -2}
    matrices = [each for each in buffers if each.array.ndim > 1]

    def swapped(swaps: list[tuple[Buffer, str]]) -> Arguments:
        return dict(ChainMap(*(dict(buffer.with_elements(_reordered, (1, 0), ways[way])) for buffer, way in swaps)))

    options = [[None, *((each, way) for way, axis in ways.items() if -axis <= each.array.ndim)] for each in buffers]
    for choice in product(*options):
        if swaps := [each for each in choice if each]:
            names = " and ".join(f"{buffer.name} ({way})" for buffer, way in swaps)
            explanation = f"The two nibbles of each byte were swapped in {names}"
            yield Guess(Cause.SWAPPED_NIBBLES, explanation, partial(swapped, swaps))
    for buffer, size in product(matrices, (2, 8)):
        if not buffer.array.shape[-1] % size and not buffer.array.shape[-2] % size:
            explanation = f"Each {size} nibbles of {buffer.name} were unpacked along the other axis, in their place"
            yield buffer.guess(Cause.PACKING_AXIS, explanation, _squares_transposed, size)
    for buffer, (way, other) in product(matrices, permutations(ways)):
        name, axis, guess = buffer.name, ways[way], partial(buffer.guess, Cause.PACKING_AXIS)
        if not buffer.array.shape[-1] % 2 and not buffer.array.shape[-2] % 2:
            yield guess(f"Operand {name} was packed {way}, but unpacked {other}", _repacked, axis)
        for words, order in _NIBBLE_ORDERS.items():
            yield guess(f"Each eight nibbles of {name} ({way}) were {words}", _reordered, order, axis)
        length = buffer.array.shape[axis]
        for size in (size for size in dict.fromkeys((length, 32, 64, 128)) if 2 < size <= length and not size % 2):
            halves, run = np.arange(size).reshape(-1, 2).T.reshape(-1), f"Of each {size} elements of {name} ({way})"
            yield guess(f"{run}, the low nibbles were unpacked first", _reordered, halves, axis)
            yield guess(f"{run}, the first half was packed into the low nibbles", _reordered, np.argsort(halves), axis)


def _reordered(order: Any, axis: int, x: np.ndarray) -> np.ndarray:
    """Each run of `len(order)` elements along an axis in that order. Zeros complete the last run."""
    runs = in_blocks(np.moveaxis(bits_of(x), axis, -1), len(order))[..., order]
    return np.moveaxis(runs.reshape(*runs.shape[:-2], -1)[..., : x.shape[axis]], -1, axis).view(x.dtype)


def _squares_transposed(size: int, x: np.ndarray) -> np.ndarray:
    *batch, height, width = x.shape
    return x.reshape(*batch, height // size, size, width // size, size).swapaxes(-1, -3).reshape(x.shape)


def _repacked(axis: int, x: np.ndarray) -> np.ndarray:
    """Packed in pairs along `axis`, with the bytes then taken as pairs along the other one."""
    *batch, height, width = x.shape
    if axis == -2:
        return x.reshape(*batch, height // 2, 2, width).swapaxes(-1, -2).reshape(x.shape)
    return x.reshape(*batch, height // 2, width, 2).swapaxes(-1, -2).reshape(x.shape)
