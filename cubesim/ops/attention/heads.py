"""An attention call as single heads, from which `diagnose` solves for what a device did."""

from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np

from cubesim.formats.blocks import blocks, round_up
from cubesim.formats.convert import widen
from cubesim.ops.attention.geometry import Tile, by_head
from cubesim.ops.attention.operands import Operands
from cubesim.ops.products import Head, Label, Product, Storage, dots, gathered

_MOST_SCORES = 1 << 20  # of one key head, whose gradients need them all at once


def each_head(operands: Operands) -> Iterator[Head]:
    return (_head(operands, tile) for tiles in _key_heads(operands) for tile in tiles)


def gradient_products(operands: Operands, grad_output: np.ndarray) -> Iterator[Product]:
    """dq = dS @ k, and over all the queries that share a key head, dk = dS.T @ q and dv = P.T @ grad_output."""
    geometry = operands.geometry

    def gradients(tile: Tile, head: Head, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        weights, dy = head.weights(rows), gathered(geometry.grouped(grad_output)[tile.rows][0, 0, 0], rows)
        by_weight = dots(dy, widen(head.keys_and_values()[1]))
        return head.scale * weights * (by_weight - (weights * by_weight).sum(1, keepdims=True)), weights, dy

    @lru_cache(maxsize=1)
    def factors(number: int) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        heads = [(tile, _head(operands, tile)) for tile in key_heads[number]]
        parts = [(*gradients(tile, head, np.arange(len(head.q))), widen(head.q)) for tile, head in heads]
        by_score, weights, dy, q = (np.concatenate(each).T for each in zip(*parts, strict=True))
        return {1: (by_score, q), 2: (weights, dy)}

    def lines(number: int, result: int, side: int, chosen: np.ndarray) -> np.ndarray:
        return factors(number)[result][side][chosen]

    def of_keys(tile: Tile, length: int, output: np.ndarray) -> np.ndarray:
        own = by_head(output, geometry.layout, geometry.key_heads)[tile.rows[:2]][0, 0]
        return own[tile.first_key : tile.first_key + length]

    key_heads = list(_key_heads(operands))
    for number, tiles in enumerate(key_heads):
        for tile in tiles:
            head = _head(operands, tile)
            k = head.keys_and_values()[0]
            left = partial(lambda tile, head, rows: gradients(tile, head, rows)[0], tile, head)
            yield Product(head.place, len(k), left, partial(gathered, k.T), label=head.label)
        queries = len(tiles) * len(head.q)
        for result in (1, 2) if queries * len(k) <= _MOST_SCORES else ():
            left, right = (partial(lines, number, result, side) for side in (0, 1))
            label = Label("head", f"batch {tile.position[0].start}, key head {tile.position[1].start}")
            axes = (("query heads", len(tiles)), ("queries", len(head.q)))
            yield Product(partial(of_keys, tile, len(k)), queries, left, right, None, label, axes, result)


def _key_heads(operands: Operands) -> Iterator[list[Tile]]:
    """For each key head of each sequence, the query heads that share it."""
    geometry = operands.geometry
    for sequences in (each for each in geometry.sequences() if each.queries and each.keys):
        for place in np.ndindex(sequences.batch.stop - sequences.batch.start, geometry.key_heads):
            outer, queries = [slice(i, i + 1) for i in place], slice(0, sequences.queries)
            yield [geometry.tile(sequences, (*outer, head, queries)) for head in blocks(geometry.group, 1)]


def _head(operands: Operands, tile: Tile) -> Head:
    geometry = operands.geometry
    keys = slice(0, tile.keys if operands.pages or geometry.layout == "TND" else geometry.padded_keys)
    if operands.pages and operands.mask is None and operands.bias is None:
        keys = slice(0, round_up(tile.keys, operands.pages.page_size))  # what is left in the last page
    mask, bias = (
        x if x is None else np.broadcast_to(x[0, 0, 0], (tile.extents[3], keys.stop))
        for x in operands.mask_and_bias(tile, keys)
    )

    def keys_and_values() -> tuple[np.ndarray, np.ndarray]:
        k, v = operands.keys_and_values(tile, keys)
        return k[0, 0], v[0, 0]

    def hidden(queries: np.ndarray) -> np.ndarray:
        key = np.arange(keys.stop)
        ahead = key - queries[:, None]
        outside = (ahead < tile.first_seen) | (ahead > tile.last_seen) | (key >= tile.keys)
        return outside if mask is None else outside | (mask[queries] != 0)

    def added(queries: np.ndarray) -> np.ndarray:
        assert bias is not None
        return widen(bias[queries]) * (operands.scale if operands.pipeline.softmax.scoring.scale_bias else 1)

    batch, key_head, head = (each.start for each in tile.position[:3])
    return Head(
        lambda output: geometry.grouped(output)[tile.rows][0, 0, 0],
        operands.q[tile.rows][0, 0, 0],
        keys_and_values,
        operands.scale,
        hidden,
        None if bias is None else added,
        Label("head", f"batch {batch}, head {key_head * geometry.group + head}"),
        tile.keys,
        _storage(operands, tile),
    )


def _storage(operands: Operands, tile: Tile) -> Storage | None:
    (count, _, length, _), head = operands.k.shape, tile.rows[1].start

    def keys_and_values(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return operands.k[:, head][np.divmod(tokens, length)], operands.v[:, head][np.divmod(tokens, length)]

    if operands.pages:
        return Storage(keys_and_values, count * length, operands.pages.starts(tile.position[0].start), length)
    return Storage(keys_and_values, length, np.array([tile.first_key])) if operands.geometry.layout == "TND" else None
