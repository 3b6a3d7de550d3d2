"""Peel faults off a wrong output, one at a time, until none is left or nothing explains the rest."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import OUT_OF_BOUNDS, Cause
from cubesim.analysis.diagnose.causes.description import describe_residual
from cubesim.analysis.diagnose.causes.extent import Extent, extent_of
from cubesim.analysis.diagnose.causes.hypothesis import is_faint, within_noise
from cubesim.analysis.diagnose.causes.mismatch import AtPoints, Matrix, Mismatch, Patch, finite, rms
from cubesim.analysis.diagnose.causes.trials import Budget, Round, Trial
from cubesim.analysis.diagnose.region import bounding_box
from cubesim.analysis.diagnose.subcalls import Subcalls
from cubesim.ops.compose.variants import steps
from cubesim.report.display import percent

_MOST_ROUNDS = 10
_MOST_ALIKE = 3  # faults of one cause that are listed one by one
_STRAGGLERS = 0.08
_MOST_PRODUCTS = 1 << 16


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
    mismatch = Mismatch(subcalls.invocation, device, expected, unrounded, noise, wrong, subcalls)
    total, everything = int(np.count_nonzero(wrong)), np.packbits(wrong)

    def fault(cause: Cause | None, packed: np.ndarray, explanation: str) -> Fault:
        mismatch.mark(packed)
        mask = mismatch.wrong
        return Fault(cause, bounding_box(mask), explanation, describe(mask), int(np.count_nonzero(mask)))

    with np.errstate(all="ignore"):
        found, remark = _peel(_with_products(mismatch))
    mismatch.held.clear()  # its keys refer back to the mismatch, so every array would wait for the garbage collector
    overrun = any(each.cause in OUT_OF_BOUNDS for each in found)
    if remark and overrun:
        remark += " They may come from beyond the buffer that was misread."
    faults = [fault(None, np.packbits(mismatch.wrong), remark)] if remark else []
    for each in found:
        sentences = " ".join([f"{each.explanation}.", each.extent.support(total), *each.remarks])
        faults.append(replace(fault(each.cause, each.extent.packed, sentences), alternatives=each.alternatives))
    mismatch.mark(everything)
    # A cause that strikes in several places is as large as all of them.
    sizes = {each.cause: sum(other.count for other in faults if other.cause == each.cause) for each in faults}
    return sorted(faults, key=lambda each: (overrun and not each.cause, -sizes[each.cause], -each.count))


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
        new = next(filter(None, (_accept(mismatch, trial, search) for trial in search.trials())), None)
        if not new:
            return found, _remark(search)
        found += new
        if not mismatch.wrong.any():
            return found, ""
    return found, _remark(Round(mismatch, budget, _MOST_ROUNDS))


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


def _with_products(mismatch: Mismatch) -> Mismatch:
    """The call's matrix products, or those of a composition's last step, if they do give the expected output."""
    if mismatch.invocation is None:
        return mismatch
    call = mismatch.invocation.call
    if call.tape is not None:
        for step in steps(call.tape):
            call = step.first.call
    if call.products is None or call.roles.outputs or call.plan.shape not in (mismatch.expected.shape, ()):
        return mismatch
    forms = enumerate(islice(call.products(), _MOST_PRODUCTS))
    matrices = tuple(Matrix.of(form, number, mismatch.wrong) for number, form in forms)
    if not (last := next((each for each in matrices[::-1] if all(each.shape)), None)):
        return mismatch
    patch = Patch.lattice(mismatch, last, 8)
    gap, size = (rms(finite(x)) for x in (patch.unrounded - patch.total, patch.unrounded))
    if gap > size / 16 + rms(patch.slack):
        return mismatch
    return replace(mismatch, products=matrices, inexactness=min(float(finite(3 * gap / size)), 1 / 64))
