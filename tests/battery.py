"""One call or more of every operator, on ragged shapes and awkward values. Run it to print each result's digest."""

import hashlib
import json
from pathlib import Path

import numpy as np

import cubesim
from cubesim import Fused, MXArray, TwoStep, cast, get_chip, vector
from cubesim.formats.catalog import get_format
from cubesim.ops.plan import OPERATORS
from cubesim.testing.samples import boundary_values, sample
from tests.ops.vector import calls as vector_calls

# What release 0.1.0 gave. A call whose default has since changed passes the option that gives the old arithmetic.
RELEASED = json.loads(Path(__file__).with_name("battery_0.1.0.json").read_text(encoding="utf-8"))


def data(dtype, *shape, kind="ties"):
    return sample(kind, get_format(dtype), shape, len(shape) + sum(shape))


def spiked(dtype, *shape):
    """With zeros, subnormals, the largest values, Inf and NaN at the start."""
    x, edges = data(dtype, *shape), boundary_values(get_format(dtype), specials=True)
    x.reshape(-1)[: len(edges)] = edges
    return x


def _mx(dtype, rows):
    scales = np.random.default_rng(rows).integers(118, 136, (rows, 2, 2), np.uint8)
    return MXArray(data(dtype, rows, 100, kind="normal"), scales)


def calls():
    """`(name, function, args, kwargs)`."""
    for dtype, chip, kind in [
        ("fp16", "910b", "ties"),
        ("fp32", "910b", "wide"),
        ("fp32", "950", "extreme"),
        ("e5m2", "950", "extreme"),
        ("int4", "910b", "normal"),
        ("bf16", get_chip(accumulation="exact", saturate=True), "extreme"),
        ("bf16", get_chip(accumulation=TwoStep(8)), "wide"),
        ("bf16", get_chip(accumulation=Fused(3, "truncate")), "subnormal"),
    ]:
        operands = data(dtype, 13, 70, kind=kind), data(dtype, 70, 32, kind=kind)
        yield f"mmad {dtype} {kind}", cubesim.mmad, operands, {"chip": chip}
    operands = data("fp16", 13, 70), data("fp16", 70, 32)
    yield "mmad as Hopper", cubesim.mmad, operands, {"chip": get_chip(accumulation="hopper")}

    a, b, bias = spiked("fp16", 13, 300), data("fp16", 300, 35), data("fp16", 35)
    yield "matmul", cubesim.matmul, (a, b, bias), {}
    yield "matmul in whole tiles", cubesim.matmul, (a[:12], data("fp16", 300, 64)), {"out_dtype": "fp32"}
    yield "matmul by K = 1", cubesim.matmul, (a[:, :1], b[:1]), {}
    yield "matmul split", cubesim.matmul, (a, b), {"schedule": cubesim.schedules.Slices(64)}
    yield "addmm", cubesim.addmm, (data("fp16", 13, 35), a, b), {"alpha": 0.3, "beta": 2}
    yield "linear", OPERATORS["linear"], (a, b.T, bias), {}
    yield "linear of one row", OPERATORS["linear"], (a[:1, :288], data("fp16", 40, 288)), {}
    for name in ("baddbmm", "addbmm"):
        yield name, OPERATORS[name], (bias, a.reshape(13, 2, 150).swapaxes(0, 1), b.reshape(2, 150, 35)), {}
    yield "grouped_matmul", cubesim.grouped_matmul, (a, data("fp16", 2, 300, 35), [5, 13]), {}
    yield "mx_matmul fp8", cubesim.mx_matmul, (_mx("e5m2", 7), _mx("e5m2", 32).mT), {}
    yield "mx_matmul fp4", cubesim.mx_matmul, (_mx("e2m1", 7), _mx("e2m1", 32).mT), {}

    a8, b8 = data("int8", 13, 72, kind="normal"), data("int8", 35, 72, kind="normal")
    scale, acc = data("fp32", 35, kind="positive") / 64, data("int32", 13, 35)
    yield "sparse_matmul", cubesim.sparse_matmul, (a8, cubesim.sparse_compress(b8, prune=True), acc[0]), {}
    yield "quant_matmul", cubesim.quant_matmul, (a8, b8.T), {"b_scale": scale}
    yield "fixpipe", cubesim.fixpipe, (acc, "fp16"), {"scale": scale}

    for rank in (1, 2, 3):
        x, w = spiked("fp16", 2, 18, *(3, 6, 9)[-rank:]), data("fp16", 18, 18, *(2, 3, 3)[-rank:])
        for name in (f"conv{rank}d", f"conv_transpose{rank}d"):
            yield name, OPERATORS[name], (x, w, bias[:18]), {"stride": 3 - rank or 1, "padding": 1}
    x, w = data("fp32", 2, 8, 6, 18), data("fp32", 32, 8, 3, 3)
    yield "conv2d HF32", cubesim.conv2d, (x, w), {"cube_math_type": 3}
    yield "conv_backward", cubesim.conv_backward, (data("fp32", 2, 32, 4, 16), x, w), {"cube_math_type": 3}

    q, k = data("fp16", 1, 2, 13, 32), data("fp16", 1, 2, 35, 32)
    yield "attention", cubesim.attention, (q, k, k), {"causal": True}
    yield "attention_backward", OPERATORS["attention_backward"], (q, q, k, k), {}
    latent = data("fp16", 1, 13, 32), data("fp16", 1, 13, 16), data("fp16", 3, 16, 32), data("fp16", 3, 16, 16)
    yield "mla", cubesim.mla, (*latent, [[2, 0, 1]], [35]), {}

    x, y = spiked("fp32", 3, 37), data("fp32", 37, kind="wide")
    yield "lerp", cubesim.lerp, (x, y, x[::-1]), {}
    yield "mul_add", vector.mul_add, (x, y, x[::-1]), {"chip": "950"}
    yield "atomic_add", cubesim.atomic_add, (x, x[::-1]), {}
    for name in ("add", "sub", "mul", "divide", "maximum", "minimum"):
        yield name, OPERATORS[name], (x, y), {}
    for name in ("sqrt", "exp", "ln", "relu", "leaky_relu", "sigmoid", "silu", "gelu", "tanh"):
        yield name, OPERATORS[name], (x,), {}
    for name in ("reduce_sum", "reduce_max"):
        yield name, OPERATORS[name], (x,), {}
    for dtype in ("fp16", "bf16", "e4m3", "hifloat8", "int8"):
        yield f"cast {dtype}", cast, (x, dtype), {}
    yield "mx_quantize", cubesim.mx_quantize, (x, "e4m3"), {}
    yield from vector_calls.calls(spiked, data)


def digest(result):
    """Of every bit, those of NaNs too."""
    parts = (result.elements, result.scales) if isinstance(result, MXArray) else result
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]


def digests():
    return {name: digest(function(*args, **kwargs)) for name, function, args, kwargs in calls()}


if __name__ == "__main__":
    print(json.dumps(digests(), indent=0))
