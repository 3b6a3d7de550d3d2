"""Arithmetic on whole arrays for guesses, without whole arrays in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cubesim.formats.arrays import bits_of
from cubesim.formats.blocks import chunks, part
from cubesim.formats.convert import cast, widen

_CHUNK_ELEMENTS = 1 << 16


def computed(function: Callable[..., np.ndarray], *arrays: np.ndarray, dtype: Any = None) -> np.ndarray:
    """An elementwise function of the arrays' values, rounded to `dtype` or the first one's."""
    out = np.empty(np.broadcast_shapes(*(x.shape for x in arrays)), dtype or arrays[0].dtype)
    for chunk in chunks(out.shape, limit=_CHUNK_ELEMENTS):
        bits_of(out)[chunk] = bits_of(cast(function(*(widen(part(x, chunk)) for x in arrays)), out.dtype))
    return out
