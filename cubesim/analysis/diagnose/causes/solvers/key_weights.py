"""Solve for the weights that attention really gave its keys: their scale, their head, and the rescaling of blocks."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import FITTED, Hypothesis, simplest
from cubesim.analysis.diagnose.causes.mismatch import TILE_SIZES, Matrix, Patch, finite, rms
from cubesim.analysis.diagnose.causes.solvers.block_steps import block_sizes
from cubesim.analysis.diagnose.causes.solvers.k_range import best_range, running_sums
from cubesim.analysis.diagnose.causes.solvers.queries import SIDES, Queries, promising, reweighted, sequence_of
from cubesim.formats.blocks import blocks, ceil_div, in_blocks
from cubesim.ops.products import Head, dots

_NEIGHBOURS = 128
_FEW_QUERIES = 0.3  # the share that a race strikes, at most
_CHANNELS = 8  # of a block
_MOST_KEY_ELEMENTS = 1 << 22
_FACTORS = np.exp2(np.arange(-8, 8.5, 0.5))  # of the scale, from which to refine


def _solved_factor(few: Queries, weights: Callable[[float, Queries], np.ndarray]) -> tuple[float, float]:
    """The factor that these weights take, and its doubt."""

    def errors(factor: float) -> np.ndarray:
        return finite(dots(weights(factor, few), few.values) - few.target).reshape(-1)

    factor, doubt = min([0, -1, *_FACTORS], key=lambda factor: rms(errors(factor))), math.inf
    for _ in range(5):  # Gauss-Newton
        step = 1e-4 * (abs(factor) + 1e-2)
        gaps = errors(factor)
        slope = (errors(factor + step) - gaps) / step
        factor, doubt = factor - slope @ gaps / (slope @ slope), 4 * rms(gaps) / np.linalg.norm(slope)
    return factor, doubt


def scaled_channels(patch: Patch) -> Iterator[Hypothesis]:
    """A range of the head's channels has another weight in the scores, which may be none."""
    if not isinstance(patch.matrix.form, Head) or patch.matrix.k * patch.matrix.form.q.shape[1] > _MOST_KEY_ELEMENTS:
        return
    few = Queries(patch.thinned(4, 128))
    size = few.head.q.shape[1]

    def weights(channels: slice, factor: float, queries: Queries) -> np.ndarray:
        scores = own if queries is few else queries.part_of_scores(channels)
        return queries.head.softmax(queries.scores + (factor - 1) * scores, queries.rows)

    # To first order, each block of channels moves the output by its own amount.
    changes = np.stack([few.weights * few.part_of_scores(each) for each in blocks(size, _CHANNELS)])
    pulls = dots(changes, few.values) - changes.sum(2, keepdims=True) * dots(few.weights, few.values)
    sums, errors = running_sums(finite(pulls.reshape(len(pulls), -1).T)), few.patch.error.reshape(-1)
    start, stop, misfit = min((best_range(sums, sign * errors) for sign in (-1, 1)), key=lambda each: each[2])
    channels = slice(start * _CHANNELS, min(stop * _CHANNELS, size))
    if misfit < 0.7 * (errors @ errors) and channels != slice(0, size):
        own, words = (
            few.part_of_scores(channels),
            f"In the scores, channels {channels.start}:{channels.stop} of {size} were",
        )
        factor, doubt = _solved_factor(few, partial(weights, channels))
        for cause, explanation, used in (
            (Cause.DROPPED_K_RANGE, f"{words} left out", 0),
            (Cause.DOUBLED_K_RANGE, f"{words} counted twice", 2),
            (Cause.WRONG_SCALE, f"{words} multiplied by {factor:.3g}", factor),
        ):
            if abs(factor - used) <= doubt + 0.01:
                yield Hypothesis(cause, explanation, reweighted(partial(weights, channels, used)), freedom=2 * FITTED)
                return


def other_scales(patch: Patch) -> Iterator[Hypothesis]:
    if not isinstance(patch.matrix.form, Head):
        return
    few = Queries(patch.thinned(8, 64))

    def weights(factor: float, queries: Queries) -> np.ndarray:
        return queries.head.softmax(factor * queries.scores, queries.rows)

    factor, doubt = _solved_factor(few, weights)
    scale = few.head.scale
    if promising(few, partial(weights, 1 / scale if scale else 1)):
        yield Hypothesis(
            Cause.MISSING_SCALE,
            f"The scores were not multiplied by {scale:.6g}",
            reweighted(partial(weights, 1 / scale)),
        )
    if scale and math.isfinite(factor + doubt) and promising(few, partial(weights, factor)):
        used = simplest(*sorted([(factor - doubt) * scale, (factor + doubt) * scale]))
        explanation = f"The scores were multiplied by {used:.6g}, not by {scale:.6g}"
        for value, words in (
            (scale, "twice"),
            (math.log(2), "with exp2 for exp"),
            (1 / math.log(2), "with a needless log2(e)"),
        ):
            explanation += (
                f": the scale was applied {words}" if abs(factor - value) <= doubt < abs(value - 1) / 16 else ""
            )
        yield Hypothesis(Cause.WRONG_SCALE, explanation, reweighted(partial(weights, factor)), freedom=FITTED)


