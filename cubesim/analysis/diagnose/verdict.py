"""From a device's output to a diagnosis."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from cubesim.analysis.compare.comparison import worst_elements
from cubesim.analysis.diagnose import region
from cubesim.analysis.diagnose.case import DiagnosedCase, Outcome
from cubesim.analysis.diagnose.causes.search import find_faults
from cubesim.analysis.diagnose.grading import DRIFT, Grade, values_at
from cubesim.analysis.diagnose.report import Diagnosis
from cubesim.analysis.diagnose.tolerance import tolerance_of
from cubesim.errors import CubeSimError, invalid
from cubesim.formats.arguments import shape_text
from cubesim.formats.arrays import as_array, bits_of, format_of
from cubesim.formats.catalog import Rounding
from cubesim.formats.convert import cast
from cubesim.hardware.accumulation import FMA, GPUS, Aligned, Exact, Fused, Window
from cubesim.hardware.lookup import get_chip
from cubesim.ops.conv.backward import Gradients
from cubesim.ops.invocation import Invocation, bind
from cubesim.ops.plan import Operator
from cubesim.report.display import counted, percent
from cubesim.report.metrics import measure

_SEVERITY = ("exact", "rounding", "bug")
_WORST_SHOWN = 3
_RIVAL_MARGIN = 2
_VARIETY_POINTS, _FEWEST_VALUES = 256, 64
_UNRELATED = 0.2


def diagnose(device_output: Any, op: Operator, /, *args: Any, **kwargs: Any) -> Diagnosis:
    """Judge what a device returned for `op(*args, **kwargs)`, where `op` is the operator itself, such as `matmul`.

    The verdict is "exact" if every bit is as simulated (any NaN stands for any other), "rounding" if another order of
    summation or a rival model of the adder accounts for the differences, and otherwise "bug". A bug comes with its
    region, and with its cause if some hypothesis reproduces the wrong values.

    The output may be flat, or widened to a larger dtype. For `conv_backward`, pass a tuple with None
    for any to skip: the diagnosis is that of the worst.
    """
    invocation = bind(op, args, kwargs, copy=False)
    with np.errstate(all="ignore"):
        cases = _cases(invocation, device_output)
        return max((_judge(*each) for each in cases), key=lambda diagnosis: _SEVERITY.index(diagnosis.verdict))


def _cases(invocation: Invocation, outputs: Any) -> list[tuple[DiagnosedCase, Any]]:
    """The calls to examine, each with the device's output: one, or one for each gradient that was given."""
    if not invocation.takes("only") or invocation.arguments.get("only"):
        return [(DiagnosedCase(invocation), outputs)]
    names = Gradients._fields
    if not isinstance(outputs, tuple | list) or len(outputs) != len(names) or all(x is None for x in outputs):
        raise invalid(f"device_output must be a tuple ({', '.join(names)}), with None for any to skip")
    return [
        (DiagnosedCase(invocation.changed(only=name)), x)
        for name, x in zip(names, outputs, strict=True)
        if x is not None
    ]


def _conformed(device_output: Any, expected: np.ndarray, operator: str) -> np.ndarray:
    """The device's buffer with the output's shape and dtype."""
    device, format = as_array(device_output, "device_output"), format_of(expected, "the output")
    if device.size != expected.size:
        raise invalid(
            f"device_output has shape {shape_text(device.shape)}, but {operator} gives {shape_text(expected.shape)}; "
            "if it is padded or fractal, convert it with cubesim.layouts.from_layout"
        )
    own, device = format_of(device, "device_output"), device.reshape(expected.shape)
    if own != format:
        narrowed = cast(device, format)
        if own.bits <= format.bits or measure(narrowed, device).differing:
            raise invalid(
                f"device_output holds {own} values, but {operator} gives {format}; pass the device's out_dtype, "
                f"or cast the values (or view the raw bits) as {format}"
            )
        return narrowed
    return device.view(format.dtype)


def _judge(case: DiagnosedCase, device_output: Any) -> Diagnosis:
    # Lerp is as quick to run again as to cast, and an exact output needs no centre.
    expected = case.outcome({}, centred=not case.is_lerp)
    diagnosis = _examine(case, _conformed(device_output, expected.output, case.plan.operator), expected)
    if case.plan.shape:
        return diagnosis
    arrays: dict[str, Any] = {name: x.reshape(()) for name, x in vars(diagnosis).items() if isinstance(x, np.ndarray)}
    worst = tuple(element._replace(at=()) for element in diagnosis.worst)
    return replace(diagnosis, **arrays, worst=worst, region=None if diagnosis.passed else ())


