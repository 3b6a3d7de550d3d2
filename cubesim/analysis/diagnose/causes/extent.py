"""Which of all the wrong elements a hypothesis explains, and whether that is more than chance."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cubesim.analysis.diagnose.causes.hypothesis import Fit, fit
from cubesim.analysis.diagnose.causes.mismatch import FRACTAL, Mismatch, Patch
from cubesim.analysis.diagnose.causes.ranking import Trial
from cubesim.formats.blocks import blocks
from cubesim.report.display import counted

_CHUNK_ELEMENTS = 1 << 15
_AFFORDABLE = 1 << 32  # wrong elements times their cost
_COST = 1024  # of an element, beside that of its K products
_FEWEST_BITS, _FEWEST_LOCAL_BITS = 4, 20  # of evidence to spare; more if the right elements lack the fault
_FEW_SPACINGS = 8
_LAST_PLACES, _BEYOND_CHANCE = 1.5, 0.7  # bits in a hit; the share of their neighbours that such hits must reach
_STRAGGLERS = 0.05


@dataclass(frozen=True)
class Extent:
    """The elements of one fault."""

    packed: np.ndarray  # a bit for each element of the output
    count: int
    checked: int = 0  # elements that the hypothesis was computed for
    identical: int = 0  # of those, the ones with the device's bits
    words: str = ""  # the support, if it is not by reproducing them

    @classmethod
    def of_rest(cls, mismatch: Mismatch, words: str) -> "Extent":
        """Take all that is left."""
        extent = cls(np.packbits(mismatch.wrong), int(np.count_nonzero(mismatch.wrong)), words=words)
        mismatch.wrong[...] = False
        return extent

    def support(self, total: int) -> str:
        if self.words:
            return self.words
        if self.checked < self.count:
            elements = f"the {self.checked:,} that were tried of {counted(self.count, 'wrong element')}"
        elif self.count < total:
            elements = f"{self.count:,} of the {total:,} wrong elements"
        else:
            elements = "the wrong element" if total == 1 else f"all {counted(total, 'wrong element')}"
        return (
            f"That reproduces {elements} {'bit for bit' if self.identical >= self.checked else 'to within rounding'}."
        )


def extent_of(trial: Trial, mismatch: Mismatch) -> Extent | None:
    """Try a hypothesis on every wrong element. If the evidence is enough, those that it explains are wrong no more."""
    hypothesis, before = trial.hypothesis, np.packbits(mismatch.wrong)
    count = int(np.count_nonzero(mismatch.wrong))
    every = 1 + count * (_COST + trial.patch.matrix.k) // _AFFORDABLE
    checked, among, identical, evidence, witnesses = 0, 0, 0, 0.0, set()
    for chunk in _chunks(trial, mismatch):
        patch = chunk.thinned(1 + len(chunk.rows) // every, len(chunk.columns))
        result = fit(hypothesis, patch)
        if result is None or not (own := _own(patch, result)).any():
            continue
        if patch is not chunk and not np.array_equal(own, patch.wrong):
            patch, result = chunk, fit(hypothesis, chunk) or result
            own = _own(patch, result)
        mismatch.wrong.reshape(-1)[chunk.points[own] if patch is chunk else chunk.points] = False
        checked += int(own.sum())
        among += int(patch.wrong[np.ix_(own.any(1), own.any(0))].sum())
        identical += int(result.identical[own].sum())
        evidence += result.bits * np.count_nonzero(own)
        witnesses.update(patch.unrounded[own][:64].tolist())
    if not checked:
        return None
    bits = evidence / checked
    # Where the errors are a few last places, equal values round alike, and count once.
    evidence = evidence if bits > math.log2(_FEW_SPACINGS) or len(witnesses) >= 64 else bits * len(witnesses)
    exact_everywhere = trial.whole and identical == checked and not hypothesis.freedom
    spare = 0 if exact_everywhere else _FEWEST_BITS if trial.whole else _FEWEST_LOCAL_BITS
    # Any small change hits about half of the elements that are off by a last place or two.
    by_chance = bits <= _LAST_PLACES and checked < _BEYOND_CHANCE * among
    if by_chance or evidence < hypothesis.freedom + spare:
        mismatch.mark(before)
        return None
    taken = count - int(np.count_nonzero(mismatch.wrong))
    return Extent(before ^ np.packbits(mismatch.wrong), taken, checked, identical)


def _chunks(trial: Trial, mismatch: Mismatch) -> Iterator[Patch]:
    """Patches that cover the wrong elements."""
    matrices = [each for each in mismatch.products if all(each.shape)]
    if sum(math.prod(each.shape) for each in matrices) < mismatch.wrong.size:
        matrices.append(mismatch.plain)
    for matrix in matrices:
        for top, left in itertools.product(*(range(0, extent, _CHUNK_ELEMENTS) for extent in matrix.shape)):
            wrong = matrix.view(mismatch.wrong)[top : top + _CHUNK_ELEMENTS, left : left + _CHUNK_ELEMENTS]
            # Bands follow the output's memory, as the subcalls do that its unrounded values come from.
            by_columns = matrix.strides[0] < matrix.strides[1]
            for lines in _bands(wrong.T if by_columns else wrong, 8 if by_columns else 128, matrix.most_lines):
                rows, columns = lines[::-1] if by_columns else lines
                yield Patch(mismatch, matrix, top + rows, left + columns, trial.patch.earlier)


def _bands(wrong: np.ndarray, least_height: int, most_lines: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    rows = np.flatnonzero(wrong.any(1))
    for band in blocks(len(rows), min(most_lines, max(least_height, _CHUNK_ELEMENTS // wrong.shape[1]))):
        columns = np.flatnonzero(wrong[rows[band]].any(0))
        for part in blocks(len(columns), min(most_lines, _CHUNK_ELEMENTS // len(rows[band]))):
            yield rows[band], columns[part]


def _own(patch: Patch, result: Fit) -> np.ndarray:
    """The wrong elements that it explains, less lone hits among others' and plus lone misses among its own."""
    explained = result.explained & patch.wrong
    if np.array_equal(explained, patch.wrong):
        return explained
    shares = []
    for axis, lines in enumerate((patch.rows, patch.columns)):
        _, starts, lengths = np.unique(lines // FRACTAL, return_index=True, return_counts=True)
        hits, wrong = (np.add.reduceat(x, starts, axis, np.int32) for x in (explained, patch.wrong))
        # A line with one wrong element has no say.
        shares.append(np.where(wrong > 1, hits / wrong, np.nan).repeat(lengths, axis))
    likely = ~(np.fmax(*shares) < 0.5)
    # A value that lay on a tie of some inner rounding, or on a limit, may miss by as much as the fault is large.
    errors = abs(patch.error)
    surrounded = (np.fmin(*shares) >= 0.9) & (errors <= 2 * errors[explained].max(initial=0))
    own, near = explained & likely | patch.wrong & surrounded, patch.wrong & result.near & likely
    return own | near if np.count_nonzero(near & ~own) <= _STRAGGLERS * np.count_nonzero(own) else own
