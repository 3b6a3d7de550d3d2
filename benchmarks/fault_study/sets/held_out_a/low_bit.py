"""Quantised, microscaled and sparse products."""

import numpy as np
from ml_dtypes import bfloat16, int4

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, recipe, spans
from benchmarks.fault_study.sets.held_out_a.common import product, strided


@recipe("quantised", NARROW)
def w8a8(data: Data) -> Job:
    a, b, bias = data.integers(100, 320), data.integers(320, 168), data.floats(168, dtype=np.float32)
    tokens, channels = data.scales(100), data.scales(168)

    def kernel(run: Run) -> np.ndarray:
        total, row, column = product(run, a, b), run.wide(tokens)[:, None], run.wide(channels)
        if run.fault == "accumulator_through_fp16":
            total = run.rounded(total, np.float16)
        if run.fault == "scales_in_bf16":
            column = run.rounded(column, bfloat16)
        if run.fault == "tail_scale_offset":
            row[64:] = tokens[36:72, None]
        if run.fault == "broadcast_not_awaited":
            row[24:32] = row[8:16]
        if run.fault == "bias_before_token_scale":
            return run.store((total * column + bias) * row, data.dtype)
        return run.store(total * column * row + bias, data.dtype)

    options = {"a_scale": tokens, "b_scale": channels, "out_dtype": data.dtype}
    return Job(cubesim.quant_matmul, (a, b, bias), kernel, options=options)


@recipe("quantised", NARROW)
def w4a16(data: Data) -> Job:
    a, b = data.floats(40, 384), data.integers(384, 128, bits=4)
    scale, offset = data.scales(3, 128, dtype=data.dtype), data.integers(3, 128, bits=3).astype(data.dtype)

    def kernel(run: Run) -> np.ndarray:
        w, group = run.wide(b), np.arange(384) // 128
        if run.fault == "nibbles_swapped":
            w = w[:, np.arange(128) ^ 1]
        if run.fault == "nibbles_unsigned":
            w %= 16
        zero = -run.wide(offset) if run.fault == "offset_sign" else run.wide(offset)
        scales = strided(scale, (3, 128), 64) if run.fault == "scale_pitch_in_bytes" else scale
        w = run.rounded((w + zero[group]) * run.wide(scales)[group], data.dtype)
        return run.store(product(run, a, w), data.dtype)

    options = {"b_scale": scale, "b_offset": offset, "group_size": 128}
    return Job(cubesim.quant_matmul, (a, b.astype(int4)), kernel, options=options)


@recipe("quantised", NARROW)
def block_scaled(data: Data) -> Job:
    a, b = data.integers(48, 448), data.integers(448, 256)
    left, right = data.scales(48, 4), data.scales(4, 256)

    def kernel(run: Run) -> np.ndarray:
        tokens = strided(left, (48, 4), 3) if run.fault == "scale_columns_floored" else left
        if run.fault == "scale_layout_misread":
            tokens = left.reshape(4, 48).T
        total = run.wide(np.zeros((48, 256)))
        for group, part in enumerate(spans(448, 128)):
            total += product(run, a[:, part], b[part]) * (run.wide(tokens[:, group, None]) * right[group])
        return run.store(total, data.dtype)

    options = {"a_scale": left, "b_scale": right, "group_size": 128, "out_dtype": data.dtype}
    return Job(cubesim.quant_matmul, (a, b), kernel, options=options)


@recipe("quantised", ("fp16",))
def integer_bmm(data: Data) -> Job:
    a, b = data.integers(3, 36, 168), data.integers(168, 64)

    def kernel(run: Run) -> np.ndarray:
        left = a[[0, 0, 0]] if run.fault == "a_takes_b_batch" else a
        total = product(run, left, b)
        if run.fault == "k_padding_dirty":
            total += product(run, a[..., 136:160], b[136:160])
        return total.astype(np.int32)

    return Job(cubesim.quant_matmul, (a, b), kernel, exact=True)


def _mx_job(data: Data, element: str) -> Job:
    a = cubesim.mx_quantize(data.floats(72, 224), element)
    w = cubesim.mx_quantize(data.floats(96, 224, scale=0.1), element)

    def kernel(run: Run) -> np.ndarray:
        x, y = run.wide(a.elements), run.wide(w.elements)
        left, right = (np.asarray(each.block_scales()).view(np.uint8).astype(int) for each in (a, w))
        if run.fault == "scale_pitch_unpaired":
            left = strided(np.pad(left, ((0, 0), (0, 1))), left.shape, 7)
        if run.fault == "scales_not_loaded":
            right[:] = 127
        if run.fault == "tail_scale_offset":
            left[64:] = left[8:16]
        if run.fault == "packed_offset_doubled":
            y[64:] = y[32:64]
        if run.fault == "tail_tile_mid_byte":
            y[80:] = np.roll(y[80:], 1, 1)
        x, y = x * run.wide(2.0 ** (left - 127)).repeat(32, 1), y * run.wide(2.0 ** (right - 127)).repeat(32, 1)
        return run.store(product(run, x, y.T), data.dtype)

    return Job(cubesim.mx_matmul, (a, w.mT), kernel, options={"out_dtype": data.dtype})


@recipe("mx, sparse", chips=("950",))
def mxfp8(data: Data) -> Job:
    return _mx_job(data, "e4m3")


@recipe("mx, sparse", NARROW, ("950",))
def mxfp4(data: Data) -> Job:
    return _mx_job(data, "e2m1")


@recipe("mx, sparse", ("fp16",), ("910b",))
def two_of_four(data: Data) -> Job:
    a, w = data.integers(50, 256), cubesim.sparse_compress(data.integers(80, 256), prune=True)

    def kernel(run: Run) -> np.ndarray:
        shifts = np.arange(0, 8, 2)
        index = (np.asarray(w.index)[..., None] >> shifts & 3).reshape(80, 128)
        if run.fault == "index_block_not_advanced":
            index[:, 64:] = index[:, :64]
        second = 0 if run.fault == "second_index_base" else np.arange(128) % 2
        picked = a[:, np.arange(128) // 2 * 4 + index + second]
        return (picked.astype(np.int32) * w.values).sum(-1, dtype=np.int32)

    return Job(cubesim.sparse_matmul, (a, w), kernel, exact=True)
