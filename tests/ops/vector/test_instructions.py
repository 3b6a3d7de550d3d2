import inspect
import json
import os
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cubesim import CubeSimError, get_chip, lerp, vector
from cubesim.hardware.parameters import override
from tests.oracles import exact as oracle
from tests.oracles.vector import DTYPES, Unit, each, floats, generators

pytestmark = pytest.mark.bits

CHIPS = ["910b", "950"]
INSTRUCTIONS = ["add", "sub", "mul", "mul_add", "divide", "sqrt", "exp", "ln", "maximum", "minimum"]
INSTRUCTIONS += ["reciprocal", "abs", "neg", "clip", "where"]
EPILOGUES = ["relu", "leaky_relu", "sigmoid", "silu", "gelu", "tanh", "erf"]
PROGRAMS = [*EPILOGUES, "rsqrt", "exp2", "log2"]
few = settings(max_examples=max(settings().max_examples // 8, 1))

# The float32 inputs whose results lie closest to a rounding boundary.
HARDEST = {
    "exp": "c16912cd bbf0edf1 377eff81 bae0e25c b3000000 39c6be5b 38e69cc1 383a3ef1 3d1a274e 40315b33",
    "ln": "65d890d3 4c5d65a5 4d604ebe 41178feb 1f116ab8 66a8c860 3c413d3a 6f31a8ec 38dcbe38 4665a9a6",
}


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("format", DTYPES)
@pytest.mark.parametrize("name", INSTRUCTIONS)
@few
@given(rng=generators)
def test_instructions_round_once_to_the_working_type(name, format, chip, rng):
    model = getattr(Unit(chip, format), name)
    operands = [floats(rng, 75, format) for _ in inspect.signature(model).parameters]
    result = getattr(vector, name)(*operands, chip=chip)
    assert result.dtype == DTYPES[format]
    oracle.assert_same(result, each(model, *operands))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", PROGRAMS)
@few
@given(rng=generators)
def test_epilogues_round_every_step(name, chip, rng):
    x = floats(rng, 75, "float32")
    oracle.assert_same(getattr(vector, name)(x, chip=chip), each(getattr(Unit(chip), name), x))


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues_approximate_their_references(name):
    x, function = np.linspace(-30, 30, 1001, dtype=np.float32), getattr(vector, name)
    assert np.abs(function(x) - function.reference(x)).max() < 4e-6


def test_gelu_in_its_erf_form():
    x = floats(np.random.default_rng(0), 300, "float32")
    oracle.assert_same(vector.gelu(x, "none"), each(Unit("910b").gelu_erf, x))
    assert vector.gelu.reference(np.float32(-10), "none") == pytest.approx(-7.619853024160526e-23, rel=1e-12, abs=0)


@pytest.mark.parametrize("mode", ["even", "away", "floor", "ceil", "truncate"])
def test_round_gives_whole_numbers_of_the_same_type(mode):
    x = np.float16([-2.5, -1.5, -0.75, 0.4998, 0.5, 1.5, 2.5, 1023.5, 60000])
    expected = [float(oracle.to_multiple(float(value), 1, mode)) for value in x]
    assert vector.round(x, mode).dtype == np.float16
    assert vector.round(x, mode).tolist() == vector.round.reference(x, mode).tolist() == expected


def test_a_condition_has_no_bearing_on_the_type():
    result = vector.where(np.array([True, False]), np.float16([1, 2]), -np.inf)
    assert result.dtype == np.float16 and result.tolist() == [1, -np.inf]
    assert vector.clip(np.float16([-3, 3]), max=1).tolist() == [-3, 1]


def test_a_repeated_call_follows_its_operands_strides_and_the_sign_of_a_zero():
    x = np.arange(16, dtype=np.float32).reshape(4, 4)
    for y in (x, x, x.T, x[::-1], x):
        assert np.array_equal(vector.add(x, y), x + y)
    assert [np.signbit(vector.mul(x, zero)).all() for zero in (0.0, -0.0)] == [False, True]


def test_an_epilogue_works_in_float32_whatever_the_types_around_it():
    x = floats(np.random.default_rng(0), 200, "float16")
    expected = oracle.rounded(each(Unit("910b").gelu, x), "float16")
    oracle.assert_same(vector.gelu(x), expected)
    oracle.assert_same(vector.gelu(x.astype(np.float32), out_dtype="fp16"), expected)


@pytest.mark.parametrize("name", HARDEST)
def test_the_hardest_cases_are_correctly_rounded(name):
    x = np.array([int(word, 16) for word in HARDEST[name].split()], np.uint32).view(np.float32)
    oracle.assert_same(getattr(vector, name)(x), each(getattr(Unit("910b"), name), x))


@pytest.mark.parametrize(("name", "in_float64"), [("exp", np.exp), ("ln", np.log)])
def test_exp_and_ln_are_correctly_rounded_across_float32(name, in_float64):
    """Every input under the long profile. float64 settles all but those next to a boundary, which go to the oracle."""
    stride = 1 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 4099
    for start in range(0, 2**32, stride << 20):
        x = np.arange(start, min(start + (stride << 20), 2**32), stride).astype(np.uint32).view(np.float32)
        with np.errstate(all="ignore"):
            close = in_float64(x.astype(np.float64))
            low, high = ((close * (1 + side * 2.0**-48)).astype(np.float32) for side in (-1, 1))
        unsettled = (low != high) & ~np.isnan(close)
        low[unsettled] = each(getattr(Unit("910b"), name), x[unsettled])
        assert np.array_equal(getattr(vector, name)(x), low, equal_nan=True)


def test_only_the_950_fuses_a_multiply_add():
    big = np.array([65504], np.float16)
    assert vector.mul_add(big, 2, -big, chip="950") == 65504
    assert vector.mul_add(big, 2, -big, chip="910b") == np.inf
    assert vector.mul_add(big, big, -big, chip=get_chip("910b", saturate=True)) == 0


def test_a_fused_float16_multiply_add_does_not_round_twice():
    # The product is a tie, which an addend below float32's last place must break.
    a, b, c = (np.array([x], np.float16) for x in (3, 683, 2.0**-24))
    assert vector.mul_add(a, b, c, chip="950") == 2050


def test_only_the_950_flushes():
    x = np.array([2.0**-130], np.float32)
    assert vector.divide(x, 1) == x and vector.divide(x, 1, chip="950") == 0
    assert vector.exp(-100.0) > 0 and vector.exp(-100.0, chip="950") == 0
    assert vector.ln(x) > -91 and vector.ln(x, chip="950") == -np.inf
    assert vector.mul(x, 1, chip="950") == x


def test_documented_multiply_adds(vectors):
    examples = {
        each["id"]: each for each in json.loads((vectors / "documented_examples.json").read_bytes())["examples"]
    }

    def arrays(name):
        for entry in (examples[name][key] for key in ("src0", "src1", "dst", "out")):
            size = int(entry["dtype"][1:]) // 8
            yield np.array([int(word, 16) for word in entry["hex"].split()], f"u{size}").view(f"f{size}")

    src0, src1, dst, out = arrays("mul_add_dst")
    oracle.assert_same(vector.mul_add(src0, src1, dst), out)
    src0, src1, dst, out = arrays("fused_mul_add")
    oracle.assert_same(vector.mul_add(src0, dst, src1), out)
    assert (vector.mul_add(src0, dst, src1, chip="950") == out).sum() == 186
    src0, src1, dst, out = arrays("mul_add_relu")
    oracle.assert_same(vector.relu(vector.mul_add(src0, dst, src1)), out)
    assert (vector.relu(vector.mul_add(src0, dst, src1, chip="950")) == out).sum() == 218


@given(generators, st.sampled_from(list(DTYPES)), st.integers(0, 70), st.integers(-2, 1), st.booleans())
def test_reductions_pair_neighbours(rng, format, length, axis, transposed):
    x = (rng.standard_normal((length, 3)) * 30).astype(DTYPES[format])
    rows = oracle.values(x).T.tolist()
    x = x.T if axis % 2 else x
    x = np.asfortranarray(x) if transposed else np.ascontiguousarray(x)
    oracle.assert_same(vector.reduce_sum(x, axis), [Unit("910b", format).tree(row) for row in rows])
    if length:
        largest = vector.reduce_max(x, axis, keepdims=True)
        oracle.assert_same(largest, vector.reduce_max.reference(x, axis, keepdims=True))


def test_the_tree_is_not_a_running_sum():
    x = np.array([2**24, 1, 1, 1], np.float32)
    assert vector.reduce_sum(x) == 2**24 + 2
    assert vector.reduce_sum.reference(x) == 2**24 + 3
    assert np.isnan(vector.reduce_max([1, np.nan, 2]))


def test_the_working_type_follows_the_arrays():
    half = np.array([3], np.float16)
    assert vector.mul(half, 0.1) == np.float16(3) * np.float16(0.1)
    assert vector.mul(half, np.float32(0.1)) == np.float32(3) * np.float32(0.1)
    assert vector.add(half, half.astype(DTYPES["bfloat16"])).dtype == np.float32
    assert vector.add(np.array([1 + 2.0**-30]), -1.0) == 0
    assert vector.mul(np.array([2**60 + 2**36 + 1]), 1.0) == 2**60 + 2**37
    assert vector.add(np.ones((0, 3)), np.ones(3)).shape == (0, 3)


def test_every_nan_has_the_same_bits():
    x = np.array([0xFFC00001, 0x7F800000], np.uint32).view(np.float32)
    assert vector.sub(x, x).view(np.uint32).tolist() == [0x7FC00000] * 2


def test_another_library_flushing_subnormals_changes_nothing():
    torch = pytest.importorskip("torch")
    x = np.arange(1, 40, dtype=np.uint32).view(np.float32)
    calls = (lambda: vector.mul(x, 3), lambda: vector.add(x, 1e-44), lambda: vector.ln(x), lambda: vector.reduce_sum(x))
    expected = [call().tobytes() for call in calls]
    torch.set_flush_denormal(True)
    try:
        assert [call().tobytes() for call in calls] == expected
    finally:
        torch.set_flush_denormal(False)


def test_operators_plan_and_pickle():
    plan = vector.gelu.plan(np.ones((2, 3)), chip="950", out_dtype="fp16")
    assert (plan.operator, plan.shape, plan.format.name) == ("gelu", (2, 3), "float16")
    assert ("vector_flushes_subnormals", "True") in [(claim.subject, claim.value) for claim in plan.claims]
    assert pickle.loads(pickle.dumps(vector.gelu)) is vector.gelu


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vector.add(np.ones(2), np.ones(3)), r"x \(2,\), y \(3,\)"),
        (lambda: vector.exp(np.ones(2, complex)), "dtype of x"),
        (lambda: vector.exp(None), "x is required"),
        (lambda: vector.exp([1.0], out_dtype="int8"), "out_dtype"),
        (lambda: vector.exp([1.0], chip="910"), "lerp only"),
        (lambda: vector.leaky_relu([1.0], "steep"), "negative_slope"),
        (lambda: vector.gelu([1.0], "erf"), "approximate"),
        (lambda: vector.round([1.0], "odd"), "rounding"),
        (lambda: vector.reduce_sum([1.0], order="any"), "order"),
        (lambda: vector.sum([[1.0]], (0, -2)), "twice"),
        (lambda: vector.reduce_sum([1.0], 1), "axis"),
        (lambda: vector.reduce_max(np.ones(0)), "empty"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(CubeSimError, match=message):
        call()


def test_flushing_and_lerps_scalar_follow_the_chip_record():
    chip = override(get_chip("950"), vector_flushes_subnormals=False, lerp_rounds_scalar=True)
    assert vector.exp(np.float32(-100), chip="950") == 0 < vector.exp(np.float32(-100), chip=chip)
    assert lerp(np.float16([1]), np.float16([10]), 0.3, chip=chip).view(np.uint16) == 0x4367


@pytest.mark.parametrize(("dtype", "code"), [(np.float32, 0x7FC00000), (np.float16, 0x7E00)])
def test_invalid_operations_give_the_usual_nan(dtype, code):
    x, zero = np.array([-1, -np.nan], dtype), np.zeros(2, dtype)
    for result in (vector.sqrt(x), vector.ln(x), vector.divide(zero, zero), vector.mul(zero, np.inf)):
        assert result.view(f"u{x.itemsize}").tolist() == [code, code]
