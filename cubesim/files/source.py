"""The bytes of an open file, of which a reader takes only the parts that it needs."""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from cubesim.errors import CubeSimError, check_not_lfs_pointer
from cubesim.files.stored import CHUNK_BYTES, damaged
from cubesim.formats.blocks import blocks

_HEAD_BYTES = 1 << 14


@dataclass(frozen=True)
class Source:
    """A file, and what is asked of it."""

    path: Path
    stream: BufferedReader
    size: int
    head: bytes  # enough of the start for any header but that of safetensors
    key: str | None
    dtype: Any  # for numbers in text, which have no type of their own
    mapped: bool

    def content(self) -> bytes:
        self.stream.seek(0)
        return self.stream.read()

    def text(self) -> bytearray:
        """The content, for a reader that edits it in place."""
        text = bytearray(self.size)
        self.stream.seek(0)
        del text[self.stream.readinto(text) :]
        return text

    def part(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """These bytes as uint8, in memory of their own unless mapping was asked for."""
        length = (self.size if stop is None else stop) - start
        if self.mapped and length:
            return np.asarray(np.memmap(self.stream, np.uint8, "r", start, (length,)))
        self.stream.seek(start)
        return read_bytes(self.stream, length)


@contextmanager
def open_source(path: Path, key: str | None = None, dtype: Any = None, mapped: bool = False) -> Iterator[Source]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise CubeSimError("this is a folder, pipe or device, not a regular file")
    with path.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
        check_not_lfs_pointer(head)
        yield Source(path, stream, status.st_size, head, key, dtype, mapped)


def read_bytes(stream: Any, length: int) -> np.ndarray:
    """The next `length` bytes, read in chunks so that Ctrl-C is heard."""
    data = np.empty(length, np.uint8)
    if sum(stream.readinto(data[chunk].data) for chunk in blocks(length, CHUNK_BYTES)) != length:
        raise damaged("it shrank while it was read")
    return data
