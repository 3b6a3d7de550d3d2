"""Apply an example's rules to its outputs, and diagnose them."""

from collections.abc import Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from cubesim.analysis.compare.comparison import compare
from cubesim.analysis.diagnose import Diagnosis, diagnose
from cubesim.analysis.standards.base import none_of
from cubesim.catlass.problem import Data, Problem
from cubesim.catlass.results import Agreement, Judgement
from cubesim.ops.compose import Composition
from cubesim.ops.compose.replay import Replay
from cubesim.ops.compose.traced import read_only


def judge(
    problem: Problem, outputs: Sequence[np.ndarray], data: Data
) -> tuple[tuple[Judgement, ...], int, tuple[str, ...]]:
    """Each rule's judgement, the count of NaNs, and notes."""
    where, judgements, notes = problem.compared(data), [], list(problem.notes)
    unmatched = []
    backed_up = not all(rule.upstream for rule in problem.rules)
    for rule in problem.rules:
        if rule.golden not in data:
            notes.append(f"Upstream's rule was not applied: it needs {rule.needs}.")
            continue
        output, baseline = outputs[rule.output], data[rule.baseline] if rule.baseline else None
        options = rule.options(data) if callable(rule.options) else rule.options
        verdict = compare(output, data[rule.golden], standard=rule.standard, baseline=baseline, where=where, **options)
        judgements.append(
            Judgement(rule.standard, rule.upstream, verdict.passed, verdict.checks, verdict.offenders, verdict.worst)
        )
        if verdict.passed and verdict.metrics.non_finite:
            # NaN fails no comparison, so upstream's tolerance rules pass it.
            check = none_of("NaN or Inf on one side only", verdict.metrics.non_finite)
            unmatched = [Judgement("finite", False, False, (check,), None, verdict.worst)]
        elif not (backed_up and rule.upstream):
            notes += [f"Do not trust the pass by {rule.standard}: {hole}." for hole in verdict.holes]
        if not verdict.metrics.count:
            notes.append("Every group is empty, so nothing was compared.")
    if backed_up:
        notes.append("Upstream's rule is too loose to catch a wrong output, so cubesim also compares with the golden.")
    if problem.any_rule:
        notes.append("Upstream passes an output that passes either of its rules.")
    with np.errstate(invalid="ignore"):
        nans = sum(np.count_nonzero(np.isnan(each) if where is None else np.isnan(each) & where) for each in outputs)
    return (*judgements, *unmatched), int(nans), tuple(notes)


def diagnosed(
    name: str, problem: Problem, outputs: Sequence[np.ndarray], simulated: Sequence[np.ndarray], data: Data
) -> Diagnosis | None:
    """Through the example's pipeline, or its one operator if that is all it has. None if nothing is compared."""
    if (where := problem.compared(data)) is not None:
        if not where.any():
            return None
        outputs = [np.where(where, *pair) for pair in zip(outputs, simulated, strict=True)]
    output = tuple(outputs) if len(outputs) > 1 else problem.from_stored(outputs[0])

    # Read-only, so that the composition need not copy them. Behind a proxy, their unpacking is not traced.
    stored: Any = MappingProxyType({key: read_only(x) for key, x in data.items()})
    kernel = partial(problem.device, stored)
    pipeline = Composition(kernel)
    pipeline.__name__ = name
    tape = pipeline.prepare().tape
    if tape and len(tape.entries) == 1:
        step = tape.entries[0]
        args, kwargs = Replay(tape).filled((step.args, step.kwargs))
        return diagnose(output, step.function, *args, **kwargs)
    return diagnose(output, pipeline)


def agreement(outputs: Sequence[np.ndarray], simulated: Sequence[np.ndarray], where: np.ndarray | None) -> Agreement:
    verdicts = [compare(*pair, standard="exact", where=where) for pair in zip(outputs, simulated, strict=True)]
    return Agreement(
        sum(verdict.metrics.count for verdict in verdicts),
        sum(verdict.offenders for verdict in verdicts),
        max(verdict.metrics.max_error for verdict in verdicts),
    )
