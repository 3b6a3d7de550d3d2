"""The norms in float64: the reference, and its variants that other kernels compute, rightly or wrongly."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Format
from cubesim.formats.convert import cast, widen
from cubesim.ops.plan import Plan
from cubesim.ops.traits import Arguments, Mistake, Route
from cubesim.ops.vector.call import rounded_to, working_format
from cubesim.ops.vector.expressions import Expression, Statistic, number, operand
from cubesim.ops.vector.instructions import reciprocal
from cubesim.ops.vector.reductions import reduce_sum
from cubesim.ops.vector.rowwise import RowKernel, Rows, other_orders, padded_lengths, shortened_lengths

_USUAL_EPSILONS = (1e-5, 1e-6, 0.0, 1e-8, 1e-12, 1e-3)

Step = Callable[[np.ndarray], np.ndarray]


def _unchanged(x: np.ndarray) -> np.ndarray:
    return x


def _mean(terms: np.ndarray) -> np.ndarray:
    return terms.mean(1, keepdims=True)


def _mean_square(x: np.ndarray, mean: Any, average: Step) -> np.ndarray:
    return average((x - mean) ** 2)


@dataclass(frozen=True)
class Norm:
    """A norm's formula. The fields after `outputs` are the steps that a variant changes."""

    centred: bool
    eps: float
    outputs: tuple[str, ...]
    after_add: Step = _unchanged
    average: Step = _mean
    variance: Callable[[np.ndarray, Any, Step], np.ndarray] = _mean_square
    rstd: Callable[[np.ndarray, float], np.ndarray] = lambda variance, eps: 1 / np.sqrt(variance + eps)
    after_multiply: Step = _unchanged
    gamma_offset: float = 0
    counts_x2: bool = True
    writes_sum: bool = True

    def __call__(self, x: Any = None, x1: Any = None, x2: Any = None, gamma: Any = None, beta: Any = None) -> Any:
        x = self.after_add(x1 + x2) if x is None else x
        counted = x if self.counts_x2 else x1
        mean = self.average(counted) if self.centred else np.zeros((len(x), 1))
        rstd = self.rstd(self.variance(counted, mean, self.average), self.eps)
        y = (x - mean) * rstd
        if gamma is not None:
            y = self.after_multiply(y) * (gamma + self.gamma_offset)
        if beta is not None:
            y = self.after_multiply(y) + beta
        results = {"y": y, "mean": mean, "rstd": rstd, "x": x if self.writes_sum else x1}
        return tuple([results[name] for name in self.outputs]) if len(self.outputs) > 1 else y

    def expression(self, rows: Rows, inputs: Mapping[str, np.ndarray], result: str) -> Expression:
        roles, average = {"gamma": "scale", "beta": "addend"}, Statistic(np.add, rows.length)
        given = {name: operand(name, x, rows, roles.get(name, "")) for name, x in inputs.items()}
        x = given["x"] if "x" in given else (given["x1"] + given["x2"]).named("the sum of x1 and x2")
        mean = average.of(x, "the mean")
        centred = (x - mean).named("the centred x") if self.centred else x
        variance = average.of(np.square(centred), "the variance" if self.centred else "the mean square")
        rstd = (1 / np.sqrt(variance + number(self.eps, "eps", "epsilon"))).named("rstd", "scale")
        y = centred * rstd
        y = y * given["gamma"] if "gamma" in given else y
        y = y + given["beta"] if "beta" in given else y
        term = {"mean": mean, "rstd": rstd, "x": x}.get(result, y)
        return Expression.along(rows, term, term in (x, y))


def norm_routes(
    norm: Norm, kernel: RowKernel, inputs: Mapping[str, np.ndarray], plan: Plan, arguments: Arguments
) -> Iterator[Route]:
    format = working_format(dict([next(iter(inputs.items()))]))
    if format != FLOAT32:
        narrow = partial(rounded_to, format)
        variants = {f"a cast to {format} before gamma": replace(norm, after_add=narrow, after_multiply=narrow)}
        if "x2" in inputs:
            variants["an add, then a norm"] = replace(norm, after_add=narrow)
        for name, variant in variants.items():
            yield Route(name, run=partial(kernel.rounded, variant, inputs))
    yield from other_orders(f"{plan.operator}_sums", plan)


