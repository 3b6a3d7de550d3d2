"""From a device's answers to the targeted probes, to the model that they suggest."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from cubesim.errors import CubeSimError
from cubesim.formats.catalog import FLOAT16, FLOAT32, Format, Rounding, get_format
from cubesim.formats.convert import widen
from cubesim.hardware.accumulation import Accumulation, Aligned, Exact, Fused, TwoStep, Window
from cubesim.probe.kinds import Kind
from cubesim.probe.sets import Observation, values_of
from cubesim.probe.targeted import FLOOR_TAILS, HALVES, RESIDUE, Probe, Questions, key_of

_FULL = FLOAT32.fraction_bits


class Reader:
    """Where a probe is missing, as when a format cannot hold it, a property keeps its default."""

    def __init__(self, kind: Kind, observations: Iterable[Observation]) -> None:
        self.ask = Questions(kind)
        self._answers: dict[bytes, float] = {}
        self._smallest_output = 0.0
        for each in observations:
            self._smallest_output = max(self._smallest_output, get_format(each.d.dtype).smallest)
            rows = zip(values_of(each.probes.a), values_of(each.probes.b), widen(each.outputs).tolist(), strict=False)
            self._answers |= {key_of(a, b): d for a, b, d in rows}

    def answer(self, probe: Probe) -> float | None:
        return self._answers.get(self.ask.lay_out(probe).key)

    def model(self) -> Accumulation:
        model = self._adder()
        return replace(model, **self._switches(model))

    def tested(self, model: Accumulation) -> tuple[str, ...]:
        return tuple(self._switches(model))

    def _switches(self, model: Accumulation) -> dict[str, Any]:
        accumulator = get_format(getattr(model, "accumulator", FLOAT32))
        switches = {}
        if (answer := self.answer(self.ask.subnormal_operand())) is not None:
            switches["flush_inputs"] = answer == 0
        if (answer := self.answer(self.ask.subnormal_result(accumulator))) is not None:
            switches["flush_results"] = answer == 2.0**accumulator.min_exponent
        if (answer := self.answer(self.ask.overflowing_product())) is not None:
            switches["products_overflow"] = answer > 1.5 * 2.0**127
        return switches

    def operand_bits(self) -> int:
        """The fraction bits of a float32 operand that reach the result."""
        return next((n - 1 for n in range(2, _FULL + 1) if self._entered(1 + 2.0**-n) != 1 + 2.0**-n), _FULL)

    def operand_rounding(self) -> tuple[int, Rounding]:
        """The fraction bits that a float32 operand is rounded to, and how."""
        kept = self.operand_bits()
        if kept == _FULL:
            return kept, Rounding.EVEN
        if self._entered(1 + 2.0 ** -(kept + 1)) > 1:
            return kept, Rounding.AWAY
        # Even if a cut follows it, a rounding shows in how near to 2 a value must be to reach it.
        rounded = next((n - 1 for n in range(kept + 1, _FULL + 1) if self._entered(2 - 2.0**-n) == 2), None)
        return (kept, Rounding.TRUNCATE) if rounded is None else (rounded, Rounding.EVEN)

    def _entered(self, value: float) -> float:
        answer = self.answer(self.ask.operand(value))
        return value if answer is None else answer

    def _keeps(self, probe: Probe) -> bool:
        return self.answer(probe) == RESIDUE

    def _last_kept(self, series: Callable[[int], Probe], spans: Iterable[int]) -> int | None:
        """The last span before the residue is lost, or None if it never is."""
        return next((n - 1 for n in spans if self.answer(series(n)) not in (RESIDUE, None)), None)

    def _mode(self, series: Callable[[int], Probe]) -> Rounding:
        """From what became of a half, minus a half, and one and a half units."""
        up, down, odd = (abs(self.answer(series(halves)) or 0) > abs(halves) * RESIDUE for halves in HALVES)
        if up or down:
            return Rounding.AWAY if up and down else Rounding.CEIL if up else Rounding.FLOOR
        return Rounding.EVEN if odd else Rounding.TRUNCATE

    def _adder(self) -> Accumulation:
        ask = self.ask
        positions = range(2, ask.later + 1)
        if self._keeps(ask.held_until(2)):
            group = next((at for at in positions if not self._keeps(ask.held_until(at))), None)
            return Exact() if group is None else self._without_window(group)
        group = next((at for at in positions if self._keeps(ask.cancelled_before(at))), ask.later)
        bits = self._last_kept(ask.window, ask.spans)
        if group > 2 and bits:
            with suppress(CubeSimError):  # wider than the model allows
                return self._window(group, bits)
        return self._without_window(2 if self._keeps(ask.carried_into(2)) else 1)

    def _without_window(self, positions: int) -> Accumulation:
        ask = self.ask
        group, mode = positions * ask.pitch, self._mode(ask.rounding)
        if self.answer(ask.borrow()) != -RESIDUE:
            return Aligned(group, mode)
        fused = positions == 1 or all(self._keeps(ask.cancelled_by_c(ask.later + offset)) for offset in (0, 1))
        return Fused(group, mode) if fused else TwoStep(group, mode)

    def _window(self, group: int, bits: int) -> Window:
        ask = self.ask
        accumulator = FLOAT32 if self.answer(ask.beyond_float16()) in (0, None) else FLOAT16
        late_join = any(self._keeps(ask.carried_into(ask.later + offset)) for offset in (0, 1))
        rounding = ask.rounding_on_join if late_join else ask.rounding_after_carry
        full = accumulator.fraction_bits
        kept = self._last_kept(lambda n: rounding(n, 1), range(2, full + 1)) or full
        mode = self._mode(lambda halves: rounding(kept + 1, halves))
        subnormal_bits = self._subnormal_bits(accumulator)
        if subnormal_bits and subnormal_bits > kept:  # so it was the window that lost the residue
            kept = full
        if subnormal_bits and subnormal_bits < kept:
            grid: int | None = accumulator.min_exponent - subnormal_bits
        else:
            grid = self._finest_grid(accumulator, bits) if subnormal_bits == full else None
        narrowed = ask.kind.a == FLOAT32 and self.operand_bits() < min(bits, kept)
        return Window(
            group,
            bits,
            self._mode(lambda halves: ask.window(bits + 1, halves)),
            mode,
            min_exponent=None if grid is None else grid + bits,
            late_join=late_join,
            renormalise=self._last_kept(lambda n: ask.window(n, significand=1.5), ask.spans) == bits - 1,
            accumulator=accumulator.name,
            result_bits=None if kept == full else kept,
            operand_bits=self.operand_bits() if narrowed else None,
        )

    def _subnormal_bits(self, accumulator: Format) -> int | None:
        """How far below its smallest normal the accumulator holds a lone product, if the output can show that."""
        sizes = [2.0**exponent for exponent in self.ask.subnormal_exponents(accumulator)]
        answers = [self.answer(self.ask.last(size)) for size in sizes]
        if None in answers or self._smallest_output > accumulator.smallest:
            return None
        return next((count for count, size in enumerate(sizes) if answers[count] != size), len(sizes))

    def _finest_grid(self, accumulator: Format, bits: int) -> int | None:
        """The exponent below which tiny terms are cut, if the window's own width does not account for it."""
        ask = self.ask
        exponents = ask.floor_exponents(accumulator)[: max(bits - 2, 0)]
        changes = (
            _first_change({exponent: self.answer(ask.floor(accumulator, exponent, *each)) for exponent in exponents})
            for each in product((False, True), FLOOR_TAILS)
        )
        return max((exponent + 1 for exponent in changes if exponent is not None), default=None)


def _first_change(answers: Mapping[int, float | None]) -> int | None:
    first = next(iter(answers.values()), None)
    return next((key for key, answer in answers.items() if answer not in (first, None)), None)
