import json
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import cubesim
from cubesim import CubeSimError
from cubesim.cli import main
from tests.torch.common import F, nn, simulate, torch
from tests.torch.triage.dumps import Recorder, gated_layer, gated_weights


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype).requires_grad_()


def backward(y):
    y.backward(torch.randn_like(y))


def one_wrong(x):
    x.view(-1)[x.abs().argmax()] *= 0.75
    return x


def trained(folder, **options):
    dump = Recorder(folder, **options)
    backward(gated_layer(dump, "mlp", normal(2, 12, 32), *gated_weights(32, 48)))
    dump.write()
    return dump


def verdicts(dump):
    return {call.name: call.verdict for call in cubesim.triage(dump.write()).calls}


def failures(dump):
    return {call.name: (call.verdict, call.reason) for call in cubesim.triage(dump.write()).calls if not call.passed}


def test_a_real_dump_passes_until_a_fault_is_planted(vectors, tmp_path):
    report = cubesim.triage(shutil.copytree(vectors / "msprobe_dump", tmp_path / "dump", copy_function=shutil.copyfile))
    assert report.passed and report.first_bug is None and len(report.calls) == 21
    (file,) = tmp_path.rglob("Functional.conv2d.0.backward.output.1.pt")
    torch.save(one_wrong(torch.load(file)), file)
    (bug,) = cubesim.triage(tmp_path).bugs
    assert (bug.name, bug.module, bug.tensor) == ("Functional.conv2d.0.backward", "patch", file.name)


def test_a_run_on_the_simulated_chip_is_exact_and_one_on_the_cpu_passes(tmp_path):
    with simulate(trace=False):
        trained(tmp_path / "chip")
    trained(tmp_path / "cpu")
    assert cubesim.triage(tmp_path / "chip").verdict == "exact"
    assert cubesim.triage(tmp_path / "cpu").verdict == "rounding"


def test_each_planted_fault_is_blamed_on_its_own_call(tmp_path):
    dump = trained(tmp_path)
    for key in ("Tensor.mean.0.forward", "Tensor.__mul__.1.backward", "Functional.silu.0.backward"):
        dump.spoil(f"{key}.output.0", one_wrong)
    dump.spoil("Module.mlp.down.Linear.backward.0.output.0", one_wrong)
    dump.spoil("Module.mlp.gate.Linear.parameters_grad.0.weight.0", lambda x: x * 2)
    assert [call.name for call in cubesim.triage(tmp_path).bugs] == [
        "Tensor.mean.0.forward",
        "Module.mlp.down.Linear.backward.0",
        "Functional.silu.0.backward",
        "Module.mlp.gate.Linear.parameters_grad.0",
        "Tensor.__mul__.1.backward",
    ]


