"""Gates, rotations, elementwise kernels and fusions."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, garbage, recipe
from cubesim import vector

from .common import cube, gelu, padded, rstd, silu, strided


@recipe("swiglu, rotary")
def swiglu(data: Data) -> Job:
    x = data.floats(60, 400, scale=3)

    def kernel(run: Run) -> np.ndarray:
        gate, up = np.split(run.wide(x), 2, -1)
        if run.fault == "halves_swapped":
            gate, up = up, gate
        if run.fault == "limit_applied":
            gate, up = np.minimum(gate, 10), np.clip(up, -10, 10)
        out = silu(gate) * up
        if run.fault == "store_unmasked":
            out[20::20, :56] = 0
        return run.store(out, data.dtype)

    return Job(vector.swiglu, (x,), kernel, lambda x: functional.silu(x[:, :200]) * x[:, 200:])


def angles(data: Data, mode: str) -> tuple[np.ndarray, np.ndarray]:
    """cos and sin of [batch, sequence, 1, size], for two sequences at different positions."""
    angle = (np.arange(30) + np.array([[0], [117]]))[..., None, None] * 1e4 ** (-np.arange(32) / 32)
    angle = np.tile(angle, 2) if mode == "half" else angle.repeat(2, -1)
    return np.cos(angle).astype(data.dtype), np.sin(angle).astype(data.dtype)


@recipe("swiglu, rotary")
def half_rotary(data: Data) -> Job:
    x, (cos, sin) = data.floats(2, 30, 4, 64), angles(data, "half")

    def kernel(run: Run) -> np.ndarray:
        values, c, s = run.wide(x), run.wide(cos), run.wide(sin)
        if run.fault == "first_batchs_table":
            c, s = c[:1], s[:1]
        out = values * c + np.concatenate([-values[..., 32:], values[..., :32]], -1) * s
        if run.fault == "updated_in_place":
            out[..., 32:] = values[..., 32:] * c[..., 32:] + out[..., :32] * s[..., 32:]
        if run.fault == "kv_head_count":
            out[:, :, 2:] = values[:, :, 2:]
        return run.store(out, data.dtype)

    return Job(vector.rotary, (x, cos, sin), kernel)


@recipe("swiglu, rotary")
def interleaved_rotary(data: Data) -> Job:
    x, (cos, sin) = data.floats(2, 30, 4, 64), angles(data, "interleave")

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x)
        turned = np.stack([-values[..., 1::2], values[..., ::2]], -1).reshape(x.shape)
        if run.fault == "half_mode_used":
            turned = np.concatenate([-values[..., 32:], values[..., :32]], -1)
        out = values * run.wide(cos) + turned * run.wide(sin)
        if run.fault == "cached_rotary_size":
            out[..., 48:] = values[..., 48:]
        return run.store(out, data.dtype)

    return Job(vector.rotary, (x, cos, sin, "interleave"), kernel)


@recipe("elementwise")
def tanh_gelu(data: Data) -> Job:
    x = data.floats(50, 333, scale=2)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x)
        out = gelu(values)
        if run.fault == "quick_gelu":
            out = values / (1 + np.exp(-1.702 * values))
        if run.fault == "tanh_overflows":
            e = np.exp(1.5957691 * (values + 0.044715 * values**3))
            out = 0.5 * values * (1 + (e - 1) / (e + 1))
        return run.store(out, data.dtype)

    return Job(vector.gelu, (x,), kernel, lambda x: functional.gelu(x, approximate="tanh"))


@recipe("elementwise")
def broadcast_add(data: Data) -> Job:
    x, y = data.floats(300, 27), data.floats(300, 1)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x)
        out = values + run.wide(y)
        if run.fault == "repeat_limit":
            out[44:] = values[44:]
        if run.fault == "tail_uncopied":
            out.ravel()[-4:] = garbage(4)
        if run.fault == "copy_out_races":
            out[128:132] = values[256:260]
        return run.store(out, data.dtype)

    return Job(vector.add, (x, y), kernel, torch.add)


@recipe("elementwise")
def sigmoid(data: Data) -> Job:
    x = data.floats(40, 250, scale=3)

    def kernel(run: Run) -> np.ndarray:
        e = np.exp(-run.wide(x))
        if run.fault == "exp_in_half":
            e = run.rounded(e, np.float16)
        out = 1 / (1 + e)
        if run.fault == "reciprocal_estimate":
            fraction, exponent = np.frexp(out)
            out = np.ldexp(np.rint(fraction * 512) / 512, exponent)
        return run.store(out, data.dtype)

    return Job(vector.sigmoid, (x,), kernel, torch.sigmoid)


@cubesim.operator
def matmul_gelu(a: Any, b: Any, *, chip: str = "910b") -> Any:
    return vector.gelu(cubesim.mmad(a, b, chip=chip), chip=chip, out_dtype=a.dtype)


@recipe("fused", NARROW)
def gelu_epilogue(data: Data) -> Job:
    a, b = data.floats(80, 200), data.floats(200, 150, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        acc = cube(run, a, b)
        if run.fault == "epilogue_tail_stride":
            acc[:, 128:] = strided(padded(acc[:, 128:], 8), 32)[:, :22]
        if run.fault == "vector_starts_early":
            acc[64:, :128] = acc[:16, :128]
        if run.fault == "activation_per_split":
            return run.store(gelu(cube(run, a[:, :128], b[:128])) + gelu(cube(run, a[:, 128:], b[128:])), data.dtype)
        return run.store(np.maximum(acc, 0) if run.fault == "activation_enum" else gelu(acc), data.dtype)

    return Job(matmul_gelu, (a, b), kernel)


@cubesim.operator
def norm_gate(x: Any, gamma: Any, w: Any, *, chip: str = "910b") -> Any:
    product = cubesim.mmad(vector.rms_norm(x, gamma, chip=chip), w, chip=chip)
    return vector.swiglu(product, chip=chip, out_dtype=x.dtype)


@recipe("fused", NARROW)
def gated_projection(data: Data) -> Job:
    x, gamma, w = data.floats(48, 272), data.floats(272), data.floats(272, 192, scale=0.05)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x)
        factor = rstd(run, values[:, :256] if run.fault == "norm_misses_tail" else values)
        if run.fault == "rstd_read_early":
            factor[16::16] = factor[15:-1:16]
        acc = cube(run, run.rounded(values * factor * run.wide(gamma), data.dtype), w)
        gate, up = (acc[:, ::2], acc[:, 1::2]) if run.fault == "gate_interleaved" else np.split(acc, 2, -1)
        return run.store(silu(gate) * up, data.dtype)

    return Job(norm_gate, (x, gamma, w), kernel)
