"""A mistake that can be tried by running the call again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import Mismatch, Patch
from cubesim.analysis.diagnose.subcalls import Subcall
from cubesim.analysis.diagnose.subject import values_at
from cubesim.formats.arrays import format_of
from cubesim.formats.convert import cast, widen
from cubesim.formats.mx import MXArray
from cubesim.hardware.sparsity import SparseWeights
from cubesim.ops.invocation import Invocation
from cubesim.ops.plan import Call
from cubesim.ops.products import Head, Product
from cubesim.ops.traits import Arguments

_SMALL_OUTPUT, _SMALL_WORK = 1 << 18, 1 << 24


@dataclass(frozen=True)
class Guess:
    """The result is what `run` gives, or else the call with `changes`.

    With a `baseline`, it is the right result plus `weight` times what `changes` give beyond that: this reaches
    operands that no dtype could hold, such as a bias taken twice.
    """

    cause: Cause
    explanation: str
    changes: Callable[[], Arguments] = dict
    run: Callable[[], Any] | None = None
    baseline: Callable[[], Arguments] | None = None
    weight: float = 1
    freedom: float = 0
    second_choice: bool = False
    stated: bool = False
    keeps_form: bool = True  # only values change, so the changed call's products tell all

    def result(self, invocation: Invocation) -> Any:
        if self.run:
            return self.run()
        changed = invocation.changed(**self.changes()).run()
        if self.baseline is None:
            return changed
        right, baseline = invocation.run(), invocation.changed(**self.baseline()).run()
        if not isinstance(right, np.ndarray):
            return right
        return cast(widen(right) + self.weight * (widen(changed) - widen(baseline)), right.dtype)

    def hypothesis(self, mismatch: Mismatch, family: "Guesses | None" = None) -> Hypothesis:
        """Nothing is computed until it is tried. With its `family`, a `run` is that of its like in each subcall."""
        changed = _Variant(
            mismatch, self, self.changes, family if self.run and len(mismatch.subcalls.all) > 1 else None
        )
        baseline = self.baseline and _Variant(mismatch, self, self.baseline)

        def predict(patch: Patch) -> np.ndarray | None:
            values = changed.at(patch)
            if baseline is None or values is None:
                return values
            others = baseline.at(patch)
            return None if others is None else patch.unrounded + self.weight * (values - others)

        # The calls that it is made up of round their own results, and perhaps their operands.
        inexact = baseline and not mismatch.format.is_integer
        precision = 2.0 ** -min(mismatch.format.fraction_bits, 20) if inexact else 0
        final = not baseline and not self.keeps_form and not self.run
        by_experts = self.cause is Cause.WRONG_BATCH and any(
            each.label.kind == "expert" for each in mismatch.products[:1]
        )
        cause = Cause.WRONG_EXPERT if by_experts else self.cause
        return Hypothesis(
            cause,
            self.explanation,
            predict,
            freedom=self.freedom,
            final=final,
            precision=precision,
            second_choice=self.second_choice,
            stated=self.stated,
        )


Guesses: TypeAlias = Callable[[Invocation], Iterator[Guess]]


def hypotheses_of(mismatch: Mismatch, family: Guesses) -> Iterator[Hypothesis]:
    """A composition's guesses come from running its steps, so they are made on one subcall."""
    whole, first = mismatch.subcalls.invocation, mismatch.subcalls.all[0].invocation
    return (each.hypothesis(mismatch, family) for each in family(whole if whole.call.tape is None else first))


