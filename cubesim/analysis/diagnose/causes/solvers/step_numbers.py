"""Solve for one number in an operator's formula: a constant, or what a value was multiplied by, added to or held to."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import FITTED
from cubesim.analysis.diagnose.causes.mismatch import rms, spread
from cubesim.analysis.diagnose.causes.solvers.samples import CAUSES, Candidate, Sample, magnitudes, mapped
from cubesim.ops.vector.expressions import Changes, Term, Values

_FREEDOM = FITTED + 8
_FACTORS = np.exp2(np.arange(-6, 7) / 4)
_ARITHMETIC = (np.add, np.subtract, np.multiply, np.divide)
_GUARDED = (np.sqrt, np.log, np.log2, np.divide)  # kernels keep their last argument from 0
_CLAMPS: dict[str, Callable[..., Any]] = {
    "+-": lambda x, limit: np.where(abs(x) < 1e38, np.clip(x, -limit, limit), x),
    "at most ": np.minimum,
    "at least ": np.maximum,
}


def changed_numbers(sample: Sample) -> Iterator[Candidate]:
    yield from _constants(sample)
    guarded = {each.arguments[-1] for each in sample.terms if each.function in _GUARDED}
    for term in sample.quantities[:-1]:
        if not term.is_number and len(sizes := magnitudes(sample.right[term])):
            yield from _offsets(sample, term, float(np.median(sizes)) or 1, term in guarded)
            yield from _factors(sample, term)
            yield from _clamps(sample, term, sizes, term in guarded)
    for term in sample.terms:
        if term.function is np.where and sample.statistics:
            yield from _weak_masks(sample, term)


def _solved(
    sample: Sample, term: Term, function: Callable[..., Any], start: float, size: float = 1
) -> Iterator[tuple[float, Changes]]:
    def changes(number: float) -> Changes:
        return {term: mapped(function, number)}

    if start and (
        term.role == "scale" or (function is np.multiply and sample.statistics)
    ):  # under an exp, only a near start converges
        start = min(start * _FACTORS, key=lambda number: rms(sample.gaps(changes(number))))
    if (number := sample.solve(changes, start, size)) is not None:
        yield number, changes(number)


def _constants(sample: Sample) -> Iterator[Candidate]:
    for term in sorted((each for each in sample.terms if each.is_number), key=lambda each: not each.name):
        own = float(sample.right[term])
        users = (each for each in sample.terms if term in each.terms()[:-1])
        is_gain = not term.role and all(each.function in _ARITHMETIC for each in users)
        for number, changes in _solved(sample, term, lambda _, number: number, own, 1e-3) if abs(own) < 1e38 else ():
            words = f"{term} was {number:.6g}, not {own:.6g}" if term.name else f"{number:.6g} was taken for {term}"
            yield Candidate(CAUSES[term.role].changed, words, changes, _FREEDOM, general=is_gain)


def _offsets(sample: Sample, term: Term, size: float, guarded: bool) -> Iterator[Candidate]:
    for number, changes in _solved(sample, term, np.add, 0, size) if guarded or _is_named_value(sample, term) else ():
        cause = Cause.WRONG_ZERO_POINT if term.role == "zero point" else Cause.WRONG_FORMULA
        if guarded and 0 < number < min(size / 8, 0.2):
            cause = Cause.WRONG_EPSILON
        yield Candidate(cause, f"{number:.6g} was added to {term}", changes, _FREEDOM, general=not guarded)


def _is_named_value(sample: Sample, term: Term) -> bool:
    """A statistic of several terms has its own solvers."""
    return bool(term.name) and (term not in sample.statistics or sample.right[term.arguments[0]].shape[1] == 1)


def _factors(sample: Sample, term: Term) -> Iterator[Candidate]:
    is_addend = any(each.function is np.add and term in each.arguments for each in sample.terms)
    for number, changes in _solved(sample, term, np.multiply, 1) if _is_named_value(sample, term) else ():
        cause = CAUSES[term.role].changed
        if abs(number - 2) < 1e-3 and is_addend and term.role in ("", "addend"):
            cause = Cause.DOUBLED_BIAS if term.role else Cause.DOUBLED_ADDEND
        elif number > 0 and not term.role and not term.arguments and len(sample.terms) > 2:
            cause = Cause.WRONG_SCALE
        # A quantiser has no gain but its scale.
        particular = bool(term.role) and sample.patch.mismatch.format.bits <= 8
        yield Candidate(cause, f"{term} was multiplied by {number:.6g}", changes, _FREEDOM, general=not particular)


def _clamps(sample: Sample, term: Term, sizes: np.ndarray, guarded: bool) -> Iterator[Candidate]:
    expression = sample.expression
    is_elementwise = expression.length == 1
    outer = [each for each in sample.terms if each.function is np.exp or each is expression.result]
    if expression.result in sample.statistics:
        return
    if not term.name and not (is_elementwise and any(term in each.arguments for each in outer)):
        return
    for words, function in _CLAMPS.items():
        for number, changes in _solved(sample, term, function, np.quantile(sizes, 0.4 if is_elementwise else 0.9)):
            everywhere = Values(spread(expression.count, 256 if is_elementwise else 8))[term]
            if np.mean(function(everywhere, number) != everywhere) < 0.75:  # or else it is a constant
                cause = Cause.WRONG_EPSILON if guarded and function is np.maximum else Cause.SATURATED_OUTPUT
                yield Candidate(cause, f"{term} was clamped to {words}{number:.6g}", changes, 2 * FITTED)


def _weak_masks(sample: Sample, term: Term) -> Iterator[Candidate]:
    """A hidden score was not made low enough, or the mask came too late."""
    mask, _, scores = term.arguments

    def hidden(own: int, number: float) -> Changes:
        return {term: lambda values, _: np.where(values[mask], own * values[scores] + number, values[scores])}

    for own, words in enumerate(("hidden scores were set to {:.4g}", "the mask only added {:.4g} to hidden scores")):
        for start in (0, -8):
            if (number := sample.solve(partial(hidden, own), start, 1)) is not None and abs(number) >= own / 4:
                yield Candidate(Cause.WRONG_MASK, words.format(number), hidden(own, number), FITTED)
    if later := [each for each in sample.statistics if term in each.terms()]:
        unmasked = dict.fromkeys(later, lambda values, other: values.changed(hidden(1, 0))[other])
        yield Candidate(Cause.WRONG_MASK, "the mask was applied only after the softmax", unmasked)
