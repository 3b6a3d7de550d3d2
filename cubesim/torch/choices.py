"""A model run with one legal choice made differently in every call that has it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from cubesim.errors import CubeSimError
from cubesim.formats.blocks import blocks, ceil_div
from cubesim.hardware.accumulation import GPUS
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim
from cubesim.hardware.lookup import get_chip
from cubesim.ops.invocation import bind
from cubesim.ops.plan import Call
from cubesim.ops.rivals import rival_chips
from cubesim.torch.dispatch import Arguments, Dispatcher, Keywords, linear_operands
from cubesim.torch.routes import LINEAR, Route
from cubesim.torch.settings import Settings, matching_patterns
from cubesim.torch.table import Lowering, OperatorCall
from cubesim.torch.trace import Trace

_RANKS = {f"tensor parallel over {count}": count for count in (2, 8)}
_aten = torch.ops.aten


class Choosing(Dispatcher):
    """Takes the choice of this name wherever a call offers it. With None it takes none, and lists those `offered`."""

    binds_linears = False

    def __init__(self, settings: Settings, choice: str | None, row_parallel: tuple[str, ...]) -> None:
        super().__init__(Trace(settings, measures=False))
        self.offered: dict[str, None] = {}
        self._choice, self._row_parallel = choice, row_parallel

    def simulate(self, func: Any, route: Route, args: Arguments, kwargs: Keywords) -> Any:
        if route.name in ("linear", "mm", "addmm") and self._is_row_parallel():
            self.offered |= dict.fromkeys(_RANKS)
            x, weight, bias = linear_operands(route, args)
            if self._choice in _RANKS and x.shape[-1]:
                return self._all_reduced(_RANKS[self._choice], x, weight, bias)
        return super().simulate(func, route, args, kwargs)

    def prepare(self, lowering: Lowering) -> list[Call]:
        calls = lowering.prepare()
        for at, own in enumerate(lowering.calls):
            for name, run in _choices(own):
                self.offered[name] = None
                if name == self._choice:
                    calls[at] = calls[at]._replace(run=partial(_run_or, run, calls[at].run))
        return calls

    def _is_row_parallel(self) -> bool:
        is_linear = self.role is not None and self.role.endswith("linear")
        return is_linear and bool(matching_patterns(self.trace.modules.locate()[0], self._row_parallel))

    def _all_reduced(self, ranks: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Each rank multiplies its share of K and rounds. A ring adds these in the same type, and then the bias."""
        k, linear = x.shape[-1], partial(super().simulate, _aten.linear.default, LINEAR)
        terms = [linear((x[..., ks], weight[:, ks], None), {}) for ks in blocks(k, ceil_div(k, ranks))]
        terms += [] if bias is None else [bias]
        return reduce(lambda total, each: self.run(_aten.add.Tensor, (total, each), {}), terms)


def _choices(call: OperatorCall) -> Iterator[tuple[str, Callable[[], Any]]]:
    invocation = bind(*call, copy=False)
    plan = invocation.plan
    for route in invocation.routes():
        if not route.convention:
            yield route.name, partial(invocation.result_of, route)
    for name, chip in _other_chips(plan.chip, plan.kind, plan.claims):
        yield name, invocation.on(chip).run


@lru_cache(maxsize=256)
def _other_chips(chip: Chip, kind: str | None, claims: tuple[Claim, ...]) -> list[tuple[str, Chip]]:
    rivals = [(each.name, each.chip) for each in rival_chips(chip, [kind], claims)]
    gpus = (name for name, adders in GPUS.items() if kind in adders)  # whose libraries round to tf32 first
    return rivals + [(f"{name.title()} GPU", get_chip(chip, accumulation=name, hf32_rounding="even")) for name in gpus]


def _run_or(run: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    with suppress(CubeSimError):  # the choice does not exist for this call's shapes
        return run()
    return otherwise()
