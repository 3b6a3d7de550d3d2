"""The guesses for a call, the likeliest first: its own mistakes, then those that any kernel can make."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses import addressing, operand_values, scales, sparse
from cubesim.analysis.diagnose.causes.guesses.guess import Guess, buffers_of
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import Mismatch
from cubesim.errors import CubeSimError
from cubesim.formats.arrays import format_of
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Format
from cubesim.formats.convert import cast, convert, widen
from cubesim.ops.compose.variants import Step, steps
from cubesim.ops.invocation import Invocation
from cubesim.ops.rivals import other_settings
from cubesim.ops.traits import Mistake

Guesses = Callable[[Invocation], Iterator[Guess]]

_COMMON: tuple[Guesses, ...] = (
    operand_values.encodings,
    operand_values.precisions,
    scales.mx_scales,
    scales.misplaced_vectors,
    scales.misplaced_together,
    scales.unscaled_tiles,
    sparse.other_indices,
    addressing.layouts,
    addressing.batches,
    operand_values.exchanges,
    addressing.strides,
    addressing.offsets,
)


def own_mistakes(mismatch: Mismatch) -> Iterator[Hypothesis]:
    """They say more than a solver that fits as well, so they are always tried."""
    yield from _hypotheses(
        mismatch, (_stated, scales.whole_vectors, _settings), (_stated, _step_results, scales.whole_vectors)
    )
    yield from (each.hypothesis(mismatch) for each in addressing.output_layouts(mismatch))


def common_mistakes(mismatch: Mismatch) -> Iterator[Hypothesis]:
    return _hypotheses(mismatch, _COMMON, (addressing.short_sums, _settings, *_COMMON))


def _hypotheses(mismatch: Mismatch, of_call: tuple[Guesses, ...], of_step: tuple[Guesses, ...]) -> Iterator[Hypothesis]:
    if (invocation := mismatch.invocation) is None:
        return
    if (tape := invocation.call.tape) is not None:
        for family in of_step:
            for step in steps(tape):
                yield from (
                    _in_step(invocation, step, family, each).hypothesis(mismatch) for each in family(step.first)
                )
        return
    for family in of_call:
        yield from (each.hypothesis(mismatch) for each in family(invocation))
    if of_call is _COMMON and not mismatch.products:
        yield from (each.hypothesis(mismatch) for each in addressing.short_sums(invocation))


def _in_step(composition: Invocation, step: Step, family: Guesses, guess: Guess) -> Guess:
    """The same mistake in every call that a source line makes."""

    def result(call: Invocation) -> Any:
        right = call.run()
        if same := next((each for each in family(call) if each.explanation == guess.explanation), None):
            with suppress(CubeSimError):
                return _like(right, same.result(call))
        return right

    explanation = f"At {step.line}: {guess.explanation[0].lower()}{guess.explanation[1:]}"
    return replace(guess, explanation=explanation, run=lambda: composition.pick(step.rerun(result)), baseline=None)


def _like(right: Any, wrong: Any) -> Any:
    """A step's wrong result in the shapes and dtypes that the next steps expect."""
    if isinstance(right, tuple):
        parts = [_like(*pair) for pair in zip(right, wrong, strict=True)]
        return right._make(parts) if hasattr(right, "_make") else tuple(parts)
    if not isinstance(right, np.ndarray):
        return wrong
    return cast(wrong, right.dtype).reshape(right.shape) if np.size(wrong) == right.size else right


def _stated(invocation: Invocation) -> Iterator[Guess]:
    def guess(mistake: Mistake) -> Guess:
        run = partial(invocation.result_of, mistake) if mistake.run else None
        return Guess(
            Cause[mistake.cause.upper()],
            mistake.explanation,
            partial(dict, mistake.changes),
            run,
            stated=True,
            keeps_form=False,
        )

    return map(guess, invocation.call.mistakes(invocation.plan, invocation.with_defaults))


def _settings(invocation: Invocation) -> Iterator[Guess]:
    addends = [each for each in buffers_of(invocation) if each.name in invocation.call.roles.addends]
    for cause, words, changes in other_settings(invocation):
        # Two changes at once are less likely than any one that gives the same.
        chip = changes["chip"]
        guess = Guess(
            Cause[cause.upper()],
            f"The output was {words}",
            partial(dict, changes),
            keeps_form=False,
            second_choice=len(changes) > 1 and chip != invocation.plan.chip,
        )
        yield guess
        if "truncated" in words and addends and addends[0].array.dtype == np.float32:
            truncated = addends[0].with_elements(lambda step, x: convert(x, step, to=FLOAT32), chip.hf32("truncate"))
            explanation = f"{guess.explanation}, the bias too, as the vendor's convolution golden does"
            yield replace(guess, explanation=explanation, changes=partial(dict, {**changes, **truncated}))


def _step_results(invocation: Invocation) -> Iterator[Guess]:
    """What may happen to the result of one step of a composition."""
    call, format = invocation.call, invocation.plan.format
    if call.roles.outputs or format.bits < 8:
        return

    def through(narrow: Format) -> np.ndarray:
        return cast(call.run(), narrow)

    if same := next((each for each in buffers_of(invocation) if each.array.shape == call.plan.shape), None):
        is_cast = len(buffers_of(invocation)) == 1 and format_of(same.array, same.name) != format
        if not is_cast:
            yield Guess(Cause.MISSING_STEP, "This step was left out", run=lambda: same.array)
    yield Guess(
        Cause.TRUNCATED_OUTPUT,
        f"The cast to {format} truncated toward zero",
        run=lambda: cast((call.accumulators or call.reference)(), format, rounding="truncate"),
    )
    for narrow in (FLOAT16, BFLOAT16):
        if narrow != format and format.bits >= 16:
            yield Guess(Cause.OUTPUT_PRECISION, f"The result passed through {narrow}", run=partial(through, narrow))
    if call.roles.factors:
        yield Guess(
            Cause.FUSED_ACTIVATION, "The result went through a ReLU", run=lambda: np.maximum(widen(call.run()), 0)
        )
