"""Solve for the pages, or the place among packed sequences, that a sequence's keys and values were read from."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import FITTED, Hypothesis, runs
from cubesim.analysis.diagnose.causes.mismatch import Patch, finite, rms
from cubesim.analysis.diagnose.causes.solvers.queries import SIDES, Queries, of_sequence, sequence_of
from cubesim.formats.blocks import blocks, ceil_div, in_blocks
from cubesim.formats.convert import widen
from cubesim.ops.products import Head, dots

_ROWS, _COLUMNS = 4, 32
_MOST_TOKENS, _MOST_PAIRS, _MOST_TERMS = 1 << 14, 1 << 13, 1 << 20
_CHUNK_TOKENS = 1 << 9


def other_addresses(patch: Patch) -> Iterator[Hypothesis]:
    head = patch.matrix.form
    if not isinstance(head, Head) or not (storage := head.storage) or not np.isfinite(patch.device).all():
        return
    size = storage.page_size or patch.matrix.k
    starts = np.arange(0, storage.tokens, storage.page_size or 1)
    own = storage.starts[: ceil_div(patch.matrix.k, size)]
    if storage.tokens > _MOST_TOKENS or len(starts) * len(own) > min(_MOST_PAIRS, _MOST_TERMS // size):
        return
    samples = of_sequence(patch, _ROWS, _COLUMNS)
    memories = [_memory(each) for each in samples]
    for name, sides in SIDES.items():
        by_head = [
            _pulls(each, *memory, starts, own, size, *sides) for each, memory in zip(samples, memories, strict=True)
        ]
        pulls, masses = (np.concatenate(each, 2) for each in zip(*by_head, strict=True))
        used = starts[_descended(pulls, masses, np.searchsorted(starts, own))]
        if not len(slots := np.flatnonzero(used != own)):
            continue
        if storage.page_size:
            # Pages that are wholly visible give the same in any order.
            lost, taken = np.setdiff1d(own, used) // size, np.unique(used[slots]) // size
            others = runs(lost) if len(lost) else "others"
            cause, where = Cause.WRONG_PAGE, f"from pages {runs(taken)}, in place of {others}"
        else:
            cause, where = Cause.WRONG_OFFSET, f"from token {used[0]} on, not {own[0]}"
        sequence = sequence_of(patch.matrix)
        predict = partial(_read_from, sequence, (used[:, None] + np.arange(size)).reshape(-1), *sides)
        yield Hypothesis(cause, f"The {name} of {sequence} were read {where}", predict, freedom=FITTED * len(slots))


def _memory(queries: Queries) -> tuple[np.ndarray, np.ndarray]:
    """The scores [rows, tokens] and the values [columns, tokens] of all that is stored."""
    storage, scores, values = queries.head.storage, [], []
    assert storage
    for chunk in blocks(storage.tokens, _CHUNK_TOKENS):
        k, v = storage.keys_and_values(np.arange(chunk.start, chunk.stop))
        scores.append(queries.head.scores(queries.rows, k))
        values.append(widen(v[:, queries.patch.columns]).T)
    return finite(np.hstack(scores)), finite(np.hstack(values))


def _pulls(
    queries: Queries,
    scores: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    own: np.ndarray,
    size: int,
    moves_keys: bool,
    moves_values: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """[slots, starts, rows, columns or 1]: the weighted distances from the device's output, and the weights."""
    others = np.exp(np.minimum(scores - finite(queries.log_sums), 60))
    factors = in_blocks(np.exp(queries.logits - queries.scores) * ~queries.hidden, size)
    pulls, masses = np.empty((len(own), len(starts), *queries.target.shape)), []
    for slot, start in enumerate(own):
        by_start = []
        for chunk in blocks(len(starts), max(1, _CHUNK_TOKENS * 8 // size)):
            moved, kept = (
                (each + np.arange(size)) % scores.shape[1] for each in (starts[chunk, None], start[None, None])
            )
            weights = (others[:, moved if moves_keys else kept] * factors[:, slot, None]).swapaxes(0, 1)
            sums = weights @ values.T[moved if moves_values else kept]
            by_start.append(np.broadcast_to(weights.sum(2, keepdims=True), (*sums.shape[:2], 1)))
            pulls[slot, chunk] = sums - by_start[-1] * queries.target
        masses.append(np.concatenate(by_start))
    return pulls / rms(queries.patch.error, 1), np.stack(masses)


def _descended(pulls: np.ndarray, masses: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Change the one slot that brings the output nearest the device's, again and again."""
    slots, nearest = np.arange(len(chosen)), np.inf
    for _ in range(2 * len(slots)):
        pull, mass = (x[slots, chosen].sum(0) - x[slots, chosen][:, None] + x for x in (pulls, masses))
        misfits = np.log(np.square(finite(pull / mass)).mean(3) + 1e-12).mean(2)
        slot, start = np.unravel_index(misfits.argmin(), misfits.shape)
        if misfits[slot, start] > min(nearest, misfits[0, chosen[0]]) - 0.01:
            break
        chosen[slot], nearest = start, misfits[slot, start]
    return chosen


def _read_from(sequence: str, tokens: np.ndarray, keys: bool, values: bool, patch: Patch) -> np.ndarray | None:
    head = patch.matrix.form
    if not isinstance(head, Head) or not head.storage or sequence_of(patch.matrix) != sequence:
        return None
    k, v = head.storage.keys_and_values(tokens[: patch.matrix.k] % head.storage.tokens)
    weights = head.softmax(head.scores(patch.rows, k), patch.rows) if keys else patch.factors[0]
    return dots(weights, widen(v[:, patch.columns]).T if values else patch.factors[1])
