"""An attention call as single heads, from which `diagnose` solves for what a device did."""

from collections.abc import Iterator

import numpy as np

from cubesim.formats.blocks import round_up
from cubesim.formats.convert import widen
from cubesim.ops.attention.geometry import Tile
from cubesim.ops.attention.operands import Operands
from cubesim.ops.products import Head, Label


def each_head(operands: Operands) -> Iterator[Head]:
    geometry = operands.geometry
    for sequences in geometry.sequences():
        if sequences.queries and sequences.keys:
            for place in np.ndindex(sequences.batch.stop - sequences.batch.start, geometry.key_heads, geometry.group):
                chunk = (*(slice(i, i + 1) for i in place), slice(0, sequences.queries))
                yield _head(operands, geometry.tile(sequences, chunk))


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
    )
