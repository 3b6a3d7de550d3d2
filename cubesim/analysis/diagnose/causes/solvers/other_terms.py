"""The statistic that a row used took in fewer of that row's terms, or more."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import FITTED, simplest
from cubesim.analysis.diagnose.causes.mismatch import finite, rms
from cubesim.analysis.diagnose.causes.solvers.block_steps import block_sizes
from cubesim.analysis.diagnose.causes.solvers.k_range import best_range, edge_freedom, running_sums
from cubesim.analysis.diagnose.causes.solvers.samples import Candidate, Sample, mapped
from cubesim.analysis.diagnose.causes.solvers.statistics import Used
from cubesim.ops.vector.expressions import Change, Term, Values


def other_terms(used: Used) -> Iterator[Candidate]:
    if used.terms.shape[1] > 1:
        yield from _other_divisor(used)
        yield from _padded(used)
        yield from _summed_ranges(used) if used.term.statistic.ufunc is np.add else _extreme_ranges(used)


def _multiple(used: Used, basis: np.ndarray) -> float:
    """The multiple of `basis` that the statistic's error is, or 0."""
    x, y = finite(basis * used.weights), finite((used.solved - used.own) * used.weights)
    ratio, doubt = x @ y / (x @ x), np.linalg.norm(x * used.doubt * used.weights) / (x @ x) / 2
    fits = np.isfinite(ratio + doubt) and rms(y - ratio * x) < rms(y) / 2
    return simplest(ratio - doubt, ratio + doubt) if fits else 0


def _other_divisor(used: Used) -> Iterator[Candidate]:
    length = used.term.statistic.divisor
    if length > 1 and (ratio := 1 + _multiple(used, used.own)) not in (0, 1):
        exact = length / ratio
        for divisor in filter(None, dict.fromkeys((*(round(exact / unit) * unit for unit in (64, 16, 1)), exact))):
            is_whole = divisor == round(divisor)
            cause = Cause.WRONG_DIVISOR if is_whole or abs(ratio - 1) > 2**-8 else Cause.ROUNDED_SCALE
            words = f"the sum behind {{}} was divided by {divisor:.6g}, not {length}"
            for each in used.candidates(cause, words, mapped(np.multiply, length / divisor), 8 if is_whole else FITTED):
                yield each._replace(general=not is_whole)


def _joined(extra: Callable[[Values, Term], Any]) -> Change:
    """The statistic takes in one more term."""

    def change(values: Values, term: Term) -> np.ndarray:
        statistic = term.statistic
        return statistic.ufunc(values.own(term), extra(values, term) / statistic.divisor)

    return change


def _padding(sample: Sample, source: Callable[[Values, Term], Any], values: Values, term: Term) -> np.ndarray:
    """The terms that other operands give under this row's earlier statistics."""
    changes: dict[Term, Change] = {each: source for each in term.terms() if each.by_rows and not each.arguments}
    changes |= {each: lambda _, other: values[other] for each in sample.statistics if each is not term}
    return np.broadcast_to(Values(values.rows, changes)[term.arguments[0]], values[term.arguments[0]].shape)


def _padded(used: Used) -> Iterator[Candidate]:
    sample, ufunc, length = used.sample, used.term.statistic.ufunc, used.terms.shape[1]
    zeros = partial(_padding, sample, lambda values, term: np.zeros((len(values.rows), length)))
    sources: dict[str, Callable[[Values, Term], np.ndarray]] = {
        "zeros": lambda values, term: zeros(values, term)[:, :1],
        "copies of its last value": lambda values, term: values[term.arguments[0]][:, -1:],
        "terms of 1": lambda values, _: np.ones((len(values.rows), 1)),
    }
    for words, source in sources.items() if ufunc is np.add else ():
        count = round(_multiple(used, source(used.values, used.term)[:, 0] / used.term.statistic.divisor))
        if count == 1 or (0 < count != length and (length + count) % 8 == 0):
            change = _joined(partial(lambda count, source, *at: count * source(*at), count, source))
            words = f"the padding of each row, {count} {words}, went into {{}}"
            yield from used.candidates(Cause.UNMASKED_TAIL, words, change)
    if ufunc is not np.add:
        value = float(np.median(used.solved[used.wrong]))
        value = simplest(value - np.median(used.doubt), value + np.median(used.doubt))
        words = f"{{}} took in the number {value:.6g}, from padding or as its starting value"
        yield from used.candidates(Cause.UNMASKED_TAIL, words, _joined(lambda *_: value), FITTED * bool(value))

    def next_rows(values: Values, term: Term) -> np.ndarray:
        following = np.minimum(values.rows + 1, sample.expression.count - 1)
        return _padding(sample, lambda _, each: each.function(following), values, term)

    totals = ufunc(
        used.own[:, None], ufunc.accumulate(next_rows(used.values, used.term), 1) / used.term.statistic.divisor
    )
    shares = used.matches(totals.T) + ((length + 1 + np.arange(length)) % 8 == 0) / 100
    if shares.max() > 0.5:
        count = int(shares.argmax()) + 1
        change = _joined(lambda *at: ufunc.reduce(next_rows(*at)[:, :count], 1, keepdims=True))
        yield from used.candidates(Cause.UNMASKED_TAIL, f"{{}} ran on over {count} values of the next row", change)


