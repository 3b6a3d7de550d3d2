"""Judge a result against a golden by the vendor's standards."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from cubesim.analysis.standards.base import LIMITS, Check, ComparedCase, limit_text
from cubesim.analysis.standards.catalog import STANDARDS, Standard, get_standard
from cubesim.engine.scan import Totals
from cubesim.errors import as_integer, invalid
from cubesim.files import Printed
from cubesim.formats.arguments import shape_text
from cubesim.formats.arrays import as_array, bits_of, format_of
from cubesim.formats.catalog import FLOAT32, get_format
from cubesim.formats.convert import widen
from cubesim.report.display import Heading, Printable, Section, Table, counted, number, status
from cubesim.report.metrics import Metrics, error_table
from cubesim.report.plots import plot_errors

_WORST_SHOWN = 5
_RTOLS = 4  # how far beyond its rtol the default lets a whole result be


class Element(NamedTuple):
    at: tuple[int, ...]
    actual: float
    golden: float


@dataclass(frozen=True, repr=False, eq=False)
class _Judgement(Printable):
    passed: bool
    metrics: Metrics
    worst: tuple[Element, ...]  # worst first
    case: ComparedCase = field(repr=False)

    def __bool__(self) -> bool:
        return self.passed

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A heat map of the error and a histogram of its ULPs, as a matplotlib figure; saved if `path` is given."""
        title = f"{shape_text(self.case.actual.shape)} {self.case.format} against its golden"
        return plot_errors(self.case.actual, self.case.golden, path, title=title, format=self.case.format)

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "shape": list(self.case.actual.shape),
            "dtype": "hf32" if self.case.hf32 else self.case.format.name,
            "metrics": self.metrics.to_dict(),
            "worst": [{"index": list(at), "actual": actual, "golden": golden} for at, actual, golden in self.worst],
        }

    @property
    def _subject(self) -> str:
        return f"{shape_text(self.case.actual.shape)} {'hf32' if self.case.hf32 else self.case.format}"

    def _error_sections(self) -> Iterator[Section]:
        yield error_table({"": self.metrics})
        if self.worst:
            rows = [[str(list(at)), f"{a:.9g}", f"{g:.9g}", float(a - g)] for at, a, g in self.worst]
            yield Table(["worst elements", "actual", "golden", "error"], rows)


@dataclass(frozen=True, repr=False, eq=False)
class Verdict(_Judgement):
    """One standard's judgement. It is true if the result passed."""

    standard: str
    checks: tuple[Check, ...]
    offenders: int | None  # the error count that the vendor's checker would print
    holes: tuple[str, ...]  # why a pass should not be trusted
    notes: tuple[str, ...]

    @property
    def reason(self) -> str:
        """The first failed check, or the hole that a pass went through."""
        if self.holes:
            return f"hole: {self.holes[0]}"
        return "" if self.passed else next(str(check) for check in self.checks if not check.passed)

    def sections(self) -> Iterator[Section]:
        result = "FAIL" if not self.passed else "PASS, but only through a hole" if self.holes else "PASS"
        offenders = f" ({counted(self.offenders, 'offending element')})" if self.offenders and not self.passed else ""
        remark = ", which has a hole here" if self.holes and not self.passed else offenders
        colour = None if self.holes and self.passed else self.passed
        yield Heading(f"{result}: {self._subject} by {self.standard}{remark}", colour)
        yield from (f"- {text}" for text in (*self.holes, *self.notes))
        if self.checks:
            rows = [[c.name, c.value, f"{c.relation} {limit_text(c.limit)}", status(c.passed)] for c in self.checks]
            yield Table(["check", "value", "limit", ""], rows, "lrll")
        yield from self._error_sections()

    def summary(self) -> dict[str, Any]:
        """The part of `to_dict` that depends on the standard."""
        return {
            "standard": self.standard,
            "passed": self.passed,
            "checks": [check.to_dict() for check in self.checks],
            "offenders": self.offenders,
            "holes": list(self.holes),
            "notes": list(self.notes),
        }

    def to_dict(self) -> dict[str, Any]:
        return self.summary() | super().to_dict()


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(_Judgement):
    """Every standard that applies, side by side. They contradict each other, so `passed` is the default verdict."""

    standard: str
    verdicts: Mapping[str, Verdict]
    skipped: tuple[str, ...]  # for want of a baseline

    def table(self) -> Table:
        rows = [[name, status(verdict.passed), verdict.reason] for name, verdict in self.verdicts.items()]
        return Table(["standard", "", "why"], rows, "lll")

    def sections(self) -> Iterator[Section]:
        passes = sum(verdict.passed for verdict in self.verdicts.values())
        tally = f"{passes} of {counted(len(self.verdicts), 'standard')} pass"
        yield Heading(f"{status(self.passed).upper()}: {self._subject} by {self.standard}; {tally}", self.passed)
        yield self.table()
        if self.skipped:
            yield f"With a baseline there would also be {', '.join(self.skipped)}."
        yield from self._error_sections()

    def to_dict(self) -> dict[str, Any]:
        verdicts = {name: verdict.summary() for name, verdict in self.verdicts.items()}
        return {"standard": self.standard, **super().to_dict(), "verdicts": verdicts, "skipped": list(self.skipped)}


