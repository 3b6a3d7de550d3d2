"""A composition with some of its steps done another way."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cubesim.errors import CubeSimError
from cubesim.formats.catalog import FLOAT32, get_format
from cubesim.formats.convert import convert
from cubesim.formats.rounding import Conversion
from cubesim.ops.compose.replay import ChangedReplay, Float64Replay
from cubesim.ops.compose.tape import Entry, Line, Slot, Tape, leaves
from cubesim.ops.invocation import Invocation
from cubesim.ops.plan import Plan
from cubesim.ops.traits import UNCHANGED, Arguments, Route

Change: TypeAlias = Callable[[Invocation], Any]  # from a call to the result that it gives instead

_MOST_NESTED = 3


class Step(NamedTuple):
    """The calls of one operator from one source line, which a loop may repeat; or one of a few such calls."""

    place: str
    first: Invocation
    positions: tuple[int, ...]  # on the tape


def steps(tape: Tape) -> Iterator[Step]:
    """In the order of their first calls. Only the arrays of the step in hand are held."""
    calls: defaultdict[tuple[Line, Any], list[int]] = defaultdict(list)
    for position, entry in enumerate(tape.entries):
        calls[entry.line, entry.function].append(position)
    made: list[Invocation] = []

    def note(entry: Entry, call: Invocation) -> Any:
        made.append(call)
        return call.run()

    replay = ChangedReplay(tape, note)
    for position, entry in enumerate(tape.entries):
        replay.advance(position)
        if made:
            call, positions = made.pop(), calls[entry.line, entry.function]
            if position == positions[0]:
                yield Step(str(entry.line), call, tuple(positions))
            if 1 < len(positions) <= _MOST_NESTED:
                which = f"call {positions.index(position) + 1} of {call.operator.__name__}"
                yield Step(f"{entry.line}, {which}", call, (position,))


def rerun(tape: Tape, changes: Mapping[int, Change]) -> Any:
    """The composition's result if the calls at these positions are changed."""
    by_entry = {id(tape.entries[position]): change for position, change in changes.items()}
    return ChangedReplay(tape, lambda entry, call: by_entry.get(id(entry), Invocation.run)(call)).run()


def later_steps(tape: Tape, position: int) -> Callable[[np.ndarray], Any]:
    """The composition's result in float64, as a function of the array that one call gives."""
    before = Float64Replay(tape, checked=False)
    for each in range(position + 1):
        before.advance(each)

    def result(values: np.ndarray) -> Any:
        replay = Float64Replay(tape, checked=False)
        replay.values = {**before.values, tape.entries[position].result: values}
        for each in range(position + 1, len(tape.entries)):
            replay.advance(each)
        return replay.result()

    return result


def routes(tape: Tape, plan: Plan, arguments: Arguments) -> Iterator[Route]:
    """Each route is taken by all the steps that have it. Conventions come first."""
    found = {
        route.name: route._replace(changes=UNCHANGED, run=None) for step in steps(tape) for route in step.first.routes()
    }
    for route in sorted(found.values(), key=lambda route: not route.convention):
        yield route._replace(run=partial(_take_route, tape, route.name))
    if activated := _activated_products(tape):
        name = "products rounded to 16 bits before their activation, as by separate operators"
        yield Route(name, run=partial(rerun, tape, dict.fromkeys(activated, _narrowed)), if_followed=True)


def _activated_products(tape: Tape) -> list[int]:
    """The positions of the float32 products of 16-bit operands that go straight into an approximate function."""
    products, operands = dict[Slot, int](), set[Slot]()
    for position, entry in enumerate(tape.entries):
        if entry.plan and entry.roles and entry.roles.approximate:
            operands.update(x for x in leaves((entry.args, entry.kwargs)) if isinstance(x, Slot))
        elif entry.plan and entry.plan.kind in ("fp16", "bf16") and isinstance(entry.result, Slot):
            products[entry.result] = position
    return [position for product, position in products.items() if product in operands and product.dtype == np.float32]


def _narrowed(call: Invocation) -> Any:
    return convert(call.run(), Conversion(get_format(call.plan.kind)), to=FLOAT32)


def _take_route(tape: Tape, name: str) -> Any:
    def result(entry: Entry, call: Invocation) -> Any:
        if route := next((route for route in call.routes() if route.name == name), None):
            with suppress(CubeSimError):  # the route does not exist for this call's shapes
                return call.result_of(route)
        return call.run()

    return ChangedReplay(tape, result).run()
