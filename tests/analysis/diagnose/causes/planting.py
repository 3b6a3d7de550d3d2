"""Data to plant faults in, and the check that a fault is named."""

import numpy as np

from cubesim import cast, diagnose
from cubesim.formats.convert import widen


def normal(dtype, *shape, seed=0, std=1):
    return cast(np.random.default_rng([seed, *shape]).standard_normal(shape) * std, dtype)


def integers(*shape, seed=0, bits=8):
    values = np.random.default_rng([seed, *shape]).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, np.int8)
    return cast(values, f"int{bits}")


def scales(*shape, seed=0):
    return np.float32(np.random.default_rng([seed, *shape]).uniform(0.002, 0.02, shape))


def product(a, b):
    return widen(a) @ widen(b)


def replaced(x, index, values):
    """A copy of `x` that has `values`, which broadcast to all of it, at `index`."""
    x = x.copy()
    x[index] = np.broadcast_to(values, x.shape)[index]
    return x


def assert_named(cause, words, output, op, *args, **kwargs):
    """`output` is rounded to the operator's format first."""
    diagnosis = diagnose(cast(output, op.plan(*args, **kwargs).format), op, *args, **kwargs)
    assert (diagnosis.verdict, diagnosis.cause) == ("bug", cause), diagnosis
    assert words in diagnosis.explanation, diagnosis
    assert cause is None or {fault.cause for fault in diagnosis.faults} == {cause}, diagnosis
    return diagnosis


def named(value):
    return value if isinstance(value, str) else ""
