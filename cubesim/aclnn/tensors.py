"""The tensors of an aclnn call: inputs with the vendor's dtypes and ranks, and outputs that the caller owns."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import numpy as np

from cubesim.errors import as_integer, invalid
from cubesim.formats.arrays import as_array, bits_of, format_of
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Format, get_format
from cubesim.ops.plan import Call
from cubesim.ops.vector.call import as_output

FLOATS = (FLOAT32, FLOAT16, BFLOAT16)

# What an operator's parameters are annotated with, unless they are required inputs.
MAY_BE_NONE, WRITTEN = "may be None", "written"
Optional: TypeAlias = Annotated[Any, MAY_BE_NONE]
Out: TypeAlias = Annotated[Any, WRITTEN]
OptionalOut: TypeAlias = Annotated[Any, MAY_BE_NONE, WRITTEN]


@dataclass(frozen=True)
class Output:
    """In place of an output tensor: allocate it. A `shape` or `dtype` is checked as a tensor's would be."""

    shape: tuple[int, ...] | None = None
    dtype: Any = None


def tensor(x: Any, name: str, ranks: range | None = None, formats: Collection[Format] = FLOATS) -> np.ndarray:
    array = as_array(x, name)
    _check_format(format_of(array, name), name, formats)
    if ranks is not None and array.ndim not in ranks:
        wanted = str(ranks[0]) if len(ranks) == 1 else f"{ranks[0]} to {ranks[-1]}"
        raise invalid(f"{name} must have rank {wanted}, got shape {array.shape}")
    return array


def optional(x: Any, name: str, formats: Collection[Format] = FLOATS) -> np.ndarray | None:
    return None if x is None else tensor(x, name, formats=formats)


def only_tensor(tensors: Any, name: str) -> Any:
    """The content of an aclTensorList of one, or None."""
    if tensors is None or isinstance(tensors, Output):
        return tensors
    if not isinstance(tensors, list | tuple) or len(tensors) != 1:
        raise invalid(f"{name} must be a list of one tensor; cubesim does not model longer ones")
    return tensors[0]


def flag(value: Any, name: str) -> bool:
    return bool(value if isinstance(value, np.bool_) else as_integer(value, name))


def int_array(values: Any, name: str, *lengths: int) -> tuple[Any, ...]:
    """An aclIntArray. Unlike the operators' own arguments, one number does not stand for all axes."""
    listed = isinstance(values, list | tuple) or getattr(values, "ndim", 0) == 1
    if not listed or len(values) not in lengths:
        raise invalid(f"{name} must be a list of length {' or '.join(map(str, lengths))}, got {values!r}")
    return tuple(values)


class Target:
    """An output argument. None is one that the caller does not want."""

    def __init__(self, given: Any, name: str, formats: Collection[Format] = FLOATS) -> None:
        self.name, given = name, Output() if given is None else given
        self.array = None if isinstance(given, Output) else as_output(given, name)
        described = given if self.array is None else self.array
        self.shape = None if described.shape is None else tuple(np.ravel(described.shape).tolist())
        self.format = None if described.dtype is None else get_format(described.dtype, f"the dtype of {name}")
        if self.format is not None:
            _check_format(self.format, name, formats)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape not in (None, shape):
            raise invalid(f"{self.name} must have shape {shape}, got {self.shape}")

    def write(self, result: Any) -> np.ndarray:
        if self.array is None:
            return result
        np.copyto(bits_of(self.array), bits_of(np.asarray(result)))
        return self.array

    def receiving(self, call: Call) -> Call:
        """The call, with its result written here."""
        self.check_shape(call.plan.shape)
        return call._replace(run=lambda: self.write(call.run()))


def _check_format(format: Format, name: str, formats: Collection[Format]) -> None:
    if format not in formats:
        raise invalid(f"{name} is {format}; the operator takes {', '.join(map(str, formats))}")
