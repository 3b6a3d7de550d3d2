"""Typed records, which Python, numba and generated code all read by field name.

A `NamedTuple` of integers is passed by value, as its fields one after another.

A dataclass lives in memory and is passed by address. Each field is an `int`, a `float`, a record of either kind, or a
`tuple[X, ...]` of integers or NamedTuples, which a kernel indexes without knowing its length. A record that is
`ABSENT` reads as zeros.
"""

import dataclasses
import struct
from collections.abc import Iterator
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from cubesim.jit.memory import Pointer
from cubesim.jit.values import F64, I64, Value

ABSENT: Any = None


def by_value(kind: Any) -> bool:
    return hasattr(kind, "_fields")


def by_address(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind)


@cache
def item_kind(kind: Any) -> Any:
    """The X of `tuple[X, ...]`, or else None."""
    return get_args(kind)[0] if get_origin(kind) is tuple else None


@cache
def fields(kind: Any) -> dict[str, Any]:
    """Each field's kind, in order. Anything but a record has none."""
    return get_type_hints(kind) if by_value(kind) or by_address(kind) else {}


@cache
def size_in_words(kind: Any) -> int:
    return sum(map(size_in_words, fields(kind).values())) or 1


def argument_words(kind: Any) -> int:
    return size_in_words(kind) if by_value(kind) else 1


def pack(record: Any) -> np.ndarray:
    """A record's words, to pass to a kernel. They hold their own address, so a copy of them is no use."""
    words: list[int] = []
    sequences: list[tuple[int, Any, Any]] = []

    def add(kind: Any, value: Any) -> None:
        if value is ABSENT:
            words.extend([0] * size_in_words(kind))
            return
        for name, field in fields(kind).items():
            if field is int:
                words.append(getattr(value, name))
            elif field is float:
                words.extend(struct.unpack("q", struct.pack("d", getattr(value, name))))
            elif item := item_kind(field):
                sequences.append((len(words), item, getattr(value, name)))
                words.append(0)
            else:
                add(field, getattr(value, name))

    add(type(record), record)
    for place, item, values in sequences:
        words[place] = 8 * len(words)
        if item is int:
            words.extend(values)
        else:
            for value in values:
                add(item, value)
    packed = np.array(words, np.int64)
    packed[[place for place, _, _ in sequences]] += packed.ctypes.data
    return packed


def from_words(kind: Any, words: Iterator[Value]) -> Any:
    """In generated code, the next argument."""
    if not by_address(kind):
        return _assemble(kind, words)
    start = Pointer(next(words), I64)
    return _assemble(kind, (start[i] for i in range(size_in_words(kind))))


def _assemble(kind: Any, words: Iterator[Value]) -> Any:
    if fields(kind):
        return kind(*[_assemble(field, words) for field in fields(kind).values()])
    if item_kind(kind):
        return Pointer(next(words), I64)
    return next(words).view(F64) if kind is float else next(words)
