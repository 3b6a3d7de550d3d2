"""Write a function's calls on a tape."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.arrays import is_tensor
from cubesim.formats.mx import MXArray
from cubesim.ops.compose.tape import Entry, Line, Slot, Tape, mapped
from cubesim.ops.compose.tensors import TracedTensor
from cubesim.ops.compose.traced import (
    Traced,
    TracedNumber,
    calling_line,
    frozen,
    is_float,
    read_only,
    shares_first,
    zeroing,
)
from cubesim.ops.plan import Call, Operator, intercepting

MAX_ENTRIES = 2_000_000


class Recorder:
    """Runs calls on the values behind traced arrays, and writes them on its tape."""

    def __init__(self) -> None:
        self.tape, self._indices, self.is_open = Tape(), count(), True
        self._captured: set[Slot] = set()  # the arrays from outside, and their views
        self.originals: dict[int, Any] = {}  # by the id of a stand-in, which must not get on the tape

    def input(self, x: np.ndarray, as_tensor: bool = False) -> Any:
        traced = self._traced(read_only(x))
        self.tape.inputs[traced.slot] = traced.value
        return TracedTensor.like(traced) if as_tensor else traced

    def capture(self, x: Any) -> Any:
        traced = self.input(frozen(x), is_tensor(x))
        self._captured.add(traced.slot)
        return traced

    def step(self, step: Operator[...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        line = calling_line()
        if kwargs.get("out") is not None:
            raise line.refusal("a step cannot write to out=; assign its result")
        given = mapped(self._given, (args, kwargs))
        values = mapped(_value, given)
        call = step.prepare(*values[0], **values[1])
        result = self._record(line, step, given, call.run(), call)
        has_tensor = any(isinstance(x, TracedTensor) or is_tensor(x) for x in (*args, *kwargs.values()))
        return TracedTensor.like(result) if has_tensor else result

    def numpy(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_open:  # the program kept a traced array, perhaps in a cache
            args, kwargs = mapped(
                lambda x: x.value if isinstance(x, Traced) and x.recorder is self else x, (args, kwargs)
            )
            return function(*args, **kwargs)
        function = zeroing(function)
        line, given = calling_line(), mapped(self._given, (args, kwargs))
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
        traced = self._record(line, function, given, result, is_view=is_view)
        if is_view and getattr(given[0][0], "slot", None) in self._captured:
            self._captured.add(traced.slot)
        return traced

    def release(self, traced: Traced) -> np.ndarray:
        """Indices and masks may leave the trace, since a replay checks that they stay the same.

        So may an array from outside: what a library makes of it counts as given.
        """
        if not self.is_open or traced.slot in self._captured:
            return np.array(traced.value)
        if is_float(traced.value) or isinstance(traced, TracedNumber):
            raise calling_line(outside="cubesim").refusal(
                "values leave the arrays that cubesim follows, so the reference cannot stay in float64. Convert with "
                "cubesim.cast or .astype, and make buffers with np.empty_like(x, shape=..., dtype=...)"
            )
        values = np.array(traced.value)
        self.tape.entries.append(Entry(calling_line(outside="cubesim"), np.asarray, (traced.slot,), {}, values))
        return values.copy()

    def number(self, traced: Traced) -> float:
        """A plain float, which must be the same in every replay."""
        if self.is_open:
            self.tape.entries.append(Entry(calling_line(), float, (traced.slot,), {}, float(traced.value)))
        return float(traced.value)

    def finish(self, result: Any) -> Any:
        result = mapped(self._given, result)
        self.tape.result = mapped(_slot, result)
        return mapped(_value, result)

    def _given(self, x: Any) -> Any:
        if isinstance(x, Traced):
            return x if x.recorder is self else frozen(x.value)
        return frozen(self.originals.get(id(x), x))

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
        if type(value) is float:
            return TracedNumber(self, Slot(next(self._indices), (), None), value)
        if not isinstance(value, np.ndarray | np.generic | MXArray):
            return value
        dtype = None if isinstance(value, MXArray) else value.dtype
        return Traced(self, Slot(next(self._indices), value.shape, dtype), value)


def _value(x: Any) -> Any:
    return x.value if isinstance(x, Traced) else x


def _slot(x: Any) -> Any:
    return x.slot if isinstance(x, Traced) else x
