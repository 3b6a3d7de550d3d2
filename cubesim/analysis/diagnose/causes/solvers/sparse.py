"""Solve for single wrong indices of 2:4 sparse weights."""

from collections.abc import Iterator

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.sparse import sparse_weights
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import Patch
from cubesim.analysis.diagnose.causes.solvers.correlations import SIGMAS, centred, slope
from cubesim.analysis.diagnose.causes.solvers.residual import FEWEST_VALUES
from cubesim.formats.blocks import in_blocks
from cubesim.hardware.sparsity import GROUP, unpack_index
from cubesim.ops.products import dots

_COLUMNS, _MOST_ROWS, _MOST_MOVES = 2, 512, 256
_ROWS_PER_MOVE = 2


def scattered_indices(patch: Patch) -> Iterator[Hypothesis]:
    """Move single values to other places in their groups until a wrong column comes out exactly."""
    if patch.product is None or not (found := sparse_weights(patch.mismatch.invocation)):
        return
    _, weights, origins = found
    rows = np.arange(min(patch.matrix.shape[0], _MOST_ROWS, patch.matrix.most_lines))
    tall = Patch(patch.mismatch, patch.matrix, rows, patch.columns[:_COLUMNS])
    for column, errors in zip(tall.columns, tall.error.T, strict=True):
        places = origins + unpack_index(weights.index[column], len(origins))
        values, rows = weights.values[column].astype(np.float64), tall.factors[0]
        if errors.any() and (used := _pursue(rows, values, places, errors)) is not None:
            slots = np.flatnonzero(used != places)
            explanation = (
                f"Some sparse indices are wrong: the weight at [{column}, "
                f"{places[slots[0]]}] was multiplied by k = {used[slots[0]]}"
            )
            if len(slots) > 1:
                explanation += f", and {len(slots) - 1} more of that row went astray"
            yield Hypothesis(
                Cause.WRONG_SPARSE_INDICES,
                explanation,
                support="Other indices reproduce the sampled wrong columns exactly.",
            )
            return


def unknown_indices(patch: Patch) -> Iterator[Hypothesis]:
    """Too many are wrong to solve for. Each value still meets some element of its own group."""
    if patch.product is None or not sparse_weights(patch.mismatch.invocation):
        return
    left, right = patch.factors
    strays = in_blocks(right, GROUP).sum(2).repeat(GROUP, 1)[:, : right.shape[1]] - right
    found, doubt = slope(centred(patch.error), centred(dots(left, strays * (right == 0))))
    if found > SIGMAS * doubt > 0 and patch.points.size >= FEWEST_VALUES:
        support = f"A regression on those products shows them, by {found / doubt:.0f} standard errors."
        explanation = "The weights met other elements of their groups of 4 than their indices say"
        yield Hypothesis(Cause.WRONG_SPARSE_INDICES, explanation, support=support)


def _pursue(rows: np.ndarray, values: np.ndarray, places: np.ndarray, residual: np.ndarray) -> np.ndarray | None:
    """The places that leave no residual, by the best single move at a time."""
    places = places.copy()
    options = (places // GROUP * GROUP)[:, None] + np.arange(GROUP)
    groups = rows.reshape(len(rows), -1, GROUP)
    overlaps = np.einsum("mgi,mgj->gij", groups, groups)
    gaps = np.einsum("gii->gi", overlaps)[:, :, None] + np.einsum("gjj->gj", overlaps)[:, None] - 2 * overlaps
    for _ in range(min(_MOST_MOVES, max(1, len(rows) // _ROWS_PER_MOVE))):
        pull = np.einsum("m,mk->k", residual, rows)
        gains = 2 * values[:, None] * (pull[options] - pull[places, None])
        gains -= np.square(values)[:, None] * gaps[places // GROUP, places % GROUP]
        slot, choice = np.unravel_index(gains.argmax(), gains.shape)
        if gains[slot, choice] <= 0:
            return None
        residual = residual - values[slot] * (rows[:, options[slot, choice]] - rows[:, places[slot]])
        places[slot] = options[slot, choice]
        if not residual.any():
            return places
    return None
