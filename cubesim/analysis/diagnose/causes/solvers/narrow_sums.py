"""Sums whose parts were kept in 16 bits. The parts' own rounding errors show in the output, whatever their order."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import FRACTAL, TILE_SIZES, Patch
from cubesim.analysis.diagnose.causes.solvers.k_range import k_orders, running_sums, sampled_terms
from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT64, Format
from cubesim.formats.convert import convert
from cubesim.formats.rounding import Conversion

_POINTS, _FEWEST_POINTS = 768, 8
_MOST_SLICES, _MOST_CUBE_STEPS, _MOST_STEPS = 32, 256, 4096
_IDENTICAL_SHARE = 0.9
_SIGMAS, _LEAST_CORRELATION, _SLOPE_MARGIN = 5, 0.2, 4
_REPEATS = 8

Cut = tuple[int, ...]  # the edges of K's slices


class _Sums(NamedTuple):
    """Some wrong elements."""

    running: np.ndarray  # [k + 1, points], with the addend after the first product unless it is late
    late: np.ndarray  # what is added after the slices are merged
    device: np.ndarray
    error: np.ndarray
    size: np.ndarray  # of a typical partial sum
    reach: np.ndarray  # within which a value counts as reproduced


def narrow_sums(patch: Patch) -> Iterator[Hypothesis]:
    product, output = patch.product, patch.mismatch.format
    if product is None or output.is_integer or product.k < 2:
        return
    has_room = len(patch.mismatch.subcalls.all) == 1
    terms, at = sampled_terms(patch, _POINTS if has_room else _POINTS // 3)
    size = abs(patch.unrounded[at]) + np.sqrt(np.square(terms).sum(1)) + abs(patch.addend[at]) + patch.slack[at]
    variety = len(np.unique(patch.unrounded[at]))
    if np.median(abs(patch.error[at]) / size) > 0.5:
        return
    # On repetitive data, a legal order's drift can correlate with the slices' errors, so only identity counts.
    repetitive = all(len(np.unique(row)) * _REPEATS <= np.count_nonzero(row) for row in terms[:4])
    gross = np.median(abs(patch.error[at]) / patch.slack[at]) > 16
    if variety < _FEWEST_POINTS and not gross:
        return
    on_cube = patch.mismatch.invocation.plan.kind
    cuts = _cuts(product.k, _MOST_CUBE_STEPS if on_cube else _MOST_STEPS)
    best: tuple[float, Hypothesis | None] = 0, None
    addend = patch.addend[at]
    for order, is_late in itertools.product(k_orders(product), (False, True) if addend.any() else (False,)):
        running = running_sums(terms[:, order]).T
        running[1:] += 0 if is_late else addend
        reach = patch.slack[at] * (output.bits > 16)
        sums = _Sums(running, addend * is_late, patch.device[at], patch.error[at], size, reach)
        for format in dict.fromkeys([output if output.bits == 16 else FLOAT16, FLOAT16, BFLOAT16]):
            if np.median(abs(sums.error) / size) > 2.0**-format.fraction_bits * (1 + product.k / 4):
                continue  # even roundings that all fall one way lose less
            best = max(best, _best_cut(patch, sums, cuts, format, variety), key=lambda each: each[0])
            if best[1] and best[0] > 1:
                yield best[1]
                return
    if best[1] and (gross or not repetitive):
        yield best[1]
    elif not repetitive:
        yield from _coarse_grid(patch, at, size)


def _cuts(k: int, most_steps: int) -> list[Cut]:
    """The usual ways to cut K, those with the most slices first."""
    cuts = set()
    for tile in (1, 8, *TILE_SIZES):
        pieces = ceil_div(k, tile)
        lengths = {ceil_div(pieces, count) for count in range(2, _MOST_SLICES + 1)} | {pieces // 2 or 1}
        lengths |= {1} if pieces <= (most_steps if tile < FRACTAL else _MOST_STEPS) else set()
        cuts |= {(*range(0, k, length * tile), k) for length in lengths}
        for count in range(2, min(pieces, _MOST_SLICES // 2) + 1):
            share, spare = divmod(pieces, count)
            cuts.add((*((i * share + min(i, spare)) * tile for i in range(count)), k))
            cuts.add((*(i * pieces // count * tile for i in range(count)), k))
    return sorted((cut for cut in cuts if len(cut) > 2), key=lambda cut: (-len(cut), cut))


def _merged(running: np.ndarray, cuts: list[Cut], format: Format) -> np.ndarray:
    """[4, cuts, points]: the slices' rounding errors summed, then the three ways to merge them."""

    def narrow(x: np.ndarray) -> np.ndarray:
        return convert(x, Conversion(format), to=FLOAT64)

    errors, atomic, wide, kept = merged = np.zeros((4, len(cuts), running.shape[1]))
    active = len(cuts)
    for index in range(len(cuts[0]) - 1):
        while len(cuts[active - 1]) <= index + 1:
            active -= 1
        edges = np.array([cut[index : index + 2] for cut in cuts[:active]])
        partials = running[edges[:, 1]] - running[edges[:, 0]]
        rounded = narrow(partials)
        errors[:active] += rounded - partials
        wide[:active] += rounded
        atomic[:active], kept[:active] = narrow(atomic[:active] + rounded), narrow(kept[:active] + partials)
    return merged


