"""One number for each row or each column of a patch: fitting it, and finding it among the arguments."""

import itertools

import numpy as np

from cubesim.analysis.diagnose.causes.hypothesis import runs
from cubesim.analysis.diagnose.causes.mismatch import FRACTAL, Patch, finite, rms
from cubesim.analysis.diagnose.subject import values_at

FEWEST_VALUES = 4
LINES = ("column", "row")  # that share a number when it is fitted along axis 0, or 1
_MOST_LOOKED_AT, _MOST_CANDIDATES = 1 << 20, 1 << 12


def weights_of(patch: Patch) -> np.ndarray:
    """For least squares. A value that is saturated, or not finite, says nothing."""
    return (abs(patch.device) < patch.mismatch.format.max_value) / np.square(patch.slack + 1e-3 * rms(patch.slack))


def long_enough(patch: Patch, axis: int) -> bool:
    """Whether lines have so many elements that one number for each does not fit anything."""
    lines = (patch.rows, patch.columns)[axis]
    return len(lines) >= FEWEST_VALUES * len(np.unique(lines // FRACTAL)) and patch.points.shape[1 - axis] > 1


def coefficients(patch: Patch, basis: np.ndarray, axis: int, in_fractals: bool = False) -> np.ndarray:
    """The multiple of `basis` that is nearest the error along an axis, or along each fractal's length of it."""
    basis, weights = finite(basis), weights_of(patch)
    lines = (patch.rows, patch.columns)[axis]
    _, starts, lengths = np.unique(lines // FRACTAL * in_fractals, return_index=True, return_counts=True)
    products, squares = (np.add.reduceat(weights * basis * x, starts, axis) for x in (patch.error, basis))
    return finite(products / squares).repeat(lengths, axis) if in_fractals else finite(products / squares)


def look_up(
    patch: Patch, axis: int, solved: np.ndarray, arguments: dict[str, np.ndarray], added: bool = False
) -> str | None:
    """Where in an argument the values lie that some of the lines really used."""
    lines = (patch.columns, patch.rows)[axis]
    first = np.flatnonzero(lines // FRACTAL == lines[len(lines) // 2] // FRACTAL)
    if len(first) < FEWEST_VALUES:
        return None
    # An argument may hold this matrix's values alone, or every matrix's, or one for each row of the whole output.
    before = max(patch.matrix.number, 0) * patch.matrix.shape[1 - axis]
    output_rows = np.moveaxis(patch.points, axis, 0)[0, first] // patch.mismatch.plain.shape[1]
    for (name, x), own in itertools.product(arguments.items(), (lines[first], before + lines[first], output_rows)):
        if own[0] < own[-1] < x.size <= _MOST_LOOKED_AT:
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
