"""Grouped matmul: consecutive ranges of M, or of K, are products of their own."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cubesim.engine.dense import multiply
from cubesim.engine.dynamic_schedule import ScheduleLike, get_schedule
from cubesim.engine.schedules import Plain, Schedule, Slices
from cubesim.errors import invalid
from cubesim.formats.arrays import allocate, bits_of, format_of
from cubesim.formats.blocks import ALL, blocks
from cubesim.formats.catalog import FLOAT32, FLOAT64, INT4, INT8, INT32, Format
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import ChipLike
from cubesim.jit.threads import for_each, thread_count
from cubesim.ops.matmul.dense import Options, plan_matmul
from cubesim.ops.matmul.groups import Groups
from cubesim.ops.matmul.mx import dequantized, prepare_mx
from cubesim.ops.matmul.product import PRODUCT_WITH_BIAS, signature
from cubesim.ops.matmul.variants import k_orders, other_math_types
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import HALVES, as_start
from cubesim.ops.products import Label, Product
from cubesim.ops.quant.matmul import ROLES, quant_matmul, unquantized_matmul
from cubesim.ops.quant.variants import other_kernels
from cubesim.ops.traits import Arguments, Mistake

# With this many groups for each thread, whole groups are shared out instead of the tiles of each.
_GROUPS_PER_THREAD = 4
_LEAST_SHARED_WORK = 1 << 19  # multiply-adds of a group; with fewer, threads only wait for each other's Python
_BYTES_AT_ONCE = 16 << 20  # of results on their way to the output, over all threads


class _Piece(NamedTuple):
    """Some rows of one group."""

    group: int
    rows: slice
    order: Schedule
    out: np.ndarray | None = None  # where the result belongs, for products that can write it there


@Operator
def grouped_matmul(
    a: Any,
    b: Any,
    group_ends: Any,
    bias: Any = None,
    *,
    counts: bool | None = None,
    a_scale: Any = None,
    b_scale: Any = None,
    b_offset: Any = None,
    correction: Any = None,
    group_size: int | None = None,
    kernel: str = "stock",
    axis: str = "m",
    cube_math_type: int | str = 0,
    chip: ChipLike | None = None,
    out_dtype: Any = None,
    schedule: ScheduleLike = None,
    count_empty_groups: bool = False,
) -> Call:
    """One product for each group. `group_ends` is cumulative, or the groups' sizes with `counts=True`.

    Along "m", the group's rows of `a` [m, k] meet its own matrix of `b` [groups, k, n]; the result is [m, n], with
    zeros past the last group. Along "k", the group's range of K in `a` [m, k] and `b` [k, n] gives its own matrix of
    the result [groups, m, n]. `bias` is [groups, n]. Dtypes are those of `matmul`, or of `mx_matmul` for MXArrays,
    whose chip is the 950.

    With scales, or integer weights that are narrower than `a`, each group is a `quant_matmul`. `b_scale`, `b_offset`
    and `correction` then have a first axis of groups; `a_scale` is [m], or [groups, m] along "k".

    Each group is tiled from its own origin, and a schedule's task count runs on from group to group. An empty group of
    K adds its tasks to that count only with `count_empty_groups`.
    """
    scales = {"a_scale": a_scale, "b_scale": b_scale, "b_offset": b_offset, "correction": correction}
    groups = Groups.parse(a, b, group_ends, counts, axis, bias, scales)
    options = Options.parse(
        cube_math_type, ("950" if groups.is_mx else "910b") if chip is None else chip, out_dtype, None
    )
    order = get_schedule(schedule)
    if groups.is_mx:
        if groups.scales:
            raise invalid(f"MXArrays hold their own scales, so they take no {next(iter(groups.scales))}")
        prepare = partial(_prepare_mx, groups, options)
    elif groups.is_quantised:
        if order != Plain():
            raise invalid("a quantised grouped_matmul takes no schedule")
        prepare = partial(
            _prepare_quantised, groups, options, group_size, _kernel(groups, options.chip, kernel, group_size)
        )
    else:
        prepare = partial(_prepare_plain, groups, options)
        if order == Plain() and groups.along_m and groups.a.shape[1] > 1:
            return _GroupedCall(groups, prepare, order, False).call()._replace(run=partial(_run_plain, groups, options))
    return _GroupedCall(groups, prepare, order, bool(count_empty_groups)).call()


def _prepare_plain(groups: Groups, options: Options, piece: _Piece) -> Call:
    a, b, bias = groups.operands(piece.group, piece.rows)
    if bias is None and a.shape[1] == 1:  # aclnnMatmul would leave the cube, which a grouped kernel never does
        bias = np.zeros(b.shape[1], np.int32 if format_of(a, "a").is_integer else np.float32)
    planned = plan_matmul(signature(a), signature(b), signature(bias), options._replace(schedule=piece.order))
    return planned.call(a, b, bias, piece.out)


def _run_plain(groups: Groups, options: Options) -> np.ndarray:
    """Groups of M in one pass each, which share a recipe. Preparing each would cost more than a row's product."""
    a, b, bias = groups.operands(0, ALL)
    planned = plan_matmul(signature(a), signature(b), signature(bias), options._replace(schedule=Plain()))
    starts, out = as_start(groups.bias, planned.start_steps, planned.recipe), _output(groups, planned.plan.format)

    def fill(index: int) -> None:
        if groups.sizes[index]:
            rows, start = groups.spans[index], None if starts is None else starts[index]
            multiply(planned.recipe, groups.a[rows], groups.b[index], start, out[rows])

    _for_each_group(groups, fill)
    return out


