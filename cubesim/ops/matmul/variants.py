"""Other ways to a matrix product, right and wrong."""

from collections.abc import Iterator

from cubesim.engine.schedules import Plain, Shuffled, SplitK, StreamK
from cubesim.hardware.chip import FLOAT_KINDS
from cubesim.ops.matmul.tiling import splits_k
from cubesim.ops.plan import Plan
from cubesim.ops.precision import CubeMathType, get_cube_math_type
from cubesim.ops.traits import Arguments, Mistake, Route

_TILE = (128, 256, 64)  # short in K, so that short sums have other orders too
_K_ORDERS = {
    "K shuffled": Shuffled(tile=_TILE, first_task=1),
    "K split in 2": SplitK(2, tile=_TILE),
    "K split in 8": SplitK(8, tile=_TILE),
    "stream-K": StreamK(tile=_TILE),
}
_MATH_TYPES = {0: "0 (KEEP_DTYPE)", 3: "3 (USE_HF32), or 1", 2: "2 (USE_FP16)"}


def k_orders(plan: Plan, arguments: Arguments) -> Iterator[Route]:
    """For an operator that takes `schedule`. Integer sums are exact, so they have no other order."""
    if plan.kind not in FLOAT_KINDS or plan.depth <= _TILE[2]:
        return
    if arguments["schedule"] is not None or splits_k(plan):
        yield Route("K ascending", {"schedule": Plain()})
    for name, schedule in _K_ORDERS.items():
        yield Route(name, {"schedule": schedule})


def other_math_types(plan: Plan, arguments: Arguments, kinds: tuple[str, ...] = ("fp32", "hf32")) -> Iterator[Mistake]:
    """For an operator whose `cube_math_type` changes how operands of these kinds enter the cube."""
    given = get_cube_math_type(arguments["cube_math_type"])
    if plan.kind not in kinds and given != CubeMathType.USE_FP16:
        return
    for other, words in _MATH_TYPES.items():
        if other != given:
            explanation = f"The output was computed with cube_math_type {words}"
            yield Mistake("cube_math_type", explanation, {"cube_math_type": other})
