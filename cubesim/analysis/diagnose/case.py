"""The call under examination, and what it gives when something is changed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.subject import Outcome
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.catalog import FLOAT32, FLOAT64, Format
from cubesim.formats.convert import cast, convert
from cubesim.formats.mx import MXArray
from cubesim.formats.rounding import Conversion
from cubesim.hardware.sparsity import SparseWeights, sparse_compress
from cubesim.ops.invocation import Invocation
from cubesim.ops.plan import Call

LERP_OPERANDS = ("start", "end", "weight")
_FACTORS = (("a", "b"), ("a", "weights"), ("x", "w"))
_ADDENDS = ("bias", "c")


@dataclass(frozen=True)
class Hypothesis:
    """A story of what the device did: the call with `changes`, or else whatever `predict` returns."""

    cause: Cause
    story: str
    changes: Mapping[str, Any] = field(default_factory=dict)
    predict: Callable[[], Outcome] | None = None
    # Bits of choice that went into fitting it to the data, which the evidence must outweigh.
    freedom: float = 0


class DiagnosedCase:
    """An invocation, with the roles of its arguments: two `factors` and an `addend`, or lerp's three."""

    def __init__(self, invocation: Invocation) -> None:
        self.invocation, self.call, self.plan = invocation, invocation.call, invocation.plan
        parameters = invocation.operator.__signature__.parameters.values()
        self.arguments = {each.name: each.default for each in parameters} | dict(invocation.arguments)
        multiplies = self.plan.kind or self.plan.depth
        self.factors: tuple[str, ...] = next(
            (pair for pair in _FACTORS if multiplies and all(map(invocation.takes, pair))), ()
        )
        self.part: str | None = self.arguments.get("only")  # which gradient
        if self.part:
            self.factors = tuple(self.plan.operand_steps) if self.plan.kind else ()
        self.addend = next((name for name in _ADDENDS if self.factors and self.arguments.get(name) is not None), None)
        self.is_lerp = all(map(invocation.takes, LERP_OPERANDS))
        for name in (*self.factors, *filter(None, [self.addend]), *(LERP_OPERANDS if self.is_lerp else ())):
            self.arguments[name] = _operand(self.arguments[name], name)

    @property
    def has_centre(self) -> bool:
        """Whether the values before the output's rounding are known."""
        return bool(self.is_lerp or self.factors) and self.call.accumulators is not None

    @property
    def image_rank(self) -> int:
        """The spatial axes of a convolution's output, or 0 for any other."""
        return self.arguments["w"].ndim - 2 if "w" in self.factors else 0

    def prepare(self, changes: Mapping[str, Any]) -> Call:
        return self.invocation.changed(**changes).call

    def outcome(self, changes: Mapping[str, Any], centred: bool = True) -> Outcome:
        call = self.prepare(changes) if changes else self.call
        if centred and self.has_centre and call.accumulators is not None:
            return self.rounded(call.accumulators(), call.plan.output_steps)
        output = np.atleast_1d(call.run())  # it has to stand for its own centre
        format = format_of(output, "the output")
        return Outcome(output, output, () if format.is_integer else (Conversion(format),))

    def rounded(self, centre: np.ndarray, steps: tuple[Conversion, ...], format: Format | None = None) -> Outcome:
        centre, format = np.atleast_1d(centre), format or self.plan.format
        if centre.dtype == format.dtype and not steps:
            return Outcome(centre, centre, steps)
        if format.is_integer:
            whole = cast(centre, format)
            return Outcome(whole, whole, steps)
        fits = steps and (steps[-1].format == format or format == FLOAT32)
        return Outcome(convert(centre, *steps, *([] if fits else [Conversion(format)]), to=format), centre, steps)


def seen(x: np.ndarray, steps: tuple[Conversion, ...], format: Format = FLOAT64) -> np.ndarray:
    """The values of an operand after its roundings."""
    return x if x.dtype == format.dtype and not steps else convert(x, *steps, to=format)


def _operand(x: Any, name: str) -> Any:
    if isinstance(x, MXArray | SparseWeights | int | float | np.generic):
        return x
    if name == "weights":
        return sparse_compress(x)
    x = as_array(x, name)
    return cast(x, FLOAT32) if x.dtype == np.float64 else x
