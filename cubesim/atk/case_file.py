"""From an ATK case file to sweep cases."""

import math
import os
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cubesim import aclnn
from cubesim.analysis.sweep.cases import Apply, Case, Seeded
from cubesim.atk.arguments import arguments_for
from cubesim.atk.inputs import Unsupported, read_input
from cubesim.errors import CubeSimError, about, as_integer
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.json_fields import field, parse_json, shown
from cubesim.ops.plan import Call, Operator

MAX_ELEMENTS = 10**8
MAX_PRODUCTS = 10**12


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
    with about(path):
        entries = parse_json(Path(path).read_bytes())
    if not isinstance(entries, list):
        raise CubeSimError(f"{path} must hold a JSON list of cases, got {shown(entries)}")
    cases = []
    for index, entry in enumerate(entries):
        with about(f"{path}, entry {index}"):
            seed = as_integer(field(entry, "id", int), "'id'", 0)
        if ids is None or seed in ids:
            with about(f"{path}, case {seed}"):
                cases.append(_case(entry, seed, chip, *limits))
    return cases


def _case(entry: dict[str, Any], seed: int, chip: Chip, max_elements: int, max_products: int) -> Case:
    operator = field(entry, "aclnn_name", str).removeprefix("aclnn")
    items, name = field(entry, "inputs", list), f"{seed} {operator}"
    try:
        if operator not in aclnn.OPERATORS:
            raise Unsupported(f"aclnn{operator} is not among the operators that cubesim models")
        inputs = []
        for index, item in enumerate(items):
            with about(f"inputs[{index}]"):
                inputs.append(read_input(item))
        arguments = arguments_for(operator, [each for each in inputs if each])
        _check_size(operator, arguments, seed, chip, max_elements, max_products)
    except Unsupported as reason:
        return Case(_skipped, str(reason), seed=seed, name=name)
    return Case(aclnn.run, operator, *arguments, chip=chip, seed=seed, name=name)


def _check_size(
    operator: str, arguments: list[Any], seed: int, chip: Chip, max_elements: int, max_products: int
) -> None:
    elements, products = sum(math.prod(each.shape) for each in _arrays(arguments)), 0
    if elements <= max_elements:
        try:
            plan = Apply(aclnn.run.plan, operator, *_blank(arguments), chip=chip).value(seed)
        except CubeSimError as error:
            status = f" with status {error.status.value}" if error.status else ""
            raise Unsupported(f"refused{status}: {error}") from None
        elements, products = elements + math.prod(plan.shape), math.prod(plan.shape) * plan.depth
    if elements > max_elements:
        raise Unsupported(f"oversized: {elements:,} elements, and the limit is {max_elements:,}")
    if products > max_products:
        raise Unsupported(f"oversized: {products:,} products, and the limit is {max_products:,}")


def _arrays(argument: Any) -> Iterator[Seeded]:
    if isinstance(argument, Seeded) and argument.shape:
        yield argument
    elif isinstance(argument, list | Apply):
        for each in argument.args if isinstance(argument, Apply) else argument:
            yield from _arrays(each)


def _blank(argument: Any) -> Any:
    """Zeros in place of each array. Planning reads no operand, so their memory is never touched."""
    if isinstance(argument, Seeded) and argument.shape:
        return Apply(np.zeros, argument.shape, argument.dtype.dtype)
    if isinstance(argument, Apply):
        return Apply(argument.function, *map(_blank, argument.args))
    return list(map(_blank, argument)) if isinstance(argument, list) else argument
