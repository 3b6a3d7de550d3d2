"""The vector unit: instructions, reductions, activations, and the stock operators that work on rows.

Operands broadcast. The working type is the arrays' common dtype if that is float16, bfloat16 or float32, and
otherwise float32. Python numbers are rounded once to it. `out_dtype` is one more cast of the result.
"""

from cubesim.ops.vector.activations import erf, exp2, gelu, leaky_relu, log2, relu, rsqrt, sigmoid, silu, tanh
from cubesim.ops.vector.cumsum import cumsum
from cubesim.ops.vector.instructions import (
    abs,
    add,
    clip,
    divide,
    exp,
    ln,
    maximum,
    minimum,
    mul,
    mul_add,
    neg,
    reciprocal,
    round,
    sqrt,
    sub,
    where,
)  # fmt: skip
from cubesim.ops.vector.norms import add_rms_norm, layer_norm, rms_norm
from cubesim.ops.vector.paired import rotary, swiglu
from cubesim.ops.vector.reductions import mean, reduce_max, reduce_min, reduce_sum, sum
from cubesim.ops.vector.softmax import log_softmax, softmax

__all__ = [  # noqa: RUF022
    "add", "sub", "mul", "mul_add", "divide", "reciprocal", "sqrt", "exp", "ln",
    "maximum", "minimum", "clip", "abs", "neg", "round", "where",
    "relu", "leaky_relu", "sigmoid", "silu", "gelu", "tanh", "erf", "rsqrt", "exp2", "log2",
    "reduce_sum", "reduce_max", "reduce_min", "sum", "mean", "cumsum",
    "rms_norm", "add_rms_norm", "layer_norm", "softmax", "log_softmax", "swiglu", "rotary",
]  # fmt: skip