def other_heads(patch: Patch) -> Iterator[Hypothesis]:
    if not isinstance(patch.matrix.form, Head):
        return

    def predict(other: Matrix, keys: bool, values: bool, patch: Patch) -> np.ndarray | None:
        if not isinstance(patch.matrix.form, Head) or patch.matrix.k != other.k:
            return None
        assert isinstance(other.form, Head)
        head = patch.matrix.form
        weights = (
            head.softmax(head.scores(patch.rows, other.form.keys_and_values()[0]), patch.rows)
            if keys
            else patch.factors[0]
        )
        return dots(weights, other.form.values(patch.columns) if values else patch.factors[1])

    few = patch.thinned(1, 32)
    if rms(few.error) < rms(few.unrounded) / 64:
        return
    for other in patch.mismatch.neighbours(patch.matrix, max(4, min(_NEIGHBOURS, patch.matrix.most_lines))):
        for words, (keys, values) in SIDES.items():
            found = predict(other, keys, values, few)
            if found is not None and rms(found - few.device) < rms(few.error) / 4:
                cause = Cause.WRONG_HEAD if sequence_of(other) == sequence_of(patch.matrix) else Cause.WRONG_BATCH
                source = other.label.text
                yield Hypothesis(
                    cause, f"The {words} were those of {source}", partial(predict, other, keys, values), freedom=FITTED
                )
                return


def earlier_queries(patch: Patch) -> Iterator[Hypothesis]:
    """A few queries have the scores of those one or two tiles before, under their own mask."""
    if not isinstance(patch.matrix.form, Head) or patch.mismatch.wrong.mean() > _FEW_QUERIES:
        return

    def weights(distance: int, queries: Queries) -> np.ndarray:
        sources = np.where(queries.rows < distance, queries.rows, queries.rows - distance)
        return queries.head.softmax(queries.head.scores(sources), queries.rows)

    few = Queries(patch.thinned(4, 32))
    for distance in (size for size in TILE_SIZES if size <= few.rows.min()):
        # Under the same mask they are those queries' results, which are looked up.
        if (few.hidden_from(few.rows - distance) != few.hidden).any() and promising(
            few, candidate := partial(weights, distance)
        ):
            explanation = f"Queries took the scores of those {distance} before, as when a buffer is read too early"
            yield Hypothesis(Cause.STALE_BUFFER, explanation, reweighted(candidate), freedom=8, stated=True)


def missing_rescales(patch: Patch) -> Iterator[Hypothesis]:
    """An online softmax must rescale its output and its sum whenever the maximum grows."""
    if not isinstance(patch.matrix.form, Head):
        return

    def weights(size: int, output: str, total: str, queries: Queries) -> np.ndarray:
        right = queries.weights
        tops = in_blocks(right, size).max(2)
        levels = {
            "final": tops.max(1, keepdims=True) + 0 * tops,
            "running": np.maximum.accumulate(tops, 1),
            "own": tops,
        }
        levels["share"] = in_blocks(right, size).sum(2)
        above, below = (finite(right / levels[each].repeat(size, 1)[:, : right.shape[1]]) for each in (output, total))
        return finite(above / below.sum(1, keepdims=True))

    few = Queries(patch.thinned(4, 32))
    variants = {
        ("running", "final"): "the output so far was not rescaled when the maximum grew",
        ("final", "running"): "the sum so far was not rescaled when the maximum grew",
        ("running", "running"): "neither the output nor the sum so far was rescaled when the maximum grew",
        ("own", "own"): "each block kept its own maximum, and they were merged without rescaling",
        ("share", "share"): "each block was normalised alone, and their results were averaged",
    }
    length = len(few.keys)
    splits = {ceil_div(length, count) for count in (2, 3, 4, 8)}
    for size in sorted(size for size in {*TILE_SIZES, 2048, *splits} if size < length):
        for levels, words in variants.items():
            if promising(few, candidate := partial(weights, size, *levels)):
                yield Hypothesis(
                    Cause.MISSING_RESCALE, f"With blocks of {size} keys, {words}", reweighted(candidate), freedom=8
                )
    unnormalised = lambda queries: finite(queries.weights / queries.weights.max(1, keepdims=True))  # noqa: E731
    if promising(few, unnormalised):
        yield Hypothesis(
            Cause.MISSING_STEP, "The output was never divided by the softmax's sum", reweighted(unnormalised)
        )


def block_weights(patch: Patch) -> Iterator[Hypothesis]:
    """Regress each query's output on the contributions of its key blocks."""
    if not isinstance(patch.matrix.form, Head):
        return
    few = Queries(Patch(patch.mismatch, patch.matrix, patch.thinned(8, 1).rows, np.arange(patch.matrix.shape[1])))
    errors, slack = rms(few.patch.error, 1), rms(few.patch.slack, 1)
    slack *= np.fmax(1, rms(few.target, 1) / rms(few.patch.unrounded, 1))
    for size in sorted(block_sizes(few.length), reverse=True):
        if len(few.keys) / size > len(few.values) / 2:
            return
        parts = dots(*(in_blocks(x, size).swapaxes(0, 1) for x in (few.weights, few.values))).transpose(1, 2, 0)
        norms = np.linalg.norm(parts, axis=1, keepdims=True)
        parts = finite(parts / norms)
        normal = dots(parts.swapaxes(1, 2), parts.swapaxes(1, 2)) + 1e-12 * np.eye(parts.shape[2])
        gains = np.linalg.solve(normal, np.einsum("rcb,rc->rb", parts, few.target)[..., None])
        left = rms(few.target - (parts @ gains)[..., 0], 1)
        if np.mean(left <= np.minimum(slack + errors / 64, errors / 4)) > 0.5:
            # A block that is left out is so for every query.
            dropped = (np.median(abs(gains[..., 0] / norms[:, 0]), 0) < 0.01).any()
            cause = Cause.DROPPED_KEY_BLOCK if dropped else Cause.MISSING_RESCALE
            words = "some were left out" if dropped else "were weighted wrongly against each other"
            support = "Solving for their weights reproduces the sampled queries."
            yield Hypothesis(cause, f"Blocks of {size} keys are each right, but {words}", support=support)
            return