def test_the_command_prints_the_first_bug_with_its_diagnosis_module_and_line(tmp_path, capsys):
    dump, name = trained(tmp_path), "Functional.linear.1.forward"
    assert main(["triage", str(tmp_path)]) == 0
    frames = ["File /lib/torch/nn/linear.py, line 1, in forward, \n x", "File /m/model.py, line 7, in mlp, \n up(x)"]
    (tmp_path / "stack.json").write_text(json.dumps({"0": [[name], frames]}))
    dump.spoil(f"{name}.output.0", lambda x: x.index_fill(2, torch.arange(32, 48), 0))
    capsys.readouterr()
    assert main(["triage", str(tmp_path)]) == 1
    text = capsys.readouterr().out
    assert text.startswith(f"first bug: {name}") and all(x in text for x in ("mlp.up", "line 7", "unwritten_output"))
    assert main(["triage", str(tmp_path), "--json", "--allow-unjudged"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert found["counts"]["bug"] == 1 and found["first_bug"]["diagnosis"]["region"][-1] == [32, 48]


def test_steps_and_ranks_are_in_order_on_an_executor_too(tmp_path):
    for place in ("step10/rank0", "step2/rank1", "step2/rank0"):
        dump = Recorder(tmp_path / place)
        dump.call("Torch.mul", normal(8, 8), normal(8, 8))
        dump.write()
        if place != "step2/rank0":
            dump.spoil("Torch.mul.0.forward.output.0", one_wrong)
    tracked = []
    with ThreadPoolExecutor(2) as pool:
        report = cubesim.triage(tmp_path, executor=pool, track=lambda items, *what: tracked.append(what) or items)
    assert [(call.step, call.rank) for call in report.bugs] == [(2, 1), (10, 0)]
    assert report.calls == cubesim.triage(tmp_path).calls and tracked[0] == ("step2/rank0", 1)


def test_what_a_dump_leaves_out_raises_no_false_alarm(tmp_path):
    dump, layer = Recorder(tmp_path), nn.Linear(32, 32)
    with torch.autocast("cpu"):
        y = dump.module("a", layer, normal(8, 32, dtype=torch.float32), lambda x: F.linear(x, *layer.parameters()))
    with simulate(trace=False):  # strides
        y = dump.call("Functional.linear", y.view(2, 4, 32).transpose(0, 1), normal(32, 32), normal(32))
    y = dump.call("Functional.leaky_relu", (y * 1).view(8, 32), 0.1, True)  # in place, on a view
    y = dump.call("Tensor.__iadd__", y * 1, 0.1)
    y = dump.call("Functional.gelu", y)  # with erf, as the 910B has it in compatible mode
    backward(dump.call("Torch.softmax", y, -1, torch.float32))  # msprobe drops a positional dtype
    assert not failures(dump)


def test_a_backward_record_may_be_of_the_whole_call(tmp_path):
    dump, (x, w, dy) = Recorder(tmp_path), (normal(2, 8, 16), normal(16, 16), normal(2, 8, 16))
    with torch.no_grad():
        dump.call("Torch.matmul", x, w)
    dump.add("Torch.matmul.0.backward", input=[dy], output=torch.autograd.grad(x @ w, (x, w), dy))
    assert not failures(dump)
    dump.spoil("Torch.matmul.0.backward.output.1", lambda x: x.T.contiguous())
    assert verdicts(dump)["Torch.matmul.0.backward"] == "bug"


def test_modules_alone_are_replayed_by_their_class(tmp_path):
    dump, shared = Recorder(tmp_path / "step0", level="L0"), nn.Linear(8, 8)
    y = normal(2, 3, 16, 16, dtype=torch.float32)
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.LayerNorm(8, 1e-6), shared, shared, nn.LayerNorm(8, 0.5), nn.Softplus()
    for name, layer in zip("abccde", layers, strict=True):
        y = dump.module(name, layer, y)
    backward(y)
    dump.spoil("Module.b.LayerNorm.forward.0.output.0", one_wrong)
    found = {name.removeprefix("Module."): verdict for name, verdict in verdicts(dump).items()}
    assert {verdict for name, verdict in found.items() if name[0] in "ac"} <= {"exact", "rounding"}
    assert found["b.LayerNorm.forward.0"] == "bug"
    assert found["d.LayerNorm.forward.0"] == found["e.Softplus.forward.0"] == "unjudged"


def test_a_parameters_gradient_may_be_tied_or_accumulated(tmp_path):
    embedding, head = nn.Embedding(16, 8), nn.Linear(8, 16, bias=False)
    head.weight, found = embedding.weight, []
    for step in range(2):
        dump = Recorder(tmp_path / f"step{step}", level="L0")
        backward(dump.module("head", head, dump.module("embedding", embedding, torch.tensor([1, 2, 3]))))
        found.append(verdicts(dump)["Module.head.Linear.parameters_grad.0"])
    assert found[0] in ("exact", "rounding") and found[1] == "unjudged"


def test_moves_are_exact_but_ties_are_free(tmp_path):
    dump, x = Recorder(tmp_path), torch.tensor([[1.0, 3, 3, 0]])
    dump.call("Torch.cat", [x, x], dim=1)
    dump.call("Tensor.to", x / 7, torch.float16)
    for _ in range(2):
        dump.call("Tensor.argmax", x, -1)
    dump.spoil("Torch.cat.0.forward.output.0", lambda x: x.index_fill(1, torch.tensor(0), 1 + 2**-23))
    dump.spoil("Tensor.to.0.forward.output.0", lambda x: (x.view(torch.int16) + 1).view(torch.float16))
    dump.spoil("Tensor.argmax.0.forward.output.0", lambda x: 3 - x)
    dump.spoil("Tensor.argmax.1.forward.output.0", torch.zeros_like)
    assert list(verdicts(dump).values()) == ["bug", "bug", "rounding", "bug"]


def test_npu_operators(tmp_path):
    from cubesim.torch.npu.operators import NPU_OPERATORS

    dump = Recorder(tmp_path)

    def call(name, *args, **kwargs):
        return dump.call(f"NPU.{name}", *args, function=NPU_OPERATORS[name], **kwargs)

    with simulate(trace=False):
        h = call("npu_rms_norm", normal(1, 16, 2, 16), normal(16), epsilon=1e-5)[0]
        backward(call("npu_fusion_attention", h, h, h, 2, "BSND", scale=0.25)[0])
    assert set(verdicts(dump).values()) == {"exact"}
    dump.spoil("NPU.npu_fusion_attention.0.forward.output.0", one_wrong)
    dump.spoil("NPU.npu_rms_norm.0.backward.output.1", one_wrong)
    found = verdicts(dump)
    assert found["NPU.npu_fusion_attention.0.forward"] == found["NPU.npu_rms_norm.0.backward"] == "bug"


def test_what_cannot_be_replayed_is_unjudged_and_never_called(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dump, x = Recorder(tmp_path), torch.randn(2, 4, 4)
    dump.call("Functional.dropout", x, 0.5, False)
    dump.call("Functional.dropout", x, 0.5, True)
    dump.call("Functional.scaled_dot_product_attention", x, x, x, None, 0.5)
    for name in ("Torch.save", "Distributed.all_reduce"):
        dump.add(f"{name}.0.forward", input_args=[x, "written"], output=[x])
    dump.add("Tensor.repeat.0.forward", input_args=[x, 10**5, 10**5, 1], output=[x])
    dump.add("Torch.mm.0.forward", input_args=[x, "x"], output=[x])
    state, reasons = torch.get_rng_state(), [reason for _, reason in failures(dump).values()]
    starts = "it is random", "it is random", "cubesim has no", "it communicates", "its arguments give", "torch refuses"
    assert all(reason.startswith(start) for reason, start in zip(reasons, starts, strict=True))
    assert not os.path.exists("written") and torch.equal(state, torch.get_rng_state())
    assert (main(["triage", "."]), main(["triage", ".", "--allow-unjudged"])) == (1, 0)


def test_a_crashed_run_is_judged_as_far_as_it_goes(tmp_path):
    dump, index = trained(tmp_path / "rank0"), tmp_path / "rank0" / "dump.json"
    dump.file("Tensor.pow.0.forward.input.0").unlink()
    dump.file("Torch.rsqrt.0.forward.output.0").write_bytes(b"PK\x03\x04")
    dump.spoil("Functional.silu.0.forward.output.0", one_wrong)
    del dump.data["Tensor.mean.0.forward"]["output"]
    file = dump.file("Tensor.__mul__.0.forward.output.0")
    values = torch.load(file).numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(values, bytes(len(values))))
    found = failures(dump)
    assert "checksum" in found["Tensor.__mul__.0.forward"][1]
    assert "not there" in found["Tensor.pow.0.forward"][1] and "damaged" in found["Torch.rsqrt.0.forward"][1]
    assert "lacks its output" in found["Tensor.mean.0.forward"][1] and "before it listed" in found["dump.json"][1]

    text = index.read_text()
    index.write_text(text[: text.index("Functional.linear.1.forward") + 99])
    (tmp_path / "rank0" / "construct.json").write_text("{")
    (tmp_path / "rank1").mkdir()
    (tmp_path / "rank1" / "dump.json").touch()
    report = cubesim.triage(tmp_path)
    assert report.first_bug.name == "Functional.silu.0.forward" and "construct.json" in report.notes[0]
    assert "breaks off" in report.calls[-2].reason and "cannot be read" in report.calls[-1].reason
    with pytest.raises(CubeSimError, match="not JSON"):
        cubesim.triage(tmp_path / "rank1")


def test_the_summary_of_many_dumps_is_short_and_admits_its_gaps(tmp_path):
    for rank in range(12):
        dump = Recorder(tmp_path / f"rank{rank}")
        dump.call("Torch.mul", normal(8, 8), normal(8, 8))
        dump.write()
    (tmp_path / "rank3" / "dump.json").write_text("")
    text = str(cubesim.triage(tmp_path))
    assert text.startswith("no bug in 11 judged calls, but") and "100% of 11 listed calls" in text
    dump.spoil("Torch.mul.0.forward.output.0", one_wrong)
    rows = str(cubesim.triage(tmp_path)).partition("unjudged  bug\n")[2].partition("\n\n")[0].splitlines()
    assert "rank11" in rows[0] and [row.split() for row in rows[1:]] == [["all", "12", "10", "0", "1", "1"]]


def test_an_empty_dump_does_not_pass(tmp_path):
    assert main(["triage", str(Recorder(tmp_path).write()), "--allow-unjudged"]) == 1


@pytest.mark.parametrize(("scale", "name", "value"), [(1, "Torch.softmax.1", "NaN"), (300, "Tensor.pow.0", "Inf")])
def test_statistics_show_the_first_overflow_that_is_no_mask(tmp_path, scale, name, value):
    dump, x = Recorder(tmp_path / "step3" / "rank1", task="statistics"), torch.tensor([[1, -40.0], [2, 3]]).half()

    def attend(x):
        hidden = torch.tensor([[False, True], [False, False]])
        dump.call("Torch.softmax", dump.call("Tensor.masked_fill", x, hidden, -math.inf), -1)
        dump.call("Torch.add", x, hidden.half() * torch.finfo(torch.float16).min)
        x = dump.call("Tensor.pow", x * scale, 2)
        return dump.call("Torch.softmax", dump.call("Torch.add", x, torch.full_like(x, -math.inf)), -1)

    dump.module("attention", nn.Identity(), x, attend)
    report = cubesim.triage(dump.write())
    found = report.first_overflow
    assert (found.name, found.value, found.module, found.inherited) == (f"{name}.forward", value, "attention", False)
    assert report.verdict == "unjudged" and report.first_bug is None and str(report).startswith(f"first {value}")
    assert f'"step": [3], "rank": [1], "tensor": {{"list": ["{name}."]}}' in report.to_dict()["notes"][0]


def test_an_overflow_in_an_unrecorded_cast_is_seen_in_the_next_call(tmp_path):
    dump = Recorder(tmp_path, task="statistics")
    dump.call("Tensor.pow", torch.tensor([-1e6, 1]).half(), 2)
    report = cubesim.triage(dump.write())
    assert report.first_overflow.inherited and '"risk_level": "ALL"' in report.to_dict()["notes"][0]
