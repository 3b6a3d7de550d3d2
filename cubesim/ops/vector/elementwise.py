"""The call of an operator that works element by element."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from cubesim.engine.vector_math import VectorUnit, apply, vector_unit
from cubesim.formats.arrays import as_array
from cubesim.formats.catalog import FLOAT32, FLOAT64, Format
from cubesim.formats.convert import cast
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.jit.values import Value
from cubesim.ops.plan import Call, Plan
from cubesim.ops.precision import narrowing
from cubesim.ops.traits import Arguments, Mistakes, Roles, Route, Routes, nothing
from cubesim.ops.vector.call import (
    Operand,
    allocate_for,
    as_number,
    broadcast_shape,
    elementwise_reference,
    float_format,
    operand_steps,
    output_format,
    vector_claims,
    working_format,
)

DETERMINED = Roles(determined=True)
_NUMBER = Operand((), FLOAT64.dtype)


@dataclass(frozen=True, eq=False)
class Formula:
    """One instruction in the operands' format, or a program with `float32_steps` roundings in float32."""

    name: str
    operation: Callable[..., Value]
    reference: Callable[..., Any]
    operands: tuple[str, ...] = ("x",)
    roles: Roles = DETERMINED
    float32_steps: int = 0
    multiply_add: bool = False
    selector: str | None = None  # an operand whose type has no bearing on the working format
    claims: Callable[[Chip], tuple[Claim, ...]] = lambda chip: ()
    routes: Routes = nothing
    mistakes: Mistakes = nothing

    def call(self, chip: ChipLike, out_dtype: Any, *operands: Any) -> Call:
        given, signatures = [], []
        for name, x in zip(self.operands, operands, strict=True):
            is_number = isinstance(x, int | float)
            x = as_number(x, name) if is_number else as_array(x, name)
            given.append(x)
            signatures.append(None if is_number else (x.shape, x.dtype))
        planned = _plan(self, tuple(signatures), get_chip(chip), output_format(out_dtype))
        run, reference = partial(planned.run, given), partial(elementwise_reference, self.reference, *given)
        return Call(planned.plan, run, reference, None, planned.roles, self.routes, self.mistakes)


class _Planned(NamedTuple):
    plan: Plan
    roles: Roles
    operation: Callable[..., Value]
    unit: VectorUnit
    # The positions of numbers and 64-bit integers. The kernel rounds other wide operands as it reads them.
    cast_first: tuple[int, ...]

    def run(self, operands: list[np.ndarray]) -> np.ndarray:
        plan, inputs = self.plan, list(operands)
        for i in self.cast_first:
            inputs[i] = _as_working(inputs[i], self.unit.conversion.format)
        out = allocate_for(plan.shape, plan.format, inputs)
        return apply(self.operation, self.unit, inputs, out, plan.output_steps)


@lru_cache(maxsize=1024)
def _plan(formula: Formula, signatures: tuple[Any, ...], chip: Chip, output: Format | None) -> _Planned:
    chip.require_cube()
    given = {name: _NUMBER if x is None else Operand(*x) for name, x in zip(formula.operands, signatures, strict=True)}
    common = working_format({name: x for name, x in given.items() if x is not _NUMBER and name != formula.selector})
    working, format = FLOAT32 if formula.float32_steps else common, float_format(output, common)
    claims = vector_claims(chip, multiply_add=formula.multiply_add, approximate=formula.roles.approximate > 0)
    plan = Plan(
        formula.name,
        chip,
        broadcast_shape(given),
        format,
        {name: operand_steps(x, name, working) for name, x in given.items() if name != formula.selector},
        narrowing(working, format, chip),
        roundings=formula.float32_steps or 1 + (formula.multiply_add and not chip.fused_multiply_add),
        claims=(*claims, *formula.claims(chip)),
    )
    first = [i for i, x in enumerate(given.values()) if x is _NUMBER or x.dtype in (np.int64, np.uint64)]
    return _Planned(
        plan, replace(formula.roles, working=working), formula.operation, vector_unit(chip, working), tuple(first)
    )


def _as_working(x: np.ndarray, working: Format) -> np.ndarray:
    return cast(x, working) if x.ndim else _rounded_number(x.tobytes(), x.dtype, working)


@lru_cache(maxsize=1024)
def _rounded_number(bits: bytes, dtype: np.dtype, working: Format) -> np.ndarray:
    return cast(np.frombuffer(bits, dtype).reshape(()), working)


def other_multiply_add(plan: Plan, arguments: Arguments) -> tuple[Route, ...]:
    fused = not plan.chip.fused_multiply_add
    name = "a fused multiply-add" if fused else "a multiply, then an add"
    return (Route(name, {"chip": replace(plan.chip, fused_multiply_add=fused)}),)
