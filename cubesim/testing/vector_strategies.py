"""Hypothesis strategies for the vector unit's operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from cubesim import vector
from cubesim.errors import invalid
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.ops.plan import Operator
from cubesim.ops.vector.dynamic_quant import dynamic_quant
from cubesim.ops.vector.quantize import quantize
from cubesim.testing.drawing import Problem, arrays, extents, one_of

_OPERATORS = {name: getattr(vector, name) for name in vector.__all__}
_OPERATORS |= {"dynamic_quant": dynamic_quant, "quantize": quantize}
_STOCK = ("rms_norm", "add_rms_norm", "layer_norm", "softmax", "swiglu", "rotary", "dynamic_quant")
_PER_COLUMN = ("gamma", "beta", "smooth", "scale", "offset")
_OPTIONS = {
    "eps": st.sampled_from([1e-6, 1e-5, 0.25]),
    "mode": st.sampled_from(["half", "interleave"]),
    "approximate": st.sampled_from(["tanh", "none"]),
    "divide": st.sampled_from([True, False]),
}


@st.composite
def vector_problems(
    draw: st.DrawFn,
    ops: Operator | str | Sequence[Operator | str] = _STOCK,
    *,
    dtypes: Any = ("float16", "bfloat16", "float32"),
    chips: ChipLike | Sequence[ChipLike] = ("910b", "950"),
    max_rows: int = 50,
    max_length: int = 4200,
    **values: Any,
) -> Problem:
    """A call on [rows, length] arrays of any of `ops`: operators of `cubesim.vector`, `dynamic_quant` or `quantize`.

    By default they are the norms, softmax, swiglu, rotary and dynamic_quant. Lengths straddle the 64-value register and
    powers of two. Other keywords (`kinds`, `boundaries`, `specials`) go to `arrays`.
    """
    chosen = draw(one_of(ops, "ops"))
    op = _OPERATORS.get(getattr(chosen, "__name__", chosen))
    if op is None:
        raise invalid(f"ops must be among {', '.join(_OPERATORS)}, got {chosen!r}")
    dtype, chip = draw(one_of(dtypes, "dtypes")), draw(one_of(chips, "chips"))
    rows, length = draw(extents(max_rows)), draw(extents(max_length, tile=64))
    if op in (vector.swiglu, vector.rotary):
        length = max(2, length - length % 2)

    args: list[np.ndarray] = []
    kwargs: dict[str, Any] = {"chip": chip}
    for name, parameter in op.__signature__.parameters.items():
        shape = (length,) if name in _PER_COLUMN else (rows, length)
        if parameter.default is parameter.empty:
            args.append(draw(arrays(dtype, shape, **values)))
        elif name in _PER_COLUMN and draw(st.booleans()):
            kwargs[name] = draw(arrays(dtype, shape, **values))
        elif name in _OPTIONS:
            kwargs[name] = draw(_OPTIONS[name])
        elif name == "dtype":
            kwargs[name] = draw(st.sampled_from([each.name for each in get_chip(chip).vector.quantized_formats]))
        elif name == "symmetric" and kwargs["dtype"].startswith("int"):
            kwargs[name] = draw(st.sampled_from([True, False]))
    return Problem(op, tuple(args), kwargs)
