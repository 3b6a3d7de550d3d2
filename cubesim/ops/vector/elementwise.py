"""The call of an operator that works element by element."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from cubesim.engine.vector_math import vector_unit
from cubesim.formats.arrays import allocate, as_array
from cubesim.formats.blocks import chunks, part
from cubesim.formats.catalog import FLOAT32, FLOAT64, Format
from cubesim.formats.convert import cast, widen
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.jit.values import Value
from cubesim.ops.plan import Call, Plan
from cubesim.ops.precision import narrowing
from cubesim.ops.traits import Arguments, Mistakes, Roles, Route, Routes, nothing
from cubesim.ops.vector.call import (
    REFERENCE_ELEMENTS,
    ElementwiseKernel,
    Operand,
    as_number,
    broadcast_shape,
    elementwise_reference,
    float_format,
    operand_steps,
    output_format,
    rounded_number,
    vector_claims,
    working_format,
)
from cubesim.ops.vector.expressions import Expression, elementwise_expression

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
        given: list[np.ndarray] = []
        signatures: list[Any] = []
        for name, x in zip(self.operands, operands, strict=True):
            if type(x) is not np.ndarray and isinstance(x, int | float):
                given.append(as_number(x, name))
                signatures.append(None)
            else:
                given.append(x := as_array(x, name))
                signatures.append((x.shape, x.dtype))
        plan, roles, run = _plan(self, get_chip(chip), output_format(out_dtype), *signatures)
        reference = partial(elementwise_reference, self.reference, *given)
        expression = partial(self._expression, given)
        return Call(
            plan, partial(run, *given), reference, None, roles, self.routes, self.mistakes, expression=expression
        )

    def _expression(self, given: list[np.ndarray], _: str) -> Expression:
        return elementwise_expression(
            self.reference, dict(zip(self.operands, given, strict=True)), {self.selector or "": "mask"}
        )


@lru_cache(maxsize=1024)
def _plan(
    formula: Formula, chip: Chip, output: Format | None, *signatures: Any
) -> tuple[Plan, Roles, Callable[..., np.ndarray]]:
    """A signature is a shape and a dtype, or None for a Python number."""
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
    # The kernel rounds other wide operands as it reads them.
    early = {i: x is _NUMBER for i, x in enumerate(given.values()) if x is _NUMBER or x.dtype in (np.int64, np.uint64)}
    dtypes = [FLOAT32.dtype if i in early else x.dtype for i, x in enumerate(given.values())]
    kernel = ElementwiseKernel.of(formula.operation, vector_unit(chip, working), dtypes, plan)

    def cast_and_run(*operands: np.ndarray) -> np.ndarray:
        inputs = list(operands)
        for i, is_number in early.items():
            inputs[i] = rounded_number(inputs[i].tobytes(), working) if is_number else cast(inputs[i], FLOAT32)
        return kernel.run(*inputs)

    return plan, replace(formula.roles, working=working), cast_and_run if early else kernel.run


def rounded_once(format: Format, formula: Callable[..., Any], *operands: np.ndarray, **options: Any) -> np.ndarray:
    """`elementwise_reference` after a `cast` with these options. It stands for a kernel that takes other steps."""
    out = allocate(np.broadcast_shapes(*[x.shape for x in operands]), format)
    with np.errstate(all="ignore"):
        for chunk in chunks(out.shape, limit=REFERENCE_ELEMENTS):
            out[chunk] = cast(formula(*[widen(part(x, chunk)) for x in operands]), format, **options)
    return out


def other_multiply_add(plan: Plan, arguments: Arguments) -> tuple[Route, ...]:
    fused = not plan.chip.fused_multiply_add
    name = "a fused multiply-add" if fused else "a multiply, then an add"
    return (Route(name, {"chip": replace(plan.chip, fused_multiply_add=fused)}),)
