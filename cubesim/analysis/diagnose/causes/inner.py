"""A mismatch in terms of matrix products: the call's own, or those of a step inside a composition."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from cubesim.analysis.diagnose.causes.mismatch import Matrix, Mismatch, Patch, finite, rms
from cubesim.analysis.diagnose.subcalls import Room, Subcalls
from cubesim.analysis.diagnose.subject import values_at
from cubesim.errors import CubeSimError
from cubesim.formats.convert import cast, widen
from cubesim.ops.compose.variants import Step, later_steps, steps

_MOST_PRODUCTS = 1 << 16
_MOST_INVERTED = 1 << 17  # elements, of which a dozen float64 arrays are held
_MOST_STEPS = 3
_REACHES = (1 / 64, 1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 16, 64)  # in standard deviations of the step's result
_REFINEMENTS = 10


class Inner(NamedTuple):
    """What the device must have had after one step. The mismatch shares the output's `wrong`."""

    place: str
    mismatch: Mismatch
    ambiguous: np.ndarray  # several values give the device's output, as on both sides of GELU's dip; or none does


def with_products(mismatch: Mismatch) -> Mismatch:
    """The call's matrix products, or those of a composition's last step, if they do give the expected output."""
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


def inner_steps(mismatch: Mismatch) -> Iterator[Inner]:
    """The last few steps of a composition that sum, if only elementwise ones follow; and a last one with a formula."""
    invocation, shape = mismatch.invocation, mismatch.expected.shape
    if (tape := invocation.call.tape) is None or tape.writes or mismatch.wrong.size > _MOST_INVERTED:
        return
    found: list[Step] = []
    for step in steps(tape):
        call = step.first.call
        is_last = step.positions == (len(tape.entries) - 1,)
        solvable = call.plan.depth > 1 or (is_last and call.roles.approximate)
        if len(step.positions) == 1 and call.plan.shape == shape and solvable and not call.roles.outputs:
            found = [step, *found[: _MOST_STEPS - 1]]
    for step in found:
        with suppress(CubeSimError):  # a later step takes no float64
            later = partial(lambda later, x: invocation.pick_reference(later(x)), later_steps(tape, step.positions[0]))
            if inner := _before(mismatch, step, later):
                yield inner


def _before(mismatch: Mismatch, step: Step, later: Callable[[np.ndarray], np.ndarray]) -> Inner | None:
    call, shape = step.first.call, mismatch.expected.shape
    right = call.run()
    if not isinstance(right, np.ndarray):
        return None
    own = widen(call.accumulators() if call.accumulators else right)
    start, spread = later(own), float(np.std(finite(own)))
    if not isinstance(start, np.ndarray) or not _is_elementwise(later, own, start, spread):
        return None
    whole = Patch(mismatch, mismatch.plain, np.arange(mismatch.plain.shape[0]), np.arange(shape[-1]))
    error, slack = whole.error.reshape(shape), whole.slack.reshape(shape)
    (up, up_slope, up_again), (down, down_slope, down_again) = (
        _root(lambda change: later(own + change) - start - error, -error, sign * spread) for sign in (1, -1)
    )
    nearest = ~(abs(down) < abs(up)) & np.isfinite(up)
    change, slope = np.where(nearest, up, down), np.where(nearest, up_slope, down_slope)
    if np.isfinite(change)[mismatch.wrong].mean() < 0.5:
        return None  # no result of this step gives the device's values
    doubt = np.fmax(slack / abs(slope), np.where(abs(up) + abs(down) < 8 * abs(change), up - down, 0) / 2)
    noise = np.fmin(np.where(np.isfinite(change), doubt, np.inf), 4 * spread)
    device = cast(np.where(np.isfinite(whole.device.reshape(shape)), own + finite(change), np.nan), right.dtype)
    subcalls = Subcalls(step.first, right, Room.of(step.first, [call.plan]))
    unrounded, noise_at = partial(values_at, own), partial(values_at, noise)
    inner = Mismatch(subcalls, device, right, unrounded, noise_at, mismatch.wrong)
    return Inner(step.place, with_products(inner), up_again | down_again | (np.isnan(up) == np.isnan(down)))


def _is_elementwise(later: Callable[[np.ndarray], np.ndarray], own: np.ndarray, start: np.ndarray, size: float) -> bool:
    changed = np.random.default_rng(0).random(own.shape) < 0.5
    return np.array_equal(later(own + size * changed)[~changed], start[~changed], equal_nan=True)


def _root(
    gap: Callable[[np.ndarray], np.ndarray], at_zero: np.ndarray, unit: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each element's first zero of `gap` in the direction of `unit`, or NaN; the slope there; and if more follow."""
    low, high = np.zeros(at_zero.shape), np.full(at_zero.shape, np.nan)
    at_low, at_high, again = at_zero, high, np.zeros(at_zero.shape, bool)

    def narrow(change: np.ndarray, where: np.ndarray) -> np.ndarray:
        nonlocal low, high, at_low, at_high
        found = gap(finite(change))
        beyond = where & (found * at_zero <= 0)
        short = where & ~beyond
        low, at_low = np.where(short, change, low), np.where(short, found, at_low)
        high, at_high = np.where(beyond, change, high), np.where(beyond, found, at_high)
        return found

    for reach in _REACHES:
        passed = ~np.isnan(high)
        again |= passed & (narrow(np.full(low.shape, reach * unit), ~passed) * at_zero > 0)
    for _ in range(_REFINEMENTS):
        narrow((low + high) / 2, ~np.isnan(high))
    slope = (at_high - at_low) / (high - low)
    return low - finite(at_low / slope) + 0 * high, slope, again
