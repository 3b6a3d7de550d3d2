"""Softmaxes, norms and reductions."""

import numpy as np
import torch
from torch.nn import functional

from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, garbage, recipe, spans
from cubesim import vector

from .common import padded, rstd, strided


@recipe("softmax")
def row_softmax(data: Data) -> Job:
    x = data.floats(70, 203, scale=2)

    def kernel(run: Run) -> np.ndarray:
        values = padded(run.wide(x), 8, 0 if run.fault == "padding_is_zero" else -np.inf)
        e = np.exp(values - values.max(-1, keepdims=True))
        if run.fault == "padding_not_cleared":
            e[:, 203:] = np.abs(garbage(70, 5))
        out = (e / run.sum(e))[:, :203]
        if run.fault == "row_step_wrong":
            out[np.arange(70) % 9 == 8] = 0
        return run.store(out, data.dtype)

    return Job(vector.softmax, (x,), kernel, lambda x: x.softmax(-1))


@recipe("softmax")
def online_log_softmax(data: Data) -> Job:
    x = data.floats(12, 1500, scale=3)

    def kernel(run: Run) -> np.ndarray:
        values, top, total = run.wide(x), np.full((12, 1), -np.inf, run.working), 0
        for block in spans(1500, run.k_block * 4):
            new = np.maximum(top, values[:, block].max(-1, keepdims=True))
            if run.fault == "no_max":
                new = np.zeros_like(top)
            e = np.exp(values[:, block] - new)
            if run.fault == "no_max":
                e = run.rounded(e, data.dtype)
            decay = 1 if run.fault == "sum_not_rescaled" else np.exp(top - new)
            top, total = new, total * decay + e.sum(-1, keepdims=True)
        return run.store(values - top - np.log(total), data.dtype)

    return Job(vector.log_softmax, (x,), kernel, lambda x: x.log_softmax(-1))


@recipe("norms")
def rms_norm(data: Data) -> Job:
    x, gamma = data.floats(50, 424, scale=0.05), data.floats(424)

    def kernel(run: Run) -> np.ndarray:
        values, weight = run.wide(x), run.wide(gamma)
        factor = rstd(run, values, 1e-5 if run.fault == "cached_epsilon" else 1e-6)
        if run.fault == "cached_reciprocal_width":
            factor = 1 / np.sqrt(run.sum(values * values) / 448 + 1e-6)
        if run.fault == "gamma_tail_uncopied":
            weight[416:] = garbage(8)
        if run.fault == "gemma_offset":
            weight += 1
        return run.store(values * factor * weight, data.dtype)

    return Job(vector.rms_norm, (x, gamma), kernel, lambda x, gamma: functional.rms_norm(x, (424,), gamma, 1e-6))


@recipe("norms", NARROW)
def residual_norm(data: Data) -> Job:
    x, residual, gamma = data.floats(40, 384), data.floats(40, 384, scale=8), data.floats(384)

    def kernel(run: Run) -> tuple:
        other = strided(residual, 768) if run.fault == "residual_row_stride" else residual
        total = run.wide(x) + run.wide(other)
        factor = rstd(run, total)
        if run.fault == "squares_narrow":
            factor = 1 / np.sqrt(run.rounded(run.sum(run.rounded(total * total, data.dtype)), data.dtype) / 384 + 1e-6)
        out, saved = total * factor * run.wide(gamma), factor.copy()
        if run.fault == "rstd_cache_line":
            saved[16:20] = 0
        return run.store(out, data.dtype), saved, run.store(total, data.dtype)

    return Job(vector.add_rms_norm, (x, residual, gamma), kernel)


@recipe("norms")
def layer_norm(data: Data) -> Job:
    x, gamma, beta = data.floats(72, 300), data.floats(300), data.floats(300)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x)
        mean = run.sum(values) / 300
        centred = (padded(values, 512) if run.fault == "padding_centred" else values) - mean
        if run.fault == "merge_omits_mean_term":
            centred = np.hstack([values[:, k] - values[:, k].mean(-1, keepdims=True) for k in spans(300, 64)])
        factor = 1 / np.sqrt(run.sum(centred * centred) / (299 if run.fault == "unbiased_variance" else 300) + 1e-5)
        if run.fault == "statistics_cache_index":
            mean[32:], factor[32:] = mean[31:-1].copy(), factor[31:-1].copy()
        if run.fault == "pointer_not_advanced":
            values[:, 256:] = values[:, :44]
        return run.store((values - mean) * factor * run.wide(gamma) + run.wide(beta), data.dtype)

    return Job(vector.layer_norm, (x, gamma, beta), kernel, lambda x, *rest: functional.layer_norm(x, (300,), *rest))


@recipe("reductions")
def column_sum(data: Data) -> Job:
    x = data.floats(700, 130)

    def kernel(run: Run) -> np.ndarray:
        total = np.zeros(130, run.working)
        for rows in spans(700, run.tile_m // 8):
            if run.fault == "core_tail_unassigned" and rows.start >= 688:
                break
            total += run.wide(x[rows]).sum(0)
            if run.fault == "accumulator_narrow":
                total = run.rounded(total, data.dtype)
        return run.store(total, data.dtype)

    return Job(vector.sum, (x, 0), kernel, torch.sum)


@recipe("reductions")
def row_mean(data: Data) -> Job:
    x = data.floats(96, 1000)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(strided(x, 1000, 1024) if run.fault == "lanes_unmasked" else x)
        if run.fault == "mean_of_means":
            return run.store(np.mean([values[:, k].mean(-1) for k in spans(1000, 384)], 0), data.dtype)
        return run.store(run.sum(values)[:, 0] / 1000, data.dtype)

    return Job(vector.mean, (x, -1), kernel, torch.mean)


@recipe("reductions")
def running_sum(data: Data) -> Job:
    x = data.floats(12, 400)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(strided(x, 384) if run.fault == "head_stride" else x)
        out, carry = np.zeros_like(values), 0
        for block in spans(400, run.k_block):
            local = values[:, block].cumsum(-1)
            out[:, block] = local + carry
            carry = local[:, -1:] + (0 if run.fault == "carry_one_block" else carry)
        return run.store(out, data.dtype)

    return Job(vector.cumsum, (x, -1), kernel, torch.cumsum)


@recipe("reductions")
def row_max(data: Data) -> Job:
    x = data.floats(400, 6)

    def kernel(run: Run) -> np.ndarray:
        return padded(run.wide(x), 16, 0 if run.fault == "starts_at_zero" else -np.inf).max(-1).astype(data.dtype)

    return Job(vector.reduce_max, (x, -1), kernel, torch.amax, exact=True)
