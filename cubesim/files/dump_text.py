"""What a kernel's DumpTensor prints: a header line and a bracketed list, anywhere in a log."""

import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import BinaryIO

import numpy as np

from cubesim.errors import invalid
from cubesim.files.stored import (
    BOOL,
    MAX_RANK,
    Stored,
    choose,
    damaged,
    dtype_name,
    header_shape,
    named_dtype,
)
from cubesim.formats.catalog import INT64, UINT8, UINT64, Format, get_format
from cubesim.formats.convert import cast, widen

_HEADER = re.compile(
    rb"DumpTensor: *desc=(?P<desc>-?\d{1,20}), *addr=\w+, *data_type=(?P<dtype>\w{1,40}), *position=\w+"
    rb"(?:, *dump_size=(?P<size>\d{1,18}))?[^\r\n]*\s*(?P<reshaped>shape is \[[^\r\n]*\s*)?"
)
_TOKEN = re.compile(rb"[\s,]*+(?:(\[)|(\])|([^\s,\[\]]{1,400}+))")
_INTEGER = re.compile(rb"[-+]?\d+")
_FLOAT = re.compile(rb"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|nan)", re.IGNORECASE)
_SIX_DECIMALS = re.compile(rb"-?(?:\d+\.\d{6}|inf|nan|)")
_MISSING = b"-"
_FINEST_EXACT_STEP = 2.0**-19  # the smallest power of two that six decimals always tell apart


def read_dump_text(path: Path, data: np.ndarray, key: str | None) -> Stored:
    repeats = defaultdict(list)
    for header in _HEADER.finditer(data.data):
        repeats[header["desc"].decode()].append(header)
    if not repeats:
        raise invalid(
            "it has no 'DumpTensor: desc=...' line in ASCII or UTF-8; for a kernel dump, load the .bin instead"
        )
    headers = {
        desc if len(found) == 1 else f"{desc}.{i}": header
        for desc, found in repeats.items()
        for i, header in enumerate(found)
    }
    header = headers[choose(headers, key)]
    words, shape = _nested_list(data, header.end())
    if header["size"] and not header["reshaped"] and len(words) < int(header["size"]):
        raise damaged(f"dump_size is {int(header['size'])}, but the list has {len(words)} values")
    dtype = named_dtype(header["dtype"].decode().lower().removeprefix("dt_").removesuffix("_t"), "data_type")
    format = UINT8 if dtype == BOOL else get_format(dtype)
    if not format.is_integer:
        return Stored(_floats(words, format, path).reshape(shape))
    count = len(words)
    while words and words[-1] == _MISSING:
        words.pop()
    x = _integers(words, format).reshape(shape if len(words) == count else -1)
    return Stored(x != 0 if dtype == BOOL else x)


def write_dump_text(stream: BinaryIO, x: np.ndarray) -> None:
    """In the device's syntax, but with as many digits as restore every value."""
    if x.ndim == 0 or 0 in x.shape[:-1]:
        raise invalid(f"DumpTensor text cannot express shape {x.shape}")
    values = x.astype(np.int64 if x.dtype.kind != "u" else np.uint64) if _is_whole(x) else widen(x)
    header = f"DumpTensor: desc=0, addr=0, data_type={dtype_name(x.dtype)}, position=GM, dump_size={x.size}"
    rows = str(values.tolist()).replace("], ", "],\n")
    stream.write(f"{header}\n{rows}\n".encode())


def _is_whole(x: np.ndarray) -> bool:
    return x.dtype == BOOL or get_format(x.dtype).is_integer


def _nested_list(data: np.ndarray, position: int) -> tuple[list[bytes], tuple[int, ...]]:
    """The words of the list that starts at `position`, and its shape."""
    text = data.data
    if text[position : position + 1] != b"[":
        raise damaged("no bracketed list follows the DumpTensor line")
    words: list[bytes] = []
    counts: list[int] = []  # of items so far in each open list
    extents: dict[int, int] = {}
    word_depths: set[int] = set()
    while token := _TOKEN.match(text, position):
        position = token.end()
        opens, closes, word = token.groups()
        if closes:
            if extents.setdefault(len(counts), counts[-1]) != counts.pop():
                raise damaged("the list's rows differ in length")
            if not counts:
                if word_depths - {len(extents)}:
                    raise damaged("the list mixes values and rows")
                return words, header_shape([extents[depth] for depth in sorted(extents)])
            continue
        if counts:
            counts[-1] += 1
        if opens:
            counts.append(0)
            if len(counts) > MAX_RANK:
                raise damaged(f"the list is nested more than {MAX_RANK} deep")
        elif word == _MISSING or _FLOAT.fullmatch(word):
            words.append(word)
            word_depths.add(len(counts))
        else:
            line = np.count_nonzero(data[:position] == ord("\n")) + 1
            raise damaged(f"line {line} has {word.decode(errors='replace')!r:.40} in the list, where a number belongs")
    raise damaged(f"the list ends after {len(words)} values without its closing bracket")


def _floats(words: list[bytes], format: Format, path: Path) -> np.ndarray:
    x = cast([np.nan if word == _MISSING else float(word) for word in words], format, rounding="even")
    values = widen(x)
    exact_from = _FINEST_EXACT_STEP * 2**format.fraction_bits
    blurred = np.count_nonzero((values != 0) & (abs(values) < exact_from))
    if blurred and format.smallest < _FINEST_EXACT_STEP and all(map(_SIX_DECIMALS.fullmatch, words)):
        warnings.warn(
            f"{path}: six decimals fix {blurred} of {len(words)} {format} values (those under {exact_from:g}) only to "
            "within 5e-7; use a binary dump to compare bits",
            stacklevel=5,
        )
    return x


def _integers(words: list[bytes], format: Format) -> np.ndarray:
    for word in words:
        if not _INTEGER.fullmatch(word) or not format.min_value <= int(word) <= format.max_value:
            raise damaged(f"{word.decode()!r:.40} is no {format} value")
    return cast(np.array(list(map(int, words)), (INT64 if format.signed else UINT64).dtype), format)
