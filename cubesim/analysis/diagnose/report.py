"""The result of `diagnose`."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from cubesim.analysis.compare.comparison import Element
from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.search import Alternative as Finding
from cubesim.formats.arguments import shape_text
from cubesim.formats.arrays import format_of
from cubesim.ops.plan import Plan
from cubesim.report.display import Heading, Printable, Section, Table, counted, percent
from cubesim.report.metrics import Metrics, measure
from cubesim.report.plots import columns_from, plot_errors


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Printable):
    """Whether a device's output is right, and if not, where and why. Printing it gives the report."""

    verdict: Literal["exact", "rounding", "bug"]
    explanation: str
    plan: Plan
    device_output: np.ndarray
    expected: np.ndarray  # the simulated output
    differing: int = 0  # elements whose bits differ from it
    # The rest is for bugs.
    cause: Cause | None = None  # None if no hypothesis explains the data
    region: tuple[slice, ...] | None = None  # the smallest box round the wrong elements
    location: str | None = None  # their pattern, in words
    wrong: np.ndarray | None = None  # True where an element is beyond rounding
    alternatives: tuple[Finding, ...] = ()  # other causes that fit as well
    worst: tuple[Element, ...] = ()  # their `golden` is the simulated value
    notes: tuple[str, ...] = ()
    part: str | None = None  # which gradient of conv_backward this is about

    @property
    def passed(self) -> bool:
        return self.verdict != "bug"

    @property
    def wrong_count(self) -> int:
        return 0 if self.wrong is None else int(np.count_nonzero(self.wrong))

    @cached_property
    def metrics(self) -> Metrics:
        """The error of the device's output against the simulated one."""
        return measure(self.device_output, self.expected)

    @property
    def headline(self) -> str:
        if self.passed:
            return self.verdict
        return f"bug: {self.cause or 'cause unknown'}"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of the error against the simulated output, with the region outlined; saved to `path`."""
        title = f"{self.plan.operator}, {self.headline}"
        return plot_errors(
            self.device_output, self.expected, path, title=title, region=self.region, split=columns_from(self.plan)
        )

    def sections(self) -> Iterator[Section]:
        yield Heading(self.headline, self.passed)
        yield self.explanation
        size, format = self.expected.size, format_of(self.expected, "the output")
        subject = f"{self.part} of {self.plan.operator}" if self.part else self.plan.operator
        rows = [("output", f"{subject} on {self.plan.chip}, {format} {shape_text(self.expected.shape)}")]
        if self.location:
            rows.append(
                ("wrong", f"{self.wrong_count:,} of {counted(size, 'element')} ({percent(self.wrong_count, size)})")
            )
            rows.append(("where", self.location))
        if self.cause:
            rows.append(("advice", self.cause.advice))
        rows += [("also fits", f"{finding.explanation}.") for finding in self.alternatives]
        rows += [("note", note) for note in self.notes]
        yield Table(("", ""), rows, "ll")
        if self.worst:
            digits = 10 if format.is_integer else 9 if format.bits > 16 else 5
            cells = [(str(list(at)), f"{got:.{digits}g}", f"{right:.{digits}g}") for at, got, right in self.worst]
            yield Table(("worst elements", "device", "expected"), cells)

    def to_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "cause": self.cause and self.cause.value,
            "explanation": self.explanation,
            "advice": self.cause and self.cause.advice,
            "operator": self.plan.operator,
            "part": self.part,
            "chip": self.plan.chip.name,
            "shape": list(self.expected.shape),
            "differing": self.differing,
            "wrong": self.wrong_count,
            "region": None if self.region is None else [[axis.start, axis.stop] for axis in self.region],
            "location": self.location,
            "alternatives": [{"cause": each.cause.value, "explanation": each.explanation} for each in self.alternatives],
            "worst": [{"index": list(at), "device": got, "expected": right} for at, got, right in self.worst],
            "notes": list(self.notes),
            "metrics": self.metrics.to_dict(),
        }
