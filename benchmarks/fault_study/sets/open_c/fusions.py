"""Kernels that chain several operators."""

from typing import Any

import ml_dtypes
import numpy as np

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, recipe, spans
from benchmarks.fault_study.sets.open_c.common import (
    codes,
    dot,
    empty,
    gelu,
    read,
    rotary_tables,
    silu,
    size,
    tiles,
    turned,
)
from cubesim import vector


@cubesim.operator
def _matmul_gelu(a: Any, b: Any, bias: Any, *, chip: str = "910b") -> Any:
    return vector.gelu(cubesim.mmad(a, b, bias, chip=chip), chip=chip, out_dtype=a.dtype)


@cubesim.operator
def _gated_quantiser(x: Any, w: Any, *, chip: str = "910b") -> Any:
    gated = vector.swiglu(cubesim.mmad(x, w, chip=chip), chip=chip, out_dtype=x.dtype)
    return cubesim.dynamic_quant(gated, chip=chip)


@cubesim.operator
def _normed_rotary(x: Any, gamma: Any, cos: Any, sin: Any, *, chip: str = "910b") -> Any:
    normed = vector.rms_norm(x, gamma, chip=chip, out_dtype="float32")
    return vector.rotary(normed, cos, sin, chip=chip, out_dtype=x.dtype)


@recipe("fused", NARROW)
def matmul_gelu(data: Data) -> Job:
    m, k, n = 90, 256, 170
    a, b, bias = data.floats(m, k), data.floats(k, n, scale=k**-0.5), data.floats(n, dtype=np.float32)

    def kernel(run: Run) -> np.ndarray:
        out = empty(run, m, n)
        for task, (rows, columns) in enumerate(tiles(run, m, n)):
            total = dot(run, a[rows], b[:, columns])
            if run.fault == "epilogue_pitch_of_tail":
                workspace = np.pad(total + bias[columns], ((0, 0), (0, -size(columns) % 16)))
                total = read(workspace, 0, size(rows), size(columns), size(columns)) - bias[columns]
            result = (
                gelu(total) + bias[columns] if run.fault == "bias_after_activation" else gelu(total + bias[columns])
            )
            if run.fault == "buffer_reused_during_store" and task == 0:
                result[-4:] = dot(run, a[run.tile_m :][:4], b[:, columns])
            out[rows, columns] = result
        return run.store(out, data.dtype)

    return Job(_matmul_gelu, (a, b, bias), kernel)


@recipe("fused", NARROW)
def matmul_swiglu_quantiser(data: Data) -> Job:
    m, k, n = 100, 160, 96
    x, w = data.floats(m, k), data.floats(k, 2 * n, scale=k**-0.5)

    def kernel(run: Run) -> tuple[np.ndarray, np.ndarray]:
        products, scaled, scales = dot(run, x, w), empty(run, m, n), empty(run, m)
        for rows in spans(m, run.tile_m // 4):
            gated = run.rounded(silu(products[rows, :n]) * products[rows, n:], data.dtype)
            scales[rows] = np.abs(gated).max(1) / 127
            if run.fault == "next_load_released_early" and rows.start == 48:
                gated[:6] = products[rows.stop :][:6, n:]
            if run.fault == "scale_scratch_overlaps_data":
                gated[0, :8] = scales[rows.start]
            scaled[rows] = gated / scales[rows, None]
        return codes(run, scaled), run.store(scales, np.float32)

    return Job(_gated_quantiser, (x, w), kernel)


@recipe("fused", NARROW)
def head_norm_rotary(data: Data) -> Job:
    x, gamma = data.floats(45, 4, 128), data.floats(128)
    cos, sin = rotary_tables(np.arange(45)[:, None] + 20, 128, "half", np.float32)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x)
        mean = run.sum(values * values) / 128
        if run.fault == "norm_over_all_heads":
            mean = mean.mean(1, keepdims=True)
        normed = values / np.sqrt(mean + 1e-6) * run.wide(gamma)
        if run.fault == "intermediate_fixed_to_bf16":
            normed = run.rounded(normed, ml_dtypes.bfloat16)
        return run.store(normed * cos + turned(normed, "half") * sin, data.dtype)

    return Job(_normed_rotary, (x, gamma, cos, sin), kernel)
