"""Activations, rotary embeddings, casts and quantisers."""

import numpy as np
import torch
from ml_dtypes import bfloat16, float8_e4m3fn
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, cut, garbage, recipe
from benchmarks.fault_study.sets.held_out_a.common import codes, gelu, silu, strided
from cubesim import vector


@recipe("swiglu, rotary")
def gated(data: Data) -> Job:
    x = data.floats(50, 400, scale=2)

    def kernel(run: Run) -> np.ndarray:
        gate, up = run.wide(x[:, :200]), run.wide(x[:, 200:])
        if run.fault == "halves_swapped":
            gate, up = up, gate
        if run.fault == "half_offset_aligned":
            up = run.wide(strided(x, up.shape, 400, 208))
        if run.fault == "scratch_overlaps_gate":
            gate[1, :64] = silu(gate[0, :64])
        return run.store(silu(gate) * up, x.dtype)

    return Job(vector.swiglu, (x,), kernel, lambda x: functional.silu(x[:, :200]) * x[:, 200:])


def _rotary_job(data: Data, mode: str) -> Job:
    x = data.floats(2, 30, 4, 64)
    angles = (np.arange(30) + np.array([[100], [517]]))[..., None, None] * 1e4 ** -(np.arange(32) / 32)
    angles = np.tile(angles, 2) if mode == "half" else angles.repeat(2, -1)
    cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)

    def kernel(run: Run) -> np.ndarray:
        z, c, s = run.wide(x), run.wide(cos), run.wide(sin)
        if run.fault == "table_of_first_batch":
            c, s = c[:1], s[:1]
        if run.fault == "position_offset_ignored":
            local = angles - angles[:, :1]
            c, s = run.wide(np.cos(local)), run.wide(np.sin(local))
        if run.fault == "tables_narrowed":
            c, s = run.rounded(c, bfloat16), run.rounded(s, bfloat16)
        if run.fault == "table_pitch_of_wrong_size":
            c, s = (strided(each, (60, 64), 128).reshape(each.shape) for each in (c, s))
        turned = np.stack([-z[..., 1::2], z[..., ::2]], -1).reshape(z.shape)
        if mode == "half" or run.fault == "halves_for_pairs":
            turned = np.concatenate([-z[..., 32:], z[..., :32]], -1)
        out = z * c + turned * s
        if run.fault == "second_half_not_stored":
            out[..., 32:] = z[..., 32:]
        if run.fault == "in_place_reads_result":
            out[..., 32:] = z[..., 32:] * c[..., 32:] + out[..., :32] * s[..., 32:]
        return run.store(out, x.dtype)

    return Job(vector.rotary, (x, cos, sin, mode), kernel)


@recipe("swiglu, rotary")
def rope_halves(data: Data) -> Job:
    return _rotary_job(data, "half")


@recipe("swiglu, rotary")
def rope_pairs(data: Data) -> Job:
    return _rotary_job(data, "interleave")


@recipe("elementwise")
def tanh_gelu(data: Data) -> Job:
    x = data.floats(60, 250, scale=2)

    def kernel(run: Run) -> np.ndarray:
        z = run.wide(x)
        out = gelu(z)
        if run.fault == "sigmoid_approximation":
            out = z / (1 + np.exp(-1.702 * z))
        return run.store(out, x.dtype)

    return Job(vector.gelu, (x,), kernel, lambda x: functional.gelu(x, approximate="tanh"))


@recipe("elementwise", NARROW)
def exp_tanh(data: Data) -> Job:
    x = data.floats(9000, scale=6)

    def kernel(run: Run) -> np.ndarray:
        z = run.wide(x)
        if run.fault == "input_not_clipped":
            return run.store((np.exp(2 * z) - 1) / (np.exp(2 * z) + 1), x.dtype)
        return run.store(np.tanh(z), x.dtype)

    return Job(vector.tanh, (x,), kernel, torch.tanh)


