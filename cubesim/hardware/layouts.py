"""The device's blocked memory layouts, in both directions."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cubesim.errors import as_integer, invalid
from cubesim.formats.arguments import as_shape
from cubesim.formats.arrays import allocate, as_array, bits_of, format_of, tensors_in_tensors_out
from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import Format, get_format
from cubesim.jit.elementwise import copy

FRACTAL_ROWS = 16
_CHANNEL_BLOCK_BITS = 256


@dataclass(frozen=True)
class Layout:
    """A row-major order of axes, some of which are cut into blocks: `c1` counts blocks of `c`, `c0` is inside one."""

    name: str
    axes: str  # the logical tensor's, a letter each
    order: str
    by_c0: str = ""  # the axis cut into blocks of C0 elements
    by_16: str = ""
    batched: bool = False  # whether more axes may come first
    c0: int | None = None  # None for as many elements as fill 32 bytes


LAYOUTS = {
    layout.name: layout
    for layout in (
        Layout("ND", "", "", batched=True),
        Layout("transposed", "rc", "c r", batched=True),
        Layout("zN", "rc", "c1 r1 r0 c0", "c", "r", batched=True),
        Layout("nZ", "rc", "r1 c1 c0 r0", "r", "c", batched=True),
        Layout("zZ", "rc", "r1 c1 r0 c0", "c", "r", batched=True),
        Layout("nN", "rc", "c1 r1 c0 r0", "r", "c", batched=True),
        Layout("L0C", "rc", "c1 r1 r0 c0", "c", "r", batched=True, c0=16),
        Layout("NHWC", "nchw", "n h w c"),
        Layout("NDHWC", "ncdhw", "n d h w c"),
        Layout("NC1HWC0", "nchw", "n c1 h w c0", "c"),
        Layout("NDC1HWC0", "ncdhw", "n d c1 h w c0", "c"),
        Layout("FRACTAL_Z", "nchw", "c1 h w n1 n0 c0", "c", "n"),
        Layout("FRACTAL_Z_3D", "ncdhw", "d c1 h w n1 n0 c0", "c", "n"),
    )
}
# The vendor's manuals name the outer order first and CATLASS the inner one, so letter case tells Nz from nZ.
_CASED_NAMES = {**{name: name for name in LAYOUTS}, "Nz": "zN", "NZ": "zN", "Zn": "nZ"}
_CASELESS_NAMES = {
    **{name.lower(): name for name in LAYOUTS if name not in ("zN", "nZ")},
    **dict.fromkeys(("row_major", "rowmajor", "ncl", "nchw", "ncdhw"), "ND"),
    **dict.fromkeys(("column_major", "columnmajor"), "transposed"),
    "fractal_nz": "zN",
    "5hd": "NC1HWC0",
}


def get_layout(layout: Any) -> Layout:
    """The layout with this CATLASS or vendor name."""
    word = str(layout).strip()
    if name := _CASED_NAMES.get(word) or _CASELESS_NAMES.get(word.lower()):
        return LAYOUTS[name]
    if word.lower() in ("nz", "zn"):
        raise invalid(f"layout {word!r} is ambiguous: write zN (the vendor's Nz or FRACTAL_NZ) or nZ (the vendor's Zn)")
    raise invalid(f"layout must be one of {', '.join(LAYOUTS)}, got {layout!r}")


def layout_shape(layout: str, shape: Any, dtype: Any, *, c0: int | None = None) -> tuple[int, ...]:
    """The shape, padding included, in which `layout` stores a tensor of this logical shape and dtype."""
    return _Blocking(layout, as_shape(shape), get_format(dtype), c0).stored_shape


@tensors_in_tensors_out
def to_layout(x: Any, layout: str, *, c0: int | None = None) -> np.ndarray:
    """A contiguous copy of a matrix (batched or not) or an NCHW or NCDHW tensor in `layout`, padded with zero bits.

    `c0` replaces the block length, which is normally 32 bytes' worth. 4-bit elements stay one per byte, so the
    device's bytes are `pack_nibbles` of the result.
    """
    x = as_array(x, "x")
    format = format_of(x, "x")
    blocking = _Blocking(layout, x.shape, format, c0)
    stored = allocate(blocking.stored_shape, format)
    padded = bits_of(x)
    if blocking.padded_shape != x.shape:
        padded = np.zeros(blocking.padded_shape, padded.dtype)
        padded[tuple(map(slice, x.shape))] = bits_of(x)
    return copy(padded.reshape(blocking.split_shape).transpose(blocking.order), stored)


@tensors_in_tensors_out
def from_layout(stored: Any, layout: str, shape: Any, *, c0: int | None = None) -> np.ndarray:
    """The tensor of logical `shape` that `stored` holds in `layout`. `stored` may be flat; its padding is ignored.

    The result is a view of `stored` where strides can express the layout.
    """
    stored, shape = as_array(stored, "stored"), as_shape(shape)
    format = format_of(stored, "stored")
    blocking = _Blocking(layout, shape, format, c0)
    if stored.size != math.prod(blocking.stored_shape):
        raise invalid(
            f"{format} of shape {shape} in layout {layout} takes {math.prod(blocking.stored_shape)} elements, "
            f"as {blocking.stored_shape}; stored has {stored.size}"
        )
    split = bits_of(stored).reshape(blocking.stored_shape).transpose(np.argsort(blocking.order).tolist())
    unpadded: Any = (*map(slice, shape), ...)
    return split.reshape(blocking.padded_shape)[unpadded].view(format.dtype)


class _Blocking:
    """The steps from a logical shape to the stored one: pad, split the blocked axes, transpose."""

    def __init__(self, name: str, shape: tuple[int, ...], format: Format, c0: int | None) -> None:
        layout = get_layout(name)
        batch = len(shape) - len(layout.axes)
        if batch < 0 or (batch and not layout.batched):
            rank = f"{'at least ' if layout.batched else ''}{len(layout.axes)}"
            raise invalid(f"layout {layout.name} needs {rank} axes ({layout.axes.upper()}), got shape {shape}")
        c0 = layout.c0 or _CHANNEL_BLOCK_BITS // format.bits if c0 is None else as_integer(c0, "c0", 1)
        blocks = {layout.by_c0: c0, layout.by_16: FRACTAL_ROWS}
        parts: dict[str, int] = {}
        self.padded_shape = shape[:batch]
        for axis, extent in zip(layout.axes, shape[batch:], strict=True):
            block = blocks.get(axis, 1)
            count = ceil_div(extent, block)
            parts |= {f"{axis}1": count, f"{axis}0": block} if axis in blocks else {axis: extent}
            self.padded_shape += (count * block,)
        self.split_shape = (*shape[:batch], *parts.values())
        self.order = (*range(batch), *(batch + list(parts).index(part) for part in layout.order.split()))
        self.stored_shape = tuple(self.split_shape[axis] for axis in self.order)
