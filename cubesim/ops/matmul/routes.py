"""The other orders of K that a correct matmul kernel might take."""

from collections.abc import Iterator

from cubesim.engine.schedules import Plain, Shuffled, SplitK, StreamK
from cubesim.hardware.chip import FLOAT_KINDS
from cubesim.ops.plan import Plan
from cubesim.ops.traits import Arguments, Route

_TILE = (128, 256, 64)  # short in K, so that short sums have other orders too
_K_ORDERS = {
    "K shuffled": Shuffled(tile=_TILE, first_task=1),
    "K split in 2": SplitK(2, tile=_TILE),
    "K split in 8": SplitK(8, tile=_TILE),
    "stream-K": StreamK(tile=_TILE),
}


def k_orders(plan: Plan, arguments: Arguments) -> Iterator[Route]:
    """For an operator that takes `schedule`. Integer sums are exact, so they have no other order."""
    if plan.kind not in FLOAT_KINDS or plan.depth <= _TILE[2]:
        return
    if arguments["schedule"] is not None:
        yield Route("K ascending", {"schedule": Plain()})
    for name, schedule in _K_ORDERS.items():
        yield Route(name, {"schedule": schedule})
