"""Convolutions and their gradients as the matrix products of im2col, for `diagnose`."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from cubesim.ops.conv.geometry import Geometry
from cubesim.ops.products import Factor, Label, Product, gathered


def conv_products(
    shapes: Geometry, x: Factor, w: Factor, bias: np.ndarray | None = None, transposed: bool = False
) -> Iterator[Product]:
    """One product for each image and group: [positions, channels * taps] by the filters.

    `x` has its batch axis. For dx, `x` is the output's gradient and `transposed` the opposite of the convolution's.
    """
    images, groups = len(x.codes), shapes.groups
    channels, taps = x.codes.shape[1] // groups, math.prod(shapes.kernel)
    extents = shapes.output[2:] if x.codes.shape == shapes.input else shapes.input[2:]
    filters = w.codes.shape[1] if transposed else len(w.codes) // groups

    def place(image: int, group: int, output: np.ndarray) -> np.ndarray:
        return output.reshape(images, groups, filters, -1)[image, group].T

    def left(image: int, group: int, rows: np.ndarray) -> np.ndarray:
        own = group * channels + np.arange(channels)[:, None]
        windows = _windows(shapes, x, (image, own), rows[:, None, None], np.arange(taps), extents, transposed)
        return windows.reshape(len(rows), -1)

    def right(group: int, columns: np.ndarray) -> np.ndarray:
        own = w.codes.reshape(groups, -1, *w.codes.shape[1:])[group]
        return gathered(own.swapaxes(0, 1) if transposed else own, columns, w.steps).reshape(len(columns), -1)

    def added(group: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return gathered(np.asarray(bias), group * filters + columns)

    for image, group in np.ndindex(images, groups):
        yield Product(
            partial(place, image, group),
            channels * taps,
            partial(left, image, group),
            partial(right, group),
            None if bias is None else partial(added, group),
            Label("image", _words(image=(image, images), group=(group, groups))),
            (("input channels", channels), ("kernel taps", taps)),
        )


def weight_gradient_products(shapes: Geometry, windowed: Factor, per_window: Factor) -> Iterator[Product]:
    """One product for each group: [channels * taps, images * positions] by the array with a value for each window."""
    groups, taps, extents = shapes.groups, math.prod(shapes.kernel), per_window.codes.shape[2:]
    images, positions = len(windowed.codes), math.prod(extents)
    channels, filters = windowed.codes.shape[1] // groups, per_window.codes.shape[1] // groups

    def place(group: int, output: np.ndarray) -> np.ndarray:
        return output.reshape(groups, filters, -1)[group].T

    def left(group: int, rows: np.ndarray) -> np.ndarray:
        channel, tap = np.divmod(rows[:, None, None], taps)
        leading = np.arange(images)[:, None], group * channels + channel
        return _windows(shapes, windowed, leading, np.arange(positions), tap, extents).reshape(len(rows), -1)

    def right(group: int, columns: np.ndarray) -> np.ndarray:
        by_channel = per_window.codes.swapaxes(0, 1)
        return gathered(by_channel, group * filters + columns, per_window.steps).reshape(len(columns), -1)

    for group in range(groups):
        yield Product(
            partial(place, group),
            images * positions,
            partial(left, group),
            partial(right, group),
            label=Label("image", _words(group=(group, groups))),
            k_axes=(("images", images), ("output positions", positions)),
        )


def bias_gradient_products(grad_output: np.ndarray) -> Iterator[Product]:
    """Each channel's values, by a column of ones."""
    images, positions = len(grad_output), math.prod(grad_output.shape[2:])
    yield Product(
        lambda output: output[:, None],
        images * positions,
        lambda rows: gathered(grad_output.swapaxes(0, 1), rows).reshape(len(rows), -1),
        lambda columns: np.ones((len(columns), images * positions)),
        k_axes=(("images", images), ("output positions", positions)),
    )


def _windows(
    shapes: Geometry,
    x: Factor,
    leading: tuple[int | np.ndarray, np.ndarray],
    positions: np.ndarray,
    taps: np.ndarray,
    extents: tuple[int, ...],
    transposed: bool = False,
) -> np.ndarray:
    """What each tap meets at each position, for the images and channels `leading`. All the indices broadcast."""
    inside, places = np.True_, []
    axes = zip(np.unravel_index(positions, extents), np.unravel_index(taps, shapes.kernel), strict=True)
    for axis, (position, tap) in enumerate(axes):
        stride, reach, length = (
            shapes.stride[axis],
            tap * shapes.dilation[axis] - shapes.low[axis],
            x.codes.shape[2 + axis],
        )
        place, skipped = np.divmod(position - reach, stride) if transposed else (position * stride + reach, 0)
        inside = inside & (skipped == 0) & (place >= 0) & (place < length)
        places.append(np.clip(place, 0, length - 1))
    return np.where(inside, gathered(x.codes, (*leading, *places), x.steps), 0)


def _words(**axes: tuple[int, int]) -> str:
    return ", ".join(f"{name} {index}" for name, (index, extent) in axes.items() if extent > 1)
