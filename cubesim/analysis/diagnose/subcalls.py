"""A large call as several smaller ones, since float64 and its errors take many times the memory of an output."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cubesim.analysis.diagnose.cutting import Subcall, cut, gives, shape_of
from cubesim.analysis.diagnose.subject import same_bits
from cubesim.errors import CubeSimError
from cubesim.formats.blocks import ceil_div
from cubesim.formats.mx import MXArray
from cubesim.hardware.chip import Chip
from cubesim.hardware.sparsity import SparseWeights
from cubesim.ops.compose import Composition
from cubesim.ops.compose.tape import leaves
from cubesim.ops.invocation import Invocation
from cubesim.ops.traits import Arguments, Route

_TIMES_THE_CALL, _SMALL_CALL_BYTES = 4, 8 << 20
# For each element of the results: what judging takes, and what the several subcalls take that a search keeps at hand.
_WHOLE_BYTES, _SUBCALL_BYTES = 32, 64
_KEPT = 4

T = TypeVar("T")


class Room(NamedTuple):
    """The memory that the analysis of a call may take."""

    operand_bytes: int
    result_bytes: int
    elements: int  # of all its results, or of a composition's largest step

    @classmethod
    def of(cls, invocation: Invocation, results: list[Any]) -> "Room":
        """`results` have a shape and a format."""
        sizes = [math.prod(each.shape) for each in results]
        result_bytes = sum(size * each.format.dtype.itemsize for size, each in zip(sizes, results, strict=True))
        tape = invocation.call.tape
        steps = [math.prod(entry.plan.shape) for entry in tape.entries if entry.plan] if tape else []
        return cls(sum(map(_bytes_of, invocation.arguments.values())), result_bytes, max([sum(sizes), *steps]))

    def holds(self, bytes_per_element: int) -> bool:
        return bytes_per_element * self.elements <= self._beside_simulation

    @property
    def subcalls(self) -> int:
        """How many it takes to stay within it."""
        if self.holds(_WHOLE_BYTES):
            return 1
        for_guess_and_masks = self.result_bytes + 2 * self.elements
        spare = max(self._beside_simulation - for_guess_and_masks, self.result_bytes // 2)
        return max(ceil_div(_SUBCALL_BYTES * self.elements, spare), _KEPT)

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
        return [self._whole] if is_opaque else list(cut(self._whole, np.atleast_1d(self.simulated), self.room.subcalls))

    def are_current(self) -> bool:
        """Whether they still give the simulated output, which they do not if an operand has been written to."""
        if len(self.all) == 1:
            return same_bits(np.asarray(self.invocation.run()), self.simulated)
        return all(gives(each.invocation, self.simulated[each.chunk], any_order=True) for each in self.all)

    def can_take(self, changes: Arguments) -> bool:
        """Whether these changes leave the cut as it is. An axis, a mode or a length may not."""

        def can_take(name: str, x: Any) -> bool:
            given = self.invocation.with_defaults.get(name)
            is_value = bool(shape_of(x)) or isinstance(x, float | Chip) or isinstance(given, float)
            return is_value and shape_of(x) == shape_of(given)

        return len(self.all) > 1 and all(can_take(*each) for each in changes.items())

    def route_to(self, output: np.ndarray) -> Route | None:
        """The first legal route that gives these bits. One that computes in its own way does so by subcalls."""

        def matches(subcall: Subcall, route: Route) -> bool:
            own = subcall.invocation
            routes = [route] if own is self.invocation else (each for each in own.routes() if each.name == route.name)
            results = (np.atleast_1d(own.result_of(each)) for each in routes)
            return any(same_bits(result, np.atleast_1d(output)[subcall.chunk]) for result in results)

        for route in self.invocation.routes():
            with suppress(CubeSimError):  # the operator has no such variant for these operands
                subcalls = self.all if route.run else [self._whole]
                if not route.convention and all(matches(each, route) for each in subcalls):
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


def _bytes_of(argument: Any) -> int:
    held = (leaves(vars(x)) if isinstance(x, MXArray | SparseWeights) else [x] for x in leaves(argument))
    return sum(x.nbytes for x in itertools.chain.from_iterable(held) if isinstance(x, np.ndarray))
