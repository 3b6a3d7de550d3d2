"""A composition's legal routes and likely mistakes: those of its steps."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from cubesim.errors import CubeSimError
from cubesim.ops.compose.replay import ChangedReplay
from cubesim.ops.compose.tape import Entry, Line, Tape
from cubesim.ops.invocation import Invocation
from cubesim.ops.plan import Plan
from cubesim.ops.traits import Arguments, Mistake, Route

# A loop's steps lie on different outputs' paths, so their approximations do not pile up.
MOST_APPROXIMATIONS = 4


def routes(tape: Tape, plan: Plan, arguments: Arguments) -> Iterator[Route]:
    """Each route is taken by all the steps that have it."""
    names: dict[str, None] = {}

    def note(entry: Entry, step: Invocation) -> Any:
        names.update(dict.fromkeys(_routes(step)))
        return step.run()

    def take(name: str, entry: Entry, step: Invocation) -> Any:
        return _result(step, _routes(step).get(name))

    ChangedReplay(tape, note).run()
    for name in names:
        yield Route(name, run=lambda name=name: ChangedReplay(tape, partial(take, name)).run())  # type: ignore[misc]


def mistakes(tape: Tape, plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
    """Each mistake is made by all the steps of one line, as a wrong line in a loop would."""
    found: dict[tuple[Line, str, str, int], str] = {}

    def note(entry: Entry, step: Invocation) -> Any:
        for key, mistake in _mistakes(step).items():
            found.setdefault((entry.line, *key), mistake.explanation)
        return step.run()

    def make(line: Line, key: Any, entry: Entry, step: Invocation) -> Any:
        return _result(step, _mistakes(step).get(key) if entry.line == line else None)

    ChangedReplay(tape, note).run()
    for (line, *key), explanation in found.items():
        change = partial(make, line, tuple(key))
        yield Mistake(str(key[1]), f"At {line}: {explanation}", run=lambda c=change: ChangedReplay(tape, c).run())  # type: ignore[misc]


def _result(step: Invocation, variant: Route | Mistake | None) -> Any:
    if variant is None:
        return step.run()
    try:
        return variant.run() if variant.run else step.changed(**variant.changes).run()
    except CubeSimError:  # this step has no such variant
        return step.run()


def _routes(step: Invocation) -> dict[str, Route]:
    return {route.name: route for route in step.call.routes(step.plan, _with_defaults(step))}


def _mistakes(step: Invocation) -> dict[tuple[str, str, int], Mistake]:
    arguments, counts, found = _with_defaults(step), Counter[str](), {}
    for mistake in (*step.call.mistakes(step.plan, arguments), *_common_mistakes(step, arguments)):
        counts[mistake.cause] += 1
        found[step.plan.operator, mistake.cause, counts[mistake.cause]] = mistake
    return found


def _common_mistakes(step: Invocation, arguments: Arguments) -> Iterator[Mistake]:
    return iter(())


def _with_defaults(step: Invocation) -> Arguments:
    parameters = step.operator.__signature__.parameters
    return {name: step.arguments.get(name, each.default) for name, each in parameters.items()}