def norm_mistakes(
    norm: Norm, kernel: RowKernel, inputs: Mapping[str, np.ndarray], plan: Plan, arguments: Arguments
) -> Iterator[Mistake]:
    for eps in _USUAL_EPSILONS:
        if eps != norm.eps:
            yield Mistake("wrong_epsilon", f"eps was {eps:g} instead of {norm.eps:g}", {"eps": eps})
    for cause, explanation, changes in _faults(norm, kernel.rows.length, inputs):
        yield Mistake(cause, explanation, run=partial(kernel.rounded, replace(norm, **changes), inputs))


def _faults(norm: Norm, length: int, inputs: Mapping[str, np.ndarray]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    yield "wrong_epsilon", "eps was added outside the root", {"rstd": lambda v, eps: 1 / (np.sqrt(v) + eps)}
    words = "not subtracted, as in RmsNorm" if norm.centred else "subtracted, as in LayerNorm"
    yield "wrong_formula", f"The mean was {words}", {"centred": not norm.centred}
    if "gamma" in inputs:
        yield "wrong_formula", "The weight was 1 + gamma, as in Gemma", {"gamma_offset": 1}
    yield (
        "missing_step",
        "The squares were never summed, so that only eps was left",
        {"average": partial(_sum_over, 1, kept=0)},
    )
    if "x2" in inputs:
        yield "missing_step", "The sum was not written back", {"writes_sum": False}
        yield "wrong_formula", "The statistics were those of x1, without x2", {"counts_x2": False}
    yield "wrong_formula", "rstd came from the Reciprocal instruction's 8-bit estimate", {"rstd": _estimated_rstd}
    yield "wrong_formula", "The variance was inverted without its root", {"rstd": lambda v, eps: 1 / (v + eps)}
    yield "wrong_divisor", f"The variance was divided by {length - 1}, not {length}", {"variance": _unbiased}
    for divisor in (1, *padded_lengths(length)):
        average = partial(_sum_over, divisor)
        yield "wrong_divisor", f"The sums were divided by {divisor}, not {length}", {"average": average}
    for kept in shortened_lengths(length):
        explanation = f"The statistics saw only the first {kept} of {length} values"
        for divisor in (length, kept):
            yield "dropped_k_range", explanation, {"average": partial(_sum_over, divisor, kept=kept)}
    for format in (FLOAT16, BFLOAT16):
        cause = "intermediate_overflow" if format == FLOAT16 else "output_precision"
        yield cause, f"The squares were rounded to {format}", {"variance": partial(_narrow_squares, format)}
        for order in ("tree", "lanes", "chain"):
            average = partial(_narrow_mean, format, order)
            yield "narrow_accumulator", f"The sums were kept in {format} (order {order})", {"average": average}
        yield "output_precision", f"rstd was rounded to {format}", {"rstd": partial(_narrow_rstd, format)}


def _sum_over(divisor: int, terms: np.ndarray, kept: int | None = None) -> np.ndarray:
    return terms[:, :kept].sum(1, keepdims=True) / divisor


def _unbiased(x: np.ndarray, mean: Any, average: Step) -> np.ndarray:
    return _sum_over(x.shape[1] - 1, (x - mean) ** 2)


def _narrow_squares(format: Format, x: np.ndarray, mean: Any, average: Step) -> np.ndarray:
    return average(rounded_to(format, (x - mean) ** 2))


def _narrow_mean(format: Format, order: str, terms: np.ndarray) -> np.ndarray:
    return widen(reduce_sum(cast(terms, format), keepdims=True, order=order)) / terms.shape[1]


def _narrow_rstd(format: Format, variance: np.ndarray, eps: float) -> np.ndarray:
    return rounded_to(format, 1 / np.sqrt(variance + eps))


def _estimated_rstd(variance: np.ndarray, eps: float) -> np.ndarray:
    return widen(reciprocal(np.sqrt(variance + eps)))
