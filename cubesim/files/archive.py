"""Zip archives, which .npz and .pt files are."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cubesim.errors import CubeSimError
from cubesim.files.stored import damaged

MAGIC = b"PK\x03\x04"
_MOST_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
# What zipfile raises on a damaged archive. RuntimeError covers encryption and unknown features, OSError wild seeks.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError, RuntimeError, OSError)


@contextmanager
def open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """An archive whose members claim no more bytes than the file could hold."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.compress_size for member in archive.infolist()) > path.stat().st_size:
                raise damaged("the zip directory claims more bytes than the file has")
            for member in archive.infolist():
                if member.compress_type not in _MOST_EXPANSION:
                    raise CubeSimError(f"member {member.filename!r} is neither stored nor deflated")
                if member.file_size > member.compress_size * _MOST_EXPANSION[member.compress_type]:
                    raise damaged(f"member {member.filename!r} claims more bytes than it can hold")
            yield archive
    except CubeSimError:
        raise
    except _ZIP_ERRORS as error:
        raise damaged(f"bad zip archive ({str(error)[:200] or type(error).__name__})") from None
