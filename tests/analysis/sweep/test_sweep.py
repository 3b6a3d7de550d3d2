import json
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import cubesim
from cubesim import Acceptance, Apply, Case, Constant, CubeSimError, Normal, Uniform, get_chip, load_sweep, sweep
from cubesim.cli import main
from cubesim.schedules import SplitK
from tests.atk import case_files as atk_files

# As release 0.1.0 wrote it. Every later release must open it, so it is never regenerated.
STORED = Path(__file__).parents[2] / "fixtures" / "sweep" / "results_v1.jsonl"


def matmuls(count, **options):
    return [
        Case(cubesim.matmul, Normal((5 + seed % 3, 40), "fp16"), Uniform((40, 7), "fp16"), seed=seed, **options)
        for seed in range(count)
    ]


def mixed():
    return [
        *matmuls(12),
        Case(cubesim.lerp, Constant(4, "bf16", np.inf), Normal(4, "bf16"), 0.3, chip="950"),
        Case(cubesim.matmul, Constant((2, 32), "fp16", 300), Constant((32, 2), "fp16", 300), name="overflows"),
        Case(cubesim.matmul, Normal((2, 3)), Normal((4, 5)), name="refused"),
    ]


def keys_in(path):
    return [json.loads(line)["key"] for line in path.read_text().splitlines()]


def test_a_result_is_the_error_of_its_own_case():
    (case,) = matmuls(1)
    (a, b), _ = case.arguments()
    exact = a.astype(np.float64) @ b.astype(np.float64)
    error = cubesim.matmul(a, b) - exact
    (result,) = sweep([case])
    assert (result.shape, result.dtype, result.passed) == ((5, 7), "float16", None)
    assert result.metrics.max_error == pytest.approx(abs(error).max(), rel=1e-9)
    assert result.metrics.relative_l2 == pytest.approx(np.linalg.norm(error) / np.linalg.norm(exact), rel=1e-9)


def test_standards_and_refusals():
    outcome = sweep(mixed()[:2] + mixed()[-2:], standard="mixed")
    assert [result.passed for result in outcome] == [True, True, False, None]
    assert outcome.passed is False and not outcome
    assert [result.name for result in outcome.worst(1) + outcome.skipped] == ["overflows", "refused"]
    assert "3 ran, 1 skipped, 1 failed mixed" in str(outcome)
    assert sweep(mixed()[-1:], standard="mixed").passed is False
    opposed = Case(cubesim.lerp, Constant(2, "fp32", -3e38), Constant(2, "fp32", 3e38), 0.0)
    assert "1 passed: hole" in str(sweep([opposed], standard="catlass"))


@pytest.mark.parametrize("standard", [None, "mixed"])
def test_a_sweep_fails_unless_every_case_ran(standard):
    ran, refused = mixed()[:3], mixed()[-1:]
    assert sweep(ran, standard=standard).passed is (standard and True)
    outcome = sweep(ran + refused, standard=standard)
    assert outcome.passed is False and "FAIL: not every case ran" in str(outcome)
    assert sweep(ran + refused, standard=standard, allow_skipped=True)
    assert not sweep(refused, standard=standard, allow_skipped=True) and not sweep([], standard=standard)


@pytest.mark.parametrize(
    "case",
    [
        Case(cubesim.matmul, Normal((32, 300)), Normal((300, 32)), cube_math_type=3),
        Case(cubesim.atomic_add, Uniform(99, "int8", -128, 127), Uniform(99, "int8", -128, 127)),
        Case(cubesim.fixpipe, Normal((8, 16), std=50), "int8", scale=1.0),
    ],
)
@pytest.mark.parametrize("standard", ["mixed", "cann_bench"])
def test_a_sweep_judges_as_predict_does(case, standard):
    args, kwargs = case.arguments()
    assert sweep([case], standard=standard).passed == cubesim.predict(case.op, *args, **kwargs).judge(standard).passed


