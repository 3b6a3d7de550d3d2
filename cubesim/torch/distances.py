"""The few figures that the trace keeps of every result, in one pass over it."""

import math
from typing import Any, NamedTuple

from cubesim.engine.scan import Terms, scan
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.catalog import Format
from cubesim.jit.values import Value, where
from cubesim.report.metrics import is_finite, ratio, same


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
    arrays = [as_array(x, "a result") for x in (result, local, accumulated)]
    totals = scan(_terms, arrays, format or format_of(arrays[0], "a result"))
    own, whole = (math.sqrt(ratio(totals[f"{name}_errors"], totals[name])) for name in ("local", "accumulated"))
    return Distances(
        # A NaN or Inf that came in with the operands is not this operation's doing.
        math.inf if totals["overflows"] else own,
        math.inf if totals["unmatched"] or math.isnan(whole) else whole,
        totals["overflows"] + totals["clipped"],
        totals["underflows"],
    )


def _terms(format: Format, x: Value, local: Value, accumulated: Value) -> Terms:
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