def _examine(case: DiagnosedCase, device: np.ndarray, expected: Outcome) -> Diagnosis:
    exact = Diagnosis(
        "exact", "Every element has the simulated bits.", case.plan, device, expected.output, part=case.part
    )
    if np.array_equal(bits_of(device), bits_of(expected.output)):
        return exact
    expected = case.outcome({}) if case.is_lerp else expected
    tolerance = tolerance_of(case, expected)
    grade = tolerance.grade(device, expected)
    if not grade.totals["differing"]:
        return exact
    base = replace(exact, differing=grade.totals["differing"], notes=_caveats(case, grade))
    if not grade.suspicious:
        used = percent(grade.totals["max_bound"])
        return _rounding(
            base, f"The worst uses {used} of what another order of summation may cost, and there is no bias."
        )

    rivals = []
    for name, outcome in () if grade.totals["impossible"] else _rivals(case):
        rivals.append(outcome)
        if not tolerance.grade(device, outcome).suspicious:
            return _rounding(base, f"That is more than usual, but it is what the adder model {name} gives.")
    scores = tolerance.scores(device, expected)
    wrong = scores > grade.threshold
    rank = device.ndim - 2 if case.part == "dw" else case.image_rank
    describe = lambda mask: region.describe(mask, rank, is_filter=case.part == "dw")
    unrounded = expected.centre if case.has_centre else case.call.reference()
    faults = find_faults(
        case.invocation,
        device,
        expected.output,
        unrounded=unrounded,
        noise=lambda p: tolerance.typical_at(values_at(expected.centre, p), p),
        wrong=wrong,
        describe=describe,
    )
    if not faults[0].cause and not grade.totals["impossible"] and _within_reach(tolerance, expected, grade, rivals):
        return _rounding(base, "That is more than usual, but legal orders of summation lose as much on this data.")
    worst = worst_elements(grade.totals, device, expected.output, _WORST_SHOWN)
    d = replace(
        base,
        verdict="bug",
        region=region.bounding_box(wrong),
        location=describe(wrong),
        wrong=wrong,
        worst=worst,
        explanation=faults[0].explanation,
        cause=faults[0].cause,
        alternatives=faults[0].alternatives,
        notes=tuple(map(str, faults[1:])),
    )
    object.__setattr__(d, "faults", faults)
    return d


def _rounding(base: Diagnosis, reason: str) -> Diagnosis:
    count, size = base.differing, base.expected.size
    fact = f"{count:,} of {counted(size, 'element')} {'differs' if count == 1 else 'differ'} from the simulated bits."
    return replace(base, verdict="rounding", explanation=f"{fact} {reason}")


def _caveats(case: DiagnosedCase, grade: Grade) -> tuple[str, ...]:
    notes = list(case.plan.notes)
    if undecided := grade.totals["undecided"]:
        notes.append(f"Not judged: {counted(undecided, 'element')} where a partial sum may overflow in some orders.")
    return tuple(notes)


def _rivals(case: DiagnosedCase) -> Iterator[tuple[str, Outcome]]:
    """The outcomes under other adders that a correct device, or a host, may have."""
    plan = case.plan
    if not case.has_centre or plan.kind is None or plan.accumulation is None:
        return
    unit = plan.chip.unit(plan.kind)
    group = plan.accumulation.group or unit.channel_block
    windows = (rows.get(plan.kind) for rows in GPUS.values())
    gpus = [replace(row, operand_bits=None) for row in windows if isinstance(row, Window) and row.result_bits is None]
    models = [*unit.rivals, Fused(group), Aligned(group), Fused(group, Rounding.TRUNCATE), FMA, Exact(), *gpus]
    for model in dict.fromkeys(models):
        if model != plan.accumulation:
            try:
                yield str(model), case.outcome({"chip": get_chip(plan.chip, accumulation={plan.kind: model})})
            except CubeSimError:
                continue  # the model does not cover these operands


def _within_reach(tolerance: Any, expected: Outcome, grade: Grade, rivals: list[Outcome]) -> bool:
    """Whether errors that no fault explains, and the worst case allows, are as small as legal ones on this data."""
    centre = expected.centre
    points = np.linspace(0, centre.size - 1, min(centre.size, _VARIETY_POINTS)).astype(np.int64)
    variety = len(np.unique(values_at(centre, points)))
    if variety < _FEWEST_VALUES:
        return True  # on uniform data, the roundings do fall the same way
    legal = [tolerance.grade(outcome.output, expected) for outcome in rivals]
    most = max((each.totals["max_bound"] for each in legal), default=0)
    drifts = np.max([np.zeros(2), *(each.drifts * np.sign(grade.drifts) for each in legal)], 0)
    # Many copies of a few errors are no evidence of a bias.
    independent = variety >= min(_FEWEST_VALUES, len(points) / 2)
    biased = independent and np.any(abs(grade.drifts) > np.maximum(DRIFT, _RIVAL_MARGIN * drifts))
    return grade.totals["max_bound"] <= max(1, _RIVAL_MARGIN * most) and not biased
