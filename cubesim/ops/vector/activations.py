"""Activations and other short programs, in which every step rounds to float32 whatever the operands' type."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from cubesim.engine.vector_math import GELU_CUBIC, VectorUnit
from cubesim.errors import invalid
from cubesim.formats.arrays import as_array
from cubesim.formats.catalog import BFLOAT16, FLOAT16
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.traits import Arguments, Mistake, Roles, Route
from cubesim.ops.vector.call import as_number, rounded_to
from cubesim.ops.vector.elementwise import Formula, other_multiply_add, rounded_once
from cubesim.ops.vector.expressions import step
from cubesim.ops.vector.instructions import divide, reciprocal, sqrt

_FAST_GELU_SLOPE = 1.702


def sigmoid_in_float64(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def silu_in_float64(x: np.ndarray) -> np.ndarray:
    return x * sigmoid_in_float64(x)


def gelu_in_float64(x: np.ndarray) -> np.ndarray:
    return x * sigmoid_in_float64(math.sqrt(8 / math.pi) * (x + GELU_CUBIC * x * x * x))


def _fast_gelu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid_in_float64(_FAST_GELU_SLOPE * x)


def _erf_gelu(x: np.ndarray) -> np.ndarray:
    return x / 2 * step(_erfc, -x / math.sqrt(2))


def _erf(x: np.ndarray) -> np.ndarray:
    return _each(math.erf, x)


def _erfc(x: np.ndarray) -> np.ndarray:
    return _each(math.erfc, x)


def _each(function: Callable[[float], float], x: np.ndarray) -> np.ndarray:
    return np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _rounded_once(formula: Callable[..., Any], plan: Plan, arguments: Arguments) -> np.ndarray:
    return rounded_once(plan.format, formula, as_array(arguments["x"], "x"))


def _library_routine(formula: Callable[..., Any], plan: Plan, arguments: Arguments) -> list[Route]:
    return [Route("a correctly rounded library routine", run=partial(_rounded_once, formula, plan, arguments))]


def _rsqrt_routes(plan: Plan, arguments: Arguments) -> Iterator[Route]:
    def run() -> Any:
        return divide(1, sqrt(arguments["x"], chip=plan.chip), chip=plan.chip, out_dtype=plan.format)

    yield from _library_routine(_RSQRT.reference, plan, arguments)
    yield Route("the root rounded to x's type", run=run)


def _short_erf(x: np.ndarray) -> np.ndarray:
    """Formula 7.1.26 of Abramowitz and Stegun in float32, as torch's CPU kernels take it."""
    x = x.astype(np.float32)
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return np.copysign(1 - series * np.exp(-x * x), x)


def _by_short_erf(formula: Callable[..., Any], plan: Plan, arguments: Arguments) -> list[Route]:
    return [Route("erf by a five-term polynomial", run=partial(_rounded_once, formula, plan, arguments))]


