"""Run a tape again: as it was, with some steps changed, or in float64."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cubesim.errors import CubeSimError
from cubesim.formats.convert import cast, widen
from cubesim.formats.mx import MXArray
from cubesim.ops.compose.tape import Entry, Slot, Tape, leaves, mapped
from cubesim.ops.compose.tensors import InTorch
from cubesim.ops.compose.traced import Member, is_float, is_narrow_float, shares_first
from cubesim.ops.invocation import Invocation, bind
from cubesim.ops.plan import intercepting

_VIEWS = (operator.getitem, *map(Member, ("T", "mT", "reshape", "transpose", "swapaxes")))
_TORCH_CONVERSIONS = ("to", "type", "type_as", "char", "short", "int", "long")
_ON_BITS = (Member("view"), Member("tobytes"), Member("byteswap"), np.nextafter, np.spacing)


class Replay:
    """The arrays of one run. `advance` takes it through the tape's entries, one at a time."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.values: dict[Slot, Any] = dict(tape.inputs)

    def run(self) -> Any:
        for position in range(len(self.tape.entries)):
            self.advance(position)
        return self.result()

    def result(self) -> Any:
        return self.filled(self.tape.result)

    def filled(self, tree: Any) -> Any:
        return mapped(lambda each: self.values[each] if isinstance(each, Slot) else each, tree)

    def advance(self, position: int, adjust: Callable[[Any], Any] | None = None) -> Any:
        """Run one entry, and keep and return its result, or what `adjust` makes of that."""
        entry = self.tape.entries[position]
        with intercepting(None), np.errstate(all="ignore"):
            result = self.compute(entry, *self.filled((entry.args, entry.kwargs)))
            if adjust:
                result = adjust(result)
        recorded, found = leaves(entry.result), leaves(result)
        self.check(entry, recorded, found)
        self.values.update((slot, x) for slot, x in zip(recorded, found, strict=True) if isinstance(slot, Slot))
        for slot in self.tape.last_uses.get(position, ()):
            del self.values[slot]
        return result

    def compute(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return entry.function(*args, **kwargs)

    def check(self, entry: Entry, recorded: list[Any], found: list[Any]) -> None:
        """A variant keeps the recorded branches and constants."""


class ChangedReplay(Replay):
    """`change(entry, step)` gives a step's result."""

    def __init__(self, tape: Tape, change: Callable[[Entry, Invocation], Any]) -> None:
        super().__init__(tape)
        self._change = change

    def compute(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if entry.plan is None:
            return entry.function(*args, **kwargs)
        return self._change(entry, bind(entry.function, args, kwargs, copy=False))


class Float64Replay(Replay):
    """Every step gives its reference. Views of the inputs keep their types, since those are exact."""

    def __init__(self, tape: Tape, checked: bool = True) -> None:
        super().__init__(tape)
        self._checked = checked

    def result(self) -> Any:
        return mapped(lambda x: widen(np.asarray(x)) if _is_number(x) else x, super().result())

    def compute(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if entry.plan is None and isinstance(entry.result, Slot) and entry.result in self.tape.code_slots:
            result = _codes_in_float64(entry, args, kwargs)
        else:
            result = in_float64(entry, args, kwargs)
        if not self.tape.writes or not isinstance(result, np.ndarray) or not result.size:
            return result
        # A later write must reach the arrays that it reached in the recorded run, and no others.
        is_view = shares_first(result, args)
        if entry.plan is not None or (is_view and not entry.is_view):
            return result.copy("K")
        if entry.is_view and not is_view and args[0].flags.writeable:
            raise entry.line.refusal("this is a view in one run and a copy in float64; write to the array itself")
        return result

    def check(self, entry: Entry, recorded: list[Any], found: list[Any]) -> None:
        if self._checked and (len(recorded) != len(found) or not all(map(_agree, recorded, found))):
            raise entry.line.refusal(
                "a branch, shape or Python number depends on rounding, and differs in float64. "
                "Keep numbers in arrays, and choose with vector.where"
            )


def in_float64(entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the entry gives on these arguments if nothing is rounded."""
    if entry.plan is not None:
        return _whole_numbers_kept(_step_reference(entry, args, kwargs), entry.result)
    function = entry.function
    if function in _VIEWS:
        result = function(*args, **kwargs)
        return result if isinstance(result, np.ndarray) and not result.flags.writeable else widened(result)
    if function == Member("dequantize") and not isinstance(args[0], MXArray):
        return args[0].copy()
    if function in _ON_BITS:
        if any(map(is_float, leaves(args))):
            raise entry.line.refusal("this works on a float's bits, which have no counterpart in float64")
        return widened(function(*args, **kwargs))
    wide_args, wide_kwargs = mapped(_widened_argument, (args, kwargs))
    function = function.in_float64 if isinstance(function, InTorch) else function
    try:
        result = function(*wide_args, **wide_kwargs)
        if is_narrow_float(result):  # integers were promoted to a narrow float
            wide_args, wide_kwargs = mapped(_widened_integers, (wide_args, wide_kwargs))
            result = function(*wide_args, **wide_kwargs)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise entry.line.refusal(f"this fails in float64 ({error})") from None
    return mapped(widened, result)


def _codes_in_float64(entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A buffer for codes, or their conversion to another integer type, must not cut off their fractions."""
    wide_args, wide_kwargs = mapped(partial(_widened_argument, kinds=("float", "int")), (args, kwargs))
    if isinstance(entry.function, InTorch) and getattr(entry.function.function, "__name__", "") in _TORCH_CONVERSIONS:
        return _widened_integers(args[0]).copy("K")
    return _widened_integers(in_float64(entry, wide_args, wide_kwargs))


def _widened_integers(x: Any) -> Any:
    return widen(x) if isinstance(x, np.ndarray) and "int" in x.dtype.name else x


def widened(x: Any) -> Any:
    if not is_narrow_float(x):
        return x
    return widen(x) if isinstance(x, np.ndarray) else widen(np.asarray(x))[()]


def _step_reference(entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    step: Any = entry.function
    if getattr(step, "given_reference", None):  # its kernel may not take float64
        return step.call_reference(args, kwargs)
    for given_args, given_kwargs in ((args, kwargs), mapped(widened, (args, kwargs))):
        try:
            return step.prepare(*given_args, **given_kwargs).reference()
        except CubeSimError as error:
            refusal = error
    if step.unquantized is None:
        raise entry.line.refusal(f"{step.__name__} has no reference for unrounded operands ({refusal})")
    return step.unquantized(*args, **kwargs)


def _whole_numbers_kept(reference: Any, recorded: Any) -> Any:
    """An exact integer result stays an integer, for the steps that take nothing else."""
    slots = iter(leaves(recorded))

    def kept(x: Any) -> Any:
        slot = next(slots, None)
        if not (isinstance(slot, Slot) and slot.is_integer and is_float(x)):
            return x
        whole = cast(x, slot.dtype)
        return whole if np.array_equal(widen(whole), x) else x

    return mapped(kept, reference)


def _widened_argument(x: Any, kinds: tuple[str, ...] = ("float",)) -> Any:
    """Arrays and dtypes alike."""
    if not isinstance(x, np.dtype | type | str):
        return widened(x)
    try:
        return np.float64 if any(kind in str(np.dtype(x)) for kind in kinds) else x
    except (TypeError, ValueError, SyntaxError):
        return x


def _agree(recorded: Any, found: Any) -> bool:
    if isinstance(recorded, Slot):
        return recorded.shape == (() if type(found) is float else getattr(found, "shape", None))
    if isinstance(recorded, bool | int | float | np.ndarray):
        return np.array_equal(recorded, found, equal_nan=isinstance(recorded, float))
    return True


def _is_number(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.dtype != bool
