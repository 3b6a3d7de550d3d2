"""From what a file holds to the tensor that the caller describes. Values are relabelled and moved, never converted."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cubesim.errors import CubeSimError, invalid
from cubesim.files.stored import BOOL, UNTYPED, Stored, dtype_name, layout_name, named_dtype
from cubesim.formats.arguments import as_shape
from cubesim.formats.arrays import check_size
from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import INT4, INT8, UINT8, Format, get_format
from cubesim.formats.nibbles import unpack_nibbles
from cubesim.hardware.layouts import LAYOUTS, from_layout, layout_shape

_SUGGESTED_DTYPES = ("float64", "int64", "float32", "int32", "float16", "bfloat16", "int8", "e4m3", "int4", "e2m1")
_SUGGESTED_C0 = (2, 4, 8, 16, 32)


class _Description(NamedTuple):
    format: Format
    shape: tuple[int, ...]
    layout: str
    c0: int | None

    @property
    def blocked(self) -> tuple[int, ...]:
        return layout_shape(self.layout, self.shape, self.format, c0=self.c0)

    def byte_count(self, packed: bool) -> int:
        *rows, length = self.blocked or (1,)
        two_per_byte = packed and self.format.bits == 4
        return math.prod(rows) * (ceil_div(length, 2) if two_per_byte else length * self.format.dtype.itemsize)


def interpret(
    stored: Stored, dtype: Any = None, shape: Any = None, layout: str | None = None, c0: int | None = None
) -> np.ndarray:
    wanted = _wanted_dtype(stored, dtype)
    format = UINT8 if wanted == BOOL else get_format(wanted)
    if _packs_words(stored, wanted):
        stored = _unpacked_words(stored, format, shape)
    layout = layout_name(layout or stored.layout, c0)
    if shape is None and layout == stored.layout:
        shape = stored.shape
    if shape is None:
        if layout != "ND":
            raise invalid(f"give the logical shape, to undo layout {layout}")
        x = _without_shape(stored, format)
    else:
        shape = as_shape(shape)
        check_size(shape, "the tensor")
        x = from_layout(_with_shape(stored, _Description(format, shape, layout, c0)), layout, shape, c0=c0)
    return x != 0 if wanted == BOOL else x


def holds_bits_of(stored: Stored, dtype: np.dtype) -> bool:
    """Whether the file's elements are what people store the bits of this dtype in."""
    held = stored.data.dtype
    if stored.raw or held.itemsize != dtype.itemsize:
        return stored.raw
    return held == UNTYPED or held.kind == "u" or (held.kind == "i" and dtype.isbuiltin != 1)


def _wanted_dtype(stored: Stored, dtype: Any) -> np.dtype:
    held = stored.data.dtype
    if dtype is None:
        if stored.raw:
            raise invalid(f"raw data ({stored.data.size} bytes) does not say its type; give a dtype, and a shape")
        if held == UNTYPED:
            raise invalid(
                "NumPy did not record the one-byte type; give a dtype: e4m3, e8m0, e2m1, e1m2, int4, hifloat8"
            )
        return held
    wanted = named_dtype(dtype, "dtype")
    if wanted != held and not holds_bits_of(stored, wanted) and not _packs_words(stored, wanted):
        name = "one-byte elements" if held == UNTYPED else dtype_name(held)
        raise invalid(f"it holds {name}, not {dtype_name(wanted)}; loading never converts values, so cast afterwards")
    return wanted


def _packs_words(stored: Stored, dtype: np.dtype) -> bool:
    """torch_npu and quantised checkpoints keep eight 4-bit elements in an int32, the first in the lowest bits."""
    held = stored.data.dtype
    return held.kind in "iu" and held.itemsize == 4 and dtype != BOOL and get_format(dtype).bits == 4


def _unpacked_words(stored: Stored, format: Format, shape: Any) -> Stored:
    words = np.ascontiguousarray(stored.data)
    if shape is None and words.size and words.min() >= INT4.min_value and words.max() < 16:
        raise invalid(f"its {words.dtype} values could be one {format} element each or eight; cast it, or give a shape")
    return replace(stored, data=unpack_nibbles(words.view(np.uint8), format))


