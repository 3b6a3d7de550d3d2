"""A large call as several smaller ones, since float64 and its errors take many times the memory of an output.

No operator says how it may be cut, and a user's function could not. So its arguments are cut in each likely way, until
the smaller calls do give the simulated output.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cubesim.analysis.diagnose.subject import same_bits
from cubesim.errors import CubeSimError
from cubesim.formats.arrays import format_of
from cubesim.formats.blocks import ALL, Chunk, blocks, ceil_div
from cubesim.formats.mx import MXArray
from cubesim.hardware.sparsity import SparseWeights
from cubesim.ops.compose import Composition
from cubesim.ops.compose.tape import leaves
from cubesim.ops.invocation import Invocation
from cubesim.ops.traits import Route
from cubesim.report.metrics import measure

_TIMES_THE_CALL, _SMALL_CALL_BYTES = 4, 8 << 20
# For each element of the results: what judging takes, and what the several subcalls take that a search keeps at hand.
_WHOLE_BYTES, _SUBCALL_BYTES = 32, 64
_ALIGNMENTS = (64, 16)  # which keep tiles and blocks whole
_MOST_WAYS, _KEPT = 64, 4
_FLOAT32_NOISE = 2.0**-17

T = TypeVar("T")
# The axis to cut, by argument.
Way = dict[str, int]


class Subcall(NamedTuple):
    """`invocation` gives `output[chunk]`."""

    chunk: Chunk
    invocation: Invocation

    def of(self, output: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.atleast_1d(output)[self.chunk])


class Room(NamedTuple):
    """The memory that the analysis of a call may take."""

    operand_bytes: int
    result_bytes: int
    elements: int  # of all its results

    @classmethod
    def of(cls, invocation: Invocation, results: list[Any]) -> "Room":
        """`results` have a shape and a format."""
        sizes = [math.prod(each.shape) for each in results]
        result_bytes = sum(size * each.format.dtype.itemsize for size, each in zip(sizes, results, strict=True))
        return cls(sum(map(_bytes_of, invocation.arguments.values())), result_bytes, sum(sizes))

    def holds(self, bytes_per_element: int) -> bool:
        return bytes_per_element * self.elements <= self._beside_simulation

    @property
    def subcalls(self) -> int:
        """How many it takes to stay within it."""
        if self.holds(_WHOLE_BYTES):
            return 1
        for_guess_and_masks = self.result_bytes + 2 * self.elements
        spare = max(self._beside_simulation - for_guess_and_masks, self.result_bytes // 2)
        return ceil_div(_SUBCALL_BYTES * self.elements, spare)

    @property
    def _beside_simulation(self) -> int:
        """And beside a changed copy of the operands."""
        total = _TIMES_THE_CALL * max(self.operand_bytes + self.result_bytes, _SMALL_CALL_BYTES)
        return total - self.result_bytes - 3 * self.operand_bytes // 2


@dataclass(frozen=True, eq=False)
class Subcalls:
    """The call itself, if it fits the room or cannot be cut. It is cut on first use."""

    invocation: Invocation
    simulated: np.ndarray
    room: Room

    def __iter__(self) -> Iterator[Subcall]:
        return iter(self.all)

    @cached_property
    def all(self) -> list[Subcall]:
        # A compiled kernel may not check its bounds.
        is_opaque = isinstance(self.invocation.operator, Composition) and self.invocation.call.tape is None
        return (
            [self._whole] if is_opaque else list(_cut(self._whole, np.atleast_1d(self.simulated), self.room.subcalls))
        )

    def route_to(self, output: np.ndarray) -> Route | None:
        """The first legal route that gives these bits. One that computes in its own way does so by subcalls."""

        def gives(subcall: Subcall, route: Route) -> bool:
            own = subcall.invocation
            routes = [route] if own is self.invocation else (each for each in own.routes() if each.name == route.name)
            results = (np.atleast_1d(own.result_of(each)) for each in routes)
            return any(same_bits(result, np.atleast_1d(output)[subcall.chunk]) for result in results)

        for route in self.invocation.routes():
            with suppress(CubeSimError):  # the operator has no such variant for these operands
                subcalls = self.all if route.run else [self._whole]
                if not route.convention and all(gives(each, route) for each in subcalls):
                    return route
        return None

    def on_demand(self, compute: Callable[[Subcall], T]) -> Callable[[int], T]:
        """By a subcall's number. The latest few results are kept."""
        return lru_cache(_KEPT)(lambda number: compute(self.all[number]))

    def gather(self, values_of: Callable[[int, np.ndarray], np.ndarray], points: np.ndarray) -> np.ndarray:
        """Values at flat indices into the whole output, by `values_of(a subcall's number, indices into its own)`."""
        if len(self.all) == 1:
            return values_of(0, points)
        places, values = np.stack(np.unravel_index(points.reshape(-1), self.simulated.shape)), np.empty(points.size)
        starts, stops = self._corners
        reached = (starts <= places.max(1, initial=0)) & (stops > places.min(1, initial=self.simulated.size))
        for number in np.flatnonzero(reached.all(1)).tolist():
            start, stop = starts[number, :, None], stops[number, :, None]
            if (inside := ((places >= start) & (places < stop)).all(0)).any():
                own = np.ravel_multi_index(tuple(places[:, inside] - start), tuple((stop - start).flat))
                values[inside] = values_of(number, own)
        return values.reshape(points.shape)

    @property
    def _whole(self) -> Subcall:
        return Subcall(tuple(slice(0, extent) for extent in self.simulated.shape or (1,)), self.invocation)

    @cached_property
    def _corners(self) -> np.ndarray:
        """[(start, stop), subcalls, axes]."""
        return np.array([[(span.start, span.stop) for span in each.chunk] for each in self.all]).transpose(2, 0, 1)


