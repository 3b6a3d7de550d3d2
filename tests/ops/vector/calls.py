"""The battery's calls of the vector operators that came after release 0.1.0."""

from cubesim import cast, to_hf32, vector
from cubesim.ops.vector.dynamic_quant import dynamic_quant
from cubesim.ops.vector.quantize import quantize


def calls(spiked, data):
    """As `(name, operator, args, kwargs)`, from the battery's two makers of arrays."""
    x, row = spiked("fp32", 3, 37), data("fp32", 37, kind="wide")
    yield "to_hf32", to_hf32, (x,), {}
    for name in ("reciprocal", "rsqrt", "abs", "neg", "round", "exp2", "log2", "erf", "reduce_min", "cumsum"):
        yield name, getattr(vector, name), (x,), {}
    yield "where", vector.where, (row > 0, x, row), {}
    yield "clip", vector.clip, (x, -1.0, row), {}

    x, row = spiked("bf16", 3, 150), cast(data("fp32", 150, kind="normal"), "bf16")
    for name in ("sum", "mean", "softmax", "log_softmax", "swiglu"):
        yield name, getattr(vector, name), (x,), {}
    yield "rms_norm", vector.rms_norm, (x, row), {"stats": True}
    yield "add_rms_norm", vector.add_rms_norm, (x, x[::-1], row), {}
    yield "layer_norm", vector.layer_norm, (x, row, row), {"stats": True, "chip": "950"}
    yield "rotary", vector.rotary, (x, row, row[::-1]), {}
    yield "dynamic_quant", dynamic_quant, (x,), {}
    yield "quantize", quantize, (x, row, 3), {}
