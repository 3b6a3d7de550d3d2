"""Softmax, norms and reductions."""

import numpy as np
import torch
from torch.nn import functional

from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, garbage, recipe, spans
from benchmarks.fault_study.sets.held_out_a.common import strided
from cubesim import vector


@recipe("softmax")
def row_softmax(data: Data) -> Job:
    x = data.floats(40, 300, scale=3)

    def kernel(run: Run) -> np.ndarray:
        z = run.wide(strided(x, x.shape, 304) if run.fault == "pitch_of_other_tensor" else x)
        largest = 0 if run.fault == "max_not_subtracted" else z.max(-1, keepdims=True)
        shifted = z - largest
        if run.fault == "not_upcast":
            shifted = run.rounded(shifted, x.dtype)
        e = run.rounded(np.exp(shifted), x.dtype) if run.fault == "not_upcast" else np.exp(shifted)
        total = run.sum(e)
        if run.fault == "not_upcast":
            total = run.wide(e.astype(x.dtype).cumsum(-1)[:, -1:])
        if run.fault == "zero_padding_in_sum":
            total += 20 * np.exp(-largest)
        return run.store(e / total, x.dtype)

    return Job(vector.softmax, (x,), kernel, lambda x: x.softmax(-1))


@recipe("softmax")
def long_log_softmax(data: Data) -> Job:
    x = data.floats(10, 2100, scale=2)

    def kernel(run: Run) -> np.ndarray:
        z, largest, total = run.wide(x), run.wide(np.full((10, 1), -np.inf)), 0
        for block in spans(2100, 8 * run.k_block):
            previous, largest = largest, np.maximum(largest, z[:, block].max(-1, keepdims=True))
            decay = 1 if run.fault == "sum_not_rescaled" else np.exp(previous - largest)
            shift = 0 if run.fault == "exp_of_unshifted" else largest
            total = total * decay + np.exp(z[:, block] - shift).sum(-1, keepdims=True)
        return run.store(z - largest - np.log(total), x.dtype)

    return Job(vector.log_softmax, (x,), kernel, lambda x: x.log_softmax(-1))


@recipe("norms")
def head_rms_norm(data: Data) -> Job:
    x, gamma = data.floats(22, 4, 96, scale=0.05), data.floats(96)

    def kernel(run: Run) -> np.ndarray:
        z = run.wide(x)
        squares = z * z
        mean = run.sum(squares) / (128 if run.fault == "mean_over_padded_size" else 96)
        if run.fault == "norm_over_all_heads":
            mean = mean.mean(1, keepdims=True)
        if run.fault == "single_block_sum_skipped":
            mean *= 0
        root = np.sqrt(mean) + 1e-5 if run.fault == "eps_outside_root" else np.sqrt(mean + 1e-5)
        return run.store(z / root * run.wide(gamma), x.dtype)

    return Job(vector.rms_norm, (x, gamma, 1e-5), kernel, lambda x, g, eps: functional.rms_norm(x, (96,), g, eps))


@recipe("norms", NARROW)
def residual_rms_norm(data: Data) -> Job:
    x, residual, gamma = data.floats(26, 520), data.floats(26, 520, scale=8), data.floats(520)

    def kernel(run: Run) -> tuple[np.ndarray, ...]:
        z = run.wide(x) + run.wide(residual)
        squares = run.rounded(z * z, x.dtype) if run.fault == "squares_not_upcast" else z * z
        rstd = 1 / np.sqrt(run.sum(squares) / 520 + 1e-6)
        y = z * rstd * (run.wide(gamma) + (run.fault == "gemma_offset"))
        if run.fault == "output_pitch_of_input":
            y = strided(np.pad(y, ((0, 0), (0, 8))), y.shape, 520)
        if run.fault == "rstd_cache_line_race":
            rstd[[13, 14]] = 0
        return run.store(y, x.dtype), rstd, run.store(z, x.dtype)

    return Job(vector.add_rms_norm, (x, residual, gamma), kernel)


@recipe("norms")
def affine_layer_norm(data: Data) -> Job:
    x, gamma, beta = data.floats(45, 330), data.floats(330), data.floats(330)

    def kernel(run: Run) -> np.ndarray:
        z = run.wide(x)
        mean = run.sum(z) / 330
        squares = run.sum((z - mean) ** 2)
        if run.fault == "padding_in_variance":
            squares += 54 * mean**2
        variance = squares / (329 if run.fault == "unbiased_variance" else 330)
        y = (z - mean) / np.sqrt(variance + 1e-5) * run.wide(gamma) + run.wide(beta)
        if run.fault == "rows_past_grid_limit":
            y[40:] = garbage(5, 330)
        return run.store(y, x.dtype)

    return Job(vector.layer_norm, (x, gamma, beta), kernel, lambda x, g, b: functional.layer_norm(x, (330,), g, b))


@recipe("reductions")
def column_sum(data: Data) -> Job:
    x = data.floats(1500, 120)

    def kernel(run: Run) -> np.ndarray:
        partials = np.stack([run.sum(run.wide(x[rows]).T)[:, 0] for rows in spans(1500, 64)])
        if run.fault == "workspace_too_small":
            partials[20:] = garbage(4, 120)
        total = np.zeros_like(partials[0])
        for partial in partials:
            total += partial
            if run.fault == "sum_not_upcast":
                total = run.rounded(total, x.dtype)
        return run.store(total, x.dtype)

    return Job(vector.sum, (x, 0), kernel, torch.sum)


@recipe("reductions")
def row_mean(data: Data) -> Job:
    x = data.floats(96, 768)

    def kernel(run: Run) -> np.ndarray:
        z = run.wide(x[:, :512] if run.fault == "whole_tail_is_zero" else x)
        return run.store(run.sum(z)[:, 0] / 768, x.dtype)

    return Job(vector.mean, (x,), kernel, lambda x: x.mean(-1))


@recipe("reductions")
def row_max(data: Data) -> Job:
    x = data.floats(200, 27)

    def kernel(run: Run) -> np.ndarray:
        z = run.wide(strided(x, (200, 32), 27) if run.fault == "lanes_of_next_row" else x)
        return run.store(z.max(-1), x.dtype)

    return Job(vector.reduce_max, (x,), kernel, lambda x: x.amax(-1), exact=True)


@recipe("reductions")
def chunked_cumsum(data: Data) -> Job:
    x = data.floats(8, 700)

    def kernel(run: Run) -> np.ndarray:
        z, out, carry = run.wide(strided(x, x.shape, 300) if run.fault == "head_pitch_of_sequence" else x), [], 0
        for block in spans(700, run.k_block):
            local = z[:, block].cumsum(-1)
            if run.fault == "scan_not_upcast":
                local = run.wide(x[:, block].cumsum(-1))
            out.append(local + carry)
            carry = (local if run.fault == "carry_of_one_chunk" else out[-1])[:, -1:]
        out = np.concatenate(out, -1)
        if run.fault == "last_sum_unwritten":
            out[:, -1] = 0
        return run.store(out, x.dtype)

    return Job(vector.cumsum, (x,), kernel, lambda x: x.cumsum(-1))