def _output(groups: Groups, format: Format) -> np.ndarray:
    out = allocate(groups.shape, format)
    if groups.along_m:
        bits_of(out)[groups.spans[-1].stop :] = 0
    return out


def _shares_out_groups(groups: Groups) -> bool:
    rows, values = max(groups.sizes), math.prod(groups.b.shape[-2:] if groups.along_m else groups.shape[1:])
    return rows * values >= _LEAST_SHARED_WORK and sum(groups.sizes) >= _GROUPS_PER_THREAD * thread_count() * rows


def _for_each_group(groups: Groups, fill: Callable[[int], None]) -> None:
    if _shares_out_groups(groups):
        for_each(len(groups.spans), fill)
    else:
        for index in range(len(groups.spans)):
            fill(index)


def _prepare_mx(groups: Groups, options: Options, piece: _Piece) -> Call:
    operands, output = groups.operands(piece.group, piece.rows), options.output or FLOAT32
    return prepare_mx("grouped_matmul", PRODUCT_WITH_BIAS, *operands, options.chip, output, piece.order, piece.out)


def _prepare_quantised(groups: Groups, options: Options, group_size: int | None, kernel: str, piece: _Piece) -> Call:
    (a, b, bias), scales = groups.operands(piece.group, piece.rows), groups.scales_of(piece.group, piece.rows)
    settings: dict[str, Any] = {
        "group_size": group_size,
        "kernel": kernel,
        "chip": options.chip,
        "out_dtype": options.output,
    }
    return quant_matmul.prepare(a, b, bias, **scales | settings)


def _kernel(groups: Groups, chip: Chip, kernel: str, group_size: int | None) -> str:
    """The kernel of `quant_matmul` that works as the stock grouped one does. All groups take the same."""
    if kernel != "stock":
        return kernel
    (m, k), n, formats = groups.a.shape, groups.b.shape[-1], (format_of(groups.a, "a"), format_of(groups.b, "b"))
    if formats == (INT8, INT4):
        return "stock"
    few_rows = groups.along_m and m <= 64 * len(groups.spans) and k <= 12288 and n >= 1024 and k % 128 == n % 128 == 0
    weight_only = formats[0] in HALVES and formats[1] == INT8 and group_size is None
    return "expanded" if chip.matmul.expands_activations and weight_only and few_rows else "catlass"


