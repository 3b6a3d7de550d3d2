"""The hardware and settings that a result may have come from instead, for every analysis."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from cubesim.errors import CubeSimError
from cubesim.formats.catalog import Rounding
from cubesim.hardware.accumulation import FMA, GPUS, Accumulation, Exact, Window
from cubesim.hardware.chip import FLOAT_KINDS, Chip
from cubesim.hardware.chips import CHIPS
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import get_chip
from cubesim.ops.invocation import Invocation
from cubesim.ops.plan import Plan

_UNSETTLED = (Evidence.GOLDEN, Evidence.FITTED, Evidence.ASSUMED)
_HOST_ADDERS = (FMA, Exact())
_MATH_TYPES = {0: "0 (KEEP_DTYPE)", 3: "3 (USE_HF32), or 1", 2: "2 (USE_FP16)"}
_HF32_RULES = {
    Rounding.EVEN: "rounded to HF32 with ties to even",
    Rounding.AWAY: "rounded to HF32 with ties away from zero",
    Rounding.TRUNCATE: "truncated to HF32",
}


class Rival(NamedTuple):
    """A variant of a chip. `cause` is what a diagnosis calls it."""

    cause: str
    name: str
    chip: Chip


class Setting(NamedTuple):
    """The same call under other settings, which `words` describe: "computed as on an Ascend 950"."""

    cause: str
    words: str
    changes: dict[str, Any]


def rival_chips(chip: Chip, kinds: Iterable[str | None], claims: Iterable[Claim]) -> Iterator[Rival]:
    """The chip under each model that the evidence leaves open, for these kinds of operand and these of its claims."""
    for kind in _float_kinds(chip, kinds):
        yield from _with_adders(chip, kind, chip.unit(kind).rivals)
    for claim in claims:
        value = getattr(chip, claim.subject, None) if claim.evidence in _UNSETTLED else None
        if isinstance(value, bool) and claim.subject != "saturate":
            yield Rival("chip", f"{claim.subject} = {not value}", replace(chip, **{claim.subject: not value}))  # type: ignore[arg-type]
        elif value in (Rounding.EVEN, Rounding.AWAY):
            other = Rounding.AWAY if value is Rounding.EVEN else Rounding.EVEN
            yield Rival("hf32_rule", f"{claim.subject} = {other}", replace(chip, **{claim.subject: other}))  # type: ignore[arg-type]


def host_adders(
    chip: Chip, kinds: Iterable[str | None], models: Iterable[Accumulation] = _HOST_ADDERS
) -> Iterator[Rival]:
    """The chip with the worst and the best of the sums that round to nearest, which a CPU's lie between."""
    for kind in _float_kinds(chip, kinds):
        yield from _with_adders(chip, kind, models)


def gpu_adders(chip: Chip, kinds: Iterable[str | None]) -> Iterator[Rival]:
    """The chip with a tensor core's adder, where that keeps a whole float32 accumulator."""
    for kind in _float_kinds(chip, kinds):
        windows = [row for rows in GPUS.values() if isinstance(row := rows.get(kind), Window)]
        yield from _with_adders(chip, kind, [replace(row, operand_bits=None) for row in windows if not row.result_bits])


def legal_chips(plan: Plan) -> Iterator[Rival]:
    """All on which a call's result is as correct as on its own. A GPU's adder is one unless a device rules it out."""
    chip, kinds = plan.chip, [plan.kind]
    unknown = [kind for kind in _float_kinds(chip, kinds) if chip.unit(kind).evidence is Evidence.ASSUMED]
    yield from rival_chips(chip, kinds, plan.claims)
    yield from host_adders(chip, kinds)
    yield from gpu_adders(chip, unknown)


def leaves_math_type_open(invocation: Invocation) -> bool:
    return invocation.takes("cube_math_type") and "cube_math_type" not in invocation.arguments


def other_settings(invocation: Invocation) -> Iterator[Setting]:
    """Each mix of cube_math_type, chip and HF32 rule that gives other numbers, the fewest changes first."""
    if not invocation.takes("chip"):
        return
    own = invocation.plan.chip
    math_types = [None, *_MATH_TYPES] if invocation.takes("cube_math_type") else [None]
    chips = [None, *(chip for chip in CHIPS if chip.units and chip.name != own.name)]
    mixes = itertools.product(math_types, chips, [None, *_HF32_RULES] if invocation.plan.kind else [None])
    tried = {_arithmetic(invocation.plan)}
    for math_type, chip, rule in sorted(mixes, key=lambda mix: -mix.count(None)):
        changes: dict[str, Any] = {"chip": get_chip(chip or own, hf32_rounding=rule)}
        if math_type is not None:
            changes["cube_math_type"] = math_type
        try:
            arithmetic = _arithmetic(invocation.changed(**changes).plan)
        except CubeSimError:
            continue
        if arithmetic in tried:
            continue
        tried.add(arithmetic)
        clauses = {
            "cube_math_type": math_type is not None and f"with cube_math_type {_MATH_TYPES[math_type]}",
            "chip": chip and f"as on an {chip}",
            "hf32_rule": rule and f"with operands {_HF32_RULES[rule]}",
        }
        given = {cause: str(clause) for cause, clause in clauses.items() if clause}
        yield Setting(next(iter(given)), f"computed {', '.join(given.values())}", changes)


def _arithmetic(plan: Plan) -> Any:
    return tuple(plan.operand_steps.items()), plan.output_steps, plan.accumulation, plan.kind or plan.chip.name


def _float_kinds(chip: Chip, kinds: Iterable[str | None]) -> list[str]:
    return [kind for kind in kinds if kind in FLOAT_KINDS and chip.has(kind)]


def _with_adders(chip: Chip, kind: str, models: Iterable[Accumulation]) -> Iterator[Rival]:
    for model in models:
        other = get_chip(chip, accumulation={kind: model})
        if other.has(kind) and other.unit(kind).accumulation != chip.unit(kind).accumulation:
            yield Rival("adder", f"adder {'fma' if model == FMA else model}", other)
