"""Tensor arguments: a file with what is needed to read it, or a shape for seeded random data."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cubesim.errors import CubeSimError, about, invalid
from cubesim.files.interpret import holds_bits_of, interpret
from cubesim.files.operands import random_tensor
from cubesim.files.printed import Printed
from cubesim.files.reading import read, warnings_about, with_digits
from cubesim.files.stored import MAX_RANK, UNTYPED, Stored, named_dtype
from cubesim.formats.catalog import FLOAT32, INT8, get_format
from cubesim.hardware.layouts import get_layout

TENSOR_HELP = """\
A tensor is a shape such as 8x64x56x56 or 64x64:fp16, for seeded random data,
or a file (.bin, .npy, .npz, .safetensors, .pt, .txt, .csv, dump.json).
Add to a file what it does not say itself: :DTYPE, :SHAPE, :LAYOUT or :KEY,
as in out.bin:fp16:128x64:zN or model.safetensors:fc.weight. A layout's block
length, if not 32 bytes, is written :c0=16."""

_SHAPE = re.compile(r"[(\[]? *[0-9]{1,18}( *[x×,] *[0-9]{1,18})* *,?[)\]]?", re.IGNORECASE)
_FIELDS = ("dtype", "shape", "layout", "c0", "key", "form")


def parse_shape(text: str) -> tuple[int, ...]:
    """`8x64x56x56` or `8,64,56,56`."""
    shape = tuple(map(int, re.findall("[0-9]{1,18}", text)))
    if not _SHAPE.fullmatch(text.strip()) or len(shape) > MAX_RANK:
        raise invalid(f"a shape is written like 8x64x56x56, got {text!r}")
    return shape


def is_file(text: str) -> bool:
    return os.path.exists(_split(text)[0])


def is_random(text: str) -> bool:
    """Whether a tensor argument is a shape. A file of that name wins."""
    return not is_file(text) and bool(_SHAPE.fullmatch(_split(text)[0].strip()))


def named_fields(text: str) -> dict[str, Any]:
    """What the words after a file's name or a shape say, by the keywords of `load`."""
    return _fields(_split(text)[1])


def read_tensor(
    text: str,
    *,
    dtype: Any = None,
    shape: Sequence[int] | None = None,
    seed: int | Sequence[int] = 0,
) -> np.ndarray:
    """The array that a tensor argument names. The keywords fill in what neither `text` nor its file says."""
    return np.asarray(_read(text, dtype, shape, seed, judged=False))


def read_result(text: str, *, dtype: Any = None, shape: Sequence[int] | None = None) -> np.ndarray | Printed:
    """The same for a result to be judged, which keeps the digits that a text gave."""
    return _read(text, dtype, shape, 0, judged=True)


def _read(text: str, dtype: Any, shape: Any, seed: int | Sequence[int], judged: bool) -> np.ndarray | Printed:
    first, words = _split(text)
    if is_random(text):
        if len(words) > 1:
            raise invalid(f"random data takes only a dtype after its shape, got {text!r}")
        format = get_format(words[0].removeprefix("dtype=") if words else FLOAT32 if dtype is None else dtype)
        return random_tensor(parse_shape(first), format, seed)
    if not os.path.exists(first):
        raise invalid(f"{first!r} is neither a file nor a shape such as 8x64x56x56")
    path = Path(first)
    with about(path):
        fields = _fields(words)
        stored = read(path, fields.pop("key", None), fields.pop("form", None), fields.get("dtype", dtype))
        try:
            x = interpret(stored, **(_fallbacks(stored, dtype, shape, fields.get("layout")) | fields))
        except CubeSimError as error:
            if words or stored.data.dtype != UNTYPED:
                raise
            raise invalid(f"{error} (describe it after its name, as in {path.name}:DTYPE:SHAPE:LAYOUT)") from None
    printed = with_digits(x, stored)
    for note in warnings_about(x if judged else printed, stored):
        print(f"cubesim: warning: {path}: {note}", file=sys.stderr)
    return printed


def _split(text: str) -> tuple[str, list[str]]:
    """The longest start that names a file, or else the first word, and the words after it."""
    words = text.split(":")
    count = next((n for n in range(len(words), 1, -1) if os.path.exists(":".join(words[:n]))), 1)
    return ":".join(words[:count]), words[count:]


def _fields(words: list[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for word in words:
        name, _, value = word.partition("=")
        if name not in _FIELDS or not value:
            name, value = _kind(word), word
        if name in fields:
            raise invalid(f"{name} is given twice; {word!r} follows {fields[name]!r}")
        fields[name] = parse_shape(value) if name == "shape" else value
    if fields.get("c0", "").isdecimal():
        fields["c0"] = int(fields["c0"][:18])
    return fields


def _kind(word: str) -> str:
    for name, check in (("dtype", named_dtype), ("shape", parse_shape), ("layout", get_layout)):
        with suppress(CubeSimError):
            check(word)
            return name
    return "layout" if word.lower() in ("nz", "zn") else "key"


def _fallbacks(stored: Stored, dtype: Any, shape: Any, layout: str | None) -> dict[str, Any]:
    held = stored.data.dtype
    fields: dict[str, Any] = {}
    if dtype is not None:
        wanted = named_dtype(dtype, "dtype")
        # Integers are taken for bits only if NumPy has no such type; int8 files are too often just that.
        stands_in = wanted.isbuiltin != 1 and held != INT8.dtype
        if (held == UNTYPED or stands_in) and holds_bits_of(stored, wanted):
            fields["dtype"] = wanted
    flat = stored.data.ndim == 1 and shape is not None and stored.data.size == np.prod(shape)
    if stored.raw or flat or ((layout or stored.layout) and stored.shape is None):
        fields["shape"] = shape
    return fields
