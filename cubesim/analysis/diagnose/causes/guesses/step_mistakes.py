"""What may go wrong in one step of a composition, where the later steps hide it from the solvers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.addressing import taken, zeroed
from cubesim.analysis.diagnose.causes.guesses.chunked import computed
from cubesim.analysis.diagnose.causes.guesses.guess import Buffer, Guess, buffers_of, with_all
from cubesim.analysis.diagnose.causes.mismatch import TILE_SIZES, spread
from cubesim.analysis.diagnose.causes.solvers.values import ACTIVATIONS
from cubesim.analysis.diagnose.subject import values_at
from cubesim.formats.arrays import format_of
from cubesim.formats.blocks import blocks
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Rounding
from cubesim.formats.convert import cast
from cubesim.formats.rounding import Conversion
from cubesim.ops.invocation import Invocation
from cubesim.report.display import counted

_USUAL_LIMITS = (1, 3, 4, 5, 6, 7, 8, 10, 20)
_WITNESSES, _MOST_BLOCKS = 64, 16


def results(invocation: Invocation) -> Iterator[Guess]:
    call, format = invocation.call, invocation.plan.format
    if call.roles.outputs or format.bits < 8:
        return

    def truncated() -> np.ndarray:
        if call.accumulators_as:
            return call.accumulators_as(Conversion(format, Rounding.TRUNCATE))
        if call.accumulators or not invocation.takes("out_dtype"):
            return cast((call.accumulators or call.reference)(), format, rounding="truncate")
        return cast(invocation.changed(out_dtype=FLOAT32).run(), format, rounding="truncate")

    for kept in passed_on(invocation):
        explanation = f"This step was left out, and passed {kept.name} on"
        yield Guess(cause_of_skipping(invocation, kept), explanation, run=partial(np.asarray, kept.array))
    yield Guess(Cause.TRUNCATED_OUTPUT, f"The cast to {format} truncated toward zero", run=truncated)
    for narrow in (narrow for narrow in (FLOAT16, BFLOAT16) if narrow != format and format.bits >= 16):
        run = partial(lambda narrow: cast(call.run(), narrow), narrow)
        yield Guess(Cause.OUTPUT_PRECISION, f"The result passed through {narrow}", run=run)


def passed_on(invocation: Invocation) -> Iterator[Buffer]:
    """The operands that could stand for the result, if the step were left out. A cast cannot be."""
    plan, arrays = invocation.plan, [each for each in buffers_of(invocation) if isinstance(each.argument, np.ndarray)]
    for kept in (each for each in arrays if each.array.shape == plan.shape and not invocation.call.roles.outputs):
        if len(arrays) > 1 or format_of(kept.array, kept.name) == plan.format or invocation.call.roles.approximate:
            yield kept


def cause_of_skipping(invocation: Invocation, kept: Buffer) -> Cause:
    """By what the step does to the operand that it keeps: it may multiply it by another, or add one."""
    others = [x for name, x in invocation.arguments.items() if name != kept.name and isinstance(x, np.ndarray | float)]
    if len(others) != 1 or invocation.plan.depth > 1 or not kept.is_float:
        return Cause.MISSING_STEP
    points, other = spread(kept.array.size, _WITNESSES), np.asarray(others[0])
    x, y, result = (
        values_at(np.atleast_1d(np.broadcast_to(each, kept.array.shape)), points)
        for each in (kept.array, other, invocation.run())
    )
    if np.allclose(result, x * y, 1 / 64):
        decays = other.ndim and other.shape[-1] == 1 < other.size and y.max() == 1
        return Cause.MISSING_RESCALE if decays else Cause.MISSING_SCALE
    is_bias = other.size < kept.array.size and np.allclose(result, x + y, 1 / 64)
    return Cause.MISSING_BIAS if is_bias else Cause.MISSING_STEP


def functions(invocation: Invocation) -> Iterator[Guess]:
    """A step took another activation, or one more, or a clamp, or ran twice."""
    call, plan = invocation.call, invocation.plan
    if call.roles.outputs or not plan.shape or plan.format.bits < 16 or plan.format.is_integer:
        return
    arrays = [each for each in buffers_of(invocation) if isinstance(each.argument, np.ndarray) and each.is_float]
    is_activation = len(arrays) == 1 and arrays[0].array.shape == plan.shape and plan.depth <= 1
    for words, function in ACTIVATIONS.items():
        if is_activation:
            run = partial(computed, function, arrays[0].array, dtype=plan.format.dtype)
            yield Guess(Cause.WRONG_FORMULA, f"This step computed {words}", run=run)
        if is_activation or call.roles.factors:
            run = partial(lambda function: computed(function, call.run()), function)
            yield Guess(Cause.FUSED_ACTIVATION, f"The result went through {words}", run=run, second_choice=True)
    for limit in _USUAL_LIMITS if len(arrays) == 1 and call.roles.approximate else ():
        explanation, clamp = (
            f"Operand {arrays[0].name} was clamped to +-{limit}",
            partial(np.clip, a_min=-limit, a_max=limit),
        )
        yield arrays[0].guess(Cause.SATURATED_OUTPUT, explanation, computed, clamp)
    for kept in passed_on(invocation) if not call.roles.approximate and not call.roles.factors else ():
        scales = cause_of_skipping(invocation, kept) is Cause.MISSING_SCALE or plan.depth > 1
        run = partial(lambda kept: invocation.changed(**{kept.name: cast(call.run(), kept.array.dtype)}).run(), kept)
        cause = Cause.WRONG_SCALE if scales else Cause.DOUBLED_BIAS
        yield Guess(cause, f"This step was applied to {kept.name} twice", run=run, second_choice=True)


def joined_axes(invocation: Invocation) -> Iterator[Guess]:
    """A statistic of each row, such as a head's, was taken over the axis before it too."""
    shape, arrays = invocation.plan.shape, buffers_of(invocation)
    by_rows = invocation.call.roles.approximate and (invocation.takes("axes") or invocation.takes("axis"))
    if not by_rows or len(shape) < 3 or any(each.array.shape not in (shape, shape[-1:]) for each in arrays):
        return

    def joined(x: np.ndarray) -> np.ndarray:
        return np.tile(x, shape[-2]) if x.ndim == 1 else x.reshape(*shape[:-2], -1)

    explanation = "This step ran over the last two axes together, not the last alone"
    yield Guess(Cause.WRONG_ATTRIBUTE, explanation, partial(with_all, tuple(arrays), joined), keeps_form=False)


