"""Sums of a few products, each of which shows one property of an adder.

Every probe cancels its large terms before it ends, and leaves a bit or two near `RESIDUE`. So the answer survives a
library that only writes float16 or bfloat16.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

from cubesim.formats.catalog import FLOAT16, FLOAT32, Format
from cubesim.formats.mx import BLOCK_SIZE
from cubesim.probe.kinds import Kind
from cubesim.probe.sets import ProbeSet, operand, values_of

RESIDUE = 2.0**-14
HALVES = (1, -1, 3)  # odd numbers of half units, whose roundings tell the five modes apart
FLOOR_TAILS = ((1,), (-1,), (1, -1))
SET_MULTIPLE = 64

_WIDEST_WINDOW = 50
_FLOOR_REACH = 32


class Term(NamedTuple):
    """A product. Unless it is `fixed`, powers of two may move between the factors so that both are normal."""

    a: float
    b: float = 1.0
    fixed: bool = False


Probe: TypeAlias = Mapping[int, float | Term]  # the non-zero products by their position in K


@dataclass(frozen=True)
class Questions:
    """The probes for one kind. `n` is how many bits the residue lies below the large terms."""

    kind: Kind

    @property
    def pitch(self) -> int:
        """K per position. fp4 has so little range that each term needs a scale of its own."""
        return BLOCK_SIZE if self.kind.a.bits == 4 else 1

    @property
    def later(self) -> int:
        """A position that lies beyond the first group."""
        return self.kind.max_group // self.pitch

    @property
    def spans(self) -> range:
        reach = _WIDEST_WINDOW if self.pitch > 1 else self.kind.top_exponent - int(math.log2(RESIDUE))
        return range(1, min(reach, _WIDEST_WINDOW) + 1)

    @property
    def large(self) -> float:
        return RESIDUE * 2.0 ** self.spans[-1]

    @property
    def accumulators(self) -> tuple[Format, ...]:
        """Only operands that lack float32's range are summed in float16."""
        return (FLOAT32,) if self.kind.a.exponent_bits == 8 or self.kind.scaled else (FLOAT32, FLOAT16)

    def held_until(self, position: int) -> Probe:
        """The residue survives only if its group is summed exactly and reaches `position`."""
        return {0: self.large, 1: RESIDUE, position: -self.large}

    def cancelled_before(self, position: int) -> Probe:
        """A window loses the residue if `position` is in the first group."""
        return {0: self.large, 1: -self.large, position: RESIDUE}

    def carried_into(self, position: int) -> Probe:
        """The residue arrives as C at a pair that cancels."""
        return {0: RESIDUE, position: self.large, position + 1: -self.large}

    def cancelled_by_c(self, position: int) -> Probe:
        """The residue survives only if C and the products are summed before anything is rounded."""
        return {0: -self.large, position: self.large, position + 1: RESIDUE}

    def window(self, n: int, residues: int = 1, significand: float = 1.0) -> Probe:
        large = significand * 2.0**n * RESIDUE
        return {0: Term(large, significand), 1: residues * RESIDUE, 2: Term(-large, significand)}

    def rounding(self, residues: int) -> Probe:
        """The residue is half a unit of float32."""
        large = math.copysign(2.0**24 * RESIDUE, residues)
        return {0: large, 1: residues * RESIDUE, self.later: -large}

    def rounding_after_carry(self, n: int, residues: int) -> Probe:
        """As `rounding`, with a sum two bits above its terms, so that a window lets the residue through."""
        one = math.copysign(2.0 ** (n - 2) * RESIDUE, residues)
        return {0: Term(1.5 * one, 1.5), 1: 1.75 * one, 2: residues * RESIDUE, self.later: -4 * one}

    def rounding_on_join(self, n: int, residues: int) -> Probe:
        """As `rounding`, with the residue in a group of its own: where C joins late, no window cuts it."""
        large = math.copysign(2.0**n * RESIDUE, residues)
        return {0: large, self.later: residues * RESIDUE, 2 * self.later: -large}

    def borrow(self) -> Probe:
        """The sum fits float32, so only cutting the terms to the larger one's grid can change it."""
        large = 2.0**24 * RESIDUE
        return {0: large, self.later: -RESIDUE, 2 * self.later: -large}

    def beyond_float16(self) -> Probe:
        return {0: 2.0**17, self.later: -(2.0**17)}

    def subnormal_operand(self) -> Probe:
        return {0: Term(2.0 ** (self.kind.a.min_exponent - 1), 2.0**self.kind.b.max_exponent, fixed=True)}

    def subnormal_result(self, accumulator: Format) -> Probe:
        normal = 2.0**accumulator.min_exponent
        return {0: normal / 2, self.later: normal}

    def overflowing_product(self) -> Probe:
        return {0: -(2.0**127), 1: 2.0**128}

    def floor(self, accumulator: Format, exponent: int, tie: bool, tail: tuple[int, ...]) -> Probe:
        """Terms of 2^exponent decide which way a subnormal result rounds, until the exponent floor cuts them."""
        return self.last(accumulator.smallest * (0.5 if tie else 2), *(sign * 2.0**exponent for sign in tail))

    def last(self, *terms: float) -> Probe:
        """At the end of K, where no later group can cut the result."""
        return dict(enumerate(terms, self.kind.k - len(terms)))

    def subnormal_exponents(self, accumulator: Format) -> range:
        return range(accumulator.min_exponent - 1, accumulator.min_exponent - accumulator.fraction_bits - 1, -1)

    def floor_exponents(self, accumulator: Format) -> range:
        first = int(math.log2(accumulator.smallest)) - 2
        return range(first, first - _FLOOR_REACH, -1)

    def operand(self, value: float) -> Probe:
        return {0: Term(value, fixed=True)}

    def targeted(self) -> Iterator[Probe]:
        for position in range(2, self.later + 1):
            yield from (self.held_until(position), self.cancelled_before(position))
        for position in (2, self.later, self.later + 1):
            yield from (self.carried_into(position), self.cancelled_by_c(position))
        yield from (*map(self.rounding, HALVES), self.borrow(), self.beyond_float16())
        if self.kind.scaled:  # no window model takes scales
            return
        for n in self.spans:
            yield from (*(self.window(n, residues) for residues in HALVES), self.window(n, significand=1.5))
        for each in product(range(2, 25), HALVES):
            yield from (self.rounding_after_carry(*each), self.rounding_on_join(*each))

    def limits(self) -> Iterator[Probe]:
        yield from (self.subnormal_operand(), self.overflowing_product())
        yield from map(self.subnormal_result, self.accumulators)
        if not self.kind.scaled:
            accumulator = self.accumulators[-1]
            yield from (self.last(2.0**exponent) for exponent in self.subnormal_exponents(accumulator))
            for each in product(self.floor_exponents(accumulator), (False, True), FLOOR_TAILS):
                yield self.floor(accumulator, *each)

    def operands(self) -> Iterator[Probe]:
        """Single products, which show how a float32 operand is narrowed."""
        for n in range(1, FLOAT32.fraction_bits + 1):
            yield from map(self.operand, (1 + 2.0**-n, 1 + 3 * 2.0**-n, -1 - 2.0**-n, 2 - 2.0**-n))

    def as_set(self, role: str, probes: Iterator[Probe]) -> ProbeSet:
        """One probe per row, without those that the formats cannot hold, and padded with zeros."""
        rows = [self.lay_out(probe) for probe in probes]
        whole = self._stack(role, rows)
        held = zip(rows, values_of(whole.a), values_of(whole.b), strict=True)
        rows = [row for row, a, b in held if row.key == key_of(a, b)]
        return self._stack(role, rows + [self.lay_out({})] * (-len(rows) % SET_MULTIPLE))

    def lay_out(self, probe: Probe) -> "ProbeRow":
        terms = {at * self.pitch: term if isinstance(term, Term) else Term(term) for at, term in probe.items()}
        row = ProbeRow(np.zeros((2, self.kind.k)), np.zeros((2, self.kind.k // BLOCK_SIZE), np.int64))
        for k, term in terms.items():
            if term.fixed:
                row.elements[:, k] = term.a, term.b
                continue
            shift, block = 0, k // BLOCK_SIZE
            if self.kind.scaled:
                largest = max(_exponent(each) for at, each in terms.items() if at // BLOCK_SIZE == block)
                shift = largest - self.kind.top_exponent
                row.scales[:, block] = shift // 2, shift - shift // 2
            row.elements[:, k] = self._factors(term, _exponent(term) - shift)
        return row

    def _factors(self, term: Term, exponent: int) -> tuple[float, float]:
        """The term's significands, with exponents that add up to `exponent` and are as near zero as they can be."""
        b = self.kind.b
        b_exponent = min(max(exponent // 2, b.min_exponent), b.max_exponent)
        if exponent < self.kind.a.min_exponent + b.min_exponent:  # subnormals cannot be avoided
            b_exponent = max(exponent // 2, int(math.log2(b.smallest)))
        return _with_exponent(term.a, exponent - b_exponent), _with_exponent(term.b, b_exponent)

    def _stack(self, role: str, rows: list["ProbeRow"]) -> ProbeSet:
        elements, scales = (np.stack(each, axis=1) for each in zip(*rows, strict=True))
        a, b = (
            operand(elements[side], format, scales[side] if self.kind.scaled else None)
            for side, format in enumerate((self.kind.a, self.kind.b))
        )
        return ProbeSet(self.kind, role, a, b)


class ProbeRow(NamedTuple):
    """A probe's row of `a` above its row of `b`."""

    elements: np.ndarray
    scales: np.ndarray  # exponents, one per MX block

    @property
    def key(self) -> bytes:
        return key_of(*np.ldexp(self.elements, self.scales.repeat(BLOCK_SIZE, axis=1)))


def key_of(a: np.ndarray, b: np.ndarray) -> bytes:
    """Probes are found by their operands, so a recording stays readable when later kits gain or lose probes."""
    return a.tobytes() + b.tobytes()


def _with_exponent(x: float, exponent: int) -> float:
    return math.ldexp(math.frexp(x)[0], exponent + 1)


def _exponent(term: Term) -> int:
    return math.frexp(term.a)[1] + math.frexp(term.b)[1] - 2
