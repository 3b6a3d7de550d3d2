"""Correct outputs are never bugs, and wrong ones never pass."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import cubesim
from cubesim import CubeSimError, cast, diagnose, get_chip, matmul, schedules
from cubesim.formats.convert import widen
from cubesim.testing import strategies

FLOATS = ("float16", "bfloat16", "float32")
SMALL = {"max_products": 1 << 16}


def normal(dtype, *shape, seed=0):
    return cast(np.random.default_rng((seed, *shape)).standard_normal(shape), dtype)


def verdict_on(output, problem):
    return diagnose(output, problem.op, *problem.args, **problem.kwargs)


problems = st.one_of(
    strategies.matmul_problems(dtypes=("float16", "float32", "int8"), cube_math_types=(0, 3), **SMALL),
    strategies.conv_problems(transposed=None, dtypes="bfloat16", cube_math_types=0, **SMALL),
    strategies.sparse_problems(**SMALL),
    strategies.mx_problems(dtypes="e4m3", out_dtypes="bfloat16", **SMALL),
)


@given(problems)
def test_the_simulated_output_is_exact(problem):
    diagnosis = verdict_on(problem.run(), problem)
    assert (diagnosis.verdict, diagnosis.cause, diagnosis.region, diagnosis.passed) == ("exact", None, None, True)


@given(strategies.matmul_problems(dtypes=FLOATS, **SMALL), st.randoms(), st.sampled_from([None, "fma", "two_step"]))
def test_any_order_of_k_under_any_rival_adder_is_rounding(problem, random, adder):
    a, b, *bias = problem.args
    order = random.sample(range(a.shape[-1]), a.shape[-1])
    options = problem.kwargs | {"chip": get_chip(problem.kwargs["chip"], accumulation=adder)}
    diagnosis = verdict_on(matmul(a[..., order], b[..., order, :], *bias, **options), problem)
    assert diagnosis.passed or "may overflow" in diagnosis.reason, diagnosis


@given(
    strategies.conv_problems(transposed=None, dtypes=("float16", "float32"), cube_math_types=(0, 3), **SMALL)
    | strategies.mx_problems(dtypes="e5m2", out_dtypes="float32", **SMALL),
    st.sampled_from(["exact", "fma"]),
)
def test_rival_adders_in_convolutions_and_mx_are_rounding(problem, adder):
    diagnosis = verdict_on(problem.run(chip=get_chip(problem.kwargs["chip"], accumulation=adder)), problem)
    assert diagnosis.passed or "may overflow" in diagnosis.reason, diagnosis


@given(problems, st.integers(0, 1 << 20))
def test_one_corrupted_element_is_found_whatever_the_data(problem, position):
    output = problem.run().copy()
    index = tuple(map(int, np.unravel_index(position % output.size, output.shape)))
    integer = output.dtype == np.int32
    # Near saturation, the order matters to integers too.
    assume(abs(widen(output)[index]) < 2e9 if integer else not np.isnan(widen(output)[index]))
    output[index] = output[index] ^ 1 if integer else np.nan
    with patch("cubesim.analysis.diagnose.verdict.find_faults", return_value=[]):  # it compiles many kernels
        diagnosis = verdict_on(output, problem)
    assume(diagnosis.verdict != "unjudged")
    assert diagnosis.verdict == "bug"
    assert diagnosis.region == tuple(slice(i, i + 1) for i in index)
    assert diagnosis.worst[0].at == index


def test_k_order_changes_the_result_and_both_are_rounding():
    a, b = np.zeros((1, 48)), np.ones((48, 1))
    a[0, ::16] = 2**24, 1, -(2**24)
    a, b = cast(a, "bf16"), cast(b, "bf16")
    from_second_tile = schedules.Shuffled(tile=(16, 16, 16), first_task=1)
    ascending, shuffled = matmul(a, b), matmul(a, b, schedule=from_second_tile)
    assert (widen(ascending).item(), widen(shuffled).item()) == (0, 1)
    assert diagnose(shuffled, matmul, a, b).verdict == "rounding"
    assert diagnose(ascending, matmul, a, b, schedule=from_second_tile).verdict == "rounding"


@pytest.mark.parametrize("value", [0.1, 0.7, 1 / 3])
@pytest.mark.parametrize("block", [256, 1000, 4096])
def test_a_host_loop_on_constant_data_is_rounding_though_its_errors_add_up(value, block):
    a, b = np.full((20, 4096), value, np.float32), np.ones((4096, 20), np.float32)
    total = sum(np.cumsum(a[0, start : start + block])[-1] for start in range(0, 4096, block))
    assert diagnose(np.full((20, 20), total), matmul, a, b).passed


def test_a_gpu_adder_that_drifts_is_excused_only_where_no_device_has_ruled_it_out():
    a, b = abs(normal("fp16", 16, 4096)), abs(normal("fp16", 4096, 16))
    output = matmul(a, b, out_dtype="fp32", chip=get_chip(accumulation="ampere"))
    assumed, recorded = (diagnose(output, matmul, a, b, out_dtype="fp32", chip=chip) for chip in ("950", "910b"))
    assert (assumed.verdict, assumed.cause, recorded.verdict) == ("rounding", "adder", "bug")


def test_order_excuses_nothing_where_every_order_gives_the_same_sum():
    a, b = (np.random.default_rng(0).integers(-8, 9, shape).astype(np.float32) for shape in ((20, 512), (512, 24)))
    output = a @ b
    output[7, 3] = np.nextafter(output[7, 3], np.float32(np.inf))
    diagnosis = diagnose(output, matmul, a, b)
    assert (diagnosis.verdict, diagnosis.region) == ("bug", (slice(7, 8), slice(3, 4)))

    ones = np.ones((4, 2048), np.float16)  # the spacing below 2048 is half of that above
    assert diagnose(np.full((4, 4), 2047, np.float16), matmul, ones, ones.T).verdict == "bug"

    a, b = cast(a, "bf16"), cast(b, "bf16")
    diagnosis = diagnose(cast(cubesim.mmad(a, b), "bf16", rounding="away"), matmul, a, b)
    assert (diagnosis.verdict, diagnosis.cause) == ("rounding", "tie_rule")


def test_noise_that_no_order_gives_is_a_bug_even_within_the_bound_and_in_one_tile():
    a, b = normal("fp32", 256, 1024), normal("fp32", 1024, 256)
    output = matmul(a, b)
    output[32:48, 64:80] += 4e-4 * normal("fp32", 16, 16)
    diagnosis = diagnose(output, matmul, a, b)
    assert (diagnosis.verdict, diagnosis.region) == ("bug", (slice(32, 48), slice(64, 80)))


@pytest.mark.parametrize(
    ("ran", "cause"),
    [({"cube_math_type": 0}, "cube_math_type"), ({"chip": get_chip(hf32_rounding="even")}, "hf32_rule")],
)
def test_a_setting_that_is_as_close_to_float64_passes_and_is_named(ran, cause):
    a, b = normal("fp32", 48, 512), normal("fp32", 512, 48)
    diagnosis = diagnose(matmul(a, b, **{"cube_math_type": 3} | ran), matmul, a, b, cube_math_type=3)
    assert (diagnosis.verdict, diagnosis.cause) == ("rounding", cause)
    assert diagnose(matmul(a, b, cube_math_type=3, chip="950"), matmul, a, b, cube_math_type=3).verdict == "bug"


def test_any_other_bit_is_a_bug_where_there_is_no_freedom():
    x, y = normal("bf16", 8, 256), normal("bf16", 8, 256, seed=1)
    codes = cast(40 * widen(x), "int8")
    for op, args in [(cubesim.vector.mul, (x, y)), (cast, (x, "e4m3")), (cubesim.atomic_add, (codes, codes))]:
        output = op(*args)
        output.view(f"u{output.itemsize}")[3, 5] ^= 1
        diagnosis = diagnose(output, op, *args)
        assert (diagnosis.verdict, diagnosis.wrong_count) == ("bug", 1)


def test_a_quantiser_s_results_are_judged_one_by_one():
    x = normal("bf16", 8, 256)
    right = cubesim.mx_quantize(x, "e2m1")
    assert diagnose((right.elements, right.scales.view(np.uint8)), cubesim.mx_quantize, x, "e2m1").verdict == "exact"
    diagnosis = diagnose(cubesim.mx_quantize(x, "e2m1", rounding="away"), cubesim.mx_quantize, x, "e2m1")
    assert (diagnosis.verdict, diagnosis.part) == ("bug", "elements")
    with pytest.raises(CubeSimError, match="must be an MXArray"):
        diagnose(right.elements, cubesim.mx_quantize, x, "e2m1")
    codes, scales = cubesim.dynamic_quant(x)
    assert diagnose((codes, None), cubesim.dynamic_quant, x).verdict == "exact"
    assert diagnose((codes, scales * np.float32(1.001)), cubesim.dynamic_quant, x).part == "scales"


def test_a_long_integer_sum_that_cannot_saturate_on_this_data_must_be_exact():
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 2, 1 << 18), np.int8)
    assert diagnose(matmul(a, b.T) + 1, matmul, a, b.T).verdict == "bug"


def test_a_bias_inside_the_bound_of_every_element_is_a_bug():
    a, b = normal("fp32", 64, 1024), normal("fp32", 1024, 64)
    right = matmul(a, b)
    typical = 2.0**-24 * 66 * (abs(right) + 1.5 / 32 * (abs(a) @ abs(b)))
    noise = np.random.default_rng(0).choice([-0.6, 0.6], right.shape)
    assert diagnose(cast(right + noise * typical, "fp32"), matmul, a, b).verdict == "rounding"
    assert diagnose(cast(right + 0.6 * typical, "fp32"), matmul, a, b).verdict == "bug"


def test_nan_payloads_do_not_matter_but_the_sign_of_zero_does():
    a, b = np.float16([[np.nan, 1], [0, 0]]), np.float16([[1], [1]])
    assert diagnose(np.uint16([[0xFE01], [0]]).view(np.float16), matmul, a, b).verdict == "exact"
    assert diagnose(np.float16([[np.nan], [-0.0]]), matmul, a, b).verdict == "rounding"
    assert diagnose(np.float16([[1], [0]]), matmul, a, b).verdict == "bug"


def test_overflow_may_go_either_way_only_at_its_threshold():
    b = np.ones((3, 1), np.float16)
    at, below = np.float16([[65504, 16, -(2**-8)]]), np.float16([[65504, 8, 0]])
    assert matmul(at, b).item() == 65504
    assert diagnose(np.float16([[np.inf]]), matmul, at, b).verdict == "rounding"
    assert diagnose(np.float16([[-np.inf]]), matmul, at, b).verdict == "bug"
    assert diagnose(np.float16([[np.inf]]), matmul, below, b).verdict == "bug"


def test_the_order_matters_to_integers_only_where_they_saturate():
    a, b, bias = np.int8([[100] * 32 + [-100] * 32]), np.ones((64, 2), np.int8), np.int32([2**31 - 1, 0])
    backwards = matmul(a[:, ::-1], b, bias)
    assert diagnose(backwards, matmul, a, b, bias).verdict == "rounding"
    assert diagnose(backwards + np.int32([0, 1]), matmul, a, b, bias).verdict == "bug"


def test_sums_that_overflow_in_some_orders_are_not_judged_and_it_says_so():
    a, b = np.float32([[3e38, -3e38, 3e38]]), np.ones((3, 1), np.float32)
    diagnosis = diagnose(np.float32([[np.inf]]), matmul, a, b)
    assert (diagnosis.verdict, diagnosis.passed) == ("unjudged", False)
    assert "In 1 element a partial sum may overflow" in diagnosis.explanation


@pytest.mark.parametrize(
    ("a", "b"),
    [((40,), (40,)), ((40,), (40, 5)), ((5, 40), (40,)), ((5, 1), (1, 7)), ((3, 0), (0, 4)), ((0, 4), (4, 4))],
)
@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_vectors_and_empty_axes(a, b, dtype):
    a, b = normal(dtype, *a), normal(dtype, *b, seed=1)
    right = matmul(a, b)
    assert diagnose(right, matmul, a, b).verdict == "exact"
    assert diagnose(cast(widen(a) @ widen(b), dtype), matmul, a, b).passed
    assert diagnose(cast(widen(right) + 1, dtype), matmul, a, b).passed == (right.size == 0)


def test_the_output_may_be_flat_widened_or_a_tensor():
    torch = pytest.importorskip("torch")
    a, b = (torch.randn(shape, generator=torch.manual_seed(0)).bfloat16() for shape in ((20, 64), (64, 24)))
    right = matmul(a, b)
    for output in (right, right.flatten(), right.float(), right.double().numpy(), right.T.contiguous().T):
        assert diagnose(output, matmul, a, b).verdict == "exact"
    assert diagnose(right.T, matmul, a, b).cause == "transposed_output"


def test_refusals_name_the_argument():
    a, b = normal("fp16", 4, 64), normal("fp16", 64, 6)
    with pytest.raises(CubeSimError, match="device_output has shape 4x5, but matmul gives 4x6"):
        diagnose(np.zeros((4, 5), np.float16), matmul, a, b)
    with pytest.raises(CubeSimError, match=r"float32 values, but matmul gives float16.*out_dtype"):
        diagnose(matmul(a, b, out_dtype="fp32"), matmul, a, b)
    with pytest.raises(CubeSimError, match="op must be"):
        diagnose(matmul(a, b), np.matmul, a, b)
    with pytest.raises(CubeSimError, match="device_output is required"):
        diagnose(None, matmul, a, b)


def test_an_out_argument_is_not_overwritten():
    start, end, output = normal("fp16", 8, 40), normal("fp16", 8, 40, seed=1), np.zeros((8, 40), np.float16)
    assert diagnose(output, cubesim.lerp, start, end, 0.3, out=output).cause == "unwritten_output"
    assert not output.any()


def _attention():
    q, k, v = (normal("fp16", 1, 2, 40, 64, seed=seed) for seed in range(3))
    scores = np.exp(widen(q) @ widen(k).swapaxes(-1, -2) / 8)
    return cubesim.attention, (q, k, v), {}, scores / scores.sum(-1, keepdims=True) @ widen(v)


def _quant_matmul():
    a, b = (cast(widen(normal("fp32", *shape)) * 40, "int8") for shape in ((40, 96), (96, 48)))
    scale = np.linspace(1e-3, 2e-3, 48, dtype=np.float32)
    return cubesim.quant_matmul, (a, b), {"b_scale": scale}, widen(a) @ widen(b) * scale


def _addmm():
    c, a, b = normal("fp16", 40, 48), normal("fp16", 40, 96), normal("fp16", 96, 48)
    return cubesim.addmm, (c, a, b), {"alpha": 0.5, "beta": -2}, 0.5 * widen(a) @ widen(b) - 2 * widen(c)


def _grouped_matmul():
    a, b = normal("fp32", 40, 96), normal("fp32", 2, 96, 48)
    return cubesim.grouped_matmul, (a, b, [10, 40]), {}, np.vstack([a[:10] @ b[0], a[10:] @ b[1]])


def _tanh():
    x = normal("fp32", 40, 48)
    return cubesim.vector.tanh, (x,), {}, np.tanh(x)


@pytest.mark.parametrize("make", [_attention, _quant_matmul, _addmm, _grouped_matmul, _tanh])
def test_other_operators_get_a_verdict_and_a_region(make):
    op, args, kwargs, host = make()
    output = cast(host, op.plan(*args, **kwargs).format)
    assert diagnose(output, op, *args, **kwargs).passed
    output[..., 16:32, 32:48] = normal(output.dtype, 16, 16)
    diagnosis = diagnose(output, op, *args, **kwargs)
    assert (diagnosis.verdict, diagnosis.region[-2:]) == ("bug", (slice(16, 32), slice(32, 48)))


def test_the_worst_of_several_results_is_reported():
    args = normal("fp16", 2, 8, 6, 6), normal("fp16", 2, 4, 8, 8), normal("fp16", 8, 4, 3, 3)
    dx, dw, dbias = cubesim.conv_backward(*args)
    other = cubesim.conv_backward(*args, chip=get_chip(accumulation="fma"))
    assert diagnose(other, cubesim.conv_backward, *args).passed
    dw[4:] = 0
    assert diagnose((dx, None, dbias), cubesim.conv_backward, *args).verdict == "exact"
    diagnosis = diagnose((dx, dw, dbias), cubesim.conv_backward, *args)
    assert (diagnosis.part, diagnosis.cause, diagnosis.region[0]) == ("dw", "unwritten_output", slice(4, 8))
    with pytest.raises(CubeSimError, match="must be a tuple"):
        diagnose(dx, cubesim.conv_backward, *args)


@pytest.mark.parametrize(("k", "lanes", "chip"), [(4096, 8, "950"), (1000, 2, "910b")])
def test_a_host_loop_on_two_valued_data_is_rounding_though_it_drifts(k, lanes, chip):
    a, b = (np.random.default_rng(0).choice(np.float32([0.1, 0.3]), shape) for shape in ((8, k), (k, 64)))
    total = sum(np.cumsum(a[:, lane::lanes, None] * b[lane::lanes], 1)[:, -1] for lane in range(lanes))
    assert diagnose(total, matmul, a, b, chip=chip).verdict == "rounding"


def test_a_transposed_convolution_that_adds_its_bias_apart():
    args = normal("bf16", 1, 4, 2, 2, 2), normal("bf16", 4, 3, 1, 1, 1), normal("bf16", 3)
    assert diagnose(cubesim.conv_transpose3d(*args[:2]), cubesim.conv_transpose3d, *args).cause == "missing_bias"


def test_a_small_output_is_not_taken_for_uniform_data():
    a, b = normal("fp32", 1, 4096), normal("fp32", 4096, 7)
    assert diagnose(matmul(a, b) + np.float32(0.2), matmul, a, b).verdict == "bug"


def test_other_routes_are_rounding_where_the_simulation_happens_to_lose_nothing():
    x = np.linspace(-5, 5, 2001, dtype=np.float32)
    by_tanh = x / 2 * (1 + np.tanh(np.float32(np.sqrt(2 / np.pi)) * (x + np.float32(0.044715) * x**3)))
    assert diagnose(by_tanh, cubesim.vector.gelu, x).verdict == "rounding"
    assert diagnose(by_tanh + np.float32(1e-5), cubesim.vector.gelu, x).verdict == "bug"

    x = normal("fp32", 200, 300)
    assert diagnose(np.cumsum(x, 1)[:, -1], cubesim.vector.reduce_sum, x).verdict == "rounding"
    assert diagnose(x[:, 1:].sum(1), cubesim.vector.reduce_sum, x).wrong_count > 190

    c, a, b = np.ones(4, np.float32), np.full((4, 900), 0.1, np.float32), np.full((900, 4), 0.3, np.float32)
    chain = np.cumsum(a[:, :, None] * b, 1)[:, -1]
    assert diagnose(chain + 2 * c, cubesim.addmm, c, a, b, beta=2).verdict == "rounding"
    assert diagnose(chain + c, cubesim.addmm, c, a, b, beta=2).verdict == "bug"


def test_every_result_is_judged_though_one_is_explained():
    args = normal("fp16", 2, 8, 6, 6), normal("fp16", 2, 4, 8, 8), normal("fp16", 8, 4, 3, 3)
    dx, dw, dbias = cubesim.conv_backward(*args)
    diagnosis = diagnose((0 * dx, 2 * dw, dbias), cubesim.conv_backward, *args)
    assert diagnosis.part == "dx"
    assert "dw (bug), dbias (exact)" in diagnosis.notes[0]
