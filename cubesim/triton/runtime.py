"""One launch of a kernel: its programs in turn, on Triton's interpreter with our builder."""

import builtins
import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, _normalize_ty, mangle_type, type_canonicalisation_dict

from cubesim.errors import invalid
from cubesim.hardware.chip import Chip
from cubesim.triton import reductions
from cubesim.triton.arithmetic import Arithmetic
from cubesim.triton.garbage import following_garbage
from cubesim.triton.handles import dtype_of, handle_of
from cubesim.triton.memory import Memory
from cubesim.triton.rewriting import rewritten

KERNEL_TYPES = (JITFunction, interpreter.InterpretedFunction)
RUNNING: ContextVar["Runtime | None"] = ContextVar("runtime", default=None)

_SCALAR_TYPES = frozenset(type_canonicalisation_dict.values())
_MEMORY_METHODS = ("load", "store", "atomic", "descriptor")


class Builder(Arithmetic, Memory, type(interpreter.interpreter_builder)):  # type: ignore[misc]
    def __init__(self, chip: Chip) -> None:
        super().__init__()
        self.chip, self.bounds, self.loop_edges = chip, [], 0
        self.leaves_garbage = self.has_garbage = self.makes_pointers = False
        self.options: Any = replace(self.options, sanitize_overflow=False, arch=chip.soc_name)

    def get_string_attr(self, value: Any) -> Any:
        return value

    get_type_array_attr = get_string_attr


for _name in dir(Builder):
    if _name.startswith("create_") and not any(word in _name for word in _MEMORY_METHODS):
        setattr(Builder, _name, following_garbage(_name.removeprefix("create_"), getattr(Builder, _name)))


