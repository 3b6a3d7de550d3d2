"""Is a result as close to float64 as the legal ones, in size and in bias, in every element, row, column and tile?

Each limit is the larger of what a legal result errs by in that very place, and of what it may err by anywhere, judging
by the spread of its errors; times a margin. Every further legal result that is admitted can only raise the limits.
"""

import math
from typing import NamedTuple

import numpy as np

from cubesim.analysis.diagnose.groups import Chunk, Grouping, chunks_of_tiles, group_sums, groupings
from cubesim.analysis.diagnose.noise import Allowance, Errors, count_errors, drop_infinite, in_float32, size_bits
from cubesim.analysis.diagnose.subject import differing, values_at
from cubesim.formats.arrays import format_of

_ELEMENT_MARGIN, _OWN_ELEMENT_MARGIN, _GROUP_MARGIN = 2.5, 4, 1.5
# Errors as small as float32's, or as large as cancellation makes them, vary more from one correct kernel to the next.
_CANCELLED, _CANCELLED_MARGIN = 0.04, 2
_FLOAT32_NOISE, _FLOAT32_MARGIN = 2.0**-15, 3
_DRIFT, _SIGMAS = 0.1, 5  # a bias is a mean above this share of the noise, plus so many standard errors
_SAMPLED_GROUPS, _FEWEST_FOR_QUANTILES = 1 << 10, 10
_MOST_OVER_NORM = 32
_GROSS, _LONE_MARGIN = 0.25, 1.25
_FEWEST_FOR_BULK, _ALIKE = 1000, 1.15
_FEWEST_FOR_GAIN = 8
_ERRING_MARGIN, _ERRING_SHARE, _FEWEST_ERRING = 2, 0.005, 8


class Failure(NamedTuple):
    """Where a result is worst, and by how many times it exceeds the limit there."""

    place: str  # "element", or a grouping's name
    biased: bool
    ratio: float
    beyond: int  # elements that are beyond their own limit
    gross: int  # those of them that are off by much of their size


class _Samples:
    """Samples of the errors of one way to the result, on these operands or on ones like them."""

    def __init__(self) -> None:
        self.sizes, self.units = np.zeros(0), np.zeros(0)
        self.largest = 0.0  # its last `level`
        self.groups: dict[Grouping, list[np.ndarray]] = {}

    def reach(self, kind: Grouping, figures: np.ndarray) -> np.ndarray:
        """Take in one more sample of each group's figures, and say how large each figure may be in any group."""
        flat = figures.reshape(len(figures), -1)
        picked = np.random.default_rng(0).permutation(flat.shape[1])[:_SAMPLED_GROUPS]
        self.groups.setdefault(kind, []).append(flat[:, picked])
        return np.array([_reach(x) for x in np.concatenate(self.groups[kind], 1)], np.float32).reshape(-1, 1, 1, 1)

    def level(self, last_place: np.ndarray | float) -> float:
        """About the largest error of an ordinary element."""
        erring = self.sizes > 0
        if not erring.any():
            return 0
        # Noise far below the last place shows in few elements, and their share tells its size.
        faint = min(_reach(self.sizes[erring]), 8 * float(np.mean(erring) * np.median(last_place / self.units)))
        weights = np.square(self.units[erring] / self.units[erring].max())
        in_norm = math.sqrt(np.average(np.square(self.sizes[erring]), weights=weights))
        return min(max(faint, _reach(self.sizes)), _MOST_OVER_NORM * in_norm)


