"""Flash attention, as the 950's CATLASS kernel computes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cubesim.engine.softmax import Softmax
from cubesim.engine.vector_math import vector_unit
from cubesim.errors import invalid
from cubesim.formats.arguments import check_broadcasts_to
from cubesim.formats.arrays import allocate, as_array
from cubesim.formats.catalog import FLOAT32, FLOAT64, Format, Rounding
from cubesim.formats.convert import cast, widen
from cubesim.formats.tiles import Tile, tiles
from cubesim.hardware.chips import ASCEND_950
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.jit.threads import for_each
from cubesim.ops.attention.online_softmax import OnlineSoftmax, reference_attention, reference_rows, softmax_plan
from cubesim.ops.attention.paged import PageTable, as_counts, as_scale, common_format
from cubesim.ops.plan import Call, Operator
from cubesim.ops.vector.call import in_float64

_BLOCK = 128
_KERNEL_HEAD_SIZE = 128
_HIDDEN_SCORE = float.fromhex("-0x1.c363ccp127")  # -3e38 in float32
_TILE_ROWS = 256
_TILE_SCORES = 1 << 18  # with few keys, a tile takes more rows
_REFERENCE_KEY_ELEMENTS = 1 << 21
_LAYOUTS = {"BNSD": (0, 1, 2, 3), "BSND": (0, 2, 1, 3)}
_PIPELINE = Claim("attention pipeline", "online softmax over blocks of 128 keys", Evidence.SOURCE, "CATLASS example 49")


@Operator
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: bool | str = False,
    scale: float | None = None,
    block_table: Any = None,
    kv_lengths: Any = None,
    layout: str = "BNSD",
    chip: ChipLike = "950",
) -> Call:
    """`softmax(scale * q @ k.T) @ v` for float16 or bfloat16, by an online softmax over blocks of 128 keys.

    Tensors are [batch, heads, sequence, size], or [batch, sequence, heads, size] with `layout="BSND"`. Consecutive
    query heads share a key head if there are fewer of those. With a `block_table`, k and v are
    [pages, page_size, heads, size]. `kv_lengths` says how many keys each sequence has.

    `mask` broadcasts to [batch, heads, queries, keys]; non-zero *hides* a key, the opposite of torch. `causal=True`
    aligns the first query with the first key, and `causal="bottom_right"` the last with the last.
    """
    chip = get_chip(chip)
    if chip.arch != ASCEND_950.arch:
        raise invalid(f"attention models the Ascend 950's kernel, but chip is {chip}; mla models the 910B's")
    arrays = {"q": as_array(q, "q"), "k": as_array(k, "k"), "v": as_array(v, "v")}
    format = common_format(arrays)
    if not isinstance(layout, str) or layout.upper() not in _LAYOUTS:
        raise invalid(f"layout must be {' or '.join(_LAYOUTS)}, got {layout!r}")
    order = _LAYOUTS[layout.upper()]
    heads = _Heads.of(arrays, order, mask, causal, block_table, kv_lengths)
    depth, width = heads.q.shape[-1], heads.v.shape[-1]
    scale64, shape = as_scale(scale, depth), (*arrays["q"].shape[:-1], width)
    softmax = Softmax(vector_unit(chip), chip.cast(format, Rounding.AWAY), _HIDDEN_SCORE)
    notes = ("the kernel refuses head sizes above 128; its steps are carried on here",)
    plan = softmax_plan("attention", chip, shape, softmax, max(heads.lengths, default=0), _BLOCK, _PIPELINE)
    plan = replace(plan, notes=notes if max(depth, width) > _KERNEL_HEAD_SIZE else ())

    def output(format: Format) -> tuple[np.ndarray, np.ndarray]:
        out = allocate(shape, format)
        return out, out.transpose(order).reshape(*heads.q.shape[:-1], width)

    def run() -> np.ndarray:
        (out, by_head), scale32 = output(format), cast(scale64, FLOAT32)
        most_rows = max(_TILE_ROWS, _TILE_SCORES // max([_BLOCK, *heads.lengths]))
        pieces = heads.tiles(lambda *extents: math.prod(extents) <= most_rows)

        def run_piece(index: int) -> None:
            tile = pieces[index]
            state = OnlineSoftmax(softmax, chip, _BLOCK, scale32, heads.q[tile], width)
            for keys in state.spans(0, heads.lengths[tile[0].start]):
                state.absorb(*heads.keys_and_values(tile, keys), heads.hidden(tile, keys))
            state.finish(by_head[tile])

        for_each(len(pieces), run_piece)
        return out

    def reference() -> np.ndarray:
        (out, by_head), longest = output(FLOAT64), max(heads.lengths, default=1)
        most_heads, most_rows = max(_REFERENCE_KEY_ELEMENTS // (longest * depth), 1), reference_rows(longest)
        held = None
        for tile in heads.tiles(lambda *n: n[0] * n[1] <= most_heads and math.prod(n) <= most_rows):
            keys = slice(0, heads.lengths[tile[0].start])
            if held != tile[:2]:
                held, (k, v) = tile[:2], (widen(x)[:, :, None] for x in heads.keys_and_values(tile, keys))
            by_head[tile] = reference_attention(heads.q[tile], k, v, scale64.item(), heads.hidden(tile, keys))
        return out

    return Call(plan, run, lambda: in_float64(reference))


@dataclass(frozen=True)
class _Heads:
    """The operands, cut up by tiles of [batch, key head, query head within its group, query]."""

    q: np.ndarray
    k: np.ndarray  # [batch, heads, keys, size], or pages as given
    v: np.ndarray
    pages: PageTable | None
    lengths: list[int]
    mask: np.ndarray | None
    causal: object

    @classmethod
    def of(
        cls, arrays: dict[str, np.ndarray], order: tuple[int, ...], mask: Any, causal: Any, table: Any, lengths: Any
    ) -> "_Heads":
        shapes = ", ".join(f"{name} {x.shape}" for name, x in arrays.items())
        if any(x.ndim != 4 or not x.shape[-1] for x in arrays.values()):
            raise invalid(f"q, k and v must have four axes and a head size of at least 1, got {shapes}")
        q, k, v = (x.transpose(order) if table is None or name == "q" else x for name, x in arrays.items())
        (batch, heads, queries, depth), key_heads = q.shape, k.shape[1 if table is None else 2]
        if k.shape[:-1] != v.shape[:-1] or k.shape[-1] != depth or (table is None and len(k) != batch):
            raise invalid(f"k must have q's batch and head size, and v must match k but for its size; got {shapes}")
        if not key_heads or heads % key_heads:
            raise invalid(f"q's {heads} heads must be a multiple of k's {key_heads}; check the layout of {shapes}")
        pages = None if table is None else PageTable(table, lengths, *k.shape[:2])
        if pages is None:
            if not k.shape[2]:
                raise invalid(f"k has no keys to attend to: {shapes}")
            lengths = as_counts(k.shape[2] if lengths is None else lengths, "kv_lengths", batch, 1, k.shape[2])
        elif len(lengths := pages.lengths) != batch:
            raise invalid(f"block_table must have a row for each of q's {batch} sequences, got {len(lengths)}")
        if not isinstance(causal, str | int | np.bool_) or causal not in (False, True, "top_left", "bottom_right"):
            raise invalid(f"causal must be False, True, 'top_left' or 'bottom_right', got {causal!r}")

        split = (batch, key_heads, heads // key_heads, queries)
        if mask is not None:
            mask = as_array(mask, "mask")
            if mask.dtype.kind not in "biu":
                raise invalid(f"mask must be boolean or integer, non-zero where a key is hidden, got {mask.dtype}")
            keys = k.shape[2] if pages is None else max([*lengths, *mask.shape[-1:]])
            check_broadcasts_to(mask.shape, "mask", (batch, heads, queries, keys))
            mask = np.broadcast_to(mask, (batch, heads, queries, keys)).reshape(*split, keys)
        return cls(q.reshape(*split, depth), k, v, pages, lengths, mask, causal)

    def tiles(self, fits: Callable[..., bool]) -> list[Tile]:
        """Sequences share a tile only if their keys lie alike."""
        alike = self.pages is None and len(set(self.lengths)) == 1
        return list(tiles(self.q.shape[:-1], lambda *extents: (alike or extents[0] == 1) and fits(*extents), 2))

    def keys_and_values(self, tile: Tile, keys: slice) -> tuple[np.ndarray, np.ndarray]:
        batch, heads = tile[:2]
        if self.pages is None:
            return self.k[batch, heads, keys], self.v[batch, heads, keys]
        k, v = (self.pages.gather(x[:, :, heads], batch.start, keys).swapaxes(0, 1)[None] for x in (self.k, self.v))
        return k, v

    def hidden(self, tile: Tile, keys: slice) -> np.ndarray | None:
        hidden = None if self.mask is None else self.mask[(*tile, keys)].astype(bool, copy=False)
        rows = tile[-1]
        shift = self.lengths[tile[0].start] - self.q.shape[-2] if self.causal == "bottom_right" else 0
        if not self.causal or keys.stop - 1 <= rows.start + shift:
            return hidden
        later = ~np.tri(rows.stop - rows.start, keys.stop - keys.start, rows.start + shift - keys.start, bool)
        return later if hidden is None else hidden | later
