"""Kernels written in numba, and what they can call besides Python's own `range`, `min` and `max`.

numba is imported only to compile: its IR goes through cubesim's one cache. Its own would miss an edit to a callee, and
run a damaged file.
"""

import dis
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from cubesim.jit.cache import llvm_lock, load
from cubesim.jit.compiler import Body, Kernel, trace
from cubesim.jit.memory import Pointer
from cubesim.jit.records import fields, item_kind
from cubesim.jit.values import U8, Value


class NumbaKernel(Kernel):
    """A numba function, compiled when it is first used."""

    def __init__(self, function: Callable[..., Any], vectorize: bool) -> None:
        self.function, self._vectorize = function, vectorize

    @property
    @cache  # noqa: B019 (kernels live for ever)
    def address(self) -> int:  # type: ignore[override]
        return load(f"{_toolchain()} {_describe(self.function, [])}", self._sources, self._vectorize)

    def _sources(self) -> list[str]:
        with llvm_lock:  # no fork may come in the middle of the import
            from cubesim.jit.numba_bridge import numba_ir
        return numba_ir(self.function)


def numba_kernel(function: Callable[..., Any]) -> NumbaKernel:
    """Compile a function, and the plain functions that it calls, in numba's nopython mode.

    Each parameter is an `int` or a record, by its annotation. It returns an integer or nothing, and can neither
    allocate nor raise.
    """
    return NumbaKernel(function, vectorize=False)


def vectorized_numba_kernel(function: Callable[..., Any]) -> NumbaKernel:
    """The same for a function that does its own arithmetic, whose inner loops LLVM should vectorise."""
    return NumbaKernel(function, vectorize=True)


class Inline:
    """Generated code of a few instructions, on integers and records, that numba puts in place of the call."""

    def __init__(self, body: Body) -> None:
        self.body = body

    def __call__(self, *arguments: Any) -> int:
        raise TypeError(f"{self.body.__name__} can only be called in a numba kernel")


def call(kernel: int, *arguments: Any) -> int:
    """Call the kernel at this address. Integers, records and pointers can be passed."""
    raise TypeError("call can only be called in a numba kernel")


def pointer(address: int, dtype: Any) -> Any:
    """The values of a NumPy scalar type, such as `np.float32`, from this address on. Index it as an array."""
    raise TypeError("pointer can only be called in a numba kernel")


def stack(count: int, dtype: Any) -> Any:
    """A pointer to a constant number of uninitialised values, which last until the asking function returns."""
    raise TypeError("stack can only be called in a numba kernel")


def address_of(values: Any) -> int:
    """The address of a pointer or a dataclass record."""
    raise TypeError("address_of can only be called in a numba kernel")


@Inline
def clear_bytes(address: Value, count: Value) -> None:
    Pointer(address, U8).clear(count)


@Inline
def copy_bytes(to: Value, source: Value, count: Value) -> None:
    Pointer(to, U8).copy_from(Pointer(source, U8), count)


def used_globals(function: Any) -> dict[str, Any]:
    names = [each.argval for each in dis.get_instructions(function) if each.opname == "LOAD_GLOBAL"]
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def _describe(thing: Any, seen: list[Any]) -> str:
    """All that the compiled code can take from a global: an edit to any callee, record or constant changes this."""
    if isinstance(thing, FunctionType | Inline):
        if thing in seen:
            return f"as number {seen.index(thing)}"
        seen.append(thing)
        if isinstance(thing, Inline):
            return trace(thing.body)
        if thing.__closure__:
            raise TypeError(f"{thing.__name__} is a closure: pass what it needs as arguments")
        code = thing.__code__
        parts = inspect.get_annotations(thing, eval_str=True) | used_globals(thing)
        described = [(name, _describe(each, seen)) for name, each in parts.items()]
        return repr((code.co_code, code.co_consts, code.co_names, code.co_varnames, described))
    if isinstance(thing, type) and fields(thing):
        return repr([thing.__base__, *((name, _describe(kind, seen)) for name, kind in fields(thing).items())])
    if isinstance(thing, type) and issubclass(thing, IntEnum):
        return repr(list(thing))
    if item := item_kind(thing):
        return f"{thing} of {_describe(item, seen)}"
    if isinstance(thing, ModuleType):
        if thing.__name__ not in ("math", "numpy"):
            raise TypeError(f"import from {thing.__name__} the names that a numba kernel uses")
        return thing.__name__
    return repr(thing.tolist() if isinstance(thing, np.ndarray) else thing)


@cache
def _toolchain() -> str:
    """The versions of Python, numba and our bridge to it, found without importing either of those."""
    numba = importlib.util.find_spec("numba")
    if numba is None or numba.origin is None:
        raise ModuleNotFoundError("cubesim needs numba")
    files = [Path(numba.origin).with_name("_version.py"), Path(__file__).with_name("numba_bridge.py")]
    return f"{sys.version} {hashlib.sha256(b''.join(file.read_bytes() for file in files)).hexdigest()}"
