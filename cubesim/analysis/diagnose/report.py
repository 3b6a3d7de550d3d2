"""The result of `diagnose`."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from cubesim.analysis.compare.comparison import Element
from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.search import Alternative, Fault
from cubesim.analysis.diagnose.subcalls import Subcalls
from cubesim.analysis.diagnose.subject import Choice, choice, other_chips, same_bits
from cubesim.analysis.predict.steps import ranges_by_line
from cubesim.formats.arguments import shape_text
from cubesim.formats.arrays import format_of
from cubesim.ops.invocation import Invocation
from cubesim.ops.plan import Plan
from cubesim.ops.rivals import other_settings, rival_chips
from cubesim.report.display import Heading, Printable, Section, Table, counted, percent
from cubesim.report.metrics import Measurement, Metrics, error_table, measure
from cubesim.report.plots import plot_errors


class Errors(NamedTuple):
    """Against float64."""

    device: Metrics
    simulation: Metrics


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Printable):
    """Whether a device's output is right, and if not, where and why. Printing it gives the report."""

    verdict: Literal["exact", "rounding", "bug", "unjudged"]
    reason: str  # for the verdict
    plan: Plan
    device_output: np.ndarray
    expected: np.ndarray  # the simulated output
    differing: int = 0  # elements whose bits differ from it
    legal_choice: str | None = None
    # These are for bugs.
    faults: tuple[Fault, ...] = ()  # the largest first, unless it may follow from another
    region: tuple[slice, ...] | None = None  # the smallest box round all wrong elements
    location: str | None = None  # their pattern, in words
    wrong: np.ndarray | None = None  # True where an element is beyond rounding
    worst: tuple[Element, ...] = ()  # their `golden` is the simulated value
    part: str | None = None  # which of several results this is about
    subject: str | None = None  # what gave the output, if not the plan's operator on its chip
    remarks: tuple[str, ...] = ()
    subcalls: Subcalls | None = None  # for what is computed on use

    @property
    def invocation(self) -> Invocation | None:
        return self.subcalls.invocation if self.subcalls else None

    @property
    def passed(self) -> bool:
        return self.verdict in ("exact", "rounding")

    @property
    def cause(self) -> Cause | str | None:
        """That of the first fault, or the legal choice that gives a passing output's bits. None if unknown."""
        if self.faults:
            return self.faults[0].cause
        return self.legal_choice or (self._choice and self._choice[0])

    @property
    def explanation(self) -> str:
        if self.faults:
            return self.faults[0].explanation
        return f"{self.reason} {self._choice[1]}" if self._choice else self.reason

    @property
    def alternatives(self) -> tuple[Alternative, ...]:
        """Other causes that fit the first fault as well."""
        return self.faults[0].alternatives if self.faults else ()

    @property
    def wrong_count(self) -> int:
        return 0 if self.wrong is None else int(np.count_nonzero(self.wrong))

    @cached_property
    def metrics(self) -> Metrics:
        """The error of the device's output against the simulated one."""
        return measure(self.device_output, self.expected)

    @cached_property
    def errors(self) -> Errors | None:
        """The device's and the simulation's error against float64. None if the operands have changed since."""
        if self.subcalls is None or not self.subcalls.are_current():
            return None
        device, simulation = Measurement(), Measurement()
        for subcall in self.subcalls:
            reference = np.atleast_1d(subcall.invocation.reference())
            device.add(subcall.of(self.device_output), reference)
            simulation.add(subcall.of(self.expected), reference)
        return Errors(device.metrics(), simulation.metrics())

    @cached_property
    def notes(self) -> tuple[str, ...]:
        return (*self._range_notes(), *self.remarks, *(self.plan.notes if self.differing else ()))

    @property
    def headline(self) -> str:
        if self.verdict != "bug":
            return f"{self.verdict}: {self.cause}" if self.cause else self.verdict
        causes = dict.fromkeys(fault.cause or "cause unknown" for fault in self.faults)
        return f"bug: {', '.join(causes)}"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of the error against the simulated output, with the region outlined; saved to `path`."""
        title = f"{self.plan.operator}, {self.headline}"
        rank = self.invocation.call.roles.image_rank if self.invocation else 0
        return plot_errors(self.device_output, self.expected, path, title=title, region=self.region, image_rank=rank)

    def sections(self) -> Iterator[Section]:
        yield Heading(self.headline, self.passed)
        if len(self.faults) > 1:
            for fault in self.faults:
                yield Heading(f"{fault.cause or 'cause unknown'}: {fault.location}")
                yield fault.explanation
        else:
            yield self.explanation
        yield Table(("", ""), list(self._facts()), "ll")
        if self.errors and any(each.differing for each in self.errors):
            yield error_table({"device": self.errors.device, "simulation": self.errors.simulation}, "against float64")
        if self.worst:
            format = format_of(self.expected, "the output")
            digits = 10 if format.is_integer else 9 if format.bits > 16 else 5
            cells = [(str(list(at)), f"{got:.{digits}g}", f"{right:.{digits}g}") for at, got, right in self.worst]
            yield Table(("worst elements", "device", "expected"), cells)

    def to_dict(self) -> dict[str, Any]:
        faults = [
            {
                "cause": fault.cause and fault.cause.value,
                "explanation": fault.explanation,
                "advice": fault.cause and fault.cause.advice,
                "region": _bounds(fault.region),
                "location": fault.location,
                "wrong": fault.count,
            }
            for fault in self.faults
        ]
        return {
            "verdict": self.verdict,
            "cause": self.cause and str(self.cause),
            "explanation": self.explanation,
            "advice": faults[0]["advice"] if faults else None,
            "operator": self.plan.operator,
            "part": self.part,
            "chip": self.plan.chip.name if self.subject is None else None,
            "shape": list(self.expected.shape),
            "differing": self.differing,
            "wrong": self.wrong_count,
            "region": None if self.region is None else _bounds(self.region),
            "location": self.location,
            "faults": faults,
            "alternatives": [{"cause": cause.value, "explanation": text} for cause, text in self.alternatives],
            "worst": [{"index": list(at), "device": got, "expected": right} for at, got, right in self.worst],
            "notes": list(self.notes),
            "metrics": self.metrics.to_dict(),
            "errors": self.errors and {name: each.to_dict() for name, each in self.errors._asdict().items()},
        }

    def __getstate__(self) -> dict[str, Any]:
        """A user's function may not pickle, so all that needs it is computed first."""
        return vars(self) | {"errors": self.errors, "notes": self.notes, "_choice": self._choice, "subcalls": None}

    @cached_property
    def _choice(self) -> tuple[str, str] | None:
        """The cause and the words for a legal choice that gives every bit, where the verdict did not need one."""
        if self.verdict != "rounding" or self.legal_choice or self.subcalls is None:
            return None
        found = next(_choices_giving(self.subcalls, np.atleast_1d(self.device_output)), None)
        return found and (found[0], f"A legal choice gives every bit: {found[1]}.")

    def _facts(self) -> Iterator[tuple[str, str]]:
        size, format = self.expected.size, format_of(self.expected, "the output")
        name = f"{self.part} of {self.plan.operator}" if self.part else self.plan.operator
        subject = f"{name} on {self.plan.chip}, " if self.subject is None else self.subject
        yield "output", f"{subject}{format} {shape_text(self.expected.shape)}"
        if self.location:
            yield "wrong", f"{self.wrong_count:,} of {counted(size, 'element')} ({percent(self.wrong_count, size)})"
            yield "where", self.location
            yield "why a bug", self.reason
        yield from (("advice", cause.advice) for cause in dict.fromkeys(each.cause for each in self.faults) if cause)
        yield from (("also fits", f"{text.rstrip('.')}.") for _, text in self.alternatives)
        yield from (("note", note) for note in self.notes)

    def _range_notes(self) -> Iterator[str]:
        if self.errors is None:
            return
        found = self.errors.simulation
        if found.overflows:
            yield f"Overflow: {counted(found.overflows, 'element')} of the simulation became Inf or NaN."
        if found.clipped:
            yield f"Overflow: {counted(found.clipped, 'element')} of the simulation stop at the format's limit."
        tapes = (
            [each.invocation.call.tape for each in self.subcalls or ()]
            if self.invocation and self.invocation.call.tape
            else []
        )
        by_line = itertools.zip_longest(*(ranges_by_line(tape) for tape in tapes if tape))
        worst = (max(filter(None, ranges), key=lambda each: each.counts[0]) for ranges in by_line)
        if first := next((each for each in worst if each.counts[0]), None):
            values = f"{'at least ' if len(tapes) > 1 else ''}{first.counts[0]:,} values"
            yield f"The first overflow of {first.format} is at {first.line.place}, in {values}."


def _choices_giving(subcalls: Subcalls, device: np.ndarray) -> Iterator[tuple[str, str]]:
    """Their causes and words."""
    invocation, plan = subcalls.invocation, subcalls.invocation.plan

    def matching(choices: Iterator[Choice]) -> Iterator[tuple[str, str]]:
        return ((each.cause, each.words) for each in choices if same_bits(device, each.output))

    for cause, words, changes in other_settings(invocation):
        yield from matching(choice(cause, words, invocation.changed(**changes).run))
    if route := subcalls.route_to(device):
        yield "other_route", route.name
    yield from matching(other_chips(invocation, rival_chips(plan.chip, [plan.kind], plan.claims)))


def _bounds(region: tuple[slice, ...]) -> list[list[int]]:
    return [[axis.start, axis.stop] for axis in region]
