"""The guesses for a call, the likeliest first: its own mistakes, then those that any kernel can make."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses import (
    addressing,
    composed,
    layouts,
    nibbles,
    operand_values,
    scales,
    sparse,
    step_mistakes,
    tail_strips,
)
from cubesim.analysis.diagnose.causes.guesses.guess import Guess, Guesses, buffers_of, hypotheses_of
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import Mismatch
from cubesim.formats.catalog import FLOAT32
from cubesim.formats.convert import convert
from cubesim.ops.invocation import Invocation
from cubesim.ops.rivals import other_settings
from cubesim.ops.traits import Mistake

_FEW_ROWS = 4
_OF_VECTORS: tuple[Guesses, ...] = (scales.whole_vectors, scales.other_widths)
_OF_VALUES: tuple[Guesses, ...] = (
    nibbles.packings,
    operand_values.encodings,
    operand_values.precisions,
    scales.mx_scales,
    scales.stored_mx_scales,
    scales.misplaced_vectors,
    scales.misplaced_together,
    scales.unscaled_tiles,
    sparse.other_indices,
)
# These put other values in an operand's place, which is never a faint fault.
_OF_PLACES: tuple[Guesses, ...] = (
    layouts.operand_layouts,
    addressing.batches,
    addressing.missing_halos,
    operand_values.exchanges,
    addressing.ignored_strides,
    addressing.strides,
    addressing.broadcast_strides,
    addressing.offsets,
)
_OF_STEPS: tuple[Guesses, ...] = (
    addressing.short_sums,
    step_mistakes.k_blocks,
    step_mistakes.buffers,
    step_mistakes.functions,
    step_mistakes.joined_axes,
)
_ACROSS_STEPS: tuple[Guesses, ...] = (
    composed.late_steps,
    operand_values.exchanges,
    partial(composed.in_all_steps, family=step_mistakes.k_tails),
    partial(composed.in_all_steps, family=scales.whole_vectors),
)


def own_mistakes(mismatch: Mismatch) -> Iterator[Hypothesis]:
    """They say more than a solver that fits as well, so they are always tried."""
    of_steps = (_stated, step_mistakes.results, *_OF_VECTORS)
    yield from _hypotheses(mismatch, (_stated, *_OF_VECTORS, _settings), (*_in_each(of_steps), composed.loop_mistakes))
    yield from (each.hypothesis(mismatch) for each in layouts.output_layouts(mismatch))


def common_mistakes(mismatch: Mismatch, faint: bool) -> Iterator[Hypothesis]:
    common = _OF_VALUES if faint else _OF_VALUES + _OF_PLACES
    of_call = common if mismatch.products else (*common, addressing.short_sums)
    if mismatch.products and all(each.shape[0] <= _FEW_ROWS for each in mismatch.products) and not faint:
        of_call = (*of_call, step_mistakes.k_blocks)  # too few elements to solve for K blocks
    if not faint:
        of_call = (*of_call, partial(tail_strips.tail_strips, mismatch))
    return _hypotheses(mismatch, of_call, (*_ACROSS_STEPS, *_in_each((*_OF_STEPS, _settings, *common))))


def _in_each(families: tuple[Guesses, ...]) -> Iterator[Guesses]:
    return (partial(composed.in_each_step, family=each) for each in families)


def _hypotheses(
    mismatch: Mismatch, of_call: tuple[Guesses, ...], of_composition: tuple[Guesses, ...]
) -> Iterator[Hypothesis]:
    for family in of_call if mismatch.invocation.call.tape is None else of_composition:
        yield from hypotheses_of(mismatch, family)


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
