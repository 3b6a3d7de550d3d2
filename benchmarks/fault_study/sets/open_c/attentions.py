"""Forward attention."""

from itertools import pairwise, product
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, recipe, spans
from benchmarks.fault_study.sets.open_c.common import (
    empty,
    moved,
    read,
    size,
)
from benchmarks.fault_study.sets.open_c.flash import ahead, flash


def _sdpa(q: Any, k: Any, v: Any, hidden: np.ndarray | None = None, **options: Any) -> Any:
    mask = None if hidden is None else torch.tensor(~hidden)
    return functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


@recipe("attention")
def causal_prefill(data: Data) -> Job:
    """A chunk of queries after a cached prefix, with grouped heads."""
    q, k, v = data.floats(1, 4, 129, 64), data.floats(1, 2, 200, 64), data.floats(1, 2, 200, 64)

    def kernel(run: Run) -> np.ndarray:
        out, hidden = empty(run, *q.shape), ahead(129, 200) > 0
        if run.fault == "own_key_hidden":
            hidden = ahead(129, 200) >= 0
        if run.fault == "diagonal_ignores_prefix":
            hidden = ahead(129, 200) > 129 - 200
        for head in range(4):
            shared = head % 2 if run.fault == "key_head_modulo" else head // 2
            out[0, head] = flash(run, q[0, head], k[0, shared], v[0, shared], 0.125, hidden)[0]
        return run.store(out, data.dtype)

    options = {"causal": "bottom_right"}
    return Job(cubesim.attention, (q, k, v), kernel, lambda *args: _sdpa(*args, ahead(129, 200) > 0), options)


@recipe("attention")
def encoder_attention(data: Data) -> Job:
    q, k, v = (data.floats(1, 3, 150, 72) for _ in range(3))

    def kernel(run: Run) -> np.ndarray:
        scale = 72**-0.5 if run.fault == "cached_default_scale" else 0.15
        heads = [flash(run, *head, scale)[0] for head in zip(q[0], k[0], v[0], strict=True)]
        return run.store(np.stack(heads)[None], data.dtype)

    return Job(cubesim.attention, (q, k, v), kernel, lambda *args: _sdpa(*args, scale=0.15), {"scale": 0.15})


@recipe("attention")
def sliding_window(data: Data) -> Job:
    q, k, v = (data.floats(1, 2, 230, 64) for _ in range(3))
    distance = ahead(230, 230)

    def outside(before: int) -> np.ndarray:
        return (distance > 0) | (distance < -before)

    def kernel(run: Run) -> np.ndarray:
        hidden = outside(79 if run.fault == "window_one_short" else 80)
        heads = [flash(run, *head, 0.125, hidden)[0] for head in zip(q[0], k[0], v[0], strict=True)]
        return run.store(np.stack(heads)[None], data.dtype)

    options = {"causal": True, "window": (80, 0)}
    return Job(cubesim.attention, (q, k, v), kernel, lambda *args: _sdpa(*args, outside(80)), options)


@recipe("attention")
def masked_biased_attention(data: Data) -> Job:
    q, k, v = data.floats(2, 2, 100, 48), data.floats(2, 2, 160, 48), data.floats(2, 2, 160, 48)
    mask, bias = data.random.random((2, 1, 100, 160)) < 0.3, data.floats(1, 2, 100, 160)

    def kernel(run: Run) -> np.ndarray:
        out, scale = empty(run, *q.shape), 48**-0.5
        for at in np.ndindex(2, 2):
            offsets = run.wide(bias[0, at[1]]) * (scale if run.fault == "bias_scaled_too" else 1)
            out[at] = flash(run, q[at], k[at], v[at], scale, mask[at[0], 0], offsets)[0]
        return run.store(out, data.dtype)

    def with_torch(q: Any, k: Any, v: Any) -> Any:
        offsets = torch.tensor(np.where(mask, -np.inf, bias.astype(np.float32))).to(q.dtype)
        return functional.scaled_dot_product_attention(q, k, v, offsets)

    return Job(cubesim.attention, (q, k, v), kernel, with_torch, {"mask": mask, "bias": bias})


