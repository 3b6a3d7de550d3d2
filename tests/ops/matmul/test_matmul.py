import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cubesim
from cubesim import CubeSimError, MXArray, cast, get_chip, matmul, mmad, mx_matmul, mx_quantize, reference
from cubesim.testing import strategies
from tests.oracles import exact as oracle
from tests.oracles import ops as oracle_ops

HF32_TIE = np.float32(1 + 2.0**-12)


def normal(shape, dtype="fp32", seed=0):
    return cast(np.random.default_rng(seed).standard_normal(shape), dtype)


@pytest.mark.bits
@given(strategies.matmul_problems(max_products=3000))
def test_matmul_gives_the_oracles_bits(problem):
    oracle.assert_same(problem.run(), oracle_ops.matmul(*problem.args, **problem.kwargs))


@given(strategies.matmul_problems(dtypes=("fp16", "bf16", "fp32"), kinds=("normal", "positive"), boundaries=False))
def test_matmul_stays_within_a_derived_bound_of_float64(problem):
    a, b, *bias = (oracle.values(x) for x in problem.args)
    result, math_type = problem.run(), problem.kwargs.get("cube_math_type", 0)
    name = result.dtype.name
    operand_bits = {0: 99, 1: 10, 2: 10, 3: 10}[math_type] if name == "float32" else 99
    output_bits = 10 if (name, math_type) == ("float32", 2) else oracle.FLOATS[name][0]
    # Half a unit per operand, per step and for the output; fp16 subnormals err by 2^-25 instead.
    relative = 2.0**-operand_bits + (a.shape[-1] + 1) * 2.0**-24 + 2.0 ** -(output_bits + 1)
    tiny = 2.0**-25 * (1 + abs(a).sum(-1, keepdims=True) + abs(b).sum(-2, keepdims=True)) * (output_bits == 10)
    bound = 1.01 * (relative * (abs(a) @ abs(b) + sum(map(abs, bias))) + tiny)
    assert (abs(oracle.values(result) - (a @ b + sum(bias))) <= bound).all()


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        *(((5,), (5,)), ((5,), (5, 3)), ((4, 5), (5,)), ((5,), (2, 5, 3)), ((2, 4, 5), (5,)), ((1,), (1, 3))),
        *(((2, 1, 4, 5), (3, 5, 6)), ((4, 5), (2, 3, 5, 6)), ((2, 3, 2, 3, 4, 5), (3, 1, 1, 5, 2))),
        *(((0, 5), (5, 3)), ((4, 0), (0, 3)), ((0, 4, 5), (5, 3)), ((0,), (0,))),
    ],
)
def test_shapes_follow_numpy(a_shape, b_shape):
    random = np.random.default_rng(0)
    a, b = (random.integers(-5, 5, shape).astype(np.float16) for shape in (a_shape, b_shape))
    for result in (matmul(a, b), reference.matmul(a, b)):
        assert result.shape == (a @ b).shape
        assert np.array_equal(result, a @ b)


def test_hf32_ties_go_away_in_matmul_and_to_even_in_mmad():
    a, b = np.array([[HF32_TIE, 0]], np.float32), np.ones((2, 1), np.float32)
    assert matmul(a, b, cube_math_type=3).item() == 1 + 2.0**-11
    assert mmad(a, b, hf32=True).item() == 1
    assert matmul(a, b, cube_math_type="use_hf32", chip="950").item() == 1
    assert matmul(a, b, cube_math_type=3, chip=get_chip(hf32_rounding="truncate")).item() == 1


def test_vector_unit_reroutes_skip_hf32():
    a = np.array([HF32_TIE, 0], np.float32)
    assert matmul(a, np.ones(2, np.float32), cube_math_type=3) == HF32_TIE
    assert matmul(a, np.ones(2, np.float32), cube_math_type=2) == HF32_TIE
    oracle.assert_same(matmul(a[:, None], -np.ones((1, 1), np.float32), cube_math_type=3), [[-HF32_TIE], [-0.0]])
    with_bias = matmul(a[:, None], -np.ones((1, 1), np.float32), np.zeros(1, np.float32), cube_math_type=3)
    oracle.assert_same(with_bias, [[-1 - 2.0**-11], [0.0]])


