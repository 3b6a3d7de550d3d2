"""Hypotheses about the walk along K: a range left out or taken twice, and slices merged in 16 bits."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from cubesim.analysis.diagnose.case import Hypothesis
from cubesim.analysis.diagnose.causes.arguments import TILES, repeated
from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.mismatch import Finding, Sample, Scene
from cubesim.analysis.diagnose.causes.terms import Products
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT64, Format
from cubesim.formats.convert import convert
from cubesim.formats.rounding import Conversion

_RANGE_POINTS, _SPLIT_POINTS = 64, 768
_MOST_EDGES = 320
_SHORT_RANGES = (1, 2, 4, 8, 16, 32, 64)
_MOST_SLICES, _MOST_STEPS = 32, 512
_FEWEST_IDENTICAL, _IDENTICAL_SHARE = 8, 0.9
_SIGMAS, _LEAST_CORRELATION, _SLOPE_MARGIN = 5, 0.2, 4


class _Range(NamedTuple):
    ks: np.ndarray
    copies: int
    freedom: float
    unique: bool = True


def k_ranges(scene: Scene) -> Iterator[Hypothesis]:
    if scene.products is not None:
        products, ranges = scene.products, _fitted_ranges(scene, scene.products)
    elif scene.case.factors == ("a", "b"):
        products = Products(scene.case)
        ranges = _usual_ranges(products.depth)
    else:
        return
    for ks, copies, freedom, unique in ranges:
        absent, words = products.without(ks), products.describe(ks)
        doubt = "" if unique else " (or as many others: this data is too uniform to tell which)"
        if copies:
            predict = partial(repeated, scene, absent, copies)
            story = f"The products of {words} were added twice{doubt}"
            yield Hypothesis(Cause.DOUBLED_K_RANGE, story, predict=predict, freedom=freedom)
        else:
            yield Hypothesis(
                Cause.DROPPED_K_RANGE, f"The products of {words} are missing{doubt}", absent, freedom=freedom
            )


def _usual_ranges(depth: int) -> Iterator[_Range]:
    """Where single products are not to be had: the first tile, the last one, and all but the last."""
    ends = {(0, tile) for tile in TILES} | {((depth - 1) // tile * tile, depth) for tile in (1, *TILES)}
    for start, stop in sorted(ends | {(0, start) for start, _ in ends}):
        if 0 < stop - start < depth:
            yield from (_Range(np.arange(start, stop), copies, 4) for copies in (0, 2))


def _fitted_ranges(scene: Scene, products: Products) -> Iterator[_Range]:
    sample = scene.sample.finite.affordable(products.depth, _RANGE_POINTS)
    if not len(sample):
        return
    terms, addends, _ = products.at(sample.points, {})
    residuals = sample.device - sample.centre
    weights = 1 / (sample.noise + 1e-6 * abs(residuals))
    for order in products.orders():
        sums = _running_sums(terms[:, order]) * weights[:, None]
        for copies in (0, 2):
            start, stop, misfit = _best_range(sums, residuals * weights * (copies - 1))
            # All of K is a gain or an empty output, unless a bias is left to tell them apart.
            if misfit < np.sum((residuals * weights) ** 2) / 4 and (stop - start < len(order) or addends.any()):
                freedom = sum(math.log2(len(order) / _alignment(edge, len(order))) for edge in (start, stop))
                ks, neighbours = order[start:stop], np.roll(order, 1)[start:stop]
                unique = len(ks) == len(order) or not np.array_equal(terms[:, ks].sum(1), terms[:, neighbours].sum(1))
                yield _Range(ks, copies, freedom, unique)


def _running_sums(terms: np.ndarray) -> np.ndarray:
    return np.pad(np.cumsum(np.nan_to_num(terms, posinf=0, neginf=0), 1), [(0, 0), (1, 0)])


def _alignment(edge: int, depth: int) -> int:
    return depth if edge in (0, depth) else edge & -edge


def _best_range(sums: np.ndarray, target: np.ndarray) -> tuple[int, int, float]:
    """The start and stop for which `sums[:, stop] - sums[:, start]` is nearest the target, and the squared distance."""
    depth = sums.shape[1] - 1
    every = np.arange(depth + 1)

    def best(starts: np.ndarray, stops: np.ndarray) -> tuple[float, int, int]:
        starts, stops = np.broadcast_arrays(starts, stops)
        misfits = np.square(sums[:, stops] - sums[:, starts] - target[:, None]).sum(0)
        misfits[(starts >= stops) | np.isnan(misfits)] = np.inf
        index = misfits.argmin()
        return misfits[index], int(starts[index]), int(stops[index])

    # All pairs of edges on a grid, then each end moved freely; and short ranges anywhere.
    edges = np.unique([*every[:: 1 << (depth // _MOST_EDGES).bit_length()], depth])
    before, after = sums[:, edges] + target[:, None], sums[:, edges]
    pairs = np.square(before).sum(0)[:, None] + np.square(after).sum(0) - 2 * np.einsum("pi,pj->ij", before, after)
    pairs[np.tril_indices(len(edges))] = np.inf
    start, stop = edges[list(np.unravel_index(np.argmin(pairs), pairs.shape))]
    for _ in range(2):
        start = best(every, np.array(stop))[1]
        stop = best(np.array(start), every)[2]
    found = [best(every, np.array(depth)), best(np.array(0), every), best(np.array([start]), np.array([stop]))]
    found += [best(every[:-length], every[length:]) for length in _SHORT_RANGES if length < depth]
    # Uniform data fits many ranges alike, of which the tail is the likeliest.
    least = min(misfit for misfit, _, _ in found)
    misfit, start, stop = next(each for each in found if each[0] <= least * 1.01 + 1e-6)
    return start, stop, misfit


def split_in_16_bits(scene: Scene, certain: bool) -> Finding | None:
    """Try the usual cuts of K. The slices' own rounding errors show in the output, whatever the merge order."""
    if scene.products is None or scene.format.is_integer or scene.products.depth < 2:
        return None
    sample = scene.sample.finite.affordable(scene.products.depth, _SPLIT_POINTS)
    if sample.variety < _FEWEST_IDENTICAL:
        return None
    terms, addends, _ = scene.products.at(sample.points, {})
    size = abs(sample.centre) + np.sqrt(np.square(terms).sum(1)) + abs(addends) + sample.noise
    if np.median(abs(sample.device - sample.centre) / size) > 0.25:
        return None
    cuts, best = _cuts(scene.products.depth), None
    for order in scene.products.orders():
        sums = _running_sums(terms[:, order]).T
        sums[1:] += addends
        for format in [scene.format] if scene.format.bits == 16 else [FLOAT16, BFLOAT16]:
            strength, finding = _best_cut(scene, sample, sums, size, cuts, format)
            if finding and (best is None or strength > best[0]):
                best = strength, finding
    # On repetitive data, a legal order's drift can correlate with the slices' errors, so only identity counts.
    return best[1] if best and (best[0] > 1 or certain or not scene.repetitive) else None


