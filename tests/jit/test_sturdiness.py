"""cubesim in unfriendly processes: threads, forks, interrupts, bad caches and little memory."""

import json
import os
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import cubesim
from cubesim import CubeSimError
from cubesim.jit import threads
from cubesim.jit.target import target
from cubesim.ops.plan import OPERATORS
from tests import battery

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, signals and Linux's resource limits")

PATIENCE = 300  # seconds; only a hang takes this long
PREAMBLE = """
import os, signal, sys, threading, time
import numpy as np
import cubesim
def ones(*shape): return np.broadcast_to(np.float16(1), shape)
def works(n=200): return (cubesim.matmul(ones(n, n), ones(n, n)) == n).all()
"""


def ones(*shape):
    return np.broadcast_to(np.float16(1), shape)


def start(code, **variables):
    environment = os.environ | {"CUBESIM_NUM_THREADS": "2"} | {name: str(value) for name, value in variables.items()}
    return subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-c", PREAMBLE + code],
        cwd=Path(__file__).parents[2],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """The output of a process that must end cleanly."""
    try:
        output, errors = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, "")
    return output


def run(code, **variables):
    return finish(start(code, **variables))


def test_the_battery_calls_every_operator():
    assert {function for _, function, _, _ in battery.calls()} >= set(OPERATORS.values())
    names = [name for name, *_ in battery.calls()]
    assert len(set(names)) == len(names)


def test_every_cpu_gives_the_same_bits_as_the_first_release():
    others = ["generic", "avx2"] if "avx2" in target().features else ["generic"]
    code = "import runpy; runpy.run_module('tests.battery', run_name='__main__')"
    processes = [start(code, CUBESIM_CPU=cpu) for cpu in others]
    expected = battery.digests()
    assert {name: expected[name] for name in battery.RELEASED} == battery.RELEASED
    for process in processes:
        assert json.loads(finish(process)) == expected


def _calls_of_three_sizes():
    """One each for a single thread, the spin pool and the pool."""
    shapes = [(9, 20, 9), (150, 150, 150), (600, 1600, 600)]
    calls = [partial(cubesim.matmul, battery.data("fp16", m, k), battery.data("fp16", k, n)) for m, k, n in shapes]
    x, w = battery.data("fp16", 2, 16, 30, 30), battery.data("fp16", 16, 16, 3, 3)
    return [*calls, partial(cubesim.conv2d, x, w), partial(cubesim.cast, battery.data("fp32", 200_000), "fp16")]


def test_many_threads_may_call_at_once(monkeypatch):
    calls = _calls_of_three_sizes()
    monkeypatch.setenv("CUBESIM_NUM_THREADS", "1")
    expected = [call().tobytes() for call in calls]
    monkeypatch.setenv("CUBESIM_NUM_THREADS", "3")
    order = np.random.default_rng(0).permutation([0, 1, 3, 4] * 100 + [2] * 6)
    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(lambda which: calls[which]().tobytes() == expected[which], order))


def test_a_helper_that_lingers_after_a_cast_can_multiply():
    run("""
x, a = np.ones(200_000, np.float32), ones(150, 150)
for _ in range(300):
    time.sleep(0.001)  # so that the cast starts the helper
    cubesim.cast(x, "fp16")
    product = cubesim.matmul(a, a)
assert (product == 150).all()
""")


