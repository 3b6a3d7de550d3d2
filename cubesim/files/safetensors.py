"""safetensors: a length, a JSON header, then the data. The library of that name cannot map fp8 or fp4 to NumPy."""

import json
import math
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from cubesim.errors import invalid
from cubesim.files.source import Source
from cubesim.files.stored import (
    Stored,
    as_typed,
    check_length,
    choose,
    damaged,
    dtype_name,
    header_shape,
    json_object,
    named_dtype,
    write_bytes,
)
from cubesim.formats.catalog import E2M1
from cubesim.formats.nibbles import pack_nibbles, unpack_nibbles

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_METADATA = "__metadata__"
_DTYPES = {
    **{f"F{bits}": named_dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{
        f"{kind[0].upper()}{bits}": named_dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)
    },
    **{f"F8_{name}": named_dtype(name) for name in ("E4M3", "E5M2", "E8M0")},
    **{name: named_dtype(name) for name in ("BF16", "BOOL")},
    "F4": E2M1.dtype,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def read_safetensors(source: Source) -> Stored:
    length = int.from_bytes(source.head[:_LENGTH_BYTES], "little")
    if length > min(source.size - _LENGTH_BYTES, _MAX_HEADER_BYTES):
        raise damaged(f"the safetensors header claims {length} of the file's {source.size} bytes")
    first = _LENGTH_BYTES + length
    entries = json_object(source.part(_LENGTH_BYTES, first).tobytes())
    entries.pop(_METADATA, None)
    spans = {name: _span(entry) for name, entry in entries.items()}
    ends = [0, *(offset for span in sorted(spans.values()) for offset in span), source.size - first]
    if ends[0::2] != ends[1::2]:
        raise damaged(f"the tensors' offsets, which end at {ends[-2]}, do not tile the {ends[-1]} bytes of data")
    key = choose(entries, source.key)
    name, shape = str(entries[key].get("dtype")), header_shape(entries[key].get("shape"))
    if name not in _DTYPES:
        raise invalid(f"tensor {key!r} has dtype {name!r:.40}; cubesim reads {', '.join(_DTYPES)}")
    data = source.part(first + spans[key][0], first + spans[key][1])
    if _DTYPES[name] != E2M1.dtype:
        return Stored(as_typed(data, shape, _DTYPES[name]))
    check_length(len(data), shape, E2M1.dtype, E2M1.bits)
    return Stored(unpack_nibbles(data, E2M1, math.prod(shape)).reshape(shape))


def write_safetensors(stream: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    entries, contents, offset = {}, [], 0
    # Widest first, so that every tensor is aligned.
    for key, x in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
        if key == _METADATA:
            raise invalid(f"safetensors reserves the key {key!r}")
        if x.dtype not in _NAMES:
            raise invalid(f"safetensors has no {dtype_name(x.dtype)} type; use .npy, .npz or .bin")
        if x.dtype == E2M1.dtype and x.size % 2:
            raise invalid(f"safetensors needs an even number of 4-bit elements, got shape {x.shape}")
        contents.append(pack_nibbles(x.reshape(-1)) if x.dtype == E2M1.dtype else x)
        end = offset + contents[-1].nbytes
        entries[key], offset = {"dtype": _NAMES[x.dtype], "shape": x.shape, "data_offsets": (offset, end)}, end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    stream.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
    for content in contents:
        write_bytes(stream, content)


def _span(entry: Any) -> tuple[int, int]:
    match entry:
        case {"data_offsets": [int(start), int(end)]} if 0 <= start <= end:
            return start, end
    raise damaged("an entry of the safetensors header has no valid data_offsets")
