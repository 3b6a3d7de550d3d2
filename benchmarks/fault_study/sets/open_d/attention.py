"""Flash attention, paged decoding and the backward pass."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, garbage, recipe, spans
from benchmarks.fault_study.sets.open_d.common import dot


def hide(hidden: np.ndarray) -> np.ndarray:
    return np.where(hidden, -np.inf, 0)


def flash(run: Run, q: Any, k: Any, v: Any, scale: float, bias: Any = 0) -> tuple[np.ndarray, np.ndarray]:
    """One head's float32 output and log-sum-exp. A bias of -Inf hides a key."""
    dtype, q, k, v = v.dtype, run.wide(q), run.wide(k), run.wide(v)
    bias = np.broadcast_to(run.wide(bias), (len(q), len(k)))
    top = run.wide(np.full((len(q), 1), -np.inf))
    total, out = np.zeros_like(top), run.wide(np.zeros((len(q), v.shape[1])))
    for keys in run.blocks(len(k)):
        scores = q @ k[keys].T
        if run.fault == "scores_stored_in_16_bits":
            scores = run.rounded(scores, dtype)
        scores = scores * scale + bias[:, keys]
        previous, top = top, np.maximum(top, scores.max(1, keepdims=True))
        shift = top if run.fault == "hidden_block_gives_nan" else np.where(np.isinf(top), 0, top)
        p, decay = np.exp(scores - shift), np.exp(previous - shift)
        total = total * decay + p.sum(1, keepdims=True)
        if run.fault == "rescale_covers_one_repeat":
            out[:, :64] *= decay
        else:
            out *= decay
        out += run.rounded(p, dtype) @ v[keys]
    if run.fault == "row_sum_takes_in_neighbour":
        total = total + total[np.arange(len(q)) ^ 1]
    return out / np.where(total == 0, 1, total), top + np.log(total)


@recipe("attention", NARROW)
def chunked_prefill(data: Data) -> Job:
    q, k, v = data.floats(1, 6, 72, 64), data.floats(1, 2, 200, 64), data.floats(1, 2, 200, 64)
    distance = np.arange(72)[:, None] + 128 - np.arange(200)

    def kernel(run: Run) -> np.ndarray:
        hidden, out = distance < 0, run.wide(np.zeros(q.shape))
        if run.fault == "own_key_hidden":
            hidden = distance <= 0
        if run.fault == "causal_aligned_top_left":
            hidden = distance < 128
        if run.fault == "only_last_block_masked":
            hidden = hidden & (np.arange(200) >= 192)
        for head in range(6):
            source = head % 2 if run.fault == "key_head_by_modulo" else head // 3
            result, _ = flash(run, q[0, head], k[0, source], v[0, source], 0.125, hide(hidden))
            if run.fault == "division_covers_first_head_of_group" and head % 3:
                scores = run.wide(q[0, head]) @ run.wide(k[0, source]).T * 0.125 + run.wide(hide(hidden))
                result *= np.exp(scores - scores.max(1, keepdims=True)).sum(1, keepdims=True)
            out[0, head] = result
        return run.store(out, data.dtype)

    def stock(*args: torch.Tensor) -> torch.Tensor:
        return sdpa(*args, attn_mask=torch.tensor(distance >= 0), enable_gqa=True)

    return Job(cubesim.attention, (q, k, v), kernel, stock, {"causal": "bottom_right"})


@recipe("attention", NARROW)
def sliding_window(data: Data) -> Job:
    q, k, v = (data.floats(1, 2, 210, 48) for _ in range(3))
    distance = np.arange(210)[:, None] - np.arange(210)

    def kernel(run: Run) -> np.ndarray:
        before = 64 if run.fault == "window_one_too_wide" else 63
        if run.fault == "window_mask_skipped":
            before = 210
        after = 63 if run.fault == "window_also_looks_ahead" else 0
        scale = (64 if run.fault == "scale_from_padded_head_size" else 48) ** -0.5
        bias = hide((distance > before) | (distance < -after))
        out = [flash(run, q[0, head], k[0, head], v[0, head], scale, bias)[0] for head in range(2)]
        return run.store(np.stack(out)[None], data.dtype)

    def stock(*args: torch.Tensor) -> torch.Tensor:
        return sdpa(*args, attn_mask=torch.tensor((distance >= 0) & (distance <= 63)))

    return Job(cubesim.attention, (q, k, v), kernel, stock, {"window": (63, 0)})


