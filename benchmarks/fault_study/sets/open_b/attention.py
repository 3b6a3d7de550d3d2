"""Attention by an online softmax."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, garbage, recipe, spans


def flash(run: Run, q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float, added: Any = 0) -> tuple:
    """The unrounded output and the log-sum-exp. `added` is -Inf for a hidden key."""
    dtype, q, k, v = q.dtype, run.wide(q), run.wide(k), run.wide(v)
    added = np.broadcast_to(run.wide(added), (*q.shape[:-1], k.shape[-2]))
    largest = np.full((*q.shape[:-1], 1), -np.inf, run.working)
    total, out = np.zeros_like(largest), np.zeros((*q.shape[:-1], v.shape[-1]), run.working)
    for block in run.blocks(k.shape[-2]):
        scores = q @ k[..., block, :].swapaxes(-1, -2)
        if run.fault == "scores_in_input_type":
            scores = run.rounded(scores, dtype)
        scores = scores * scale + added[..., block]
        if run.fault == "scale_compounds":
            scale *= math.log2(math.e)
        previous, largest = largest, np.maximum(largest, scores.max(-1, keepdims=True))
        shift = largest if run.fault == "hidden_block_unguarded" else np.where(np.isinf(largest), 0, largest)
        p, decay = np.exp(scores - shift), np.exp(previous - shift)
        total = total * decay + p.sum(-1, keepdims=True)
        if run.fault == "padding_keys_counted":
            total += (run.k_block - p.shape[-1]) * np.exp(-shift)
        if run.fault == "only_first_head_rescaled":
            decay[:, 1::2] = 1
        out = out * decay + run.rounded(p, dtype) @ v[..., block, :]
    return out / total, largest + np.log(total)


def hide(hidden: np.ndarray) -> np.ndarray:
    return np.where(hidden, -np.inf, 0)


@recipe("attention")
def chunked_prefill(data: Data) -> Job:
    q, k, v = data.floats(1, 4, 90, 64), data.floats(1, 2, 200, 64), data.floats(1, 2, 200, 64)
    ahead = np.arange(200) - np.arange(90)[:, None] - 110

    def kernel(run: Run) -> np.ndarray:
        heads = np.arange(4) % 2 if run.fault == "key_head_by_modulo" else np.arange(4) // 2
        hidden = ahead > 0
        if run.fault == "own_key_hidden":
            hidden = ahead >= 0
        if run.fault == "causal_from_top_left":
            hidden = ahead > -110
        return run.store(flash(run, q, k[:, heads], v[:, heads], 0.125, hide(hidden))[0], data.dtype)

    def with_torch(*args: torch.Tensor) -> torch.Tensor:
        return sdpa(*args, attn_mask=torch.tensor(ahead <= 0), enable_gqa=True)

    return Job(cubesim.attention, (q, k, v), kernel, with_torch, {"causal": "bottom_right"})


@recipe("attention")
def sliding_window(data: Data) -> Job:
    q, k, v = (data.floats(1, 2, 210, 64) for _ in range(3))
    behind = np.arange(210)[:, None] - np.arange(210)

    def kernel(run: Run) -> np.ndarray:
        hidden = (behind < 0) | (behind > (96 if run.fault == "window_one_too_wide" else 95))
        if run.fault == "window_looks_ahead":
            hidden = np.abs(behind) > 95
        return run.store(flash(run, q, k, v, 0.125, hide(hidden))[0], data.dtype)

    def with_torch(*args: torch.Tensor) -> torch.Tensor:
        return sdpa(*args, attn_mask=torch.tensor((behind >= 0) & (behind <= 95)))

    return Job(cubesim.attention, (q, k, v), kernel, with_torch, {"causal": True, "window": (95, 0)})


@recipe("attention")
def biased_attention(data: Data) -> Job:
    q, k, v = data.floats(2, 2, 70, 80), data.floats(2, 2, 150, 80), data.floats(2, 2, 150, 80)
    bias = data.floats(1, 2, 70, 150)

    def kernel(run: Run) -> np.ndarray:
        scale, added = 1 / math.sqrt(128 if run.fault == "scale_of_padded_size" else 80), run.wide(bias)
        if run.fault == "bias_scaled":
            added *= scale
        return run.store(flash(run, q, k, v, scale, added)[0], data.dtype)

    def with_torch(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return sdpa(q, k, v, attn_mask=torch.tensor(bias.astype(np.float32)).to(q.dtype))

    return Job(cubesim.attention, (q, k, v), kernel, with_torch, {"bias": bias})


@recipe("attention", NARROW)
def paged_decode(data: Data) -> Job:
    lengths, page = np.array([310, 77, 200, 129]), 32
    q, k, v = data.floats(4, 8, 1, 96), data.floats(40, page, 2, 96), data.floats(40, page, 2, 96)
    table = data.random.permutation(40).reshape(4, 10).astype(np.int32)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros(q.shape, run.working)
        for batch, length in enumerate(lengths):
            token = np.arange(length + (-length % page if run.fault == "whole_last_page" else 0))
            pages = table[batch, token // (2 * page if run.fault == "table_for_other_page_size" else page)]
            keys, values = (cache[pages, token % page].swapaxes(0, 1) for cache in (k, v))
            splits = spans(len(token), 128)
            parts = [flash(run, q[batch].reshape(2, 4, 96), keys[:, s], values[:, s], 96**-0.5) for s in splits]
            if run.fault == "unwritten_split_merged" and len(parts) < 3:
                parts.append((garbage(2, 4, 96), garbage(2, 4, 1)))
            partial, lse = map(np.stack, zip(*parts, strict=True))
            if run.fault == "lse_in_base_two":
                lse *= math.log2(math.e)
            if run.fault == "lse_strides":
                lse = lse.reshape(8, -1).T.reshape(lse.shape)
            weights = np.exp(lse - lse.max(0))
            out[batch] = ((weights * partial).sum(0) / weights.sum(0)).reshape(8, 1, 96)
        return run.store(out, data.dtype)

    return Job(cubesim.attention, (q, k, v), kernel, options={"block_table": table, "kv_lengths": lengths})


@recipe("attention", NARROW, ("910b",))
def latent_decode(data: Data) -> Job:
    lengths, page = np.array([250, 140, 37]), 128
    q, q_rope = data.floats(3, 16, 192), data.floats(3, 16, 64)
    k, k_rope = data.floats(6, page, 192), data.floats(6, page, 64)
    table = data.random.permutation(6).reshape(3, 2).astype(np.int32)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros(q.shape, run.working)
        for batch, length in enumerate(lengths):
            values, rope = (cache[table[batch]].reshape(2 * page, -1)[:length] for cache in (k, k_rope))
            if run.fault == "rope_cache_not_paged":
                rope = k_rope[2 * batch : 2 * batch + 2].reshape(2 * page, -1)[:length]
            scale = 192**-0.5 if run.fault == "scale_without_rope" else 1 / 16
            out[batch] = flash(run, np.hstack([q[batch], q_rope[batch]]), np.hstack([values, rope]), values, scale)[0]
        return run.store(out, data.dtype)

    return Job(cubesim.mla, (q, q_rope, k, k_rope, table, lengths), kernel)
