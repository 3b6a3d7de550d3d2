import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cubesim import CubeSimError, Status, get_chip, lerp
from tests.oracles import exact as oracle
from tests.oracles.vector import DTYPES, Unit, each, f32, floats, generators

pytestmark = pytest.mark.bits

chips, formats = st.sampled_from(["910b", "950"]), st.sampled_from(list(DTYPES))
ONES = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("format", "start", "end", "weight", "on_910b", "on_950"),
    [
        ("float32", -3, 7, 0.3, 0x00000000, 0x34000000),
        ("float32", 1, 10, 0.7, 0x40E9999A, 0x40E99999),
        ("float16", 1, 10, 0.3, 0x4367, 0x4366),
        ("float16", 1, 7, 0.7, 0x4534, 0x4533),
        ("bfloat16", 1, 7, 0.3, 0x4034, 0x4033),
        ("bfloat16", 1, 10, 0.7, 0x40E9, 0x40EA),
    ],
)
def test_check_values(format, start, end, weight, on_910b, on_950):
    start, end = np.array([[start], [end]], DTYPES[format])
    expected = {"910b": on_910b, "950": on_950} | ({} if format == "bfloat16" else {"910": on_910b})
    assert {chip: lerp(start, end, weight, chip=chip).view(f"u{end.itemsize}").item() for chip in expected} == expected


@given(generators, chips, formats, st.sampled_from([(5, 19), (5, 1), (19,), ()]))
def test_array_weights_follow_the_formula(rng, chip, format, weight_shape):
    start, end, weight = (floats(rng, shape, format) for shape in ((19, 5), (19,), (1, *weight_shape)))
    start, weight = start.T, weight.reshape(weight_shape)
    result = lerp(start, end, weight, chip=chip)
    assert result.dtype == DTYPES[format]
    oracle.assert_same(result, oracle.rounded(each(Unit(chip).lerp, start, end, weight), format))


@given(generators, chips, formats, st.floats(-2, 2) | st.floats(), st.sampled_from([*DTYPES, "float64"]))
def test_scalar_weights_are_rounded_as_the_chip_does(rng, chip, format, weight, out_dtype):
    start, end = floats(rng, (2, 37), format)
    seen = f32(weight) if chip == "950" else oracle.round_to(f32(weight) if format == "bfloat16" else weight, format)
    expected = oracle.rounded(oracle.rounded(each(Unit(chip).lerp, start, end, seen), format), out_dtype)
    oracle.assert_same(lerp(start, end, weight, chip=chip, out_dtype=out_dtype), expected)


def test_a_scalar_reaches_float16_directly_but_bfloat16_through_float32():
    for format, weight, seen in (("float16", 1 + 2**-11 + 2**-30, 1 + 2**-10), ("bfloat16", 1 + 2**-8 + 2**-30, 1)):
        assert lerp(*np.array([[0], [1]], DTYPES[format]), weight) == seen


def test_zeros_keep_the_sign_of_each_formula():
    start, end = np.array([[1], [-0.0]], np.float32)
    assert not np.signbit(lerp(start, end, 1.0, chip="910b")) and np.signbit(lerp(start, end, 1.0, chip="950"))


def test_the_final_cast_does_not_saturate():
    assert lerp(*np.array([[0], [60000]], np.float16), 2, chip=get_chip("950", saturate=True)) == np.inf


def test_the_vendor_sample_in_place():
    start = np.arange(1, 9, dtype=np.float32)
    assert lerp(start, start + 3, 2, out=start) is start
    assert start.tolist() == list(range(7, 15))


def test_out_may_be_strided_or_overlap():
    start, end = np.random.default_rng(0).standard_normal((2, 40, 30), np.float32)
    expected, memory = lerp(start, end[::-1], 0.3), np.zeros((60, 40), np.float32)
    lerp(start, end[::-1], 0.3, out=memory[::2].T)
    assert np.array_equal(memory[::2].T, expected) and not memory[1::2].any()
    assert np.array_equal(lerp(start, end[::-1], 0.3, out=end), expected)
    memory = start.copy()  # owns its data, and is not the `base` of this view of it
    flipped = np.lib.stride_tricks.as_strided(memory[::-1])
    assert np.array_equal(lerp(flipped, start, 0.3, out=memory), lerp(start[::-1], start, 0.3))


def test_the_accumulators_are_the_float32_values_before_the_cast():
    start, end = np.float16([1]), np.float16([10])
    before = lerp.prepare(start, end, 0.3, chip="950", out=start).accumulators()
    assert before.dtype == np.float32 and before == np.float32(1 + 9 * float(np.float32(0.3))) and start == 1


def test_tensors():
    torch = pytest.importorskip("torch")
    start, end = torch.tensor([[1.0], [7.0]], dtype=torch.bfloat16)
    assert lerp(start, end, 0.3).view(torch.int16).item() == 0x4034
    assert lerp(start, end, 0.3, out=start) is start and start.view(torch.int16).item() == 0x4034


def test_reference_empty_input_and_high_rank():
    assert lerp.reference(np.float16([1]), np.float16([10]), 0.3) == 1 + 0.3 * 9
    assert lerp(np.ones((0, 3), np.float32), ONES, 0.5).shape == (0, 3)
    deep = np.ones((2,) * 9, np.float32)
    assert lerp(deep, deep, 0.5).shape == deep.shape
    with pytest.raises(CubeSimError, match="8 axes"):
        lerp(deep, deep.T, 0.5)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((ONES.astype(int), ONES.astype(int), 0.5), {}, "start is int64"),
        ((ONES, ONES.astype(np.float16), 0.5), {}, "end must have"),
        ((ONES, ONES, ONES.astype(np.float16)), {}, "weight must have"),
        ((*np.ones((2, 3), DTYPES["bfloat16"]), 0.5), {"chip": "910"}, "start is bfloat16"),
        ((ONES, ONES, ONES), {"out_dtype": "fp16"}, "out_dtype is float16"),
        ((ONES, ONES, 0.5), {"out_dtype": "int32"}, "out_dtype is int32"),
        ((ONES, ONES[:2], 0.5), {}, "do not broadcast"),
        ((ONES, ONES, 0.5), {"out": np.ones((1, 3), np.float32)}, "broadcast shape"),
        ((ONES, ONES, 0.5), {"out": np.broadcast_to(ONES, 3)}, "read-only"),
        ((ONES, ONES, 0.5), {"out": ONES.astype(">f4")}, "byte order"),
        ((ONES, ONES, 0.5), {"out": [0, 0, 0]}, "must be an array"),
        ((ONES, ONES, np.complex64(1)), {}, "real number"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises(CubeSimError, match=message) as refusal:
        lerp(*arguments, **options)
    assert refusal.value.status == Status.PARAM_INVALID


def test_a_missing_argument_is_reported_before_a_wrong_dtype():
    with pytest.raises(CubeSimError) as refusal:
        lerp(ONES.astype(int), ONES, None)
    assert refusal.value.status == Status.PARAM_NULLPTR
