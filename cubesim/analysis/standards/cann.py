"""CANN's open-source, benchmark and commercial standards."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubesim.analysis.standards.base import (
    LEVELS,
    LIMITS,
    RELATIVE_FLOOR,
    Check,
    ComparedCase,
    Ruling,
    as_choice,
    as_limit,
    host_cast,
    limit_text,
    mean,
    metric_terms,
    none_of,
    only_if,
    ratio_checks,
    three_metrics,
)
from cubesim.analysis.standards.identity import equal, exact
from cubesim.engine.scan import Terms
from cubesim.errors import invalid
from cubesim.formats.catalog import Format
from cubesim.jit.values import Value, copysign, maximum, where
from cubesim.report.display import counted, number
from cubesim.report.metrics import is_finite, ranked, same, ulp

UNMATCHED = "unmatched NaN or Inf"
_LEAST_RECHECK_SEEDS = 200
_BOOTSTRAP_SAMPLES = 2000


def mixed(case: ComparedCase, *, rtol: Any = None, atol: Any = None, max_error: Any = None) -> Ruling:
    """99% of elements within atol + rtol |g|, and all within the cap or 32 ULP (or `max_error`)."""
    limits = LIMITS[case.kind]
    rtol, atol = as_limit(rtol, "rtol", limits.rtol), as_limit(atol, "atol", limits.atol)
    cap, ulps = as_limit(max_error, "max_error", limits.cap), 32 if max_error is None else 0
    totals = case.scan(_mixed_terms, case.format, rtol=rtol, atol=atol, cap=cap, ulps=ulps)
    checks = [
        none_of(UNMATCHED, case.metrics.non_finite),
        Check(
            f"share beyond {limit_text(atol)} + {limit_text(rtol)} |g|",
            mean(totals["offenders"], totals["count"]),
            "<=",
            0.01,
        ),
        none_of(f"errors above {limit_text(cap)}{' and 32 ULP' if ulps else ''}", totals["capped"]),
    ]
    return Ruling(checks, totals)


def _mixed_terms(format: Format, a: Value, g: Value, *, rtol: Value, atol: Value, cap: Value, ulps: Value) -> Terms:
    error, finite = abs(a - g), is_finite(a) & is_finite(g)
    tolerance, limit = atol + rtol * abs(g), maximum(cap, ulps * ulp(g, format))
    return {
        "offenders": ~same(a, g) & ~(finite & (error <= tolerance)),
        "capped": finite & (error > limit),
    } | ranked(maximum(error / tolerance, error / limit), a, g)


def mere_mare(case: ComparedCase, *, threshold: Any = None) -> Ruling:
    """The mean relative error is under the threshold, and the largest under ten times that."""
    totals = case.scan(_relative_terms)
    mare, mere, _ = three_metrics(totals, "a", totals["count"])
    return Ruling(_mere_mare_checks(mere, mare, as_limit(threshold, "threshold", LIMITS[case.kind].relative)), totals)


def _mere_mare_checks(mere: float, mare: float, threshold: float) -> list[Check]:
    return [Check("MERE", mere, "<", threshold), Check("MARE", mare, "<", 10 * threshold)]


def _relative_terms(a: Value, g: Value) -> Terms:
    terms = metric_terms("a", a, g)
    return terms | ranked(terms["max_a"], a, g)


def cann_bench(case: ComparedCase, *, threshold: Any = None) -> Ruling:
    """`mere_mare` against the rounded golden; failing that, no more offenders than twice the baseline's."""
    if case.format.is_integer:
        return equal(case, threshold=threshold)
    limits = LIMITS.get(case.kind, LIMITS["fp32"])
    threshold = as_limit(threshold, "threshold", limits.relative)
    if threshold == 0:
        return exact(case)
    totals = case.scan_three(
        _bench_terms,
        case.format,
        case.baseline is not None,
        limit=10 * threshold,
        small=limits.small,
        small_error=limits.small_error,
        cancellation=limits.cancellation,
    )
    specials = none_of("NaN on one side, or opposite Infs", totals["unmatched"])
    holes = only_if(
        totals["one_sided"], f"Inf is read as the largest value in {counted(totals['one_sided'], 'element')}"
    )
    mare, mere, _ = three_metrics(totals, "a", totals["kept"])
    first = _mere_mare_checks(mere, mare, threshold)
    if all(check.passed for check in first):
        return Ruling([specials, *first], totals, holes=holes)

    checks = [
        Check(f"{name} offenders", totals[f"a_{name}"], "<=", 2 * max(totals[f"b_{name}"], floor))
        for name, floor in (("small", 1), ("cancellation", 1), ("normal", 0))
    ]
    totals["offenders"] = sum(check.value for check in checks)
    normal_mere = mean(totals["normal_relative"], totals["normal"])
    dropped = f"its second step has no limit on MERE, which is {number(normal_mere)} against {limit_text(threshold)}"
    unexplained = normal_mere >= max(threshold, 2 * mean(totals["baseline_relative"], totals["normal"]))
    note = f"MERE is {number(mere)} and MARE {number(mare)}, so the second step decides"
    return Ruling([specials, *checks], totals, holes=holes + only_if(unexplained, dropped), notes=[note])


