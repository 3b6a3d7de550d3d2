"""The checked operands of an attention call, and their parts by tile."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cubesim.engine.softmax import MAX_BLOCK
from cubesim.errors import as_integer
from cubesim.formats.arrays import as_array
from cubesim.formats.blocks import part
from cubesim.formats.catalog import Format
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import get_chip
from cubesim.hardware.stock.attention import Shape
from cubesim.ops.attention import arguments
from cubesim.ops.attention.geometry import UNBOUNDED, Geometry, Tile, by_head, shifted
from cubesim.ops.attention.online_softmax import Pipeline, set_up


class Operands(NamedTuple):
    geometry: Geometry
    pipeline: Pipeline
    q: np.ndarray  # [batch, key heads, group, queries, size]
    k: np.ndarray  # [batch, key heads, keys, size], or [pages, key heads, page size, size]
    v: np.ndarray
    pages: arguments.PageTable | None
    mask: np.ndarray | None  # these two broadcast to [batch, key heads, group, queries, keys]
    bias: np.ndarray | None
    scale: float

    def float64_names(self) -> tuple[str, ...]:
        return tuple([name for name, x in (("q", self.q), ("k", self.k), ("v", self.v)) if x.itemsize == 8])

    def keys_and_values(self, tile: Tile, keys: slice) -> tuple[np.ndarray, np.ndarray]:
        """Both as [batch, key heads, keys, size]."""
        batch, heads = tile.rows[:2]
        if self.pages is None:
            index = batch, heads, shifted(keys, tile.first_key)
            return self.k[index], self.v[index]
        caches = (x[:, heads].swapaxes(1, 2) for x in (self.k, self.v))
        k, v = (self.pages.gather(cache, tile.position[0].start, keys).swapaxes(0, 1)[None] for cache in caches)
        return k, v

    def mask_and_bias(self, tile: Tile, keys: slice) -> tuple[np.ndarray | None, np.ndarray | None]:
        mask, bias, index = self.mask, self.bias, (*tile.position, keys)
        return None if mask is None else part(mask, index), None if bias is None else part(bias, index)

    def hidden_and_bias(self, tile: Tile, keys: slice) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The first is true where the mask or the band hides a key."""
        (mask, bias), outside = self.mask_and_bias(tile, keys), tile.outside_band(keys)
        if mask is None:
            return outside, bias
        return mask != 0 if outside is None else (mask != 0) | outside, bias


def check_operands(given: dict[str, Any], **more: np.ndarray) -> Operands:
    """From an operator's arguments by name. `more` are its other tensors of q's dtype."""
    chip = get_chip(given["chip"])
    kernel, layout = arguments.get_kernel(chip, given["kernel"]), arguments.as_layout(given["layout"])
    zero_rows = kernel.zero_hidden_rows if given["zero_hidden_rows"] is None else bool(given["zero_hidden_rows"])
    q, k, v = as_array(given["q"], "q"), as_array(given["k"], "k"), as_array(given["v"], "v")
    format = arguments.common_format({"q": q, "k": k, "v": v, **more})
    table = None if given.get("block_table") is None else arguments.as_block_table(given["block_table"])
    geometry = arguments.check_geometry(
        (q.shape, k.shape, v.shape),
        None if table is None else table.shape,
        layout,
        None if given["heads"] is None else as_integer(given["heads"], "heads"),
        arguments.as_counts(given["q_lengths"], "q_lengths"),
        arguments.as_counts(given["kv_lengths"], "kv_lengths"),
        arguments.as_band(given["causal"], given["window"], given["align"]),
        0 if zero_rows else 1,
    )
    pages = None if table is None else arguments.PageTable(table, geometry.kv_lengths, *k.shape[:2])
    mask = None if given["mask"] is None else arguments.as_mask(given["mask"], geometry)
    bias = None if given["bias"] is None else arguments.as_bias(given["bias"], geometry)
    block = None if given["block"] is None else as_integer(given["block"], "block", 1, MAX_BLOCK)
    scale_bias = bias is not None and bool(given["scale_bias"])
    inputs = _Inputs(format, mask is not None, bias is not None, scale_bias, bool(given.get("high_performance")))
    pipeline = _pipeline(chip, kernel.name, geometry, inputs, block, zero_rows)
    key_layout = layout if pages is None else "BSND"
    k, v = by_head(k, key_layout, geometry.key_heads), by_head(v, key_layout, geometry.key_heads)
    scale = arguments.as_scale(given["scale"], geometry.size)
    return Operands(geometry, pipeline, geometry.grouped(q), k, v, pages, mask, bias, scale)


class _Inputs(NamedTuple):
    format: Format
    masked: bool
    biased: bool
    scale_bias: bool
    high_performance: bool


@lru_cache(maxsize=256)
def _pipeline(
    chip: Chip, name: str, geometry: Geometry, inputs: _Inputs, block: int | None, zero_rows: bool
) -> Pipeline:
    band = geometry.band
    shape = Shape(
        inputs.format,
        batch=len(geometry.q_lengths),
        heads=geometry.heads,
        group=geometry.group,
        queries=geometry.padded_queries,
        keys=max(geometry.kv_lengths, default=0),
        size=geometry.size,
        value_size=geometry.value_size,
        layout=geometry.layout,
        page_size=geometry.page_size,
        masked=inputs.masked,
        causal=band.after == 0,
        windowed=band.before != UNBOUNDED or band.after not in (0, UNBOUNDED),
        biased=inputs.biased,
        high_performance=inputs.high_performance,
        cores=chip.cores,
    )
    kernel = arguments.get_kernel(chip, name).tiled(shape)
    kernel = replace(kernel, block=block or kernel.block, zero_hidden_rows=zero_rows)
    return set_up(chip, kernel, inputs.format, inputs.scale_bias)
