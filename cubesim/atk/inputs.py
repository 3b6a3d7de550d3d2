"""An entry of a case's "inputs", as a seeded array or a value."""

import math
from typing import Any, NamedTuple

import numpy as np

from cubesim.analysis.sweep.cases import Apply, Constant, Normal, Seeded, Uniform
from cubesim.errors import CubeSimError, about, as_integer
from cubesim.formats.catalog import FLOAT64, INT64, Format, get_format
from cubesim.json_fields import field, shown

_TENSOR_TYPES = ("tensor", "tensors", "tensor_tuple")
_NUMBER_TYPES = ("scalar", "scalars", "scalar_tuple", "attr", "attrs", "attr_tuple")
_SPECIALS = ("inf", "-inf", "nan")
_CHANNELS_FIRST = ("NCL", "NCHW", "NCDHW", "ND")


class Unsupported(Exception):
    """A well-formed case that cannot be run."""


class Input(NamedTuple):
    name: str
    value: Any


def read_input(item: Any) -> Input | None:
    """None if it is for the vendor's plugin alone."""
    if not isinstance(item, list):
        return _single_input(item)
    parts = [part for part in map(_single_input, item) if part]
    return Input(parts[0].name if parts else "", [part.value for part in parts])


def _single_input(item: Any) -> Input | None:
    kind, dtype = field(item, "type", str), field(item, "dtype", str)
    name, values = str(item.get("name") or ""), field(item, "range_values")
    values = values[0] if isinstance(values, list) and len(values) == 1 else values
    if dtype == "non_param":
        if name == "format" and values not in _CHANNELS_FIRST:
            raise Unsupported(f"format {values} is none of {', '.join(_CHANNELS_FIRST)}")
        return None
    if kind not in _TENSOR_TYPES + _NUMBER_TYPES:
        raise CubeSimError(f"'type' must be one of {', '.join(_TENSOR_TYPES + _NUMBER_TYPES)}, got {kind!r}")
    if values == "null":
        return Input(name, None)
    if kind in _TENSOR_TYPES:
        return Input(name, _tensor(name, dtype, field(item, "shape", list), values))
    if dtype == "string":
        return Input(name, str(values))
    number = _seeded(values, (), INT64 if "int" in dtype or dtype == "bool" else FLOAT64)
    return Input(name, number.value if isinstance(number, Constant) else Apply(_only_element, number))


def _tensor(name: str, dtype: str, extents: list[Any], values: Any) -> Any:
    shape = tuple(as_integer(extent, "each extent of 'shape'", 0) for extent in extents)
    if dtype == "bool":  # without axes, it stands for an absent tensor
        return Apply(np.ndarray.astype, _seeded(values, shape, INT64), "bool") if shape else None
    try:
        blank = Seeded(shape, get_format(dtype, f"the dtype of {name or 'an input'}"))
    except CubeSimError as error:
        raise Unsupported(str(error).split(": ")[0]) from None
    return _seeded(values, blank.shape, blank.dtype)


def _seeded(values: Any, shape: tuple[int, ...], format: Format) -> Seeded:
    with about("'range_values'"):
        if isinstance(values, dict):
            if field(values, "name", str) != "nd":
                raise Unsupported(f"the distribution {values['name']!r} is unknown")
            return Normal(shape, format, field(values, "mean"), field(values, "std"))
        if not isinstance(values, list):
            return Constant(shape, format, _number(values))
        if len(values) != 2:
            raise CubeSimError(f"a range is [low, high], got {shown(values)}")
        low, high = (Constant((), FLOAT64, _number(each)).value for each in values)  # checks their size
        if not math.isfinite(float(high) - float(low)):
            raise Unsupported(f"what ATK draws for the range {shown(values)} is unknown")
        return Uniform(shape, format, low, high)


def _number(value: Any) -> float:
    if isinstance(value, int | float):
        return value
    if value not in _SPECIALS:
        raise CubeSimError(f"expected a number or {', '.join(_SPECIALS)}, got {shown(value)}")
    return float(value)


def _only_element(array: np.ndarray) -> float:
    return array.item()
