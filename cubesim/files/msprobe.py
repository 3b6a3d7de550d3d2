"""msprobe's dump.json, which lists each call's tensors and names their files in dump_tensor_data/."""

from pathlib import Path

import numpy as np

from cubesim.errors import invalid
from cubesim.files.npy import read_npy
from cubesim.files.pt import read_pt
from cubesim.files.stored import Stored, choose, damaged, file_bytes, flatten, json_object
from cubesim.formats.catalog import BFLOAT16, FLOAT32
from cubesim.formats.convert import cast

_FOLDER = "dump_tensor_data"
_READERS = {".pt": read_pt, ".npy": read_npy}


def read_msprobe(path: Path, data: np.ndarray, key: str | None) -> Stored:
    calls = json_object(data).get("data")
    if not isinstance(calls, dict):
        raise invalid("it is not an msprobe dump.json, which lists calls under 'data'")
    found = flatten(calls, lambda item: isinstance(item, dict) and {"dtype", "shape"} <= item.keys())
    # Keys are spelled as msprobe spells the files' names.
    entries = {
        name.replace(".input_args.", ".input.").replace(".input_kwargs.", ".kwargs."): entry
        for name, entry in found.items()
    }
    key = choose(entries, key)
    entry, name = entries[key], str(entries[key].get("data_name"))
    if Path(name).suffix not in _READERS:
        raise invalid(f"{key!r} was not saved; msprobe saves no tensors in statistics mode, and no FRACTAL_NZ ones")
    if Path(name).name != name or not name.isprintable():
        raise damaged(f"the data_name of {key!r} is not a plain file name")
    file = path.parent / _FOLDER / name
    if not file.is_file():
        raise invalid(f"the data of {key!r} should be in {file}, which is not there")
    x = _READERS[file.suffix](file, file_bytes(file), None).data
    if list(x.shape) != entry["shape"]:
        raise damaged(f"{name} has shape {x.shape}, but is listed with {entry['shape']!r:.80}")
    widened = x.dtype == FLOAT32.dtype and str(entry["dtype"]).lower().endswith(BFLOAT16.name)  # as MindSpore saves it
    return Stored(cast(x, BFLOAT16) if widened else x)
