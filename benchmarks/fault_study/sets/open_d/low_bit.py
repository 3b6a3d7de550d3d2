"""Quantised, microscaled and sparse products."""

import ml_dtypes
import numpy as np

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, garbage, recipe, spans
from benchmarks.fault_study.sets.open_d.common import dot, integer_dot, size, strided, tiles


@recipe("quantised", NARROW)
def w8a8(data: Data) -> Job:
    a, b, bias = data.integers(108, 384), data.integers(384, 176), data.floats(176, dtype=np.float32)
    a_scale, b_scale = data.scales(108), data.scales(176)

    def kernel(run: Run) -> np.ndarray:
        out = run.wide(np.zeros((108, 176)))
        for rows, columns in tiles(run, 108, 176):
            acc = run.wide(integer_dot(run, a[rows], b[:, columns]))
            token, channel, shift = run.wide(a_scale[rows, None]), run.wide(b_scale[columns]), run.wide(bias[columns])
            if run.fault == "accumulator_cast_to_half":
                acc = run.rounded(acc, np.float16)
            if run.fault == "scale_broadcast_not_awaited" and (rows.start, columns.start) == (64, 0):
                token[:8] = a_scale[:8, None]
            if run.fault == "second_vector_core_tail_offset" and size(rows) < run.tile_m:
                half = size(rows) // 2
                acc[half:] = np.vstack([acc, np.zeros_like(acc)])[run.tile_m // 2 :][:half]
            if run.fault == "bias_before_token_scale":
                shift = shift * token
            out[rows, columns] = acc * channel * token + shift
        return run.store(out, data.dtype)

    options = {"a_scale": a_scale, "b_scale": b_scale, "out_dtype": data.dtype}
    return Job(cubesim.quant_matmul, (a, b, bias), kernel, options=options)


@recipe("quantised", NARROW)
def w8a16(data: Data) -> Job:
    a, b, scale = data.floats(80, 320), data.integers(320, 112), data.scales(112, dtype=data.dtype)
    offset = data.random.integers(-12, 13, 112).astype(data.dtype)

    def kernel(run: Run) -> np.ndarray:
        codes = run.wide(b) + run.wide(offset) * (-1 if run.fault == "zero_point_sign" else 1)
        if run.fault == "zero_point_added_in_int8":
            codes = run.wide(b + run.wide(offset).astype(np.int8))
        channel = np.pad(scale, (0, 112)).view(np.float32) if run.fault == "scales_read_as_float32" else scale
        return run.store(dot(run, a, run.rounded(codes * run.wide(channel), data.dtype)), data.dtype)

    return Job(cubesim.quant_matmul, (a, b), kernel, options={"b_scale": scale, "b_offset": offset})


@recipe("quantised", NARROW)
def w4a16(data: Data) -> Job:
    a, codes = data.floats(40, 512), data.integers(512, 96, bits=4)
    scale = data.scales(4, 96, dtype=data.dtype)

    def kernel(run: Run) -> np.ndarray:
        unpacked, group = codes, np.arange(512) // 128
        if run.fault == "nibbles_split_not_interleaved":
            unpacked = codes.reshape(16, 16, 2, 96).swapaxes(1, 2).reshape(512, 96)
        if run.fault == "nibbles_not_sign_extended":
            unpacked = codes & 15
        if run.fault == "group_index_truncates_to_zero":
            group = np.arange(512) // 32 * (32 // 128)
        weights = run.rounded(run.wide(unpacked) * run.wide(scale[group]), data.dtype)
        return run.store(dot(run, a, weights), data.dtype)

    options = {"b_scale": scale, "group_size": 128}
    return Job(cubesim.quant_matmul, (a, cubesim.cast(codes, "int4")), kernel, options=options)


@recipe("quantised", NARROW, ("950",))
def fp8_blockwise(data: Data) -> Job:
    a, b = (
        np.clip(data.floats(*shape, scale=30, dtype=np.float32), -448, 448).astype(ml_dtypes.float8_e4m3fn)
        for shape in [(48, 448), (448, 200)]
    )
    a_scale, b_scale = data.scales(48, 4), data.scales(4, 2)

    def kernel(run: Run) -> np.ndarray:
        out, line = run.wide(np.zeros((48, 200))), np.arange(200) // 128
        token = a_scale.reshape(4, 48).T if run.fault == "token_scales_column_major" else a_scale
        if run.fault == "partial_n_block_uses_previous_scale":
            line = np.minimum(line, 200 // 128 - 1)
        for group, block in enumerate(spans(448, 128)):
            out += dot(run, a[:, block], b[block]) * (run.wide(token[:, group, None]) * run.wide(b_scale[group, line]))
        return run.store(out, data.dtype)

    options = {"a_scale": a_scale, "b_scale": b_scale, "group_size": 128, "out_dtype": data.dtype}
    return Job(cubesim.quant_matmul, (a, b), kernel, options=options)


def mx_product(data: Data, k: int, left: str, right: str) -> Job:
    a = cubesim.mx_quantize(data.floats(72, k, dtype=np.float32), left)
    w = cubesim.mx_quantize(data.floats(104, k, scale=0.1, dtype=np.float32), right)

    def kernel(run: Run) -> np.ndarray:
        x, y, x_bytes, y_bytes = run.wide(a.elements), run.wide(w.elements), a.block_scales(), w.block_scales()
        count = y_bytes.shape[1]
        if run.fault == "scale_count_floored":
            y_bytes = np.hstack([y_bytes[:, :-1], np.zeros((104, 1), np.uint8)])
        if run.fault == "scale_pitch_not_paired":
            x_bytes = strided(np.pad(x_bytes, [(0, 0), (0, count % 2)]), count)[:, :count]
        if run.fault == "fp4_subnormal_widened_as_normal":
            y = np.where(np.abs(y) == 0.5, y * 1.5, y)
        if run.fault == "packed_row_pitch_floored":
            y = strided(y, k // 64 * 64)
        x = x * run.wide(2.0 ** (x_bytes.astype(int) - 127)).repeat(32, 1)[:, :k]
        y = y * run.wide(2.0 ** (y_bytes.astype(int) - 127)).repeat(32, 1)[:, :k]
        return run.store(dot(run, x, y.T), data.dtype)

    return Job(cubesim.mx_matmul, (a, w.mT), kernel, options={"out_dtype": data.dtype})


@recipe("mx, sparse", NARROW, ("950",))
def mxfp8_gemm(data: Data) -> Job:
    return mx_product(data, 272, "e4m3", "e4m3")


@recipe("mx, sparse", NARROW, ("950",))
def mx_a8w4_gemm(data: Data) -> Job:
    return mx_product(data, 224, "e4m3", "e2m1")


@recipe("mx, sparse", ("fp16",), ("910b",))
def sparse_gemm(data: Data) -> Job:
    a, values = data.integers(56, 256), data.integers(88, 64, 2)
    places = np.sort(data.random.random((88, 64, 4)).argsort(-1)[..., :2])

    def expand(places: np.ndarray) -> np.ndarray:
        dense = np.zeros((88, 64, 4), np.int16)
        for slot in range(2):
            dense += (places[..., slot, None] == np.arange(4)) * values[..., slot, None]
        return dense.reshape(88, 256)

    def kernel(run: Run) -> np.ndarray:
        index = places - [0, 1] if run.fault == "second_index_lacks_its_offset" else places
        out = integer_dot(run, a, expand(index).T)
        if run.fault == "n_tail_fractal_skipped":
            out[:, 80:] = garbage(56, 8).view(np.int32)
        return out

    return Job(cubesim.sparse_matmul, (a, cubesim.sparse_compress(expand(places).astype(np.int8))), kernel, exact=True)
