"""Attention, and the gradient of its queries, as graphs of steps. A row is one query of one head."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import islice

import numpy as np

from cubesim.formats.convert import widen
from cubesim.ops.products import Head, dots, gathered
from cubesim.ops.vector.expressions import LARGEST, SUM, Expression, Term, Values, number, operand, step
from cubesim.ops.vector.rowwise import Rows

_MOST_HEADS = 1 << 16
_MOST_KEY_ELEMENTS = 1 << 20  # of one head, which is held in float64 and multiplied for each change that is tried
_HIDDEN = -3e38


class _Queries:
    """All the heads of an output, as one matrix of queries. Hidden keys pad each to the longest."""

    def __init__(self, heads: list[Head], shape: tuple[int, ...], keys: int) -> None:
        self.heads, self.keys = heads, keys
        self.size = heads[0].place(np.broadcast_to(0, shape)).shape[1]
        numbers = np.arange(math.prod(shape) // self.size).reshape(*shape[:-1], -1)
        self.rows = Rows((numbers.size, self.size), (1,))
        self._head, self._query = np.full((2, numbers.size), -1, np.int32)
        for index, head in enumerate(heads):
            own = head.place(numbers)[:, 0]
            self._head[own], self._query[own] = index, np.arange(len(own))
        self._operand = lru_cache(maxsize=2)(lambda index, side: widen(heads[index].keys_and_values()[side][:keys]))

    def term(self, function: Callable[..., np.ndarray], width: int, name: str, *arguments: Term, fill: int = 0) -> Term:
        """`function` takes a head's index, some of its queries and their rows of the arguments."""

        def by_head(rows: np.ndarray, *values: np.ndarray) -> np.ndarray:
            out, owners = np.full((len(rows), width), float(fill)), self._head[rows]
            for index in set(owners.tolist()) - {-1}:
                own = owners == index
                parts = [np.broadcast_to(x, (len(rows), np.atleast_1d(x).shape[-1]))[own] for x in values]
                result = function(index, self._query[rows[own]], *parts)[:, :width]
                out[own, : result.shape[1]] = result
            return out

        return Term(by_head, arguments, name, by_rows=True)

    def times(self, side: int, transposed: bool, index: int, queries: np.ndarray, x: np.ndarray) -> np.ndarray:
        """`x` times the keys, which are side 0, or the values."""
        other = self._operand(index, side)
        return dots(x, other) if transposed else dots(_fitted(x, len(other)), other.T)

    def scores(self) -> Term:
        def products(index: int, queries: np.ndarray) -> np.ndarray:
            return self.times(0, True, index, queries, gathered(self.heads[index].q, queries))

        def hidden(index: int, queries: np.ndarray) -> np.ndarray:
            mask = self.heads[index].hidden(queries)
            mask = np.zeros((1, 1)) if mask is None else mask[:, : self.keys]
            return np.broadcast_to(mask, (len(queries), len(self._operand(index, 0))))

        def bias(index: int, queries: np.ndarray) -> np.ndarray:
            return self.heads[index].bias(queries)  # type: ignore[misc]

        scale = number(self.heads[0].scale, "the scale", "scale")
        scores = self.term(products, self.keys, "q @ k.T") * scale
        if self.heads[0].bias:
            scores += self.term(bias, self.keys, "").named("the bias", "addend")
        mask = self.term(hidden, self.keys, "", fill=1).named("the mask", "mask")
        return step(np.where, mask, _HIDDEN, scores.named("the score")).named("the masked score")


def attention_expression(
    heads: Callable[[], Iterable[Head]], shape: tuple[int, ...], keys: int, in_order: bool, result: str
) -> Expression | None:
    """The statistics have one only if they lie `in_order`, that of the output's rows."""
    if not (queries := _queries(heads, shape, keys)):
        return None
    powers, peak, total = _softmax(queries.scores())
    if statistic := {"lse": peak + np.log(total), "row_max": peak, "row_sum": total}.get(result):
        return Expression(statistic, Rows(queries.rows.kept, (1,)), keys) if in_order else None
    sums = queries.term(partial(queries.times, 1, False), queries.size, "the weighted sum of the values", powers)
    return Expression(sums / total, queries.rows, keys)


def gradient_expression(
    heads: Callable[[], Iterable[Head]], grad_output: np.ndarray, shape: tuple[int, ...], keys: int, result: str
) -> Expression | None:
    """Of dq, which has this shape."""
    if result != "dq" or not (queries := _queries(heads, grad_output.shape, keys)):
        return None
    powers, peak, total = _softmax(queries.scores())
    forward = queries.term(partial(queries.times, 1, False), queries.size, "", powers) / total
    output = _saved(forward, "the saved output")
    # As a statistic of one value, it is solved for.
    lse = SUM.of(_saved(peak, "the saved maximum") + np.log(_saved(total, "the saved sum")), "the log-sum-exp")
    dy = operand("grad_output", grad_output.reshape(queries.rows.shape), queries.rows)
    delta = SUM.of(dy * output, "the row sum of grad_output * output")
    weights = np.exp(queries.scores() - lse).named("the probability")
    by_weight = queries.term(partial(queries.times, 1, True), keys, "grad_output @ v.T", dy)
    by_score = (weights * (by_weight - delta)).named("the score's gradient")
    size = math.prod(shape) // queries.rows.shape[0]
    dq = queries.term(partial(queries.times, 0, False), size, "the sum over the keys", by_score)
    dq *= number(queries.heads[0].scale, "the scale of dq", "scale")
    return Expression(dq, Rows((queries.rows.shape[0], size), (1,)), keys)


def _queries(heads: Callable[[], Iterable[Head]], shape: tuple[int, ...], keys: int) -> _Queries | None:
    listed = list(islice(heads(), _MOST_HEADS))
    affordable = 0 < len(listed) < _MOST_HEADS and keys * listed[0].q.shape[1] <= _MOST_KEY_ELEMENTS
    return _Queries(listed, shape, keys) if affordable else None


def _softmax(scores: Term) -> tuple[Term, Term, Term]:
    peak = LARGEST.of(scores, "the maximum")
    powers = np.exp(scores - peak).named("the probability")
    return powers, peak, SUM.of(powers, "the softmax's sum")


def _saved(term: Term, name: str) -> Term:
    """A result of the forward pass, which no step of the backward pass can change."""
    return Term(lambda rows: Values(rows)[term], (), name, by_rows=True)


def _fitted(x: np.ndarray, length: int) -> np.ndarray:
    return np.broadcast_to(x, (len(x), length)) if x.shape[1] == 1 else x[:, :length]
