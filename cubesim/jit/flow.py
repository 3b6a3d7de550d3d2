"""What a generated piece needs to keep its vectors in registers along one run. Other control flow belongs in numba."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

from cubesim.jit.values import I64, Operand, Value, as_value, builder, unify


def stack_slot(type: ir.Type) -> Any:
    """Space in the kernel's frame, reserved once however often the asking code runs."""
    with builder().goto_entry_block():
        return builder().alloca(type)


class Variable:
    """A value that loops and branches can change: read and assign `.value`."""

    def __init__(self, initial: Value | int) -> None:
        first = as_value(initial, I64)
        self._like = first
        self._slot = stack_slot(first.ir.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot), self._like.type, self._like.lanes)

    @value.setter
    def value(self, new: Operand) -> None:
        builder().store(unify(new, self._like)[0].ir, self._slot)


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    test, body, after = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().ir, body, after)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(after)


def loop(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    """`for i in loop(...)` counts upwards at run time; its body is traced once and must not `break`."""
    index = Variable(start)
    with repeat_while(lambda: index.value < stop):
        current = index.value
        yield current
        index.value = current + step


def when(condition: Value, likely: bool | None = None) -> AbstractContextManager[Any]:
    return builder().if_then(condition.ir, likely)


def branch(condition: Value, likely: bool | None = None) -> AbstractContextManager[Any]:
    """`with branch(x) as (then, otherwise)`, followed by `with then:` and `with otherwise:`."""
    return builder().if_else(condition.ir, likely)


def call(address: Value, *arguments: Value | int) -> Value:
    """Call another kernel by its address."""
    signature = ir.FunctionType(I64.llvm(), [I64.llvm()] * len(arguments))
    function = builder().inttoptr(address.ir, signature.as_pointer())
    return Value(builder().call(function, [as_value(argument, I64).ir for argument in arguments]), I64)
