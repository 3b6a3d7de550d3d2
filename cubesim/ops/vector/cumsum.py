"""Running sums."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from cubesim.engine.rows import RowProgram
from cubesim.engine.vector_math import vector_unit
from cubesim.formats.arguments import as_axis
from cubesim.formats.arrays import as_array
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Format, get_format
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.traits import Arguments, Mistake, Roles, Route
from cubesim.ops.vector.call import (
    Operand,
    output_format,
)
from cubesim.ops.vector.expressions import Expression, Statistic, operand
from cubesim.ops.vector.rowwise import (
    RowKernel,
    Rows,
    float32_plan,
    other_axis,
)


@Operator
def cumsum(x: Any, axis: int = -1, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """Running sums along an axis, added from left to right in float32. Each is then cast."""
    x = as_array(x, "x")
    plan, kernel = _plan_cumsum(x.shape, x.dtype, as_axis(axis, x.ndim), get_chip(chip), output_format(out_dtype))

    def variant(formula: Callable[..., np.ndarray]) -> Callable[[], np.ndarray]:
        return partial(kernel.rounded, formula, {"x": x})

    def routes(plan: Plan, arguments: Arguments) -> Iterator[Route]:
        yield Route("a parallel scan", run=variant(_scan_by_doubling))

    def mistakes(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
        yield from other_axis(kernel.rows)
        yield Mistake("wrong_formula", "Each sum left out its own value", run=variant(lambda x: x.cumsum(1) - x))
        backwards = variant(lambda x: x[:, ::-1].cumsum(1)[:, ::-1])
        yield Mistake("wrong_formula", "The sums ran from the far end", run=backwards)
        for format in (FLOAT16, BFLOAT16):
            run = partial(_cumsum_kernel(kernel.rows, x.dtype, plan, format).run, x)
            yield Mistake("narrow_accumulator", f"The running sum was kept in {format}", run=run)

    reference = partial(kernel.reference, lambda x: x.cumsum(1), {"x": x})
    roles = Roles(summands=("x",))

    def expression(_: str) -> Expression:
        scan = Statistic(np.add, running=True)
        return Expression.along(kernel.rows, scan.of(operand("x", x, kernel.rows), "the running sum"))

    return Call(plan, partial(kernel.run, x), reference, None, roles, routes, mistakes, expression=expression)


@lru_cache(maxsize=256)
def _plan_cumsum(
    shape: tuple[int, ...], dtype: np.dtype, axis: int, chip: Chip, output: Format | None
) -> tuple[Plan, RowKernel]:
    x, rows = Operand(shape, dtype), Rows.along(shape, axis)
    order = Claim("order of a running sum", "left to right, in float32", Evidence.ASSUMED)
    plan = float32_plan("cumsum", chip, {"x": x}, output, roundings=rows.length, claims=(order,))
    return plan, _cumsum_kernel(rows, dtype, plan, FLOAT32)


def _cumsum_kernel(rows: Rows, dtype: np.dtype, plan: Plan, accumulator: Format) -> RowKernel:
    program = RowProgram(vector_unit(plan.chip), rows.length)
    terms = program.copy(program.input(get_format(dtype)))
    program.output(program.running_sums(terms, vector_unit(plan.chip, accumulator)), plan.format, plan.output_steps)
    return RowKernel(rows, program)


def _scan_by_doubling(x: np.ndarray) -> np.ndarray:
    sums = x.astype(np.float32)
    for step in (1 << bits for bits in range(max(x.shape[1] - 1, 0).bit_length())):
        sums[:, step:] = sums[:, step:] + sums[:, :-step]
    return sums