def test_dual_standards_judge_against_the_named_baseline():
    """An adder that truncates is as good as Ampere's, which does too, but far worse than a CPU's."""
    operands = Uniform((16, 512), "fp16", 0, 1), Uniform((512, 16), "fp16", 0, 1)
    chips = "910b", get_chip(accumulation="ampere")
    cases = [Case(cubesim.matmul, *operands, out_dtype="fp32", chip=chip) for chip in chips]
    for baseline in ("ampere", "fma"):
        outcome = sweep(cases, standard="catlass_metrics", baseline=baseline)
        assert [result.passed for result in outcome] == [True, baseline == "ampere"]
    assert sweep(cases, standard="dual") == sweep(cases, standard="dual", baseline="hopper")


def test_drawn_values():
    uniform = Uniform(300_000, "fp32", 2, 3).draw(1)
    assert 2 <= uniform.min() < 2.001 and 2.999 < uniform.max() <= 3
    assert len(set(uniform[:: 1 << 17])) == 3
    assert set(Uniform(200, "int8", -2, 2).draw(0)) == {-2, -1, 0, 1, 2}
    assert set(Uniform(200, "int8", -1.5, 1.5).draw(0)) == {-1, 0, 1}
    assert Uniform(2000, "uint8").draw(0).mean() == pytest.approx(0.5, abs=0.05)
    normal = Normal(20_000, "fp32", (50, 60), 2).draw(0)
    assert 50 < normal.mean() < 60 and normal.std() == pytest.approx(2, rel=0.05)
    (a, b), _ = Case(cubesim.matmul, Normal((4, 4)), Normal((4, 4))).arguments()
    assert not np.array_equal(a, b)
    for level, mix in ((0, [0, 5, 5, 0]), (1, [1, 3, 4, 2])):
        peaks = [abs(Acceptance(4000, level=level).draw(seed)).max() for seed in range(3, 13)]
        assert np.histogram(peaks, [0, 0.0011, 5.001, 300, np.inf])[0].tolist() == mix


def test_keys_tell_cases_apart_and_are_the_same_in_any_process():
    variants = [
        *matmuls(2),
        *matmuls(1, cube_math_type=2),
        *matmuls(1, chip="950"),
        *matmuls(1, chip=get_chip("950", accumulation="aligned")),
        *matmuls(1, schedule=SplitK(2)),
        *matmuls(1, schedule=SplitK(3)),
        *matmuls(1, out_dtype=np.float32),
    ]
    keys = [case.key for case in variants]
    assert len(set(keys)) == len(keys)
    code = "from tests.analysis.sweep.test_sweep import matmuls; print(matmuls(1, chip='Ascend950PR')[0].key)"
    root = Path(__file__).parents[3]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip() == keys[3]


def test_cases_travel_as_seeds():
    assert len(pickle.dumps(Case(cubesim.matmul, Normal((4096, 4096)), Normal((4096, 4096))))) < 1000


def test_derived_arguments_and_several_outputs():
    a = Apply(cubesim.mx_quantize, Normal((4, 64), "bf16"), "e5m2")
    b = Apply(cubesim.mx_quantize, Normal((64, 4), "bf16"), "e5m2", axis=0)
    x, w, dy = Normal((1, 2, 5, 5), "fp16"), Normal((3, 2, 3, 3), "fp16"), Normal((1, 3, 3, 3), "fp16")
    outcome = sweep([Case(cubesim.mx_matmul, a, b), Case(cubesim.conv_backward, dy, x, w)])
    assert all(result.metrics.relative_l2 < 1e-3 for result in outcome)
    quantizers = sweep([Case(op, Normal((4, 64), "bf16"), "e4m3") for op in (cubesim.mx_quantize, cubesim.cast)])
    assert all(0.01 < result.metrics.relative_l2 < 0.1 for result in quantizers)


