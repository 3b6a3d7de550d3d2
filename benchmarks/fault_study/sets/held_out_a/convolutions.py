"""Convolutions by im2col."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import Data, Job, Run, garbage, recipe
from benchmarks.fault_study.sets.held_out_a.common import product


def _patches(padded: np.ndarray, stride: int = 1) -> np.ndarray:
    """[image, channel and tap, position] for a 3 x 3 filter."""
    windows = sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::stride, ::stride]
    return windows.transpose(0, 1, 4, 5, 2, 3).reshape(len(padded), padded.shape[1] * 9, -1)


def _pad(x: np.ndarray) -> np.ndarray:
    return np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))


@recipe("convolution")
def strided_conv(data: Data) -> Job:
    x, w, bias = data.floats(3, 20, 18, 18), data.floats(24, 20, 3, 3, scale=0.1), data.floats(24)

    def kernel(run: Run) -> np.ndarray:
        padded, filters = _pad(run.wide(x)), w
        if run.fault == "left_padding_wraps":
            padded[:, :, 2:-1, 0] = padded[:, :, 1:-2, -2]
        if run.fault == "padding_on_wrong_side":
            padded = np.roll(padded, (-1, -1), (2, 3))
        if run.fault == "filter_format_misread":
            filters = w.transpose(2, 3, 1, 0)
        out = product(run, filters.reshape(24, -1), _patches(padded, 2))
        if run.fault == "batched_m_unaligned":
            out[-1, :, -6:] = 0
        return run.store((out + run.wide(bias)[:, None]).reshape(3, 24, 9, 9), x.dtype)

    options = {"stride": 2, "padding": 1}
    return Job(cubesim.conv2d, (x, w, bias), kernel, lambda *args: functional.conv2d(*args, **options), options)


@recipe("convolution")
def grouped_conv(data: Data) -> Job:
    x, w = data.floats(2, 32, 10, 10), data.floats(32, 8, 3, 3, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        patches, filters = _patches(_pad(run.wide(x))).reshape(2, 4, 72, 100), w.reshape(4, 8, 72)
        if run.fault == "merged_group_offset":
            filters = filters[[0, 1, 1, 2]]
        return run.store(product(run, filters, patches).reshape(2, 32, 10, 10), x.dtype)

    options = {"padding": 1, "groups": 4}
    return Job(cubesim.conv2d, (x, w), kernel, lambda *args: functional.conv2d(*args, **options), options)


@recipe("convolution")
def causal_conv(data: Data) -> Job:
    x, w, bias = data.floats(3, 48, 100), data.floats(48, 1, 4, scale=0.5), data.floats(48)

    def kernel(run: Run) -> np.ndarray:
        padded = np.pad(run.wide(x), ((0, 0), (0, 0), (3, 0)))
        if run.fault == "history_stale":
            padded[1:, :, :3] = padded[:-1, :, -3:]
        windows = sliding_window_view(padded, 4, 2).copy()
        if run.fault == "halo_overwritten":
            for step in range(3):
                windows[:, :, 64 + step, : 3 - step] = padded[:, :, 100 + step :]
        out = (windows * run.wide(w)).sum(-1) + run.wide(bias)[:, None]
        if run.fault == "batch_split_drops_last":
            out[-1] = garbage(48, 100)
        if run.fault == "whole_channel_tail_skipped":
            out[:, 32:] = 0
        return run.store(out, x.dtype)

    def stock(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return functional.conv1d(functional.pad(x, (3, 0)), w, bias, groups=48)

    return Job(cubesim.conv1d, (x, w, bias), kernel, stock, {"padding": (3, 0), "groups": 48})


@recipe("convolution")
def conv_input_gradient(data: Data) -> Job:
    dy, x, w = data.floats(2, 24, 12, 12), data.floats(2, 16, 12, 12), data.floats(24, 16, 3, 3, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        filters = w if run.fault == "filter_not_flipped" else w[..., ::-1, ::-1]
        dx = product(run, filters.swapaxes(0, 1).reshape(16, -1), _patches(_pad(run.wide(dy))))
        return run.store(dx.reshape(x.shape), x.dtype)

    def stock(dy: torch.Tensor, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return torch.nn.grad.conv2d_input(x.shape, w, dy, padding=1)

    return Job(cubesim.conv_backward, (dy, x, w), kernel, stock, {"padding": 1, "only": "dx"})
