"""Convolutions, as one product for each tap."""

import numpy as np
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import Data, Job, Run, garbage, recipe

from .common import cube, padded, strided


@recipe("convolution")
def grouped_conv(data: Data) -> Job:
    x, w, bias = data.floats(2, 24, 19, 19), data.floats(32, 12, 3, 3, scale=0.1), data.floats(32)

    def kernel(run: Run) -> np.ndarray:
        image = np.pad(run.wide(x), ((0, 0), (0, 0), (1, 1), (1, 1)))
        if run.fault == "left_pad_reads_previous_row":
            image[:, :, 2:-1, 0] = x[:, :, :-1, -1]
        out = np.zeros((2, 2, 16, 100), run.working) + run.wide(bias).reshape(2, 16, 1)
        for group, i, j in np.ndindex(2, 3, 3):
            first = 8 * group if run.fault == "group_weight_offset" else 16 * group
            patch = image[:, 12 * group : 12 * group + 12, i : i + 19 : 2, j : j + 19 : 2].copy()
            if run.fault == "halo_row_missing" and i == 0:
                patch[:, :, 5] = 0
            out[:, group] += cube(run, w[first : first + 16, :, i, j], patch.reshape(2, 12, 100))
        if run.fault == "inner_batch_unaligned":
            out[1] = padded(out[1], 112)[..., np.arange(100) - 12]
        return run.store(out.reshape(2, 32, 10, 10), data.dtype)

    return Job(cubesim.conv2d, (x, w, bias, 2, 1, 1, 2), kernel, functional.conv2d)


@recipe("convolution")
def causal_conv(data: Data) -> Job:
    x, w = data.floats(7, 32, 50), data.floats(32, 1, 4)

    def kernel(run: Run) -> np.ndarray:
        line = np.pad(run.wide(x), ((0, 0), (0, 0), (3, 3)))
        if run.fault == "history_from_last_sequence":
            line[1:, :, :3] = x[:-1, :, -3:]
        taps = run.wide(w[..., ::-1] if run.fault == "taps_reversed" else w)
        out = sum(line[..., tap : tap + 53] * taps[:, :, tap] for tap in range(4))
        if run.fault == "batch_tail_unassigned":
            out[6:] = 0
        return run.store(out, data.dtype)

    return Job(cubesim.conv1d, (x, w, None, 1, 3, 1, 32), kernel, functional.conv1d)


@recipe("convolution")
def transposed_conv(data: Data) -> Job:
    x, w = data.floats(2, 40, 7, 7), data.floats(40, 32, 3, 3, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        out, weights = np.zeros((2, 32, 15, 15), run.working), np.stack([w, w])
        if run.fault == "resident_weights_stale":
            weights[1, :, :16] = w[:, 16:]
        for i, j in np.ndindex(3, 3):
            part = cube(run, weights[..., i, j].swapaxes(1, 2), x.reshape(2, 40, 49)).reshape(2, 32, 7, 7)
            if run.fault == "overlap_overwritten":
                out[:, :, i : i + 13 : 2, j : j + 13 : 2] = 0
            out[:, :, i : i + 13 : 2, j : j + 13 : 2] += part
        return run.store(out, data.dtype)

    return Job(cubesim.conv_transpose2d, (x, w, None, 2), kernel, functional.conv_transpose2d)


@recipe("convolution")
def filter_gradient(data: Data) -> Job:
    dy, x, w = data.floats(3, 24, 10, 10), data.floats(3, 12, 12, 12), data.floats(24, 12, 3, 3)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((24, 12, 3, 3), run.working)
        if run.fault == "atomic_target_dirty":
            out[16:] = garbage(8, 12, 3, 3)
        for image, i, j in np.ndindex(3, 3, 3):
            patch = x[image, :, i : i + 10, j : j + 10].reshape(12, 100)
            out[..., i, j] += cube(run, dy[image].reshape(24, 100), patch.T)
        if run.fault == "channel_gap_copied":
            out = strided(padded(out.reshape(24, 108), 144), 108, 108).reshape(out.shape)
        return run.store(out, data.dtype)

    return Job(cubesim.conv_backward, (dy, x, w), kernel, options={"only": "dw"})
