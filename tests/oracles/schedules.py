"""K schedules the slow way: list the tasks, deal the work to the cores, and write down every k in turn."""

import numpy as np
from hypothesis import strategies as st

from cubesim.schedules import Plain, Shuffled, Slices, SplitK, StreamK
from tests.oracles import exact as oracle


def schedules():
    tiled = {
        "tile": st.tuples(st.integers(1, 3), st.integers(1, 3), st.sampled_from((16, 32, 48))),
        "order": st.sampled_from(("row", "z", "n")),
        "first_task": st.integers(0, 11),
    }
    return st.one_of(
        st.builds(Shuffled, **tiled),
        st.builds(StreamK, **tiled),
        st.builds(SplitK, st.integers(1, 5), st.booleans(), **tiled),
        st.builds(Slices, st.integers(1, 70)),
        st.just(Plain()),
    )


def tasks(order, down, across):
    if order == "row":
        return list(np.ndindex(down, across))
    if order == "n":
        return [(i, j) for j, i in tasks("z", across, down)]
    listed = []
    for band, top in enumerate(range(0, down, 3)):
        for j in range(across)[:: -1 if band % 2 else 1]:
            listed += [(i, j) for i in range(down)[top : top + 3]]
    return listed


def _dealt(items, hands):
    return [[items[i] for i in hand] for hand in np.array_split(np.arange(len(items)), hands)]


def _turned(pieces, core):
    return [index for step in range(len(pieces)) for index in pieces[(core + step) % len(pieces)]]


def orders(schedule, m, n, k, cores):
    """For each output, the values of k that each of its accumulators takes, in order."""
    if isinstance(schedule, Plain | Slices):
        length = getattr(schedule, "length", k) or 1
        slices = [list(range(k))[start:][:length] for start in range(0, k, length)]
        return dict.fromkeys(np.ndindex(m, n), slices)
    height, width, depth = schedule.tile
    tiles = tasks(schedule.order, len(range(0, m, height)), len(range(0, n, width)))
    pieces = [list(range(k))[start:][:depth] for start in range(0, k, depth)]
    core_of = lambda task: (schedule.first_task + task) % cores  # noqa: E731
    by_tile = {tile: [_turned(pieces, core_of(task))] for task, tile in enumerate(tiles)}
    if isinstance(schedule, SplitK):
        slices = [hand for hand in _dealt(pieces, schedule.factor) if hand]
        for task, tile in enumerate(tiles):
            by_tile[tile] = [
                _turned(hand, core_of(i * len(tiles) + task) * schedule.shuffled) for i, hand in enumerate(slices)
            ]
    if isinstance(schedule, StreamK):
        left_over = tiles[len(tiles) // cores * cores :]
        hands = _dealt([(tile, piece) for tile in left_over for piece in pieces], cores)
        for tile in left_over:
            owned = [[piece for owner, piece in hand if owner == tile] for hand in hands]
            by_tile[tile] = [_turned(own, core) for core, own in enumerate(owned) if own]
    return {(i, j): by_tile[i // height, j // width] for i, j in np.ndindex(m, n)}


def matmul(a, b, bias, schedule, cores, **model):
    """The float32 results of a 2-D product under a schedule, as float64."""
    a, b = oracle.values(a), oracle.values(b)
    result = np.zeros((a.shape[0], b.shape[1])) + (0 if bias is None else oracle.values(bias))
    for (i, j), partials in orders(schedule, *result.shape, a.shape[1], cores).items():
        for number, partial in enumerate(partials):
            total = 0.0 if number else float(result[i, j])
            # A jump in k starts a new instruction.
            for run in np.split(np.array(partial, int), np.flatnonzero(np.diff(partial) != 1) + 1):
                total = oracle.dot(a[i, run].tolist(), b[run, j].tolist(), total, **model)
            result[i, j] = oracle.fused(float(result[i, j]), [total]) if number else total
    return result
