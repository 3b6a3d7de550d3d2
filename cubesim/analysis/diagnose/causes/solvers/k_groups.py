"""Regress each row's, or column's, errors on K's groups, whose scales and zero points it may have taken wrongly."""

import math
from collections.abc import Iterator

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.guess import buffers_of
from cubesim.analysis.diagnose.causes.guesses.scales import is_scaled
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis, runs
from cubesim.analysis.diagnose.causes.mismatch import Patch, finite, rms
from cubesim.analysis.diagnose.causes.solvers.lines import LINES
from cubesim.analysis.diagnose.causes.solvers.operand_blocks import FEWEST_POINTS, Centred
from cubesim.formats.blocks import in_blocks
from cubesim.formats.mx import MXArray
from cubesim.ops.products import dots

_GROUP_SIZES = (512, 256, 128, 64, 32, 16)
_MOST_GROUPS = 128
_SIGMAS = 8


def zero_points(patch: Patch) -> Iterator[Hypothesis]:
    """A number that is added to an integer operand's codes adds a multiple of the other operand's sums."""
    invocation, k = patch.mismatch.invocation, patch.matrix.k
    if patch.product is None or rms(patch.error) < 4 * rms(patch.slack):
        return
    factors = invocation.call.roles.factors
    for buffer in (each for each in buffers_of(invocation) if each.name in factors and not each.is_float):
        side = factors.index(buffer.name)
        partner, errors = patch.factors[1 - side], patch.error if side else patch.error.T
        for size in (size for size in (k, *_GROUP_SIZES) if size <= k and 2 * k / size + 8 <= len(partner)):
            sums = in_blocks(partner, size).sum(2)
            left = rms(errors - sums @ np.linalg.lstsq(sums, errors)[0])
            if left <= min(2 * rms(patch.slack) + rms(errors) / 100, rms(errors - errors.mean(0)) / 16):
                where = f"each {LINES[1 - side]}" + (f" and K group of {size}" if size < k else "")
                explanation = f"A number was added to the codes of {buffer.name} in {where}"
                support = "Solving for those numbers reproduces the sampled elements."
                yield Hypothesis(Cause.WRONG_ZERO_POINT, explanation, support=support)
                return


def other_scales(patch: Patch) -> Iterator[Hypothesis]:
    """A group's products are in some lines with more weight than in others. Lost or foreign ones are alike in all."""
    invocation, k = patch.mismatch.invocation, patch.matrix.k
    if patch.product is None or patch.points.size < FEWEST_POINTS or not is_scaled(invocation):
        return
    left, right, error = Centred.of(patch.thinned(64, 64))
    found: list[tuple[float, int, str, np.ndarray]] = []
    for size in (size for size in (*_GROUP_SIZES[::-1], k) if size <= k <= _MOST_GROUPS * size):
        parts = dots(*(in_blocks(x, size).swapaxes(0, 1) for x in (left, right)))  # [groups, rows, columns]
        if not found:
            # Unweighted, the chance fit of the noisiest lines would be put into all the others.
            weights = finite(1 / rms(error, 0) / rms(error, 1))
            common = np.linalg.lstsq((parts * weights).reshape(len(parts), -1).T, (error * weights).reshape(-1))[0]
            error = error - np.einsum("g,grc->rc", common, parts)
        terms = parts * error
        for axis, line in enumerate(LINES):
            scores = finite(np.square(terms.sum(1 + axis)) / np.square(terms).sum(1 + axis))  # [groups, lines]
            sigmas = (scores - 1).sum(1) / math.sqrt(2 * scores.shape[1])
            found.append((max(sigmas.max(), sigmas.sum() / math.sqrt(len(sigmas))), size, line, sigmas))
    if found and (strongest := max(found, key=lambda each: each[0]))[0] > _SIGMAS:
        best, size, line, sigmas = strongest
        ks = np.flatnonzero((sigmas >= sigmas.max() / 3).repeat(size)[:k])
        microscaled = any(isinstance(x, MXArray) for x in invocation.arguments.values())
        yield Hypothesis(
            Cause.SHIFTED_MX_SCALES if microscaled else Cause.MISPLACED_SCALE,
            f"The products of k = {runs(ks)} of {k} took other scales, which differ from {line} to {line}",
            support=f"A regression on K's groups shows that, by {best:.0f} standard errors.",
        )
