"""Attention for some query rows, one run of key blocks at a time, so that no whole score matrix exists."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cubesim.engine.softmax import REGISTER_LANES, Softmax, normalise, rescale, weigh
from cubesim.engine.vector_math import VectorUnit, apply
from cubesim.formats.arrays import bits_of, format_of
from cubesim.formats.convert import widen
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim
from cubesim.jit.elementwise import elementwise
from cubesim.jit.threads import abandoned
from cubesim.ops.matmul.mmad import mmad
from cubesim.ops.plan import Plan
from cubesim.ops.vector.call import vector_claims

_SPAN_SCORES = 1 << 18
_SPAN_KEY_ELEMENTS = 1 << 21
_REFERENCE_SCORES = 1 << 21
_WHOLE_TREES = (256, 512)  # block lengths that are summed as one tree


class OnlineSoftmax:
    """The running maximum, total and output of queries shaped [..., groups, rows, depth].

    The leading axes are shared with the keys and values; groups and rows meet the same ones.
    """

    def __init__(
        self, softmax: Softmax, chip: Chip, block: int, scale: np.ndarray, q: np.ndarray, value_width: int
    ) -> None:
        self._softmax, self._chip, self._block, self._scale_bits = softmax, chip, block, bits_of(scale).item()
        self._shape, self._first = q.shape[:-1], True
        self._q = bits_of(q).reshape(*q.shape[:-3], -1, q.shape[-1]).view(q.dtype)
        self.peaks = np.full((*self._shape, 1), -math.inf, np.float32)
        self.totals, self._residues = np.zeros((2, *self._shape, 1), np.float32)
        self.outputs = np.zeros((*self._shape, value_width), np.float32)

    def spans(self, start: int, stop: int) -> Iterator[slice]:
        """The runs of keys to absorb: several whole blocks, or the last and shorter one."""
        key_elements = math.prod(self._q.shape[:-2]) * max(self._q.shape[-1], self.outputs.shape[-1])
        keys = min(_SPAN_SCORES // self.peaks.size, _SPAN_KEY_ELEMENTS // key_elements)
        while start < stop and not abandoned():
            length = min(max(keys, self._block), stop - start)
            length = length - length % self._block or length
            yield slice(start, start + length)
            start += length

    def absorb(self, k: np.ndarray, v: np.ndarray, hidden: np.ndarray | None = None) -> None:
        """Take in one span. `hidden` is boolean, and broadcasts to [..., groups, rows, keys]."""
        if hidden is None or not hidden.any():
            self._absorb(k, v, None)
            return
        seen = np.flatnonzero(~hidden.all(axis=tuple(range(hidden.ndim - 1))))
        end = (seen[-1] // self._block + 1) * self._block if seen.size else 0
        if end:
            self._absorb(k[..., :end, :], v[..., :end, :], hidden[..., :end])
        if end >= k.shape[-2]:
            return
        # Wholly hidden blocks only add +0, unless a row has seen no key yet or 0 meets a value that is not finite.
        if (self.peaks > self._softmax.hidden_score).all() and _is_finite(v[..., end:, :]):
            apply(VectorUnit.add, self._softmax.unit, [self.outputs, np.zeros((), np.float32)], self.outputs)
        else:
            self._absorb(k[..., end:, :], v[..., end:, :], hidden[..., end:])

    def finish(self, out: np.ndarray) -> None:
        elementwise(normalise, (self._softmax,), [self.outputs, self.totals, self.peaks], out)

    def _absorb(self, k: np.ndarray, v: np.ndarray, hidden: np.ndarray | None) -> None:
        (*batch, rows, _), keys, count = self._q.shape, k.shape[-2], self.peaks.size
        length = min(keys, self._block)
        blocks, padding = keys // length, -length % REGISTER_LANES
        scores = np.ascontiguousarray(mmad(self._q, k.swapaxes(-1, -2), chip=self._chip))
        mask = None
        if hidden is not None or padding:
            mask = np.ones((*self._shape, keys + padding), bool)
            mask[..., :keys] = False if hidden is None else hidden
        if padding:
            scores = np.concatenate([scores, np.zeros((*batch, rows, padding), np.float32)], -1)

        weights = np.empty((*batch, rows, blocks, length + padding), v.dtype)
        peaks, sums = np.empty((count, blocks + 1), np.float32), np.empty((count, blocks), np.float32)
        peaks[:, 0] = self.peaks.ravel()
        arrays = _addresses(scores, scores if mask is None else mask, weights, peaks, sums)
        sizes = count, blocks, length + padding
        weigh(self._softmax, mask is not None).run(*arrays, *sizes, self._scale_bits, length in _WHOLE_TREES)

        values = v.reshape(*batch, blocks, length, v.shape[-1])
        products = np.ascontiguousarray(mmad(weights[..., :length].swapaxes(-2, -3), values, chip=self._chip))
        arrays = _addresses(products, peaks, sums, self.outputs, self.totals, self._residues)
        rescale(self._softmax).run(*arrays, count // rows, blocks, rows, v.shape[-1], self._first)
        self.peaks, self._first = peaks[:, -1].reshape(self.peaks.shape), False


def softmax_plan(
    operator: str, chip: Chip, shape: tuple[int, ...], softmax: Softmax, keys: int, block: int, *claims: Claim
) -> Plan:
    """The plan of an attention kernel, whose depth is that of the product with the values."""
    format, length = softmax.weights.format, min(keys, block)
    product = mmad.plan(np.empty((1, length), format.dtype), np.empty((length, 1), format.dtype), chip=chip)
    return replace(
        product,
        operator=operator,
        shape=shape,
        format=format,
        operand_steps={},
        output_steps=(softmax.weights,),
        depth=keys,
        roundings=-(-keys // block) * (product.roundings + 2),
        claims=tuple(
            dict.fromkeys((*claims, *product.claims, *vector_claims(chip, multiply_add=True, approximate=True)))
        ),
    )


def reference_rows(keys: int) -> int:
    """How many query rows the float64 reference takes at once."""
    return max(_REFERENCE_SCORES // keys, 1)


def reference_attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float, hidden: np.ndarray | None = None
) -> np.ndarray:
    """softmax(scale q k^T) v in float64. A row with every key hidden weighs them equally."""
    scores = widen(q) @ widen(k).swapaxes(-1, -2)
    scores *= scale
    if hidden is not None:
        np.copyto(scores, np.finfo(np.float64).min, where=hidden)
    scores -= scores.max(-1, keepdims=True)
    np.exp(scores, out=scores)
    return scores @ widen(v) / scores.sum(-1, keepdims=True)


def _addresses(*arrays: np.ndarray) -> list[int]:
    return [x.ctypes.data for x in arrays]


def _is_finite(x: np.ndarray) -> bool:
    return bool((bits_of(x) & 0x7FFF).max() < format_of(x, "v").inf_code)
