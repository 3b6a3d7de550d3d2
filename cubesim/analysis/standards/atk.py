"""The rules that ATK case files name. ATK's own code was not read; these follow the vendor's sibling checkers."""

from typing import Any

from cubesim.analysis.standards.base import (
    LEVELS,
    LIMITS,
    Check,
    ComparedCase,
    Ruling,
    as_choice,
    as_limit,
    balance_term,
    limit_text,
    mean,
    metric_terms,
    none_of,
    only_if,
    ratio_checks,
    three_metrics,
)
from cubesim.engine.scan import Terms
from cubesim.jit.values import Value, maximum
from cubesim.report.metrics import is_finite, ranked

KINDS = ("fp16", "bf16", "fp32")
LONG_K, VERY_LONG_K = 2048, 16384
TYPES = {
    "high_precision": (2**-11, 2**-8, 2**-14),
    "vector_fused": (2**-9, 2**-7, 2**-12),
    "high_performance": (2**-8, 2**-7, 2**-11),
}
OVERRIDES = tuple(f"{kind}_{limit}" for kind in KINDS for limit in ("error", "eb"))
NO_K = f"k was not given, so the limit for K < {LONG_K} applies"


def single_bm(case: ComparedCase, *, type: Any = "high_precision", **overrides: Any) -> Ruling:
    """Every element is within t max(|g|, 1), and the errors are balanced."""
    kind, type = case.plain_kind, as_choice(type, "type", TYPES)
    threshold = TYPES[type][KINDS.index(kind)]
    if type == "high_performance" and (case.k or 0) >= LONG_K:
        threshold *= 4 if kind == "fp32" and (case.k or 0) >= VERY_LONG_K else 2
    threshold = as_limit(overrides.get(f"{kind}_error"), f"{kind}_error", threshold)
    totals = case.scan(_single_terms, threshold=threshold)
    if totals["special_g"]:
        return _unjudged("golden")
    checks = [
        none_of(f"errors above {limit_text(threshold)} max(|g|, 1)", totals["offenders"]),
        _balance_check(case, totals, overrides),
    ]
    return Ruling(checks, totals, notes=only_if(type == "high_performance" and case.k is None, NO_K))


def _single_terms(a: Value, g: Value, *, threshold: Value) -> Terms:
    error, size = abs(a - g), maximum(abs(g), 1)
    terms = {"offenders": ~(error <= threshold * size), "balance": balance_term(a, g), "special_g": ~is_finite(g)}
    return terms | ranked(error / size, a, g)


def cv_fused_double_benchmark(
    case: ComparedCase,
    *,
    max_re_ratio: Any = None,
    max_re_ration: Any = None,  # as some case files spell it
    avg_re_ratio: Any = None,
    root_mean_squared_ratio: Any = None,
    **overrides: Any,
) -> Ruling:
    """Over all elements, the errors are within a multiple of the baseline's, and balanced."""
    given = {
        "max_re_ratio": max_re_ration if max_re_ratio is None else max_re_ratio,
        "avg_re_ratio": avg_re_ratio,
        "root_mean_squared_ratio": root_mean_squared_ratio,
    }
    limits = [as_limit(value, name, usual) for (name, value), usual in zip(given.items(), LEVELS["L0"], strict=True)]
    floor = LIMITS[case.plain_kind].small
    totals = case.scan_three(_double_terms)
    if totals["special_b"]:
        return _unjudged("baseline")
    specials = none_of("NaN or Inf", totals["special_a"])
    if not specials.passed:
        return Ruling([specials], totals)
    if totals["special_g"]:  # every figure is NaN, and the script fails only those that exceed their limit
        return _unjudged("golden")
    ours, theirs = (three_metrics(totals, name, totals["count"]) for name in "ab")
    return Ruling([*ratio_checks(ours, theirs, floor, limits), _balance_check(case, totals, overrides)], totals)


def _double_terms(a: Value, g: Value, b: Value) -> Terms:
    terms = metric_terms("a", a, g) | metric_terms("b", b, g) | {"balance": balance_term(a, g)}
    terms |= {f"special_{name}": ~is_finite(x) for name, x in zip("agb", (a, g, b), strict=True)}
    return terms | ranked(terms["max_a"], a, g)


def _balance_check(case: ComparedCase, totals: dict[str, Any], overrides: dict[str, Any]) -> Check:
    name = f"{case.plain_kind}_eb"
    limit = as_limit(overrides.get(name), name, LIMITS[case.plain_kind].balance)
    return Check("error balance", abs(mean(totals["balance"], totals["count"])), "<=", limit)


def _unjudged(culprit: str) -> Ruling:
    return Ruling([], holes=[f"the {culprit} holds NaN or Inf, so no element was checked"])
