"""The device's rounding and matrix instruction, to call from your own `@numba.njit` kernels.

Each function also runs as plain Python, with the same bits, so `NUMBA_DISABLE_JIT=1` works for debugging.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload

from cubesim.engine.arithmetic import Recipe
from cubesim.engine.dense import product_for
from cubesim.engine.product import Product
from cubesim.engine.views import Strided
from cubesim.errors import CubeSimError, invalid
from cubesim.formats.arrays import format_of
from cubesim.formats.catalog import FLOAT32, FLOAT64, Format, Rounding, get_format
from cubesim.formats.codec import decode
from cubesim.formats.convert import cast_settings
from cubesim.formats.rounding import Conversion
from cubesim.hardware.lookup import get_chip
from cubesim.hardware.parameters import get_hf32_rounding
from cubesim.jit.elementwise import elementwise
from cubesim.jit.numba_bridge import generating
from cubesim.jit.values import F32, F64, Value, where
from cubesim.ops.precision import Cube

__all__ = ["mmad", "round_to", "to_hf32"]

_FORMATS = {types.float32: FLOAT32, types.float64: FLOAT64}
_STRICT_FLOATS: Any = {"fastmath": False}  # whatever the calling kernel allows
_Steps = tuple[Conversion, ...]


def round_to(x: Any, dtype: str, rounding: str | None = None, saturate: bool = False) -> Any:
    """The value of a float format that `cubesim.cast` rounds a float32 or float64 scalar or array to, in x's own type.

    Under `njit`, all arguments but `x` are constants.
    """
    return _in_python(_round_to_steps, x, dtype, rounding, saturate)


def to_hf32(x: Any, chip: str = "910b", rounding: str | None = None) -> Any:
    """`cubesim.to_hf32` of a scalar or array, in x's own type. Under `njit`, `chip` and `rounding` are constants."""
    return _in_python(_hf32_steps, x, chip, rounding)


def mmad(acc: np.ndarray, a: np.ndarray, b: np.ndarray, dtype: str, chip: str = "910b") -> None:
    """`acc += a @ b` in place, with the bits of `cubesim.mmad`, on 2-D tiles of any strides.

    The tiles are float32, and `a` and `b` are first cast to `dtype`: "fp16", "bf16", "hf32", "fp32" or an 8-bit float.
    With "int8" they are int8, and `acc` is int32.
    """
    if not acc.flags.writeable:
        raise invalid("acc must be writable")
    if np.may_share_memory(a, acc) or np.may_share_memory(b, acc):
        a, b = a.copy(), b.copy()  # as in NumPy, the operands count as they were before the update
    layouts = (acc.shape, acc.strides, acc.dtype), (a.shape, a.strides, a.dtype), (b.shape, b.strides, b.dtype)
    _product(layouts, dtype, chip).run(a, b, acc, acc)


@lru_cache(maxsize=256)
def _product(layouts: tuple[Any, ...], dtype: str, chip: str) -> Product:
    acc, a, b = (Strided(*layout) for layout in layouts)
    if len(acc.shape) != 2 or len(b.shape) != 2 or (a.shape, b.shape[1]) != ((acc.shape[0], b.shape[0]), acc.shape[1]):
        raise invalid(f"mmad takes acc [m, n], a [m, k] and b [k, n], got {acc.shape}, {a.shape} and {b.shape}")
    return product_for(_recipe(acc.dtype, a.dtype, b.dtype, dtype, chip), a, b, acc, acc)


def _recipe(acc: np.dtype, a: np.dtype, b: np.dtype, dtype: str, chip: str) -> Recipe:
    hf32 = dtype.lower() == "hf32"
    format = FLOAT32 if hf32 else get_format(dtype)
    operand = format if format.is_integer else FLOAT32
    cube = Cube.set_up(get_chip(chip), (operand, operand), format, "mmad_hf32_rounding" if hf32 else None)
    accumulator = cube.recipe.arithmetic.accumulator_format
    if (acc, a, b) != (accumulator.dtype, operand.dtype, operand.dtype):
        raise invalid(f"for {dtype}, acc must be {accumulator}, and a and b {operand}; got {acc}, {a} and {b}")
    return cube.recipe


