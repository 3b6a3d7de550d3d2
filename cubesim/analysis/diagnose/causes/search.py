"""Peel faults off a wrong output, one at a time, until none is left or nothing explains the rest."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import OUT_OF_BOUNDS, Cause
from cubesim.analysis.diagnose.causes.description import describe_residual
from cubesim.analysis.diagnose.causes.extent import Extent, extent_of
from cubesim.analysis.diagnose.causes.guesses.composed import at_place
from cubesim.analysis.diagnose.causes.hypothesis import is_faint, within_noise
from cubesim.analysis.diagnose.causes.inner import inner_steps, with_products
from cubesim.analysis.diagnose.causes.mismatch import AtPoints, Mismatch
from cubesim.analysis.diagnose.causes.ranking import ONE_NUMBER, Trial
from cubesim.analysis.diagnose.causes.trials import Budget, Round
from cubesim.analysis.diagnose.region import bounding_box
from cubesim.analysis.diagnose.subcalls import Subcalls
from cubesim.report.display import percent

_MOST_ROUNDS = 10
_MOST_ALIKE = 3  # faults of one cause that are listed one by one
_STRAGGLERS = 0.08
_LEADING = 0.1  # of the wrong elements, for a fault to come before those that may follow from it
# What a fault leaves behind: places that it skips, data that it brings in, a row's statistics, a 16-bit result.
_CONSEQUENCES = {
    **dict.fromkeys(
        (*OUT_OF_BOUNDS, Cause.FRACTAL_OUTPUT, Cause.WRONG_BATCH),
        (Cause.UNWRITTEN_OUTPUT, Cause.UNCLEARED_ACCUMULATOR, Cause.MISPLACED_OUTPUT, Cause.WRONG_SCALE),
    ),
    Cause.STALE_BUFFER: (Cause.WRONG_SCALE, Cause.DROPPED_K_RANGE),
    Cause.UNCLEARED_ACCUMULATOR: (Cause.WRONG_SCALE,),
    **dict.fromkeys((Cause.NARROW_ACCUMULATOR, Cause.SPLIT_K_16_BIT), (Cause.OUTPUT_PRECISION,)),
    Cause.MISPLACED_SCALE: (Cause.UNWRITTEN_OUTPUT,),
}
# If a later step went wrong, these are what it looks like from inside.
_OF_LATER_STEPS = (
    Cause.FUSED_ACTIVATION,
    Cause.OUTPUT_PRECISION,
    Cause.UNWRITTEN_OUTPUT,
    Cause.SATURATED_OUTPUT,
    Cause.WRONG_SCALE,
)


class Alternative(NamedTuple):
    """Another cause that fits the same elements as well."""

    cause: Cause
    explanation: str


@dataclass(frozen=True)
class Fault:
    """Wrong elements that have one cause, or with `cause` None, those that nothing explains."""

    cause: Cause | None
    region: tuple[slice, ...]  # the smallest box round them
    explanation: str
    location: str  # their pattern, in words
    count: int
    alternatives: tuple[Alternative, ...] = ()


@dataclass
class _Found:
    """A trial that was accepted, without the arrays that it was made from."""

    cause: Cause
    explanation: str
    extent: Extent
    alternatives: tuple[Alternative, ...]
    remarks: list[str] = field(default_factory=list)


def find_faults(
    subcalls: Subcalls,
    device: np.ndarray,
    *,
    unrounded: AtPoints,
    noise: AtPoints,
    wrong: np.ndarray,
    describe: Callable[[np.ndarray], str],
) -> list[Fault]:
    """The faults behind the `wrong` elements, the largest first.

    For flat indices, `unrounded` gives the best estimate of the output before its last rounding, and `noise` how far a
    correct device may lie from that. `describe` puts a mask into words.
    """
    # The mask is borrowed, and the faults' own are kept as bits, since each is as large as an int8 output.
    wrong, expected = np.require(wrong, bool, ["C", "W"]), np.atleast_1d(subcalls.simulated)
    mismatch = Mismatch(subcalls, device, expected, unrounded, noise, wrong)
    total, everything = int(np.count_nonzero(wrong)), np.packbits(wrong)

    def fault(cause: Cause | None, packed: np.ndarray, explanation: str) -> Fault:
        mismatch.mark(packed)
        mask = mismatch.wrong
        return Fault(cause, bounding_box(mask), explanation, describe(mask), int(np.count_nonzero(mask)))

    with np.errstate(all="ignore"):
        found, remark = _peel(with_products(mismatch))
    mismatch.held.clear()  # its keys refer back to the mismatch, so every array would wait for the garbage collector
    overrun = any(each.cause in OUT_OF_BOUNDS for each in found)
    if remark and overrun:
        remark += " They may come from beyond the buffer that was misread."
    faults = [fault(None, np.packbits(mismatch.wrong), remark)] if remark else []
    for each in found:
        sentences = " ".join([f"{each.explanation}.", each.extent.support(total), *each.remarks])
        faults.append(replace(fault(each.cause, each.extent.packed, sentences), alternatives=each.alternatives))
    mismatch.mark(everything)
    return _in_order(faults)


def _in_order(faults: list[Fault]) -> list[Fault]:
    """The largest first, unless it may merely follow from another: what a wrong address skips, or brings in."""
    # A cause that strikes in several places is as large as all of them.
    sizes = {each.cause: sum(other.count for other in faults if other.cause == each.cause) for each in faults}
    leading = {cause for cause, size in sizes.items() if cause and size >= _LEADING * sum(sizes.values())}
    followers = {each for cause in leading for each in (None, *_CONSEQUENCES.get(cause, ()))}
    return sorted(faults, key=lambda each: (each.cause in followers, -sizes[each.cause], -each.count))


def _peel(mismatch: Mismatch) -> tuple[list[_Found], str]:
    """The faults, and what is to be said of any elements left over."""
    found: list[_Found] = []
    budget = Budget()
    for number in range(_MOST_ROUNDS):
        search = Round(mismatch, budget, number)
        if found and all(map(within_noise, search.survey)):
            return found, ""  # a group of elements that fails as a whole has right ones in it
        few = np.count_nonzero(mismatch.wrong) <= _STRAGGLERS * sum(each.extent.count for each in found)
        if few and all(map(is_faint, search.survey)):
            return found, ""  # where a faint fault and legal noise add up, no hypothesis hits every element
        causes = [each.cause for each in found]
        cause = max(causes, key=causes.count, default=None)
        if cause and causes.count(cause) >= _MOST_ALIKE and search.all_show(cause):
            last = next(each for each in reversed(found) if each.cause == cause)
            support = "Samples of the remaining wrong elements show the same fault, at other offsets or sizes."
            found.append(replace(last, explanation="It recurs elsewhere", extent=Extent.of_rest(mismatch, support)))
            return found, ""
        new = _next_faults(search)
        if not new:
            return found, _remark(search)
        found += new
        if not mismatch.wrong.any():
            return found, ""
    return found, _remark(Round(mismatch, budget, _MOST_ROUNDS))


def _next_faults(search: Round) -> list[_Found]:
    """What reproduces the elements comes before what is inferred from them, also in a composition's inner steps."""
    trials = list(search.reproduced())
    # A step's own cause says more than a factor or a term that fits the output.
    firm = list(takewhile(lambda each: not (each.hypothesis.flexible or each.hypothesis.cause in ONE_NUMBER), trials))
    if found := _first_accepted(search, firm):
        return found
    rounds = [(each, Round(each.mismatch, search.budget, search.seed)) for each in inner_steps(search.mismatch)]

    def inside(stage: Callable[[Round], Iterable[Trial]]) -> list[_Found]:
        for inner, step in (each for each in rounds if stage is Round.reproduced or each[1].mismatch.products):
            own = (each for each in stage(step) if each.coverage > 0.5 and each.hypothesis.cause not in _OF_LATER_STEPS)
            if found := _first_accepted(step, own):
                wrong = inner.mismatch.wrong
                box = bounding_box(np.unpackbits(found[0].extent.packed, count=wrong.size).reshape(wrong.shape) > 0)
                wrong[box] &= ~inner.ambiguous[box]  # they say nothing against it
                return [replace(each, explanation=at_place(f"At {inner.place}", each.explanation)) for each in found]
        return []

    return (
        inside(Round.reproduced)
        or _first_accepted(search, trials[len(firm) :])
        or inside(Round.inferred)
        or _first_accepted(search, search.inferred())
    )


