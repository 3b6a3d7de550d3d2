import numpy as np
import pytest

import cubesim
from cubesim import CubeSimError, aclnn, cast
from cubesim.aclnn import Output
from tests.oracles import exact as oracle

NULL, INVALID, NO_KERNEL, INNER_NULL = 161001, 161002, 361001, 561103
DIRECT = [
    *("Convolution", "ConvDepthwise2d", "ConvolutionBackward", "Matmul", "Mm", "BatchMatMul", "Addmm", "InplaceAddmm"),
    *("Lerp", "Lerps", "InplaceLerp", "InplaceLerps", "DynamicMxQuant", "DynamicMxQuantV2", "DynamicMxQuantV3"),
]


def data(*shape, dtype="float16"):
    return cast(np.random.default_rng(shape).standard_normal(shape), dtype)


def blank(*shape, dtype="float16"):
    return cast(np.full(shape, np.nan), dtype)


def first_call(name, arguments, chip=None):
    return getattr(aclnn, f"aclnn{name}GetWorkspaceSize")(*arguments, chip=chip)


def both_calls(name, arguments, chip=None):
    status, size, executor = first_call(name, arguments, chip)
    assert status == 0, aclnn.aclGetRecentErrMsg()
    assert getattr(aclnn, f"aclnn{name}")(bytearray(size), size, executor, None) == 0


def valid(name, **changes):
    """A good call's arguments, by the vendor's names."""
    window = {"stride": [2, 1], "padding": [1, 0], "dilation": [1, 2]}
    grouping = {"transposed": False, "outputPadding": [0, 0], "groups": 2}
    x, w, y, c = data(2, 4, 7, 8), data(6, 2, 3, 2), blank(2, 6, 4, 6), data(4, 3)
    product, ends = {"mat1": data(4, 20), "mat2": data(20, 3), "beta": 0.5, "alpha": 3}, {"end": data(3)}
    table = {
        "Convolution": {"input": x, "weight": w, "bias": data(6), **window, **grouping, "output": y, "cubeMathType": 0},
        "ConvDepthwise2d": {
            "self": x, "weight": data(8, 1, 3, 2), "kernelSize": [3, 2], "bias": data(8), **window,
            "out": blank(2, 8, 4, 6), "cubeMathType": 0,
        },
        "ConvolutionBackward": {
            "gradOutput": data(*y.shape), "input": x, "weight": w, "biasSizes": [6], **window, **grouping,
            "outputMask": [True] * 3, "cubeMathType": 0,
            "gradInput": blank(*x.shape), "gradWeight": blank(*w.shape), "gradBias": blank(6),
        },
        "Matmul": {"self": data(2, 4, 20), "mat2": data(20), "out": blank(2, 4), "cubeMathType": 0},
        "Mm": {"self": data(4, 20), "mat2": data(20, 3), "out": blank(4, 3), "cubeMathType": 0},
        "BatchMatMul": {"self": data(1, 4, 20), "mat2": data(2, 20, 3), "out": blank(2, 4, 3), "cubeMathType": 0},
        "Addmm": {"self": c, **product, "out": blank(4, 3), "cubeMathType": 0},
        "InplaceAddmm": {"selfRef": c, **product, "cubeMathType": 0},
        "Lerp": {"self": c, **ends, "weight": data(4, 1), "out": blank(4, 3)},
        "Lerps": {"self": c, **ends, "weight": 0.3, "out": blank(4, 3, dtype="float64")},
        "InplaceLerp": {"selfRef": c, **ends, "weight": data(4, 1)},
        "InplaceLerps": {"selfRef": c, **ends, "weight": 0.3},
    }  # fmt: skip
    quantize = {"x": data(2, 72), "axis": -1, "roundModeOptional": None, "dstType": 36, "blocksize": 32, "scaleAlg": 1}
    codes = {"yOut": blank(2, 72, dtype="e4m3"), "mxscaleOut": blank(2, 2, 2, dtype="e8m0")}
    table["DynamicMxQuant"] = quantize | codes
    table["DynamicMxQuantV2"] = quantize | {"dstTypeMax": 0} | codes
    table["DynamicMxQuantV3"] = quantize | {"dstTypeMax": 0, "maxLowBound": 900.0} | codes
    assert changes.keys() <= table[name].keys()
    return table[name] | changes


def by_operator(name, a):
    """The same call through cubesim's own API."""
    start, window = a.get("self", a.get("selfRef")), [a.get(key) for key in ("stride", "padding", "dilation")]
    if "Mx" in name:
        result = cubesim.mx_quantize(a["x"], "e4m3", scale_alg=1, max_low_bound=a.get("maxLowBound", 0))
        return result.elements, result.scales
    if "Lerp" in name:
        return [cubesim.lerp(start, a["end"], a["weight"])]
    if "Addmm" in name:
        return [cubesim.addmm(start, a["mat1"], a["mat2"], beta=0.5, alpha=3)]
    if name == "ConvolutionBackward":
        return cubesim.conv_backward(a["gradOutput"], a["input"], a["weight"], *window, 2)
    if "Conv" in name:
        return [cubesim.conv2d(a.get("input", start), a["weight"], a["bias"], *window, a.get("groups", 4))]
    return [cubesim.matmul(start, a["mat2"])]


