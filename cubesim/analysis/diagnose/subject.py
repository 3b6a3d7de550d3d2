"""The call under examination, and what it gives when something is changed."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.catalog import FLOAT32, Format
from cubesim.formats.convert import cast, convert
from cubesim.formats.rounding import Conversion
from cubesim.ops.invocation import Invocation
from cubesim.ops.plan import Call


class Outcome(NamedTuple):
    """A simulated `output`, which is `unrounded` after the roundings `steps`. A scalar has one axis here."""

    output: np.ndarray
    unrounded: np.ndarray
    steps: tuple[Conversion, ...]
    # Where the elements have moved, this takes any array of the output's shape the same way.
    move: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def centre(self) -> np.ndarray:
        return self.unrounded

    @classmethod
    def of_output(cls, output: np.ndarray) -> "Outcome":
        """For an output whose values before the last rounding are not known."""
        output = np.atleast_1d(output)
        format = format_of(output, "the output")
        return cls(output, output, () if format.is_integer else (Conversion(format),))


class Subject:
    """An invocation with one result. `arguments` has the defaults too; `factors` and `addends` name those given."""

    def __init__(self, invocation: Invocation) -> None:
        self.invocation, self.call, self.plan = invocation, invocation.call, invocation.plan
        self.roles, self.arguments = self.call.roles, dict(invocation.with_defaults)
        self.factors, self.addends = self.given(self.roles.factors), self.given(self.roles.addends)
        for name in (*self.factors, *self.addends):
            self.arguments[name] = _operand(self.arguments[name], name)

    def given(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in names if self.arguments.get(name) is not None)

    def prepare(self, changes: Mapping[str, Any]) -> Call:
        return self.invocation.changed(**changes).call if changes else self.call

    def outcome(self, changes: Mapping[str, Any]) -> Outcome:
        call = self.prepare(changes)
        if call.accumulators is None:
            return Outcome.of_output(call.run())
        return self.rounded(call.accumulators(), call.plan.output_steps)

    def rounded(self, unrounded: np.ndarray, steps: tuple[Conversion, ...], format: Format | None = None) -> Outcome:
        unrounded, format = np.atleast_1d(unrounded), format or self.plan.format
        if unrounded.dtype == format.dtype and not steps:
            return Outcome(unrounded, unrounded, steps)
        if format.is_integer:
            whole = cast(unrounded, format)
            return Outcome(whole, whole, steps)
        fits = steps and (steps[-1].format == format or format == FLOAT32)
        return Outcome(convert(unrounded, *steps, *([] if fits else [Conversion(format)]), to=format), unrounded, steps)


def _operand(x: Any, name: str) -> Any:
    if not isinstance(x, np.ndarray | list | tuple):
        return x
    x = as_array(x, name)
    return cast(x, FLOAT32) if x.dtype == np.float64 else x
