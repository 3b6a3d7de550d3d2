"""Between the interpreter's handles and arrays. It keeps the floats that NumPy lacks as unsigned integers."""

from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, _get_np_dtype

from cubesim.errors import invalid
from cubesim.formats.catalog import BFLOAT16, E4M3, E5M2

_NARROW = {"bf16": BFLOAT16.dtype, "fp8e4nv": E4M3.dtype, "fp8e5": E5M2.dtype}


def dtype_of(triton_type: Any) -> np.dtype:
    scalar = triton_type.scalar
    return np.dtype(np.uint64) if scalar.is_ptr() else _dtypes(scalar.name)[0]


@cache
def _dtypes(name: str) -> tuple[np.dtype, np.dtype]:
    """That of the values, and that in which they are kept."""
    if name.startswith(("fp8", "hif")) and name not in _NARROW:
        raise invalid(f"cubesim.triton does not model {name}")
    stored = _get_np_dtype(tl.dtype(name))
    return _NARROW.get(name, stored), stored


def values_of(handle: TensorHandle) -> np.ndarray:
    narrow = _NARROW.get(handle.dtype.scalar.name)
    return handle.data if narrow is None else handle.data.view(narrow)


def handle_of(values: np.ndarray, triton_type: Any) -> TensorHandle:
    """`values` have the type's dtype, or are the booleans of a comparison."""
    if values.dtype == bool:
        return TensorHandle(values, tl.int1)
    scalar = triton_type.scalar
    return TensorHandle(values.view(_dtypes(scalar.name)[1]) if scalar.name in _NARROW else values, scalar)


def tensor_of(handle: TensorHandle, shape: tuple[int, ...]) -> tl.tensor:
    """A scalar's handle holds one element."""
    return tl.tensor(handle, tl.block_type(handle.dtype, list(shape)) if shape else handle.dtype)
