"""Guesses about the steps of a composition, each under its source line."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.addressing import taken
from cubesim.analysis.diagnose.causes.guesses.guess import Buffer, Guess, Guesses, buffers_of
from cubesim.analysis.diagnose.causes.mismatch import TILE_SIZES, spread
from cubesim.analysis.diagnose.causes.solvers.values import ACTIVATIONS
from cubesim.analysis.diagnose.subject import values_at
from cubesim.errors import CubeSimError
from cubesim.formats.arrays import format_of
from cubesim.formats.blocks import blocks
from cubesim.formats.catalog import BFLOAT16, FLOAT16
from cubesim.formats.convert import cast, widen
from cubesim.ops.compose.variants import Step, steps
from cubesim.ops.invocation import Invocation
from cubesim.ops.products import Product, dots
from cubesim.report.display import counted

_WITNESSES, _MOST_CALLS, _MOST_BLOCKS = 64, 8, 16


def in_each_step(composition: Invocation, family: Guesses) -> Iterator[Guess]:
    """The same mistake in every call that a source line makes."""

    def result(explanation: str, call: Invocation) -> Any:
        right = call.run()
        if same := next((each for each in family(call) if each.explanation == explanation), None):
            with suppress(CubeSimError):
                return _like(right, same.result(call))
        return right

    for step in _steps(composition):
        for guess in family(step.first):
            yield _at(composition, step, guess, partial(partial, result, guess.explanation))


def loop_mistakes(composition: Invocation | None) -> Iterator[Guess]:
    """One call of those that a loop makes gave nothing, or what the call before gave."""

    def spoiling(number: int, stale: bool) -> Callable[[Invocation], Any]:
        calls, before = count(), []

        def result(call: Invocation) -> Any:
            right, own = call.run(), next(calls)
            if own == number - 1:
                before.append(right)
            if own != number or not isinstance(right, np.ndarray):
                return right
            return _like(right, before[0]) if stale else np.zeros_like(right)

        return result

    for step in _steps(composition):
        assert composition and composition.call.tape
        calls = sum(
            (each.line, each.function) == (step.line, step.first.operator) for each in composition.call.tape.entries
        )
        for number in dict.fromkeys([calls - 1, *range(min(calls, _MOST_CALLS))] if calls > 1 else ()):
            words = f"Call {number + 1} of {calls} gave"
            dropped = Guess(Cause.DROPPED_K_RANGE, f"{words} zeros, as if its block were left out", freedom=4)
            yield _at(composition, step, dropped, partial(spoiling, number, False))
            if number:
                stale = Guess(Cause.STALE_BUFFER, f"{words} the result of the call before", freedom=4)
                yield _at(composition, step, stale, partial(spoiling, number, True))


def step_results(invocation: Invocation) -> Iterator[Guess]:
    """What may happen to the result of one step."""
    call, format = invocation.call, invocation.plan.format
    if call.roles.outputs or format.bits < 8:
        return

    def truncated() -> np.ndarray:
        return cast((call.accumulators or call.reference)(), format, rounding="truncate")

    arrays = [each for each in buffers_of(invocation) if isinstance(each.argument, np.ndarray)]
    for kept in (each for each in arrays if each.array.shape == call.plan.shape):
        if len(arrays) > 1 or format_of(kept.array, kept.name) == format:  # a cast cannot be left out
            explanation = f"This step was left out, and passed {kept.name} on"
            yield Guess(_cause_of_skipping(invocation, kept), explanation, run=partial(np.asarray, kept.array))
    yield Guess(Cause.TRUNCATED_OUTPUT, f"The cast to {format} truncated toward zero", run=truncated)
    for narrow in (narrow for narrow in (FLOAT16, BFLOAT16) if narrow != format and format.bits >= 16):
        run = partial(lambda narrow: cast(call.run(), narrow), narrow)
        yield Guess(Cause.OUTPUT_PRECISION, f"The result passed through {narrow}", run=run)
    if call.roles.factors:
        yield Guess(
            Cause.FUSED_ACTIVATION, "The result went through a ReLU", run=lambda: np.maximum(widen(call.run()), 0)
        )


def step_buffers(invocation: Invocation) -> Iterator[Guess]:
    """The buffer between two steps was read too early, or a step took another function or an addend twice."""
    call, shape = invocation.call, invocation.plan.shape
    if call.roles.outputs or not shape or invocation.plan.format.bits < 16:
        return
    yield Guess(
        Cause.UNWRITTEN_OUTPUT,
        "The result was never written, and read as zeros",
        run=lambda: np.zeros(shape, np.float32),
    )
    for axis in range(-min(len(shape), 2), 0):
        for size in (size for size in (1, *TILE_SIZES) if size < shape[axis]):
            explanation = f"The result's buffer still held that of {counted(size, ('row', 'column')[axis])} back"
            run = partial(
                lambda size, axis: taken(axis, np.arange(-size, shape[axis] - size) % shape[axis], call.run()),
                size,
                axis,
            )
            yield Guess(Cause.STALE_BUFFER, explanation, run=run, freedom=4, second_choice=True)
    arrays = [each for each in buffers_of(invocation) if isinstance(each.argument, np.ndarray) and each.is_float]
    if len(arrays) == 1 and arrays[0].array.shape == shape and call.roles.approximate:
        for words, function in ACTIVATIONS.items():
            run = partial(lambda function: function(widen(arrays[0].array)), function)
            yield Guess(Cause.WRONG_FORMULA, f"This step computed {words}", run=run)
    for each in arrays if len(arrays) == 2 and call.plan.depth <= 1 else ():
        twice = partial(each.with_elements, lambda x: cast(2 * widen(x), x.dtype))
        yield Guess(Cause.DOUBLED_BIAS, f"Operand {each.name} was taken twice", twice, second_choice=True)


def step_blocks(invocation: Invocation) -> Iterator[Guess]:
    """Faults of single K blocks and tiles. Each is tried, where later steps hide them from the solvers."""
    call, k = invocation.call, invocation.plan.depth
    if not call.products or len(call.roles.factors) != 2 or call.roles.outputs or len(call.plan.shape) < 2:
        return

    def with_blocks(lost: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        assert call.products
        sums = np.array(widen((call.accumulators or call.run)()), order="C")
        for product in (each for each in call.products() if isinstance(each, Product) and each.k == k):
            place = product.place(sums)
            a, b = product.left(np.arange(place.shape[0])), product.right(np.arange(place.shape[1]))
            place += dots(a[:, left], b[:, right]) - dots(a[:, lost], b[:, lost])
        return sums

    def with_tile_before(size: int, axis: int) -> np.ndarray:
        sums = widen((call.accumulators or call.run)())
        return sums + np.roll(sums, size, axis)

    for size in (size for size in TILE_SIZES if 1 < k / size <= _MOST_BLOCKS):
        for block in blocks(k, size):
            own, words = np.arange(block.start, block.stop), f"k = {block.start}:{block.stop}"
            yield Guess(
                Cause.DROPPED_K_RANGE,
                f"The products of {words} are missing",
                run=partial(with_blocks, own, own[:0], own[:0]),
                freedom=8,
            )
            for used in (own + shift * size for shift in (-1, -2, 1, 2)):
                for name, sides in zip(call.roles.factors, ((used, own), (own, used)), strict=True):
                    if 0 <= used[0] < k:
                        explanation = f"The block from k = {used[0]} of {name} was multiplied in place of {words}"
                        inside = used < k
                        run = partial(with_blocks, own, *(each[inside] for each in sides))
                        yield Guess(Cause.STALE_BUFFER, explanation, run=run, freedom=8)
    for axis, line in ((-1, "columns"), (-2, "rows")):
        for size in (size for size in TILE_SIZES if size < call.plan.shape[axis]):
            explanation = f"The result of {size} {line} back was still in the accumulator"
            yield Guess(Cause.UNCLEARED_ACCUMULATOR, explanation, run=partial(with_tile_before, size, axis), freedom=4)


def _cause_of_skipping(invocation: Invocation, kept: Buffer) -> Cause:
    """By what the step does to the operand that it keeps: it may multiply it by another, or add one."""
    others = [x for name, x in invocation.arguments.items() if name != kept.name and isinstance(x, np.ndarray | float)]
    if len(others) != 1 or invocation.plan.depth > 1 or not kept.is_float:
        return Cause.MISSING_STEP
    points, other = spread(kept.array.size, _WITNESSES), np.asarray(others[0])
    x, y, result = (
        values_at(np.atleast_1d(np.broadcast_to(each, kept.array.shape)), points)
        for each in (kept.array, other, invocation.reference())
    )
    if np.allclose(result, x * y):
        decays = other.ndim and other.shape[-1] == 1 < other.size and y.max() == 1
        return Cause.MISSING_RESCALE if decays else Cause.MISSING_SCALE
    return Cause.MISSING_BIAS if other.size < kept.array.size and np.allclose(result, x + y) else Cause.MISSING_STEP


def _steps(composition: Invocation | None) -> Iterator[Step]:
    return steps(composition.call.tape) if composition and composition.call.tape else iter(())


def _at(composition: Invocation, step: Step, guess: Guess, change: Callable[[], Callable[[Invocation], Any]]) -> Guess:
    """`change()` says, anew for each run, what the step's calls give."""
    explanation = f"At {step.line}: {guess.explanation[0].lower()}{guess.explanation[1:]}"
    return replace(guess, explanation=explanation, run=lambda: composition.pick(step.rerun(change())), baseline=None)


def _like(right: Any, wrong: Any) -> Any:
    """A step's wrong result in the shapes and dtypes that the next steps expect."""
    if isinstance(right, tuple):
        if not isinstance(wrong, tuple):
            return right
        parts = [_like(*pair) for pair in zip(right, wrong, strict=True)]
        return right._make(parts) if hasattr(right, "_make") else tuple(parts)
    if not isinstance(right, np.ndarray):
        return wrong if type(wrong) is type(right) else right
    return cast(wrong, right.dtype).reshape(right.shape) if np.size(wrong) == right.size else right