def test_dtype_rules():
    a, b = normal((4, 20)), normal((20, 5), seed=1)
    half, brain = [cast(x, "fp16") for x in (a, b)], [cast(x, "bf16") for x in (a, b)]
    oracle.assert_same(matmul(*half, out_dtype="fp32"), oracle.matmul(*half, group=16))
    oracle.assert_same(matmul(*half, out_dtype="bf16"), oracle.rounded(matmul(*half), "bfloat16"))
    oracle.assert_same(matmul(*brain, cube_math_type=2), matmul(*brain))
    oracle.assert_same(matmul(a, b, cube_math_type=2), matmul(*half))
    oracle.assert_same(matmul(a, b, cube_math_type=4), matmul(a, b))
    oracle.assert_same(matmul(half[0], brain[1]), oracle.matmul(half[0], brain[1], group=4))
    assert matmul(half[0], brain[1]).dtype == matmul(a, b, cube_math_type=2).dtype == np.float32


def test_float64_is_rounded_to_float32_first():
    a = np.array([[1 + 2.0**-11 + 2.0**-30, 0]])
    assert matmul(a, np.ones((2, 1)), cube_math_type=2).item() == 1
    assert reference.matmul(a, np.ones((2, 1))).item() == a[0, 0]


def test_mixed_fp8_on_the_950():
    a, b = normal((3, 70), "e4m3"), normal((70, 4), "e5m2")
    oracle.assert_same(matmul(a, b, chip="950"), oracle.matmul(a, b, group=32, step=oracle.aligned))
    assert np.array_equal(reference.matmul(a, b), oracle.values(a) @ oracle.values(b))


def test_inputs_of_any_kind_are_left_alone(tmp_path):
    a, b = normal((9, 40)), normal((40, 7), seed=1)
    expected = matmul(a, b, cube_math_type=3)
    np.save(tmp_path / "a.npy", a)
    for same in (np.load(tmp_path / "a.npy", mmap_mode="r"), a.astype(">f4"), a.tolist()):
        oracle.assert_same(matmul(same, b, cube_math_type=3), expected)
    assert np.array_equal(a, normal((9, 40)))


def test_torch_tensors_give_torch_tensors():
    a, b = torch.randn(5, 33, requires_grad=True).bfloat16(), torch.randn(4, 33).bfloat16().T
    result = matmul(a, b)
    assert result.dtype == torch.bfloat16
    expected = oracle.matmul(a.detach().float().numpy(), b.float().numpy(), group=16)
    oracle.assert_same(result.float().numpy(), oracle.rounded(expected, "bfloat16"))


def test_operators_and_chips_pickle():
    chip = get_chip("950", accumulation="exact")
    assert pickle.loads(pickle.dumps((matmul, cubesim.conv2d, chip))) == (matmul, cubesim.conv2d, chip)


ONES = np.ones((2, 2), np.float16)


@pytest.mark.parametrize(
    ("args", "kwargs", "message", "status"),
    [
        ((None, ONES), {}, "a is required", 161001),
        ((ONES, np.ones((3, 2))), {}, "K = 2 but b has K = 3", 161002),
        ((np.ones((2, 2, 2)), np.ones((3, 2, 2))), {}, "do not broadcast", 161002),
        ((np.ones((1,) * 7), np.ones((1, 1))), {}, "1 to 6 axes", 161002),
        ((np.float32(1), ONES), {}, "1 to 6 axes", 161002),
        ((ONES, ONES, np.ones(3)), {}, "one value per column", 161002),
        ((ONES, ONES), {"cube_math_type": 5}, "USE_HF32", 161002),
        ((ONES, ONES), {"cube_math_type": 1.5}, "cube_math_type", 161002),
        ((ONES, ONES), {"out_dtype": "int8"}, "out_dtype is int8", 161002),
        ((ONES, ONES), {"chip": "310p"}, "unknown chip", 161002),
        ((ONES, ONES), {"chip": "910"}, "lerp only", 161002),
        ((ONES.astype(np.int8), ONES), {}, "int8 by float16", 161002),
        ((ONES.astype(np.int64),) * 2, {}, "a is int64", 161002),
        ((ONES.astype(bool),) * 2, {}, "bool", 161002),
        ((ONES.astype(ml_dtypes.float8_e4m3fn),) * 2, {}, "float8_e4m3fn, which the cube of Ascend 910B lacks", 161002),
        ((cast(ONES, "int4"),) * 2, {"chip": "950"}, "int4, which the cube of Ascend 950 lacks", 161002),
        ((ONES.astype(np.int8),) * 2 + ([2**31, 0],), {}, "outside int32", 161002),
        ((np.broadcast_to(ONES[:1, :1], (10**6, 1)), np.broadcast_to(ONES[:1, :1], (1, 10**6))), {}, "limit", 161002),
    ],
)
def test_refusals(args, kwargs, message, status):
    with pytest.raises(CubeSimError, match=message) as refusal:
        matmul(*args, **kwargs)
    assert refusal.value.status == status


