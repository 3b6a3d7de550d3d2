import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cubesim import CubeSimError, atomic_add, cast, fixpipe, get_chip, pack_quant_param
from tests.oracles import exact as oracle
from tests.oracles.vector import DTYPES, Unit, each, f32, floats, from_bits, generators

pytestmark = pytest.mark.bits

SCALED = {
    "DEQF16": ("int32", "float16"),
    "REQ8": ("int32", "b8"),
    "QF322B8_PRE": ("float32", "b8"),
    "QS322BF16_PRE": ("int32", "bfloat16"),
    "QF322F16_PRE": ("float32", "float16"),
    "QF322BF16_PRE": ("float32", "bfloat16"),
    "QF322F32_PRE": ("float32", "float32"),
    "QF322FP8_PRE": ("float32", "float8_e4m3fn"),
    "QF322HIF8_PRE": ("float32", "hifloat8"),
}
ON_BOTH = list(SCALED)[:3]
INTS, FLOATS = np.ones((2, 3), np.int32), np.ones((2, 3), np.float32)


def written(x, word, target, *, shifts, relu, saturate):
    if shifts and word >> 36 & 1:
        x = min(max(int(x) >> (word >> 32 & 15) + 1, -32768), 32767)
    t = f32(f32(x) * (0 if relu and x <= 0 else from_bits(word & 0xFFFFE000)))
    t = t + 0 if relu and x <= 0 else t
    if target != "b8":
        return oracle.round_to(t, target, "away" if target == "hifloat8" else "even", saturate and target != "float32")
    offset = (word >> 37 & 255) - (word >> 37 & 256)
    low, high = (-128, 127) if word >> 46 & 1 else (0, 255)
    return min(max((0 if math.isnan(t) else round(min(max(t, -256), 255))) + offset, low), high)