@pytest.mark.parametrize("name", DIRECT)
def test_the_two_calls_write_the_operators_result_and_nothing_else(name):
    arguments = valid(name)
    assert tuple(arguments) == aclnn.parameters(name)
    expected = by_operator(name, arguments)
    both_calls(name, arguments.values())
    written = [key for key in arguments if key in aclnn.outputs(name) or key == "selfRef"]
    for key, result in zip(written, expected, strict=True):
        oracle.assert_same(arguments[key], result)
    for key, before in valid(name).items():
        assert key in written or np.array_equal(arguments[key], before)


@pytest.mark.parametrize("name", DIRECT)
def test_planning_reads_and_writes_no_data(name):
    arguments = valid(name)
    inputs = {key: x for key, x in arguments.items() if isinstance(x, np.ndarray) and key not in aclnn.outputs(name)}
    for x in inputs.values():
        x[...] = 7
    executor = first_call(name, arguments.values()).executor
    assert all((x == 7).all() for x in inputs.values())
    for key, x in inputs.items():
        x[...] = valid(name)[key]
    result = executor.call.run()
    oracle.assert_same(result[0] if isinstance(result, tuple) else result, by_operator(name, valid(name))[0])


@pytest.mark.parametrize("name", DIRECT)
def test_every_required_argument_is_checked_for_null(name):
    for key in valid(name).keys() - {"bias", "outputPadding", "biasSizes", "roundModeOptional"}:
        assert first_call(name, valid(name, **{key: None}).values()) == (NULL, 0, None)
        assert key in aclnn.aclGetRecentErrMsg()


@pytest.mark.parametrize("name", DIRECT)
def test_no_wrong_argument_gets_past_the_status_code(name):
    for key in valid(name).keys() - {"transposed", "outputPadding"}:
        for junk in ("text", object(), np.zeros((9, 9, 9), np.int16), [[1], [1, 2]]):
            assert first_call(name, valid(name, **{key: junk}).values()).status == INVALID, (key, junk)
            assert aclnn.aclGetRecentErrMsg()


def read_only(x):
    x.flags.writeable = False
    return x


TRANSPOSED = {"transposed": True, "weight": data(4, 3, 3, 2), "output": blank(2, 6, 13, 10)}


@pytest.mark.parametrize(
    ("name", "changes", "status", "message"),
    [
        ("Convolution", TRANSPOSED | {"outputPadding": None}, NULL, "outputPadding"),
        ("Convolution", {"stride": 2}, INVALID, "stride must be a list of length 2"),
        ("Convolution", {"padding": [1, 1, 1]}, INVALID, "2 or 4"),
        ("Convolution", {"input": data(4, 7, 8)}, INVALID, "stride must be a list of length 1"),
        ("Convolution", {"output": blank(2, 6, 4, 5)}, INVALID, "output must have shape (2, 6, 4, 6)"),
        ("Convolution", {"cubeMathType": 5}, INVALID, "cube_math_type"),
        ("Convolution", {"input": data(2, 4, 7, 8, dtype="float64")}, INVALID, "input is float64"),
        ("Convolution", {"input": data(2, 4, 7, 8, dtype="hifloat8")}, INNER_NULL, "hifloat8"),
        ("Convolution", TRANSPOSED | {"output": blank(2, 6, 13, 10, dtype="fp32")}, NO_KERNEL, "no kernel"),
        ("Convolution", TRANSPOSED | {"output": blank(2, 6, 13, 9, dtype="fp32")}, INVALID, "must have shape"),
        ("ConvDepthwise2d", {"kernelSize": [2, 3]}, INVALID, "kernelSize"),
        ("ConvDepthwise2d", {"padding": [1, 1, 0, 0]}, INVALID, "list of length 2"),
        ("ConvDepthwise2d", {"bias": data(8, dtype="fp32")}, INVALID, "bias is float32"),
        ("ConvolutionBackward", {"biasSizes": [5]}, INVALID, "biasSizes"),
        ("ConvolutionBackward", {"gradWeight": blank(6)}, INVALID, "gradWeight must have shape"),
        ("Mm", {"self": data(1, 4, 20)}, INVALID, "rank 2"),
        ("Mm", {"self": data(4, 20, dtype="int8")}, INVALID, "self is int8"),
        ("Mm", {"out": read_only(blank(4, 3))}, INVALID, "read-only"),
        ("Mm", {"out": blank(4, 3).astype(">f2")}, INVALID, "byte order"),
        ("Mm", {"out": [[0.0] * 3] * 4}, INVALID, "array or a tensor"),
        ("Mm", {"out": Output((3, 4))}, INVALID, "must have shape"),
        ("BatchMatMul", {"self": data(4, 20)}, INVALID, "rank 3"),
        ("Matmul", {"self": data(1, 1, 1, 1, 1, 1, 20)}, INVALID, "rank 1 to 6"),
        ("InplaceAddmm", {"selfRef": data(3)}, INVALID, "must have shape (4, 3)"),
        ("Lerp", {"weight": 0.5}, INVALID, "weight"),
        ("Lerp", {"out": blank(4, 3, dtype="fp32")}, INVALID, "out is float32"),
        ("InplaceLerps", {"selfRef": data(1)}, INVALID, "shape"),
        ("DynamicMxQuant", {"dstType": 1}, INVALID, "36 (float8_e4m3fn)"),
        ("DynamicMxQuant", {"roundModeOptional": "floor"}, INVALID, "floor"),
        ("DynamicMxQuant", {"mxscaleOut": np.zeros((2, 3), np.uint8)}, INVALID, "(2, 2, 2)"),
    ],
)
def test_status_codes(name, changes, status, message):
    assert first_call(name, valid(name, **changes).values(), "950") == (status, 0, None)
    assert message in aclnn.aclGetRecentErrMsg()
    assert aclnn.aclGetRecentErrMsg() is None
    with pytest.raises(CubeSimError) as refusal:
        aclnn.run(name, *valid(name, **changes).values(), chip="950")
    assert refusal.value.status == status


