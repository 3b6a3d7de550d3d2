"""Softmax, norms and reductions: kernels that gather statistics along an axis."""

import ml_dtypes
import numpy as np
from torch.nn import functional

from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, garbage, recipe, spans
from cubesim import vector


@recipe("softmax")
def online_softmax(data: Data) -> Job:
    x = data.floats(44, 500, scale=3)
    x[::5, :130] = -np.inf

    def kernel(run: Run) -> np.ndarray:
        values, top, total = run.wide(x), run.wide(np.full((44, 1), -np.inf)), 0
        for block in run.blocks(500):
            previous, top = top, np.maximum(top, values[:, block].max(1, keepdims=True))
            shift = top if run.fault == "masked_block_gives_nan" else np.where(np.isinf(top), 0, top)
            decay = 1 if run.fault == "sum_not_rescaled" else np.exp(previous - shift)
            total = total * decay + np.exp(values[:, block] - shift).sum(1, keepdims=True)
        out = np.exp(values - top) / total
        if run.fault == "row_loop_step":
            visited = np.concatenate([np.arange(core, 44, -(-44 // 4)) for core in range(4)])
            out[np.setdiff1d(np.arange(44), visited)] = 0
        return run.store(out, data.dtype)

    return Job(vector.softmax, (x,), kernel, lambda x: x.softmax(-1))


@recipe("softmax")
def router_softmax(data: Data) -> Job:
    x = data.floats(130, 60, scale=2)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x)
        top = values.max(1, keepdims=True)
        e = np.exp(values - top)
        if run.fault == "half_exp_without_max":
            e = run.rounded(np.exp(values), np.float16)
        total = run.sum(e)
        if run.fault == "padding_lanes_are_zero":
            total += 4 * np.exp(-top)
        if run.fault == "narrow_column_copy":
            total = total[np.arange(130) // 8 * 8]
        return run.store(e / total, data.dtype)

    return Job(vector.softmax, (x,), kernel, lambda x: x.softmax(-1))


@recipe("softmax")
def vocabulary_log_softmax(data: Data) -> Job:
    x = data.floats(10, 3000, scale=2)

    def kernel(run: Run) -> np.ndarray:
        shifted = run.wide(x) - run.wide(x).max(1, keepdims=True)
        e = np.exp(shifted)
        total = run.sum(e[:, :2048] if run.fault == "second_chunk_not_summed" else e)
        return run.store(shifted - np.log(total), data.dtype)

    return Job(vector.log_softmax, (x,), kernel, lambda x: x.log_softmax(-1))


@recipe("norms")
def hidden_rms_norm(data: Data) -> Job:
    x, gamma = data.floats(26, 1024, scale=8), data.floats(1024)

    def kernel(run: Run) -> np.ndarray:
        values, weight = run.wide(x), run.wide(gamma)
        squares = values * values
        if run.fault == "squares_in_half":
            squares = run.rounded(squares, np.float16)
        total = run.sum(squares)
        if run.fault == "empty_tail_sums_stale_buffer":
            total += squares[:, -run.k_block :].sum(1, keepdims=True)
        if run.fault == "gamma_offset_convention":
            weight += 1
        return run.store(values / np.sqrt(total / 1024 + 1e-6) * weight, data.dtype)

    return Job(vector.rms_norm, (x, gamma), kernel, lambda x, gamma: functional.rms_norm(x, [1024], gamma, 1e-6))


@recipe("norms")
def head_rms_norm(data: Data) -> Job:
    x, gamma = data.floats(30, 4, 96, scale=0.02), data.floats(96)

    def kernel(run: Run) -> np.ndarray:
        values, eps = run.wide(x), 1e-5 if run.fault == "default_epsilon_used" else 1e-6
        if run.fault == "hard_coded_bf16_cast":
            values = run.rounded(values, ml_dtypes.bfloat16)
        mean = run.sum(values * values) / (128 if run.fault == "mean_over_block_size" else 96)
        if run.fault == "normalised_across_heads":
            mean = mean.mean(1, keepdims=True)
        return run.store(values / np.sqrt(mean + eps) * run.wide(gamma), data.dtype)

    return Job(vector.rms_norm, (x, gamma), kernel, lambda x, gamma: functional.rms_norm(x, [96], gamma, 1e-6))


@recipe("norms")
def affine_layer_norm(data: Data) -> Job:
    x = (data.floats(40, 600, dtype=np.float32) + 0.5).astype(data.dtype)
    gamma, beta = data.floats(600), data.floats(600)
    x[-3:] = 0

    def kernel(run: Run) -> np.ndarray:
        values, weight = run.wide(x), run.wide(gamma)
        mean = run.sum(values) / 600
        variance = run.sum((values - mean) ** 2) / (599 if run.fault == "unbiased_variance" else 600)
        if run.fault == "padding_enters_variance":
            variance += (1024 - 600) * mean * mean / 600
        if run.fault == "statistics_slot_offset":
            mean[32:], variance[32:] = mean[:8], variance[:8]
        if run.fault == "gamma_lacks_chunk_offset":
            weight[512:] = weight[:88]
        eps = 0 if run.fault == "epsilon_lost" else 1e-5
        return run.store((values - mean) / np.sqrt(variance + eps) * weight + run.wide(beta), data.dtype)

    return Job(vector.layer_norm, (x, gamma, beta), kernel, lambda x, *affine: functional.layer_norm(x, [600], *affine))


@recipe("norms", NARROW)
def residual_rms_norm(data: Data) -> Job:
    x, residual, gamma = data.floats(21, 520), data.floats(21, 520), data.floats(520)

    def kernel(run: Run) -> tuple[np.ndarray, ...]:
        total = run.wide(x) + run.wide(residual)
        if run.fault == "in_place_row_added_twice":
            total[20] += run.wide(x[20])
        rstd = 1 / np.sqrt(run.sum(total * total) / 520 + 1e-6)
        updated = run.wide(residual) if run.fault == "residual_not_written_back" else total
        return run.store(total * rstd * run.wide(gamma), data.dtype), rstd, run.store(updated, data.dtype)

    return Job(vector.add_rms_norm, (x, residual, gamma), kernel)


@recipe("reductions")
def column_sum(data: Data) -> Job:
    x = data.floats(1100, 96)

    def kernel(run: Run) -> np.ndarray:
        total = run.wide(np.zeros(96))
        for rows in spans(1100, run.tile_m // 4):
            if run.fault == "last_core_rows_dropped" and rows.stop == 1100:
                continue
            total += run.wide(x[rows]).sum(0)
            if run.fault == "accumulates_in_input_dtype":
                total = run.rounded(total, data.dtype)
        return run.store(total, data.dtype)

    return Job(vector.sum, (x,), kernel, lambda x: x.sum(0), {"axis": 0})


@recipe("reductions")
def row_mean(data: Data) -> Job:
    x = data.floats(64, 4200, scale=20)

    def kernel(run: Run) -> np.ndarray:
        total = run.sum(run.wide(x))[:, 0]
        if run.fault == "half_sum_overflows":
            total = run.rounded(total, np.float16)
        return run.store(total / (4224 if run.fault == "divides_by_aligned_length" else 4200), data.dtype)

    return Job(vector.mean, (x,), kernel, lambda x: x.mean(-1))


@recipe("reductions")
def row_max(data: Data) -> Job:
    x = (data.floats(300, 75, dtype=np.float32) - 2.5).astype(data.dtype)

    def kernel(run: Run) -> np.ndarray:
        values = np.pad(run.wide(x), [(0, 0), (0, 5)], constant_values=0 if run.fault == "pads_with_zero" else -np.inf)
        top = np.max([values[:, block].max(1) for block in run.blocks(80)], 0)
        if run.fault == "repeat_count_wraps":
            top[300 % 256 :] = garbage(256)
        return run.store(top, data.dtype)

    return Job(vector.reduce_max, (x,), kernel, lambda x: x.amax(-1), exact=True)


@recipe("reductions")
def blocked_scan(data: Data) -> Job:
    x = data.floats(12, 700)

    def kernel(run: Run) -> np.ndarray:
        out, carry = run.wide(x), 0
        for block in spans(700, run.tile_n):
            local = out[:, block].cumsum(1)
            out[:, block] = local + carry
            carry = local[:, -1:] + (0 if run.fault == "carry_holds_one_block" else carry)
            if run.fault == "carry_in_input_dtype":
                carry = run.rounded(carry, data.dtype)
        return run.store(out, data.dtype)

    return Job(vector.cumsum, (x,), kernel, lambda x: x.cumsum(-1))
