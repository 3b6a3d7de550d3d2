"""Decimal numbers in a text, parsed a chunk at a time so that their words never fill the memory."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from cubesim.errors import CubeSimError
from cubesim.files.stored import BOOL
from cubesim.formats.arrays import allocate
from cubesim.formats.catalog import INT64, UINT8, UINT64, Format, get_format
from cubesim.formats.convert import cast

MISSING = b"-"

_CHUNK_BYTES = 1 << 19
_EXACT_IN_FLOAT64 = 2**53
_SEPARATOR = re.compile(rb"[\s,;\[\]]")
_TO_SPACES = bytes.maketrans(b",;[]", b"    ")
_WORD = re.compile(rb"[^\s,;\[\]]+")


class Numbers(NamedTuple):
    """A span of text that holds only numbers, between spaces, commas, semicolons and brackets."""

    text: bytearray
    start: int
    stop: int

    def chunks(self) -> Iterator["Numbers"]:
        start = self.start
        while start < self.stop:
            gap = _SEPARATOR.search(self.text, start + _CHUNK_BYTES, self.stop)
            stop = gap.end() if gap else self.stop
            yield Numbers(self.text, start, stop)
            start = stop

    def spaced(self) -> bytes:
        return bytes(self.text[self.start : self.stop]).translate(_TO_SPACES)

    def size(self) -> int:
        if self.stop - self.start <= _CHUNK_BYTES:
            return len(self.spaced().split())
        return sum(len(chunk.spaced().split()) for chunk in self.chunks())

    def parse(self, dtype: np.dtype, size: int) -> np.ndarray:
        """Floats are rounded to `dtype`, and a missing one is NaN. Integers must fit, and missing ones are left out."""
        format = UINT8 if dtype == BOOL else get_format(dtype)
        flat, filled = allocate((size,), format, "the tensor"), 0
        for chunk in self.chunks():
            try:
                values = _values(chunk.spaced().split(), format)
            except (ValueError, ArithmeticError):
                raise chunk._refusal(format) from None
            flat[filled : filled + len(values)] = values
            filled += len(values)
        return flat[:filled] != 0 if dtype == BOOL else flat[:filled]

    def _refusal(self, format: Format) -> CubeSimError:
        for word in _WORD.finditer(self.text, self.start, self.stop):
            try:
                _number(word[0], format)
            except (ValueError, ArithmeticError):
                break
        shown = word[0].decode(errors="replace")
        return CubeSimError(f"line {line_at(self.text, word.start())} has {shown!r:.40}, which is no {format} value")


def line_at(text: bytearray, position: int) -> int:
    return max(text.count(b"\n", 0, position), text.count(b"\r", 0, position)) + 1


def _values(words: list[bytes], format: Format) -> np.ndarray:
    if MISSING in words:
        words = [b"nan" if word == MISSING else word for word in words if word != MISSING or not format.is_integer]
    values = np.fromiter(map(float, words), np.float64, len(words))
    if not format.is_integer:
        return cast(values, format, rounding="even")
    fits = (values == np.rint(values)) & (values >= format.min_value) & (values <= format.max_value)
    if fits.all() and (abs(values) < _EXACT_IN_FLOAT64).all():
        return cast(values, format)
    return cast(np.array([_number(word, format) for word in words], (INT64 if format.signed else UINT64).dtype), format)


def _number(word: bytes, format: Format) -> float:
    if word == MISSING:
        return np.nan
    if not format.is_integer:
        return float(word)
    number = Decimal(word.decode())  # np.savetxt prints even integers as 1.0e+00
    if not format.min_value <= number <= format.max_value or number != int(number):
        raise ValueError
    return int(number)
