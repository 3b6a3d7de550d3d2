import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cubesim import CubeSimError, SparseWeights, sparse_compress, sparse_matmul
from cubesim.hardware.sparsity import pack_index, unpack_index

pytestmark = pytest.mark.bits

LOW, HIGH = -(2**31), 2**31 - 1


def device_matmul(a, values, indices, bias, clamp=True):
    """The manual's rule, one group at a time, clamped after each 32 of K."""
    a, values = a.astype(np.int64), values.astype(np.int64)
    total = np.zeros((*a.shape[:-1], len(values)), np.int64) + bias
    groups = a.shape[-1] // 4
    for g in range(groups):
        total += values[:, 2 * g] * a[..., 4 * g + indices[:, 2 * g]]
        total += values[:, 2 * g + 1] * a[..., 4 * g + 1 + indices[:, 2 * g + 1]]
        if clamp and (g % 8 == 7 or g == groups - 1):
            total = np.clip(total, LOW, HIGH)
    return total


@given(st.sampled_from([0, 1, 7, 33]), st.sampled_from([0, 1, 17, 70]), st.integers(0, 40), st.data())
def test_own_indices_are_decoded_as_the_device_does(m, n, groups, data):
    random = np.random.default_rng(data.draw(st.integers(0, 999)))
    size = data.draw(st.sampled_from([64, 128]))  # under 64, no sum of two values leaves int8
    a = random.integers(-128, 128, (*data.draw(st.sampled_from([(), (2,)])), m, 4 * groups), np.int8)
    values = np.asfortranarray(random.integers(-size, size, (n, 2 * groups), np.int8))
    indices = random.integers(0, 3, values.shape)
    bias = random.choice([LOW, LOW + 9999, 0, 5, HIGH - 9999, HIGH], n).astype(np.int32)
    weights = SparseWeights(values, pack_index(indices))
    expected = device_matmul(a, values, indices, bias).astype(np.int32)
    np.testing.assert_array_equal(sparse_matmul(a, weights, bias), expected, strict=True)
    assert np.array_equal(sparse_matmul(a.swapaxes(-1, -2).copy(), weights, bias, transpose_a=True), expected)
    unclamped = device_matmul(a, values, indices, bias, clamp=False)
    assert np.array_equal(sparse_matmul.reference(a, weights, bias), unclamped)
    assert np.array_equal(a.astype(np.int64) @ weights.to_dense().T + bias, unclamped)
    assert np.array_equal(unpack_index(weights.index, 2 * groups), indices)
    tiled = SparseWeights.from_nz(values, weights.index_nz().tobytes())
    assert np.array_equal(tiled.index, weights.index)


def test_every_pattern_encodes_by_the_manuals_table():
    for mask in itertools.product([0, 1], repeat=4):
        w = np.int8([mask]) * np.int8([-128, 127, -3, 4])
        kept = np.flatnonzero(mask)[:2].tolist()
        weights = sparse_compress(w, prune="first" if sum(mask) > 2 else False)
        indices, values = {
            0: lambda: ([0, 0], [0, 0]),
            1: lambda p: ([p, 0], [w[0, p], 0]) if p < 3 else ([0, 2], [0, 4]),  # noqa: B023
            2: lambda p, q: ([p, q - 1], [w[0, p], w[0, q]]),  # noqa: B023
        }[len(kept)](*kept)
        assert (unpack_index(weights.index, 2).tolist(), weights.values.tolist()) == ([indices], [values])
        assert np.array_equal(weights.to_dense(), np.where(np.isin(range(4), kept), w, 0))


def test_documented_indices(vectors):
    examples = json.loads((vectors / "documented_examples.json").read_text("utf-8"))["examples"]
    example = next(each for each in examples if each["id"] == "sparse_index")
    for mask, indices in example["nonzero_mask_to_index"].items():
        assert unpack_index(sparse_compress(np.int8([list(map(int, mask))])).index, 2).tolist() == [indices]
    assert pack_index(example["packing"]["indices"]).tolist() == [example["packing"]["byte"]]


