"""Kernels that fuse several operators."""

import numpy as np

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, recipe
from benchmarks.fault_study.sets.held_out_a.common import gelu, product, silu, strided
from cubesim import vector


@cubesim.operator
def _matmul_gelu(a: np.ndarray, b: np.ndarray, *, chip: str = "910b") -> np.ndarray:
    return vector.gelu(cubesim.mmad(a, b, chip=chip), chip=chip, out_dtype=a.dtype)


@cubesim.operator
def _norm_gate(x: np.ndarray, gamma: np.ndarray, w: np.ndarray, *, chip: str = "910b") -> np.ndarray:
    projected = cubesim.mmad(vector.rms_norm(x, gamma, chip=chip), w, chip=chip)
    return vector.swiglu(projected, chip=chip, out_dtype=x.dtype)


@recipe("fused", NARROW)
def matmul_gelu(data: Data) -> Job:
    a, b = data.floats(80, 200), data.floats(200, 150, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        total = product(run, a, b)
        if run.fault == "epilogue_tail_pitch":
            total[:, 128:] = strided(np.pad(total[:, 128:], ((0, 0), (0, 10))), (80, 22), 22)
        if run.fault == "epilogue_starts_early":
            total[64:, :128] = product(run, a[64:, :128], b[:128, :128])
        return run.store(gelu(total), a.dtype)

    return Job(_matmul_gelu, (a, b), kernel)


@recipe("fused", NARROW)
def norm_gate(data: Data) -> Job:
    x, gamma, w = data.floats(40, 272, scale=4), data.floats(272), data.floats(272, 192, scale=0.06)

    def kernel(run: Run) -> np.ndarray:
        z = run.wide(x)
        squares = run.sum(z * z)
        if run.fault == "squares_accumulate_narrow":
            squares = run.wide((x * x).cumsum(-1)[:, -1:])
        normed = run.rounded(z / np.sqrt(squares / 272 + 1e-6) * run.wide(gamma), x.dtype)
        total = product(run, normed, w)
        if run.fault == "scratch_overlaps_gate":
            total[1, :8] = squares[:8, 0] / 272
        gate, up = total[:, :96], total[:, 96:]
        if run.fault == "gate_and_up_interleaved":
            gate, up = total[:, ::2], total[:, 1::2]
        return run.store(silu(gate) * up, x.dtype)

    return Job(_norm_gate, (x, gamma, w), kernel)
