"""Convolutions, as one matrix product for each tap."""

from itertools import product

import numpy as np
import torch
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import Data, Job, Run, garbage, recipe
from benchmarks.fault_study.sets.open_d.common import dot, strided


def window(padded: np.ndarray, top: int, left: int, shape: tuple[int, int], stride: int = 1) -> np.ndarray:
    """The samples that one tap meets, as [channels, images * positions]."""
    samples = padded[:, :, top::stride, left::stride][:, :, : shape[0], : shape[1]]
    return samples.swapaxes(0, 1).reshape(padded.shape[1], -1)


def images(flat: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    return np.ascontiguousarray(flat.reshape(len(flat), -1, *shape).swapaxes(0, 1))


def pad(x: np.ndarray, rows: int, columns: int) -> np.ndarray:
    return np.pad(x, [(0, 0), (0, 0), (rows, rows), (columns, columns)])


@recipe("convolution")
def dilated_conv(data: Data) -> Job:
    x, w, bias = data.floats(2, 20, 15, 18), data.floats(24, 20, 3, 3, scale=0.1), data.floats(24)

    def kernel(run: Run) -> np.ndarray:
        padded, out = pad(run.wide(x), 2, 2), run.wide(bias)[:, None]
        if run.fault == "right_padding_reads_next_row":
            padded[:, :, 2:-3, -2:] = x[:, :, 1:, :2]
        if run.fault == "padding_ignores_dilation":
            padded = np.roll(padded, (-1, -1), (2, 3))
        for i, j in product(range(3), repeat=2):
            samples = window(padded, 2 * i, 2 * j, (15, 18))
            if run.fault == "tap_row_gap":
                samples = window(np.roll(padded, -i, 3), 2 * i, 2 * j, (15, 18))
            if run.fault == "window_start_clamped":
                samples = samples.reshape(20, 2, 15, 18).copy()
                samples[..., 1] = samples[..., 0]
                samples = samples.reshape(20, -1)
            out = out + dot(run, w[:, :, i, j], samples)
        return run.store(images(out, (15, 18)), data.dtype)

    options = {"padding": 2, "dilation": 2}
    return Job(cubesim.conv2d, (x, w, bias), kernel, lambda *args: functional.conv2d(*args, **options), options)


@recipe("convolution")
def grouped_conv(data: Data) -> Job:
    x, w = data.floats(2, 72, 17, 17), data.floats(64, 18, 3, 3, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        padded, out = pad(run.wide(x), 1, 1), run.wide(np.zeros((4, 16, 162)))
        used = 16 if run.fault == "channel_blocks_floored" else 18
        for group, i, j in product(range(4), range(3), range(3)):
            source = group // 2 + group % 2 if run.fault == "merged_group_weight_offset" else group
            samples = window(padded[:, 18 * group :][:, :used], i, j, (9, 9), 2)
            out[group] += dot(run, w[16 * source :][:16, :used, i, j], samples)
        return run.store(images(out.reshape(64, -1), (9, 9)), data.dtype)

    options = {"stride": 2, "padding": 1, "groups": 4}
    return Job(cubesim.conv2d, (x, w), kernel, lambda *args: functional.conv2d(*args, **options), options)


@recipe("convolution")
def causal_depthwise(data: Data) -> Job:
    x, w, bias = data.floats(3, 32, 150), data.floats(32, 1, 4, scale=0.5), data.floats(32)

    def kernel(run: Run) -> np.ndarray:
        history, taps = np.pad(run.wide(x), [(0, 0), (0, 0), (3, 0)]), run.wide(w[:, 0])
        if run.fault == "stale_conv_state":
            history[1:, :, :3] = x[:-1, :, -3:]
        if run.fault == "taps_reshaped_not_transposed":
            taps = taps.reshape(4, 32).T
        out = run.wide(bias)[:, None] + sum(taps[:, tap, None] * history[..., tap : tap + 150] for tap in range(4))
        return run.store(out, data.dtype)

    def stock(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return functional.conv1d(functional.pad(x, (3, 0)), w, bias, groups=32)

    return Job(cubesim.conv1d, (x, w, bias), kernel, stock, {"padding": (3, 0), "groups": 32})


@recipe("convolution")
def input_gradient(data: Data) -> Job:
    dy, x, w = data.floats(2, 32, 6, 6), data.floats(2, 16, 17, 17), data.floats(32, 16, 2, 2, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        dx = run.wide(garbage(*x.shape) if run.fault == "skipped_positions_not_zeroed" else np.zeros(x.shape))
        taps = w[:, :, ::-1, ::-1] if run.fault == "filter_flipped" else w
        for i, j in product(range(2), repeat=2):
            dx[:, :, i::3, j::3] = images(dot(run, taps[:, :, i, j].T, window(dy, 0, 0, (6, 6))), (6, 6))
        return run.store(dx, data.dtype)

    def stock(dy: torch.Tensor, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return torch.nn.grad.conv2d_input(x.shape, w, dy, 3)

    return Job(cubesim.conv_backward, (dy, x, w), kernel, stock, {"stride": 3, "only": "dx"})


@recipe("convolution")
def filter_gradient(data: Data) -> Job:
    dy, x, w = data.floats(3, 24, 12, 12, scale=0.1), data.floats(3, 13, 12, 12), data.floats(24, 13, 3, 3)

    def kernel(run: Run) -> np.ndarray:
        padded, dw, gradients = pad(run.wide(x), 1, 1), run.wide(np.zeros(w.shape)), window(dy, 0, 0, (12, 12))
        for i, j in product(range(3), repeat=2):
            dw[:, :, i, j] = dot(run, gradients, window(padded, i, j, (12, 12)).T)
        if run.fault == "alignment_gap_copied_out":
            aligned = np.pad(dw, [(0, 0), (0, 3), (0, 0), (0, 0)]).reshape(24, -1)
            dw = strided(aligned, 13 * 9)[:, : 13 * 9].reshape(w.shape)
        return run.store(dw, data.dtype)

    def stock(dy: torch.Tensor, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return torch.nn.grad.conv2d_weight(x, w.shape, dy, padding=1)

    return Job(cubesim.conv_backward, (dy, x, w), kernel, stock, {"padding": 1, "only": "dw"})
