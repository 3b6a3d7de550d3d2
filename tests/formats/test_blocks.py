"""Operators that work chunk by chunk, to bound their memory, give the same bits with any chunk size."""

from functools import partial

import numpy as np
import pytest

from cubesim import addmm, matmul, mx_matmul, mx_quantize, vector
from cubesim.formats.blocks import blocks, chunks, in_blocks
from cubesim.schedules import SplitK, StreamK

rng = np.random.default_rng(0)
A, B, C = (rng.standard_normal(shape, np.float32) for shape in ((3, 21, 200), (200, 38), (21, 38)))
TILE = (16, 16, 64)


@pytest.mark.parametrize(
    "call",
    [
        partial(matmul, A, B, C[0], schedule=StreamK(tile=TILE)),
        partial(matmul, A[0], A.swapaxes(1, 2), schedule=SplitK(2, tile=TILE)),
        partial(mx_matmul, mx_quantize(A, "e4m3"), mx_quantize(B, "e4m3", axis=0), schedule=SplitK(2, True, tile=TILE)),
        partial(addmm, C, A[0], B, beta=0.3, alpha=0.7),
        partial(addmm, C[:, :1], A[0], B, schedule=StreamK(tile=TILE)),
        partial(addmm, 1.5, A[0], B, beta=3),
        *(partial(vector.reduce_sum, A, axis) for axis in range(3)),
    ],
)
def test_the_chunk_size_changes_no_bit(call, monkeypatch):
    expected = call()
    monkeypatch.setattr("cubesim.formats.blocks.CHUNK_ELEMENTS", 50)
    np.testing.assert_array_equal(call(), expected, strict=True)


def test_the_last_block_is_shorter_or_filled_with_zeros():
    assert blocks(5, 2) == [slice(0, 2), slice(2, 4), slice(4, 5)]
    assert in_blocks(np.arange(1, 4)[:, None], 2, axis=0).tolist() == [[[1], [2]], [[3], [0]]]


def test_chunks_are_consecutive_runs_within_the_limit():
    x = np.arange(3 * 5 * 7).reshape(3, 5, 7)
    parts = [x[chunk].ravel() for chunk in chunks(x.shape, limit=10)]
    assert max(map(len, parts)) <= 10
    assert np.array_equal(np.concatenate(parts), x.ravel())
