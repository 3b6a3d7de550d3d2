import numpy as np
import pytest
import torch
from hypothesis import given
from torch.nn import functional

import cubesim
from cubesim import CubeSimError, cast, conv1d, conv2d, conv3d, conv_backward, get_chip, reference
from cubesim.testing import strategies
from tests.oracles import exact as oracle
from tests.oracles import ops as oracle_ops

HF32_TIE = np.float32(1 + 2.0**-12)
PLAIN = {"stride": (1, 1), "padding": (0, 0), "dilation": (1, 1)}


def normal(shape, dtype="fp32", seed=0):
    return cast(np.random.default_rng(seed).standard_normal(shape), dtype)


def integers(shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def in_torch(x, w, bias=None, *, stride, padding, dilation, groups=1, output_padding=None, **_):
    """torch's float64 convolution, with two-sided padding done by hand."""
    rank = x.ndim - 2
    sides = [(p, p) for p in padding] if len(padding) == rank else list(zip(padding[::2], padding[1::2], strict=True))
    pads = [pad for pair in reversed(sides) for pad in pair]
    if output_padding is None:
        return getattr(torch, f"conv{rank}d")(functional.pad(x, pads), w, bias, stride, 0, dilation, groups)
    full = getattr(torch, f"conv_transpose{rank}d")(x, w, bias, stride, 0, output_padding, groups, dilation)
    return functional.pad(full, [-pad for pad in pads])


def tensors(arrays):
    return [torch.from_numpy(oracle.values(x)) for x in arrays]


def test_depth_taps_come_before_channel_blocks():
    x, w = normal((1, 9, 2, 2, 5)), normal((4, 9, 2, 2, 2), seed=1)
    options = {"stride": (1, 1, 1), "padding": (0, 0, 0), "dilation": (1, 1, 1)}
    oracle.assert_same(conv3d(x, w, **options), oracle_ops.conv(x, w, **options))


def test_small_images_stored_column_by_column():
    x, w = integers((12, 32, 7, 7)).swapaxes(2, 3), integers((3, 32, 1, 1), 1)
    assert np.array_equal(conv2d(x, w), np.einsum("nchw,oc->nohw", x, w[..., 0, 0]))


@pytest.mark.bits
@given(strategies.conv_problems(max_products=2000))
def test_conv_gives_the_oracles_bits(problem):
    oracle.assert_same(problem.run(), oracle_ops.conv(*problem.args, **problem.kwargs))


@pytest.mark.bits
@given(strategies.conv_problems(transposed=True, max_products=1000))
def test_transposed_conv_gives_the_oracles_bits(problem):
    oracle.assert_same(problem.run(), oracle_ops.conv_transpose(*problem.args, **problem.kwargs))


@given(
    strategies.conv_problems(
        transposed=None, dtypes="fp32", cube_math_types=(0, 3), kinds=("normal",), boundaries=False
    )
)
def test_conv_stays_within_a_derived_bound_of_float64(problem):
    exact = in_torch(*tensors(problem.args), **problem.kwargs).numpy()
    size = in_torch(*(x.abs() for x in tensors(problem.args)), **problem.kwargs).numpy()
    steps = problem.args[1].size + 2
    assert (abs(problem.op.reference(*problem.args, **problem.kwargs) - exact) <= steps * 2.0**-52 * size).all()
    operands = 2.0**-10 if problem.kwargs.get("cube_math_type") else 0
    assert (abs(problem.run() - exact) <= 1.01 * (operands + steps * 2.0**-24) * size).all()


@given(strategies.conv_problems(transposed=None, dtypes="fp32", bias=True, kinds=("integers",), boundaries=False))
def test_gradients_of_small_integers_equal_autograd(problem):
    inputs = [x.requires_grad_() for x in tensors(problem.args)]
    y = in_torch(*inputs, **problem.kwargs)
    dy = integers(y.shape)
    expected = torch.autograd.grad(y, inputs, torch.from_numpy(dy).double())
    options = problem.kwargs | {"transposed": "output_padding" in problem.kwargs, "cube_math_type": 3}
    for gradients in (conv_backward, reference.conv_backward):
        for got, want in zip(gradients(dy, *problem.args[:2], **options), expected, strict=True):
            assert np.array_equal(got, want.numpy())


def test_gradients_give_the_oracles_bits():
    dy, x, w = normal((2, 18, 3, 4), "fp16"), normal((2, 3, 4, 5), "fp16", 1), normal((18, 3, 2, 2), "fp32", 2)
    dx, dw, dbias = conv_backward(dy, x, w, cube_math_type=2)
    assert (dx.dtype, dw.dtype, dbias.dtype) == (np.float16, np.float32, np.float32)
    oracle.assert_same(dx, oracle_ops.conv_transpose(dy, w, **PLAIN, output_padding=(0, 0), cube_math_type=2))
    patches = np.lib.stride_tricks.sliding_window_view(x, (2, 2), (2, 3)).transpose(0, 2, 3, 1, 4, 5).reshape(24, 12)
    oracle.assert_same(dw.reshape(18, 12), oracle.matmul(dy.swapaxes(0, 1).reshape(18, 24), patches, group=16))
    oracle.assert_same(conv_backward(dy, x, w, cube_math_type=2, only="dw"), dw)
    assert conv_backward(dy, x, w, output_mask=(False, False, True))[:2] == (None, None)


@pytest.mark.bits
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "stride", "padding", "dilation", "groups"),
    [
        ((2, 3, 61, 47), (20, 3, 7, 7), 2, 3, 1, 1),
        ((3, 70, 14, 14), (50, 70, 3, 3), 1, 1, 1, 1),
        ((3, 64, 7, 7), (40, 64, 1, 1), 1, 0, 1, 1),
        ((2, 32, 15, 15), (9, 32, 1, 1), 2, 0, 1, 1),
        ((2, 24, 30, 33), (48, 1, 5, 3), (1, 3), (4, 1), (2, 1), 24),
        ((1, 40, 20, 20), (14, 20, 2, 4), 1, "same", 3, 2),
        ((1, 16, 9, 9), (700, 16, 8, 8), 1, "valid", 1, 1),
    ],
)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_layers_of_small_integers_equal_torch(x_shape, w_shape, stride, padding, dilation, groups, dtype):
    x, w, bias = (cast(integers(shape, seed), dtype) for seed, shape in enumerate([x_shape, w_shape, w_shape[:1]]))
    expected = cast(torch.conv2d(*tensors([x, w, bias]), stride, padding, dilation, groups).numpy(), dtype)
    channels_last = [np.ascontiguousarray(each.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2) for each in (x, w)]
    for operands in ((x, w), channels_last, (x[..., ::-1].copy()[..., ::-1], np.asfortranarray(w))):
        oracle.assert_same(conv2d(*operands, bias, stride, padding, dilation, groups, cube_math_type=3), expected)
    oracle.assert_same(conv2d(x[0], w, bias, stride, padding, dilation, groups), expected[0])


