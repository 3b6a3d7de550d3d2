"""What users pass as arrays, and what they get back."""

import math
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec

import numpy as np

from cubesim.errors import CubeSimError, Status, invalid
from cubesim.formats.catalog import Format, get_format

MAX_ELEMENTS = 1 << 34

P = ParamSpec("P")


def as_array(x: Any, name: str) -> np.ndarray:
    """An array, CPU torch tensor, list or number as an array in native byte order, copied only if it must be."""
    if type(x) is not np.ndarray:
        if is_tensor(x):
            return _tensor_to_numpy(x, name)
        x = _to_numpy(x, name)
    if not x.dtype.isnative:
        x = x.astype(x.dtype.newbyteorder("="))
    return x


def format_of(x: np.ndarray, name: str) -> Format:
    return get_format(x.dtype, f"the dtype of {name}")


def bits_of(x: np.ndarray) -> np.ndarray:
    """A view of the stored bits as unsigned integers."""
    return x.view(f"u{x.itemsize}")


def check_size(shape: tuple[int, ...], name: str) -> None:
    if math.prod(extent or 1 for extent in shape) > MAX_ELEMENTS:
        raise invalid(f"{name} would have shape {shape}; cubesim's limit is 2^34 elements per array")


def allocate(shape: tuple[int, ...], format: Format, name: str = "the output") -> np.ndarray:
    """An uninitialised array, or a refusal if it is too large."""
    if not 0 < math.prod(shape) <= MAX_ELEMENTS:
        check_size(shape, name)
    try:
        return np.empty(shape, format.dtype)
    except MemoryError:
        gibibytes = math.prod(shape) * format.dtype.itemsize / 2**30
        raise invalid(f"{name} of shape {shape} needs {gibibytes:.1f} GiB, which is more memory than is free") from None


def is_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def to_tensor(x: np.ndarray) -> Any:
    """A torch tensor on the same memory, or `x` itself if torch has no such dtype."""
    bits, dtype = _torch_dtypes(x.dtype)
    return x if dtype is None else sys.modules["torch"].from_numpy(x.view(bits)).view(dtype)


@cache
def _torch_dtypes(dtype: np.dtype) -> tuple[np.dtype, Any]:
    """The integer type that torch can take from NumPy, and torch's own type or None."""
    own = None if dtype.name == "int4" else getattr(sys.modules["torch"], dtype.name, None)
    return np.dtype(f"i{dtype.itemsize}"), own


def tensors_in_tensors_out(function: Callable[P, Any]) -> Callable[P, Any]:
    """Return torch tensors, also inside a tuple, when any argument is one."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        result = function(*args, **kwargs)
        if "torch" not in sys.modules:
            return result
        for argument in (*args, *kwargs.values()):
            if type(argument) is not np.ndarray and is_tensor(argument):
                return _results_to_tensors(result)
        return result

    return wrapper


def _results_to_tensors(result: Any) -> Any:
    if isinstance(result, tuple):
        parts = [_results_to_tensors(part) for part in result]
        return result._make(parts) if hasattr(result, "_make") else tuple(parts)
    return to_tensor(result) if isinstance(result, np.ndarray) else result


def _to_numpy(x: Any, name: str) -> np.ndarray:
    if x is None:
        raise CubeSimError(f"{name} is required, got None", Status.PARAM_NULLPTR)
    if isinstance(x, np.ma.MaskedArray):
        raise invalid(f"{name} is a masked array; the device has no masks, so pass {name}.filled(value)")
    try:
        return np.asarray(x)
    except (ValueError, TypeError, RuntimeError) as error:
        raise invalid(f"{name} is not an array: {error}") from None


def _tensor_to_numpy(x: Any, name: str) -> np.ndarray:
    torch = sys.modules["torch"]
    if not x.is_cpu and x.device.type == "npu":
        x = x.detach().cpu()
    if not x.is_cpu or x.layout is not torch.strided or x.is_nested:
        raise invalid(f"{name} must be a dense CPU tensor, got a {x.layout} tensor on {x.device}")
    bits, dtype = _numpy_dtypes(x.dtype, name)
    return (x.resolve_neg() if x.is_neg() else x).view(bits).numpy().view(dtype)  # an integer view has no gradient


@cache
def _numpy_dtypes(dtype: Any, name: str) -> tuple[Any, np.dtype]:
    """The integer type that NumPy can take from torch, and NumPy's own type."""
    torch = sys.modules["torch"]
    own = np.dtype(bool) if dtype == torch.bool else get_format(dtype, f"the dtype of {name}").dtype
    return getattr(torch, f"int{8 * own.itemsize}"), own
