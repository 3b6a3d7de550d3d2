"""Plain and grouped matmuls."""

import ml_dtypes
import numpy as np
import torch

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, garbage, recipe, spans

from .common import cube, misread, padded, strided, tiles


@recipe("matmul")
def biased_matmul(data: Data) -> Job:
    a, b, bias = data.floats(150, 328), data.floats(328, 200, scale=0.1), data.floats(200)

    def kernel(run: Run) -> np.ndarray:
        out, work = np.zeros((150, 200), run.working), tiles(run, 150, 200)
        for index, (m, n) in enumerate(work):
            left, start = a[m], run.wide(bias[n])
            if run.fault == "bias_overwritten" and index == 2:
                start = run.wide(np.resize(bias[128:], start.shape))
            if run.fault == "bias_wrong_type" and data.dtype != np.float32:
                start = run.wide(misread(bias, np.float32)[n])
            if run.fault == "swizzle_short_group" and m.start == 128 and n.start:
                continue
            if run.fault == "ping_pong_race" and index == 3:
                left = left.copy()
                left[32:, 64:128] = left[32:, 192:256]
            out[m, n] = start + cube(run, left, b[:, n])
            if run.fault == "k_tail_unmasked":
                out[m, n] += run.wide(strided(a, 328, 336)[m, 328:]) @ run.wide(b[:8, n])
        if run.fault == "through_fp16":
            out = run.rounded(out, np.float16)
        return run.store(out, data.dtype)

    return Job(cubesim.matmul, (a, b, bias), kernel, lambda a, b, bias: torch.addmm(bias, a, b))


@recipe("matmul")
def split_k_linear(data: Data) -> Job:
    x, w = data.floats(24, 2100), data.floats(112, 2100, scale=0.05)

    def kernel(run: Run) -> np.ndarray:
        total = np.zeros((24, 112), run.working)
        if run.fault == "workspace_dirty":
            total += garbage(24, 112)
        for k in spans(2096 if run.fault == "split_remainder_lost" else 2100, 132):
            total += cube(run, x[:, k], w[:, k].T)
            if run.fault == "atomics_in_output_type":
                total = run.rounded(total, data.dtype)
        return run.store(total, data.dtype)

    return Job(cubesim.linear, (x, w), kernel, torch.nn.functional.linear)


@recipe("matmul")
def batched_matmul(data: Data) -> Job:
    a, b = data.floats(2, 3, 40, 136), data.floats(2, 1, 136, 72)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((2, 3, 40, 72), run.working)
        for i, j in np.ndindex(2, 3):
            right = b[(3 * i + j) % 2 if run.fault == "broadcast_index" else i, 0]
            if run.fault == "view_taken_as_contiguous":
                right = right.T.reshape(136, 72)
            out[i, j] = cube(run, a[i, j], right)
        return run.store(out, data.dtype)

    return Job(cubesim.matmul, (a, b), kernel, torch.matmul)


@recipe("matmul", NARROW)
def wide_addmm(data: Data) -> Job:
    c, a, b = data.floats(90, 144), data.floats(90, 200), data.floats(200, 144, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        addend, product = run.wide(c) * 0.7, cube(run, a, b)
        if run.fault == "beta_product_narrow":
            addend = run.rounded(addend, data.dtype)
        if run.fault == "addend_row_stride":
            addend = addend[:1]
        if run.fault == "alpha_on_addend":
            addend = addend * 1.25
        if run.fault == "product_narrow":
            product = run.rounded(product, data.dtype)
        return run.store(1.25 * product + addend, np.float32)

    return Job(cubesim.addmm, (c, a, b), kernel, options={"beta": 0.7, "alpha": 1.25, "out_dtype": "float32"})


@recipe("grouped")
def expert_matmul(data: Data) -> Job:
    ends = np.array([21, 21, 110, 113, 170])
    a, b, bias = data.floats(170, 136), data.floats(5, 136, 88, scale=0.1), data.floats(5, 88)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((170, 88), run.working)
        for group, (start, end) in enumerate(zip([0, *ends[:-1]], ends, strict=True)):
            weights = b[group - 1 if run.fault == "empty_group_keeps_offset" and group > 1 else group]
            if run.fault == "rows_sized_by_first_expert":
                end = min(end, start + 64)
            if run.fault == "weight_offset_aligned":
                weights = np.roll(b.ravel(), -group * 144 * 88)[: 136 * 88].reshape(136, 88)
            out[start:end] = cube(run, a[start:end], weights) + run.wide(bias[group])
        if run.fault == "tail_rows_spill":
            out[21:32] = cube(run, a[21:32], b[0]) + run.wide(bias[0])
        return run.store(out, data.dtype)

    return Job(cubesim.grouped_matmul, (a, b, ends, bias), kernel)


@recipe("grouped")
def expert_weight_gradient(data: Data) -> Job:
    ends, a, b = np.array([100, 100, 171, 300]), data.floats(48, 300), data.floats(300, 72)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((4, 48, 72), run.working)
        for group, (start, end) in enumerate(zip([0, *ends[:-1]], ends, strict=True)):
            if run.fault == "group_k_rounded_up":
                end += (start - end) % 16
            if end > start:
                out[group] = cube(run, a[:, start:end], b[start:end])
            elif run.fault == "empty_group_unwritten":
                out[group] = garbage(48, 72)
        return run.store(out, data.dtype)

    return Job(cubesim.grouped_matmul, (a, b, ends), kernel, options={"axis": "k"})


@recipe("grouped", NARROW)
def quantised_experts(data: Data) -> Job:
    ends, a, b = np.array([30, 47, 120, 140]), data.integers(140, 192), data.integers(4, 192, 72)
    a_scale, b_scale = data.scales(140), data.scales(4, 72, dtype=ml_dtypes.bfloat16).astype(np.float32)

    def kernel(run: Run) -> np.ndarray:
        out, columns = np.zeros((140, 72), run.working), run.wide(b_scale)
        if run.fault == "scale_copy_overruns":
            columns[2, :8] = 0
        if run.fault == "first_experts_scales":
            columns[:] = columns[0]
        if run.fault == "scale_stride_aligned":
            columns = strided(padded(columns, 16), 72)[:, :72]
        for group, (start, end) in enumerate(zip([0, *ends[:-1]], ends, strict=True)):
            tokens = a_scale[: end - start] if run.fault == "token_scale_local" else a_scale[start:end]
            out[start:end] = cube(run, a[start:end], b[group]) * columns[group] * run.wide(tokens)[:, None]
        return run.store(out, data.dtype)

    options = {"a_scale": a_scale, "b_scale": b_scale, "out_dtype": data.dtype}
    return Job(cubesim.grouped_matmul, (a, b, ends), kernel, options=options)
