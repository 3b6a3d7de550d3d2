"""Attention's backward pass, from recomputed probabilities."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import cubesim
from benchmarks.fault_study.jobs import Data, Job, Run, garbage, recipe, spans
from benchmarks.fault_study.sets.open_b.attention import flash, hide


def backward(run: Run, args: tuple, added: np.ndarray) -> tuple:
    dy, q, k, v = args
    dtype, scale, group = q.dtype, q.shape[-1] ** -0.5, q.shape[1] // k.shape[1]
    k, v = k.repeat(group, 1), v.repeat(group, 1)
    out, lse = flash(run, q, k, v, scale, added)
    dy, q, k, v, added, out = *map(run.wide, (dy, q, k, v, added)), run.rounded(out, dtype)
    if run.fault == "output_read_with_dy_strides":
        out = out.swapaxes(1, 2).reshape(out.shape)
    if run.fault == "lse_units":
        lse = lse * np.log(np.float32(2))
    delta = (dy * out).sum(-1, keepdims=True)
    dq, dk, dv = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
    for keys in run.blocks(k.shape[2]):
        for rows in spans(q.shape[2], run.tile_m):
            if np.isinf(added[rows, keys]).all():
                continue
            stats = slice(0, rows.stop - rows.start) if run.fault == "statistics_of_first_block" else rows
            p = np.exp(q[:, :, rows] @ k[:, :, keys].mT * scale + added[rows, keys] - lse[:, :, stats])
            ds = run.rounded(p * (dy[:, :, rows] @ v[:, :, keys].mT - delta[:, :, stats]), dtype)
            dv[:, :, keys] += run.rounded(p, dtype).mT @ dy[:, :, rows]
            dk[:, :, keys] += ds.mT @ q[:, :, rows]
            operand = k[:, :, keys].copy()
            if run.fault == "keys_overwritten_early" and rows.stop == q.shape[2] and not keys.start:
                operand[0, 0, :16] = dk[0, 0, :16] * scale
            dq[:, :, rows] += ds @ operand
    if run.fault == "unvisited_keys_not_zeroed":
        skipped = -(-q.shape[2] // run.k_block) * run.k_block
        dk[:, :, skipped:] = dv[:, :, skipped:] = garbage(*dk[:, :, skipped:].shape)
    dk, dv = (x.reshape(len(x), -1, group, *x.shape[2:]) for x in (dk, dv))
    dk, dv = (x[:, :, -1] if run.fault == "group_overwrites" else x.sum(2) for x in (dk, dv))
    if run.fault != "dk_not_scaled":
        dk = dk * scale
    return tuple(run.store(x, dtype) for x in (dq * scale, dk, dv))


def autograd(dy: torch.Tensor, *inputs: torch.Tensor, **options: Any) -> tuple:
    inputs = tuple(x.requires_grad_() for x in inputs)
    return torch.autograd.grad(sdpa(*inputs, **options), inputs, dy)


@recipe("attention gradients")
def causal_gradients(data: Data) -> Job:
    args = tuple(data.floats(1, 2, length, 64) for length in (120, 120, 170, 170))
    added = hide(np.arange(170) > np.arange(120)[:, None])
    return Job(
        cubesim.attention_backward,
        args,
        lambda run: backward(run, args, added),
        lambda *args: autograd(*args, is_causal=True),
        {"causal": True},
    )


@recipe("attention gradients")
def grouped_head_gradients(data: Data) -> Job:
    args = tuple(data.floats(1, heads, 100, 48) for heads in (4, 4, 2, 2))
    return Job(
        cubesim.attention_backward,
        args,
        lambda run: backward(run, args, np.zeros((100, 100))),
        lambda *args: autograd(*args, enable_gqa=True),
    )