def _best_cut(
    patch: Patch, sums: _Sums, cuts: list[Cut], format: Format, variety: int
) -> tuple[float, Hypothesis | None]:
    """The hypothesis and its strength: above 1 if it reproduces the elements, and otherwise a correlation."""
    merged, count = _merged(sums.running, cuts, format), len(sums.device)
    gaps = (abs(patch.mismatch.rounded(each + sums.late) - sums.device) for each in merged[1:])
    identical = np.array([np.count_nonzero(each <= sums.reach, axis=1) for each in gaps])
    merge, cut = np.unravel_index(identical.argmax(), identical.shape)
    if identical.max() >= _IDENTICAL_SHARE * count:
        words = (
            f"rounded to {format} and added in {format}, as atomic adds do",
            f"rounded to {format} before they were added",
            f"added to a running sum that was kept in {format}",
        )[merge]
        stepwise = merge == 2 or (merge == 0 and cuts[cut][1] <= FRACTAL)
        cause = Cause.NARROW_ACCUMULATOR if stepwise else Cause.SPLIT_K_16_BIT
        support = f"That reproduces {identical.max()} of {count} sampled wrong elements."
        return 2, Hypothesis(cause, f"K was cut into {_slices(cuts[cut])}, whose sums were {words}", support=support)

    # A running sum that has drifted by one place still makes much the same errors.
    errors = np.nan_to_num(np.stack([merged[0], merged[3] - sums.running[-1]]) / sums.size, posinf=0, neginf=0)
    residuals = sums.error / sums.size
    agreement, energies = (errors * residuals).sum(2), np.square(errors).sum(2)
    correlations = np.nan_to_num(agreement / np.sqrt(energies * (residuals @ residuals)))
    # The errors must be there at their own size, not merely point the same way.
    correlations[~((agreement > energies / _SLOPE_MARGIN) & (agreement < energies * _SLOPE_MARGIN))] = 0
    correlations[1, correlations[1] < 0.8] = 0  # it shares the last rounding with any 16-bit output
    merge, cut = np.unravel_index(correlations.argmax(), correlations.shape)
    if correlations.max() < max(_LEAST_CORRELATION, _SIGMAS / math.sqrt(variety)):
        return 0, None
    words = (
        f"added to a running sum that was kept in {format}"
        if merge
        else f"rounded to {format} and merged in some order"
    )
    support = f"Their errors show in {count} sampled wrong elements, with correlation {correlations.max():.2f}."
    cause = Cause.NARROW_ACCUMULATOR if merge or cuts[cut][1] <= FRACTAL else Cause.SPLIT_K_16_BIT
    return correlations.max(), Hypothesis(
        cause, f"K was cut into {_slices(cuts[cut])}, whose sums were {words}", support=support
    )


def _coarse_grid(patch: Patch, at: tuple[np.ndarray, np.ndarray], size: np.ndarray) -> Iterator[Hypothesis]:
    """Where 16-bit parts cancel, the result has fewer digits than its format could hold, whatever the cut."""
    device, errors = patch.device[at], abs(patch.error[at])
    for format in (BFLOAT16, FLOAT16):
        small = (abs(device) < size / 8) & (device != 0) & (format.fraction_bits <= patch.mismatch.format.fraction_bits)
        steps = np.exp2(np.floor(np.log2(abs(device[small]))) - format.fraction_bits + 1)
        plausible = np.median(errors / size) < 2.0**-format.fraction_bits * math.sqrt(patch.matrix.k)
        by_nature = np.mean(patch.expected[at][small] % steps == 0) > 0.5 if len(steps) else True
        if not by_nature and len(steps) >= 16 and np.mean(device[small] % steps == 0) >= _IDENTICAL_SHARE and plausible:
            support = f"In {len(steps)} sampled results that are small by cancellation, the last bits are zero."
            yield Hypothesis(Cause.NARROW_ACCUMULATOR, f"Partial sums were kept in {format}", support=support)
            return


def _slices(cut: Cut) -> str:
    lengths = sorted(set(np.diff(cut[:-1]).tolist()))
    return f"{len(cut) - 1} slices of {' or '.join(map(str, lengths))}"
