"""Convolutions, as one product for each tap."""

from itertools import product

import numpy as np
import torch
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import Data, Job, Run, garbage, recipe, spans
from benchmarks.fault_study.sets.open_b.tiles import gemm


def pad(x: np.ndarray, height: int, width: int) -> np.ndarray:
    return np.pad(x, ((0, 0), (0, 0), (height, height), (width, width)))


def convolve(run: Run, padded: np.ndarray, w: np.ndarray, size: tuple, dilation: tuple = (1, 1)) -> np.ndarray:
    out = np.zeros((len(padded), len(w), size[0] * size[1]), run.working)
    for i, j in product(range(w.shape[2]), range(w.shape[3])):
        patch = padded[:, :, i * dilation[0] :, j * dilation[1] :][:, :, : size[0], : size[1]]
        out += gemm(run, w[:, :, i, j], patch.reshape(*patch.shape[:2], -1))
    return out.reshape(*out.shape[:2], *size)


@recipe("convolution")
def dilated_conv(data: Data) -> Job:
    x, w, bias = data.floats(2, 20, 13, 15), data.floats(40, 20, 3, 3, scale=0.1), data.floats(40)

    def kernel(run: Run) -> np.ndarray:
        padded = pad(run.wide(x), 1, 2)
        if run.fault == "width_not_masked":
            padded[:, :, 2:-1, :2], padded[:, :, 1:-2, -2:] = x[:, :, :-1, -2:], x[:, :, 1:, :2]
        dilation = (1, 1) if run.fault == "height_dilation_for_width" else (1, 2)
        out = convolve(run, padded, w, (13, 15), dilation)
        if run.fault == "last_positions_not_computed":
            out[-1].reshape(40, -1)[:, 13 * 15 // 16 * 16 :] = 0
        return run.store(out + run.wide(bias)[:, None, None], data.dtype)

    options = {"padding": (1, 2), "dilation": (1, 2)}
    return Job(cubesim.conv2d, (x, w, bias), kernel, lambda *args: functional.conv2d(*args, **options), options)


@recipe("convolution")
def grouped_conv(data: Data) -> Job:
    x, w, bias = data.floats(2, 48, 10, 10), data.floats(48, 8, 3, 3, scale=0.2), data.floats(48)

    def kernel(run: Run) -> np.ndarray:
        out, padded = np.zeros(x.shape, run.working), pad(x, 1, 1)
        for group, channels in enumerate(spans(48, 8)):
            source = group // 2 + group % 2 if run.fault == "merged_group_offset" else group
            start = bias[:8] if run.fault == "bias_without_group_offset" else bias[channels]
            acc = convolve(run, padded[:, channels], w[8 * source : 8 * source + 8], (10, 10))
            out[:, channels] = acc + run.wide(start)[:, None, None]
        return run.store(out, data.dtype)

    options = {"padding": 1, "groups": 6}
    return Job(cubesim.conv2d, (x, w, bias), kernel, lambda *args: functional.conv2d(*args, **options), options)


@recipe("convolution")
def causal_conv(data: Data) -> Job:
    x, w = data.floats(2, 48, 150), data.floats(48, 1, 4, scale=0.5)

    def kernel(run: Run) -> np.ndarray:
        out, state = np.zeros(x.shape, run.working), np.zeros((2, 48, 3), run.working)
        if run.fault == "stale_initial_state":
            state = garbage(2, 48, 3)
        for chunk in spans(150, run.tile_m):
            window = np.concatenate([state, run.wide(x[..., chunk])], -1)
            for tap in range(4):
                out[..., chunk] += run.wide(w[:, :, tap]) * window[..., tap : tap + chunk.stop - chunk.start]
            state = window[..., -4:-1] if run.fault == "state_one_step_old" else window[..., -3:]
        return run.store(out, data.dtype)

    def with_torch(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return functional.conv1d(functional.pad(x, (3, 0)), w, groups=48)

    return Job(cubesim.conv1d, (x, w), kernel, with_torch, {"padding": (3, 0), "groups": 48})


@recipe("convolution")
def transposed_conv(data: Data) -> Job:
    x, w = data.floats(2, 32, 6, 9), data.floats(32, 24, 2, 3, scale=0.2)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((2, 24, 17, 19), run.working)
        for i, j in product(range(2), range(3)):
            taps = w[:, :, 1 - i, 2 - j] if run.fault == "kernel_flipped" else w[:, :, i, j]
            out[:, :, i : i + 16 : 3, j : j + 17 : 2] += gemm(run, taps.T, x.reshape(2, 32, -1)).reshape(2, 24, 6, 9)
        if run.fault == "skipped_rows_not_cleared":
            out[:, :, 2::3] = garbage(2, 24, 5, 19)
        return run.store(out, data.dtype)

    options = {"stride": (3, 2)}
    return Job(
        cubesim.conv_transpose2d, (x, w), kernel, lambda x, w: functional.conv_transpose2d(x, w, **options), options
    )


@recipe("convolution")
def conv_weight_gradient(data: Data) -> Job:
    dy, x, w = data.floats(12, 24, 9, 9, scale=0.1), data.floats(12, 16, 9, 9), data.floats(24, 16, 3, 3)

    def kernel(run: Run) -> np.ndarray:
        out, padded = np.zeros(w.shape, run.working), pad(x, 1, 1)
        for image in range(12):
            for i, j in product(range(3), range(3)):
                patch = padded[image, :, i : i + 9, j : j + 9].reshape(16, -1)
                out[:, :, i, j] += gemm(run, dy[image].reshape(24, -1), patch.T)
            if run.fault == "partials_in_output_type":
                out = run.rounded(out, data.dtype)
        return run.store(out, data.dtype)

    def with_torch(dy: torch.Tensor, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return torch.nn.grad.conv2d_weight(x, w.shape, dy, padding=1)

    return Job(cubesim.conv_backward, (dy, x, w), kernel, with_torch, {"padding": 1, "only": "dw"})
