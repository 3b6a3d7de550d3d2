"""`load`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from cubesim.errors import about, invalid
from cubesim.files import archive, atb, dump_text, msprobe, npy, pt, safetensors
from cubesim.files.forms import form_of
from cubesim.files.interpret import interpret
from cubesim.files.stored import UNTYPED, Stored, file_bytes

_READERS = {
    "raw": lambda path, data, key: Stored(data.view(UNTYPED), raw=True),
    "npy": npy.read_npy,
    "npz": npy.read_npz,
    "safetensors": safetensors.read_safetensors,
    "pt": pt.read_pt,
    "atb": atb.read_atb,
    "text": dump_text.read_dump_text,
    "msprobe": msprobe.read_msprobe,
}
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
) -> np.ndarray:
    """Read one tensor from raw bytes, .npy, .npz, .safetensors, .pt, an ATB dump, DumpTensor text or a dump.json.

    `dtype` says what untyped or integer bits mean; values are never converted. `shape` is the logical shape, and
    `layout` the one in which the file stores it, in blocks of `c0` elements if not 32 bytes. `key` picks among several
    tensors. `form` ("raw", "npy", "npz", "safetensors", "pt", "atb", "text" or "msprobe") overrides the suffix. Files
    from 16 MiB on are memory-mapped where their form allows, and the array may then be read-only.
    """
    path = Path(path)
    with about(path):
        return interpret(read(path, key, form), dtype, shape, layout, c0)


def read(path: Path, key: str | int | None, form: str | None) -> Stored:
    """A tensor as the file describes it."""
    data = file_bytes(path)
    named = form_of(path, form)
    form = _form_by_content(path, data) if named == "raw" and form is None else named
    if key is not None and form in _KEYLESS_FORMS:
        raise invalid(f"{key!r} was taken for a key, but a file of form {form} holds one tensor with no name")
    return _READERS[form](path, data, None if key is None else str(key))


def _form_by_content(path: Path, data: np.ndarray) -> str:
    """Other forms hide behind the suffixes of raw data: ATB dumps, and checkpoints named pytorch_model.bin."""
    head = data[: len(npy.MAGIC)].tobytes()
    if head == npy.MAGIC:
        return "npy"
    if head.startswith(archive.MAGIC):
        with archive.open_archive(path) as opened:
            return "pt" if any(name.endswith("/data.pkl") for name in opened.namelist()) else "npz"
    return "atb" if atb.is_atb(data) else "raw"
