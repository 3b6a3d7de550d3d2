"""Small questions about the tensors among an operator's arguments."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)
SEQUENCES = (list, tuple)


def is_dense(x: Tensor) -> bool:
    return x.is_cpu and x.layout is torch.strided and not x.is_nested


def tensors_in(items: Iterable[Any]) -> list[Tensor]:
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, SEQUENCES):
            found += tensors_in(item)
    return found


def map_leaves(function: Callable[[Any], Any], item: Any) -> Any:
    """Apply `function` inside lists, tuples and dicts. Tuples become lists."""
    if isinstance(item, SEQUENCES):
        return [map_leaves(function, each) for each in item]
    if isinstance(item, dict):
        return {key: map_leaves(function, each) for key, each in item.items()}
    return function(item)


def written_tensors(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call of an operator changes."""
    places = _written_arguments(func)
    return tensors_in(args[at] if at < len(args) else kwargs.get(name) for at, name in places) if places else []


@cache
def _written_arguments(func: Any) -> tuple[tuple[int, str], ...]:
    arguments = enumerate(func._schema.arguments if hasattr(func, "_schema") else ())
    return tuple((at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write)
