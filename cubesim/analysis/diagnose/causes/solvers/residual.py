"""Data that is not among the inputs took part. It cannot be reproduced, so the evidence is statistical."""

import math
from collections.abc import Iterator

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.guess import product_at
from cubesim.analysis.diagnose.causes.guesses.scales import is_scaled
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import Patch, finite, rms, spread
from cubesim.analysis.diagnose.causes.solvers.queries import Queries
from cubesim.ops.products import Head, Product
from cubesim.report.display import number, percent

FEWEST_VALUES = 64
UNRELATED = 0.2
_K_STEPS = (8, 16, 32, 64, 128, 256)
_RANK_LINES = 80
_GROSS = 8  # slacks


def foreign_padding(patch: Patch) -> Iterator[Hypothesis]:
    """Only the windows of a convolution that reach into its padding are wrong."""
    mismatch, matrix = patch.mismatch, patch.matrix
    if (
        not mismatch.roles.layouts
        or patch.product is None
        or not patch.product.k_axes
        or mismatch.invocation is None
        or not _only_added(patch)
    ):
        return
    name = mismatch.operand_name(0)
    ones = np.broadcast_to(
        np.ones((), mismatch.invocation.arguments[name].dtype), mismatch.invocation.arguments[name].shape
    )
    form = product_at(mismatch.invocation.changed(**{name: ones}).call, matrix.number)
    assert isinstance(form, Product)
    wrong = matrix.view(mismatch.wrong).any(1)
    if wrong.all():
        return
    reaches = [
        (form.left(rows[spread(len(rows), matrix.most_lines)]) == 0).any(1)
        for rows in map(np.flatnonzero, (wrong, ~wrong))
    ]
    if len(reaches[0]) >= 4 and reaches[0].all() and not reaches[1].all():
        support = "Only windows that reach into it are wrong, and they lack none of the right products."
        yield Hypothesis(Cause.WRONG_PADDING, f"The padding of {name} did not hold zeros", support=support)


def _only_added(patch: Patch) -> float:
    """By how many standard errors the right products are there; 0 if some are missing, or the errors are faint.

    Products that were replaced, and not added to, make the errors lean against the right values.
    """
    dense = patch.wrong.mean() > 0.75 and np.isfinite(patch.device).all() and patch.points.size >= 16
    if not dense or rms(patch.error) < _GROSS * rms(patch.slack):
        return 0
    error, sums = patch.error - patch.error.mean(), patch.total - patch.total.mean()
    lean, doubt = (error * sums).sum() / np.square(error).sum(), rms(sums) / rms(error) / math.sqrt(error.size)
    drowned = rms(error) > rms(sums) * math.sqrt(error.size) / 8  # then nothing shows whether they are there
    slope = (error * sums).sum() / np.square(sums).sum()
    return float(0.5 / doubt) if abs(lean) <= max(4 * doubt, 0.1) and slope > -0.5 and not drowned else 0


def foreign_terms(patch: Patch) -> Iterator[Hypothesis]:
    """The right values are all there, with something added that no input gives."""
    invocation, product = patch.mismatch.invocation, patch.product
    if invocation is None or product is None or not (sigmas := _only_added(patch)):
        return
    k, rank, added = product.k, error_rank(patch), "The right values are there, with"
    # A convolution pads its channels, for every tap.
    by_channels = bool(product.k_axes) and "filter" in patch.mismatch.roles.layouts
    length, times = (product.k_axes[0][1], product.k_axes[1][1]) if by_channels else (k, 1)
    paddings = sorted({-length % size * times for size in _K_STEPS[: 3 if by_channels else None]} - {0})
    if padding := next((each for each in paddings if rank == each or 4 <= rank < each <= 2 * rank), None):
        explanation = (
            f"{added} {rank} more products that no input gives, as when K = {k} is padded by {padding} with old data"
        )
        yield Hypothesis(Cause.K_PADDING, explanation, support=f"The sampled errors form a matrix of rank {rank}.")
        return
    if grows_with(patch.error, patch.total):
        return
    # With too few lines to show the rank, the errors' size says how many products they are worth.
    worth = np.square(patch.error).mean() / np.square(rms(patch.factors[0]) * rms(patch.factors[1]))
    lines = min(*patch.points.shape, _RANK_LINES)
    if not rank and (
        padding := next((each for each in paddings[:2] if lines <= each + 1 and each / 2 <= worth <= 2 * each), None)
    ):
        explanation = (
            f"{added} about {worth:.0f} products' worth added, as when K = {k} is padded by {padding} with old data"
        )
        support = "Their size fits that, but the wrong elements are too few to confirm it by their rank."
        yield Hypothesis(Cause.K_PADDING, explanation, support=support)
        return
    # Wrong scales, too, leave the right products in place on average.
    independent = patch.points.size >= FEWEST_VALUES and not is_scaled(invocation)
    even = np.median(abs(patch.error)) > rms(patch.error) / 8
    if sigmas > 4 and independent and even and rms(patch.error) > rms(patch.total) / 8:
        size = number(float(rms(patch.error)))
        explanation = f"{added} values of about {size} added that were not found among the inputs or the results"
        support = "A regression shows none of the right products missing."
        yield Hypothesis(Cause.UNCLEARED_ACCUMULATOR, explanation, support=support)


