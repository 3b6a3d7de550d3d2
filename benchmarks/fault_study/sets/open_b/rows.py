"""Softmax, norms and reductions."""

import numpy as np
from torch.nn import functional

from benchmarks.fault_study.jobs import Data, Job, Run, garbage, recipe, spans
from cubesim import vector


@recipe("softmax")
def softmax(data: Data) -> Job:
    x = data.floats(100, 300, scale=2)

    def kernel(run: Run) -> np.ndarray:
        out, cores = np.zeros(x.shape, run.working), 8
        step = -(-len(x) // cores) if run.fault == "row_step_is_row_count" else cores
        for core in range(cores):
            rows = run.wide(x[core::step])
            largest = 0 if run.fault == "maximum_not_subtracted" else rows.max(-1, keepdims=True)
            e = np.exp(rows - largest)
            total = run.sum(e)
            if run.fault == "padding_is_zero":
                total += -x.shape[1] % 32 * np.exp(-largest)
            out[core::step] = e / total
        return run.store(out, data.dtype)

    return Job(vector.softmax, (x,), kernel, lambda x: x.softmax(-1))


@recipe("softmax")
def online_softmax(data: Data) -> Job:
    x = data.floats(24, 1000, scale=2)
    x[3::7, :150] = -np.inf

    def kernel(run: Run) -> np.ndarray:
        rows = run.wide(x)
        largest, total = np.full((24, 1), -np.inf, run.working), np.zeros((24, 1), run.working)
        for block in run.blocks(1000):
            previous, largest = largest, np.maximum(largest, rows[:, block].max(-1, keepdims=True))
            shift = largest if run.fault == "infinite_block_unguarded" else np.where(np.isinf(largest), 0, largest)
            if run.fault != "sum_not_rescaled":
                total *= np.exp(previous - shift)
            total += np.exp(rows[:, block] - shift).sum(-1, keepdims=True)
        return run.store(np.exp(rows - largest) / total, data.dtype)

    return Job(vector.softmax, (x,), kernel, lambda x: x.softmax(-1))


@recipe("softmax")
def log_softmax(data: Data) -> Job:
    x = data.floats(20, 1500, scale=3)

    def kernel(run: Run) -> np.ndarray:
        shifted = run.wide(x) - run.wide(x).max(-1, keepdims=True)
        e = np.exp(shifted)
        total = run.sum(e[:, -(1500 % 512) :] if run.fault == "chunk_overwrites_sum" else e)
        if run.fault == "log_of_stored_softmax":
            return run.store(np.log(run.rounded(e / total, data.dtype)), data.dtype)
        return run.store(shifted - np.log(total), data.dtype)

    return Job(vector.log_softmax, (x,), kernel, lambda x: x.log_softmax(-1))


@recipe("norms")
def rms_norm(data: Data) -> Job:
    n = 720
    x, gamma = data.floats(40, n, dtype=np.float32), data.floats(n)
    x = (x * np.geomspace(0.02, 12, 40)[data.random.permutation(40), None]).astype(data.dtype)

    def kernel(run: Run) -> np.ndarray:
        rows, weight = run.wide(x), run.wide(gamma)
        squares = rows * rows
        if run.fault == "squares_in_input_type":
            squares = run.rounded(squares, data.dtype)
        eps = 1e-5 if run.fault == "epsilon_hard_coded" else 1e-6
        rstd = 1 / np.sqrt(run.sum(squares) / (1024 if run.fault == "mean_over_block_size" else n) + eps)
        if run.fault == "other_gamma_convention":
            weight += 1
        return run.store(rows * rstd * weight, data.dtype)

    return Job(vector.rms_norm, (x, gamma), kernel, lambda x, gamma: functional.rms_norm(x, (n,), gamma, 1e-6))


@recipe("norms")
def add_rms_norm(data: Data) -> Job:
    n = 512
    x1, x2, gamma = data.floats(36, n), data.floats(36, n), data.floats(n)

    def kernel(run: Run) -> tuple:
        x = run.wide(x1) + run.wide(x2)
        squares = run.sum(x * x)
        if run.fault == "empty_tail_reduced":
            squares += (x * x)[:, -run.k_block :].sum(-1, keepdims=True)
        rstd = 1 / np.sqrt(squares / n + 1e-6)
        y = x * rstd * run.wide(gamma)
        if run.fault == "rows_past_grid_limit":
            y[32:] = 0
        residual = run.wide(x1) if run.fault == "residual_not_updated" else x
        return run.store(y, data.dtype), rstd, run.store(residual, data.dtype)

    return Job(vector.add_rms_norm, (x1, x2, gamma), kernel)


@recipe("norms")
def layer_norm(data: Data) -> Job:
    n = 600
    x, gamma, beta = data.floats(44, n), data.floats(n), data.floats(n)

    def kernel(run: Run) -> np.ndarray:
        rows = run.wide(x)
        mean = run.sum(rows) / n
        squares = run.sum((rows - mean) ** 2)
        if run.fault == "padding_in_variance":
            squares += (1024 - n) * mean**2
        rstd = 1 / np.sqrt(squares / (n - 1 if run.fault == "sample_variance" else n) + 1e-5)
        if run.fault == "statistics_slot_off":
            mean[16::16], rstd[16::16] = mean[15:-1:16], rstd[15:-1:16]
        return run.store((rows - mean) * rstd * run.wide(gamma) + run.wide(beta), data.dtype)

    return Job(vector.layer_norm, (x, gamma, beta), kernel, lambda x, *rest: functional.layer_norm(x, (n,), *rest))


@recipe("reductions")
def column_sum(data: Data) -> Job:
    x = data.floats(900, 260)

    def kernel(run: Run) -> np.ndarray:
        total = np.zeros(260, run.working)
        for block in run.blocks(900):
            if run.fault == "accumulator_discarded":
                total[:] = 0
            total += run.wide(x[block]).sum(0)
            if run.fault == "total_in_input_type":
                total = run.rounded(total, data.dtype)
        return run.store(total, data.dtype)

    return Job(vector.sum, (x,), kernel, lambda x: x.sum(0), {"axis": 0})


@recipe("reductions")
def row_mean(data: Data) -> Job:
    x = data.floats(300, 441)

    def kernel(run: Run) -> np.ndarray:
        total = run.sum(run.wide(x))[:, 0]
        if run.fault == "padding_lanes_summed":
            total += garbage(300, -441 % 64).sum(-1)
        return run.store(total / 441, data.dtype)

    return Job(vector.mean, (x,), kernel, lambda x: x.mean(-1))


@recipe("reductions")
def row_max(data: Data) -> Job:
    x = (data.floats(400, 100, dtype=np.float32) - 2.5).astype(data.dtype)

    def kernel(run: Run) -> np.ndarray:
        fill = 0 if run.fault == "padded_with_zero" else -np.inf
        rows = np.pad(run.wide(x), ((0, 0), (0, 28)), constant_values=fill)
        return run.store(np.max([rows[:, block].max(-1) for block in run.blocks(128)], 0), data.dtype)

    return Job(vector.reduce_max, (x,), kernel, lambda x: x.amax(-1), exact=True)


@recipe("reductions")
def cumsum(data: Data) -> Job:
    x = data.floats(20, 500)

    def kernel(run: Run) -> np.ndarray:
        out, carry = np.zeros(x.shape, run.working), np.zeros((20, 1), run.working)
        for block in spans(500, run.k_block):
            local = run.wide(x[:, block]).cumsum(-1)
            out[:, block] = carry + local
            carry = local[:, -1:] if run.fault == "carry_of_one_block" else out[:, block][:, -1:]
        return run.store(out, data.dtype)

    return Job(vector.cumsum, (x,), kernel, lambda x: x.cumsum(-1))
