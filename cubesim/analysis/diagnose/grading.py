"""A sum of products against the simulated accumulators, element by element.

An element's *excess* is the distance from the simulated accumulator to the nearest value that would round to the
device's output. So the output's own rounding, overflow and saturation cost nothing, and what is left is the adder's
share. With u = 2^-24, K products per output, S = |A| @ |B| + |bias|, and T the number of roundings if the chip's adder
may truncate and otherwise 0, three limits apply to it:

    typical  u (2 sqrt(K) + 2 T + 2) (|accumulator| + 1.5 S / sqrt(K))   what legal orders give on ordinary data
    bound    u (3 sqrt(K) + 2 T + 4) S, and at least twice typical       the same if partial sums grow as large as S
    worst    u (2 K + 4) S                                               every rounding falls the same way
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cubesim.analysis.diagnose.groups import Chunk, as_matrices, group_sums, groupings
from cubesim.analysis.diagnose.magnitudes import product_magnitudes
from cubesim.analysis.diagnose.subject import Outcome, elements_at, values_at
from cubesim.engine.scan import Terms, Totals, scan, scores
from cubesim.formats.blocks import chunks
from cubesim.formats.catalog import FLOAT32, FLOAT64, Rounding, get_format
from cubesim.formats.rounding import Conversion
from cubesim.hardware.accumulation import Accumulation, Aligned, Window
from cubesim.jit.values import F64, Value, constant, copysign, maximum, minimum, where
from cubesim.ops.invocation import Invocation
from cubesim.ops.plan import Plan
from cubesim.report.metrics import is_finite, same, ulp

UNIT = 2.0**-24
# Scores are excesses in units of the typical limit.
WRONG_SCORE, _OUTLYING_SCORE, _DRIFT = 2.0, 8.0, 0.25
_UNUSUAL_SHARE, _FEWEST_UNUSUAL = 0.005, 4
_UNUSUAL_SHARE_OF_GROUP = 0.1
_SIGMAS = 6
_MAY_OVERFLOW = 0.99 * FLOAT32.max_value
_NEAREST = (Rounding.EVEN, Rounding.AWAY)
_CHUNK_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class OrderTolerance:
    """typical * (|accumulator| + reach * S) + floor, then bound * S and worst * S."""

    magnitudes: np.ndarray
    typical: float
    bound: float
    worst: float
    reach: float
    floor: float

    @classmethod
    def of(cls, invocation: Invocation) -> "OrderTolerance":
        plan = invocation.plan
        unit, k = unit_roundoff(plan.accumulation), max(plan.depth, 1)
        steady = 2 * _truncations(plan)
        bound = unit * (3 * math.sqrt(k) + steady + 4)
        flushes = plan.accumulation is not None and plan.accumulation.flush_results
        return cls(
            product_magnitudes(invocation),
            typical=unit * (2 * math.sqrt(k) + steady + 2),
            bound=bound,
            worst=max(unit * (2 * k + 4), bound),
            reach=min(1, 1.5 / math.sqrt(k)),
            floor=(k + 1) * (2.0**-126 if flushes else 2.0**-149 * unit / UNIT),
        )

    def grade(self, device: np.ndarray, outcome: Outcome) -> "Grade":
        return Grade(scan(_grade, self._arrays(device, outcome), outcome.steps, **self._parameters()))

    def beyond(self, score: float, device: np.ndarray, outcome: Outcome) -> np.ndarray:
        """Which elements score more than this."""
        mask, arrays = np.empty(device.shape, bool), self._arrays(device, outcome)
        for chunk in chunks(device.shape, limit=_CHUNK_ELEMENTS):
            mask[chunk] = scores(_grade, [x[chunk] for x in arrays], outcome.steps, **self._parameters()) > score
        return mask

    def typical_at(self, outcome: Outcome, points: np.ndarray) -> np.ndarray:
        """The typical limit at flat indices."""
        sizes = abs(values_at(outcome.accumulators, points)) + self.reach * values_at(self.magnitudes, points)
        return self.typical * sizes + self.floor

    def excess_at(self, device: np.ndarray, outcome: Outcome, points: np.ndarray) -> np.ndarray:
        """The excess at flat indices, positive where the device's value is the larger."""
        own = replace(self, magnitudes=elements_at(self.magnitudes, points))
        arrays = own._arrays(elements_at(device, points), outcome.at(points))
        excess = scores(_grade, arrays, outcome.steps, **self._parameters()) * self.typical_at(outcome, points)
        return np.copysign(excess, values_at(device, points) - values_at(outcome.accumulators, points))

    def _arrays(self, device: np.ndarray, outcome: Outcome) -> tuple[np.ndarray, ...]:
        return device, outcome.output, outcome.accumulators, self.magnitudes

    def _parameters(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "magnitudes"}


