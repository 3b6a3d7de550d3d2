"""Softmax, norms and reductions."""

import numpy as np
import torch
from torch.nn import functional

from benchmarks.fault_study.jobs import Data, Job, Run, recipe, spans
from benchmarks.fault_study.sets.open_c.common import empty, narrow_sum, read, size
from cubesim import vector


def _online(run: Run, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's largest value, and its sum of exponentials below that."""
    largest = np.full((len(x), 1), -np.inf, run.working)
    total = np.zeros_like(largest)
    for block in run.blocks(x.shape[1]):
        values = x[:, block]
        if run.fault == "tail_filled_with_zero":
            values = np.pad(values, ((0, 0), (0, run.k_block - size(block))))
        previous, largest = largest, np.maximum(largest, values.max(1, keepdims=True))
        shift = largest if run.fault == "masked_block_unguarded" else np.where(largest == -np.inf, 0, largest)
        if run.fault != "sum_not_rescaled":
            total *= np.exp(previous - shift)
        total += np.exp(values - shift).sum(1, keepdims=True)
    return largest, total


@recipe("softmax")
def padded_softmax(data: Data) -> Job:
    x = data.floats(50, 420, scale=2)
    x[np.arange(420) < data.random.integers(0, 100, (50, 1))] = -np.inf

    def kernel(run: Run) -> np.ndarray:
        out, cores = empty(run, *x.shape), 8
        for core in range(cores):
            rows = slice(core, None, -(-len(x) // 4) if run.fault == "row_step_is_not_core_count" else cores)
            largest, total = _online(run, run.wide(x[rows]))
            out[rows] = np.exp(run.wide(x[rows]) - largest) / total
        return run.store(out, data.dtype)

    return Job(vector.softmax, (x,), kernel, lambda x: x.softmax(-1))


@recipe("softmax")
def vocabulary_log_softmax(data: Data) -> Job:
    x = data.floats(12, 3000, scale=3)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x)
        if run.fault != "max_not_subtracted":
            values -= values.max(1, keepdims=True)
        total = run.sum(np.exp(values))
        if run.fault == "denominator_in_input_type":
            total = narrow_sum(run, np.exp(values), data.dtype, 16)
        return run.store(values - np.log(total), data.dtype)

    return Job(vector.log_softmax, (x,), kernel, lambda x: x.log_softmax(-1))


@recipe("norms")
def long_rms_norm(data: Data) -> Job:
    x, gamma = data.floats(24, 1024, scale=6), data.floats(1024)

    def kernel(run: Run) -> tuple[np.ndarray, np.ndarray]:
        values, weights = run.wide(x), run.wide(gamma)
        squares = values * values
        total = run.sum(squares)
        if run.fault == "squares_in_input_type":
            total = narrow_sum(run, run.rounded(squares, data.dtype), data.dtype)
        if run.fault == "empty_tail_summed":
            total += squares[:, -run.k_block :].sum(1, keepdims=True)
        if run.fault == "weight_offset_missing":
            weights -= 1
        rstd = 1 / np.sqrt(total / 1024 + 1e-6)
        out = values * rstd * weights
        if run.fault == "rstd_zeroed_late":
            rstd[8:16] = 0
        return run.store(out, data.dtype), run.store(rstd, np.float32)

    return Job(vector.rms_norm, (x, gamma), kernel, options={"stats": True})


@recipe("norms")
def embedding_rms_norm(data: Data) -> Job:
    x, gamma = data.floats(60, 200, scale=0.02), data.floats(200)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x)
        mean = run.sum(values * values) / (208 if run.fault == "mean_over_aligned_length" else 200)
        root = np.sqrt(mean) + 1e-5 if run.fault == "eps_outside_root" else np.sqrt(mean + 1e-5)
        return run.store(values / root * run.wide(gamma), data.dtype)

    return Job(
        vector.rms_norm, (x, gamma, 1e-5), kernel, lambda x, gamma, eps: functional.rms_norm(x, [200], gamma, eps)
    )


@recipe("norms")
def blocked_layer_norm(data: Data) -> Job:
    m, n = 44, 360
    x, gamma, beta = data.floats(m, n), data.floats(n), data.floats(n)

    def kernel(run: Run) -> np.ndarray:
        out, values = empty(run, m, n), run.wide(x)
        mean = run.sum(values) / n
        squares = run.sum((values - mean) ** 2)
        if run.fault == "padding_in_variance":
            squares += (512 - n) * mean**2
        rstd = 1 / np.sqrt(squares / (n - 1 if run.fault == "unbiased_variance" else n) + 1e-5)
        if run.fault == "statistics_cache_index":
            mean[7::8], rstd[7::8] = mean[6::8], rstd[6::8]
        for columns in spans(n, run.tile_n):
            loaded = slice(size(columns)) if run.fault == "tail_weights_from_start" and columns.stop == n else columns
            out[:, columns] = (values[:, columns] - mean) * rstd * run.wide(gamma[loaded]) + run.wide(beta[loaded])
        return run.store(out, data.dtype)

    return Job(vector.layer_norm, (x, gamma, beta), kernel, lambda x, *affine: functional.layer_norm(x, [n], *affine))


@recipe("norms")
def residual_rms_norm(data: Data) -> Job:
    x, residual, gamma = data.floats(36, 448), data.floats(36, 448), data.floats(448)

    def kernel(run: Run) -> tuple[np.ndarray, ...]:
        added, weights = run.wide(x) + run.wide(residual), run.wide(gamma)
        rstd = 1 / np.sqrt(run.sum(added * added) / 448 + 1e-6)
        out = added * rstd * weights
        if run.fault == "reduction_scratch_overlaps":
            out[:, :64] = (added * added).reshape(36, -1, 64).sum(1) * rstd * weights[:64]
        if run.fault == "residual_not_updated":
            added = run.wide(residual)
        return run.store(out, data.dtype), run.store(rstd, np.float32), run.store(added, data.dtype)

    return Job(vector.add_rms_norm, (x, residual, gamma), kernel)


@recipe("reductions")
def row_sums(data: Data) -> Job:
    x = data.floats(96, 2500)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x)
        if run.fault == "tail_load_unmasked":
            values = read(values, 0, 96, 2500 + -2500 % run.k_block, 2500)
        total = narrow_sum(run, values, data.dtype) if run.fault == "lanes_in_input_type" else run.sum(values)
        return run.store(total[:, 0], data.dtype)

    return Job(vector.sum, (x,), kernel, lambda x: x.sum(-1))


