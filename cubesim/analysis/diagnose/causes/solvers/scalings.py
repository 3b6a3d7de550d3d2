"""Solve for the factor or the offset that the device's values have: overall, by row, by column or by K group."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.scales import is_scaled
from cubesim.analysis.diagnose.causes.hypothesis import FITTED, Hypothesis, runs, simplest
from cubesim.analysis.diagnose.causes.mismatch import FRACTAL, Patch, finite, rms
from cubesim.analysis.diagnose.subject import values_at
from cubesim.formats.blocks import in_blocks
from cubesim.formats.mx import MXArray

_FEWEST_VALUES = 4
_LINES = ("column", "row")  # that share a value when it is fitted along axis 0, or 1
_GROUP_SIZES = (512, 256, 128, 64, 32, 16)
_MOST_COPIES = 1 << 10
_MOST_LOOKED_AT, _MOST_CANDIDATES = 1 << 20, 1 << 12


def common_ratio(patch: Patch, where: np.ndarray, addend: np.ndarray | float = 0) -> float | None:
    """The shortest decimal that the device's values are the right ones times, as far as the data can tell."""
    right, device = (patch.unrounded - addend), (patch.device - addend)
    where = where & np.isfinite(right + device) & (right != 0)
    if len(np.unique(right[where])) < _FEWEST_VALUES:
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


def repeated_addend(patch: Patch) -> Iterator[Hypothesis]:
    """How often the addend was added: each K slice may have started from it."""
    copies = round(min(1 + np.median(finite(patch.error / patch.addend)[patch.wrong]), _MOST_COPIES))
    if copies == 0 or 1 < copies < _MOST_COPIES:
        cause, words = (
            (Cause.DOUBLED_BIAS, f"was added {copies} times") if copies else (Cause.MISSING_BIAS, "is missing")
        )
        yield Hypothesis(
            cause,
            f"The addend {words}",
            lambda patch: patch.unrounded + (copies - 1) * patch.addend,
            freedom=6,
            second_choice=True,
        )


def line_gains(patch: Patch) -> Iterator[Hypothesis]:
    """Each row, or each column, has a factor of its own. The scales that this implies are looked up."""

    def predict(axis: int, patch: Patch) -> np.ndarray:
        product = patch.unrounded - patch.addend
        return patch.unrounded + product * _coefficients(patch, product, axis, in_fractals=True)

    product = patch.unrounded - patch.addend
    for axis, line in enumerate(_LINES):
        if not _long_enough(patch, axis):
            continue
        gains = 1 + _coefficients(patch, product, axis).reshape(-1)
        if np.mean(abs(gains) < 1e-9) < 0.5:
            found = _look_up(
                patch, axis, gains, patch.mismatch.invocation.call.roles.scales if patch.mismatch.invocation else ()
            )
            explanation = (
                f"Each {line} is the right one times a factor of its own, "
                f"here from {gains.min():.4g} to {gains.max():.4g}"
            )
            cause = Cause.MISPLACED_SCALE if found else Cause.WRONG_SCALE
            yield Hypothesis(
                cause,
                found or explanation,
                partial(predict, axis),
                freedom=4 * FITTED,
                flexible=True,
            )
    if min(patch.points.shape) >= 8:
        explanation = "Each row and each column is the right one times a factor of its own"
        yield Hypothesis(
            Cause.WRONG_SCALE, explanation, _scaled_both_ways, freedom=8 * FITTED, flexible=True, second_choice=True
        )


def _scaled_both_ways(patch: Patch) -> np.ndarray | None:
    product, device = finite(patch.unrounded - patch.addend), finite(patch.device - patch.addend)
    if min(product.shape) < _FEWEST_VALUES or np.mean(device == 0) > 0.5:
        return None
    fitted, weights = product, patch.wrong / np.square(patch.slack + 1e-3 * rms(patch.slack))
    for axis in (0, 1) * 6:
        fitted = fitted * finite(
            (weights * fitted * device).sum(axis, keepdims=True) / (weights * fitted**2).sum(axis, keepdims=True)
        )
    return fitted + patch.addend


