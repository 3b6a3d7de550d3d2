"""Guesses that an operand was read, or the output written, in another layout."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.guess import Buffer, Guess, misreading, operands
from cubesim.analysis.diagnose.causes.mismatch import FRACTAL, Mismatch
from cubesim.hardware.layouts import from_layout, layout_shape, to_layout
from cubesim.ops.invocation import Invocation

_SMALL = 1 << 21  # elements


def _layouts_for(x: np.ndarray, kind: str) -> dict[str, bool]:
    """The layouts that a "matrix", "image" or "filter" could be mistaken for, and whether each is blocked."""
    if x.dtype == bool or x.ndim < 2:
        return {}
    if kind == "matrix" or x.ndim < 3:
        plain = {"transposed": False, **({"NHWC": False} if x.ndim == 4 else {})}
        fractal = ("zN", "nZ", "zZ", "nN", "L0C")
        return plain | {layout: True for layout in fractal if _is_affordable(layout, x)}
    blocked = {"image": ("NC1HWC0", "NDC1HWC0"), "filter": ("FRACTAL_Z", "FRACTAL_Z_3D")}[kind]
    plain_layout, layout = ("NDHWC", blocked[1]) if x.ndim == 5 else ("NHWC", blocked[0])
    return {plain_layout: False} | ({layout: True} if _is_affordable(layout, x) else {})


def _is_affordable(layout: str, x: np.ndarray) -> bool:
    """Fractals pad an axis of one element to 16."""
    return math.prod(layout_shape(layout, _with_axes(x, layout).shape, x.dtype)) <= max(2 * x.size, _SMALL)


def _stored_as(layout: str, x: np.ndarray, c0: int | None = None) -> np.ndarray:
    """What a row-major reader sees in a buffer that holds `x` in `layout`."""
    return to_layout(_with_axes(x, layout), layout, c0=c0).reshape(-1)[: x.size].reshape(x.shape)


def _read_as(layout: str, x: np.ndarray) -> np.ndarray:
    """What a reader of `layout` sees in a buffer that holds `x` row-major, with zeros beyond it."""
    shape = _with_axes(x, layout).shape
    buffer = np.zeros(layout_shape(layout, shape, x.dtype), x.dtype)
    buffer.reshape(-1)[: x.size] = x.reshape(-1)
    return from_layout(buffer, layout, shape).reshape(x.shape)


def _with_axes(x: np.ndarray, layout: str) -> np.ndarray:
    """A 1-D convolution is a 2-D one of height 1."""
    return x[:, :, None] if x.ndim == 3 and layout in ("NHWC", "NC1HWC0", "FRACTAL_Z") else x


def _axes_swapped(first: int, second: int, stored: bool, x: np.ndarray) -> np.ndarray:
    if stored:
        return x.swapaxes(first, second).reshape(x.shape)
    return x.reshape(x.swapaxes(first, second).shape).swapaxes(first, second)


def operand_layouts(invocation: Invocation) -> Iterator[Guess]:
    kinds = dict(zip(invocation.call.roles.factors, invocation.call.roles.layouts, strict=False))
    for buffer in operands(invocation):
        name, kind = buffer.name, kinds.get(buffer.name, "matrix")
        for layout, blocked in _layouts_for(buffer.array, kind).items():
            guess = misreading(invocation, buffer, Cause.FRACTAL_OPERAND if blocked else Cause.TRANSPOSED_OPERAND)
            plain = "row-major" if kind == "matrix" else "channels-first"
            other = "column-major" if layout == "transposed" else layout
            yield guess(f"Operand {name} was stored {other} but read {plain}", _stored_as, layout)
            yield guess(f"Operand {name} was stored {plain} but read {other}", _read_as, layout)
        yield from _axis_orders(invocation, buffer)


def output_layouts(mismatch: Mismatch) -> Iterator[Guess]:
    expected, image_rank = mismatch.expected, mismatch.roles.image_rank
    if mismatch.wrong.flat[0] or np.count_nonzero(mismatch.wrong) < expected.size / 4:
        return  # every layout moves most elements, but not the first
    for layout, blocked in _layouts_for(expected, "image" if image_rank else "matrix").items():
        cause = Cause.FRACTAL_OUTPUT if blocked else Cause.TRANSPOSED_OUTPUT
        explanation = "The output is transposed" if layout == "transposed" else f"The output is in layout {layout}"
        usual = 16 if layout == "L0C" else 256 // mismatch.format.bits
        yield Guess(cause, explanation, run=partial(_stored_as, layout, expected, usual))
        if blocked and usual != 16:
            yield Guess(cause, f"{explanation}, with C0 = 16", run=partial(_stored_as, layout, expected, 16))
    if expected.ndim == 2 and not expected.shape[1] % FRACTAL and len(expected) % FRACTAL:
        run = partial(np.swapaxes, expected.reshape(len(expected), -1, FRACTAL), 0, 1)
        yield Guess(
            Cause.FRACTAL_OUTPUT,
            "The output is in layout zN, without padding",
            run=lambda: run().reshape(expected.shape),
        )
    for first in range(expected.ndim - (1 if image_rank else 2)):
        for stored in (True, False):
            cause = Cause.WRONG_BATCH if first + 3 < expected.ndim and not image_rank else Cause.TRANSPOSED_OUTPUT
            yield Guess(
                cause,
                f"The output has its axes {first} and {first + 1} exchanged",
                run=partial(_axes_swapped, first, first + 1, stored, expected),
            )


def _axis_orders(invocation: Invocation, buffer: Buffer) -> Iterator[Guess]:
    rank = buffer.array.ndim
    for first in range(rank - 2):
        guess = misreading(invocation, buffer, Cause.WRONG_BATCH if first + 3 < rank else Cause.TRANSPOSED_OPERAND)
        for stored, words in ((True, "stored"), (False, "read")):
            explanation = f"Operand {buffer.name} was {words} with its axes {first} and {first + 1} exchanged"
            yield guess(explanation, _axes_swapped, first, first + 1, stored)
