"""Rules for moves, casts, integers and quantisers: the result is the golden, or the code next to it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cubesim.analysis.standards.base import Check, ComparedCase, Ruling, as_limit, mean, none_of, only_if
from cubesim.engine.scan import Terms, scan
from cubesim.formats.arrays import bits_of, format_of
from cubesim.formats.blocks import chunks
from cubesim.formats.convert import cast
from cubesim.jit.values import I8, I32, Value
from cubesim.report.display import counted
from cubesim.report.metrics import ranked, same

_EXACT_IN_FLOAT64 = 2**53


def equal(case: ComparedCase, *, threshold: Any = 0) -> Ruling:
    """Equal values, or values within `threshold`. NaN equals nothing, and -0 equals +0."""
    threshold = as_limit(threshold, "threshold", 0)
    totals = case.scan(_distance_terms, threshold=threshold)
    if case.actual.dtype.kind in "iu" and case.golden.dtype.kind in "iu" and totals["max_size"] >= _EXACT_IN_FLOAT64:
        totals["offenders"] = sum(
            int(np.count_nonzero(abs(a.astype(object) - g.astype(object)) > threshold)) for a, g in _pieces(case)
        )
    name = f"elements more than {threshold:g} off" if threshold else "unequal elements"
    return Ruling([none_of(name, totals["offenders"])], totals)


def stand_quantize(case: ComparedCase) -> Ruling:
    return equal(case, threshold=1)


def exact(case: ComparedCase) -> Ruling:
    """The bit patterns of the golden, once it is rounded to the result's dtype."""
    if case.format.is_integer:
        return equal(case)
    differing = sum(int(np.count_nonzero(a != g)) for a, g in _codes(case))
    totals = case.scan(_distance_terms, threshold=0)
    totals["offenders"] = differing
    return Ruling([none_of("elements with other bits", differing)], totals)


def requant(case: ComparedCase) -> Ruling:
    """At most 0.1% of the 8-bit codes are more than 1 apart, NaN pairs excepted."""
    apart = wrapped = 0
    for a, g in _codes(case):
        dtype = case.format.dtype
        totals = scan(_code_terms, (a.view(dtype), g.view(dtype), a.view(np.int8), g.view(np.int8)))
        apart, wrapped = apart + totals["apart"], wrapped + totals["wrapped"]
    count = case.metrics.count
    hole = f"the difference of two codes wraps in int8, which hides {counted(wrapped, 'element')} of the wrong sign"
    return Ruling(
        [Check("share of codes more than 1 apart", mean(apart, count), "<=", 0.001)],
        holes=only_if(mean(apart + wrapped, count) > 0.001, hole),
    )


def _pieces(case: ComparedCase) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for chunk in chunks(case.actual.shape, limit=1 << 18):
        chosen = ... if case.where is None else np.broadcast_to(case.where, case.actual.shape)[chunk]
        yield case.actual[chunk][chosen], case.golden[chunk][chosen]


def _codes(case: ComparedCase) -> Iterator[list[np.ndarray]]:
    for pair in _pieces(case):
        yield [bits_of(x if format_of(x, "x") == case.format else cast(x, case.format)) for x in pair]


def _distance_terms(a: Value, g: Value, *, threshold: Value) -> Terms:
    error = abs(a - g)
    return {"offenders": ~((a == g) | (error <= threshold)), "max_size": abs(g)} | ranked(error, a, g)


def _code_terms(a: Value, g: Value, a_code: Value, g_code: Value) -> Terms:
    difference = (a_code - g_code).to(I32)
    apart = abs(difference.to(I8)) > 1  # the magnitude of -128 is -128
    return {"apart": apart & ~same(a, g), "wrapped": (abs(difference) > 1) & ~apart & ~same(a, g)}
