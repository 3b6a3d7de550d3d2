"""The faults that show in an operator's own formula."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import Patch
from cubesim.analysis.diagnose.causes.solvers.block_steps import changed_blocks
from cubesim.analysis.diagnose.causes.solvers.other_rows import other_rows
from cubesim.analysis.diagnose.causes.solvers.other_terms import other_terms
from cubesim.analysis.diagnose.causes.solvers.samples import Candidate, Sample
from cubesim.analysis.diagnose.causes.solvers.statistics import Used, refitted, used_statistics
from cubesim.analysis.diagnose.causes.solvers.steps import changed_steps
from cubesim.analysis.diagnose.causes.solvers.unknown_terms import unknown_terms

_ROWS_FOR_STEPS, _ROWS_FOR_STATISTICS = 4, 32
# These say only what the output looks like, which a step of the formula may account for.
_OUTWARD = (
    Cause.CONSTANT_GAIN,
    Cause.FUSED_ACTIVATION,
    Cause.SATURATED_OUTPUT,
    Cause.UNWRITTEN_OUTPUT,
    Cause.UNCLEARED_ACCUMULATOR,
    Cause.WRONG_SCALE,
    Cause.DOUBLED_K_RANGE,
    Cause.MISSING_BIAS,
    Cause.ROUNDED_SCALE,
)


def is_conclusive(hypothesis: Hypothesis) -> bool:
    """NaN and Inf all over may be from the padding, or from any overflow."""
    return hypothesis.cause is not Cause.K_PADDING and (hypothesis.stated or hypothesis.cause not in _OUTWARD)


def changed_formulas(patch: Patch) -> Iterator[Hypothesis]:
    if (many := Sample.of(patch, _ROWS_FOR_STATISTICS)) is None:
        return
    used, candidates = _looked_up(many)
    yield from (found := list(many.best(each for _, each in candidates)))
    few = Sample.around(many.expression, patch, _ROWS_FOR_STEPS) if many.expression.rows.length > 1 else many
    yield from few.best(chain(changed_steps(few), changed_blocks(few)), any(each.stated for each in found))
    if used and (hypothesis := _refitted(used, candidates)).predict:
        yield hypothesis


def unknown_statistics(patch: Patch) -> Iterator[Hypothesis]:
    """For a result that is itself a statistic, so that solving for it proves nothing."""
    if (sample := Sample.of(patch, _ROWS_FOR_STATISTICS)) and sample.expression.rows.length == 1:
        used, candidates = _looked_up(sample)
        if used and (hypothesis := _refitted(used, candidates)).cause is not Cause.WRONG_SCALE:
            yield hypothesis


def _looked_up(sample: Sample) -> tuple[list[Used], list[tuple[Used, Candidate]]]:
    used = used_statistics(sample)
    return used, [(each, found) for each in used for found in chain(other_rows(each), other_terms(each))]


def _refitted(used: list[Used], candidates: list[tuple[Used, Candidate]]) -> Hypothesis:
    """No change gives all of the output, but one may give one of its statistics."""
    for each, candidate in candidates:
        values = candidate.changes[each.term](each.values, each.term)
        if each.matches(values[:, 0]) >= 0.75 and each.is_clear:
            return refitted(each.sample, candidate.cause, f"As far as the sampled rows show, {candidate.explanation}")
    worst = max(used, key=lambda each: np.median(abs(each.solved - each.own) / each.doubt))
    cause, words = unknown_terms(worst) or (Cause.WRONG_SCALE, "is not its own")
    return refitted(worst.sample, cause, f"In each sampled row, {worst.term} {words}")
