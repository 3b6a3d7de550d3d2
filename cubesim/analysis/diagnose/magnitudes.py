"""How large the terms behind each output are, found by running the operator on absolute values."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from cubesim.formats.arrays import as_array, bits_of, format_of
from cubesim.formats.catalog import Format
from cubesim.formats.codec import decode
from cubesim.formats.convert import allocate_like, convert_value
from cubesim.formats.mx import MXArray
from cubesim.formats.rounding import Conversion
from cubesim.hardware.accumulation import Exact
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import get_chip
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import Value, where
from cubesim.ops.invocation import Invocation
from cubesim.report.metrics import is_finite

_NAN_SCALE = 255


def product_magnitudes(invocation: Invocation) -> np.ndarray:
    """|A| @ |B| + |bias| in float32, for a call that `is_float_product`."""
    plan, roles = invocation.plan, invocation.call.roles
    sizes = _of_sizes(invocation, (*roles.factors, *roles.addends, *roles.scales), plan.chip.saturate)
    accumulators = sizes.on(_quick_chip(plan.chip, plan.kind)).call.accumulators
    return np.atleast_1d((accumulators or sizes.reference)())


def term_magnitudes(invocation: Invocation) -> np.ndarray:
    """The same in float64, for any call that names its factors or its summands."""
    roles = invocation.call.roles
    names = (*roles.factors, *roles.summands, *roles.addends, *roles.scales)
    return np.atleast_1d(_of_sizes(invocation, names, keep_specials=False).reference())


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