def compare(
    actual: Any,
    golden: Any,
    *,
    standard: str | None = None,
    baseline: Any = None,
    k: int | None = None,
    dtype: Any = None,
    where: Any = None,
    **options: Any,
) -> Any:
    """The `Verdict` of one standard on `actual`, or for `standard="all"` a `Comparison` of them all.

    `golden` is the result in higher precision, and `baseline` the result of a GPU or CPU at the precision of `actual`.
    A named standard is the vendor's, holes and all. The default is "mixed", or "dual" if there is a baseline, except
    that it fails what would pass only through a hole. `k` is the length of the reduction.
    Limits follow the dtype of `actual`; pass `dtype="hf32"`, or the device's dtype if the data was widened since.
    `where` is a boolean mask of the elements to judge. `options` replace the standard's own limits.
    """
    case = _case(actual, golden, baseline, k, dtype, where)
    if isinstance(standard, str) and standard.strip().lower() == "all":
        return compare_all(case, options)
    if standard is None:
        return _without_holes(judge(case, _default_standard(case), options), options)
    return judge(case, get_standard(standard), options)


def judge(case: ComparedCase, standard: Standard, options: Mapping[str, Any]) -> Verdict:
    ruling = standard.apply(case, options)
    passed = all(check.passed for check in ruling.checks) if ruling.passed is None else ruling.passed
    ranking = case.gross_errors if ruling.totals is None else ruling.totals
    return Verdict(
        passed,
        case.metrics,
        worst_elements(ranking, case.actual, case.golden),
        case,
        _name(standard, options),
        tuple(ruling.checks),
        None if ruling.totals is None else ruling.totals.get("offenders"),
        (*ruling.holes, *_overlooked(case)) if passed else (),
        tuple(ruling.notes),
    )


def compare_all(case: ComparedCase, options: Mapping[str, Any]) -> Comparison:
    """Each option goes to every standard that takes it, unless the standard's name fixes it."""
    default = _default_standard(case)
    listed = [standard for standard in STANDARDS.values() if standard is default or standard.is_listed(case)]
    skipped = [each for each in listed if each.needs_baseline and case.baseline is None]
    taken = {
        standard: {name: options[name] for name in options if name in standard.options and name not in standard.presets}
        for standard in listed
        if standard not in skipped
    }
    for name in options:
        if not any(name in own for own in taken.values()):
            raise invalid(f"none of the standards that apply has the option {name!r}")
    verdicts = {standard.name: judge(case, standard, own) for standard, own in taken.items()}
    first = _without_holes(verdicts[default.name], taken[default])
    names = tuple(standard.name for standard in skipped)
    return Comparison(first.passed, case.metrics, first.worst, case, default.name, verdicts, names)


