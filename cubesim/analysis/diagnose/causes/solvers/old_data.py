"""Data that is not among the inputs was added to the right values, or lies in their place.

It cannot be reproduced, so the evidence is statistical.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import FRACTAL, Patch, finite, rms
from cubesim.analysis.diagnose.causes.solvers.borders import foreign_padding
from cubesim.analysis.diagnose.causes.solvers.correlations import (
    SIGMAS,
    centred,
    factor_sigmas,
    rank_correlation,
    slope,
    terms_behind,
)
from cubesim.analysis.diagnose.causes.solvers.residual import FEWEST_VALUES, UNRELATED, error_rank, grows_with
from cubesim.report.display import number

_K_STEPS = (8, 16, 32, 64, 128, 256)
_FEWEST_UNWRITTEN = 8
_LINES, _FEWEST_TERMS = 128, 6
_SOME = 0.7  # of K


def padding_nans(patch: Patch) -> Iterator[Hypothesis]:
    """A NaN in an operand spoils single rows or columns, or all of them. What is never written lies in blocks."""
    if patch.product is None or np.isfinite(patch.device[patch.wrong]).any():
        return
    if not _paddings(patch):
        return
    for each in foreign_padding(patch):
        yield replace(each, predict=_not_finite, final=True, stated=True)
        return
    wrong = patch.matrix.view(patch.mismatch.wrong)
    for lines in (wrong[:, patch.columns].all(1), wrong[patch.rows].all(0)):
        runs = np.diff(np.flatnonzero(np.diff(lines, prepend=False, append=False)))[::2]
        scattered = np.asarray(lines)[1:-1].any() and np.median(runs) < (4 if len(runs) == 1 else 8)
        if scattered or (patch.mismatch.wrong.all() and patch.matrix.k % FRACTAL):
            which = "Scattered lines are" if scattered else "Every element is"
            explanation = f"{which} NaN or Inf, as when old data pads a sum of {patch.matrix.k} terms"
            yield Hypothesis(Cause.K_PADDING, explanation, _not_finite, final=True, stated=True)
            return


def _not_finite(patch: Patch) -> np.ndarray:
    return np.where(np.isinf(patch.device), patch.device, np.nan)


def _is_confined(patch: Patch) -> bool:
    wrong = patch.matrix.view(patch.mismatch.wrong)
    return bool(wrong.any(0).mean() * wrong.any(1).mean() < 0.5)


def _paddings(patch: Patch) -> list[int]:
    """The numbers of products that whole K blocks would add. A convolution pads its channels, for every tap."""
    assert patch.product
    k, axes = patch.product.k, patch.product.k_axes
    paddings = {-k % size for size in _K_STEPS}
    if axes:
        (_, outer), (_, inner) = axes
        paddings |= {padding for size in _K_STEPS[:3] for padding in (-outer % size * inner, -inner % size * outer)}
    return sorted(paddings - {0})


def _is_dense(patch: Patch) -> bool:
    return bool(patch.wrong.mean() > 0.2 and np.isfinite(patch.device).all())


def added_data(patch: Patch) -> Iterator[Hypothesis]:
    """The right values are all there, with something added that no input gives."""
    patch = patch.thinned(_LINES, _LINES) if min(patch.points.shape) > 4 else patch
    if patch.points.size < FEWEST_VALUES // 2 or not _is_dense(patch):
        return
    error, right = centred(patch.error), centred(finite(patch.unrounded))
    if not right.any():
        return
    size, (share, doubt) = rms(error) / rms(right), slope(error + right, right)
    if np.median(abs(error)) < max(0.8 * np.median(patch.slack), rms(error) / 8) or size < 1 / 64:
        return
    # Terms that were replaced, and not added to, take half the errors' square out of the right values.
    lost = min(size**2 / 2, 1)
    if abs(share - 1) > 4 * doubt + lost / 8 or (lost > 0.25 and share < 1 - lost / 2) or doubt > 0.25:
        return
    if grows_with(error, patch.unrounded):
        return
    added = "The right values are there, with"
    if patch.product and (found := _padded(patch, error)):
        yield Hypothesis(Cause.K_PADDING, f"{added} {found[0]} with old data", support=found[1])
    elif _may_be_noise(patch) and not (patch.product and _is_confined(patch)):
        return
    elif any(foreign_operand(patch)) or (
        size < 0.5 and _through_factor(patch, error) and terms_behind(error)[1] > _SOME * patch.matrix.k
    ):
        return  # an operand had a foreign block, or was imprecise
    elif patch.mismatch.roles.factors or patch.product or (lost > 6 * doubt and share > 1 - lost / 4):
        explanation = f"{added} values of about {number(float(rms(patch.error)))} added"
        explanation += " that were not found among the inputs or the results"
        yield Hypothesis(Cause.UNCLEARED_ACCUMULATOR, explanation, support="A regression shows none of them missing.")


def _may_be_noise(patch: Patch) -> bool:
    """Where the right values are all of one size, errors of a few percent of each look like small added values."""
    return bool(rms(patch.error) < abs(finite(patch.unrounded).mean()) / 16)


def _padded(patch: Patch, error: np.ndarray) -> tuple[str, str] | None:
    """Words and support, if the errors are sums of no more products than the padding of K holds."""
    paddings, (fewest, most), k = _paddings(patch), terms_behind(error), patch.matrix.k
    rank = error_rank(patch)
    if padding := next((each for each in paddings if rank == each or 4 <= rank < each <= 2 * rank), None):
        words = f"{rank} more products that no input gives, as when K = {k} is padded by {padding}"
        return words, f"The sampled errors form a matrix of rank {rank}."
    if _is_confined(patch):
        return None  # padding is mostly in every tile, so it takes an exact rank
    # The rounding of the output hides the rank, and makes the products seem more.
    fewest *= (1 - min(np.square(rms(patch.slack) / rms(error)), 0.5)) ** 2
    padding = next((each for each in paddings if fewest / 1.5 <= each <= 2 * most), None)
    if padding and most < 2 * k and not _through_factor(patch, patch.error):
        words = f"about {padding} more products that no input gives, as when K = {k} is padded by {padding}"
        return words, "The correlations between the sampled errors' lines show their number."
    if (patch.product and patch.product.k_axes) or _may_be_noise(patch):
        return None
    # With too few lines to show that, the errors' size says how many products they are worth.
    worth = np.square(rms(error) / rms(patch.factors[0]) / rms(patch.factors[1]))
    if padding := next((each for each in paddings[:2] if fewest <= each / 2 <= worth <= 2 * each), None):
        words = f"about {worth:.0f} products' worth added, as when K = {k} is padded by {padding}"
        return words, "Their size fits that, but the wrong elements are too few to confirm it by their rank."
    return None


def _through_factor(patch: Patch, values: np.ndarray) -> list[int]:
    """The factors that these values are products with."""
    return [side for side in (0, 1) if patch.product and factor_sigmas(patch, values, side) > SIGMAS]


def foreign_operand(patch: Patch) -> Iterator[Hypothesis]:
    """The errors are products of one factor's values, for some of K, with other values than they should meet."""
    if patch.product is None or not patch.mismatch.roles.factors or not _is_dense(patch):
        return
    error, right = centred(patch.error), centred(finite(patch.unrounded))
    size, (share, doubt) = rms(error) / rms(right), slope(error + right, right)
    if size < 1 / 8 or rms(error) < 2 * rms(patch.slack) or (size < 1 and share > 1 - 2 * doubt):
        return  # they are faint, or nothing was replaced
    if share + 2 * doubt < 1 - _SOME:
        return  # everything was
    sigmas, (fewest, most) = [factor_sigmas(patch, error, side) for side in (0, 1)], terms_behind(error)
    if _FEWEST_TERMS < most < _SOME * patch.matrix.k and (max(sigmas) > SIGMAS or _is_confined(patch)):
        count = f"About {2 / (1 / fewest + 1 / most):.0f} of the {patch.matrix.k} products"
        support = "The correlations between the sampled errors' lines show their number."
        whose = patch.mismatch.operand_name(int(np.argmin(sigmas))) if max(sigmas) > SIGMAS else "an operand"
        explanation = f"{count} took other data in place of {whose}, which was not found among the inputs"
        yield Hypothesis(Cause.STALE_BUFFER, explanation, support=support)


