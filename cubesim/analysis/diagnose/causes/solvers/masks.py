"""Solve for the mask that attention really applied."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import TILE_SIZES, Patch, finite, rms, spread
from cubesim.analysis.diagnose.causes.solvers.k_range import best_range, running_sums
from cubesim.analysis.diagnose.causes.solvers.queries import Mask, Queries, masked, promising, reweighted
from cubesim.ops.products import Head, dots
from cubesim.report.display import counted

_HEAVY = 1e9  # a range's weight, beside which the 1 that `best_range` adds to it is nothing
_SHIFTS = (1, -1, 2, -2, 16, -16)
_PARTLY_IGNORED: dict[str, Mask] = {
    "The mask was ignored": lambda each: np.zeros_like(each.hidden),
    "The mask was ignored, though the sequence's length was not": lambda each: each.keys >= each.length,
    "The window's start was ignored": lambda each: each.with_edges(0 * each.first, each.end),
    "No key after a query's own was hidden": lambda each: each.with_edges(each.first, np.array(each.length)),
}


def other_masks(patch: Patch) -> Iterator[Hypothesis]:
    """Masks with no range to fit, and the mask's edges moved by any amount."""
    if not isinstance(patch.matrix.form, Head):
        return
    few = Queries(patch.thinned(4, 32))
    for cause, explanation, mask in (*_usual_masks(few), *_moved_edges(few)):
        weights = partial(masked, mask)
        if (cause is Cause.MASK_IGNORED or mask(few).any()) and promising(few, weights):
            tail_only = cause is Cause.MASK_IGNORED and few.hides_only_a_tail
            if tail_only and few.length == few.head.length:
                cause, explanation = Cause.UNMASKED_TAIL, "The keys past each sequence's end were not masked"
            yield Hypothesis(cause, explanation, reweighted(weights), freedom=8, second_choice=tail_only)


def _usual_masks(few: Queries) -> Iterator[tuple[Cause, str, Mask]]:
    def causal(shift: Callable[[Queries], int], own: bool) -> Mask:
        return lambda each: (each.keys > each.rows[:, None] + shift(each)) | (each.hidden & own)

    corners = {"top left": lambda each: 0, "bottom right": lambda each: each.length - len(each.head.q)}
    for corner, lag in corners.items():
        cause = Cause.MASK_MISALIGNED if few.hidden.any() or len(few.head.q) == 1 else Cause.WRONG_MASK
        for own in (False, True):
            yield cause, f"A causal mask was aligned to the {corner} corner", causal(lag, own)
    if not few.hidden.any():
        return
    for explanation, mask in _PARTLY_IGNORED.items():
        yield Cause.MASK_IGNORED, explanation, mask
    yield Cause.WRONG_MASK, "The mask was inverted", lambda each: ~each.hidden
    for shift in _SHIFTS:
        explanation = f"The mask was read {counted(abs(shift), 'key')} too {'early' if shift > 0 else 'late'}"
        yield Cause.MASK_MISALIGNED, explanation, partial(_rolled, shift)
    for size in (size for size in TILE_SIZES if size < len(few.keys) and not few.hides_only_a_tail):
        for cause, explanation, by_blocks in _BY_BLOCKS:
            yield cause, explanation.format(size), partial(by_blocks, size)


def _rolled(shift: int, queries: Queries) -> np.ndarray:
    return np.roll(queries.hidden, shift, 1)


def _last_block_seen(size: int, queries: Queries) -> np.ndarray:
    return queries.with_edges(queries.first, np.minimum(queries.end + -queries.end % size, queries.length))


