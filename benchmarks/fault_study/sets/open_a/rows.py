"""Kernels that reduce rows: the norms, softmax, sums and extremes."""

from functools import partial

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

from benchmarks.fault_study.jobs import Data, Job, Run, recipe
from cubesim import vector

ROWS, LENGTH = 40, 1000


def rms(run: Run, x: np.ndarray, gamma: np.ndarray, eps: float = 1e-6) -> tuple[np.ndarray, np.ndarray]:
    """The normalised rows and their rstd."""
    gamma, length = run.wide(gamma), x.shape[-1]
    if run.fault == "mean_subtracted":
        x = x - x.mean(-1, keepdims=True)
    squares = run.rounded(x * x, np.float16) if run.fault == "squares_in_fp16" else x * x
    mean = run.sum(squares) / (length + -length % 16 if run.fault == "mean_over_padded_length" else length)
    if run.fault == "squares_never_summed":
        mean[:] = 0
    if run.fault == "norm_over_two_rows":
        mean = mean.reshape(-1, 2).mean(1).repeat(2)[:, None]
    rstd = 1 / np.sqrt(mean + (1e-5 if run.fault == "eps_hard_coded" else eps))
    if run.fault == "eps_outside_root":
        rstd = 1 / (np.sqrt(mean) + eps)
    if run.fault == "rsqrt_estimate":
        rstd = run.rounded(rstd, ml_dtypes.bfloat16)
    if run.fault == "gamma_plus_one":
        gamma += 1
    if run.fault == "gamma_offset_missing":
        gamma = np.resize(gamma[:512], length)
    return x * rstd * gamma, rstd


def _rms_norm(data: Data, scale: float) -> Job:
    x, gamma = data.floats(ROWS, LENGTH, scale=scale), data.floats(LENGTH)

    def kernel(run: Run) -> np.ndarray:
        return run.store(rms(run, run.wide(x), gamma)[0], data.dtype)

    return Job(vector.rms_norm, (x, gamma), kernel, lambda x, gamma: functional.rms_norm(x, [LENGTH], gamma, 1e-6))


for name, scale in {"rms_norm": 1, "rms_norm_small": 0.01, "rms_norm_large": 100}.items():
    recipe("norms", name=name)(partial(_rms_norm, scale=scale))


@recipe("norms")
def add_rms_norm(data: Data) -> Job:
    (x1, x2), gamma = data.floats(2, ROWS, LENGTH), data.floats(LENGTH)

    def kernel(run: Run) -> tuple:
        x = run.wide(x1) + run.wide(x2)
        y, rstd = rms(run, run.wide(x1) if run.fault == "norm_before_residual" else x, gamma)
        return run.store(y, data.dtype), rstd, x1 if run.fault == "residual_not_updated" else run.store(x, data.dtype)

    return Job(vector.add_rms_norm, (x1, x2, gamma), kernel)


def _layer_norm(data: Data, centre: float) -> Job:
    x = (data.floats(ROWS, LENGTH, dtype=np.float32) + centre).astype(data.dtype)
    gamma, beta = data.floats(2, LENGTH)

    def kernel(run: Run) -> np.ndarray:
        wide = run.wide(x)
        mean = run.sum(wide) / LENGTH
        squares = run.sum((wide - mean) ** 2)
        if run.fault == "padding_in_variance":
            squares += 24 * mean**2
        if run.fault == "one_pass_variance":
            squares = run.sum(wide**2) - LENGTH * mean**2
        rstd = 1 / np.sqrt(squares / (LENGTH - 1 if run.fault == "unbiased_variance" else LENGTH) + 1e-5)
        if run.fault == "statistics_index_wrong":
            mean[32:], rstd[32:] = mean[:8], rstd[:8]
        shift = 0 if run.fault == "beta_missing" else run.wide(beta)
        return run.store((wide - mean) * rstd * run.wide(gamma) + shift, data.dtype)

    return Job(
        vector.layer_norm, (x, gamma, beta), kernel, lambda x, *affine: functional.layer_norm(x, [LENGTH], *affine)
    )


