"""Generated kernels: run a body once on `Value`s, and load the IR that it leaves."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeAlias

from llvmlite import ir

from cubesim.jit.cache import ENTRY, load
from cubesim.jit.python_call import builtin, enter
from cubesim.jit.records import argument_words, from_words
from cubesim.jit.target import target
from cubesim.jit.values import I64, Value, as_value, current_builder

Body: TypeAlias = Callable[..., Value | None]


class Kernel:
    """Machine code that takes 64-bit integers (counts and addresses) and returns one.

    A parameter of the body may be annotated with a record's class. A body that takes `*arguments` needs its `arity`.
    """

    def __init__(self, body: Body, arity: int | None = None) -> None:
        source = trace(body, arity)
        self.address = load(source, lambda: [source])

    @property
    @cache  # noqa: B019 (kernels live for ever); cached_property's lock could be held across a fork
    def run(self) -> Callable[..., int]:
        """Call from Python, with the GIL released and in the default floating-point environment.

        An array stands for the address of its data. `None`, and any argument left out at the end, stands for 0.
        """
        return builtin(_entry().address, self.address)


def kernel(build: Callable[..., Body | tuple[Body, int]]) -> Callable[..., Kernel]:
    """Turn `build(*settings)`, which returns a body, into a function that compiles it once per (hashable) settings.

    A body that takes `*arguments` is returned together with its argument count.
    """

    @cache
    @wraps(build)
    def compiled(*settings: Any) -> Kernel:
        body = build(*settings)
        return Kernel(*body) if isinstance(body, tuple) else Kernel(body)

    return compiled


@kernel
def _entry() -> Body:
    return enter


def _kinds(body: Body) -> list[Any]:
    return [parameter.annotation for parameter in inspect.signature(body).parameters.values()]


def with_words(body: Body, *words: Value) -> Value | None:
    """Run a body on its arguments' words, with records made of them as its annotations say."""
    remaining = iter(words)
    return body(*[from_words(kind, remaining) for kind in _kinds(body)])


def trace(body: Body, arity: int | None = None) -> str:
    """The LLVM IR of a body."""
    count = arity or sum(map(argument_words, _kinds(body)))
    module = ir.Module()
    module.triple = target().triple
    function = ir.Function(module, ir.FunctionType(I64.llvm(), [I64.llvm()] * count), ENTRY)
    function.attributes.add("nounwind")
    entry, start = function.append_basic_block(), function.append_basic_block()
    builder = ir.IRBuilder(entry)
    builder.branch(start)
    builder.position_at_end(start)
    token = current_builder.set(builder)
    try:
        words = [Value(argument, I64) for argument in function.args]
        result = body(*words) if arity else with_words(body, *words)
        builder.ret(as_value(0 if result is None else result, I64).to(I64).ir)
    finally:
        current_builder.reset(token)
    return str(module)