@recipe("reductions")
def column_means(data: Data) -> Job:
    x = data.floats(300, 560)

    def kernel(run: Run) -> np.ndarray:
        out, tasks = empty(run, 560), spans(560, run.tile_n)
        for columns in tasks[:4] if run.fault == "tasks_beyond_grid_skipped" else tasks:
            values = run.wide(x[:, columns]).T
            out[columns] = run.sum(values)[:, 0] / 300
            if run.fault == "mean_of_block_means":
                out[columns] = np.mean([values[:, block].mean(1) for block in run.blocks(300)], 0)
        return run.store(out, data.dtype)

    return Job(vector.mean, (x, 0), kernel, torch.mean)


@recipe("reductions")
def row_maxima(data: Data) -> Job:
    x = (data.floats(200, 150, dtype=np.float32) - 2.5).astype(data.dtype)

    def kernel(run: Run) -> np.ndarray:
        largest = np.full(200, 0 if run.fault == "maximum_starts_at_zero" else -np.inf, run.working)
        for block in run.blocks(150):
            largest = np.maximum(largest, run.wide(x[:, block]).max(1))
        return run.store(largest, data.dtype)

    return Job(vector.reduce_max, (x,), kernel, lambda x: x.amax(-1), exact=True)


@recipe("reductions")
def running_sums(data: Data) -> Job:
    x = data.floats(16, 700)

    def kernel(run: Run) -> np.ndarray:
        out, carry = empty(run, *x.shape), 0
        for span in spans(700, run.k_block):
            local = run.wide(x[:, span]).cumsum(1)
            if run.fault == "scan_in_input_type":
                local = run.wide(x[:, span].cumsum(1, dtype=data.dtype))
            out[:, span] = carry + local
            carry = local[:, -1:] if run.fault == "carry_of_one_block" else carry + local[:, -1:]
        return run.store(out, data.dtype)

    return Job(vector.cumsum, (x,), kernel, lambda x: x.cumsum(-1))
