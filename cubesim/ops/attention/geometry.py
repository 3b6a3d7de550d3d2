"""Where an attention call's sequences and heads lie, which keys each query sees, and how the work is cut up."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from cubesim.formats.blocks import Chunk, blocks, chunks_that_fit

# For each layout, the order that makes [batch, heads, sequence, size] of it once it has four axes.
LAYOUTS = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3), "BSH": (0, 2, 1, 3), "SBH": (1, 2, 0, 3), "TND": (0, 2, 1, 3)}
UNBOUNDED = 1 << 40  # a side of a window that no sequence reaches


def by_head(x: np.ndarray, layout: str, heads: int) -> np.ndarray:
    """A view as [batch, heads, sequence, size]. TND's sequences lie end to end in a batch of one."""
    if layout == "TND":
        x = x[None]
    elif x.ndim == 3:
        x = x.reshape(*x.shape[:2], heads, x.shape[2] // heads)
    return x.transpose(LAYOUTS[layout])


class Band(NamedTuple):
    """Query i sees keys `i - before` to `i + after`, counted from the first or the last of each."""

    before: int = UNBOUNDED
    after: int = UNBOUNDED
    bottom_right: bool = False


class Sequences(NamedTuple):
    """Consecutive sequences of one length."""

    batch: slice
    queries: int
    keys: int
    # Where they begin along the tensors' sequence axes.
    first_query: int = 0
    first_key: int = 0


class Tile(NamedTuple):
    """Some queries of some heads. Axes are [batch, key head, query head within its group, query]."""

    position: Chunk  # by sequence and query within it, as in a mask
    rows: Chunk  # as in q
    first_key: int
    keys: int
    # The band of the tile's first query. Each next query's lies one key later.
    first_seen: int
    last_seen: int

    @property
    def queries(self) -> slice:
        return self.position[3]

    @property
    def extents(self) -> list[int]:
        return [each.stop - each.start for each in self.position]

    def seen_by(self, queries: slice) -> slice:
        """The keys from the first to the last that the band leaves to any of these queries of the sequence."""
        start = max(self.first_seen + queries.start - self.queries.start, 0)
        stop = min(self.last_seen + queries.stop - self.queries.start, self.keys)
        return slice(start, stop) if start < stop and self.first_seen <= self.last_seen else slice(0, 0)

    def weighed_by(self, queries: slice, zero_hidden_rows: bool) -> slice:
        """The same, unless one of them sees no key and so weighs them all."""
        ends = (slice(i, i + 1) for i in (queries.start, queries.stop - 1))
        if zero_hidden_rows or all(self.seen_by(query).stop for query in ends):
            return self.seen_by(queries)
        return slice(0, self.keys)

    def outside_band(self, keys: slice) -> np.ndarray | None:
        """Boolean [queries, keys], or None if all lie inside."""
        rows, columns = self.extents[3], keys.stop - keys.start
        first, last = self.first_seen - keys.start, self.last_seen - keys.start
        if first + rows <= 1 and last + 1 >= columns:
            return None
        return np.tri(rows, columns, first - 1, bool) | ~np.tri(rows, columns, last, bool)


@dataclass(frozen=True, eq=False)
class Geometry:
    """All that follows from a call's shapes and lengths."""

    layout: str
    q_shape: tuple[int, ...]
    heads: int
    key_heads: int
    size: int
    value_size: int
    q_lengths: tuple[int, ...]
    kv_lengths: tuple[int, ...]
    padded_queries: int  # the extents of a mask's last axes
    padded_keys: int
    page_size: int | None
    band: Band

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.q_shape[:-1], self.q_shape[-1] // self.size * self.value_size)

    @property
    def statistics_shape(self) -> tuple[int, ...]:
        return self.q_shape[:2] if self.layout == "TND" else (len(self.q_lengths), self.heads, self.padded_queries)

    def grouped(self, x: np.ndarray, layout: str | None = None) -> np.ndarray:
        """A view of q, or of an array laid out like it, as [batch, key heads, group, queries, size]."""
        x = by_head(x, layout or self.layout, self.heads)
        return x.reshape(len(x), self.key_heads, self.group, *x.shape[2:])

    def grouped_statistic(self, x: np.ndarray) -> np.ndarray:
        """The same for one number a query, whose size is 1."""
        return self.grouped(x[..., None], "TND" if self.layout == "TND" else "BNSD")

    def sequences(self) -> Iterator[Sequences]:
        """Every row of q is in one of them: the padding after a sequence counts as queries with no keys."""
        lengths, packed = list(zip(self.q_lengths, self.kv_lengths, strict=True)), self.layout == "TND"
        together = len(lengths) if len(set(lengths)) == 1 and not packed and not self.page_size else 1
        query_starts, key_starts = [0, *accumulate(self.q_lengths)], [0, *accumulate(self.kv_lengths)]
        for batch in blocks(len(lengths), together):
            queries, keys = lengths[batch.start]
            if packed:
                first_key = 0 if self.page_size else key_starts[batch.start]
                yield Sequences(batch, queries, keys, query_starts[batch.start], first_key)
            else:
                yield Sequences(batch, queries, keys)
                if queries < self.padded_queries:
                    yield Sequences(batch, self.padded_queries - queries, 0, queries)

    def tile(self, sequences: Sequences, chunk: Chunk) -> Tile:
        """The tile at `chunk`, whose batch counts from the first of `sequences`."""
        batch, heads, group, queries = chunk
        batch = shifted(batch, sequences.batch.start)
        rows = (slice(0, 1) if self.layout == "TND" else batch, heads, group, shifted(queries, sequences.first_query))
        diagonal = queries.start + (sequences.keys - sequences.queries if self.band.bottom_right else 0)
        band = diagonal - self.band.before, diagonal + self.band.after
        return Tile((batch, heads, group, queries), rows, sequences.first_key, sequences.keys, *band)

    def tiles(self, sequences: Sequences, band_queries: int, most_heads: float, most_rows: int) -> Iterator[Tile]:
        """Tiles of at most so many key heads and rows. Under a band, none crosses a multiple of `band_queries`."""

        def fits(batch: int, heads: int, group: int, queries: int) -> bool:
            return batch * heads <= max(most_heads, 1) and batch * heads * group * queries <= most_rows

        batch = sequences.batch.stop - sequences.batch.start
        for queries in blocks(sequences.queries, UNBOUNDED if self.band == Band() else band_queries):
            shape = (batch, self.key_heads, self.group, queries.stop - queries.start)
            for *heads, rows in chunks_that_fit(shape, fits, 2):
                yield self.tile(sequences, (*heads, shifted(rows, queries.start)))


def shifted(span: slice, offset: int) -> slice:
    return slice(span.start + offset, span.stop + offset)
