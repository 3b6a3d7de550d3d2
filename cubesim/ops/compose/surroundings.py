"""A view of a user's program in which every array is traced, also those that it captures or makes.

NumPy asks an argument about a call, but `np.zeros(shape)` and `WEIGHTS / 3` have no traced argument. So the function
runs as a copy whose globals, closure and defaults hold stand-ins. The program's own objects are left as they are.
"""

import builtins
import inspect
import sys
import sysconfig
from abc import ABCMeta
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from cubesim.formats.arrays import is_tensor
from cubesim.ops.compose.recorder import Recorder
from cubesim.ops.compose.tape import leaves, mapped
from cubesim.ops.compose.tensors import TracedTensor
from cubesim.ops.compose.traced import Traced

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_ARRAY_LIBRARIES = ("numpy", "ml_dtypes", "torch")
_MAKERS = frozenset({
    "empty", "zeros", "ones", "full", "eye", "identity", "arange", "linspace", "array", "asarray", "asanyarray",
    "ascontiguousarray", "tensor", "as_tensor", "from_numpy",
})  # fmt: skip
# A class with one of these would notice being copied.
_CLASS_HOOKS = ("__new__", "__init_subclass__", "__del__")


def home_of(function: Callable[..., Any]) -> str:
    """The name of the module that it was written in."""
    return home_of(function.func) if isinstance(function, partial) else getattr(function, "__module__", None) or ""


class Surroundings:
    def __init__(self, recorder: Recorder, function: Callable[..., Any]) -> None:
        self._recorder, self._home = recorder, home_of(function)
        self._stand_ins: dict[int, tuple[Any, Any]] = {}  # each beside its original, which keeps the id in use
        self._builtins = vars(builtins) | {"isinstance": self._isinstance, "__import__": self._import}
        self._builtins["float"] = self.stand_in(float)

    def stand_in(self, item: Any) -> Any:
        if id(item) in self._stand_ins:
            return self._stand_ins[id(item)][1]
        made = self._make(item)
        return item if made is item else self._remember(item, made)

    def _remember(self, item: Any, made: Any) -> Any:
        self._stand_ins[id(item)] = item, made
        if isinstance(made, _FloatType | FunctionType | type):
            self._recorder.originals[id(made)] = item
        return made

    def _make(self, item: Any) -> Any:
        if is_tensor(item) or (type(item) in (np.ndarray, np.memmap) and item.dtype.kind not in "OSU"):
            return self._recorder.capture(item)
        if type(item) in (OrderedDict, defaultdict) and (changed := self._make(plain := dict(item))) is not plain:
            return item | changed
        if isinstance(item, tuple | list | dict):
            parts = [each for each in leaves(item) if each is not item]
            changes = any(self.stand_in(each) is not each for each in parts)
            return mapped(self.stand_in, item) if changes else item
        if isinstance(item, ModuleType):
            is_followed = item.__name__ in (*_ARRAY_LIBRARIES, "math") or self._is_users(item.__name__)
            return _Module(item, self.stand_in) if is_followed else item
        if isinstance(item, type):
            if item is float or (issubclass(item, np.generic) and "float" in item.__name__ and item is not np.floating):
                return _FloatType(self._recorder, item)
            return self._class(item) if self._is_plain(item) else item
        if self._is_plain(type(item)) or type(item) is SimpleNamespace:
            return self._instance(item)
        return self._callable(item)

    def _callable(self, item: Any) -> Any:
        kind = type(item)
        if kind is MethodType:
            return MethodType(self.stand_in(item.__func__), self.stand_in(item.__self__))
        if kind is partial:
            return partial(self.stand_in(item.func), *self.stand_in(item.args), **self.stand_in(item.keywords))
        if kind in (staticmethod, classmethod):
            return kind(self.stand_in(item.__func__))
        if kind is cached_property:
            made = cached_property(self.stand_in(item.func))
            made.attrname = item.attrname
            return made
        if kind is property:
            return item.getter(self.stand_in(item.fget))
        if item is getattr(sys.modules.get("torch"), "is_tensor", is_tensor):
            return lambda x: isinstance(x, TracedTensor) or is_tensor(x)
        if kind is FunctionType and self._is_users(item.__module__):
            return self._function(item)
        name = getattr(item, "__name__", "") if inspect.isroutine(item) or kind is type(np.sum) else ""
        if name in _MAKERS and _belongs(item, "numpy"):
            return partial(self._recorder.numpy, item)
        if name in _MAKERS and _belongs(item, "torch"):
            return partial(TracedTensor.made, self._recorder, item)
        if kind is type(np.sum) or (name and _belongs(item, "math")):
            return partial(self._if_traced, item)
        return item

    def _if_traced(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`np.sum([x, y])` does not ask the list's items, nor does `math.sqrt(x)` ask x."""
        is_traced = any(isinstance(each, Traced) for each in leaves((args, kwargs)))
        return self._recorder.numpy(function, *args, **kwargs) if is_traced else function(*args, **kwargs)

    def _function(self, function: FunctionType) -> FunctionType:
        if id(module := function.__globals__) not in self._stand_ins:
            self._remember(module, _Globals(module, self.stand_in, self._builtins))
        cells = function.__closure__ or ()
        new = [
            (cell, self._remember(cell, CellType()))
            for cell in cells
            if id(cell) not in self._stand_ins and _holds_an_object(cell)
        ]
        copy = FunctionType(function.__code__, self.stand_in(module), closure=tuple(map(self.stand_in, cells)))
        self._remember(function, copy)
        for cell, own in new:
            own.cell_contents = self.stand_in(cell.cell_contents)
        copy.__defaults__, copy.__kwdefaults__ = map(self.stand_in, (function.__defaults__, function.__kwdefaults__))
        vars(copy).update(vars(function))
        return copy

    def _class(self, kind: type) -> type:
        skipped = ("__dict__", "__weakref__", "__slots__", "__abstractmethods__", "_abc_impl")
        members = {
            name: x for name, x in vars(kind).items() if name not in skipped and not inspect.ismemberdescriptor(x)
        }
        copied = self._remember(kind, type(kind)(kind.__name__, self.stand_in(kind.__bases__), members))
        for name, member in members.items():
            if callable(member) or not name.startswith("__"):
                setattr(copied, name, self.stand_in(member))
        return copied

    def _instance(self, item: Any) -> Any:
        kind = self.stand_in(type(item))
        copied = self._remember(item, kind.__new__(kind))
        state = object.__getstate__(item)  # the attributes, and with them the slots if there are any
        for attributes in state if isinstance(state, tuple) else (state,):
            for name, x in (attributes or {}).items():
                object.__setattr__(copied, name, self.stand_in(x))
        return copied

    def _is_plain(self, kind: type) -> bool:
        """A class of the user's that keeps its state in attributes."""
        if type(kind) not in (type, ABCMeta) or not self._is_users(kind.__module__):
            return False
        bases = [base for base in kind.__mro__[:-1] if base.__module__ not in ("abc", "typing")]
        return not any(
            base.__module__.startswith("cubesim.") or any(hook in vars(base) for hook in _CLASS_HOOKS) for base in bases
        )

    def _is_users(self, module_name: str | None) -> bool:
        """The function's own module, and any that is neither installed nor cubesim's."""
        if module_name == self._home:
            return True
        if module_name is None or module_name.partition(".")[0] in ("cubesim", *_ARRAY_LIBRARIES):
            return False
        if module_name not in sys.modules or module_name == "__main__":
            return True
        file = getattr(sys.modules[module_name], "__file__", None)
        return file is not None and not file.startswith(_LIBRARY_FOLDERS)

    def _isinstance(self, x: Any, kinds: Any) -> bool:
        originals = self._recorder.originals
        kinds = mapped(lambda kind: originals.get(id(kind), kind), kinds)
        if id(type(x)) in originals:
            x = object.__new__(originals[id(type(x))])
        return isinstance(x.untraced() if isinstance(x, Traced) else x, kinds)

    def _import(self, *args: Any) -> Any:
        return self.stand_in(builtins.__import__(*args))


class _Globals(dict[str, Any]):
    """Stand-ins are made when first read, since a module may hold much that the function does not use."""

    def __init__(self, module: dict[str, Any], stand_in: Callable[[Any], Any], builtin_names: dict[str, Any]) -> None:
        super().__init__({name: x for name, x in module.items() if name.startswith("__")}, __builtins__=builtin_names)
        self._module, self._stand_in = module, stand_in

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self._stand_in(self._module[name]))