def test_an_interrupted_sweep_resumes_with_nothing_lost_or_repeated(tmp_path):
    path, seen = tmp_path / "results.jsonl", []

    def interrupt(result):
        seen.append(result.key)
        assert keys_in(path) == seen
        if len(seen) == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(mixed(), path=path, on_result=interrupt)
    resumed = sweep(mixed() + mixed()[-1:], path=path)
    assert (resumed.resumed, resumed.results[:-1]) == (5, sweep(mixed()).results)
    assert keys_in(path) == [result.key for result in resumed][:-1]
    again = sweep(mixed(), path=path)
    assert (again.resumed, again.results) == (15, resumed.results[:-1])
    assert "Infinity" not in path.read_text()
    assert sweep(mixed(), path=path, standard="mixed").resumed == 0


def test_a_file_cut_at_any_byte_resumes(tmp_path):
    path = tmp_path / "results.jsonl"
    sweep(matmuls(2), path=path)
    whole = path.read_bytes()
    first = whole.index(b"\n")
    for length in (0, 1, 30, first, first + 1, first + 5, len(whole) - 1):
        path.write_bytes(whole[:length])
        complete = (length >= first) + (length == len(whole) - 1)
        assert len(load_sweep(path)) == complete and path.read_bytes() == whole[:length]
        assert sweep(matmuls(2), path=path).resumed == complete
        assert path.read_bytes() == whole


@pytest.mark.parametrize("end", [b"\r", b"\r\n", b"", b" ", b"\0"])
def test_other_line_ends_lose_no_result(tmp_path, end):
    path = tmp_path / "results.jsonl"
    sweep(matmuls(3), path=path)
    whole = path.read_bytes().replace(b"\n", end)
    path.write_bytes(whole + b'{"cubesim_sweep": 1, "ke')
    if end.startswith(b"\r"):
        assert sweep(matmuls(4), path=path).resumed == 3 and len(load_sweep(path)) == 4
    else:
        with pytest.raises(CubeSimError, match="not a sweep result"):
            sweep(matmuls(4), path=path)
    assert path.read_bytes().startswith(whole)


def test_a_stored_file_opens_whole():
    outcome, lines = load_sweep(STORED), STORED.read_text().splitlines()
    assert [(result.name, result.passed) for result in outcome.worst(1)] == [("overflows", False)]
    assert "5 cases: 4 ran, 1 skipped, 1 failed mixed or dual" in str(outcome)
    for result, record in zip(outcome, map(json.loads, lines), strict=True):
        assert record.pop("cubesim_sweep") == 1 and tuple(record.pop("shape")) == result.shape
        for name, value in (record.pop("metrics") or {}).items():
            assert getattr(result.metrics, name) == float(value)
        assert {name: getattr(result, name) for name in record} == record


def test_a_stored_file_is_continued(tmp_path):
    (path := tmp_path / "results.jsonl").write_bytes(STORED.read_bytes())
    outcome = sweep(matmuls(2), path=path, standard="mixed")
    assert path.read_bytes().startswith(STORED.read_bytes()) and outcome[0].digest == load_sweep(STORED)[0].digest
    assert load_sweep(path).results == load_sweep(STORED).results + outcome.results
    assert sweep(matmuls(2), path=path, standard="mixed").resumed == 2


