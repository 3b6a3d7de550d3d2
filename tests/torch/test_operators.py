"""Torch mode gives each product the bits of the cubesim operator."""

import numpy as np
import pytest

import cubesim
from tests.torch.common import GRAD_MODES, F, assert_same, nn, normal, simulate, torch


def test_defaults_are_hf32_convolutions_and_float32_matmuls():
    x = torch.full((1, 1, 2, 2), 1 + 3 * 2.0**-13)
    with simulate():
        assert F.conv2d(x, torch.ones(1, 1, 1, 1))[0, 0, 0, 0].item() == 1 + 2.0**-11
        assert (x[0, 0] @ torch.eye(2))[0, 0].item() == 1 + 3 * 2.0**-13
    with simulate(cube_math_type={"conv": 0, "matmul": "USE_HF32"}):
        assert F.conv2d(x, torch.ones(1, 1, 1, 1))[0, 0, 0, 0].item() == 1 + 3 * 2.0**-13
        assert (x[0, 0] @ torch.eye(2))[0, 0].item() == 1 + 2.0**-11
    with simulate("950"):
        assert F.conv2d(x, torch.ones(1, 1, 1, 1))[0, 0, 0, 0].item() == 1


@GRAD_MODES
@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: a @ b,
        lambda a, b: torch.einsum("ik,kj->ij", a, b),
        lambda a, b: torch.tensordot(a, b, 1),
        lambda a, b: torch.bmm(a[None], b[None])[0],
        lambda a, b: (a.expand(2, 3, -1, -1) @ b.expand(3, -1, -1))[1, 2],
        lambda a, b: torch.stack([a @ column for column in b.T], 1),
        lambda a, b: torch.mm(a.detach(), b.detach(), out=torch.empty(0)),
        lambda a, b: torch.zeros(5, 7).addmm_(a, b),
        lambda a, b: torch.baddbmm(torch.tensor(torch.nan), a[None], b[None], beta=0)[0],
        lambda a, b: torch.addbmm(torch.zeros(7), a[None], b[None]),
        lambda a, b: torch.stack([torch.addmv(torch.zeros(5), a, column) for column in b.T], 1),
        lambda a, b: F.linear(a, b.T),
    ],
)
def test_every_spelling_of_a_product(mode, trace, product):
    a, b = normal(5, 40, grad=True), normal(40, 7, grad=True)
    with mode(), simulate(cube_math_type=3, trace=trace):
        result = product(a, b)
    assert_same(result, cubesim.matmul(a, b, cube_math_type=3))
    assert (result != a @ b).any()


def test_scaled_sums_dots_and_integers():
    c, a, b = normal(5, 7), normal(5, 40), normal(40, 7)
    small = torch.randint(-128, 128, (32, 32), dtype=torch.int8)
    with simulate(cube_math_type=2) as trace:
        results = torch.addmm(c, a, b, beta=0.5, alpha=3), a[0] @ a[1], torch._int_mm(small, small)
        batched = torch.baddbmm(c, a[None], b[None], beta=0.5, alpha=2)
    assert_same(results[0], cubesim.addmm(c, a, b, beta=0.5, alpha=3, cube_math_type=2))
    assert_same(results[1], cubesim.matmul(a[0], a[1]))
    assert_same(results[2], small.int() @ small.int())
    assert_same(batched[0], 2 * cubesim.matmul(a, b, cube_math_type=2) + 0.5 * c)
    assert trace.report().rows[0].calls == 4


def test_baddbmm_scales_a_product_that_would_overflow():
    a = torch.full((1, 1, 64), 40.0).half()
    with simulate():
        assert torch.baddbmm(torch.ones(1).half(), a, a.mT, beta=8, alpha=2.0**-10).item() == 108


def test_addbmm_rounds_each_product_before_it_sums_them():
    a = torch.tensor([[[2048.0, 1]], [[-2048, 0]]]).half()
    with simulate():
        assert torch.addbmm(torch.zeros(1).half(), a, torch.ones(2, 2, 1).half()).item() == 0


@GRAD_MODES
@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_linear_bias_starts_the_accumulator_unless_the_input_is_strided(mode, trace, dtype):
    layer, x = nn.Linear(40, 9, dtype=dtype), normal(3, 4, 40, dtype=dtype)
    for whole in (x, x[0, 0], x[0, ::2], x[:0]):
        with mode(), simulate(trace=trace):
            result = layer(whole)
        assert_same(result, cubesim.matmul(whole, layer.weight.T, layer.bias))
    for strided in (x.transpose(0, 1), x[None, :, ::2]):
        with mode(), simulate(trace=trace):
            result = layer(strided)
        assert_same(result, cubesim.matmul(strided, layer.weight.T) + layer.bias)
    assert (cubesim.matmul(x, layer.weight.T) + layer.bias != cubesim.matmul(x, layer.weight.T, layer.bias)).any()


def test_linear_backward():
    layer, x, grad = nn.Linear(40, 9), normal(6, 40, grad=True), normal(6, 9)
    with simulate(cube_math_type=3):
        layer(x).backward(grad)
    assert_same(x.grad, cubesim.matmul(grad, layer.weight, cube_math_type=3))
    assert_same(layer.weight.grad, cubesim.matmul(grad.T, x, cube_math_type=3))


