"""Grouped matmul: consecutive ranges of M, or of K, are products of their own."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from cubesim.engine.dynamic_schedule import ScheduleLike, get_schedule
from cubesim.engine.schedules import Schedule
from cubesim.errors import invalid
from cubesim.formats.arrays import allocate, as_array, bits_of, check_size
from cubesim.formats.catalog import FLOAT32, FLOAT64, INT32, Format
from cubesim.formats.mx import MXArray
from cubesim.hardware.lookup import ChipLike
from cubesim.jit.threads import for_each, thread_count
from cubesim.ops.matmul.dense import matmul
from cubesim.ops.matmul.mmad import PRODUCT_WITH_BIAS
from cubesim.ops.matmul.mx import mx_matmul
from cubesim.ops.matmul.routes import k_orders
from cubesim.ops.plan import Call, Operator

# With this many groups for each thread, whole groups are shared out instead of the tiles of each.
_GROUPS_PER_THREAD = 4


@Operator
def grouped_matmul(
    a: Any,
    b: Any,
    group_ends: Any,
    bias: Any = None,
    *,
    axis: str = "m",
    cube_math_type: int | str = 0,
    chip: ChipLike | None = None,
    out_dtype: Any = None,
    schedule: ScheduleLike = None,
    count_empty_groups: bool = False,
) -> Call:
    """One product for each group. `group_ends` is cumulative, and `bias` is [groups, n].

    Along "m", the group's rows of `a` [m, k] meet its own matrix of `b` [groups, k, n]; the result is [m, n], with
    zeros past the last group. Along "k", the group's range of K in `a` [m, k] and `b` [k, n] gives its own matrix of
    the result [groups, m, n]. Dtypes are those of `matmul`, or of `mx_matmul` for MXArrays, whose chip is the 950.

    Each group is tiled from its own origin, and a schedule's task count runs on from group to group. An empty group of
    K adds its tasks to that count only with `count_empty_groups`.
    """
    scaled = isinstance(a, MXArray) or isinstance(b, MXArray)
    a, b = (x if isinstance(x, MXArray) else as_array(x, name) for x, name in ((a, "a"), (b, "b")))
    if str(axis).lower() not in ("m", "k"):
        raise invalid(f"axis must be 'm' or 'k', got {axis!r}")
    along_m = axis.lower() == "m"
    if (a.ndim, b.ndim) != (2, 2 + along_m):
        wanted = "[groups, k, n]" if along_m else "[k, n]"
        raise invalid(f"along {axis}, a must be [m, k] and b {wanted}, got shapes {a.shape} and {b.shape}")
    (m, k), n = a.shape, b.shape[-1]
    groups = _groups(group_ends, m if along_m else k, axis)
    if along_m and len(groups) != b.shape[0]:
        raise invalid(f"group_ends lists {len(groups)} groups, but b has {b.shape[0]} matrices")
    if bias is not None and (bias := as_array(bias, "bias")).shape != (len(groups), n):
        raise invalid(f"bias must be [groups, n] = {(len(groups), n)}, got shape {bias.shape}")
    options = {"out_dtype": out_dtype} if out_dtype is not None else {}
    options |= {"chip": ("950" if scaled else "910b") if chip is None else chip}
    if not scaled:
        options["cube_math_type"] = cube_math_type

    def product(index: int, span: slice, order: Schedule) -> Call:
        left, right = (a[span], b[index]) if along_m else (a[:, span], b[span])
        start = None if bias is None else bias[index]
        if scaled:
            return mx_matmul.prepare(left, right, start, schedule=order, **options)
        if start is None and left.shape[1] == 1:  # aclnnMatmul would leave the cube, which a grouped kernel never does
            start = np.zeros(n, np.int32 if left.dtype.name.startswith("int") else np.float32)
        return matmul.prepare(left, right, start, schedule=order, **options)

    def schedules() -> Iterator[Schedule]:
        order = get_schedule(schedule)
        for span in groups:
            yield order
            if span.start < span.stop or count_empty_groups:
                order = order.after(span.stop - span.start if along_m else m, n)

    if not along_m:
        _check_depths(a, b, groups)
    largest = max(range(len(groups)), key=lambda index: groups[index].stop - groups[index].start)
    typical = product(largest, groups[largest], get_schedule(schedule)).plan
    shape = (m, n) if along_m else (len(groups), m, n)
    check_size(shape, "the output")
    steps = {name: each for name, each in typical.operand_steps.items() if name != "bias" or bias is not None}
    plan = replace(typical, operator="grouped_matmul", shape=shape, operand_steps=steps, notes=())

    def compute(format: Format, part: Callable[[Call], Any]) -> np.ndarray:
        out, orders = allocate(shape, format), list(schedules())

        def fill(index: int) -> None:
            place = bits_of(out)[groups[index] if along_m else index]
            if place.size:
                place[...] = bits_of(part(product(index, groups[index], orders[index]))())

        if along_m:
            bits_of(out)[groups[-1].stop :] = 0
        work = [span.stop - span.start for span in groups]
        if sum(work) >= _GROUPS_PER_THREAD * thread_count() * max(work):
            for_each(len(groups), fill)
        else:
            for index in range(len(groups)):
                fill(index)
        return out

    return Call(
        plan,
        lambda: compute(plan.format, lambda call: call.run),
        lambda: compute(FLOAT64, lambda call: call.reference),
        lambda: compute(INT32 if plan.format.is_integer else FLOAT32, lambda call: call.accumulators),
        PRODUCT_WITH_BIAS,
        k_orders,
    )


def _groups(group_ends: Any, extent: int, axis: str) -> list[slice]:
    ends = as_array(group_ends, "group_ends")
    if ends.ndim != 1 or not ends.size or ends.dtype.kind not in "iu":
        raise invalid(f"group_ends must be a list of one or more integers, got {ends.dtype} of shape {ends.shape}")
    groups = [slice(start, stop) for start, stop in pairwise([0, *ends.tolist()])]
    for index, span in enumerate(groups):
        if not span.start <= span.stop <= extent:
            raise invalid(
                f"group_ends[{index}] is {span.stop}, but must be from {span.start} to {axis} = {extent}; "
                "the ends are cumulative, as np.cumsum(sizes) gives"
            )
    return groups


def _check_depths(a: Any, b: Any, groups: list[slice]) -> None:
    """What no single group's product would notice."""
    if a.shape[1] != b.shape[0]:
        raise invalid(f"a has K = {a.shape[1]} but b has K = {b.shape[0]} (shapes {a.shape} and {b.shape})")
    pair = max(2 * x.block_size if isinstance(x, MXArray) else 1 for x in (a, b))
    for index, span in enumerate(groups):
        if span.start % pair and span.start < span.stop:
            raise invalid(f"group {index} starts at K = {span.start}, but MX groups start at multiples of {pair}")