def test_another_releases_results_are_kept_but_never_resumed(tmp_path):
    path, fresh = tmp_path / "results.jsonl", sweep(matmuls(3))
    sweep(matmuls(2), path=path)
    records = [json.loads(line) | {"release": "cubesim 9.0", "later": 1} for line in path.read_text().splitlines()]
    for record in records:
        record["metrics"]["renamed"] = record["metrics"].pop("rmse")
    path.write_bytes(before := "".join(f"{json.dumps(record)}\r\n\r\n" for record in records).encode("utf-8-sig"))
    outcome = sweep(matmuls(3), path=path)
    assert (outcome, outcome.resumed, outcome.outdated) == (fresh, 0, 2) and "2 cases ran again" in str(outcome)
    assert path.read_bytes().startswith(before) and sweep(matmuls(3), path=path).resumed == 3
    both = load_sweep(path)
    assert both.results[2:] == fresh.results and "2 by cubesim 9.0" in str(both)
    assert both[0].metrics.max_error == fresh[0].metrics.max_error and np.isnan(both[0].metrics.rmse)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"my notes", "line 1: not a sweep result"),
        (b'[{"id": 0}]\n', "line 1: not a sweep result"),
        (b'{"cubesim_sweep": 1, "key": 7}', "'key' must be text"),
        (b'{"cubesim_sweep": 2}', "format 2 needs a later cubesim"),
        (b'\n{"cubesim_sweep": 1, "key": \n', "line 2: not a sweep result"),
    ],
)
def test_other_files_are_refused_and_left_alone(tmp_path, content, message):
    (path := tmp_path / "file").write_bytes(content)
    for call in (lambda: sweep(matmuls(1), path=path), lambda: load_sweep(path)):
        with pytest.raises(CubeSimError, match=message):
            call()
    assert path.read_bytes() == content


