"""Solve for the sum or the extreme that each row really used, and find out where it came from."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import FITTED, Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import finite, rms
from cubesim.analysis.diagnose.causes.solvers.samples import Candidate, Sample
from cubesim.ops.vector.expressions import Change, Term, Values

_COLUMNS, _STEPS = 256, 16
_FEWEST_COLUMNS, _FEWEST_ROWS = 16, 6


@dataclass(frozen=True)
class Used:
    """One statistic as the device had it, on the sample's rows. Arrays are [rows]."""

    sample: Sample
    term: Term
    values: Values  # with every statistic that was solved for
    doubt: np.ndarray

    @property
    def solved(self) -> np.ndarray:
        return self.values[self.term][:, 0]

    @cached_property
    def own(self) -> np.ndarray:
        return self.values.own(self.term)[:, 0]

    @cached_property
    def terms(self) -> np.ndarray:
        return self.values[self.term.arguments[0]]

    @cached_property
    def wrong(self) -> np.ndarray:
        return abs(self.solved - self.own) > self.doubt

    @cached_property
    def weights(self) -> np.ndarray:
        gaps = abs(self.solved - self.own)
        return finite(self.wrong / (self.doubt + (gaps + np.median(gaps[self.wrong])) / 64))

    @property
    def is_clear(self) -> bool:
        """Whether the rows and their errors differ by so much that no other statistics match them by chance."""
        varied = len(np.unique(self.own[self.wrong])) >= _FEWEST_ROWS
        return bool(varied and np.std((self.solved - self.own)[self.wrong]) > 4 * np.median(self.doubt))

    def matches(self, values: np.ndarray) -> np.ndarray:
        """The share of the wrong rows that these values, [..., rows], are right for."""
        return (abs(values - self.solved) <= self.doubt + abs(self.solved - self.own) / 256)[..., self.wrong].mean(-1)

    def candidates(self, cause: Cause, words: str, change: Change, freedom: float = FITTED) -> Iterator[Candidate]:
        """A kernel's statistics share their code, so all may have the fault."""
        yield Candidate(cause, words.format(self.term), {self.term: change}, freedom)
        if len(every := _solvable(self.sample)) > 1:
            yield Candidate(cause, words.format(" and ".join(map(str, every))), dict.fromkeys(every, change), freedom)


def _solvable(sample: Sample) -> list[Term]:
    """A softmax's maximum cancels."""
    terms = [each for each in sample.statistics if not each.statistic.running]
    sums = [each for each in terms if each.statistic.ufunc is np.add]
    is_result = sample.expression.result in terms
    return [sample.expression.result] if is_result else sums or terms


def _solved(sample: Sample) -> tuple[Sample, dict[Term, Change], np.ndarray, float]:
    """By Gauss-Newton steps on whole rows: these, the statistics, their doubts, and the misfit in slacks."""
    rows, terms = sample.right.rows, _solvable(sample)
    whole = sample.whole_rows(rows, _COLUMNS)
    device, slack = (x.reshape(len(rows), -1) for x in (whole.patch.device, whole.patch.slack))
    usable = abs(device) < sample.patch.mismatch.format.max_value
    weights = usable / (slack + abs(finite(device)) * 2.0**-23 + 1e-30)
    numbers = np.hstack([whole.right[each] for each in terms])
    positive = [bool((whole.right[each.arguments[0]] >= 0).all()) and each is not sample.terms[-1] for each in terms]
    nudges = 1e-6 * np.hstack([finite(abs(whole.right[each.arguments[0]])).mean(1, keepdims=True) for each in terms])

    def changes(numbers: np.ndarray) -> dict[Term, Change]:
        return {term: partial(lambda x, *_: x[:, None], x) for term, x in zip(terms, numbers.T, strict=True)}

    def gaps(numbers: np.ndarray) -> np.ndarray:
        return finite((device - whole.outputs(changes(numbers)).reshape(device.shape)) * weights)

    for _ in range(_STEPS):
        now, steps = gaps(numbers), np.where(positive, 1e-6 * numbers, nudges + 1e-6 * abs(numbers))
        slopes = np.stack([now - gaps(numbers + steps * unit) for unit in np.eye(len(terms))], 1)
        norms = np.linalg.norm(slopes, axis=2)
        slopes = finite(slopes / norms[..., None])
        inverse = np.linalg.pinv(np.einsum("ric,rjc->rij", slopes, slopes), 1e-10)
        moves = finite(np.einsum("rij,rjc,rc->ri", inverse, slopes, now) * steps / norms)
        doubts = 3 * np.sqrt(np.einsum("rii->ri", inverse)) * steps / norms + abs(numbers) * 2.0**-21
        numbers = np.where(positive, numbers * np.exp(np.clip(finite(moves / numbers), -2, 2)), numbers + moves)
        if not (abs(moves) > doubts / 16).any():
            break
    return whole, changes(numbers), doubts, float(np.median(rms(gaps(numbers), 1)))


def used_statistics(sample: Sample) -> list[Used]:
    """Those that differ from the right ones, if other statistics are all that it takes to give the sampled rows."""
    if not _solvable(sample):
        return []
    whole, changes, doubts, misfit = _solved(sample)
    if misfit > 1.5 + rms(finite(whole.patch.error / whole.patch.slack)) / 200:
        return []
    values = whole.right.changed(changes)
    used = [Used(sample, term, values, doubt) for term, doubt in zip(changes, doubts.T, strict=True)]
    return [each for each in used if each.wrong.mean() > 0.25]


def refitted(sample: Sample, cause: Cause, explanation: str) -> Hypothesis:
    """Each row has the statistics that fit it best. That is evidence only where it has many results."""
    if sample.expression.rows.length < _FEWEST_COLUMNS:
        return Hypothesis(cause, explanation, support="Its values were not reproduced.")
    predict = partial(sample.predict, lambda other: other.outputs(_solved(other)[1]))
    return Hypothesis(cause, explanation, predict, freedom=4 * FITTED, flexible=True, stated=True)
