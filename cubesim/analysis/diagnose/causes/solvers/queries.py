"""A patch of an attention head, with the weights of its keys."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from cubesim.analysis.diagnose.causes.mismatch import Matrix, Patch, Predict, finite, rms, spread
from cubesim.formats.convert import widen
from cubesim.ops.products import Head, dots, gathered

SIDES = {"keys and values": (True, True), "keys": (True, False), "values": (False, True)}


@dataclass(frozen=True)
class Queries:
    """A patch of one head. Arrays are [rows, keys]."""

    patch: Patch

    @property
    def head(self) -> Head:
        assert isinstance(self.patch.matrix.form, Head)
        return self.patch.matrix.form

    @property
    def rows(self) -> np.ndarray:
        return self.patch.rows

    @cached_property
    def keys(self) -> np.ndarray:
        return np.arange(self.patch.matrix.k)

    @cached_property
    def scores(self) -> np.ndarray:
        return self.head.scores(self.rows)

    def part_of_scores(self, channels: slice) -> np.ndarray:
        q, k = gathered(self.head.q, self.rows), self.head.keys_and_values()[0]
        return self.head.scale * dots(q[:, channels], widen(k[:, channels]))

    @cached_property
    def hidden(self) -> np.ndarray:
        return self.hidden_from(self.rows)

    @cached_property
    def weights(self) -> np.ndarray:
        return finite(self.head.softmax(self.scores, self.rows))

    @cached_property
    def values(self) -> np.ndarray:
        """[columns, keys]."""
        return finite(self.head.values(self.patch.columns))

    @cached_property
    def target(self) -> np.ndarray:
        """The device's output, less the simulation's own rounding errors, most of which the device shares."""
        return dots(self.weights, self.values) + self.patch.error

    @cached_property
    def logits(self) -> np.ndarray:
        """The scores with their bias, and without the mask."""
        return self.scores if self.head.bias is None else self.scores + widen(np.asarray(self.head.bias(self.rows)))

    @cached_property
    def log_sums(self) -> np.ndarray:
        """The logarithm of each row's divisor."""
        best = self.weights.argmax(1)[:, None]
        return np.take_along_axis(self.logits, best, 1) - np.log(np.take_along_axis(self.weights, best, 1))

    @cached_property
    def unmasked_weights(self) -> np.ndarray:
        """What each key would weigh beside the visible ones."""
        return finite(np.exp(np.minimum(self.logits - finite(self.log_sums), 16)))

    @cached_property
    def first(self) -> np.ndarray:
        """Each row's first visible key, [rows, 1]."""
        return self.hidden.argmin(1)[:, None]

    @cached_property
    def end(self) -> np.ndarray:
        """One past each row's last visible key."""
        return _ends(self.hidden)[:, None]

    @cached_property
    def length(self) -> int:
        """The keys from here on are padding: past the sequence's end, or hidden alike from its last two queries."""
        length = len(self.keys) if self.head.length is None else self.head.length
        ends = _ends(self.hidden_from(np.arange(len(self.head.q))[-2:]))
        return int(ends[0]) if ends[0] == ends[-1] > 1 else length

    @property
    def hides_only_a_tail(self) -> bool:
        return bool((self.hidden == (self.keys >= self.length)).all())

    def with_edges(self, first: np.ndarray, end: np.ndarray) -> np.ndarray:
        """The mask if each row's visible keys began and ended here."""
        return (
            (self.keys < first)
            | (self.keys >= end)
            | (self.hidden & (self.keys >= self.first) & (self.keys < self.end))
        )

    def hidden_from(self, rows: np.ndarray) -> np.ndarray:
        hidden = self.head.hidden(rows)
        return np.broadcast_to(False if hidden is None else hidden, (len(rows), len(self.keys)))


Mask: TypeAlias = Callable[[Queries], np.ndarray]  # true hides a key
Weights: TypeAlias = Callable[[Queries], np.ndarray]


def sequence_of(matrix: Matrix) -> str:
    """Labels go from the sequence to the head."""
    return matrix.label.text.rpartition(",")[0]


def of_sequence(patch: Patch, rows: int, columns: int) -> list[Queries]:
    """About so many wrong queries, from several heads of the sequence, since those of one head may be alike."""
    matrix = patch.matrix
    own = replace(patch, columns=spread(matrix.shape[1], columns))
    others = (
        replace(own, matrix=each)
        for each in patch.mismatch.neighbours(matrix, 2 * rows)
        if sequence_of(each) == sequence_of(matrix) and each.shape == matrix.shape
    )
    patches = [own, *(each for each in others if each.wrong.mean() > own.wrong.mean() / 2)][
        : max(4, rows // len(own.rows))
    ]
    return [Queries(each.thinned(max(1, rows // len(patches)), columns)) for each in patches]


def _ends(hidden: np.ndarray) -> np.ndarray:
    return np.where(hidden.all(1), 0, hidden.shape[1] - hidden[:, ::-1].argmin(1))


def reweighted(weights: Weights) -> Predict:
    def predict(patch: Patch) -> np.ndarray | None:
        if not isinstance(patch.matrix.form, Head):
            return None
        queries = Queries(patch)
        used = weights(queries)
        values = patch.unrounded + dots(used - queries.weights, queries.values)
        # A query that sees no key gets zeros from some kernels, and from others NaN or the mean of the values.
        blind = ~used.any(1) & queries.weights.any(1) & (patch.device != 0).any(1)
        values[blind] = np.where(np.isnan(patch.device[blind]), np.nan, queries.values.mean(1))
        return values

    return predict


def promising(few: Queries, weights: Weights) -> bool:
    return bool(rms(dots(weights(few), few.values) - few.target) < 0.85 * rms(few.patch.error))


def masked(mask: Mask, queries: Queries) -> np.ndarray:
    return queries.head.softmax(queries.scores, queries.rows, mask(queries))
