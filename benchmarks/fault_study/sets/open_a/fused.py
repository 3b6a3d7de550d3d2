"""Fused kernels, judged against compositions made with `cubesim.operator`."""

import numpy as np
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import Data, Job, Run, recipe
from benchmarks.fault_study.sets.open_a.elementwise import gelu, silu
from benchmarks.fault_study.sets.open_a.gemm import gemm
from benchmarks.fault_study.sets.open_a.rows import rms
from cubesim import vector


@cubesim.operator
def _linear_gelu(x, w, bias, *, chip):
    return vector.gelu(cubesim.linear(x, w, bias, chip=chip), chip=chip)


@cubesim.operator
def _mlp(x, gamma, up, down, *, chip):
    hidden = vector.swiglu(cubesim.matmul(vector.rms_norm(x, gamma, chip=chip), up, chip=chip), chip=chip)
    return vector.add(cubesim.matmul(hidden, down, chip=chip), x, chip=chip)


@recipe("fused")
def linear_gelu(data: Data) -> Job:
    x, w, bias = data.floats(80, 328), data.floats(160, 328, scale=0.05), data.floats(160)

    def kernel(run: Run) -> np.ndarray:
        if run.fault == "bias_after_activation":
            return run.store(gelu(gemm(run, x, w.T)) + run.wide(bias), data.dtype)
        product = gemm(run, x, w.T, bias)
        if run.splits > 1:  # this tiling hands the product over through a workspace
            product = run.rounded(product, data.dtype)
        return run.store(product if run.fault == "activation_skipped" else gelu(product), data.dtype)

    return Job(
        _linear_gelu, (x, w, bias), kernel, lambda *args: functional.gelu(functional.linear(*args), approximate="tanh")
    )


@recipe("fused")
def mlp(data: Data) -> Job:
    x, gamma = data.floats(48, 200), data.floats(200)
    up, down = data.floats(200, 320, scale=0.05), data.floats(160, 200, scale=0.05)

    def kernel(run: Run) -> np.ndarray:
        normed = run.rounded(rms(run, run.wide(x), gamma)[0], data.dtype)
        gate, value = np.split(run.rounded(gemm(run, normed, up), data.dtype), 2, -1)
        hidden = run.rounded((gelu if run.fault == "wrong_activation" else silu)(gate) * value, data.dtype)
        residual = normed if run.fault == "residual_after_norm" else run.wide(x)
        return run.store(gemm(run, hidden, down) + residual, data.dtype)

    def by_torch(x, gamma, up, down):
        gate, value = (functional.rms_norm(x, [200], gamma, 1e-6) @ up).chunk(2, -1)
        return functional.silu(gate) * value @ down + x

    return Job(_mlp, (x, gamma, up, down), kernel, by_torch)
