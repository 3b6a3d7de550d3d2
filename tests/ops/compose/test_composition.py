"""A user's function as an operator: its result, its reference, and what is refused."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cubesim
from cubesim import CubeSimError, cast, matmul, vector


def normal(*shape, dtype="fp16", seed=0):
    return cast(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def wide(*arrays):
    return [x.astype(np.float64) for x in arrays]


def assert_float64(reference, expected):
    assert reference.dtype == np.float64
    np.testing.assert_allclose(reference, expected, rtol=1e-11, atol=1e-11)


A, B = normal(24, 40), normal(40, 16)
PRODUCT = np.matmul(*wide(A, B))


@cubesim.operator
def gated(a, b, *, chip="910b"):
    product = matmul(a, b, chip=chip)
    return vector.mul(vector.silu(product[:, :8], chip=chip), product[:, 8:], chip=chip)


def test_a_call_gives_the_functions_result_and_the_reference_rounds_nothing():
    assert np.array_equal(gated(A, B), gated.__wrapped__(A, B))
    gate, up = PRODUCT[:, :8], PRODUCT[:, 8:]
    assert_float64(gated.reference(A, B), gate / (1 + np.exp(-gate)) * up)


def test_tensors_give_tensors():
    a, b = torch.from_numpy(A), torch.from_numpy(B)
    assert np.array_equal(gated.reference(a, b).numpy(), gated.reference(A, B))
    assert np.array_equal(cubesim.predict(gated, a, b).output.numpy(), gated(A, B))


def in_a_buffer(a, b):
    out = np.empty((24, 16), np.float16)
    for row in range(0, 24, 8):
        out[row : row + 8] = matmul(a[row : row + 8], b, out_dtype="fp32")
    return out


def accumulated_in_place(a, b):
    total = np.zeros((24, 16), "float16")
    left, right = total[:, :8], total[:, 8:]
    for k in range(0, 40, 8):
        part = matmul(a[:, k : k + 8], b[k : k + 8])
        left += part[:, :8]
        np.add(right, part[:, 8:], out=right)
    return total


def through_a_helper(a, b):
    return in_a_buffer(np.asarray(a), b)


def with_a_copy_written_to(a, b):
    product = matmul(a, b)
    copy = cast(product, "fp16")
    copy *= 3
    other = np.asarray(product, np.float32)
    other += 1
    return product


SAME_AS_THE_PRODUCT = [
    in_a_buffer,
    accumulated_in_place,
    through_a_helper,
    with_a_copy_written_to,
    lambda a, b: matmul(a * np.float16(0.3), b) / np.float16(0.3),
    lambda a, b: matmul(a, b).astype(A.dtype).astype("float32"),
    lambda a, b: np.sum(matmul(a[:, :8], b[:8])[None], 0, np.float16) + matmul(a[:, 8:], b[8:]),
    lambda a, b: np.concatenate([matmul(rows, b) for rows in np.split(a, 3)]),
    lambda a, b: np.stack([matmul(b.T, row[:, None])[:, 0] for row in a]),
    lambda a, b: np.where(matmul(a, b) > 0, matmul(a, b), matmul(a, cast(b, a.dtype))),
    lambda a, b: matmul(a[np.argsort(a[:, 0])], b)[np.argsort(np.argsort(a[:, 0]))],
    lambda a, b: matmul(a, b) if a.dtype == np.float16 and matmul(a, b).max() > 1 else a,
    lambda a, b: cubesim.fixpipe(cubesim.mmad(a, b), "fp16"),
    lambda a, b: cubesim.mx_matmul(cubesim.mx_quantize(a, "e4m3"), cubesim.mx_quantize(b, "e4m3", axis=0), chip="950"),
    lambda a, b: matmul(cubesim.mx_quantize(a, "e2m1").dequantize(), cubesim.to_hf32(cast(b, "fp32"))),
]


@pytest.mark.parametrize("function", SAME_AS_THE_PRODUCT)
def test_numpy_between_steps_is_followed(function):
    call = cubesim.operator(function).prepare(A, B)
    assert_float64(call.reference(), PRODUCT)
    for _ in range(2):
        assert np.array_equal(call.run(), function(A, B))


def test_a_quantiser_adds_to_the_error_and_not_to_the_reference():
    weights, scale = normal(40, 16, dtype="int8"), np.float32([0.37] * 16)

    def w8a8(a):
        codes, scales = cubesim.dynamic_quant(a)
        return cubesim.quant_matmul(codes, weights, a_scale=scales, b_scale=scale)

    report = cubesim.predict(w8a8, A)
    assert_float64(report.reference, np.matmul(*wide(A, weights)) * scale)
    assert "dynamic_quant" in max(report.budget, key=lambda stage: stage.relative_l2).how


def test_an_integer_product_stays_an_integer_for_the_next_step():
    a, b = normal(8, 32, dtype="int8"), normal(32, 8, dtype="int8")
    scaled = cubesim.operator(lambda a, b: cubesim.fixpipe(cubesim.mmad(a, b), "fp16", scale=0.25))
    assert_float64(scaled.reference(a, b), np.matmul(*wide(a, b)) / 4)


OUTSIDE = np.zeros((24, 16), np.float16)


def into_an_outside_buffer(a, b):
    OUTSIDE[:] = matmul(a, b)
    return OUTSIDE


def copied_outside(a, b):
    np.copyto(OUTSIDE, matmul(a, b))
    return OUTSIDE


def into_an_argument(a, b):
    a += 1
    return matmul(a, b)


def branching_on_rounding(a, b):
    if vector.add(a[0, :1], 2048.0)[0] % 1 == 0:
        return matmul(a, b)
    return a


def with_a_python_number(a, b):
    largest = Fraction(*matmul(a, b).max().as_integer_ratio())
    return vector.divide(matmul(a, b), float(largest))


def on_bits(a, b):
    cut = matmul(a, b).view(np.uint16) & 0xFFF0
    return cut.view(np.float16)


def choosing_by_rounding(a, b):
    whole = a[vector.add(a, 2048.0) % 1 == 0]
    return vector.reduce_sum(whole)


def on_another_thread(a, b):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: matmul(a, b)).result()


@pytest.mark.parametrize(
    ("function", "offset", "words"),
    [
        (into_an_outside_buffer, 1, "from outside"),
        (copied_outside, 1, "from outside"),
        (into_an_argument, 1, "an argument"),
        (branching_on_rounding, 1, "depends on rounding"),
        (with_a_python_number, 1, "depends on rounding"),
        (on_bits, 1, "bits"),
        (choosing_by_rounding, 1, "depends on rounding"),
        (on_another_thread, 2, "leave"),
    ],
)
def test_what_cannot_be_followed_is_refused_with_its_line(function, offset, words):
    before = A.copy()
    with pytest.raises(CubeSimError, match=f"line {function.__code__.co_firstlineno + offset} .*{words}"):
        cubesim.predict(function, A, B)
    assert np.array_equal(A, before)


@pytest.mark.parametrize(
    "function", [lambda a, b: a @ b, lambda a, b: (matmul(a, b), np.random.default_rng(0).random(4))[1]]
)
def test_a_function_without_steps_needs_a_reference(function):
    with pytest.raises(CubeSimError, match="reference="):
        cubesim.predict(function, A, B)


def test_a_given_reference_lets_the_function_do_anything():
    kernel = cubesim.operator(on_bits, reference=np.matmul)
    assert_float64(cubesim.predict(kernel, A, B).reference, PRODUCT)
    assert cubesim.diagnose(on_bits(A, B), kernel, A, B).verdict == "exact"
    with pytest.raises(CubeSimError, match="shape 24x40"):
        cubesim.predict(cubesim.operator(on_bits, reference=lambda a, b: a), A, B)


def test_a_launcher_and_its_reference_get_tensors():
    @cubesim.operator(reference=lambda a, b: torch.mm(a, b))
    def launcher(a, b):
        return a.new_empty(24, 16).copy_(matmul(a, b))

    report = cubesim.predict(launcher, torch.from_numpy(A), torch.from_numpy(B))
    assert report.plan.kind == "fp16"
    assert_float64(report.reference.numpy(), PRODUCT)


def test_chip_reaches_every_step_of_a_function_without_that_parameter():
    def nested(a, b):
        return gated(cubesim.to_hf32(a), b)

    a, b = normal(24, 40, dtype="fp32"), normal(40, 16, dtype="fp32")
    expected = gated(cubesim.to_hf32(a, chip="950"), b, chip="950")
    assert np.array_equal(cubesim.operator(nested)(a, b, chip="950"), expected)
    assert np.array_equal(cubesim.predict(nested, a, b, chip="950").output, expected)


def test_it_pickles():
    assert pickle.loads(pickle.dumps(gated)) is gated
    assert np.array_equal(pickle.loads(pickle.dumps(cubesim.operator(in_a_buffer)))(A, B), in_a_buffer(A, B))


def narrow_in_the_middle(a, b):
    total = np.zeros((24, 16), np.float32)
    for k in range(0, 40, 8):
        part = cubesim.mmad(a[:, k : k + 8], b[k : k + 8])
        part = cast(part, "bf16")
        total += part
    return cast(total, "fp16")


def test_the_budget_sums_a_loops_steps_by_line():
    report = cubesim.predict(narrow_in_the_middle, A, B)
    largest, second, *rest = sorted(report.budget, key=lambda stage: -stage.relative_l2)
    assert f"line {narrow_in_the_middle.__code__.co_firstlineno + 4}" in largest.name
    parts = [cubesim.mmad(A[:, k : k + 8], B[k : k + 8]) for k in range(0, 40, 8)]
    error = sum(np.subtract(*wide(cast(part, "bf16"), part)) for part in parts)
    assert largest.relative_l2 == pytest.approx(np.linalg.norm(error) / np.linalg.norm(PRODUCT))
    assert '"fp16"' in second.how and all(stage.relative_l2 < 1e-7 for stage in rest)


def test_overflow_is_reported_at_its_line():
    def mean_square(x):
        squares = vector.mul(x, x)
        return vector.reduce_sum(squares, out_dtype="fp32")

    x = np.float16([[300, 1, 300, 2]])
    (row,) = [row for row in cubesim.predict(mean_square, x).ranges if row.overflows and "line" in row.array]
    assert f"line {mean_square.__code__.co_firstlineno + 1}" in row.array and row.overflows == 2


def flash(q, k, v, block):
    largest, total, out = np.full((len(q), 1), -np.inf, np.float32), 0.0, 0.0
    for start in range(0, len(k), block):
        scores = vector.mul(cubesim.mmad(q, k[start : start + block].T), q.shape[1] ** -0.5)
        previous, largest = largest, vector.maximum(largest, vector.reduce_max(scores, keepdims=True))
        p, decay = vector.exp(vector.sub(scores, largest)), vector.exp(vector.sub(previous, largest))
        total = vector.mul_add(decay, total, vector.reduce_sum(p, keepdims=True))
        out = vector.mul_add(decay, out, cubesim.mmad(cast(p, q.dtype), v[start : start + block]))
    return vector.divide(out, total, out_dtype=q.dtype)


@given(st.integers(1, 200), st.sampled_from([16, 48, 128]), st.sampled_from(["fp16", "bf16"]), st.integers(0, 99))
def test_the_tolerance_and_the_verdict_admit_a_correct_variant(keys, block, dtype, seed):
    q, k, v = (normal(rows, 32, dtype=dtype, seed=seed + i) for i, rows in enumerate((8, keys, keys)))
    report, variant = cubesim.predict(flash, q, k, v, 64), flash(q, k, v, block)
    assert_float64(report.reference, cubesim.attention.reference(*(x[None, None] for x in (q, k, v)))[0, 0])
    np.testing.assert_allclose(*wide(variant), report.reference, *report.tolerance)
    assert cubesim.diagnose(variant, flash, q, k, v, 64).passed


def test_a_fault_is_named_with_its_line():
    diagnosis = cubesim.diagnose(gated(A[:, :32], B[:32]), gated, A, B)
    assert diagnosis.cause == "dropped_k_range"
    assert f"line {gated.__wrapped__.__code__.co_firstlineno + 2}" in diagnosis.explanation


def test_several_results():
    def both(a, b):
        product = matmul(a, b)
        return product, vector.reduce_max(product)

    product, largest = both(A, B)
    assert cubesim.diagnose((product, largest), both, A, B).verdict == "exact"
    assert cubesim.diagnose((product, largest + 1), both, A, B).verdict == "bug"


def test_an_exp_in_float16_may_be_an_ulp_off_as_a_step_too():
    exp, x = cubesim.operator(lambda x: vector.exp(x)), normal(64, 64)
    nudged = np.nextafter(exp(x), np.where(exp(x) > exp.reference(x), 0, np.inf).astype(np.float16))
    assert cubesim.diagnose(nudged, vector.exp, x).passed and cubesim.diagnose(nudged, exp, x).passed
