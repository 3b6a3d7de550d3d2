"""Raw little-endian files, checked by size."""

import math
import os
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from cubesim.atomic import atomic_write
from cubesim.catlass.problem import Buffer
from cubesim.errors import invalid
from cubesim.files import load, save
from cubesim.files.forms import SUFFIXES
from cubesim.files.stored import CHUNK_BYTES, write_bytes
from cubesim.formats.arguments import shape_text
from cubesim.formats.arrays import allocate, as_array, bits_of, format_of
from cubesim.formats.catalog import BFLOAT16, FLOAT32
from cubesim.formats.convert import widen

_TYPED_SUFFIXES = {suffix for form in ("npy", "npz", "safetensors", "pt") for suffix in SUFFIXES[form]}


def describe(buffer: Buffer) -> str:
    return f"{buffer.size} bytes ({buffer.format}, {shape_text(buffer.shape)})"


def check_file(path: Path, buffer: Buffer) -> None:
    if not path.is_file():
        raise invalid(f"{path} is {'not a file' if path.exists() else 'missing'}; expected {describe(buffer)}")
    if (size := os.path.getsize(path)) != buffer.size:
        raise invalid(f"{path} has {size} bytes; expected {describe(buffer)}")


def read_file(path: Path, buffer: Buffer) -> np.ndarray:
    check_file(path, buffer)
    array = allocate(buffer.shape, buffer.format, str(path))
    with path.open("rb") as stream:
        if sum(stream.readinto(piece) for piece in _pieces(array)) != buffer.size:
            raise invalid(f"{path} shrank while it was read; expected {describe(buffer)}")
    return array


def write_files(arrays: Mapping[Path, np.ndarray], as_text: Container[Path] = (), stale: Iterable[Path] = ()) -> None:
    """No file changes until all are complete, so that an interrupt cannot mix two sets. Text is for integers."""
    with ExitStack() as unfinished:
        for path, array in arrays.items():
            if path.exists() and not path.is_file():
                raise invalid(f"{path} is not a regular file; one of {array.nbytes} bytes belongs there")
            path.parent.mkdir(parents=True, exist_ok=True)
            stream = unfinished.enter_context(atomic_write(path))
            if path in as_text:
                np.savetxt(stream, array if array.ndim == 2 else array.ravel(), "%d")
            else:
                write_bytes(stream, array)
            stream.flush()
    for path in set(stale) - set(arrays):
        path.unlink(missing_ok=True)


def read_outputs(given: Any, buffers: Sequence[Buffer]) -> list[np.ndarray]:
    """A device's outputs, from files or arrays."""
    parts = _output_paths(Path(given), len(buffers)) if isinstance(given, str | os.PathLike) else given
    if len(buffers) == 1 and parts is given:
        parts = [given]
    if not isinstance(parts, list | tuple) or len(parts) != len(buffers):
        raise invalid("output must be a path, or a pair: the elements and the scales")
    return [_read_output(part, buffer) for part, buffer in zip(parts, buffers, strict=True)]


def write_outputs(path: Path, arrays: Sequence[np.ndarray], protected: Iterable[Path]) -> None:
    targets = dict(zip(_output_paths(path, len(arrays)), arrays, strict=True))
    for own in protected:
        if own.resolve() in map(Path.resolve, targets):
            raise invalid(f"the output would overwrite {own}, which is one of the example's own files")
    if path.suffix.lower() not in _TYPED_SUFFIXES:
        write_files(targets)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    for target, array in targets.items():
        save(target, array)


def _output_paths(path: Path, count: int) -> list[Path]:
    """Scales lie beside their elements, as result_scale.bin does beside result_dst.bin."""
    return [path] if count == 1 else [path, path.parent / f"{path.stem.removesuffix('_dst')}_scale{path.suffix}"]


def _read_output(given: Any, buffer: Buffer) -> np.ndarray:
    name = "output"
    if isinstance(given, str | os.PathLike):
        path, name = Path(given), str(given)
        if path.suffix.lower() not in _TYPED_SUFFIXES or not path.is_file():
            return read_file(path, buffer)
        given = load(path, dtype=buffer.format)
    array = as_array(given, name)
    if (format_of(array, name), buffer.format) == (BFLOAT16, FLOAT32):
        array = widen(array, FLOAT32)  # as the binary that saves its bfloat16 results does
    shapes = (buffer.shape, (math.prod(buffer.shape),))
    if format_of(array, name) != buffer.format or array.squeeze().shape not in map(_squeezed, shapes):
        raise invalid(f"{name} is {array.dtype}, {shape_text(array.shape)}; expected {describe(buffer)}")
    return array.reshape(buffer.shape)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(extent for extent in shape if extent != 1)


def _pieces(array: np.ndarray) -> list[memoryview]:
    """Short enough for Ctrl-C to be heard between them."""
    raw = bits_of(array).reshape(-1).view(np.uint8).data
    return [raw[start : start + CHUNK_BYTES] for start in range(0, len(raw), CHUNK_BYTES)]