def _default_standard(case: ComparedCase) -> Standard:
    return get_standard("mixed" if case.baseline is None else "dual")


def _without_holes(verdict: Verdict, options: Mapping[str, Any]) -> Verdict:
    case, found = verdict.case, verdict.metrics
    if case.actual.size and not found.count:
        raise invalid("where selects no element, so there is nothing to judge")
    if not verdict.passed or options:  # limits of the caller's own mean what they say
        return verdict
    holes = list(verdict.holes)
    # An absolute limit lets anything through on values as small as itself.
    too_far = case.baseline is None and case.kind in LIMITS and found.relative_l2 > _RTOLS * LIMITS[case.kind].rtol
    if too_far and found.rmse > case.format.smallest and not holes:
        holes.append(f"its atol lets through a relative L2 error of {number(found.relative_l2)} on such small values")
    return replace(verdict, passed=not holes, holes=tuple(holes))


def _name(standard: Standard, options: Mapping[str, Any]) -> str:
    """The name of the row that these options make it, as dual with level L2 is dual_l2."""
    chosen = {name: str(options.get(name, value)).lower() for name, value in standard.presets.items()}
    for row in STANDARDS.values():
        if row.rule is standard.rule and chosen == {name: value.lower() for name, value in row.presets.items()}:
            return row.name
    return standard.name


def _overlooked(case: ComparedCase) -> Iterator[str]:
    """What no passing result should hold."""
    if case.metrics.non_finite:
        yield f"it lets through {case.metrics.non_finite:,} unmatched NaN or Inf"
    if case.metrics.max_ulps > 1 and (gross := case.gross_errors["offenders"]):
        yield f"it lets through {counted(gross, 'error')} of over 50%"


def worst_elements(
    ranking: Totals, actual: np.ndarray, golden: np.ndarray, count: int = _WORST_SHOWN
) -> tuple[Element, ...]:
    places = ranking.worst(count)
    return tuple(map(Element, places, _values_at(actual, places), _values_at(golden, places)))


def _values_at(x: np.ndarray, places: list[tuple[int, ...]]) -> list[float]:
    picked = np.array([bits_of(x)[place] for place in places], f"u{x.itemsize}").view(x.dtype)
    return (picked if x.dtype.kind in "iu" else widen(picked)).tolist()


def _case(actual: Any, golden: Any, baseline: Any, k: Any, dtype: Any, where: Any) -> ComparedCase:
    given = actual, golden
    actual = _as_numbers(actual, "actual")
    golden = _as_numbers(golden, "golden", actual.shape)
    # A text is judged to the digits printed.
    actual = given[0].nearest(golden) if isinstance(given[0], Printed) else actual
    golden = given[1].nearest(actual) if isinstance(given[1], Printed) else golden
    baseline = None if baseline is None else _as_numbers(baseline, "baseline", actual.shape)
    hf32 = isinstance(dtype, str) and dtype.strip().lower() == "hf32"
    format = FLOAT32 if hf32 else format_of(actual, "actual") if dtype is None else get_format(dtype)
    if where is not None:
        where = as_array(where, "where")
        axes = zip(where.shape[::-1], actual.shape[::-1], strict=False)
        if where.dtype != bool or where.ndim > actual.ndim or any(own not in (1, extent) for own, extent in axes):
            raise invalid(f"where must be booleans that broadcast to {actual.shape}, got {where.dtype} {where.shape}")
    return ComparedCase(actual, golden, format, baseline, None if k is None else as_integer(k, "k", 0), hf32, where)


def _as_numbers(x: Any, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    x = as_array(x, name)
    if shape is not None and x.shape != shape:
        raise invalid(f"actual has shape {shape}, but {name} has shape {x.shape}")
    return x.view(np.uint8) if x.dtype == bool else x.view(format_of(x, name).dtype)
