"""`load`."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cubesim.errors import about, invalid
from cubesim.files import archive, atb, dump_text, msprobe, npy, pt, safetensors
from cubesim.files.forms import form_of
from cubesim.files.interpret import interpret
from cubesim.files.printed import Printed
from cubesim.files.source import Source, open_source
from cubesim.files.stored import UNTYPED, Stored
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

_READERS: dict[str, Callable[[Source], Stored]] = {
    "raw": lambda source: Stored(source.part().view(UNTYPED), raw=True),
    "npy": npy.read_npy,
    "npz": npy.read_npz,
    "safetensors": safetensors.read_safetensors,
    "pt": pt.read_pt,
    "atb": atb.read_atb,
    "text": dump_text.read_text,
    "msprobe": msprobe.read_msprobe,
}
_FINE_DTYPES = [format.dtype for format in (BFLOAT16, FLOAT16, FLOAT32, FLOAT64)]  # the others print exactly
_KEYLESS_FORMS = ("raw", "npy", "atb")


def load(
    path: str | os.PathLike[str],
    *,
    dtype: Any = None,
    shape: Any = None,
    layout: str | None = None,
    c0: int | None = None,
    key: str | int | None = None,
    form: str | None = None,
    mmap: bool = False,
) -> np.ndarray:
    """Read one tensor from raw bytes, .npy, .npz, .safetensors, .pt, an ATB dump, text or an msprobe dump.json.

    `dtype` says what untyped or integer bits mean; values are never converted. `shape` is the logical shape, and
    `layout` the one in which the file stores it, in blocks of `c0` elements if not 32 bytes. `key` picks among several
    tensors. `form` ("raw", "npy", "npz", "safetensors", "pt", "atb", "text" or "msprobe") overrides the suffix. The
    array is the caller's own; with `mmap` it may instead be a read-only view that changes when the file does.
    """
    with about(path):
        stored = read(Path(path), key, form, dtype, mmap)
        x = with_digits(interpret(stored, dtype, shape, layout, c0), stored)
    for note in warnings_about(x, stored):
        warnings.warn(f"{path}: {note}", stacklevel=2)
    return np.asarray(x)


def load_printed(
    path: str | os.PathLike[str], *, dtype: Any = None, shape: Any = None, key: str | int | None = None
) -> np.ndarray | Printed:
    """`load`, but a text keeps its digits, so that `diagnose` and `compare` judge it to those and no further."""
    with about(path):
        stored = read(Path(path), key, None, dtype)
        x = interpret(stored, dtype, shape)
    for note in warnings_about(x, stored):
        warnings.warn(f"{path}: {note}", stacklevel=2)
    return with_digits(x, stored)


def read(path: Path, key: str | int | None, form: str | None, dtype: Any = None, mmap: bool = False) -> Stored:
    """A tensor as the file describes it. `dtype` is for a table of numbers, which names none."""
    with open_source(path, None if key is None else str(key), dtype, mmap) as source:
        named = form_of(path, form)
        form = _form_by_content(source) if named == "raw" and form is None else named
        if key is not None and form in _KEYLESS_FORMS:
            raise invalid(f"{key!r} was taken for a key, but a file of form {form} holds one tensor with no name")
        return _READERS[form](source)


def with_digits(x: np.ndarray, stored: Stored) -> np.ndarray | Printed:
    return x if stored.digits is None or x.dtype not in _FINE_DTYPES else Printed(x, stored.digits)


def warnings_about(x: np.ndarray | Printed, stored: Stored) -> list[str]:
    notes = [stored.note] if stored.note else []
    if isinstance(x, Printed) and x.digits == dump_text.DEVICE_DIGITS and (count := x.count_uncertain()):
        notes.append(
            f"six decimals fix {count} of {x.values.size} {x.dtype} values only to within 5e-7; use a binary dump to "
            "compare bits, or cubesim.files.load_printed to judge to the digits printed"
        )
    return notes


def _form_by_content(source: Source) -> str:
    """Other forms hide behind the suffixes of raw data: ATB dumps, and checkpoints named pytorch_model.bin."""
    if source.head.startswith(npy.MAGIC):
        return "npy"
    if source.head.startswith(archive.MAGIC):
        with archive.open_archive(source.path) as opened:
            return "pt" if any(name.endswith("/data.pkl") for name in opened.namelist()) else "npz"
    return "atb" if atb.is_atb(source.head) else "raw"
