"""Where an operator's error comes from, and which values leave their format's range."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cubesim.analysis.predict.steps import outputs_by_line, ranges_by_line
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.catalog import FLOAT32, Format
from cubesim.formats.convert import cast, convert
from cubesim.formats.rounding import Conversion
from cubesim.hardware.chip import INTEGER_KINDS
from cubesim.ops.compose.replay import Float64Replay
from cubesim.ops.invocation import Invocation
from cubesim.report.display import Section, Table
from cubesim.report.metrics import Metrics, measure, ratio

RANGE_EVENTS = {"overflows": "overflow", "clipped": "clipped", "underflows": "underflow", "subnormals": "subnormal"}


class Stage(NamedTuple):
    """The error that one stage adds. Stages are close to independent, so they add in squares."""

    name: str
    how: str
    relative_l2: float  # relative to the reference's norm
    max_error: float


class Range(NamedTuple):
    """How many values of one array do not fit the format that they are rounded to."""

    array: str
    format: str
    overflows: int
    clipped: int
    underflows: int
    subnormals: int

    @classmethod
    def of(cls, array: str, format: Format, found: Metrics) -> "Range":
        return cls(array, format.name, found.overflows, found.clipped, found.underflows, found.subnormals)

    def __str__(self) -> str:
        return ", ".join(
            f"{getattr(self, name):,} {word}" for name, word in RANGE_EVENTS.items() if getattr(self, name)
        )


def budget(invocation: Invocation, output: np.ndarray, reference: np.ndarray, total: Metrics) -> tuple[Stage, ...]:
    """Each stage's result against the one before, from the float64 reference to the output; or each line's error."""
    plan, call = invocation.plan, invocation.call
    stages: list[Stage] = []

    def add(name: str, how: str, result: np.ndarray, before: np.ndarray) -> np.ndarray:
        step = measure(result, before)
        error = step.relative_l2 if step.non_finite else ratio(step.rmse, total.reference_rms)
        stages.append(Stage(name, how, error, step.max_error))
        return result

    if call.tape is not None:
        # A reference of the user's own may be another formula, whose distance is no line's doing.
        exact = invocation.pick_reference(Float64Replay(call.tape).run())
        for line, result in outputs_by_line(call.tape):
            add(line.place, line.text, invocation.pick_reference(result), exact)
        return tuple(stage for stage in stages if stage.max_error)
    current = reference
    if rounded := {name: value for name, _, value, _ in _rounded_operands(invocation)}:
        how = dict.fromkeys(_steps_text(plan.operand_steps[name][-1:]) for name in rounded)
        current = add(
            "operand rounding",
            f"HF32: {'; '.join(how)}" if plan.kind == "hf32" else "; ".join(how),
            invocation.changed(**rounded).reference(),
            current,
        )
    del rounded
    sums = "int32" if plan.kind in INTEGER_KINDS else str(plan.accumulation or "step by step")
    if call.accumulators is None:
        add("arithmetic and output", sums, output, current)
        if plan.format.bits < FLOAT32.bits:
            add("output cast alone", plan.format.name, cast(current, plan.format), current)
        return tuple(stages)
    accumulators = call.accumulators()
    add("accumulation" if plan.depth else "arithmetic", sums, accumulators, current)
    add("output cast", _steps_text(plan.output_steps) or "none", output, accumulators)
    return tuple(stages)


def ranges(invocation: Invocation, output: np.ndarray, reference: np.ndarray, total: Metrics) -> tuple[Range, ...]:
    """One row for each operand that is rounded, or each line of a function that has any, and one for the output."""
    if tape := invocation.call.tape:
        by_line = [Range(line.place, format.name, *counts) for line, format, counts in ranges_by_line(tape)]
        return (*filter(str, by_line), Range.of("output", format_of(output, "the output"), total))
    rows = [(name, format, measure(value, x, format)) for name, x, value, format in _rounded_operands(invocation)]
    own = format_of(output, "the output")
    # A result can pass through a format of less range than its own, as under USE_FP16.
    steps = invocation.plan.output_steps
    format = min([own, *(step.format for step in steps)], key=lambda each: each.max_exponent)
    rows.append(("output", format, total if format == own else measure(output, reference, format)))
    return tuple(Range.of(*row) for row in rows)


def range_section(rows: tuple[Range, ...]) -> Section:
    if events := [row for row in rows if str(row)]:
        return Table(["out of range", "as", *RANGE_EVENTS.values()], events, "ll")
    return "Nothing overflows, underflows, is clipped or is subnormal."


def _rounded_operands(invocation: Invocation) -> Iterator[tuple[str, np.ndarray, np.ndarray, Format]]:
    """The name, the values before and after rounding, and the format, of each operand that rounding can change."""
    for name, steps in invocation.plan.operand_steps.items():
        given = invocation.arguments.get(name)
        if not steps or not isinstance(given, np.ndarray | np.generic | list | tuple | int | float):
            continue
        x = as_array(given, name)
        own = format_of(x, name)
        if own.is_integer or all(_holds(step, own) for step in steps):
            continue
        value = convert(x, *steps, to=own if own.bits >= FLOAT32.bits else steps[-1].format)
        is_number = isinstance(given, np.generic | int | float)
        yield name, x, value[()] if is_number else value, steps[-1].format


def _holds(step: Conversion, source: Format) -> bool:
    target = step.format
    wide = target.fraction_bits >= source.fraction_bits and target.max_value >= source.max_value
    return wide and target.smallest <= source.smallest and not step.flush


def _steps_text(steps: tuple[Conversion, ...]) -> str:
    return ", then ".join(f"{step.format}, {step.rounding}" for step in steps)
