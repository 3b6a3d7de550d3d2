"""Where the output has more lines than K, solve for the whole operand, and look its values up in the right one."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import Patch, finite, rms, spread

_RUN = 8
_LONGEST_K, _SPARE_LINES = 512, 16
_MOST_LOOKED_AT = 1 << 20
_PLACES = 12


def misread_operand(patch: Patch) -> Iterator[Hypothesis]:
    mismatch, matrix, product = patch.mismatch, patch.matrix, patch.product
    if product is None or not _RUN <= product.k <= _LONGEST_K or product.k_axes:
        return
    for side, lines in enumerate((patch.rows, patch.columns)):
        wrong = np.moveaxis(matrix.view(mismatch.wrong), side, 0)
        own = lines[len(lines) // (2 * _RUN) * _RUN :][:_RUN]
        others = np.flatnonzero(wrong[own].mean(0) > 0.5)
        if len(others) < product.k + _SPARE_LINES or matrix.shape[side] * product.k > _MOST_LOOKED_AT:
            continue
        others = others[spread(len(others), 2 * product.k + _SPARE_LINES)]
        long = Patch(mismatch, matrix, *((own, others), (others, own))[side])
        partner, errors = long.factors[1 - side], long.error if side else long.error.T
        change = np.linalg.lstsq(partner, errors)[0].T
        if rms(errors - np.einsum("ok,lk->ol", partner, change)) > min(rms(long.slack), rms(errors) / 16):
            continue
        operand = finite((product.left, product.right)[side](np.arange(matrix.shape[side])))
        offsets = _offsets(operand[own] + change, operand, own)
        name = mismatch.operand_name(side)
        if len(offsets) >= _PLACES // 4:
            distinct = list(dict.fromkeys(offsets))
            explanation = (
                f"Runs of {name} were read from elsewhere in it: (lines, k) = {' or '.join(distinct[:2])} away"
            )
            cause = Cause.WRONG_STRIDE if len(distinct) > 1 else Cause.WRONG_OFFSET
            yield Hypothesis(cause, explanation, support=f"Solving for {name} reproduces the sampled elements.")
            return


def _offsets(used: np.ndarray, operand: np.ndarray, lines: np.ndarray) -> list[str]:
    """How far from their own places some runs of the solved values lie, along K or across it."""
    found, reach = [], rms(operand) / 8
    for axis in (axis for axis in (1, 0) if min(used.shape[axis], operand.shape[axis]) >= _RUN):
        runs, windows = (sliding_window_view(x, _RUN, axis) for x in (used, operand))
        places = [(line, k) for line in range(runs.shape[0]) for k in range(0, runs.shape[1], _RUN)]
        for line, k in (places[index] for index in spread(len(places), _PLACES)):
            run = runs[line, k]
            if np.ptp(run) < 8 * reach or abs(run - windows[min(lines[line], len(windows) - 1), k]).max() <= reach:
                continue
            first = np.argwhere(abs(windows[..., 0] - run[0]) <= reach)
            for source in first[(abs(windows[*first.T] - run) <= reach).all(1)][:1]:
                found.append(f"({source[0] - lines[line]:+}, {source[1] - k:+})")
    return found
