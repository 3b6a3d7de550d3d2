"""Quantised, microscaled and sparse matmuls, casts and quantisers."""

import ml_dtypes
import numpy as np
import torch

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, cut, garbage, recipe, spans

from .common import codes, cube, misread, padded, strided, tiles

E4M3 = ml_dtypes.float8_e4m3fn


@recipe("quantised", NARROW)
def w8a8(data: Data) -> Job:
    a, b, bias = data.integers(100, 320), data.integers(320, 168), data.floats(168, dtype=np.float32)
    a_scale, b_scale = data.scales(100), data.scales(168)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((100, 168), run.working)
        shift = run.wide(misread(bias, ml_dtypes.bfloat16) if run.fault == "bias_as_bf16" else bias)
        for m, n in tiles(run, 100, 168):
            acc, columns = cube(run, a[m], b[:, n]), run.wide(b_scale[n])
            if run.fault == "accumulator_to_half":
                acc = run.rounded(acc, np.float16)
            if run.fault == "channel_scale_offset":
                columns = run.wide(b_scale[: n.stop - n.start])
            scaled = acc * columns
            if run.fault == "multiply_before_cast_ends" and m.start and not n.start:
                scaled[-1, 64:] = 0
            if run.fault == "bias_before_token_scale":
                out[m, n] = (scaled + shift[n]) * a_scale[m, None]
            else:
                out[m, n] = scaled * run.wide(a_scale[m, None]) + shift[n]
        if run.fault == "n_tail_overruns":
            out[65:, :24] = 0
        return run.store(out, data.dtype)

    options = {"a_scale": a_scale, "b_scale": b_scale, "out_dtype": data.dtype}
    return Job(cubesim.quant_matmul, (a, b, bias), kernel, options=options)


@recipe("quantised", NARROW)
def w4a16(data: Data) -> Job:
    x, w = data.floats(40, 448), data.integers(448, 96, bits=4)
    scale, offset = data.scales(4, 96, dtype=data.dtype), data.integers(4, 96, bits=3).astype(data.dtype)

    def kernel(run: Run) -> np.ndarray:
        values, group = run.wide(w), np.arange(448) // 128
        if run.fault == "nibbles_swapped":
            values = values[:, np.arange(96) ^ 1]
        if run.fault == "short_group_clamped":
            group = np.minimum(group, 2)
        shift = run.wide(offset)[group] * (-1 if run.fault == "offset_sign" else 1)
        weights = run.rounded((values + shift) * run.wide(scale)[group], data.dtype)
        return run.store(cube(run, x, weights), data.dtype)

    options = {"b_scale": scale, "b_offset": offset, "group_size": 128}
    return Job(cubesim.quant_matmul, (x, w.astype(ml_dtypes.int4)), kernel, options=options)


@recipe("quantised", NARROW, ("950",))
def block_fp8(data: Data) -> Job:
    a, b = data.floats(70, 384, scale=4, dtype=E4M3), data.floats(384, 256, scale=4, dtype=E4M3)
    a_scale, b_scale = data.scales(70, 3), data.scales(3, 2)

    def kernel(run: Run) -> np.ndarray:
        out, rows, columns = np.zeros((70, 256), run.working), run.wide(a_scale), run.wide(b_scale).repeat(128, 1)
        if run.fault == "scales_wrong_major":
            rows = rows.reshape(3, 70).T
        if run.fault == "scales_in_bf16":
            rows, columns = run.rounded(rows, ml_dtypes.bfloat16), run.rounded(columns, ml_dtypes.bfloat16)
        for group, k in enumerate(spans(384, 128)):
            out += cube(run, a[:, k], b[k]) * (rows[:, group, None] * columns[group])
        if run.fault == "second_core_tail_offset":
            out[67:] = out[64:67]
        return run.store(out, data.dtype)

    options = {"a_scale": a_scale, "b_scale": b_scale, "group_size": 128, "out_dtype": data.dtype}
    return Job(cubesim.quant_matmul, (a, b), kernel, options=options)


@recipe("mx, sparse", chips=("950",))
def mx_batches(data: Data) -> Job:
    a = cubesim.mx_quantize(data.floats(2, 40, 224), "e4m3")
    b = cubesim.mx_quantize(data.floats(2, 224, 72), "e4m3", axis=-2)

    def kernel(run: Run) -> np.ndarray:
        left, right = (run.wide(x.block_scales().view(np.uint8)) - 127 for x in (a, b))
        if run.fault == "scale_batch_padding":
            left = np.stack([left[0], np.roll(left[1], -8, 0)])
        if run.fault == "odd_pair_stride":
            left = strided(padded(left, 2, -127), 7)[..., :7]
        if run.fault == "scale_pairs_unswizzled":
            right = np.pad(right, ((0, 0), (0, 1), (0, 0)), "edge").reshape(2, 4, 2, 72).swapaxes(2, 3)
            right = right.reshape(2, 8, 72)[:, :7]
        x, w = run.wide(a.elements) * 2 ** left.repeat(32, 2), run.wide(b.elements) * 2 ** right.repeat(32, 1)
        return run.store(cube(run, x, w), data.dtype)

    return Job(cubesim.mx_matmul, (a, b), kernel, options={"out_dtype": data.dtype})


