"""The result of `predict`."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cubesim.analysis.compare.comparison import Comparison, compare
from cubesim.analysis.predict.budget import Range, Stage, budget, range_section, ranges
from cubesim.analysis.predict.variants import Tolerance, Variant, simulated_baseline, tolerance, variants
from cubesim.analysis.standards.catalog import get_standard
from cubesim.errors import invalid
from cubesim.formats.arguments import shape_text
from cubesim.formats.arrays import format_of, to_tensor
from cubesim.formats.catalog import FLOAT32, INT32
from cubesim.formats.convert import cast
from cubesim.ops.invocation import Invocation
from cubesim.ops.plan import Plan
from cubesim.ops.results import SINGLE
from cubesim.report.display import Heading, Printable, Section, Table, counted, number, percent
from cubesim.report.metrics import Metrics, error_table, measure
from cubesim.report.plots import plot_errors


class Report(Printable):
    """An operator's simulated result and its error. All but `output`, `reference` and `metrics` is computed on use."""

    def __init__(
        self,
        invocation: Invocation,
        output: np.ndarray,
        reference: np.ndarray,
        baseline: str | np.ndarray = "hopper",
        tensors: bool = False,
    ) -> None:
        if isinstance(baseline, np.ndarray) and baseline.shape != output.shape:
            raise invalid(f"baseline must have the output's shape {output.shape}, got {baseline.shape}")
        self._invocation, self._baseline, self._tensors = invocation, baseline, tensors
        self._output, self._reference, self._format = output, reference, format_of(output, "the output")
        self.metrics: Metrics = measure(output, reference)
        self.shows_standards = False  # when it is printed

    @property
    def parts(self) -> Mapping[str, "Report"]:
        """A report for each of the operator's results."""
        return {SINGLE: self}

    @property
    def plan(self) -> Plan:
        return self._invocation.plan

    @property
    def image_rank(self) -> int:
        return self._invocation.call.roles.image_rank

    @property
    def output(self) -> Any:
        """What the operator returns."""
        return to_tensor(self._output) if self._tensors else self._output

    @property
    def reference(self) -> Any:
        """The result in float64, from the operands as given."""
        return to_tensor(self._reference) if self._tensors else self._reference

    @cached_property
    def budget(self) -> tuple[Stage, ...]:
        """The error that operand rounding, accumulation and the output cast each add; for a function, each line."""
        return budget(*self._evidence)

    @cached_property
    def ranges(self) -> tuple[Range, ...]:
        """Counts of the values that overflow, are clipped, underflow or are subnormal."""
        return ranges(*self._evidence)

    @cached_property
    def variants(self) -> tuple[Variant, ...]:
        """How far the result moves under rival hypotheses about the hardware, and by other legal routes."""
        return variants(*self._evidence)

    @cached_property
    def tolerance(self) -> Tolerance:
        """An rtol and atol against `reference` that a correct kernel meets on this data."""
        return tolerance(*self._evidence, lambda: self.variants)

    @cached_property
    def baseline(self) -> "Baseline":
        """The result that the dual-benchmark standards compare with."""
        if isinstance(self._baseline, str):
            name, result = simulated_baseline(self._invocation, self._baseline, self._reference, self._format)
        else:
            name, result = "the given baseline", self._baseline
        return Baseline(name, result, measure(result, self._reference))

    @cached_property
    def standards(self) -> Comparison:
        """Every standard's verdict on the simulated output."""
        return self.judge("all")

    @property
    def rejected_by(self) -> tuple[str, ...]:
        """The standards that fail the simulated output, and so would fail a correct kernel."""
        return tuple(name for name, verdict in self._verdicts.items() if not verdict.passed)

    def judge(self, standard: str | None = None, **options: Any) -> Any:
        """`compare` on the simulated output, with this call's K, precision and baseline."""
        hf32 = self.plan.kind == "hf32" and self._format == FLOAT32
        options = {"k": self.plan.depth, "dtype": "hf32" if hf32 else None} | options
        wants_baseline = standard is not None and (standard.lower() == "all" or get_standard(standard).uses_baseline)
        if wants_baseline and "baseline" not in options and not self._format.is_integer:
            options["baseline"] = self.baseline.output
        # A quantiser's golden is quantised too.
        quantised = self._format.is_integer and self._format.bits < INT32.bits
        golden = cast(self._reference, self._format) if quantised else self._reference
        return compare(self._output, golden, standard=standard, **options)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A heat map of the error and a histogram of its ULPs, as a matplotlib figure; saved if `path` is given."""
        title = f"{self._invocation} on {self.plan.chip}"
        return plot_errors(self._output, self._reference, path, title=title, image_rank=self.image_rank)

    def sections(self) -> Iterator[Section]:
        yield Heading(str(self._invocation))
        yield from self.result_sections()
        yield from _assumption_sections(self.plan)

    def result_sections(self, label: str = "") -> Iterator[Section]:
        plan, (rtol, atol), unmatched = self.plan, self.tolerance, self.metrics.non_finite
        exception = f", except in the {counted(unmatched, 'element')} that it makes NaN or Inf" if unmatched else ""
        yield Heading(f"{label}On this data a correct kernel meets rtol={rtol:g}, atol={atol:g}{exception}")
        sums = plan.kind and plan.depth and self._invocation.call.tape is None
        products = f", {counted(plan.depth, f'{plan.kind} product')} each" if sums else ""
        yield f"{plan.chip}: {shape_text(self._output.shape)} {self._format}{products}. Against float64:"
        yield error_table({"": self.metrics})
        if self.metrics.differing and self._invocation.call.tape:
            by_size = sorted(self.budget, key=lambda stage: -stage.relative_l2)
            yield Table(["error by line", "", "rel L2", "max error"], by_size, "ll")
        elif self.metrics.differing:
            yield Table(["error by stage", "", "rel L2", "max error"], self.budget, "ll")
        yield range_section(self.ranges)
        if moving := [variant for variant in self.variants if variant.changed]:
            rows = [[v.name, percent(v.changed, self.metrics.count), v.moved, v.relative_l2] for v in moving]
            yield Table(["if instead", "changed", "moves by", "rel L2"], rows)
        if self.shows_standards:
            yield from self._standard_sections()

    def to_dict(self) -> dict[str, Any]:
        plan = self.plan
        return {
            "operator": plan.operator,
            "call": str(self._invocation),
            "chip": plan.chip.name,
            "shape": list(self._output.shape),
            "dtype": self._format.name,
            "kind": plan.kind,
            "depth": plan.depth,
            "metrics": self.metrics.to_dict(),
            "budget": [stage._asdict() for stage in self.budget],
            "ranges": [row._asdict() for row in self.ranges],
            "variants": [variant._asdict() for variant in self.variants],
            "tolerance": self.tolerance._asdict(),
            "baseline": {"name": self.baseline.name, "metrics": self.baseline.metrics.to_dict()},
            "standards": {name: verdict.summary() for name, verdict in self._verdicts.items()},
            "rejected_by": list(self.rejected_by),
            "assumptions": [claim.to_dict() for claim in plan.claims],
            "notes": list(plan.notes),
        }

    @property
    def _evidence(self) -> tuple[Invocation, np.ndarray, np.ndarray, Metrics]:
        return self._invocation, self._output, self._reference, self.metrics

    @property
    def _verdicts(self) -> dict[str, Any]:
        """No one asks a float sum for the bits of the rounded reference."""
        verdicts = self.standards.verdicts
        return {name: verdict for name, verdict in verdicts.items() if name != "exact" or self._format.is_integer}

    def _standard_sections(self) -> Iterator[Section]:
        yield Heading("The vendor's standards")
        passed = [f"{name}*" if verdict.holes else name for name, verdict in self._verdicts.items() if verdict.passed]
        if passed:
            yield f"It passes {', '.join(passed)}."
        if any(verdict.holes for verdict in self._verdicts.values()):
            yield "* only through a hole in the standard"
        if self.rejected_by:
            rows = [[name, self._verdicts[name].reason] for name in self.rejected_by]
            yield Table(["correct, yet fails", "on"], rows, "ll")
        if not self._format.is_integer:
            yield f"The baseline is {self.baseline.name}, with rel L2 {number(self.baseline.metrics.relative_l2)}."


class Baseline(NamedTuple):
    name: str
    output: np.ndarray
    metrics: Metrics


@dataclass(frozen=True, repr=False)
class Reports(Printable):
    """The prediction for an operator with several results: a `Report` for each in `parts`, by name."""

    invocation: Invocation
    parts: Mapping[str, Report]
    output: Any
    reference: Any

    @property
    def worst(self) -> Report:
        return max(self.parts.values(), key=lambda part: part.metrics.relative_l2)

    @property
    def metrics(self) -> Metrics:
        """Those of the result with the largest relative error."""
        return self.worst.metrics

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        return self.worst.plot(path)

    def sections(self) -> Iterator[Section]:
        yield Heading(str(self.invocation))
        for name, part in self.parts.items():
            yield from part.result_sections(f"{name}: ")
        yield from _assumption_sections(self.invocation.plan)

    def to_dict(self) -> dict[str, Any]:
        parts = {name: part.to_dict() for name, part in self.parts.items()}
        return {"operator": self.worst.plan.operator, "metrics": self.metrics.to_dict(), "parts": parts}


def _assumption_sections(plan: Plan) -> Iterator[Section]:
    if plan.claims or plan.notes:
        yield Heading("This rests on")
        yield from (f"- {item}" for item in (*plan.claims, *plan.notes))
