"""The wrong ways in which a kernel's loops step through a buffer."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cubesim.formats.arrays import bits_of
from cubesim.formats.blocks import blocks

_CHUNK_ELEMENTS = 1 << 16


class Walk(NamedTuple):
    """For the indices `start:stop` of one axis, tiles of `tile` lie `step` elements apart, and `shift` on."""

    unit: int = 1  # the axis's true stride
    extent: int = 1  # its length; times those of the outer axes, if their strides follow from its own
    step: int = 1
    tile: int = 1
    shift: int = 0
    start: int = 0
    stop: int = sys.maxsize
    stored: bool = False  # the reverse: the lines lie `step` apart, with other data between, and were read as one run

    def addresses(self, own: np.ndarray) -> np.ndarray:
        if self.stored:
            lines, places = np.divmod(own, self.step)
            return np.where(places < self.unit, lines * self.unit + places, -1)
        index = own // self.unit % self.extent
        moves = (index - self.start) // self.tile * (self.step - self.tile * self.unit) + self.shift
        return own + moves * ((self.start <= index) & (index < self.stop))

    def pitches(self, unit: str) -> str:
        lay, read = (self.step, self.unit) if self.stored else (self.unit, self.step)
        return f"lay {lay} {unit} apart, but were read {read} apart"


def other_pitches(length: int, pitch: int) -> tuple[Walk, Walk]:
    """Lines of `length` were padded to `pitch` by only their writer, or only their reader."""
    return Walk(length, step=pitch, stored=True), Walk(length, sys.maxsize, pitch)


def broadcasts(own: Sequence[int], shape: Sequence[int]) -> bool:
    return len(own) <= len(shape) and all(a in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False))


def memory_order(x: np.ndarray) -> np.ndarray:
    """The axes from the outermost to the innermost. A transposed view lies in memory as what it is a view of."""
    order = np.argsort([-stride for stride in x.strides], kind="stable")
    return order if not x.flags.c_contiguous and x.transpose(order).flags.c_contiguous else np.arange(x.ndim)


def in_memory(x: np.ndarray) -> np.ndarray:
    return x.transpose(memory_order(x))


def from_memory(memory: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Flat bits as an array that lies in memory as `like` does."""
    return memory.view(like.dtype).reshape(in_memory(like).shape).transpose(np.argsort(memory_order(like)))


def walked(walk: Walk, beyond: str, x: np.ndarray) -> np.ndarray:
    """What a kernel sees of `x`. Beyond the buffer it finds "zeros", or what `np.take` does with "wrap" or "clip"."""
    memory = bits_of(in_memory(x)).reshape(-1)
    seen = np.empty_like(memory)
    for chunk in blocks(x.size, _CHUNK_ELEMENTS):
        used = walk.addresses(np.arange(chunk.start, chunk.stop))
        seen[chunk] = memory.take(used, mode="wrap" if beyond == "wrap" else "clip")
        if beyond == "zeros":
            seen[chunk] *= (used >= 0) & (used < x.size)
    return from_memory(seen, x)
