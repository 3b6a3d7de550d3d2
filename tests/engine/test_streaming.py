"""Few rows of A read B in place, in either storage order. They must get the bits that they have in a tall product."""

import numpy as np
import pytest

import cubesim
import cubesim.numba
from cubesim import MXArray, cast, get_chip, mmad, mx_matmul
from cubesim.formats.catalog import get_format
from cubesim.testing.samples import sample
from tests.oracles import exact as oracle

pytestmark = pytest.mark.bits

TALL = 14


def both_orders(b):
    return b, np.asfortranarray(b)


@pytest.mark.parametrize(
    ("dtype", "chip", "rows"),
    [("bf16", "910b", 1), ("bf16", "910b", 7), ("fp16", "910b", 2), ("fp32", "910b", 1), ("fp32", "950", 1),
     ("e4m3", "950", 1), ("int8", "910b", 1)],
)  # fmt: skip
def test_few_rows_get_the_bits_of_a_tall_product(dtype, chip, rows):
    format = get_format(dtype)
    for kind, n, k in [("normal", 150, 4224), ("ties", 96, 208), ("wide", 96, 128), ("extreme", 96, 128)]:
        a, b = sample("normal", format, (TALL, k), 0), sample(kind, format, (k, n), 1)
        c = sample("normal", get_format("int32" if dtype == "int8" else "fp32"), (TALL, n), 2)
        expected = mmad(a, b, c, chip=chip)[:rows]
        for stored in both_orders(b):
            assert mmad(a[:rows], stored, c[:rows], chip=chip).tobytes() == expected.tobytes()


@pytest.mark.parametrize("odd_one", [np.nan, np.inf, 2.0**100, 2.0**-120])
def test_one_extreme_weight_is_noticed(odd_one):
    a, b = sample("normal", get_format("bf16"), (1, 128), 0), sample("normal", get_format("bf16"), (128, 96), 1)
    a[0, 37], a[0, 38], b[:, 70] = (2.0**30, 2.0**30, 0) if odd_one > 1 else (2.0**-25, 2.0**-25, 0)
    b[37, 70], b[38, 70] = odd_one, -odd_one * 1.25
    for stored in both_orders(b):
        oracle.assert_same(mmad(a, stored)[:, 68:72], oracle.matmul(a, b[:, 68:72], group=16))


def test_a_tie_hidden_below_float64_is_found():
    a, b = np.zeros((1, 128)), np.zeros((128, 96))
    a[0, :3], b[:3, 50] = (1, 2.0**-24, 2.0**-39), (1, 1, 2.0**-39)
    for stored in both_orders(cast(b, "bf16")):
        assert mmad(cast(a, "bf16"), stored)[0, 50] == 1 + 2.0**-23


@pytest.mark.parametrize("dtype", ["e4m3", "e2m1"])
@pytest.mark.parametrize("spread", [2, 40])
def test_mx_weights_get_the_bits_of_a_tall_product(dtype, spread):
    def operand(rows):
        scales = np.random.default_rng(rows).integers(127 - spread, 127 + spread, (rows, 3, 2), np.uint8)
        return MXArray(sample("normal", get_format(dtype), (rows, 192), rows), scales)

    a, w = operand(TALL), operand(100)
    expected = mx_matmul(a, w.mT)[:1]
    for elements in both_orders(w.elements):
        assert mx_matmul(a[:1], MXArray(elements, w.scales).mT).tobytes() == expected.tobytes()


def test_references_do_not_depend_on_the_number_of_rows():
    a, b = sample("wide", get_format("fp32"), (TALL, 128), 0), sample("wide", get_format("fp32"), (128, 96), 1)
    for stored in both_orders(b):
        assert cubesim.reference.matmul(a[:1], stored).tobytes() == cubesim.reference.matmul(a, b)[:1].tobytes()


def test_an_operand_that_overflows_as_it_is_cast_is_noticed():
    acc, a, b = np.zeros((1, 96), np.float32), np.ones((1, 128), np.float32), np.ones((128, 96), np.float32)
    b[5, 7] = 1e6
    cubesim.numba.mmad(acc, a, b, "e5m2", "950")
    assert acc[0, 6:8].tolist() == [128, np.inf]


def test_a_saturating_chip_streams_too():
    a, b, chip = np.ones((1, 128), np.float16), np.ones((128, 96), np.float16), get_chip(saturate=True)
    b[5, 7] = np.inf
    assert mmad(a, b, chip=chip)[0, 6:8].tolist() == [128, np.finfo(np.float32).max]
