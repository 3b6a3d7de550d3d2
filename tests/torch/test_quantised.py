"""Linear layers under `mx` and `quant`."""

import pytest

import cubesim
from tests.torch.common import GRAD_MODES, F, assert_same, distance, nn, normal, simulate, torch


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


def symmetric(x, limit):
    """Codes and scales along the last axis, as the 910B's DynamicQuant has them."""
    most = x.detach().float().abs().amax(-1, keepdim=True)
    return (x.detach().float() * (torch.tensor(float(limit)) / most)).round(), most * (1 / limit)


@pytest.mark.parametrize("trace", [True, False])
def test_w8a8_scales_each_token_and_each_channel(trace):
    layer, x = nn.Linear(72, 9, dtype=torch.bfloat16), normal(2, 3, 72, dtype=torch.bfloat16)
    with torch.no_grad(), simulate(quant="w8a8", trace=trace):
        result = layer(x)
    (a, a_scale), (w, w_scale) = symmetric(x, 127), symmetric(layer.weight, 127)
    assert_same(result, ((a @ w.T) * w_scale.T * a_scale + layer.bias).bfloat16())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("options", "limit", "group"),
    [({"quant": "w8a16"}, 127, 200), ({"quant": "W4A16"}, 7, 128), ({"quant": "w4a16", "quant_group_size": 32}, 7, 32)],
)
def test_weight_only_schemes_round_the_weights_alone(options, limit, group, dtype):
    layer, x = nn.Linear(200, 9, dtype=dtype), normal(5, 200, dtype=dtype)
    with simulate(**options) as trace:
        result = layer(x)
    rounded = torch.cat([torch.mul(*symmetric(each, limit)) for each in layer.weight.split(group, 1)], 1)
    assert result.dtype == dtype
    assert distance(result, F.linear(x.double(), rounded.double(), layer.bias.double())) < 1e-3
    assert 0.2 / limit < trace.report().rows[0].local < 1 / limit


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("quant", "codes", "group"), [("w8a16", "int8", None), ("w4a16", "int4", 128)])
@pytest.mark.parametrize("chip", ["910b", "950"])
def test_weight_only_schemes_have_the_stock_kernels_bits(quant, codes, group, dtype, chip):
    layer, x = nn.Linear(256, 64, dtype=dtype), normal(3, 256, dtype=dtype)
    layer.weight.data[0] = 0
    with torch.no_grad(), simulate(chip, quant=quant, trace=False):
        result = layer(x)
    w, scales = cubesim.dynamic_quant(layer.weight.view(64, -1, group or 256), codes, chip=chip)
    options = {"b_scale": scales.T if group else scales[:, 0], "group_size": group, "kernel": "stock", "chip": chip}
    assert_same(result, cubesim.quant_matmul(x, w.reshape(64, 256).T, layer.bias, **options))
    assert_same(result[:, 0], layer.bias[0].expand(3))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_weight_is_quantised_once_and_again_when_it_changes(autocast, monkeypatch):
    from cubesim.torch import quantised

    layer, x, calls = nn.Linear(64, 4, bias=False), normal(2, 64), []
    quantise = quantised._quantised_weight
    monkeypatch.setattr(quantised, "_quantised_weight", lambda *args: calls.append(1) or quantise(*args))
    with torch.no_grad(), simulate(quant="w8a8", trace=False), torch.autocast("cpu", enabled=autocast):
        before = [layer(x) for _ in range(3)]
        layer.weight.data[:2].mul_(2)
        after = layer(x)
    assert len(calls) == 2
    assert_same(after, before[0] * torch.tensor([2, 2, 1, 1]))