@recipe("elementwise")
def broadcast_add(data: Data) -> Job:
    x, y = data.floats(67, 117), data.floats(117)

    def kernel(run: Run) -> np.ndarray:
        row = strided(y, x.shape, 128) if run.fault == "broadcast_pitch_aligned" else y
        out = run.wide(x) + run.wide(row)
        if run.fault == "unaligned_tail_unwritten":
            out.ravel()[out.size // 16 * 16 :] = 0
        if run.fault == "copy_out_not_awaited":
            out.ravel()[2048:2304] = run.wide(x).ravel()[2048:2304]
        return run.store(out, x.dtype)

    return Job(vector.add, (x, y), kernel, torch.add, exact=True)


@recipe("casts, quantisers", ("fp32",))
def to_bfloat16(data: Data) -> Job:
    x = data.floats(50, 200)

    def kernel(run: Run) -> np.ndarray:
        return run.store(cut(x, 7) if run.fault == "wrong_rounding_mode" else x, bfloat16)

    return Job(cubesim.cast, (x, "bf16"), kernel, lambda x, _: x.bfloat16(), exact=True)


@recipe("casts, quantisers", ("fp16", "fp32"), ("950",))
def to_e4m3(data: Data) -> Job:
    x = data.floats(50, 200, scale=40)

    def kernel(run: Run) -> np.ndarray:
        z = run.rounded(x, bfloat16) if run.fault == "through_bf16" else run.wide(x)
        return run.store(z if run.fault == "saturation_off" else np.clip(z, -448, 448), float8_e4m3fn)

    return Job(cubesim.cast, (x, "e4m3fn"), kernel, options={"saturate": True}, exact=True)


@recipe("casts, quantisers", NARROW)
def per_token(data: Data) -> Job:
    x = data.floats(60, 200)

    def kernel(run: Run) -> tuple[np.ndarray, np.ndarray]:
        z = run.wide(x)
        seen = strided(z, (60, 256), 200) if run.fault == "absmax_reads_next_row" else z
        scale = (seen if run.fault == "max_without_abs" else np.abs(seen)).max(-1) / 127
        if run.fault == "scale_in_input_type":
            scale = run.rounded(scale, x.dtype)
        scaled = z / scale[:, None]
        if run.fault == "codes_truncated":
            scaled = np.trunc(run.rounded(scaled, x.dtype))
        if run.fault == "scale_cache_line_race":
            scale[30:32] = garbage(2)
        return codes(run, scaled), scale

    return Job(cubesim.dynamic_quant, (x,), kernel)


@recipe("casts, quantisers")
def per_channel(data: Data) -> Job:
    x, scale = data.floats(48, 160), data.scales(160) * 3
    offset = data.integers(160, bits=5).astype(np.float32)

    def kernel(run: Run) -> np.ndarray:
        scaled = run.wide(x) / scale + (0 if run.fault == "offset_ignored" else offset)
        if run.fault == "codes_wrap":
            scaled = (np.rint(scaled) + 128) % 256 - 128
        return codes(run, scaled)

    return Job(cubesim.quantize, (x, scale, offset), kernel)


@recipe("casts, quantisers", NARROW, ("950",))
def to_mxfp8(data: Data) -> Job:
    x = data.floats(40, 256)

    def kernel(run: Run) -> tuple[np.ndarray, np.ndarray]:
        z = run.wide(x).reshape(40, 8, 32)
        largest = np.abs(z).max(-1)
        exponent = np.frexp(largest)[1] - 9
        if run.fault == "other_scale_rule":
            exponent = np.ceil(np.log2(largest / 448)).astype(int)
        scaled = np.ldexp(z, -exponent[..., None]).reshape(x.shape)
        if run.fault != "saturation_off":
            scaled = np.clip(scaled, -448, 448)
        return scaled.astype(float8_e4m3fn), (exponent + 127).astype(np.uint8)

    def wrap(output: tuple[np.ndarray, np.ndarray]) -> cubesim.MXArray:
        return cubesim.MXArray.from_block_scales(*output, axis=1)

    return Job(cubesim.mx_quantize, (x, "e4m3"), kernel, exact=True, wrap=wrap)
