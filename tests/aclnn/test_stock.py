"""The aclnn operators that rearrange their arguments, each against its formula in float64."""

import numpy as np
import pytest

import cubesim
from cubesim import CubeSimError, aclnn, cast, layouts
from cubesim.aclnn import Output
from tests.aclnn.test_aclnn import DIRECT, INVALID, NULL, both_calls, data, first_call
from tests.oracles import exact as oracle

OUT = Output()


def wide(*arrays):
    return [oracle.values(x) for x in arrays]


def codes(*shape, dtype="int8"):
    return cast(np.random.default_rng(shape).integers(-8, 8, shape), dtype)


def scales(*shape, dtype="float32"):
    return cast(2.0 ** np.random.default_rng(shape).integers(-6, -2, shape), dtype)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def gelu(x):
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def products():
    c, a, b, v = data(4, 3), data(2, 4, 20), data(2, 20, 3), data(20)
    C, A, B, V = wide(c, a, b, v)
    yield "Mv", [a[0], v, OUT, 0], A[0] @ V
    yield "Addmv", [c[:, 0], a[0], v, 3, 0.5, OUT, 0], 0.5 * C[:, 0] + 3 * A[0] @ V
    yield "Addbmm", [c, a, b, 0.5, 3, OUT, 0], 0.5 * C + 3 * (A @ B).sum(0)
    yield "Baddbmm", [c, a, b, 0.5, 3, OUT, 0], 0.5 * C + 3 * A @ B
    yield "Gemm", [a[0].T, b[0].T, c, 3, 0.5, 1, 1, OUT, 0], 0.5 * C + 3 * A[0] @ B[0]
    yield "Einsum", [[v, v[:3]], "i,j->ij", OUT], np.outer(V, V[:3])
    left, right = data(1, 2, 3, 8), data(1, 2, 3, 5, 8)
    yield "Einsum", [[left, right], "abcd,abced->abce", OUT], np.einsum("abcd,abced->abce", *wide(left, right))
    x, w, dy = data(6, 2, 4), data(3, 4, 5), data(6, 2, 5)
    X, W, DY = wide(x, w, dy)
    padded, padded_dy = (np.pad(each, [(1, 1), (0, 0), (0, 0)]) for each in (X, DY))
    yield "ConvTbc", [x, w, v[:5], 1, OUT, 0], V[:5] + sum(padded[t : t + 6] @ W[t] for t in range(3))
    dx = sum(padded_dy[2 - t : 8 - t] @ W[t].T for t in range(3))
    dw = np.stack([np.einsum("tbi,tbo->io", padded[t : t + 6], DY) for t in range(3)])
    yield "ConvTbcBackward", [dy, x, w, v[:5], 1, 0, OUT, OUT, OUT], (dx, dw, DY.sum((0, 1)))


def quantized():
    a, b, bias, token, channel = codes(4, 32), codes(32, 16), codes(16, dtype="int32"), scales(4), scales(16)
    A, B, BIAS, TOKEN, CHANNEL = wide(a, b, bias, token[:, None], channel)
    plain = (A @ B + BIAS) * CHANNEL
    yield "QuantMatmulV3", [a.T, b, channel, None, bias, True, False, OUT], plain
    offset, as_int8 = np.float32([3]), Output(dtype="int8")
    yield "QuantMatmulV3", [a, b, channel, offset, bias, False, False, as_int8], np.rint(plain) + 3
    packed = [layouts.pack_nibbles(x).view(np.int32) for x in (a, b.T.copy())]
    yield "QuantMatmulV4", [*packed, channel, None, token, bias, False, True, OUT], plain * TOKEN
    for name in ("QuantMatmulV5", "QuantMatmulWeightNz"):
        yield name, [a, b, token, channel, *[None] * 4, bias, False, False, 0, OUT], plain * TOKEN
    for name in ("FusedQuantMatmul", "FusedQuantMatmulWeightNz"):
        arguments = [packed[0], packed[1].T, token, channel, *[None] * 4, bias, None, "gelu_tanh", 0, OUT]
        yield name, arguments, gelu(plain * TOKEN)
    x, w, scale, zero = data(4, 64), codes(64, 16), scales(2, 16, dtype="fp16"), codes(2, 16, dtype="fp16")
    X, W, SCALE, ZERO = wide(x, w, scale.repeat(32, 0), zero.repeat(32, 0))
    yield "WeightQuantBatchMatmulV2", [x, w, scale, zero, None, None, None, 32, OUT], X @ ((W + ZERO) * SCALE)
    yield "WeightQuantBatchMatmulV3", [x, w, scale, None, None, None, None, 32, 0, OUT], X @ (W * SCALE)
    x, as_words = codes(4, 64, dtype="fp16"), cubesim.pack_quant_param(np.full(16, 0.25))
    arguments = [x, w, scale, None, as_words, None, None, 32, OUT]
    yield "WeightQuantBatchMatmulV2", arguments, np.rint(oracle.values(x) @ (W * SCALE) / 4)
    experts, by_expert = codes(2, 32, 16), scales(2, 16)
    arguments = [[a], [experts], None, [by_expert], None, None, None, [token], np.int64([1, 3]), None, None, None]
    expected = np.einsum("mk,mkn->mn", A, (experts * by_expert[:, None])[[0, 1, 1, 1]]) * TOKEN
    yield "GroupedMatmulV4", [*arguments, 3, 0, 1, 0, [Output(dtype="fp16")], None, None], expected


