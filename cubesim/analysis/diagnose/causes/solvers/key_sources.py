"""Regress attention's errors on what each range of keys contributes, to find what was replaced by other data.

Where an ingredient of some keys is replaced by unrelated values, the output loses that ingredient's own effect and
gains a foreign one of about the same size. So the loss alone accounts for about half of the squared error.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import Patch, finite, rms
from cubesim.analysis.diagnose.causes.solvers.queries import Queries, of_sequence
from cubesim.analysis.diagnose.causes.solvers.residual import rounding_noise
from cubesim.formats.blocks import in_blocks
from cubesim.ops.products import Head, dots
from cubesim.report.display import percent

_ROWS, _COLUMNS = 32, 128
_MOST_EDGES, _MOST_SCORES = 64, 1 << 18
_FEWEST_VALUES = 128
_SIGMAS = 5
_ALL = 0.85  # of the squared error: nothing foreign came in
_KEYS_AND_VALUES, _KEYS, _VALUES, _BIAS, _MASK, _SCALE = "keys and values", "scores", "values", "bias", "mask", "scale"
_ROTARY = "scores' rotary part"  # the channels that latent attention's keys have beyond its values


class _Loss(NamedTuple):
    """The effect of losing an ingredient for some keys, as a part of the error."""

    ingredient: str
    start: int
    stop: int
    times: float  # that the effect is in the error
    explained: float  # of the squared error

    @property
    def is_plausible(self) -> bool:
        if self.ingredient == _SCALE:  # any factor may be, but a lower one looks like a loss of the scores
            return abs(self.times) > 0.05 and self.explained > (0.2 if self.times > 0.3 else 0.6)
        return 0.6 < self.times < 1.6


def _effects(queries: Queries, size: int) -> dict[str, np.ndarray]:
    """By ingredient, [blocks, rows, columns]: to first order, how its loss in each block moves the output."""
    weights, values, visible = queries.weights, queries.values, ~queries.hidden
    outputs, mean = dots(weights, values), values[:, : queries.length].mean(1)

    def pull(change: np.ndarray, values: np.ndarray = values, outputs: np.ndarray = outputs) -> np.ndarray:
        change = in_blocks(finite(change), size).swapaxes(0, 1)
        moves = dots(change, in_blocks(values, size).swapaxes(0, 1)) - change.sum(2, keepdims=True) * outputs
        return moves.astype(np.float32)  # all ingredients' are held at once

    def alone(logits: np.ndarray) -> np.ndarray:
        """The weights that only these logits give."""
        powers = visible * np.exp(logits - np.where(visible, logits, -np.inf).max(1, keepdims=True))
        return finite(powers / powers.sum(1, keepdims=True))

    flat, means = alone(queries.logits - queries.scores), np.broadcast_to(mean[:, None], values.shape)
    centred = queries.scores - (weights * queries.scores).sum(1, keepdims=True)
    effects = {
        _KEYS_AND_VALUES: pull(flat, means) - pull(weights),
        _KEYS: pull(flat - weights),
        _VALUES: -pull(weights, outputs=mean),
        _SCALE: pull(weights * centred),
    }
    if (latent := queries.patch.matrix.shape[1]) < queries.head.q.shape[1]:
        effects[_ROTARY] = pull(alone(queries.logits - queries.part_of_scores(slice(latent, None))) - weights)
    if queries.head.bias:
        effects[_BIAS] = pull(alone(queries.scores) - weights)
    if not queries.hides_only_a_tail:
        unmasked = queries.head.softmax(queries.scores, queries.rows, queries.keys >= queries.length)
        effects[_MASK] = pull(unmasked - weights)
    return effects


def _centred(x: np.ndarray) -> np.ndarray:
    """Old data need not have the values' mean."""
    return x - x.mean(-1, keepdims=True)


