"""Activations, rotary embeddings, casts and quantisers."""

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, cut, garbage, recipe, spans
from benchmarks.fault_study.sets.open_d.common import gelu_argument, sigmoid, strided
from cubesim import vector


@recipe("swiglu, rotary")
def gated_silu(data: Data) -> Job:
    x = data.floats(125, 600, scale=2)

    def kernel(run: Run) -> np.ndarray:
        gate, up = np.split(run.wide(x), 2, 1)
        if run.fault == "offset_wraps_at_16_bits":
            starts = (np.arange(125) * 600).astype(np.uint16)
            gate, up = np.split(np.take(run.wide(x), starts[:, None] + np.arange(600)), 2, 1)
        if run.fault == "halves_swapped":
            gate, up = up, gate
        if run.fault == "second_half_offset_aligned":
            up = np.roll(run.wide(x), -304)[:, :300]
        if run.fault == "another_models_defaults":
            return run.store(gate * sigmoid(1.702 * gate) * (up + 1), data.dtype)
        if run.fault == "clamp_left_on":
            gate, up = np.minimum(gate, 7), np.clip(up, -7, 7)
        return run.store(gate * sigmoid(gate) * up, data.dtype)

    return Job(vector.swiglu, (x,), kernel, lambda x: functional.silu(x[:, :300]) * x[:, 300:])


def rope(data: Data, mode: str) -> Job:
    x, positions = data.floats(2, 35, 3, 64), np.arange(35) + np.array([[0], [410]])
    angles = positions[..., None, None] * 10000.0 ** (-np.arange(32) / 32)
    angles = np.tile(angles, 2) if mode == "half" else angles.repeat(2, -1)
    cos, sin = np.cos(angles).astype(data.dtype), np.sin(angles).astype(data.dtype)

    def kernel(run: Run) -> np.ndarray:
        values, c, s = run.wide(x), run.wide(cos), run.wide(sin)
        first, second = np.s_[..., :32], np.s_[..., 32:]
        if mode == "interleave" or run.fault == "pairs_interleaved":
            first, second = np.s_[..., ::2], np.s_[..., 1::2]
        if run.fault == "tables_lack_batch_offset":
            c, s = c[:1], s[:1]
        if run.fault == "tables_cast_to_bf16":
            c, s = run.rounded(c, ml_dtypes.bfloat16), run.rounded(s, ml_dtypes.bfloat16)
        out = values.copy()
        out[first] = values[first] * c[first] - values[second] * s[first]
        partner = out[first] if run.fault == "in_place_reads_rotated_partner" else values[first]
        if run.fault != "second_half_not_stored":
            out[second] = values[second] * c[second] + partner * s[second]
        return run.store(out, data.dtype)

    return Job(vector.rotary, (x, cos, sin), kernel, options={"mode": mode})


@recipe("swiglu, rotary")
def neox_rope(data: Data) -> Job:
    return rope(data, "half")


@recipe("swiglu, rotary")
def interleaved_rope(data: Data) -> Job:
    return rope(data, "interleave")


