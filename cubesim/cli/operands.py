"""From the words for an operator's parameters to their values."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from cubesim.cli.parameters import MX_SETTINGS, Kind, Parameter
from cubesim.cli.tensors import is_file, is_random, named_fields, read_tensor
from cubesim.errors import CubeSimError, invalid
from cubesim.files.operands import addend_format, cast_within_range, mx_as_stored, plausible_scales, sparse_as_stored
from cubesim.formats.arrays import format_of
from cubesim.formats.catalog import BFLOAT16, E4M3, E8M0, FLOAT32, INT8, INT32, UINT8, Format, get_format
from cubesim.formats.mx import MXArray
from cubesim.hardware.layouts import get_layout
from cubesim.hardware.sparsity import SparseWeights, sparse_compress
from cubesim.ops.vector.casts import mx_quantize

Quantized = Callable[[str, np.ndarray, MXArray], object]

# Their options take a whole number as itself. Other operands take it as the length of a random vector.
_NUMBERS = ("scale", "offset", "min", "max")


class OperandReader:
    """Reads the arguments in order. The first operand's type is the default for the rest."""

    def __init__(
        self, chosen: Format | None, usual: Format | None, seed: int, options: Mapping[str, str], quantized: Quantized
    ) -> None:
        self._chosen, self._usual = chosen, chosen or usual
        self._seed, self._options, self._quantized = seed, options, quantized
        self._tensors_read = self._mx_operands_read = 0

    def value(self, parameter: Parameter, text: str) -> Any:
        name, kind = parameter.name, parameter.kind
        if not parameter.is_operand:
            return literal(text)
        if kind == Kind.INTEGERS:
            return self._tensor(text, INT32) if is_file(text) else _integers(text, name)
        if kind == Kind.MX:
            return self._mx_operand(name, text)
        if kind == Kind.MASK:
            return self._tensor(text, INT8) < 0 if is_random(text) else self._tensor(text, None) != 0
        if kind == Kind.ADDEND:
            return self._tensor(text, addend_format(self._usual or FLOAT32))
        if self._tensors_read and (number := _number(text, lengths=name not in _NUMBERS)) is not None:
            return number
        if kind in (Kind.SCALE, Kind.OFFSET):
            x = self._tensor(text, FLOAT32)
            return plausible_scales(x) if kind == Kind.SCALE and is_random(text) else x
        if not parameter.required:
            return self._tensor(text, addend_format(self._usual or FLOAT32) if parameter.positional else self._usual)
        x = self._tensor(text, self._usual)
        if self._chosen and format_of(x, name) != self._chosen and "dtype" not in named_fields(text):
            x = cast_within_range(x, self._chosen, name)
        self._usual = self._usual or format_of(x, name)
        return self._sparse_operand(x, text) if kind == Kind.SPARSE else x

    def _tensor(self, text: str, format: Format | None) -> np.ndarray:
        self._tensors_read += 1
        return read_tensor(text, dtype=format and format.name, seed=(self._seed, self._tensors_read - 1))

    def _sparse_operand(self, x: np.ndarray, text: str) -> SparseWeights:
        if "index" in self._options:
            return sparse_as_stored(x, self._tensor(self._options["index"], UINT8))
        try:
            return sparse_compress(x, prune=is_random(text))
        except CubeSimError as error:
            fault = str(error).partition("; sparse_compress")[0]
            raise invalid(f"{fault}; if {text} holds compressed values, add --index") from None

    def _mx_operand(self, name: str, text: str) -> MXArray:
        """Elements with their scales, or else floats to be quantised. K is the left one's last axis."""
        axis, elements = -2 if self._mx_operands_read else -1, self._chosen or E4M3
        self._mx_operands_read, self._usual = self._mx_operands_read + 1, FLOAT32
        if f"{name}_scale" in self._options:
            x, scales = self._tensor(text, elements), self._tensor(self._options[f"{name}_scale"], E8M0)
            transposed = get_layout(named_fields(text).get("layout", "ND")).name == "transposed"
            return mx_as_stored(x, scales, axis, transposed, f"--{name}-scale")
        if is_random(text):
            own = get_format(named_fields(text).get("dtype", BFLOAT16))
            if own.bits <= 8:
                elements, own = own, BFLOAT16
            x = self._tensor(text.partition(":")[0], own)
        elif format_of(x := self._tensor(text, None), name).bits <= 8:
            raise invalid(f"{name} holds {x.dtype} elements, so give their scales with --{name}-scale")
        settings = {key: literal(self._options[key]) for key in MX_SETTINGS if key in self._options}
        result = mx_quantize(x, elements, axis=axis, **settings)
        self._quantized(name, x, result)
        return result


def literal(text: str) -> Any:
    """None, a truth value, a number, several such as `1,2` or `3x3`, or else the word."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text == "None":
        return None
    if re.fullmatch(r"[(\[]? *[-\w]+( *, *[-\w]+)+ *[)\]]?|[0-9]+(x[0-9]+)+", text):
        return tuple(literal(word.strip()) for word in re.split("," if "," in text else "x", text.strip("()[]")))
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def _number(text: str, lengths: bool) -> float | None:
    """Where a number or a tensor may stand, a whole number from 2 up is a shape."""
    value = literal(text)
    is_length = lengths and isinstance(value, int) and value > 1
    return float(value) if isinstance(value, int | float) and not is_length and not os.path.exists(text) else None


def _integers(text: str, name: str) -> np.ndarray:
    """`1,2,3`, or JSON."""
    try:
        values = np.array(json.loads(text if text.lstrip().startswith("[") else f"[{text}]"))
    except (ValueError, RecursionError):
        values = np.array(math.nan)
    if values.dtype.kind != "i":
        raise invalid(f"{name} must be a file, or integers such as 64,128 or [[0,1],[2,3]], got {text!r}")
    return values