CONVOLUTIONS = [
    ("conv1d", (2, 4, 11), (6, 2, 3), {"stride": 2, "groups": 2}),
    ("conv2d", (2, 3, 7, 8), (5, 3, 3, 2), {"padding": (1, 2), "dilation": 2}),
    ("conv2d", (3, 7, 8), (5, 3, 3, 3), {"padding": "same"}),
    ("conv3d", (1, 3, 4, 5, 6), (2, 3, 2, 2, 2), {"padding": 1}),
    ("conv_transpose2d", (2, 3, 4, 5), (3, 4, 3, 3), {"stride": 2, "output_padding": 1}),
]


@GRAD_MODES
@pytest.mark.parametrize(("name", "x_shape", "w_shape", "keywords"), CONVOLUTIONS)
def test_convolution(mode, name, x_shape, w_shape, keywords):
    x, w, bias = normal(*x_shape), normal(*w_shape, grad=True), normal(w_shape["transpose" in name])
    with mode(), simulate():
        result = getattr(F, name)(x, w, bias, **keywords)
    assert_same(result, getattr(cubesim, name)(x, w, bias, **keywords, cube_math_type=3))


@pytest.mark.parametrize(("name", "x_shape", "w_shape", "keywords"), CONVOLUTIONS)
def test_convolution_backward(name, x_shape, w_shape, keywords):
    transposed = "transpose" in name
    operands = [normal(*shape, grad=True) for shape in (x_shape, w_shape, [w_shape[transposed]])]
    with simulate():
        result = getattr(F, name)(*operands, **keywords)
        grad = torch.randn_like(result)
        gradients = torch.autograd.grad(result, operands, grad)
    expected = cubesim.conv_backward(grad, *operands[:2], **keywords, transposed=transposed, cube_math_type=3)
    assert_same(gradients, tuple(expected))


def test_channels_last_stays_channels_last():
    layer, x = nn.Conv2d(3, 4, 3), normal(2, 3, 6, 6)
    with simulate():
        result, plain = layer(x.contiguous(memory_format=torch.channels_last)), layer(x)
    assert result.is_contiguous(memory_format=torch.channels_last) and plain.is_contiguous()
    assert_same(result, plain)


@GRAD_MODES
@pytest.mark.parametrize("chip", ["910b", "950"])
def test_lerp(mode, chip):
    start, end, weights = (normal(500, dtype=torch.float16) for _ in range(3))
    with mode(), simulate(chip):
        by_number, by_tensor = torch.lerp(start, end, 0.3), start.lerp(end, weights)
        by_scalar_tensor = torch.lerp(start, end, torch.tensor(0.3))
        in_place, listed = start.clone().lerp_(end, 0.3), [start.clone()]
        torch._foreach_lerp_(listed, [end], 0.3)
    for result in (by_number, by_scalar_tensor, in_place, listed[0]):
        assert_same(result, cubesim.lerp(start, end, 0.3, chip=chip))
    assert_same(by_tensor, cubesim.lerp(start, end, weights, chip=chip))
    assert torch.equal(by_number, torch.lerp(start, end, 0.3)) == (chip == "950")


@pytest.mark.parametrize(
    "wrong",
    [
        lambda: normal(2, 3) @ normal(4, 5),
        lambda: torch.mm(normal(2, 2, 2), normal(2, 2)),
        lambda: torch.bmm(normal(1, 2, 2), normal(3, 2, 2)),
        lambda: normal(2, 2) @ normal(2, 2).half(),
        lambda: F.conv2d(normal(1, 3, 4, 4), normal(2, 2, 1, 1)),
        lambda: normal(3).lerp(normal(3), normal(3).double()),
        lambda: normal(1).lerp_(normal(3), 0.5),
        lambda: F.linear(normal(2, 2, 3), normal(4, 5)),
        lambda: torch.arange(3).div_(2),
        lambda: torch.exp(normal(3), out=torch.arange(3)),
        lambda: F.layer_norm(normal(2, 3), [4]),
    ],
)
@pytest.mark.parametrize("mx", [None, "mxfp8"])
def test_wrong_calls_fail_as_they_do_in_torch(wrong, mx):
    with pytest.raises(RuntimeError), simulate(mx=mx):
        wrong()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"chip": "h100"}, "unknown chip"),
        ({"cube_math_type": 7}, "cube_math_type must be"),
        ({"cube_math_type": {"linear": 3}}, "'conv' or 'matmul'"),
        ({"mx": "fp16"}, "mx must be one of"),
        ({"mx": True}, "mx must be one of"),
        ({"mx": ("e4m3",)}, "pair"),
        ({"mx": ("mxfp4", "mxfp8")}, "fp8 by e2m1"),
        ({"mx": "mxfp8", "chip": "910b"}, "910B has no mxfp8"),
        ({"mx": "mxfp8", "mx_scale_alg": 2}, "scale_alg"),
        ({"mx": "mxfp8", "mx_skip": [np.zeros(1)]}, "mx_skip must be"),
        ({"mx_skip": "head"}, "need mx"),
        ({"quant": "w4a4"}, "quant must be one of"),
        ({"quant": "w8a8", "mx": "mxfp8"}, "one of them"),
        ({"quant": "w8a8", "quant_group_size": 64}, "no quant_group_size"),
        ({"quant": "w4a16", "quant_group_size": 48}, "multiple of 32"),
        ({"quant_skip": "head"}, "need quant"),
    ],
)
def test_bad_options_are_refused_before_the_block(keywords, message):
    with pytest.raises(cubesim.CubeSimError, match=message):
        simulate(**keywords)
