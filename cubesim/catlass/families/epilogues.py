"""What follows a float product, on the device and in the golden."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cubesim import vector
from cubesim.catlass import host
from cubesim.ops.quant.fixpipe import fixpipe

Step = Callable[..., np.ndarray]


@dataclass(frozen=True)
class Epilogue:
    """`device` takes the float32 product, the operand if it has one, `chip` and `out_dtype`; `host` the first two."""

    device: Step = fixpipe
    host: Step = lambda total, *operand: total
    operand: str = ""  # the axes of one more input: "mn" or "n"
    device_starts_at_operand: bool = False
    host_starts_at_operand: bool = False


def _add(product: np.ndarray, x: np.ndarray, **settings: Any) -> np.ndarray:
    """The product is stored in the output's type before the vector unit reads it."""
    return vector.add(fixpipe(product, **settings), x, **settings)


def _host_gelu(x: np.ndarray) -> np.ndarray:
    return x * host.sigmoid(1.59576912 * (x + 0.044715 * (x * x * x)))


CAST = Epilogue()
ADD = Epilogue(_add, lambda total, x: total + host.single(x), "mn")
CUBE_BIAS = Epilogue(operand="n", device_starts_at_operand=True, host_starts_at_operand=True)
VECTOR_BIAS = Epilogue(_add, operand="n", host_starts_at_operand=True)
RELU = Epilogue(partial(fixpipe, relu=True), lambda total: np.maximum(total, 0))
LEAKY_RELU = Epilogue(partial(vector.leaky_relu, negative_slope=0.1), lambda x: np.where(x < 0, x * 0.1, x))
GELU = Epilogue(vector.gelu, _host_gelu)
SILU = Epilogue(vector.silu, lambda total: total * host.sigmoid(total))
SIGMOID = Epilogue(vector.sigmoid, host.sigmoid)
TANH = Epilogue(vector.tanh, partial(host.libm, np.tanh))
