"""Find the hypothesis that explains a wrong output."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from cubesim.analysis.diagnose.case import Hypothesis, Outcome
from cubesim.analysis.diagnose.causes import arguments, outputs, sparse
from cubesim.analysis.diagnose.causes import k_range as depth
from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.mismatch import Finding, Sample, Scene
from cubesim.analysis.diagnose.grading import WRONG_SCORE, values_at
from cubesim.errors import CubeSimError
from cubesim.formats.arrays import bits_of
from cubesim.formats.convert import widen
from cubesim.report.display import counted, percent

_FAMILIES: tuple[Callable[[Scene], Iterator[Hypothesis]], ...] = (
    outputs.other_casts,
    outputs.clamps,
    outputs.unwritten,
    outputs.gains,
    outputs.other_arrangements,
    arguments.other_settings,
    arguments.other_precisions,
    arguments.other_biases,
    arguments.other_layouts,
    arguments.swapped_nibbles,
    arguments.shifted_scales,
    arguments.other_lerps,
    depth.k_ranges,
    sparse.other_indices,
)
_SCREEN_POINTS = 48
_SCREEN_SHARE, _PARTIAL_SHARE, _FULL_SHARE = 0.4, 0.4, 0.95
_MOST_TRIALS = 8
_MISFIT_SHARE, _EDGE_SHARE = 0.05, 0.1
# Bits of evidence.
_MOST_BITS = 16  # from one wrong element
_FITTED_BITS = 4  # to spare, for a hypothesis that was fitted to the data
_LOCAL_BITS = 20  # to spare, for a fault confined to a region
_PARTIAL_BITS = 4  # per element, for a partial fit


class Trial(NamedTuple):
    """A hypothesis, simulated in full."""

    hypothesis: Hypothesis
    explained: int  # wrong elements that it brings within tolerance
    identical: int  # or reproduces bit for bit
    reach: int  # 2 if it fits the whole output, 1 if the whole region, otherwise 0
    patchy: bool  # it fails on the neighbours of wrong elements, as no fault of whole tiles would

    def finding(self, scene: Scene) -> Finding:
        if self.explained < scene.count:
            elements = f"{self.explained:,} of the {scene.count:,} wrong elements"
        else:
            elements = "the wrong element" if scene.count == 1 else f"all {counted(scene.count, 'wrong element')}"
        closeness = "bit for bit" if self.identical >= self.explained else "to within rounding"
        support = f"That reproduces {elements} {closeness}"
        if self.reach < 2 and self.hypothesis.cause is not Cause.UNWRITTEN_OUTPUT:
            support += "; the rest of the output does not have this fault"
        return Finding(self.hypothesis.cause, self.hypothesis.story, support)


class Explanation(NamedTuple):
    """The causes that fit, best first; or else a remark on the nearest miss."""

    findings: list[Finding]
    nearest: str | None = None


def explain(scene: Scene, certain: bool) -> Explanation:
    """Unless it is `certain` that rounding cannot give this output, equal elements count as one witness."""
    trials = [_simulate(scene, hypothesis) for hypothesis in _shortlist(scene)]
    bits = _bits_per_element(scene)

    def convincing(trial: Trial) -> bool:
        if trial.patchy and bits < _PARTIAL_BITS:
            return False  # errors of one last place fit many a hypothesis by chance
        witnesses = trial.explained if certain else min(trial.explained, scene.sample.variety)
        strong = trial.reach == 2 and (certain or trial.identical == scene.count)
        freedom = trial.hypothesis.freedom
        return bits * witnesses >= freedom + (_FITTED_BITS * (freedom > 0) if strong else _LOCAL_BITS)

    def quality(trial: Trial) -> tuple[float, ...]:
        return round(trial.explained / scene.count, 2), trial.reach, round(trial.identical / scene.count, 1)

    trials = sorted(filter(convincing, trials), key=lambda trial: trial.hypothesis.cause.rank)
    trials.sort(key=quality, reverse=True)
    if trials and trials[0].explained >= _FULL_SHARE * scene.count:
        alike: dict[Cause, Finding] = {}
        for trial in trials:
            if quality(trial) == quality(trials[0]):
                alike.setdefault(trial.hypothesis.cause, trial.finding(scene))
        return Explanation(list(alike.values()))
    if finding := depth.split_in_16_bits(scene, certain) or sparse.scattered_indices(scene):
        return Explanation([finding])
    if trials and trials[0].explained >= _PARTIAL_SHARE * scene.count and bits >= _PARTIAL_BITS:
        share = percent(trials[0].explained, scene.count)
        return Explanation(
            [], f"This explains {share} of them, so there may be two faults: {trials[0].hypothesis.story}."
        )
    return Explanation([])


def _shortlist(scene: Scene) -> list[Hypothesis]:
    """The hypotheses that come nearest the device on a sample of the wrong elements."""
    sample = scene.sample.affordable(scene.products.depth if scene.products else 1, _SCREEN_POINTS)
    best: list[tuple[tuple[float, int], Hypothesis]] = []
    for family in _FAMILIES:
        for hypothesis in family(scene):
            try:
                predicted = _predict_at(scene, hypothesis, sample)
            except CubeSimError:
                continue  # no such call is legal
            same = (predicted == sample.device) | (np.isnan(predicted) & np.isnan(sample.device))
            gaps = abs(predicted - sample.device) / np.fmin(abs(sample.output - sample.device), abs(predicted) * 1e3)
            gaps = np.where(same, 0, np.fmin(gaps, 1))
            if np.mean(gaps <= 0.5) >= _SCREEN_SHARE:
                # Each holds whole operands, so only the best few are kept.
                rank = round(gaps.mean(), 3), hypothesis.cause.rank
                best = sorted([*best, (rank, hypothesis)], key=lambda each: each[0])[:_MOST_TRIALS]
    return [hypothesis for _, hypothesis in best]


def _predict_at(scene: Scene, hypothesis: Hypothesis, sample: Sample) -> np.ndarray:
    if hypothesis.predict is not None or scene.products is None:
        return values_at(_predict(scene, hypothesis).output, sample.points)
    terms, addends, plan = scene.products.at(sample.points, hypothesis.changes)
    return widen(scene.case.rounded(terms.sum(1) + addends, plan.output_steps, scene.format).output)


def _predict(scene: Scene, hypothesis: Hypothesis) -> Outcome:
    return hypothesis.predict() if hypothesis.predict else scene.case.outcome(hypothesis.changes)


def _simulate(scene: Scene, hypothesis: Hypothesis) -> Trial:
    outcome = _predict(scene, hypothesis)
    scores = scene.tolerance.scores(scene.device, outcome)
    beyond = scores > WRONG_SCORE
    explained = scene.wrong & ~beyond & (np.multiply(scores, 2, out=scores) <= scene.scores)
    identical = explained & (bits_of(outcome.output) == bits_of(scene.device))
    misfits = beyond & ~scene.wrong
    reach = sum(np.count_nonzero(part) <= _MISFIT_SHARE * scene.count for part in (misfits, misfits[scene.region]))
    patchy = bool(np.count_nonzero(misfits[..., 1:] & scene.wrong[..., :-1]) > _EDGE_SHARE * scene.count)
    return Trial(hypothesis, int(np.count_nonzero(explained)), int(np.count_nonzero(identical)), int(reach), patchy)


def _bits_per_element(scene: Scene) -> float:
    """How unlikely it is that a wrong hypothesis hits a wrong element's value."""
    sample = scene.sample
    widths = abs(sample.device - sample.output) / (2 * sample.noise)
    return float(np.fmin(np.log2(1 + np.maximum(widths, 1)), _MOST_BITS).mean())
