"""Torch mode gives each torch operator the bits of the cubesim operator."""

import contextlib

import numpy as np
import pytest

import cubesim

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
simulate = cubesim.torch.simulate

pytestmark = pytest.mark.filterwarnings("error")

GRAD_MODES = pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def normal(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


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
        lambda a, b: torch.addbmm(torch.zeros(7), a.view(5, 2, 20).transpose(0, 1), b.view(2, 20, 7)),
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


@GRAD_MODES
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_linear_bias_starts_the_accumulator_for_any_strides(mode, dtype):
    layer, x = nn.Linear(40, 9, dtype=dtype), normal(3, 4, 40, dtype=dtype)
    for strided in (x, x.transpose(0, 1), x[0, 0], x[None, :, ::2], x[:0]):
        with mode(), simulate():
            result = layer(strided)
        assert_same(result, cubesim.matmul(strided, layer.weight.T, layer.bias))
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


@GRAD_MODES
def test_attention_rounds_the_probabilities_but_not_the_scores(mode):
    q, k, v = (normal(2, 3, 20, 16, dtype=torch.float16, grad=True) for _ in range(3))
    with mode(), simulate():
        result = F.scaled_dot_product_attention(q, k, v)
    probabilities = torch.softmax(cubesim.matmul(q, k.mT, out_dtype="float32") / 4, -1).half()
    assert_same(result, cubesim.matmul(probabilities, v))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-2)])
@pytest.mark.parametrize(
    "keywords",
    [
        {"is_causal": True},
        {"scale": 0.1, "enable_gqa": True},
        {"attn_mask": torch.arange(9) < torch.arange(7)[:, None]},  # the first query sees nothing
        {"attn_mask": torch.linspace(-2, 2, 18).view(2, 1, 1, 9)},
    ],
)
def test_attention_options_and_gradients(dtype, tolerance, keywords, monkeypatch):
    heads = 2 if "enable_gqa" in keywords else 4
    operands = [normal(2, *shape, dtype=dtype, grad=True) for shape in ((4, 7, 8), (heads, 9, 8), (heads, 9, 5))]

    def run(operands):
        result = F.scaled_dot_product_attention(*operands, **keywords)
        return [result, *torch.autograd.grad(result.sum(), operands)]

    with simulate() as trace:
        results = run(operands)
    expected = run([x.detach().float().requires_grad_() for x in operands])
    torch.testing.assert_close(results, expected, rtol=0, atol=tolerance, check_dtype=False)
    assert sum(row.calls for row in trace.report().rows) == 6

    monkeypatch.setattr("cubesim.torch.attention._MOST_SCORES", 150)
    with torch.no_grad(), simulate() as trace:
        assert_same(F.scaled_dot_product_attention(*operands, **keywords), results[0])
    assert trace.report().rows[0].calls == 8


@GRAD_MODES
@pytest.mark.parametrize(
    ("mx", "activations", "weights"),
    [("mxfp8", "e4m3", "e4m3"), ("MXFP4", "e2m1", "e2m1"), (("e5m2", "mxfp4"), "e5m2", "e2m1")],
)
def test_mx_linears(mode, mx, activations, weights):
    layer, x = nn.Linear(72, 9, dtype=torch.float16), normal(2, 3, 72, dtype=torch.float16)
    written_out = nn.Parameter(layer.weight.detach().T.contiguous())
    with mode(), simulate(mx=mx):
        results = layer(x), torch.addmm(layer.bias, x.view(6, 72), written_out).view(2, 3, 9)
        unbiased, one_row, between_activations = x @ layer.weight.T, x[0, 0] @ written_out, x @ x.mT
    a, b = cubesim.mx_quantize(x, activations), cubesim.mx_quantize(layer.weight, weights).mT
    for result in results:
        assert_same(result, cubesim.mx_matmul(a, b, layer.bias, out_dtype="fp16"))
    assert_same(unbiased, torch.from_numpy(cubesim.mx_matmul(a, b, out_dtype="fp16")))
    assert_same(one_row, unbiased[0, 0])
    assert_same(between_activations, cubesim.matmul(x, x.mT, chip="950"))


@pytest.mark.parametrize("mx", [None, "mxfp8"])
def test_an_exported_model_has_the_eager_bits(mx):
    layer, x = nn.TransformerEncoderLayer(32, 2, 32, dropout=0).half(), normal(3, 2, 32, dtype=torch.float16)
    exported = torch.export.export(layer, (x,)).module()
    with simulate(mx=mx):
        results = exported(x), layer(x)
    assert_same(*results)


def test_mx_that_finds_no_linear_layer_says_so():
    with pytest.warns(cubesim.torch.NotSimulatedWarning, match="quantised nothing"), simulate(mx="mxfp8"):
        torch.einsum("bi,oi->bo", normal(2, 32), nn.Linear(32, 4).weight)


@pytest.mark.parametrize("queries", [2, 4])
def test_a_lazy_mask_means_what_it_does_in_torch(queries):
    from torch.nn.attention.bias import causal_lower_right

    q, k, lazy = normal(2, queries, 8), normal(2, 4, 8), causal_lower_right(queries, 4)
    spelled_out = torch.ones(queries, 4, dtype=torch.bool).tril(4 - queries)
    with simulate():
        results = [F.scaled_dot_product_attention(q, k, k, mask) for mask in (lazy, spelled_out)]
    assert_same(*results)


def test_mx_takes_a_short_odd_depth_and_a_scale_rule():
    x, w = torch.tensor([[500.0, 0, 0]]), torch.tensor([[1.0, 0, 0]])
    for keywords, value in (({"mx": "mxfp8"}, 448), ({"mx": "mxfp8", "mx_scale_alg": 1}, 512), ({"mx": "mxfp4"}, 384)):
        with simulate(**keywords):
            assert F.linear(x, w).item() == value


class HandWrittenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[0], None


@pytest.mark.parametrize("linear", [F.linear, HandWrittenLinear.apply])
def test_mx_gradients_use_the_unquantised_operands(linear):
    layer, x, grad = nn.Linear(64, 9), normal(6, 64, grad=True), normal(6, 9)
    with simulate(mx="mxfp4"):
        linear(x, layer.weight).backward(grad)
    assert_same(x.grad, cubesim.matmul(grad, layer.weight, chip="950"))


def test_autocast_casts_before_the_chip():
    layer, x = nn.Linear(40, 9), normal(2, 3, 40)
    with simulate() as trace, torch.autocast("cpu", torch.bfloat16):
        result = layer(x)
        assert F.scaled_dot_product_attention(x, x, x).dtype == torch.bfloat16
    assert_same(result, cubesim.matmul(x.bfloat16(), layer.weight.T.bfloat16(), layer.bias.bfloat16()))
    torch.testing.assert_close(trace.reference(result), layer.double()(x.double()), rtol=0, atol=1e-14)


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
    ],
)
def test_bad_options_are_refused_before_the_block(keywords, message):
    with pytest.raises(cubesim.CubeSimError, match=message):
        simulate(**keywords)