def _cuts(depth: int) -> list[tuple[int, ...]]:
    """The edges of the slices, the cuts with the most slices first."""
    cuts = set()
    for tile in (1, 8, *TILES):
        pieces = -(-depth // tile)
        lengths = {-(-pieces // count) for count in range(2, _MOST_SLICES + 1)} | {pieces // 2 or 1}
        lengths |= {1} if pieces <= _MOST_STEPS else set()
        cuts |= {(*range(0, depth, length * tile), depth) for length in lengths}
        for count in range(2, min(pieces, _MOST_SLICES // 2) + 1):
            share, spare = divmod(pieces, count)
            cuts.add((*((i * share + min(i, spare)) * tile for i in range(count)), depth))
            cuts.add((*(i * pieces // count * tile for i in range(count)), depth))
    return sorted((cut for cut in cuts if len(cut) > 2), key=lambda cut: (-len(cut), cut))


def _best_cut(
    scene: Scene, sample: Sample, sums: np.ndarray, size: np.ndarray, cuts: list[tuple[int, ...]], format: Format
) -> tuple[float, Finding | None]:
    """The finding and its strength: above 1 if it reproduces the elements, and otherwise a correlation."""

    def narrow(x: np.ndarray) -> np.ndarray:
        return convert(x, Conversion(format), to=FLOAT64)

    errors, atomic, running, wide = np.zeros((4, len(cuts), len(sample)))
    for index in range(len(cuts[0]) - 1):
        edges = np.array([cut[index : index + 2] for cut in cuts if len(cut) > index + 1])
        partials, active = sums[edges[:, 1]] - sums[edges[:, 0]], slice(len(edges))
        rounded = narrow(partials)
        errors[active] += rounded - partials
        wide[active] += rounded
        atomic[active], running[active] = narrow(atomic[active] + rounded), narrow(running[active] + partials)

    merges = {
        f"rounded to {format} and added in {format}, as atomic adds do": atomic,
        f"rounded to {format} before they were added": wide,
        f"added to a running sum that was kept in {format}": running,
    }
    outputs = np.stack([convert(x, *scene.expected.steps, to=FLOAT64) for x in merges.values()])
    identical = np.count_nonzero(abs(outputs - sample.device) <= sample.noise * (scene.format.bits > 16), axis=2)
    merge, cut = np.unravel_index(identical.argmax(), identical.shape)
    if identical.max() >= _IDENTICAL_SHARE * len(sample):
        support = f"That reproduces {identical.max()} of {len(sample)} sampled wrong elements"
        story = f"K was cut into {_slices(cuts[cut])}, whose sums were {list(merges)[merge]}"
        return 1 + identical.max(), Finding(Cause.SPLIT_K_16_BIT, story, support)

    errors, residuals = np.nan_to_num(errors / size, posinf=0, neginf=0), (sample.device - sample.centre) / size
    agreement = errors * residuals
    correlations = np.nan_to_num(agreement.sum(1) / np.sqrt(np.square(errors).sum(1) * np.square(residuals).sum()))
    # The errors must be there at their own size, not merely point the same way.
    slopes = agreement.sum(1) / np.square(errors).sum(1)
    correlations[~((slopes > 1 / _SLOPE_MARGIN) & (slopes < _SLOPE_MARGIN))] = 0
    cut = correlations.argmax()
    if correlations[cut] < max(_LEAST_CORRELATION, _SIGMAS / math.sqrt(sample.variety)):
        return 0, None
    story = f"K was cut into {_slices(cuts[cut])}, whose sums were rounded to {format} and merged in some order"
    support = f"Their errors show in {len(sample)} sampled wrong elements, with correlation {correlations[cut]:.2f}"
    return correlations[cut], Finding(Cause.SPLIT_K_16_BIT, story, support)


def _slices(cut: tuple[int, ...]) -> str:
    lengths = sorted(set(np.diff(cut[:-1]).tolist()))
    return f"{len(cut) - 1} slices of {' or '.join(map(str, lengths))}"
