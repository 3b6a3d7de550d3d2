"""`kernel="stock"`: which kernel the vendor's operators take, and its bits."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cubesim import (
    CubeSimError,
    cast,
    diagnose,
    dynamic_quant,
    grouped_matmul,
    operator,
    pack_quant_param,
    quant_matmul,
)
from cubesim.testing.matmul_strategies import grouped_problems, quant_problems
from tests.ops.quant.test_matmul import INT4, halves, integers, scales
from tests.oracles import exact as oracle
from tests.oracles import quantised as spec
from tests.oracles.vector import generators

pytestmark = pytest.mark.bits

few = settings(max_examples=settings().max_examples // 4)


def activations(rng, shape, format):
    """With outliers, and a row of zeros, whose largest value cannot be divided by."""
    a = rng.standard_normal(shape) * np.where(rng.random(shape) < 0.02, 30, 1)
    a[1:2] = 0
    return cast(a, format)


@few
@given(generators, halves, st.integers(1, 3), st.sampled_from([5, 96, 160]))
@example(np.random.default_rng(0), "bfloat16", 1, 4096 + 64 + 32)
def test_w8a16_expands_a_into_two_digits(rng, format, m, k):
    a, b, bias = activations(rng, (m, k), format), integers(rng, (k, 3)), scales(rng, 3)
    scale, offset = cast(scales(rng, 3) / 10, format), cast(50 * scales(rng, 3), format)
    expected = spec.w8a16(a, b, *map(oracle.values, (scale, offset, bias)))
    options = {"b_scale": scale, "b_offset": offset, "kernel": "expanded"}
    assert np.array_equal(quant_matmul(a, b, bias, **options, out_dtype="fp32"), expected)
    oracle.assert_same(quant_matmul(a, b, bias, **options), oracle.rounded(expected, format, "away"))


def test_the_expansion_casts_ties_away():
    a, b = np.zeros((1, 32), np.float16), np.zeros((32, 32), np.int8)
    bias, scale = np.full(32, 2049, np.float32), np.ones(32)
    results = [quant_matmul(a, b, bias, b_scale=scale, kernel=kernel)[0, 0] for kernel in ("stock", "catlass")]
    assert results == [2050, 2048]


@few
@given(generators, halves, st.integers(1, 3), st.sampled_from([64, 128]), st.sampled_from([128, 150]))
def test_w4a16_expands_each_group_into_three_digits(rng, format, m, size, k):
    a, b, bias = activations(rng, (m, k), format), integers(rng, (k, 2), INT4), scales(rng, 2)
    scale, offset = cast(scales(rng, (2, -(-k // size), 2)), format)
    expected = spec.w4a16(a, b, *map(oracle.values, (scale, offset, bias)), size)
    result = quant_matmul(
        a, b, bias, b_scale=scale, b_offset=offset, group_size=size, kernel="expanded", out_dtype="fp32"
    )
    assert np.array_equal(result, expected)


@few
@given(generators, halves, st.integers(1, 3), st.integers(1, 100), st.booleans())
def test_w4a8_splits_a_into_halves(rng, format, m, k, packed):
    a, b, token = integers(rng, (m, k)), integers(rng, (k, 3), INT4), scales(rng, m)
    scale = scales(rng, (-(-k // 32), 3))
    short = oracle.rounded(scale, "float32", "truncate", fraction_bits=10)
    usual = oracle.rounded(8 * (oracle.values(b) * short.repeat(32, 0)[:k]).sum(0), "float32")
    options = {"a_scale": token, "b_scale": pack_quant_param(scale) if packed else scale, "group_size": 32}
    options |= {"kernel": "stock", "out_dtype": format}
    for correction in (None, scales(rng, 3)):
        added = usual if correction is None else oracle.values(correction)
        expected = spec.w4a8(a, b, short, added, oracle.values(token), 32)
        call = quant_matmul.prepare(a, b, correction=correction, **options)
        assert np.array_equal(oracle.values(call.run()), oracle.rounded(expected, format))
        np.testing.assert_allclose(call.reference(), expected, atol=0.1)


@pytest.mark.parametrize(
    ("dtypes", "m", "k", "options", "words"),
    [
        ("int8 int8", 4, 64, {}, "Fixpipe mode VDEQF16"),
        ("int8 int8", 4, 64, {"out_dtype": "int8"}, "VREQ8"),
        ("int8 int8", 4, 64, {"a_scale": 0.5}, ""),
        ("int8 int8", 4, 64, {"out_dtype": "bf16"}, ""),
        ("int8 int8", 4, 64, {"out_dtype": "bf16", "chip": "950"}, ""),
        ("int8 int8", 4, 64, {"out_dtype": "bf16", "chip": "950", "b_scale": 0.5}, "QS322BF16_PRE"),
        ("int8 int4", 4, 64, {"a_scale": 0.5}, "int4 halves"),
        ("int8 int4", 4, 64, {"a_scale": 0.5, "chip": "950"}, ""),
        ("fp16 int8", 64, 64, {}, "two int8 digits"),
        ("fp16 int8", 65, 64, {}, "b is dequantised"),
        ("fp16 int8", 4, 48, {}, "b is dequantised"),
        ("fp16 int8", 4, 64, {"b_scale": 0.5}, "b is dequantised"),
        ("fp16 int8", 4, 64, {"chip": "950"}, "b is dequantised"),
        ("bf16 int4", 8, 128, {"b_scale": np.ones((2, 64)), "group_size": 64}, "three int4 digits"),
        ("bf16 int4", 9, 128, {"b_scale": np.ones((2, 64)), "group_size": 64}, "b is dequantised"),
    ],
)
def test_the_stock_operators_choice(dtypes, m, k, options, words):
    a, b = (cast(np.zeros(shape), dtype) for shape, dtype in zip([(m, k), (k, 64)], dtypes.split(), strict=True))
    notes = " ".join(quant_matmul.plan(a, b, **{"b_scale": np.ones(64), "kernel": "stock", **options}).notes)
    assert words in notes if words else not notes


@few
@given(quant_problems(kinds="normal", boundaries=False, max_extent=140))
def test_every_kernel_is_near_float64(problem):
    (a, b, *bias), options = problem.args, problem.kwargs
    spread = lambda x: oracle.values(np.atleast_2d(x)).repeat(options.get("group_size", 1), 0)[: len(b)]  # noqa: E731
    weights = (oracle.values(b) + spread(options.get("b_offset", 0 * options["b_scale"]))) * spread(options["b_scale"])
    rows = oracle.values(a) * np.reshape(options.get("a_scale", 1), (-1, 1))
    addend = oracle.values(bias[0]) if bias else 0
    if bias and bias[0].dtype == np.int32:
        addend = addend * options["b_scale"] * np.reshape(options.get("a_scale", 1), (-1, 1))
    # The halves of an int8 are as large as 8 even where it is 0.
    floor = 8 * np.reshape(options.get("a_scale", 1), (-1, 1)) if a.dtype == np.int8 else 0
    exact, size = rows @ weights + addend, (abs(rows) + floor) @ abs(weights) + abs(addend)
    assert (abs(quant_matmul.reference(*problem.args, **options) - exact) <= 1e-13 * size).all()
    assert (abs(oracle.values(problem.run()) - exact) <= 2**-7 * size + 1e-7).all()


@few
@given(grouped_problems(quantised=True, kernels="catlass", kinds="normal", max_extent=70))
def test_each_quantised_group_is_a_quant_matmul(problem):
    (a, b, listed, *bias), options = problem.args, dict(problem.kwargs)
    ends = np.cumsum(listed) if options.pop("counts") else listed
    result, reference = problem.run(), grouped_matmul.reference(*problem.args, **problem.kwargs)
    for i, rows in enumerate(map(slice, [0, *ends], ends)):
        own = {
            name: x[i] if name.startswith("b_") else x[rows] if name == "a_scale" else x for name, x in options.items()
        }
        call = quant_matmul.prepare(a[rows], b[i], *(x[i] for x in bias), **own)
        oracle.assert_same(result[rows], call.run())
        oracle.assert_same(reference[rows], call.reference())


def test_grouped_w8a16_expands_every_group_or_none():
    rng = np.random.default_rng(0)
    a, b, scale = activations(rng, (129, 128), "fp16"), integers(rng, (2, 128, 1024)), scales(rng, (2, 1024))
    for m, kernel in ((128, "expanded"), (129, "catlass")):
        result = grouped_matmul(a[:m], b, [3, m], b_scale=scale)
        oracle.assert_same(result[3:], quant_matmul(a[3:m], b[1], b_scale=scale[1], kernel=kernel))


@pytest.mark.parametrize("dtypes", ["fp16 int8", "bf16 int4", "int8 int4"])
def test_batches_and_chunks_change_no_bit(dtypes, monkeypatch):
    rng = np.random.default_rng(0)
    a, b = (
        cast(rng.uniform(-7, 7, shape), dtype)
        for shape, dtype in zip([(2, 3, 70), (70, 5)], dtypes.split(), strict=True)
    )
    options = {"b_scale": scales(rng, (2, 5)), "group_size": 64, "kernel": "expanded"}
    expected = [quant_matmul(each, b, **options) for each in a]
    oracle.assert_same(quant_matmul(a, b, **options), expected)
    monkeypatch.setattr("cubesim.formats.blocks.CHUNK_ELEMENTS", 30)
    oracle.assert_same(quant_matmul(a, b, **options), expected)
    assert quant_matmul(a[..., :0], b[:0], [1.0] * 5, b_scale=0.5, kernel="expanded").tolist() == [[[1] * 5] * 3] * 2


@pytest.mark.parametrize("dtypes", ["fp16 int8", "bf16 int4", "int8 int4", "int8 int8"])
def test_either_kernel_is_right_and_a_lost_k_tail_is_not(dtypes):
    rng = np.random.default_rng(0)
    a_type, b_type = dtypes.split()
    a, b = cast(rng.uniform(-99, 99, (8, 256)), a_type), cast(rng.uniform(-7, 7, (256, 64)), b_type)
    options = {"b_scale": rng.uniform(0.01, 0.02, 64).astype(np.float32)}
    if dtypes == "bf16 int4":
        options = {"b_scale": cast(rng.uniform(0.01, 0.02, (2, 64)), a_type), "group_size": 128}
    for meant, ran in (("stock", "catlass"), ("catlass", "stock")):
        assert diagnose(quant_matmul(a, b, **options, kernel=ran), quant_matmul, a, b, **options, kernel=meant).passed
    short = quant_matmul(a[:, :-8], b[:-8], **options)
    assert diagnose(short, quant_matmul, a, b, **options, kernel="stock").verdict == "bug"


A, B = np.ones((2, 8), np.int8), np.ones((8, 3), np.int8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quant_matmul(A, B, kernel="fast"), "kernel must be one of stock"),
        (lambda: quant_matmul(A, B, kernel="expanded"), "wider than its integer weights"),
        (lambda: quant_matmul(A, B, b_scale=1.0, correction=1.0), "correction is only for"),
        (lambda: quant_matmul(A, B.astype(INT4), np.int32([1] * 3), kernel="expanded"), "takes no b_offset, int32"),
        (lambda: quant_matmul(A, B, b_scale=[1, 2, 3], kernel="stock"), "64-bit integers"),
        (lambda: grouped_matmul(A, B[None], [2], b_scale=np.ones(3)), "start with groups = 1"),
        (lambda: grouped_matmul(A, B[None], [2], a_scale=np.ones(3)), "start with m = 2"),
        (lambda: grouped_matmul(A, B[None], [2], b_scale=1.0, schedule="shuffled"), "takes no schedule"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(CubeSimError, match=message):
        call()


def test_a_composition_sees_the_quantisers_error():
    rng = np.random.default_rng(0)
    x, w, scale = cast(rng.standard_normal((6, 64)), "fp16"), integers(rng, (2, 64, 5)), scales(rng, (2, 5))

    @operator
    def experts(x, w, scale):
        codes, token_scale = dynamic_quant(x)
        return grouped_matmul(codes, w, [2, 6], a_scale=token_scale, b_scale=scale)

    exact = [oracle.values(x[rows]) @ w[i] * scale[i] for i, rows in enumerate((slice(2), slice(2, 6)))]
    np.testing.assert_allclose(experts.reference(x, w, scale), np.vstack(exact), 1e-6)
