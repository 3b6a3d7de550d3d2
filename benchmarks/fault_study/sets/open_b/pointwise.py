"""Gates, rotations, activations and fused kernels."""

import math

import ml_dtypes
import numpy as np
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, garbage, recipe, spans
from benchmarks.fault_study.sets.open_b.tiles import gemm, silu, tanh_gelu, tiles, to_int8
from cubesim import vector


@recipe("swiglu, rotary")
def swiglu(data: Data) -> Job:
    n = 344
    x = data.floats(50, 2 * n, scale=2)

    def kernel(run: Run) -> np.ndarray:
        gate, up = np.split(run.wide(x), 2, -1)
        if run.fault == "halves_swapped":
            gate, up = up, gate
        if run.fault == "clamp_left_on":
            gate, up = np.minimum(gate, 7), np.clip(up, -7, 7)
        out = np.zeros((50, n), run.working)
        for block in spans(n // 16 * 16 if run.fault == "remainder_skipped" else n, run.tile_n):
            out[:, block] = silu(gate[:, block]) * up[:, block]
        return run.store(out, data.dtype)

    return Job(vector.swiglu, (x,), kernel, lambda x: functional.silu(x[:, :n]) * x[:, n:])


def rotate(x: np.ndarray, interleaved: bool) -> np.ndarray:
    if interleaved:
        return np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    first, second = np.split(x, 2, -1)
    return np.concatenate([-second, first], -1)


@recipe("swiglu, rotary")
def rotary(data: Data) -> Job:
    x = data.floats(2, 40, 4, 64)
    angles = (np.arange(40) + np.array([[0], [23]]))[..., None, None] * np.tile(1e4 ** (-np.arange(32) / 32), 2)
    cos, sin = np.cos(angles).astype(data.dtype), np.sin(angles).astype(data.dtype)

    def kernel(run: Run) -> np.ndarray:
        batch = slice(0, 1) if run.fault == "first_batchs_positions" else slice(None)
        rows = run.wide(x)
        out = rows * run.wide(cos[batch]) + rotate(rows, run.fault == "pairs_interleaved") * run.wide(sin[batch])
        if run.fault == "second_half_not_stored":
            out[..., 32:] = rows[..., 32:]
        return run.store(out, data.dtype)

    return Job(vector.rotary, (x, cos, sin), kernel)


@recipe("swiglu, rotary")
def interleaved_rotary(data: Data) -> Job:
    x = data.floats(60, 4, 64)
    angles = np.arange(500, 560)[:, None, None] * (1e4 ** (-np.arange(32) / 32)).repeat(2)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def kernel(run: Run) -> np.ndarray:
        rows, c, s = run.wide(x), run.wide(cos), run.wide(sin)
        if run.fault == "tables_in_bf16":
            c, s = run.rounded(c, ml_dtypes.bfloat16), run.rounded(s, ml_dtypes.bfloat16)
        out = rows * c + rotate(rows, True) * s
        if run.fault == "updated_in_place":
            out[..., 1::2] = (rows * c + rotate(out, True) * s)[..., 1::2]
        return run.store(out, data.dtype)

    return Job(vector.rotary, (x, cos, sin), kernel, options={"mode": "interleave", "out_dtype": data.dtype})


@recipe("elementwise")
def gelu(data: Data) -> Job:
    x = data.floats(30, 500, scale=2)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x)
        if run.fault == "tanh_unclamped":
            e = np.exp(1.5957691216057308 * (values + 0.044715 * values**3))
            return run.store(values / 2 * (1 + (e - 1) / (e + 1)), data.dtype)
        return run.store(tanh_gelu(values), data.dtype)

    return Job(vector.gelu, (x,), kernel, lambda x: functional.gelu(x, approximate="tanh"))


@recipe("elementwise")
def erf_gelu(data: Data) -> Job:
    x = data.floats(24, 400)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x)
        if run.fault == "approximation_forced":
            return run.store(tanh_gelu(values), data.dtype)
        return run.store(values / 2 * (1 + run.wide(np.vectorize(math.erf)(values * 0.5**0.5))), data.dtype)

    return Job(vector.gelu, (x,), kernel, functional.gelu, {"approximate": "none"})


