"""The vector unit: instructions, reductions and the epilogues built from them.

Operands broadcast. The working type is the arrays' common dtype if that is float16, bfloat16 or float32, and
otherwise float32. Python numbers are rounded once to it. `out_dtype` is one more cast of the result.
"""

from cubesim.ops.vector.instructions import (
    add,
    divide,
    exp,
    gelu,
    leaky_relu,
    ln,
    maximum,
    minimum,
    mul,
    mul_add,
    reduce_max,
    reduce_sum,
    relu,
    sigmoid,
    silu,
    sqrt,
    sub,
    tanh,
)

__all__ = [
    "add", "divide", "exp", "gelu", "leaky_relu", "ln", "maximum", "minimum", "mul", "mul_add",
    "reduce_max", "reduce_sum", "relu", "sigmoid", "silu", "sqrt", "sub", "tanh",
]  # fmt: skip
