"""The rules of msprobe's API accuracy checker and of its dump comparison."""

import math
from typing import Any, NamedTuple

from cubesim.analysis.standards.base import (
    LEVELS,
    LIMITS,
    Check,
    ComparedCase,
    Ruling,
    as_choice,
    host_cast,
    mean,
    metric_terms,
    none_of,
    only_if,
    ratio_checks,
    three_metrics,
)
from cubesim.engine.scan import Terms, Totals
from cubesim.formats.catalog import FLOAT16, FLOAT32, Format
from cubesim.jit.values import Value, maximum, minimum, where
from cubesim.report.display import number
from cubesim.report.metrics import is_finite, ranked, ulp


class _Constants(NamedTuple):
    epsilon: float  # added to |g| under a relative error
    small: float
    benchmark_small_error: float
    absolute_small_error: float
    relative: float
    range: Format  # the golden counts as finite if it is in this format


_CONSTANTS = {
    "fp16": _Constants(2**-23, 2**-10, 1e-16, 2**-16, 2**-10, FLOAT16),
    "bf16": _Constants(2**-8, 2**-10, 1e-16, 1e-16, 2**-8, FLOAT32),
    "fp32": _Constants(2**-52, 2**-20, 2**-30, 2**-30, 2**-20, FLOAT32),
}


def absolute(case: ComparedCase) -> Ruling:
    """Every element is within a relative limit, or an absolute one if it is small."""
    totals = case.scan(_absolute_terms, _CONSTANTS[case.plain_kind], case.format)
    return Ruling([none_of("offenders", totals["offenders"])], totals)


def _absolute_terms(constants: _Constants, format: Format, a: Value, g: Value) -> Terms:
    finite = is_finite(a) & is_finite(host_cast(g, constants.range))
    small = finite & (abs(g) <= constants.small)
    a_clipped, g_clipped = (minimum(format.max_value, maximum(format.min_value, x)) for x in (a, g))
    error = abs(where(finite, a - g, a_clipped - g_clipped))
    relative = error / (abs(g) + constants.epsilon)
    excess = where(small, error / constants.absolute_small_error, relative / constants.relative)
    return {"offenders": ~(excess <= 1) & ((a == a) | (g == g))} | ranked(excess, a, g)


def thousandth(case: ComparedCase) -> Ruling:
    """99.9% of the elements have a relative error under 0.001."""
    totals = _share_beyond(case, 0.001)
    return Ruling([Check("share beyond 0.001 |g|", mean(totals["offenders"], totals["count"]), "<=", 0.001)], totals)


def _share_beyond(case: ComparedCase, limit: float) -> Totals:
    return case.scan(_share_terms, epsilon=_CONSTANTS[case.plain_kind].epsilon, limit=limit)


def _share_terms(a: Value, g: Value, *, epsilon: Value, limit: Value) -> Terms:
    relative = abs(a - g) / (abs(g) + epsilon)
    return {"offenders": ~(relative < limit)} | ranked(relative, a, g)


def ulp_rule(case: ComparedCase) -> Ruling:
    """Few elements are many ULPs off, or fewer than in the baseline. Any one check is enough."""
    wide = case.plain_kind == "fp32"
    limit, most = (32, 0.05) if wide else (1, 0.001)
    totals = case.scan_three(_ulp_terms, FLOAT32 if wide else case.format, limit=limit)
    share, theirs = (mean(totals[name], totals["count"]) for name in ("offenders", "b_offenders"))
    checks = [Check(f"share beyond {limit} ULP", share, "<", most)]
    if wide:
        checks.append(Check("mean ULP error", mean(totals["ulps"], totals["count"]), "<", 64))
    if case.baseline is not None:
        checks.append(Check("share over the baseline's", share / max(theirs, LIMITS[case.plain_kind].small), "<", 1))
    notes = only_if(len(checks) > 1, "any one check is enough")
    return Ruling(checks, totals, any(check.passed for check in checks), notes=notes)


def _ulp_terms(format: Format, a: Value, g: Value, b: Value, *, limit: Value) -> Terms:
    unit = ulp(where(g == 0, 1, g), format)
    ulps = abs(a - g) / unit
    return {"ulps": ulps, "offenders": ulps > limit, "b_offenders": abs(b - g) / unit > limit} | ranked(ulps, a, g)


