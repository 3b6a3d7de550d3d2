"""A composition's results, and the plan and roles that describe them."""

from dataclasses import replace
from typing import Any

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.arrays import format_of
from cubesim.formats.catalog import FLOAT32
from cubesim.formats.mx import MXArray
from cubesim.hardware.lookup import get_chip
from cubesim.ops.compose.tape import leaves, mapped
from cubesim.ops.plan import Plan
from cubesim.ops.traits import Roles

# A loop's steps lie on different outputs' paths, so their approximations do not pile up.
_MOST_APPROXIMATIONS = 4


def owned(result: Any) -> Any:
    """Arrays that nothing else can change, in a tuple if there are several."""
    if isinstance(result, list):
        result = tuple(result)
    return mapped(_owned_array, result)


def _owned_array(x: Any) -> Any:
    if isinstance(x, np.generic | float) or (isinstance(x, np.ndarray) and not x.flags.writeable):
        return np.array(x)
    return x


def named_outputs(result: Any, source: str) -> dict[str, Any]:
    parts = result if isinstance(result, tuple) else (result,)
    names = getattr(result, "_fields", [f"output {index}" for index in range(len(parts))])
    outputs = {name: part for name, part in zip(names, parts, strict=True) if part is not None}
    if not outputs or not all(isinstance(part, np.ndarray | MXArray) for part in outputs.values()):
        got = ", ".join(type(part).__name__ for part in leaves(result))
        raise invalid(f"{source} must return an array or a tuple of arrays, got {got or 'nothing'}")
    return outputs


def same_outputs(first: Any, second: Any) -> bool:
    def content(x: Any) -> Any:
        x = x.dequantize() if isinstance(x, MXArray) else x
        return (x.shape, x.dtype, x.tobytes()) if isinstance(x, np.ndarray) else x

    return list(map(content, leaves(first))) == list(map(content, leaves(second)))


def combined_roles(steps: list[tuple[Plan, Roles]], outputs: tuple[str, ...]) -> Roles:
    """The approximations in the narrowest format outweigh the rest."""
    approximating = [roles for _, roles in steps if roles.approximate]
    working = min((roles.working for roles in approximating), key=lambda each: each.fraction_bits, default=FLOAT32)
    count = sum(roles.approximate for roles in approximating if roles.working == working)
    return Roles(outputs=outputs, approximate=min(count, _MOST_APPROXIMATIONS), working=working)


def combined_plan(name: str, steps: list[tuple[Plan, Roles]], output: Any, chip: Any) -> Plan:
    """That of the step with the longest sum, which sets the standards' tolerances, with every step's evidence."""
    format = output.format if isinstance(output, MXArray) else format_of(output, "the output")
    plans = [plan for plan, _ in steps]
    if not plans:
        return Plan(name, get_chip(chip or "910b"), output.shape, format)
    return replace(
        max(plans, key=lambda plan: (plan.kind is not None, plan.depth)),
        operator=name,
        shape=output.shape,
        format=format,
        operand_steps={},
        output_steps=plans[-1].output_steps if plans[-1].format == format else (),
        roundings=max(plan.roundings for plan in plans) + len({plan.operator for plan in plans}),
        claims=tuple(dict.fromkeys(claim for plan in plans for claim in plan.claims)),
        notes=tuple(dict.fromkeys(note for plan in plans for note in plan.notes)),
    )
