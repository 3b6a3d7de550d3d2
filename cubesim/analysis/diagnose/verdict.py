"""From a device's output to a diagnosis."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cubesim.analysis.compare.comparison import Element, worst_elements
from cubesim.analysis.diagnose import region
from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.search import Fault, find_faults
from cubesim.analysis.diagnose.judge import Simulation, judge
from cubesim.analysis.diagnose.report import Diagnosis
from cubesim.analysis.diagnose.subcalls import Room, Subcalls
from cubesim.analysis.diagnose.subject import SEVERITY, Judgement, differing
from cubesim.engine.scan import Terms, scan
from cubesim.errors import CubeSimError, Status, invalid
from cubesim.files import Printed, load_printed
from cubesim.formats.arguments import shape_text
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.convert import cast, widen
from cubesim.formats.mx import MXArray
from cubesim.hardware.lookup import get_chip
from cubesim.jit.values import Value
from cubesim.ops.invocation import Invocation, bind
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.results import MX_FIELDS, MX_VALUES, SINGLE, Part
from cubesim.report.display import counted
from cubesim.report.metrics import measure, ranked

_WORST_SHOWN = 3
_TELLING = 2
_OTHER_KEYS = (Cause.DROPPED_KEY_BLOCK, Cause.UNMASKED_TAIL, Cause.MASK_MISALIGNED)
_FEWEST_EXPLAINED, _EXPLAINED_SHARE = 16, 0.8
_ASSUMED_K = 4096  # of the sums behind arrays that come with no operator
_COARSEST_DIGIT = 1 / 16  # of the values' RMS


def diagnose(device_output: Any, op: Any = None, /, *args: Any, **kwargs: Any) -> Diagnosis:
    """Judge what a device returned for `op(*args, **kwargs)`: an operator such as `matmul`, or a function of them.

    The verdict is "exact" if every bit is as simulated (any NaN stands for any other), "rounding" if a correct kernel
    could give the differences, "unjudged" if that cannot be told, and otherwise "bug". A bug comes with its `faults`.

    The output may be flat, widened to a larger dtype, or a file's path. For several results, pass a tuple with None for
    any to skip: the diagnosis is that of the worst. With no `op`, pass `expected=`, a simulated output, and
    `reference=`, the same in float64.
    """
    if hasattr(op, "read_output"):  # an adapter that stores the result otherwise than the operator behind it
        device_output = op.read_output(device_output, *args, **kwargs)
    invocation = _of_arrays(args, kwargs) if op is None else bind(op, args, kwargs, copy=False)
    diagnosis = diagnose_parts(invocation, partial(_taken_apart, device_output))
    return diagnosis if op is not None else replace(diagnosis, subject="")


def diagnose_parts(invocation: Invocation, read: Callable[[list[Part]], list[Any]]) -> Diagnosis:
    """The worst diagnosis among the call's results. `read` gives the device's array for each, or None to skip it."""
    call, diagnoses = invocation.call, list[Diagnosis]()
    with np.errstate(all="ignore"):
        simulation = Simulation(invocation)
        parts = invocation.split(simulation.result, MX_FIELDS if call.roles.determined else (MX_VALUES,))
        room = Room.of(invocation, [part for part, _ in parts])
        for (part, own), device in zip(parts, read([part for part, _ in parts]), strict=False):
            if device is not None:
                # Only one result is shown, so one telling cause is enough.
                explain = not any(_insight(each) == _TELLING for each in diagnoses)
                subcalls = Subcalls(own, np.asarray(part.of(simulation.result)), room)
                diagnosis = _diagnose(subcalls, device, simulation, explain)
                diagnoses.append(
                    diagnosis if part.name == SINGLE and part.position is None else replace(diagnosis, part=part.name)
                )
    if not diagnoses:
        raise CubeSimError("device_output is required, got None", Status.PARAM_NULLPTR)
    worst = max(diagnoses, key=lambda each: (SEVERITY.index(each.verdict), _insight(each)))
    others = ", ".join(f"{each.part} ({each.verdict})" for each in diagnoses if each is not worst)
    return replace(worst, remarks=(*worst.remarks, f"Other results: {others}.")) if others else worst


def _insight(diagnosis: Diagnosis) -> int:
    """A mere factor in one result often follows from a fault that another result shows."""
    if not diagnosis.faults or not diagnosis.cause:
        return 0
    return _TELLING - 1 if diagnosis.cause in (Cause.WRONG_SCALE, Cause.CONSTANT_GAIN) else _TELLING


def _of_arrays(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
    """A call that gives these arrays, and has nothing to vary."""
    if args or set(kwargs) != {"expected", "reference"}:
        raise invalid("diagnose needs an operator and its arguments, or else expected= and reference= alone")
    expected = as_array(_loaded(kwargs["expected"]), "expected")
    reference = as_array(_loaded(kwargs["reference"], shape=expected.shape), "reference")
    is_flat = reference.size == expected.size and 1 in (expected.ndim, reference.ndim)
    if reference.shape != expected.shape and not is_flat:
        raise invalid(f"expected has shape {expected.shape}, but reference has shape {reference.shape}")
    shape = max(expected.shape, reference.shape, key=len)
    plan = Plan("arrays", get_chip(), shape, format_of(expected, "expected"), depth=_ASSUMED_K)
    call = Call(plan, partial(expected.reshape, shape), lambda: widen(reference).reshape(shape))
    return Invocation(Operator(lambda: call), {})


def _taken_apart(device_output: Any, parts: list[Part]) -> list[Any]:
    positions = [part.position for part in parts if part.position is not None]
    if positions and not (isinstance(device_output, tuple | list) and len(device_output) > max(positions)):
        raise invalid(f"device_output must be a tuple with {', '.join(part.name for part in parts)}, or None for any")
    for part in parts:
        entry = part.entry(device_output)
        is_pair = part.field in MX_FIELDS and isinstance(entry, tuple | list) and len(entry) == len(MX_FIELDS)
        if part.field and not (entry is None or is_pair or isinstance(entry, MXArray)):
            pair = ", or a pair (elements, scales)" if part.field in MX_FIELDS else ""
            raise invalid(f"device_output must be an MXArray{pair}")
    return [part.of(device_output) for part in parts]


def _diagnose(subcalls: Subcalls, given: Any, simulation: Simulation, explain: bool) -> Diagnosis:
    invocation, expected = subcalls.invocation, subcalls.simulated
    plan, shape = invocation.plan, expected.shape
    given = _loaded(given, dtype=expected.dtype, shape=shape)
    device = read = _conformed(given, expected, plan.operator)
    base = Diagnosis("exact", "Every element has the simulated bits.", plan, device, expected, subcalls=subcalls)
    if isinstance(given, Printed):
        device = replace(given, values=read).nearest(expected)
        if np.min(given.error) > _COARSEST_DIGIT * measure(expected, expected).reference_rms > 0:
            base = replace(base, verdict="unjudged", reason="Too few digits were printed to tell values of this size.")
        elif count := int(np.count_nonzero(differing(read, expected))):
            reason = "Every element is the simulated one, to the digits printed."
            base = replace(base, verdict="rounding", reason=reason, differing=count)
    device, simulated = np.atleast_1d(device), np.atleast_1d(expected)
    if not (count := int(np.count_nonzero(differing(device, simulated)))):
        return base
    judgement, faults = judge(subcalls, device, simulation), None
    if judgement.doubt and _show_other_keys(found := _faults(subcalls, device, judgement.doubt)):
        judgement, faults = judgement.doubt, found
    if base.verdict == "unjudged" and judgement.verdict != "bug":
        return base
    fact = f"{count:,} of {counted(expected.size, 'element')} {'differs' if count == 1 else 'differ'}"
    base = replace(base, verdict=judgement.verdict, differing=count, legal_choice=judgement.cause)
    if isinstance(given, Printed):
        base = replace(base, remarks=("The output was judged to the digits printed.",))
    if not explain or judgement.wrong is None:
        return replace(base, reason=f"{fact} from the simulated bits. {judgement.reason}")
    wrong, faults = judgement.wrong, faults or _faults(subcalls, device, judgement)
    return replace(
        base,
        reason=judgement.reason,
        faults=tuple(fault if shape else replace(fault, region=()) for fault in faults),
        region=region.bounding_box(wrong)[: len(shape)],
        location=region.describe(wrong, invocation.call.roles),
        wrong=wrong.reshape(shape),
        worst=_worst(device.reshape(shape), expected, wrong.reshape(shape)),
    )


def _faults(subcalls: Subcalls, device: np.ndarray, bug: Judgement) -> list[Fault]:
    assert bug.wrong is not None
    estimates = subcalls.on_demand(lambda each: bug.estimator(each.invocation, each.of(subcalls.simulated)))
    return find_faults(
        subcalls,
        device,
        unrounded=partial(subcalls.gather, lambda number, points: estimates(number).unrounded(points)),
        noise=partial(subcalls.gather, lambda number, points: estimates(number).noise(points)),
        wrong=bug.wrong,
        describe=partial(region.describe, roles=subcalls.invocation.call.roles),
    )


def _show_other_keys(faults: list[Fault]) -> bool:
    """Whether nearly all the wrong elements weigh other keys than they should, which no rounding imitates."""
    explained = sum(fault.count for fault in faults if fault.cause in _OTHER_KEYS)
    return explained >= max(_FEWEST_EXPLAINED, _EXPLAINED_SHARE * sum(fault.count for fault in faults))


def _loaded(x: Any, **form: Any) -> Any:
    return load_printed(x, **form) if isinstance(x, str | os.PathLike) else x


def _conformed(device_output: Any, expected: np.ndarray, operator: str) -> np.ndarray:
    """The device's buffer with the output's shape and dtype."""
    device, format = as_array(device_output, "device_output"), format_of(expected, "the output")
    if device.size != math.prod(expected.shape):
        raise invalid(
            f"device_output has shape {shape_text(device.shape)}, but {operator} gives {shape_text(expected.shape)}; "
            "if it is padded or fractal, convert it with cubesim.layouts.from_layout"
        )
    own, device = format_of(device, "device_output"), device.reshape(expected.shape)
    # NumPy and torch keep the 8-bit floats that they lack as bytes.
    if own == format or (device.dtype == np.uint8 and format.bits == 8 and not format.is_integer):
        return device.view(format.dtype)
    narrowed = cast(device, format)
    if own.bits <= format.bits or measure(narrowed, device).differing:
        raise invalid(
            f"device_output holds {own} values, but {operator} gives {format}; pass the device's out_dtype, "
            f"or cast the values (or view the raw bits) as {format}"
        )
    return narrowed


def _worst(device: np.ndarray, expected: np.ndarray, wrong: np.ndarray) -> tuple[Element, ...]:
    return worst_elements(scan(_gaps, (device, expected), where=wrong), device, expected, _WORST_SHOWN)


def _gaps(a: Value, g: Value) -> Terms:
    return ranked(abs(a - g), a, g)
