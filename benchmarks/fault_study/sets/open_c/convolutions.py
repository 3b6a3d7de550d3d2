"""Convolutions as products of unfolded patches."""

from itertools import product
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import Data, Job, Run, garbage, recipe, spans
from benchmarks.fault_study.sets.open_c.common import dot, empty, read, size


def _unfold(x: np.ndarray, stride: int = 1, dilation: tuple[int, int] = (1, 1)) -> np.ndarray:
    """The 3 x 3 patches of a padded image, as [positions, channels * taps]."""
    windows = np.lib.stride_tricks.sliding_window_view(x, [2 * step + 1 for step in dilation], (1, 2))
    windows = windows[:, ::stride, ::stride, :: dilation[0], :: dilation[1]]
    return windows.transpose(1, 2, 0, 3, 4).reshape(-1, len(x) * 9)


def _pad(x: np.ndarray, by: int, value: float = 0) -> np.ndarray:
    return np.pad(x, ((0, 0), (by, by), (by, by)), constant_values=value)


@recipe("convolution")
def conv3x3(data: Data) -> Job:
    x, w, bias = data.floats(2, 20, 14, 18), data.floats(48, 20, 3, 3, scale=0.08), data.floats(48)

    def kernel(run: Run) -> np.ndarray:
        out, filters = empty(run, 2, 48, 14, 18), w.reshape(48, -1)
        for image, band, channels in product(range(2), spans(14, run.tile_m // 16), spans(48, run.tile_n // 4)):
            padded = _pad(run.wide(x[image]), 1, -0.5 if run.fault == "pad_value_left_over" else 0)
            window = padded[:, band.start : band.stop + 2]
            if run.fault == "halo_row_padded":
                window[:, 0] = 0
            loaded = channels
            if run.fault == "resident_weights_not_reloaded" and image and not band.start:
                loaded = slice(48 - size(channels), 48)
            total = dot(run, filters[loaded], _unfold(window).T) + run.wide(bias[channels, None])
            out[image, channels, band] = total.reshape(size(channels), -1, 18)
        return run.store(out, data.dtype)

    return Job(cubesim.conv2d, (x, w, bias), kernel, lambda *args: functional.conv2d(*args, padding=1), {"padding": 1})


@recipe("convolution")
def grouped_dilated_conv(data: Data) -> Job:
    x, w = data.floats(2, 32, 19, 19), data.floats(48, 8, 3, 3, scale=0.12)
    options = {"stride": 2, "padding": 2, "dilation": 2, "groups": 4}

    def kernel(run: Run) -> np.ndarray:
        out = empty(run, 2, 4, 12, 100)
        for image, group in product(range(2), range(4)):
            padded = _pad(run.wide(x[image, 8 * group : 8 * group + 8]), 2)
            patches = _unfold(padded, 2, (2, 2))
            if run.fault == "width_dilation_ignored":
                patches = _unfold(padded[..., :-2], 2, (2, 1))
            first = 12 * (group // 2 + group % 2 if run.fault == "merged_group_weight_step" else group)
            out[image, group] = dot(run, w[first : first + 12].reshape(12, -1), patches.T)
        return run.store(out.reshape(2, 48, 10, 10), data.dtype)

    return Job(cubesim.conv2d, (x, w), kernel, lambda x, w: functional.conv2d(x, w, **options), options)


@recipe("convolution")
def causal_depthwise_conv(data: Data) -> Job:
    x, w, bias = data.floats(3, 48, 90), data.floats(48, 1, 4, scale=0.5), data.floats(48)

    def kernel(run: Run) -> np.ndarray:
        out, taps = empty(run, 3, 48, 90), run.wide(w[:, 0])
        if run.fault == "taps_reversed":
            taps = taps[:, ::-1]
        for sequence in range(3):
            state = np.zeros((48, 3), run.working)
            if run.fault == "state_of_previous_sequence" and sequence:
                state = run.wide(x[sequence - 1, :, -3:])
            for span in spans(90, run.tile_m):
                window = np.hstack([state, run.wide(x[sequence, :, span])])
                terms = [window[:, tap : tap + size(span)] * taps[:, tap, None] for tap in range(4)]
                out[sequence, :, span], state = sum(terms) + run.wide(bias[:, None]), window[:, -3:]
        return run.store(out, data.dtype)

    def with_torch(x: Any, w: Any, bias: Any) -> Any:
        return functional.conv1d(functional.pad(x, (3, 0)), w, bias, groups=48)

    return Job(cubesim.conv1d, (x, w, bias), kernel, with_torch, {"padding": (3, 0), "groups": 48})


@recipe("convolution")
def upsampling_conv(data: Data) -> Job:
    x, w = data.floats(1, 40, 9, 9), data.floats(40, 24, 3, 3, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        total = np.zeros((24, 19, 19), run.working)
        for i, j in product(range(3), range(3)):
            total[:, i : i + 17 : 2, j : j + 17 : 2] += dot(run, w[..., i, j].T, x.reshape(40, 81)).reshape(24, 9, 9)
        out = total.reshape(24, -1)
        if run.fault == "workspace_pitch_of_whole_tile":
            tail = spans(361, run.tile_n)[-1]
            workspace = empty(run, 24, run.tile_n)
            workspace[:, : size(tail)] = out[:, tail]
            out[:, tail] = read(workspace, 0, 24, size(tail), size(tail))
        return run.store(out.reshape(1, 24, 19, 19), data.dtype)

    options = {"stride": 2}
    return Job(
        cubesim.conv_transpose2d, (x, w), kernel, lambda x, w: functional.conv_transpose2d(x, w, stride=2), options
    )


@recipe("convolution")
def conv_weight_gradient(data: Data) -> Job:
    dy, x, w = data.floats(6, 32, 12, 12, scale=0.1), data.floats(6, 24, 12, 12), data.floats(32, 24, 3, 3)

    def kernel(run: Run) -> np.ndarray:
        total = np.zeros((32, 216), run.working)
        if run.fault == "accumulator_partly_cleared":
            total[16:, run.tile_n :] = garbage(16, 216 - run.tile_n)
        for image in range(6):
            patches, gradients = _unfold(_pad(run.wide(x[image]), 1)), run.wide(dy[image]).reshape(32, -1)
            for step, block in enumerate(run.blocks(144)):
                right = patches[block].copy()
                if run.fault == "ping_pong_not_awaited" and (image, step) == (4, 1):
                    right[:, : run.tile_n] = patches[: size(block), : run.tile_n]
                total += gradients[:, block] @ right
                if run.fault == "gradient_summed_in_input_type":
                    total = run.rounded(total, data.dtype)
        return run.store(total.reshape(w.shape), data.dtype)

    def with_torch(dy: Any, x: Any, w: Any) -> Any:
        return torch.nn.grad.conv2d_weight(x, w.shape, dy, padding=1)

    return Job(cubesim.conv_backward, (dy, x, w), kernel, with_torch, {"padding": 1, "only": "dw"})
