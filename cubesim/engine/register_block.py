"""The products of one group, for a block of accumulators that stays in registers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Protocol

from cubesim.engine.arithmetic import MX_BLOCK, Arithmetic
from cubesim.engine.exact_sum import ExactSum
from cubesim.engine.integers import dot, unbiased_dot
from cubesim.engine.steps import Cells
from cubesim.hardware.accumulation import Window
from cubesim.jit.flow import Variable, loop
from cubesim.jit.memory import Pointer
from cubesim.jit.target import target
from cubesim.jit.values import F32, F64, I32, I64, Type, Value, constant, copysign, fma, maximum, minimum, where

# With fewer accumulators than this, each multiply-add waits for the one before it.
_ENOUGH_CHAINS = 8


class Grade(Enum):
    QUICK = auto()  # for ordinary values; its sums may round
    GENERAL = auto()  # for any values; its sums may round
    EXACT = auto()  # for any values, one vector at a time; its sums are exact


class Columns(Protocol):
    """The columns of B that a register block meets. A row of them is one long vector."""

    k_per_read: int
    has_scales: bool  # MX scales that are not yet in the elements

    def prepare(self, k: Value) -> None:
        """Comes before each step."""

    def read(self, first: Value, index: Value) -> list[Value]:
        """The rows for `k_per_read` of K, after `index` such reads from `first` on."""

    def scale(self, k: Value) -> Value:
        """The scales of the block that starts here."""


@dataclass
class RegisterBlock:
    """A `steps.Group`: `length` products from K = `first` on."""

    arithmetic: Arithmetic
    grade: Grade
    a_rows: list[Pointer]
    b: Columns
    vectors: int
    lanes: int
    type: Type
    storage: Pointer
    first: Value
    length: Value | int

    @property
    def ordinary(self) -> bool:
        return self.grade is Grade.QUICK

    def fold(
        self,
        start: Cells,
        update: Callable[[int, Value, Value, Value], Value],
        prepare: Callable[[Value, int], Value] | None = None,
    ) -> Cells:
        def operand(x: Value, side: int) -> Value:
            x = x if x.type == I32 else x.to(self.type)
            return prepare(x, side) if prepare else x

        states, reads = [Variable(value) for value in start], self.length // self.b.k_per_read
        a_rows = [row + self.arithmetic.packed_length(self.first) for row in self.a_rows]
        small_body = self.ordinary and not isinstance(self.arithmetic.model, Window)
        unroll = 2 if small_body and isinstance(reads, int) and reads % 2 == 0 and reads > 2 else 1
        for first_read in loop(0, reads, unroll):
            values = [state.value for state in states]
            for read in (first_read + i for i in range(unroll)):
                b_rows = self.b.read(self.first, read)
                for k, b_row in enumerate(b_rows):
                    bs = [operand(b, 1) for b in self._registers(b_row)]
                    for i, row in enumerate(a_rows):
                        a = operand(row[read * len(b_rows) + k].splat(self.lanes), 0)
                        for cell, b in enumerate(bs, i * self.vectors):
                            values[cell] = update(cell, values[cell], a, b)
            for state, value in zip(states, values, strict=True):
                state.value = value
        return [state.value for state in states]

    def product(self, a: Value, b: Value) -> Value:
        product, model = a * b, self.arithmetic.model
        if self.ordinary or model is None or not model.products_overflow:
            return product
        return where(abs(product) >= 2.0**128, copysign(math.inf, product), product)

    def sum(self, start: Cells) -> Cells:
        if self.arithmetic.integer:
            return self._integer_sum(start)
        if self.b.has_scales:
            return self._sum_by_blocks(start)
        if self.grade is Grade.EXACT:
            total = ExactSum(self.storage, *start)

            def collect(_: int, unused: Value, a: Value, b: Value) -> Value:
                total.add(self.product(a, b))
                return unused

            self.fold(start, collect)
            return [total.result()]
        if self.ordinary and len(start) < _ENOUGH_CHAINS and self.type == F64 and self.arithmetic.model:
            # The proof allows any order, and summed from zero, groups need not wait for each other.
            return [c + s for c, s in zip(start, self._float_sum(self._zeros(F64)), strict=True)]
        return self._float_sum(start)

    def add(self, x: Value, y: Value) -> Value:
        return self._total([x, y])

    def _total(self, terms: list[Value]) -> Value:
        if self.grade is not Grade.EXACT:
            return sum(terms[1:], terms[0])
        total = ExactSum(self.storage, terms[0])
        for term in terms[1:]:
            total.add(term)
        return total.result()

    def _float_sum(self, start: Cells) -> Cells:
        if self.ordinary and target().has("fma"):
            return self.fold(start, lambda _, total, a, b: fma(a, b, total))
        return self.fold(start, lambda _, total, a, b: total + self.product(a, b))

    def _integer_sum(self, start: Cells) -> Cells:
        if self.ordinary:
            return self.fold(start, lambda _, total, a, b: dot(total, a, b))
        sums = self.fold(self._zeros(I32), lambda _, total, a, b: unbiased_dot(total, a, b))
        wide = [c.to(I64) + s.to(I64) for c, s in zip(start, sums, strict=True)]
        return [minimum(maximum(total, -(2**31)), 2**31 - 1).to(I32) for total in wide]

    def _sum_by_blocks(self, start: Cells) -> Cells:
        assert isinstance(self.length, int)
        blocks = [replace(self, first=self.first + k, length=MX_BLOCK) for k in range(0, self.length, MX_BLOCK)]
        return [self._total(list(terms)) for terms in zip(start, *[each._scaled_sum() for each in blocks], strict=True)]

    def _scaled_sum(self) -> Cells:
        """The sum of one MX block, times the scales that its elements lack."""
        b_scales = [scale.to(self.type) for scale in self._registers(self.b.scale(self.first))]
        if not self.arithmetic.sums_blocks_as_integers:
            return [s * b_scales[i % self.vectors] for i, s in enumerate(self._float_sum(self._zeros(self.type)))]
        words = MX_BLOCK // self.arithmetic.products_per_element
        extras = [row + (self.arithmetic.packed_length(self.first) + words) for row in self.a_rows]
        if self.ordinary:
            start = [each[1].splat(self.lanes) for each in extras for _ in b_scales]
            sums = self.fold(start, lambda _, total, a, b: dot(total, a, b))
        else:
            sums = self.fold(self._zeros(I32), lambda _, total, a, b: unbiased_dot(total, a, b))
        scales = [each[0].view(F32).to(self.type) * b_scale for each in extras for b_scale in b_scales]
        return [total.to(self.type) * scale for total, scale in zip(sums, scales, strict=True)]

    def _registers(self, row: Value) -> list[Value]:
        return [row.shuffle(range(i, i + self.lanes)) for i in range(0, row.lanes, self.lanes)]

    def _zeros(self, type: Type) -> Cells:
        return [constant(0, type, self.lanes)] * (len(self.a_rows) * self.vectors)
