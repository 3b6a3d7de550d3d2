"""Data that is not among the inputs lay in a buffer of a formula. What it still depends on says in which."""

import math
from collections.abc import Iterator

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import Patch, finite
from cubesim.analysis.diagnose.causes.solvers.correlations import SIGMAS, rank_correlation
from cubesim.analysis.diagnose.causes.solvers.samples import Sample
from cubesim.report.display import number

_ROWS, _FEWEST_VALUES = 32, 24


def unwritten_statistics(patch: Patch) -> Iterator[Hypothesis]:
    """A side result, such as a log-sum-exp, has neither the size of the right one nor its order."""
    sample = Sample.of(patch, _ROWS) if patch.mismatch.invocation.part else None
    if not sample or not sample.expression.length > sample.expression.rows.length == 1 or patch.wrong.mean() < 0.9:
        return
    device, right = finite(patch.device[patch.wrong]), finite(patch.unrounded[patch.wrong])
    if len(np.unique(device)) < _FEWEST_VALUES or np.median(abs(device - right)) < max(
        3 * np.std(right), np.median(abs(right)) / 2
    ):
        return
    if abs(rank_correlation(device, right)) < 3 / math.sqrt(len(device)):
        explanation = f"The elements hold values of about {number(float(np.median(abs(device))))}, as if never written"
        yield Hypothesis(Cause.UNWRITTEN_OUTPUT, explanation, support="They are unrelated to the right ones.")


def overwritten_operands(patch: Patch) -> Iterator[Hypothesis]:
    """Some results have little of the right ones but their scale, so the last steps ran on other data."""
    if patch.mismatch.wrong.mean() > 0.5 or not np.isfinite(patch.device).all():
        return
    if not (sample := Sample.of(patch, _ROWS)) or sample.is_faint or sample.is_attention:
        return
    if sample.expression.rows.length != sample.expression.length:
        return
    wrong = sample.patch.wrong[0]
    operands = [each for each in sample.terms if each.by_rows and not each.arguments]
    addend = sum(sample.at(sample.right, each) for each in operands if each.role == "addend")
    device, right = ((x[0] - addend)[wrong] for x in (sample.patch.device, sample.patch.unrounded))
    for term in (each for each in operands if each.role == "scale" and len(device) >= _FEWEST_VALUES):
        scale = sample.at(sample.right, term)[wrong]
        if len(np.unique(scale)) < _FEWEST_VALUES / 2 or len(np.unique(device)) < _FEWEST_VALUES:
            continue
        follows = rank_correlation(abs(device), abs(scale)) > SIGMAS / math.sqrt(len(device))
        if follows and abs(rank_correlation(finite(device / scale), finite(right / scale))) < 0.5:
            explanation = f"Other data took the place of what {term} multiplies, as when a scratch buffer overlaps it"
            support = f"The sampled values grow with {term}, and have little else of the right ones."
            yield Hypothesis(Cause.STALE_BUFFER, explanation, support=support)
