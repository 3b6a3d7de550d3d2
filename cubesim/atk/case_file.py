"""From an ATK case file to sweep cases."""

import json
import math
import os
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np

from cubesim import aclnn
from cubesim.analysis.sweep.cases import Apply, Case, Constant, Normal, Seeded, Uniform
from cubesim.errors import CubeSimError, as_integer
from cubesim.formats.catalog import FLOAT64, INT64, Format, get_format
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.ops.plan import Call, Operator

MAX_ELEMENTS = 10**8
MAX_PRODUCTS = 10**12

_OPERATORS = (
    *("Convolution", "ConvDepthwise2d", "Matmul", "Mm", "BatchMatMul", "Addmm", "InplaceAddmm"),
    *("Lerp", "Lerps", "InplaceLerp", "InplaceLerps"),
)
_TENSOR_TYPES = ("tensor", "tensors", "tensor_tuple")
_NUMBER_TYPES = ("scalar", "scalars", "scalar_tuple", "attr", "attrs", "attr_tuple")
_SPECIALS = ("inf", "-inf", "nan")
_CHANNELS_FIRST = ("NCL", "NCHW", "NCDHW", "ND")
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer"}


class _Unsupported(Exception):
    """A well-formed case that cannot be run."""


@Operator
def _skipped(reason: str) -> Call:
    raise CubeSimError(reason)


def load_cases(
    path: str | os.PathLike[str],
    *,
    chip: ChipLike = "910b",
    ids: Container[int] | None = None,
    max_elements: int = MAX_ELEMENTS,
    max_products: int = MAX_PRODUCTS,
) -> list[Case]:
    """The file's cases, or those with these `ids`, for `cubesim.sweep`. Each id is its case's seed.

    A sweep lists a case as skipped if it is unsupported, if its tensors hold more than `max_elements` in all, or if it
    takes more than `max_products` multiplications. A malformed file is refused, with the case and the key.
    """
    chip = get_chip(chip)
    limits = as_integer(max_elements, "max_elements", 1), as_integer(max_products, "max_products", 1)
    try:
        entries = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise CubeSimError(f"{path} is not JSON: {error}") from None
    if not isinstance(entries, list):
        raise CubeSimError(f"{path} must hold a JSON list of cases, got {_shown(entries)}")
    cases = []
    for index, entry in enumerate(entries):
        label = f"entry {index}"
        try:
            seed = as_integer(_field(entry, "id", int), "'id'", 0)
            label = f"case {seed}"
            if ids is None or seed in ids:
                cases.append(_case(entry, seed, chip, *limits))
        except CubeSimError as error:
            raise CubeSimError(f"{path}, {label}: {error}") from None
    return cases


def _case(entry: dict[str, Any], seed: int, chip: Chip, max_elements: int, max_products: int) -> Case:
    operator = _field(entry, "aclnn_name", str).removeprefix("aclnn")
    inputs, name = _field(entry, "inputs", list), f"{seed} {operator}"
    try:
        if operator not in _OPERATORS:
            raise _Unsupported(f"aclnn{operator} is not among the operators whose case files cubesim runs")
        arguments = _arguments(operator, inputs)
        _check_size(operator, arguments, seed, chip, max_elements, max_products)
    except _Unsupported as reason:
        return Case(_skipped, str(reason), seed=seed, name=name)
    return Case(aclnn.run, operator, *arguments, chip=chip, seed=seed, name=name)


def _arguments(operator: str, inputs: list[Any]) -> list[Any]:
    """The aclnn call's arguments: by name if the file uses the vendor's names, otherwise by position."""
    given = []
    for index, item in enumerate(inputs):
        try:
            given += _input(item)
        except CubeSimError as error:
            raise CubeSimError(f"inputs[{index}]: {error}") from None
    parameters = aclnn.parameters(operator)
    output = next((name for name in parameters if name in aclnn.OUTPUTS), None)
    values = dict(given)
    if len(values) < len(given) or not values.keys() <= set(parameters):
        expected = [name for name in parameters if name != output or len(given) == len(parameters)]
        if len(given) != len(expected):
            raise CubeSimError(f"'inputs' has {len(given)} entries, but aclnn{operator} takes {', '.join(expected)}")
        values = {name: value for name, (_, value) in zip(expected, given, strict=True)}
    if output is not None:
        described = values.get(output)
        values[output] = aclnn.Output(*(described.shape, described.dtype) if isinstance(described, Seeded) else ())
    if isinstance(bias := values.get("bias"), Seeded) and not any(bias.shape):
        del values["bias"]
    for name in parameters:
        if name not in values and name not in aclnn.OPTIONAL:
            raise CubeSimError(f"'inputs' has no entry named {name!r}")
    return [values.get(name) for name in parameters]


