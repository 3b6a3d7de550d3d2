"""A convolution that is wrong only where its windows leave the image, or a tile of it."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.guess import Buffer
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis, runs
from cubesim.analysis.diagnose.causes.mismatch import Mismatch, Patch, finite, rms, spread
from cubesim.analysis.diagnose.causes.solvers.correlations import centred, rank_correlation
from cubesim.analysis.diagnose.causes.solvers.readings import factor_with

_FEWEST_WRONG = 16
_LINES = 256
_SIGMAS = 3


def foreign_padding(patch: Patch) -> Iterator[Hypothesis]:
    """Only the windows that reach into the padding are wrong."""
    mismatch, matrix = patch.mismatch, patch.matrix
    if not _slides(patch) or (wrong := matrix.view(mismatch.wrong).any(1)).all():
        return
    name = mismatch.operand_name(0)
    image = Buffer(name, mismatch.invocation.arguments[name])
    padded = []
    for rows in map(np.flatnonzero, (wrong, ~wrong)):
        some = replace(patch, rows=rows[spread(len(rows), min(matrix.most_lines, _LINES))])
        padded.append((factor_with(some, image, 0, np.ones(1)) == 0).any(1))
    only_there = padded[0].all() and not padded[1].all()
    if only_there and (np.isnan(patch.device[patch.wrong]).all() or _likeness(patch) > _SIGMAS):
        support = "Only windows that reach into it are wrong."
        yield Hypothesis(Cause.WRONG_PADDING, f"The padding of {name} did not hold zeros", support=support)


def seams(patch: Patch) -> Iterator[Hypothesis]:
    """The windows that straddle two tiles have some of their right products, and others."""
    gross = rms(patch.error) > rms(finite(patch.unrounded)) / 16
    if gross and _slides(patch) and (words := seam(patch.mismatch)) and (sigmas := _likeness(patch)) > _SIGMAS:
        device, right = _pooled(patch)
        # Products that are left out have nothing to do with the rest; foreign ones are half of the errors.
        missing = np.mean(np.sign(device) * (device - right)) < 0.2 * np.mean(abs(device - right))
        cause, what = (
            (Cause.WRONG_PADDING, "taken for padding") if missing else (Cause.WRONG_OFFSET, "read from elsewhere")
        )
        support = f"The values there still follow the right ones, by {sigmas:.0f} standard errors."
        yield Hypothesis(
            cause, f"At {words}, part of each window was {what}, as at the edge of a tile", support=support
        )


def seam(mismatch: Mismatch) -> str | None:
    """Words for the wrong elements, if they lie in bands inside the image that are narrower than a window."""
    roles, invocation = mismatch.roles, mismatch.invocation
    if "filter" not in roles.layouts:
        return None
    taps, rank = invocation.arguments[roles.factors[1]].shape, mismatch.wrong.ndim
    for axis in range(-roles.image_rank, 0):
        hits = np.flatnonzero(mismatch.wrong.any(tuple(other for other in range(-rank, 0) if other != axis)))
        bands = np.split(hits, np.flatnonzero(np.diff(hits) > 1) + 1)
        extent = mismatch.wrong.shape[axis]
        inside = any(band[0] > 0 and band[-1] < extent - 1 for band in bands)
        if inside and max(map(len, bands)) < taps[axis] and len(hits) < 0.45 * extent:
            return f"{roles.axes[axis]}s {runs(hits)}"
    return None


def _slides(patch: Patch) -> bool:
    mismatch = patch.mismatch
    return bool(patch.product and "filter" in mismatch.roles.layouts) and mismatch.wrong.sum() >= _FEWEST_WRONG


def _pooled(patch: Patch) -> list[np.ndarray]:
    """The device's and the right values at these positions in many groups, since a depthwise one has one column."""
    others = patch.mismatch.neighbours(patch.matrix, _LINES // len(patch.columns))
    parts = [each for each in (patch, *(replace(patch, matrix=other) for other in others)) if each.wrong.any()]
    return [finite(np.hstack([getattr(each, name) for each in parts])) for name in ("device", "unrounded")]


def _likeness(patch: Patch) -> float:
    """By how many standard errors the device's values rise with the right ones."""
    device, right = _pooled(patch)
    return rank_correlation(centred(device), centred(right)) * math.sqrt(device.size)
