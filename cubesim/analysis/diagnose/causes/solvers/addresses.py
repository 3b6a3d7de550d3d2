"""Find where in an operand the values lie that the device read: at an offset, or along another stride."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.guess import Buffer, Guess, buffers_of, misreading, with_all
from cubesim.analysis.diagnose.causes.guesses.walks import Walk, in_memory, walked
from cubesim.analysis.diagnose.causes.hypothesis import FITTED, Hypothesis, is_island
from cubesim.analysis.diagnose.causes.mismatch import FRACTAL, TILE_SIZES, Patch, finite, rms
from cubesim.analysis.diagnose.causes.solvers.correlations import centred, slope
from cubesim.analysis.diagnose.causes.solvers.readings import Reading, readings
from cubesim.analysis.diagnose.subject import values_at
from cubesim.formats.blocks import round_up
from cubesim.ops.compose.variants import steps
from cubesim.ops.invocation import Invocation
from cubesim.report.display import counted

_FEWEST_ESTIMATES, _SCREENED = 32, 2048
_WINDOW = 1 << 17  # elements of the operand that are looked through
_SIGMAS = 5.5
_LEAST_LEAN = 0.2
_SHORTLIST, _MOST_TRIED, _MOST_SHIFTS = 24, 10, 3
_ALIGNMENTS = (8, 16, 32, 64, 128, 256)
_FRACTAL_GAPS = (*range(-16, 0), *range(1, 17), -32, 32, -64, 64)  # rows, between columns of fractals
_MOST_TILES, _MOST_EDGES = 64, 512
_TILE_GAINS = (0, 0.5, 2, 4)  # a tile's offset is left out, or counted in bytes for elements or the reverse


def misread_operands(patch: Patch) -> Iterator[Hypothesis]:
    """A walk that leaves the buffer may have met anything there, so it also comes with its correlation alone."""
    mismatch, invocation = patch.mismatch, patch.mismatch.invocation
    for reading in (each for each in readings(patch) if len(each.addresses) >= _FEWEST_ESTIMATES):
        buffer = reading.buffer
        # Operands of one shape, such as a cosine and a sine, may share their addressing.
        alike = tuple(each for each in buffers_of(invocation) if each.array.shape == buffer.array.shape)
        memory = _Memory(reading)
        walks = memory.best_walks()
        for walk, buffers in itertools.product(walks, (alike, (buffer,)) if len(alike) > 1 else ((buffer,),)):
            cause, explanation = _described(patch, buffers, walk)
            guess = Guess(
                _cause_for(invocation, buffer, cause), explanation, freedom=FITTED, second_choice=walk.tile > 1
            )
            for beyond in ("zeros", "wrap", "clip") if _overruns(reading, walk) else ("wrap",):
                changes = partial(with_all, buffers, walked, walk, beyond)
                yield replace(guess, changes=changes).hypothesis(mismatch)
        if found := _correlated(patch, reading, memory, walks):
            cause, explanation, support = found
            yield Hypothesis(_cause_for(invocation, buffer, cause), explanation, support=support)


def _cause_for(invocation: Invocation, buffer: Buffer, cause: Cause) -> Cause:
    """A scale or a bias that is misread has a cause of its own. In a composition, the step that takes it says which."""
    for call in (each.first for each in steps(invocation.call.tape)) if invocation.call.tape else (invocation,):
        for own in (each for each in buffers_of(call) if np.may_share_memory(each.array, buffer.array)):
            return misreading(call, own, cause)("", walked).cause
    return cause


def _overruns(reading: Reading, walk: Walk) -> bool:
    used = walk.addresses(reading.addresses)
    return used.min() < 0 or used.max() >= reading.buffer.array.size


def _correlated(patch: Patch, reading: Reading, memory: "_Memory", walks: list[Walk]) -> tuple[Cause, str, str] | None:
    """A cause, its explanation and its support, in case no walk reproduces the patch."""
    # Terms that are replaced, and not added to, make the errors lean against the right values.
    if slope(centred(finite(patch.unrounded)), centred(patch.error))[0] > -_LEAST_LEAN:
        return None
    shifts, own = memory.shifts, reading.addresses
    # A walk that meets a few values again and again has few chances to be wrong.
    walks = [each for each in walks if len(np.unique(each.addresses(own))) > len(own) / 4 or each.stored]
    if walks and (not walks[0].shift or (len(shifts) < 2 and _overruns(reading, walks[0]))):
        sigmas = memory.sigmas(walks[0])
        support = f"The sampled errors follow the values there, by {sigmas:.0f} standard errors, but not all."
        return (*_described(patch, (reading.buffer,), walks[0]), support)
    if len(shifts) > 1:
        places = " or ".join(f"{shift:+}" for shift in shifts)
        explanation = f"Runs of {reading.buffer.name} were read from elsewhere in it: {places} elements away"
        return Cause.WRONG_STRIDE, explanation, "The sampled errors follow the values there."
    return None


class _Memory:
    """The part of an operand round a reading's addresses. Both are centred, and their outliers are clipped."""

    def __init__(self, reading: Reading) -> None:
        x = in_memory(reading.buffer.array)
        self.shape, self.size, self.half = x.shape, x.size, reading.half
        self.start = max(0, min(int(reading.addresses[0]) - _WINDOW // 2, x.size - _WINDOW))
        near = reading.addresses < self.start + _WINDOW
        self.addresses, estimates = reading.addresses[near], _standardised(reading.estimates[near])
        # What a column has in common, as from a bias, would be found in any row.
        _, columns, counts = np.unique(self.addresses % x.shape[-1], return_inverse=True, return_counts=True)
        self.estimates = estimates - (np.bincount(columns, estimates) / counts * (counts >= 4))[columns]
        window = _standardised(finite(values_at(x, np.arange(self.start, min(self.start + _WINDOW, x.size)))))
        self.values = np.pad(window, 1)  # with a zero for all that lies beyond

    def sigmas(self, walk: Walk, some: slice = slice(None)) -> float:
        """By how many standard errors the values that a walk meets correlate with the estimates."""
        own = self.addresses[some]
        used = walk.addresses(own)
        terms = self.estimates[some] * self.values.take(used - self.start + 1, mode="clip") * (used != own)
        return float(terms.sum() / math.sqrt(terms @ terms + 1e-9))

    def best_walks(self) -> list[Walk]:
        some = slice(None, None, 1 + len(self.addresses) // _SCREENED)
        likely = sorted(dict.fromkeys(self._usual_walks()), key=lambda walk: -self.sigmas(walk, some))[:_SHORTLIST]
        likely += self._walks_that_shift(self.shifts[0]) if self.shifts else ()
        scores = {walk: self.sigmas(walk) for walk in likely}
        least = max(_SIGMAS, 0.8 * max(scores.values(), default=0))
        return sorted((walk for walk in scores if scores[walk] >= least), key=lambda walk: -scores[walk])[:_MOST_TRIED]

    @cached_property
    def shifts(self) -> list[int]:
        """The best few distances at which values lie that correlate with the estimates."""
        first = int(self.addresses[0])
        estimates = np.bincount(self.addresses - first, self.estimates)
        length = 1 << (len(estimates) + len(self.values)).bit_length()
        sums = np.fft.irfft(np.fft.rfft(self.values[1:], length) * np.fft.rfft(estimates, length).conj(), length)
        sums[first - self.start] = 0
        peaks = np.argpartition(-sums, _MOST_SHIFTS)[:_MOST_SHIFTS]
        shifts = ((peaks + len(estimates)) % length - len(estimates) + self.start - first).tolist()
        scores = {shift: self.sigmas(Walk(shift=shift)) for shift in shifts}
        least = max(_SIGMAS, max(scores.values()) / 3)
        return sorted((shift for shift in shifts if scores[shift] >= least), key=lambda shift: -scores[shift])

    def _axes(self) -> Iterator[tuple[int, int]]:
        """Strides and extents: of each axis alone, and together with the outer ones."""
        units = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        axes = [*zip(units, self.shape, strict=True), *((unit, self.size // unit) for unit in units)]
        return (each for each in dict.fromkeys(axes) if each[1] > 1)

    def _usual_walks(self) -> Iterator[Walk]:
        for unit, extent in self._axes():
            index = self.addresses // unit % extent
            if index.min() == index.max():
                continue  # that is a shift
            for start in {0, int(index.min()) // 8 * 8}:
                yield from (Walk(unit, extent, step, start=start) for step in self._strides(unit))
            if unit * extent == self.size:
                yield from (Walk(unit, step=step, stored=True) for step in self._strides(unit) if step > unit)
            if unit == 1 and FRACTAL < extent < self.size:
                yield from (Walk(1, extent, FRACTAL + rows * extent, FRACTAL) for rows in _FRACTAL_GAPS)
            for tile in (tile for tile in TILE_SIZES if tile < extent):
                yield from (Walk(unit, extent, int(tile * unit * gain), tile) for gain in _TILE_GAINS)

    def _strides(self, unit: int) -> list[int]:
        if unit == 1:
            return [0, 2]
        rows = unit // self.shape[-1]
        padded = {round_up(x, size) * unit // x for x in (unit, rows, self.shape[-1]) for size in _ALIGNMENTS}
        near = {*range(max(unit - 32, 0), unit + 33), *range(0, min(4 * unit, 1024) + 1, 8)}
        return sorted({*padded, *near, *self.shape, 1, unit // 2, 2 * unit, 4 * unit} - {unit})

    def _walks_that_shift(self, shift: int) -> Iterator[Walk]:
        """All that give this shift in the part of the reading which shows it."""
        yield Walk(shift=shift)
        if self.half:
            yield Walk(1, self.shape[-1], shift=shift, start=self.half.start, stop=self.half.stop)
        terms = self.estimates * self.values.take(self.addresses + shift - self.start + 1, mode="clip")
        middle = int(self.addresses[np.argmax(np.cumsum(terms) >= terms.sum() / 2)])
        for unit, extent in self._axes():
            for start, stop in _ranges_that_show(self.addresses // unit % extent, terms):
                if stop < extent or start * unit != -shift:  # or else the walk starts again
                    yield Walk(unit, extent, unit, shift=shift, start=start, stop=min(stop, extent))
            index = middle // unit % extent
            if index and not shift % index and unit + shift // index >= 0 and unit > 1:
                yield Walk(unit, extent, unit + shift // index)
            for tiles, gain in itertools.product(range(1, _MOST_TILES), _TILE_GAINS):
                tile = shift / tiles / (gain - 1) / unit
                if tile > 1 and tile.is_integer() and index // tile == tiles and (not gain or extent > 2 * tile):
                    yield Walk(unit, extent, int(tile * unit * gain), int(tile))


def _ranges_that_show(index: np.ndarray, terms: np.ndarray) -> Iterator[tuple[int, int]]:
    """The range of an index in which the terms have a mean, if that is not all; also with aligned edges."""
    first = int(index.min())
    counts, sums = (np.append(0, np.cumsum(np.bincount(index - first, x))) for x in (None, terms))
    for size in (size for size in (1, 8, 32) if 1 < len(sums) // size <= _MOST_EDGES):
        edges = np.unique(np.clip(np.arange(-(first % size), len(sums) + size, size), 0, len(sums) - 1))
        gains, spans = (x[edges] - x[edges, None] for x in (sums, counts))
        start, stop = edges[list(np.unravel_index(np.argmax(finite(gains / np.sqrt(spans))), gains.shape))]
        if 0 < counts[stop] - counts[start] < 0.9 * counts[-1]:
            yield (first + start) // size * size, round_up(first + int(stop), size)


def _standardised(x: np.ndarray) -> np.ndarray:
    x = x - np.median(x)
    limit = 3 * np.percentile(abs(x), 75) or np.inf
    x = np.clip(x, -limit, limit)
    return finite((x - x.mean()) / rms(x))


def _described(patch: Patch, buffers: tuple[Buffer, ...], walk: Walk) -> tuple[Cause, str]:
    name, shape = " and ".join(each.name for each in buffers), in_memory(buffers[0].array).shape
    axis = max(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) == walk.unit)
    lines = {len(shape) - 1: "columns", len(shape) - 2: "rows"}.get(axis, f"indices along axis {axis}")
    mismatch, own = patch.mismatch, walk.tile * walk.unit
    if walk.stored:
        return Cause.WRONG_STRIDE, f"The {lines} of {name} {walk.pitches('elements')}"
    if walk.shift:
        distance = f"{counted(abs(walk.shift), 'element')} {'further on' if walk.shift > 0 else 'back'}"
        if walk.extent > 1:
            place = f"For its {lines} {walk.start}:{walk.stop}"
            is_half = 2 * (walk.stop - walk.start) == walk.extent and not patch.product and not is_island(mismatch)
            return (
                Cause.WRONG_OFFSET if is_half else Cause.STALE_BUFFER,
                f"{place}, the buffer of {name} held the values that lie {distance}",
            )
        if not patch.product and is_island(mismatch):
            return Cause.STALE_BUFFER, f"The buffer of {name} held the values that lie {distance}"
        return Cause.WRONG_OFFSET, f"The values of {name} were read from {distance}"
    if walk.unit == 1 and walk.tile == FRACTAL and (rows := (walk.step - own) / walk.extent).is_integer():
        return (
            Cause.WRONG_STRIDE,
            f"Each 16 columns of {name} were read {rows:+g} rows off, as at a wrong fractal stride",
        )
    if walk.tile > 1:
        tiles = f"Each {own} elements" if walk.extent > shape[axis] else f"Each {walk.tile} {lines}"
        if not walk.step:
            return Cause.WRONG_OFFSET, f"{tiles} of {name} were read from the first ones: an offset is lost, or wraps"
        return Cause.WRONG_OFFSET, f"{tiles} of {name} were read {walk.step} elements apart, not {own}"
    layout = dict(zip(mismatch.roles.factors, mismatch.roles.layouts, strict=False)).get(name, "matrix")
    is_batch = axis < {"matrix": len(shape) - 2, "image": 1, "filter": 0}[layout]
    start = f", from {walk.start} on," if walk.start else ""
    lines = f"batches (axis {axis})" if is_batch else lines
    explanation = f"The {lines} of {name}{start} were read {walk.step} elements apart, not {own}"
    return Cause.WRONG_BATCH if is_batch else Cause.WRONG_STRIDE, explanation
