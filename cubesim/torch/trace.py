"""What a simulation records."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cubesim.errors import CubeSimError, invalid
from cubesim.formats.arrays import tensors_in_tensors_out, to_tensor
from cubesim.formats.catalog import Format
from cubesim.hardware.evidence import Claim
from cubesim.ops.plan import Operator, Plan
from cubesim.report.metrics import Metrics, measure
from cubesim.torch.distances import Distances, Unrounded, distances
from cubesim.torch.modules import ModuleTracker
from cubesim.torch.report import ComputedBy, Counts, Row, Skipped, TraceReport
from cubesim.torch.settings import Settings
from cubesim.torch.shadows import Shadows
from cubesim.torch.tensors import is_dense

_Key = tuple[str, str, bool, ComputedBy]  # module, operation, backward


@dataclass(slots=True)
class _Tally:
    calls: int = 0
    worst: Distances | None = None
    claims: tuple[Claim, ...] | None = None  # of the latest call; the next one's are nearly always the same


class Trace:
    """The record of a `simulate` block. It prints as its `report`, and knows the `error` of each tensor made there."""

    def __init__(self, settings: Settings, measures: bool) -> None:
        self.settings = settings
        self.shadows = Shadows() if measures else None
        self.modules = ModuleTracker()
        self.exact = 0  # adds and multiplies that torch computed with the chip's bits
        self.skipped: Counter[tuple[str, str, str]] = Counter()
        self.matched_patterns: set[str] = set()
        self._tallies: dict[_Key, _Tally] = {}
        self._first_overflow: _Key | None = None
        self._claims: dict[Claim, None] = {}
        self._quantised: dict[str, bool] = {}  # by module

    def __repr__(self) -> str:
        return str(self.report())

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def report(self, *, sort: str = "local", top: int | None = 20, group: bool = True) -> TraceReport:
        """A row for each module and operation. It prints the first `top` of them, or all for None.

        `sort` is "local" (overflows first, then by local error), "accumulated" or "order" (of execution). With `group`,
        only the first is printed of the rows whose modules differ in their numbers alone, as repeated layers do.
        """
        rows = {key: Row(*key, tally.calls, *(tally.worst or ())) for key, tally in list(self._tallies.items())}
        skipped = tuple(Skipped(*key, calls) for key, calls in list(self.skipped.items()))
        calls = {kind: sum(row.calls for row in rows.values() if row.computed_by is kind) for kind in ComputedBy}
        in_torch = calls[ComputedBy.TORCH] + sum(each.calls for each in skipped)
        return TraceReport(
            self.settings,
            tuple(rows.values()),
            skipped,
            Counts(calls[ComputedBy.CHIP], self.exact, in_torch),
            first_overflow=self._first_overflow and rows[self._first_overflow],
            claims=tuple(self._claims),
            restarts=tuple(self.shadows.restarts) if self.shadows else (),
            sort=sort,
            top=top,
            group=group,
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

    def linear_role(self) -> str:
        """How a linear layer of the running module is computed: "linear", or such as "mx linear"."""
        quantisation = self.settings.quantisation
        if quantisation is None:
            return "linear"
        module, backward = self.modules.locate()
        if backward and not torch.is_grad_enabled():  # a custom Function's gradient, not a checkpoint's recomputation
            return "linear"
        if module not in self._quantised:
            patterns = quantisation.patterns_for(module)
            self.matched_patterns |= patterns
            self._quantised[module] = not patterns
        return quantisation.role if self._quantised[module] else "linear"

    def add_skipped(self, operation: str, reason: str) -> None:
        self.skipped[self.modules.locate()[0], operation, reason] += 1

    def add(
        self,
        operation: str,
        computed_by: ComputedBy,
        outputs: list[Tensor],
        local: Sequence[Tensor | Unrounded] | None,
        plans: Sequence[Plan] = (),
        claims: tuple[Claim, ...] = (),
    ) -> None:
        """Note one operation. `local` has its outputs in float64 on the operands that it had, if not the twins'."""
        shadows, worst = self.shadows, None
        if computed_by is ComputedBy.EXACT:
            self.exact += 1
        if shadows is None and computed_by in (ComputedBy.EXACT, ComputedBy.CAST):
            return
        place = self.modules.locate()
        if shadows is not None:
            format = _narrowest(plans[0]) if len(plans) == len(outputs) == 1 else None
            # The later outputs of a forward operator are statistics, such as a mean near 0, that it saves.
            several = operation.startswith("foreach") or place[1]
            for at, x in enumerate(outputs if several else outputs[:1]):
                if x.is_floating_point() and (twin := shadows.find(x)) is not None:
                    found = distances(x, local[at] if local else twin, twin, format)
                    worst = worst.joined(found) if worst else found
        self._tally(place, operation, computed_by, worst, plans, claims)

    def run_own_operator(self, operator: Operator[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run and note one of cubesim's operators that the user's code calls."""
        call, shadows, worst = operator.prepare(*args, **kwargs), self.shadows, None
        run = tensors_in_tensors_out(lambda *_, **__: call.run())
        if shadows is None or call.plan.format.is_integer:
            result = run(*args, **kwargs)
        else:
            local = accumulated = _first(call.reference())  # before the run, which may write to an operand
            if shadow_args := shadows.substitute((*args, *kwargs.values())):
                keywords = dict(zip(kwargs, shadow_args[len(args) :], strict=True))
                try:
                    accumulated = _first(operator.prepare(*shadow_args[: len(args)], **keywords).reference())
                except CubeSimError:  # it takes no float64
                    shadows.restarts[f"cubesim.{operator.__name__}"] = None
            result = run(*args, **kwargs)
            if isinstance(output := _first(result), Tensor | np.ndarray):
                worst = distances(output, local, accumulated, _narrowest(call.plan))
            if isinstance(output, Tensor):
                shadows.attach(output, to_tensor(accumulated))
        self._tally(self.modules.locate(), f"cubesim.{operator.__name__}", ComputedBy.CHIP, worst, [call.plan], ())
        return result

    def _tally(
        self,
        place: tuple[str, bool],
        operation: str,
        computed_by: ComputedBy,
        worst: Distances | None,
        plans: Sequence[Plan],
        claims: tuple[Claim, ...],
    ) -> None:
        module, backward = place
        key = (module, operation, backward, computed_by)
        tally = self._tallies.get(key) or self._tallies.setdefault(key, _Tally())
        tally.calls += 1
        if worst:
            tally.worst = tally.worst.joined(worst) if tally.worst else worst
            if worst.overflows and self._first_overflow is None:
                self._first_overflow = key
        for plan in plans:
            if plan.claims != tally.claims:
                tally.claims = plan.claims
                self._claims.update(dict.fromkeys(plan.claims + claims))


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def _narrowest(plan: Plan) -> Format | None:
    """The format whose range limits the result: under USE_FP16, a float32 output has been through fp16."""
    format = plan.format
    for step in plan.output_steps:
        if step.format.max_value < format.max_value:
            format = step.format
    return None if format.is_integer else format
