"""The few figures that the trace keeps of every result, in one pass over it."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cubesim.engine.scan import Terms, scan, summing
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.catalog import Format, get_format
from cubesim.jit.values import Value, where
from cubesim.report.metrics import is_finite, ratio, same

_SMALL = 1 << 16  # elements; more are worth the threads

Operation = Callable[..., Value]


class Unrounded(NamedTuple):
    """A reference that the pass computes as it goes: `operation(*operands)` in float64, or else the one operand."""

    operands: tuple[Any, ...]  # they broadcast
    operation: Operation | None = None


class Distances(NamedTuple):
    local: float
    accumulated: float
    overflows: int
    underflows: int

    def joined(self, other: "Distances") -> "Distances":
        errors = max(self.local, other.local), max(self.accumulated, other.accumulated)
        return Distances(*errors, self.overflows + other.overflows, self.underflows + other.underflows)


def distances(result: Any, local: Any, accumulated: Any, format: Format | None = None) -> Distances:
    """Relative L2 errors against both references. `format` gives the range, if the result's own does not."""
    operands, operation = local if type(local) is Unrounded else ((local,), None)
    values = result, accumulated, *operands
    totals = _scan_small_tensors(values, operation, format) or _scan_arrays(values, operation, format)
    own = math.sqrt(ratio(totals["local_errors"], totals["local"]))
    whole = math.sqrt(ratio(totals["accumulated_errors"], totals["accumulated"]))
    return Distances(
        # A NaN or Inf that came in with the operands is not this operation's doing.
        math.inf if totals["overflows"] else own,
        math.inf if totals["unmatched"] or math.isnan(whole) else whole,
        int(totals["overflows"] + totals["clipped"]),
        int(totals["underflows"]),
    )


def _scan_arrays(values: tuple[Any, ...], operation: Operation | None, format: Format | None) -> Mapping[str, float]:
    result, *others = (as_array(x, "a result") for x in values)
    arrays = [result, *(np.broadcast_to(x, result.shape) for x in others)]
    return scan(_terms, arrays, operation, format or format_of(result, "a result"))


def _scan_small_tensors(
    values: tuple[Any, ...], operation: Operation | None, format: Format | None
) -> Mapping[str, float] | None:
    """The same totals or None, without the cost of making arrays."""
    shape, kept, addresses, dtypes = values[0].shape, [], [], []
    if (size := math.prod(shape)) > _SMALL:
        return None
    for x in values:
        if not isinstance(x, Tensor) or not x.is_cpu or x.is_neg():
            return None
        if x.shape != shape or not x.is_contiguous():
            kept.append(x := x.expand(shape).contiguous())
        addresses.append(x.data_ptr())
        dtypes.append(x.dtype)
    return _summing(operation, format, *dtypes)(size, *addresses) if all(addresses) else None


@cache
def _summing(operation: Operation | None, format: Format | None, *dtypes: torch.dtype) -> Callable[..., Any]:
    formats = [get_format(dtype, "the dtype of a result") for dtype in dtypes]
    return summing(_terms, formats, operation, format or formats[0])


def _terms(operation: Operation | None, format: Format, x: Value, accumulated: Value, *operands: Value) -> Terms:
    local = operation(*operands) if operation else operands[0]
    terms: Terms = {}
    for name, reference in (("local", local), ("accumulated", accumulated)):
        finite = is_finite(x) & is_finite(reference)
        error, value = where(finite, x - reference, 0), where(finite, reference, 0)
        terms |= {f"{name}_errors": error * error, name: value * value}
    high = format.max_value
    return terms | {
        "unmatched": ~same(x, accumulated) & ~(is_finite(x) & is_finite(accumulated)),
        "overflows": is_finite(local) & ~is_finite(x),
        "clipped": (abs(x) == high) & (abs(local) > high) & is_finite(local),
        "underflows": (x == 0) & (local != 0) & (abs(local) < 2.0**format.min_exponent),
    }
