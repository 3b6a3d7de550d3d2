"""A statistic of a row is taken block by block, and the blocks' results are put together wrongly."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.solvers.samples import CAUSES, Candidate, Sample, mapped
from cubesim.formats.blocks import ceil_div, round_up
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Format
from cubesim.ops.vector.call import rounded_to
from cubesim.ops.vector.expressions import Changes, Term, Values

_SIZES = (*range(16, 256, 16), 8, 256, 320, 384, 512, 768, 1024, 2048, 4096, 8192)
_MOST_BLOCKS = 256
_LOG2_E = 1 / np.log(2)
_MISPLACED = {"scale": Cause.MISPLACED_SCALE, "addend": Cause.MISPLACED_BIAS, "mask": Cause.MASK_MISALIGNED}

Variant: TypeAlias = tuple[Cause, str, Changes]


def block_sizes(length: int) -> list[int]:
    """The blocks that a row may be cut into, and the pieces that several cores may take."""
    pieces = (round_up(ceil_div(length, count), unit) for count in (2, 3, 4, 8) for unit in (1, 16))
    sizes = sorted({*_SIZES, *pieces}, key=lambda size: -(size & -size) / size)
    return [size for size in sizes if size < length <= size * _MOST_BLOCKS]


def changed_blocks(sample: Sample) -> Iterator[Candidate]:
    length, statistics = sample.expression.length, sample.statistics
    statistics = [each for each in statistics if sample.right[each.arguments[0]].shape[1] == length]
    for size in block_sizes(length):
        for cause, words, changes in (*_misread_operands(sample, size), *_compounded(sample, statistics[:1], size)):
            yield Candidate(cause, f"with blocks of {size}, {words}", changes, 12)
        for term in statistics:
            later = [each for each in statistics if term in each.terms()[:-1]]
            family = _scans if term.statistic.running else _merges
            for cause, words, changes in family(sample, term, later, size):
                yield Candidate(cause, f"with blocks of {size}, {words}", changes, 12)
        if statistics and sample.expression.rows.length == length and not statistics[0].statistic.running:
            cause = Cause.MISSING_RESCALE if _is_peak(statistics[0], statistics[1:]) else Cause.DROPPED_K_RANGE
            explanation = f"each block of {size} took {' and '.join(map(str, statistics))} of its own values alone"
            yield Candidate(cause, explanation, dict.fromkeys(statistics, partial(_of_own_block, size)), 12)


def _misread_operands(sample: Sample, size: int) -> Iterator[Variant]:
    """A scale, an addend or a mask lacks the block's offset, or reaches only some blocks."""

    def only_in(kept: np.ndarray, values: Values, term: Term) -> np.ndarray:
        return np.where(kept, values.own(term), term.role == "scale")

    columns = np.arange(sample.expression.length)
    operands = [each for each in sample.terms if each.role in _MISPLACED and each.by_rows and not each.arguments]
    operands = [each for each in operands if sample.right[each].shape[1] == len(columns)]
    for group in [*([each] for each in operands), *([operands] if len(operands) > 1 else [])]:
        words = f"each read {' and '.join(map(str, group))} at the first one's offset"
        yield _MISPLACED[group[0].role], words, dict.fromkeys(group, mapped(np.take, columns % size, 1))
    for term in operands:
        for words, kept in (("all but the first", columns < size), ("the last", columns < columns[-1] // size * size)):
            yield CAUSES[term.role].missing, f"{term} was left out of {words}", {term: partial(only_in, kept)}


def _compounded(sample: Sample, statistics: list[Term], size: int) -> Iterator[Variant]:
    """A change to the scale that belongs before the loop over the blocks lies inside it."""
    steps = np.arange(sample.expression.length)[None] // size
    for term in (each for first in statistics for each in first.terms() if each.is_number and each.role == "scale"):
        words = f"{term} was multiplied by log2(e) again in each"
        yield Cause.WRONG_SCALE, words, {term: mapped(np.multiply, _LOG2_E**steps)}


def _is_peak(term: Term, later: list[Term]) -> bool:
    """Whether it is the maximum that a softmax subtracts."""
    return term.statistic.ufunc is np.maximum and any(each.statistic.ufunc is np.add for each in later)


def _by_block(size: int, values: Values, term: Term) -> np.ndarray:
    """[rows, blocks]: each block's sum or extreme."""
    terms = values[term.arguments[0]]
    return term.statistic.ufunc.reduceat(terms, np.arange(0, terms.shape[1], size), 1)


def _spread(size: int, by_block: np.ndarray, values: Values, term: Term) -> np.ndarray:
    # A kernel keeps a block of -Inf from subtracting it from itself.
    return np.maximum(by_block, -FLOAT32.max_value).repeat(size, 1)[:, : values[term.arguments[0]].shape[1]]


def _in_each_block(size: int, values: Values, term: Term) -> np.ndarray:
    """[rows, blocks]: each block's statistic, as if it were a row."""
    length = values[term.arguments[0]].shape[1]
    counts = np.minimum(length - np.arange(0, length, size), size) if term.statistic.divisor > 1 else 1
    return _by_block(size, values, term) / counts


def _of_own_block(size: int, values: Values, term: Term) -> np.ndarray:
    return _spread(size, _in_each_block(size, values, term), values, term)


def _so_far(size: int, values: Values, term: Term) -> np.ndarray:
    return _spread(size, np.maximum.accumulate(_by_block(size, values, term), 1), values, term)


def _merged_in_other_base(size: int, factor: float, values: Values, term: Term) -> np.ndarray:
    powers = values.own(term)
    sums = np.add.reduceat(powers, np.arange(0, powers.shape[1], size), 1) + 1e-300
    return powers * (sums ** (factor - 1)).repeat(size, 1)[:, : powers.shape[1]]


def _narrow_total(format: Format, by_block: np.ndarray) -> np.ndarray:
    """[rows, blocks]: the running totals, each rounded."""
    totals = np.zeros((len(by_block), by_block.shape[1] + 1))
    for block in range(by_block.shape[1]):
        totals[:, block + 1] = rounded_to(format, totals[:, block] + by_block[:, block])
    return totals[:, 1:]


def _merges(sample: Sample, term: Term, later: list[Term], size: int) -> Iterator[Variant]:
    def only_in(other: Term, change: Callable[[Values, Term], Any]) -> Changes:
        return {other: lambda values, _: values.changed({term: change})[other]}

    def merged(function: Callable[[np.ndarray], np.ndarray]) -> Changes:
        return {term: lambda values, _: function(_by_block(size, values, term))[:, None] / term.statistic.divisor}

    if _is_peak(term, later):
        total = later[0]
        kept: Changes = {total: lambda values, other: values.right[other]}
        for words, change in (("the maximum so far", _so_far), ("the block's own maximum", _of_own_block)):
            change, words = partial(change, size), f"each took {words}, and"
            yield Cause.MISSING_RESCALE, f"{words} the sum was not rescaled", only_in(total, change)
            if sample.expression.rows.length > 1:
                yield Cause.MISSING_RESCALE, f"{words} the output was not rescaled", {term: change, **kept}
                yield Cause.MISSING_RESCALE, f"{words} neither the output nor the sum was rescaled", {term: change}
        for factor, words in ((_LOG2_E, "2 for base e"), (np.log(2), "e for base 2")) if sample.is_attention else ():
            changes: Changes = {total.arguments[0]: partial(_merged_in_other_base, size, factor)}
            yield Cause.MISSING_RESCALE, f"they were merged by log-sum-exps in base {words}", changes
        if sample.is_attention and sample.expression.rows.length > 1:
            words = "they were merged by log-sum-exps, and never divided by the sum of their weights"
            yield Cause.MISSING_STEP, words, {total: lambda *at: _by_block(size, *at).max(1, keepdims=True)}
        for index, words in ((0, "first"), (-1, "last")) if not sample.is_faint else ():
            peak = partial(lambda index, values, _: _by_block(size, values, term)[:, index, None], index)
            changes = {term: peak, total.arguments[0]: mapped(partial(rounded_to, FLOAT32))}
            yield Cause.INTERMEDIATE_OVERFLOW, f"only the {words} one's maximum was subtracted before exp", changes
        return
    if term.statistic.ufunc is not np.add:
        return
    if (length := term.statistic.divisor) > 1:
        words = f"the sum behind {term} was divided by {round_up(length, size)}, not {length}"
        yield Cause.WRONG_DIVISOR, words, {term: mapped(np.multiply, length / round_up(length, size))}
        means = {term: lambda values, _: _in_each_block(size, values, term).mean(1, keepdims=True)}
        yield Cause.WRONG_DIVISOR, f"{term} was the plain average of the blocks', though the last is shorter", means
        for other in later:
            words = f"{other} was taken about each block's own mean, and their differences were left out"
            yield Cause.WRONG_FORMULA, words, only_in(other, partial(_of_own_block, size))
    for format in (FLOAT16, BFLOAT16) if sample.is_faint else ():
        running = partial(lambda format, sums: _narrow_total(format, sums)[:, -1], format)
        yield Cause.NARROW_ACCUMULATOR, f"{term} was added up in {format}", merged(running)
        rounded = partial(lambda format, sums: rounded_to(format, sums).sum(1), format)
        yield Cause.OUTPUT_PRECISION, f"their parts of {term} were rounded to {format}", merged(rounded)


def _scans(sample: Sample, term: Term, later: list[Term], size: int) -> Iterator[Variant]:
    """Each block of a running sum starts from a carry."""

    def carrying(function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Changes:
        """`function` takes the blocks' sums and their last values, and gives what each hands on."""

        def change(values: Values, _: Term) -> np.ndarray:
            sums, terms = _by_block(size, values, term), values[term.arguments[0]]
            lasts = terms.take(np.arange(1, sums.shape[1] + 1) * size - 1, 1, mode="clip")
            return values.own(term) + _spread(size, _delayed(function(sums, lasts) - sums.cumsum(1)), values, term)

        return {term: change}

    variants: list[tuple[Cause, str, Callable[[np.ndarray, np.ndarray], np.ndarray]]] = [
        (Cause.DROPPED_K_RANGE, "each started again from 0", lambda sums, _: 0 * sums),
        (Cause.DROPPED_K_RANGE, "the carry was the sum of the block before alone", lambda sums, _: sums),
        (Cause.DROPPED_K_RANGE, "the carry lacked each one's last value", lambda sums, lasts: (sums - lasts).cumsum(1)),
        (Cause.DOUBLED_K_RANGE, "the carry took each one's last value twice", lambda x, lasts: (x + lasts).cumsum(1)),
        (Cause.DOUBLED_K_RANGE, "the carry was added twice", lambda sums, _: 2 * sums.cumsum(1)),
        (Cause.DOUBLED_K_RANGE, "the carry held the block's own sum", lambda sums, _: np.roll(sums.cumsum(1), -1, 1)),
        (Cause.STALE_BUFFER, "the carry was one block old", lambda sums, _: _delayed(sums.cumsum(1))),
    ]
    for format in (FLOAT16, BFLOAT16):
        narrow = partial(lambda format, sums, _: _narrow_total(format, sums), format)
        variants.append((Cause.NARROW_ACCUMULATOR, f"the carry was kept in {format}", narrow))
    return ((cause, words, carrying(function)) for cause, words, function in variants)


def _delayed(x: np.ndarray) -> np.ndarray:
    return np.hstack([np.zeros((len(x), 1)), x[:, :-1]])
