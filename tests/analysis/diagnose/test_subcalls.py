"""A large call is judged as several smaller ones. Here small calls are, in a room of their own size."""

import numpy as np
import pytest

import cubesim
from cubesim import cast, diagnose, vector
from cubesim.analysis.diagnose import subcalls
from cubesim.formats.convert import widen
from cubesim.report.metrics import measure
from tests.analysis.diagnose.test_verdict import normal


@pytest.fixture(autouse=True)
def small_room(monkeypatch):
    monkeypatch.setattr(subcalls, "_SMALL_CALL_BYTES", 0)


@cubesim.operator
def linear_gelu(x, w):
    return vector.gelu(cubesim.linear(x, w))


def arrays(*shapes):
    return [normal("fp16", *shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("op", "shapes", "options"),
    [
        (cubesim.matmul, [(64, 64), (64, 64), (64,)], {}),
        (cubesim.matmul, [(4, 4, 16, 16), (4, 16, 16)], {}),
        (cubesim.conv2d, [(1, 8, 8, 8), (8, 8, 3, 3), (8,)], {"padding": 1}),
        (cubesim.conv2d, [(2, 8, 8, 8), (8, 4, 3, 3)], {"padding": 1, "groups": 2}),
        (cubesim.attention, [(1, 4, 32, 32), (1, 2, 32, 32), (1, 2, 32, 32)], {"causal": True}),
        (vector.softmax, [(64, 64)], {"axis": 0}),
        (vector.cumsum, [(64, 64)], {"axis": 0}),
        (vector.rms_norm, [(64, 64), (64,)], {}),
        (linear_gelu, [(64, 64), (64, 64)], {}),
    ],
)
def test_subcalls_cover_the_output_and_have_its_reference(op, shapes, options):
    args = arrays(*shapes)
    exact, covered = op.reference(*args, **options), 0
    diagnosis = diagnose(cast(exact, "fp16"), op, *args, **options)
    assert diagnosis.passed
    assert len(diagnosis.subcalls.all) > 1
    for each in diagnosis.subcalls:
        np.testing.assert_allclose(each.invocation.reference(), exact[each.chunk], rtol=1e-11, atol=1e-13)
        covered += exact[each.chunk].size
    assert covered == exact.size
    assert diagnosis.errors.simulation.to_dict() == pytest.approx(measure(diagnosis.expected, exact).to_dict())


def test_a_function_whose_rows_and_columns_all_meet_is_judged_whole():
    def both_ways(x):
        return vector.softmax(vector.softmax(x, 0), 1)

    def fixed_shape(x):
        return vector.exp(x.reshape(32, 128)).reshape(64, 64)

    for function in (both_ways, fixed_shape):
        (x,) = arrays((64, 64))
        assert len(diagnose(function(x), function, x).subcalls.all) == 1


def test_a_fault_across_subcalls_is_one_fault_with_its_cause():
    a, b = arrays((256, 48), (48, 128))
    device = cubesim.matmul(a, b)
    device[48:160, 64:] = cubesim.matmul(a[48:160, :32], b[:32, 64:])
    diagnosis = diagnose(device, cubesim.matmul, a, b)
    assert len(diagnosis.subcalls.all) >= 16
    assert [(each.cause, each.region) for each in diagnosis.faults] == [("dropped_k_range", np.s_[48:160, 64:128])]


def test_a_step_s_mistake_is_found_by_subcalls():
    x, w = arrays((128, 32), (128, 32))
    diagnosis = diagnose(vector.gelu(cast(cubesim.linear(x, w, out_dtype="bf16"), "fp16")), linear_gelu, x, w)
    assert len(diagnosis.subcalls.all) > 1
    assert diagnosis.cause == "output_precision"


def test_one_wrong_subcall_condemns_the_output():
    x, gamma = arrays((128, 64), (64,))
    device = cast(vector.rms_norm.reference(x, gamma), "fp16")
    device[127] = cast(1.01 * widen(device[127]), "fp16")
    diagnosis = diagnose(device, vector.rms_norm, x, gamma)
    assert (diagnosis.verdict, diagnosis.region[0]) == ("bug", slice(127, 128))


def test_lists_of_weights_and_mx_arrays_are_cut():
    a, *experts = arrays((32, 64), (64, 256), (64, 256))
    quantised = cubesim.mx_quantize(a, "mxfp8"), cubesim.mx_quantize(experts[0], "mxfp8", axis=0)
    for op, args in ((cubesim.grouped_matmul, (a, experts, [10, 32])), (cubesim.mx_matmul, quantised)):
        assert len(diagnose(op(*args), op, *args).subcalls.all) > 1


def test_a_changed_argument_is_cut_as_the_given_one():
    q, k, v = arrays((1, 4, 64, 32), (1, 2, 64, 32), (1, 2, 64, 32))
    device = cubesim.attention(q, k, v[:, ::-1])
    calls = diagnose(cubesim.attention(q, k, v), cubesim.attention, q, k, v).subcalls
    assert calls.can_take({"v": v[:, ::-1]})
    assert not calls.can_take({"causal": True})
    for each in calls:
        np.testing.assert_array_equal(each.changed({"v": v[:, ::-1]}).run(), device[each.chunk])


def test_no_errors_are_shown_after_an_operand_has_changed():
    a, b = arrays((128, 32), (32, 128))
    diagnosis = diagnose(cubesim.matmul(a, b), cubesim.matmul, a, b)
    assert len(diagnosis.subcalls.all) > 1
    a[100, 3] += 1
    assert diagnosis.errors is None


def test_no_cut_parts_neighbours_that_faintly_meet():
    image, q, v = (
        normal("bf16", 1, 1, *shape, seed=seed) for seed, shape in enumerate([(512, 64), *[(2048, 128)] * 2])
    )
    blur = cast(np.outer(*[[0.003, 1, 0.003]] * 2)[None, None], "bf16")
    calls = [(cubesim.conv2d, (image, blur), {"padding": 1}), (cubesim.attention, (q, q, v), {"window": (4, 0)})]
    for op, args, options in calls:
        exact = op.reference(*args, **options)
        for each in diagnose(op(*args, **options), op, *args, **options).subcalls:
            np.testing.assert_allclose(each.invocation.reference(), exact[each.chunk], rtol=1e-11, atol=1e-13)
