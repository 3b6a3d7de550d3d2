"""Solve for the values that the device took a 4-bit or 8-bit operand's codes to have."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.guess import buffers_of
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import Patch, finite, rms
from cubesim.analysis.diagnose.causes.solvers.readings import factor_with
from cubesim.errors import CubeSimError
from cubesim.formats.arrays import format_of
from cubesim.formats.catalog import Format
from cubesim.formats.convert import cast, widen
from cubesim.ops.products import dots

_FEWEST_POINTS = 128
_LISTED = 3


def other_decodings(patch: Patch) -> Iterator[Hypothesis]:
    invocation, patch = patch.mismatch.invocation, patch.thinned(32, 32)
    if patch.product is None or patch.points.size < _FEWEST_POINTS:
        return
    factors = invocation.call.roles.factors
    for buffer in (each for each in buffers_of(invocation) if each.name in factors and each.array.itemsize == 1):
        side, format = factors.index(buffer.name), format_of(buffer.array, buffer.name)
        with suppress(CubeSimError):
            zero, one = (finite(factor_with(patch, buffer, side, np.full(1, value))) for value in (0.0, 1.0))
            codes = widen(cast(finite((patch.factors[side] - zero) / (one - zero)), format))
            values, places = np.unique(codes, return_inverse=True)
            shapes = _shapes(values, format)
            parts = np.stack([dots((one - zero) * each[places], patch.factors[1 - side]) for each in shapes])
            errors, slack = (
                x.T if side else x for x in (patch.error, patch.slack + np.median(patch.slack) + rms(patch.error) / 100)
            )
            basis, target = (parts / slack).reshape(len(parts), -1).T, (errors / slack).reshape(-1)
            weights = np.linalg.lstsq(basis, target)[0]
            changes = weights @ shapes
            vanished = rms(values + changes) < rms(values) / 4  # all zeros fit any small output
            if rms(target - basis @ weights) <= min(1, rms(target) / 3) and not vanished:
                yield _named(buffer.name, format, values, changes)


def _shapes(values: np.ndarray, format: Format) -> np.ndarray:
    """[shapes, values], of which a misreading is a sum. Few codes may each have their own."""
    if format.bits == 4:
        return np.eye(len(values))
    if format.is_integer:
        return np.stack([np.ones_like(values), values, values < 0, np.minimum(values, 0)])
    subnormal = abs(values) < 2.0**format.min_exponent
    return np.stack([values, np.minimum(values, 0), values * subnormal, np.sign(values) * subnormal])


def _named(name: str, format: Format, values: np.ndarray, changes: np.ndarray) -> Hypothesis:
    changed = abs(changes) > abs(changes).max() / 8
    used = values + changes
    if format.is_integer:
        uniform = np.ptp(changes) < 0.5 and abs(changes).max() < 2 ** (format.bits - 1) - 0.5
        cause = Cause.WRONG_ZERO_POINT if uniform else Cause.UNSIGNED_OPERAND
    else:
        flushed = (abs(used) < abs(values) / 4)[changed].all()
        cause = Cause.OPERAND_PRECISION if flushed else Cause.OPERAND_FORMAT
    unit = 10.0 ** np.floor(np.log10(abs(changes).max() / 16))
    pairs = [f"{values[i]:g} for {round(used[i] / unit) * unit + 0:g}" for i in np.flatnonzero(changed)[:_LISTED]]
    more = ", and so on" if np.count_nonzero(changed) > _LISTED else ""
    explanation = f"In {name}, the device took {', '.join(pairs)}{more}"
    return Hypothesis(cause, explanation, support="Solving for the codes' values reproduces the sampled elements.")