def _of_terms(chosen: np.ndarray, own_divisor: bool = False) -> Change:
    def change(values: Values, term: Term) -> np.ndarray:
        statistic = term.statistic
        terms = values[term.arguments[0]]
        statistic = replace(statistic, divisor=len(chosen)) if own_divisor else statistic
        return statistic(terms[:, chosen]) if chosen.max() < terms.shape[1] else values.own(term)

    return change


def _summed_ranges(used: Used) -> Iterator[Candidate]:
    length, divisor = used.terms.shape[1], used.term.statistic.divisor
    sums, every = running_sums(finite(used.terms)) / divisor, np.arange(length)
    target = finite((used.solved - used.own) * used.weights)
    for sign in (-1, 1):
        start, stop, misfit = best_range(sums * used.weights[:, None], sign * target)
        if misfit > target @ target / 4 or stop - start == length:
            continue
        freedom, words = 8 + edge_freedom(start, stop, length), f"terms {start}:{stop} of {length}"
        if sign < 0:
            change = _of_terms(np.delete(every, np.s_[start:stop]))
            cause = Cause.DROPPED_KEY_BLOCK if used.sample.is_attention else Cause.DROPPED_K_RANGE
            yield from used.candidates(cause, f"{words} were left out of {{}}", change, freedom)
            continue
        change = _of_terms(np.append(every, every[start:stop]))
        cause, words = Cause.DOUBLED_K_RANGE, words + " went into {} twice"
        if any(stop % size == 0 and stop - start == -length % size for size in block_sizes(length)):
            cause, words = Cause.UNMASKED_TAIL, words + ", as when the last block is not cleared, or is moved back"
        yield from used.candidates(cause, words, change, freedom)
    if divisor > 1 and (shares := used.matches((sums[:, 1:] * divisor / (every + 1)).T)).max() > 0.5:
        kept = int(shares.argmax()) + 1
        words = f"{{}} saw only the first {kept} of {length} values"
        yield from used.candidates(Cause.DROPPED_K_RANGE, words, _of_terms(every[:kept], True))
    for size in block_sizes(length):
        by_block = np.add.reduceat(finite(used.terms), every[::size], 1)[:, : min(length // size, 32)] / divisor
        shares = used.matches(used.own + by_block.T[None] - by_block.T[:, None])
        if shares.max() > 0.75 and np.count_nonzero(used.wrong) > 2:
            lost, taken = (int(each) * size for each in np.unravel_index(shares.argmax(), shares.shape))
            words = f"{{}} took terms {taken}:{taken + size} in place of {lost}:{lost + size}"
            change = _of_terms(np.where(every // size == lost // size, every + taken - lost, every))
            yield from used.candidates(Cause.STALE_BUFFER, words, change)


def _extreme_ranges(used: Used) -> Iterator[Candidate]:
    """What lies beyond the extreme that was used cannot have taken part."""
    beyond = (
        abs(used.term.statistic.ufunc(used.terms, used.solved[:, None]) - used.solved[:, None]) > used.doubt[:, None]
    )
    unseen, length = np.flatnonzero(beyond[used.wrong].any(0)), used.terms.shape[1]
    for unit in (128, 32, 16, 8, 1) if len(unseen) else ():
        first, end = unseen[0] // unit * unit, min(unseen[-1] + 1 + ~unseen[-1] % unit, length)
        for start, stop in ((first, length), (0, end), (first, end)):
            if stop - start < length:
                words = f"values {start}:{stop} of {length} were left out of {{}}"
                change = _of_terms(np.delete(np.arange(length), np.s_[start:stop]))
                yield from used.candidates(Cause.DROPPED_K_RANGE, words, change, 8 + edge_freedom(start, stop, length))
