"""PyTorch's .pt, through torch's weights-only loader, which builds tensors and plain containers and nothing else."""

import re
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from cubesim.errors import CubeSimError, invalid
from cubesim.files import archive
from cubesim.files.source import Source
from cubesim.files.stored import BOOL, CHUNK_BYTES, Stored, choose, damaged, dtype_name, flatten, header_shape
from cubesim.formats.arrays import as_array, is_tensor, to_tensor
from cubesim.formats.catalog import E2M1
from cubesim.formats.nibbles import pack_nibbles, unpack_nibbles

_PACKED_E2M1 = "float4_e2m1fn_x2"  # its shapes count bytes


def read_pt(source: Source) -> Stored:
    if not source.head.startswith(archive.MAGIC):
        raise damaged("it is not the zip archive that torch.save has written since PyTorch 1.6")
    with archive.open_archive(source.path) as opened:
        uncompressed = all(member.compress_type == zipfile.ZIP_STORED for member in opened.infolist())
    torch = _torch()
    # A large file is mapped for as long as it takes to copy one tensor out, so that the others are never read.
    mapped = uncompressed and (source.mapped or source.size >= CHUNK_BYTES)
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(source.path, "cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # a damaged pickle can raise anything
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise invalid(
                f"it needs {refused[1]!r:.80} to be unpickled, which is unsafe; save only CPU tensors, or dicts and "
                "lists of them"
            ) from None
        raise damaged(f"torch's weights-only loader raised {type(error).__name__}") from None
    tensors = flatten(content, is_tensor)
    tensor = tensors[choose(tensors, source.key)]
    if str(tensor.dtype) == f"torch.{_PACKED_E2M1}":
        header_shape(tensor.shape)
        return Stored(unpack_nibbles(as_array(tensor.view(torch.uint8), "the tensor"), E2M1))
    x = as_array(tensor, "the tensor")
    header_shape(x.shape)
    return Stored(x.copy("K") if mapped and not source.mapped else x)


def write_pt(stream: BinaryIO, content: np.ndarray | Mapping[str, np.ndarray]) -> None:
    tensors = {key: _tensor(x) for key, x in content.items()} if isinstance(content, Mapping) else _tensor(content)
    try:
        _torch().save(tensors, stream)
    except RuntimeError as error:  # torch hides a failed write behind its failure to close the archive
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def _tensor(x: np.ndarray) -> Any:
    torch = _torch()
    if x.dtype == E2M1.dtype and hasattr(torch, _PACKED_E2M1):
        if not x.ndim or x.shape[-1] % 2:
            raise invalid(f"torch needs an even last axis for 4-bit elements, got shape {x.shape}")
        return torch.from_numpy(pack_nibbles(x)).view(getattr(torch, _PACKED_E2M1))
    x = np.require(x, requirements=("C", "W", "A"))
    tensor = torch.from_numpy(x) if x.dtype == BOOL else to_tensor(x)
    if not is_tensor(tensor):
        raise invalid(f"torch has no {dtype_name(x.dtype)} type; use .npy, .npz or .bin")
    return tensor


def _torch() -> Any:
    try:
        import torch
    except ImportError:
        raise CubeSimError(".pt files need PyTorch: pip install torch") from None
    return torch
