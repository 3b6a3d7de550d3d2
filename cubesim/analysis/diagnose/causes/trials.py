"""One round of the search: hypotheses from the cheapest to the dearest, each tried on a few patches."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import OUT_OF_BOUNDS, Cause
from cubesim.analysis.diagnose.causes.guesses import order
from cubesim.analysis.diagnose.causes.hypothesis import Fit, Hypothesis, Solver, explained_lines, fit, keeps_right
from cubesim.analysis.diagnose.causes.mismatch import Mismatch, Patch, rms
from cubesim.analysis.diagnose.causes.ranking import ONE_NUMBER, Trial, as_good, ranked
from cubesim.analysis.diagnose.causes.solvers import addresses, formulas
from cubesim.analysis.diagnose.causes.solvers.order import CHEAP, DEAR, LAST_RESORTS, STATISTICAL
from cubesim.errors import CubeSimError
from cubesim.formats.blocks import blocks

_REPLACEMENTS = (Cause.WRONG_OFFSET, Cause.STALE_BUFFER)  # products that were left out are part of these
_SAMPLES = 4
_KEPT = 8
_FEWEST_LINES = 4
_ALL = 0.95
_PARTIAL = 0.8  # of the error's size may remain, for a hypothesis to be worth a second fault
_FEWEST_FOR_PARTIAL = 16
_CHUNK_ELEMENTS = 1 << 16
_NEARLY = 0.3
_LARGE = 1 << 19  # elements
_FAINT = 0.01  # of the spread of the right values
_CPU_SECONDS = 12


class Budget:
    """Guesses each run the operator, so on a large call only the likeliest are tried."""

    def __init__(self) -> None:
        self.seconds, self.exceeded = float(_CPU_SECONDS), False

    def within(self, hypotheses: Iterable[Hypothesis]) -> Iterator[Hypothesis]:
        remaining = iter(hypotheses)
        while self.seconds > 0:
            start = time.process_time()
            if (hypothesis := next(remaining, None)) is None:
                return
            yield hypothesis
            self.seconds -= time.process_time() - start
        self.exceeded = True


class Round:
    """Samples of what is still wrong, and the best hypotheses for them so far."""

    def __init__(self, mismatch: Mismatch, budget: Budget, seed: int, earlier: Hypothesis | None = None) -> None:
        self.mismatch, self.budget, self.seed = mismatch, budget, seed
        self.points = _some_wrong(mismatch, np.random.default_rng(seed))
        around = (Patch.around(mismatch, point, earlier.predict if earlier else None) for point in self.points)
        self.samples = [(_lean(tight), _lean(wide)) for tight, wide in around]
        self.survey = [wide.thinned(32, 32) if wide.points.size > 1024 else wide for _, wide in self.samples]
        self.best: list[Trial] = []
        self.correlated: list[Trial] = []  # those that statistics alone support
        self.nearest: tuple[Fit, Hypothesis, Patch] | None = None  # of those that do not hold

    def reproduced(self) -> Iterator[Trial]:
        """The hypotheses that give the device's values, the best first."""
        self._solve(CHEAP)
        self._guess(order.own_mistakes(self.mismatch))
        if not (self._covered(by_first_choice=True) and formulas.is_conclusive(self.best[0].hypothesis)):
            self._guess(formulas.changed_formulas(self.samples[0][1]))
        if not self._covered():
            self._solve(DEAR)
        if not self._covered(by_first_choice=True):
            faint = all(
                rms(each.error) < _FAINT * np.std(each.unrounded) and np.isfinite(each.device).all()
                for each in self.survey
            )
            self._guess(order.common_mistakes(self.mismatch, faint))
            for _, wide in () if faint else self.samples[:2]:
                if not self._covered(by_first_choice=True):
                    self._guess(addresses.misread_operands(wide))
        yield from [each for each in self.best if not each.is_narrow and not each.is_loose]

    def inferred(self) -> Iterator[Trial]:
        """The rest, after `reproduced`. More are sought only if the caller asks for more."""
        yield from self._two_faults()
        yield from self._last_resorts(LAST_RESORTS)
        yield from self.correlated
        yield from self._near_miss()
        yield from self._last_resorts(STATISTICAL)
        yield from [each for each in self.best if each.is_narrow or each.is_loose]

    def alternatives(self, chosen: Trial) -> list[Hypothesis]:
        alike = {
            each.hypothesis.cause: each.hypothesis
            for each in self.best[::-1]
            if as_good(each, chosen) and each.whole >= chosen.whole
        }
        return [each for cause, each in alike.items() if cause != chosen.hypothesis.cause and not each.flexible][::-1]

    def all_show(self, cause: Cause) -> bool:
        """Whether each sample has this cause, in its own way."""

        def shows(patch: Patch) -> bool:
            hypotheses = (each for solver in CHEAP + DEAR for each in solver(patch))
            return any(each.cause == cause and (result := fit(each, patch)) and result.holds for each in hypotheses)

        return all(any(map(shows, self._patches(index))) for index in range(len(self.samples)))

    @cached_property
    def surroundings(self) -> list[Patch]:
        """A lattice over each sampled matrix, wrong or not."""
        matrices = dict.fromkeys(patch.matrix for patch in self.survey)
        return [Patch.lattice(self.mismatch, each, 16) for each in matrices]

    def _patches(self, index: int) -> Iterator[Patch]:
        """From the widest to a single row and a single column, for faults that do not follow fractals."""
        (tight, wide), (_, row, column) = self.samples[index], self.mismatch.holding(self.points[index])
        yield wide
        if tight.points.size < wide.points.size:
            yield tight
        if len(tight.rows) > 1 and len(wide.columns) >= 16:
            yield replace(wide, rows=np.array([row]))
        if len(tight.columns) > 1 and len(wide.rows) >= 16:
            yield replace(wide, columns=np.array([column]))

    def _covered(self, by_first_choice: bool = False) -> bool:
        hypotheses = [each.hypothesis for each in self.best if each.coverage >= _ALL]
        return any(not by_first_choice or not (each.flexible or each.second_choice) for each in hypotheses)

    def _settled(self) -> bool:
        """On a large call, each guess is dear, so none is run to outdo a hypothesis that fits all over."""
        if self.mismatch.wrong.size < _LARGE or not self._covered(by_first_choice=True):
            return False
        return self.best[0].whole and self.best[0].hypothesis.cause not in ONE_NUMBER

    def _solve(self, solvers: tuple[Solver, ...]) -> None:
        """On the first sample that they can solve."""
        for index in range(len(self.samples)):
            for patch in self._patches(index):
                if sum(self._try(each, patch) for solver in solvers for each in solver(patch)):
                    return
            seen_all = index and self.samples[index][1].points.size >= np.count_nonzero(self.mismatch.wrong)
            if self.best or seen_all:
                return

    def _guess(self, hypotheses: Iterable[Hypothesis]) -> None:
        screens = list({tight.points.flat[0]: tight for tight, _ in self.samples[:2]}.values())
        for hypothesis in self.budget.within(takewhile(lambda _: not self._settled(), hypotheses)):
            if hypothesis.predict is None:
                self.correlated.append(Trial(hypothesis, screens[0]))
                continue
            try:
                any(self._try(hypothesis, patch) for patch in screens)
            except CubeSimError:
                continue  # no such call is legal

    def _try(self, hypothesis: Hypothesis, patch: Patch) -> bool:
        result = fit(hypothesis, patch)
        if result is None:
            return False
        if not result.holds:
            if not hypothesis.flexible and (core := explained_lines(patch, result)):
                return self._try(hypothesis, core)
            telling = not hypothesis.flexible and np.count_nonzero(patch.wrong) >= _FEWEST_FOR_PARTIAL
            if telling and result.left < (self.nearest[0].left if self.nearest else _PARTIAL):
                self.nearest = result, hypothesis, patch
            return False
        results = [(each, fit(hypothesis, each)) for each in self.survey]
        shares = [np.mean(found.explained[each.wrong]) if found else 0 for each, found in results]
        misfits = [found.misfit for _, found in results if found and found.holds] or [result.misfit]
        coverage = np.mean(
            [1 if found and found.holds else share for (_, found), share in zip(results, shares, strict=True)]
        )
        misfit = float(np.mean(misfits)) * (3 if hypothesis.flexible else 1)
        trial = Trial(
            hypothesis, patch, float(coverage), misfit, self._fits_the_right_elements(hypothesis), left=result.left
        )
        self.best = ranked([*self.best, trial])[:_KEPT]
        return True

    def _fits_the_right_elements(self, hypothesis: Hypothesis) -> bool:
        if hypothesis.flexible:
            return False
        patches = (*self.surroundings, *(each for each in self.survey if each.wrong.mean() < 0.75))
        return all(keeps_right(hypothesis, patch) for patch in patches if not patch.wrong.all())

    def _two_faults(self) -> Iterator[Trial]:
        """Take the nearest miss as given, and solve for what it leaves."""
        if self.nearest is None or self.nearest[0].bits < 3:
            return
        first = self.nearest[1]
        second = Round(self.mismatch, self.budget, self.seed, first)
        second._solve(CHEAP + DEAR)
        for trial in second.best:
            replaces = first.cause is Cause.DROPPED_K_RANGE and trial.hypothesis.cause in _REPLACEMENTS
            if trial.coverage >= 0.5 and trial.hypothesis.cause != first.cause and not replaces:
                hypothesis = replace(trial.hypothesis, freedom=trial.hypothesis.freedom + first.freedom + 16)
                yield replace(trial, hypothesis=hypothesis, earlier=first)

    def _last_resorts(self, solvers: tuple[Solver, ...]) -> Iterator[Trial]:
        """A cause must show in most of the samples."""
        for solver in solvers:
            passed: list[Trial] = []
            for index, patches in enumerate(self._places):
                passed += next(([Trial(each, patch)] for patch in patches for each in solver(patch)), [])
                agreeing = [each for each in passed if each.hypothesis.cause == passed[-1].hypothesis.cause]
                if len(agreeing) > len(self.samples) // 2:
                    places = f" That holds in {len(agreeing)} of the {index + 1} places that were sampled."
                    found = agreeing[0].hypothesis
                    yield replace(agreeing[0], hypothesis=replace(found, support=found.support + places))
                if index + 1 - len(passed) >= (len(self.samples) + 1) // 2:
                    break

    @cached_property
    def _places(self) -> list[list[Patch]]:
        """For each sample, the patches to take statistics from. A narrow one can hide what a wide one shows."""
        places = [[wide] if wide.wrong.mean() > 0.9 else [wide, tight] for tight, wide in self.samples]
        plain = replace(self.mismatch, products=())
        for patches, point in zip(places, self.points, strict=True):
            if (
                patches[0].matrix.form
                and min(patches[0].matrix.shape) < _FEWEST_LINES
                and len(self.mismatch.products) > 1
            ):
                patches.append(Patch.around(plain, point, None)[1])
        return places

    def _near_miss(self) -> Iterator[Trial]:
        """A guess that fails only by what the kernel read beyond a buffer."""
        if (
            self.nearest
            and self.nearest[1].cause in OUT_OF_BOUNDS
            and self.nearest[0].bits > 4
            and all(patch.wrong.mean() > 0.75 for patch in self.survey)
        ):
            hypothesis = self.nearest[1]
            left = np.median([found.left if (found := fit(hypothesis, patch)) else 1 for patch in self.survey])
            # Zeros from beyond a buffer come that near to any small values.
            if left <= min(_NEARLY, np.std(self.survey[0].device) / rms(self.survey[0].error) / 2):
                support = (
                    f"That accounts for {1 - left**2:.0%} of the sampled errors' squares; "
                    "the rest may have been read beyond the buffer."
                )
                yield Trial(replace(hypothesis, predict=None, support=support), self.nearest[2])


def _lean(patch: Patch) -> Patch:
    """Every sample keeps its factors, and a patch of one column has many rows."""
    most = max(128, 2 * _CHUNK_ELEMENTS // max(patch.matrix.k, 1))
    return patch.thinned(most, most)


def _some_wrong(mismatch: Mismatch, random: np.random.Generator) -> list[int]:
    """Flat indices of wrong elements, one from each equal share of them, in random order."""
    flags = mismatch.wrong.reshape(-1)
    chunks = blocks(flags.size, _CHUNK_ELEMENTS)
    ends = np.cumsum([np.count_nonzero(flags[chunk]) for chunk in chunks])
    count = min(_SAMPLES, ends[-1])
    ranks = ((random.permutation(count) + random.random(count)) * ends[-1] / count).astype(np.int64)
    return [
        chunks[number].start + int(np.flatnonzero(flags[chunks[number]])[rank - ends[number]])
        for number, rank in zip(np.searchsorted(ends, ranks, "right"), ranks, strict=True)
    ]