def dequantised(x):
    powers = np.where(x.block_scales() == 255, np.nan, 2.0 ** (x.block_scales().astype(int) - 127))
    with np.errstate(invalid="ignore"):
        scales = np.repeat(powers, x.block_size, x.axis)
        padding = [(0, wide - narrow) for wide, narrow in zip(scales.shape, x.shape, strict=True)]
        return np.pad(oracle.values(x.elements), padding) * scales


@pytest.mark.bits
@given(strategies.mx_problems(max_products=3000))
def test_mx_matmul_gives_the_oracles_bits(problem):
    a, b, *bias = problem.args
    shrink = 64 if a.format.bits != b.format.bits else 1
    rule = {"group": 64 if a.format.bits == 4 else 32, "step": oracle.aligned}
    start = oracle.rounded(oracle.values(bias[0]) / shrink, "float32") if bias else 0.0
    sums = oracle_ops.batched(lambda *x: oracle.matmul(*x, **rule), dequantised(a), dequantised(b) / shrink, start)
    result = problem.run()
    oracle.assert_same(result, oracle_ops.written(sums * shrink, "float32", result.dtype.name))


@pytest.mark.bits
@pytest.mark.parametrize("dtype", ["e4m3", "e5m2", "e2m1", "e1m2"])
@pytest.mark.parametrize("block_size", [32, 96])
def test_a_large_mx_product(dtype, block_size):
    spread = 2.0 ** np.repeat(np.random.default_rng(0).integers(-6, 7, (50, 23)), 32, 1)[:, :710]
    a = mx_quantize(cast(normal((50, 710)) * spread, "bf16"), dtype, block_size=block_size)
    b = mx_quantize(normal((130, 710), "bf16", 1), dtype, block_size=block_size).mT
    rows, columns = [0, 25, 49], [0, 64, 129]
    rule = {"group": 64 if a.format.bits == 4 else 32, "step": oracle.aligned}
    expected = oracle.matmul(dequantised(a)[rows], dequantised(b)[:, columns], **rule)
    oracle.assert_same(mx_matmul(a, b)[np.ix_(rows, columns)], expected)
    np.testing.assert_allclose(reference.mx_matmul(a, b), dequantised(a) @ dequantised(b), rtol=0, atol=1e-9)


@pytest.mark.parametrize("accumulation", [None, "fma", "exact"])
@pytest.mark.parametrize("dtype", ["e5m2", "e2m1"])
def test_opposite_mx_scales_do_not_overflow(dtype, accumulation):
    a, b = (MXArray(cast([[value]], dtype), np.uint8([[[scale, 0]]])) for value, scale in ((4.0, 254), (1.0, 0)))
    assert mx_matmul(a, b.mT, chip=get_chip("950", accumulation=accumulation)).item() == 4


def test_ragged_mx_sums_every_element():
    ones = np.ones((2, 72), np.float16)
    assert mx_matmul(mx_quantize(ones, "e4m3"), mx_quantize(ones.T, "e4m3", axis=0)).tolist() == [[72, 72]] * 2


@given(st.sampled_from([0, 1]))
def test_a_nan_scale_spoils_its_row_even_as_padding(block):
    scales = np.full((2, 1, 2), 127, np.uint8)
    scales[0, 0, block] = 255
    a = MXArray(cast(np.ones((2, 32)), "e4m3"), scales)
    oracle.assert_same(mx_matmul(a, a[1:].mT), [[np.nan], [32]])


def test_mx_refusals():
    fp8, fp4 = (mx_quantize(np.ones((64, 64), np.float16), dtype) for dtype in ("e4m3", "e2m1"))
    for args, kwargs, message in [
        ((fp8, fp8), {}, "axis=-2"),
        ((fp4, fp8.mT), {}, "fp8 by e2m1"),
        ((fp8.elements, fp8.mT), {}, "must be an MXArray"),
        ((fp8, fp8.mT), {"chip": "910b"}, "no mxfp8"),
        ((fp8, fp8.mT), {"schedule": cubesim.schedules.Slices(16)}, "multiples of 64"),
    ]:
        with pytest.raises(CubeSimError, match=message):
            mx_matmul(*args, **kwargs)
