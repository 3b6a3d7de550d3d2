"""Solve for the factor that the device's values have: overall, by row or by column."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import FITTED, Hypothesis, simplest
from cubesim.analysis.diagnose.causes.mismatch import FRACTAL, Patch, finite, rms
from cubesim.analysis.diagnose.causes.solvers.lines import (
    FEWEST_VALUES,
    LINES,
    coefficients,
    long_enough,
    look_up,
    weights_of,
)


def common_ratio(patch: Patch, where: np.ndarray, addend: np.ndarray | float = 0) -> float | None:
    """The shortest decimal that the device's values are the right ones times, as far as the data can tell."""
    right, device = (patch.unrounded - addend), (patch.device - addend)
    where = where & np.isfinite(right + device) & (right != 0)
    if len(np.unique(right[where])) < FEWEST_VALUES:
        return None
    right, device, spacing, noise = (x[where] for x in (right, device, patch.spacing, patch.noise))
    rough = np.median(device / right)
    slack = np.maximum(spacing / 2 + noise * abs(rough) + abs(device) * 2.0**-23, 1e-150)
    x, y = right / slack, device / slack
    near = abs(y - rough * x) <= 4 * np.median(abs(y - rough * x)) + 2  # saturated values are not
    x, y = x[near], y[near]
    energy = np.square(x).sum()
    ratio = (x * y).sum() / energy
    doubt = max(3 * rms(y - ratio * x) / np.sqrt(energy), abs(ratio) * 2.0**-23)
    ratio = simplest(ratio - doubt, ratio + doubt) if np.isfinite(ratio + doubt) else 0
    return None if ratio in (0, 1) else ratio


def constant_gain(patch: Patch) -> Iterator[Hypothesis]:
    def scaled(gain: float, with_addend: bool, patch: Patch) -> np.ndarray:
        return gain * patch.unrounded + (0 if with_addend else (1 - gain) * patch.addend)

    for with_addend in (True, False) if patch.addend.any() else (True,):
        addend = 0 if with_addend else patch.addend
        # The right elements among the wrong ones narrow a small gain down.
        for gain in {common_ratio(patch, where, addend) for where in (patch.wrong, np.ones_like(patch.wrong))}:
            if gain:
                explanation = f"The {'output' if with_addend else 'product'} is {gain:.8g} times what it should be"
                yield Hypothesis(Cause.CONSTANT_GAIN, explanation, partial(scaled, gain, with_addend), freedom=FITTED)
            if gain == 2 and with_addend and patch.product:
                explanation = "The results were added to those of an earlier run"
                yield Hypothesis(Cause.UNCLEARED_ACCUMULATOR, explanation, partial(scaled, 2, True), freedom=FITTED)


def separate_gains(patch: Patch) -> Iterator[Hypothesis]:
    """The product and the addend each have a factor of their own, as alpha and beta give them."""
    basis = finite(np.stack([patch.unrounded - patch.addend, patch.addend]))
    if patch.wrong.sum() < FRACTAL or not basis[1].any():
        return
    weighted = basis * weights_of(patch) * patch.wrong
    inverse = np.linalg.pinv(finite(np.einsum("irc,jrc->ij", weighted, basis)))
    solved, doubts = 1 + inverse @ np.einsum("irc,rc->i", weighted, patch.error), np.sqrt(abs(np.diag(inverse)))
    if not np.isfinite(solved + doubts).all():
        return
    gain, share = (
        0 if abs(x) <= doubt else simplest(x - doubt, x + doubt) for x, doubt in zip(solved, 2 * doubts, strict=True)
    )

    def predict(patch: Patch) -> np.ndarray:
        return gain * patch.unrounded + (share - gain) * patch.addend

    if gain and share not in (1, gain):
        explanation = f"The product is {gain:.6g} times what it should be, and the addend {share:.6g} times"
        cause = Cause.WRONG_SCALE if share else Cause.MISSING_BIAS
        yield Hypothesis(cause, explanation, predict, freedom=2 * FITTED, second_choice=True)


def line_gains(patch: Patch) -> Iterator[Hypothesis]:
    """Each row, or each column, has a factor of its own. The scales that this implies are looked up."""

    def predict(axis: int, patch: Patch) -> np.ndarray:
        product = patch.unrounded - patch.addend
        return patch.unrounded + product * coefficients(patch, product, axis, in_fractals=True)

    product = patch.unrounded - patch.addend
    for axis, line in enumerate(LINES):
        if not long_enough(patch, axis):
            continue
        gains = 1 + coefficients(patch, product, axis).reshape(-1)
        if np.mean(abs(gains) < 1e-9) < 0.5:
            found = look_up(patch, axis, gains, patch.mismatch.given(patch.mismatch.roles.scales))
            explanation = (
                f"Each {line} is the right one times a factor of its own, "
                f"here from {gains.min():.4g} to {gains.max():.4g}"
            )
            cause = Cause.MISPLACED_SCALE if found else Cause.WRONG_SCALE
            yield Hypothesis(cause, found or explanation, partial(predict, axis), freedom=4 * FITTED, flexible=True)
    if min(patch.points.shape) >= 8 and not any(_one_way(patch, product, axis) for axis in (0, 1)):
        explanation = "Each row and each column is the right one times a factor of its own"
        yield Hypothesis(
            Cause.WRONG_SCALE, explanation, _scaled_both_ways, freedom=8 * FITTED, flexible=True, second_choice=True
        )


def _one_way(patch: Patch, product: np.ndarray, axis: int) -> bool:
    return bool(rms(patch.error - finite(product) * coefficients(patch, product, axis)) <= 2 * rms(patch.slack))


def _scaled_both_ways(patch: Patch) -> np.ndarray | None:
    product, device = finite(patch.unrounded - patch.addend), finite(patch.device - patch.addend)
    if min(product.shape) < FEWEST_VALUES or np.mean(device == 0) > 0.5:
        return None
    fitted, weights = product, patch.wrong * weights_of(patch)
    for axis in (0, 1) * 6:
        fitted = fitted * finite(
            (weights * fitted * device).sum(axis, keepdims=True) / (weights * fitted**2).sum(axis, keepdims=True)
        )
    return fitted + patch.addend