def _gelu_mistakes(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
    other, form = ("none", "erf") if arguments["approximate"] == "tanh" else ("tanh", "tanh")
    yield Mistake("wrong_formula", f"GELU was computed in its {form} form", {"approximate": other})
    run = partial(_rounded_once, _fast_gelu, plan, arguments)
    yield Mistake("wrong_formula", f"GELU was computed as x * sigmoid({_FAST_GELU_SLOPE} x), FastGelu", run=run)


def _narrow_steps(formula: Callable[..., Any], plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
    """`formula(r, x)` rounds each step with `r`."""
    for format in (FLOAT16, BFLOAT16):
        run = partial(_rounded_once, partial(formula, partial(rounded_to, format)), plan, arguments)
        yield Mistake("output_precision", f"Every step was rounded to {format}", run=run)


def _sigmoid_steps(r: Callable[..., Any], x: np.ndarray) -> np.ndarray:
    return r(1 / r(1 + r(np.exp(-r(x)))))


def _silu_steps(r: Callable[..., Any], x: np.ndarray) -> np.ndarray:
    return r(r(x) / r(1 + r(np.exp(-r(x)))))


def _tanh_steps(r: Callable[..., Any], x: np.ndarray) -> np.ndarray:
    power = r(np.exp(2 * r(x)))
    return r(r(power - 1) / r(power + 1))


def _rsqrt_mistakes(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
    def run() -> Any:
        return reciprocal(sqrt(arguments["x"], chip=plan.chip), chip=plan.chip, out_dtype=plan.format)

    yield Mistake("wrong_formula", "The root went through the Reciprocal instruction's 8-bit estimate", run=run)


def _assumed(subject: str, steps: str) -> Callable[[Chip], tuple[Claim, ...]]:
    return lambda chip: (Claim(subject, steps, Evidence.ASSUMED),)


def _program(
    name: str, operation: Any, reference: Callable[..., Any], *, steps: int, approximate: int, **more: Any
) -> Formula:
    more.setdefault("routes", partial(_library_routine, reference))
    roles = Roles(summands=more.pop("summands", ()), approximate=approximate)
    return Formula(name, operation, reference, roles=roles, float32_steps=steps, **more)


_RELU = Formula("relu", VectorUnit.relu, lambda x: np.maximum(x, 0) + 0)  # the sum makes -0 positive
_LEAKY_RELU = Formula(
    "leaky_relu",
    VectorUnit.leaky_relu,
    lambda x, slope: np.where(x < 0, x * slope, x),
    ("x", "negative_slope"),
    Roles(),  # a kernel may round the slope to x's type
    float32_steps=1,
)
_SIGMOID = _program(
    "sigmoid",
    VectorUnit.sigmoid,
    sigmoid_in_float64,
    steps=3,
    approximate=2,
    mistakes=partial(_narrow_steps, _sigmoid_steps),
)
_SILU = _program(
    "silu", VectorUnit.silu, silu_in_float64, steps=3, approximate=2, mistakes=partial(_narrow_steps, _silu_steps)
)
_TANH = _program("tanh", VectorUnit.tanh, np.tanh, steps=4, approximate=2, mistakes=partial(_narrow_steps, _tanh_steps))
_RSQRT = _program(
    "rsqrt",
    VectorUnit.rsqrt,
    lambda x: 1 / np.sqrt(x),
    steps=2,
    approximate=2,
    claims=_assumed("rsqrt", "sqrt, then a division"),
    routes=_rsqrt_routes,
    mistakes=_rsqrt_mistakes,
)
_EXP2 = _program("exp2", VectorUnit.exp2, np.exp2, steps=2, approximate=1, claims=_assumed("exp2", "exp(x * ln 2)"))
_LOG2 = _program("log2", VectorUnit.log2, np.log2, steps=2, approximate=1, claims=_assumed("log2", "ln(x) * log2(e)"))
_ERF = _program(
    "erf",
    VectorUnit.erf,
    partial(step, _erf),
    steps=1,
    approximate=4,
    claims=_assumed("erf", "rounded once"),
    routes=partial(_by_short_erf, _short_erf),
)
_GELU = {
    "tanh": _program(
        "gelu",
        VectorUnit.gelu,
        gelu_in_float64,
        steps=8,
        approximate=2,
        summands=("x",),
        multiply_add=True,
        routes=other_multiply_add,
        mistakes=_gelu_mistakes,
    ),
    "none": _program(
        "gelu",
        VectorUnit.gelu_erf,
        _erf_gelu,
        steps=4,
        approximate=4,
        summands=("x",),
        claims=_ERF.claims,
        routes=partial(_by_short_erf, lambda x: x / 2 * (_short_erf(x / math.sqrt(2)) + 1)),
        mistakes=_gelu_mistakes,
    ),
}


@Operator
def relu(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`max(x, 0)`. Every zero is +0, and NaN stays NaN."""
    return _RELU.call(chip, out_dtype, x)


@Operator
def leaky_relu(x: Any, negative_slope: float = 0.01, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`x * negative_slope` in float32 where x is negative, otherwise `x`."""
    return _LEAKY_RELU.call(chip, out_dtype, x, as_number(negative_slope, "negative_slope").item())


@Operator
def sigmoid(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`1 / (exp(-x) + 1)`, with every step rounded to float32."""
    return _SIGMOID.call(chip, out_dtype, x)


@Operator
def silu(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`x / (exp(-x) + 1)`, with every step rounded to float32."""
    return _SILU.call(chip, out_dtype, x)


@Operator
def gelu(x: Any, approximate: str = "tanh", *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """GELU, with every step rounded to float32.

    "tanh" is `x / (exp(c2 * mul_add(x, c1, x * x * x)) + 1)`, and "none" is `x / 2 * (erf(x / sqrt(2)) + 1)`.
    """
    if approximate not in tuple(_GELU):
        raise invalid(f"approximate must be 'tanh' or 'none' (the erf form), got {approximate!r}")
    return _GELU[approximate].call(chip, out_dtype, x)


@Operator
def tanh(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`(e - 1) / (e + 1)` with `e = exp(2x)` and x clamped to ±8.8, with every step rounded to float32."""
    return _TANH.call(chip, out_dtype, x)


@Operator
def rsqrt(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`1 / sqrt(x)`, with both steps rounded to float32."""
    return _RSQRT.call(chip, out_dtype, x)


@Operator
def exp2(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """2^x as `exp(x * ln 2)`, with both steps rounded to float32."""
    return _EXP2.call(chip, out_dtype, x)


@Operator
def log2(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """`ln(x) * log2(e)`, with both steps rounded to float32."""
    return _LOG2.call(chip, out_dtype, x)


@Operator
def erf(x: Any, *, chip: ChipLike = "910b", out_dtype: Any = None) -> Call:
    """The error function, rounded to float32."""
    return _ERF.call(chip, out_dtype, x)