def _may_be_packed(stored: Stored, format: Format) -> bool:
    return format.bits == 4 and (stored.raw or stored.data.dtype.kind in "iu")


def _one_per_byte(stored: Stored, format: Format) -> bool:
    """Whether every byte could be one 4-bit element: a bare code, or an int4 value as int8."""
    codes = stored.data.view(np.uint8)
    if codes.max(initial=0) < 16 and stored.data.dtype != INT8.dtype:
        return True
    low, high = (INT4.min_value, INT4.max_value) if format == INT4 else (0, 15)
    return bool(low <= codes.view(np.int8).min(initial=0) and codes.view(np.int8).max(initial=0) <= high)


def _without_shape(stored: Stored, format: Format) -> np.ndarray:
    if _may_be_packed(stored, format):
        if stored.data.size and _one_per_byte(stored, format):
            raise invalid(f"its bytes could hold one {format} element each or two; give a shape")
        return unpack_nibbles(stored.data.view(np.uint8), format)
    if stored.data.nbytes % format.dtype.itemsize:
        raise invalid(f"its {stored.data.nbytes} bytes are not a whole number of {format} elements")
    return stored.data.view(format.dtype)


def _with_shape(stored: Stored, asked: _Description) -> np.ndarray:
    """The elements in stored order."""
    format, blocked, held, size = asked.format, asked.blocked, stored.data.shape, stored.data.nbytes
    if asked.layout == "ND" and _is_permuted(held, blocked):
        raise invalid(f"it has shape {held}, not {blocked}; load it as it is, then transpose or reshape it")
    packed = _may_be_packed(stored, format)
    if packed and blocked and size == asked.byte_count(packed):
        rows = stored.data.view(np.uint8).reshape(*blocked[:-1], ceil_div(blocked[-1], 2))
        return unpack_nibbles(rows, format, blocked[-1])
    if size == asked.byte_count(packed=False):
        if not packed:
            return stored.data.view(format.dtype)
        if _one_per_byte(stored, format):
            return np.asarray(stored.data.view(np.uint8) & 15).view(format.dtype)
    raise _misfit(stored, asked)


def _is_permuted(held: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """The same extents in another order most likely mean a transpose, which a reshape would scramble."""
    a, b = ([extent for extent in each if extent != 1] for each in (held, shape))
    return a != b and sorted(a) == sorted(b)


def _misfit(stored: Stored, asked: _Description) -> CubeSimError:
    """The refusal of a wrong size, with the single changes that would fit."""
    format, shape, layout, _ = asked
    size, packed = stored.data.nbytes, stored.raw or _may_be_packed(stored, format)
    if not size:
        return invalid(f"it is empty, but should hold {format} of shape {shape}")

    def fitting(field: str, candidates: Iterable[Any]) -> Iterator[str]:
        for each in dict.fromkeys(candidates):
            with suppress(CubeSimError):  # the layout is for another rank
                if asked._replace(**{field: each}).byte_count(packed) == size:
                    yield str(each)

    count = size * 8 // (format.bits if packed else 8 * format.dtype.itemsize)
    resized = [(*shape[:i], count * shape[i] // max(math.prod(shape), 1), *shape[i + 1 :]) for i in range(len(shape))]
    options = {
        "dtype": list(fitting("format", map(get_format, _SUGGESTED_DTYPES if stored.raw else ()))),
        "c0": list(fitting("c0", _SUGGESTED_C0)),
        "shape": list(fitting("shape", [*resized, stored.data.shape, (count,)]))[:4],
        "layout": list(fitting("layout", LAYOUTS)),
    }
    advice = "; or ".join(f"{name} {' or '.join(found)}" for name, found in options.items() if found)
    return invalid(
        f"it has {size} bytes of data, but {format} of shape {shape} in layout {layout} takes "
        f"{asked.byte_count(packed)}. "
        + (f"It would fit {advice}" if advice else "No other dtype, extent or layout fits; is it truncated?")
    )
