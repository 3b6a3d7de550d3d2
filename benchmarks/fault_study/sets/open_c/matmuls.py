"""Dense and grouped matrix products."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, cut, recipe, spans
from benchmarks.fault_study.sets.open_c.common import dot, empty, misread, moved, read, size, tiles


@recipe("matmul")
def matmul_bias(data: Data) -> Job:
    m, k, n = 150, 300, 200
    a, b, bias = data.floats(m, k), data.floats(k, n, scale=k**-0.5), data.floats(n)

    def kernel(run: Run) -> np.ndarray:
        out, offsets = empty(run, m, n), run.wide(bias)
        if run.fault == "bias_read_as_float32":
            offsets = misread(bias, np.float32)
        for task, (rows, columns) in enumerate(tiles(run, m, n)):
            total = np.tile(offsets[columns], (size(rows), 1))
            if run.fault == "bias_buffer_race" and task == 3:
                total[:] = offsets[: size(columns)]
            for step, block in enumerate(run.blocks(k)):
                if run.fault == "preload_has_tail_length" and step == 0 and task >= 4:
                    block = slice(0, k % run.k_block)
                total += run.wide(a[rows, block]) @ run.wide(b[block, columns])
            if run.fault == "k_tail_not_zeroed":
                spare = -k % run.k_block
                total += run.wide(read(a, rows.start * k + k, size(rows), spare, k)) @ run.wide(b[:spare, columns])
            out[rows, columns] = total
        if run.fault == "result_through_fp16":
            out = run.rounded(out, np.float16)
        return run.store(out, data.dtype)

    return Job(cubesim.matmul, (a, b, bias), kernel, lambda a, b, bias: torch.addmm(bias, a, b))


@recipe("matmul")
def linear_split_k(data: Data) -> Job:
    m, k, n = 80, 1100, 168
    x, w, bias = data.floats(m, k), data.floats(n, k, scale=k**-0.5), data.floats(n)

    def kernel(run: Run) -> np.ndarray:
        out = empty(run, m, n)
        for task, (rows, columns) in enumerate(tiles(run, m, n)):
            if run.fault == "tail_width_kept" and rows.start:
                columns = slice(columns.start, columns.start + n % run.tile_n)
            partials = [dot(run, x[rows, part], w[columns, part].T) for part in spans(k, 192 // run.splits)]
            total = partials[0] + run.wide(bias[columns])
            if run.fault == "first_store_lands_late" and task == 1:
                del partials[1]
            for partial in partials[1:]:
                if run.fault == "bias_in_every_split":
                    partial = partial + run.wide(bias[columns])
                total += partial
                if run.fault == "atomic_adds_in_output_type":
                    total = run.rounded(total, data.dtype)
            out[rows, columns] = total
        return run.store(out, data.dtype)

    return Job(cubesim.linear, (x, w, bias), kernel, functional.linear)


@recipe("matmul")
def scaled_addmm(data: Data) -> Job:
    m, k, n = 100, 208, 176
    c, a, b = data.floats(m, n), data.floats(m, k), data.floats(k, n, scale=k**-0.5)
    options = {"alpha": 1.5, "beta": 0.5}

    def kernel(run: Run) -> np.ndarray:
        out, alpha, beta = empty(run, m, n), options["alpha"], options["beta"]
        if run.fault == "scalars_passed_as_double":
            alpha, beta = np.float64([alpha, beta]).view(np.float32)[::2]
        for rows, columns in tiles(run, m, n):
            total, addend = dot(run, a[rows], b[:, columns]), run.wide(c[rows, columns])
            if run.fault == "addend_read_as_one_row":
                addend = run.wide(c[0, columns])
            out[rows, columns] = alpha * total + beta * addend
            if run.fault == "whole_tiles_skip_epilogue" and total.shape == (run.tile_m, run.tile_n):
                out[rows, columns] = total
        return run.store(out, data.dtype)

    return Job(cubesim.addmm, (c, a, b), kernel, lambda *args: torch.addmm(*args, **options), options)


@recipe("matmul")
def broadcast_bmm(data: Data) -> Job:
    m, k, n = 70, 136, 72
    a, b = data.floats(2, 3, m, k), data.floats(2, 1, k, n)

    def kernel(run: Run) -> np.ndarray:
        out = empty(run, 6, m, n)
        for batch, left in enumerate(a.reshape(6, m, k)):
            right = b[batch % 2 if run.fault == "broadcast_index_modulo" else batch // 3, 0]
            if run.fault == "hf32_left_on":
                left, right = cut(left, 10, nearest=True), cut(right, 10, nearest=True)
            for rows, columns in tiles(run, m, n):
                out[batch, rows, columns] = dot(run, left[rows], right[:, columns])
        return run.store(out.reshape(2, 3, m, n), data.dtype)

    return Job(cubesim.matmul, (a, b), kernel, torch.matmul)


@recipe("matmul", NARROW)
def fractal_matmul(data: Data) -> Job:
    """The left operand is stored in strips of 16 columns, and the output is float32."""
    m, k, n = 144, 256, 96
    a, b = data.floats(m, k), data.floats(k, n)
    stored = a.reshape(m, k // 16, 16).swapaxes(0, 1).ravel()

    def kernel(run: Run) -> np.ndarray:
        out = empty(run, m, n)
        for rows, columns in tiles(run, m, n):
            offset = rows.start * (k if run.fault == "fractal_offset_row_major" else 16)
            left = np.hstack([read(stored, offset + strip * m * 16, size(rows), 16, 16) for strip in range(k // 16)])
            out[rows, columns] = dot(run, left, b[:, columns])
        if run.fault == "wide_output_narrowed":
            out = run.rounded(out, data.dtype)
        return run.store(out, np.float32)

    return Job(cubesim.matmul, (a, b), kernel, lambda a, b: a.float() @ b.float(), {"out_dtype": "float32"})


@recipe("grouped")
def experts(data: Data) -> Job:
    m, k, n, ends = 200, 144, 136, [37, 110, 110, 119, 188]
    a, b, bias = data.floats(m, k), data.floats(5, k, n, scale=k**-0.5), data.floats(5, n)

    def kernel(run: Run) -> np.ndarray:
        out, bounds = empty(run, m, n), [0, *ends]
        if run.fault != "spare_rows_not_zeroed":
            out[ends[-1] :] = 0
        if run.fault == "ends_read_as_counts":
            bounds = np.minimum(np.cumsum(bounds), m)
        for group, (start, stop) in reversed(list(enumerate(pairwise(bounds)))):
            if run.fault == "empty_group_keeps_pointer" and group > 2:
                group -= 1
            if run.fault == "expert_map_skipped":
                group = [0, 3, 2, 1, 4][group]
            if run.fault == "tail_rows_stored_unmasked":
                stop = min(stop + (start - stop) % 16, m)
            for rows, columns in tiles(run, stop - start, n):
                rows = moved(rows, start)
                out[rows, columns] = dot(run, a[rows], b[group, :, columns]) + run.wide(bias[group, columns])
        return run.store(out, data.dtype)

    def with_torch(a: Any, b: Any, _: Any, bias: Any) -> Any:
        groups = [torch.addmm(bias[g], a[start:stop], b[g]) for g, (start, stop) in enumerate(pairwise([0, *ends]))]
        return torch.cat([*groups, a.new_zeros(m - ends[-1], n)])

    return Job(cubesim.grouped_matmul, (a, b, ends, bias), kernel, with_torch)


@recipe("grouped")
def expert_weight_gradients(data: Data) -> Job:
    m, k, n, ends = 72, 400, 88, [90, 90, 251, 400]
    a, b = data.floats(m, k), data.floats(k, n)

    def kernel(run: Run) -> np.ndarray:
        out = empty(run, 4, m, n)
        for group, (start, stop) in enumerate(pairwise([0, *ends])):
            if run.fault == "empty_group_unwritten" and start == stop:
                continue
            if run.fault == "k_tail_reads_next_group":
                stop += (start - stop) % 16
            for rows, columns in tiles(run, m, n):
                out[group, rows, columns] = dot(run, a[rows, start:stop], b[start:stop, columns])
        return run.store(out, data.dtype)

    def with_torch(a: Any, b: Any, _: Any) -> Any:
        return torch.stack([a[:, start:stop] @ b[start:stop] for start, stop in pairwise([0, *ends])])

    return Job(cubesim.grouped_matmul, (a, b, ends), kernel, with_torch, {"axis": "k"})


@recipe("grouped", NARROW)
def int8_experts(data: Data) -> Job:
    m, k, n, ends = 160, 256, 104, [21, 100, 133, 160]
    a, b, a_scale, b_scale = data.integers(m, k), data.integers(4, k, n), data.scales(m), data.scales(4, n)

    def kernel(run: Run) -> np.ndarray:
        out, scales = empty(run, m, n), run.wide(b_scale)
        if run.fault == "scale_copy_overruns":
            scales[1:, : -n % 16] = scales[:-1, -32 : -32 + -n % 16]
        for group, (start, stop) in enumerate(pairwise([0, *ends])):
            scale = scales[0 if run.fault == "first_experts_scale" else group]
            for local, columns in tiles(run, stop - start, n):
                rows = moved(local, start)
                tokens = a_scale[local if run.fault == "token_scale_without_group_start" else rows, None]
                out[rows, columns] = dot(run, a[rows], b[group, :, columns]) * scale[columns] * tokens
        return run.store(out, data.dtype)

    options = {"a_scale": a_scale, "b_scale": b_scale, "out_dtype": data.dtype}
    return Job(cubesim.grouped_matmul, (a, b, ends), kernel, options=options)
