"""Solve for a range of keys that attention left out or should have, padding included."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import FITTED, Hypothesis, runs
from cubesim.analysis.diagnose.causes.mismatch import TILE_SIZES, Patch, rms
from cubesim.analysis.diagnose.causes.solvers.k_range import best_range, edge_freedom, running_sums
from cubesim.analysis.diagnose.causes.solvers.queries import SIDES, Queries, masked, reweighted, sequence_of
from cubesim.formats.blocks import in_blocks, round_up
from cubesim.formats.convert import widen
from cubesim.ops.products import Head, dots

_MOST_TERMS = 1 << 19


def key_ranges(patch: Patch) -> Iterator[Hypothesis]:
    """One range of keys was left out, taken twice, or seen though hidden."""
    if not isinstance(patch.matrix.form, Head):
        return
    length = patch.matrix.k
    rows = max(1, min(len(patch.rows), 8, _MOST_TERMS // (32 * length)))
    few = Queries(patch.thinned(rows, max(32, min(256, _MOST_TERMS // length) // rows)))
    # The output is the mean of the values, so their weighted distances from it add up to nothing.
    distances = few.values - few.target[:, :, None]
    target = -np.einsum("rk,rck->rc", few.weights, distances).reshape(-1)
    changes = {-1: -few.weights, 1: few.weights, 0: few.unmasked_weights * few.hidden}
    for sign, change in changes.items():
        if not change.any():
            continue
        sums = running_sums((change[:, None] * distances).reshape(-1, length))
        start, stop, misfit = best_range(sums, target, running_sums(change).mean(0))
        if misfit < 0.7 * (target @ target):
            yield from _named_range(few, sign, start, stop, change)


def _named_range(few: Queries, sign: int, start: int, stop: int, change: np.ndarray) -> Iterator[Hypothesis]:
    length = len(few.keys)
    for first, end in _readings(np.flatnonzero(change.any(0)), start, stop, length):
        keys, predict = f"{first}:{end} of {length}", reweighted(partial(_with_range, sign, first, end))
        paddings = {-few.length % size for size in TILE_SIZES}
        if sign < 0:
            cause, keys = Cause.DROPPED_KEY_BLOCK, f"{first}:{min(end, few.length)} of {few.length}"
            explanation = f"Keys {keys} were left out"
        elif sign > 0 and end - first in paddings and not end % TILE_SIZES[0]:
            cause, explanation = Cause.UNMASKED_TAIL, f"The padding was not masked, and still held keys {keys}"
        elif sign > 0:
            cause, explanation = Cause.DOUBLED_K_RANGE, f"Keys {keys} were counted twice"
        elif not few.hidden[:, first : few.length].any():
            cause, explanation = (
                Cause.UNMASKED_TAIL,
                f"Keys {few.length}:{end}, past the sequence's end, were not masked",
            )
            for size in (size for size in TILE_SIZES if end == min(round_up(few.length, size), length)):
                words = f"The keys past each sequence's end were not masked, up to a multiple of {size}"
                yield Hypothesis(cause, words, reweighted(partial(masked, partial(_with_tail, size))), freedom=4)
        else:
            cause, explanation = Cause.MASK_IGNORED, f"The mask was ignored for keys {keys}"
        yield Hypothesis(cause, explanation, predict, freedom=4 + edge_freedom(first, end, length))


def _readings(telling: np.ndarray, start: int, stop: int, length: int) -> list[tuple[int, int]]:
    """The sampled queries tell only of some keys, so a range may reach further: to aligned edges, or all the way."""
    before, inside, after = np.split(telling, np.searchsorted(telling, [start, stop]))
    if not len(inside):
        return []
    firsts, ends = (
        range(before.max(initial=-1) + 1, inside[0] + 1),
        range(inside[-1] + 1, after.min(initial=length) + 1),
    )
    aligned = max(firsts, key=lambda edge: edge & -edge or length), max(ends, key=lambda edge: edge & -edge)
    return list(dict.fromkeys([aligned, (firsts[0], ends[-1])]))


def _with_tail(size: int, queries: Queries) -> np.ndarray:
    return queries.hidden & ((queries.keys < queries.length) | (queries.keys >= round_up(queries.length, size)))


def _with_range(sign: int, start: int, stop: int, queries: Queries) -> np.ndarray:
    inside = (queries.keys >= start) & (queries.keys < stop)
    if sign > 0:
        return queries.head.softmax(queries.scores + np.log(2) * inside, queries.rows)
    return masked(lambda each: each.hidden | inside if sign else each.hidden & ~inside, queries)


def padded_keys(patch: Patch) -> Iterator[Hypothesis]:
    """The last block was filled up with zeros, or with what lies next in memory, and that was not masked."""
    if not isinstance(patch.matrix.form, Head):
        return
    few = Queries(patch.thinned(4, 32))

    def predict(size: int, source: int, patch: Patch) -> np.ndarray | None:
        if not isinstance(patch.matrix.form, Head):
            return None
        queries, products = Queries(patch), patch.mismatch.products
        count = -queries.length % size
        scores, values = np.zeros((len(patch.rows), count)), np.zeros((count, len(patch.columns)))
        if source < 0:
            last = slice(queries.length - 1, queries.length)
            scores, values = scores + queries.logits[:, last], values + queries.values[:, last].T
        elif source and patch.matrix.number + source < len(products):
            following = products[patch.matrix.number + source].form
            assert isinstance(following, Head)
            keys, values = (widen(x[:count]) for x in following.keys_and_values())
            scores, values = queries.head.scores(patch.rows, keys), values[:, patch.columns]
        extra = np.exp(scores - queries.log_sums)
        return (patch.unrounded + dots(extra, values.T)) / (1 + extra.sum(1, keepdims=True))

    # What follows in memory is another key head's, or with heads inside the sequence, the next sequence's.
    labels = [sequence_of(each) for each in patch.mismatch.products]
    sources = {0: "zeros", -1: "copies of the last key"}
    sources |= dict.fromkeys((1, 2, 4, 8, labels.count(labels[0])), "the keys that follow in memory")
    sizes = {-few.length % size: size for size in (*TILE_SIZES[::-1], 192, 96, 48, 8) if few.length % size}
    for size, source in itertools.product(sizes.values(), sources):
        values = predict(size, source, few.patch)
        if values is not None and rms(values - few.patch.device) < 0.85 * rms(few.patch.error):
            explanation = f"The {few.length} keys were padded to a multiple of {size} with {sources[source]}, unmasked"
            yield Hypothesis(Cause.UNMASKED_TAIL, explanation, partial(predict, size, source), freedom=FITTED / 2)


def stale_keys(patch: Patch) -> Iterator[Hypothesis]:
    """Some blocks of keys, of values or of both were those of one or two blocks away."""
    if not isinstance(patch.matrix.form, Head):
        return
    few = Queries(patch.thinned(4 if patch.matrix.k <= 4096 else 1, 128))
    length, gaps = len(few.keys), few.target - dots(few.weights, few.values)
    best: list[tuple[float, int, int, str, np.ndarray]] = []
    for size in (size for size in TILE_SIZES if size < length and length // size <= gaps.size):
        weights, values = in_blocks(few.unmasked_weights, size), in_blocks(few.values, size)
        visible, own = in_blocks(~few.hidden, size), np.arange(weights.shape[1])
        right = _pulls(weights * visible, values, few.target)
        for shift in (-1, 1, -2, 2):
            source = np.where((own + shift >= 0) & (own + shift < len(own)), own + shift, own)
            for name, (keys_from, values_from) in SIDES.items():
                changes = (
                    _pulls(
                        weights[:, source if keys_from else own] * visible,
                        values[:, source if values_from else own],
                        few.target,
                    )
                    - right
                )
                gains = 2 * dots(changes, gaps.reshape(1, -1))[:, 0] - np.square(changes).sum(1)
                for chosen in (gains > np.square(changes).sum(1) / 4, (gains == gains.max()) & (gains > 0)):
                    if chosen.any():
                        best.append((rms(changes[chosen].sum(0) - gaps.reshape(-1)), size, shift, name, chosen))
    for misfit, size, shift, name, chosen in sorted(best, key=lambda each: each[0])[:1]:
        stale = np.flatnonzero(chosen.repeat(size)[:length])
        used = np.minimum(stale + shift * size, length - 1)
        if misfit < 0.7 * rms(gaps):
            explanation = f"The {name} {runs(np.unique(used))} were used in place of {runs(stale)}"
            predict = partial(_with_other_keys, length, stale, used, *SIDES[name])
            yield Hypothesis(Cause.STALE_BUFFER, explanation, predict, freedom=FITTED + int(chosen.sum()))


def _pulls(weights: np.ndarray, values: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """[blocks, rows * columns]: each block's weighted distances from the outputs."""
    weights = weights.swapaxes(0, 1)
    return (dots(weights, values.swapaxes(0, 1)) - weights.sum(2, keepdims=True) * outputs).reshape(len(weights), -1)


def _with_other_keys(
    length: int, stale: np.ndarray, used: np.ndarray, keys: bool, values: bool, patch: Patch
) -> np.ndarray | None:
    if not isinstance(patch.matrix.form, Head) or patch.matrix.k != length:
        return None
    queries, order = Queries(patch), np.arange(length)
    order[stale] = used
    weights = queries.head.softmax(queries.scores[:, order], patch.rows) if keys else queries.weights
    return patch.unrounded + dots(weights, queries.values[:, order] if values else queries.values) - patch.total