def _first_accepted(search: Round, trials: Iterable[Trial]) -> list[_Found]:
    return next(filter(None, (_accept(search.mismatch, trial, search) for trial in trials)), [])


def _remark(search: Round) -> str:
    sentences = [
        "No hypothesis reproduces these wrong elements.",
        describe_residual([wide for _, wide in search.samples]),
    ]
    if search.nearest and search.nearest[0].bits >= 3 and search.nearest[0].left < 0.5:
        share = percent(1 - search.nearest[0].left ** 2)
        sentences.append(f"This accounts for {share} of a sample's squared error: {search.nearest[1].explanation}.")
    if search.budget.exceeded:
        sentences.append("The call is too large to try every hypothesis; a smaller one may show the cause.")
    return " ".join(sentences)


def _accept(mismatch: Mismatch, trial: Trial, search: Round) -> list[_Found]:
    """Take the elements that a trial explains out of the search, unless they are too few to rule chance out."""
    hypothesis = trial.hypothesis
    extent = extent_of(trial, mismatch) if hypothesis.predict else Extent.of_rest(mismatch, hypothesis.support)
    if extent is None:
        return []
    alternatives = tuple(Alternative(each.cause, each.explanation) for each in search.alternatives(trial))
    found = [_Found(hypothesis.cause, hypothesis.explanation, extent, alternatives)]
    if earlier := trial.earlier:
        remarks = ["These elements have two faults, and it takes both to reproduce them."]
        found = [_Found(earlier.cause, earlier.explanation, extent, (), remarks), replace(found[0], remarks=remarks)]
    return found