@pytest.mark.parametrize(("mode", "chip"), [*((mode, "950") for mode in SCALED), *((mode, "910b") for mode in ON_BOTH)])
@settings(max_examples=settings().max_examples // 5)
@given(rng=generators, per_column=st.booleans(), relu=st.booleans(), signed=st.booleans(), saturate=st.booleans())
def test_every_scaled_mode_follows_its_word(mode, chip, rng, per_column, relu, signed, saturate):
    source, target = SCALED[mode]
    integers = (rng.integers(-(2**31), 2**31, (4, 19)) >> rng.integers(0, 31, (4, 19))).astype(np.int32)
    acc = integers if source == "int32" else floats(rng, (4, 19), source)
    count = 19 if per_column else 1
    scales = (rng.standard_normal(count) * 2.0 ** rng.integers(-10, 4, count)).astype(np.float32)
    noise = rng.integers(0, 2**32, count, np.uint64) << 32 & ~np.uint64(1 << 46)
    words = scales.view(np.uint32) | noise | np.uint64(signed << 46)
    result = fixpipe(acc, mode="V" * per_column + mode, param=words, relu=relu, chip=get_chip(chip, saturate=saturate))
    assert oracle.format_name(result) == (target if target != "b8" else "int8" if signed else "uint8")
    options = {"shifts": chip == "910b" and source == "int32", "relu": relu, "saturate": saturate}
    columns = np.broadcast_to(words, 19).tolist()
    expected = [
        [written(x, word, target, **options) for x, word in zip(row, columns, strict=True)] for row in acc.tolist()
    ]
    oracle.assert_same(result, expected)


@given(generators, st.sampled_from(list(DTYPES)), st.booleans())
def test_unscaled_modes_only_cast(rng, format, relu):
    acc = floats(rng, 50, "float32")
    expected = oracle.rounded(each(Unit("910b").relu, acc) if relu else acc, format)
    oracle.assert_same(fixpipe(acc, format, relu=relu), expected)


def test_int32_passes_whole():
    acc = np.array([2**31 - 1, -(2**31), 2**24 + 1], np.int32)
    assert fixpipe(acc).tolist() == acc.tolist()
    assert fixpipe(acc, mode="NoQuant", relu=True, clip=2**31 - 2).tolist() == [2**31 - 2, 0, 2**24 + 1]


def test_hybrid_mode_rounds_as_the_cast_does():
    acc = np.random.default_rng(0).standard_normal(500, np.float32) * 300
    result = fixpipe(acc, mode="QF322HIF8_PRE_HYBRID", scale=2, chip="950")
    oracle.assert_same(result, cast(acc * 2, "hifloat8", rounding="hybrid"))
    assert (result != fixpipe(acc, "hifloat8", scale=2, chip="950")).any()


def test_the_scale_is_truncated_but_not_in_the_reference():
    one = np.ones(1, np.float32)
    assert fixpipe(one, "fp32", scale=0.8401877, chip="950") == 0.83984375
    assert fixpipe.reference(one, "fp32", scale=0.8401877, chip="950") == 0.8401877


def test_rounding_and_relu_come_before_the_offset():
    acc = np.array([1, 3, -40, 900], np.int32)
    assert fixpipe(acc, "int8", scale=0.5, offset=1).tolist() == [1, 3, -19, 127]
    assert fixpipe(acc, "uint8", scale=0.5, offset=-1, relu=True).tolist() == [0, 1, 0, 254]
    assert fixpipe(acc, "int8", scale=0.5, offset=1, negative_slope=0.25, clip=6).tolist() == [1, 3, -4, 6]
    assert fixpipe.reference(acc, "int8", scale=0.5, offset=1, negative_slope=0.25, clip=6).tolist() == [
        1.5,
        2.5,
        -4,
        6,
    ]


def test_a_slope_is_a_second_short_scale():
    result = fixpipe(np.array([-1, 7, np.nan], np.float32), negative_slope=0.8401877, clip=6)
    oracle.assert_same(result, [-0.83984375, 6, math.nan])


def test_packed_words():
    assert pack_quant_param(1.5) == 0x0000_4000_3FC0_0000
    assert pack_quant_param(-1.5, -1, signed=False, shift=16) == 0x0000_3FFF_BFC0_0000
    assert (pack_quant_param(0.0, [2.5, 300, -300], signed=False) >> 37).tolist() == [2, 255, 256]
    tie = 1 + 2.0**-11
    assert [pack_quant_param(tie, rounding=mode) & 0xFFFF for mode in ("truncate", "even", "away")] == [0, 0, 0x2000]


@given(generators, st.sampled_from(list(DTYPES)), st.integers(0, 3))
def test_atomic_add_casts_each_addend_first(rng, format, count):
    memory, addends = floats(rng, 40, format), floats(rng, (count, 40), "float32")
    before, expected = memory.tobytes(), memory
    for addend in addends:
        expected = each(Unit("910b", format).add, expected, oracle.rounded(addend, format))
    oracle.assert_same(atomic_add(memory, *addends), expected)
    assert memory.tobytes() == before


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32])
def test_atomic_add_of_integers_saturates(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    assert atomic_add(np.array([high, low, 5], dtype), [9, -9, 9], -1).tolist() == [high - 1, low, 13]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fixpipe(FLOATS.astype(np.float16)), "acc must be"),
        (lambda: fixpipe(INTS, "bf16", scale=1.0), "out_dtype is bfloat16; Ascend 910B writes int32 with a scale as"),
        (lambda: fixpipe(FLOATS, mode="QF322F16_PRE"), "mode is 'QF322F16_PRE'"),
        (lambda: fixpipe(FLOATS, mode="F322F16", scale=2.0), "mode is 'F322F16'"),
        (lambda: fixpipe(INTS, "int8", mode="DEQF16"), "mode DEQF16 writes float16"),
        (lambda: fixpipe(INTS, scale=2.0), "out_dtype is None"),
        (lambda: fixpipe(INTS, mode="DEQF16", scale=[1.0, 2, 3]), "VDEQF16"),
        (lambda: fixpipe(INTS, "fp16", scale=[1.0, 2]), "does not broadcast"),
        (lambda: fixpipe(INTS, "fp16", scale=[[1.0], [2]]), "not per row"),
        (lambda: fixpipe(INTS, "fp16", scale=[1, 1e-44, 1]), "at index 1"),
        (lambda: fixpipe(INTS, "fp16", scale=np.inf), "normal float32"),
        (lambda: fixpipe(INTS, "fp16", param=0x7FC00000), "scale in param is nan"),
        (lambda: fixpipe(INTS, "fp16", param=1.5), "64-bit words"),
        (lambda: fixpipe(INTS, "fp16", param=0, scale=1), "either"),
        (lambda: fixpipe(INTS, "fp16", offset=1), "offset applies only"),
        (lambda: fixpipe(INTS, "uint8", param=pack_quant_param(1.0)), "bit 46"),
        (lambda: pack_quant_param(1.0, shift=17), "shift"),
        (lambda: atomic_add(INTS, FLOATS), "addend 0 is float32"),
        (lambda: atomic_add(INTS.astype(np.uint8), INTS), "memory is uint8"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(CubeSimError, match=message):
        call()
