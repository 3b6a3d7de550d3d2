"""What a kernel's DumpTensor prints: a header line and a list of values, anywhere in a log."""

import math
import re
from collections import defaultdict
from typing import BinaryIO

import numpy as np

from cubesim.errors import invalid
from cubesim.files.number_text import Numbers
from cubesim.files.printed import Digits
from cubesim.files.source import Source
from cubesim.files.stored import BOOL, MAX_RANK, Stored, choose, damaged, dtype_name, header_shape, named_dtype
from cubesim.files.table_text import read_table
from cubesim.formats.blocks import blocks
from cubesim.formats.catalog import get_format
from cubesim.formats.convert import widen

DEVICE_DIGITS = Digits(decimals=6)

_HEADER = re.compile(
    rb"DumpTensor: *desc=(?P<desc>-?\d{1,20}), *addr=\w+, *data_type=(?P<dtype>\w{1,40}), *position=\w+"
    rb"(?:, *dump_size=(?P<size>\d{1,18}))?[^\r\n]*\s*(?P<reshaped>shape is \[[^\r\n]*\s*)?"
)
_BRACKET = re.compile(rb"[\[\]]")
_BARE_LIST = re.compile(rb"(?:[-+\d]|inf|nan)[^\r\n]*", re.IGNORECASE)
_NOT_SIX_DECIMALS = re.compile(rb"\.(?!\d{6}(?![\de]))")
_ELLIPSIS = b"..."
_WRITTEN_AT_ONCE = 1 << 16


def read_text(source: Source) -> Stored:
    """A log with DumpTensor lines, or else a table of numbers."""
    text = source.text()
    repeats = defaultdict(list)
    for header in _HEADER.finditer(text):
        repeats[header["desc"].decode()].append(header)
    if not repeats:
        if source.key is not None:
            raise invalid(f"{source.key!r} was taken for a key, but it has no 'DumpTensor: desc=...' line")
        return read_table(text, source.dtype)
    headers = {
        desc if len(found) == 1 else f"{desc}.{i}": header
        for desc, found in repeats.items()
        for i, header in enumerate(found)
    }
    return _tensor_after(headers[choose(headers, source.key)], text)


def write_dump_text(stream: BinaryIO, x: np.ndarray) -> None:
    """In the device's syntax, but with as many digits as restore every value."""
    if x.ndim == 0 or 0 in x.shape[:-1]:
        raise invalid(f"DumpTensor text cannot express shape {x.shape}")
    header = f"DumpTensor: desc=0, addr=0, data_type={dtype_name(x.dtype)}, position=GM, dump_size={x.size}\n"
    stream.write(header.encode())
    _write_list(stream, x)
    stream.write(b"\n")


def _write_list(stream: BinaryIO, x: np.ndarray) -> None:
    stream.write(b"[")
    for items in blocks(len(x), max(_WRITTEN_AT_ONCE // max(math.prod(x.shape[1:]), 1), 1)):
        if items.start:
            stream.write(b", " if x.ndim == 1 else b",\n")
        if x[items].size > _WRITTEN_AT_ONCE:
            _write_list(stream, x[items.start])
        else:
            stream.write(str(_plain(x[items]).tolist())[1:-1].replace("], ", "],\n").encode())
    stream.write(b"]")


def _plain(x: np.ndarray) -> np.ndarray:
    if x.dtype == BOOL or get_format(x.dtype).is_integer:
        return x.astype(np.uint64 if x.dtype.kind == "u" else np.int64)
    return widen(x)


def _tensor_after(header: re.Match[bytes], text: bytearray) -> Stored:
    dtype = named_dtype(header["dtype"].decode().lower().removeprefix("dt_").removesuffix("_t"), "data_type")
    start, note = header.end(), ""
    if text.startswith(b"[", start):
        numbers, shape = _nested_list(text, start)
    elif line := _BARE_LIST.match(text, start):  # how CANN 9.3 prints a tensor of over 32 KiB
        cut = text.rfind(_ELLIPSIS, max(start, line.end() - 8), line.end())
        numbers = Numbers(text, start, line.end() if cut < 0 else cut)
        shape = (numbers.size(),)
        if cut >= 0:
            note = f"the device printed only the first {shape[0]:,} values; dump to a .bin file for all of them"
    else:
        raise damaged("no list of values follows the DumpTensor line")
    size = math.prod(shape)
    x = numbers.parse(dtype, size)
    if header["size"] and not header["reshaped"] and not note and size < int(header["size"]):
        raise damaged(f"dump_size is {int(header['size'])}, but the list has {size} values")
    from_device = text.find(b".", numbers.start, numbers.stop) >= 0 and not _NOT_SIX_DECIMALS.search(*numbers)
    return Stored(x.reshape(shape) if x.size == size else x, digits=DEVICE_DIGITS if from_device else None, note=note)


def _nested_list(text: bytearray, start: int) -> tuple[Numbers, tuple[int, ...]]:
    """The list that opens at `start`, and its shape."""
    counts: list[int] = []  # of items so far in each open list
    extents: dict[int, int] = {}  # by the level of nesting
    value_levels: set[int] = set()
    position = start
    for bracket in _BRACKET.finditer(text, start):
        if values := Numbers(text, position, bracket.start()).size():
            counts[-1] += values
            value_levels.add(len(counts))
        position = bracket.end()
        if bracket[0] == b"[":
            if counts:
                counts[-1] += 1
            counts.append(0)
            if len(counts) > MAX_RANK:
                raise damaged(f"the list is nested more than {MAX_RANK} deep")
            continue
        if extents.setdefault(len(counts), counts[-1]) != counts.pop():
            raise damaged("the list's rows differ in length")
        if not counts:
            if value_levels - {len(extents)}:
                raise damaged("the list mixes values and rows")
            return Numbers(text, start, position), header_shape([extents[level] for level in sorted(extents)])
    raise damaged("the list ends without its closing bracket")
