"""Tensors dumped by the Ascend Transformer Boost library: `key=value` lines up to `$End=1`, then raw data."""

import math
import os
import re
from typing import BinaryIO

import numpy as np

from cubesim.errors import about, invalid
from cubesim.files.source import Source, open_source
from cubesim.files.stored import Stored, as_typed, damaged, dtype_name, header_shape, named_dtype, write_bytes
from cubesim.hardware.layouts import FRACTAL_ROWS, layout_shape, to_layout

_START = re.compile(rb"\$Version=|\$Object\.|(dtype|format|dims)=\d")
_HEADER = re.compile(rb"((?:[^\n=]+=[^\n]*\n)*?)\$End=1\r?\n")
# By aclDataType.
_DTYPES = {
    "0": "float32", "1": "float16", "2": "int8", "3": "int32", "4": "uint8", "6": "int16", "7": "uint16", "8": "uint32",
    "9": "int64", "10": "uint64", "11": "float64", "12": "bool", "27": "bfloat16", "34": "hifloat8",
    "35": "float8_e5m2", "36": "float8_e4m3fn", "37": "float8_e8m0fnu",
}  # fmt: skip
_NCHW, _ND, _FRACTAL_NZ = "0", "2", "29"


def is_atb(head: bytes) -> bool:
    return bool(_START.match(head) or _HEADER.match(head))


def read_atb(source: Source) -> Stored:
    fields, start = _header(source)
    if fields.get("dtype") not in _DTYPES:
        known = ", ".join(f"{code} ({name})" for code, name in _DTYPES.items())
        raise invalid(f"the ATB dtype is {fields.get('dtype')!r:.40}; cubesim reads {known}")
    if fields.get("format") not in (_NCHW, _ND, _FRACTAL_NZ):
        raise invalid(
            f"the ATB format is {fields.get('format')!r:.40}; cubesim reads 0 (NCHW), 2 (ND), 29 (FRACTAL_NZ)"
        )
    if not re.fullmatch(r"( *[0-9]{1,18} *(,|$))*", fields.get("dims", "absent")):
        raise damaged("the ATB header has no valid dims")
    dims = header_shape([int(extent) for extent in fields["dims"].split(",") if extent])
    dtype, data = named_dtype(_DTYPES[fields["dtype"]]), source.part(start)
    if "data" in fields and not data.size:
        data = _data_elsewhere(source, fields["data"])
    if fields["format"] != _FRACTAL_NZ:
        return Stored(as_typed(data, dims, dtype))
    blocked = layout_shape("zN", dims, dtype)
    # ATB also describes an NZ tensor by its padded blocks, and those do not tell its logical shape.
    if len(dims) > 2 and dims[-1] in (blocked[-1], FRACTAL_ROWS) and math.prod(dims) == math.prod(blocked):
        return Stored(as_typed(data, dims, dtype), layout="zN")
    return Stored(as_typed(data, blocked, dtype), layout="zN", shape=dims)


def _header(source: Source) -> tuple[dict[str, str], int]:
    """Its fields, and where the data starts."""
    header = _HEADER.match(source.head)
    if not header:
        raise damaged("the ATB header is not key=value lines up to $End=1")
    return dict(re.findall(r"^([^\n=]+)=([^\r\n]*)", os.fsdecode(header[1]), re.MULTILINE)), header.end()


def _data_elsewhere(stub: Source, name: str) -> np.ndarray:
    """msprobe saves a repeated tensor once, and leaves stubs that name the file."""
    path = stub.path.parent / name
    if not name.isprintable() or not os.path.isfile(path):
        raise invalid(f"it is a stub for the same tensor in {name!r:.200}, which is not beside it; load that file")
    with about(name), open_source(path, mapped=stub.mapped) as source:
        return source.part(_header(source)[1])


def write_atb(stream: BinaryIO, x: np.ndarray, layout: str, c0: int | None) -> None:
    codes = {name: code for code, name in _DTYPES.items()}
    if dtype_name(x.dtype) not in codes:
        raise invalid(f"an ATB tensor is {', '.join(codes)}, got {dtype_name(x.dtype)}")
    if layout not in ("ND", "zN") or c0 is not None:
        raise invalid(f"an ATB tensor's layout is ND or zN, without c0; got {layout} and c0={c0}")
    content = x if layout == "ND" else to_layout(x, layout)
    fields = {
        "$Version": "1.0",
        "$Object.Count": 1,
        "$Object.Length": content.nbytes,
        "format": _ND if layout == "ND" else _FRACTAL_NZ,
        "dtype": codes[dtype_name(x.dtype)],
        "dims": ",".join(map(str, x.shape)),
        "$Object.data": f"0,{content.nbytes}",
        "$End": 1,
    }
    stream.write("".join(f"{name}={value}\n" for name, value in fields.items()).encode())
    write_bytes(stream, content)
