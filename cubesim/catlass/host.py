"""The host's side of an example: its random draws and the arithmetic of its goldens.

Where upstream leaves the last bits to a BLAS or a maths library, sums run in ascending order and functions are
rounded from float64, so that a seed gives the same files on every machine.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from cubesim.formats.arrays import allocate
from cubesim.formats.blocks import blocks, chunks
from cubesim.formats.catalog import FLOAT32, Format, Rounding
from cubesim.formats.codec import decode, encode
from cubesim.formats.convert import cast, widen
from cubesim.formats.rounding import round_to
from cubesim.hardware.accumulation import TwoStep
from cubesim.hardware.lookup import get_chip
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import F32, Value, copysign, maximum, where
from cubesim.ops.matmul.mmad import mmad

# Products of 16-bit operands are exact in float32, so a fused chain is the same sum, and much faster.
FUSED = get_chip("910b", accumulation="fma")
UNFUSED = get_chip("910b", accumulation=TwoStep(1))

# NumPy cannot be interrupted within a call, and each step of a formula takes a new array.
ELEMENTS_AT_ONCE = 1 << 18


def sequential_sum(a: np.ndarray, b: np.ndarray, start: np.ndarray | None = None) -> np.ndarray:
    """A C++ loop's `a @ b`: one float32 accumulator that takes one rounded product at a time."""
    return mmad(a, b, start, chip=UNFUSED if a.dtype == np.float32 else FUSED)


def blas_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A script's float32 `a @ b`."""
    return mmad(single(a), single(b), chip=FUSED)


def integer_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The exact `a @ b`, rounded to float32."""
    return single(mmad(a, b, chip=FUSED))


def single(x: np.ndarray) -> np.ndarray:
    return cast(x, FLOAT32) if x.dtype.kind == "i" else widen(x, FLOAT32)


def piecewise(formula: Callable[..., np.ndarray], *arrays: np.ndarray, out: np.ndarray) -> np.ndarray:
    """`out = formula(*arrays)`, for a formula that works element by element. `out` may be one of the arrays."""
    for chunk in chunks(out.shape, limit=ELEMENTS_AT_ONCE):
        out[chunk] = formula(*(np.broadcast_to(x, out.shape)[chunk] for x in arrays))
    return out


def libm(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return cast(function(widen(x)), FLOAT32)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + libm(np.exp, -x))


def softmax(scores: np.ndarray) -> np.ndarray:
    weights = libm(np.exp, scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def drawn(sample: Callable[[int], Any], format: Format, *shape: int) -> np.ndarray:
    """`sample(count)` rounded to `format`, a piece at a time, which leaves the stream as one large draw would."""
    out = allocate(shape, format, "an input")
    flat = out.reshape(-1)
    for part in blocks(flat.size, ELEMENTS_AT_ONCE):
        flat[part] = cast(sample(part.stop - part.start), format)
    return out


def normal(rng: np.random.Generator, format: Format, *shape: int, scale: float = 1, shift: float = 0) -> np.ndarray:
    """Stands in for the generators' PyTorch draws: the same distribution, but other numbers."""
    return drawn(lambda count: rng.standard_normal(count, np.float32) * scale + shift, format, *shape)


def uniform(rng: np.random.RandomState, format: Format, *shape: int) -> np.ndarray:
    return drawn(lambda count: rng.uniform(-1, 1, count), format, *shape)


def nearest_code(x: np.ndarray, format: Format) -> np.ndarray:
    """The generators' table search on float32 `x`: clamped, ties toward zero, and never -0."""
    return elementwise(_nearest_code, (format,), [x], allocate(x.shape, format))


def _nearest_code(format: Format, code: Value) -> Value:
    x = decode(code, FLOAT32)
    # One float32 step toward zero moves a tie below it, and moves nothing else past one.
    smaller = copysign(maximum(abs(x).bits - 1, 0).view(F32), x)
    value = round_to(smaller, format, Rounding.AWAY, saturate=True)
    return encode(where(value == 0, 0, value), format)
