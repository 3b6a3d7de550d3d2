"""The call under examination: its kind, its legal variants, and what is found of an output."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from cubesim.errors import CubeSimError
from cubesim.formats.arrays import bits_of, format_of
from cubesim.formats.catalog import FLOAT32, Format
from cubesim.formats.codec import decode
from cubesim.formats.convert import convert, widen
from cubesim.formats.rounding import Conversion
from cubesim.hardware.chip import FLOAT_KINDS, INTEGER_KINDS
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import U8, Value
from cubesim.ops.invocation import Invocation
from cubesim.ops.plan import Call
from cubesim.ops.rivals import Rival

SEVERITY = ("exact", "rounding", "unjudged", "bug")


class Outcome(NamedTuple):
    """A simulated `output`, which is its `accumulators` after the roundings `steps`. A scalar has one axis here."""

    output: np.ndarray
    accumulators: np.ndarray
    steps: tuple[Conversion, ...]

    @classmethod
    def of(cls, call: Call) -> "Outcome":
        """For a call that `is_float_product`."""
        assert call.accumulators is not None
        accumulators, steps, format = np.atleast_1d(call.accumulators()), call.plan.output_steps, call.plan.format
        if accumulators.dtype == format.dtype and not steps:
            return cls(accumulators, accumulators, steps)
        fits = steps and (steps[-1].format == format or format == FLOAT32)
        last = [] if fits else [Conversion(format)]
        return cls(convert(accumulators, *steps, *last, to=format), accumulators, steps)

    @classmethod
    def beside(cls, call: Call, output: np.ndarray) -> "Outcome":
        """With an output that is at hand. For a subcall, it may have been summed in another order."""
        assert call.accumulators is not None
        return cls(output, np.atleast_1d(call.accumulators()), call.plan.output_steps)

    def at(self, points: np.ndarray) -> "Outcome":
        return Outcome(elements_at(self.output, points), elements_at(self.accumulators, points), self.steps)


class Choice(NamedTuple):
    """A legal way to the result, other than the simulation's."""

    cause: str
    words: str
    output: np.ndarray
    if_followed: bool = False  # as for a `Route`


class Estimate(NamedTuple):
    """For flat indices: the values before the last rounding, and how far from them a correct device may lie."""

    unrounded: Callable[[np.ndarray], np.ndarray]
    noise: Callable[[np.ndarray], np.ndarray] = np.zeros_like


# From a call, or a subcall of it, and its simulated output.
Estimator: TypeAlias = Callable[[Invocation, np.ndarray], Estimate]


def without_noise(invocation: Invocation, _simulated: np.ndarray) -> Estimate:
    call = invocation.call
    return Estimate(partial(values_at, np.atleast_1d((call.accumulators or call.reference)())))


class Judgement(NamedTuple):
    verdict: Literal["rounding", "bug", "unjudged"]
    reason: str
    cause: str | None = None  # the legal choice that gives a passing output, if it came to light
    wrong: np.ndarray | None = None  # for a bug
    estimator: Estimator = without_noise
    # For an output that only a noisier route excuses: the bug that it is, if missing or extra keys reproduce it.
    doubt: "Judgement | None" = None

    @classmethod
    def of_choice(cls, cause: str, words: str) -> "Judgement":
        return cls("rounding", f"They are the bits of a legal choice: {words}.", cause)


def is_float_product(call: Call) -> bool:
    """Whether each output is a sum of float products in one accumulator, so that only their order is free."""
    multiplies = bool(call.roles.factors) and call.plan.kind in FLOAT_KINDS
    return multiplies and call.accumulators is not None and not (call.plan.format.is_integer or call.roles.determined)


def is_determined(call: Call) -> bool:
    """Whether any other bit than the simulation's is wrong. A quantiser at the end of float arithmetic has freedom."""
    format = call.plan.format
    sums_integers = bool(call.roles.factors) and call.plan.kind in INTEGER_KINDS
    return call.roles.determined or (format.is_integer and (format.bits >= 32 or sums_integers))


def other_routes(invocation: Invocation) -> Iterator[Choice]:
    for route in invocation.routes():
        if not route.convention:
            yield from choice("other_route", route.name, partial(invocation.result_of, route), route.if_followed)


def other_chips(invocation: Invocation, rivals: Iterator[Rival]) -> Iterator[Choice]:
    for rival in rivals:
        yield from choice(rival.cause, rival.name, invocation.on(rival.chip).run)


def choice(cause: str, words: str, run: Callable[[], np.ndarray], if_followed: bool = False) -> Iterator[Choice]:
    """Nothing, if the operator has no such variant for these operands."""
    with suppress(CubeSimError):
        yield Choice(cause, words, np.atleast_1d(run()), if_followed)


def differing(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Where two arrays of one dtype have other bits. Any NaN stands for any other."""
    mask = np.empty(first.shape, np.uint8)
    return elementwise(_differs, (format_of(first, "an output"),), [first, second], mask).view(bool)


def same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype) and not differing(first, second).any()


def elements_at(x: np.ndarray, points: np.ndarray) -> np.ndarray:
    """By flat indices."""
    bits = bits_of(x)
    return (bits.reshape(-1)[points] if x.flags.c_contiguous else bits[np.unravel_index(points, x.shape)]).view(x.dtype)


def values_at(x: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The same in float64."""
    return widen(elements_at(x, points))


def _differs(format: Format, first: Value, second: Value) -> Value:
    a, b = decode(first, format), decode(second, format)
    return ((first != second) & ((a == a) | (b == b))).to(U8)
