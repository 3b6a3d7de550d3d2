"""Exact sums of float64 vectors, for the few results that the quick kernels cannot prove."""

import math

from cubesim.engine.elementary import two_sum
from cubesim.formats.rounding import round_in_range
from cubesim.jit.flow import Variable, loop, repeat_while
from cubesim.jit.memory import Pointer
from cubesim.jit.values import F64, Value, constant, copysign, where

# Every rounding boundary of float32 and narrower lies on this grid.
_GRID_BITS = 27


class ExactSum:
    """Collects terms in `storage`, which needs room for all of them."""

    def __init__(self, storage: Pointer, start: Value) -> None:
        self._storage, self._lanes = storage, start.lanes
        self._count = Variable(0)
        # The sum is always `_head` plus the stored rounding errors, whose magnitudes add up to `_slack`.
        self._head, self._slack = Variable(start), Variable(constant(0, F64, start.lanes))

    def add(self, term: Value) -> None:
        self._absorb(self._storage + self._count.value * self._lanes, term, self._head)
        self._count.value += 1

    def result(self) -> Value:
        """A float64 that rounds as the exact sum does, in any mode, to 24 bits or fewer. Needs round-to-nearest."""
        plain = self._head.value
        self._refine_until(2.0 ** -(_GRID_BITS + 5))
        coarse = round_in_range(self._head.value, _GRID_BITS)
        self._head.value -= coarse
        self._refine_until(0.5)  # of the remainder, only the sign matters
        remainder = self._head.value
        nudged = coarse + where(remainder == 0, 0, copysign(coarse * 2.0**-40, remainder))
        return where(abs(plain) < math.inf, nudged, plain)

    def _absorb(self, slot: Pointer, term: Value, into: Variable) -> None:
        """Add a term and store the exact error of doing so."""
        into.value, error = two_sum(into.value, term)
        slot.store(error)
        self._slack.value += abs(error)

    def _refine_until(self, relative_slack: float) -> None:
        """Each pass over the errors shrinks them by a factor of about 2^50."""
        with repeat_while(lambda: (self._slack.value > abs(self._head.value) * relative_slack).any()):
            self._slack.value = 0
            carried = Variable(self._storage.load(self._lanes))
            for index in loop(1, self._count.value):
                slot = self._storage + (index - 1) * self._lanes
                self._absorb(slot, (slot + self._lanes).load(self._lanes), carried)
            self._absorb(self._storage + (self._count.value - 1) * self._lanes, carried.value, self._head)
