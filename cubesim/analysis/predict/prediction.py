"""What error an operator will have on the NPU, why, and whether it will pass."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cubesim.analysis.compare.comparison import Comparison, compare, error_table
from cubesim.analysis.predict.budget import Range, Stage, budget, range_section, ranges
from cubesim.analysis.predict.quantization import Quantization
from cubesim.analysis.predict.variants import BASELINES, Tolerance, Variant, simulated_baseline, tolerance, variants
from cubesim.analysis.standards.base import as_choice
from cubesim.errors import invalid
from cubesim.formats.arguments import shape_text
from cubesim.formats.arrays import as_array, format_of, is_tensor, to_tensor
from cubesim.formats.catalog import FLOAT32, INT8, INT32
from cubesim.formats.convert import cast, widen
from cubesim.formats.mx import mx_quantize
from cubesim.hardware.chip import INTEGER_KINDS
from cubesim.ops.invocation import Invocation, bind
from cubesim.ops.plan import Plan
from cubesim.report.display import Heading, Printable, Section, Table, counted, number, percent
from cubesim.report.metrics import Metrics, measure
from cubesim.report.plots import columns_from, plot_errors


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

    @property
    def plan(self) -> Plan:
        return self._invocation.plan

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
        """The error that operand rounding, accumulation and the output cast each add."""
        return budget(*self._evidence)

    @cached_property
    def ranges(self) -> tuple[Range, ...]:
        """Counts of the values that overflow, are clipped, underflow or are subnormal."""
        return ranges(*self._evidence)

    @cached_property
    def variants(self) -> tuple[Variant, ...]:
        """How far the result moves under rival hypotheses about the hardware, and in other orders of K."""
        return variants(*self._evidence)

    @cached_property
    def tolerance(self) -> Tolerance:
        """An rtol and atol against `reference` that a correct kernel meets on this data."""
        return tolerance(*self._evidence, self.variants)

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

    def judge(self, standard: str, **options: Any) -> Any:
        """`compare` on the simulated output, with this call's K, precision and baseline."""
        hf32 = self.plan.kind == "hf32" and self._format == FLOAT32
        options = {"k": self.plan.depth, "dtype": "hf32" if hf32 else None} | options
        if "baseline" not in options and not self._format.is_integer:
            options["baseline"] = self.baseline.output
        # A quantiser's golden is quantised too.
        quantised = self._format.is_integer and self._format.bits < INT32.bits
        golden = cast(self._reference, self._format) if quantised else self._reference
        return compare(self._output, golden, standard=standard, **options)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A heat map of the error and a histogram of its ULPs, as a matplotlib figure; saved if `path` is given."""
        title = f"{self._invocation} on {self.plan.chip}"
        return plot_errors(self._output, self._reference, path, title=title, split=columns_from(self.plan))

    def sections(self) -> Iterator[Section]:
        yield Heading(str(self._invocation))
        yield from self.result_sections()
        yield from _assumption_sections(self.plan)

    def result_sections(self) -> Iterator[Section]:
        plan = self.plan
        products = f", {counted(plan.depth, f'{plan.kind} product')} each" if plan.kind and plan.depth else ""
        yield f"{plan.chip}: {shape_text(self._output.shape)} {self._format}{products}. Against float64:"
        yield error_table(self.metrics)
        if self.metrics.differing:
            yield Table(["error by stage", "", "rel L2", "max error"], self.budget, "ll")
        yield range_section(self.ranges)
        if self.variants:
            rows = [[v.name, percent(v.changed, self.metrics.count), v.moved, v.relative_l2] for v in self.variants]
            yield Table(["if instead", "changed", "moves by", "rel L2"], rows)
        yield from self._verdict_sections()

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

    def _verdict_sections(self) -> Iterator[Section]:
        rtol, atol = self.tolerance
        unmatched = self.metrics.non_finite
        exception = f", except in the {counted(unmatched, 'element')} that it makes NaN or Inf" if unmatched else ""
        yield Heading(f"On this data a correct kernel meets rtol={rtol:g}, atol={atol:g}{exception}")
        if passed := [name for name, verdict in self._verdicts.items() if verdict.passed]:
            yield f"It passes {', '.join(name + '*' * bool(self._verdicts[name].holes) for name in passed)}."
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
    output: tuple[Any, ...]
    reference: tuple[Any, ...]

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
            yield Heading(name)
            yield from part.result_sections()
        yield from _assumption_sections(self.invocation.plan)

    def to_dict(self) -> dict[str, Any]:
        parts = {name: part.to_dict() for name, part in self.parts.items()}
        return {"operator": self.worst.plan.operator, "metrics": self.metrics.to_dict(), "parts": parts}


def predict(op: Any, /, *args: Any, baseline: Any = "hopper", **kwargs: Any) -> Any:
    """Run `op(*args, **kwargs)` and its float64 reference, and give a `Report` (`Reports` for several results).

    `baseline` is for the dual-benchmark standards: a simulated "hopper" or "ampere" GPU, "fma" for a CPU's chain of
    float32 FMAs, or a result of your own.
    """
    if op is mx_quantize:
        return Quantization(as_array(args[0] if args else kwargs.get("x"), "x"), op(*args, **kwargs))
    invocation = bind(op, args, kwargs)
    baseline = (
        as_choice(baseline, "baseline", BASELINES) if isinstance(baseline, str) else as_array(baseline, "baseline")
    )
    tensors = any(map(is_tensor, (*args, *kwargs.values())))
    if _is_exact(invocation):
        output = invocation.run()
        return Report(invocation, output, widen(output), baseline, tensors)
    return report_on(invocation, invocation.reference(), baseline, tensors)


def report_on(invocation: Invocation, reference: Any, baseline: Any = "hopper", tensors: bool = False) -> Any:
    output = invocation.run()
    if isinstance(output, np.ndarray):
        return Report(invocation, output, reference, baseline, tensors)
    if not isinstance(baseline, str):
        raise invalid(f"for an operator with several results, baseline must be one of {', '.join(BASELINES)}")
    parts = {
        name: Report(invocation.changed(only=name), result, exact, baseline, tensors)
        for name, result, exact in zip(output._fields, output, reference, strict=True)
        if result is not None
    }
    if not parts:
        raise invalid("output_mask asks for no result, so there is nothing to predict")
    outputs = output._replace(**{name: part.output for name, part in parts.items()})
    references = reference._replace(**{name: part.reference for name, part in parts.items()})
    return Reports(invocation, parts, outputs, references)


def _is_exact(invocation: Invocation) -> bool:
    """Whether it is a sum of integer products too short to saturate, and so equal to its far slower reference."""
    plan = invocation.plan
    if plan.kind not in INTEGER_KINDS or plan.operator not in ("matmul", "mmad", "sparse_matmul"):
        return False
    from_zero = all(invocation.arguments.get(name) is None for name in ("bias", "c"))
    return from_zero and plan.depth * INT8.min_value**2 <= INT32.max_value


def _assumption_sections(plan: Plan) -> Iterator[Section]:
    if plan.claims or plan.notes:
        yield Heading("This rests on")
        yield from (f"- {item}" for item in (*plan.claims, *plan.notes))
