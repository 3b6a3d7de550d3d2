"""Some wrong elements of an operator that states its formula, on which changes to that formula are tried."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis, simplest
from cubesim.analysis.diagnose.causes.mismatch import Mismatch, Patch, finite, rms, spread
from cubesim.formats.blocks import blocks
from cubesim.ops.products import Head
from cubesim.ops.vector.expressions import Changes, Expression, Statistic, Term, Values

CHUNK_ELEMENTS = 1 << 15
_LONGEST_ROW = 1 << 17
_POINTS = 128
_MOST_TRIED = 4
_STEPS = 10


class Causes(NamedTuple):
    """For a term that is left out, that has another value, or that is rounded."""

    missing: Cause
    changed: Cause
    rounded: Cause


# By a term's role.
CAUSES = {
    "scale": Causes(Cause.MISSING_SCALE, Cause.WRONG_SCALE, Cause.ROUNDED_SCALE),
    "addend": Causes(Cause.MISSING_BIAS, Cause.WRONG_SCALE, Cause.OPERAND_PRECISION),
    "zero point": Causes(*[Cause.WRONG_ZERO_POINT] * 3),
    "epsilon": Causes(*[Cause.WRONG_EPSILON] * 3),
    "attribute": Causes(Cause.WRONG_ATTRIBUTE, Cause.WRONG_ATTRIBUTE, Cause.OPERAND_PRECISION),
    "activation": Causes(Cause.MISSING_ACTIVATION, Cause.WRONG_FORMULA, Cause.OUTPUT_PRECISION),
    "mask": Causes(Cause.MASK_IGNORED, Cause.WRONG_MASK, Cause.WRONG_MASK),
    "": Causes(Cause.MISSING_STEP, Cause.WRONG_FORMULA, Cause.OUTPUT_PRECISION),
}


class Candidate(NamedTuple):
    cause: Cause
    explanation: str
    changes: Changes
    freedom: float = 8
    general: bool = False  # any operator could have this fault, so a solver that fits as well says as much


@dataclass(frozen=True)
class Sample:
    expression: Expression
    patch: Patch  # one row of flat indices

    @classmethod
    def of(cls, patch: Patch, most_rows: int) -> "Sample | None":
        invocation = patch.mismatch.invocation
        if invocation.call.expression is None:
            return None
        expression = invocation.call.expression(invocation.part.name if invocation.part else "")
        if expression is None or not 0 < expression.length <= _LONGEST_ROW or not patch.wrong.any():
            return None
        return cls.around(expression, patch, most_rows)

    @classmethod
    def around(cls, expression: Expression, patch: Patch, most_rows: int) -> "Sample":
        """Wrong elements of a patch, and some right ones of the same rows."""
        points, wrong = patch.points.reshape(-1), patch.wrong.reshape(-1)
        if expression.length > 1:
            rows = expression.locate(points)[0]
            chosen = np.unique(rows[wrong])
            count = max(most_rows, min(_POINTS * len(chosen) // int(wrong.sum()), 32))
            kept = np.isin(rows, chosen[spread(len(chosen), min(count, max(2, CHUNK_ELEMENTS // expression.length)))])
            points, wrong = points[kept], wrong[kept]
        random = np.random.default_rng(0)
        some = [random.permutation(points[wrong])[:_POINTS], random.permutation(points[~wrong])[:_POINTS]]
        return cls(expression, _flat(patch.mismatch, np.concatenate(some)))

    def whole_rows(self, rows: np.ndarray, most_columns: int) -> "Sample":
        points = self.expression.points(rows[:, None], spread(self.expression.rows.length, most_columns))
        return replace(self, patch=_flat(self.patch.mismatch, points.reshape(-1)))

    @cached_property
    def terms(self) -> list[Term]:
        return self.expression.result.terms()

    @cached_property
    def quantities(self) -> list[Term]:
        """The terms that are not masks."""
        return [each for each in self.terms if each.role != "mask" and np.asarray(self.right[each]).dtype != bool]

    @cached_property
    def statistics(self) -> list[Term]:
        return [each for each in self.terms if isinstance(each.function, Statistic)]

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows, columns = self.expression.locate(self.patch.points[0])
        return *np.unique(rows, return_inverse=True), columns

    @cached_property
    def right(self) -> Values:
        return Values(self._places[0])

    @cached_property
    def units(self) -> np.ndarray:
        return np.maximum(self.patch.spacing + self.patch.noise + finite(abs(self.patch.device)) * 2.0**-22, 1e-150)[0]

    @property
    def is_attention(self) -> bool:
        return any(isinstance(each.form, Head) for each in self.patch.mismatch.products[:1])

    @cached_property
    def is_faint(self) -> bool:
        """Whether roundings could make such errors."""
        errors = abs(self.patch.device - self.patch.unrounded)[self.patch.wrong]
        return bool(np.median(errors) < rms(finite(self.patch.unrounded)) / 8)

    def outputs(self, changes: Changes) -> np.ndarray:
        """Before the output's rounding."""
        values = self.at(self.right.changed(changes), self.expression.result)
        format, invocation = self.patch.mismatch.format, self.patch.mismatch.invocation
        if invocation.plan.kind:  # the device shares most of the simulation's rounding errors
            return values + self._rounding_errors
        return np.clip(values, format.min_value, format.max_value) if format.is_integer else values

    @cached_property
    def _rounding_errors(self) -> np.ndarray:
        return finite(self.patch.unrounded[0] - self.at(self.right, self.expression.result))

    def at(self, values: Values, term: Term) -> np.ndarray:
        """A term that broadcasts to the result, at the sampled elements."""
        rows, *index = self._places
        result = np.asarray(values[term], np.float64)
        return np.broadcast_to(result, (len(rows), self.expression.rows.length))[tuple(index)]

    def misfit(self, changes: Changes) -> tuple[float, float]:
        """On the wrong elements and on the right ones. It grows with the logarithm of the gaps."""
        outputs, device, wrong = self.patch.mismatch.rounded(self.outputs(changes)), self.patch.device[0], self._wrong
        same = (outputs == device) | (np.isnan(outputs) & np.isnan(device))
        costs = np.where(same, 0, np.fmin(np.log1p(np.square((outputs - device) / self.units)), 30))
        return float(costs[:wrong].mean()), float(costs[wrong:].sum() / _POINTS)

    @cached_property
    def _wrong(self) -> int:
        return int(np.count_nonzero(self.patch.wrong))

    @cached_property
    def _weights(self) -> np.ndarray:
        errors = abs(self.patch.error[0])
        return self.patch.wrong[0] / (self.units + (errors + np.median(errors[: self._wrong])) / 16)

    def gaps(self, changes: Changes) -> np.ndarray:
        """From the device's wrong elements, weighted for least squares."""
        return finite((self.patch.device[0] - self.outputs(changes)) * self._weights)

    def solve(self, changes: Callable[[float], Changes], start: float, size: float) -> float | None:
        """The one number that brings the wrong elements nearest the device's, by Gauss-Newton steps."""
        number, error = start, rms(self.patch.error[0] * self._weights)
        for step in range(_STEPS):
            now, nudge = self.gaps(changes(number)), 1e-5 * (abs(number) or size)
            slope = (now - self.gaps(changes(number + nudge))) / nudge
            move = slope @ now / (slope @ slope)
            left = rms(now - move * slope)
            if not np.isfinite(move) or left > error * (0.9 if step < 3 else 0.3):
                return None
            number += float(move)
            if 8 * abs(move) <= (doubt := 3 * left / np.linalg.norm(slope) + abs(number) * 1e-7):
                return simplest(number - doubt, number + doubt)
        return None

    def best(self, candidates: Iterable[Candidate], second_choice: bool = False) -> Iterator[Hypothesis]:
        """The few that come nearest. Of those that fit alike, the first with the least freedom is preferred."""
        limit, scored = 0.6 * self.misfit({})[0], []
        for each in candidates:
            wrong, right = self.misfit(each.changes)
            if wrong < limit and not self._is_fill(each):
                scored.append((wrong + right / 2 + each.freedom / 1000, each))
        causes: list[Cause] = []
        while scored and len(causes) < _MOST_TRIED:
            alike = 1.05 * min(score for score, _ in scored) + 0.02
            tied, scored = [each for score, each in scored if score <= alike], [x for x in scored if x[0] > alike]
            for place, each in enumerate(sorted(tied, key=lambda each: each.freedom)):
                if each.cause not in causes and len(causes) < _MOST_TRIED:
                    causes.append(each.cause)
                    yield self.hypothesis(each, second_choice or place > 0)

    def _is_fill(self, candidate: Candidate) -> bool:
        """Many changes give zeros or NaN, and so does a kernel that never ran."""
        if self.expression.result in self.statistics or candidate.cause is Cause.INTERMEDIATE_OVERFLOW:
            return False
        outputs = self.outputs(candidate.changes)[: self._wrong]
        return bool(
            np.isnan(outputs).mean() > 0.25 or (self.patch.wrong.all() and not outputs.any() and self.patch.error.any())
        )

    def hypothesis(self, candidate: Candidate, second_choice: bool = False) -> Hypothesis:
        return Hypothesis(
            candidate.cause,
            f"On the device, {candidate.explanation}",
            partial(self.predict, lambda sample: sample.outputs(candidate.changes)),
            freedom=candidate.freedom,
            second_choice=second_choice or candidate.general,
            stated=not candidate.general,
        )

    def predict(self, outputs: Callable[["Sample"], np.ndarray], patch: Patch) -> np.ndarray:
        """A few rows at a time."""
        points, values = patch.points.reshape(-1), np.empty(patch.points.size)
        rows = self.expression.locate(points)[0]
        order = np.argsort(rows, kind="stable")
        starts = np.append(np.flatnonzero(np.diff(rows[order], prepend=-1)), len(rows))
        for chunk in blocks(len(starts) - 1, max(1, CHUNK_ELEMENTS // self.expression.length)):
            own = order[starts[chunk.start] : starts[chunk.stop]]
            values[own] = outputs(replace(self, patch=_flat(patch.mismatch, points[own])))
        return values.reshape(patch.points.shape)


def _flat(mismatch: Mismatch, points: np.ndarray) -> Patch:
    return Patch(mismatch, mismatch.plain, np.zeros(1, np.int64), points)


def mapped(function: Callable[..., Any], *settings: Any) -> Callable[[Values, Term], Any]:
    """The change that takes a term's own values through `function(values, *settings)`."""
    return lambda values, term: function(values.own(term), *settings)


def magnitudes(x: Any, limit: float = 1e38) -> np.ndarray:
    """Those below the limit, which by default leaves out hidden scores."""
    sizes = np.abs(x).reshape(-1)
    return sizes[sizes < limit]
