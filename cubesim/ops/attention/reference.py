"""Attention in float64."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from cubesim.engine.arithmetic import REFERENCE
from cubesim.engine.dense import multiply
from cubesim.formats.arrays import allocate
from cubesim.formats.blocks import chunks
from cubesim.formats.catalog import FLOAT64, Format
from cubesim.formats.convert import cast, widen
from cubesim.jit.threads import for_each
from cubesim.ops.attention.geometry import Geometry, Tile
from cubesim.ops.attention.online_softmax import GATHERED_ELEMENTS, SPAN_SCORES
from cubesim.ops.attention.operands import Operands

# From scores, which it may overwrite, and values to the output and each row's maximum and sum.
Formula: TypeAlias = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, ...]]

REFERENCE_SCORES = 1 << 20
_STORED_ELEMENTS = 1 << 16
_FEWEST_ROWS = 384  # that are worth packing the keys for
_BAND_QUERIES = 128  # that share one range of keys


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b` in float64, with no widened copy of either. `b` broadcasts to a's leading axes."""
    out = np.empty((*a.shape[:-1], b.shape[-1]))
    if a.ndim == b.ndim > 2 and b.shape[-3] == 1 and out.size:  # the heads that share b are one matrix, to pack b once
        rows = (*a.shape[:-3], a.shape[-3] * a.shape[-2])
        multiply(REFERENCE, a.reshape(*rows, a.shape[-1]), b[..., 0, :, :], None, out.reshape(*rows, -1))
        return out
    return multiply(REFERENCE, a, b, None, out)


def stored(x: np.ndarray, format: Format) -> np.ndarray:
    """Float64 values after a trip through a narrower format. The very lowest stay, as hidden scores do."""
    rounded = widen(cast(x, format))
    return np.where(rounded == -np.inf, x, rounded)


def store(x: np.ndarray, format: Format, factor: float = 1) -> np.ndarray:
    """`stored(x / factor) * factor` in place, since each thread has a tile of scores to itself."""
    for chunk in chunks(x.shape, limit=_STORED_ELEMENTS):
        x[chunk] = stored(x[chunk] / factor, format) * factor
    return x


def store_scores(scores: np.ndarray, scale: float, format: Format) -> np.ndarray:
    """As separate operators leave them: rounded once as a product, and again when scaled."""
    return store(store(scores, format, scale) if scale else scores, format)


def exponentiate(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Make the scores exp(score - row's maximum) in place, and give each row's maximum and sum."""
    peaks = scores.max(-1, keepdims=True)
    scores -= peaks
    return peaks, np.exp(scores, out=scores).sum(-1, keepdims=True)


def softmax_times_values(scores: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    peaks, totals = exponentiate(scores)
    return product(scores, v) / totals, peaks, totals


def exact_scores(operands: Operands, tile: Tile, keys: slice, k: np.ndarray) -> np.ndarray:
    """[batch, key heads, group, queries, keys]. Hidden ones are the kernel's own value, so that a whole row can be."""
    scores = product(operands.q[tile.rows], k[:, :, None].swapaxes(-1, -2))
    scoring, (hidden, bias) = operands.pipeline.softmax.scoring, operands.hidden_and_bias(tile, keys)
    scores *= operands.scale
    if bias is not None:
        scores += widen(bias) * (operands.scale if scoring.scale_bias else 1)
        np.maximum(scores, scoring.hidden_score, out=scores)
    if hidden is not None:
        np.copyto(scores, scoring.hidden_score, where=hidden)
    return scores


def exact_attention(operands: Operands, formula: Formula = softmax_times_values) -> list[np.ndarray]:
    """The output, and each row's maximum and sum."""
    geometry, kernel = operands.geometry, operands.pipeline.kernel
    results = [allocate(shape, FLOAT64) for shape in (geometry.output_shape, *[geometry.statistics_shape] * 2)]
    out, row_max, row_sum = geometry.grouped(results[0]), *map(geometry.grouped_statistic, results[1:])
    tiles = reference_tiles(geometry)
    may_weigh_all = not kernel.zero_hidden_rows and (operands.mask is not None or operands.bias is not None)

    def run_tile(index: int) -> None:
        tile, rows = tiles[index], tiles[index].rows
        keys = slice(0, tile.keys) if may_weigh_all else tile.weighed_by(tile.queries, kernel.zero_hidden_rows)
        if keys.start == keys.stop:
            out[rows], row_max[rows], row_sum[rows] = 0, kernel.hidden_score, math.inf
            return
        k, v = operands.keys_and_values(tile, keys)
        with np.errstate(all="ignore"):
            out[rows], row_max[rows], row_sum[rows] = formula(exact_scores(operands, tile, keys, k), v[:, :, None])
        if kernel.zero_hidden_rows:
            empty = row_max[rows][..., 0] == kernel.hidden_score
            out[rows][empty], row_sum[rows][empty] = 0, math.inf

    for_each(len(tiles), run_tile)
    return results


@lru_cache(maxsize=64)
def reference_tiles(geometry: Geometry) -> list[Tile]:
    tiles: list[Tile] = []
    for sequences in geometry.sequences():
        keys, size = max(sequences.keys, 1), max(geometry.size, geometry.value_size)
        most_heads = GATHERED_ELEMENTS // (keys * size) if geometry.page_size else math.inf
        most_rows = min(REFERENCE_SCORES // max(keys, size), max(SPAN_SCORES // max(keys, size), _FEWEST_ROWS))
        tiles += geometry.tiles(sequences, _BAND_QUERIES, most_heads, most_rows)
    return tiles
