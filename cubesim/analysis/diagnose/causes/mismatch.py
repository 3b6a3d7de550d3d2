"""What is known about a wrong output before any hypothesis is tried."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cubesim.analysis.diagnose.case import DiagnosedCase, Outcome
from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.terms import Products, products_of
from cubesim.analysis.diagnose.grading import ElementTolerance, spacing_at, values_at
from cubesim.formats.arrays import format_of
from cubesim.formats.catalog import Format

_SAMPLE_SIZE = 1024
_MOST_PRODUCTS = 1 << 21
_FEWEST_POINTS = 16
_REPEATS = 8


class Finding(NamedTuple):
    """A cause that fits, with what it rests on."""

    cause: Cause
    story: str
    support: str


@dataclass(frozen=True)
class Sample:
    """Some elements by flat index, in random order, with their values in float64."""

    points: np.ndarray
    device: np.ndarray
    output: np.ndarray
    centre: np.ndarray
    noise: np.ndarray  # how far `device` may lie from the value that it was rounded from, by a legal order

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: slice | np.ndarray) -> "Sample":
        return Sample(**{name: values[index] for name, values in vars(self).items()})

    @property
    def finite(self) -> "Sample":
        return self[np.isfinite(self.device + self.centre + self.noise)]

    @property
    def variety(self) -> int:
        """How many different right values there are."""
        return len(np.unique(self.centre))

    def affordable(self, depth: int, most: int) -> "Sample":
        return self[: max(_FEWEST_POINTS, min(most, _MOST_PRODUCTS // depth))]


@dataclass(frozen=True)
class Scene:
    """`wrong` marks the elements to explain, `region` is the box round them and `scores` says how far off each is."""

    case: DiagnosedCase
    device: np.ndarray
    expected: Outcome
    tolerance: ElementTolerance
    scores: np.ndarray
    wrong: np.ndarray
    region: tuple[slice, ...]

    @property
    def format(self) -> Format:
        return format_of(self.device, "device_output")

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.wrong))

    @cached_property
    def products(self) -> Products | None:
        return products_of(self.case)

    @cached_property
    def sample(self) -> Sample:
        """Of the wrong elements."""
        points = np.random.default_rng(0).choice(np.flatnonzero(self.wrong), min(self.count, _SAMPLE_SIZE), False)
        return self._sample(points)

    @cached_property
    def repetitive(self) -> bool:
        """Whether the wrong elements are sums of a few values many times over, whose roundings do not cancel."""
        if self.products is None:
            return False
        terms = self.products.at(self.sample.points[:_FEWEST_POINTS], {})[0]
        return all(len(np.unique(row)) * _REPEATS <= np.count_nonzero(row) for row in terms)

    @cached_property
    def region_sample(self) -> Sample:
        """Of the whole region, wrong or not."""
        random = np.random.default_rng(0)
        index = [random.integers(axis.start, axis.stop, _SAMPLE_SIZE) for axis in self.region]
        return self._sample(np.ravel_multi_index(index, self.device.shape))

    def with_centre(self, centre: np.ndarray) -> Outcome:
        """The outcome if the output's usual roundings are applied to other accumulators."""
        return self.case.rounded(centre, self.expected.steps, self.format)

    def _sample(self, points: np.ndarray) -> Sample:
        device, output, centre = (values_at(x, points) for x in (self.device, *self.expected[:2]))
        spacing = spacing_at(device, self.expected.steps) + self.format.is_integer
        noise = 0.5 * spacing + self.tolerance.typical_at(centre, points)
        return Sample(points, device, output, centre, noise)
