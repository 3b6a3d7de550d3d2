"""The arithmetic of attention's backward pass on one tile: the kernel's, and the same steps in float64."""

import math
from typing import NamedTuple

import numpy as np

from cubesim.engine.dense import multiply
from cubesim.engine.softmax import Scoring
from cubesim.engine.vector_math import VectorUnit, apply, load, store
from cubesim.formats.arrays import format_of
from cubesim.formats.blocks import chunks, part
from cubesim.formats.catalog import FLOAT32, FLOAT64, Format
from cubesim.formats.convert import cast, convert, widen
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import Value
from cubesim.ops.attention.flash import simulate
from cubesim.ops.attention.geometry import Tile
from cubesim.ops.attention.online_softmax import SPAN_SCORES
from cubesim.ops.attention.operands import Operands
from cubesim.ops.attention.reference import exact_attention, exact_scores, product, store_scores, stored
from cubesim.ops.attention.reference import store as store_in_place
from cubesim.ops.vector.reductions import reduce_sum

_EXACT_TILE = 512
_LARGEST_PEAK = 5e3  # beyond it lie masked rows, whose scores no order of summation changes
_CUBIC_ERROR = 1.07e-4  # of the best cubic for 2^x on [0, 1], which errs by a Chebyshev ripple
_QUICK_EXP_ELEMENTS = 1 << 14
_EPSILON = 2.0**-FLOAT32.fraction_bits


class ByQuery(NamedTuple):
    """Arrays as [batch, key heads, group, queries, size or 1]."""

    grad_output: np.ndarray
    output: np.ndarray
    dq: np.ndarray
    row_max: np.ndarray
    row_sum: np.ndarray


