"""Find the model of one kind: start from what the probes suggest, and change one parameter at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from cubesim.errors import CubeSimError
from cubesim.formats.catalog import FLOAT32, Rounding, get_format
from cubesim.hardware.accumulation import Accumulation, Aligned, Exact, Fused, TwoStep, Window
from cubesim.hardware.chip import Chip
from cubesim.probe.kinds import Kind
from cubesim.probe.reading import Reader
from cubesim.probe.sets import DIAGONAL, EXTREME, REQUIRED, Observation

MAX_TRIALS = 64  # each compiles its own kernels

_MODES = (Rounding.EVEN, Rounding.TRUNCATE, Rounding.AWAY, Rounding.FLOOR, Rounding.CEIL)
_SWITCHES = ("flush_results", "flush_inputs", "products_overflow")


@dataclass(frozen=True)
class KindFit:
    """The best model found for one kind, and how many outputs of each set it gets wrong."""

    kind: Kind
    model: Accumulation
    differences: Mapping[str, int]
    outputs: Mapping[str, int]
    tested: tuple[str, ...]  # the model's switches that these formats can show

    @property
    def fits(self) -> bool:
        # Summing all of K at once can only be told from a long group at a long K.
        if isinstance(self.model, Exact) and self.wrong("long"):
            return False
        return not self.wrong(*REQUIRED, "operands")

    def wrong(self, *roles: str) -> int:
        return sum(self.differences.get(role, 0) for role in roles)

    def checked(self, *roles: str) -> int:
        return sum(self.outputs.get(role, 0) for role in roles)


def fit_kind(kind: Kind, observations: Mapping[str, Observation], chip: Chip) -> KindFit:
    """`observations` are by role. `chip` supplies everything but the model."""
    reader = Reader(kind, (each for role, each in observations.items() if role in DIAGONAL))

    @cache
    def differences(model: Accumulation, role: str) -> int:
        return observations[role].differences(with_model(chip, kind, model)) if role in observations else 0

    def score(model: Accumulation) -> tuple[int, ...]:
        tried.add(model)
        return tuple(sum(differences(model, role) for role in roles) for roles in ((*REQUIRED, "operands"), EXTREME))

    tried: set[Accumulation] = set()
    best, start = reader.model(), None
    # A member of the family, even if misread, gives most of the answers that its reading predicts.
    hopeless = differences(best, "targeted") > observations["targeted"].outputs.size / 3
    while best != start and not hopeless:
        start = best
        for change in _changes(kind, start):
            if not any(score(best)) or len(tried) >= MAX_TRIALS:
                break
            best = min(best, _changed(best, **change), key=score)
    return KindFit(
        kind,
        best,
        {role: differences(best, role) for role in observations},
        {role: each.outputs.size for role, each in observations.items()},
        reader.tested(best),
    )


def with_model(chip: Chip, kind: Kind, model: Accumulation) -> Chip:
    return replace(
        chip, units=tuple(replace(unit, accumulation=model) if unit.kind == kind.name else unit for unit in chip.units)
    )


def _changed(model: Accumulation, rule: Any = None, mode: Rounding | None = None, **settings: Any) -> Accumulation:
    """`rule` and `mode` are the class and the one rounding of a model that has no window."""
    if rule or mode:
        mode = mode or getattr(model, "rounding", None) or getattr(model, "align", None)
        rule = rule or type(model)
        return rule(model.group, mode, **{name: getattr(model, name) for name in _SWITCHES})
    try:
        return replace(model, **settings)
    except CubeSimError:  # out of the parameter's range
        return model


def _changes(kind: Kind, model: Accumulation) -> Iterator[dict[str, Any]]:
    """What a reading can get wrong, where one parameter hides another or a format lacks the range for a probe."""
    if isinstance(model, Window):
        yield from _window_changes(kind, model)
    elif model.group:
        yield from ({"group": model.group // 2}, {"group": model.group * 2})
        yield from ({"rule": rule} for rule in (Fused, TwoStep, Aligned))
        yield from ({"mode": mode} for mode in _MODES)
    yield from ({name: not getattr(model, name)} for name in _SWITCHES)


def _window_changes(kind: Kind, model: Window) -> Iterator[dict[str, Any]]:
    accumulator = get_format(model.accumulator)
    full = accumulator.fraction_bits
    kept = model.result_bits or full
    # The window, and not the rounding, may be what lost the residue of the rounding probes.
    hidden = kept >= model.alignment_bits and not model.late_join
    yield from ({"operand_bits": None}, {"min_exponent": None})
    for bits in (None, *range(kept, min(kept + 4, full))) if hidden else (model.result_bits,):
        yield from ({"result_bits": bits, "rounding": mode} for mode in _MODES)
    if accumulator != FLOAT32 or kind.a.min_exponent == FLOAT32.min_exponent:
        yield from ({"min_exponent": accumulator.min_exponent - below} for below in range(12))