def test_it_takes_turns_with_torch(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("CUBESIM_NUM_THREADS", "2")
    a = torch.from_numpy(battery.data("fp32", 150, 150))
    ours, theirs = cubesim.matmul(a, a), a / 3
    with ThreadPoolExecutor(1) as beside:
        for _ in range(10):
            product = beside.submit(torch.matmul, a, a)
            assert torch.equal(cubesim.matmul(a, a), ours)
            assert torch.equal(a / 3, theirs)  # this thread still rounds to nearest
            torch.testing.assert_close(product.result(), ours, rtol=0, atol=1e-3)


def test_every_piece_is_done_when_the_system_has_no_thread_to_give(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    a, done = battery.data("fp16", 150, 150), []
    expected = cubesim.matmul(a, a)
    monkeypatch.setenv("CUBESIM_NUM_THREADS", "2")
    monkeypatch.setattr(threads._thread, "start_new_thread", refuse)
    threads.pool.cache_clear()
    threads.for_each(3, done.append)
    assert done == [0, 1, 2]
    assert cubesim.matmul(a, a).tobytes() == expected.tobytes()


def test_a_failing_piece_stops_the_rest(monkeypatch):
    def piece(index):
        started.append(index)
        if threading.current_thread() is not caller:
            raise MemoryError
        while not threads.abandoned() and time.monotonic() < deadline:
            time.sleep(0.001)

    caller, started, deadline = threading.current_thread(), [], time.monotonic() + PATIENCE
    monkeypatch.setenv("CUBESIM_NUM_THREADS", "2")
    with pytest.raises(MemoryError):
        threads.for_each(100, piece)
    assert len(started) <= 2


def test_a_child_may_be_forked_while_other_threads_compute_and_compile():
    run(f"""
import warnings
from cubesim.jit import compiler
warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about forking with threads

def fork():
    if not (child := os.fork()):
        signal.alarm({PATIENCE // 10})
        compiler.trace = trace
        os._exit(not (works() and works(900) and cubesim.cast(3, "bf16") == 3))
    assert os.waitpid(child, 0)[1] == 0

def trace_and_wait(*arguments):
    tracing.release()
    forked.acquire()
    return trace(*arguments)

trace, tracing, forked = compiler.trace, threading.Semaphore(0), threading.Semaphore(0)
compiler.trace = trace_and_wait
(other := threading.Thread(target=cubesim.cast, args=(1.0, "fp16"), daemon=True)).start()
while other.is_alive():
    if tracing.acquire(timeout=0.01):
        fork()
        forked.release()
compiler.trace = trace

assert works() and works(900)
(other := threading.Thread(target=lambda: [works() for _ in range(100)])).start()
for _ in range(3):
    fork()
""")


def test_python_may_exit_while_daemon_threads_compute():
    run("""
def compute(n):
    while works(n):
        running.release()
running = threading.Semaphore(0)
for n in (700, 900):
    threading.Thread(target=compute, args=(n,), daemon=True).start()
for _ in range(4):
    running.acquire()
time.sleep(0.002)
""")


def test_it_works_in_an_exit_handler():
    assert run("import atexit; atexit.register(lambda: print(works(), works(900)))") == "True True\n"


@pytest.mark.parametrize("thread_count", [1, 2])
def test_ctrl_c_stops_calls_that_would_take_minutes(thread_count):
    """The wait is counted in CPU time, which other load does not stretch."""
    code = """
wide = cubesim.cast(2.0 ** np.random.default_rng(0).integers(-60, 60, 20_000), "bf16")
wide, aligned = np.broadcast_to(wide, (8000, 20_000)), cubesim.get_chip(accumulation=cubesim.Aligned(16))
calls = [
    (cubesim.matmul, ones(2000, 4_000_000), ones(4_000_000, 2000), {}),
    (cubesim.matmul, ones(1, 4 * 10**9), ones(4 * 10**9, 1), {}),
    (cubesim.conv1d, ones(1, 1, 8_000_000), ones(8, 1, 4_000_000), {}),
    (cubesim.mmad, wide, wide.T, {"chip": aligned}),  # every sum takes the exact path
    (cubesim.matmul, ones(9000, 500_000), ones(500_000, 9000), {"chip": cubesim.get_chip(accumulation="exact")}),
]
def timed(*arguments):
    global began  # compiling is done by now
    began = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, 0.05)
    for_each(*arguments)
for_each, cubesim.engine.product.for_each = cubesim.engine.product.for_each, timed
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGPROF, lambda *_: os.kill(os.getpid(), signal.SIGINT))
for operator, a, b, options in calls:
    try:
        operator(a, b, **options)
    except KeyboardInterrupt:
        print(time.process_time() - began)
assert works()
"""
    waits = [float(line) for line in run(code, CUBESIM_NUM_THREADS=thread_count).split()]
    assert len(waits) == 5
    assert max(waits) < 3 * thread_count


def test_a_second_ctrl_c_frees_nothing_that_a_helper_still_writes():
    run("""
def interrupt(_, frame):
    if pending and os.path.dirname(frame.f_code.co_filename) == cubesim.jit.__path__[0]:
        raise pending.pop()
def call():
    cubesim.matmul(ones(3000, 300), ones(300, 3000), out_dtype="fp32")
call()
signal.signal(signal.SIGALRM, interrupt)
for attempt in range(25):
    pending = [KeyboardInterrupt] * 2
    signal.setitimer(signal.ITIMER_REAL, 0.003 + attempt / 4000, 0.0005)
    try:
        call()
    except KeyboardInterrupt:
        pass
    signal.setitimer(signal.ITIMER_REAL, 0)
pending = []
assert works()
""")


def test_python_exits_after_a_storm_of_interrupts():
    run("""
def interrupt(_, frame):
    if os.path.dirname(frame.f_code.co_filename) == cubesim.jit.__path__[0]:
        raise KeyboardInterrupt
a, count = ones(130, 130), 0
assert works(130)
signal.signal(signal.SIGALRM, interrupt)
signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
while count < 2000:
    try:
        cubesim.matmul(a, a)
        cubesim.jit.threads.for_each(2, int)
    except KeyboardInterrupt:
        count += 1
signal.setitimer(signal.ITIMER_REAL, 0)
assert works(130) and cubesim.jit.threads.thread_count() == 2
""")


def test_numbas_own_settings_change_nothing(tmp_path):
    settings = {"NUMBA_DISABLE_JIT": 1, "NUMBA_CPU_NAME": "generic", "NUMBA_BOUNDSCHECK": 1, "NUMBA_OPT": 0}
    code = "assert works(20); import numba; assert numba.config.DISABLE_JIT"
    run(code, CUBESIM_CACHE_DIR=tmp_path, **settings)
    run("assert works(20); assert 'numba' not in sys.modules", CUBESIM_CACHE_DIR=tmp_path)


def _entries(cache):
    return {path.name: path.read_bytes() for path in cache.iterdir()}


def test_processes_may_fill_one_cache_at_once_and_mend_it(tmp_path):
    cache, code = tmp_path / "new" / "cache", "assert all(cubesim.cast(3, x) == 3 for x in 'fp16 bf16 e4m3 s8'.split())"
    for process in [start(code, CUBESIM_CACHE_DIR=cache) for _ in range(2)]:
        finish(process)
    intact = _entries(cache)
    assert all(name.startswith("kernel_") for name in intact)
    run(f"cubesim.jit.cache._compile = None; {code}", CUBESIM_CACHE_DIR=cache)

    empty, cut, flipped, misplaced, folder, other, *_ = sorted(cache.iterdir())
    empty.write_bytes(b"")
    cut.write_bytes(intact[cut.name][:-100])
    flipped.write_bytes(intact[flipped.name][:100] + b"\xcc" * 200 + intact[flipped.name][300:])
    misplaced.write_bytes(intact[other.name])
    folder.unlink()
    folder.mkdir()
    run(code, CUBESIM_CACHE_DIR=cache)
    folder.rmdir()
    del intact[folder.name]
    assert _entries(cache) == intact


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    code = "assert cubesim.cast(3, 'fp16') == 3"
    (tmp_path / "file").touch()
    run(code, CUBESIM_CACHE_DIR=tmp_path / "file" / "cache")
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); "
    run(full_disk + code, CUBESIM_CACHE_DIR=tmp_path / "full", PYTHONDONTWRITEBYTECODE=1)
    assert not _entries(tmp_path / "full")


@pytest.mark.parametrize("setting", ["0", "-1", "two", "1.5", "4,2", "99999"])
def test_a_bad_thread_count_is_named(setting, monkeypatch):
    monkeypatch.setenv("CUBESIM_NUM_THREADS", setting)
    with pytest.raises(CubeSimError, match=f"CUBESIM_NUM_THREADS.*{setting}"):
        cubesim.matmul(ones(200, 200), ones(200, 200))


def test_a_bad_cpu_is_named_in_one_line():
    command = [sys.executable, "-m", "cubesim", "predict", "matmul", "4x4", "4x4"]
    ended = subprocess.run(command, env=os.environ | {"CUBESIM_CPU": "z80"}, capture_output=True, text=True)
    (line,) = ended.stderr.splitlines()
    assert ended.returncode == 2
    assert "CUBESIM_CPU" in line and "generic" in line


def test_absurd_sizes_are_refused_under_a_memory_cap():
    code = """
import resource
from cubesim import *
x, w, huge, exact = ones(1, 2, 5, 5), ones(2, 2, 3, 3), 2**31 - 1, get_chip(accumulation="exact")
assert works(20)
with open("/proc/self/statm") as usage:
    cap = int(usage.read().split()[0]) * resource.getpagesize() + (300 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for line, call in enumerate([
    lambda: matmul(ones(10**9, 2), ones(2, 10**9)),
    lambda: matmul(ones(10**5, 2), ones(2, 10**5)),
    lambda: matmul(ones(10**5, 1), ones(1, 10**5)),
    lambda: matmul(ones(10**6, 1, 2, 2), ones(10**6, 2, 2)),
    lambda: matmul(ones(1, 10**12), ones(10**12, 1)),
    lambda: matmul(ones(2000, 10**9), ones(10**9, 2000)),
    lambda: matmul(ones(2, 10**8), ones(10**8, 2), chip=exact),
    lambda: mmad(ones(10**5, 2), ones(2, 10**5), ones(10**5, 10**5)),
    lambda: conv2d(x, w, padding=10**4 * 4),
    lambda: conv2d(x, w, padding=huge),
    lambda: conv2d(x, w, padding=10**30),
    lambda: conv2d(x, w, padding=huge, stride=huge),
    lambda: conv2d(x, w, dilation=huge, padding="same"),
    lambda: conv2d(x, w, groups=10**30),
    lambda: conv2d(x[:0], w, padding=huge),
    lambda: conv2d(ones(1, 1, 10**5, 10**5), ones(1, 1, 10**5 - 1, 10**5)),
    lambda: conv_transpose2d(x, w, stride=10**4),
    lambda: conv_transpose2d(x, w, stride=huge, output_padding=huge - 1),
    lambda: conv_transpose3d(x[..., None], w[..., None], dilation=huge, chip="950"),
    lambda: conv_backward(ones(10**8, 2, 3, 3), ones(10**8, 2, 5, 5), w),
    lambda: reference.conv2d(x, w, padding=10**4),
    lambda: cast(ones(10**6, 10**6), "bf16"),
]):
    try:
        call()
        print("accepted", line)
    except CubeSimError:
        pass
assert works(20)
"""
    assert run(code) == ""


def _extra_memory(call):
    """Kernels allocate nothing, so NumPy's allocations are all there is."""
    tracemalloc.start()
    try:
        result = call()
        return tracemalloc.get_traced_memory()[1] - result.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "call",
    [
        # In each, an im2col matrix or a wider copy of the largest array would pass the limit.
        lambda: cubesim.conv2d(ones(2, 16, 340, 340), ones(4, 16, 5, 5)),
        lambda: cubesim.reference.conv3d(ones(1, 16, 60, 60, 60), ones(2, 16, 3, 3, 3)),
        lambda: cubesim.conv_transpose2d(ones(2, 16, 340, 340), ones(16, 2, 5, 5)),
        lambda: cubesim.conv_backward(ones(2, 4, 336, 336), ones(2, 16, 340, 340), ones(4, 16, 5, 5), only="dw"),
        lambda: cubesim.conv_backward(ones(8, 64, 256, 256), ones(8, 1, 256, 256), ones(64, 1, 1, 1), only="dbias"),
        lambda: cubesim.matmul(ones(4000, 32), ones(32, 4000), schedule=cubesim.schedules.Slices(16)),
        lambda: cubesim.matmul(ones(2, 10_000), ones(10_000, 10_000)),
        lambda: cubesim.matmul(ones(100, 100, 10_000), ones(2, 10_000).T),
    ],
)
def test_no_operand_is_unfolded_or_widened_whole(call, monkeypatch):
    monkeypatch.setenv("CUBESIM_NUM_THREADS", "2")
    assert _extra_memory(call) < 64 << 20
