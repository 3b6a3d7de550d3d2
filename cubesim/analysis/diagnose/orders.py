"""What the order of summation can do to a few outputs, worked out from their single products."""

from collections.abc import Iterator

import numpy as np

from cubesim.formats.blocks import in_blocks
from cubesim.formats.catalog import FLOAT32, INT32
from cubesim.ops.plan import Call
from cubesim.ops.products import Product

_MOST_POINTS, _FEWEST_POINTS, _MOST_PRODUCTS = 64, 8, 1 << 18
_LANES = (1, 2, 4, 8, 16, 32, 64)
_K_BLOCKS = (64, 256, 1024)
_SIGMAS = 3  # in units of u times the partial sums' norm, of which one rounding error is under a half
_MARGIN = 4


def sample_of(mask: np.ndarray, k: int) -> np.ndarray:
    """The flat indices of as many marked elements as are quick to examine."""
    count, flat = int(np.count_nonzero(mask)), mask.reshape(-1)
    wanted = min(count, max(_FEWEST_POINTS, min(_MOST_POINTS, _MOST_PRODUCTS // max(k, 1))))
    random = np.random.default_rng(0)
    if count > flat.size // _MOST_POINTS > _MOST_POINTS:  # a list of them all would be large
        tried = np.unique(random.integers(flat.size, size=4 * wanted * flat.size // count))
        return random.permutation(tried[flat[tried]])[:wanted]
    return random.choice(np.flatnonzero(flat), wanted, replace=False)


def terms_at(call: Call, points: np.ndarray) -> list[np.ndarray] | None:
    """For each of a few distinct flat indices, its addend and then its products in float64; or None if unknown."""
    if call.products is None:
        return None
    marks = np.zeros(call.plan.shape or (1,), np.uint8)
    marks.flat[points] = 1 + np.arange(len(points))
    terms = [np.zeros(1)] * len(points)  # an output that no product covers is 0
    for product in call.products():
        if not isinstance(product, Product):
            return None
        numbers = product.place(marks)
        if not len(marked := np.flatnonzero(numbers.max(1, initial=0))):
            continue
        places, columns = np.nonzero(numbers[marked])
        rows = marked[places]
        addends = np.zeros((1, 1)) if product.addend is None else product.addend(rows, columns)
        addends = np.broadcast_to(addends, (len(rows), len(rows))).diagonal()
        found = np.column_stack([addends, product.left(rows) * product.right(columns)])
        for number, row in zip(numbers[rows, columns], found, strict=True):
            terms[number - 1] = row
    return terms


def is_exact_in_any_order(terms: np.ndarray, unit: float) -> bool:
    """Whether every partial sum is a multiple of the terms' lowest bit that the accumulator holds."""
    terms = terms[terms != 0]
    if not terms.size or not np.isfinite(terms).all():
        return not terms.size
    fractions, exponents = np.frexp(terms)
    significands = np.ldexp(fractions, 53).astype(np.int64)
    lowest = np.ldexp((significands & -significands).astype(np.float64), exponents - 53).min()
    return bool(lowest >= 2.0**FLOAT32.min_exponent and abs(terms).sum() * unit <= lowest)


def overshoot(terms: np.ndarray) -> float:
    """How much of an int32 sum can be lost to saturation, in the worst order."""
    return max(0, terms[terms > 0].sum() - INT32.max_value) + max(0, INT32.min_value - terms[terms < 0].sum())


def orders_lose_as_much(
    terms: list[np.ndarray], accumulators: np.ndarray, excess: np.ndarray, typical: np.ndarray, biased: bool
) -> bool:
    """Whether plain float32 loops over these terms end as far from the simulated accumulators as the device has.

    On constant or sorted data they do, since their errors add up or their partial sums are large.
    """
    losses = np.array([list(_losses(row)) for row in terms])  # [points, orders, (sum, noise)]
    moves, noise = losses[..., 0] - accumulators[:, None], losses[..., 1].max(1)
    if not np.all(abs(excess) <= _MARGIN * abs(moves).max(1) + _SIGMAS * noise):
        return False
    for signs in (1, np.sign(accumulators)) if biased else ():
        weights = signs / typical
        drifts = abs(weights @ moves).max()
        if abs(weights @ excess) > _MARGIN * drifts + _SIGMAS * np.linalg.norm(weights * noise):
            return False
    return True


def _losses(terms: np.ndarray) -> Iterator[tuple[float, float]]:
    """For each order, its sum and the size of its rounding noise."""
    yield terms.sum(), 0
    narrow = terms.astype(np.float32)
    chains = [in_blocks(narrow, lanes).T for lanes in _LANES] + [in_blocks(narrow, size) for size in _K_BLOCKS]
    for chain in (*chains, narrow[None, ::-1]):
        partial_sums = np.cumsum(chain, 1)
        joined = np.cumsum(partial_sums[:, -1])
        norm = float(np.linalg.norm(np.append(partial_sums, joined).astype(np.float64)))
        yield float(joined[-1]), norm * 2.0 ** -(FLOAT32.fraction_bits + 1)
