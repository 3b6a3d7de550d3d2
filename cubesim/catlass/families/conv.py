"""Convolutions on tensors whose channels are in blocks of 16."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cubesim.catlass import host
from cubesim.catlass.fills import Fill, Rand
from cubesim.catlass.problem import Buffer, Data, Problem, golden_file, rebuilt_for, require, tolerance
from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import FLOAT16, FLOAT32, get_format
from cubesim.formats.convert import cast
from cubesim.hardware.chip import Chip
from cubesim.hardware.layouts import from_layout, layout_shape, to_layout
from cubesim.ops.conv.forward import conv2d, conv3d

C0 = 16
_L1_CAPACITY = 1024  # in channel blocks
_MOST_IN_A_BYTE = 255


def _per_axis(arguments: dict[str, int], prefix: str, axes: str) -> tuple[int, ...]:
    return tuple(arguments[prefix + axis] for axis in axes)


def _stored_as(layout: str, shape: tuple[int, ...]) -> dict[str, Any]:
    return {"to_stored": lambda y: to_layout(y, layout), "from_stored": lambda y: from_layout(y, layout, shape)}


def _output_extents(
    padded: Sequence[int], kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int], spare: int
) -> tuple[int, ...]:
    spans = [step * (taps - 1) + 1 for taps, step in zip(kernel, dilation, strict=True)]
    require(
        all(extent >= span + spare for extent, span in zip(padded, spans, strict=True)),
        f"the padded input {tuple(padded)} must be {'larger than' if spare else 'as large as'} "
        f"the dilated kernel {tuple(spans)}",
    )
    return tuple((extent - span) // step + 1 for extent, span, step in zip(padded, spans, stride, strict=True))


def blocked_conv2d(
    chip: Chip, batch: int, h: int, w: int, cin: int, cout: int, *, values: Fill, **window: int
) -> Problem:
    """The lanes past `cin` are filled too, and both the device and the golden sum them."""
    for name, value in window.items():
        require(value <= _MOST_IN_A_BYTE, f"{name} must be at most {_MOST_IN_A_BYTE}, got {value}")
    (kh, kw), stride, dilation = (_per_axis(window, prefix, "hw") for prefix in ("k", "stride_", "dilation_"))
    top, bottom, left, right = padding = tuple(window[f"pad_{side}"] for side in ("top", "bottom", "left", "right"))
    out_h, out_w = _output_extents((h + top + bottom, w + left + right), (kh, kw), stride, dilation, spare=1)
    window_h, window_w = 7 * stride[0] + (kh - 1) * dilation[0] + 1, 11 * stride[1] + (kw - 1) * dilation[1] + 1
    needed = window_h * window_w + 96 * kh * kw
    require(
        needed <= _L1_CAPACITY, f"this kernel, stride and dilation take {needed} blocks of L1; it has {_L1_CAPACITY}"
    )
    c1 = ceil_div(cin, C0)

    def draw(seed: int) -> Data:
        rand = Rand(seed)
        x = rand.fill(values, FLOAT16, batch, c1, h, w, C0)
        return {"x": x, "w": rand.fill(values, FLOAT16, c1, kh, kw, cout, C0)}

    def operands(data: Data) -> tuple[np.ndarray, np.ndarray]:
        x = from_layout(data["x"], "NC1HWC0", (batch, c1 * C0, h, w))
        return x, from_layout(np.moveaxis(data["w"], 3, 0), "NC1HWC0", (cout, c1 * C0, kh, kw))

    def device(data: Data) -> np.ndarray:
        return conv2d(*operands(data), None, stride, padding, dilation, chip=chip, reroute=False)

    def references(data: Data) -> Data:
        # The host's loops take the taps first, where the device takes the channel blocks first.
        x, weights = operands(data)
        pixels = np.pad(np.moveaxis(x, 1, -1), ((0, 0), (top, bottom), (left, right), (0, 0)))
        total = np.zeros((batch, out_h, out_w, cout), np.float32)
        for i, j in np.ndindex(kh, kw):
            seen = pixels[:, i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]][:, :out_h, :out_w]
            total = host.sequential_sum(seen, weights[:, :, i, j].T, total)
        return {"golden": to_layout(np.moveaxis(total, -1, 1), "NC1HWC0", c0=C0)}

    output = Buffer(FLOAT16, (batch, ceil_div(cout, C0), out_h, out_w, C0))
    layout = _stored_as("NC1HWC0", (batch, cout, out_h, out_w))
    return Problem(draw, device, references, (output,), tolerance(C0 * c1 * kh * kw), **layout)


def blocked_conv3d(chip: Chip, batch: int, cin: int, cout: int, dtype: str, **sizes: int) -> Problem:
    format = get_format(dtype)
    extents, kernel, stride, dilation, padding = (
        _per_axis(sizes, prefix, "dhw") for prefix in ("", "k", "stride_", "dilation_", "pad_")
    )
    padded = [extent + 2 * pad for extent, pad in zip(extents, padding, strict=True)]
    out_extents = _output_extents(padded, kernel, stride, dilation, spare=0)
    output = Buffer(format, layout_shape("NDC1HWC0", (batch, cout, *out_extents), format))
    channels = ceil_div(cin, C0) * C0
    depth = channels * kernel[0] * kernel[1] * kernel[2]
    files = {
        "x": Buffer(format, layout_shape("NDC1HWC0", (batch, cin, *extents), format), "data/fmap.bin"),
        "w": Buffer(format, (depth // C0, ceil_div(cout, C0), C0, C0), "data/weight.bin"),
        "bias": Buffer(FLOAT16 if format == FLOAT16 else FLOAT32, (cout,), "data/bias.bin"),
    }

    def draw(seed: int) -> Data:
        rng = np.random.default_rng(seed)
        return {
            "x": to_layout(host.normal(rng, format, batch, cin, *extents), "NDC1HWC0"),
            "w": to_layout(host.normal(rng, format, cout, cin, *kernel), "FRACTAL_Z_3D").reshape(files["w"].shape),
            "bias": cast(rng.uniform(-0.1, 0.1, cout), files["bias"].format),
        }

    def operands(data: Data) -> tuple[np.ndarray, np.ndarray]:
        x = from_layout(data["x"], "NDC1HWC0", (batch, channels, *extents))
        return x, from_layout(data["w"], "FRACTAL_Z_3D", (cout, channels, *kernel))

    def device(data: Data) -> np.ndarray:
        return conv3d(*operands(data), data["bias"], stride, padding, dilation, chip=chip, reroute=False)

    def references(data: Data) -> Data:
        x, weights, bias = map(host.single, (*operands(data), data["bias"]))
        y = conv3d(x, weights, bias, stride, padding, dilation, chip=host.FUSED)
        return {"golden": host.single(to_layout(cast(y, format), "NDC1HWC0"))}

    files |= golden_file("data/golden.bin", *output.shape)
    notes = rebuilt_for("bfloat16", format != FLOAT16)
    layout = _stored_as("NDC1HWC0", (batch, cout, *out_extents))
    return Problem(draw, device, references, (output,), tolerance(depth), files=files, notes=notes, **layout)