def test_lone_last_non_zero():
    a = np.int8([[2, 3, 5, 7]])
    assert sparse_matmul(a, np.int8([[0, 0, 0, 11]])) == 77
    assert sparse_matmul(a, SparseWeights(np.int8([[11, 0]]), [[0b1000]])) == 22  # what the vendor's generator encodes


def test_literal_index_bytes():
    w = np.zeros((17, 72), np.int8)
    w[0, :8], w[1, 8:12], w[16, 64:68] = [0, 1, 0, 2, 3, 0, 4, 0], [0, 0, 5, 6], [0, 7, 8, 0]
    expected = bytearray(512)
    expected[0], expected[9], expected[384] = 0x49, 0x0A, 0x05
    weights = sparse_compress(w)
    assert (weights.index_nz().shape, weights.index_nz().tobytes()) == ((2, 2, 16, 8), expected)
    assert weights.values[0, :4].tolist() == [1, 2, 3, 4]


def test_pruning_keeps_the_two_largest_and_the_earlier_on_a_tie():
    w = np.int8(list(itertools.product([-128, -5, 0, 5, 127], repeat=4)))
    expected = w.copy()
    np.put_along_axis(expected, np.argsort(-abs(w.astype(int)), axis=1, kind="stable")[:, 2:], 0, axis=1)
    assert np.array_equal(sparse_compress(w.reshape(25, 100), prune=True).to_dense(), expected.reshape(25, 100))


def test_index_3_is_refused_with_its_position_even_if_written_later():
    values, index = np.ones((2, 8), np.int8), np.zeros((2, 2), np.uint8)
    weights = SparseWeights(values, index)
    for shift, columns in ((0, "8:12"), (2, "8:12"), (4, "12:16"), (6, "12:16")):
        index[1, 1] = 3 << shift
        for call in (lambda: SparseWeights(values, index), lambda: sparse_matmul(np.ones((1, 16), np.int8), weights)):
            with pytest.raises(CubeSimError, match=rf"index\[1, 1\] holds a 3, for the weights at \[1, {columns}\]"):
                call()


def test_plan():
    plan = sparse_matmul.plan(np.ones((3, 8), np.int8), np.zeros((5, 8), np.int8))
    assert (plan.shape, plan.format.name, plan.kind, plan.depth) == ((3, 5), "int32", "sparse", 8)


A, W = np.ones((2, 8), np.int8), np.int8([[1, 0, 0, 1, 0, 0, 0, 0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: sparse_compress(np.int8([[0] * 8, [0] * 5 + [1, 2, 3]])),
            r"w\[1, 4:8\] is \[0, 1, 2, 3\].*prune=True",
        ),
        (lambda: sparse_compress(W.astype(np.float16)), "must be int8"),
        (lambda: sparse_compress(W[:, :6]), "multiple of 4"),
        (lambda: sparse_compress(W, prune="random"), "prune must be"),
        (lambda: SparseWeights(W, np.zeros((1, 8), np.uint8)), r"index must have shape \(1, 2\)"),
        (lambda: SparseWeights.from_nz(W, bytes(2)), "must be 128 bytes"),
        (lambda: pack_index([0, 3]), r"got 3 at \[1\]"),
        (lambda: sparse_matmul(A, W, chip="950"), "has no sparse products"),
        (lambda: sparse_matmul(A.astype(np.uint8), W), "a is uint8"),
        (lambda: sparse_matmul(A[:, :4], W), "a has K = 4"),
        (lambda: sparse_matmul(A, W, np.float32([1])), "start from int32"),
        (lambda: sparse_matmul(A, W, np.int32([1, 2, 3])), "does not broadcast"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(CubeSimError, match=message):
        call()


def test_weights_of_several_pieces_decode_whole():
    w = np.random.default_rng(0).integers(-128, 128, (1031, 2052), np.int8)
    w[:, 1::2] = 0
    assert np.array_equal(sparse_compress(w).to_dense(), w)