recipe("norms", name="layer_norm")(partial(_layer_norm, centre=0))
recipe("norms", name="layer_norm_off_centre")(partial(_layer_norm, centre=50))


def _softmax(data: Data, name: str, scale: float = 1, hidden: int = 0) -> Job:
    x = data.floats(ROWS, LENGTH, scale=scale)
    x[::3, :hidden] = -np.inf

    def kernel(run: Run) -> np.ndarray:
        wide = run.wide(x)
        top = 0 if run.fault == "max_not_subtracted" else wide.max(-1, keepdims=True)
        e = np.exp(wide - top)
        total = run.sum(e)
        if run.fault == "padding_counts_as_zero":
            total += 24 * np.exp(-top)
        if run.fault in ("online_sum_not_rescaled", "online_infinity_minus_infinity"):
            top, total = np.full_like(total, -np.inf), np.zeros_like(total)
            for block in run.blocks(LENGTH):
                new_top = np.maximum(top, wide[:, block].max(-1, keepdims=True))
                decay = 1 if run.fault == "online_sum_not_rescaled" else np.exp(top - new_top)
                top, total = new_top, total * decay + np.exp(wide[:, block] - new_top).sum(-1, keepdims=True)
        out = e / total if name == "softmax" else wide - top - np.log(total)
        if run.fault == "log_of_stored_softmax":
            out = np.log(run.rounded(e / total, np.float16))
        if run.fault == "row_step_wrong":
            out[np.arange(ROWS) % 10 >= 4] = 0
        return run.store(out, data.dtype)

    return Job(getattr(vector, name), (x,), kernel, partial(getattr(torch, name), dim=-1))


recipe("softmax", name="softmax")(partial(_softmax, name="softmax"))
recipe("softmax", name="softmax_sharp")(partial(_softmax, name="softmax", scale=30))
recipe("softmax", name="softmax_masked")(partial(_softmax, name="softmax", hidden=100))
recipe("softmax", name="log_softmax")(partial(_softmax, name="log_softmax", scale=3))


def _sum(data: Data, name: str) -> Job:
    x = data.floats(96, 3000)

    def kernel(run: Run) -> np.ndarray:
        count = 3008 if run.fault == "mean_over_padded_length" else 3000
        return run.store(run.sum(run.wide(x))[:, 0] / (count if name == "mean" else 1), data.dtype)

    return Job(getattr(vector, name), (x,), kernel, partial(torch.mean if name == "mean" else torch.sum, dim=-1))


def _extreme(data: Data, name: str) -> Job:
    x = data.floats(96, 300)
    x[5, 17] = np.nan

    def kernel(run: Run) -> np.ndarray:
        wide = run.wide(x.T.reshape(x.shape) if run.fault == "strides_ignored" else x)
        if run.fault == "padding_is_zero":
            wide = np.pad(wide, ((0, 0), (0, 20)))
        return run.store(getattr(np, f"nan{name}" if run.fault == "nan_skipped" else name)(wide, -1), data.dtype)

    return Job(getattr(vector, f"reduce_{name}"), (x,), kernel, partial(getattr(torch, f"a{name}"), dim=-1), exact=True)


for name in ("sum", "mean", "reduce_sum"):
    recipe("reductions", name=name)(partial(_sum, name=name))
for name in ("max", "min"):
    recipe("reductions", name=f"reduce_{name}")(partial(_extreme, name=name))


@recipe("reductions")
def cumsum(data: Data) -> Job:
    x = data.floats(16, 500)

    def kernel(run: Run) -> np.ndarray:
        out, carry = run.wide(x), 0
        for start in range(0, 500, run.k_block):
            block = out[:, start : start + run.k_block]
            own = block.cumsum(-1)
            block[:] = own + carry - (block if run.fault == "scan_exclusive" else 0)
            carry = own[:, -1:] + (0 if run.fault == "carry_of_one_block" else carry)
        return run.store(out, data.dtype)

    return Job(vector.cumsum, (x,), kernel, partial(torch.cumsum, dim=-1))