def rounding_noise(patch: Patch) -> Iterator[Hypothesis]:
    """An operator of several steps errs as if some of them were rounded to 16 bits, though no tried one gives it."""
    mismatch = patch.mismatch
    if mismatch.invocation is None or mismatch.roles.determined or mismatch.format.bits < 16:
        return
    plain = patch.product and (mismatch.roles.factors or mismatch.roles.summands)
    if plain and not is_scaled(mismatch.invocation):
        return  # a plain sum has no other steps
    sizes = np.maximum(abs(patch.unrounded), np.median(abs(patch.unrounded)))
    errors = ((patch.device - patch.unrounded) / sizes)[patch.wrong]
    if len(errors) < FEWEST_VALUES or not np.isfinite(errors).all() or patch.wrong.mean() < 0.1:
        return
    typical, largest = np.percentile(abs(errors), [50, 99])
    # Rounding errors differ from each element to the next, and none stands far out.
    erratic = rms(np.diff(errors)) > rms(errors) / 2 and largest < 16 * typical
    if erratic and 2.0**-14 < typical < 2.0**-7 + np.median(patch.spacing / sizes):
        explanation = f"The errors are those of steps that keep about {-math.log2(typical) - 1:.0f} bits"
        support = "They are erratic and bounded, as rounding errors are; which step it is was not found."
        yield Hypothesis(Cause.OUTPUT_PRECISION, explanation, support=support)


def empty_sums(patch: Patch) -> Iterator[Hypothesis]:
    if not patch.matrix.k:
        support = "There are no products that could have given its values."
        yield Hypothesis(Cause.UNWRITTEN_OUTPUT, "The result of an empty sum was never cleared", support=support)


def foreign_values(patch: Patch) -> Iterator[Hypothesis]:
    """Random bits are old memory: no arithmetic on the inputs spreads over every exponent."""
    format, sizes = patch.mismatch.format, abs(patch.device[patch.wrong])
    right = abs(patch.expected[patch.wrong])
    if len(sizes) < FEWEST_VALUES // 2 or patch.wrong.mean() < 0.75 or format.is_integer or format.bits < 16:
        return
    spreads = [np.subtract(*np.percentile(np.log2(np.clip(finite(x), 1e-300, None)), [80, 20])) for x in (sizes, right)]
    if spreads[0] > max(12, 3 * spreads[1]) and np.mean(finite(sizes) == 0) < UNRELATED:
        explanation = "The elements hold random bits, as if never written"
        yield Hypothesis(
            Cause.UNWRITTEN_OUTPUT,
            explanation,
            support=f"The sampled values span {spreads[0]:.0f} binary exponents, the right ones {spreads[1]:.0f}.",
        )


def foreign_keys(patch: Patch) -> Iterator[Hypothesis]:
    """Keys that no input holds joined the softmax: the right output shrinks by their share, and they add the rest."""
    if not isinstance(patch.matrix.form, Head) or patch.points.size < 4 * FEWEST_VALUES:
        return
    length = Queries(patch).length
    error, right = (x - x.mean() for x in (patch.error, finite(patch.unrounded)))
    share, doubt = -(error * right).mean() / np.square(right).mean(), rms(error) / rms(right) / math.sqrt(error.size)
    # Added keys make errors whose square is about their share; replaced ones make twice that, and a gain far less.
    added = 0.4 < np.square(rms(error) / rms(right)) / share < 1.5 and share > 4 * doubt
    paddings = {-length % size: size for size in _K_STEPS[::-1] if length % size}
    misfits = {padding: abs(share - padding / (length + padding)) for padding in paddings}
    if added and misfits and misfits[padding := min(misfits, key=misfits.__getitem__)] < 3 * doubt + share / 4:
        taken = percent(float(share))
        explanation = f"Other keys took {taken} of the weight, as when {length} are padded by {padding} with old data"
        support = "A regression on the right output shows keys added, and not replaced."
        yield Hypothesis(Cause.UNMASKED_TAIL, explanation, support=support)


def error_rank(patch: Patch) -> int:
    """Of the errors, beyond rounding; 0 unless it is clearly less than full."""
    if min(patch.points.shape) < 4 or rms(patch.error) < _GROSS * rms(patch.slack):
        return 0
    patch = patch.thinned(_RANK_LINES, _RANK_LINES)
    strengths = np.linalg.svd(patch.error, compute_uv=False)
    floor = rms(patch.slack) * sum(map(math.sqrt, patch.points.shape))
    rank = int(np.count_nonzero(strengths > floor))
    return rank if 0 < rank < len(strengths) - 1 and strengths[rank - 1] > 3 * strengths[rank] else 0


def grows_with(errors: np.ndarray, values: np.ndarray) -> bool:
    """Whether the third of the values that are largest have clearly larger errors than the smallest third."""
    small, _, large = np.array_split(abs(errors.reshape(-1))[np.argsort(abs(values), None)], 3)
    return bool(np.median(large) > 2 * np.median(small))