@recipe("elementwise")
def add(data: Data) -> Job:
    x, y = data.floats(75, 208), data.floats(208)

    def kernel(run: Run) -> np.ndarray:
        out = garbage(*x.shape).astype(run.working)
        for rows, columns in tiles(run, *x.shape):
            if run.fault == "vector_tail_unwritten":
                columns = slice(columns.start, columns.stop // 32 * 32)
            other = y[: columns.stop - columns.start] if run.fault == "broadcast_offset_lost" else y[columns]
            out[rows, columns] = run.wide(x[rows, columns]) + run.wide(other)
        return run.store(out, data.dtype)

    return Job(vector.add, (x, y), kernel, lambda x, y: x + y, exact=True)


@cubesim.operator
def matmul_then_gelu(a: np.ndarray, b: np.ndarray, *, chip: str = "910b") -> np.ndarray:
    return vector.gelu(cubesim.mmad(a, b, chip=chip), chip=chip, out_dtype=a.dtype)


@recipe("fused", NARROW)
def matmul_gelu(data: Data) -> Job:
    m, k, n = 80, 256, 168
    a, b = data.floats(m, k), data.floats(k, n, scale=0.08)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((m, n), run.working)
        for rows, columns in tiles(run, m, n):
            acc = gemm(run, a[rows], b[:, columns])
            if run.fault == "epilogue_pitch":
                acc = np.pad(acc, ((0, 0), (0, run.tile_n - acc.shape[1]))).ravel()[: acc.size].reshape(acc.shape)
            out[rows, columns] = silu(acc) if run.fault == "activation_hard_coded" else tanh_gelu(acc)
        return run.store(out, data.dtype)

    return Job(matmul_then_gelu, (a, b), kernel, lambda a, b: functional.gelu(a @ b, approximate="tanh"))


@cubesim.operator
def swiglu_then_quantise(x: np.ndarray, smooth: np.ndarray, *, chip: str = "910b") -> tuple:
    gated = vector.swiglu(x, chip=chip, out_dtype="float32")
    return cubesim.dynamic_quant(vector.mul(gated, smooth, chip=chip), chip=chip)


@recipe("fused", NARROW)
def swiglu_quant(data: Data) -> Job:
    x, smooth = data.floats(72, 384), data.scales(192) * 100

    def kernel(run: Run) -> tuple:
        gate, up = np.split(run.wide(x), 2, -1)
        if run.fault == "next_load_starts_early":
            up[48:56] = up[56:64]
        if run.fault == "row_offset_wraps":
            gate[64:], up[64:] = gate[:8], up[:8]
        gated = silu(gate) * up
        values = gated * run.wide(smooth)
        scale = np.abs(gated if run.fault == "maximum_before_smoothing" else values).max(-1) / 127
        return to_int8(run, values / scale[:, None]), scale

    return Job(swiglu_then_quantise, (x, smooth), kernel)


@cubesim.operator
def norm_then_matmul(x: np.ndarray, gamma: np.ndarray, w: np.ndarray, *, chip: str = "910b") -> np.ndarray:
    return cubesim.matmul(vector.rms_norm(x, gamma, chip=chip), w, chip=chip)


@recipe("fused", NARROW)
def norm_matmul(data: Data) -> Job:
    x, gamma, w = data.floats(48, 384), data.floats(384), data.floats(384, 128, scale=0.05)

    def kernel(run: Run) -> np.ndarray:
        rows = run.wide(x)
        if run.fault == "norm_of_each_shard":
            squares = (rows * rows).reshape(48, 2, -1).mean(-1).repeat(192, -1)
        else:
            squares = run.sum(rows * rows) / 384
        normed = run.rounded(rows / np.sqrt(squares + 1e-6) * run.wide(gamma), data.dtype)
        return run.store(gemm(run, normed, w), data.dtype)

    return Job(norm_then_matmul, (x, gamma, w), kernel, lambda x, g, w: functional.rms_norm(x, (384,), g, 1e-6) @ w)
