"""Whole models in torch mode, and their traces."""

import contextlib
import copy
import gc
import json
import math
import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import cubesim
from tests.torch.common import F, distance, nn, simulate, torch


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(inplace=True))
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        y = self.body(x).clone()
        y += x
        return self.head(F.interpolate(y, scale_factor=1.5, mode="bilinear").mean((2, 3)))


class First(nn.Module):
    """Calls a layer that takes its input several times, or returns several things."""

    def __init__(self, layer, inputs=1):
        super().__init__()
        self.layer, self.inputs = layer, inputs

    def forward(self, x):
        result = self.layer(*[x] * self.inputs)
        return result[0] if isinstance(result, tuple) else result


class Tangled(nn.Module):
    """Views, writes through views, a cache and complex numbers."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        y = self.first(x).clone()
        y[..., ::2] *= y[..., 1::2].clone()
        pairs = torch.view_as_complex(y.view(2, 5, 8, 2))
        cache = x.new_zeros(2, 7, 16)
        cache[:, 1:6] = torch.view_as_real(pairs * pairs.flip(1).conj()).flatten(-2)
        return self.second(torch.cat(cache.chunk(2, -1)[::-1], -1).transpose(0, 1))


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2)


SEQUENCE = (2, 5, 16)
MODELS = {
    "residual": (Residual, (2, 3, 6, 6)),
    "encoder": (encoder, SEQUENCE),
    "attention": (lambda: First(nn.MultiheadAttention(16, 2, batch_first=True), 3), SEQUENCE),
    "lstm": (lambda: First(nn.LSTM(16, 8)), SEQUENCE),
    "gru": (lambda: First(nn.GRU(16, 8)), SEQUENCE),
    "bilinear": (lambda: First(nn.Bilinear(16, 16, 3), 2), SEQUENCE),
    "tangled": (Tangled, SEQUENCE),
}


def products(trace):
    return [row for row in trace.report(sort="order").rows if row.operation in ("conv", "linear", "matmul")]


@pytest.mark.parametrize("name", MODELS)
def test_grad_modes_and_the_trace_change_no_bit(name):
    model, x = MODELS[name][0]().eval(), torch.randn(MODELS[name][1])
    results = []
    for mode in (contextlib.nullcontext, torch.no_grad, torch.inference_mode):
        for trace in (True, False):
            with simulate(cube_math_type=2, trace=trace), mode():
                results.append(model(x))
    assert all(torch.equal(result, results[0]) for result in results)
    assert 1e-5 < distance(results[0], model.double()(x.double())) < 1e-2


@pytest.mark.parametrize("name", MODELS)
def test_the_float64_run_is_the_model_in_float64(name):
    model, x = MODELS[name][0](), torch.randn(MODELS[name][1])
    double = copy.deepcopy(model).double()
    expected = double(x.double())
    grad = torch.randn(expected.shape)
    expected.backward(grad.double())
    with simulate(cube_math_type=3) as trace:
        result = model(x)
        result.backward(grad)
    assert distance(trace.reference(result), expected) < 1e-13
    assert trace.error(result).relative_l2 == pytest.approx(distance(result, expected))
    for ours, theirs in zip(model.parameters(), double.parameters(), strict=True):
        torch.testing.assert_close(trace.reference(ours.grad), theirs.grad, rtol=1e-11, atol=1e-11)
        torch.testing.assert_close(
            ours.grad.double(), theirs.grad, rtol=0, atol=0.005 * (1 + theirs.grad.abs().max().item())
        )
    assert not trace.report().restarts
    assert any(row.backward for row in trace.report().rows)


def test_the_trace_leaves_training_alone():
    states = []
    for trace in (True, False):
        torch.manual_seed(1)
        model = nn.Sequential(Residual(), nn.Dropout(0.5))
        optimiser = torch.optim.AdamW(model.parameters(), foreach=True)
        with simulate(trace=trace):
            for _ in range(2):
                optimiser.zero_grad()
                F.cross_entropy(model(torch.randn(4, 3, 6, 6)), torch.arange(4)).backward()
                optimiser.step()
        states.append([*model.state_dict().values(), torch.get_rng_state()])
    assert all(map(torch.equal, *states))


def test_the_float64_run_shares_dropout_masks():
    model = nn.Sequential(nn.Linear(16, 64), nn.Dropout(0.5), nn.Linear(64, 4))
    with simulate() as trace:
        result = model(torch.randn(8, 16))
    assert 0 < trace.error(result).relative_l2 < 1e-6


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_recomputed_on_the_chip(reentrant):
    from torch.utils.checkpoint import checkpoint

    model, x = encoder(), torch.randn(SEQUENCE, requires_grad=True)
    gradients = []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        x.grad = None
        with simulate(mx="mxfp8"):
            run(x).sin().sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


def test_rows_have_local_and_accumulated_error_by_module():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)), torch.randn(8, 32)
    with simulate(mx="mxfp4", mx_skip="2") as trace:
        result = model(x)
    with simulate(mx="mxfp4"):
        first = model[0](x)
    hidden, double = first.relu(), copy.deepcopy(model).double()
    worst, best = trace.report().rows
    assert (worst.module, worst.operation, best.module, best.operation) == ("0", "mx linear", "2", "linear")
    assert worst.local == worst.accumulated == pytest.approx(distance(first, double[0](x.double())))
    assert best.local == pytest.approx(distance(result, double[2](hidden.double())))
    assert best.accumulated == pytest.approx(distance(result, double(x.double())))
    assert best.local < 1e-6 < 0.05 < best.accumulated


def test_backward_rows_carry_their_modules_names():
    model = Residual()
    with simulate() as trace:
        model(torch.randn(2, 3, 6, 6)).sum().backward()
    assert [(row.module, row.label, row.calls) for row in products(trace)] == [
        ("stem", "conv", 1),
        ("body.0", "conv", 1),
        ("head", "linear", 1),
        ("head", "matmul grad", 2),
        ("body.0", "conv grad", 1),
        ("stem", "conv grad", 1),
    ]


def test_names_without_a_call_and_of_several_models():
    one, two, x = Residual(), Residual(), torch.randn(2, 3, 6, 6)
    with simulate() as trace:
        one.forward(x) @ two(x).T
    names = [row.module for row in products(trace)]
    assert names == ["stem", "body.0", "head", "Residual#2.stem", "Residual#2.body.0", "Residual#2.head", "(no module)"]


@pytest.mark.parametrize("saturate", [False, True])
def test_overflow_is_charged_to_the_module_that_caused_it(saturate, tmp_path):
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
    for layer, gain in zip(model, (1, 300, 0.25), strict=True):
        layer.weight.data = gain * torch.eye(2)
    with simulate(cubesim.get_chip("910b", saturate=saturate), cube_math_type=2) as trace:
        model(torch.tensor([[300.0, 1.0]]))
    report = trace.report()
    assert [(row.module, row.overflows) for row in report.rows] == [("1", 1), ("0", 0), ("2", 0)]
    assert (report.rows[2].accumulated == math.inf) != saturate
    assert report.rows[2].local == 0
    assert "The first overflow is in 1 (linear)." in str(report)
    report.plot(tmp_path / "errors.png")
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


class Squares(nn.Module):
    def forward(self, x):
        return x * x


@pytest.mark.parametrize(
    ("overflow", "operation"),
    [
        (Squares(), "mul"),
        (torch.exp, "exp"),
        (torch.sinh, "sinh"),
        (lambda x: (x.float() * 300).half(), "cast"),
        (lambda x: (x * 200).index_put([torch.tensor([0])], x * 200, accumulate=True), "index_put"),
    ],
)
def test_an_overflow_of_any_kind_is_found(overflow, operation):
    layer = nn.Linear(2, 2, dtype=torch.float16)
    with simulate() as trace:
        layer(overflow(torch.tensor([[300.0, 1.0]]).half()))
    report = trace.report()
    assert (report.overflows, report.first_overflow.operation) == (1, operation)
    assert f"({operation})." in str(report).split("\n\n")[0]


def test_the_first_overflow_is_the_first_in_time():
    square, x = Squares(), torch.tensor([20.0]).half()
    with simulate() as trace:
        square(x)
        x.exp()
        square(x.neg().sub(x.new_full([9], 300)))
    assert trace.report().first_overflow.operation == "exp" and trace.report().rows[0].overflows == 9


def test_the_report_leads_with_the_operation_that_loses_most():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), Squares()).half()
    with simulate() as trace:
        model(torch.full((1, 4), 1e-4).half())
    assert "The largest local error is 1, in 1 (mul), with 4 underflows." in " ".join(str(trace).split())


@pytest.mark.parametrize("trace", [True, False])
def test_the_share_left_to_torch_is_stated(trace):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    with torch.no_grad(), simulate(trace=trace) as traced:
        (F.silu(layer(x)) * x + x).cos().T.contiguous().half()[torch.arange(2) * 2]
    report = traced.report()
    assert (report.counts, report.in_torch) == ((2, 2, 1), {"cos": 1})
    assert "2 operations simulated, 2 exact on any CPU, 1 left to torch (20.0%)" in " ".join(str(report).split())


def test_cubesims_own_operators_are_rows_and_the_float64_run_follows_them():
    x, w = torch.randn(4, 32), torch.randn(32, 8).half()
    with simulate() as trace:
        result = cubesim.addmm(w[:4], x.half(), w) * 2
    assert [row.operation for row in trace.report(sort="order").rows] == ["cast", "cubesim.addmm", "mul"]
    assert distance(trace.reference(result), 2 * (w[:4] + x.double() @ w.double())) < 1e-15


def test_a_compositions_steps_are_its_rows():
    @cubesim.operator
    def kernel(x):
        return cubesim.vector.exp(cubesim.matmul(x, x).cos())

    with simulate() as trace:
        kernel(torch.randn(3, 3))
    assert [row.operation for row in trace.report(sort="order").rows] == ["cubesim.matmul", "cos", "cubesim.exp"]


def test_a_product_on_a_thread_that_was_already_running_is_listed():
    a = torch.randn(4, 4)
    with ThreadPoolExecutor(1) as pool:
        expected = pool.submit(torch.matmul, a, a).result()
        with pytest.warns(cubesim.torch.NotSimulatedWarning, match="aten.mm .it ran on another thread"), simulate():
            assert torch.equal(pool.submit(torch.matmul, a, a).result(), expected)


def test_threads_with_blocks_of_their_own_do_not_warn_each_other():
    a = torch.randn(4, 40)

    def product():
        with simulate(cube_math_type=3):
            return a @ a.T, torch.mm(a.T, a)

    with simulate(), ThreadPoolExecutor(1) as pool:
        result, _ = pool.submit(product).result()
    assert torch.equal(result, cubesim.matmul(a, a.T, cube_math_type=3))


def test_what_was_not_simulated_is_listed():
    a, layer = torch.randn(4, 4), nn.Linear(4, 4)
    with pytest.warns(cubesim.torch.NotSimulatedWarning, match="float64"), simulate(trace=False) as trace:
        double = a.double() @ a.double()
        torch.linalg.inv(a)
        torch.mm(a.to_sparse(), a)
        F.conv_transpose1d(torch.randn(1, 1, 2), torch.randn(1, 1, 300))
        thread = threading.Thread(target=layer, args=(a,))
        thread.start()
        thread.join()
    assert torch.equal(double, a.double() @ a.double())
    listed = [str(each) for each in trace.report().not_simulated]
    words = ["float64", "linalg_inv", "not a dense", "at most 255", "aten.addmm in Linear"]
    assert all(word in line for word, line in zip(words, listed, strict=True))
    assert "Not simulated" in str(trace.report()) and not trace.report().rows


def test_a_custom_operator_is_listed_and_runs_once():
    runs = []

    @torch.library.custom_op("cubesim_test::square", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        runs.append(x)
        return x @ x

    with pytest.warns(cubesim.torch.NotSimulatedWarning, match="cubesim_test.square"), simulate() as trace:
        square(torch.randn(3, 3) * 2)
    assert len(runs) == 1 and trace.report().restarts == ("cubesim_test.square",)


def test_mx_skip_takes_patterns_and_notices_a_typo():
    model = encoder()
    with (
        pytest.warns(UserWarning, match="lm_hed"),
        simulate(mx="mxfp8", mx_skip=["layers.0", "*.linear2", "lm_hed"]) as trace,
    ):
        model(torch.randn(SEQUENCE))
    quantised = {row.module for row in trace.report().rows if row.operation == "mx linear"}
    assert quantised == {"layers.1.self_attn", "layers.1.linear1"}


def test_report_forms():
    model = nn.Sequential()
    model.add_module("<b>[red]$x^$", encoder())
    with simulate(cube_math_type=3) as trace:
        model(torch.randn(SEQUENCE))
    report = trace.report(top=3)
    errors = [row.local for row in report.rows]
    assert errors == sorted(errors, reverse=True)
    errors = [row.accumulated for row in trace.report(sort="accumulated").rows]
    assert errors == sorted(errors, reverse=True)
    assert "more rows" in str(report) and max(map(len, str(report).splitlines())) <= 80
    assert "<b>[red]" in str(report) and "<b>" not in report._repr_html_()
    assert len(json.loads(json.dumps(report.to_dict()))["rows"]) == len(errors)
    assert report.plot()._repr_png_()
    assert str(trace) == str(trace.report())
    for keywords in ({"sort": "name"}, {"top": -1}):
        with pytest.raises(cubesim.CubeSimError, match=next(iter(keywords))):
            trace.report(**keywords)
    with pytest.raises(cubesim.CubeSimError, match="not a float computed in the block"):
        trace.error(torch.ones(2))


def test_repeated_layers_are_printed_once():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.SiLU()) for _ in range(3)))
    model[1][0].weight.data *= 1e5
    with simulate(cube_math_type=2) as trace:
        model(torch.randn(2, 8) * 10)
    grouped, whole = (str(trace.report(group=group)) for group in (True, False))
    assert re.findall(r"(?m)^(\S+) +(linear x3)", grouped) == [("1.0", "linear x3")]
    assert sorted(re.findall(r"(?m)^(\S+) +linear ", whole)) == ["0.0", "1.0", "2.0"]


def test_with_the_trace_off_only_calls_are_counted():
    with simulate(trace=False) as trace:
        result = Residual()(torch.randn(2, 3, 6, 6))
    assert [(row.calls, row.local) for row in products(trace)] == [(1, None)] * 3
    assert "trace=False" in str(trace.report())
    for ask in (trace.report().plot, lambda: trace.error(result)):
        with pytest.raises(cubesim.CubeSimError, match="trace"):
            ask()


def test_float64_twins_go_when_their_tensors_do():
    model, x = Residual().eval(), torch.randn(2, 3, 6, 6)
    with torch.no_grad(), simulate() as trace:
        result = model(x)
        gc.collect()
        assert len(trace.shadows._twins) == 1
        del result
        assert not trace.shadows._twins


def test_a_lookup_does_not_widen_its_whole_table():
    table, rows = torch.randn(1, 8).expand(1 << 40, 8), torch.tensor([3, 1 << 39])
    with simulate() as trace:
        results = F.embedding(rows, table), table[rows]
        rounded = (results[0] / 3).half()
        picked = rounded[torch.tensor([1])]
    assert all(torch.equal(trace.reference(each), table[:2].double()) for each in results)
    assert torch.equal(trace.reference(picked), table[:1].double() / 3)


def test_torch_is_left_as_it_was_even_after_an_error():
    model, x = Residual().eval(), torch.randn(2, 3, 6, 6)
    threads, before = torch.get_num_threads(), model(x)
    with pytest.raises(cubesim.CubeSimError, match="nested"), simulate(), simulate():
        pass
    assert torch.equal(model(x), before) and torch.get_num_threads() == threads


def test_models_can_be_made_and_copied_in_the_block():
    x = torch.randn(4, 8)
    with simulate(cube_math_type=3):
        layer = nn.LazyLinear(3)
        results = layer(x), copy.deepcopy(layer)(x)
    expected = cubesim.matmul(x, layer.weight.T, layer.bias, cube_math_type=3)
    assert all(torch.equal(result, expected) for result in results)


def test_a_gradient_penalty_differentiates_twice():
    def penalty_gradient(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.weight)[0]

    model, x = nn.Conv2d(2, 3, 3), torch.randn(2, 2, 5, 5)
    with simulate() as trace:
        gradient = penalty_gradient(model, x)
    expected = penalty_gradient(model.double(), x.detach().double())
    assert distance(trace.reference(gradient), expected) < 1e-13
    assert 1e-5 < distance(gradient, expected) < 1e-3


def test_a_module_made_for_each_call_is_named_after_its_caller():
    class Improvised(nn.Module):
        def forward(self, x):
            return nn.Linear(4, 4)(x)

    model = nn.Sequential(Improvised())
    with simulate() as trace:
        model(model(torch.randn(2, 4)))
    assert [(row.module, row.calls) for row in trace.report().rows] == [("0.Linear", 2)]


@torch.no_grad()
def test_nested_tensors_are_simulated_or_listed():
    layer, x = nn.Linear(32, 3), torch.randn(4, 32)
    jagged = torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged)
    with warnings.catch_warnings(action="ignore"):  # torch calls this layout a prototype
        strided = torch.nested.nested_tensor([x[:1], x[1:]])
    with simulate(mx="mxfp4"):
        assert torch.equal(layer(jagged).values(), layer(x))
    with pytest.warns(cubesim.torch.NotSimulatedWarning, match="aten.linear"), simulate():
        result = layer(strided)
    torch.testing.assert_close(torch.cat(result.unbind()), layer(x))
