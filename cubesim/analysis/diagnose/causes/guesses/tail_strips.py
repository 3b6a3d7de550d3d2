"""Guesses that an operand's last, short tile was put into its buffer at one pitch, and taken out at another."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.guess import Guess, buffers_of
from cubesim.analysis.diagnose.causes.guesses.walks import Walk, other_pitches
from cubesim.analysis.diagnose.causes.mismatch import FRACTAL, TILE_SIZES, Mismatch
from cubesim.analysis.diagnose.causes.solvers.lines import LINES
from cubesim.formats.arrays import bits_of
from cubesim.formats.blocks import blocks, ceil_div, round_up
from cubesim.ops.invocation import Invocation

_STRIPS, _K_BLOCKS = (8, 16, 32, 64), (64, 128, 256)
_BEYOND = ("zeros", "wrap")


def tail_strips(mismatch: Mismatch, invocation: Invocation) -> Iterator[Guess]:
    """The buffer holds strips of K, one after another. Only the tails that hold all the wrong elements are tried."""
    matrix, roles = next((each for each in mismatch.products if each.view(mismatch.wrong).any()), None), mismatch.roles
    if matrix is None or roles.image_rank or len(roles.factors) != 2:
        return
    for buffer in (each for each in buffers_of(invocation) if each.name in roles.factors):
        side, shape, k = roles.factors.index(buffer.name), buffer.array.shape, matrix.k
        extent, first = matrix.shape[side], int(matrix.view(mismatch.wrong).any(1 - side).argmax())
        tails = {
            (extent % size, pitch)
            for size in TILE_SIZES
            for pitch in (round_up(extent % size, FRACTAL), size)
            if 0 < extent - extent % size <= first < extent - extent % size + FRACTAL and pitch > extent % size
        }
        axes = [axis for axis, own in ((-2, (extent, k)), (-1, (k, extent))) if shape[-2:] == own]
        strips = [strip for strip in _STRIPS if strip * buffer.array.itemsize in (32, 64)]
        depths = [k, *(depth for depth in _K_BLOCKS if depth < k)]
        for depth, (length, pitch), axis, strip in itertools.product(depths, sorted(tails), axes, strips):
            for walk, beyond in itertools.product(other_pitches(length, pitch), _BEYOND):
                lines = f"{LINES[1 - side]}s"
                explanation = f"In the last {length} {lines} of {buffer.name}, strips of {strip} along K"
                explanation += f" {walk.pitches(lines)}"
                guess = buffer.guess(Cause.WRONG_STRIDE, explanation, _misread, walk, beyond, axis, strip, depth)
                yield replace(guess, freedom=8)


def _misread(walk: Walk, beyond: str, axis: int, strip: int, depth: int, x: np.ndarray) -> np.ndarray:
    """The buffer holds `depth` of K at a time. Beyond it lie zeros, or its start again."""
    seen, length = x.copy(), walk.unit
    tail = np.moveaxis(bits_of(seen), axis, -2)[..., -length:, :]
    for part in (tail[..., ks] for ks in blocks(tail.shape[-1], depth)):
        (strips, within), size = np.divmod(np.arange(part.shape[-1]), strip), length * ceil_div(part.shape[-1], strip)
        used = walk.addresses(strips * length + np.arange(length)[:, None])
        source, lines = np.divmod(used % size, length)
        ks = source * strip + within
        held = (used >= 0) & ((used < size) | (beyond == "wrap")) & (ks < part.shape[-1])
        part[...] = part[..., lines, ks * held] * held
    return seen
