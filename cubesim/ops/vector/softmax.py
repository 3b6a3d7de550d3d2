"""Softmax and its logarithm."""

import itertools
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from cubesim.engine.rows import RowProgram
from cubesim.engine.vector_math import VectorUnit, vector_unit
from cubesim.formats.arguments import as_axis
from cubesim.formats.arrays import as_array
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Format
from cubesim.formats.convert import cast, widen
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.traits import Arguments, Mistake, Roles, Route
from cubesim.ops.vector.call import Operand, output_format, rounded_to, working_format
from cubesim.ops.vector.expressions import LARGEST, SUM, Expression, operand
from cubesim.ops.vector.instructions import reciprocal
from cubesim.ops.vector.reductions import reduce_sum
from cubesim.ops.vector.rowwise import (
    ChipSum,
    RowKernel,
    Rows,
    float32_plan,
    other_axis,
    other_orders,
    padded_lengths,
    shortened_lengths,
)

_ROLES = Roles(approximate=2)
_LOG_STEPS = Claim("log_softmax", "(x - max) - ln(sum), with softmax's sum", Evidence.ASSUMED)

# From rows of x to the exponents that the kernel ends up with, and the sum that it divides their powers by.
Parts = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@Operator
def softmax(x: Any, axis: int = -1, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`e / sum(e)` with `e = exp(x - max(x))`, in float32 with one cast, as the 950's aclnnSoftmax does."""
    return _call(False, x, axis, chip, out_dtype)


@Operator
def log_softmax(x: Any, axis: int = -1, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`d - ln(sum(exp(d)))` with `d = x - max(x)`, in float32 with one cast."""
    return _call(True, x, axis, chip, out_dtype)


def _call(log: bool, x: Any, axis: int, chip: ChipLike, out_dtype: Any) -> Call:
    x = as_array(x, "x")
    plan, kernel = _plan(log, x.shape, x.dtype, as_axis(axis, x.ndim), get_chip(chip), output_format(out_dtype))

    def variant(parts: Parts, log: bool = log) -> Callable[[], np.ndarray]:
        return partial(kernel.rounded, partial(_formula, log, parts), {"x": x})

    def routes(plan: Plan, arguments: Arguments) -> Iterator[Route]:
        if (format := working_format({"x": x})) != FLOAT32:
            if log:
                yield Route(f"the sum and its logarithm cast to {format}", run=variant(partial(_narrow_log, format)))
            else:
                yield Route(f"exponentials stored as {format}", run=variant(partial(_narrow_powers, format)))
        yield Route("x minus its log-sum-exp", run=variant(_by_log_sum_exp))
        yield from other_orders("softmax_sums", plan)

    def mistakes(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
        yield from other_axis(kernel.rows)
        other = "softmax" if log else "log_softmax"
        yield Mistake("wrong_formula", f"The output is {other}", run=variant(_usual, not log))
        for cause, explanation, parts in _faults(log, kernel.rows.length):
            yield Mistake(cause, explanation, run=variant(parts))

    reference = partial(kernel.reference, partial(_formula, log, _usual), {"x": x})
    expression = partial(_expression, log, x, kernel.rows)
    return Call(plan, partial(kernel.run, x), reference, None, _ROLES, routes, mistakes, expression=expression)


def _expression(log: bool, x: np.ndarray, rows: Rows, _: str) -> Expression:
    scores = operand("x", x, rows)
    shifted = scores - LARGEST.of(scores, "the maximum")
    powers = np.exp(shifted).named("the exponential")
    total = SUM.of(powers, "the sum")
    return Expression.along(rows, shifted - np.log(total) if log else powers / total)


@lru_cache(maxsize=512)
def _plan(
    log: bool, shape: tuple[int, ...], dtype: np.dtype, axis: int, chip: Chip, output: Format | None
) -> tuple[Plan, RowKernel]:
    operands, rows = {"x": Operand(shape, dtype)}, Rows.along(shape, axis)
    total = ChipSum.of(chip, "softmax_sums", rows.length, working_format(operands))
    name, claims = ("log_softmax", (total.claim, _LOG_STEPS)) if log else ("softmax", (total.claim,))
    roundings = rows.length.bit_length() + 3
    plan = float32_plan(name, chip, operands, output, roundings=roundings, claims=claims, approximate=True)

    p = RowProgram(vector_unit(chip), rows.length)
    x = p.input(operands["x"].format("x"))
    shifted = p.sub(x, p.largest(p.copy(x)))
    powers = p.apply(VectorUnit.exp, shifted)
    summed = total(p, p.copy(powers))
    y = p.sub(shifted, p.apply(VectorUnit.ln, summed)) if log else p.divide(powers, summed)
    p.output(y, plan.format, plan.output_steps)
    return plan, RowKernel(rows, p)


def _formula(log: bool, parts: Parts, x: np.ndarray) -> np.ndarray:
    exponents, total = parts(x)
    return exponents - np.log(total) if log else np.exp(exponents) / total


def _peak(x: np.ndarray) -> np.ndarray:
    return x.max(1, keepdims=True, initial=-np.inf)


def _with_sum(exponents: np.ndarray, kept: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    return exponents, np.exp(exponents[:, :kept]).sum(1, keepdims=True)


def _usual(x: np.ndarray, kept: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    return _with_sum(x - _peak(x), kept)


def _narrow_powers(format: Format, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _with_sum(np.log(rounded_to(format, np.exp(x - _peak(x)))))


def _narrow_log(format: Format, x: np.ndarray) -> tuple[np.ndarray, Any]:
    exponents, total = _usual(x)
    return exponents - rounded_to(format, np.log(rounded_to(format, total))), 1


def _by_log_sum_exp(x: np.ndarray) -> tuple[np.ndarray, Any]:
    return rounded_to(FLOAT32, x - rounded_to(FLOAT32, _peak(x) + np.log(_usual(x)[1]))), 1


def _faults(log: bool, length: int) -> Iterator[tuple[str, str, Parts]]:
    yield "wrong_formula", "The powers were of 2, not of e", lambda x: _usual(x * np.log(2))
    yield "missing_step", "The exponentials were never divided by their sum", lambda x: (x - _peak(x), np.ones(1))
    yield "wrong_formula", "The sum went through the Reciprocal instruction's 8-bit estimate", _estimated
    for format, (words, peak) in itertools.product((FLOAT32, FLOAT16), _OTHER_PEAKS.items()):
        explanation = f"The maximum {words}, so the exponentials left the range of {format}"
        yield "intermediate_overflow", explanation, partial(_out_of_range, log, format, peak)
    for padded in padded_lengths(length):
        yield "unmasked_tail", f"The zeros that pad a row to {padded} joined the sum", partial(_padded, padded - length)
    for kept in shortened_lengths(length):
        yield "dropped_k_range", f"Only the first {kept} of {length} values were summed", partial(_usual, kept=kept)
    for size in (1 << bits for bits in range(4, (length - 1).bit_length())):
        explanation = f"Rows whose first {size} values are all -Inf give NaN, from -Inf less a maximum of -Inf"
        yield "wrong_mask", explanation, partial(_unguarded, size)
    for format in (FLOAT16, BFLOAT16, FLOAT32):
        yield "output_precision", f"The probabilities passed through {format}", partial(_narrow_result, format)
    for format in (FLOAT16, BFLOAT16):
        yield "output_precision", f"The exponentials passed through {format}", partial(_narrow_powers, format)
        for order in ("tree", "lanes", "chain"):
            explanation = f"The sum was kept in {format} (order {order})"
            yield "narrow_accumulator", explanation, partial(_narrow_sum, format, order)


def _narrow_result(format: Format, x: np.ndarray) -> tuple[np.ndarray, Any]:
    return np.log(rounded_to(format, _formula(False, _usual, x))), 1


def _estimated(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    exponents, total = _usual(x)
    return exponents, 1 / widen(reciprocal(total))


_OTHER_PEAKS: dict[str, Callable[[np.ndarray], Any]] = {
    "was not subtracted": lambda x: 0,
    "started from 0": lambda x: np.maximum(_peak(x), 0),
}


def _out_of_range(
    log: bool, format: Format, peak: Callable[[np.ndarray], Any], x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    exponents, total = _with_sum(np.log(rounded_to(format, np.exp(x - peak(x)))))
    return x - peak(x) if log else exponents, rounded_to(FLOAT32, total)


def _padded(zeros: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    exponents, total = _usual(x)
    return exponents, total + zeros * np.exp(-_peak(x))


def _unguarded(size: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    exponents, total = _usual(x)
    return exponents, np.where(_peak(x[:, :size]) == -np.inf, np.nan, total)


def _narrow_sum(format: Format, order: str, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    exponents = x - _peak(x)
    return exponents, widen(reduce_sum(cast(np.exp(exponents), format), keepdims=True, order=order))