def _cut(subcall: Subcall, simulated: np.ndarray, count: int) -> Iterator[Subcall]:
    """Into `count` or more, along batch axes first and then along the longest."""
    shape = simulated[subcall.chunk].shape
    axes = sorted(range(len(shape)), key=lambda axis: 0 if axis < len(shape) - 2 else 1 + 1 / max(shape[axis], 1))
    for axis in (axis for axis in axes if min(count, shape[axis]) > 1):
        for way in itertools.islice(_ways(subcall.invocation, shape, axis), _MOST_WAYS):
            if found := _cut_this_way(subcall, simulated, axis, way, count):
                for each in found:
                    yield from _cut(each, simulated, ceil_div(count, len(found)))
                return
    yield subcall


def _ways(invocation: Invocation, shape: tuple[int, ...], axis: int) -> Iterator[Way]:
    """Each argument is left whole, or cut along an axis that may stand for this one. The likeliest come first."""

    def likely_axes(x: Any) -> Iterator[int | None]:
        own = _shape_of(x)
        aligned = [each for each in (axis - len(shape) + len(own), axis) if 0 <= each < len(own)]
        # Several heads or channels may share one key head or scale.
        yield from dict.fromkeys(each for each in aligned if own[each] > 1 and not shape[axis] % own[each])
        yield None
        yield from (each for each, extent in enumerate(own) if extent == shape[axis] and each not in aligned)

    choices = {name: list(enumerate(likely_axes(x))) for name, x in invocation.arguments.items()}
    for mix in sorted(itertools.islice(itertools.product(*choices.values()), _MOST_WAYS**2), key=_unlikeliness):
        if way := {name: own for name, (_, own) in zip(choices, mix, strict=True) if own is not None}:
            yield way


def _unlikeliness(mix: tuple[tuple[int, int | None], ...]) -> int:
    return sum(rank for rank, _ in mix)


def _cut_this_way(subcall: Subcall, simulated: np.ndarray, axis: int, way: Way, count: int) -> list[Subcall]:
    """Nothing, unless every one of them gives its chunk of the simulated output."""
    whole, span = subcall.invocation, subcall.chunk[axis]
    extent = span.stop - span.start
    extents = {name: _shape_of(whole.arguments[name])[own] for name, own in way.items()}
    shared, length = math.lcm(*(extent // own for own in extents.values())), max(extent // count, 1)
    step = math.lcm(shared, next((each for each in _ALIGNMENTS if each <= length), 1))
    found = []
    for piece in blocks(extent, max(length // step, 1) * step) if step < extent else ():
        chunk = _along(subcall.chunk, axis, slice(span.start + piece.start, span.start + piece.stop))
        expected = simulated[chunk]
        try:
            arguments = {
                name: _piece_of(
                    whole.arguments[name], way[name], *(end * own // extent for end in (piece.start, piece.stop))
                )
                for name, own in extents.items()
            }
            invocation = replace(
                whole.changed(**arguments), part=whole.part and whole.part._replace(shape=expected.shape)
            )
            if invocation.plan.shape != expected.shape or not _gives(invocation, expected):
                return []
        except Exception:  # a user's function may refuse other shapes in any way
            return []
        found.append(Subcall(chunk, invocation))
    return found


def _gives(invocation: Invocation, expected: np.ndarray) -> bool:
    """Bit for bit, or for a sum of float products, in the order that its own shape leads to."""
    output, format = invocation.run(), format_of(expected, "the output")
    if same_bits(output, expected):
        return True
    if not invocation.call.roles.factors or invocation.call.tape is not None or format.is_integer:
        return False
    return measure(output, expected).relative_l2 < max(2.0 ** -(format.fraction_bits + 2), _FLOAT32_NOISE)


def _along(chunk: Chunk, axis: int, span: slice) -> Chunk:
    return *chunk[:axis], span, *chunk[axis + 1 :]


def _piece_of(x: Any, axis: int, start: int, stop: int) -> Any:
    if isinstance(x, tuple | list):
        return type(x)(_piece_of(each, axis, start, stop) for each in x)
    return x[(*[ALL] * axis, slice(start, stop))]


def _shape_of(x: Any) -> tuple[int, ...]:
    """Of an array or of all in a list, such as experts' weights. It is empty for what cannot be cut."""
    if isinstance(x, tuple | list):
        shapes = set(map(_shape_of, x))
        return shapes.pop() if len(shapes) == 1 else ()
    return x.shape if isinstance(x, np.ndarray | MXArray) else ()


def _bytes_of(argument: Any) -> int:
    held = (leaves(vars(x)) if isinstance(x, MXArray | SparseWeights) else [x] for x in leaves(argument))
    return sum(x.nbytes for x in itertools.chain.from_iterable(held) if isinstance(x, np.ndarray))
