"""Hypotheses about the 2-bit indices of 2:4 sparse weights."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.case import Hypothesis, Outcome
from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.mismatch import Finding, Scene
from cubesim.hardware.sparsity import GROUP, SparseWeights, unpack_index
from cubesim.ops.matmul.dense import matmul

_COLUMNS, _MOST_ROWS, _MOST_MOVES = 4, 512, 256
_ROWS_PER_MOVE = 2


def _parts(scene: Scene) -> tuple[np.ndarray, SparseWeights, np.ndarray]:
    """A as [m, k], the weights, and for each value the place in K that its index 0 stands for."""
    a, weights = scene.case.arguments["a"], scene.case.arguments["weights"]
    slots = np.arange(weights.values.shape[1])
    a = a.swapaxes(-1, -2) if scene.case.arguments.get("transpose_a") else a
    return a.reshape(-1, weights.shape[1]), weights, slots // 2 * GROUP + slots % 2


def other_indices(scene: Scene) -> Iterator[Hypothesis]:
    if "weights" not in scene.case.factors:
        return
    _, weights, origins = _parts(scene)
    packed, count = weights.index, len(origins)
    fields = unpack_index(packed)
    index, slots, every = fields[:, :count].astype(np.int64), np.arange(count), np.arange(fields.shape[1])
    lone_last = np.repeat((weights.values[:, ::2] == 0) & (index[:, 1::2] == 2), 2, 1)
    tiled = weights.index_nz().reshape(-1)
    untiled = np.pad(packed.reshape(-1), (0, tiled.size - packed.size))
    variants = {
        "were all read as 0": 0 * index,
        "of each byte were read from the high bits first": fields[:, every ^ 3],
        "of each byte had their nibbles swapped": fields[:, every ^ 2],
        "of each group were exchanged": index[:, slots ^ 1],
        "were all counted from the group's first element; the second counts from the next": index - slots % 2,
        "put a lone non-zero that is last in its group into the first slot": index - lone_last * (slots % 2) * 3,
        "were stored in the tiled layout but read by rows": unpack_index(tiled[: packed.size].reshape(packed.shape)),
        "were stored by rows but read in the tiled layout": unpack_index(
            SparseWeights.from_nz(weights.values, untiled).index
        ),
    }
    for shift, unit in ((2, "group"), (4, "byte")):
        for sign, words in ((1, "late"), (-1, "early")):
            variants[f"were read one {unit} too {words}"] = np.roll(fields, -sign * shift)
            variants[f"of each row were rotated one {unit} too {words}"] = np.roll(index, -sign * shift, 1)
    for words, variant in variants.items():
        predict = partial(_with_places, scene, origins + variant[:, :count])
        yield Hypothesis(Cause.WRONG_SPARSE_INDICES, f"The sparse indices {words}", predict=predict)


def _with_places(scene: Scene, places: np.ndarray) -> Outcome:
    """The outcome if each value multiplies that place in K. Not all such places can be written as indices."""
    a, weights, origins = _parts(scene)
    centre = scene.expected.centre.reshape(len(a), -1).copy()
    for sign, chosen in ((-1, origins + unpack_index(weights.index, len(origins))), (1, places)):
        for slot in (slice(0, None, 2), slice(1, None, 2)):
            dense = np.zeros(weights.shape, np.int8)
            np.put_along_axis(dense, chosen[:, slot], weights.values[:, slot], 1)
            centre += sign * matmul(a, dense.T)
    return scene.with_centre(centre.reshape(scene.device.shape))


def scattered_indices(scene: Scene) -> Finding | None:
    """Move single values to other places in their groups until some wrong columns come out exactly."""
    if "weights" not in scene.case.factors:
        return None
    a, weights, origins = _parts(scene)
    rows = a[:_MOST_ROWS].astype(np.float64)
    columns = np.flatnonzero(scene.wrong.reshape(len(a), -1)[:_MOST_ROWS].any(0))[:_COLUMNS]
    repaired = []
    for column in columns:
        device, centre = (x.reshape(len(a), -1)[:_MOST_ROWS, column] for x in (scene.device, scene.expected.centre))
        places = origins + unpack_index(weights.index[column], len(origins))
        found = _pursue(rows, weights.values[column], places, device.astype(np.float64) - centre)
        if found is not None:
            slots = np.flatnonzero(found != places)
            repaired.append((column, places[slots[0]], found[slots[0]], len(slots)))
    if 2 * len(repaired) <= len(columns):
        return None
    column, right, wrong, count = repaired[0]
    story = f"Some sparse indices are wrong: the weight at [{column}, {right}] was multiplied by k = {wrong}"
    story += f", and {count - 1} more of that row went astray" * (count > 1)
    support = f"Other indices reproduce {len(repaired)} of the {len(columns)} wrong columns examined exactly"
    return Finding(Cause.WRONG_SPARSE_INDICES, story, support)


def _pursue(rows: np.ndarray, values: np.ndarray, places: np.ndarray, residual: np.ndarray) -> np.ndarray | None:
    """The places that leave no residual, by the best single move at a time."""
    places, values = places.copy(), values.astype(np.float64)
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
