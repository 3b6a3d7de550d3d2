"""These need the device, so test_device.py runs them in a process of their own."""

import copy
import io
import pickle
import threading
import warnings

import pytest
import torch
import torch_npu
from torch import nn
from torch.nn import functional

import cubesim


def halves(*shape):
    return torch.randn(shape).half()


def test_the_device_has_the_chips_bits_and_the_cpu_torchs():
    a, b = halves(8, 512), halves(512, 8)
    exact = (a.double() @ b.double()).float()
    assert torch.equal((a.npu() @ b.npu()).cpu(), cubesim.matmul(a, b))
    assert torch.equal(torch.mv(a.npu(), b.npu()[:, 0]).cpu(), cubesim.matmul(a, b[:, 0]))
    assert torch.equal(cubesim.matmul(a.npu(), b.npu()), cubesim.matmul(a, b))
    x = torch.linspace(-3, 3, 99)
    assert torch.equal(functional.gelu(x.npu()).cpu(), cubesim.vector.gelu(x, "tanh"))
    torch.testing.assert_close(functional.gelu(x), x * (1 + torch.erf(x / 2**0.5)) / 2)
    torch.testing.assert_close(a.float() @ b.float(), exact, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["transformer", "conv"])
def test_a_model_has_torch_modes_outputs_and_gradients(kind):
    if kind == "conv":
        model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.SiLU(), nn.Flatten(), nn.Linear(36, 2)), torch.randn(2, 3, 5, 5)
    else:
        model, x = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), torch.randn(2, 5, 16)
    on_npu = copy.deepcopy(model).npu()
    with cubesim.torch.simulate(trace=False):
        y = model(x)
        y.square().sum().backward()
    on_npu(x.npu()).square().sum().backward()
    assert all(torch.equal(p.grad, q.grad.cpu()) for p, q in zip(model.parameters(), on_npu.parameters(), strict=True))
    with torch.inference_mode():
        assert torch.equal(on_npu.eval()(x.npu()).cpu(), y)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    model, x = kind(4, 3), torch.randn(3, 2, 4)
    on_npu = copy.deepcopy(model).npu()
    for each, given in ((model, x), (on_npu, x.npu())):
        each(given)[0].sum().backward()
    torch.testing.assert_close([p.grad.cpu() for p in on_npu.parameters()], [p.grad for p in model.parameters()])


def test_the_cpus_own_convolutions_go_to_the_chip():
    x, w, out = halves(1, 4, 5, 5), halves(4, 2, 3, 3), torch.empty(0).half().npu()
    torch._C._nn.slow_conv_transpose2d(x.npu(), w.npu(), 3, stride=2, out=out)
    assert torch.equal(out.cpu(), cubesim.conv_transpose2d(x, w, stride=2))
    assert not functional.conv2d(x.npu()[:, :0], w.npu()[:, :0]).numel()


def test_switches_change_the_arithmetic(monkeypatch):
    a, x = torch.randn(8, 8), torch.linspace(-3, 3, 99)
    monkeypatch.setattr(torch.npu.matmul, "allow_hf32", True)
    assert torch.equal((a.npu() @ a.npu()).cpu(), cubesim.matmul(a, a, cube_math_type=3))
    monkeypatch.setenv("TORCH_NPU_USE_COMPATIBLE_IMPL", "1")
    assert torch.equal(functional.gelu(x.npu()).cpu(), cubesim.vector.gelu(x, "none"))


def test_autocast_and_a_scaled_step():
    model, x = nn.Linear(4, 4).npu(), torch.randn(2, 4, device="npu")
    before, scaler = model.weight.detach().clone(), torch.npu.amp.GradScaler(init_scale=4.0)
    with torch.autocast("npu"):
        y = model(x)
        assert (y.dtype, y.exp().dtype, (x.cpu() @ x.cpu().T).dtype) == (torch.float16, torch.float32, torch.float32)
    with torch.autocast("cpu"):
        assert model(x).dtype == (x @ x.T).dtype == torch.float32
    scaler.scale(y.sum()).backward()
    with warnings.catch_warnings(action="error"):
        scaler.step(torch.optim.SGD(model.parameters(), 1.0))
    torch.testing.assert_close(before - model.weight, x.sum(0).expand(4, 4), atol=1e-2, rtol=0)


def test_float64_is_float32_with_a_warning_at_the_users_line():
    with pytest.warns(UserWarning, match="float64") as caught:
        assert torch.ones(2, device="npu").double().dtype == torch.float32
    assert caught[0].filename == __file__


def test_hccl_is_refused_by_name():
    options = {"store": torch.distributed.HashStore(), "rank": 0, "world_size": 1}
    with pytest.raises(NotImplementedError, match="HCCL"):
        torch.distributed.init_process_group("hccl", **options)


