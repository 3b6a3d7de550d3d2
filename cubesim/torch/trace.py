"""What a simulation records."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from cubesim.errors import CubeSimError, invalid
from cubesim.formats.arrays import to_tensor
from cubesim.formats.catalog import Format
from cubesim.hardware.evidence import Claim
from cubesim.ops.plan import Call, Plan
from cubesim.report.metrics import Metrics, measure
from cubesim.torch.modules import ModuleTracker
from cubesim.torch.operators import is_dense
from cubesim.torch.report import Row, Skipped, TraceReport
from cubesim.torch.settings import Settings
from cubesim.torch.shadows import Shadows

_OPERATIONS = {"addmm": "matmul", "conv_backward": "conv"}


class Trace:
    """The record of a `simulate` block. It prints as its `report`, and knows the `error` of each tensor made there."""

    def __init__(self, settings: Settings, measures: bool) -> None:
        self.settings = settings
        self.shadows = Shadows() if measures else None
        self.modules = ModuleTracker()
        self.skipped: Counter[tuple[str, str, str]] = Counter()
        self.matched_patterns: set[str] = set()
        self._rows: dict[tuple[str, str, bool], Row] = {}
        self._claims: dict[Claim, None] = {}

    def __repr__(self) -> str:
        return str(self.report())

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def report(self, *, sort: str = "local", top: int | None = 20) -> TraceReport:
        """A row for each module and operation. It prints the first `top` of them, or all for None.

        `sort` is "local" (overflows first, then by local error), "accumulated" or "order" (of execution).
        """
        return TraceReport(
            self.settings,
            tuple(self._rows.values()),
            tuple(Skipped(*key, calls) for key, calls in list(self.skipped.items())),
            claims=tuple(self._claims),
            restarts=tuple(self.shadows.restarts) if self.shadows else (),
            sort=sort,
            top=top,
        )

    def reference(self, tensor: Tensor) -> Tensor:
        """The value that `tensor` has when the block runs in float64: an output, a loss, a gradient..."""
        if self.shadows is None:
            raise CubeSimError("there is no float64 run to compare with, since this simulation has trace=False")
        if not isinstance(tensor, Tensor) or not is_dense(tensor):
            raise invalid(f"tensor must be a dense CPU tensor, got {type(tensor).__name__}")
        with torch._C._DisableTorchDispatch():
            value = self.shadows.find(tensor)
            if value is None:
                raise invalid("the trace has no float64 value of this tensor: it is not a float computed in the block")
            return value.clone()

    def error(self, tensor: Tensor) -> Metrics:
        """How far `tensor` is from its `reference`."""
        reference = self.reference(tensor)
        with torch._C._DisableTorchDispatch():
            return measure(tensor, reference)

    def quantises_here(self) -> bool:
        """Whether a linear layer in the running module takes MX operands."""
        if self.settings.mx is None:
            return False
        module, backward = self.modules.locate()
        if backward and not torch.is_grad_enabled():  # a custom Function's gradient, not a checkpoint's recomputation
            return False
        patterns = self.settings.mx.patterns_for(module)
        self.matched_patterns |= patterns
        return not patterns

    def add_skipped(self, operation: str, reason: str, module: str | None = None) -> None:
        self.skipped[module or self.modules.locate()[0], operation, reason] += 1

    def add_result(self, role: str | None, plan: Plan, result: Tensor, local: Call, accumulated: Call | None) -> None:
        """`local` is the call on the operands that it had, and `accumulated` on the float64 run's, if they differ."""
        module, backward = self.modules.locate()
        row = Row(module, role or _OPERATIONS.get(plan.operator, plan.operator), backward)
        if self.shadows is not None:
            row = self._measured(row, self.shadows, _narrowest(plan), result, local, accumulated)
        key = (row.module, row.operation, backward)
        self._rows[key] = self._rows[key].joined(row) if key in self._rows else row
        self._claims.update(dict.fromkeys(plan.claims))

    @staticmethod
    def _measured(row: Row, shadows: Shadows, format: Format, result: Tensor, local: Call, whole: Call | None) -> Row:
        reference = local.reference()
        own = total = measure(result, reference, format)
        if whole is not None:
            del reference
            reference = whole.reference()
            total = measure(result, reference, format)
        if result.is_floating_point():
            shadows.attach(result, to_tensor(reference))
        return replace(
            row,
            # A NaN or Inf that came in with the operands is not this operation's doing.
            local=own.relative_l2 if own.overflows else own.finite_relative_l2,
            accumulated=total.relative_l2,
            overflows=own.overflows + own.clipped,
            underflows=own.underflows,
        )


def _narrowest(plan: Plan) -> Format:
    """The format whose range limits the result: under USE_FP16, a float32 output has been through fp16."""
    return min((plan.format, *(step.format for step in plan.output_steps)), key=lambda format: format.max_value)
