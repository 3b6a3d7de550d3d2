"""Convolutions, their transposes and their gradients, as products of gathered windows."""

from functools import partial
from itertools import product

import numpy as np
import torch
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import Data, Job, Run, garbage, recipe
from benchmarks.fault_study.sets.open_a.gemm import gemm


def _windows(taps: tuple, size: tuple, stride: int, dilation: int) -> list[tuple]:
    """For each tap, the index of the padded input's samples that it meets."""
    return [
        (
            ...,
            *(slice(t * dilation, t * dilation + (n - 1) * stride + 1, stride) for t, n in zip(tap, size, strict=True)),
        )
        for tap in product(*map(range, taps))
    ]


def _gather(run: Run, x: np.ndarray, taps: tuple, stride: int, padding: int, dilation: int) -> np.ndarray:
    """[image, output position..., channel, tap]"""
    sides = (0, 2 * padding) if run.fault == "padding_on_one_side" else (padding, padding)
    padded = np.pad(run.wide(x), [(0, 0), (0, 0), *[sides] * len(taps)])
    if run.fault == "left_padding_reads_row_above":
        padded[..., 1:, 0] = padded[..., :-1, -1 - padding]
    if run.fault == "halo_row_missing":
        padded[..., 8, :] = 0
    size = tuple((n - dilation * (t - 1) - 1) // stride + 1 for n, t in zip(padded.shape[2:], taps, strict=True))
    windows = _windows(taps, size, stride, 1 if run.fault == "dilation_ignored" else dilation)
    return np.moveaxis(np.stack([padded[window] for window in windows], -1), 1, -2)


def _forward(data: Data, x_shape: tuple, w_shape: tuple, stride: int = 1, dilation: int = 1, groups: int = 1) -> Job:
    x, w, bias = data.floats(*x_shape), data.floats(*w_shape, scale=0.1), data.floats(w_shape[0])

    def kernel(run: Run) -> np.ndarray:
        weights, image = w.copy(), x
        if run.fault == "kernel_flipped":
            weights = w[..., ::-1, ::-1]
        if run.fault == "weights_read_as_hwcn":
            weights = w.transpose(2, 3, 1, 0).reshape(w.shape)
        if run.fault == "channel_tail_dropped":
            weights[:, w.shape[1] // 16 * 16 :] = 0
        if run.fault == "first_images_input":
            image = x[[0] * len(x)]
        patches = _gather(run, image, w.shape[2:], stride, dilation, dilation)
        inputs, filters, biases = np.split(patches, groups, -2), np.split(weights, groups), np.split(bias, groups)
        if run.fault == "group_weights_offset":
            filters = [filters[group // 2] for group in range(groups)]
        if run.fault == "group_bias_offset_missing":
            biases = [biases[0]] * groups
        parts = [
            gemm(run, part.reshape(-1, w[0].size), weight.reshape(len(weight), -1).T, start)
            for part, weight, start in zip(inputs, filters, biases, strict=True)
        ]
        out = np.concatenate(parts, 1).reshape(*patches.shape[:-2], -1)
        if run.fault == "bias_buffer_dirty":
            out[..., -8:] += garbage(8)
        planar = np.moveaxis(out, -1, 1)
        return run.store(out.reshape(planar.shape) if run.fault == "output_in_nhwc" else planar, data.dtype)

    name = f"conv{x.ndim - 2}d"
    options = {"stride": stride, "padding": dilation, "dilation": dilation, "groups": groups}
    return Job(getattr(cubesim, name), (x, w, bias), kernel, partial(getattr(functional, name), **options), options)


def _scatter(run: Run, x: np.ndarray, w: np.ndarray, stride: int, padding: int, extra: int) -> np.ndarray:
    """The transposed convolution, with `extra` more samples at the end of each axis."""
    taps, size = w.shape[2:], x.shape[2:]
    if run.fault == "kernel_not_flipped":
        w = np.flip(w, tuple(range(2, w.ndim)))
    columns = gemm(run, np.moveaxis(x, 1, -1).reshape(-1, len(w)), w.reshape(len(w), -1))
    columns = np.moveaxis(columns.reshape(len(x), *size, w.shape[1], -1), -2, 1)
    full = [(n - 1) * stride + t + extra for n, t in zip(size, taps, strict=True)]
    out = np.zeros((len(x), w.shape[1], *full), run.working)
    for tap, window in enumerate(_windows(taps, size, stride, 1)):
        out[window] = columns[..., tap] + (0 if run.fault == "overlaps_overwritten" else out[window])
    if run.fault == "skipped_samples_not_zeroed":
        out = np.where(out == 0, garbage(*out.shape), out)
    if run.fault == "output_padding_in_front":
        out = np.roll(out, extra, -1)
    return out[(..., *(slice(padding, n - padding) for n in full))]


def _transposed(data: Data, size: tuple) -> Job:
    x, w, bias = data.floats(2, 24, *size), data.floats(24, 20, *[3] * len(size), scale=0.1), data.floats(20)

    def kernel(run: Run) -> np.ndarray:
        return run.store(_scatter(run, x, w, 2, 1, 1) + run.wide(bias).reshape(-1, *[1] * len(size)), data.dtype)

    name, options = f"conv_transpose{len(size)}d", {"stride": 2, "padding": 1, "output_padding": 1}
    return Job(getattr(cubesim, name), (x, w, bias), kernel, partial(getattr(functional, name), **options), options)


def _gradient(data: Data, only: str, taps: int, stride: int) -> Job:
    size = (17 + 2 - taps) // stride + 1
    dy, x, w = data.floats(3, 32, size, size), data.floats(3, 24, 17, 17), data.floats(32, 24, taps, taps, scale=0.1)

    def kernel(run: Run) -> np.ndarray:
        if only == "dx":
            return run.store(_scatter(run, dy, w, stride, 1, (17 + 2 - taps) % stride), data.dtype)
        images = 2 if run.fault == "last_image_dropped" else 3
        by_channel = run.wide(dy[:images]).swapaxes(0, 1).reshape(32, -1)
        if only == "dbias":
            return run.store(run.sum(by_channel)[:, 0], data.dtype)
        patches = _gather(run, x[:images], (taps, taps), stride, 1, 1).reshape(-1, w[0].size)
        dw = gemm(run, by_channel, patches).reshape(w.shape)
        return run.store(dw.swapaxes(2, 3) if run.fault == "taps_transposed" else dw, data.dtype)

    def by_torch(dy, x, w):
        geometry = [stride] * 2, [1, 1], [1, 1], False, [0, 0], 1
        wanted = [name == only for name in ("dx", "dw", "dbias")]
        return torch.ops.aten.convolution_backward(dy, x, w, [32], *geometry, wanted)[wanted.index(True)]

    return Job(cubesim.conv_backward, (dy, x, w), kernel, by_torch, {"stride": stride, "padding": 1, "only": only})


for name, build in {
    "conv1d": partial(_forward, x_shape=(2, 24, 90), w_shape=(40, 24, 5), stride=2),
    "conv2d": partial(_forward, x_shape=(2, 40, 14, 14), w_shape=(40, 40, 3, 3)),
    "conv2d_dilated": partial(_forward, x_shape=(1, 16, 15, 15), w_shape=(32, 16, 3, 3), dilation=2),
    "conv2d_grouped": partial(_forward, x_shape=(1, 64, 12, 12), w_shape=(64, 16, 3, 3), groups=4),
    "conv3d": partial(_forward, x_shape=(1, 20, 5, 7, 7), w_shape=(24, 20, 3, 3, 3)),
    "conv_transpose1d": partial(_transposed, size=(40,)),
    "conv_transpose2d": partial(_transposed, size=(8, 8)),
    "conv_transpose3d": partial(_transposed, size=(3, 4, 4)),
    "conv_dx": partial(_gradient, only="dx", taps=3, stride=1),
    "conv_dx_strided": partial(_gradient, only="dx", taps=2, stride=3),
    "conv_dw": partial(_gradient, only="dw", taps=3, stride=1),
    "conv_dbias": partial(_gradient, only="dbias", taps=3, stride=1),
}.items():
    recipe("convolution", name=name)(build)