class _Module:
    def __init__(self, module: ModuleType, stand_in: Callable[[Any], Any]) -> None:
        self.__module, self.__stand_in = module, stand_in

    def __getattr__(self, name: str) -> Any:
        return self.__stand_in(getattr(self.__module, name))


class _FloatType:
    """Such as `np.float32` or `float`: a type as before, but calling it is a conversion that is recorded."""

    def __init__(self, recorder: Recorder, kind: type) -> None:
        self.__recorder, self.__kind, self.dtype = recorder, kind, np.dtype(kind)

    def __call__(self, x: Any = 0) -> Any:
        if self.__kind is float:
            return self.__recorder.numpy(float, x) if isinstance(x, Traced) else float(x)
        return self.__recorder.numpy(_converted, x, self.dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__kind, name)

    def __or__(self, other: Any) -> Any:
        return self.__kind | other

    __ror__ = __or__

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.__kind

    def __hash__(self) -> int:
        return hash(self.__kind)


def _belongs(function: Any, module_name: str) -> bool:
    return function is getattr(sys.modules.get(module_name), function.__name__, None)


def _holds_an_object(cell: CellType) -> bool:
    """Other cells stay shared, so that a counter still counts."""
    try:
        return not isinstance(cell.cell_contents, int | str | None)
    except ValueError:  # the variable is not assigned yet
        return False


def _converted(x: Any, dtype: Any) -> Any:
    return np.array(x, dtype)[()]
