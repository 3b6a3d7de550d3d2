"""Look a row of a composition's wrong output up among its steps' results, which may share a buffer with it."""

from collections.abc import Iterator

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.guess import buffers_of
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import FRACTAL, Patch, finite
from cubesim.analysis.diagnose.causes.solvers.foreign_blocks import explained_shares
from cubesim.analysis.diagnose.subject import values_at
from cubesim.ops.compose.tape import Tape
from cubesim.ops.compose.variants import steps

_MOST_ELEMENTS = 1 << 20  # of one array that is searched
_WITNESSES, _FEWEST_VALUES = 32, 14
_CLOSE = 0.02


def overwritten_rows(patch: Patch) -> Iterator[Hypothesis]:
    """A multiple will do, since a scale may have been applied afterwards."""
    mismatch, width = patch.mismatch, patch.mismatch.plain.shape[1]
    if (tape := mismatch.invocation.call.tape) is None or mismatch.wrong.size > _MOST_ELEMENTS:
        return
    points = patch.points[patch.wrong & (abs(patch.device) < mismatch.format.max_value)]
    row = int(points[len(points) // 2]) // width if len(points) else -1
    points = np.sort(points[points // width == row])[:_WITNESSES]
    device, columns = values_at(mismatch.device, points), points % width
    if len(np.unique(device)) < _FEWEST_VALUES:
        return
    if explained_shares(values_at(mismatch.expected, points)[None], device)[0] > 1 - 4 * _CLOSE:
        return  # it follows its own values
    share, words = max(_matches(tape, row, columns, width, device), default=(0, ""))
    if share > 1 - _CLOSE:
        support = f"That accounts for {share:.1%} of the variance of {len(points)} of its values."
        yield Hypothesis(Cause.STALE_BUFFER, f"Row {row} follows {words}, as when they share a buffer", support=support)


def _matches(tape: Tape, row: int, columns: np.ndarray, width: int, device: np.ndarray) -> Iterator[tuple[float, str]]:
    """The best of the other rows, in each part of a wider result and in the tiles to the left."""
    for words, x in _intermediates(tape):
        length = x.shape[-1]
        rows = np.setdiff1d(np.arange(x.size // length), [row])
        for shift in {*range(0, length, width), *range(0, -columns[0] - 1, -FRACTAL)}:
            if len(rows) and columns[-1] + shift < length:
                shares = explained_shares(finite(values_at(x, rows[:, None] * length + columns + shift)), device)
                yield shares.max(), f"row {rows[shares.argmax()]} of {words}"


def _intermediates(tape: Tape) -> Iterator[tuple[str, np.ndarray]]:
    """Not the last step's, which are the output's own."""
    for step in (each for each in steps(tape) if each.positions != (len(tape.entries) - 1,)):
        call = step.first
        if call.call.roles.outputs or not call.plan.shape or not 0 < np.prod(call.plan.shape) <= _MOST_ELEMENTS:
            continue
        if isinstance(result := call.run(), np.ndarray):
            yield f"the {call.plan.operator} at {step.place}", result
            for bias in (each for each in buffers_of(call) if each.name in call.call.roles.addends):
                without = call.changed(**bias.with_elements(np.zeros_like)).run()
                yield f"the {call.plan.operator} at {step.place}, without {bias.name}", without
