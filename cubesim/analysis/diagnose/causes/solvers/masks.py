"""Solve for the mask that attention really applied."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import TILE_SIZES, Patch, finite
from cubesim.analysis.diagnose.causes.solvers.k_range import running_sums
from cubesim.analysis.diagnose.causes.solvers.queries import Mask, Queries, masked, promising, reweighted
from cubesim.ops.products import Head

_SHIFTS = (1, -1, 2, -2, 16, -16)


def other_masks(patch: Patch) -> Iterator[Hypothesis]:
    """Masks with no range to fit, and the mask's edges moved by any amount."""
    if not isinstance(patch.matrix.form, Head):
        return
    few = Queries(patch.thinned(4, 32))
    for cause, explanation, mask in (*_usual_masks(few), *_moved_edges(few)):
        weights = partial(masked, mask)
        if promising(few, weights):
            tail_only = cause is Cause.MASK_IGNORED and few.hides_only_a_tail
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
    yield Cause.MASK_IGNORED, "The mask was ignored", lambda each: np.zeros_like(each.hidden)
    yield (
        Cause.MASK_IGNORED,
        "The mask was ignored, though the sequence's length was not",
        lambda each: each.keys >= each.length,
    )
    yield Cause.MASK_IGNORED, "The window's start was ignored", lambda each: each.hidden & (each.keys >= each.first)
    yield (
        Cause.MASK_IGNORED,
        "No key after a query's own was hidden",
        lambda each: each.hidden & ((each.keys < each.end) | (each.keys >= each.length)),
    )
    yield Cause.WRONG_MASK, "The mask was inverted", lambda each: ~each.hidden
    for shift in _SHIFTS:
        explanation = (
            f"The mask was read {abs(shift)} key{'s' if abs(shift) > 1 else ''} too {'early' if shift > 0 else 'late'}"
        )
        yield Cause.MASK_MISALIGNED, explanation, partial(lambda shift, each: np.roll(each.hidden, shift, 1), shift)
    for size in (size for size in TILE_SIZES if size < len(few.keys)):
        within = partial(
            lambda size, each: each.with_edges(each.first, np.minimum(each.end + -each.end % size, each.length)), size
        )
        yield Cause.MASK_IGNORED, f"The mask was not applied inside a query's last block of {size} keys", within
        whole = partial(lambda size, each: each.with_edges(each.first, each.end // size * size), size)
        yield Cause.DROPPED_KEY_BLOCK, f"Each query's last, partly hidden block of {size} keys was left out", whole
        start = partial(lambda size, each: each.with_edges(each.first // size * size, each.end), size)
        yield Cause.MASK_IGNORED, f"The mask was not applied inside a query's first block of {size} keys", start
        local = partial(lambda size, each: each.hidden[:, each.keys % size], size)
        yield Cause.MASK_MISALIGNED, f"Every block of {size} keys took the first block's mask", local
        rows = partial(lambda size, each: np.broadcast_to(each.head.hidden(each.rows % size), each.hidden.shape), size)
        yield Cause.MASK_MISALIGNED, f"Every block of {size} queries took the first block's mask", rows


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
        first, end = (
            np.clip(edge[usable] + move * shifts, 0, len(few.keys))
            for edge, move in zip((few.first, few.end), moves, strict=True)
        )
        if moves[0] and not few.first.any() and moves[1]:
            continue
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
