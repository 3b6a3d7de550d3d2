"""Float products: plain, batched, with an addend, and grouped."""

import ml_dtypes
import numpy as np
import torch

import cubesim
from benchmarks.fault_study.jobs import Data, Job, Run, garbage, recipe
from benchmarks.fault_study.sets.open_a.gemm import gemm


@recipe("matmul")
def matmul(data: Data) -> Job:
    a, b = data.floats(150, 712), data.floats(712, 300)
    return Job(cubesim.matmul, (a, b), lambda run: run.store(gemm(run, a, b), data.dtype), torch.matmul)


@recipe("matmul")
def matmul_long(data: Data) -> Job:
    a, b = data.floats(32, 4096), data.floats(4096, 144, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        if run.fault == "workspace_in_16_bits":
            total = np.zeros((32, 144), np.float32)
            for a_part, b_part in zip(np.split(a, 16, 1), np.split(b, 16), strict=True):
                total = run.rounded(total + run.rounded(gemm(run, a_part, b_part), data.dtype), data.dtype)
            return run.store(total, data.dtype)
        return run.store(gemm(run, a, b), data.dtype)

    return Job(cubesim.matmul, (a, b), kernel, torch.matmul)


@recipe("matmul")
def mmad(data: Data) -> Job:
    a, b, c = data.floats(64, 256), data.floats(256, 96), data.floats(64, 96, dtype=np.float32)
    return Job(cubesim.mmad, (a, b, c), lambda run: gemm(run, a, b) + (0 if run.fault == "c_ignored" else c))


@recipe("matmul")
def linear(data: Data) -> Job:
    x, w, bias = data.floats(100, 392), data.floats(272, 392, scale=0.1), data.floats(272)

    def kernel(run: Run) -> np.ndarray:
        read = bias.view(ml_dtypes.bfloat16) if run.fault == "bias_read_as_bf16" and bias.itemsize == 2 else bias
        return run.store(gemm(run, x, w.T, read), data.dtype)

    return Job(cubesim.linear, (x, w, bias), kernel, torch.nn.functional.linear)


@recipe("matmul")
def batched(data: Data) -> Job:
    a, b = data.floats(2, 3, 40, 136), data.floats(3, 136, 72)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((6, 40, 72), run.working)
        for batch in range(6):
            a_batch = batch % 3 if run.fault == "a_takes_b_batch" else batch
            b_batch = batch // 2 if run.fault == "broadcast_on_wrong_axis" else batch % 3
            out[batch] = gemm(run, a.reshape(6, 40, 136)[a_batch], b[b_batch])
        return run.store(out.reshape(2, 3, 40, 72), data.dtype)

    return Job(cubesim.matmul, (a, b), kernel, torch.matmul)


def _with_addend(data: Data, name: str, batch: tuple[int, ...], c_shape: tuple[int, ...]) -> Job:
    c, a, b = data.floats(*c_shape), data.floats(*batch, 80, 200), data.floats(*batch, 200, 144, scale=0.1)
    options = {"alpha": 1.5, "beta": 0.75}

    def kernel(run: Run) -> np.ndarray:
        alpha, beta, addend = 1.5, 0.75, run.wide(c)
        products = np.stack([gemm(run, *pair) for pair in zip(a.reshape(-1, 80, 200), b.reshape(-1, 200, 144))])  # noqa: B905
        if run.fault == "c_read_as_row":
            addend = addend[0]
        if run.fault == "beta_ignored":
            beta = 1
        if run.fault == "alpha_scales_c":
            beta *= alpha
        if run.fault == "c_added_per_batch":
            beta *= len(products)
        out = alpha * (products if name == "baddbmm" else products.sum(0)) + beta * addend
        if run.fault == "epilogue_skipped_on_tiles":
            out[:64] = products[0, :64]
        return run.store(out, data.dtype)

    return Job(getattr(cubesim, name), (c, a, b), kernel, lambda *args: getattr(torch, name)(*args, **options), options)


recipe("matmul", name="addmm")(lambda data: _with_addend(data, "addmm", (), (80, 144)))
recipe("matmul", name="baddbmm")(lambda data: _with_addend(data, "baddbmm", (3,), (3, 80, 144)))
recipe("matmul", name="addbmm")(lambda data: _with_addend(data, "addbmm", (3,), (80, 144)))


@recipe("grouped")
def grouped_m(data: Data) -> Job:
    a, b, bias = data.floats(170, 200), data.floats(5, 200, 96, scale=0.1), data.floats(5, 96)
    ends = [20, 50, 50, 121, 170]

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((170, 96), run.working)
        bounds = [0, *(np.minimum(np.cumsum(ends), 170) if run.fault == "ends_read_as_counts" else ends)]
        if run.fault == "group_end_off_by_one":
            bounds[2] = bounds[3] = 51
        for group in range(5):
            rows, weights = slice(bounds[group], bounds[group + 1]), b[group]
            if run.fault == "empty_group_keeps_weights" and group > 2:
                weights = b[group - 1]
            if run.fault == "stops_at_empty_group" and group > 2:
                break
            if run.fault == "group_stride_short":
                weights = b.reshape(-1)[group * 199 * 96 :][: 200 * 96].reshape(200, 96)
            out[rows] = gemm(run, a[rows], weights, bias[0 if run.fault == "first_groups_bias" else group])
        return run.store(out, data.dtype)

    def by_torch(a, b, ends, bias):
        parts = a.tensor_split(ends[:-1])
        return torch.cat([torch.addmm(bias[group], part, b[group]) for group, part in enumerate(parts)])

    return Job(cubesim.grouped_matmul, (a, b, ends, bias), kernel, by_torch)


@recipe("grouped")
def grouped_k(data: Data) -> Job:
    a, b, ends = data.floats(72, 400), data.floats(400, 80), [130, 130, 333, 400]

    def kernel(run: Run) -> np.ndarray:
        out = run.wide(garbage(4, 72, 80))
        for group, (start, end) in enumerate(zip([0, *ends[:-1]], ends, strict=True)):
            if run.fault == "group_k_rounded_up":
                end += (start - end) % 16
            if end > start or run.fault != "empty_group_not_zeroed":
                out[group] = gemm(run, a[:, start:end], b[start:end])
        return run.store(out, data.dtype)

    return Job(cubesim.grouped_matmul, (a, b, ends), kernel, options={"axis": "k"})
