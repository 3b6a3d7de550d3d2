"""A user's own numba kernels get cubesim's bits."""

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import cubesim
from cubesim import CubeSimError, cast
from cubesim.formats.catalog import FLOAT32, get_format
from cubesim.numba import mmad, round_to, to_hf32
from cubesim.testing.samples import boundary_values, sample
from tests.oracles import exact as oracle

pytestmark = pytest.mark.bits


def roundings(x):
    return (
        round_to(x, "fp16"),
        round_to(x, "bf16", "truncate"),
        round_to(x, "e4m3", saturate=True),
        round_to(x, "hifloat8"),
        round_to(x, "fp32", "odd"),
        to_hf32(x),
        to_hf32(x, "950", "away"),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_is_that_of_cast_with_and_without_numba(dtype):
    random_bits = np.random.default_rng(0).integers(0, 2**32, 200, np.uint32).view(np.float32)
    parts = [random_bits, sample("ties", FLOAT32, (200,), 0), boundary_values(FLOAT32, specials=True)]
    x = cast(np.concatenate(parts), dtype)
    if dtype is np.float64:
        x *= 1 + 2.0**-40
    expected = [
        cast(x, "fp16"),
        cast(x, "bf16", rounding="truncate"),
        cast(x, "e4m3", saturate=True),
        cast(x, "hifloat8"),
        cast(x, "fp32", rounding="odd"),
        cubesim.to_hf32(x),
        cubesim.to_hf32(x, chip="950", rounding="away"),
    ]
    for function in (numba.njit(roundings, fastmath=dtype is np.float64), roundings):
        oracle.assert_same(np.array([function(value) for value in x]).T, [cast(each, "fp64") for each in expected])


@numba.njit
def tiled(acc, a, b, dtype, chip):
    for row in range(0, len(a), 16):
        for k in range(0, len(b), 32):
            mmad(acc[row : row + 16], a[row : row + 16, k : k + 32], b[k : k + 32], dtype, chip)


@pytest.mark.parametrize(("dtype", "chip"), [("fp16", "910b"), ("hf32", "910b"), ("fp32", "950"), ("e4m3", "950")])
def test_a_tiled_kernel_gets_the_bits_of_one_mmad(dtype, chip):
    a, b, acc = (sample("normal", FLOAT32, shape, 0) for shape in [(20, 70), (70, 32), (20, 32)])
    operands = [x if dtype == "hf32" else cast(x, dtype) for x in (a, b)]
    expected = cubesim.mmad(*operands, acc, chip=chip, hf32=dtype == "hf32")
    tiled(acc, a, b, dtype, chip)
    oracle.assert_same(acc, expected)


def test_int8_tiles():
    a, acc = sample("normal", get_format("int8"), (20, 70), 0), np.ones((20, 20), np.int32)
    mmad(acc, a, a.T, "int8")
    assert np.array_equal(acc, a.astype(int) @ a.T.astype(int) + 1)


def test_empty_tiles_add_nothing():
    acc = np.ones((4, 4), np.float32)
    mmad(acc, np.ones((4, 0), np.float32), np.ones((0, 4), np.float32), "fp16")
    mmad(acc[:0], np.ones((0, 4), np.float32), np.ones((4, 4), np.float32), "fp16")
    assert (acc == 1).all()


def test_an_operand_may_be_the_accumulator():
    x = sample("integers", FLOAT32, (40, 40), 0)
    expected = x + x @ x
    mmad(x, x, x, "fp32")
    assert np.array_equal(x, expected)


def test_mistakes_are_named():
    tile = np.zeros((16, 32), np.float32)
    with pytest.raises(CubeSimError, match=r"b \[k, n\], got \(16, 32\), \(16, 32\) and \(16, 32\)"):
        tiled(tile, tile, tile, "fp16", "910b")
    with pytest.raises(CubeSimError, match="acc must be float32"):
        mmad(np.zeros((16, 16)), tile, tile.T, "fp16")
    with pytest.raises(CubeSimError, match="lacks"):
        mmad(tile[:, :16].copy(), tile, tile.T, "e4m3", "910b")
    with pytest.raises(TypingError, match="none of cubesim's formats"):
        numba.njit(lambda x: round_to(x, "fp17"))(1.0)
    with pytest.raises(TypingError, match="must be constants"):
        numba.njit(lambda x, dtype: round_to(x, dtype))(1.0, "fp16")


def test_a_whole_tile_can_be_rounded():
    x = sample("ties", FLOAT32, (6, 9), 0).T
    rounded = numba.njit(lambda tile: round_to(tile, "bf16"))(x)
    np.testing.assert_array_equal(rounded, cast(cast(x, "bf16"), FLOAT32), strict=True)