def benchmark(case: ComparedCase, *, level: Any = "L0") -> Ruling:
    """The errors are within a multiple of the baseline's. msprobe takes L2 for matmuls and L0 for convolutions."""
    limits, floor = LEVELS[as_choice(level, "level", LEVELS)], LIMITS[case.plain_kind].small
    totals = case.scan_three(_benchmark_terms, _CONSTANTS[case.plain_kind])

    def figures(name: str) -> tuple[float, float, float]:
        count, used = totals["count"], totals[f"{name}_normal"]
        mare, mere, _ = three_metrics(totals, name, used)
        return mare, mere, math.sqrt(mean(totals[f"{name}_squares"], count) * (count / (used + 1e-4) + 1e-4))

    ours, theirs = (mean(totals[f"{name}_small_offenders"], totals[f"{name}_small"]) for name in "ab")
    checks = ratio_checks(figures("a"), figures("b"), floor, limits)
    balance = abs(mean(totals["above"] - totals["below"], totals["count"]))
    note = f"its error balance, which decides nothing, is {number(balance)}"
    return Ruling([*checks, Check("small-value ratio", ours / max(theirs, floor), "<=", 2)], totals, notes=[note])


def _benchmark_terms(constants: _Constants, a: Value, g: Value, b: Value) -> Terms:
    narrowed = host_cast(g, constants.range)
    terms = {"above": a > narrowed, "below": a < narrowed}
    for name, x in (("a", a), ("b", b)):
        finite = is_finite(x) & is_finite(narrowed)
        small = finite & (abs(g) <= constants.small)
        terms |= metric_terms(name, x, g, finite & ~small, abs(g) + constants.epsilon)
        terms[f"{name}_normal"], terms[f"{name}_small"] = finite & ~small, small
        terms[f"{name}_small_offenders"] = small & (abs(x - g) > constants.benchmark_small_error)
    return terms | ranked(terms["max_a"], a, g)


def precheck(case: ComparedCase) -> Ruling:
    """The check on one device: the cosine, then the largest error, then the share of large relative errors."""
    cosine, error = _cosine_and_error(case)
    size = Check("largest error", error, "<", 0.001)
    # msprobe passes over the cosine of one element, and one that a NaN or Inf makes undefined.
    direction = [] if math.isnan(cosine) or case.metrics.count == 1 else [Check("cosine", cosine, ">", 0.99)]
    if not all(check.passed for check in direction):
        return Ruling(direction)
    if size.passed:
        return Ruling([*direction, size])
    limits = (0.001, 0.0001) if case.plain_kind == "fp32" else (0.01, 0.001)
    totals = [_share_beyond(case, limit) for limit in limits]
    required, advised = (
        Check(f"share beyond {limit:g} |g|", mean(each["offenders"], each["count"]), "<", limit)
        for limit, each in zip(limits, totals, strict=True)
    )
    warning = only_if(required.passed and not advised.passed, f"msprobe warns: {advised}")
    return Ruling([*direction, required], totals[0], notes=warning)


def dump(case: ComparedCase) -> Ruling:
    """Whether the dump comparison leaves the tensor unflagged."""
    cosine, error = _cosine_and_error(case)
    least = 0.99 if error > 0.001 else 0.9
    checks = [Check("cosine", cosine, ">=", least), Check("largest error", error, "<=", 1)]
    return Ruling(checks, passed=not (cosine < least or error > 1))


def _cosine_and_error(case: ComparedCase) -> tuple[float, float]:
    totals = case.scan(_cosine_terms)
    norms = math.sqrt(totals["a_squares"]) * math.sqrt(totals["g_squares"])
    cosine = totals["products"] / norms if norms else float(totals["a_squares"] == totals["g_squares"])
    return cosine, math.nan if totals["undefined"] else totals["max_error"]


def _cosine_terms(a: Value, g: Value) -> Terms:
    error = abs(a - g)
    return {"products": a * g, "a_squares": a * a, "g_squares": g * g, "max_error": error, "undefined": error != error}
