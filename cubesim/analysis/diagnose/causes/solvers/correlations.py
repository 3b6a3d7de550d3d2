"""What the correlations between the rows, or columns, of a patch say about where its values came from."""

import math

import numpy as np

from cubesim.analysis.diagnose.causes.mismatch import Patch, finite, rms
from cubesim.ops.products import dots

SIGMAS = 5
_FEWEST_LINES, _MOST_LINES = 4, 128


def centred(x: np.ndarray) -> np.ndarray:
    """Without the rows' and columns' means, where those are long enough to have one."""
    for axis in (axis for axis in (0, 1) if x.shape[axis] >= _FEWEST_LINES):
        x = x - x.mean(axis, keepdims=True)
    return x - x.mean()


def slope(y: np.ndarray, x: np.ndarray) -> tuple[float, float]:
    """Of the regression of `y` on `x`, with its standard error."""
    energy = np.square(x).sum()
    found = (x * y).sum() / energy
    return float(found), float(np.sqrt(np.square(x * (y - found * x)).sum()) / energy)


def rank_correlation(x: np.ndarray, y: np.ndarray) -> float:
    """No outlier sways it, and no rising function hides from it."""
    return float(np.corrcoef(x.argsort(None).argsort(), y.argsort(None).argsort())[0, 1])


def factor_sigmas(patch: Patch, values: np.ndarray, side: int) -> float:
    """By how many standard errors these values are products with a factor, whose similar lines give similar ones."""
    factor, values = patch.factors[side][:_MOST_LINES], (values.T if side else values)[:_MOST_LINES]
    if len(factor) < _FEWEST_LINES:
        return 0
    found, meant = _correlations(_balanced(values)), _correlations(factor - factor.mean(0))
    terms = (found - found.mean()) * (meant - meant.mean())
    return float(finite(terms.sum() / np.sqrt(np.square(terms).sum())))


def terms_behind(values: np.ndarray) -> tuple[float, float]:
    """The fewest and the most random products that each value may be the sum of. Independent ones have no most.

    With r products, two lines' correlation has a variance of 1/r beyond that of chance.
    """
    values = _balanced(values.T if len(values) > values.shape[1] else values)
    lines, length = values.shape
    if lines < _FEWEST_LINES:
        return 1, math.inf
    found = _correlations(values)
    excess = np.var(found) - (1 - 2 / lines) / (length - 1)
    doubt = 4 * np.var(found) * math.sqrt(2 / len(found)) + 2 / lines / length
    return 1 / max(excess + doubt, 1e-9), 1 / (excess - doubt) if excess > doubt else math.inf


def _balanced(x: np.ndarray) -> np.ndarray:
    """Centred, and with rows and columns of one size."""
    x = centred(x)
    for axis in (axis for axis in (0, 1) if x.shape[axis] >= 4 * _FEWEST_LINES):
        x = finite(x / rms(x, axis))
    return centred(x)


def _correlations(lines: np.ndarray) -> np.ndarray:
    """Of each pair."""
    lines = finite(lines / rms(lines, 1))
    return dots(lines, lines)[np.triu_indices(len(lines), 1)] / lines.shape[1]
