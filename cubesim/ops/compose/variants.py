"""A composition with some of its steps done another way."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from cubesim.errors import CubeSimError
from cubesim.formats.catalog import FLOAT32, get_format
from cubesim.formats.convert import convert
from cubesim.formats.rounding import Conversion
from cubesim.ops.compose.replay import ChangedReplay
from cubesim.ops.compose.tape import Entry, Line, Slot, Tape, leaves
from cubesim.ops.invocation import Invocation
from cubesim.ops.plan import Plan
from cubesim.ops.traits import UNCHANGED, Arguments, Route


class Step(NamedTuple):
    """The calls of one operator from one source line, which a loop may repeat."""

    line: Line
    first: Invocation
    # The composition's result if each of these calls gives what the function makes of it.
    rerun: Callable[[Callable[[Invocation], Any]], Any]


def steps(tape: Tape) -> Iterator[Step]:
    """In the order of their first calls. Only the arrays of the step in hand are held."""
    seen: set[tuple[Line, Any]] = set()
    new: list[Step] = []

    def note(entry: Entry, call: Invocation) -> Any:
        if (entry.line, entry.function) not in seen:
            seen.add((entry.line, entry.function))
            new.append(Step(entry.line, call, partial(_rerun, tape, entry)))
        return call.run()

    replay = ChangedReplay(tape, note)
    for position in range(len(tape.entries)):
        replay.advance(position)
        if new:
            yield new.pop()


def routes(tape: Tape, plan: Plan, arguments: Arguments) -> Iterator[Route]:
    """Each route is taken by all the steps that have it. Conventions come first."""
    found = {
        route.name: route._replace(changes=UNCHANGED, run=None) for step in steps(tape) for route in step.first.routes()
    }
    for route in sorted(found.values(), key=lambda route: not route.convention):
        yield route._replace(run=partial(_take_route, tape, route.name))
    if activated := _activated_products(tape):
        name = "products rounded to 16 bits before their activation, as by separate operators"
        yield Route(name, run=lambda: ChangedReplay(tape, partial(_narrowed, activated)).run(), if_followed=True)


def _activated_products(tape: Tape) -> set[Slot]:
    """The float32 products of 16-bit operands that go straight into an approximate function."""
    products, operands = set(), set()
    for entry in tape.entries:
        if entry.plan and entry.roles and entry.roles.approximate:
            operands.update(x for x in leaves((entry.args, entry.kwargs)) if isinstance(x, Slot))
        elif entry.plan and entry.plan.kind in ("fp16", "bf16") and entry.plan.format == FLOAT32:
            products.update(leaves(entry.result))
    return products & operands


def _narrowed(products: set[Slot], entry: Entry, call: Invocation) -> Any:
    if not isinstance(entry.result, Slot) or entry.result not in products:
        return call.run()
    return convert(call.run(), Conversion(get_format(call.plan.kind)), to=FLOAT32)


def _rerun(tape: Tape, first: Entry, change: Callable[[Invocation], Any]) -> Any:
    def result(entry: Entry, call: Invocation) -> Any:
        return change(call) if (entry.line, entry.function) == (first.line, first.function) else call.run()

    return ChangedReplay(tape, result).run()


def _take_route(tape: Tape, name: str) -> Any:
    def result(entry: Entry, call: Invocation) -> Any:
        if route := next((route for route in call.routes() if route.name == name), None):
            with suppress(CubeSimError):  # the route does not exist for this call's shapes
                return call.result_of(route)
        return call.run()

    return ChangedReplay(tape, result).run()
