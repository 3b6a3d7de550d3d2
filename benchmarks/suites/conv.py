"""Convolutions against torch."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch

import cubesim
from benchmarks.harness import Row, race
from benchmarks.resnet50 import LAYERS

random = np.random.default_rng(0)

OTHERS = {
    "depthwise 3x3, 8x128x56x56": ("conv2d", (8, 128, 56, 56), (128, 1, 3, 3), {"padding": 1, "groups": 128}),
    "8x256x1000, 5 taps": ("conv1d", (8, 256, 1000), (256, 256, 5), {"padding": 2}),
    "1x64x16x28x28, 3³ taps": ("conv3d", (1, 64, 16, 28, 28), (64, 64, 3, 3, 3), {"padding": 1}),
    "8x256x16x16, 4x4 taps, stride 2": ("conv_transpose2d", (8, 256, 16, 16), (256, 128, 4, 4), {"stride": 2}),
}


def layer(name: str, x_shape: tuple, w_shape: tuple, options: dict[str, Any], fma: bool = False) -> Row:
    """ReLU outputs through He-scaled weights, in HF32 against torch float64 or as an FMA chain against float32."""
    x = np.maximum(random.standard_normal(x_shape, np.float32), 0)
    w = random.standard_normal(w_shape, np.float32) * np.float32(np.prod(w_shape[1:]) ** -0.5)
    hardware = {"chip": cubesim.get_chip(accumulation="fma")} if fma else {"cube_math_type": 3}
    dtype = torch.float32 if fma else torch.float64
    peer = partial(getattr(torch, name), torch.from_numpy(x).to(dtype), torch.from_numpy(w).to(dtype), **options)
    ours = partial(getattr(cubesim, name), x, w, **options, **hardware)
    return race(f"`{name}`", ours, str(dtype).replace(".", " "), peer, 0.8 if fma else 2)


def resnet_rows(batch: int, fma: bool) -> Iterator[Row]:
    layers = [
        layer("conv2d", (batch, c, side, side), (out, c, k, k), {"stride": stride, "padding": k // 2}, fma)
        for c, side, out, k, stride in LAYERS
    ]
    work = f"`conv2d` {'`fma`' if fma else 'HF32'}, ResNet-50 layers, batch {batch}"
    yield replace(
        layers[0],
        work=f"{work}, geometric mean",
        seconds=geometric_mean(row.seconds for row in layers),
        peer_seconds=geometric_mean(row.peer_seconds for row in layers),
    )
    if not fma:
        yield replace(min(layers, key=lambda row: row.ratio), work=f"{work}, worst", target=1)


def backward_row() -> Row:
    shapes = (8, 128, 28, 28), (8, 128, 28, 28), (128, 128, 3, 3)
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    ours = partial(cubesim.conv_backward, *arrays, padding=1, cube_math_type=3)
    # The bias's shape, stride, padding, dilation, whether transposed, output padding, groups, and which gradients.
    options = [128], [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True] * 3
    peer = partial(torch.ops.aten.convolution_backward, *(torch.from_numpy(x).double() for x in arrays), *options)
    return race("`conv_backward` HF32, 8x128x28x28, 3x3", ours, "torch float64", peer, 2)


def rows() -> Iterator[Row]:
    for fma in (False, True):
        for batch in (8, 1):
            yield from resnet_rows(batch, fma)
    for description, case in OTHERS.items():
        row = layer(*case)
        yield replace(row, work=f"{row.work} HF32, {description}")
    yield backward_row()