class Closeness:
    """The limits for one output. All arrays are [matrices, rows, columns]."""

    def __init__(self, errors: Errors, allowance: Allowance, device: np.ndarray) -> None:
        self.errors, self.device, self._kinds = errors, device, groupings(device.shape)
        self._format = format_of(device, "the output")
        self.allow(allowance)
        self._level, self._erring = 0.0, 0
        self._largest = np.zeros(device.shape, np.uint16)  # the legal errors, as `size_bits`
        # For each grouping, what may be expected of [(size, upward, outward), *groups].
        self._legal_figures: dict[Grouping, np.ndarray] = {}
        self._simulated_figures: dict[Grouping, np.ndarray] = {}
        self._samples: dict[str, _Samples] = {}
        self._points = errors.sample()
        self._legal_gain = 0.0

    def allow(self, allowance: Allowance) -> None:
        self._allowance, self.device_errors = allowance, self.errors.of(self.device, allowance)

    def admit(self, result: np.ndarray, route: str = "", errors: Errors | None = None) -> None:
        """Raise the limits to those of a route's result, or the simulation's. `errors` is for other operands."""
        errors, samples = errors or self.errors, self._samples.setdefault(route, _Samples())
        found = errors.of(result, Allowance())
        if route and self._is_unlike(found):
            return
        for chunk in chunks_of_tiles(found.shape):
            np.maximum(self._largest[chunk], size_bits(drop_infinite(found[chunk])), out=self._largest[chunk])
        self._erring = max(self._erring, count_errors(found))
        relative, weights = self._weighted(found, errors)
        chance = _SIGMAS * math.sqrt(np.square(relative * weights).sum()) + _GROUP_MARGIN * math.sqrt(
            np.sum(relative**2 * weights)
        )
        self._legal_gain = max(self._legal_gain, float(chance))
        samples.sizes = np.append(samples.sizes, abs(values_at(found, self._points)))
        samples.units = np.append(samples.units, np.nan_to_num(errors.units_at(self._points), nan=1, posinf=1))
        last_place = 1.0 if self._format.is_integer else samples.units * 2.0**-self._format.fraction_bits
        samples.largest = samples.level(last_place)
        self._level = max(self._level, samples.largest)
        for kind, figures in zip(self._kinds, self._figures(found, errors, self._kinds), strict=True):
            expected = np.maximum(figures[1:], samples.reach(kind, figures[1:]))
            for known in (self._legal_figures,) if route else (self._legal_figures, self._simulated_figures):
                known[kind] = np.maximum(expected, known.get(kind, 0))

    def failure(self) -> Failure | None:
        worst, beyond, gross = 0.0, 0, 0
        for chunk in chunks_of_tiles(self.device.shape):
            ratios = self._element_ratios(chunk)
            worst, sizes = max(worst, float(ratios.max())), abs(in_float32(self.device_errors[chunk][ratios > 1]))
            beyond, gross = (
                beyond + sizes.size,
                gross + int(np.count_nonzero(sizes > max(_GROSS, 4 * self._element_limit))),
            )
        erring = count_errors(self.device_errors)
        found = [("element", False, worst), ("output", False, erring / self._most_erring)]
        found.append(("output", True, self._gain_ratio()))
        for kind, figures in zip(self._kinds, self._figures(self.device_errors, self.errors, self._kinds), strict=True):
            size, *biases = self._group_ratios(kind, figures).max((1, 2, 3)).tolist()
            found.append((kind.name, max(biases) > size, max(size, *biases)))
        place, biased, ratio = max(found, key=lambda each: each[2])
        return Failure(place, biased, float(ratio), beyond, gross) if ratio > 1 else None

    def wrong(self) -> np.ndarray:
        """The elements beyond their limits, then all that differ in the smallest groups that fail without those."""
        shape = self.device.shape
        wrong = np.empty(shape, bool)
        for chunk in chunks_of_tiles(shape):
            wrong[chunk] = self._element_ratios(chunk) > 1
        changed = differing(self.device, self.errors.simulated)
        for kind in self._kinds:
            (figures,) = self._figures(self.device_errors, self.errors, [kind], wrong)
            wrong |= changed & kind.spread(self._group_ratios(kind, figures).max(0) > 1, shape)
        erring = changed & (size_bits(self.device_errors) != 0)
        if not wrong.any() or np.count_nonzero(erring & ~wrong) > self._most_erring:
            wrong |= erring
        return wrong if wrong.any() else changed

    @property
    def noise(self) -> float:
        """About three standard deviations of a correct result before its last rounding, in the errors' unit."""
        return 3 / _SIGMAS * self._samples[""].largest + 2 * self._allowance.relative

    @property
    def is_blind(self) -> bool:
        """Whether the simulation itself has lost nearly every digit, so that anything is as close as it is."""
        sizes = self._samples[""].sizes
        return bool(sizes.size) and _bulk(sizes) > _GROSS / 2 and self._format.bits >= 16

    @property
    def is_ill_conditioned(self) -> bool:
        """Whether cancellation costs most of the simulation's elements more than their own rounding does."""
        sizes = self._samples[""].sizes
        return bool(sizes.size) and _bulk(sizes) > 2.0 ** -(self._format.fraction_bits + 1)

    def _is_unlike(self, route_errors: np.ndarray) -> bool:
        """Whether most of the output has the simulation's error and not this far greater one, so took no such route."""
        if len(self._points) < _FEWEST_FOR_BULK or self._format.is_integer:
            return False
        route, device = (_bulk(abs(values_at(x, self._points))) for x in (route_errors, self.device_errors))
        simulated, last_place = _bulk(self._samples[""].sizes), 2.0**-self._format.fraction_bits
        if self.is_ill_conditioned:  # its errors need not be alike anywhere
            return False
        is_noisier = route > 2 * simulated + max(last_place / 8, _FLOAT32_NOISE)
        return is_noisier and device < _ALIKE * simulated + last_place / 64

    @property
    def _margin(self) -> float:
        if not self._allowance.relative:
            return 1
        has_cancelled = self._format.bits >= 16 and self._samples[""].largest > _CANCELLED
        return _FLOAT32_MARGIN if self._level < _FLOAT32_NOISE else _CANCELLED_MARGIN if has_cancelled else 1

    @property
    def _most_erring(self) -> float:
        """How many elements may be other than a rounding of the exact value, which measures the faintest noise."""
        return self._margin * _ERRING_MARGIN * self._erring + max(_FEWEST_ERRING, _ERRING_SHARE * self.device.size)

    @property
    def _element_limit(self) -> float:
        """A few elements may be the wrong neighbour of the exact value, even if the simulation's never are."""
        strict = self._format.is_integer or not self._allowance.relative
        neighbour = 0 if strict else 2.0 ** -(self._format.fraction_bits + 1)
        return max(self._margin * _ELEMENT_MARGIN * self._level, neighbour)

    def _gain_ratio(self) -> float:
        """A common factor, over its limit. Where values are heavy-tailed, only the large ones show it."""
        relative, weights = self._weighted(self.device_errors, self.errors)
        if self._format.is_integer or not 0 < np.square(weights).sum() < 1 / _FEWEST_FOR_GAIN:
            return 0
        return abs(np.sum(relative * weights)) / (
            self._margin * self._legal_gain + 2.0 ** -(self._format.fraction_bits + 2)
        )

    def _weighted(self, found: np.ndarray, errors: Errors) -> tuple[np.ndarray, np.ndarray]:
        """At the sampled points: the errors relative to the reference, and its squares as weights that sum to 1."""
        reference = values_at(errors.reference, self._points)
        relative = values_at(found, self._points) * errors.units_at(self._points) / reference
        kept = np.isfinite(relative)
        weights = np.square(reference[kept] / abs(reference[kept]).max(initial=0))
        return relative[kept], weights / weights.sum()

    def _element_ratios(self, chunk: Chunk) -> np.ndarray:
        own = self._margin * _OWN_ELEMENT_MARGIN * in_float32(self._largest[chunk])
        return _ratios(abs(in_float32(self.device_errors[chunk])), np.maximum(own, _LONE_MARGIN * self._element_limit))

    def _figures(
        self, found: np.ndarray, errors: Errors, kinds: list[Grouping], left_out: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """For each group: its count, and its errors' RMS and the sizes of their means upward and away from zero.

        Errors count up to the element limit, so that one element neither condemns nor excuses a group.
        """
        limit = np.float32(self._element_limit or 1)

        def terms(chunk: Chunk) -> list[np.ndarray]:
            kept = (np.ones(found[chunk].shape, bool) if left_out is None else ~left_out[chunk]).astype(np.float32)
            upward = np.clip(in_float32(found[chunk]) / limit, -1, 1) * kept
            return [kept, upward * upward, upward, upward * errors.signs(chunk)]

        figures = group_sums(found.shape, kinds, terms) if kinds else []
        for each in figures:
            each[1:] = abs(each[1:]) / np.maximum(each[0], 1)
            each[1] = np.sqrt(each[1])
            each[1:] *= np.float32(self._element_limit)
        return figures

    def _group_ratios(self, kind: Grouping, figures: np.ndarray) -> np.ndarray:
        count, legal, simulated = np.maximum(figures[0], 1), self._legal_figures[kind], self._simulated_figures[kind]
        limits = np.empty_like(legal)
        # In any group, two elements may be as far off as one may be.
        limits[0] = np.hypot(self._margin * _GROUP_MARGIN * legal[0], self._element_limit * np.sqrt(2 / count))
        # A noisy route excuses no bias in a result that has less noise.
        noise = np.clip(figures[1], simulated[0], legal[0])
        share = _ratios(noise, legal[0])
        bias, chance = np.maximum(simulated[1:], legal[1:] * share), _SIGMAS * noise / np.sqrt(count)
        for line in self._kinds if kind.name in ("matrix", "output") else ():
            if line.name in ("row", "column"):  # its errors may move together, and then count as one
                lines = np.maximum(count / math.prod(line.steps(self.device.shape)), 1)
                chance = np.maximum(chance, share * np.median(self._legal_figures[line][1:]) / np.sqrt(lines))
        chance = chance + _DRIFT * np.minimum(figures[1], noise)
        limits[1:] = self._margin * (_GROUP_MARGIN * bias + chance) + 2 * self._element_limit / count
        return _ratios(figures[1:], limits)


def _ratios(found: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.where(found > 0, found / limits, 0)


def _bulk(sizes: np.ndarray) -> float:
    """The mean but for the largest tenth."""
    return float(np.minimum(sizes, np.quantile(sizes, 0.9)).mean())


def _reach(values: np.ndarray) -> float:
    """Five standard deviations above the mean if they are normal, whatever a few outliers among them do."""
    if values.size < _FEWEST_FOR_QUANTILES:
        return float(values.max(initial=0))
    middle, high = np.quantile(values, (0.5, 0.9))
    return float(middle + 4 * (high - middle))