@dataclass
class _GroupedCall:
    groups: Groups
    prepare: Callable[[_Piece], Call]
    order: Schedule
    count_empty_groups: bool

    def call(self) -> Call:
        groups = self.groups
        typical = self.prepare(_Piece(groups.sizes.index(max(groups.sizes)), ALL, self.order))
        steps = typical.plan.operand_steps
        steps = {name: each for name, each in steps.items() if name != "bias" or groups.bias is not None}
        plan = replace(typical.plan, operator="grouped_matmul", shape=groups.shape, operand_steps=steps)
        accumulator = INT32 if plan.format.is_integer else FLOAT32
        return Call(
            plan,
            lambda: self._compute(plan.format, lambda call: call.run),
            lambda: self._compute(FLOAT64, lambda call: call.reference),
            typical.accumulators and (lambda: self._compute(accumulator, lambda call: call.accumulators)),
            ROLES if groups.is_quantised else PRODUCT_WITH_BIAS,
            partial(other_kernels, grouped_matmul) if groups.is_quantised else k_orders,
            self._mistakes,
            products=self._products,
        )

    def _schedules(self) -> Iterator[Schedule]:
        order, (m, n) = self.order, self.groups.shape[-2:]
        for size in self.groups.sizes:
            yield order
            if size or self.count_empty_groups:
                order = order.after(size if self.groups.along_m else m, n)

    def _compute(self, format: Format, result: Callable[[Call], Any]) -> np.ndarray:
        groups, orders = self.groups, list(self._schedules())
        out = _output(groups, format)
        row_bytes = max(out.shape[-1], 1) * out.itemsize * (thread_count() if _shares_out_groups(groups) else 1)

        def fill(index: int) -> None:
            place = out[groups.place(index)]
            # A tiled schedule depends on the group's whole shape.
            height = _BYTES_AT_ONCE // row_bytes if isinstance(self.order, Plain | Slices) else len(place)
            for rows in blocks(len(place), max(height, 1)) if place.size else ():
                target = place[rows]
                values = result(self.prepare(_Piece(index, rows, orders[index], target)))()
                if not np.may_share_memory(values, target):
                    bits_of(target)[...] = bits_of(values)

        _for_each_group(groups, fill)
        return out

    def _products(self) -> Iterator[Product]:
        for index in range(len(self.groups.spans)):
            products: Any = self.prepare(_Piece(index, ALL, Plain())).products
            yield from (each.inside(self.groups.place(index), Label("expert", f"group {index}")) for each in products())

    def _mistakes(self, plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
        if arguments["counts"]:
            ends = np.maximum.accumulate(self.groups.sizes)
            explanation = "The group list holds counts, but was read as cumulative ends"
            yield Mistake("wrong_expert", explanation, {"group_ends": ends, "counts": False})
        else:
            ends = np.minimum(np.cumsum([span.stop for span in self.groups.spans]), self.groups.extent)
            explanation = "The group list holds cumulative ends, but was read as counts"
            yield Mistake("wrong_expert", explanation, {"group_ends": ends, "counts": False})
        yield from other_math_types(plan, arguments)


def _unquantized(
    a: Any, b: Any, group_ends: Any, bias: Any = None, *, counts: bool | None = None, axis: str = "m", **options: Any
) -> np.ndarray:
    scales = {name: options.pop(name, None) for name in ROLES.scales}
    groups = Groups.parse(dequantized(a), dequantized(b), group_ends, counts, axis, bias, scales)
    out = np.zeros(groups.shape)
    for index in range(len(groups.spans)):
        left, right, start = groups.operands(index, ALL)
        out[groups.place(index)] = unquantized_matmul(left, right, start, **groups.scales_of(index, ALL), **options)
    return out


grouped_matmul.unquantized = _unquantized
