"""One pass over arrays reaches every element, however they lie in memory."""

import numpy as np
import pytest

from cubesim import mmad
from cubesim.jit.elementwise import MOST_ARRAYS, copy, elementwise
from cubesim.jit.values import U32

pytestmark = pytest.mark.bits


def mix(x, y, z):
    return x.to(U32) * 3 + y.to(U32) * 5 + z.to(U32)


def scattered(rng, shape, dtype, broadcast=True):
    """A view with its axes in any order, some of them strided, reversed, padded or broadcast; and its memory."""
    shape = [1 if broadcast and rng.random() < 0.25 else n for n in shape]
    steps, order = rng.choice([1, 1, 1, 1, 1, 2, -1], len(shape)), np.arange(len(shape))
    if rng.random() < 0.4:
        rng.shuffle(order)
    extents = [shape[axis] * abs(steps[axis]) + (rng.random() < 0.2) for axis in order]
    memory = rng.integers(0, 256, extents, dtype)
    view = memory.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]
    return view[(*map(slice, shape), ...)], memory


@pytest.mark.parametrize(
    "shape",
    [(), (1,), (17,), (40001,), (9, 2), (5000, 3), (3, 5000), (70, 130), (900, 3, 2), (5, 1, 33, 9), (411, 3, 131)],
    ids=str,
)
def test_every_layout_gives_numpys_result_and_touches_nothing_else(shape):
    rng = np.random.default_rng(len(shape))
    for _ in range(40):
        x, y, z = (scattered(rng, shape, dtype)[0] for dtype in (np.uint8, np.uint16, np.uint64))
        out, memory = scattered(rng, shape, np.uint32, broadcast=False)
        out[...] = x * np.uint32(3) + y * np.uint32(5) + z
        expected, out[...] = memory.copy(), 0
        elementwise(mix, (), [x, y, z], out)
        assert np.array_equal(memory, expected)


def test_the_output_may_be_an_input():
    rng = np.random.default_rng(0)
    for _ in range(20):
        (out, _), (y, _) = scattered(rng, (300, 5), np.uint32, broadcast=False), scattered(rng, (300, 5), np.uint32)
        expected = out * 4 + y * 5
        assert np.array_equal(elementwise(mix, (), [out, y, out], out), expected)


def test_a_long_transposing_copy():
    x = np.random.default_rng(0).integers(0, 256, (2100, 2051), np.uint8)
    assert np.array_equal(copy(x.T, np.empty(x.T.shape, np.uint8)), x.T)


def test_threads_left_waiting_by_a_pass_can_help_a_product_and_back(monkeypatch):
    monkeypatch.setenv("CUBESIM_NUM_THREADS", "3")
    total, ones = np.zeros(300_000, np.uint32), np.ones((256, 256), np.float16)
    for _ in range(30):
        elementwise(mix, (), [np.array(1, np.uint32), np.array(0, np.uint32), total], total)
        assert (mmad(ones, ones) == 256).all()
    assert (total == 90).all()


def total(first, *others):
    return sum(others, first)


@pytest.mark.parametrize("threads", [1, 2])
def test_every_input_reaches_a_large_pass_and_too_many_are_refused(threads, monkeypatch):
    monkeypatch.setattr("cubesim.jit.elementwise.thread_count", lambda: threads)
    inputs, out = [np.full(1 << 18, 1 << bit, np.uint32) for bit in range(MOST_ARRAYS)], np.empty(1 << 18, np.uint32)
    assert np.all(elementwise(total, (), inputs[:-1], out) == 2 ** (MOST_ARRAYS - 1) - 1)
    with pytest.raises(TypeError, match="at most"):
        elementwise(total, (), [x[:8] for x in inputs], out[:8])
