"""Hypotheses that the sums were right, and something happened to them on the way out."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.case import Hypothesis, Outcome
from cubesim.analysis.diagnose.causes.arguments import layouts_for, stored_as
from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.mismatch import Sample, Scene
from cubesim.formats.arrays import bits_of
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FORMATS, INT32, Rounding
from cubesim.formats.convert import widen
from cubesim.formats.rounding import Conversion

_DIRECTIONS = {
    Rounding.TRUNCATE: "truncated toward zero",
    Rounding.FLOOR: "rounded down",
    Rounding.CEIL: "rounded up",
}
_LIMITS = {limit for format in FORMATS if format.bits >= 8 for limit in (format.min_value, format.max_value)}
_FITTED = 16  # bits of freedom in one number that is read off the data
_FEWEST_VALUES = 4
_OFFSET_VOTERS, _MOST_MATCHES = 12, 1 << 14


def other_casts(scene: Scene) -> Iterator[Hypothesis]:
    case, (_, centre, steps, _) = scene.case, scene.expected
    if scene.format == INT32 and abs(scene.sample.output).max() > INT32.max_value // 2:

        def wrapped() -> Outcome:
            return scene.with_centre(case.call.reference().astype(np.int64).astype(np.int32))

        yield Hypothesis(Cause.SATURATED_OUTPUT, "The sum wrapped round where int32 should saturate", predict=wrapped)
    if scene.format.is_integer:
        return

    def by(cause: Cause, story: str, *others: Conversion) -> Hypothesis:
        return Hypothesis(cause, story, predict=lambda: case.rounded(centre, others, scene.format))

    if steps and case.has_centre:
        for index, step in enumerate(steps):
            for mode, words in _DIRECTIONS.items():
                story = f"The cast to {step.format} {words} instead of rounding to nearest"
                yield by(
                    Cause.TRUNCATED_OUTPUT, story, *steps[:index], replace(step, rounding=mode), *steps[index + 1 :]
                )
        if steps[0].format != scene.format:
            yield by(Cause.OUTPUT_PRECISION, f"The result was never rounded to {steps[0].format}", *steps[1:])
    if steps:
        saturating = not steps[0].saturate
        story = f"Overflow {'saturates' if saturating else 'does not saturate'} at {steps[0].format.max_value:g}"
        yield by(Cause.SATURATED_OUTPUT, story, *(replace(step, saturate=saturating) for step in steps))
    for format in (FLOAT16, BFLOAT16):
        if format != scene.format and scene.format.bits >= 16:
            yield by(Cause.OUTPUT_PRECISION, f"The result passed through {format}", Conversion(format), *steps)


def clamps(scene: Scene) -> Iterator[Hypothesis]:
    sample = scene.sample
    inward = sample[np.isfinite(sample.device)]
    highs, lows = inward.device[inward.device < inward.output], inward.device[inward.device > inward.output]
    high, low = highs.max() if highs.size else np.inf, lows.min() if lows.size else -np.inf
    if low >= high or (highs != high).any() or (lows != low).any() or not len(inward):
        return
    values = widen(scene.device)
    if np.any(values > high) or np.any(values < low):
        return
    story = f"The output was clamped to [{low:g}, {high:g}]"
    if (low, high) == (0, np.inf):
        story = "Negative results are zero, as after a ReLU"
    limits = [limit for limit in (low, high) if np.isfinite(limit) and limit]
    well_known = all(limit in _LIMITS for limit in limits)
    if np.all(values == values.flat[0]) and not (limits and well_known):
        return  # a fill value
    yield Hypothesis(
        Cause.SATURATED_OUTPUT,
        story,
        predict=lambda: scene.with_centre(np.clip(widen(scene.expected.centre), low, high)),
        freedom=4 if well_known else _FITTED * len(limits),
    )


def unwritten(scene: Scene) -> Iterator[Hypothesis]:
    sample = scene.sample
    codes, first, counts = np.unique(bits_of(scene.device).flat[sample.points], return_index=True, return_counts=True)
    code, value = codes[counts.argmax()], sample.device[first[counts.argmax()]]
    usual = value == 0 or np.isnan(value) or len(set(code.tobytes())) == 1 < code.itemsize
    if np.isinf(value) or not (usual or _varied(sample)):
        return
    fill = np.full(scene.device.shape, code).view(scene.device.dtype)
    story = f"The wrong elements all hold {value:g} (0x{code:0{2 * code.itemsize}X}), as if never written"
    if np.isnan(value):
        story += ", or computed from padding that was never cleared"
    # Chance does not put a fill value in many places, however near the right ones it may be.
    freedom = -_FITTED if usual else _FITTED
    yield Hypothesis(Cause.UNWRITTEN_OUTPUT, story, predict=lambda: Outcome(fill, fill, ()), freedom=freedom)


def gains(scene: Scene) -> Iterator[Hypothesis]:
    if not _varied(scene.sample):
        return
    # The right elements around the wrong ones narrow a small gain down.
    for gain in dict.fromkeys(_gain(sample.finite) for sample in (scene.region_sample, scene.sample)):
        if gain and abs(gain - 1) > scene.tolerance.worst * scene.tolerance.own:
            predict = partial(lambda gain: scene.with_centre(widen(scene.expected.centre) * gain), gain)
            story = f"The output is {gain:.8g} times what it should be"
            yield Hypothesis(Cause.CONSTANT_GAIN, story, predict=predict, freedom=_FITTED)


def _gain(sample: Sample) -> float | None:
    """The shortest decimal among the factors that the most elements agree with."""
    sample = sample[sample.centre != 0]
    if not len(sample):
        return None
    ratios = sample.device / sample.centre
    slack = sample.noise / abs(sample.centre)
    lows, highs = np.sort(ratios - slack), np.sort(ratios + slack)
    ended = np.searchsorted(highs, lows)
    best = np.argmax(np.arange(len(lows)) - ended)
    low, high = lows[best], highs[ended[best]]
    guesses = [float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18)]
    return next((guess for guess in guesses if low <= guess <= high), guesses[-1])


def _varied(sample: Sample) -> bool:
    return sample.variety >= _FEWEST_VALUES


def other_arrangements(scene: Scene) -> Iterator[Hypothesis]:
    device = scene.device
    if not np.ptp(bits_of(scene.expected.output)):
        return
    role = "image" if scene.case.image_rank and device.ndim > 2 else "matrix"
    for layout, blocked in layouts_for(device, role).items():
        cause = Cause.FRACTAL_OUTPUT if blocked else Cause.TRANSPOSED_OUTPUT
        story = "The output is transposed" if layout == "transposed" else f"The output is in layout {layout}"
        c0 = 16 if layout == "L0C" else 256 // scene.format.bits
        yield Hypothesis(cause, story, predict=partial(_moved, scene, partial(stored_as, layout, c0=c0)))
    if role == "image" and scene.format.bits == 32:
        move = partial(stored_as, layout, c0=16)
        yield Hypothesis(Cause.FRACTAL_OUTPUT, f"{story}, with C0 = 16", predict=partial(_moved, scene, move))
    if _varied(scene.sample) and (offset := _commonest_offset(scene)):
        steps = np.array(np.unravel_index(abs(offset), device.shape)) * np.sign(offset)
        story = f"The wrong elements hold the results that belong {steps.tolist()} further on ({offset:+} elements)"
        move = partial(np.roll, shift=-offset)
        yield Hypothesis(Cause.MISPLACED_OUTPUT, story, predict=partial(_moved, scene, move), freedom=2 * _FITTED)


def _moved(scene: Scene, move: Callable[[np.ndarray], np.ndarray]) -> Outcome:
    output, centre, steps, _ = scene.expected
    return Outcome(move(output), move(centre), steps, move)


def _commonest_offset(scene: Scene) -> int:
    """Look up a few of the device's values in the right output."""
    centre, sample = widen(scene.expected.centre).reshape(-1), scene.sample.finite[:_OFFSET_VOTERS]
    votes: Counter[int] = Counter()
    for point, value, noise in zip(sample.points, sample.device, sample.noise, strict=True):
        matches = np.flatnonzero((centre >= value - noise) & (centre <= value + noise))
        if len(matches) <= _MOST_MATCHES:
            votes.update((matches - point).tolist())
    offset, count = max(votes.items(), key=lambda vote: (vote[1], -abs(vote[0])), default=(0, 0))
    return offset if count >= _FEWEST_VALUES else 0
