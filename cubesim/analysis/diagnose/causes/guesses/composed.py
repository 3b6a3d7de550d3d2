"""Guesses about the steps of a composition, each under its source line."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, product
from typing import Any

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.chunked import computed
from cubesim.analysis.diagnose.causes.guesses.guess import Guess, Guesses, buffers_of
from cubesim.analysis.diagnose.causes.guesses.step_mistakes import cause_of_skipping, passed_on
from cubesim.errors import CubeSimError
from cubesim.formats.catalog import FLOAT32
from cubesim.formats.convert import cast
from cubesim.ops.compose.variants import Change, Step, rerun, steps
from cubesim.ops.invocation import Invocation

_MOST_CALLS, _MOST_LATER = 8, 3


def in_each_step(composition: Invocation, family: Guesses) -> Iterator[Guess]:
    """The same mistake in every call that a source line makes."""
    for step in _steps(composition):
        for guess in family(step.first):
            changes = dict.fromkeys(step.positions, partial(_mistaken, family, guess.explanation))
            changes[step.positions[0]] = partial(_result, guess)
            yield _at(composition, f"At {step.place}", guess, changes.copy)


def in_all_steps(composition: Invocation, family: Guesses) -> Iterator[Guess]:
    """The same mistake on several lines, as when their kernels share code."""
    seen: Counter[str] = Counter()
    for step in _steps(composition):
        for guess in family(step.first):
            seen[guess.explanation] += 1
            if seen[guess.explanation] == 2:
                assert composition.call.tape
                positions = range(len(composition.call.tape.entries))
                changes = dict.fromkeys(positions, partial(_mistaken, family, guess.explanation))
                yield _at(composition, "In every step that it can", replace(guess, second_choice=True), changes.copy)


def _mistaken(family: Guesses, explanation: str, call: Invocation) -> Any:
    same = next((each for each in family(call) if each.explanation == explanation), None)
    return _result(same, call) if same else call.run()


def _result(guess: Guess, call: Invocation) -> Any:
    right = call.run()
    with suppress(CubeSimError):
        return _like(right, guess.result(call))
    return right


def loop_mistakes(composition: Invocation) -> Iterator[Guess]:
    """One call of those that a loop makes gave nothing, or what the call before gave."""

    def zeros(call: Invocation) -> Any:
        right = call.run()
        return np.zeros_like(right) if isinstance(right, np.ndarray) else right

    def repeating(earlier: int, later: int) -> dict[int, Change]:
        results = []

        def kept(call: Invocation) -> Any:
            results.append(call.run())
            return results[0]

        return {earlier: kept, later: lambda call: _like(call.run(), results[0])}

    for step in (each for each in _steps(composition) if len(each.positions) > 1):
        calls, place = len(step.positions), f"At {step.place}"
        for number in dict.fromkeys([calls - 1, *range(min(calls, _MOST_CALLS))]):
            words, position = f"Call {number + 1} of {calls} gave", step.positions[number]
            dropped = Guess(Cause.DROPPED_K_RANGE, f"{words} zeros, as if its block were left out", freedom=4)
            yield _at(composition, place, dropped, {position: zeros}.copy)
            if number:
                stale = Guess(Cause.STALE_BUFFER, f"{words} the result of the call before", freedom=4)
                yield _at(composition, place, stale, partial(repeating, step.positions[number - 1], position))


def late_steps(composition: Invocation) -> Iterator[Guess]:
    """A bias, or a whole step, came after a later step."""
    for step in (each for each in _steps(composition) if len(each.positions) == 1):
        assert composition.call.tape
        (position,), shape = step.positions, step.first.plan.shape
        entries = islice(enumerate(composition.call.tape.entries), position + 1, None)
        later = [(at, each.plan) for at, each in entries if each.plan and each.plan.shape == shape]
        for cause, words, without, afterwards in _deferrals(step.first):
            for (at, plan), unrounded in product(later[:_MOST_LATER], (False, True)):
                if unrounded and plan.format.bits != 16:
                    continue
                changes: dict[int, Change] = {position: without, at: partial(_followed_by, afterwards, unrounded)}
                guess = Guess(
                    cause,
                    f"{words} came after the later {plan.operator}, not before it",
                    freedom=4,
                    second_choice=cause is Cause.MISSING_STEP,
                )
                yield _at(composition, f"At {step.place}", guess, changes.copy)


def _deferrals(call: Invocation) -> Iterator[tuple[Cause, str, Change, Callable[[np.ndarray], np.ndarray]]]:
    """What can be put off: words for it, the call without it, and how it is done to a later result."""
    roles = call.call.roles
    for bias in (each for each in buffers_of(call) if each.name in roles.addends and roles.factors):
        values = bias.array.reshape(-1, *[1] * roles.image_rank) if bias.array.ndim == 1 else bias.array
        without = partial(lambda bias, call: call.changed(**bias.with_elements(np.zeros_like)).run(), bias)
        yield Cause.LATE_BIAS, f"The addend {bias.name}", without, partial(lambda y, x: computed(np.add, x, y), values)
    for kept in passed_on(call):
        cause = {Cause.MISSING_BIAS: Cause.LATE_BIAS, Cause.MISSING_SCALE: Cause.MISPLACED_SCALE}.get(
            cause_of_skipping(call, kept), Cause.MISSING_STEP
        )
        without = partial(lambda kept, call: _like(call.run(), kept.array), kept)
        afterwards = partial(lambda kept, x: call.changed(**{kept.name: cast(x, kept.array.dtype)}).run(), kept)
        yield cause, "This step", without, afterwards


def _followed_by(afterwards: Callable[[np.ndarray], np.ndarray], unrounded: bool, call: Invocation) -> Any:
    """With `unrounded`, the call's cast to 16 bits comes last, as in a fused kernel."""
    if not isinstance(right := call.run(), np.ndarray):
        return right
    before = call.changed(out_dtype=FLOAT32).run() if unrounded and call.takes("out_dtype") else right
    return _like(right, afterwards(before))


def _steps(composition: Invocation) -> Iterator[Step]:
    return steps(composition.call.tape) if composition.call.tape else iter(())


def at_place(place: str, explanation: str) -> str:
    return f"{place}: {explanation[0].lower()}{explanation[1:]}"


def _at(composition: Invocation, place: str, guess: Guess, changes: Callable[[], Mapping[int, Change]]) -> Guess:
    """`changes()` says, anew for each run, what the calls at some positions give."""
    tape, explanation = composition.call.tape, at_place(place, guess.explanation)
    assert tape
    return replace(guess, explanation=explanation, run=lambda: composition.pick(rerun(tape, changes())), baseline=None)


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
