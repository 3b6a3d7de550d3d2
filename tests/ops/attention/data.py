import numpy as np

from tests.oracles import exact as oracle
from tests.oracles.vector import DTYPES


def normal(rng, *shapes, format="float16"):
    return [rng.standard_normal(shape).astype(DTYPES[format]) for shape in shapes]


def lists(*arrays):
    return [oracle.values(x).tolist() for x in arrays]


def paged(rng, sequences, page_size):
    """[batch, keys, ...] as shuffled pages, and their table."""
    batch, keys, *rest = sequences.shape
    order = rng.permutation(batch * keys // page_size)
    cache = np.empty((len(order), page_size, *rest), sequences.dtype)
    cache[order] = sequences.reshape(cache.shape)
    return cache, order.reshape(batch, -1)
