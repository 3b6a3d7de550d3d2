"""Files that appear whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a scratch file that replaces `path` only if the block ends without an exception."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():  # replacing a device or a pipe would destroy it
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    scratch = target.with_name(f".{target.name[:64]}.{os.urandom(6).hex()}.tmp")
    try:
        with scratch.open("xb") as stream:
            yield stream
            if replacing := target.exists():  # some file systems report a full disk only now
                stream.flush()
                os.fsync(stream.fileno())
        if replacing:
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        if error.filename == str(scratch):
            raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        scratch.unlink(missing_ok=True)