@recipe("attention")
def biased_cross_attention(data: Data) -> Job:
    q, k, v = data.floats(2, 2, 50, 96), data.floats(2, 2, 170, 96), data.floats(2, 2, 170, 96)
    bias = data.floats(2, 2, 50, 170)

    def kernel(run: Run) -> np.ndarray:
        out, scale = run.wide(np.zeros(q.shape)), 96**-0.5 if run.fault == "callers_scale_ignored" else 0.15
        for at in np.ndindex(2, 2):
            keys, values, shift = k[at], v[at], run.wide(bias[at])
            if run.fault == "bias_lacks_log2e":
                shift *= np.log(2)
            if run.fault == "padding_keys_score_zero":
                keys, values = (np.pad(each, [(0, 22), (0, 0)]) for each in (keys, values))
                shift = np.pad(shift, [(0, 0), (0, 22)])
            out[at] = flash(run, q[at], keys, values, scale, shift)[0]
        return run.store(out, data.dtype)

    def stock(*args: torch.Tensor) -> torch.Tensor:
        return sdpa(*args, attn_mask=torch.tensor(bias.astype(np.float32)).to(args[0].dtype), scale=0.15)

    return Job(cubesim.attention, (q, k, v), kernel, stock, {"bias": bias, "scale": 0.15})


@recipe("attention", NARROW)
def packed_sequences(data: Data) -> Job:
    q_lengths, kv_lengths = [45, 70, 30], [45, 100, 18]
    q, k, v = data.floats(145, 2, 64), data.floats(163, 2, 64), data.floats(163, 2, 64)

    def kernel(run: Run) -> np.ndarray:
        out = run.wide(np.zeros(q.shape))
        for sequence, head in np.ndindex(3, 2):
            m, n = q_lengths[sequence], kv_lengths[sequence]
            row, key = sum(q_lengths[:sequence]), sum(kv_lengths[:sequence])
            if run.fault == "keys_start_at_query_offset":
                key = row
            hidden = np.arange(m)[:, None] + n - m < np.arange(n)
            keys, values = k[key : key + n, head], v[key : key + n, head]
            result, _ = flash(run, q[row : row + m, head], keys, values, 0.125, hide(hidden))
            if run.fault == "keyless_rows_not_written":
                result = np.where(hidden.all(1, keepdims=True), garbage(m, 64), result)
            out[row : row + m, head] = result
        return run.store(out, data.dtype)

    options = {"layout": "TND", "q_lengths": q_lengths, "kv_lengths": kv_lengths, "causal": "bottom_right"}
    return Job(cubesim.attention, (q, k, v), kernel, options=options | {"zero_hidden_rows": True})