@recipe("elementwise")
def exact_gelu(data: Data) -> Job:
    x = data.floats(37, 250, scale=2)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x)
        out = 0.5 * values * torch.erfc(torch.tensor(-values * 0.5**0.5)).numpy()
        if run.fault == "tanh_form_for_erf":
            out = values * sigmoid(2 * gelu_argument(values))
        if run.fault == "tail_below_32_bytes_dropped":
            out.reshape(-1)[-(x.size % (32 // x.itemsize)) :] = 0
        return run.store(out, data.dtype)

    return Job(vector.gelu, (x,), kernel, functional.gelu, {"approximate": "none"})


@recipe("elementwise")
def exp_tanh(data: Data) -> Job:
    x = data.floats(9000, scale=4)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x)
        e = np.expm1(2 * (values if run.fault == "argument_not_clipped" else np.clip(values, -20, 20)))
        return run.store(e / (e + 2), data.dtype)

    return Job(vector.tanh, (x,), kernel, torch.tanh)


@recipe("elementwise")
def streaming_silu(data: Data) -> Job:
    x = data.floats(20, 700, scale=2)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x).reshape(-1)
        if run.fault == "copy_in_not_awaited":
            values[5120 + 384 : 5120 + 512] = values[4096 + 384 : 4096 + 512]
        gate = sigmoid(values)
        if run.fault == "approximate_reciprocal":
            gate = cut(gate, 8, nearest=True)
        return run.store((values * gate).reshape(x.shape), data.dtype)

    return Job(vector.silu, (x,), kernel, functional.silu)


@recipe("elementwise")
def broadcast_add(data: Data) -> Job:
    x, y = data.floats(90, 100), data.floats(100)

    def kernel(run: Run) -> np.ndarray:
        addend = np.tile(run.wide(y), (90, 1))
        if run.fault == "broadcast_rows_not_aligned":
            addend = strided(np.pad(addend, [(0, 0), (0, 4)]), 100)[:, :100]
        return run.store(run.wide(x) + addend, data.dtype)

    return Job(vector.add, (x, y), kernel, torch.add)


def to_codes(run: Run, x: np.ndarray, low: int = -128, high: int = 127, dtype: type = np.int8) -> np.ndarray:
    if run.working is np.float64:
        return x
    whole = np.trunc(x) if run.fault == "codes_truncated" else np.rint(x)
    if run.fault == "codes_wrap":
        return whole.astype(np.int32).astype(dtype)
    return np.clip(whole, low, high).astype(dtype)


@recipe("casts, quantisers", NARROW)
def per_token_int8(data: Data) -> Job:
    x = data.floats(50, 420)

    def kernel(run: Run) -> tuple[np.ndarray, np.ndarray]:
        values = run.wide(x)
        magnitudes = values if run.fault == "max_without_abs" else np.abs(values)
        scale = np.max([magnitudes[:, block].max(1) for block in run.blocks(420)], 0) / 127
        applied = scale[np.arange(50) % 32] if run.fault == "scale_lacks_row_offset" else scale
        return to_codes(run, values / applied[:, None]), scale

    return Job(cubesim.dynamic_quant, (x,), kernel)


@recipe("casts, quantisers")
def static_uint8(data: Data) -> Job:
    x, scale = data.floats(60, 160), (2.0 ** data.random.integers(-6, -3, 160)).astype(np.float32)
    offset = data.random.integers(90, 160, 160).astype(np.float32)

    def kernel(run: Run) -> np.ndarray:
        scaled = run.wide(x) / scale + offset
        if run.fault == "negatives_lose_their_sign":
            scaled = np.abs(scaled)
        if run.fault == "rounded_through_half":
            scaled = run.rounded(scaled, np.float16)
        return to_codes(run, scaled, 0, 255, np.uint8)

    return Job(cubesim.quantize, (x, scale, offset), kernel, options={"dtype": "uint8"}, exact=True)


@recipe("casts, quantisers", ("fp32",))
def narrow_to_bf16(data: Data) -> Job:
    x = data.floats(70, 130)

    def kernel(run: Run) -> np.ndarray:
        return run.store(cut(x, 7) if run.fault == "low_half_dropped" else run.wide(x), ml_dtypes.bfloat16)

    return Job(cubesim.cast, (x, "bf16"), kernel, lambda x, _: x.bfloat16(), exact=True)


@recipe("casts, quantisers", chips=("950",))
def saturating_e4m3(data: Data) -> Job:
    x = data.floats(64, 144, scale=150)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x) if run.fault == "overflow_not_clamped" else np.clip(run.wide(x), -448, 448)
        if run.fault == "mantissa_truncated":
            values = cut(values, 3)
        if run.fault == "ties_round_away":
            values = np.where(np.abs(values) < 2**-6, values, cut(values, 3, nearest=True))
        return run.store(values, ml_dtypes.float8_e4m3fn)

    return Job(cubesim.cast, (x, "e4m3"), kernel, options={"saturate": True}, exact=True)


@recipe("casts, quantisers", NARROW, ("950",))
def mxfp4_quantiser(data: Data) -> Job:
    x = data.floats(48, 256)

    def kernel(run: Run) -> tuple[np.ndarray, np.ndarray]:
        blocks = run.wide(x).reshape(48, 8, 32)
        largest = np.abs(blocks).max(-1)
        exponent = np.frexp(largest)[1] - 3
        if run.fault == "exponent_of_max_over_six":
            exponent = np.frexp(largest / 6)[1] - 1
        scaled = np.clip(np.ldexp(blocks, -exponent[..., None]), -6, 6)
        if run.fault == "midpoints_round_away":
            scaled = scaled * (1 + 2**-20)
        scales = (exponent + 127).astype(np.uint8)
        if run.fault == "scale_tail_not_copied":
            scales[spans(48, 32)[-1]] = (garbage(16, 8) > 0) + np.uint8(125)
        return scaled.reshape(x.shape).astype(ml_dtypes.float4_e2m1fn), scales

    def wrap(output: tuple[np.ndarray, np.ndarray]) -> cubesim.MXArray:
        return cubesim.MXArray.from_block_scales(*output, axis=1)

    return Job(cubesim.mx_quantize, (x, "e2m1"), kernel, exact=True, wrap=wrap)
