"""Arrays that record what a function does with them."""

import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from types import CellType, FrameType, FunctionType
from typing import Any

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.mx import MXArray
from cubesim.ops import plan
from cubesim.ops.compose.tape import Entry, Line, Slot, Tape, mapped
from cubesim.ops.plan import Call, Operator, intercepting

MAX_ENTRIES = 2_000_000

_OWN_CODE = (str(Path(__file__).parent), plan.__file__, str(Path(np.__file__).parent))
_DESCRIPTIONS = frozenset({"shape", "dtype", "ndim", "size", "itemsize", "nbytes", "strides", "flags"})
_MX_DESCRIPTIONS = frozenset({"format", "axis", "block_size"})
# NumPy does not ask its arguments about these, so the function's own `np` is replaced by one that does.
_MAKERS = frozenset({"empty", "zeros", "ones", "full", "eye", "array", "asarray", "asanyarray", "ascontiguousarray"})


@dataclass(frozen=True)
class Member:
    """Reads an array's attribute, and calls it if it is a method."""

    __name__: str

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        member = getattr(x, self.__name__)
        return member(*args, **kwargs) if callable(member) else member


def is_float(x: Any) -> bool:
    """ml_dtypes' floats have no NumPy kind of their own."""
    return isinstance(x, np.ndarray | np.generic) and "float" in str(x.dtype)


def read_only(x: np.ndarray) -> np.ndarray:
    view = x.view()
    view.flags.writeable = False
    return view


class Recorder:
    """Runs calls on the values behind traced arrays, and writes them on its tape."""

    def __init__(self) -> None:
        self.tape, self._indices = Tape(), count()

    def input(self, x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        traced = self._traced(read_only(x))
        self.tape.inputs[traced.slot] = traced.value
        return traced

    def step(self, step: Operator[...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        line = _calling_line()
        if kwargs.get("out") is not None:
            raise line.refusal("a step cannot write to out=; assign its result")
        given = mapped(_frozen, (args, kwargs))
        values = mapped(_value, given)
        call = step.prepare(*values[0], **values[1])
        return self._record(line, step, given, call.run(), call)

    def numpy(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        line, given = _calling_line(), mapped(_frozen, (args, kwargs))
        values = mapped(_value, given)
        try:
            with intercepting(None):
                result = function(*values[0], **values[1])
        except ValueError as error:
            if "read-only" not in str(error):
                raise
            raise line.refusal("this writes to an argument or to an array from outside; write to a copy") from None
        self.tape.writes |= result is None or "out" in kwargs
        is_view = isinstance(result, np.ndarray) and shares_first(result, values[0])
        return self._record(line, function, given, result, is_view=is_view)

    def release(self, traced: "Traced") -> np.ndarray:
        """Indices and masks may leave the trace, since a replay checks that they stay the same."""
        if is_float(traced.value):
            raise _calling_line(outside="cubesim").refusal(
                "values leave the arrays that cubesim follows, so the reference cannot stay in float64. Convert with "
                "cubesim.cast or .astype, and make buffers with np.empty_like(x, shape=..., dtype=...)"
            )
        values = np.array(traced.value)
        self.tape.entries.append(Entry(_calling_line(outside="cubesim"), np.asarray, (traced.slot,), {}, values))
        return values.copy()

    def finish(self, result: Any) -> Any:
        self.tape.result = mapped(_slot, result)
        return mapped(_value, result)

    def _record(
        self,
        line: Line,
        function: Callable[..., Any],
        given: Any,
        result: Any,
        call: Call | None = None,
        is_view: bool = False,
    ) -> Any:
        if len(self.tape.entries) == MAX_ENTRIES:
            raise invalid(f"{line}: cubesim follows at most {MAX_ENTRIES:,} calls; work on whole tiles at a time")
        traced = mapped(self._traced, result)
        args, kwargs = mapped(_slot, given)
        entry = Entry(line, function, args, kwargs, mapped(_slot, traced), is_view=is_view)
        self.tape.entries.append(entry._replace(plan=call.plan, roles=call.roles) if call else entry)
        return traced

    def _traced(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic | MXArray):
            return value
        dtype = None if isinstance(value, MXArray) else value.dtype
        return Traced(self, Slot(next(self._indices), value.shape, dtype), value)


def shares_first(result: np.ndarray, args: tuple[Any, ...]) -> bool:
    return bool(args) and isinstance(args[0], np.ndarray) and np.may_share_memory(result, args[0])


def _recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: self.recorder.numpy(function, self, *args)


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """Not an ndarray, since NumPy copies those into other arrays without telling."""

    def __init__(self, recorder: Recorder, slot: Slot, value: Any) -> None:
        self.recorder, self.slot, self.value = recorder, slot, value

    __getitem__ = _recorded(operator.getitem)
    __bool__, __int__, __float__ = _recorded(bool), _recorded(int), _recorded(float)
    __index__ = _recorded(operator.index)

    def __setitem__(self, index: Any, values: Any) -> None:
        if is_float(self.value) and getattr(values, "dtype", None) != self.dtype:
            values = self.recorder.numpy(np.array, values, self.dtype)  # so that the budget sees the rounding
        self.recorder.numpy(operator.setitem, self, index, values)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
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


class _Numpy:
    """NumPy, but the arrays that it makes are traced."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __getattr__(self, name: str) -> Any:
        member = getattr(np, name)
        return partial(self._recorder.numpy, member) if name in _MAKERS else member


def with_traced_buffers(function: Callable[..., Any], recorder: Recorder) -> Callable[..., Any]:
    """A copy of `function` in which it, and the other functions of its module, see `_Numpy` for NumPy."""
    if isinstance(function, partial):
        return partial(with_traced_buffers(function.func, recorder), *function.args, **function.keywords)
    if not inspect.isfunction(function):
        return function
    module, numpy = function.__globals__, _Numpy(recorder)
    names: dict[str, Any] = {}
    copies: dict[FunctionType, FunctionType] = {}

    def is_replaced(item: Any) -> bool:
        return item is np or (type(item) is FunctionType and item.__globals__ is module)

    def replaced(item: Any) -> Any:
        if item is np or not is_replaced(item):
            return numpy if item is np else item
        if item not in copies:
            old_cells = item.__closure__ or ()
            cells = tuple(CellType() if is_replaced(_contents(cell)) else cell for cell in old_cells)
            copies[item] = copy = FunctionType(item.__code__, names, item.__name__, item.__defaults__, cells)
            copy.__kwdefaults__ = item.__kwdefaults__
            vars(copy).update(vars(item))
            for cell, old_cell in zip(cells, old_cells, strict=True):
                if cell is not old_cell:
                    cell.cell_contents = replaced(old_cell.cell_contents)
        return copies[item]

    names.update({name: replaced(item) for name, item in list(module.items())})
    return replaced(function)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not assigned yet
        return None


def _calling_line(outside: str = "") -> Line:
    """The innermost line that is neither NumPy's nor the recorder's, nor of the package `outside`."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_OWN_CODE) or frame.f_globals.get("__name__", "?").split(".")[0] == outside
    ):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


def _frozen(x: Any) -> Any:
    """An array from outside, as it is now."""
    return read_only(x.copy("K")) if isinstance(x, np.ndarray) and x.flags.writeable else x


def _value(x: Any) -> Any:
    return x.value if isinstance(x, Traced) else x


def _slot(x: Any) -> Any:
    return x.slot if isinstance(x, Traced) else x