def attention():
    q, k, v, dy = data(1, 2, 3, 16), data(1, 2, 5, 16), data(2, 5, 16)[None], data(2, 3, 16)[None]
    Q, K, V, DY = wide(q, k, v, dy)
    compressed = np.triu(np.ones((8, 8), bool), 1)
    scores = np.where(np.arange(5) > np.arange(3)[:, None] + 2, -np.inf, Q @ K.swapaxes(2, 3) / 4)
    p, top = softmax(scores), scores.max(-1, keepdims=True)
    y, statistics = p @ V, [x.repeat(8, -1) for x in (top, np.exp(scores - top).sum(-1, keepdims=True))]
    masks, settings = [None, None, None, compressed], [0.25, 1.0, 0, 0, 2]
    outputs = [OUT, OUT, None, OUT]
    yield "FlashAttentionScore", [q, k, v, *masks, None, *settings, "BNSD", 0, 3, *outputs], (*statistics, y)
    tnd = [x[0].swapaxes(0, 1) for x in (q, k, v, y)]
    expected = (*(x.reshape(3, 2, 8) for x in statistics), tnd[3])
    yield "FlashAttentionVarLenScore", [*tnd[:3], *masks, None, [3], [5], *settings, "TND", 0, 3, *outputs], expected
    ds = p * (DY @ V.swapaxes(2, 3) - (DY * y).sum(-1, keepdims=True)) / 4
    saved = [*map(np.float32, statistics), None, np.float16(y), None]
    arguments = [q, k, v, dy, *masks, *saved, *settings, "BNSD", 0, 3, OUT, OUT, OUT, None]
    yield "FlashAttentionScoreGrad", arguments, (ds @ K, ds.swapaxes(2, 3) @ Q, p.swapaxes(2, 3) @ DY)
    arguments = [q, [k], [v], None, compressed, *[None] * 12, 2, 0.25, 9, 0, "BNSD", 0, 4, 0, 0, 0, True, OUT, OUT]
    yield "FusedInferAttentionScore", arguments, (y, np.log(np.exp(scores).sum(-1, keepdims=True)))
    keys, values = data(2, 2, 128, 16), data(4, 128, 16).reshape(2, 2, 128, 16)
    paged = [q, [keys], [values], None, None, None, [5], *[None] * 7, np.int32([[1]]), None, None, 2, 0.25, 0, 0]
    K, V = wide(keys[1:, :, :5], values[1:, :, :5])
    expected = softmax(Q @ K.swapaxes(2, 3) / 4) @ V
    yield "FusedInferAttentionScore", [*paged, "BNSD", 0, 0, 0, 128, 0, False, OUT, None], expected


def rows():
    x, other, gamma = data(3, 8), data(8, 3).T, data(8)
    X, OTHER, GAMMA = wide(x, other, gamma)
    rstd, sum_rstd = ((each**2).mean(-1, keepdims=True) ** -0.5 for each in (X, X + OTHER))
    yield "RmsNorm", [x, gamma, 1e-6, OUT, OUT], (X * rstd * GAMMA, rstd)
    yield "AddRmsNorm", [x, other, gamma, 1e-6, OUT, OUT, OUT], ((X + OTHER) * sum_rstd * GAMMA, sum_rstd, X + OTHER)
    mean, rstd = X.mean(-1, keepdims=True), 1 / X.std(-1, keepdims=True)
    yield "LayerNorm", [x, [8], gamma, None, 1e-6, OUT, OUT, OUT], ((X - mean) * rstd * GAMMA, mean, rstd)
    yield "LayerNormWithImplMode", [x, [3, 8], None, other, 0, OUT, None, None, 0], (X - X.mean()) / X.std() + OTHER
    yield "Softmax", [x, 0, OUT], softmax(X.T).T
    yield "SwiGlu", [x, -1, OUT], X[:, :4] / (1 + np.exp(-X[:, :4])) * X[:, 4:]
    turned = np.stack([-X[:, 1::2], X[:, ::2]], -1).reshape(3, 8)
    yield "RotaryPositionEmbedding", [x, other, gamma, 1, OUT], X * OTHER + turned * GAMMA
    yield "Gelu", [x, OUT], gelu(X)
    yield "GeluV2", [x, 1, OUT], gelu(X)
    yield "Relu", [x, OUT], np.maximum(X, 0)
    yield "LeakyRelu", [x, 0.25, OUT], np.maximum(X, X / 4)
    yield "Sigmoid", [x, OUT], 1 / (1 + np.exp(-X))
    yield "Silu", [x, OUT], X / (1 + np.exp(-X))
    step = abs(X * GAMMA).max(-1) / 127
    yield "DynamicQuant", [x, gamma, OUT, OUT], (np.rint(X * GAMMA / step[:, None]), step)


