"""Products of integer and 8-bit float operands."""

from itertools import product

import ml_dtypes
import numpy as np

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, garbage, recipe, spans
from benchmarks.fault_study.sets.open_c.common import dot, empty, misread, read, size, tiles


@recipe("quantised", NARROW)
def per_token_w8a8(data: Data) -> Job:
    m, k, n = 108, 320, 168
    a, b, bias = data.integers(m, k), data.integers(k, n), data.floats(n, dtype=np.float32)
    a_scale, b_scale = data.scales(m), data.scales(n)

    def kernel(run: Run) -> np.ndarray:
        out, channels = empty(run, m, n), run.wide(b_scale)
        if run.fault == "bf16_scale_read_as_float32":
            channels = misread(b_scale.astype(ml_dtypes.bfloat16), np.float32)
        for task, (rows, columns) in enumerate(tiles(run, m, n)):
            total, tokens, offsets = dot(run, a[rows], b[:, columns]), run.wide(a_scale[rows, None]), bias[columns]
            if run.fault == "token_broadcast_not_awaited" and task == 1:
                tokens[48:] = tokens[32:48]
            if run.fault == "accumulator_through_fp16":
                total = run.rounded(total, np.float16)
            if run.fault == "bias_before_token_scale":
                offsets = offsets * tokens
            result = total * channels[columns] * tokens + offsets
            if run.fault == "second_core_tail_offset" and size(rows) < run.tile_m:
                half = run.tile_m // 2
                out[rows, columns][:half] = result[:half]
                out[rows, columns][size(rows) // 2 :][: size(rows) - half] = result[half:]
            else:
                out[rows, columns] = result
        return run.store(out, data.dtype)

    options = {"a_scale": a_scale, "b_scale": b_scale, "out_dtype": data.dtype}
    return Job(cubesim.quant_matmul, (a, b, bias), kernel, options=options)


@recipe("quantised", NARROW)
def static_w8a8(data: Data) -> Job:
    """The integer bias removes the activations' zero point."""
    m, k, n = 40, 192, 160
    a, b, b_scale = data.integers(3, m, k), data.integers(k, n), data.scales(n) / 64
    bias = -5 * b.sum(0, dtype=np.int32)

    def kernel(run: Run) -> np.ndarray:
        out, weights = empty(run, 3, m, n), b
        if run.fault == "fractal_weights_read_as_plain":
            weights = b.reshape(k, n // 32, 32).swapaxes(0, 1).reshape(k, n)
        for batch, (rows, columns) in product(range(3), tiles(run, m, n)):
            start = run.wide(bias[columns])
            if run.fault == "integer_bias_left_out":
                start = 0
            if run.fault == "shared_bias_steps_with_batch" and batch:
                start = np.rint(3000 * garbage(3, n)[batch, columns])
            out[batch, rows, columns] = (start + dot(run, a[batch, rows], weights[:, columns])) * b_scale[columns]
        return run.store(out, data.dtype)

    return Job(cubesim.quant_matmul, (a, b, bias), kernel, options={"b_scale": b_scale, "out_dtype": data.dtype})


@recipe("quantised", NARROW)
def grouped_w4a16(data: Data) -> Job:
    m, k, n, group = 48, 416, 152, 128
    a, b = data.floats(m, k), data.integers(k, n, bits=4)
    b_scale, b_offset = data.scales(4, n, dtype=data.dtype), data.integers(4, n, bits=3).astype(data.dtype)

    def kernel(run: Run) -> np.ndarray:
        out, weights, groups, offsets = empty(run, m, n), run.wide(b), np.arange(k) // group, run.wide(b_offset)
        if run.fault == "nibbles_swapped":
            weights = weights[:, np.arange(n) ^ 1]
        if run.fault == "group_count_floored":
            groups = np.minimum(groups, k // group - 1)
        if run.fault == "offset_subtracted":
            offsets = -offsets
        weights = run.rounded((weights + offsets[groups]) * run.wide(b_scale)[groups], data.dtype)
        for rows, columns in tiles(run, m, n):
            out[rows, columns] = dot(run, a[rows], weights[:, columns])
        if run.fault == "last_tile_not_clamped":
            spill = -n % 32
            out[1:, :spill] = dot(run, a[:-1], np.roll(weights, -1, 0)[:, :spill])
        return run.store(out, data.dtype)

    options = {"b_scale": b_scale, "b_offset": b_offset, "group_size": group}
    return Job(cubesim.quant_matmul, (a, b.astype(ml_dtypes.int4)), kernel, options=options)


@recipe("quantised", NARROW, ("950",))
def blockwise_fp8(data: Data) -> Job:
    m, k, n, group = 72, 384, 320, 128
    a, b = (data.floats(*shape, scale=4, dtype=ml_dtypes.float8_e4m3fn) for shape in [(m, k), (k, n)])
    a_scale, b_scale = data.scales(m, 3) * 8, data.scales(3, 3) * 8

    def kernel(run: Run) -> np.ndarray:
        out, tokens, blocks = np.zeros((m, n), run.working), run.wide(a_scale), run.wide(b_scale)
        if run.fault == "scale_blocks_floored":
            blocks = read(blocks, 0, 3, 3, n // group)
        if run.fault == "scale_strides_of_other_layout":
            tokens = tokens.reshape(3, m).T
        for (rows, columns), (index, part) in product(tiles(run, m, n), enumerate(spans(k, group))):
            scale = tokens[rows, index, None] * blocks[index].repeat(group)[columns]
            out[rows, columns] += dot(run, a[rows, part], b[part, columns]) * scale
        return run.store(out, data.dtype)

    options = {"a_scale": a_scale, "b_scale": b_scale, "group_size": group, "out_dtype": data.dtype}
    return Job(cubesim.quant_matmul, (a, b), kernel, options=options)