def test_a_transposed_layer_of_small_integers_equals_torch():
    x, w = integers((3, 20, 17, 19)), integers((20, 40, 4, 3), 1)
    expected = torch.conv_transpose2d(*tensors([x, w]), stride=2, groups=2).numpy()
    assert np.array_equal(cubesim.conv_transpose2d(x, w, stride=2, groups=2), expected)


def test_use_fp16_overflows():
    x = np.full((1, 1, 2, 2), 300, np.float32)
    assert conv2d(x, x[..., :1, :1], cube_math_type=2).max() == np.inf
    assert conv2d(x, x[..., :1, :1], cube_math_type=2, chip=get_chip(saturate=True)).max() == 65504


def test_the_kernel_writes_the_operands_type():
    x, w = normal((1, 4, 3, 3), "fp16"), normal((2, 4, 2, 2), "fp16", 1)
    oracle.assert_same(conv2d(x, w, out_dtype="fp32"), conv2d(x, w))
    whole = conv2d(x[..., :2, :2], w, out_dtype="fp32")  # rerouted to matmul, which keeps float32
    oracle.assert_same(whole[..., 0, 0], oracle.matmul(x[..., :2, :2].reshape(1, -1), w.reshape(2, -1).T, group=16))


@pytest.mark.parametrize("chip", ["910b", "950"])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_float32_bias_beside_narrow_operands(chip, dtype):
    x, w, bias = normal((1, 4, 5, 5), dtype), normal((9, 4, 2, 2), dtype, 1), normal(9, seed=2)
    oracle.assert_same(conv2d(x, w, bias, chip=chip), oracle_ops.conv(x, w, bias, **PLAIN, chip=chip))


def test_hf32_ties_by_path():
    x, one = np.full((1, 1, 2, 2), HF32_TIE), np.ones((1, 1, 1, 1), np.float32)
    assert conv2d(x, one, cube_math_type=3).max() == 1
    assert conv2d(x[..., :1, :1], one, cube_math_type=3).item() == 1 + 2.0**-11
    assert conv2d(x[..., :1, :1], one, cube_math_type=3, reroute=False).item() == 1
    assert conv2d(0 * x, one, [HF32_TIE], cube_math_type=3).max() == HF32_TIE
    assert conv3d(0 * x[None], one[None], [HF32_TIE], cube_math_type=3).max() == 1
    assert conv3d(0 * x[None], one[None], [HF32_TIE], cube_math_type=3, chip="950").max() == HF32_TIE


def test_a_long_stride_runs_as_matmul_without_hf32():
    x, w, bias = normal((2, 1, 128)), normal((3, 1, 64), seed=1), normal(3, seed=2)
    expected = oracle.matmul(x.reshape(4, 64), w[:, 0].T, bias, group=4).reshape(2, 2, 3).swapaxes(1, 2)
    oracle.assert_same(conv1d(x, w, bias, stride=64, cube_math_type=3), expected)