@recipe("mx, sparse", ("fp16",), ("910b",))
def sparse_product(data: Data) -> Job:
    a, weights = data.integers(50, 192), cubesim.sparse_compress(data.integers(80, 192), prune=True)

    def kernel(run: Run) -> np.ndarray:
        index = ((weights.index[..., None] >> np.arange(0, 8, 2)) & 3).reshape(80, 96)
        if run.fault == "index_not_advanced":
            index = np.tile(index[:, :64], 2)[:, :96]
        slot = np.arange(96)
        position = slot // 2 * 4 + index + (0 if run.fault == "second_index_base" else slot % 2)
        return np.einsum("mnk,nk->mn", a.astype(np.int32)[:, position], weights.values.astype(np.int32))

    return Job(cubesim.sparse_matmul, (a, weights), kernel, exact=True)


@recipe("mx, sparse", NARROW, ("950",))
def mx_quantiser(data: Data) -> Job:
    x = data.floats(48, 256)

    def kernel(run: Run) -> tuple:
        blocks = x.astype(np.float32).reshape(48, 8, 32)
        exponent = np.frexp(np.abs(blocks).max(-1))[1] - 9
        values = np.ldexp(blocks, -exponent[..., None]).reshape(48, 256)
        if run.fault != "no_clamp":
            values = np.clip(values, -448, 448)
        if run.fault == "scale_buffer_short":
            exponent[-2:] = exponent[:2]
        return values.astype(E4M3), (exponent + 127).astype(np.uint8)

    def wrap(output: tuple) -> cubesim.MXArray:
        return cubesim.MXArray.from_block_scales(*output, axis=1)

    return Job(cubesim.mx_quantize, (x, "e4m3"), kernel, exact=True, wrap=wrap)


@recipe("casts, quantisers", NARROW)
def token_quantiser(data: Data) -> Job:
    x = data.floats(60, 328)

    def kernel(run: Run) -> tuple:
        values = run.wide(x)
        seen = strided(values, 328, 512) if run.fault == "max_sees_next_row" else values
        scale = (seen if run.fault == "max_without_abs" else np.abs(seen)).max(-1) / 127
        used = scale.copy()
        if run.fault == "scalar_read_early":
            used[16::16] = scale[:-16:16]
        scaled = values / used[:, None]
        if run.fault == "cast_truncates":
            scaled = np.trunc(run.rounded(scaled, data.dtype))
        if run.fault == "scales_share_cache_line":
            scale[[16, 17, 18, 19, 32, 33, 34, 35]] = 0
        return codes(run, scaled), scale

    return Job(cubesim.dynamic_quant, (x,), kernel)


@recipe("casts, quantisers")
def static_quantiser(data: Data) -> Job:
    x, scale, offset = data.floats(50, 200), data.scales(200) * 2, data.integers(200, bits=4).astype(np.float32)

    def kernel(run: Run) -> np.ndarray:
        column = np.arange(200) % 128 if run.fault == "parameters_not_advanced" else np.arange(200)
        scaled = run.wide(x) / run.wide(scale[column]) + run.wide(offset[column])
        if run.fault == "wraps":
            return np.rint(scaled).astype(np.int32).astype(np.int8)
        if run.fault == "half_added_then_truncated":
            scaled = np.trunc(scaled + 0.5)
        return np.clip(np.rint(scaled), -128, 127).astype(np.int8)

    return Job(cubesim.quantize, (x, scale, offset), kernel, exact=True)


@recipe("casts, quantisers", NARROW)
def narrowing_cast(data: Data) -> Job:
    x = data.floats(70, 301, dtype=np.float32)

    def kernel(run: Run) -> np.ndarray:
        values = x.copy()
        if run.fault == "round_mode_truncates":
            values = cut(values, ml_dtypes.finfo(data.dtype).nmant)
        if run.fault == "repeat_count_wraps":
            values.ravel()[73 * 64 : 329 * 64] = garbage(256 * 64)
        return values.astype(data.dtype)

    def native(x: torch.Tensor, _: object) -> torch.Tensor:
        return x.half() if data.dtype == np.float16 else x.bfloat16()

    return Job(cubesim.cast, (x, data.dtype), kernel, native, exact=True)