class _Variant:
    """A changed call, computed patch by patch from its products, by the subcalls in use, or else whole."""

    def __init__(
        self, mismatch: Mismatch, guess: Guess, changes: Callable[[], Arguments], family: Guesses | None = None
    ) -> None:
        self.mismatch, self.guess, self.changes, self.family = mismatch, guess, changes, family
        self.by_products = self.unrounded = False
        if guess.keeps_form and not guess.run and (invocation := mismatch.invocation):
            size = mismatch.expected.size
            self.unrounded = size <= _SMALL_OUTPUT and size * invocation.plan.depth <= _SMALL_WORK
            self.by_products = not self.unrounded and bool(mismatch.products) and invocation.call.tape is None

    def at(self, patch: Patch) -> np.ndarray | None:
        held = self.mismatch.held
        if self not in held:
            if any(each.guess is not self.guess for each in held):
                held.clear()
            by_subcalls = self.family and self.mismatch.subcalls.on_demand(self._of_subcall)
            held[self] = by_subcalls or (self._call() if self.by_products else self._whole())
        if self.family:
            return self.mismatch.subcalls.gather(lambda number, own: values_at(held[self](number), own), patch.points)
        if not self.by_products:
            return None if held[self] is None else values_at(held[self], patch.points)
        if patch.matrix.form is None or not (form := product_at(held[self], patch.matrix.number)):
            return None
        return patch.unrounded + replace(patch, matrix=replace(patch.matrix, form=form)).total - patch.total

    def _of_subcall(self, subcall: Subcall) -> np.ndarray:
        """The simulated output, where there is no such guess."""
        assert self.family
        simulated = subcall.of(self.mismatch.expected)
        same = (each for each in self.family(subcall.invocation) if each.explanation == self.guess.explanation)
        result = next((each.result(subcall.invocation) for each in same), simulated)
        return np.atleast_1d(result) if np.size(result) == simulated.size else simulated

    def _call(self) -> Call:
        assert self.mismatch.invocation
        return self.mismatch.invocation.changed(**self.changes()).call

    def _whole(self) -> np.ndarray | None:
        if self.guess.run:
            result = self.guess.run()
        else:
            call = self._call()
            result = call.accumulators() if self.unrounded and call.accumulators else call.run()
        return np.atleast_1d(result) if np.size(result) == self.mismatch.expected.size else None


def product_at(call: Call, number: int) -> Product | Head | None:
    return next(islice(call.products(), number, None), None) if call.products else None


@dataclass(frozen=True)
class Buffer:
    """An argument's elements as they lie in memory."""

    name: str
    argument: Any

    @property
    def _field(self) -> str | None:
        return (
            "elements"
            if isinstance(self.argument, MXArray)
            else "values"
            if isinstance(self.argument, SparseWeights)
            else None
        )

    @property
    def array(self) -> np.ndarray:
        return getattr(self.argument, self._field) if self._field else self.argument

    @property
    def is_float(self) -> bool:
        return self.array.dtype != bool and not format_of(self.array, self.name).is_integer

    def with_elements(self, change: Callable[..., np.ndarray], *settings: Any) -> Arguments:
        elements = change(*settings, self.array)
        return {self.name: replace(self.argument, **{self._field: elements}) if self._field else elements}

    def guess(self, cause: Cause, explanation: str, change: Callable[..., np.ndarray], *settings: Any) -> Guess:
        """The argument was `change(*settings, its elements)`."""
        return Guess(cause, explanation, partial(self.with_elements, change, *settings))


def buffers_of(invocation: Invocation) -> list[Buffer]:
    kinds = np.ndarray | MXArray | SparseWeights
    return [Buffer(name, x) for name, x in invocation.arguments.items() if isinstance(x, kinds) and 0 not in x.shape]


def with_all(buffers: tuple[Buffer, ...], change: Callable[..., np.ndarray], *settings: Any) -> Arguments:
    return {name: x for buffer in buffers for name, x in buffer.with_elements(change, *settings).items()}


def operands(invocation: Invocation) -> Iterator[Buffer]:
    """The arrays that hold data, as opposed to indices, and are more than a vector of scales or addends."""
    roles = invocation.call.roles
    for buffer in buffers_of(invocation):
        x = buffer.array
        is_index = x.dtype.kind in "iu" and x.itemsize > 2 and buffer.name not in roles.summands
        is_vector = buffer.name in (*roles.scales, *roles.addends) and max(x.shape, default=1) == x.size
        if x.size > 1 and not is_index and not is_vector:
            yield buffer


def misreading(invocation: Invocation, buffer: Buffer, cause: Cause) -> Callable[..., Guess]:
    """`buffer.guess` with this cause, except that a scale, a bias or a mask that is misread has one of its own."""
    roles = invocation.call.roles
    if buffer.name in roles.scales:
        cause = Cause.MISPLACED_SCALE
    elif buffer.name in roles.addends and roles.factors:
        cause = Cause.MISPLACED_BIAS
    elif buffer.array.dtype == bool:
        cause = Cause.WRONG_MASK
    return partial(buffer.guess, cause)
