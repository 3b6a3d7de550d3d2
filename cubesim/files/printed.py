"""Tensors that were printed in decimal, and so are known only to the digits printed."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.blocks import chunks
from cubesim.formats.convert import cast, widen

_CHUNK_ELEMENTS = 1 << 18
_SLACK = 1 + 2**-20  # a tie may have been printed either way, and decimal fractions are inexact in float64


class Digits(NamedTuple):
    """The most that any number of a text shows."""

    decimals: float
    significant: float = math.inf

    def unit(self, values: np.ndarray) -> np.ndarray:
        """The worth of the last digit printed."""
        with np.errstate(all="ignore"):
            place = np.floor(np.log10(abs(values))) + 1 - self.significant
            return 10.0 ** np.fmax(np.where(np.isfinite(values), place, -np.inf), -self.decimals)


@dataclass(frozen=True, eq=False)
class Printed:
    """The values read from a text, whose digits do not fix all of their bits."""

    values: np.ndarray
    digits: Digits

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype) if copy else np.asarray(self.values, dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def error(self) -> np.ndarray:
        """Half a unit of the last digit printed, in a form that broadcasts to the values."""
        return self.digits.unit(np.ones(()) if self.digits.significant == math.inf else widen(self.values)) / 2

    def reshape(self, shape: tuple[int, ...]) -> "Printed":
        return Printed(self.values.reshape(shape), self.digits)

    def nearest(self, expected: Any) -> np.ndarray:
        """Of the arrays that would be printed as this one was, the one nearest to `expected`."""
        expected = as_array(expected, "expected")
        if expected.shape != self.shape:
            raise invalid(f"the printed tensor has shape {self.shape}, but {expected.shape} is expected")
        result = self.values.copy()
        for chunk in chunks(self.shape, limit=_CHUNK_ELEMENTS):
            low, high = self._bounds(self.values[chunk])
            wanted = widen(expected[chunk])
            moved = cast(np.clip(wanted, low, high), self.dtype)
            result[chunk] = np.where((low <= high) & ~np.isnan(wanted), moved, result[chunk])
        return result

    def count_uncertain(self) -> int:
        """How many of the values other than zero have neighbours that would be printed the same."""
        parts = (self.values[chunk] for chunk in chunks(self.shape, limit=_CHUNK_ELEMENTS))
        return sum(int(np.count_nonzero(np.less(*self._bounds(x)) & (widen(x) != 0))) for x in parts)

    def _bounds(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value of the dtype that would be printed as each of `x` was."""
        values, format = widen(x), format_of(x, "the printed tensor")
        unit = self.digits.unit(values)
        with np.errstate(all="ignore"):
            shown = np.rint(values / unit) * unit
        low = widen(cast(shown - unit / 2 * _SLACK, format, rounding="ceil"))
        high = widen(cast(shown + unit / 2 * _SLACK, format, rounding="floor"))
        return np.fmin(low, values), np.fmax(high, values)
