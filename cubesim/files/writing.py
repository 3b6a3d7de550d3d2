"""`save`."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from cubesim.atomic import atomic_write
from cubesim.errors import about, invalid
from cubesim.files import atb, dump_text, npy, pt, safetensors
from cubesim.files.forms import form_of
from cubesim.files.stored import BOOL, layout_name, write_bytes
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.nibbles import pack_nibbles
from cubesim.hardware.layouts import to_layout

_DEFAULT_KEY = "tensor"
_KEYED_FORMS = ("npz", "safetensors", "pt")


def save(
    path: str | os.PathLike[str],
    array: Any,
    *,
    layout: str = "ND",
    c0: int | None = None,
    key: str | None = None,
    form: str | None = None,
) -> None:
    """Write `array`, whole or not at all, in the form that the suffix or `form` names. No value or type is lost.

    .npz, .safetensors and .pt also take a `key` for it, or a mapping of names to arrays. `layout` and `c0` rearrange
    it first. Raw files hold the device's bytes, with 4-bit elements packed along the last stored axis.
    """
    path = Path(path)
    with about(path):
        form, layout = form_of(path, form), layout_name(layout, c0)
        if form == "msprobe":
            raise invalid("an msprobe dump.json is only an index; save the tensor as .pt or .npy")
        if form == "text" and path.suffix.lower() == ".csv":
            raise invalid("cubesim writes text as DumpTensor does, which is no CSV; use .txt, or np.savetxt")
        named = key is not None or isinstance(array, Mapping)
        if named and form not in _KEYED_FORMS:
            raise invalid(f"a file of form {form} holds one tensor with no name; use .npz, .safetensors or .pt")
        with atomic_write(path) as stream:
            if named or form in ("npz", "safetensors"):
                _WRITERS[form](stream, {name: _arranged(x, layout, c0) for name, x in _by_name(array, key).items()})
            elif form == "atb":  # its header records the layout and the logical shape
                atb.write_atb(stream, _arranged(array), layout, c0)
            else:
                _WRITERS[form](stream, _arranged(array, layout, c0))


def _by_name(array: Any, key: str | None) -> Mapping[str, Any]:
    if isinstance(array, Mapping) and key is not None:
        raise invalid(f"key is {key!r}, but array is a mapping, which has its own")
    arrays = array if isinstance(array, Mapping) else {_DEFAULT_KEY if key is None else key: array}
    for name in arrays:
        if not isinstance(name, str) or not name.isprintable():
            raise invalid(f"a tensor's key must be printable text, got {name!r}")
    return arrays


def _arranged(array: Any, layout: str = "ND", c0: int | None = None) -> np.ndarray:
    x = as_array(array, "array")
    if x.dtype != BOOL:
        x = x.view(format_of(x, "array").dtype)
    return x if layout == "ND" else to_layout(x, layout, c0=c0)


def _write_raw(stream: BinaryIO, x: np.ndarray) -> None:
    write_bytes(stream, pack_nibbles(np.atleast_1d(x)) if x.dtype != BOOL and format_of(x, "array").bits == 4 else x)


_WRITERS: dict[str, Callable[[BinaryIO, Any], None]] = {
    "raw": _write_raw,
    "npy": npy.write_npy,
    "npz": npy.write_npz,
    "safetensors": safetensors.write_safetensors,
    "pt": pt.write_pt,
    "text": dump_text.write_dump_text,
}
