"""Guesses that a buffer was read, or the output written, at the wrong addresses."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.guess import Buffer, Guess, buffers_of
from cubesim.analysis.diagnose.causes.mismatch import TILE_SIZES, Mismatch
from cubesim.formats.arrays import bits_of
from cubesim.formats.blocks import round_up
from cubesim.hardware.layouts import from_layout, layout_shape, to_layout
from cubesim.ops.invocation import Invocation

_ALIGNMENTS = (8, 16, 32, 64, 128, 256, 512)


def operands(invocation: Invocation) -> Iterator[Buffer]:
    """The arrays that hold data, as opposed to indices, and are more than a vector of scales or addends."""
    roles = invocation.call.roles
    for buffer in buffers_of(invocation):
        x = buffer.array
        is_index = x.dtype.kind in "iu" and x.itemsize > 2 and buffer.name not in roles.summands
        is_vector = buffer.name in (*roles.scales, *roles.addends) and max(x.shape, default=1) == x.size
        if x.size > 1 and not is_index and not is_vector:
            yield buffer


def _guess(
    invocation: Invocation, buffer: Buffer, cause: Cause, explanation: str, *change: Callable[..., np.ndarray] | object
) -> Guess:
    """A scale, a bias or a mask that is misread has a cause of its own."""
    roles = invocation.call.roles
    if buffer.name in roles.scales:
        cause = Cause.MISPLACED_SCALE
    elif buffer.name in roles.addends and roles.factors:
        cause = Cause.MISPLACED_BIAS
    elif buffer.array.dtype == bool:
        cause = Cause.WRONG_MASK
    return buffer.guess(cause, explanation, *change)  # type: ignore[arg-type]


def _layouts_for(x: np.ndarray, kind: str) -> dict[str, bool]:
    """The layouts that a "matrix", "image" or "filter" could be mistaken for, and whether each is blocked."""
    if x.dtype == bool:
        return {}
    if kind == "matrix" or x.ndim < 3:
        return {"transposed": False, "zN": True, "nZ": True, "zZ": True, "nN": True, "L0C": True} if x.ndim > 1 else {}
    blocked = {"image": ("NC1HWC0", "NDC1HWC0"), "filter": ("FRACTAL_Z", "FRACTAL_Z_3D")}[kind]
    return {"NDHWC": False, blocked[1]: True} if x.ndim == 5 else {"NHWC": False, blocked[0]: True}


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


def layouts(invocation: Invocation) -> Iterator[Guess]:
    kinds = dict(zip(invocation.call.roles.factors, invocation.call.roles.layouts, strict=False))
    for buffer in operands(invocation):
        name, kind = buffer.name, kinds.get(buffer.name, "matrix")
        for layout, blocked in _layouts_for(buffer.array, kind).items():
            guess = partial(_guess, invocation, buffer, Cause.FRACTAL_OPERAND if blocked else Cause.TRANSPOSED_OPERAND)
            plain, other = (
                "row-major" if kind == "matrix" else "channels-first",
                layout.replace("transposed", "column-major"),
            )
            yield guess(f"Operand {name} was stored {other} but read {plain}", _stored_as, layout)
            yield guess(f"Operand {name} was stored {plain} but read {other}", _read_as, layout)


def output_layouts(mismatch: Mismatch) -> Iterator[Guess]:
    expected, image_rank = mismatch.expected, mismatch.invocation.call.roles.image_rank if mismatch.invocation else 0
    if mismatch.wrong.flat[0] or np.count_nonzero(mismatch.wrong) < expected.size / 4:
        return  # every layout moves most elements, but not the first
    for layout, blocked in _layouts_for(expected, "image" if image_rank else "matrix").items():
        cause = Cause.FRACTAL_OUTPUT if blocked else Cause.TRANSPOSED_OUTPUT
        explanation = "The output is transposed" if layout == "transposed" else f"The output is in layout {layout}"
        usual = 16 if layout == "L0C" else 256 // mismatch.format.bits
        yield Guess(cause, explanation, run=partial(_stored_as, layout, expected, usual))
        if blocked and usual != 16:
            yield Guess(cause, f"{explanation}, with C0 = 16", run=partial(_stored_as, layout, expected, 16))
    for first in range(expected.ndim - 2):
        for stored in (True, False):
            cause = Cause.WRONG_BATCH if first + 3 < expected.ndim and not image_rank else Cause.TRANSPOSED_OUTPUT
            yield Guess(
                cause,
                f"The output has its axes {first} and {first + 1} exchanged",
                run=partial(_axes_swapped, first, first + 1, stored, expected),
            )


def taken(axis: int, indices: np.ndarray, x: np.ndarray) -> np.ndarray:
    return bits_of(x).take(indices, axis, mode="clip").view(x.dtype)


def batches(invocation: Invocation) -> Iterator[Guess]:
    everything = list(operands(invocation))
    for buffer in everything:
        x, name = buffer.array, buffer.name
        guess = partial(_guess, invocation, buffer)
        for axis in (axis for axis in range(x.ndim - 2) if x.shape[axis] > 1):
            own, names = np.arange(x.shape[axis]), invocation.call.roles.axes
            cause = Cause.WRONG_HEAD if len(names) == x.ndim and names[axis] == "head" else Cause.WRONG_BATCH
            for words, indices in (
                ("index 0", 0 * own),
                ("the next index", np.roll(own, -1)),
                ("the index before", np.roll(own, 1)),
            ):
                yield guess(cause, f"Along its axis {axis}, {name} was read at {words}", taken, axis, indices)
        for first in range(x.ndim - 2):
            for stored, words in ((True, "stored"), (False, "read")):
                cause = Cause.WRONG_BATCH if first + 3 < x.ndim else Cause.TRANSPOSED_OPERAND
                yield guess(
                    cause,
                    f"Operand {name} was {words} with its axes {first} and {first + 1} exchanged",
                    _axes_swapped,
                    first,
                    first + 1,
                    stored,
                )


def _flat(x: np.ndarray, before: int, after: int) -> np.ndarray:
    return np.pad(bits_of(x).reshape(-1), (before, max(after, 0)))


def _read_with_stride(stride: int, x: np.ndarray) -> np.ndarray:
    """Each matrix starts where it should, and zeros follow the last."""
    (height, width), size = x.shape[-2:], x.itemsize
    rows = min(height, x.size // stride + 1)  # the rest lie wholly beyond the buffer
    flat, out = _flat(x, 0, rows * stride + width - height * width), np.zeros(x.shape, f"u{size}")
    view = np.ndarray(
        (x.size // (height * width), rows, width), flat.dtype, flat, 0, (height * width * size, stride * size, size)
    )
    out.reshape(-1, height, width)[:, :rows] = view
    return out.view(x.dtype)


def _stored_with_stride(stride: int, x: np.ndarray) -> np.ndarray:
    rows = bits_of(x).reshape(-1, x.shape[-1])[: x.size // stride + 1]
    return np.pad(rows, [(0, 0), (0, stride - x.shape[-1])]).reshape(-1)[: x.size].reshape(x.shape).view(x.dtype)


def strides(invocation: Invocation) -> Iterator[Guess]:
    extents = {extent for buffer in operands(invocation) for extent in buffer.array.shape[-2:]}
    for buffer in (each for each in operands(invocation) if each.array.ndim > 1 and each.array.shape[-2] > 1):
        width, guess = buffer.array.shape[-1], partial(_guess, invocation, buffer, Cause.WRONG_STRIDE)
        padded = {round_up(width, size) for size in _ALIGNMENTS if size <= 8 * width} - {width}
        others = {
            width - 1,
            width + 1,
            width + 8,
            width + 16,
            width + 32,
            width // 2,
            2 * width,
            width // 16 * 16,
            *extents,
            *(size for size in TILE_SIZES[:5] if size < width),
        }
        for stride in (*sorted(padded), *sorted(others - padded - {0, width})):
            yield guess(
                f"The rows of {buffer.name} were read {stride} elements apart, not {width}", _read_with_stride, stride
            )
        for stride in sorted(padded):
            yield guess(
                f"The rows of {buffer.name} were padded to {stride} elements, but read {width} apart",
                _stored_with_stride,
                stride,
            )


def shifted(shift: int, x: np.ndarray) -> np.ndarray:
    """Read `shift` elements too far on, with zeros beyond the buffer."""
    return _flat(x, max(-shift, 0), shift)[max(shift, 0) :][: x.size].reshape(x.shape).view(x.dtype)


def offsets(invocation: Invocation) -> Iterator[Guess]:
    everything, solved = list(operands(invocation)), bool(invocation.call.roles.factors and invocation.call.products)
    for buffer in everything:
        x, name, guess = buffer.array, buffer.name, partial(_guess, invocation, buffer)
        width = x.shape[-1]
        for shift in (
            sign * size for size in dict.fromkeys((1, width, 2, 4, 8, 16, 32)) for sign in (1, -1) if size < x.size
        ):
            explanation = (
                f"Operand {name} was read {abs(shift)} element{'s' if abs(shift) > 1 else ''} too "
                f"{'far on' if shift > 0 else 'early'}"
            )
            yield guess(Cause.WRONG_OFFSET, explanation, shifted, shift)
        for axis in range(-min(x.ndim, 2), 0):
            for size in (size for size in (1, *TILE_SIZES) if size < x.shape[axis]):
                explanation = (
                    f"Every tile read the first {size} {('row', 'column')[axis]}{'s' if size > 1 else ''} of {name}"
                )
                yield guess(Cause.WRONG_OFFSET, explanation, taken, axis, np.arange(x.shape[axis]) % size)
    if solved or len(everything) < 2:
        return  # the blocks of a product are solved for, and a lone operand's show as moved results
    for buffer in everything:
        x = buffer.array
        for size in sorted(
            {unit << power for unit in (64, x.shape[-1]) for power in range(9) if unit << power < x.size}
        ):
            for shift, words in ((-size, "still held the tile before"), (size, "already held the next tile")):
                explanation = f"The buffer of {buffer.name} {words}, {size} elements away"
                yield replace(_guess(invocation, buffer, Cause.STALE_BUFFER, explanation, shifted, shift), freedom=4)


def _zeroed(ks: slice, x: np.ndarray) -> np.ndarray:
    copy = x.copy()
    bits_of(copy)[..., ks] = 0
    return copy


def short_sums(invocation: Invocation) -> Iterator[Guess]:
    """Where the single products are not to be had: the first K block, the last, and all but the last."""
    roles = invocation.call.roles
    for buffer in (each for each in operands(invocation) if each.name in roles.factors[:1] or not roles.factors):
        k = buffer.array.shape[-1]
        tails = {((k - 1) // size * size, k) for size in (1, 8, *TILE_SIZES)}
        others = (
            {(0, size) for size in TILE_SIZES}
            | {(0, start) for start, _ in tails}
            | {(size, 2 * size) for size in TILE_SIZES}
        )
        for start, stop in (
            each for each in sorted(tails | others if roles.factors else tails) if 0 < each[1] - each[0] < k >= each[1]
        ):
            words = (
                f"The terms of k = {start}:{stop} of {k}"
                if roles.factors
                else f"Columns {start}:{stop} of {k} of {buffer.name}"
            )
            absent = replace(
                buffer.guess(Cause.DROPPED_K_RANGE, f"{words} are missing", _zeroed, slice(start, stop)), freedom=4
            )
            yield absent
            if roles.factors:
                yield replace(
                    absent,
                    cause=Cause.DOUBLED_K_RANGE,
                    explanation=f"{words} were added twice",
                    baseline=dict,
                    weight=-1,
                )