def _bench_terms(
    format: Format,
    has_baseline: bool,
    a: Value,
    g: Value,
    b: Value,
    *,
    limit: Value,
    small: Value,
    small_error: Value,
    cancellation: Value,
) -> Terms:
    g = host_cast(g, format)
    dropped = (a != a) | (g != g) | (~is_finite(a) & ~is_finite(g))
    terms = {
        "kept": ~dropped,
        "unmatched": dropped & ~same(a, g),
        "one_sided": ~dropped & ~(is_finite(a) & is_finite(g)),
    }
    ranking = a, g
    a, g, b = (where(abs(x) == math.inf, copysign(format.max_value, x), x) for x in (a, g, b if has_baseline else g))
    is_small = ~dropped & (abs(g) < small)
    cancelled = ~dropped & ~is_small & (abs(g) < cancellation) & (abs(a) < cancellation)
    normal = ~(dropped | is_small | cancelled)
    relative = {name: abs(x - g) / (abs(g) + RELATIVE_FLOOR) for name, x in (("a", a), ("b", b))}
    for name, x in (("a", a), ("b", b)):
        terms[f"{name}_small"] = is_small & (abs(x - g) > small_error)
        terms[f"{name}_cancellation"] = cancelled & (relative[name] > limit)
        terms[f"{name}_normal"] = normal & (relative[name] > limit)
    terms["normal"] = normal
    terms["normal_relative"], terms["baseline_relative"] = (where(normal, each, 0) for each in relative.values())
    score = where(is_small, abs(a - g) / small_error, relative["a"] / limit)
    return terms | metric_terms("a", a, g, ~dropped) | ranked(score, *ranking)


def dual(case: ComparedCase, *, level: Any = "L1", saturating: Any = False) -> Ruling:
    """The errors are within a multiple of the baseline's. `saturating` leaves Inf out, for a device without it."""
    limits, ratios = LIMITS[case.kind], LEVELS[as_choice(level, "level", LEVELS)]
    skip_inf = as_choice(saturating, "saturating", ("false", "true")) == "true"
    totals = case.scan_three(_dual_terms, skip_inf, small=limits.small, small_error=limits.small_error)
    ours, theirs = (three_metrics(totals, name, totals["normal"]) for name in "ab")
    checks = [
        *ratio_checks(ours, theirs, limits.small, ratios),
        Check("small offenders", totals["a_small"], "<=", 2 * max(totals["b_small"], 1)),
        none_of(UNMATCHED, totals["unmatched"]),
    ]
    return Ruling(checks, totals)


def _dual_terms(skip_inf: bool, a: Value, g: Value, b: Value, *, small: Value, small_error: Value) -> Terms:
    finite = is_finite(a) & is_finite(g) & is_finite(b)
    normal, is_small = finite & (abs(g) >= small), finite & (abs(g) < small)
    unmatched = ~finite & ~same(a, b) & ~(~is_finite(g) & same(a, g))
    if skip_inf:
        unmatched &= (abs(g) != math.inf) & (abs(b) != math.inf)
    terms = {"normal": normal, "unmatched": unmatched}
    for name, x in (("a", a), ("b", b)):
        terms |= metric_terms(name, x, g, normal) | {f"{name}_small": is_small & (abs(x - g) > small_error)}
    return terms | ranked(abs(a - g) / maximum(abs(g), small), a, g)


def recheck(ratios: Sequence[float], seed: int = 0) -> Check:
    """The dual standard's second chance for a failed case, from its ratio under each of many seeds.

    It fails if the median is above 1 with 97.5% confidence, or if there are fewer than 200 ratios.
    """
    values = np.asarray(ratios, np.float64)
    if values.ndim != 1:
        raise invalid(f"ratios must be a list of numbers, got shape {values.shape}")
    if values.size < _LEAST_RECHECK_SEEDS:
        return Check("seeds", values.size, ">=", _LEAST_RECHECK_SEEDS)
    random = np.random.default_rng(seed)
    medians = [np.median(random.choice(values, values.size)) for _ in range(_BOOTSTRAP_SAMPLES)]
    return Check("2.5% quantile of the median ratio", float(np.quantile(medians, 0.025, method="lower")), "<=", 1)
