"""`diagnose` and `predict` need at most four times the memory of a call's operands and output."""

import gc
import tracemalloc

import numpy as np
import pytest

import cubesim
from cubesim.formats.arrays import bits_of
from cubesim.formats.catalog import BFLOAT16, Rounding
from cubesim.formats.rounding import Conversion

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32).astype(np.float16)


def traced(run):
    """Its result, the bytes that stay allocated without a garbage collection, and their peak."""
    run()  # compiling takes memory too
    gc.disable()
    tracemalloc.start()
    try:
        return run(), *tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize(("rounding", "cause"), [("even", None), ("truncate", "truncated_output")])
@pytest.mark.parametrize(
    ("op", "shapes"), [(cubesim.matmul, [(2048, 64), (64, 2048)]), (cubesim.vector.rms_norm, [(1024, 2048), (2048,)])]
)
def test_a_diagnosis_and_its_report(op, shapes, rounding, cause):
    operands = [normal(*shape) for shape in shapes]
    device = cubesim.cast(op.reference(*operands), "fp16", rounding=rounding)
    report, _, peak = traced(lambda: str(cubesim.diagnose(device, op, *operands)))
    assert report.startswith(f"bug: {cause}" if cause else "rounding")
    assert peak < 4 * sum(x.nbytes for x in (*operands, device))


def test_a_bug_keeps_only_the_simulated_output_and_a_mask():
    a, b = normal(1024, 64), normal(64, 1024)
    device = cubesim.matmul(a, b)
    device[32:48, 16:32] = 0
    diagnosis, kept, _ = traced(lambda: cubesim.diagnose(device, cubesim.matmul, a, b))
    assert diagnosis.cause == "unwritten_output"
    assert kept < 2 * device.nbytes


def test_printing_a_prediction():
    x, gamma = normal(2048, 2048), normal(2048)
    *_, peak = traced(lambda: str(cubesim.predict(cubesim.vector.rms_norm, x, gamma)))
    assert peak < 4 * 2 * x.nbytes


@pytest.mark.parametrize(
    ("op", "shapes"), [(cubesim.matmul, [(33, 70), (70, 50)]), (cubesim.conv2d, [(2, 5, 9, 9), (7, 5, 3, 3)])]
)
def test_accumulators_can_be_had_in_a_narrower_format(op, shapes):
    call = op.prepare(*(normal(*shape) for shape in shapes))
    narrow = call.accumulators_as(Conversion(BFLOAT16, Rounding.CEIL))
    np.testing.assert_array_equal(bits_of(narrow), bits_of(cubesim.cast(call.accumulators(), "bf16", rounding="ceil")))
