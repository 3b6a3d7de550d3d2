"""A part of a user's kernel that lives in another module."""

from numpy import float32, zeros

import cubesim


def tiled(a, b):
    total = zeros((len(a), b.shape[1]), float32)
    for k in range(0, len(b), 8):
        total += cubesim.mmad(a[:, k : k + 8], b[k : k + 8])
    return total