def _losses(samples: list[Queries]) -> tuple[list[_Loss], _Loss, int]:
    """For each ingredient the range that explains the most, then the loss of everything, and the count of values."""
    length = len(samples[0].keys)
    size = max(8, 1 << (length // _MOST_EDGES).bit_length())
    errors = _centred(np.vstack([each.patch.error for each in samples]))
    scales = finite(1 / rms(errors, 1))  # so that a row with an outlier counts like any other
    errors, effects, losses = (errors * scales).reshape(1, -1), [_effects(each, size) for each in samples], []
    for ingredient in (each for each in effects[0] if all(each in other for other in effects)):
        by_block = (_centred(np.hstack([each[ingredient] for each in effects])) * scales).reshape(-1, errors.size)
        sums = np.vstack([0 * errors, by_block.cumsum(0)])
        gram, pulls = dots(sums, sums), dots(sums, errors)[:, 0]
        energies, overlaps = np.diag(gram) + np.diag(gram)[:, None] - 2 * gram, pulls - pulls[:, None]
        shares = finite(overlaps**2 / np.where(energies > 1e-9 * gram.max(), energies, 0)) / np.square(errors).sum()
        gains = np.triu(shares if ingredient == _SCALE else 2 * overlaps - energies)
        for start, stop in (np.unravel_index(gains.argmax(), gains.shape), (0, len(sums) - 1)):
            times, end = overlaps[start, stop] / energies[start, stop], min(int(stop) * size, samples[0].length)
            losses.append(_Loss(ingredient, int(start) * size, end, float(times), float(shares[start, stop])))
    return losses[::2], losses[1], errors.size


def replaced_keys(patch: Patch) -> Iterator[Hypothesis]:
    if not isinstance(patch.matrix.form, Head) or not np.isfinite(patch.device).all():
        return
    samples = of_sequence(patch, max(2, min(_ROWS, _MOST_SCORES // patch.matrix.k)), _COLUMNS)
    losses, everything, count = _losses(samples)
    if count < _FEWEST_VALUES:
        return
    best = max((each for each in losses if each.is_plausible), key=lambda each: each.explained, default=None)
    chance = 2 * _SIGMAS**2 / count
    if best and best.explained > max(0.15, chance, (0.9 if everything.is_plausible else 1.25) * everything.explained):
        yield from _replaced(best, samples[0])
    elif all(each.explained <= 1.5 * everything.explained + chance for each in losses if abs(each.times) > 0.3):
        yield from _more_keys(samples[0], everything, count)
        yield from _noise(samples)


def _replaced(loss: _Loss, queries: Queries) -> Iterator[Hypothesis]:
    keys = f"keys {loss.start}:{loss.stop} of {queries.length}"
    explanation = f"For {keys}, other data took the place of the {loss.ingredient}"
    if loss.ingredient == _SCALE:
        explanation = f"The scores of {keys} had another scale"
    elif loss.explained > _ALL:
        explanation = f"For {keys}, the {loss.ingredient} had no effect"
    if cause := _cause(loss, queries):
        support = f"A regression on that accounts for {percent(loss.explained)} of the sampled errors' squares."
        yield Hypothesis(cause, explanation, support=support)


def _cause(loss: _Loss, queries: Queries) -> Cause | None:
    bias = Cause.MISSING_BIAS if loss.explained > _ALL else Cause.MISPLACED_BIAS
    if cause := {_SCALE: Cause.WRONG_SCALE, _MASK: Cause.WRONG_MASK, _BIAS: bias}.get(loss.ingredient):
        return cause
    if loss.explained < 0.25 and loss.stop - loss.start > 0.9 * queries.length:
        return None  # the output may be any old data
    if loss.ingredient == _ROTARY and loss.stop - loss.start > 0.9 * queries.length:
        return Cause.WRONG_STRIDE
    if queries.head.storage and queries.head.storage.page_size:
        return Cause.WRONG_PAGE
    if loss.stop - loss.start < 0.7 * queries.end.max():
        return Cause.STALE_BUFFER
    return Cause.WRONG_OFFSET if queries.head.storage or loss.ingredient == _KEYS else None


def _more_keys(queries: Queries, everything: _Loss, count: int) -> Iterator[Hypothesis]:
    """Other keys shrink the right output by their share, and make errors whose square is about that share."""
    share, length = everything.times, queries.length
    # What lies behind a stored sequence is known, so there a small share is something else.
    possible = share > 0.02 if queries.head.storage else length % 64 and queries.end.min() == length
    if possible and 2 / length < share < 0.7 and everything.explained > max(share / 4, _SIGMAS**2 / count):
        explanation = f"Other keys took {percent(share)} of the weight, as when {length} are padded with old data"
        support = "A regression on the right output shows keys added, and not replaced."
        yield Hypothesis(Cause.UNMASKED_TAIL, explanation, support=support)


def _from_weights(samples: list[Queries]) -> bool:
    """Errors in the weights move each output along its heavy keys' values. Added data goes in any direction."""
    shares = []
    for each in samples:
        for weights, error in zip(each.weights, _centred(each.patch.error), strict=True):
            pulls = _centred(weights[:, None] * (each.values.T - each.values @ weights))
            spread = dots(pulls.T, pulls.T)
            shares.append(error @ spread @ error / (error @ error) / np.trace(spread) * (len(error) - 1))
    logs = finite(np.log(shares))
    return bool(logs.mean() > max(0.2, _SIGMAS * logs.std() / len(logs) ** 0.5))


def _noise(samples: list[Queries]) -> Iterator[Hypothesis]:
    """No keys are missing. The errors are measured against those of independent relative errors in the weights."""
    units = np.vstack([rms(np.sqrt(dots(each.weights**2, each.values**2)), 1) for each in samples])
    bits = np.log2(units / np.vstack([rms(each.patch.error, 1) for each in samples]))
    (queries, channels), typical, scatter = samples[0].head.q.shape, np.median(bits), np.std(bits)
    support = "They have that size in each sampled query, and a regression shows no keys missing."
    if len(bits) >= 4 and scatter < 0.6 and typical > 3.5:
        explanation = f"The errors are those of probabilities that keep about {typical - 1:.0f} bits"
        yield Hypothesis(Cause.OUTPUT_PRECISION, explanation, support=support)
    elif len(bits) >= 8 and channels.bit_count() > 1 and ((scatter < 0.4 and typical < 3) or _from_weights(samples)):
        explanation = f"The errors are those of noisy scores, as when {channels} channels are padded with old data"
        yield Hypothesis(Cause.K_PADDING, explanation, support=support)
    elif queries <= 4 <= len(bits) and scatter > 0.6:
        explanation = "Each query's output holds its own share of other values, as from a split that no core wrote"
        yield Hypothesis(Cause.UNCLEARED_ACCUMULATOR, explanation, support="A regression shows no keys missing.")
    yield from rounding_noise(samples[0].patch)
