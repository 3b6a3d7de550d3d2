"""The checkers that come with CATLASS and with the Ascend C samples."""

from typing import Any

from cubesim.analysis.standards.atk import LONG_K, NO_K
from cubesim.analysis.standards.base import (
    LEVELS,
    RATIO_NAMES,
    RELATIVE_FLOOR,
    Check,
    ComparedCase,
    Ruling,
    as_limit,
    limit_text,
    mean,
    metric_terms,
    only_if,
    ratio_checks,
    three_metrics,
)
from cubesim.analysis.standards.identity import equal
from cubesim.engine.scan import Terms
from cubesim.errors import invalid
from cubesim.jit.values import F32, F64, Value, maximum
from cubesim.report.metrics import is_finite, ranked, same

_FLOORS_OF_55 = {"fp16": 2**-11, "bf16": 2**-8}
_SMALL_OF_62 = 2**-6


def compare_data(case: ComparedCase) -> Ruling:
    """CATLASS's CompareData: no error above t max(1, |g|), whatever the float dtype. Integers are equal."""
    return equal(case) if case.format.is_integer else _compare_data(case, 2**-8, 1)


def compare_data_bfloat16(case: ComparedCase) -> Ruling:
    """CATLASS's CompareDataBfloat16: no error above t max(2^-8, |g|)."""
    return _compare_data(case, 2**-7, 2**-8)


def _compare_data(case: ComparedCase, threshold: float, floor: float) -> Ruling:
    threshold *= 2 if (case.k or 0) >= LONG_K else 1
    totals = case.scan(_compare_data_terms, threshold=threshold, floor=floor)
    check = Check(f"error / ({limit_text(threshold)} max(|g|, {limit_text(floor)}))", totals["max_excess"], "<=", 1)
    return Ruling([check], totals, notes=only_if(case.k is None, NO_K))


def _compare_data_terms(a: Value, g: Value, *, threshold: Value, floor: Value) -> Terms:
    error = abs(a.to(F32) - g.to(F32))
    limit = threshold.to(F32) * maximum(abs(g.to(F32)), floor.to(F32))
    excess = error.to(F64) / limit.to(F64)
    return {"offenders": error > limit, "max_excess": excess} | ranked(excess, a, g)


def compute_error_metrics(case: ComparedCase, *, limits: Any = LEVELS["L1"]) -> Ruling:
    """CATLASS's ComputeErrorMetrics: `limits` on the MARE, MERE and RMSE ratios to the baseline, with no floor."""
    parts = limits.split(",") if isinstance(limits, str) else limits
    if not isinstance(parts, list | tuple) or len(parts) != len(RATIO_NAMES):
        raise invalid(f"limits must be three numbers, for MARE, MERE and RMSE, got {limits!r}")
    limits = [as_limit(limit, "limits") for limit in parts]
    totals = case.scan_three(_ratio_terms, False)
    if not totals["count"]:
        return Ruling([Check("elements", 0, ">", 0)])
    ours, theirs = ((totals[f"max_{name}"], *three_metrics(totals, name, totals["count"])[1:]) for name in "ab")
    figures = list(zip(RATIO_NAMES, ours, theirs, limits, strict=True))
    checks = [Check(f"{name} ratio", a / b if b > 0 else 0.0, "<=", limit) for name, a, b, limit in figures]
    unjudged = any(a != 0 and not b > 0 for _, a, b, _ in figures)
    return Ruling(checks, totals, holes=only_if(unjudged, "the baseline's error is 0 or NaN, so the ratio counts as 0"))


def example_55(case: ComparedCase) -> Ruling:
    """The script of CATLASS's example 55: ratios to the baseline strictly under 10, 2 and 2."""
    return _script_ratios(case, _FLOORS_OF_55.get(case.kind, 2**-12))


def example_62_scales(case: ComparedCase) -> Ruling:
    return _script_ratios(case, (2**-11, 2**-11, 2**-6))


def example_62(case: ComparedCase) -> Ruling:
    """The same for example 62's e4m3 elements, but values up to 2^-6 are judged by a count of absolute errors."""
    totals = case.scan_three(_example_62_terms)
    ours, theirs = (
        (*three_metrics(totals, name, totals[f"{name}_large"])[:2], three_metrics(totals, name, totals["count"])[2])
        for name in "ab"
    )
    small = Check("small-value ratio", totals["a_small"] / max(totals["b_small"], 1), "<", 2)
    return Ruling([*ratio_checks(ours, theirs, (_SMALL_OF_62, _SMALL_OF_62, 2**-2), LEVELS["L0"], "<"), small], totals)


def _example_62_terms(a: Value, g: Value, b: Value) -> Terms:
    small = (abs(a) <= _SMALL_OF_62) | (abs(g) <= _SMALL_OF_62)
    terms: Terms = {}
    for name, x in (("a", a), ("b", b)):
        large = (abs(x) > _SMALL_OF_62) & (abs(g) > _SMALL_OF_62)
        terms |= metric_terms(name, x, g, large, abs(g + RELATIVE_FLOOR))
        terms[f"{name}_squares"], terms[f"{name}_large"] = (x - g) * (x - g), large
        terms[f"{name}_small"] = small & (abs(x - g) > _SMALL_OF_62)
    return terms | ranked(terms["max_a"], a, g)


def _script_ratios(case: ComparedCase, floor: float | tuple[float, ...]) -> Ruling:
    totals = case.scan_three(_ratio_terms, True)
    ours, theirs = (three_metrics(totals, name, totals["count"]) for name in "ab")
    return Ruling(ratio_checks(ours, theirs, floor, LEVELS["L0"], "<"), totals)


def _ratio_terms(floor_inside: bool, a: Value, g: Value, b: Value) -> Terms:
    size = abs(g + RELATIVE_FLOOR) if floor_inside else None
    terms = metric_terms("a", a, g, size=size) | metric_terms("b", b, g, size=size)
    return terms | ranked(terms["max_a"], a, g)


def verify_result(case: ComparedCase, *, rtol: Any = 1e-3, atol: Any = 1e-3, error_tol: Any = 1e-3) -> Ruling:
    """The share of elements beyond atol + rtol |g| is at most `error_tol`."""
    rtol, atol = as_limit(rtol, "rtol", 1e-3), as_limit(atol, "atol", 1e-3)
    totals = case.scan(_close_terms, rtol=rtol, atol=atol)
    share, most = mean(totals["offenders"], totals["count"]), as_limit(error_tol, "error_tol", 1e-3)
    return Ruling([Check(f"share beyond {limit_text(atol)} + {limit_text(rtol)} |g|", share, "<=", most)], totals)


def _close_terms(a: Value, g: Value, *, rtol: Value, atol: Value) -> Terms:
    error, tolerance = abs(a - g), atol + rtol * abs(g)
    return {"offenders": ~same(a, g) & ~(is_finite(g) & (error <= tolerance))} | ranked(error / tolerance, a, g)
