"""How large the terms behind each output are, found by running the operator on absolute values."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from cubesim.formats.arrays import as_array, bits_of, format_of
from cubesim.formats.catalog import BFLOAT16, Format, Rounding
from cubesim.formats.codec import decode
from cubesim.formats.convert import allocate_like, cast, convert_value, widen
from cubesim.formats.mx import MXArray
from cubesim.formats.rounding import Conversion
from cubesim.hardware.accumulation import Exact
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import get_chip
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import Value, where
from cubesim.ops.compose.replay import ChangedReplay
from cubesim.ops.compose.tape import Entry
from cubesim.ops.invocation import Invocation
from cubesim.ops.plan import Call, Plan
from cubesim.ops.traits import Roles
from cubesim.report.metrics import is_finite

_NAN_SCALE = 255


def product_magnitudes(invocation: Invocation) -> np.ndarray:
    """|A| @ |B| + |bias| rounded up to bfloat16, to save memory, for a call that `is_float_product`."""
    plan, roles = invocation.plan, invocation.call.roles
    sizes = _of_sizes(invocation, (*roles.factors, *roles.addends, *roles.scales), plan.chip.saturate)
    call = sizes.on(_quick_chip(plan.chip, plan.kind)).call
    if call.accumulators_as:
        return np.atleast_1d(call.accumulators_as(Conversion(BFLOAT16, Rounding.CEIL)))
    return np.atleast_1d(cast((call.accumulators or sizes.reference)(), BFLOAT16, rounding="ceil"))


def can_cancel(call: Call) -> bool:
    """Whether it names terms that may be far larger than its result; for a function, whether an activation does."""
    if call.tape is None:
        return bool(call.roles.summands)
    return any(entry.roles and _is_activation(entry.roles, entry.plan) for entry in call.tape.entries)


def term_magnitudes(invocation: Invocation) -> np.ndarray:
    """The same in float64, for a call that names its factors or `can_cancel`."""
    roles, tape = invocation.call.roles, invocation.call.tape
    if tape is not None:
        return widen(np.atleast_1d(invocation.pick(ChangedReplay(tape, _magnitudes_of_activation).run()))).copy()
    names = (*roles.factors, *roles.summands, *roles.addends, *roles.scales)
    return np.atleast_1d(_of_sizes(invocation, names, keep_specials=False).reference())


def _is_activation(roles: Roles, plan: Plan | None) -> bool:
    """Such as GELU, whose 1 + tanh cancels in the negative tail."""
    return bool(roles.summands and roles.approximate and plan and plan.depth <= 1)


def _magnitudes_of_activation(_entry: Entry, step: Invocation) -> Any:
    if not _is_activation(step.call.roles, step.plan):
        return step.run()
    return cast(term_magnitudes(step), step.plan.format).reshape(step.plan.shape)


def _of_sizes(invocation: Invocation, names: tuple[str, ...], keep_specials: bool) -> Invocation:
    """Operands that are not finite count as 0, since they make the same NaN or Inf in any order.

    On a saturating chip they do not, so with `keep_specials` they stay and leave the element undecided.
    """
    arguments, steps = invocation.arguments, invocation.plan.operand_steps
    given = [name for name in names if arguments.get(name) is not None]
    return invocation.changed(
        **{name: _absolute(arguments[name], steps.get(name, ()), keep_specials) for name in given}
    )


def _absolute(x: Any, steps: tuple[Conversion, ...], keep_specials: bool) -> Any:
    if isinstance(x, int | float):
        return abs(x)
    if isinstance(x, tuple):
        return tuple(_absolute(each, steps, keep_specials) for each in x)
    if isinstance(x, MXArray):
        scales = bits_of(x.scales)
        scales = scales if keep_specials else np.where(scales == _NAN_SCALE, np.uint8(0), scales)
        return replace(x, elements=_absolute(x.elements, steps, keep_specials), scales=scales)
    x = as_array(x, "an operand")
    format = format_of(x, "an operand")
    if format.is_integer:
        return x  # which leaves signs in the sum, and so can only make it smaller
    return elementwise(_absolute_code, (format, steps, keep_specials), [x], allocate_like(x, format))


def _absolute_code(format: Format, steps: tuple[Conversion, ...], keep_specials: bool, code: Value) -> Value:
    value = decode(code, format)
    size = where(value < 0, code & ((1 << (format.bits - 1)) - 1), code)
    return size if keep_specials else where(is_finite(convert_value(value, steps)), size, 0)


@lru_cache(maxsize=64)
def _quick_chip(chip: Chip, kind: str) -> Chip:
    keep = kind.startswith("mx") and not isinstance(chip.unit(kind).accumulation, Exact)
    return get_chip(chip, saturate=False, accumulation=None if keep else {kind: "fma"})
