"""Dense and grouped matrix products."""

from itertools import pairwise

import numpy as np
import torch
from ml_dtypes import bfloat16

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, cut, garbage, recipe, spans
from benchmarks.fault_study.sets.held_out_a.common import product, strided


@recipe("matmul")
def tiled_matmul(data: Data) -> Job:
    a, b = data.floats(150, 328), data.floats(328, 200, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        out = run.wide(np.zeros((150, 200)))
        for rows in spans(150, run.tile_m):
            for columns in spans(200, run.tile_n):
                left, right = run.wide(a[rows]), run.wide(b[:, columns])
                if run.fault == "operands_in_hf32":
                    left, right = cut(left, 11, True), cut(right, 11, True)
                if run.fault == "offset_within_fractal_lost" and rows.start:
                    left = run.wide(a[rows.start - 8 : rows.stop - 8])
                if run.fault == "pitch_wraps" and columns.start:
                    right = run.wide(strided(b, right.shape, 200 % 128, columns.start))
                if run.fault == "buffer_refilled_early" and (rows.start, columns.start) == (64, 0):
                    left[48:, 128:192] = left[48:, 256:320]
                total = product(run, left, right)
                if run.fault == "k_tail_unmasked":
                    total += left[:, 264:320] @ right[264:320]
                if run.fault == "accumulator_kept" and rows.start == 128:
                    total += out[: len(total), columns]
                out[rows, columns] = total
        return run.store(out, a.dtype)

    return Job(cubesim.matmul, (a, b), kernel, torch.matmul)


@recipe("matmul")
def biased_linear(data: Data) -> Job:
    x, w, bias = data.floats(90, 256), data.floats(300, 256, scale=0.06), data.floats(300)

    def kernel(run: Run) -> np.ndarray:
        out = run.wide(np.zeros((90, 300)))
        for rows in spans(90, run.tile_m):
            for columns in spans(300, run.tile_n):
                start = run.wide(bias[columns])
                if run.fault == "next_bias_overwrites" and rows.start == 64 and columns.start == 0:
                    start = run.wide(bias[128:256])
                if run.fault == "bias_every_block":
                    start *= len(run.blocks(256))
                out[rows, columns] = start + product(run, x[rows], w[columns].T)
        if run.fault == "row_tail_overrun":
            out[1:, :4] = 0
        return run.store(out, x.dtype)

    return Job(cubesim.linear, (x, w, bias), kernel, torch.nn.functional.linear)


@recipe("matmul")
def split_k(data: Data) -> Job:
    a, b = data.floats(24, 2200), data.floats(2200, 96, scale=0.05)

    def kernel(run: Run) -> np.ndarray:
        partials = [product(run, a[:, part], b[part]) for part in spans(2200, 256)]
        if run.fault == "remainder_unassigned":
            partials.pop()
        if run.fault == "workspace_too_small":
            partials[8] = garbage(24, 96)
        total = np.zeros_like(partials[0])
        for index, partial in enumerate(partials):
            if run.fault == "update_lost" and index == 3:
                partial[5:7, 32:64] = 0
            total += partial
            if run.fault == "atomics_in_output_type":
                total = run.rounded(total, a.dtype)
        return run.store(total, a.dtype)

    return Job(cubesim.matmul, (a, b), kernel, torch.matmul)


@recipe("matmul")
def broadcast_bmm(data: Data) -> Job:
    a, b = data.floats(2, 3, 40, 136), data.floats(2, 1, 136, 56, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        left, out = a.reshape(6, 40, 136), []
        for batch in range(6):
            tile = left[batch // 3 if run.fault == "a_takes_b_batch" else batch]
            right = b[batch // 3, 0]
            if run.fault == "assumes_contiguous":
                right = right.T.reshape(right.shape)
            out.append(product(run, tile, right))
        return run.store(np.reshape(out, (2, 3, 40, 56)), a.dtype)

    return Job(cubesim.matmul, (a, b), kernel, torch.matmul)


@recipe("matmul")
def scaled_addmm(data: Data) -> Job:
    c, a, b = data.floats(70, 120), data.floats(70, 192), data.floats(192, 120, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        total, addend = product(run, a, b), run.wide(c) * 0.75
        if run.fault == "addend_narrowed":
            addend = run.rounded(addend, bfloat16)
        if run.fault == "alpha_on_addend":
            addend *= 1.5
        return run.store(1.5 * total + addend, a.dtype)

    options = {"beta": 0.75, "alpha": 1.5}
    return Job(cubesim.addmm, (c, a, b), kernel, lambda *args: torch.addmm(*args, **options), options)


@recipe("grouped")
def experts(data: Data) -> Job:
    a, b, bias = data.floats(200, 136), data.floats(5, 136, 88, scale=0.1), data.floats(5, 88)
    ends = [37, 37, 120, 121, 200]

    def kernel(run: Run) -> np.ndarray:
        out, visited = run.wide(np.zeros((200, 88))), 0
        for group, (start, stop) in enumerate(pairwise([0, *ends])):
            if start == stop or (run.fault == "last_end_unwritten" and group == 4):
                continue
            w = b[visited if run.fault == "empty_group_keeps_offset" else group]
            visited += 1
            if run.fault == "group_stride_short":
                w = strided(b, w.shape, 88, group * 135 * 88)
            row = bias[0 if run.fault == "bias_of_first_group" else group]
            out[start:stop] = product(run, a[start:stop], w) + run.wide(row)
        if run.fault == "row_mask_ineffective":
            out[37:64] = product(run, a[37:64], b[0]) + run.wide(bias[0])
        return run.store(out, a.dtype)

    return Job(cubesim.grouped_matmul, (a, b, ends, bias), kernel)


@recipe("grouped", NARROW)
def expert_gradients(data: Data) -> Job:
    a, b, ends = data.floats(48, 400), data.floats(400, 72, scale=0.1), [100, 100, 228, 400]

    def kernel(run: Run) -> np.ndarray:
        out = run.wide(np.zeros((4, 48, 72)))
        for group, (start, stop) in enumerate(pairwise([0, *ends])):
            if run.fault == "empty_group_unwritten" and start == stop:
                out[group] = garbage(48, 72)
            if run.fault == "whole_tail_is_zero" and stop - start == 128:
                stop -= 64
            if run.fault == "k_tail_reads_next_group":
                stop += -(stop - start) % 16
            if start < stop:
                out[group] = product(run, a[:, start:stop], b[start:stop])
        return run.store(out, a.dtype)

    return Job(cubesim.grouped_matmul, (a, b, ends), kernel, options={"axis": "k"})


@recipe("grouped", NARROW)
def quantised_experts(data: Data) -> Job:
    a, b, ends = data.integers(140, 192), data.integers(3, 192, 96), [50, 75, 140]
    tokens, channels = data.scales(140), data.scales(3, 96)

    def kernel(run: Run) -> np.ndarray:
        out = []
        for group, (start, stop) in enumerate(pairwise([0, *ends])):
            first = 0 if run.fault == "token_scale_from_zero" else start
            scale = channels[0 if run.fault == "one_scale_for_experts" else group]
            out.append(product(run, a[start:stop], b[group]) * scale * tokens[first : first + stop - start, None])
        return run.store(np.concatenate(out), data.dtype)

    options = {"a_scale": tokens, "b_scale": channels, "out_dtype": data.dtype}
    return Job(cubesim.grouped_matmul, (a, b, ends), kernel, options=options)
