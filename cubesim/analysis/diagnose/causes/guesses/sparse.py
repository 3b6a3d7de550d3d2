"""Guesses that the 2-bit indices of 2:4 sparse weights were all misread in one way."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.guess import Guess
from cubesim.analysis.diagnose.causes.mismatch import TILE_SIZES
from cubesim.hardware.sparsity import GROUP, SparseWeights, sparse_compress, unpack_index
from cubesim.ops.invocation import Invocation


def sparse_weights(invocation: Invocation) -> tuple[str, SparseWeights, np.ndarray] | None:
    """The sparse argument's name and value, and for each of its values the place in K that index 0 stands for."""
    if invocation.plan.kind != "sparse":
        return None
    name = invocation.call.roles.factors[1]
    weights = invocation.arguments[name]
    weights = weights if isinstance(weights, SparseWeights) else sparse_compress(weights)
    slots = np.arange(weights.values.shape[1])
    return name, weights, slots // 2 * GROUP + slots % 2


def other_indices(invocation: Invocation) -> Iterator[Guess]:
    if not (found := sparse_weights(invocation)):
        return
    name, weights, origins = found
    packed, count = weights.index, len(origins)
    fields = unpack_index(packed).view(np.int8)
    index, slots, every = fields[:, :count], np.arange(count), np.arange(fields.shape[1])
    second = (slots % 2).astype(np.int8)

    def lone_last() -> np.ndarray:
        return index - np.repeat((weights.values[:, ::2] == 0) & (index[:, 1::2] == 2), 2, 1) * second * 3

    def untiled() -> np.ndarray:
        buffer = np.pad(packed.reshape(-1), (0, weights.index_nz().size - packed.size))
        return unpack_index(SparseWeights.from_nz(weights.values, buffer).index)

    variants = {
        "were all read as 0": lambda: 0 * index,
        "of each byte were read from the high bits first": lambda: fields[:, every ^ 3],
        "of each byte had their nibbles swapped": lambda: fields[:, every ^ 2],
        "of each group were exchanged": lambda: index[:, slots ^ 1],
        "were all counted from the group's first element; the second counts from the next": lambda: index - second,
        "put a lone non-zero that is last in its group into the first slot": lone_last,
        "were stored in the tiled layout but read by rows": lambda: unpack_index(
            weights.index_nz().reshape(-1)[: packed.size].reshape(packed.shape)
        ),
        "were stored by rows but read in the tiled layout": untiled,
    }
    for shift, unit in ((2, "group"), (4, "byte")):
        for sign, words in ((1, "late"), (-1, "early")):
            variants[f"were read one {unit} too {words}"] = partial(np.roll, fields, -sign * shift)
            variants[f"of each row were rotated one {unit} too {words}"] = partial(np.roll, index, -sign * shift, 1)

    for size in (size for size in TILE_SIZES if size < len(index)):
        variants[f"of the first {size} rows were used in every tile"] = partial(
            index.take, np.arange(len(index)) % size, 0
        )

    def run(variant: str) -> np.ndarray:
        """Not all places can be written as indices, so each value of a group gets a call of its own."""
        places, sums = origins.astype(np.int32) + variants[variant]()[:, :count], []
        for slot in (slice(0, None, 2), slice(1, None, 2), slice(0)):
            dense = np.zeros(weights.shape, np.int8)
            np.put_along_axis(dense, places[:, slot], weights.values[:, slot], 1)
            sums.append(invocation.changed(**{name: dense}).run())
        return sums[0] + sums[1] - sums[2]  # the last is the bias alone

    for words in variants:
        yield Guess(Cause.WRONG_SPARSE_INDICES, f"The sparse indices {words}", run=partial(run, words))