def test_moving_a_module_keeps_its_parameters():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    assert model.npu()[0].weight is model[1].weight is weight
    assert weight.is_npu and model.cpu()[0].weight.is_cpu


def test_views_share_memory_also_after_it_grows():
    x = torch.ones(2, 2, device="npu") @ torch.ones(2, 2, device="npu")
    row = x[0]
    x.resize_(4096)[0] = 7
    assert row.tolist() == [7, 2]
    out = torch.empty(0, device="npu")
    assert torch.add(row, 1, out=out) is out and out.tolist() == [8, 3]
    assert torch.empty(0, device="npu").set_(out.untyped_storage(), 1, (999,))[0] == 3
    assert (row.to(torch.int16) % 5 << 7).view(torch.uint8).tolist() == [0, 1, 0, 1]


def test_storages():
    x = torch.arange(4, dtype=torch.uint8).npu()
    storage = x.untyped_storage()
    assert storage.new().device == storage.clone().device == torch.UntypedStorage(3, device="npu").device == x.device
    assert storage[1:3].tolist() == [1, 2]
    assert storage.resize_(64).nbytes() == 64 and x.tolist() == [0, 1, 2, 3]
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="out of bounds"):
        freed + 1
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for twin in (
        torch.load(file),
        pickle.loads(pickle.dumps(x)),
        copy.deepcopy(x),
        torch.tensor([0, 1, 2, 3], device="npu"),
    ):
        assert twin.is_npu and (twin + 1).tolist() == [1, 2, 3, 4]


def test_pinned_memory_and_streams():
    x = torch.ones(2, pin_memory=True).pin_memory()
    with torch.npu.stream(torch.npu.Stream()):
        y = x.to("npu", non_blocking=True).to("cpu", non_blocking=True)
    torch.accelerator.synchronize()
    (batch,) = torch.utils.data.DataLoader([y], pin_memory=True)
    assert batch.tolist() == [[1, 1]]
    with torch.device("npu"):
        assert torch.zeros(1).is_npu


def test_the_device_has_random_numbers_of_its_own():
    torch.manual_seed(1)
    on_npu, dropped, on_cpu = torch.rand(9, device="npu"), functional.dropout(torch.ones(99).npu()), torch.rand(9)
    torch.manual_seed(1)
    assert torch.equal(torch.rand(9), on_cpu) and not torch.equal(on_npu.cpu(), on_cpu)
    assert torch.equal(torch.rand(9, device="npu"), on_npu)
    assert torch.equal(functional.dropout(torch.ones(99).npu()), dropped)
    generator = torch.Generator("npu").manual_seed(1)
    assert generator.device.type == "npu" and isinstance(generator, torch.Generator)
    assert torch.equal(torch.rand(9, device="npu", generator=generator), on_npu)


def test_other_threads_are_simulated():
    a, found = torch.randn(4, 64), []
    thread = threading.Thread(target=lambda: found.append(functional.gelu(a.npu()).cpu()))
    thread.start()
    thread.join()
    assert torch.equal(found[0], cubesim.vector.gelu(a))


def test_a_simulate_block_traces_device_tensors():
    model, x = nn.Sequential(nn.Linear(64, 8), nn.SiLU()).half(), halves(4, 64)
    rows = []
    for device in ("cpu", "npu"):
        model, x = model.to(device), x.to(device)
        with cubesim.torch.simulate(quant="w8a8") as trace:
            rows.append((trace.error(model(x).cpu()).relative_l2, trace.report().in_order))
    assert rows[0] == rows[1] and rows[0][0] > 1e-3


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda x: x + x.cpu(), "same device"),
        (lambda x: x.cpu()[x.long()], "same device"),
        (lambda x: x.to("npu:1"), "no npu:1"),
        (lambda x: torch.npu.set_device(1), "no npu:1"),
        (lambda x: torch.linalg.inv(x), "linalg_inv"),
        (lambda x: x.int() @ x.int(), "int32"),
        (lambda x: x.to_sparse(), "sparse"),
        (lambda x: torch_npu.npu_ffn, "torch_npu.npu_ffn"),
        (lambda x: torch.npu.set_compile_mode(jit_compile=True), "jitCompile"),
        (lambda x: setattr(torch.npu.conv, "allow_tf32", True), "allow_tf32"),
        (lambda x: torch_npu.npu_rotary_mul(x, x, x, "quarter"), "npu_rotary_mul.*quarter"),
    ],
)
def test_what_is_not_modelled_is_named(attempt, message):
    with pytest.raises((RuntimeError, AttributeError), match=message):
        attempt(torch.eye(2, device="npu"))