def test_calls_that_do_not_fit():
    executor = first_call("Mm", valid("Mm").values()).executor
    assert (aclnn.aclnnMm(None, 0, None, None), aclnn.aclnnMatmul(None, 0, executor, None)) == (NULL, INVALID)
    assert first_call("DynamicMxQuant", valid("DynamicMxQuant").values(), "910b").status == INVALID
    assert "950" in aclnn.aclGetRecentErrMsg()
    with pytest.raises(CubeSimError, match="self, mat2, out, cubeMathType"):
        aclnn.run("aclnnMm", 1, 2)
    with pytest.raises(CubeSimError, match="BatchMatMul"):
        aclnn.run("Sort")


def test_the_output_tensor_decides_the_last_rounding():
    a, b, out = np.array([[2048, 1]], "f2"), np.ones((2, 1), "f2"), blank(1, 1, dtype="fp32")
    assert aclnn.run("Mm", a, b, out, 0) is out and out == 2049
    assert aclnn.run("Mm", a, b, Output(), 0) == 2048
    window = [1], [0], [1], False, None, 1
    assert aclnn.run("Convolution", a[None], b.T[None], None, *window, Output(dtype="fp32"), 0) == 2048
    dy, mask, wide = np.ones((1, 1, 2), "f2"), [False, True, True], Output(dtype="fp32")
    gradients = aclnn.run("ConvolutionBackward", dy, a[None], b[:1, None], None, *window, mask, 0, None, wide, wide)
    assert (gradients.dx, gradients.dw.item(), gradients.dbias.dtype) == (None, 2049, np.float32)


def test_depthwise_never_becomes_a_matmul():
    """A tie in HF32, which convolutions round to even and matmuls away from zero."""
    x, w, window = np.full((1, 1, 1, 1), 1 + 2.0**-12, "f4"), np.ones((1, 1, 1, 1), "f4"), ([1, 1], [0, 0], [1, 1])
    assert aclnn.run("ConvDepthwise2d", x, w, [1, 1], None, *window, Output(), 3) == 1
    assert aclnn.run("Convolution", x, w, None, *window, False, None, 1, Output(), 3) == 1 + 2.0**-11


def test_strided_overlapping_and_empty_outputs():
    a, memory = data(8, 8), blank(8, 16)
    expected = cubesim.matmul(a, a)
    both_calls("Mm", (a, a, memory.T[::2], 0))
    oracle.assert_same(memory.T[::2], expected)
    assert np.isnan(memory[:, 1::2]).all()
    both_calls("Mm", (a, a, a, 0))
    oracle.assert_same(a, expected)
    both_calls("Mm", (a[:0], a, a[:0], 0))
    both_calls("Mm", (a[:, :0], a[:0], a, 0))
    assert not a.any()
    both_calls("Convolution", valid("Convolution", input=data(0, 4, 7, 8), output=blank(0, 6, 4, 6)).values())


def test_fp4_comes_packed_in_a_byte_tensor():
    x, y, scales = cast([[1, -6] + [0] * 30], "bf16"), np.ones((1, 16), np.uint8), np.ones((1, 1, 2), np.uint8)
    both_calls("DynamicMxQuant", (x, -1, "rint", 40, 32, 0, y, scales))
    assert (y.tolist(), scales.tolist()) == ([[0xF2] + [0] * 15], [[[127, 0]]])


def test_torch_tensors_are_written_in_place():
    torch = pytest.importorskip("torch")
    a, out = torch.full((2, 3), 1.5, dtype=torch.bfloat16), torch.zeros(2, 2, dtype=torch.bfloat16)
    both_calls("Mm", (a, a.T, out.T, 0))
    both_calls("InplaceLerps", (out, torch.zeros_like(out), torch.tensor(0.5)))
    assert out.tolist() == [[3.375] * 2] * 2
    assert first_call("Mm", (a, a.T, out[:1].expand(2, 2), 0)).status == INVALID
