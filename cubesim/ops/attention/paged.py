"""The arguments that the attention operators share: 16-bit tensors, a scale, lengths and a paged cache."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, bits_of, format_of
from cubesim.formats.catalog import Format
from cubesim.ops.precision import HALVES
from cubesim.ops.vector.call import as_number


def common_format(arrays: Mapping[str, np.ndarray]) -> Format:
    format = format_of(arrays["q"], "q")
    if format not in HALVES:
        raise invalid(f"q is {format}; the kernel takes float16 or bfloat16, which cast converts to")
    for name, x in arrays.items():
        if x.dtype != format.dtype:
            raise invalid(f"{name} must have q's dtype {format}, got {x.dtype}")
    return format


def as_scale(scale: Any, depth: int) -> np.ndarray:
    """The softmax scale in float64: 1 / sqrt(depth) unless given."""
    number = as_number(1 / math.sqrt(depth) if scale is None else scale, "scale")
    if not np.isfinite(number):
        raise invalid(f"scale must be finite, got {number}")
    return number


def as_counts(given: Any, name: str, size: int, low: int, high: int) -> list[int]:
    """One whole number for each of `size` sequences, or one for all."""
    counts = as_array(given, name)
    if (counts.size and counts.dtype.kind not in "iu") or counts.shape not in ((), (size,)):
        raise invalid(f"{name} must be {size} integers, one per sequence, got {counts.dtype} of shape {counts.shape}")
    numbers = np.broadcast_to(counts, size).tolist()
    for index, number in enumerate(numbers):
        if not low <= number <= high:
            raise invalid(f"{name}[{index}] must be from {low} to {high}, got {number}")
    return numbers


class PageTable:
    """Key j of sequence i is row `j % page_size` of page `block_table[i, j // page_size]`."""

    def __init__(self, block_table: Any, kv_lengths: Any, pages: int, page_size: int) -> None:
        table = np.atleast_2d(as_array(block_table, "block_table"))
        if table.ndim != 2 or table.dtype.kind not in "iu":
            raise invalid(f"block_table must be integers [sequences, pages], got {table.dtype} of shape {table.shape}")
        self._table, self._page_size = table.astype(np.int64), page_size
        self.lengths = as_counts(kv_lengths, "kv_lengths", len(table), 1, table.shape[1] * page_size)
        # Entries past a sequence's end are never read, so they may hold anything.
        used = np.arange(table.shape[1]) * page_size < np.array(self.lengths)[:, None]
        for i, j in np.argwhere(used & ((table < 0) | (table >= pages)))[:1]:
            raise invalid(f"block_table[{i}, {j}] is {table[i, j]}, but the cache has pages 0 to {pages - 1}")

    def gather(self, cache: np.ndarray, sequence: int, keys: slice) -> np.ndarray:
        """From [pages, page_size, ...] to [keys, ...]."""
        page, row = np.divmod(np.arange(keys.start, keys.stop), self._page_size)
        return bits_of(cache)[self._table[sequence, page], row].view(cache.dtype)
