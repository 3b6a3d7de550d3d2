"""NumPy's .npy and .npz. The header is parsed here, since `np.load` rejects e5m2 and trusts sizes."""

import ast
import re
import struct
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from cubesim.errors import invalid
from cubesim.files.archive import open_archive
from cubesim.files.source import Source, read_bytes
from cubesim.files.stored import (
    UNTYPED,
    Stored,
    as_typed,
    check_length,
    choose,
    damaged,
    dtype_name,
    header_shape,
    named_dtype,
    write_bytes,
)
from cubesim.formats.catalog import BFLOAT16, E5M2

MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 10_000
_LENGTH_FIELDS = {1: 2, 2: 4, 3: 4}  # bytes in the header's length, by version
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_NARROW_DESCRIPTIONS = {"V2": BFLOAT16.dtype, "f1": E5M2.dtype, "V1": UNTYPED}
_NUMPY_DESCRIPTIONS = re.compile(r"b1|[iu][1248]|f[248]")


class _Header(NamedTuple):
    length: int
    shape: tuple[int, ...]
    dtype: np.dtype
    big_endian: bool
    fortran_order: bool


def read_npy(source: Source) -> Stored:
    header = _header(source.head)
    check_length(source.size - header.length, header.shape, header.dtype)
    return _tensor(header, source.part(header.length))


def read_npz(source: Source) -> Stored:
    with open_archive(source.path) as archive:
        members = {each.filename.removesuffix(".npy"): each for each in archive.infolist() if not each.is_dir()}
        member = members[choose(members, source.key)]
        with archive.open(member) as stream:
            header = _header(stream.read(_MAX_HEADER_BYTES))
            length = member.file_size - header.length
            check_length(length, header.shape, header.dtype)
            if source.mapped and member.compress_type == zipfile.ZIP_STORED:
                start = member.header_offset + _ZIP_LOCAL_HEADER.size
                start += sum(_ZIP_LOCAL_HEADER.unpack(source.part(member.header_offset, start).data)) + header.length
                return _tensor(header, source.part(start, start + length))
            stream.seek(header.length)
            return _tensor(header, read_bytes(stream, length))


def write_npy(stream: BinaryIO, x: np.ndarray) -> None:
    """Types that NumPy lacks are saved as their bits in one field named after them, which `np.load` can read too."""
    dtype = x.dtype if x.dtype.isbuiltin == 1 else np.dtype([(dtype_name(x.dtype), f"<u{x.itemsize}")])
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": x.shape}
    np.lib.format.write_array_header_1_0(stream, header)
    write_bytes(stream, x)  # np.save writes through C's buffer, and misses a failure to flush it


def write_npz(stream: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for key, x in arrays.items():
            member: Any = archive.open(f"{key}.npy", "w", force_zip64=True)
            with member:
                write_npy(member, x)


def _tensor(header: _Header, data: np.ndarray) -> Stored:
    x = as_typed(data, header.shape, header.dtype)
    if header.big_endian:
        x = x.view(f"u{x.itemsize}").byteswap(inplace=x.flags.writeable).view(x.dtype)
    return Stored(x.reshape(header.shape[::-1]).T if header.fortran_order else x)


def _header(head: bytes) -> _Header:
    if not head.startswith(MAGIC) or len(head) < 12 or head[6] not in _LENGTH_FIELDS:
        raise damaged("it does not start as a .npy file does")
    start = 8 + _LENGTH_FIELDS[head[6]]
    length = start + int.from_bytes(head[8:start], "little")
    if length > len(head):
        raise damaged(f"the .npy header claims to be {length} bytes long")
    try:
        with warnings.catch_warnings(action="ignore"):
            fields = ast.literal_eval(head[start:length].decode())
        description, fortran_order, shape = fields["descr"], fields["fortran_order"], fields["shape"]
    except (SyntaxError, ValueError, TypeError, LookupError, MemoryError, RecursionError):
        raise damaged("the .npy header is not a dictionary of descr, fortran_order and shape") from None
    return _Header(length, header_shape(shape), *_dtype(description), bool(fortran_order))


def _dtype(description: Any) -> tuple[np.dtype, bool]:
    """The dtype, and whether it is big-endian."""
    match description:
        case [(str(name), "|u1" | "<u2" as bits)] if named_dtype(name).itemsize == int(bits[-1]):
            return named_dtype(name), False
        case str() if description.startswith(("<", ">", "|")):
            code, big_endian = description[1:], description[0] == ">"
            if code in _NARROW_DESCRIPTIONS:
                return _NARROW_DESCRIPTIONS[code], big_endian
            if _NUMPY_DESCRIPTIONS.fullmatch(code):
                return np.dtype(code), big_endian
            if code.startswith("O"):
                raise invalid("it holds pickled Python objects, which cubesim never loads; save a numeric array")
    raise invalid(f"its elements are {description!r:.80}; cubesim reads floats, integers and bool")
