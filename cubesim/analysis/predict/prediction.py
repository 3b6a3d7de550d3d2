"""What error an operator will have on the NPU, why, and whether it will pass."""

from typing import Any

import numpy as np

from cubesim.analysis.predict.quantization import Quantization
from cubesim.analysis.predict.report import Report, Reports
from cubesim.analysis.predict.variants import BASELINES
from cubesim.analysis.standards.base import as_choice
from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, is_tensor, to_tensor
from cubesim.formats.catalog import INT8, INT32
from cubesim.formats.convert import widen
from cubesim.formats.mx import MXArray
from cubesim.hardware.chip import INTEGER_KINDS
from cubesim.ops.compose.tape import mapped
from cubesim.ops.invocation import Invocation, bind


def predict(op: Any, /, *args: Any, baseline: Any = "hopper", **kwargs: Any) -> Any:
    """Run `op(*args, **kwargs)` and its float64 reference, and give a `Report` (`Reports` for several results).

    `op` is an operator, or a function of them. `baseline` is for the dual-benchmark standards: a simulated "hopper" or
    "ampere" GPU, "fma" for a CPU's chain of float32 FMAs, or a result of your own.
    """
    invocation = bind(op, args, kwargs)
    baseline = (
        as_choice(baseline, "baseline", BASELINES) if isinstance(baseline, str) else as_array(baseline, "baseline")
    )
    tensors = any(map(is_tensor, (*args, *kwargs.values())))
    if _is_exact(invocation):
        output = invocation.run()
        return Report(invocation, output, widen(output), baseline, tensors)
    report = report_on(invocation, invocation.reference(), baseline, tensors)
    if isinstance(report, Reports) and isinstance(report.output, MXArray) and invocation.call.roles.determined:
        return Quantization(np.asarray(next(iter(invocation.arguments.values()))), report.output, dict(report.parts))
    return report


def report_on(
    invocation: Invocation, reference: Any, baseline: Any = "hopper", tensors: bool = False
) -> Report | Reports:
    output = invocation.run()
    if isinstance(output, np.ndarray):
        return Report(invocation, output, reference, baseline, tensors)
    if not isinstance(baseline, str):
        raise invalid(f"for an operator with several results, baseline must be one of {', '.join(BASELINES)}")
    parts = {
        part.name: Report(own, part.of(output), part.entry(reference), baseline, tensors)
        for part, own in invocation.split(output)
    }
    if not parts:
        raise invalid(f"this call of {invocation.plan.operator} has no result, so there is nothing to predict")
    return Reports(invocation, parts, *(mapped(_as_tensor, x) if tensors else x for x in (output, reference)))


def _as_tensor(x: Any) -> Any:
    return to_tensor(x) if isinstance(x, np.ndarray) else x


def _is_exact(invocation: Invocation) -> bool:
    """Whether it is a bare sum of integer products too short to saturate, and so equal to its far slower reference."""
    plan, roles = invocation.plan, invocation.call.roles
    if plan.kind not in INTEGER_KINDS or plan.format != INT32 or not roles.factors or roles.scales:
        return False
    from_zero = all(invocation.arguments.get(name) is None for name in roles.addends)
    return from_zero and plan.depth * INT8.min_value**2 <= INT32.max_value
