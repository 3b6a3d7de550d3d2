"""What the errors look like, when nothing explains them."""

import numpy as np

from cubesim.analysis.diagnose.causes.mismatch import Patch, finite, rms
from cubesim.analysis.diagnose.causes.solvers.residual import FEWEST_VALUES, UNRELATED, error_rank, grows_with
from cubesim.formats.arrays import bits_of
from cubesim.report.display import number, percent


def describe_residual(patches: list[Patch]) -> str:
    """Some sentences on the wrong elements of these samples."""
    mismatch = patches[0].mismatch
    points, first = np.unique(np.concatenate([each.points[each.wrong] for each in patches]), return_index=True)
    device, right = (
        np.concatenate([getattr(each, name)[each.wrong] for each in patches])[first] for name in ("device", "expected")
    )
    usable = np.isfinite(device - right)
    if 2 * usable.sum() < len(usable):
        return "Most are NaN or Inf on one side only."
    device, right = device[usable], right[usable]
    errors, size = device - right, float(rms(right))
    text = f"Their typical error is {number(float(np.median(abs(errors))))}, "
    text += f"on values of about {number(size)}." if size else "where the right values are zero."
    flipped = bits_of(mismatch.device).flat[points] ^ bits_of(mismatch.expected).flat[points]
    if np.all(flipped & (flipped - 1) == 0) and flipped.min() > 2:
        return f"{text} Each differs from the right value in a single bit."
    if len(errors) < FEWEST_VALUES or not size:
        return text
    if abs(np.corrcoef(device, right)[0, 1]) < UNRELATED:
        return f"{text} They are unrelated to the right values, as stale memory or a wrong address would be."
    if rank := error_rank(patches[0]):
        text += f" They form a matrix of rank {rank}."
    if grows_with(errors, right):
        text += (
            f" They grow with the values, at about {percent(float(np.median(finite(abs(errors / right)))))} of them."
        )
    for words, signs in (
        ("toward zero", -errors * right),
        ("away from zero", errors * right),
        ("upward", errors),
        ("downward", -errors),
    ):
        if np.mean(signs > 0) > 1 - UNRELATED:
            return f"{text} They lean {words}."
    return text
