"""Estimate, from a patch's errors, what the device read at some addresses of an operand."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.guess import Buffer, buffers_of, product_at
from cubesim.analysis.diagnose.causes.guesses.walks import broadcasts, from_memory, in_memory, memory_order
from cubesim.analysis.diagnose.causes.mismatch import Patch, finite, rms
from cubesim.errors import CubeSimError
from cubesim.formats.arrays import bits_of
from cubesim.formats.blocks import blocks
from cubesim.formats.convert import cast, widen
from cubesim.ops.products import Product, dots, gathered

_MOST_ESTIMATES = 1 << 14


class Reading(NamedTuple):
    """`estimates` correlate with the values that took the place of those at `addresses`."""

    buffer: Buffer
    addresses: np.ndarray
    estimates: np.ndarray
    half: slice | None = None  # the columns, if the operand has two for each of the output's


def readings(patch: Patch) -> Iterator[Reading]:
    invocation = patch.mismatch.invocation
    factors, (*outer, width) = invocation.call.roles.factors, patch.mismatch.expected.shape
    for buffer in (each for each in buffers_of(invocation) if each.array.size > 1):
        *own, own_width = buffer.array.shape
        with suppress(CubeSimError):  # the probe is no legal operand
            if buffer.name in factors:
                if patch.product:
                    yield _of_factor(patch, buffer, factors.index(buffer.name))
            elif buffer.is_float and broadcasts(own, outer) and own_width in (1, width, 2 * width):
                for half in blocks(own_width, width):  # of a gated operator's operand
                    yield _of_elements(patch, buffer, half)


def _of_elements(patch: Patch, buffer: Buffer, columns: slice) -> Reading:
    """Each output depends chiefly on one element of the operand. A run with other elements shows how steeply."""
    x, mismatch = buffer.array, patch.mismatch
    index = np.unravel_index(patch.points, mismatch.expected.shape)[-x.ndim :]
    index = tuple(each % extent for each, extent in zip(index, x[..., columns].shape, strict=True))
    whole = (*index[:-1], index[-1] + columns.start)
    addresses = np.ravel_multi_index([whole[axis] for axis in memory_order(x)], in_memory(x).shape)
    probe = buffer.guess(Cause.WRONG_OFFSET, "", _reversed, columns).hypothesis(mismatch)
    assert probe.predict
    results = probe.predict(patch)
    own, other = (finite(gathered(each, index)) for each in (x[..., columns], np.flip(x[..., columns])))
    slopes = finite(((patch.unrounded if results is None else results) - patch.unrounded) / (other - own))
    changes = finite(patch.error * slopes / (np.square(slopes) + np.median(np.square(slopes)) / 16))
    reading = _merged(buffer, addresses[patch.wrong], (own + changes)[patch.wrong])
    return reading._replace(half=columns if x.shape[-1] > mismatch.expected.shape[-1] else None)


def _reversed(columns: slice, x: np.ndarray) -> np.ndarray:
    """The estimates take after the probe's values too, so those must lie at no offset or stride."""
    other = x.copy()
    bits_of(other)[..., columns] = np.flip(bits_of(x)[..., columns])
    return other


def _of_factor(patch: Patch, buffer: Buffer, side: int) -> Reading:
    """Project the errors back through the other factor, which is taken to be right."""
    most = max(4, _MOST_ESTIMATES // patch.matrix.k)
    patch = patch.thinned(*((most, 128), (128, most))[side])
    own, partner = patch.factors[side], patch.factors[1 - side]
    errors = patch.error.T if side else patch.error
    sizes = finite(1 / rms(partner, 1))
    partner, errors = partner * sizes, errors * sizes.T
    if len(partner) > 3:  # on positive data, the means would drown all else
        partner, errors = partner - partner.mean(0), errors - errors.mean(1, keepdims=True)
    right = dots(own, partner)
    errors = errors - right * finite((errors * right).sum() / np.square(right).sum())
    overlaps = dots(partner, partner)
    damped = overlaps + np.eye(len(partner)) * (np.trace(overlaps) / len(partner) / 16 + 1e-150)
    estimates = dots(np.linalg.solve(damped, errors.T).T, partner.T)
    addresses, gains = _addresses(patch, buffer, side)
    return _merged(buffer, addresses[gains != 0], (estimates / gains)[gains != 0])


def factor_with(patch: Patch, buffer: Buffer, side: int, values: np.ndarray, run: int = 1) -> np.ndarray:
    """A factor [lines, k] of the call whose buffer holds these values over and over, each `run` times."""
    x, invocation = buffer.array, patch.mismatch.invocation
    memory = np.empty(x.size, bits_of(x).dtype)
    for place, code in enumerate(bits_of(cast(values, x.dtype))):
        whole = x.size // (run * len(values)) * run * len(values)
        memory[:whole].reshape(-1, len(values), run)[:, place] = memory[whole + place * run :][:run] = code
    changed = invocation.changed(**buffer.with_elements(partial(from_memory, memory)))
    form = product_at(changed.call, patch.matrix.number)
    assert isinstance(form, Product)
    return form.right(patch.columns) if side else form.left(patch.rows)


def _addresses(patch: Patch, buffer: Buffer, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Where in its buffer each of a factor's values [lines, k] lies, and the scale that it takes; 0 in padding.

    The call is given operands that hold one digit of each element's address.
    """
    x, counting, factor = buffer.array, np.arange(128.0), partial(factor_with, patch, buffer, side)
    base = int(np.argmin(np.append(widen(cast(counting, x.dtype)) == counting, False)))
    zero = factor(np.zeros(1))
    gains, addresses, run = finite(factor(np.ones(1)) - zero), np.zeros(zero.shape, np.int64), 1
    while run < x.size:
        addresses += run * np.rint(finite((factor(counting[:base], run) - zero) / gains)).astype(np.int64)
        run *= base
    return addresses, gains


def _merged(buffer: Buffer, addresses: np.ndarray, estimates: np.ndarray) -> Reading:
    """One estimate for each address."""
    distinct, places, counts = np.unique(addresses, return_inverse=True, return_counts=True)
    return Reading(buffer, distinct, np.bincount(places, finite(estimates), len(distinct)) / counts)
