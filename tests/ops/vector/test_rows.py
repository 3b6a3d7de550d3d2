import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings

import cubesim
from cubesim import CubeSimError, cast, vector
from cubesim.ops.vector import reductions
from cubesim.ops.vector.dynamic_quant import dynamic_quant
from cubesim.ops.vector.quantize import quantize
from cubesim.testing.vector_strategies import vector_problems
from tests.oracles import exact, rows

pytestmark = pytest.mark.bits

CHIPS = ["910b", "950"]
NAMES = ["rms_norm", "add_rms_norm", "layer_norm", "softmax", "log_softmax", "swiglu", "rotary", "mean", "cumsum"]
NAMES += ["dynamic_quant", "quantize"]


def normal(*shape, dtype="fp32", seed=0):
    return cast(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_as_published(op, *args, **kwargs):
    def widened(x):
        return x.astype(np.float32) if isinstance(x, np.ndarray) else x

    with np.errstate(all="ignore"):
        options = {name: widened(x) for name, x in kwargs.items()}
        expected = getattr(rows, op.__name__)(*map(widened, args), **options, format=args[0].dtype.name)
    stats = {"stats": True} if "stats" in op.__signature__.parameters else {}
    for result, values in zip(as_tuple(op(*args, **kwargs, **stats)), expected, strict=True):
        exact.assert_same(result, values)


@pytest.mark.parametrize("name", NAMES)
def test_each_operator_takes_the_published_steps(name):
    @settings(max_examples=settings().max_examples // 2)
    @given(vector_problems(name, max_rows=3, max_length=2200))
    def check(problem):
        assert_as_published(problem.op, *problem.args, **problem.kwargs)

    check()


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
@pytest.mark.parametrize("length", [2000, 2001, 10240, 10241, 12288, 12289, 16384, 24577])
def test_rms_norm_changes_its_sum_with_the_length(length, dtype):
    x, gamma = normal(6, length, dtype=dtype), normal(length, dtype=dtype)
    for chip in CHIPS if length <= 16384 else ["910b"]:
        assert_as_published(vector.rms_norm, x, gamma, chip=chip)


@pytest.mark.parametrize("count", [48, 49])
def test_add_rms_norm_keeps_a_long_bfloat16_sum_unrounded_once_cores_share_rows(count):
    x1, x2 = normal(2, count, 2016, dtype="bf16")
    assert_as_published(vector.add_rms_norm, x1, x2, x1[0], chip="910b")


@pytest.mark.parametrize("order", rows.ORDERS)
@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_the_orders_of_a_sum(order, dtype):
    for length in (1, 2, 63, 64, 65, 128, 129, 200, 4096, 4097, 8193, 16384):
        x = normal(4, length, dtype=dtype)
        exact.assert_same(vector.reduce_sum(x, keepdims=True, order=order), rows.ORDERS[order](x))


@pytest.mark.parametrize(("shape", "axis"), [((101, 300), 0), ((3, 37, 200), 1), ((4000, 7), 1), ((20000, 1), 1)])
def test_large_sums_down_columns_and_of_short_rows_are_the_same_tree(shape, axis):
    x = normal(*shape, dtype="fp16")
    exact.assert_same(vector.reduce_sum(x, axis, out_dtype="fp32"), rows.tree(np.moveaxis(x, axis, -1))[..., 0])
    exact.assert_same(vector.reduce_min(abs(x), axis), abs(x).min(axis))


def test_only_a_missing_partner_turns_a_sum_of_negative_zeros_positive():
    signs = [np.signbit(vector.reduce_sum(np.full(n, -0.0, np.float32))) for n in (1, 2, 3, 64, 128, 192)]
    assert signs == [True, True, False, True, True, False]


def test_a_row_too_long_for_one_pass_keeps_its_tree(monkeypatch):
    monkeypatch.setattr(reductions, "_LONGEST_PIECE", 128)
    x = normal(3, 1001, dtype="fp16")
    exact.assert_same(vector.reduce_sum(x, keepdims=True), rows.tree(x))
    assert vector.reduce_min(x, None) == x.min()
    assert vector.mean(x.T, 0, out_dtype="fp32") == pytest.approx(x.mean(1, np.float64), abs=1e-7)


@pytest.mark.parametrize("op", [vector.softmax, vector.cumsum, vector.swiglu, vector.sum, vector.reduce_min])
def test_any_axis_and_any_strides_give_the_rows_own_bits(op):
    x = normal(6, 70, 4, dtype="bf16")
    last = op(np.ascontiguousarray(x.transpose(0, 2, 1)))
    expected = last.transpose(0, 2, 1) if last.ndim == 3 else last
    for same in (x, np.asfortranarray(x), x[::-1].copy()[::-1]):
        exact.assert_same(op(same, 1), expected)
    assert op.reference(x, 1) == pytest.approx(exact.values(expected), rel=2**-8, abs=1e-6)


def test_threads_and_batches_change_no_bit():
    x, gamma = normal(700, 333, dtype="bf16"), normal(333, dtype="bf16")
    for whole, alone in zip(*(vector.layer_norm(each, gamma, stats=True) for each in (x, x[-3:])), strict=True):
        exact.assert_same(whole[-3:], alone)


def test_a_norm_over_several_axes_is_that_of_the_flattened_rows():
    x, gamma = normal(2, 3, 5, 7), normal(5, 7)
    y, rstd = vector.rms_norm(x, gamma, stats=True)
    assert rstd.shape == (2, 3, 1, 1)
    exact.assert_same(y.reshape(6, 35), vector.rms_norm(x.reshape(6, 35), gamma.ravel()))
    exact.assert_same(vector.layer_norm(x, axes=2).reshape(6, 35), vector.layer_norm(x.reshape(6, 35)))
    assert vector.rms_norm(x[:0], gamma).shape == (0, 3, 5, 7)


def test_rms_norm_is_its_composition_of_instructions():
    x, gamma = normal(5, 3000, dtype="bf16"), normal(3000, dtype="bf16")
    wide = cast(x, "fp32")
    total = vector.reduce_sum(vector.mul(wide, wide), keepdims=True, order="halving")
    rstd = vector.rsqrt(vector.add(vector.mul(total, 1 / 3000), 1e-6))
    exact.assert_same(vector.rms_norm(x, gamma), vector.mul(vector.mul(wide, rstd), gamma, out_dtype="bf16"))


def test_references_are_torchs_float64_results():
    torch = pytest.importorskip("torch")
    functional, (x, other), (gamma, beta) = (
        torch.nn.functional,
        normal(2, 4, 90, dtype="fp64"),
        normal(2, 90, dtype="fp64"),
    )
    x, other, gamma, beta = map(torch.from_numpy, (x, other, gamma, beta))
    codes, scales = dynamic_quant.reference(x)
    pairs = [
        (vector.rms_norm.reference(x, gamma), functional.rms_norm(x, [90], gamma, 1e-6)),
        (vector.add_rms_norm.reference(x, other, gamma)[0], functional.rms_norm(x + other, [90], gamma, 1e-6)),
        *zip(
            vector.layer_norm.reference(x, gamma, beta, stats=True),
            torch.native_layer_norm(x, [90], gamma, beta, 1e-5),
            strict=True,
        ),
        (vector.softmax.reference(x, 0), x.softmax(0)),
        (vector.log_softmax.reference(x), x.log_softmax(1)),
        (vector.swiglu.reference(x), functional.silu(x[:, :45]) * x[:, 45:]),
        (vector.rotary.reference(x, gamma, beta), x * gamma + torch.cat([-x[:, 45:], x[:, :45]], 1) * beta),
        (vector.mean.reference(x, None), x.mean()),
        (vector.cumsum.reference(x), x.cumsum(1)),
        (quantize.reference(x, gamma, beta), x / gamma + beta),
        (codes * scales[:, None], x),
    ]
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("op", [vector.rms_norm, vector.softmax, vector.swiglu, vector.gelu, vector.sum])
def test_a_reference_needs_little_more_than_its_result(op):
    x = np.ones((1024, 4096), np.float16)
    tracemalloc.start()
    try:
        result = op.reference(x)
        assert tracemalloc.get_traced_memory()[1] < result.nbytes + 20e6
    finally:
        tracemalloc.stop()


def test_the_910b_multiplies_by_an_inverse_and_the_950_divides():
    x = np.float16([[11, 22]])
    assert [dynamic_quant(x, chip=chip)[0][0, 0] for chip in CHIPS] == [64, 63]


def test_smoothing_by_groups_and_one_scale_for_a_tensor():
    x, smooth = normal(2, 3, 40, dtype="fp16"), normal(3, 40, dtype="fp16")
    codes, scales = dynamic_quant(x, smooth=smooth, group_ends=[2, 2, 6])
    assert scales.shape == (2, 3)
    exact.assert_same(codes[0, :2], dynamic_quant(x[0, :2], smooth=smooth[0])[0])
    exact.assert_same(scales[1], dynamic_quant(x[1], smooth=smooth[2])[1])
    for run in (dynamic_quant, dynamic_quant.reference):
        for symmetric in (True, False):
            whole = run(x, smooth=smooth[0], symmetric=symmetric, per_tensor=True)
            flat = run(x.reshape(1, -1), smooth=np.tile(smooth[0], 6), symmetric=symmetric)
            assert [each.tobytes() for each in whole] == [each.tobytes() for each in flat]


def test_quantize_takes_its_scales_along_an_axis():
    x = np.float32([[1, 2.5, 900], [1, 2.5, -900]])
    assert quantize(x, [1, 0.5], 1, axis=0).tolist() == [[2, 4, 127], [3, 6, -128]]
    assert quantize(x, 2, dtype="uint8", divide=False).tolist() == [[2, 5, 255], [2, 5, 0]]


def test_a_kernel_that_was_not_read_is_marked_assumed():
    def level(length):
        return {claim.subject: claim.evidence for claim in vector.softmax.plan(np.ones(length), chip="950").claims}

    assert (level(16384)["sum order"], level(16385)["sum order"]) == (cubesim.Evidence.SOURCE, cubesim.Evidence.ASSUMED)


X = np.ones((4, 6), np.float16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vector.rms_norm(X, X[0, :5]), r"gamma must have shape \(6,\)"),
        (lambda: vector.rms_norm(X, eps=-1), "eps"),
        (lambda: vector.rms_norm(X[:, :0]), "empty"),
        (lambda: vector.layer_norm(X, axes=3), "last 3 axes"),
        (lambda: vector.add_rms_norm(X, X[0], X[0]), "x2 must have shape"),
        (lambda: vector.softmax(X, chip="910"), "lerp only"),
        (lambda: vector.swiglu(X[:, :5]), "even length"),
        (lambda: vector.rotary(X, X[:, :3], X), "cos must have a value for each"),
        (lambda: vector.rotary(X, X, X[:3]), "sin has shape"),
        (lambda: vector.rotary(X, X, X, "quarter"), "mode"),
        (lambda: dynamic_quant(X, "e4m3"), "gives int8, int4"),
        (lambda: dynamic_quant(X, "e4m3", symmetric=False, chip="950"), "asymmetric"),
        (lambda: dynamic_quant(X, dst_type_max=100), "dst_type_max"),
        (lambda: dynamic_quant(X, smooth=X[:2], group_ends=[2, 2]), "must rise to x's 4 rows"),
        (lambda: dynamic_quant(X, group_ends=[4]), "smooth"),
        (lambda: quantize(X, [1, 2]), "scale has shape"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(CubeSimError, match=message):
        call()


def test_long_rows_over_strided_axes_sum_as_their_copies_do(monkeypatch):
    monkeypatch.setattr(reductions, "_LONGEST_PIECE", 128)
    x = normal(50, 7, 3, 2, dtype="fp32").T
    exact.assert_same(vector.sum(x, (1, 2, 3)), vector.sum(x.reshape(2, -1)))