def row_statistics(patch: Patch) -> Iterator[Hypothesis]:
    """A norm's rows with a mean and a deviation of their own, under the right scale and addend of each column."""
    invocation, width = patch.mismatch.invocation, patch.mismatch.plain.shape[1]
    if invocation is None or patch.matrix.form or not _long_enough(patch, 1) or len(patch.columns) < FRACTAL:
        return
    roles, arguments = invocation.call.roles, invocation.with_defaults
    scale, addend = (
        next((x for name in names if isinstance(x := arguments.get(name), np.ndarray) and x.size == width), None)
        for names in (roles.scales, roles.addends)
    )
    if addend is None:
        return

    def predict(patch: Patch) -> np.ndarray:
        gains = np.ones(len(patch.columns)) if scale is None else values_at(scale, patch.columns)
        normalised = finite(patch.unrounded - values_at(addend, patch.columns))
        weights = np.isfinite(patch.device) / (patch.slack + 1e-3 * rms(patch.slack))
        basis = np.stack(np.broadcast_arrays(normalised, gains), -1)
        weighted = basis * weights[..., None]
        normal = np.einsum("rci,rcj->rij", weighted, weighted)
        solved = np.linalg.pinv(finite(normal)) @ np.einsum("rci,rc->ri", weighted, patch.error * weights)[..., None]
        return patch.unrounded + np.einsum("rci,ri->rc", basis, solved[..., 0])

    explanation = "Each row was normalised with a mean or a deviation that is not its own"
    yield Hypothesis(Cause.WRONG_SCALE, explanation, predict, freedom=8 * FITTED, flexible=True)


def line_offsets(patch: Patch) -> Iterator[Hypothesis]:
    """Each row, or each column, has a number added to it. The addends that this implies are looked up."""

    def predict(axis: int, patch: Patch) -> np.ndarray:
        return patch.unrounded + _coefficients(patch, np.ones(patch.points.shape), axis, in_fractals=True)

    invocation = patch.mismatch.invocation
    addends = (
        [name for name in invocation.call.roles.addends if invocation.with_defaults.get(name) is not None]
        if invocation
        else []
    )
    errors, slack = patch.error[patch.wrong], patch.slack[patch.wrong]
    if len(np.unique(patch.expected[patch.wrong])) >= _FEWEST_VALUES and np.ptp(errors) <= 2 * slack.max():
        middle, doubt = np.average(errors, weights=(slack.min() / slack) ** 2), slack.min()
        offset = simplest(middle - doubt / 2, middle + doubt / 2)
        cause = Cause.WRONG_ZERO_POINT if patch.mismatch.format.bits <= 8 else Cause.UNCLEARED_ACCUMULATOR
        if abs(offset) > rms(finite(patch.unrounded)) / 100:
            yield Hypothesis(
                cause,
                f"{offset:.8g} was added to every element",
                lambda patch: patch.unrounded + offset,
                freedom=2 * FITTED,
            )
    for axis, line in enumerate(_LINES):
        if _long_enough(patch, axis):
            offsets = _coefficients(patch, np.ones(patch.points.shape), axis).reshape(-1)
            found = _look_up(patch, axis, offsets, tuple(addends), added=True)
            explanation = (
                f"Each {line} has a number of its own added, here from {offsets.min():.4g} to {offsets.max():.4g}"
            )
            if addends:
                yield Hypothesis(
                    Cause.MISPLACED_BIAS,
                    found or explanation,
                    partial(predict, axis),
                    freedom=4 * FITTED,
                    flexible=True,
                )


