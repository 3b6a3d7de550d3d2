"""Dense and grouped matrix products."""

import numpy as np
import torch

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, cut, garbage, recipe, spans
from benchmarks.fault_study.sets.open_d.common import dot, integer_dot, size, strided, tiles


@recipe("matmul")
def pingpong_gemm(data: Data) -> Job:
    a, b = data.floats(150, 328), data.floats(328, 200, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        left, right, out = run.wide(a), run.wide(b), run.wide(np.zeros((150, 200)))
        if run.fault == "hf32_left_on":
            left, right = cut(left, 10, nearest=True), cut(right, 10, nearest=True)
        for rows, columns in tiles(run, 150, 200):
            panel, acc = left[rows], np.zeros_like(out[rows, columns])
            if run.fault == "row_origin_missing":
                panel = left[: size(rows)]
            for block in run.blocks(328):
                x, y = panel[:, block], right[block, columns]
                if run.fault == "k_blocks_floored" and size(block) < run.k_block:
                    continue
                if run.fault == "l1_buffer_refilled_early" and (rows.start, columns.start, block.start) == (64, 0, 128):
                    x = np.vstack([panel[:16, 256:320], x[16:]])
                acc += x @ y
                if run.fault == "k_padding_not_zeroed" and size(block) % 16:
                    stale = slice(block.stop - run.k_block, block.stop - run.k_block + -size(block) % 16)
                    acc += panel[:, stale] @ right[stale, columns]
            if run.fault == "tail_tile_pitch" and size(rows) < run.tile_m:
                fractals = np.zeros((run.tile_n // 16, run.tile_m, 16), acc.dtype)
                fractals[:, : size(rows)] = np.resize(acc.T, (run.tile_n // 16, 16, size(rows))).transpose(0, 2, 1)
                packed = fractals.reshape(-1, 16)[: run.tile_n // 16 * size(rows)].reshape(-1, size(rows), 16)
                acc = packed.transpose(1, 0, 2).reshape(size(rows), -1)[:, : size(columns)]
            out[rows, columns] = acc
        if run.fault == "n_tail_stored_whole":
            out[1:, : -200 % run.tile_n] = 0
        return run.store(out, data.dtype)

    return Job(cubesim.matmul, (a, b), kernel, torch.matmul)


@recipe("matmul")
def split_k_linear(data: Data) -> Job:
    x, w, bias = data.floats(24, 2080), data.floats(144, 2080, scale=0.05), data.floats(144)

    def kernel(run: Run) -> np.ndarray:
        out = run.wide(garbage(24, 144) if run.fault == "workspace_not_cleared" else np.zeros((24, 144)))
        for share in spans(2080, 128):
            out += dot(run, x[:, share], w[:, share].T)
            if run.fault == "partials_in_output_dtype":
                out = run.rounded(out, data.dtype)
        shift = run.wide(bias)
        if run.fault == "bias_from_every_split":
            shift *= len(spans(2080, 128))
        if run.fault == "split_tile_lacks_bias":
            shift[run.tile_n :] = 0
        return run.store(out + shift, data.dtype)

    return Job(cubesim.linear, (x, w, bias), kernel, torch.nn.functional.linear)


@recipe("matmul")
def biased_gemm(data: Data) -> Job:
    a, b, bias = data.floats(100, 192), data.floats(192, 300, scale=0.1), data.floats(300)

    def kernel(run: Run) -> np.ndarray:
        out, weights = run.wide(np.zeros((100, 300))), b
        if run.fault == "weights_read_transposed":
            weights = b.reshape(300, 192).T
        for rows, columns in tiles(run, 100, 300):
            shift = bias[columns]
            if run.fault == "next_block_overwrites_bias" and (rows.start, columns.start) == (64, 0):
                shift = bias[run.tile_n : 2 * run.tile_n]
            out[rows, columns] = run.wide(shift) + dot(run, a[rows], weights[:, columns])
        return run.store(out, data.dtype)

    return Job(cubesim.matmul, (a, b, bias), kernel, lambda a, b, bias: torch.addmm(bias, a, b))


@recipe("matmul", NARROW)
def gemm_to_float32(data: Data) -> Job:
    a, b = data.floats(72, 400), data.floats(400, 136, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        out = np.vstack([dot(run, a[rows], b) for rows in spans(72, run.tile_m)])
        return run.rounded(out, data.dtype) if run.fault == "result_through_16_bits" else out

    return Job(cubesim.matmul, (a, b), kernel, lambda a, b: a.float() @ b.float(), {"out_dtype": "float32"})


@recipe("matmul")
def broadcast_bmm(data: Data) -> Job:
    a, b = data.floats(2, 3, 40, 96), data.floats(2, 1, 96, 56, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        out = run.wide(np.zeros((6, 40, 56)))
        for batch, left in enumerate(a.reshape(6, 40, 96)):
            source = batch % 2 if run.fault == "broadcast_batch_index" else batch // 3
            out[batch] = dot(run, left, b[source, 0])
            if run.fault == "accumulator_kept_between_batches" and batch >= 4:
                out[batch] += out[batch - 4]
        return run.store(out.reshape(2, 3, 40, 56), data.dtype)

    return Job(cubesim.matmul, (a, b), kernel, torch.matmul)


@recipe("matmul")
def scaled_baddbmm(data: Data) -> Job:
    c, a, b = data.floats(3, 50, 72), data.floats(3, 50, 160), data.floats(3, 160, 72, scale=0.1)
    options = {"alpha": 0.75, "beta": 0.5}

    def kernel(run: Run) -> np.ndarray:
        acc, addend = np.stack([dot(run, x, y) for x, y in zip(a, b, strict=True)]), run.wide(c)
        if run.fault == "addend_lacks_batch_offset":
            addend = addend[:1]
        if run.fault == "alpha_scales_addend":
            addend *= 0.75
        return run.store(0.75 * acc + 0.5 * addend, data.dtype)

    return Job(cubesim.baddbmm, (c, a, b), kernel, lambda *args: torch.baddbmm(*args, **options), options)


def groups(ends: np.ndarray) -> list[slice]:
    return [slice(int(start), int(stop)) for start, stop in zip([0, *ends[:-1]], ends, strict=True)]


@recipe("grouped")
def expert_gemm(data: Data) -> Job:
    ends = np.array([37, 37, 120, 125, 170])
    a, b, bias = data.floats(184, 160), data.floats(5, 160, 192, scale=0.1), data.floats(5, 192)

    def kernel(run: Run) -> np.ndarray:
        out = run.wide(garbage(184, 192) if run.fault == "unrouted_rows_not_zeroed" else np.zeros((184, 192)))
        for expert, rows in enumerate(groups(ends)):
            weights = b[expert - (run.fault == "empty_expert_keeps_weight_offset" and expert > 1)]
            shift = bias[0 if run.fault == "bias_of_first_expert" else expert]
            out[rows] = dot(run, a[rows], weights) + run.wide(shift)
        if run.fault == "tile_crosses_group_end":
            spill = slice(125, 136)
            out[spill] = dot(run, a[spill], b[3]) + run.wide(bias[3])
        if run.fault == "grid_for_wider_tiles":
            out[:, 128:] = 0
        return run.store(out, data.dtype)

    return Job(cubesim.grouped_matmul, (a, b, ends, bias), kernel)


@recipe("grouped")
def expert_weight_gradient(data: Data) -> Job:
    ends = np.array([90, 90, 235, 300])
    a, b = data.floats(48, 300), data.floats(300, 80, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        out = run.wide(garbage(4, 48, 80))
        for expert, tokens in enumerate(groups(ends)):
            if run.fault == "empty_group_not_written" and not size(tokens):
                continue
            if run.fault == "group_k_rounded_up":
                tokens = slice(tokens.start, tokens.stop + -size(tokens) % 16)
            out[expert] = dot(run, a[:, tokens], b[tokens])
        return run.store(out, data.dtype)

    return Job(cubesim.grouped_matmul, (a, b, ends), kernel, options={"axis": "k"})


@recipe("grouped", NARROW)
def int8_experts(data: Data) -> Job:
    ends = np.array([20, 95, 102, 140])
    a, b, a_scale, b_scale = data.integers(140, 256), data.integers(4, 256, 96), data.scales(140), data.scales(4, 96)

    def kernel(run: Run) -> np.ndarray:
        out = run.wide(np.zeros((140, 96)))
        channel = strided(b_scale, 128) if run.fault == "scale_stride_assumed" else b_scale
        for expert, rows in enumerate(groups(ends)):
            token = a_scale[: size(rows)] if run.fault == "token_scale_lacks_group_offset" else a_scale[rows]
            weights = b[expert]
            if run.fault == "weight_offset_for_other_layout":
                weights = np.roll(b, -expert * 256 * (128 - 96))[expert]
            acc = run.wide(integer_dot(run, a[rows], weights))
            out[rows] = acc * run.wide(channel[expert]) * run.wide(token)[:, None]
        return run.store(out, data.dtype)

    options = {"a_scale": a_scale, "b_scale": b_scale, "out_dtype": data.dtype}
    return Job(cubesim.grouped_matmul, (a, b, ends), kernel, options=options)
