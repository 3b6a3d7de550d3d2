"""Norms, softmax, activations and arithmetic in torch mode, and autocast."""

import pytest

import cubesim
from cubesim import vector
from tests.torch.common import F, assert_same, distance, nn, normal, simulate, torch

PAIRS = {
    "layer_norm": (lambda x: F.layer_norm(x, [70], x[0], x[1]), lambda x, **on: vector.layer_norm(x, x[0], x[1], **on)),
    "softmax": (lambda x: x.softmax(0), lambda x, **on: vector.softmax(x, 0, **on)),
    "log_softmax": (lambda x: x.log_softmax(-1), vector.log_softmax),
    "silu": (lambda x: F.silu(x.clone(), inplace=True), vector.silu),
    "sigmoid": (torch.sigmoid, vector.sigmoid),
    "mean": (lambda x: x.mean(-1), vector.mean),
    "sum": (torch.sum, lambda x, **on: vector.sum(x, None, **on)),
    "rsqrt": (lambda x: x.abs().rsqrt(), lambda x, **on: vector.rsqrt(x.abs(), **on)),
    "div": (lambda x: x / x[0], lambda x, **on: vector.divide(x, x[0], **on)),
}


@pytest.mark.parametrize("chip", ["910b", "950"])
@pytest.mark.parametrize("name", PAIRS)
def test_stock_kernels_run_on_the_chip(name, chip):
    (in_torch, in_cubesim), x = PAIRS[name], normal(9, 70)
    with simulate(chip) as trace:
        result = in_torch(x)
    assert_same(result, in_cubesim(x, chip=chip))
    assert trace.report().counts == (1, 0, 0)
    torch.testing.assert_close(trace.reference(result), in_torch(x.double()), rtol=1e-14, atol=0)


def test_layer_norms_gradient_has_the_mean_in_float32():
    layer, x = nn.LayerNorm(64).bfloat16(), (normal(8, 64) + 100).bfloat16().requires_grad_()
    with simulate() as trace:
        result = layer(x)
        (inside,) = torch.autograd.grad(result, layer.weight, torch.ones_like(x), retain_graph=True)
    (afterwards,) = torch.autograd.grad(result, layer.weight, torch.ones_like(x))
    assert trace.error(inside).relative_l2 < 2**-8 < 0.02 < distance(afterwards, trace.reference(inside)) < 0.5


@pytest.mark.parametrize(("chip", "form"), [("910b", "tanh"), ("950", "none")])
def test_only_the_950_has_the_exact_gelu(chip, form):
    x = torch.linspace(-3, 3, 200, requires_grad=True)
    with simulate(chip) as trace:
        result = F.gelu(x)
        (gradient,) = torch.autograd.grad(result, x, torch.ones(200))
    expected = F.gelu(x, approximate=form)
    torch.testing.assert_close([result, gradient], [expected, *torch.autograd.grad(expected.sum(), x)])
    assert (trace.error(result).max_error > 4e-4) == (chip == "910b")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_arithmetic_left_to_torch_has_the_chips_bits(dtype):
    from cubesim.torch.settings import Settings
    from cubesim.torch.simulation import replay

    x, y = ((normal(4000) * 2.0 ** torch.randint(-20, 9, [4000])).to(dtype) for _ in range(2))

    def arithmetic():
        return [x + y, x - y, x * y, x * 0.1, x.pow(2), x + y.float()]

    with simulate() as trace:
        in_torch = arithmetic()
    on_chip, log, _ = replay(Settings.parse(), arithmetic)
    assert trace.report().counts == (0, 6, 0)
    assert [each.call.operator.__name__ for each in log] == ["add", "sub", "mul", "mul", "mul", "add"]
    assert_same(in_torch, on_chip)


def test_a_wider_output_is_not_rounded_on_the_way():
    with simulate():
        assert torch.sum(torch.full((4,), 30000.0).half(), 0, out=torch.empty(0)).item() == 120000


@pytest.mark.parametrize("number", [1 + 2.0**-10, torch.tensor(1 + 2.0**-10)])
def test_a_number_is_added_in_float32(number):
    one = torch.ones(1).bfloat16()
    with torch.no_grad(), simulate(trace=False):
        assert (-one + number).item() == (number - one).item() == 2.0**-10
        assert torch.ops.aten.add.Scalar(one, 2, 3).item() == 7


@pytest.mark.parametrize("trace", [True, False])
def test_a_saturating_chip_clips_every_16_bit_result(trace):
    x = torch.tensor([300.0, -300.0]).half()
    with simulate(cubesim.get_chip("910b", saturate=True), trace=trace) as traced:
        results = x * x.abs(), (x.float() * 1000).half(), x.clone().mul_(1000), x.sinh()
        assert x.float().mul(1e38).isinf().all()
    assert all(result.tolist() == [65504, -65504] for result in results)
    assert traced.report().overflows == (10 if trace else 0)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda half, full: full @ full, torch.float16),
        (lambda half, full: torch.mv(full, full[0]), torch.float16),
        (lambda half, full: F.scaled_dot_product_attention(*[full[None, None]] * 3), torch.float16),
        (lambda half, full: half**2, torch.float32),
        (lambda half, full: half.square(), torch.float32),
        (lambda half, full: half.exp(), torch.float32),
        (lambda half, full: F.layer_norm(half, [4]), torch.float32),
        (lambda half, full: F.softmax(half, 1), torch.float32),
        (lambda half, full: F.normalize(half), torch.float32),
        (lambda half, full: half.sum(1, dtype=torch.float16), torch.float16),
        (lambda half, full: half[0].dot(full[0]), torch.float32),
        (lambda half, full: F.pad(half[None], (1, 1), "reflect"), torch.float16),
        (lambda half, full: full.double() * 2, torch.float64),
    ],
)
def test_autocast_follows_the_npu(function, dtype):
    half, full = normal(4, 4, dtype=torch.float16), normal(4, 4)
    with torch.autocast("cpu", torch.float16):
        with simulate():
            assert function(half, full).dtype == dtype
        assert half.exp().dtype == torch.float16


def test_autocast_refuses_binary_cross_entropy():
    with simulate(), torch.autocast("cpu"), pytest.raises(RuntimeError, match="binary_cross_entropy"):
        F.binary_cross_entropy(torch.rand(3), torch.rand(3))


def test_autocast_casts_before_the_chip():
    layer, x = nn.Linear(40, 9), normal(2, 3, 40)
    with simulate() as trace, torch.autocast("cpu", torch.bfloat16):
        result = layer(x)
    assert_same(result, cubesim.matmul(x.bfloat16(), layer.weight.T.bfloat16(), layer.bias.bfloat16()))
    torch.testing.assert_close(trace.reference(result), layer.double()(x.double()), rtol=0, atol=1e-14)
