"""The calls that one run of a function made, in order."""

import linecache
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cubesim.errors import CubeSimError, invalid
from cubesim.ops.plan import Plan
from cubesim.ops.traits import Roles


class Line(NamedTuple):
    file: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    @property
    def place(self) -> str:
        return f"{Path(self.file).name}, line {self.number}"

    def __str__(self) -> str:
        return f"{self.place} (`{self.text}`)" if self.text else self.place

    def refusal(self, problem: str) -> CubeSimError:
        return invalid(f"{self}: {problem}. Or give the float64 function yourself: cubesim.operator(reference=...)")


@dataclass(frozen=True)
class Slot:
    """Stands for an array that the function was given or made."""

    index: int
    shape: tuple[int, ...]
    dtype: np.dtype | None  # None for an MXArray or a Python float

    @property
    def is_integer(self) -> bool:
        return self.dtype is not None and "int" in self.dtype.name


class Entry(NamedTuple):
    """One call. Its arguments and result hold a `Slot` for each traced array, and anything else as it was."""

    line: Line
    function: Callable[..., Any]  # an operator, which makes the entry a step, or a NumPy function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    plan: Plan | None = None  # of a step
    roles: Roles | None = None
    is_view: bool = False


@dataclass
class Tape:
    inputs: dict[Slot, np.ndarray] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)
    result: Any = None
    writes: bool = False  # whether any array is changed in place

    @property
    def follows_result(self) -> bool:
        return not any(isinstance(each, np.ndarray | np.generic | float) for each in leaves(self.result))

    @cached_property
    def code_slots(self) -> set[Slot]:
        """The integer arrays that hold a quantiser's codes or their sums. In float64 those are not whole."""
        owners: dict[Slot, Slot] = {}  # of each view's memory
        codes: set[Slot] = set()
        for entry in self.entries:
            given, made = _slots((entry.args, entry.kwargs)), _slots(entry.result)
            if entry.is_view and given:
                owners.update(dict.fromkeys(made, owners.get(given[0], given[0])))
                continue
            quantises = entry.plan is not None and not all(slot.is_integer for slot in given)
            if quantises or any(owners.get(slot, slot) in codes for slot in given):
                written = _slots(entry.kwargs.get("out")) or (given[:1] if entry.result is None else [])
                codes.update(owners.get(slot, slot) for slot in (*made, *written) if slot.is_integer)
        return codes

    @cached_property
    def last_uses(self) -> dict[int, list[Slot]]:
        """For each entry, the slots that nothing needs after it."""
        last = {
            slot: position
            for position, entry in enumerate(self.entries)
            for slot in _slots((entry.args, entry.kwargs, entry.result))
        }
        kept = set(_slots(self.result))
        uses: dict[int, list[Slot]] = {}
        for slot, position in last.items():
            if slot not in kept:
                uses.setdefault(position, []).append(slot)
        return uses


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to whatever its tuples, lists, dicts and slices hold."""
    if type(tree) in (tuple, list):
        return type(tree)([mapped(function, each) for each in tree])
    if isinstance(tree, tuple) and hasattr(tree, "_make") and not isinstance(tree, Line):
        return tree._make([mapped(function, each) for each in tree])
    if type(tree) is dict:
        return {name: mapped(function, each) for name, each in tree.items()}
    if type(tree) is slice:
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def _slots(tree: Any) -> list[Slot]:
    return [each for each in leaves(tree) if isinstance(each, Slot)]
