"""The tree of adjacent pairs, one level of a whole array at a time.

It gives the bits of `sums.tree`, and is faster down columns and along very short rows, since it streams through memory.
"""

from collections.abc import Callable

import numpy as np

from cubesim.engine.vector_math import VectorUnit, apply, halves, on_codes
from cubesim.formats.catalog import Format
from cubesim.formats.convert import allocate_like, cast
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import Value


def tree_of_rows(operation: Callable[..., Value], unit: VectorUnit, x: np.ndarray, absent: float) -> np.ndarray:
    """Reduce the last axis, which may lie anywhere in memory, to length 1. `absent` is a missing partner's value."""
    format = unit.conversion.format
    level = x if x.dtype == format.dtype else cast(x, format)
    while (length := level.shape[-1]) > 1:
        following, pairs = allocate_like(level[..., ::2], format), length // 2
        if level.strides[-1] == level.itemsize:
            # Read as one word, neighbours need no strided access.
            words = level[..., : 2 * pairs].view(f"u{2 * level.itemsize}")
            elementwise(_on_words, (operation, unit, format), [words], following[..., :pairs])
        else:
            apply(operation, unit, [level[..., 0 : 2 * pairs : 2], level[..., 1::2]], following[..., :pairs])
        if length % 2:
            apply(operation, unit, [level[..., -1:], np.array(absent, np.float32)], following[..., pairs:])
        level = following
    return level


def _on_words(operation: Callable[..., Value], unit: VectorUnit, format: Format, pair: Value) -> Value:
    return on_codes(operation, unit, (), (format, format, format), *halves(pair))