def replaced_data(patch: Patch) -> Iterator[Hypothesis]:
    """The device's values have nothing of the right ones."""
    mismatch, wrong = patch.mismatch, patch.wrong
    if not patch.matrix.k or _never_reached(patch):
        support = "There are no terms that could have given its values."
        yield Hypothesis(Cause.UNWRITTEN_OUTPUT, "The result of an empty sum was never cleared", support=support)
        return
    if _is_last_bytes(patch):
        explanation = "The output's last few elements hold other values, as if a store in whole blocks left them out"
        yield Hypothesis(Cause.UNWRITTEN_OUTPUT, explanation, support="No others are wrong.")
        return
    if np.count_nonzero(wrong) < _FEWEST_UNWRITTEN or wrong.mean() < 0.75:
        return
    if spans := _random_bits(patch):
        yield Hypothesis(Cause.UNWRITTEN_OUTPUT, "The elements hold random bits, as if never written", support=spans)
        return
    if not _is_dense(patch):
        return
    device, right = patch.device[wrong], finite(patch.unrounded[wrong])
    # The addend may have come after the buffer that held them.
    likeness = min(abs(rank_correlation(device - x, right - x)) for x in (0, patch.addend[wrong]))
    size, count = rms(device) / rms(right), len(device)
    if likeness > max(0.05, min(3.5 / math.sqrt(count), 0.7)) or rms(device - right) < np.std(right) / 2:
        return
    if len(np.unique(device)) < min(count // 2, FEWEST_VALUES):
        return
    share = np.count_nonzero(mismatch.wrong) / mismatch.wrong.size
    tested = patch.product and min(patch.points.shape) >= FRACTAL
    words = f"The elements hold values of about {number(float(rms(device)))} that are unrelated to the right ones"
    if len(sides := _through_factor(patch, patch.device - patch.addend)) == 1 and share < 0.5:
        kept, other = (mismatch.operand_name(side) for side in (sides[0], 1 - sides[0]))
        support = f"The sampled values correlate with one another as the lines of {kept} do."
        yield Hypothesis(
            Cause.STALE_BUFFER, f"{words}: products of {kept} with other data than {other}", support=support
        )
    # A kernel that misreads its operands gives values of the usual size, and mostly everywhere.
    elif not sides and share < (0.95 if tested or not 0.7 < size < 1.4 else 0.5):
        support = "They were not found among the right results" + (", nor follow a factor." if patch.product else ".")
        yield Hypothesis(
            Cause.UNWRITTEN_OUTPUT, f"{words}, as old data does if they are never written", support=support
        )


def _is_last_bytes(patch: Patch) -> bool:
    flags = patch.mismatch.wrong.reshape(-1)
    count = np.count_nonzero(flags)
    gross = np.median(abs(patch.error[patch.wrong] / patch.unrounded[patch.wrong])) > 1 / 8
    return bool(count < _FEWEST_UNWRITTEN and flags.size > 32 * count and flags[-count:].all() and gross)


def _never_reached(patch: Patch) -> bool:
    """Whether the wrong elements are those that nothing is added to."""
    few = patch.thinned(32, 32)
    return bool(np.count_nonzero(few.wrong) >= _FEWEST_UNWRITTEN and not (few.expected - few.addend)[few.wrong].any())


def _random_bits(patch: Patch) -> str | None:
    """No arithmetic on the inputs spreads over every exponent."""
    format, sizes, right = patch.mismatch.format, abs(patch.device[patch.wrong]), abs(patch.expected[patch.wrong])
    if len(sizes) < FEWEST_VALUES // 2 or format.is_integer or format.bits < 16:
        return None
    spreads = [np.subtract(*np.percentile(np.log2(np.clip(finite(x), 1e-300, None)), [80, 20])) for x in (sizes, right)]
    if spreads[0] > max(12, 3 * spreads[1]) and np.mean(finite(sizes) == 0) < UNRELATED:
        return f"The sampled values span {spreads[0]:.0f} binary exponents, the right ones {spreads[1]:.0f}."
    return None