def test_skipped_padding_groups_still_clear_the_sign_of_zero():
    x, w = np.full((1, 1, 1, 2), -(2.0**-100), np.float32), np.full((1, 1, 1, 1), 2.0**-100, np.float32)
    for math_type in (0, 3):
        oracle.assert_same(
            conv2d(x, w, cube_math_type=math_type), oracle_ops.conv(x, w, **PLAIN, cube_math_type=math_type)
        )


def test_8_bit_floats_on_the_950():
    x, w, bias = normal((1, 35, 3, 3), "hifloat8"), normal((2, 35, 2, 2), "hifloat8", 1), normal(2, seed=2)
    result = conv2d(x, w, bias, chip="950")
    assert result.dtype == cubesim.hifloat8
    oracle.assert_same(result, oracle_ops.conv(x, w, bias, **PLAIN, chip="950"))
    x, w = normal((1, 35, 3, 3), "e4m3"), normal((35, 2, 2, 2), "e4m3", 1)
    expected = oracle_ops.conv_transpose(x, w, **PLAIN, output_padding=(0, 0), chip="950")
    oracle.assert_same(cubesim.conv_transpose2d(x, w, chip="950"), expected)


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
def test_forward_fp8_runs_on_the_cube_but_not_through_aclnn(dtype):
    x, w, bias = normal((1, 35, 3, 3), dtype), normal((2, 35, 2, 2), dtype, 1), normal(2, seed=2)
    result = conv2d(x, w, bias, chip="950")
    oracle.assert_same(result, oracle_ops.conv(x, w, bias, **PLAIN, chip="950"))
    assert "refuses" in conv2d.plan(x, w, chip="950").notes[0]
    with pytest.raises(CubeSimError, match="float8") as refusal:
        cubesim.aclnn.run("Convolution", x, w, bias, [1, 1], [0, 0], [1, 1], False, None, 1, result, 0, chip="950")
    assert refusal.value.status == 161002


def test_empty_tensors():
    assert conv2d(np.ones((0, 3, 5, 5)), np.ones((4, 3, 3, 3))).shape == (0, 4, 3, 3)
    assert conv2d(np.ones((2, 3, 5, 5)), np.ones((0, 3, 3, 3))).shape == (2, 0, 3, 3)
    _, dw, dbias = conv_backward(np.ones((0, 4, 3, 3)), np.ones((0, 3, 5, 5)), np.ones((4, 3, 3, 3)))
    assert not dw.any() and dbias.tolist() == [0] * 4


X, W = np.ones((1, 4, 5, 5), np.float16), np.ones((4, 4, 3, 3), np.float16)
HIF8 = cast(X, "hifloat8"), cast(W, "hifloat8")


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "message", "status"),
    [
        ("conv2d", (X, None), {}, "w is required", 161001),
        ("conv2d", (X, W), {"stride": None}, "stride is required", 161001),
        ("conv2d", (X, W[:, :3]), {}, "x has 4 channels", 161002),
        ("conv2d", (X, W, np.ones(3)), {}, "one value per output channel", 161002),
        ("conv2d", (X, W), {"stride": 0}, "stride must be at least 1", 161002),
        ("conv2d", (X, W), {"stride": 1.5}, "must be an integer", 161002),
        ("conv2d", (X, W), {"padding": -1}, "padding must be at least 0", 161002),
        ("conv2d", (X, W), {"padding": (1, 1, 1)}, "2 or 4", 161002),
        ("conv2d", (X, W), {"padding": 10**6}, "limit", 161002),
        ("conv2d", (X, W), {"padding": "same", "stride": 2}, "needs stride 1", 161002),
        ("conv2d", (X, W), {"dilation": 3}, "larger than the padded x", 161002),
        ("conv2d", (X, W), {"groups": 3}, "does not divide", 161002),
        ("conv2d", (X[:, :0], W[:, :0]), {}, "empty", 161002),
        ("conv2d", (X.astype(np.int8), W), {}, "x is int8", 161002),
        ("conv2d", HIF8, {}, "x is hifloat8, but convolution on Ascend 910B", 161002),
        ("conv2d", (HIF8[0], W), {"chip": "950"}, "all must be", 561103),
        ("conv1d", (X, W), {}, "3 axes", 161002),
        ("conv3d", (X[None], W[None]), {"padding": (1,) * 6}, "3 of them", 161002),
        ("conv_transpose2d", (X, W), {"output_padding": 1}, "output_padding must be below", 161002),
        ("conv_transpose2d", (X, W), {"dilation": 128}, "at most 255", 161002),
        ("conv_transpose2d", (X, W), {"out_dtype": "fp32"}, "no kernel", 361001),
        ("conv_transpose2d", (*HIF8, np.ones(4)), {"chip": "950"}, "no bias", 161002),
        ("conv_backward", (X, X, W), {}, "output shape", 161002),
    ],
)
def test_refusals(name, args, kwargs, message, status):
    with pytest.raises(CubeSimError, match=message) as refusal:
        getattr(cubesim, name)(*args, **kwargs)
    assert refusal.value.status == status