def _input(item: Any) -> list[tuple[str, Any]]:
    """The input's name and value, unless it is for the vendor's plugin alone."""
    if isinstance(item, list):
        parts = [part for each in item for part in _single_input(each)]
        return [(parts[0][0] if parts else "", [value for _, value in parts])]
    return _single_input(item)


def _single_input(item: Any) -> list[tuple[str, Any]]:
    kind, dtype = _field(item, "type", str), _field(item, "dtype", str)
    name, values = str(item.get("name") or ""), _field(item, "range_values", object)
    values = values[0] if isinstance(values, list) and len(values) == 1 else values
    if dtype == "non_param":
        if name == "format" and values not in _CHANNELS_FIRST:
            raise _Unsupported(f"format {values} is none of {', '.join(_CHANNELS_FIRST)}")
        return []
    if kind in _TENSOR_TYPES:
        shape = [as_integer(extent, "each extent of 'shape'", 0) for extent in _field(item, "shape", list)]
        try:
            blank = Seeded(tuple(shape), get_format(dtype, f"the dtype of {name or 'an input'}"))
        except CubeSimError as error:
            raise _Unsupported(str(error).split(": ")[0]) from None
        return [(name, _seeded(values, blank.shape, blank.dtype))]
    if kind not in _NUMBER_TYPES:
        raise CubeSimError(f"'type' must be one of {', '.join(_TENSOR_TYPES + _NUMBER_TYPES)}, got {kind!r}")
    if dtype == "string":
        raise _Unsupported(f"{name or 'an input'} is a string")
    number = _seeded(values, (), INT64 if "int" in dtype or dtype == "bool" else FLOAT64)
    return [(name, number.value if isinstance(number, Constant) else Apply(_only_element, number))]


def _seeded(values: Any, shape: tuple[int, ...], format: Format) -> Seeded:
    try:
        if isinstance(values, dict):
            if _field(values, "name", str) != "nd":
                raise _Unsupported(f"the distribution {values['name']!r} is unknown")
            return Normal(shape, format, _field(values, "mean", object), _field(values, "std", object))
        if not isinstance(values, list):
            return Constant(shape, format, _number(values))
        if len(values) != 2:
            raise CubeSimError(f"a range is [low, high], got {_shown(values)}")
        low, high = map(_number, values)
        if not math.isfinite(high - low):
            raise _Unsupported(f"what ATK draws for the range {_shown(values)} is unknown")
        return Uniform(shape, format, low, high)
    except (CubeSimError, OverflowError) as error:
        raise CubeSimError(f"'range_values': {error}") from None


def _number(value: Any) -> float:
    if isinstance(value, int | float):
        return value
    if value not in _SPECIALS:
        raise CubeSimError(f"expected a number or {', '.join(_SPECIALS)}, got {_shown(value)}")
    return float(value)


def _only_element(array: np.ndarray) -> float:
    return array.item()


def _check_size(
    operator: str, arguments: list[Any], seed: int, chip: Chip, max_elements: int, max_products: int
) -> None:
    elements, products = sum(math.prod(each.shape) for each in arguments if isinstance(each, Seeded)), 0
    if elements <= max_elements:
        # Planning reads no data, so the memory of these arrays is never touched.
        blanks = [Apply(np.empty, x.shape, x.dtype.dtype) if isinstance(x, Seeded) else x for x in arguments]
        try:
            plan = Apply(aclnn.run.plan, operator, *blanks, chip=chip).value(seed)
        except CubeSimError as error:
            raise _Unsupported(
                f"refused{f' with status {error.status.value}' if error.status else ''}: {error}"
            ) from None
        elements, products = elements + math.prod(plan.shape), math.prod(plan.shape) * plan.depth
    if elements > max_elements:
        raise _Unsupported(f"oversized: {elements:,} elements, and the limit is {max_elements:,}")
    if products > max_products:
        raise _Unsupported(f"oversized: {products:,} products, and the limit is {max_products:,}")


def _field(record: Any, key: str, kind: type) -> Any:
    if not isinstance(record, dict):
        raise CubeSimError(f"expected an object with {key!r}, got {_shown(record)}")
    if key not in record:
        raise CubeSimError(f"{key!r} is missing")
    if not isinstance(record[key], kind):
        raise CubeSimError(f"{key!r} must be {_KINDS[kind]}, got {_shown(record[key])}")
    return record[key]


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