@dataclass(frozen=True)
class Grade:
    """An output against one simulated outcome."""

    totals: Totals

    @property
    def biased(self) -> bool:
        """Whether the mean signed score, away from zero or upwards, is large and more than chance gives."""
        drift = max(abs(self.totals["outward"]), abs(self.totals["upward"]))
        return drift > max(_DRIFT * self.totals["count"], _SIGMAS * math.sqrt(self.totals["squares"]))

    @property
    def widespread(self) -> bool:
        return self.totals["unusual"] >= max(_FEWEST_UNUSUAL, _UNUSUAL_SHARE * self.totals["count"])

    @property
    def suspicious(self) -> bool:
        outlying = self.totals["max_bound"] > 1 or self.totals["max_score"] > _OUTLYING_SCORE
        return outlying or self.widespread or self.biased

    @property
    def threshold(self) -> float:
        """The score above which an element counts as wrong. A faint fault all over the output needs a low one."""
        if self.widespread:
            return 1 if self.totals["unusual"] > 1.25 * self.totals["wrong"] else WRONG_SCORE
        return _DRIFT if self.biased else WRONG_SCORE


def suspects(
    tolerance: OrderTolerance, grade: Grade, device: np.ndarray, outcome: Outcome, image_rank: int
) -> np.ndarray | None:
    """The elements that are further off than other orders usually put them, alone or together; or None."""
    if grade.suspicious:
        return tolerance.beyond(grade.threshold, device, outcome)
    if grade.totals["unusual"] < _FEWEST_UNUSUAL:
        return None
    unusual = as_matrices(tolerance.beyond(1, device, outcome), image_rank)
    kinds, crowded = groupings(unusual.shape), np.zeros_like(unusual)

    def counted(chunk: Chunk) -> list[np.ndarray]:
        return [unusual[chunk].astype(np.float32)]

    for kind, (counts,) in zip(kinds, group_sums(unusual.shape, kinds, counted), strict=True):
        fewest = max(_FEWEST_UNUSUAL, _UNUSUAL_SHARE_OF_GROUP * math.prod(kind.steps(unusual.shape)))
        crowded |= kind.spread(counts >= fewest, unusual.shape)
    crowded &= unusual
    return crowded.reshape(device.shape) if crowded.any() else None


def unit_roundoff(model: Accumulation | None) -> float:
    if not isinstance(model, Window):
        return UNIT
    bits = min(model.result_bits or get_format(model.accumulator).fraction_bits, model.alignment_bits)
    return 2.0 ** -(bits + 1)


def _truncations(plan: Plan) -> int:
    """How many roundings of an output may all fall the same way."""
    if isinstance(plan.accumulation, Window):
        return plan.depth
    models = (plan.accumulation, *(plan.chip.unit(plan.kind).rivals if plan.kind else ()))
    if any(isinstance(model, Aligned) or getattr(model, "rounding", Rounding.EVEN) not in _NEAREST for model in models):
        return plan.roundings
    return 0


def _excess(steps: tuple[Conversion, ...], device: Value, output: Value, accumulator: Value) -> Value:
    size = abs(device)
    # Below a power of two, the spacing is half as wide.
    facing = where(abs(accumulator) < size, (size.bits - 1).view(F64), size)
    middle, spacing = device, constant(0, F64, size.lanes)
    for step in steps:
        width = ulp(facing, step.format)
        # What a directed rounding takes to a value lies to one side of it.
        sides = {Rounding.TRUNCATE: copysign(0.5, accumulator), Rounding.FLOOR: 0.5, Rounding.CEIL: -0.5}
        middle = middle + sides[step.rounding] * width if step.rounding in sides else middle
        spacing = spacing if step.format == FLOAT64 else spacing + width
    excess = abs(middle - accumulator) - 0.5 * spacing
    if steps:
        coarsest = min(steps, key=lambda step: step.format.fraction_bits).format
        # A value that the rounding cannot give is no rounding of anything.
        excess = where(Conversion(coarsest).apply(device) == device, excess, abs(device - output))
        narrowest = min(steps, key=lambda step: step.format.max_value)
        overflowed = (device * accumulator == math.inf) if narrowest.format.inf_code else (device != device)
        if not narrowest.saturate:
            largest = constant(narrowest.format.max_value, F64, size.lanes)
            limit = largest + 0.5 * ulp(largest, narrowest.format)
            excess = where(overflowed & is_finite(accumulator), maximum(limit - abs(accumulator), 0), excess)
    return where(same(device, output), 0, where(excess != excess, math.inf, maximum(excess, 0)))


def _grade(
    steps: tuple[Conversion, ...],
    device: Value,
    output: Value,
    accumulator: Value,
    magnitude: Value,
    *,
    typical: Value,
    bound: Value,
    worst: Value,
    reach: Value,
    floor: Value,
) -> Terms:
    # Where a partial sum may overflow, the order decides between a number, Inf and NaN.
    decided = magnitude < _MAY_OVERFLOW
    found, own = _excess(steps, device, output, accumulator), where(is_finite(accumulator), abs(accumulator), 0)
    excess, usual = where(decided, found, 0), typical * (own + reach * magnitude) + floor
    score = where(decided, excess / usual, 0)
    upward = where(score > 0, copysign(minimum(score, 1), device - accumulator), 0)
    limit = maximum(bound * magnitude, WRONG_SCORE * usual)
    return {
        "undecided": ~decided & ~same(device, output) & ~(found <= typical * own),
        "unusual": score > 1,
        "wrong": score > WRONG_SCORE,
        "impossible": excess > maximum(worst * magnitude, limit),
        "max_score": score,
        "max_bound": excess / limit,
        "upward": upward,
        "outward": where(accumulator < 0, -upward, upward),
        "squares": upward * upward,
    }