def _first_block_seen(size: int, queries: Queries) -> np.ndarray:
    return queries.with_edges(queries.first // size * size, queries.end)


def _last_block_skipped(size: int, queries: Queries) -> np.ndarray:
    return queries.with_edges(queries.first, queries.end // size * size)


def _first_block_skipped(size: int, queries: Queries) -> np.ndarray:
    return queries.with_edges(queries.first + -queries.first % size, queries.end)


def _by_key_in_block(size: int, queries: Queries) -> np.ndarray:
    return queries.hidden[:, queries.keys % size]


def _by_query_in_block(size: int, queries: Queries) -> np.ndarray:
    return queries.hidden_from(queries.rows % size)


_BY_BLOCKS = (
    (Cause.MASK_IGNORED, "The mask was not applied inside a query's last block of {} keys", _last_block_seen),
    (Cause.MASK_IGNORED, "The mask was not applied inside a query's first block of {} keys", _first_block_seen),
    (Cause.DROPPED_KEY_BLOCK, "Each query's last, partly hidden block of {} keys was left out", _last_block_skipped),
    (Cause.DROPPED_KEY_BLOCK, "Each query's first, partly hidden block of {} keys was left out", _first_block_skipped),
    (Cause.MASK_MISALIGNED, "Every block of {} keys took the first block's mask", _by_key_in_block),
    (Cause.MASK_MISALIGNED, "Every block of {} queries took the first block's mask", _by_query_in_block),
)


def _moved_edges(few: Queries) -> Iterator[tuple[Cause, str, Mask]]:
    """Running sums give the output for every shift of the first visible key, of the last, or of both."""
    if few.hides_only_a_tail or not (usable := (~few.hidden).any(1)).any():
        return
    inside = few.hidden & (few.keys >= few.first) & (few.keys < few.end)
    weights = np.where(inside, 0, few.unmasked_weights)[usable]
    masses = running_sums(weights)
    sums = np.stack([running_sums(row * few.values) for row in weights])  # [rows, columns, keys + 1]
    shifts = np.arange(-len(few.keys), len(few.keys))
    for words, moves in (("last", (0, 1)), ("first", (1, 0)), ("first and last", (1, 1))):
        if moves[0] and not few.first.any():
            return  # there is no window
        first, end = (
            np.clip(edge[usable] + move * shifts, 0, len(few.keys))
            for edge, move in zip((few.first, few.end), moves, strict=True)
        )
        total = np.take_along_axis(masses, end, 1) - np.take_along_axis(masses, first, 1)
        outputs = np.take_along_axis(sums, end[:, None], 2) - np.take_along_axis(sums, first[:, None], 2)
        misfits = np.square(finite(outputs / total[:, None]) - few.target[usable, :, None]).sum((0, 1))
        if shift := int(min(shifts[misfits <= np.nanmin(misfits)], key=abs, default=0)):
            explanation = f"Each query's {words} visible key lay {abs(shift)} too {'late' if shift > 0 else 'early'}"
            yield Cause.MASK_MISALIGNED, explanation, partial(_with_edges_moved, moves[0] * shift, moves[1] * shift)


def _with_edges_moved(first: int, end: int, queries: Queries) -> np.ndarray:
    starts = queries.first + first
    if first > 0 and (queries.first == 0).any():
        # A window that reaches back past the first key has its edge before that.
        lags = (queries.first - queries.rows[:, None])[queries.first > 0]
        starts = np.where(queries.first > 0, starts, queries.rows[:, None] + lags[0] + first) if len(lags) else starts
    return queries.with_edges(starts, queries.end + end)


def hidden_first_blocks(patch: Patch) -> Iterator[Hypothesis]:
    """While every key so far is hidden by -Inf, the running maximum is -Inf too, and their difference NaN."""
    if not isinstance(patch.matrix.form, Head) or not np.isnan(patch.device).any():
        return

    def predict(size: int, patch: Patch) -> np.ndarray | None:
        if not isinstance(patch.matrix.form, Head):
            return None
        return np.where(Queries(patch).hidden[:, :size].all(1, keepdims=True), np.nan, patch.unrounded)

    for size in TILE_SIZES:
        explanation = f"Queries whose first {size} keys are all hidden give NaN, from -Inf less a maximum of -Inf"
        yield Hypothesis(Cause.WRONG_MASK, explanation, partial(predict, size), freedom=4)


def own_edges(patch: Patch) -> Iterator[Hypothesis]:
    """Solve for each query alone which range of keys it saw."""
    if not isinstance(patch.matrix.form, Head) or patch.matrix.shape[1] < 16:
        return
    few = Queries(Patch(patch.mismatch, patch.matrix, patch.thinned(4, 1).rows, spread(patch.matrix.shape[1], 32)))
    weights = np.where(few.hidden & (few.keys >= few.first) & (few.keys < few.end), 0, few.unmasked_weights)
    weights = weights / weights.sum(1, keepdims=True) * _HEAVY
    ranges = [
        best_range(running_sums(row * (few.values - target[:, None])), 0 * target, running_sums(row[None])[0])
        for row, target in zip(weights, few.target, strict=True)
    ]
    first, end, _ = np.transpose(ranges)[..., None]
    seen = weights * (few.keys >= first) * (few.keys < end)
    errors = rms(few.patch.error, 1)
    left = rms(dots(seen / seen.sum(1, keepdims=True), few.values) - few.target, 1)
    if len(left) > 1 and (fits := left <= np.minimum(rms(few.patch.slack, 1) + errors / 64, errors / 4)).mean() > 0.5:
        row = fits.argmax()
        explanation = (
            f"Each query saw another range of keys: query {few.rows[row]} saw {first[row, 0]:.0f}:{end[row, 0]:.0f}, "
            f"not {few.first[row, 0]}:{few.end[row, 0]}"
        )
        inverted = np.median(((seen > 0) * few.weights).sum(1)) < 0.25
        cause = Cause.WRONG_MASK if inverted or few.hides_only_a_tail else Cause.MASK_MISALIGNED
        yield Hypothesis(cause, explanation, support="Those ranges reproduce the sampled queries.")
