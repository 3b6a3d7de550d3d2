"""Convolutions as matrix products. The im2col matrix is only ever a view of the input."""

import itertools
import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cubesim.engine.arithmetic import MAX_COLUMNS, Arithmetic, Recipe
from cubesim.engine.layout import Factor
from cubesim.engine.product import Product
from cubesim.engine.views import Axis, Bounds, Strided, View, strided
from cubesim.formats.blocks import round_up
from cubesim.hardware.accumulation import Window
from cubesim.jit.elementwise import copy

_LARGEST_COPY = 32 << 20


class Sliding(NamedTuple):
    """On each spatial axis, `input = output * stride - padding + tap * dilation`."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    # The device's K order is (depth tap, channel block, height tap, width tap, channel). None: (channel, taps).
    channel_block: int | None = None


def correlate(
    recipe: Recipe, sliding: Sliding, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None, out: np.ndarray
) -> np.ndarray:
    """A forward convolution, with `x` as the recipe's A. `w` is [groups, outputs, inputs, taps...]."""
    product = _forward(recipe, sliding, strided(x), strided(w), None if bias is None else strided(bias), strided(out))
    return product.run(w, x, bias, out)


def correlate_transposed(
    recipe: Recipe, sliding: Sliding, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None, out: np.ndarray
) -> np.ndarray:
    """The adjoint: a forward convolution by the flipped kernel, skipping taps that fall between input samples.

    Outputs that are equal modulo the stride share their taps, so each such phase is a convolution of stride 1.
    """
    axes = zip(w.shape[3:], out.shape[2:], sliding.stride, sliding.padding, sliding.dilation, strict=True)
    phases = [_phases(*axis) for axis in axes]
    ones = (1,) * len(phases)
    if any(len(found) < min(s, n) for found, s, n in zip(phases, sliding.stride, out.shape[2:], strict=True)):
        correlate(recipe, sliding._replace(stride=ones), x, w[:, :, :0], bias, out)  # outputs that no tap reaches
    for choice in itertools.product(*phases):
        outputs, taps, padding, dilation = zip(*choice, strict=True)
        phase = sliding._replace(stride=ones, padding=padding, dilation=dilation)
        weights, some = w[(..., *taps)], out[(..., *outputs)]
        if weights.nbytes <= _LARGEST_COPY and some.size > MAX_COLUMNS * some.shape[1]:
            # Each block of columns fetches the weights again, which is far quicker in a forward kernel's layout.
            weights = copy(weights, np.empty(weights.shape, w.dtype))
        correlate(recipe, phase, x, weights, bias, some)
    return out


