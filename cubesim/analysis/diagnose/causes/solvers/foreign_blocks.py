"""Find the K range that is missing, and look up what took its place: in other rows, columns or matrices."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.scales import is_scaled
from cubesim.analysis.diagnose.causes.hypothesis import FITTED, Hypothesis, is_island
from cubesim.analysis.diagnose.causes.mismatch import FRACTAL, TILE_SIZES, Matrix, Patch, finite, rms, spread
from cubesim.analysis.diagnose.causes.solvers.operand_blocks import FEWEST_POINTS, MOST_BLOCKS, SIGMAS, Centred
from cubesim.formats.blocks import blocks, ceil_div
from cubesim.ops.products import Product, dots
from cubesim.report.display import counted

_NEIGHBOURS = 64
_MOST_LOOKED_AT = 1 << 22  # elements of the operands, for one look-up
_CHUNK_ELEMENTS = 1 << 17
_WITNESSES, _FEWEST_WITNESSES = 16, 8
_CLOSE = 0.01
MATRIX_CAUSES = {"expert": Cause.WRONG_EXPERT, "head": Cause.WRONG_HEAD}


def other_matrices(patch: Patch) -> Iterator[Hypothesis]:
    """One operand came from another batch, group or image."""
    if patch.product is None or patch.points.size < 4:
        return

    def predict(other: Matrix, side: int, with_addend: bool, patch: Patch) -> np.ndarray | None:
        form, lines = other.form, (patch.rows, patch.columns)[side]
        if patch.product is None or patch.matrix.k != other.k or lines[-1] >= other.shape[side]:
            return None
        assert isinstance(form, Product)
        left, right = (patch.factors[0], form.right(lines)) if side else (form.left(lines), patch.factors[1])
        addend = patch.addend
        if with_addend and form.addend and other.shape[0]:
            addend = form.addend(np.minimum(patch.rows, other.shape[0] - 1), patch.columns)
        return patch.unrounded + dots(left, right) + addend - patch.total

    few = patch.thinned(2, 4) if len(patch.columns) > 1 else patch.thinned(8, 1)
    for other in patch.mismatch.neighbours(patch.matrix, _NEIGHBOURS):
        for side, with_addend in ((1, False), (0, False), *[(1, True)] * bool(patch.product.addend)):
            values = predict(other, side, with_addend, few)
            if values is not None and rms(few.device - values) < rms(few.error) / 8:
                name = patch.mismatch.operand_name(side)
                explanation = f"Operand {name} was taken from {other.label.text}"
                cause = matrix_cause(patch.matrix, other)
                yield Hypothesis(cause, explanation, partial(predict, other, side, with_addend), freedom=FITTED)


def matrix_cause(own: Matrix, source: Matrix) -> Cause:
    """For data that belongs to another matrix. The groups of one image count as experts."""
    if own.label.kind == "image" and own.label.text.partition("group")[2] != source.label.text.partition("group")[2]:
        return Cause.WRONG_EXPERT
    return MATRIX_CAUSES.get(source.label.kind, Cause.WRONG_BATCH)


def _missing_ranges(patch: Patch) -> list[tuple[slice, float]]:
    """Aligned K ranges whose own products the output lacks, the likeliest first, and by how many standard errors."""
    left, right, error = Centred.of(patch)
    k = left.shape[1]
    pulls = np.append(0, np.cumsum(np.einsum("rk,rk->k", left, dots(error, right.T))))
    energies = np.append(0, np.cumsum(np.square(left).sum(0) * np.square(right).sum(0)))
    edges = np.unique([*range(0, k, FRACTAL * ceil_div(k, FRACTAL * MOST_BLOCKS)), k])
    gains = -2 * pulls - energies  # what the squared error loses if the products up to each k are put back
    stop = int(np.argmax(gains[edges] - np.minimum.accumulate(gains[edges])))

    def gain(ks: slice) -> float:
        return gains[ks.stop] - gains[ks.start]

    ranges = [slice(int(edges[gains[edges[: stop + 1]].argmin()]), int(edges[stop]))]
    ranges += [max(blocks(k, size), key=gain) for size in TILE_SIZES if size < k]
    found: list[tuple[slice, float]] = []
    for ks in sorted(ranges, key=gain, reverse=True):
        pull, energy = (x[ks.stop] - x[ks.start] for x in (pulls, energies))
        if energy and 0.6 < -pull / energy < 1.5 and ks not in [each for each, _ in found]:
            found.append((ks, float(-pull / np.sqrt(energy) / rms(error))))
    return found[:3]


def foreign_blocks(patch: Patch) -> Iterator[Hypothesis]:
    """A K block of one operand came from other rows or columns, as a buffer of the tile before would."""
    if patch.product is None or patch.points.size < FEWEST_POINTS:
        return
    k = patch.product.k
    for ks in [ks for ks, _ in _missing_ranges(patch)] or [slice(0, k)]:
        left, right = (x[:, ks] for x in patch.factors)
        instead = patch.error + dots(left, right)
        for side, (wanted, partner) in enumerate(((instead, right), (instead.T, left))):
            line = len(wanted) // 2
            if len(partner) < _FEWEST_WITNESSES:
                continue
            own, some = int((patch.rows, patch.columns)[side][line]), spread(len(partner), _WITNESSES)
            source = _look_up(patch, side, wanted[line, some], partner[some], ks)
            if source and source != (patch.matrix, own, ks.start):
                yield _foreign(patch, side, ks, source[0], source[1] - own, source[2])
                return


def _look_up(
    patch: Patch, side: int, wanted: np.ndarray, partner: np.ndarray, ks: slice
) -> tuple[Matrix, int, int] | None:
    """The matrix, line and first k of the operand's run that gives a multiple of `wanted` with `partner`."""
    k, length, affordable = patch.matrix.k, ks.stop - ks.start, _MOST_LOOKED_AT
    own = (patch.rows, patch.columns)[side][0]
    starts = np.unique([ks.start, *range(0, k - length + 1, max(FRACTAL, length & -length))])
    for matrix in (patch.matrix, *patch.mismatch.neighbours(patch.matrix, _NEIGHBOURS if length == k else 2)):
        assert isinstance(matrix.form, Product)
        nearest = np.argsort(abs(np.arange(matrix.shape[side]) - own))[: max(affordable // k, 0)]
        affordable -= len(nearest) * k
        for chunk in blocks(len(nearest), max(1, _CHUNK_ELEMENTS // max(len(starts) * length, k))):
            lines = finite((matrix.form.left, matrix.form.right)[side](nearest[chunk]))
            found = dots(sliding_window_view(lines, length, 1)[:, starts].reshape(-1, length), partner)
            misfits = 1 - explained_shares(found, wanted)
            if misfits.min() < _CLOSE:
                line, start = divmod(int(misfits.argmin()), len(starts))
                return matrix, int(nearest[chunk][line]), int(starts[start])
    return None


def explained_shares(candidates: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Squared correlations, without the means, which on positive data are much alike."""
    candidates, wanted = candidates - candidates.mean(1, keepdims=True), wanted - wanted.mean()
    return finite(np.square((candidates * wanted).sum(1)) / np.square(candidates).sum(1) / np.square(wanted).sum())


def _foreign(found: Patch, side: int, ks: slice, source: Matrix, shift: int, start: int) -> Hypothesis:
    k, taken, invocation = found.matrix.k, slice(start, start + ks.stop - ks.start), found.mismatch.invocation
    scaled = is_scaled(invocation)

    def predict(patch: Patch) -> np.ndarray | None:
        matrix = patch.matrix if source is found.matrix else source
        if not isinstance(matrix.form, Product) or patch.product is None or patch.matrix.k != k:
            return None
        lines = np.clip((patch.rows, patch.columns)[side] + shift, 0, matrix.shape[side] - 1)
        partner = patch.factors[1 - side][:, ks]
        used = dots((matrix.form.left, matrix.form.right)[side](lines)[:, taken], partner)
        meant = dots(patch.factors[side][:, ks], partner)
        if scaled and len(partner) >= _FEWEST_WITNESSES:  # the codes may have come without their scales
            wanted = meant + (patch.error.T if side else patch.error)
            used *= finite((used * wanted).sum(1) / np.square(used).sum(1))[:, None]
        return patch.unrounded + ((used - meant).T if side else used - meant)

    name, line = found.mismatch.operand_name(side), ("row", "column")[side]
    where = f"{counted(abs(shift), line)} {'further on' if shift > 0 else 'back'}" if shift else f"the same {line}s"
    where += "" if source is found.matrix else f" in {source.label.text}"
    if ks.stop - ks.start == k:
        cause = Cause.WRONG_OFFSET if shift or not side else matrix_cause(found.matrix, source)
        explanation = f"Operand {name} was read from {where}"
        if shift and _read_right_elsewhere(found, side):
            cause, explanation = Cause.STALE_BUFFER, f"{explanation} in only some tiles, as if it were not reloaded"
        return Hypothesis(cause, explanation, predict, freedom=FITTED)
    explanation = f"In place of its block k = {ks.start}:{ks.stop}, {name} gave k = {taken.start}:{taken.stop}"
    return Hypothesis(
        Cause.STALE_BUFFER, f"{explanation} from {where}, as another tile's buffer would", predict, freedom=2 * FITTED
    )


def _read_right_elsewhere(patch: Patch, side: int) -> bool:
    """Whether most other tiles that take these lines of an operand are right. A wrong offset would spoil them too."""
    wrong = patch.matrix.view(patch.mismatch.wrong)
    spoiled = wrong[:, patch.columns].any(1) if side else wrong[patch.rows].any(0)
    return is_island(patch.mismatch) and bool(spoiled.mean() <= 0.5)


def unknown_block(patch: Patch) -> Iterator[Hypothesis]:
    """A K range was replaced by data that is not among the inputs."""
    if patch.product is None or patch.points.size < FEWEST_POINTS:
        return
    k = patch.product.k
    for ks, sigmas in _missing_ranges(patch)[:1]:
        if sigmas < SIGMAS or ks.stop - ks.start > 0.75 * k:
            return
        left, right = (x[:, ks] for x in patch.factors)
        instead, words = patch.error + dots(left, right), f"k = {ks.start}:{ks.stop} of {k}"
        for side, (wanted, partner) in enumerate(((instead.T, right), (instead, left))):
            solvable, reach = len(partner) >= partner.shape[1] + 8, min(rms(patch.slack), rms(patch.error) / 8)
            if solvable and rms(wanted - partner @ np.linalg.lstsq(partner, wanted)[0]) <= reach:
                explanation = (
                    f"In {words}, {patch.mismatch.operand_name(side)} held values that are not among the inputs"
                )
                yield Hypothesis(
                    Cause.STALE_BUFFER, explanation, support="Solving for them reproduces the sampled elements."
                )
                return
        lost = dots(left, right)
        rest = patch.total - patch.addend - lost
        rest_is_there = (
            abs(np.corrcoef(rest.reshape(-1), instead.reshape(-1))[0, 1]) < 0.25 and rms(rest) > rms(lost) / 2
        )
        if rest_is_there and 0.5 < rms(instead) / rms(lost) < 4:
            explanation = (
                f"The products of {words} were replaced by others, from data that was not found among the inputs"
            )
            yield Hypothesis(
                Cause.STALE_BUFFER,
                explanation,
                support=f"A regression on the K blocks shows them missing, by {sigmas:.0f} standard errors.",
            )