def group_gains(patch: Patch) -> Iterator[Hypothesis]:
    """Regress each row's, or each column's, error on the contributions of its K groups."""
    invocation = patch.mismatch.invocation
    if invocation is None or patch.product is None or not is_scaled(invocation):
        return
    microscaled = any(isinstance(x, MXArray) for x in invocation.arguments.values())
    for size in _GROUP_SIZES:
        for axis, line in enumerate(_LINES):
            some = patch.thinned(*((128, 4), (4, 128))[axis])
            left, right = (in_blocks(x, size) for x in some.factors)
            groups = left.shape[1]
            if not 1 < groups <= some.points.shape[axis] * 3 // 4 - 4:
                continue
            parts = np.moveaxis(np.einsum("rgk,cgk->rcg", left, right) / some.slack[..., None], axis, 1)
            errors = np.moveaxis(some.error / some.slack, axis, 1)[..., None]
            gains = np.linalg.pinv(parts) @ errors
            if rms(errors - parts @ gains) <= min(max(1, rms(errors) / 200), rms(errors) / 8):
                changed = np.count_nonzero((abs(gains) > abs(gains).max() / 64).any(0))
                explanation = f"Each {line} took other scales for {changed} of its {groups} K groups of {size}"
                cause = Cause.SHIFTED_MX_SCALES if microscaled else Cause.MISPLACED_SCALE
                yield Hypothesis(cause, explanation, support=f"Solving for them reproduces the sampled {line}s.")
                return


def _long_enough(patch: Patch, axis: int) -> bool:
    """Whether lines have so many elements that one number for each does not fit anything."""
    lines = (patch.rows, patch.columns)[axis]
    return len(lines) >= _FEWEST_VALUES * len(np.unique(lines // FRACTAL)) and patch.points.shape[1 - axis] > 1


def _coefficients(patch: Patch, basis: np.ndarray, axis: int, in_fractals: bool = False) -> np.ndarray:
    """The multiple of `basis` that is nearest the error along an axis, or along each fractal's length of it."""
    unsaturated = np.isfinite(patch.device) & (abs(patch.device) < patch.mismatch.format.max_value)
    basis, weights = finite(basis), unsaturated / np.square(patch.slack + 1e-3 * rms(patch.slack))
    lines = (patch.rows, patch.columns)[axis]
    _, starts, lengths = np.unique(lines // FRACTAL * in_fractals, return_index=True, return_counts=True)
    products, squares = (np.add.reduceat(weights * basis * x, starts, axis) for x in (patch.error, basis))
    return finite(products / squares).repeat(lengths, axis) if in_fractals else finite(products / squares)


def _look_up(patch: Patch, axis: int, solved: np.ndarray, names: tuple[str, ...], added: bool = False) -> str | None:
    """Where in an argument the values lie that some of the lines really used."""
    invocation, lines = patch.mismatch.invocation, (patch.columns, patch.rows)[axis]
    first = np.flatnonzero(lines // FRACTAL == lines[len(lines) // 2] // FRACTAL)
    if invocation is None or len(first) < _FEWEST_VALUES:
        return None
    # An argument may hold this matrix's values alone, or every matrix's, or one for each row of the whole output.
    before = max(patch.matrix.number, 0) * patch.matrix.shape[1 - axis]
    output_rows = np.moveaxis(patch.points, axis, 0)[0, first] // patch.mismatch.plain.shape[1]
    for name, own in itertools.product(names, (lines[first], before + lines[first], output_rows)):
        x = invocation.with_defaults.get(name)
        if isinstance(x, np.ndarray) and own[0] < own[-1] < x.size <= _MOST_LOOKED_AT:
            values = values_at(x, np.arange(x.size))
            used = values[own] + solved[first] if added else values[own] * solved[first]
            if (taken := _indices_of(used, values, own - own[0])) is not None and (taken != own).any():
                return f"In place of {name}[{own[0]}:{own[-1] + 1}], the device used {name}[{runs(np.unique(taken))}]"
    return None


def _indices_of(wanted: np.ndarray, values: np.ndarray, steps: np.ndarray) -> np.ndarray | None:
    """Where these values lie: `steps` on from one start, or all in one place."""
    reach = np.ptp(values) / 200
    starts = np.flatnonzero(abs(values - wanted[0]) <= reach)[:_MOST_CANDIDATES, None]
    candidates = np.concatenate([starts + steps, starts + 0 * steps])
    found = (candidates[:, -1] < len(values)) & (abs(values.take(candidates, mode="clip") - wanted) <= reach).all(1)
    return candidates[found.argmax()] if found.any() else None
