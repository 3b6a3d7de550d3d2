"""The arguments of FlashAttentionScore and FusedInferAttentionScore, as options of `attention`."""

from typing import Any

import numpy as np

from cubesim.errors import as_integer, invalid
from cubesim.formats.arrays import as_array
from cubesim.ops.unmodelled import refuse_unless

PADDED_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD")
COPIES = 8  # of each row's maximum and sum, which fill 32 bytes


def hiding(mask: Any, mode: Any, before: Any, after: Any) -> dict[str, Any]:
    """Modes 2 to 4 come with a compressed mask, which only turns them on."""
    refuse_unless("sparse_mode (sparseMode)", mode, 0, 1, 2, 3, 4)
    window = as_integer(before, "the number of tokens before"), as_integer(after, "the number of tokens after")
    if mask is None:
        return {}
    mask = as_array(mask, "the attention mask")
    if mask.dtype.kind not in "biu" or mask.ndim < 2:
        raise invalid(f"the attention mask must be a bool or 8-bit matrix, got {mask.dtype} of shape {mask.shape}")
    if mode < 2:
        return {"mask": mask[:, None] if mask.ndim == 3 else mask}
    return {"window": window} if mode == 4 else {"causal": "top_left" if mode == 2 else "bottom_right"}


def flash_options(shift: Any, mask: Any, keep: Any, before: Any, after: Any, precise: Any, mode: Any) -> dict[str, Any]:
    refuse_unless("no dropout, so keep_prob (keepProb)", keep, 1)
    refuse_unless("inner_precise (innerPrecise)", precise, 0, 1, 2, 3)
    options = hiding(mask, mode, before, after) | {"bias": shift, "scale_bias": True, "kernel": "flash"}
    return options | ({"zero_hidden_rows": precise >= 2} if "mask" in options else {})


def infer_options(
    shift: Any, mask: Any, before: Any, after: Any, precise: Any, mode: Any, one_query: bool
) -> dict[str, Any]:
    """One query takes its mask whole in every mode."""
    refuse_unless("inner_precise (innerPrecise)", precise, 0, 1, 2, 3)
    options = hiding(mask, mode, before, after)
    if one_query:
        options = hiding(mask, 0, 0, 0)
    return options | {"bias": shift, "high_performance": precise in (1, 3), "kernel": "infer"}


def paged(cache: Any, page_size: int) -> Any:
    """A cache of four axes comes as [pages, heads, page, size]."""
    cache = cache.swapaxes(1, 2) if cache.ndim == 4 else cache
    if tuple(cache.shape[1:2]) != (page_size,):
        raise invalid(f"the block size is {page_size}, which is not the length of the cache's pages")
    return cache


def counts(ends: Any, name: str) -> np.ndarray:
    ends = as_array(ends, name)
    if ends.ndim != 1 or ends.dtype.kind not in "iu":
        raise invalid(f"{name} must be a list of integers")
    return np.diff(ends, prepend=0)


def statistics_shape(q: Any, layout: str, heads: int) -> tuple[int, ...]:
    if q.ndim != len(layout):
        raise invalid(f"query must have {len(layout)} axes in layout {layout}, got shape {tuple(q.shape)}")
    extents = dict(zip(layout, q.shape, strict=True))
    return (extents["T"], heads) if layout == "TND" else (extents["B"], heads, extents["S"])


def stored_statistic(x: Any, lengths: Any = None) -> Any:
    """With the `lengths` of TND sequences, the shape stays [tokens, heads], but each one's are stored heads first."""
    if lengths is not None:
        x = x.reshape(-1)[_heads_first(x.shape, lengths)].reshape(x.shape)
    return x[..., None][..., [0] * COPIES]


def read_statistic(x: Any, lengths: Any = None) -> Any:
    x = x[..., 0]
    return x if lengths is None else x.reshape(-1)[np.argsort(_heads_first(x.shape, lengths))].reshape(x.shape)


def _heads_first(shape: tuple[int, ...], lengths: Any) -> np.ndarray:
    sequences = np.split(np.arange(shape[0] * shape[1]).reshape(shape), np.cumsum(lengths))
    return np.concatenate([each.T.ravel() for each in sequences])
