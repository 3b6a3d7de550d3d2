"""Keys that are the same in every process, and change with anything in a case that can change its result.

Installed code counts by its name, since a result records the releases that gave it. The user's own code counts by
what it is: its instructions, and every value that it can reach.
"""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Mapping, Set
from dataclasses import fields, is_dataclass
from functools import cache, reduce
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from cubesim.formats.arrays import as_array, is_tensor
from cubesim.formats.catalog import Format
from cubesim.hardware.chip import Chip
from cubesim.ops.compose import Composition

_HEAP_TYPE = 1 << 9  # the flag that a type written in C lacks
_WRAPPING_PACKAGES = ("builtins", "functools", "numba", "triton")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
# Python's own bookkeeping in a class.
_NOT_BEHAVIOUR = {"__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"}
_NOT_BEHAVIOUR |= {"__annotations__", "__dataclass_fields__", "__dataclass_params__", "__repr__"}


def fingerprint(plain: Any) -> str:
    return hashlib.sha256(repr(plain).encode(errors="backslashreplace")).hexdigest()[:24]


class Keys:
    """Makes keys at one moment, so that what many cases share is examined once."""

    def __init__(self) -> None:
        self._examined: dict[int, tuple[Any, Any]] = {}

    def of(self, value: Any) -> str:
        return fingerprint(self._plain(value))

    def _plain(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float | np.generic):
            return type(value).__name__, str(value)
        if type(value) in (tuple, list):
            return [self._plain(each) for each in value]
        if type(value) is dict:
            return {name: self._plain(value[name]) for name in sorted(value, key=str)}
        if isinstance(value, Format):
            return value.name
        if is_dataclass(value) and not isinstance(value, type | Chip) and _is_installed(type(value).__module__):
            return self._record(value)
        if id(value) not in self._examined:
            plain = fingerprint(self._record(value)) if isinstance(value, Chip) else _Contents().key(value)
            self._examined[id(value)] = value, plain  # the value is kept, so that its id is not reused
        return self._examined[id(value)][1]

    def _record(self, record: Any) -> Any:
        return type(record).__name__, [self._plain(getattr(record, field.name)) for field in fields(record)]


class _Contents:
    """One walk through all that a function or an object holds."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}

    def key(self, value: Any) -> Any:
        return _installed_name(value) or fingerprint(self.of(value))

    def of(self, value: Any) -> Any:
        if value is None or value is ... or type(value) in (str, bytes, bool, int, float, complex):
            return repr(value)
        if type(value) in (tuple, list):
            return type(value).__name__, self._once(value) or [self.of(each) for each in value]
        if isinstance(value, Set):
            return "set", sorted(repr(_Contents().of(each)) for each in value)
        return _installed_name(value) or self._once(value) or self._inside(value)

    def _once(self, value: Any) -> Any:
        """A mark for what was met before, which ends cycles. Python shares tuples as it likes, so they get none."""
        if id(value) in self._seen and type(value) is not tuple:
            return "again", self._seen[id(value)][0]
        if type(value) is not tuple:
            self._seen[id(value)] = len(self._seen), value
        return None

    def _inside(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
            x = np.ascontiguousarray(as_array(value, "a tensor"))
            content = self.of(x.tolist()) if x.dtype.hasobject else hashlib.sha256(x.view(np.uint8).data).hexdigest()
            return type(value).__name__, str(x.dtype), np.shape(value), content
        return type(value).__name__, self.of(self._parts(value))

    def _parts(self, value: Any) -> Any:
        match value:
            case Composition():
                return value.function, value.given_reference
            case FunctionType():
                cells = [_cell_contents(cell) for cell in value.__closure__ or ()]
                own = [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value)]
                names = _names(value.__code__)
                return own, [_reached(each, names) for each in cells], _named(value.__globals__, names)
            case CodeType():
                signature = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
                return signature, value.co_code, value.co_exceptiontable, value.co_consts, value.co_names
            case MethodType():
                return value.__func__, value.__self__
            case property():
                return value.fget
            case ModuleType():
                return value.__name__
            case type() if not value.__flags__ & _HEAP_TYPE:
                return value.__module__, value.__qualname__
            case type():
                return value.__bases__, {name: x for name, x in vars(value).items() if name not in _NOT_BEHAVIOUR}
            case Mapping() if _is_installed(type(value).__module__):
                return list(value.items())
        return _state(value)


def _state(value: Any) -> Any:
    """What pickling it would keep. Of a compiled kernel or a cached function, that is the function inside."""
    if type(value).__module__.partition(".")[0] in _WRAPPING_PACKAGES and not hasattr(value, "args"):
        for name in ("__wrapped__", "fn", "func"):  # functools and numba; Triton; cached_property
            if callable(inner := getattr(value, name, None)):
                return inner, getattr(value, "targetoptions", None)
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # what cannot be looked into, such as a generator, equals nothing else
        return os.urandom(16)
    if isinstance(reduced, str):
        return type(value), reduced, getattr(value, "__dict__", None)
    return type(value), reduced[:3], [list(items or ()) for items in reduced[3:5]]


def _cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _named(namespace: Mapping[str, Any], names: set[str]) -> list[Any]:
    return [(name, _reached(namespace[name], names - {name})) for name in sorted(names & namespace.keys())]


def _reached(value: Any, names: set[str]) -> Any:
    """Of the user's own module, a function reaches the attributes that it names."""
    return _named(vars(value), names) if isinstance(value, ModuleType) and not _is_installed(value.__name__) else value


def _installed_name(value: Any) -> tuple[str, str] | None:
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str) or not _is_installed(module):
        return None
    found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    return (module, name) if found is value else None


@cache
def _is_installed(module: str) -> bool:
    package = module.partition(".")[0]
    if package == "cubesim" or (package in sys.builtin_module_names and package != "__main__"):
        return True
    file = getattr(sys.modules.get(package), "__file__", None)
    if file is None or package == "__main__":
        return False
    return not _INSTALL_FOLDERS.isdisjoint(Path(file).parts) or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
