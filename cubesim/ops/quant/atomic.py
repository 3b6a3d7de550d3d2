"""The atomic add on the way to memory."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from cubesim.engine.fixpipe import saturating_add
from cubesim.engine.vector_math import VectorUnit, apply, vector_unit
from cubesim.errors import invalid
from cubesim.formats.arguments import check_broadcasts_to
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.catalog import (
    INT8,
    INT16,
    INT32,
)
from cubesim.formats.convert import cast
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import launched
from cubesim.ops.traits import Arguments, Mistake, Roles, Route
from cubesim.ops.vector.call import (
    WORKING_FORMATS,
    elementwise_reference,
    operand_steps,
    vector_chip,
)

_MOST_ROTATIONS = 8
_ATOMIC_FORMATS = (INT8, INT16, INT32, *WORKING_FORMATS)
_ATOMIC_ORDER = Claim("atomic add order", "as given", Evidence.ASSUMED, "the device promises none between cores")
_ATOMIC_FLOAT = Claim("atomic add", "cast first, then add and round", Evidence.RECORDED, "on the 950 with bfloat16")
_ATOMIC_INTEGER = Claim("atomic add", "saturating", Evidence.ASSUMED)


@Operator
def atomic_add(memory: Any, *addends: Any, chip: ChipLike = "910b") -> Call:
    """What `memory` holds after the addends are added to it in turn, as a new array.

    Each addend is cast to memory's dtype first, and each sum is rounded to it. Integers saturate.
    """
    memory, chip = as_array(memory, "memory"), vector_chip(chip)
    format = launched(format_of(memory, "memory"))
    if format not in _ATOMIC_FORMATS:
        raise invalid(f"memory is {format}; atomic add takes {', '.join(map(str, _ATOMIC_FORMATS))}")
    parts = [as_array(x, f"addend {i}") for i, x in enumerate(addends)]
    for i, part in enumerate(parts):
        check_broadcasts_to(part.shape, f"addend {i}", memory.shape)
        if not format_of(part, f"addend {i}").is_integer and format.is_integer:
            raise invalid(f"addend {i} is {part.dtype}, but memory is {format}; quantise it with fixpipe first")
    claims = (_ATOMIC_INTEGER if format.is_integer else _ATOMIC_FLOAT, _ATOMIC_ORDER)
    steps = {"memory": operand_steps(memory, "memory", format)}
    plan = Plan("atomic_add", chip, memory.shape, format, steps, roundings=2 * len(parts), claims=claims)

    def run() -> np.ndarray:
        total = cast(memory, format)
        for part in parts:
            addend = cast(part, format, saturate=format.is_integer or chip.saturate)
            if format.is_integer:
                saturating_add(total, addend, total)
            else:
                apply(VectorUnit.add, vector_unit(chip, format), [total, addend], total)
        return total

    def reference() -> np.ndarray:
        return elementwise_reference(lambda *terms: reduce(np.add, terms), memory, *parts)

    roles = Roles(summands=("memory", "addends"), determined=format.is_integer or len(parts) < 2)
    return Call(plan, run, reference, None, roles, _other_arrivals, _miscounted_addends)


def _other_arrivals(plan: Plan, arguments: Arguments) -> Iterator[Route]:
    addends = tuple(arguments["addends"])
    if len(addends) > 1:
        yield Route("addends reversed", {"addends": addends[::-1]})
    for first in range(1, min(len(addends), _MOST_ROTATIONS)):
        yield Route(f"addend {first} first", {"addends": addends[first:] + addends[:first]})


def _miscounted_addends(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
    addends = tuple(arguments["addends"])
    cleared = np.zeros(plan.shape, plan.format.dtype)
    yield Mistake("lost_addend", "The first store overwrote memory instead of adding to it", {"memory": cleared})
    for i, addend in enumerate(addends):
        if i:
            overwritten = {"memory": cleared, "addends": addends[i:]}
            yield Mistake("lost_addend", f"Addend {i} was stored over the sum so far, not added to it", overwritten)
        yield Mistake("lost_addend", f"Addend {i} never arrived", {"addends": addends[:i] + addends[i + 1 :]})
        yield Mistake(
            "doubled_addend", f"Addend {i} was added twice", {"addends": (*addends[:i], addend, *addends[i:])}
        )
