"""Attention's gradients."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import Data, Job, Run, garbage, recipe, spans
from benchmarks.fault_study.sets.open_c.common import empty, moved, size
from benchmarks.fault_study.sets.open_c.flash import ahead, flash


def _head(
    run: Run, dy: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray, hidden: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    dtype, scale = q.dtype, q.shape[1] ** -0.5
    output, lse = flash(run, q, k, v, scale, hidden)
    dy, q, k, v = map(run.wide, (dy, q, k, v))
    delta = (dy * run.rounded(output, dtype)).sum(1)
    dq, dk, dv = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
    if run.fault == "dq_tail_not_cleared":
        tail = len(q) % run.tile_m
        dq[-tail:] = garbage(tail, q.shape[1])
    for keys in run.blocks(len(k)):
        visited = [rows for rows in spans(len(q), run.tile_m) if not hidden[rows, keys].all()]
        if run.fault == "first_query_tile_rounded_up":
            visited = [rows for rows in visited if not hidden[rows.start, keys.start]]
        for rows in visited:
            saved = moved(rows, visited[0].start - rows.start) if run.fault == "statistics_of_first_tile" else rows
            p = np.where(hidden[rows, keys], 0, np.exp(q[rows] @ k[keys].T * scale - lse[saved, None]))
            ds = run.rounded(p * (dy[rows] @ v[keys].T - delta[saved, None]), dtype)
            dv[keys] += run.rounded(p, dtype).T @ dy[rows]
            dk[keys] += ds.T @ q[rows]
            resident = k[keys].copy()
            if run.fault == "keys_overwritten_by_dk" and rows == visited[-1] and not keys.start:
                resident[:16] = dk[keys][:16] * scale
            dq[rows] += ds @ resident
            if run.fault == "key_tail_unmasked" and size(keys) < run.k_block:
                left_over = k[size(keys) : run.k_block]
                dq[rows] -= np.exp(q[rows] @ left_over.T * scale - lse[rows, None]) * delta[rows, None] @ left_over
    return dq * scale, dk * (1 if run.fault == "dk_not_scaled" else scale), dv


def _job(data: Data, heads: int, key_heads: int, queries: int, keys: int, causal: bool) -> Job:
    """Tensors are [batch, sequence, heads, size]."""
    dy, q = data.floats(1, queries, heads, 32), data.floats(1, queries, heads, 32)
    k, v = data.floats(1, keys, key_heads, 32), data.floats(1, keys, key_heads, 32)
    hidden = (ahead(queries, keys) > 0) & causal

    def kernel(run: Run) -> tuple[np.ndarray, ...]:
        dq, dk, dv = empty(run, *q.shape), np.zeros(k.shape, run.working), np.zeros(v.shape, run.working)
        for head in range(heads):
            shared = head * key_heads // heads
            own, key, value = _head(run, dy[0, :, head], q[0, :, head], k[0, :, shared], v[0, :, shared], hidden)
            pitch = key_heads if run.fault == "dq_pitch_of_key_heads" else heads
            dq.reshape(-1, 32)[head + pitch * np.arange(queries)] = own
            if run.fault == "shared_heads_overwrite":
                dk[0, :, shared] = dv[0, :, shared] = 0
            dk[0, :, shared] += key
            dv[0, :, shared] += value
        if run.fault == "dv_has_strides_of_k":
            dv = dv.swapaxes(1, 2).reshape(v.shape)
        return tuple(run.store(each, data.dtype) for each in (dq, dk, dv))

    def with_torch(dy: Any, *inputs: Any) -> Any:
        views = [each.requires_grad_().transpose(1, 2) for each in inputs]
        output = functional.scaled_dot_product_attention(*views, torch.tensor(~hidden), enable_gqa=True)
        return torch.autograd.grad(output.transpose(1, 2), inputs, dy)

    options = {"layout": "BSND", "causal": "bottom_right" if causal else False}
    return Job(cubesim.attention_backward, (dy, q, k, v), kernel, with_torch, options)


@recipe("attention gradients")
def causal_grouped_backward(data: Data) -> Job:
    return _job(data, 4, 2, 140, 164, causal=True)


@recipe("attention gradients")
def cross_backward(data: Data) -> Job:
    return _job(data, 2, 2, 100, 210, causal=False)