@pytest.mark.skipif(sys.platform == "win32", reason="the file is not locked on Windows")
def test_two_sweeps_cannot_share_a_file(tmp_path):
    path = tmp_path / "results.jsonl"

    def second_sweep(result):
        code = "import cubesim, sys; cubesim.sweep([], path=sys.argv[1])"
        assert b"in use" in subprocess.run([sys.executable, "-c", code, path], capture_output=True).stderr

    assert len(sweep(matmuls(1), path=path, on_result=second_sweep)) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Case(np.matmul), "must be an operator"),
        (lambda: Case(cubesim.matmul, np.ones((2, 2)), Normal((2, 2))), "cannot hold a ndarray"),
        (lambda: matmuls(1, cube_mathtype=3), "cube_mathtype"),
        (lambda: Uniform(3, low=2, high=1), "lower one first"),
        (lambda: Normal(3, std=-1), "negative"),
        (lambda: Normal((2, -1)), "shape"),
        (lambda: sweep([3]), "item 0"),
        (lambda: sweep(matmuls(1), executor=2), "Executor"),
        (lambda: sweep(matmuls(1), standard="strict"), "strict"),
        (lambda: sweep(matmuls(1), standard="all"), "one standard"),
        (lambda: sweep(matmuls(1), standard="dual", baseline="abacus"), "hopper"),
        (lambda: sweep(matmuls(1), baseline="fma"), "standard"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(CubeSimError, match=message):
        call()


def test_threads_give_the_serial_results():
    with ThreadPoolExecutor(2) as executor:
        assert sweep(matmuls(600) + mixed(), executor=executor) == sweep(matmuls(600) + mixed())


def weight_or_failure(seed):
    if seed == 300:
        raise RuntimeError("a faulty case")
    return 0.5


def test_a_case_that_raises_costs_no_other_its_result(tmp_path):
    path = tmp_path / "results.jsonl"
    cases = [Case(cubesim.lerp, Normal(2), Normal(2), Apply(weight_or_failure, seed), seed=seed) for seed in range(900)]
    with ThreadPoolExecutor(2) as executor, pytest.raises(CubeSimError, match=r"1 of 900.*seed 300.*a faulty case"):
        sweep(cases, executor=executor, path=path)
    assert len(keys_in(path)) == len(set(keys_in(path))) == 899


def test_an_executor_that_goes_silent_is_an_error_not_a_hang(monkeypatch):
    class Vanishing(Executor):
        """As a Dask client whose scheduler has died."""

        taken = 0

        def submit(self, function, *args):
            if (taken := self.taken + 1) > 3:
                raise RuntimeError("the scheduler is gone")
            self.taken, future = taken, Future()
            if taken == 1:
                future.set_result(function(*args))
            return future

    monkeypatch.setattr("cubesim.analysis.sweep.executors._PATIENCE_SECONDS", 0.01)
    with pytest.raises(CubeSimError, match=r"2 of 3 cases did not finish.*the scheduler is gone"):
        sweep(matmuls(3), executor=Vanishing())


def weight_after_one_death(marker):
    """The first process to get here ends itself, as if it had run out of memory."""
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return 0.5
    return os.kill(os.getpid(), signal.SIGKILL)


def compositions():
    """Functions that no worker can import."""

    def biased(bias):
        return lambda a, b: cubesim.vector.add(cubesim.matmul(a, b), bias)

    return [Case(biased(bias), Normal((4, 8), "fp16"), Normal((8, 4), "fp16")) for bias in (1.0, 100.0)]


def with_a_deadly_case(tmp_path):
    deadly = Case(cubesim.lerp, Normal(2), Normal(2), Apply(weight_after_one_death, str(tmp_path / "died")))
    return [*mixed()[:6], *compositions(), deadly, *mixed()[8:]]


def test_a_broken_process_pool_keeps_what_had_finished(tmp_path):
    path, cases = tmp_path / "results.jsonl", with_a_deadly_case(tmp_path)
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with pool, pytest.raises(CubeSimError, match=r"8 of 16 cases did not finish.*BrokenProcessPool"):
        sweep(cases, executor=pool, path=path)
    resumed = sweep(cases, path=path)
    assert (resumed.resumed, resumed) == (8, sweep(cases))


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "silence_logs": 50, "memory_limit": 0}
    # Dask serves its health routes even without a dashboard, so that listener is put on loopback too.
    options |= {"dashboard_address": None, "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client
        client.wait_for_workers(2, timeout=120)  # closing a worker that is still restarting can time out


def test_the_cluster_listens_on_loopback_only(client):
    this = pytest.importorskip("psutil").Process()
    sockets = [each for process in (this, *this.children()) for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_dask_gives_the_serial_results_though_a_worker_dies(client, tmp_path):
    path, cases = tmp_path / "results.jsonl", with_a_deadly_case(tmp_path)
    before = set(client.nthreads())
    outcome = sweep(cases, executor=client.get_executor(), path=path)
    assert (tmp_path / "died").exists() and before - set(client.nthreads())
    assert outcome == sweep(cases)
    assert sorted(keys_in(path)) == sorted(result.key for result in outcome)
    with pytest.raises(CubeSimError, match="get_executor"):
        sweep(cases, executor=client)


def test_a_module_that_the_workers_lack_is_an_error_not_a_hang(client, monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", module := ModuleType("only_here"))
    exec("def weight(): return 0.5", vars(module))
    with pytest.raises(CubeSimError, match="No module named 'only_here'"):
        sweep([Case(cubesim.lerp, Normal(2), Normal(2), Apply(module.weight))], executor=client.get_executor())


def test_the_command_runs_on_a_scheduler(client, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("cubesim.cli.atk._CONNECT_SECONDS", 120)
    command = ["atk", str(atk_files.write(tmp_path, atk_files.one_of_each())), "--json"]
    assert main(command) == 0
    serial = json.loads(capsys.readouterr().out)
    tasks_before = client.cluster.scheduler.n_tasks
    assert main([*command, "--scheduler", client.scheduler.address]) == 0
    assert json.loads(capsys.readouterr().out) == serial
    assert client.cluster.scheduler.n_tasks - tasks_before >= serial["cases"]  # a slow sweep adds pings


def test_a_scheduler_that_does_not_answer(tmp_path, capsys, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("cubesim.cli.atk._CONNECT_SECONDS", 0.2)
    path = atk_files.write(tmp_path, [atk_files.product(0)])
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert main(["atk", str(path), "--scheduler", f"tcp://127.0.0.1:{silent.getsockname()[1]}"]) == 2
    assert "no Dask scheduler answers" in capsys.readouterr().err
