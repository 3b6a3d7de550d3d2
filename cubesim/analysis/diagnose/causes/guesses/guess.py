"""A mistake that can be tried by running the call again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import Mismatch, Patch, Predict
from cubesim.analysis.diagnose.cutting import Subcall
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
        """Nothing is computed until it is tried. With a `family`, each subcall has its own guess of these words."""
        changed = _Variant(mismatch, self, self.changes, family)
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
    """A guess's own `run` is for the call that it was made on. A composition's guesses are too dear to make whole."""
    subcalls = mismatch.subcalls
    is_cut, is_composed = len(subcalls.all) > 1, subcalls.invocation.call.tape is not None
    for guess in family(subcalls.all[0].invocation if is_composed else subcalls.invocation):
        yield guess.hypothesis(mismatch, family if is_cut and (is_composed or guess.run) else None)


class _Variant:
    """A changed call, computed patch by patch from its products, by the subcalls in use, or else whole."""

    def __init__(
        self, mismatch: Mismatch, guess: Guess, changes: Callable[[], Arguments], family: Guesses | None = None
    ) -> None:
        self.mismatch, self.guess, self.changes, self.family = mismatch, guess, changes, family

    def at(self, patch: Patch) -> np.ndarray | None:
        held = self.mismatch.held
        if self not in held:
            if any(each.guess is not self.guess for each in held):
                held.clear()
            held[self] = self._predictor()
        return held[self](patch)

    def _predictor(self) -> Predict:
        subcalls, whole = self.mismatch.subcalls, self.mismatch.subcalls.invocation
        if self.family:
            return self._by_subcalls(self._own_guess)
        if self.guess.run:
            return self._from_whole(self.guess.run())
        changes, size = self.changes(), subcalls.simulated.size
        is_small = size <= _SMALL_OUTPUT and size * whole.plan.depth <= _SMALL_WORK
        if self.guess.keeps_form and not is_small and self.mismatch.products and whole.call.tape is None:
            return partial(_by_products, whole.changed(**changes).call)
        if subcalls.can_take(changes):
            return self._by_subcalls(lambda subcall: subcall.changed(changes).run())
        call = whole.changed(**changes).call
        return self._from_whole((call.accumulators or call.run)() if self.guess.keeps_form and is_small else call.run())

    def _from_whole(self, result: Any) -> Predict:
        if np.size(result) != self.mismatch.expected.size:
            return lambda _: None
        return lambda patch: values_at(np.atleast_1d(result), patch.points)

    def _by_subcalls(self, run: Callable[[Subcall], Any]) -> Predict:
        """A subcall for which there is no such result has the simulated one."""

        def result_of(subcall: Subcall) -> np.ndarray:
            result, simulated = run(subcall), subcall.of(self.mismatch.expected)
            return np.atleast_1d(result) if result is not None and np.size(result) == simulated.size else simulated

        subcalls, results = self.mismatch.subcalls, self.mismatch.subcalls.on_demand(result_of)
        return lambda patch: subcalls.gather(lambda number, points: values_at(results(number), points), patch.points)

    def _own_guess(self, subcall: Subcall) -> Any:
        assert self.family
        same = (each for each in self.family(subcall.invocation) if each.explanation == self.guess.explanation)
        return next((each.result(subcall.invocation) for each in same), None)


def _by_products(call: Call, patch: Patch) -> np.ndarray | None:
    if patch.matrix.form is None or not (form := product_at(call, patch.matrix.number)):
        return None
    return patch.unrounded + replace(patch, matrix=replace(patch.matrix, form=form)).total - patch.total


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
