"""Kernels that join several operators."""

from typing import Any

import ml_dtypes
import numpy as np
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, recipe, spans
from benchmarks.fault_study.sets.open_d.common import dot, gelu_argument, sigmoid, size, strided, tiles
from cubesim import vector


@cubesim.operator
def linear_gelu(x: Any, w: Any, bias: Any, *, chip: str = "910b") -> Any:
    shifted = vector.add(cubesim.mmad(x, w, chip=chip), bias, chip=chip)
    return vector.gelu(shifted, chip=chip, out_dtype=x.dtype)


@recipe("fused", NARROW)
def gelu_epilogue(data: Data) -> Job:
    x, w, bias = data.floats(90, 200), data.floats(200, 164, scale=0.05), data.floats(164)

    def kernel(run: Run) -> np.ndarray:
        out = run.wide(np.zeros((90, 164)))
        for rows, columns in tiles(run, 90, 164):
            acc, shift = dot(run, x[rows], w[:, columns]), run.wide(bias[columns])
            if run.fault == "unaligned_tile_layout" and size(columns) % 16:
                acc = strided(np.pad(acc, [(0, 0), (0, 4)]), size(columns))[:, : size(columns)]
            if run.fault == "bias_after_activation":
                out[rows, columns] = acc * sigmoid(2 * gelu_argument(acc)) + shift
            else:
                out[rows, columns] = (acc + shift) * sigmoid(2 * gelu_argument(acc + shift))
        return run.store(out, data.dtype)

    def stock(x: Any, w: Any, bias: Any) -> Any:
        return functional.gelu(x.float() @ w.float() + bias, approximate="tanh").to(x.dtype)

    return Job(linear_gelu, (x, w, bias), kernel, stock)


@cubesim.operator
def weighted_expert(x: Any, up: Any, down: Any, bias: Any, routing: Any, *, chip: str = "910b") -> Any:
    hidden = vector.swiglu(cubesim.mmad(x, up, chip=chip), chip=chip, out_dtype=x.dtype)
    result = vector.add(cubesim.mmad(hidden, down, chip=chip), bias, chip=chip)
    return vector.mul(result, routing, chip=chip, out_dtype=x.dtype)


@recipe("fused", NARROW)
def expert_ffn(data: Data) -> Job:
    x, up, down = data.floats(70, 128), data.floats(128, 320, scale=0.05), data.floats(160, 128, scale=0.05)
    bias, routing = data.floats(128, scale=0.2), data.random.uniform(0.05, 0.9, (70, 1)).astype(np.float32)

    def kernel(run: Run) -> np.ndarray:
        out, weight = run.wide(np.zeros((70, 128))), run.wide(routing)
        if run.fault == "routing_factor_missing":
            weight /= 2.5
        for rows in spans(70, run.tile_m):
            gate, linear = np.split(dot(run, x[rows], up), 2, 1)
            hidden = run.rounded(gate * sigmoid(gate) * linear, data.dtype)
            if run.fault == "second_product_starts_early" and rows.start == 0:
                hidden[32:, 128:] = 0
            shift = run.wide(bias) * (1 if run.fault == "bias_not_weighted" else weight[rows])
            out[rows] = dot(run, hidden, down) * weight[rows] + shift
        return run.store(out, data.dtype)

    return Job(weighted_expert, (x, up, down, bias, routing), kernel)


@cubesim.operator
def normed_rotary(x: Any, gamma: Any, cos: Any, sin: Any, *, chip: str = "910b") -> Any:
    normed = vector.rms_norm(x, gamma, chip=chip, out_dtype="float32")
    return vector.rotary(normed, cos, sin, chip=chip, out_dtype=x.dtype)


@recipe("fused", NARROW)
def query_norm_rope(data: Data) -> Job:
    x, gamma = data.floats(33, 4, 128), data.floats(128)
    angles = np.tile(np.arange(100, 133)[:, None, None] * 10000.0 ** (-np.arange(64) / 64), 2)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def kernel(run: Run) -> np.ndarray:
        values, c, s = run.wide(x), run.wide(cos), run.wide(sin)
        normed = values / np.sqrt(run.sum(values * values) / 128 + 1e-6) * run.wide(gamma)
        if run.fault == "normed_values_through_bf16":
            normed = run.rounded(normed, ml_dtypes.bfloat16)
        if run.fault == "position_off_by_one":
            c, s = np.vstack([c[:1], c[:-1]]), np.vstack([s[:1], s[:-1]])
        return run.store(normed * c + np.concatenate([-normed[..., 64:], normed[..., :64]], -1) * s, data.dtype)

    return Job(normed_rotary, (x, gamma, cos, sin), kernel)