def merge(run: Run, states: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Join the outputs of several ranges of keys."""
    outs, lses = map(np.stack, zip(*states, strict=True))
    if run.fault == "lse_in_base_two":
        lses = lses * np.float32(np.log2(np.e))
    if run.fault == "lse_workspace_strides":
        lses = lses.reshape(-1, len(lses), 1).swapaxes(0, 1)
    weights = np.exp(lses - lses.max(0))
    return (outs * weights).sum(0) / weights.sum(0)


@recipe("attention", NARROW)
def paged_decode(data: Data) -> Job:
    lengths, table = [300, 77, 161, 256], data.random.permutation(40).reshape(4, 10).astype(np.int32)
    q, k, v = data.floats(4, 8, 1, 64), data.floats(40, 32, 2, 64), data.floats(40, 32, 2, 64)

    def kernel(run: Run) -> np.ndarray:
        out = run.wide(np.zeros(q.shape))
        for sequence, head in np.ndindex(4, 2):
            length, pages, heads = lengths[sequence], table[sequence], slice(4 * head, 4 * head + 4)
            if run.fault == "last_page_read_whole":
                length += -length % 32
            if run.fault == "full_last_page_counts_as_empty" and length % 32 == 0:
                length -= 32
            value_pages = pages[np.arange(10) // 2 * 2] if run.fault == "value_page_not_advanced" else pages
            keys, values = k[pages, :, head].reshape(-1, 64), v[value_pages, :, head].reshape(-1, 64)
            states = [flash(run, q[sequence, heads, 0], keys[part], values[part], 0.125) for part in spans(length, 128)]
            out[sequence, heads, 0] = merge(run, states)
        return run.store(out, data.dtype)

    return Job(cubesim.attention, (q, k, v), kernel, options={"block_table": table, "kv_lengths": lengths})


@recipe("attention", NARROW, ("910b",))
def latent_decode(data: Data) -> Job:
    lengths, table = [330, 140], data.random.permutation(6).reshape(2, 3).astype(np.int32)
    q, q_rope = data.floats(2, 16, 512), data.floats(2, 16, 64)
    k, k_rope = data.floats(6, 128, 512), data.floats(6, 128, 64)

    def kernel(run: Run) -> np.ndarray:
        out = run.wide(np.zeros(q.shape))
        for sequence, length in enumerate(lengths):
            values, rope = k[table[sequence]].reshape(-1, 512), k_rope[table[sequence]].reshape(-1, 64)
            if run.fault == "rope_cache_ignores_block_table":
                rope = k_rope[3 * sequence :][:3].reshape(-1, 64)
            queries, keys = np.hstack([q[sequence], q_rope[sequence]]), np.hstack([values, rope])
            states = [flash(run, queries, keys[part], values[part], 1 / 32) for part in spans(length, 256)]
            if run.fault == "merge_reads_unused_split" and len(states) == 1:
                states.append(flash(run, queries, keys[256:], values[256:], 1 / 32))
            out[sequence] = merge(run, states)
        return run.store(out, data.dtype)

    return Job(cubesim.mla, (q, q_rope, k, k_rope, table, lengths), kernel, options={"scale": 1 / 32})


def backward(data: Data, heads: int, m: int, n: int, causal: bool) -> Job:
    dy, q = data.floats(1, heads, m, 64), data.floats(1, heads, m, 64)
    k, v = data.floats(1, 2, n, 64), data.floats(1, 2, n, 64)
    bias, share = hide(causal & (np.arange(m)[:, None] < np.arange(n))), heads // 2

    def kernel(run: Run) -> tuple[np.ndarray, ...]:
        dq, dk, dv = (run.wide(np.zeros(each.shape)) for each in (q, k, v))
        for head in range(heads):
            at, source = (0, head), (0, head // share)
            target = (0, head % 2) if run.fault == "gradient_head_by_modulo" else source
            output, lse = flash(run, q[at], k[source], v[source], 0.125, bias)
            if run.fault == "output_read_with_other_strides":
                output = np.roll(output, -head, 0)[np.arange(m) * heads % m]
            delta = run.sum(run.wide(dy[at]) * run.rounded(output, data.dtype))
            if run.fault == "delta_read_before_written" and head == 1:
                delta[64:128] = 0
            if run.fault == "statistics_of_first_row_block":
                lse, delta = lse[np.arange(m) % run.tile_m], delta[np.arange(m) % run.tile_m]
            if run.fault == "lse_saved_in_16_bits":
                lse = run.rounded(lse, data.dtype)
            p = np.exp(dot(run, q[at], k[source].T) * 0.125 + run.wide(bias) - lse)
            dp = dot(run, dy[at], v[source].T)
            if run.fault == "value_channels_masked_from_dp":
                dp = dot(run, dy[at][:, :48], v[source].T[:48])
            ds = run.rounded(p * (dp - delta), data.dtype)
            if run.fault == "shared_heads_overwrite":
                dk[target], dv[target] = 0, 0
            dq[at] = dot(run, ds, k[source]) * 0.125
            if run.fault == "key_buffer_reused_early" and head == 0:
                dq[at][-16:] += dot(run, ds[-16:, :16], garbage(16, 64) - run.wide(k[source][:16])) * 0.125
            dk[target] += dot(run, ds.T, q[at]) * (1 if run.fault == "dk_not_scaled" else 0.125)
            dv[target] += dot(run, run.rounded(p, data.dtype).T, dy[at])
        return tuple(run.store(each, data.dtype) for each in (dq, dk, dv))

    def stock(dy: torch.Tensor, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        output = sdpa(*(each.requires_grad_() for each in inputs), is_causal=causal, enable_gqa=True)
        return torch.autograd.grad(output, inputs, dy)

    return Job(cubesim.attention_backward, (dy, q, k, v), kernel, stock, {"causal": causal})


@recipe("attention gradients", NARROW)
def causal_grouped_backward(data: Data) -> Job:
    return backward(data, 4, 100, 100, causal=True)


@recipe("attention gradients", NARROW)
def cross_backward(data: Data) -> Job:
    return backward(data, 2, 141, 90, causal=False)