class Device:
    """The kernel's arithmetic."""

    sums = np.float32

    def __init__(self, operands: Operands) -> None:
        pipeline, chip = operands.pipeline, operands.pipeline.cube.chip
        self.operands, self.format, self.operand = operands, pipeline.format, pipeline.rounded
        self.rounding = () if self.format == FLOAT32 else (chip.cast(self.format, chip.attention.backward_rounding),)
        self.tile = (chip.attention.backward_tile,) * 2  # queries and keys
        self._unit, self._cube = pipeline.softmax.unit, pipeline.cube

    def forward(self) -> list[np.ndarray]:
        return simulate(self.operands, with_statistics=True)

    def product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return multiply(self._cube.recipe, a, b, None, np.empty((*a.shape[:-1], b.shape[-1]), np.float32))

    def row_products(self, dy: np.ndarray, output: np.ndarray) -> np.ndarray:
        terms = apply(VectorUnit.mul, self._unit, [dy, output], np.empty(dy.shape, np.float32))
        return reduce_sum.prepare(terms, -1, keepdims=True, chip=self._cube.chip).run()

    def weights(self, tile: Tile, keys: slice, q: np.ndarray, k: np.ndarray, rows: ByQuery) -> np.ndarray:
        scores = self.product(q, k[:, :, None].swapaxes(-1, -2))
        hidden, bias = self.operands.hidden_and_bias(tile, keys)
        numbers = [scores, np.array(self.operands.scale), rows.row_max, rows.row_sum, *([] if bias is None else [bias])]
        settings = self._unit, self.operands.pipeline.softmax.scoring, tuple(format_of(x, "x") for x in numbers)
        return elementwise(_weight, settings, [np.zeros((), bool) if hidden is None else hidden, *numbers], scores)

    def factors(self, weights: np.ndarray, dp: np.ndarray, deltas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ds = apply(
            _score_gradient, self._unit, [dp, deltas, weights], np.empty(dp.shape, self.format.dtype), self.rounding
        )
        return convert(weights, *self.rounding, to=self.format), ds

    def add(self, total: np.ndarray, term: np.ndarray) -> None:
        apply(VectorUnit.add, self._unit, [total, term], total)

    def finish(self, total: np.ndarray, scale: float, out: np.ndarray) -> None:
        apply(VectorUnit.mul, self._unit, [total, np.array(scale)], out, self.rounding)


def _weight(unit: VectorUnit, scoring: Scoring, formats: tuple[Format, ...], hidden: Value, *codes: Value) -> Value:
    scores, scale, row_max, row_sum, *bias = map(load, codes, formats)
    score = scoring.score(scores, scale, bias[0] if bias else None, hidden != 0)
    return store(unit.divide(unit.exp(score - row_max), row_sum), (), FLOAT32)


def _score_gradient(unit: VectorUnit, dp: Value, delta: Value, weight: Value) -> Value:
    return (dp - delta) * weight


class Unlucky(Device):
    """The scores, and each row's sum of dy * output, are off by what their rounding may cost.

    Where one key has nearly all the weight, these are the only errors, and the simulation's own may be 0 by chance.
    """

    def __init__(self, operands: Operands, output_is_given: bool) -> None:
        super().__init__(operands)
        self._output_error = 0 if output_is_given else 2.0 ** -(self.format.fraction_bits + 1)

    @np.errstate(all="ignore")
    def row_products(self, dy: np.ndarray, output: np.ndarray) -> np.ndarray:
        terms = widen(dy) * widen(output)
        error = _EPSILON * abs(terms).sum(-1) + self._output_error * np.linalg.norm(terms, axis=-1)
        return _off_by(terms.sum(-1, keepdims=True), error[..., None])

    @np.errstate(all="ignore")
    def weights(self, tile: Tile, keys: slice, q: np.ndarray, k: np.ndarray, rows: ByQuery) -> np.ndarray:
        # After one large product, a float32 loop rounds at that size for each of the others.
        peaks, last_places = abs(widen(rows.row_max)), max(2, math.sqrt(self.operands.geometry.size) / 2)
        squares = product(np.square(widen(q)), np.square(widen(k))[:, :, None].swapaxes(-1, -2))
        sizes = np.fmax(np.where(peaks < _LARGEST_PEAK, peaks, 0), abs(self.operands.scale) * np.sqrt(squares))
        weights = super().weights(tile, keys, q, k, rows)
        return _off_by(weights, weights * np.minimum(last_places * _EPSILON * sizes, 1))


def _off_by(values: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Upwards and downwards in turn, by query."""
    error[..., ::2, :] *= -1
    return cast(values + error, FLOAT32)


class Exact:
    """The same steps in float64."""

    sums, format = np.float64, FLOAT64
    product = staticmethod(product)

    def __init__(self, operands: Operands) -> None:
        self.operands, self.tile = operands, (_EXACT_TILE, _EXACT_TILE)

    def operand(self, x: np.ndarray) -> np.ndarray:
        return x

    def forward(self) -> list[np.ndarray]:
        return exact_attention(self.operands)

    @np.errstate(all="ignore")
    def row_products(self, dy: np.ndarray, output: np.ndarray) -> np.ndarray:
        return (widen(dy) * widen(output)).sum(-1, keepdims=True)

    @np.errstate(all="ignore")
    def weights(self, tile: Tile, keys: slice, q: np.ndarray, k: np.ndarray, rows: ByQuery) -> np.ndarray:
        return np.exp(exact_scores(self.operands, tile, keys, k) - rows.row_max) / rows.row_sum

    @np.errstate(all="ignore")
    def factors(self, weights: np.ndarray, dp: np.ndarray, deltas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return weights, (dp - deltas) * weights

    @np.errstate(all="ignore")
    def add(self, total: np.ndarray, term: np.ndarray) -> None:
        total += term

    @np.errstate(all="ignore")
    def finish(self, total: np.ndarray, scale: float, out: np.ndarray) -> None:
        total *= scale
        out[...] = total if self.format == FLOAT64 else cast(total, self.format)


class TorchFused(Exact):
    """As torch's CPU kernel: a float32 log-sum-exp is saved, and tiles add to gradients in the tensors' format."""

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        queries = operands.geometry.padded_queries
        self.format, self.tile = operands.pipeline.format, (32 if queries < 192 else 64 if queries < 768 else 256, 512)

    def forward(self) -> list[np.ndarray]:
        if self.format == FLOAT32:
            return simulate(self.operands, with_statistics=True)
        output, *statistics = exact_attention(self.operands, self._by_quick_exp)
        return [cast(output, self.format), *statistics]

    def _by_quick_exp(self, scores: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, ...]:
        """For 16-bit tensors the forward pass takes 2^x from a cubic, and the backward pass does not."""
        peaks = scores.max(-1, keepdims=True)
        for chunk in chunks(scores.shape, limit=_QUICK_EXP_ELEMENTS):
            below_peak = part(peaks, chunk) - scores[chunk]
            fraction = 1 - below_peak / math.log(2) % 1
            ripple = np.nan_to_num(np.cos(4 * np.arccos(2 * fraction - 1)) / np.exp2(fraction))
            scores[chunk] = np.exp(-below_peak) * (1 - _CUBIC_ERROR * ripple)
        totals = scores.sum(-1, keepdims=True)
        return product(store_in_place(scores, self.format), v) / totals, peaks, totals

    @np.errstate(all="ignore")
    def weights(self, tile: Tile, keys: slice, q: np.ndarray, k: np.ndarray, rows: ByQuery) -> np.ndarray:
        lse = stored(np.log(widen(rows.row_sum)) + rows.row_max, FLOAT32)
        return np.exp(stored(exact_scores(self.operands, tile, keys, k), FLOAT32) - lse)

    def factors(self, weights: np.ndarray, dp: np.ndarray, deltas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        p, ds = super().factors(weights, dp, deltas)
        return stored(p, self.format), stored(ds, self.format)

    @np.errstate(all="ignore")
    def add(self, total: np.ndarray, term: np.ndarray) -> None:
        total[...] = stored(total + term, self.format)


class Unfused(Exact):
    """As autograd takes separate operators: whole rows, and each matrix between them in the tensors' format."""

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        keys = max(operands.geometry.padded_keys, 1)
        self.format, self.tile = operands.pipeline.format, (max(SPAN_SCORES // keys, 1), keys)

    @np.errstate(all="ignore")
    def weights(self, tile: Tile, keys: slice, q: np.ndarray, k: np.ndarray, rows: ByQuery) -> np.ndarray:
        scores = store_scores(exact_scores(self.operands, tile, keys, k), self.operands.scale, self.format)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / np.where(rows.row_sum == np.inf, np.inf, weights.sum(-1, keepdims=True))

    @np.errstate(all="ignore")
    def factors(self, weights: np.ndarray, dp: np.ndarray, deltas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        dp, scale = stored(dp, self.format), self.operands.scale or 1
        ds = stored(weights * (dp - (weights * dp).sum(-1, keepdims=True)), self.format)
        return stored(weights, self.format), stored(ds * scale, self.format) / scale
