"""Small ATK case files."""

import json


def tensor(name, shape, dtype="fp16", values=(-1, 1)):
    return {"name": name, "type": "tensor", "dtype": dtype, "shape": shape, "range_values": values}


def attr(name, value, dtype="int", type="attr"):
    return {"name": name, "type": type, "dtype": dtype, "shape": None, "range_values": value}


def attrs(name, *values):
    return [attr(name, value, type="attrs") for value in values]


def case(id, operator, *inputs):
    return {"id": id, "name": "free text", "aclnn_name": operator, "inputs": list(inputs)}


def product(id, operator="Matmul", a=(4, 20), b=(20, 3), out=(4, 3), dtype="fp16"):
    inputs = tensor("self", a, dtype), tensor("mat2", b, dtype), tensor("out", out, dtype)
    return case(id, operator, *inputs, attr("cubeMathType", 1))


def one_of_each():
    window = attrs("stride", 2, [1, 1]), attrs("padding", 1, 0), attrs("dilation", 1, 1)
    normal = {"name": "nd", "mean": [-100, 100], "std": [1, 25]}
    return [
        case(
            0, "Convolution", tensor("input", [1, 2, 6, 5]), tensor("weight", [3, 2, 3, 3]), tensor("bias", []),
            *window, attr("transposed", False, "bool"), attrs("outputPadding", 0, 0), attr("groups", 1),
            attr("cubeMathType", 0), attr("format", "NCHW", "non_param"),
        ),
        case(
            1, "ConvDepthwise2d", tensor("self", [1, 2, 6, 5]), tensor("weight", [4, 1, 3, 3]),
            attrs("kernelSize", [3], [3]), tensor("bias", [4]), *window, attr("cubeMathType", 3),
        ),
        product(2),
        product(3, "aclnnMm"),
        product(4, "BatchMatMul", (2, 4, 20), (1, 20, 3), (2, 4, 3)),
        case(
            5, "Addmm", tensor("self", [4, 1]), tensor("mat1", [4, 20]), tensor("mat2", [20, 3]),
            attr("beta", 2, "int16", "scalar"), attr("alpha", [0.5, 1.5], "fp32", "scalar"), tensor("out", [4, 3]),
            attr("cubeMathType", 1),
        ),
        case(6, "aclnnLerp", *[tensor("", [3, 2], "bf16", normal)] * 3),
        case(7, "InplaceLerps", tensor("", [9]), tensor("", [9], values=[2]), attr("", 0.25, "fp32", "scalar")),
    ]  # fmt: skip


def write(folder, cases):
    path = folder / "cases.json"
    path.write_text(json.dumps(cases))
    return path
