"""What running or checking an example found."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from cubesim.analysis.compare.comparison import Element
from cubesim.analysis.diagnose import Diagnosis
from cubesim.analysis.standards.base import Check
from cubesim.catlass.problem import Data
from cubesim.report.display import Heading, Printable, Section, Table, counted, number, percent, status

_NAME_COLUMNS = 36
_ARGUMENT_COLUMNS = 25


@dataclass(frozen=True)
class Judgement:
    """One rule's verdict."""

    standard: str
    upstream: bool  # False for a check that cubesim adds
    passed: bool
    checks: tuple[Check, ...]
    errors: int | None  # the count that the binary would print
    worst: tuple[Element, ...]

    @property
    def margin(self) -> float:
        """The largest error over its tolerance. A rule that wants equality gives 0 or Inf."""
        shares = [c.value / c.limit if c.limit else 0.0 if c.passed else math.inf for c in self.checks]
        return math.inf if any(map(math.isnan, shares)) else max(shares)

    def to_dict(self) -> dict[str, Any]:
        checks, worst = [check.to_dict() for check in self.checks], [element._asdict() for element in self.worst]
        return asdict(self) | {"margin": self.margin, "checks": checks, "worst": worst}


@dataclass(frozen=True)
class Agreement:
    """How a device's output compares with the simulated one, over the elements that the rule compares."""

    count: int
    differing: int  # in their bits
    max_error: float

    def __str__(self) -> str:
        if not self.differing:
            return f"All {counted(self.count, 'element')} have the simulated bits."
        return (
            f"{self.differing:,} of {counted(self.count, 'element')} ({percent(self.differing, self.count)}) differ "
            f"from the simulated bits, by at most {number(self.max_error)}."
        )


@dataclass(frozen=True, repr=False, eq=False)
class Result(Printable):
    """The verdict on one case. It is true if the case passed."""

    example: str
    arguments: str
    chip: str
    any_rule: bool  # one passing rule of upstream's is enough
    judgements: tuple[Judgement, ...]
    nans: int
    notes: tuple[str, ...]
    seconds: float
    agreement: Agreement | None = None  # from `check`
    diagnosis: Diagnosis | None = None  # likewise
    output: Any = None  # the simulated array as the device stores it, or a tuple of them
    data: Data = field(default_factory=dict)  # the inputs and references

    @property
    def upstream_passed(self) -> bool | None:
        """The verdict that the example itself would print, or None if its rule could not be applied."""
        verdicts = [each.passed for each in self.judgements if each.upstream]
        return (any if self.any_rule else all)(verdicts) if verdicts else None

    @property
    def passed(self) -> bool:
        """Upstream's verdict, unless it is a bug, or a check that cubesim adds to close a hole in the rule fails."""
        if self.diagnosis is not None and self.diagnosis.verdict == "bug":
            return False
        return self.upstream_passed is not False and all(each.passed or each.upstream for each in self.judgements)

    @property
    def margin(self) -> float:
        """Error over tolerance: above 1 fails."""
        upstream, added = ([each.margin for each in self.judgements if each.upstream == side] for side in (True, False))
        return max([(min if self.any_rule else max)(upstream, default=0), *added])

    def __bool__(self) -> bool:
        return self.passed

    def sections(self) -> Iterator[Section]:
        verdict = status(self.passed).upper() + (f" with {counted(self.nans, 'NaN')}" if self.nans else "")
        yield Heading(f"{verdict}: {self.example} {self.arguments}", None if self.passed and self.nans else self.passed)
        rows = [
            [
                each.standard if each.upstream else "(added)",
                c.name,
                c.value,
                f"{c.relation} {c.limit:g}",
                status(c.passed),
            ]
            for each in self.judgements
            for c in each.checks
        ]
        yield Table(["rule", "check", "value", "limit", ""], rows, "llrll")
        failed = next((each for each in self.judgements if not each.passed), None)
        if failed and not self.passed:
            if self.upstream_passed:
                yield "Upstream would pass this output, but it fails a check that cubesim adds."
            elif failed.errors:
                yield f"Error count: {failed.errors}"
            rows = [[str(list(at)), f"{actual:.9g}", f"{golden:.9g}"] for at, actual, golden in failed.worst]
            yield Table(["worst elements", "output", "golden"], rows)
        elif self.upstream_passed and not self.passed:
            yield "Upstream would pass this output, but it is further from float64 than rounding explains."
        if self.agreement:
            yield str(self.agreement)
        if self.diagnosis is not None and self.diagnosis.verdict != "exact":
            yield from self.diagnosis.sections()
        yield from (f"- {note}" for note in self.notes)

    def to_dict(self) -> dict[str, Any]:
        names = "example", "arguments", "chip", "passed", "upstream_passed", "margin", "nans"
        return {
            **{name: getattr(self, name) for name in names},
            "rules": [each.to_dict() for each in self.judgements],
            "agreement": self.agreement and asdict(self.agreement),
            "diagnosis": None if self.diagnosis is None else self.diagnosis.to_dict(),
            "notes": list(self.notes),
            "seconds": self.seconds,
        }


@dataclass(frozen=True, repr=False)
class Suite(Printable):
    """The results of a test list, without their arrays. It is true if all passed."""

    results: tuple[Result, ...]

    @property
    def passed(self) -> bool:
        return all(self.results)

    def __bool__(self) -> bool:
        return self.passed

    def sections(self) -> Iterator[Section]:
        for chip in dict.fromkeys(result.chip for result in self.results):
            rows = [
                [
                    shortened(result.example.replace("_ascend950", ""), _NAME_COLUMNS),
                    shortened(result.arguments, _ARGUMENT_COLUMNS),
                    result.margin,
                    status(result.passed),
                ]
                for result in self.results
                if result.chip == chip
            ]
            yield Table([f"Ascend {chip.upper()}", "arguments", "margin", ""], rows, "llrl")
        yield from (f"- {each.example} has {counted(each.nans, 'NaN')}." for each in self.results if each.nans)
        passes, seconds = sum(map(bool, self.results)), sum(result.seconds for result in self.results)
        yield Heading(f"{passes} of {counted(len(self.results), 'case')} passed in {seconds:.1f} s", self.passed)
        yield "The margin is the largest error over its tolerance; above 1 fails."

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, "results": [result.to_dict() for result in self.results]}


def shortened(text: str, columns: int) -> str:
    """Cut from the middle, as cases of one example differ at either end."""
    tail = (columns - 2) * 2 // 3
    return text if len(text) <= columns else f"{text[: columns - 2 - tail]}..{text[-tail:]}"
