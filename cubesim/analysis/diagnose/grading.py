"""An output against a simulated one, element by element.

An element's *excess* is the distance from the simulated accumulator to the nearest value that would round to the
device's output. So the output's own rounding, overflow and saturation cost nothing, and what is left is the adder's
share.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cubesim.analysis.diagnose.case import Outcome
from cubesim.engine.scan import Terms, Totals, scan, scores
from cubesim.formats.arrays import bits_of
from cubesim.formats.catalog import FLOAT32, FLOAT64, Rounding
from cubesim.formats.convert import widen
from cubesim.formats.rounding import Conversion
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import F64, Value, constant, copysign, maximum, minimum, where
from cubesim.report.metrics import is_finite, same, ulp

# Scores are excesses in units of the typical limit.
WRONG_SCORE, OUTLYING_SCORE, DRIFT = 2.0, 8.0, 0.25
_UNUSUAL_SHARE, _FEWEST_UNUSUAL = 0.005, 4
_SIGMAS = 6
_MAY_OVERFLOW = 0.99 * FLOAT32.max_value


@dataclass(frozen=True)
class ElementTolerance:
    """typical * (own * |centre| + reach * scale), then bound * scale and worst * scale; each at least `floor`."""

    scale: np.ndarray
    typical: float
    bound: float
    worst: float
    own: float = 0
    reach: float = 1
    floor: float = 2.0**-148

    def grade(self, device: np.ndarray, outcome: Outcome) -> "Grade":
        return Grade(scan(_grade, self._arrays(device, outcome), outcome.steps, **self._parameters()))

    def scores(self, device: np.ndarray, outcome: Outcome) -> np.ndarray:
        return scores(_grade, self._arrays(device, outcome), outcome.steps, **self._parameters())

    def typical_at(self, centre: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The typical limit at flat indices whose centres are given."""
        return self.typical * (self.own * abs(centre) + self.reach * values_at(self.scale, points)) + self.floor

    def _arrays(self, device: np.ndarray, outcome: Outcome) -> tuple[np.ndarray, ...]:
        scale = self.scale if outcome.move is None else outcome.move(self.scale)
        return device, outcome.output, outcome.centre, scale

    def _parameters(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "scale"}


@dataclass(frozen=True)
class Grade:
    """An output against one simulated outcome."""

    totals: Totals

    @property
    def drifts(self) -> np.ndarray:
        """The mean signed score away from zero, and upwards; or 0 where chance could give as much."""
        totals = np.array([self.totals["outward"], self.totals["upward"]])
        return totals * (abs(totals) > _SIGMAS * math.sqrt(self.totals["squares"])) / self.totals["count"]

    @property
    def biased(self) -> bool:
        return bool(abs(self.drifts).max() > DRIFT)

    @property
    def widespread(self) -> bool:
        return self.totals["unusual"] >= max(_FEWEST_UNUSUAL, _UNUSUAL_SHARE * self.totals["count"])

    @property
    def suspicious(self) -> bool:
        return (
            self.totals["max_bound"] > 1 or self.totals["max_score"] > OUTLYING_SCORE or self.widespread or self.biased
        )

    @property
    def threshold(self) -> float:
        """The score above which an element counts as wrong. A faint fault all over the output needs a low one."""
        if self.widespread:
            return 1 if self.totals["unusual"] > 1.25 * self.totals["wrong"] else WRONG_SCORE
        return DRIFT if self.biased else WRONG_SCORE


def values_at(x: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The elements at flat indices, in float64."""
    return widen(bits_of(x).flat[points].view(x.dtype))


def spacing_at(values: np.ndarray, steps: tuple[Conversion, ...]) -> np.ndarray:
    """The width of the interval that `steps` round to each of these float64 values."""
    return elementwise(_spacing_code, (steps,), [values], np.empty(values.shape))


def _spacing(steps: tuple[Conversion, ...], x: Value) -> Value:
    widths = (ulp(x, step.format) for step in steps if step.format != FLOAT64)
    return sum(widths, constant(0, F64, x.lanes))


def _spacing_code(steps: tuple[Conversion, ...], code: Value) -> Value:
    return _spacing(steps, code.view(F64))


def _excess(steps: tuple[Conversion, ...], device: Value, output: Value, centre: Value) -> Value:
    size = abs(device)
    # Below a power of two, the spacing is half as wide.
    facing = where(abs(centre) < size, (size.bits - 1).view(F64), size)
    middle = device
    for step in steps:
        # What a directed rounding takes to a value lies to one side of it.
        side = {Rounding.TRUNCATE: copysign(0.5, centre), Rounding.FLOOR: 0.5, Rounding.CEIL: -0.5}.get(step.rounding)
        middle = middle if side is None else middle + side * ulp(facing, step.format)
    excess = abs(middle - centre) - 0.5 * _spacing(steps, facing)
    if steps:
        coarsest = min(steps, key=lambda step: step.format.fraction_bits).format
        # A value that the rounding cannot give is no rounding of anything.
        excess = where(Conversion(coarsest).apply(device) == device, excess, abs(device - output))
        narrowest = min(steps, key=lambda step: step.format.max_value)
        overflowed = (device * centre == math.inf) if narrowest.format.inf_code else (device != device)
        if not narrowest.saturate:
            largest = constant(narrowest.format.max_value, F64, size.lanes)
            limit = largest + 0.5 * ulp(largest, narrowest.format)
            excess = where(overflowed & is_finite(centre), maximum(limit - abs(centre), 0), excess)
    return where(same(device, output), 0, where(excess != excess, math.inf, maximum(excess, 0)))


def _grade(
    steps: tuple[Conversion, ...],
    device: Value,
    output: Value,
    centre: Value,
    scale: Value,
    *,
    typical: Value,
    bound: Value,
    worst: Value,
    own: Value,
    reach: Value,
    floor: Value,
) -> Terms:
    # Where a partial sum may overflow, the order decides between a number, Inf and NaN.
    decided = scale < _MAY_OVERFLOW
    excess = where(decided, _excess(steps, device, output, centre), 0)
    usual = typical * (own * where(is_finite(centre), abs(centre), 0) + reach * scale) + floor
    score = where(decided, excess / usual, 0)
    upward = where(score > 0, copysign(minimum(score, 1), device - centre), 0)
    limit = maximum(bound * scale, WRONG_SCORE * usual)
    return {
        "differing": (device.bits != output.bits) & ((device == device) | (output == output)),
        "undecided": ~decided & ~same(device, output),
        "unusual": score > 1,
        "wrong": score > WRONG_SCORE,
        "impossible": excess > maximum(worst * scale, limit),
        "max_score": score,
        "max_bound": excess / limit,
        "upward": upward,
        "outward": where(centre < 0, -upward, upward),
        "squares": upward * upward,
    }