CALLS = [*products(), *quantized(), *attention(), *rows()]
each_call = pytest.mark.parametrize(("name", "arguments", "expected"), CALLS, ids=[call[0] for call in CALLS])


def listed(result):
    return result if isinstance(result, tuple) else (result,)


def test_no_operator_is_left_out():
    assert {call[0] for call in CALLS} | set(DIRECT) == set(aclnn.OPERATORS)


@each_call
def test_each_gives_its_formula_and_writes_it(name, arguments, expected):
    results = listed(aclnn.run(name, *arguments))
    for result, exact in zip(results, listed(expected), strict=True):
        assert result.shape == exact.shape and abs(oracle.values(result) - exact).max() <= 2**-9 * abs(exact).max()
    memory = [np.zeros_like(result) for result in results]
    unused, given = iter(memory), dict(zip(aclnn.parameters(name), arguments, strict=True))
    for key in aclnn.outputs(name):
        if given[key] is not None:
            given[key] = [next(unused)] if isinstance(given[key], list) else next(unused)
    both_calls(name, given.values())
    for written, result in zip(memory, results, strict=True):
        oracle.assert_same(written, result)


@each_call
def test_each_is_judged_as_the_operator_under_it(name, arguments, expected):
    results = aclnn.run(name, *arguments)
    assert cubesim.diagnose(results, aclnn.run, name, *arguments).verdict == "exact"
    wrong = [np.roll(result, 1, -1) if index == 0 else result for index, result in enumerate(listed(results)[::-1])]
    wrong[0].flat[0] = 100
    wrong = tuple(wrong[::-1]) if isinstance(results, tuple) else wrong[0]
    assert cubesim.diagnose(wrong, aclnn.run, name, *arguments).verdict == "bug"


@each_call
def test_a_wrong_argument_gets_a_status_code(name, arguments, expected):
    for index, key in enumerate(aclnn.parameters(name)):
        if key in ("softmaxOutOut", "softmaxInOptional"):  # reserved by the vendor
            continue
        refusals = [(junk, INVALID) for junk in ("text", object(), [[1], [1, 2]])]
        if key not in aclnn.optional(name):
            refusals.append((None, NULL))
        for junk, status in refusals:
            assert first_call(name, [*arguments[:index], junk, *arguments[index + 1 :]]).status == status, (key, junk)
            assert aclnn.aclGetRecentErrMsg()


def test_what_is_not_modelled_is_named():
    name, arguments, _ = next(attention())
    for key, value in (("keepProb", 0.9), ("sparseMode", 6), ("dropMaskOptional", np.ones(8, np.uint8))):
        changed = dict(zip(aclnn.parameters(name), arguments, strict=True)) | {key: value}
        with pytest.raises(CubeSimError, match=key.removesuffix("Optional")):
            aclnn.run(name, *changed.values())


def test_a_packed_operand_is_read_when_the_executor_runs():
    a, out = np.zeros((1, 1), np.int32), np.zeros((1, 1), np.int32)
    executor = first_call("QuantMatmulV3", [a, a, scales(1), None, None, False, True, out]).executor
    a[...] = 0x21
    assert aclnn.aclnnQuantMatmulV3(None, 0, executor) == 0 and out == 5


@pytest.mark.parametrize("name", ["Matmul", "Addmv"])
def test_a_cause_is_found_through_the_call(name):
    a, b = data(100, 200), data(200, 160)
    arguments = [a, b, OUT, 0] if name == "Matmul" else [np.float16(0), a, b[:, 0], 1, 0, OUT, 0]
    device = cast(cubesim.mmad(a, b), "fp16", rounding="truncate")
    diagnosis = cubesim.diagnose(device if name == "Matmul" else device[:, 0], aclnn.run, name, *arguments)
    assert diagnosis.cause == "truncated_output"
