"""Checks of the attention operators' arguments."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from cubesim.errors import as_integer, invalid
from cubesim.formats.arguments import check_broadcasts_to
from cubesim.formats.arrays import as_array, bits_of, format_of
from cubesim.formats.catalog import FLOAT32, Format, get_format
from cubesim.hardware.chip import Chip
from cubesim.hardware.stock.attention import Kernel
from cubesim.ops.attention.geometry import LAYOUTS, UNBOUNDED, Band, Geometry
from cubesim.ops.precision import HALVES, WIDE_FLOATS
from cubesim.ops.vector.call import as_number

Shape = tuple[int, ...]
Counts = int | tuple[int, ...] | None

_NO_LIMIT = 2**31 - 1  # as the vendor's operators write it
_CORNERS = ("top_left", "bottom_right")


def common_format(arrays: Mapping[str, np.ndarray]) -> Format:
    """The tensors' format. Those in float64 are rounded to it, or to float32 if all are."""
    narrow = [(name, x) for name, x in arrays.items() if x.dtype != np.float64]
    if not narrow:
        return FLOAT32
    first, format = narrow[0][0], format_of(narrow[0][1], narrow[0][0])
    if format not in HALVES and format != FLOAT32:
        raise invalid(f"{first} is {format}; attention takes float16, bfloat16 or float32, which cast converts to")
    for name, x in narrow:
        if x.dtype != format.dtype:
            raise invalid(f"{name} must have {first}'s dtype {format}, got {x.dtype}")
    return format


def get_kernel(chip: Chip, name: Any) -> Kernel:
    chip.require_cube()
    for kernel in chip.attention.kernels:
        if kernel.name == (chip.attention.default if name is None else name):
            return kernel
    raise invalid(f"kernel must be one of {', '.join(each.name for each in chip.attention.kernels)}, got {name!r}")


def as_scale(scale: Any, size: int) -> float:
    """1 / sqrt(size) unless given."""
    if scale is None:
        return 1 / math.sqrt(size)
    number = scale if type(scale) is float else as_number(scale, "scale").item()
    if not math.isfinite(number):
        raise invalid(f"scale must be finite, got {number}")
    return number


def as_counts(given: Any, name: str) -> Counts:
    """One whole number for each sequence, or one for all."""
    if given is None:
        return None
    counts = as_array(given, name)
    if (counts.size and counts.dtype.kind not in "iu") or counts.ndim > 1:
        raise invalid(f"{name} must be integers, one per sequence, got {counts.dtype} of shape {counts.shape}")
    return tuple(counts.tolist()) if counts.ndim else counts.item()


def each_count(counts: Counts, name: str, sequences: int, low: int, high: int, default: Counts = None) -> Shape:
    """A count within bounds for each sequence."""
    counts = default if counts is None else counts
    if not isinstance(counts, tuple):
        counts = (as_integer(counts, name),) * sequences
    if len(counts) != sequences:
        raise invalid(f"{name} must be {sequences} integers, one per sequence, got {len(counts)}")
    for index, count in enumerate(counts):
        if not low <= count <= high:
            raise invalid(f"{name}[{index}] must be from {low} to {high}, got {count}")
    return counts


def as_layout(layout: Any) -> str:
    if not isinstance(layout, str) or layout.upper() not in LAYOUTS:
        raise invalid(f"layout must be one of {', '.join(LAYOUTS)}, got {layout!r}")
    return layout.upper()


def as_band(causal: Any, window: Any, align: Any) -> Band:
    if not isinstance(causal, str | int | np.bool_) or causal not in (False, True, *_CORNERS):
        raise invalid(f"causal must be False, True, 'top_left' or 'bottom_right', got {causal!r}")
    if align is not None and (align not in _CORNERS or (isinstance(causal, str) and causal != align)):
        raise invalid(f"align must be 'top_left' or 'bottom_right', and agree with causal={causal!r}; got {align!r}")
    before = after = UNBOUNDED
    if window is not None:
        if not isinstance(window, tuple | list | np.ndarray) or len(window) != 2:
            raise invalid(f"window must be (before, after), each a number of keys or None, got {window!r}")
        sides = [UNBOUNDED if side is None else as_integer(side, "each side of window") for side in window]
        before, after = (UNBOUNDED if side >= _NO_LIMIT else max(side, -UNBOUNDED) for side in sides)
    if not causal:
        return Band(before, after, window is not None and align != "top_left")
    return Band(before, min(after, 0), "bottom_right" in (causal, align))


@lru_cache(maxsize=256)
def check_geometry(
    shapes: tuple[Shape, Shape, Shape],
    table: Shape | None,
    layout: str,
    heads: int | None,
    q_lengths: Counts,
    kv_lengths: Counts,
    band: Band,
    fewest_keys: int,
) -> Geometry:
    """From the shapes of q, k and v, and of the block table."""
    listed = "q {}, k {}, v {}".format(*shapes)
    q, k, v = _with_heads(shapes, layout, heads, table is not None, listed)
    (batch, heads, queries, size), (key_batch, key_heads, keys, key_size) = q, k
    if k[:-1] != v[:-1] or key_size != size or (table is None and key_batch != batch):
        raise invalid(f"k must have q's batch and head size, and v must match k but for its size; got {listed}")
    if not key_heads or heads % key_heads:
        raise invalid(f"q's {heads} heads must be a multiple of k's {key_heads}; check the layout of {listed}")
    if keys < (fewest_keys if table is None else 1):
        raise invalid(f"k has no keys to attend to: {listed}")
    if layout == "TND":
        given = [len(counts) for counts in (q_lengths, kv_lengths) if isinstance(counts, tuple)]
        batch = table[0] if table else max(given, default=1)
    elif table and table[0] != batch:
        raise invalid(f"block_table must have a row for each of q's {batch} sequences, got {table[0]}")
    most_keys = table[1] * keys if table else keys
    query_counts = each_count(q_lengths, "q_lengths", batch, 0, queries, queries)
    key_counts = each_count(kv_lengths, "kv_lengths", batch, fewest_keys, most_keys, None if table else keys)
    if layout == "TND":
        _check_total(query_counts, "q_lengths", "q", queries)
        if not table:
            _check_total(key_counts, "kv_lengths", "k", keys)
        queries = max(query_counts, default=0)
    padded_keys = max(key_counts, default=0) if table or layout == "TND" else keys
    lengths = query_counts, key_counts, queries, padded_keys
    return Geometry(layout, shapes[0], heads, key_heads, size, v[-1], *lengths, keys if table else None, band)


