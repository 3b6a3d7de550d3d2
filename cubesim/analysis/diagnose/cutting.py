"""Cut a call into smaller ones.

No operator says how it may be cut, and a user's function could not. So its arguments are cut in each likely way, until
the smaller calls do give the simulated output.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cubesim.analysis.diagnose.subject import same_bits
from cubesim.formats.arrays import format_of
from cubesim.formats.blocks import ALL, Chunk, blocks, ceil_div
from cubesim.formats.mx import MXArray
from cubesim.ops.invocation import Invocation
from cubesim.ops.traits import Arguments, Roles
from cubesim.report.metrics import measure

_ALIGNMENTS = (64, 16)  # which keep tiles and blocks whole
_MOST_WAYS, _MOST_MIXES = 24, 4096
_FLOAT32_NOISE = 2.0**-17

# The axis to cut, by argument.
Way = dict[str, int]


class Subcall(NamedTuple):
    """`invocation` gives `output[chunk]`."""

    chunk: Chunk
    invocation: Invocation
    pieces: tuple[tuple[str, Chunk], ...] = ()  # the indices that were applied to each argument, in turn

    def changed(self, changes: Arguments) -> Invocation:
        """With changes to the whole call's arguments, which keep their shapes."""
        changes = dict(changes)
        for name, index in self.pieces:
            if name in changes:
                changes[name] = _piece_of(changes[name], index)
        return self.invocation.changed(**changes)

    def of(self, output: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.atleast_1d(output)[self.chunk])


def cut(subcall: Subcall, simulated: np.ndarray, count: int) -> Iterator[Subcall]:
    """Into `count` or more, along batch axes first and then along the longest."""
    shape = simulated[subcall.chunk].shape
    axes = sorted(range(len(shape)), key=lambda axis: 0 if axis < len(shape) - 2 else 1 + 1 / max(shape[axis], 1))
    for axis in (axis for axis in axes if min(count, shape[axis]) > 1):
        for way in itertools.islice(_ways(subcall.invocation, shape, axis), _MOST_WAYS):
            if found := _cut_this_way(subcall, simulated, axis, way, count):
                for each in found:
                    yield from cut(each, simulated, ceil_div(count, len(found)))
                return
    yield subcall


def _ways(invocation: Invocation, shape: tuple[int, ...], axis: int) -> Iterator[Way]:
    """Each argument is left whole, or cut along an axis that may stand for this one. The likeliest come first."""

    def likely_axes(x: Any) -> Iterator[int | None]:
        own = shape_of(x)
        aligned = [each for each in (axis - len(shape) + len(own), axis) if 0 <= each < len(own)]
        # Several heads or channels may share one key head or scale.
        yield from dict.fromkeys(each for each in aligned if own[each] > 1 and not shape[axis] % own[each])
        yield None
        yield from (each for each, extent in enumerate(own) if extent == shape[axis] and each not in aligned)

    choices = {name: list(enumerate(likely_axes(x))) for name, x in invocation.arguments.items()}
    for mix in sorted(itertools.islice(itertools.product(*choices.values()), _MOST_MIXES), key=_unlikeliness):
        if way := {name: own for name, (_, own) in zip(choices, mix, strict=True) if own is not None}:
            yield way


def _unlikeliness(mix: tuple[tuple[int, int | None], ...]) -> int:
    return sum(rank for rank, _ in mix)


def _cut_this_way(subcall: Subcall, simulated: np.ndarray, axis: int, way: Way, count: int) -> list[Subcall]:
    """Nothing, unless every one of them gives its chunk of the simulated output."""
    whole, span = subcall.invocation, subcall.chunk[axis]
    extent = span.stop - span.start
    extents = {name: shape_of(whole.arguments[name])[own] for name, own in way.items()}
    shared, length = math.lcm(*(extent // own for own in extents.values())), max(extent // count, 1)
    step = math.lcm(shared, next((each for each in _ALIGNMENTS if each <= length), 1))
    found, any_order = [], _is_independent(whole.call.roles, axis - simulated.ndim)
    for piece in blocks(extent, max(length // step, 1) * step) if step < extent else ():
        chunk = _along(subcall.chunk, axis, slice(span.start + piece.start, span.start + piece.stop))
        expected = simulated[chunk]
        indices = {
            name: (*[ALL] * way[name], slice(piece.start * own // extent, piece.stop * own // extent))
            for name, own in extents.items()
        }
        try:
            invocation = whole.changed(
                **{name: _piece_of(whole.arguments[name], index) for name, index in indices.items()}
            )
            invocation = replace(invocation, part=whole.part and whole.part._replace(shape=expected.shape))
            if invocation.plan.shape != expected.shape or not gives(invocation, expected, any_order):
                return []
        except Exception:  # a user's function may refuse other shapes in any way
            return []
        found.append(Subcall(chunk, invocation, (*subcall.pieces, *indices.items())))
    return found


def _is_independent(roles: Roles, axis: int) -> bool:
    """Along this axis, counted from the end. Positions and queries may meet as faintly as orders differ."""
    if roles.factors:
        return axis < -roles.image_rank
    return -axis <= len(roles.axes) and roles.axes[axis] in ("batch", "head")


def gives(invocation: Invocation, expected: np.ndarray, any_order: bool) -> bool:
    """Bit for bit; or with `any_order`, as one of the cube's operators sums in its own shape's order."""
    output, format = invocation.run(), format_of(expected, "the output")
    if same_bits(output, expected):
        return True
    if not any_order or invocation.plan.kind is None or invocation.call.tape is not None or format.is_integer:
        return False
    gap, noise = measure(output, expected), max(2.0 ** -(format.fraction_bits + 2), _FLOAT32_NOISE)
    return gap.relative_l2 < noise and gap.max_error <= 4 * noise * gap.reference_max


def _along(chunk: Chunk, axis: int, span: slice) -> Chunk:
    return *chunk[:axis], span, *chunk[axis + 1 :]


def _piece_of(x: Any, index: Chunk) -> Any:
    return type(x)(_piece_of(each, index) for each in x) if isinstance(x, tuple | list) else x[index]


def shape_of(x: Any) -> tuple[int, ...]:
    """Of an array or of all in a list, such as experts' weights. It is empty for what cannot be cut."""
    if isinstance(x, tuple | list):
        shapes = set(map(shape_of, x))
        return shapes.pop() if len(shapes) == 1 else ()
    return x.shape if isinstance(x, np.ndarray | MXArray) else ()