@recipe("attention", NARROW)
def paged_decode(data: Data) -> Job:
    """The four query heads of a key head are the rows of one tile."""
    lengths = [150, 37, 200, 96]
    q, k, v = data.floats(4, 8, 1, 64), data.floats(28, 32, 2, 64), data.floats(28, 32, 2, 64)
    table = data.random.permutation(28).reshape(4, 7).astype(np.int32)

    def kernel(run: Run) -> np.ndarray:
        out = empty(run, 4, 2, 4, 64)
        for (batch, length), head in product(enumerate(lengths), range(2)):
            pages = value_pages = table[batch]
            if run.fault == "value_page_not_advanced":
                value_pages = pages[np.arange(7) // 2 * 2]
            if run.fault == "last_page_read_whole":
                length += -length % 32
            keys, values = k[pages, :, head].reshape(-1, 64), v[value_pages, :, head].reshape(-1, 64)
            out[batch, head] = flash(run, q[batch, 4 * head : 4 * head + 4, 0], keys[:length], values[:length], 0.125)[
                0
            ]
        return run.store(out.reshape(q.shape), data.dtype)

    return Job(cubesim.attention, (q, k, v), kernel, options={"block_table": table, "kv_lengths": lengths})


@recipe("attention", NARROW)
def split_keys(data: Data) -> Job:
    """Cores share the keys; their parts are merged by log-sum-exp. Rows are (query, head) pairs."""
    q, k, v = data.floats(1, 8, 36, 16), data.floats(1, 1, 330, 16), data.floats(1, 1, 330, 16)

    def kernel(run: Run) -> tuple[np.ndarray, np.ndarray]:
        packed = q[0].swapaxes(0, 1).reshape(288, 16)
        parts = [flash(run, packed, k[0, 0, keys], v[0, 0, keys], 0.25) for keys in spans(330, run.tile_n)]
        outputs, logs = map(np.stack, zip(*parts, strict=True))
        if run.fault == "partial_lse_pitch_assumed":
            logs = read(np.pad(logs, ((0, 0), (0, 32))), 0, len(logs), 288, 288)
        weights = np.exp(logs - logs.max(0))
        out, total = (weights[..., None] * outputs).sum(0), weights.sum(0)
        repeats = 288 % 256 if run.fault == "repeat_count_wraps" else 288
        out[:repeats] /= total[:repeats, None]
        lse = (logs.max(0) + np.log(total)).reshape(36, 8)
        lse = lse.reshape(8, 36) if run.fault == "lse_stored_in_packed_order" else lse.T
        if run.fault == "lse_never_stored":
            lse = empty(run, 8, 36)
        return run.store(out.reshape(36, 8, 16).swapaxes(0, 1)[None], data.dtype), run.store(lse[None], np.float32)

    return Job(cubesim.attention, (q, k, v), kernel, options={"statistics": "lse"})


@recipe("attention", NARROW)
def packed_sequences(data: Data) -> Job:
    q_lengths, kv_lengths = [70, 25, 50], [70, 110, 38]
    q, k, v = data.floats(145, 2, 64), data.floats(218, 2, 64), data.floats(218, 2, 64)

    def kernel(run: Run) -> np.ndarray:
        out = empty(run, *q.shape)
        bounds = zip(pairwise(np.cumsum([0, *q_lengths])), pairwise(np.cumsum([0, *kv_lengths])), strict=True)
        for (queries, keys), head in product(bounds, range(2)):
            rows, keys = slice(*queries), slice(*keys)
            if run.fault == "keys_start_at_query_offset":
                keys = moved(keys, rows.start - keys.start)
            hidden = ahead(size(rows), size(keys)) > 0
            result = flash(run, q[rows, head], k[keys, head], v[keys, head], 0.125, hidden)[0]
            written = ~hidden.all(1, keepdims=True) if run.fault == "keyless_rows_unwritten" else True
            np.copyto(out[rows, head], result, where=written)
        if run.fault == "output_zeroed_late":
            out.reshape(-1)[2320:4640] = 0
        return run.store(out, data.dtype)

    options = {"layout": "TND", "q_lengths": q_lengths, "kv_lengths": kv_lengths, "causal": "bottom_right"}
    return Job(cubesim.attention, (q, k, v), kernel, options=options | {"zero_hidden_rows": True})


@recipe("attention", NARROW, ("910b",))
def latent_decode(data: Data) -> Job:
    lengths, table = [200, 75], np.int32([[2, 0], [3, 1]])
    q, q_rope = data.floats(2, 16, 512), data.floats(2, 16, 64)
    k, k_rope = data.floats(4, 128, 512), data.floats(4, 128, 64)

    def kernel(run: Run) -> np.ndarray:
        out = empty(run, *q.shape)
        for batch, length in enumerate(lengths):
            latent, rope = (cache[table[batch]].reshape(256, -1)[:length] for cache in (k, k_rope))
            values = latent.copy()
            if run.fault == "value_load_has_other_width":
                values[:, 64:] = 0
            out[batch] = flash(run, np.hstack([q[batch], q_rope[batch]]), np.hstack([latent, rope]), values, 0.046875)[
                0
            ]
        return run.store(out, data.dtype)

    return Job(cubesim.mla, (q, q_rope, k, k_rope, table, lengths), kernel, options={"scale": 0.046875})