def _round_to_steps(source: Format, dtype: str, rounding: str | None, saturate: bool) -> _Steps:
    _require_float(source)
    _, format, mode, saturates = cast_settings(source, get_format(dtype), rounding, saturate)
    if format.is_integer:
        raise invalid(f"round_to takes a float format, got {format}; use np.rint and a clamp for integers")
    return (Conversion(format, mode, saturates),) if format != FLOAT64 else ()


def _hf32_steps(source: Format, chip_name: str, rounding: str | None) -> _Steps:
    _require_float(source)
    chip = get_chip(chip_name)
    mode = chip.mmad_hf32_rounding if rounding is None else get_hf32_rounding(rounding, "rounding")
    return Conversion(FLOAT32, Rounding.EVEN), chip.hf32(mode)


def _require_float(source: Format) -> None:
    if source not in (FLOAT32, FLOAT64):
        raise invalid(f"x must be float32 or float64, got {source}")


def _formula(steps: _Steps, source: Format, code: Value) -> Value:
    value = decode(code, source)
    for step in steps:
        value = step.apply(value)
        if step.format.taper:  # hifloat8 has no -0
            value = where(value == 0, 0, value)
    return value


def _in_python(find_steps: Callable[..., _Steps], x: Any, *options: Any) -> Any:
    scalar = np.asarray(x)
    source = format_of(scalar, "x")
    return elementwise(_formula, (find_steps(source, *options), source), [scalar], np.empty_like(scalar))[()]


def _rounder(find_steps: Callable[..., _Steps], x: types.Type, *options: Any) -> Any:
    """A numba intrinsic that is the one rounding routine, on one value or on each of an array's."""
    if isinstance(x, types.Array):
        return _on_each(_rounder(find_steps, x.dtype, *options))
    if x not in _FORMATS:
        raise TypingError(f"x must be float32 or float64, got {x}")
    try:
        steps = find_steps(_FORMATS[x], *map(_constant, options))
    except CubeSimError as error:
        raise TypingError(str(error)) from None

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        with generating(builder):
            value = Value(arguments[0], F32 if x == types.float32 else F64)
            return _formula(steps, _FORMATS[x], value).ir

    return intrinsic(lambda _, value: (x(x), emit))


def _on_each(rounded: Any) -> Any:
    @numba.njit(**_STRICT_FLOATS)
    def on_each(x: np.ndarray) -> np.ndarray:
        result = np.empty_like(x)
        for index in np.ndindex(x.shape):
            result[index] = rounded(x[index])
        return result

    return on_each


def _constant(option: Any) -> Any:
    if isinstance(option, types.Literal):
        return option.literal_value
    if isinstance(option, types.Omitted):
        return option.value
    if isinstance(option, types.Type) and option != types.none:
        raise TypingError(f"formats, chips and rounding options must be constants, got a variable of type {option}")
    return None if isinstance(option, types.Type) else option


@overload(round_to, _STRICT_FLOATS, prefer_literal=True, strict=False)
def _jitted_round_to(x: Any, dtype: Any, rounding: Any = None, saturate: Any = False) -> Any:
    rounded = _rounder(_round_to_steps, x, dtype, rounding, saturate)
    return lambda x, dtype, rounding=None, saturate=False: rounded(x)


@overload(to_hf32, _STRICT_FLOATS, prefer_literal=True, strict=False)
def _jitted_to_hf32(x: Any, chip: Any = "910b", rounding: Any = None) -> Any:
    rounded = _rounder(_hf32_steps, x, chip, rounding)
    return lambda x, chip="910b", rounding=None: rounded(x)


@overload(mmad, strict=False)
def _jitted_mmad(acc: Any, a: Any, b: Any, dtype: Any, chip: Any = "910b") -> Any:
    """The engine plans each new shape in Python, so the call goes back there. That costs a few microseconds."""

    def through_python(acc: Any, a: Any, b: Any, dtype: str, chip: str = "910b") -> None:
        with numba.objmode():
            mmad(acc, a, b, dtype, chip)

    return through_python
