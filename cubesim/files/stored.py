"""What a reader finds in a file, and the checks that all readers share."""

import difflib
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from cubesim.errors import CubeSimError, invalid
from cubesim.files.printed import Digits
from cubesim.formats.arrays import check_size
from cubesim.formats.blocks import ceil_div, chunks, part
from cubesim.formats.catalog import get_format
from cubesim.hardware.layouts import get_layout
from cubesim.json_fields import parse_json

CHUNK_BYTES = 1 << 24
MAX_RANK = 32
BOOL = np.dtype(np.bool_)
UNTYPED = np.dtype("V1")
_LISTED_KEYS = 6


@dataclass(frozen=True)
class Stored:
    """A tensor as its file describes it. `data` has dtype `UNTYPED` if the file names no type."""

    data: np.ndarray
    raw: bool = False  # bare bytes, with no shape or element width either
    layout: str | None = None
    shape: tuple[int, ...] | None = None  # the logical one, if the file gives it along with a layout
    digits: Digits | None = None  # of a text whose numbers may have been rounded
    note: str = ""  # what the user must be warned of


def damaged(reason: str) -> CubeSimError:
    return CubeSimError(f"truncated or corrupt: {reason}")


def header_shape(shape: Any) -> tuple[int, ...]:
    """A shape read from a header, which may be anything."""
    if not isinstance(shape, list | tuple) or len(shape) > MAX_RANK:
        raise damaged(f"the shape is not a list of at most {MAX_RANK} extents")
    if not all(type(extent) is int and 0 <= extent < 1 << 63 for extent in shape):
        raise damaged("an extent of the shape is not a count")
    check_size(tuple(shape), "the tensor")
    return tuple(shape)


def check_length(length: int, shape: tuple[int, ...], dtype: np.dtype, bits: int | None = None) -> None:
    """Refuse a header whose tensor does not take exactly the `length` bytes that the file has for it."""
    expected = ceil_div(math.prod(shape) * (bits or 8 * dtype.itemsize), 8)
    if length != expected:
        raise damaged(f"the header's shape {shape} takes {expected} bytes, but {length} are there")


def as_typed(data: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Bytes as the array that a header says they are."""
    check_length(len(data), shape, dtype)
    return (data != 0 if dtype == BOOL else data.view(dtype)).reshape(shape)


def named_dtype(name: Any, what: str = "the tensor's dtype") -> np.dtype:
    """The dtype of a format, or bool, which masks have."""
    return BOOL if name is bool or str(name).lower().removeprefix("torch.") == "bool" else get_format(name, what).dtype


def dtype_name(dtype: np.dtype) -> str:
    return "bool" if dtype == BOOL else get_format(dtype).name


def layout_name(layout: str | None, c0: int | None) -> str:
    found = get_layout(layout or "ND")
    if c0 is not None and not found.by_c0:
        raise invalid(f"c0 is for blocked layouts such as zN or NC1HWC0, but the layout is {found.name}")
    return found.name


def json_object(content: bytes) -> dict[str, Any]:
    try:
        document = parse_json(content)
    except CubeSimError as error:
        raise damaged(str(error)) from None
    if not isinstance(document, dict):
        raise damaged("the JSON is not an object")
    return document


def choose(keys: Collection[str], key: str | None) -> str:
    """`key`, or the only key there is."""
    if key in keys:
        return str(key)
    if not keys:
        raise invalid("there is no tensor in it")
    if key is None and len(keys) == 1:
        return next(iter(keys))
    nearest = [] if key is None else [each for each in keys if key in each] or difflib.get_close_matches(key, keys)
    shown = (nearest or list(keys))[:_LISTED_KEYS]
    listing = ", ".join(repr(each[:80]) for each in shown) + (", ..." if len(keys) > len(shown) else "")
    wanted = "give a key" if key is None else f"key {key!r} is not there"
    raise invalid(f"{wanted}; it holds {len(keys)} {'tensors' if len(keys) > 1 else 'tensor'}: {listing}")


def flatten(root: Any, is_leaf: Any) -> dict[str, Any]:
    """The leaves of nested dicts and lists, by their paths joined with dots. Each container is entered once."""
    leaves, seen = {}, set()
    pending: list[tuple[tuple[str, ...], Any]] = [((), root)]
    while pending:
        path, item = pending.pop()
        if is_leaf(item):
            leaves[".".join(path)] = item
        elif isinstance(item, dict | list | tuple) and id(item) not in seen and len(path) < MAX_RANK:
            seen.add(id(item))
            children = item.items() if isinstance(item, dict) else enumerate(item)
            pending += reversed([((*path, str(name)), child) for name, child in children])
    return leaves


def write_bytes(stream: BinaryIO, x: np.ndarray) -> None:
    """The elements in row-major order, in chunks so that Ctrl-C is heard."""
    for chunk in chunks(x.shape, weight=x.itemsize, limit=CHUNK_BYTES):
        stream.write(np.ascontiguousarray(part(x, chunk)).reshape(-1).view(np.uint8).data)