class Runtime:
    def __init__(self, chip: Chip, pads_with_zeros: bool) -> None:
        self.builder, self.pads_with_zeros = Builder(chip), pads_with_zeros
        self.semantic = TritonSemantic(self.builder)
        self._resolved: dict[int, tuple[Any, Callable[..., Any]]] = {}

    def launch(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        signature = _signature(kernel.fn)
        bound = signature.bind(*args, **{name: x for name, x in kwargs.items() if name in signature.parameters})
        bound.apply_defaults()
        extents = tuple(map(int, grid(dict(bound.arguments)) if callable(grid) else grid))
        if not 1 <= len(extents) <= 3:
            raise invalid(f"a grid has one to three axes, got {extents}")
        extents += (1,) * (3 - len(extents))
        annotations = _annotations(kernel.fn)
        arguments = {name: self._argument(x, annotations.get(name)) for name, x in bound.arguments.items()}
        self.builder.set_grid_dim(*extents)
        program, token = self._resolve(kernel), RUNNING.set(self)
        try:
            with np.errstate(all="ignore"):
                if hasattr(self.builder, "execute_with_sub_vec_simulation"):
                    self.builder.execute_with_sub_vec_simulation(program, arguments, extents)
                    return
                for index in np.ndindex(extents):
                    self.builder.set_grid_idx(*index)
                    program(**arguments)
        finally:
            RUNNING.reset(token)

    def _argument(self, x: Any, annotation: str | None = None) -> Any:
        if annotation == "constexpr":
            return x
        if isinstance(x, tuple):
            return interpreter._tuple_create(x, map(self._argument, x))
        if isinstance(x, int | float):
            kind = tl.str_to_ty(annotation if annotation in _SCALAR_TYPES else mangle_type(x), None)
            if kind.is_floating():
                return tl.tensor(self.builder.constant(x, kind), kind)
            return tl.tensor(handle_of(np.array([x]).astype(dtype_of(kind)), kind), kind)
        tensor: Any = x if hasattr(x, "untyped_storage") else getattr(x, "base", None)
        if hasattr(tensor, "untyped_storage"):
            if tensor.device.type not in ("cpu", "npu"):
                raise invalid(f"a simulated kernel takes tensors on the CPU, got one on {tensor.device}")
            start = tensor.untyped_storage().data_ptr()
            self.builder.bounds.append((start, start + tensor.untyped_storage().nbytes()))
        elif isinstance(x, np.ndarray):
            raise invalid("a Triton kernel takes torch tensors, got a NumPy array")
        return interpreter._implicit_cvt(x)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if inspect.ismethod(function):
            return function(*args, **kwargs)
        if id(function) not in self._resolved:  # hashing a kernel would make Triton parse it
            self._resolved[id(function)] = function, self._resolve(function)
        return self._resolved[id(function)][1](*args, **kwargs)

    def call_JitFunction(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Triton's own functions call this on its code generator."""
        return self.call(function, *args, **kwargs)

    def _resolve(self, function: Any) -> Callable[..., Any]:
        if isinstance(function, tl.constexpr):
            return self._resolve(function.value)
        if function is tl.flip:  # Triton's own mixes all lanes by XOR, which would spread garbage
            return reductions.flip
        if isinstance(function, KERNEL_TYPES):
            return rewritten(function.fn)(self)
        is_special = (getattr(function, "__module__", None) or "").startswith("triton.language")
        is_special = is_special and not getattr(function, "__qualname__", "").startswith("tensor_descriptor")
        if (is_special or function in (range, min, max)) and function.__name__ in _REPLACED:
            return partial(_REPLACED[function.__name__], self)
        if not tl.core.is_builtin(function):
            return function
        if function.__module__ == tl.math.__name__ and function.__name__ != "umulhi":
            function = inspect.unwrap(function)  # past the check for float32: the compiler takes 16-bit types too
        return partial(self.call_builtin, function)

    def call_builtin(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        kwargs["_semantic"] = self.semantic
        if _takes_generator(function):
            kwargs["_generator"] = self
        return function(*args, **kwargs)

    def assigned(self, value: Any) -> Any:
        return self.semantic.to_tensor(value, False)

    def boolean(self, is_and: bool, *operands: Callable[[], Any]) -> Any:
        """Constants short-circuit, and tensors combine lane by lane."""
        combine, result = self.semantic.logical_and if is_and else self.semantic.logical_or, None
        for operand in operands:
            value = operand()
            if isinstance(value, tl.tensor):
                result = value if result is None else combine(result, value)
            elif bool(value) != is_and:
                return value
        return value if result is None else result

    def negated(self, value: Any) -> Any:
        return self.semantic.not_(value) if isinstance(value, tl.tensor) else not value


@cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function)


@cache
def _annotations(function: Callable[..., Any]) -> dict[str, str]:
    return {name: _normalize_ty(kind) for name, kind in function.__annotations__.items()}


@cache
def _takes_generator(function: Callable[..., Any]) -> bool:
    return "_generator" in _signature(function).parameters


def _static_range(runtime: Runtime, arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **__: Any) -> range:
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    return range(start, stop, 1 if step is None else step)


def _range(runtime: Runtime, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """The index of a loop that is not unrolled is a tensor, as wide as its bounds."""
    is_long = any(isinstance(x, tl.tensor) and x.dtype.int_bitwidth == 64 for x in args)
    make, dtype = (runtime.builder.get_int64, tl.int64) if is_long else (runtime.builder.get_int32, tl.int32)
    for index in _static_range(runtime, *args, **kwargs):
        runtime.builder.loop_edges += 1
        yield tl.tensor(make(index), dtype)
    runtime.builder.loop_edges += 1


def _extreme(name: str, runtime: Runtime, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(x, tl.tensor) for x in args):
        return getattr(builtins, name[:3])(*args, **kwargs)
    result, *others = args
    for other in others:
        result = runtime.call(getattr(tl, name), result, other, **kwargs)
    return result


def _static_assert(runtime: Runtime, cond: Any, msg: str = "") -> None:
    if not cond:
        raise AssertionError(msg)


def _dot(
    runtime: Runtime, input: Any, other: Any, acc: Any = None, input_precision: Any = None, allow_tf32: Any = None,
    *args: Any, **kwargs: Any,
) -> Any:  # fmt: skip
    """The Ascend compiler defaults to "ieee". It reads "tf32" as "hf32", which plain Triton does not know."""
    precision = tl.core._unwrap_if_constexpr(input_precision) or ("tf32" if allow_tf32 else "ieee")
    precision = "tf32" if precision == "hf32" else precision
    return runtime.call_builtin(tl.dot, input, other, acc, precision, None, *args, **kwargs)


def _dot_scaled(runtime: Runtime, *args: Any, **kwargs: Any) -> Any:
    def constant(x: Any) -> Any:
        return tl.constexpr(x) if isinstance(x, str) else x

    return runtime.call_builtin(tl.dot_scaled, *map(constant, args), **{k: constant(x) for k, x in kwargs.items()})


def _load(
    runtime: Runtime, pointer: Any, mask: Any = None, other: Any = None, *args: Any, care_padding: Any = None,
    **kwargs: Any,
) -> Any:  # fmt: skip
    """Some Triton-Ascend builds have `care_padding`, which asks for zeros in masked lanes."""
    zeros = runtime.pads_with_zeros if care_padding is None else bool(care_padding)
    padding = args[1] if len(args) > 1 else kwargs.get("padding_option")
    runtime.builder.leaves_garbage = not (zeros or padding) and tl.core._unwrap_if_constexpr(other) is None
    try:
        return runtime.call_builtin(tl.load, pointer, mask, other, *args, **kwargs)
    finally:
        runtime.builder.leaves_garbage = False


def _hint(runtime: Runtime, input: Any, values: Any) -> Any:
    return input


# What the compiler treats specially, by its name in the language or among Python's builtins.
_REPLACED: dict[str, Callable[..., Any]] = {
    "range": _range,
    "parallel": _range,
    "static_range": _static_range,
    "min": partial(_extreme, "minimum"),
    "max": partial(_extreme, "maximum"),
    "static_assert": _static_assert,
    "static_print": lambda runtime, *args, **kwargs: print(*args, **kwargs),
    "scope": lambda runtime, *args, **kwargs: nullcontext(),
    "reduce": reductions.reduce,
    "associative_scan": reductions.associative_scan,
    "dot": _dot,
    "dot_scaled": _dot_scaled,
    "load": _load,
    **dict.fromkeys(("multiple_of", "max_contiguous", "max_constancy"), _hint),
}
