"""From a plain function to numba's LLVM IR. This is imported only when a kernel is not in the cache."""

import gc
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Flags, compile_extra
from numba.core.compiler_lock import global_compiler_lock
from numba.core.datamodel import models
from numba.core.registry import cpu_target
from numba.extending import intrinsic, register_model

from cubesim.jit import flow, loops
from cubesim.jit.compiler import trace, with_words
from cubesim.jit.records import by_address, by_value, fields, item_kind, size_in_words
from cubesim.jit.values import F64, I32, I64, Value, as_value, builder, call_llvm, current_builder

# What a user may have set for their own numba code.
_SETTINGS = {"DISABLE_JIT": 0, "BOUNDSCHECK": 0}
_RETURNED_NONE = -2  # a status in numba's calling convention

if hasattr(os, "register_at_fork"):
    _lock = global_compiler_lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def numba_ir(function: Callable[..., Any]) -> list[str]:
    """A kernel's entry, which takes words, and the modules of all that it calls."""
    hints = inspect.get_annotations(function, eval_str=True)
    signature = tuple([_numba_type(hints[name]) for name in inspect.signature(function).parameters])
    with _own_settings():
        compiled = _compiled(function, signature)
    returns = compiled.signature.return_type
    if returns not in (types.none, types.int64) and not isinstance(returns, types.IntegerLiteral):
        raise TypeError(f"{function.__name__} returns {returns}; a kernel returns an int64 or nothing")
    parameters = compiled.target_context.call_conv.get_function_type(returns, signature).args

    def entry(*words: Value) -> Value:
        result, exception = (flow.stack_slot(pointer.pointee) for pointer in parameters[:2])
        arguments = [
            word.ir if type == I64.llvm() else builder().inttoptr(word.ir, type)
            for word, type in zip(words, parameters[2:], strict=True)
        ]
        status = Value(call_llvm(compiled.fndesc.mangled_name, I32.llvm(), result, exception, *arguments), I32)
        with flow.when((status != 0) & (status != _RETURNED_NONE), likely=False):
            call_llvm("llvm.trap", ir.VoidType())
        return as_value(0, I64) if returns == types.none else Value(builder().load(result), I64)

    return [trace(entry, len(parameters) - 2), *compiled.library.sources]


@contextmanager
def _own_settings() -> Iterator[None]:
    with global_compiler_lock:
        saved = {name: getattr(numba.config, name) for name in _SETTINGS}
        collecting = gc.isenabled()
        try:
            gc.disable()  # a tenth of the time would go on it
            vars(numba.config).update(_SETTINGS)
            yield
        finally:
            vars(numba.config).update(saved)
            if collecting:
                gc.enable()


class _Library(JITCodeLibrary):
    """Only collects IR. numba's own would optimise each function and make machine code of it, again in each caller."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.sources: dict[str, None] = {}

    def add_ir_module(self, module: ir.Module) -> None:
        self.sources[cgutils.normalize_ir_text(str(module))] = None

    def add_linking_library(self, library: Any) -> None:
        self.sources |= library.sources if isinstance(library, _Library) else {library.get_llvm_str(): None}

    def finalize(self) -> None:
        pass


@cache
def _compiled(function: Any, signature: tuple[types.Type, ...]) -> Any:
    scope = {
        name: _callable(each) if isinstance(each, FunctionType | loops.Inline) else each
        for name, each in loops.used_globals(function).items()
    }
    copy = FunctionType(function.__code__, {"__name__": function.__module__, **scope})
    flags: Any = Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.nrt, flags.boundscheck, flags.error_model = False, False, "numpy"
    contexts = cpu_target.typing_context, cpu_target.target_context
    return compile_extra(*contexts, copy, signature, None, flags, {}, library=_Library(function.__name__))


@cache
def _callable(function: Any) -> Any:
    """What stands for a function in its caller's globals."""
    if isinstance(function, loops.Inline):
        return _inlined(partial(with_words, function.body))
    if function in _INTRINSICS:
        return _INTRINSICS[function]

    @intrinsic
    def helper(_: Any, *arguments: types.Type) -> Any:
        compiled = _compiled(function, tuple(map(types.unliteral, arguments)))

        def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            unpacked = cgutils.unpack_tuple(builder, values[0], len(arguments))
            return context.call_internal(builder, compiled.fndesc, compiled.signature, unpacked)

        return compiled.signature.return_type(types.StarArgTuple.from_types(compiled.signature.args)), emit

    return helper


class _Record(types.Record):
    """A record that may hold pointers and tuples, for which NumPy has no dtype."""

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"V{self.size}")


register_model(_Record)(models.RecordModel)


@cache
def _numba_type(kind: Any) -> types.Type:
    if by_value(kind):
        return types.BaseTuple.from_types([_numba_type(field) for field in fields(kind).values()], kind)
    if by_address(kind):
        members: list[Any] = []
        offset = 0
        for name, field in fields(kind).items():
            members.append((name, {"type": _numba_type(field), "offset": offset}))
            offset += 8 * size_in_words(field)
        return _Record(members, offset, aligned=True)
    if item := item_kind(kind):
        return types.CPointer(_numba_type(item))
    return {int: types.int64, float: types.float64}[kind]


@contextmanager
def generating(numba_builder: ir.IRBuilder) -> Iterator[None]:
    """Let operations on `Value`s add to the function that numba is lowering."""
    token = current_builder.set(numba_builder)
    try:
        yield
    finally:
        current_builder.reset(token)


def _words(context: Any, type: Any, value: Any) -> list[Value]:
    if isinstance(type, types.Tuple | types.UniTuple | types.NamedTuple | types.NamedUniTuple):
        items = cgutils.unpack_tuple(builder(), value, len(type))
        return [word for each in zip(type.types, items, strict=True) for word in _words(context, *each)]
    if isinstance(type, types.Record | types.CPointer):
        return [Value(builder().ptrtoint(value, I64.llvm()), I64)]
    if isinstance(type, types.Float):
        return [Value(context.cast(builder(), value, type, types.float64), F64).bits]
    return [Value(context.cast(builder(), value, type, types.int64), I64)]


def _inlined(body: Callable[..., Value | None]) -> Any:
    @intrinsic
    def inlined(_: Any, *arguments: types.Type) -> Any:
        def emit(context: Any, numba_builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            with generating(numba_builder):
                result = body(*_words(context, signature.args[0], values[0]))
                return as_value(0 if result is None else result, I64).to(I64).ir

        return types.int64(types.StarArgTuple.from_types(arguments)), emit

    return inlined


@intrinsic
def _pointer(_: Any, address: types.Type, dtype: types.NumberClass) -> Any:
    type = types.CPointer(dtype.instance_type)

    def emit(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(type))

    return type(types.int64, dtype), emit


@intrinsic(prefer_literal=True)
def _stack(_: Any, count: Any, dtype: types.NumberClass) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, *_: Any) -> Any:
        with builder.goto_entry_block():
            space = builder.alloca(context.get_data_type(dtype.instance_type), count.literal_value)
        space.align = 64
        return space

    if not isinstance(count, types.IntegerLiteral):
        return None
    return types.CPointer(dtype.instance_type)(count, dtype), emit


_INTRINSICS = {
    loops.call: _inlined(flow.call),
    loops.address_of: _inlined(lambda address: address),
    loops.pointer: _pointer,
    loops.stack: _stack,
}
