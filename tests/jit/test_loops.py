"""numba kernels, their records and their cache."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

from cubesim.jit.compiler import kernel
from cubesim.jit.integers import ceil_div
from cubesim.jit.loops import call, numba_kernel, pointer, stack
from cubesim.jit.memory import Pointer
from cubesim.jit.records import ABSENT, pack
from cubesim.jit.spin_pool import spread
from cubesim.jit.values import F64


class Run(NamedTuple):
    start: int
    length: int


@dataclass(frozen=True)
class Scaling:
    kernel: int
    factor: float


@dataclass(frozen=True)
class Job:
    runs: tuple[Run, ...]
    scaling: Scaling
    absent: Scaling
    divisor: int


@kernel
def scale_one():
    def body(scaling: Scaling, run: Run, source, out):
        Pointer(out, F64)[0] = Pointer(source, F64)[0] * scaling.factor + run.length.to(F64)

    return body


@numba_kernel
def sum_runs(piece: int, _scratch: int, job: Job, x: int, out: int):
    run, total = job.runs[piece], stack(1, np.float64)
    total[0] = job.absent.factor + ceil_div(run.length, job.divisor)
    for i in range(run.start, run.start + run.length):
        total[0] += pointer(x, np.float32)[i]
    call(job.scaling.kernel, job.scaling, run, total, out + 8 * piece)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("brief", [False, True])
def test_records_reach_numba_and_generated_code(threads, brief):
    job = Job((Run(0, 3), Run(3, 5)), Scaling(scale_one().address, 0.5), ABSENT, 2)
    out = np.empty(2)
    spread(sum_runs, 2, threads, pack(job), np.arange(8, dtype=np.float32), out, brief=brief)
    assert out.tolist() == [(2 + 3) / 2 + 3, (3 + 25) / 2 + 5]


def test_an_edit_to_a_callee_or_a_constant_is_compiled_anew():
    def answer(callee, constant):
        scope = {"__name__": __name__, "K": constant}
        exec(f"def callee(x): return {callee}\ndef entry(x: int): return callee(x)", scope)
        return numba_kernel(scope["entry"]).run(10)

    assert [answer("x + K", 1), answer("x + K", 2), answer("x * K", 2)] == [11, 12, 20]


def test_an_argument_that_is_no_word_is_refused():
    with pytest.raises(TypeError):
        sum_runs.run(0.5)
    with pytest.raises(OverflowError):
        sum_runs.run(2**64)
