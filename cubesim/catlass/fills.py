"""The data that the examples' binaries make for themselves, from glibc's `rand()`."""

from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np

from cubesim.catlass.problem import check_elements
from cubesim.formats.arrays import allocate
from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Format, Rounding
from cubesim.formats.codec import encode
from cubesim.formats.rounding import Conversion, round_to, round_to_integer
from cubesim.jit.elementwise import elementwise
from cubesim.jit.loops import numba_kernel, pointer
from cubesim.jit.threads import for_each
from cubesim.jit.values import F32, F64, I32, Value, constant, where

RAND_MAX = 2**31 - 1

# The generator is x[i] = x[i - 31] + x[i - 3] modulo 2^32, and a draw is x[i] >> 1.
_LONG_LAG, _SHORT_LAG = 31, 3
_DISCARDED = 310
_PIECE = 1 << 17


class Fill(Protocol):
    """Maps draws to the values of `format`, inside a kernel."""

    def __call__(self, draw: Value, format: Format) -> Value: ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Uniform:
    """Uniform from `low` to `high`, computed in float32 with no fused multiply-add, or with `double` in float64."""

    low: float
    high: float
    double: bool = False

    def __call__(self, draw: Value, format: Format) -> Value:
        unit = draw.to(F64) / RAND_MAX if self.double else draw.to(F32) * 2.0**-31
        value = self.low + unit * (self.high - self.low)
        if format.is_integer:
            return round_to_integer(value, Rounding.TRUNCATE)
        # The host's bfloat16 can only be made from a float.
        return value.to(F32) if format == FLOAT32 else round_to(value.to(F32) if format == BFLOAT16 else value, format)


@dataclass(frozen=True)
class Integers:
    """Whole numbers from `-limit` to `limit`."""

    limit: int

    def __call__(self, draw: Value, format: Format) -> Value:
        return (draw % (2 * self.limit + 1) - self.limit).to(F32)


WITHIN_5, UNIT = Uniform(-5, 5), Uniform(0, 1, double=True)


def integer_division(draw: Value, format: Format) -> Value:
    """A fill from -5 to 5 whose `rand() / RAND_MAX` divides integers, so that it gives -5."""
    return where(draw == RAND_MAX, constant(5, F32), -5)


def half_precision(draw: Value, format: Format) -> Value:
    """A fill from -5 to 5 in the host's saturating float16, where nearly every draw overflows and gives 5."""
    half = Conversion(FLOAT16).apply
    value = half(half(half(half(draw.to(F32)) * 2.0**-16) * 10) - 5)
    return where(draw >= 65520, 5, value)


class Rand:
    """The stream of `rand()` after `srand(seed)`. An unseeded program has seed 1."""

    def __init__(self, seed: int = 1) -> None:
        words = [(seed + 2**31) % 2**32 - 2**31 or 1]  # glibc holds the seed in a signed word
        while len(words) < _LONG_LAG:
            words.append(16807 * words[-1] % RAND_MAX)
        self._first_state = np.roll(np.array(words).astype(np.uint32), -_SHORT_LAG)
        self._position = _DISCARDED

    def draws(self, count: int) -> np.ndarray:
        self._position += count
        return self._words(self._position - count, count) >> 1

    def fill(self, fill: Fill, format: Format, *shape: int) -> np.ndarray:
        """An array with one draw per element, in memory order."""
        check_elements(shape, "an input")
        out = allocate(shape, format, "an input")
        flat, first = out.reshape(-1), self._position
        self._position += flat.size

        def piece(index: int) -> None:
            part = flat[index * _PIECE : (index + 1) * _PIECE]
            elementwise(_fill_formula, (fill, format), [self._words(first + index * _PIECE, part.size)], part)

        for_each(ceil_div(flat.size, _PIECE), piece)
        return out

    def _words(self, position: int, count: int) -> np.ndarray:
        """The recurrence is linear, so a thread can jump straight to its own piece."""
        state = self._first_state
        for bit in range(position.bit_length()):
            if position >> bit & 1:
                state = _jump(bit) @ state
        words = np.empty(_LONG_LAG + count + _SHORT_LAG, np.uint32)
        words[:_LONG_LAG] = state
        _continue_stream.run(words, count)
        return words[_LONG_LAG : _LONG_LAG + count]


def random_group_ends(seed: int, groups: int, extent: int) -> np.ndarray:
    """Cumulative group ends from a restarted stream. Groups may be empty, and the last may end before `extent`."""
    return np.sort(Rand(seed).draws(groups).astype(np.int64) % (extent + 1))


@cache
def _jump(bit: int) -> np.ndarray:
    """The matrix that advances the state by 2^bit words."""
    if bit:
        return _jump(bit - 1) @ _jump(bit - 1)
    step = np.eye(_LONG_LAG, k=1, dtype=np.uint32)
    step[-1, [0, -_SHORT_LAG]] = 1
    return step


@numba_kernel
def _continue_stream(address: int, count: int) -> None:
    """Writes whole threes of words. Held in variables, the short lag does not wait for a store."""
    words = pointer(address, np.uint32)
    first, second, third = words[_LONG_LAG - 3], words[_LONG_LAG - 2], words[_LONG_LAG - 1]
    for i in range(0, count, _SHORT_LAG):
        words[_LONG_LAG + i] = first = np.uint32(first + words[i])
        words[_LONG_LAG + i + 1] = second = np.uint32(second + words[i + 1])
        words[_LONG_LAG + i + 2] = third = np.uint32(third + words[i + 2])


def _fill_formula(fill: Fill, format: Format, word: Value) -> Value:
    return encode(fill((word >> 1).view(I32), format), format)
