"""The budget and the ranges of a composition, by source line."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cubesim.formats.arrays import format_of
from cubesim.formats.catalog import Format
from cubesim.formats.convert import widen
from cubesim.formats.mx import MXArray
from cubesim.ops.compose.replay import Float64Replay, Replay, in_float64
from cubesim.ops.compose.tape import Entry, Line, Tape, leaves, mapped
from cubesim.ops.compose.traced import is_float
from cubesim.ops.plan import intercepting
from cubesim.report.metrics import measure

_EVENTS = ("overflows", "clipped", "underflows", "subnormals")


class LineRange(NamedTuple):
    line: Line
    format: Format
    counts: tuple[int, ...]  # of `_EVENTS`


def outputs_by_line(tape: Tape) -> Iterator[tuple[Line, Any]]:
    """For each line that may round, the result in float64 with that line's errors alone added."""
    for line in dict.fromkeys(entry.line for entry in tape.entries if _may_round(entry)):
        simulated, exact, adds_error = Replay(tape), Float64Replay(tape, checked=False), False
        for position, entry in enumerate(tape.entries):
            adjust: Callable[[Any], Any] | None = None
            if entry.line == line and _may_round(entry):
                errors = [_error(*pair) for pair in _own_results(simulated, position)]
                if any(error is not None for error in errors):
                    adjust, adds_error = partial(_with_errors, errors), True
            else:
                simulated.advance(position)
            exact.advance(position, adjust)
        if adds_error:
            yield line, exact.result()


def ranges_by_line(tape: Tape) -> Iterator[LineRange]:
    """Counts of the values that each line takes out of its format's range."""
    simulated, totals = Replay(tape), dict[tuple[Line, Format], np.ndarray]()
    for position, entry in enumerate(tape.entries):
        if not _may_round(entry):
            simulated.advance(position)
            continue
        for result, unrounded in _own_results(simulated, position):
            if is_float(unrounded) and (format := _format(result)):
                found = measure(_dense(result), np.asarray(unrounded), format)
                counts = np.array([getattr(found, event) for event in _EVENTS])
                totals[entry.line, format] = totals.get((entry.line, format), 0) + counts
    return (LineRange(line, format, tuple(counts.tolist())) for (line, format), counts in totals.items())


def _may_round(entry: Entry) -> bool:
    return not (entry.is_view or entry.result is None or "out" in entry.kwargs)


def _own_results(simulated: Replay, position: int) -> list[tuple[Any, Any]]:
    """Advance by one entry. Each of its results, beside what it would be on the same operands in float64."""
    entry = simulated.tape.entries[position]
    args, kwargs = simulated.filled((entry.args, entry.kwargs))
    with intercepting(None), np.errstate(all="ignore"):
        unrounded = in_float64(entry, args, kwargs)
    return list(zip(leaves(simulated.advance(position)), leaves(unrounded), strict=True))


def _error(result: Any, unrounded: Any) -> np.ndarray | None:
    """None where there is none. A NaN or Inf that was handed in is no error of this line's."""
    if not is_float(unrounded) or not _format(result):
        return None
    result = widen(_dense(result))
    same = (result == unrounded) | (np.isnan(result) & np.isnan(unrounded))
    with np.errstate(all="ignore"):
        return None if same.all() else np.where(same, 0, result - unrounded)


def _with_errors(errors: list[np.ndarray | None], results: Any) -> Any:
    pending = iter(errors)

    def with_error(x: Any) -> Any:
        error = next(pending)
        return x if error is None else widen(np.asarray(x)) + error

    return mapped(with_error, results)


def _dense(x: Any) -> np.ndarray:
    return x.dequantize() if isinstance(x, MXArray) else np.asarray(x)


def _format(x: Any) -> Format | None:
    if isinstance(x, MXArray):
        return format_of(x.dequantize(), "a result")
    return format_of(np.asarray(x), "a result") if isinstance(x, np.ndarray | np.generic) and x.dtype != bool else None
