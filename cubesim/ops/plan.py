"""Plan, then run: what every operator has in common."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import update_wrapper
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, TypeAlias

from cubesim.formats.arrays import tensors_in_tensors_out
from cubesim.formats.catalog import Format
from cubesim.formats.rounding import Conversion
from cubesim.hardware.accumulation import Accumulation
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim
from cubesim.ops.traits import Arguments, Mistakes, Roles, Routes, nothing

if TYPE_CHECKING:
    from cubesim.ops.compose.tape import Tape
    from cubesim.ops.products import Head, Product
    from cubesim.ops.vector.expressions import Expression

P = ParamSpec("P")

# Every operator of this package, by name.
OPERATORS: dict[str, "Operator[...]"] = {}

Handler: TypeAlias = Callable[["Operator[...]", tuple[Any, ...], dict[str, Any]], Any]
_HANDLER: ContextVar[Handler | None] = ContextVar("handler", default=None)


@contextmanager
def intercepting(handler: Handler | None) -> Iterator[None]:
    """Hand this thread's operator calls to `handler(operator, args, kwargs)`, but not those that it makes itself."""
    token = _HANDLER.set(handler)
    try:
        yield
    finally:
        _HANDLER.reset(token)


@dataclass(frozen=True)
class Plan:
    """What an operator will do, decided from shapes and dtypes alone."""

    operator: str
    chip: Chip
    shape: tuple[int, ...]
    format: Format
    # The roundings that each array argument goes through before any arithmetic, by the argument's name.
    operand_steps: Mapping[str, tuple[Conversion, ...]] = field(default_factory=dict)
    # The roundings from the accumulator to the output.
    output_steps: tuple[Conversion, ...] = ()
    kind: str | None = None  # the cube's operand kind ("fp16", "hf32", ...), or None off the cube
    accumulation: Accumulation | None = None
    depth: int = 0  # products per output
    roundings: int = 0  # times that an output's accumulator is rounded
    claims: tuple[Claim, ...] = ()  # what the result rests on
    notes: tuple[str, ...] = ()  # reroutes, and where the device may differ


class Call(NamedTuple):
    """An operator with checked arguments, ready to run any number of times."""

    plan: Plan
    run: Callable[[], Any]
    # The result in float64, from the operands as given.
    reference: Callable[[], Any]
    # The float32 or int32 accumulators before `plan.output_steps`, for operators that have one per output.
    accumulators: Callable[[], Any] | None = None
    roles: Roles = Roles()
    # Both take the plan and the call's arguments by name, defaults included.
    routes: Routes = nothing
    mistakes: Mistakes = nothing
    products: "Callable[[], Iterable[Product | Head]] | None" = None  # the output as plain matrix products
    # The operator and its arguments by name, if this call is only another way into that one.
    delegate: "tuple[Operator[...], Arguments] | None" = None
    tape: "Tape | None" = None  # the steps of a composition
    # The accumulators after this one rounding instead of `plan.output_steps`, without holding them all in float32.
    accumulators_as: Callable[[Conversion], Any] | None = None
    expression: "Callable[[str], Expression | None] | None" = None  # the formula of the result with this name


class Operator(Generic[P]):
    """Decorates a function that checks its arguments and returns a `Call`, so that calling it gives the result."""

    __name__: str
    # For an operator of quantised operands: its reference where those, and their scales, are unrounded float64.
    unquantized: Callable[..., Any] | None = None

    def __init__(self, prepare: Callable[P, Call]) -> None:
        update_wrapper(self, prepare)
        self.__signature__ = inspect.signature(prepare).replace(return_annotation=inspect.Signature.empty)
        self.prepare = prepare
        self._run = tensors_in_tensors_out(lambda *args, **kwargs: prepare(*args, **kwargs).run())
        self._reference = tensors_in_tensors_out(lambda *args, **kwargs: prepare(*args, **kwargs).reference())
        if prepare.__module__.startswith(f"{__package__}."):
            OPERATORS[self.__name__] = self

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        handler = _HANDLER.get()
        if handler is None:
            return self._run(*args, **kwargs)
        with intercepting(None):
            return handler(self, args, kwargs)

    def plan(self, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """What the same call would do, without computing anything."""
        return self.prepare(*args, **kwargs).plan

    def reference(self, *args: P.args, **kwargs: P.kwargs) -> Any:
        """The same call in float64, on the operands as given. Hardware choices do not change it."""
        if "chip" not in kwargs and any("float8" in str(getattr(x, "dtype", "")) for x in (*args, *kwargs.values())):
            kwargs["chip"] = "950"  # the chip that accepts these operands
        with intercepting(None):
            return self._reference(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<cubesim operator {self.__name__}>"
