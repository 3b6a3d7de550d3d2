"""Change one step of an operator's formula: leave it out, round it, or give it another function or argument."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.solvers.samples import CAUSES, Candidate, Sample, magnitudes, mapped
from cubesim.analysis.diagnose.causes.solvers.step_numbers import changed_numbers
from cubesim.analysis.diagnose.causes.solvers.values import ACTIVATIONS
from cubesim.formats.catalog import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, FLOAT64, Rounding, with_fraction_bits
from cubesim.formats.convert import convert, widen
from cubesim.formats.rounding import Conversion
from cubesim.ops.vector.expressions import Changes, Statistic, Term, Values
from cubesim.ops.vector.instructions import reciprocal, round_away
from cubesim.ops.vector.rowwise import shortened_lengths

Function: TypeAlias = Callable[..., Any]

_TO_INTEGERS: dict[str, Function] = {
    "ties to even": np.rint,
    "ties away from zero": round_away,
    "ties upward": lambda x: np.floor(x + 0.5),
    "truncation": np.trunc,
    "floor": np.floor,
    "ceil": np.ceil,
}
_EXTREMES: dict[str, Any] = {
    "the maximum": np.maximum,
    "the minimum": np.minimum,
    "a maximum that skips NaN": np.fmax,
    "a minimum that skips NaN": np.fmin,
}
# A kernel may take one of these for another.
_FAMILIES: tuple[dict[str, Function], ...] = (
    {"a sum": np.add, "a difference": np.subtract, "a product": np.multiply, "a quotient": np.divide},
    {"exp": np.exp, "exp2": np.exp2},
    {"ln": np.log, "log2": np.log2, "log10": np.log10},
    {"the root": np.sqrt, "the inverse root": lambda x: x**-0.5},
    _EXTREMES,
    _TO_INTEGERS,
)
_TO_16_BITS = {
    "rounded to float16": Conversion(FLOAT16),
    "rounded to bfloat16": Conversion(BFLOAT16),
    "truncated to bfloat16": Conversion(BFLOAT16, Rounding.TRUNCATE),
}
_TO_8_BITS = {"rounded to e4m3fn": Conversion(E4M3, saturate=True), "rounded to e5m2": Conversion(E5M2)}
_ESTIMATES = {
    f"{words} to {bits} fraction bits": Conversion(with_fraction_bits(FLOAT32, bits), rounding)
    for bits in (0, 8, 9, 10, 11, 12)
    for words, rounding in (("truncated", Rounding.TRUNCATE), ("rounded", Rounding.EVEN))
} | {"rounded up to a power of two": Conversion(with_fraction_bits(FLOAT32, 0), Rounding.CEIL)}
_OVERFLOWS = {
    "overflowed float16": Conversion(FLOAT16),
    "saturated float16": Conversion(FLOAT16, saturate=True),
    "overflowed float32": Conversion(FLOAT32),
}


def changed_steps(sample: Sample) -> Iterator[Candidate]:
    """Of those that give the same, the one that says the most comes first."""
    steps = [each for each in sample.terms if each.arguments]
    for family in (_skipped, _short_products, _other_functions):
        for term in steps:
            yield from family(sample, term)
    yield from _other_activations(sample)
    yield from _narrowed(sample)
    yield from changed_numbers(sample)
    for term in steps:
        yield from _other_arguments(sample, term)


def _taking(term: Term, function: Function, *arguments: Term) -> Changes:
    return {term: lambda values, _: function(*values.of(arguments or term.arguments))}


def _skipped(sample: Sample, term: Term) -> Iterator[Candidate]:
    if term.role == "activation":
        yield Candidate(Cause.MISSING_ACTIVATION, f"{term} was left out", _taking(term, np.asarray, term.terms()[0]))
    if term.by_rows or term in sample.statistics or term.function is np.where:
        return
    for kept in (each for each in term.arguments if not each.is_number):
        lost = [each for each in term.terms()[:-1] if each.name and each not in kept.terms()]
        if term.function in _EXTREMES.values() and not all(each.is_number for each in lost):
            continue  # any other choice between the two gives that where it is wrong
        cause, words = Cause.WRONG_FORMULA, f"{kept} was taken for {term}"
        if term.function is np.clip:
            cause, words = Cause.SATURATED_OUTPUT, f"{kept} was not clamped"
        elif lost:
            cause, words = CAUSES[lost[-1].role].missing, f"{lost[-1]} was left out, so that {words}"
        elif term is sample.expression.result and not kept.arguments:
            cause, words = Cause.MISSING_STEP, f"{kept} was passed on unchanged"
        yield Candidate(cause, words, _taking(term, np.asarray, kept))


def _short_products(sample: Sample, term: Term) -> Iterator[Candidate]:
    """A step that takes whole rows through a matrix lacks their tail."""

    def without_tail(kept: int, values: Values, _: Term) -> Any:
        return values.apply(term, values[term.arguments[0]] * (np.arange(length) < kept))

    length = sample.right[term.arguments[0]].shape[1] if term.by_rows else 0
    cause = Cause.DROPPED_KEY_BLOCK if sample.is_attention else Cause.DROPPED_K_RANGE
    for kept in shortened_lengths(length):
        yield Candidate(cause, f"{term} lacked terms {kept}:{length}", {term: partial(without_tail, kept)}, 12)


def _other_functions(sample: Sample, term: Term) -> Iterator[Candidate]:
    own = term.function
    cause = CAUSES[term.role].changed
    if isinstance(own, Statistic):
        for words, ufunc in _EXTREMES.items() if own.ufunc is not np.add else ():
            yield Candidate(cause, f"{words} was taken for {term}", _taking(term, Statistic(ufunc)))
        yield Candidate(cause, f"{term} was that of the magnitudes", _taking(term, lambda x: own(abs(x))))
        return
    if own in (np.subtract, np.divide):
        of_operands = all(each.by_rows and not each.arguments for each in term.arguments)
        words, changes = f"the two sides of {term} were exchanged", _taking(term, own, *term.arguments[::-1])
        yield Candidate(Cause.SWAPPED_OPERANDS if of_operands else cause, words, changes)
    if own is np.exp and sample.statistics:
        return  # in a softmax, another base is another scale
    if (role := term.arguments[-1].role) not in ("", "addend"):
        cause = CAUSES[role].changed
    for family in (each for each in _FAMILIES if own in each.values()):
        cause = Cause.ROUNDING_MODE if family is _TO_INTEGERS else cause
        for words, function in family.items():
            yield Candidate(cause, f"{term} was computed with {words}", _taking(term, function))


def _other_activations(sample: Sample) -> Iterator[Candidate]:
    for term in sample.terms:
        operands = [each for each in term.terms() if each.by_rows]
        is_whole = term is sample.expression.result and len(operands) == 1 and not sample.statistics
        for words, function in ACTIVATIONS.items() if is_whole or term.role == "activation" else ():
            explanation = f"{words} took the place of {term.name or 'the function'}"
            yield Candidate(Cause.WRONG_FORMULA, explanation, _taking(term, function, operands[0]))


def _rounded(x: Any, step: Conversion) -> np.ndarray:
    return convert(np.asarray(x, np.float64), step, to=FLOAT64)


def _narrowed(sample: Sample) -> Iterator[Candidate]:
    terms = sample.quantities
    operands = [each for each in terms if each.name and not each.arguments and not each.role]
    groups: dict[str, Any] = {f"{each}": [each] for each in terms}
    groups |= {
        f"each of {first} and {second}": [first, second] for first, second in itertools.combinations(operands, 2)
    }
    if len(steps := [each for each in terms if each.arguments]) > 1:
        groups["every step"] = steps
    for name, group in groups.items():
        term, largest = (
            group[-1],
            max(magnitudes(sample.right[each], 1e38 if sample.statistics else np.inf).max(initial=0) for each in group),
        )
        for words, step in _OVERFLOWS.items():
            if largest > step.format.max_value and not term.is_number:
                changes = dict.fromkeys(group, mapped(_rounded, step))
                yield Candidate(Cause.INTERMEDIATE_OVERFLOW, f"{name} {words}", changes)
        cause = CAUSES[term.role].rounded if term.role or term.arguments else Cause.OPERAND_PRECISION
        narrowings = _TO_16_BITS
        if term.name and not term.is_number:  # so few bits of a constant are any round number near it
            narrowings = narrowings | _TO_8_BITS | (_ESTIMATES if term.role == "scale" else {})
        for words, step in narrowings.items():
            changes = dict.fromkeys(group, mapped(_rounded, step))
            yield Candidate(cause, f"{name} was {words}", changes, general=group == [sample.expression.result])
    for term in (each for each in sample.statistics if each.statistic.divisor > 1):
        total = sample.right[term] * term.statistic.divisor
        for words, step in _TO_16_BITS.items():
            cause = (
                Cause.INTERMEDIATE_OVERFLOW if (abs(total) > step.format.max_value).any() else Cause.OUTPUT_PRECISION
            )
            change = mapped(lambda x, step, count: _rounded(x * count, step) / count, step, term.statistic.divisor)
            yield Candidate(cause, f"the sum behind {term} was {words}", {term: change})
    inverses: dict[str, Function] = {
        words: partial(lambda step, y: _rounded(1 / y, step), step)
        for words, step in (_TO_16_BITS | _ESTIMATES).items()
    } | {"the Reciprocal instruction's estimate": lambda y: widen(reciprocal(np.asarray(y, np.float32)))}
    for term in terms:
        for words, inverse in (
            inverses.items() if term.function is np.divide and not term.arguments[1].is_number else ()
        ):
            divisor, by_inverse = term.arguments[1], partial(lambda inverse, x, y: x * inverse(y), inverse)
            explanation = f"the inverse of {divisor} was {words}"
            is_estimate = words not in _TO_16_BITS and not divisor.role and not sample.statistics
            cause = Cause.WRONG_FORMULA if is_estimate else CAUSES[divisor.role].rounded
            yield Candidate(cause, explanation, _taking(term, by_inverse))
        for words, function in _TO_INTEGERS.items() if term.role in ("zero point", "attribute") else ():
            explanation = f"{term} was made an integer, by {words}"
            yield Candidate(CAUSES[term.role].changed, explanation, {term: mapped(function)})


def _other_arguments(sample: Sample, term: Term) -> Iterator[Candidate]:
    """One use of a value takes another, or two steps come in the other order."""

    def with_argument(index: int, other: Term, values: Values, _: Term) -> Any:
        return values.apply(term, *values.of((*term.arguments[:index], other, *term.arguments[index + 1 :])))

    def reordered(index: int, values: Values, _: Term) -> Any:
        first, *rest = term.arguments[index].arguments
        return values.apply(term.arguments[index], with_argument(index, first, values, term), *values.of(tuple(rest)))

    for index, own in enumerate(term.arguments):
        if own.is_number or own not in sample.quantities or term.by_rows:
            continue
        for other in (each for each in sample.quantities if each.name and each is not own):
            if np.shape(sample.right[other]) == np.shape(sample.right[own]) and term not in other.terms():
                cause = CAUSES[term.role].changed if own.arguments or other.arguments else Cause.SWAPPED_OPERANDS
                words = f"{term} took {other} in place of {own}"
                yield Candidate(cause, words, {term: partial(with_argument, index, other)}, 12)
        if own.arguments and not own.by_rows and term not in sample.statistics and own not in sample.statistics:
            roles = {each.role for each in (*term.arguments, *own.arguments)}
            cause = Cause.WRONG_ZERO_POINT if "zero point" in roles else Cause.WRONG_FORMULA
            words = f"the last two steps of {term} came in the other order"
            yield Candidate(cause, words, {term: partial(reordered, index)}, 12)
