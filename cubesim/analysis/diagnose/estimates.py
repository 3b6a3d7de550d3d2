"""What the search for causes asks about right results, answered by one subcall at a time."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from cubesim.analysis.diagnose.subcalls import Subcalls
from cubesim.analysis.diagnose.subject import Estimate, Estimator

_KEPT = 4


def estimate_of(subcalls: Subcalls, estimator: Estimator) -> Estimate:
    """For flat indices into the whole output."""
    shape = np.atleast_1d(subcalls.simulated).shape

    @lru_cache(_KEPT)
    def own_estimate(number: int) -> Estimate:
        subcall = subcalls.all[number]
        return estimator(subcall.invocation, subcall.of(subcalls.simulated))

    if len(subcalls.all) == 1:
        return own_estimate(0)
    starts, stops = (
        np.array([[getattr(x, end) for x in each.chunk] for each in subcalls]) for end in ("start", "stop")
    )

    def gathered(field: Callable[[Estimate], Callable[[np.ndarray], np.ndarray]], points: np.ndarray) -> np.ndarray:
        places, values = np.stack(np.unravel_index(points.reshape(-1), shape)), np.empty(points.size)
        lowest, highest = places.min(1, initial=max(shape)), places.max(1, initial=0)
        for number in np.flatnonzero(((starts <= highest) & (stops > lowest)).all(1)).tolist():
            start, stop = starts[number, :, None], stops[number, :, None]
            if (inside := ((places >= start) & (places < stop)).all(0)).any():
                own = np.ravel_multi_index(tuple(places[:, inside] - start), tuple((stop - start).flat))
                values[inside] = field(own_estimate(number))(own)
        return values.reshape(points.shape)

    return Estimate(
        lambda points: gathered(lambda each: each.unrounded, points),
        lambda points: gathered(lambda each: each.noise, points),
    )