def _phases(taps: int, length: int, stride: int, padding: int, dilation: int) -> list[tuple[slice, slice, int, int]]:
    """For each phase that has taps: its outputs, its taps from last to first, and its own padding and dilation."""
    common = math.gcd(stride, dilation)
    period, phases = stride // common, []
    for last_tap in range(max(taps - period, 0), taps):
        shift, first_output = divmod(last_tap * dilation - padding, stride)
        if first_output < length:
            phases.append(
                (slice(first_output, None, stride), slice(last_tap, None, -period), shift, dilation // common)
            )
    return phases


def correlate_weights(recipe: Recipe, sliding: Sliding, x: np.ndarray, dy: np.ndarray, out: np.ndarray) -> np.ndarray:
    """The weight gradient, with `x` as the recipe's A. K runs over (image, output position)."""
    return _weights(recipe, sliding, strided(x), strided(dy), strided(out)).run(dy, x, None, out)


@lru_cache(maxsize=512)
def _forward(recipe: Recipe, sliding: Sliding, x: Strided, w: Strided, bias: Strided | None, out: Strided) -> Product:
    groups, outputs, channels, *taps = w.axes()
    arithmetic, block, skipped_group = _without_padding_groups(
        recipe.arithmetic, sliding.channel_block, channels.extent
    )
    bounds = Bounds()
    weights = View.of(w, [groups], [outputs], _k_order(channels, taps, block, bounds), bounds=bounds)
    result = _by_channel(out, sliding.groups)
    start = None
    if bias is not None:
        step = bias.strides[0]
        pixels = Axis(out.shape[0] * math.prod(out.shape[2:]), 0)
        start = View.of(bias, [Axis(groups.extent, step * outputs.extent)], [Axis(outputs.extent, step)], [pixels])
    patches = _patches(x, sliding, w.shape[2:], out.shape[2:], block)
    return Product(
        arithmetic.swapped(),
        Factor(weights, recipe.b_steps),
        Factor(patches, recipe.a_steps),
        start,
        result,
        recipe.output_steps,
        positive_zero=skipped_group,
    )


@lru_cache(maxsize=128)
def _weights(recipe: Recipe, sliding: Sliding, x: Strided, dy: Strided, out: Strided) -> Product:
    outputs, *rest = out.axes()
    patches = _patches(x, sliding, out.shape[1:], dy.shape[2:], None).transposed()
    result = View.of(out, *_split(outputs, sliding.groups), rest)
    gradient = Factor(_by_channel(dy, sliding.groups), recipe.b_steps)
    return Product(
        recipe.arithmetic.swapped(), gradient, Factor(patches, recipe.a_steps), None, result, recipe.output_steps
    )


def _patches(
    x: Strided, sliding: Sliding, kernel: tuple[int, ...], extents: tuple[int, ...], block: int | None
) -> View:
    """The im2col matrix of each group: a row for each K, a column for each output position of each image."""
    images, channels, *axes = x.axes()
    bounds, offset, taps, positions = Bounds(), 0, [], []
    for axis, size, extent, stride, padding, dilation in zip(axes, kernel[1:], extents, *sliding[:3], strict=True):
        move = bounds.add(-padding, (extent - 1) * stride + (size - 1) * dilation - padding, axis.extent)
        offset -= padding * axis.stride
        taps.append(Axis(size, dilation * axis.stride, dilation * move))
        positions.append(Axis(extent, stride * axis.stride, stride * move))
    groups, _ = _split(channels, sliding.groups)
    rows = _k_order(Axis(kernel[0], channels.stride), taps, block, bounds)
    return View.of(x, groups, rows, [images, *positions], offset, bounds)


def _k_order(channels: Axis, taps: list[Axis], block: int | None, bounds: Bounds) -> list[Axis]:
    if not block:
        return [channels, *taps]
    padded = round_up(channels.extent, block)
    move = bounds.add(0, padded - 1, channels.extent)
    blocks = Axis(padded // block, block * channels.stride, block * move)
    return [*taps[:-2], blocks, *taps[-2:], Axis(block, channels.stride, move)]


def _without_padding_groups(
    arithmetic: Arithmetic, block: int | None, channels: int
) -> tuple[Arithmetic, int | None, bool]:
    """With fewer channels than a block, leave out the zeros: adding them changes nothing but the sign of zero.

    Returns the arithmetic and block that do so, and whether K would have ended in a group of nothing but zeros.
    """
    model, group = arithmetic.model, arithmetic.group
    if model is None or group is None:
        return arithmetic, None, False
    if block is None or channels >= block or block % group or isinstance(model, Window) or not channels:
        return arithmetic, block, False
    skipped = round_up(channels, group) < block
    if channels < group:
        return replace(arithmetic, model=replace(model, group=channels)), channels, skipped
    return arithmetic, round_up(channels, group), skipped


def _by_channel(x: Strided, groups: int) -> View:
    """An NC... array as each group's matrix of channels by positions."""
    images, channels, *positions = x.axes()
    return View.of(x, *_split(channels, groups), [images, *positions])


def _split(channels: Axis, groups: int) -> tuple[list[Axis], list[Axis]]:
    each = channels.extent // groups
    return [Axis(groups, each * channels.stride)], [Axis(each, channels.stride)]
