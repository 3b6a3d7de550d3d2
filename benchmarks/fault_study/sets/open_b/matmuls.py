"""Plain and grouped matrix products."""

import numpy as np
import torch

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, cut, garbage, recipe, spans
from benchmarks.fault_study.sets.open_b.tiles import gemm, integer_gemm, tiles


@recipe("matmul")
def matmul_bias(data: Data) -> Job:
    m, k, n = 150, 424, 200
    a, b, bias = data.floats(m, k), data.floats(k, n, scale=0.1), data.floats(n)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((m, n), run.working)
        for index, (rows, columns) in enumerate(tiles(run, m, n)):
            start = run.wide(bias[columns])
            if run.fault == "next_tiles_bias" and index == 2:
                start = run.wide(np.resize(bias[columns.stop :], len(start)))
            acc = start + gemm(run, a[rows], b[:, columns])
            if run.fault == "k_padding_not_zeroed":
                spare = -k % 16
                acc += garbage(len(acc), spare) @ (0.1 * garbage(spare, len(start)))
            if run.fault == "tail_width_sticks" and rows.start and not columns.start:
                acc[:, n % run.tile_n :] = 0
            out[rows, columns] = acc
        return run.store(out, data.dtype)

    return Job(cubesim.matmul, (a, b, bias), kernel, lambda a, b, bias: torch.addmm(bias, a, b))


@recipe("matmul")
def split_k(data: Data) -> Job:
    m, k, n = 40, 2000, 136
    a, b, bias = data.floats(m, k), data.floats(k, n, scale=0.05), data.floats(n)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((m, n), run.working)
        for index, part in enumerate(spans(k, 256 * run.splits)):
            partial = gemm(run, a[:, part], b[part])
            if index == 0 or run.fault == "bias_in_every_split":
                partial += run.wide(bias)
            if run.fault == "first_store_lands_late" and index == 1:
                partial[:, : run.tile_n] = 0
            out += partial
            if run.fault == "atomics_in_output_type":
                out = run.rounded(out, data.dtype)
        if run.fault == "tail_rows_not_cleared":
            out[m // 16 * 16 :] += garbage(m % 16, n)
        return run.store(out, data.dtype)

    return Job(cubesim.matmul, (a, b, bias), kernel, lambda a, b, bias: torch.addmm(bias, a, b))


@recipe("matmul")
def linear(data: Data) -> Job:
    m, k, n = 90, 600, 168
    x, w = data.floats(m, k), data.floats(n, k, scale=0.05)

    def kernel(run: Run) -> np.ndarray:
        left, right = run.wide(x), run.wide(w).T
        if run.fault == "hf32_left_on":
            left, right = cut(left, 10, nearest=True), cut(right, 10, nearest=True)
        out = np.zeros((m, n), run.working)
        for rows, columns in tiles(run, m, n):
            for step, block in enumerate(run.blocks(k)):
                tile = left[rows, block]
                if run.fault == "buffer_reused_early" and step == 5 and rows.start and not columns.start:
                    tile = left[rows, run.blocks(k)[step + 2]]
                if run.fault == "k_blocks_rounded_down" and tile.shape[1] < run.k_block:
                    continue
                out[rows, columns] += tile @ right[block, columns]
                if run.fault == "fp16_accumulator":
                    out[rows, columns] = run.rounded(out[rows, columns], np.float16)
        return run.store(out, data.dtype)

    return Job(cubesim.linear, (x, w), kernel, torch.nn.functional.linear)


@recipe("matmul")
def batched(data: Data) -> Job:
    m, k, n = 72, 160, 96
    a, b = data.floats(3, m, k), data.floats(3, k, n)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((3, m, n), run.working)
        for batch in range(3):
            right = b[0 if run.fault == "no_batch_stride" else batch]
            for rows in spans(m, run.tile_m):
                left = a[batch, rows]
                if run.fault == "fractals_packed_in_tail" and len(left) < run.tile_m:
                    fractals = np.zeros((k // 16 * run.tile_m, 16), data.dtype)
                    packed = left.reshape(len(left), -1, 16).swapaxes(0, 1).reshape(-1, 16)
                    fractals[: len(packed)] = packed
                    left = fractals.reshape(-1, run.tile_m, 16).swapaxes(0, 1).reshape(-1, k)[: len(left)]
                out[batch, rows] = gemm(run, left, right)
        return run.store(out, data.dtype)

    return Job(cubesim.matmul, (a, b), kernel, torch.bmm)


@recipe("grouped")
def experts(data: Data) -> Job:
    m, k, n, ends = 200, 192, 176, np.array([37, 37, 120, 131, 188])
    a, b, bias = data.floats(m, k), data.floats(5, k, n, scale=0.1), data.floats(5, n)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((m, n), run.working)
        if run.fault == "spare_rows_not_zeroed":
            out[:] = garbage(m, n)
        for group, (start, end) in enumerate(zip([0, *ends[:-1]], ends, strict=True)):
            weights = b[group]
            if run.fault == "expert_map_ignored":
                weights = b[[0, 1, 2, 4, 3][group]]
            if run.fault == "empty_group_keeps_pointer" and group > 1:
                weights = b[group - 1]
            for rows, columns in tiles(run, end - start, n):
                rows = slice(start + rows.start, start + rows.stop)
                out[rows, columns] = gemm(run, a[rows], weights[:, columns]) + run.wide(bias[group, columns])
        if run.fault == "store_overruns_group":
            over = slice(ends[0], -(-ends[0] // 16) * 16)
            out[over] = gemm(run, a[over], b[0]) + run.wide(bias[0])
        if run.fault == "grid_for_wider_tile":
            out[:, -(-n // run.tile_n) * (run.tile_n // 2) :] = 0
        return run.store(out, data.dtype)

    return Job(cubesim.grouped_matmul, (a, b, ends, bias), kernel)


@recipe("grouped")
def expert_weight_gradients(data: Data) -> Job:
    m, n, ends = 64, 80, np.array([150, 150, 243, 420])
    a, b = data.floats(m, 420), data.floats(420, n)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((4, m, n), run.working)
        for group, (start, end) in enumerate(zip([0, *ends[:-1]], ends, strict=True)):
            if run.fault == "k_tail_reads_next_group":
                end = end + (start - end) % 16
            if end > start:
                out[group] = gemm(run, a[:, start:end], b[start:end])
            elif run.fault == "empty_group_stores_stale":
                out[group] = out[group - 1]
        return run.store(out, data.dtype)

    return Job(cubesim.grouped_matmul, (a, b, ends), kernel, options={"axis": "k"})


@recipe("grouped", NARROW)
def int8_experts(data: Data) -> Job:
    m, k, n, ends = 160, 256, 136, np.array([70, 85, 160])
    a, b, a_scale, b_scale = data.integers(m, k), data.integers(3, k, n), data.scales(m), data.scales(3, n)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((m, n), run.working)
        for group, (start, end) in enumerate(zip([0, *ends[:-1]], ends, strict=True)):
            tokens = a_scale[: end - start] if run.fault == "token_scale_from_zero" else a_scale[start:end]
            channels = b_scale[0 if run.fault == "first_experts_scale" else group]
            acc = integer_gemm(run, a[start:end], b[group])
            out[start:end] = run.wide(acc) * run.wide(channels) * run.wide(tokens)[:, None]
        return run.store(out, data.dtype)

    options = {"a_scale": a_scale, "b_scale": b_scale, "out_dtype": data.dtype}
    return Job(cubesim.grouped_matmul, (a, b, ends), kernel, options=options)