def _with_heads(shapes: tuple[Shape, ...], layout: str, heads: int | None, paged: bool, listed: str) -> list[Shape]:
    """The shapes as [batch or pages, heads, sequence or page size, size]."""
    q, k, v = shapes
    if len(q) != len(layout) or len(k) != len(v) or len(k) not in ((3, 4) if paged else (len(layout),)):
        raise invalid(
            f"in layout {layout}, q, k and v must have {'three' if len(layout) == 3 else 'four'} axes, got {listed}"
        )
    if not all(shape[-1] for shape in shapes):
        raise invalid(f"q, k and v must have a head size of at least 1, got {listed}")

    def split(shape: Shape, parts: int) -> Shape:
        if not parts or shape[-1] % parts:
            raise invalid(
                f"the last axis of {shape} does not hold {parts} heads; check heads and the layout of {listed}"
            )
        return (*shape[:2], parts, shape[-1] // parts)

    if "H" in layout:
        q = split(q, as_integer(heads, "heads", 1))
    if len(k) == 3 and (paged or "H" in layout):
        k, v = split(k, k[-1] // q[-1]), split(v, k[-1] // q[-1])
    orders = LAYOUTS[layout], *[LAYOUTS["BSND" if paged else layout]] * 2
    result = [tuple((1, *shape)[-4:][axis] for axis in order) for shape, order in zip((q, k, v), orders, strict=True)]
    if heads not in (None, result[0][1]):
        raise invalid(f"heads is {heads}, but in layout {layout} q has {result[0][1]}: {listed}")
    return result


def _check_total(counts: Shape, name: str, tensor: str, tokens: int) -> None:
    if sum(counts) != tokens:
        hint = "; pass each sequence's own length, not running totals" if counts[-1:] == (tokens,) else ""
        raise invalid(f"{tensor} has {tokens} tokens, but {name} add up to {sum(counts)}{hint}")


def as_mask(mask: Any, geometry: Geometry) -> np.ndarray:
    mask = as_array(mask, "mask")
    if mask.dtype.kind not in "biu":
        raise invalid(f"mask must be boolean or integer, non-zero where a key is hidden, got {mask.dtype}; bias= adds")
    return _by_score(mask, "mask", geometry)


def as_bias(bias: Any, geometry: Geometry) -> np.ndarray:
    bias = as_array(bias, "bias")
    if bias.dtype == bool or get_format(bias.dtype, "the dtype of bias") not in WIDE_FLOATS:
        raise invalid(f"bias must be float16, bfloat16 or float32, got {bias.dtype}; mask= hides keys")
    return _by_score(bias, "bias", geometry)


def _by_score(x: np.ndarray, name: str, geometry: Geometry) -> np.ndarray:
    """A view that broadcasts to [batch, key heads, group, queries, keys]."""
    shape = (1,) * (4 - x.ndim) + x.shape
    queries, keys = geometry.padded_queries, geometry.padded_keys
    # Where no tensor fixes a length, it may reach past the longest sequence.
    if geometry.layout == "TND":
        queries = max(queries, shape[-2])
    if geometry.layout == "TND" or geometry.page_size:
        keys = max(keys, shape[-1])
    check_broadcasts_to(x.shape, name, (len(geometry.q_lengths), geometry.heads, queries, keys))
    return x.reshape(shape[0], *((1, 1) if shape[1] == 1 else (geometry.key_heads, geometry.group)), *shape[2:])


def as_block_table(block_table: Any) -> np.ndarray:
    table = np.atleast_2d(as_array(block_table, "block_table"))
    if table.ndim != 2 or table.dtype.kind not in "iu":
        raise invalid(f"block_table must be integers [sequences, pages], got {table.dtype} of shape {table.shape}")
    return table


class PageTable:
    """Key j of sequence i is row `j % page_size` of page `table[i, j // page_size]`."""

    def __init__(self, table: np.ndarray, kv_lengths: Shape, pages: int, page_size: int) -> None:
        self._table, self.page_size = table.astype(np.int64), page_size
        # Entries past a sequence's end are never read, so they may hold anything.
        used = np.arange(table.shape[1]) * page_size < np.array(kv_lengths)[:, None]
        for i, j in np.argwhere(used & ((table < 0) | (table >= pages)))[:1]:
            raise invalid(f"block_table[{i}, {j}] is {table[i, j]}, but the cache has pages 0 to {pages - 1}")

    def starts(self, sequence: int) -> np.ndarray:
        """The first token of each of its pages, counted through the cache."""
        return self._table[sequence] * self.page_size

    def gather(self, cache: np.ndarray, sequence: int, keys: slice) -> np.ndarray:
        """From [pages, page_size, ...] to [keys, ...]."""
        page, row = np.divmod(np.arange(keys.start, keys.stop), self.page_size)
        return bits_of(cache)[self._table[sequence, page], row].view(cache.dtype)
