"""PyTorch's .pt, through torch's weights-only loader, which builds tensors and plain containers and nothing else."""

import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from cubesim.errors import CubeSimError, invalid
from cubesim.files import archive
from cubesim.files.stored import BOOL, MAPPED_BYTES, Stored, choose, damaged, dtype_name, flatten, header_shape
from cubesim.formats.arrays import as_array, is_tensor, to_tensor
from cubesim.formats.catalog import E2M1
from cubesim.formats.nibbles import pack_nibbles, unpack_nibbles

_PACKED_E2M1 = "float4_e2m1fn_x2"  # its shapes count bytes


def read_pt(path: Path, data: np.ndarray, key: str | None) -> Stored:
    if data[: len(archive.MAGIC)].tobytes() != archive.MAGIC:
        raise damaged("it is not the zip archive that torch.save has written since PyTorch 1.6")
    with archive.open_archive(path) as opened:
        uncompressed = all(member.compress_type == zipfile.ZIP_STORED for member in opened.infolist())
    torch = _torch()
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, "cpu", weights_only=True, mmap=uncompressed and len(data) >= MAPPED_BYTES)
    except Exception as error:  # a damaged pickle can raise anything
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise invalid(
                f"it needs {refused[1]!r:.80} to be unpickled, which is unsafe; save only CPU tensors, or dicts and "
                "lists of them"
            ) from None
        raise damaged(f"torch's weights-only loader raised {type(error).__name__}") from None
    tensors = flatten(content, is_tensor)
    tensor = tensors[choose(tensors, key)]
    if str(tensor.dtype) == f"torch.{_PACKED_E2M1}":
        header_shape(tensor.shape)
        return Stored(unpack_nibbles(as_array(tensor.view(torch.uint8), "the tensor"), E2M1))
    x = as_array(tensor, "the tensor")
    header_shape(x.shape)
    return Stored(x)


def write_pt(stream: BinaryIO, content: np.ndarray | Mapping[str, np.ndarray]) -> None:
    save = _torch().save
    save({key: _tensor(x) for key, x in content.items()} if isinstance(content, Mapping) else _tensor(content), stream)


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
