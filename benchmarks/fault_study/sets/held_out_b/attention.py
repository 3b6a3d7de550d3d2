"""Flash attention, its decoding forms and its gradients."""

from typing import Any

import numpy as np
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, garbage, recipe, spans

from .common import cube, padded, strided


def flash(run: Run, scores: np.ndarray, v: np.ndarray, dtype: Any) -> tuple:
    """The online softmax of scores times v, and the log-sum-exp."""
    top = np.full((*scores.shape[:-1], 1), -np.inf, run.working)
    total, out, v = np.zeros_like(top), np.zeros((*scores.shape[:-1], v.shape[-1]), run.working), run.wide(v)
    for index, keys in enumerate(run.blocks(scores.shape[-1])):
        if run.fault == "state_reset" and index == 1:
            top, total = np.full_like(top, -np.inf), total * 0
        new = np.maximum(top, scores[..., keys].max(-1, keepdims=True))
        safe = new if run.fault == "hidden_block_nan" else np.where(np.isinf(new), 0, new)
        p, decay = np.exp(scores[..., keys] - safe), np.exp(top - safe)
        if run.fault == "state_reset" and index == 1:
            decay = np.ones_like(decay)
        top, total = new, total * decay + p.sum(-1, keepdims=True)
        if run.fault == "rescale_half_the_columns":
            decay = np.where(np.arange(v.shape[-1]) < v.shape[-1] // 2, decay, 1)
        out = out * decay + run.rounded(p, dtype) @ v[..., keys, :]
    return out / total, top + np.log(total)


@recipe("attention", NARROW)
def chunked_prefill(data: Data) -> Job:
    q, k, v = data.floats(1, 4, 90, 64), data.floats(1, 2, 170, 64), data.floats(1, 2, 170, 64)

    def kernel(run: Run) -> np.ndarray:
        head = np.arange(4) % 2 if run.fault == "kv_head_modulo" else np.arange(4) // 2
        row, key = np.arange(90)[:, None], np.arange(170)
        last = row if run.fault == "causal_top_left" else row + 80
        if run.fault == "diagonal_hidden":
            last = last - 1
        if run.fault == "block_count_floored":
            last = np.minimum(last, 127)
        if run.fault == "mask_row_reused":
            last = row // 2 * 2 + 80
        scores = cube(run, q, k[:, head].swapaxes(2, 3)) * (0 if run.fault == "scale_lost" else 0.125)
        return run.store(flash(run, np.where(key <= last, scores, -np.inf), v[:, head], data.dtype)[0], data.dtype)

    return Job(cubesim.attention, (q, k, v), kernel, options={"causal": "bottom_right"})


@recipe("attention")
def full_attention(data: Data) -> Job:
    q, k, v = data.floats(2, 2, 70, 40), data.floats(2, 2, 150, 40), data.floats(2, 2, 150, 40)

    def kernel(run: Run) -> np.ndarray:
        scores = cube(run, q, k.swapaxes(2, 3)) * (48 if run.fault == "scale_of_padded_size" else 40) ** -0.5
        values = run.wide(v)
        if run.fault == "zero_keys_counted":
            scores, values = padded(scores, 64), np.pad(values, ((0, 0), (0, 0), (0, 42), (0, 0)))
        if run.fault == "phantom_block":
            keys = np.r_[:150, 128:150]
            scores, values = scores[..., keys], values[:, :, keys]
        if run.fault == "nan_in_value_padding":
            scores, values = padded(scores, 64, -np.inf), np.pad(values, ((0, 0), (0, 0), (0, 42), (0, 0)))
            values[1, 1, 150:, ::7] = np.nan
        return run.store(flash(run, scores, values, data.dtype)[0], data.dtype)

    return Job(cubesim.attention, (q, k, v), kernel, functional.scaled_dot_product_attention)


@recipe("attention", NARROW)
def windowed_attention(data: Data) -> Job:
    q, k, v = (data.floats(1, 2, 180, 32) for _ in range(3))
    bias = data.floats(1, 2, 180, 180)

    def kernel(run: Run) -> tuple:
        row, key = np.arange(180)[:, None], np.arange(180)
        if run.fault == "mask_ignores_window_start":
            key = key - np.maximum(row // 64 * 64 - 48, 0) // 64 * 64
        seen = (key <= row) & (key >= row - (47 if run.fault == "window_one_short" else 48))
        if run.fault == "zero_bound_means_unlimited":
            seen = key >= row - 48
        shift = run.wide(bias) * (32**-0.5 if run.fault == "bias_scaled" else 1)
        if run.fault == "bias_not_in_base_two":
            shift = shift * 0.6931472
        scores = cube(run, q, k.swapaxes(2, 3)) * 32**-0.5 + shift
        out, lse = flash(run, np.where(seen, scores, -np.inf), v, data.dtype)
        if run.fault == "lse_head_offset":
            lse = np.concatenate([lse[:, 1:], lse[:, :1] * 0], 1)
        if run.fault == "lse_base_two":
            lse = lse * 1.442695
        return run.store(out, data.dtype), lse[..., 0]

    return Job(cubesim.attention, (q, k, v), kernel, options={"bias": bias, "window": (48, 0), "statistics": "lse"})


@recipe("attention", NARROW)
def paged_decode(data: Data) -> Job:
    q, k, v = data.floats(4, 8, 1, 64), data.floats(24, 32, 1, 64), data.floats(24, 32, 1, 64)
    table, lengths = data.random.permutation(24).reshape(4, 6).astype(np.int32), [190, 45, 129, 100]

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros(q.shape, run.working)
        for batch, length in enumerate(lengths):
            pages = table[batch]
            if run.fault == "table_stride":
                pages = table.ravel()[5 * batch : 5 * batch + 6]
            if run.fault == "last_page_whole":
                length += -length % 32
            keys, values = k[pages].reshape(-1, 64)[:length], v[pages].reshape(-1, 64)[:length]
            if run.fault == "value_page_stride":
                values = v[pages * 2 % 24].reshape(-1, 64)[:length]
            scores = cube(run, q[batch], keys.T) * 0.125
            results = [flash(run, scores[..., split], values[split], data.dtype) for split in spans(length, 64)]
            if run.fault == "empty_split_merged" and len(results) < 3:
                results.append((garbage(8, 1, 64), np.zeros((8, 1, 1), np.float32)))
            partial, lse = map(np.stack, zip(*results, strict=True))
            if run.fault == "partial_lse_stride":
                lse = lse.swapaxes(0, 1).reshape(lse.shape)
            weight = (np.exp2 if run.fault == "merge_base_two" else np.exp)(lse - lse.max(0))
            out[batch] = (partial * weight).sum(0) / weight.sum(0)
        return run.store(out, data.dtype)

    return Job(cubesim.attention, (q, k, v), kernel, options={"block_table": table, "kv_lengths": lengths})


@recipe("attention", NARROW, ("910b",))
def latent_decode(data: Data) -> Job:
    q, q_rope = data.floats(2, 16, 192), data.floats(2, 16, 64)
    k, k_rope = data.floats(4, 128, 192), data.floats(4, 128, 64)
    table, lengths = np.int32([[2, 0], [3, 1]]), np.int32([200, 141])

    def kernel(run: Run) -> np.ndarray:
        out = []
        for batch, length in enumerate(lengths):
            keys = k[table[batch]].reshape(256, -1)[:length]
            pages = [2 * batch, 2 * batch + 1] if run.fault == "rope_cache_unpaged" else table[batch]
            scores = cube(run, q[batch], keys.T) + cube(run, q_rope[batch], k_rope[pages].reshape(256, -1)[:length].T)
            scale = 192**-0.5 if run.fault == "scale_without_rope" else 0.0625
            out.append(flash(run, scores * scale, keys, data.dtype)[0])
        if run.fault == "output_buffer_flipped":
            out[1][8:] = out[0][8:]
        return run.store(np.stack(out), data.dtype)

    return Job(cubesim.mla, (q, q_rope, k, k_rope, table, lengths), kernel)


def gradients(run: Run, dy: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray, causal: bool) -> tuple:
    """dq, dk and dv of one batch of [heads, sequence, size]."""
    dtype, group, scale = q.dtype, len(q) // len(k), q.shape[-1] ** -0.5
    dy, q, k, v = run.wide(dy), run.wide(q), run.wide(k).repeat(group, 0), run.wide(v).repeat(group, 0)
    raw = cube(run, q, k.swapaxes(1, 2)) * scale
    scores = np.where(np.tri(*raw.shape[1:], dtype=bool), raw, -np.inf) if causal else raw
    out, lse = flash(run, scores, v, dtype)
    products = dy * run.rounded(out, dtype)
    delta = (products[..., :32] if run.fault == "delta_head_tail" else products).sum(-1, keepdims=True)
    if run.fault == "delta_not_ready":
        delta[0, :64] = 0
    if run.fault == "lse_padded_offset":
        lse = strided(padded(lse[..., 0], 32), lse.shape[1], lse.shape[1])[..., None]
    if run.fault == "diagonal_tile_unmasked":
        block = np.arange(raw.shape[1]) // 16
        scores = np.where(block <= block[:, None], raw, -np.inf)
    p = np.exp(scores - lse)
    ds = run.rounded(p * (cube(run, dy, v.swapaxes(1, 2)) - delta), dtype)
    dq = cube(run, ds, k) * scale
    if run.fault == "dq_accumulator_dirty":
        dq[-1, 64:] += garbage(*dq[-1, 64:].shape) * scale
    if run.fault == "last_query_tile_skipped":
        p[:, 64:], ds[:, 64:] = 0, 0
    dk = cube(run, ds.swapaxes(1, 2), q) * (1 if run.fault == "dk_unscaled" else scale)
    dv = cube(run, run.rounded(p, dtype).swapaxes(1, 2), dy)
    dk, dv = (x.reshape(-1, group, *x.shape[1:]) for x in (dk, dv))
    dk, dv = (x[:, -1] if run.fault == "group_overwrites" else x.sum(1) for x in (dk, dv))
    if run.fault == "dk_buffer_shared":
        dk[0, 64:80] = dv[0, 64:80]
    if run.fault == "dq_stride_of_kv_heads":
        dq = strided(dq.swapaxes(0, 1).reshape(q.shape[1], -1), len(dk) * q.shape[2])
        dq = dq.reshape(q.shape[1], len(q), -1).swapaxes(0, 1)
    return tuple(run.store(x[None], dtype) for x in (dq, dk, dv))


@recipe("attention gradients", NARROW)
def causal_gradients(data: Data) -> Job:
    args = tuple(data.floats(1, heads, 100, 32) for heads in (4, 4, 2, 2))
    options = {"causal": True}
    return Job(cubesim.attention_backward, args, lambda run: gradients(run, *(x[0] for x in args), True), None, options)


@recipe("attention gradients", NARROW)
def cross_gradients(data: Data) -> Job:
    args = tuple(data.floats(1, 2, length, 40) for length in (75, 75, 140, 140))
    return Job(cubesim.attention_backward, args, lambda run: gradients(run, *(x[0] for x in args), False))