def buffers(invocation: Invocation) -> Iterator[Guess]:
    """The buffer between two steps was read too early, or never cleared."""
    call, shape = invocation.call, invocation.plan.shape
    if call.roles.outputs or not shape or invocation.plan.format.bits < 16:
        return

    def earlier(size: int, axis: int, added: bool) -> np.ndarray:
        right = call.run()
        before = taken(axis, np.arange(-size, shape[axis] - size) % shape[axis], right)
        return computed(np.add, right, before) if added else before

    zeros = partial(np.zeros, shape, invocation.plan.format.dtype)
    yield Guess(Cause.UNWRITTEN_OUTPUT, "The result was never written, and read as zeros", run=zeros)
    for axis in range(-min(len(shape), 2), 0):
        for size in (size for size in (1, 8, *TILE_SIZES) if size < shape[axis]):
            words, run = f"{counted(size, ('row', 'column')[axis])} back", partial(earlier, size, axis)
            explanation = f"The result's buffer still held that of {words}"
            yield Guess(Cause.STALE_BUFFER, explanation, run=partial(run, False), freedom=4, second_choice=True)
            if call.roles.factors and size in TILE_SIZES:
                explanation = f"The result of {words} was still in the accumulator"
                yield Guess(Cause.UNCLEARED_ACCUMULATOR, explanation, run=partial(run, True), freedom=4)


def k_blocks(invocation: Invocation) -> Iterator[Guess]:
    """Each block of a matrix product is left out, or replaced by one nearby."""
    roles, k = invocation.call.roles, invocation.plan.depth
    factors = [each for each in buffers_of(invocation) if each.name in roles.factors and each.array.ndim > 1]
    if len(factors) != 2 or roles.image_rank or factors[0].array.shape[-1] != k:
        return
    along_k = [(factors[0], -1), *((factors[1], axis) for axis in (-2, -1) if factors[1].array.shape[axis] == k)]
    for size in (size for size in TILE_SIZES if 1 < k / size <= _MOST_BLOCKS):
        for block in blocks(k, size):
            words = f"k = {block.start}:{block.stop}"
            guess = factors[0].guess(
                Cause.DROPPED_K_RANGE, f"The products of {words} are missing", zeroed, (..., block)
            )
            yield replace(guess, freedom=8)
            for start in (start for shift in (-1, -2, 1, 2) if 0 <= (start := block.start + shift * size) < k):
                used = np.arange(k)
                used[block] += start - block.start
                for factor, axis in along_k:
                    explanation = f"The block from k = {start} of {factor.name} was multiplied in place of {words}"
                    yield replace(factor.guess(Cause.STALE_BUFFER, explanation, taken, axis, used), freedom=8)


def k_tails(invocation: Invocation) -> Iterator[Guess]:
    """In words that hold for any K."""
    roles = invocation.call.roles
    for left in (each for each in buffers_of(invocation) if each.name in roles.factors[:1] and not roles.image_rank):
        k = left.array.shape[-1]
        for size in (size for size in TILE_SIZES if size < k):
            for start, words in ((k // size, "K's last, short block"), ((k - 1) // size, "K's last block")):
                explanation = f"The products of {words} are missing, with blocks of {size}"
                yield left.guess(Cause.DROPPED_K_RANGE, explanation, zeroed, np.s_[..., start * size :])
