"""Look the statistic that a row used up among those of the other rows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.solvers.samples import CHUNK_ELEMENTS, Candidate
from cubesim.analysis.diagnose.causes.solvers.statistics import Used
from cubesim.formats.blocks import blocks, in_blocks
from cubesim.ops.vector.expressions import Statistic, Term, Values

_MOST_ELEMENTS = 1 << 21  # of the rows whose statistics are all looked at
_NEARBY = (*range(1, 65), 96, 128, 192, 256, 512, 1024)

# From rows and a size to the rows whose statistic they take.
_SOURCES: dict[str, Callable[[np.ndarray, Any], np.ndarray]] = {
    "each tile of {size} rows took {term} of the first tile's": lambda rows, size: rows % size,
    "each row took {term} of the row {size} before": lambda rows, size: np.where(rows < size, rows, rows - size),
    "each tile of {size} rows took {term} of its first row": lambda rows, size: rows // size * size,
    "each row took {term} of the row {size} after": lambda rows, size: rows + size,
    "the index into {term} ran {size} times too slowly": lambda rows, size: rows // size,
}


class _Table:
    """Each row's right statistic, computed when it is first asked for."""

    def __init__(self, used: Used) -> None:
        self.count, self.length = used.sample.expression.count, used.sample.expression.length
        self._known: dict[Term, np.ndarray] = {}

    def __call__(self, term: Term, rows: np.ndarray) -> np.ndarray:
        known, rows = self._known.setdefault(term, np.full(self.count, np.nan)), rows.clip(0, self.count - 1)
        missing = np.unique(rows[np.isnan(known[rows])])
        for chunk in blocks(len(missing), max(1, CHUNK_ELEMENTS // self.length)):
            known[missing[chunk]] = Values(missing[chunk])[term][:, 0]
        return known[rows]


def _is_other_head(used: Used, sources: np.ndarray) -> bool:
    """Whether a row took the statistic of the same query of another head."""
    mismatch, expression, index = used.sample.patch.mismatch, used.sample.expression, used.wrong.argmax()
    rows = np.minimum([used.values.rows[index], sources[index]], expression.count - 1)
    own, other = (mismatch.holding(int(point)) for point in expression.points(rows, np.zeros(2, np.int64)))
    return own[0] is not other[0] and own[1] == other[1] and own[0].shape[0] > 1


def other_rows(used: Used) -> Iterator[Candidate]:
    table, rows, ufunc = _Table(used), used.values.rows, used.term.statistic.ufunc
    if table.count < 2 or table.count > _MOST_ELEMENTS:
        return
    affordable = table.count * table.length <= _MOST_ELEMENTS
    sizes = np.arange(1, min(table.count, 1 << 12)) if affordable else np.array(_NEARBY)
    sizes = sizes[np.argsort(-(sizes & -sizes), kind="stable")]

    def best(values: Callable[[Term, np.ndarray, Any], np.ndarray]) -> Iterator[tuple[int, Any]]:
        shares = used.matches(values(used.term, rows, sizes[:, None]))
        if shares.max() > 0.4:
            size = int(sizes[shares.argmax()])
            yield size, lambda at, term: values(term, at.rows, size)[:, None]

    for number, (words, source) in enumerate(_SOURCES.items()):
        for size, change in best(partial(lambda source, term, *at: table(term, source(*at)), source)):
            # A statistic that is not a plain factor, such as attention's log-sum-exp, is no scale.
            moved = Cause.WRONG_OFFSET if used.sample.patch.mismatch.products else Cause.MISPLACED_SCALE
            cause = Cause.STALE_BUFFER if number == 1 else moved
            cause = Cause.WRONG_HEAD if _is_other_head(used, source(rows, size)) else cause
            yield from used.candidates(cause, words.format(size=size, term="{}"), change)

    def with_earlier(term: Term, rows: np.ndarray, size: Any) -> np.ndarray:
        return np.where(rows < size, table(term, rows), ufunc(table(term, rows), table(term, rows - size)))

    for size, change in best(with_earlier):
        words = f"{{}} started from that of the row {size} before"
        yield from used.candidates(Cause.UNCLEARED_ACCUMULATOR, words, change)
    if not affordable:
        return

    def by_tiles(function: Callable[[np.ndarray], np.ndarray], size: int, term: Term, rows: np.ndarray) -> np.ndarray:
        tiles = in_blocks(table(term, np.arange(table.count)), size)
        return np.broadcast_to(function(tiles), tiles.shape).reshape(-1)[rows]

    shared = Statistic(ufunc) if used.term.statistic.divisor == 1 else lambda tiles: tiles.mean(1, keepdims=True)
    # Attention has no axis to choose, and its sum is only a divisor.
    joined = Cause.WRONG_DIVISOR if used.sample.is_attention else Cause.WRONG_ATTRIBUTE
    for cause, words, function in (
        (Cause.MISPLACED_SCALE if used.term.role else joined, "taken over {} rows at once", shared),
        (Cause.UNCLEARED_ACCUMULATOR, "not cleared within each {} rows", Statistic(ufunc, running=True)),
        (Cause.UNCLEARED_ACCUMULATOR, "not cleared between rows that lie {} apart", ufunc.accumulate),
    ):
        tried = [size for size in (table.count, *_NEARBY) if size <= table.count]
        shares = [used.matches(by_tiles(function, size, used.term, rows)) for size in tried]
        if max(shares) > 0.4 and (function is not shared or used.term is not used.sample.expression.result):
            size = tried[int(np.argmax(shares))]
            change = partial(lambda of, at, term: of(term, at.rows)[:, None], partial(by_tiles, function, size))
            yield from used.candidates(cause, "{} was " + words.format(size), change)
