"""Kernels check no bounds, so here every array and every part of the scratch memory lies against a guard page.

A stray access ends the process with SIGSEGV, and pytest's fault handler names the test.
"""

import ctypes
import dataclasses
import mmap
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cubesim
from cubesim import MXArray
from cubesim.engine import product
from cubesim.engine.job import Scratch
from cubesim.engine.layout import lay_out
from cubesim.jit.records import pack
from cubesim.testing import strategies
from tests import battery

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs mprotect")


def guarded_bytes(size, at_end):
    """Bytes that start right after a forbidden page or end right before one, and hold NaNs of every format."""
    inside = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    for guard in (0, mmap.PAGESIZE + inside):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + guard), mmap.PAGESIZE, 0)
    return memory[mmap.PAGESIZE + (inside - size) * at_end :][:size]


def guarded(x, at_end, order=None, flipped=False):
    """A copy with its axes laid out in `order`, slowest first, and the last one `flipped`."""
    if isinstance(x, MXArray):
        return MXArray(guarded(x.elements, at_end, order, flipped), guarded(x.scales, at_end), x.axis, x.block_size)
    if not isinstance(x, np.ndarray) or not x.ndim:
        return x
    order = [axis for axis in order or range(x.ndim) if axis < x.ndim]
    copy = guarded_bytes(x.nbytes, at_end).view(x.dtype).reshape([x.shape[axis] for axis in order])
    copy = copy.transpose(np.argsort(order))[..., :: -1 if flipped else 1]
    copy[...] = x
    return copy


@contextmanager
def guarded_allocations(at_end):
    """Guard what `np.empty` returns, and take the scratch memory apart."""
    run, kept = product.Product.run, []

    def empty(shape, dtype=float):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return np.ndarray(shape, dtype, guarded_bytes(size, at_end))

    def scattered(self, threads):
        job, total = lay_out(self._problem, threads)
        parts = [guarded_bytes(size, at_end) for size in np.diff([*dataclasses.astuple(job.scratch), total]).tolist()]
        kept.append(parts)
        job = dataclasses.replace(job, scratch=Scratch(*[part.ctypes.data for part in parts]))
        return product._Prepared(pack(job), job.grid, total)

    def run_scattered(self, *arrays):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self, "_prepared", lambda threads: scattered(self, threads))
            return run(self, *arrays)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUBESIM_NUM_THREADS", "1")
        patch.setattr(np, "empty", empty)
        patch.setattr(product, "scratch", lambda *_: 0)
        patch.setattr(product.Product, "run", run_scattered)
        yield


def assert_stays_in_bounds(function, args, kwargs, **layout):
    expected = battery.digest(function(*args, **kwargs))
    for at_end in (False, True):
        operands = [guarded(x, at_end, **layout) for x in args]
        with guarded_allocations(at_end):
            assert battery.digest(function(*operands, **kwargs)) == expected


def test_the_guard_pages_catch_one_element_too_many():
    code = """
import numpy as np, cubesim, resource
from tests.jit.test_bounds import guarded
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
cubesim.cast(x := guarded(np.ones(5), True), "fp16")
print("within bounds", flush=True)
cubesim.cast(np.lib.stride_tricks.as_strided(x, (6,)), "fp16")
"""
    ended = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ended.stdout == "within bounds\n"
    assert -ended.returncode in (signal.SIGSEGV, signal.SIGBUS)


def test_every_operator_stays_in_bounds():
    for _, function, args, kwargs in battery.calls():
        assert_stays_in_bounds(function, args, kwargs)


@pytest.mark.bits
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize(("stride", "padding"), [(1, 1), (2, 0), (2, 1)])
def test_vectors_that_end_near_the_edge_of_an_image(order, stride, padding):
    for width in range(12, 36):
        x, w = battery.data("fp16", 1, 16, 3, width), battery.data("fp16", 2, 16, 3, 3)
        assert_stays_in_bounds(cubesim.conv2d, (x, w), {"stride": stride, "padding": padding}, order=order)


layouts = st.fixed_dictionaries({"order": st.none() | st.permutations(range(5)), "flipped": st.booleans()})


@pytest.mark.bits
@given(
    dtype=st.sampled_from(["fp16", "fp32", "int8"]),
    sizes=st.permutations([600, 130, 70]).flatmap(lambda most: st.tuples(*map(strategies.extents, most))),
    layout=layouts,
)
def test_products_stay_in_bounds(dtype, sizes, layout):
    m, n, k = sizes
    a, b = battery.data(dtype, m, k, kind="extreme" if dtype == "fp32" else "ties"), battery.data(dtype, k, n)
    assert_stays_in_bounds(cubesim.mmad, (a, b, battery.data("int32" if dtype == "int8" else "fp32", n)), {}, **layout)


@pytest.mark.bits
@given(strategies.conv_problems(transposed=None, dtypes="fp16", cube_math_types=(0,), max_products=500_000), layouts)
def test_convolutions_stay_in_bounds(problem, layout):
    assert_stays_in_bounds(problem.op, problem.args, problem.kwargs, **layout)
    options = problem.kwargs | {"transposed": "output_padding" in problem.kwargs}
    assert_stays_in_bounds(cubesim.conv_backward, (problem.run(), *problem.args[:2]), options, **layout)
