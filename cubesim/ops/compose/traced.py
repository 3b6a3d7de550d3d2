"""Arrays that record what a function does with them."""

import copy
import math
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from cubesim.formats.arrays import as_array, is_tensor
from cubesim.ops import plan
from cubesim.ops.compose.tape import Line, Slot

if TYPE_CHECKING:
    from cubesim.ops.compose.recorder import Recorder

_OWN_CODE = (str(Path(__file__).parent), plan.__file__, str(Path(np.__file__).parent))
_DESCRIPTIONS = frozenset({"shape", "dtype", "ndim", "size", "itemsize", "nbytes", "strides", "flags"})
_MX_DESCRIPTIONS = frozenset({"format", "axis", "block_size"})
_MEMORY = frozenset({"base", "ctypes", "data", "data_ptr", "storage", "untyped_storage"})


@dataclass(frozen=True)
class Member:
    """Reads an array's attribute, and calls it if it is a method."""

    __name__: str

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        member = getattr(x, self.__name__)
        return member(*args, **kwargs) if callable(member) else member


def zeroing(function: Callable[..., Any], library: Any = np) -> Callable[..., Any]:
    """`zeros` for `empty`, since what a buffer held before would differ between replays and count as an error."""
    if function == Member("new_empty"):
        return Member("new_zeros")
    if function is library.empty_like:
        return library.zeros_like
    return library.zeros if function is library.empty else function


def is_float(x: Any) -> bool:
    """ml_dtypes' floats have no NumPy kind of their own."""
    return isinstance(x, np.ndarray | np.generic) and "float" in str(x.dtype)


def is_narrow_float(x: Any) -> bool:
    return is_float(x) and x.dtype != np.float64


def read_only(x: np.ndarray) -> np.ndarray:
    view = x.view()
    view.flags.writeable = False
    return view


def shares_first(result: np.ndarray, args: tuple[Any, ...]) -> bool:
    return bool(args) and isinstance(args[0], np.ndarray) and np.may_share_memory(result, args[0])


def _recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: self.recorder.numpy(function, self, *args)


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """Not an ndarray, since NumPy copies those into other arrays without telling."""

    __slots__ = ("recorder", "slot", "value")

    def __init__(self, recorder: "Recorder", slot: Slot, value: Any) -> None:
        self.recorder, self.slot, self.value = recorder, slot, value

    __getitem__ = _recorded(operator.getitem)
    __bool__, __int__ = _recorded(bool), _recorded(int)
    __index__, __hash__ = _recorded(operator.index), _recorded(hash)

    def __float__(self) -> float:
        return self.recorder.number(self)

    def __deepcopy__(self, memo: Any = None) -> Any:
        made = self.recorder.numpy(copy.copy, self)
        return type(self)(self.recorder, made.slot, made.value)

    __copy__ = __deepcopy__

    def untraced(self) -> Any:
        return self.value

    def refuse_hidden(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _MEMORY:
            raise calling_line().refusal(f"cubesim cannot follow what is done through .{name}")

    @property
    def flat(self) -> Any:
        return self.reshape(-1) if self.value.flags.c_contiguous else self.recorder.numpy(_flat_to_read, self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in Traced.__slots__:
            raise calling_line().refusal(f"cubesim does not follow a change of .{name}; make a new array")
        super().__setattr__(name, value)

    def __setitem__(self, index: Any, values: Any) -> None:
        if is_float(self.value) and not (isinstance(values, Traced) and values.slot.dtype == self.value.dtype):
            values = self.recorder.numpy(np.array, values, self.value.dtype)  # so that the budget sees the rounding
        self.recorder.numpy(operator.setitem, self, index, values)

    def __getattr__(self, name: str) -> Any:
        self.refuse_hidden(name)
        member = getattr(self.value, name)
        if name in _DESCRIPTIONS or name in _MX_DESCRIPTIONS:
            return member
        read = partial(self.recorder.numpy, Member(name), self)
        return read if callable(member) else read()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__" and list(kwargs) == ["out"] and isinstance(out := kwargs["out"][0], Traced):
            out[...] = self.recorder.numpy(ufunc, *args)
            return out
        return self.recorder.numpy(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.recorder.numpy(function, *args, **kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.recorder.release(self), dtype)

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)


class TracedNumber(Traced):
    """A Python float, as `x.item()` gives. Unlike a NumPy float64, it does not widen the array that it meets."""

    __round__, __floor__, __ceil__ = _recorded(round), _recorded(math.floor), _recorded(math.ceil)
    __neg__, __abs__ = _recorded(operator.neg), _recorded(abs)


def _on_numbers(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: TracedNumber, other: Any) -> Any:
        if isinstance(other, Traced) and not isinstance(other, TracedNumber):
            return NotImplemented
        return self.recorder.numpy(function, *((other, self) if reflected else (self, other)))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    for _prefix in ("", "i", "r"):
        setattr(TracedNumber, f"__{_prefix}{_name}__", _on_numbers(getattr(operator, _name), _prefix == "r"))


def _flat_to_read(x: np.ndarray) -> np.ndarray:
    return read_only(x.flatten())


def calling_line(outside: str = "") -> Line:
    """The innermost line that is neither NumPy's nor the recorder's, nor of the package `outside`."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_OWN_CODE) or frame.f_globals.get("__name__", "?").split(".")[0] == outside
    ):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


def frozen(x: Any) -> Any:
    """An array or tensor from outside, as it is now."""
    x = as_array(x, "a tensor") if is_tensor(x) else x
    return read_only(x.copy("K")) if isinstance(x, np.ndarray) and x.flags.writeable else x
