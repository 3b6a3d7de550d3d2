"""The first NaN or Inf in a dump, from the largest and smallest value that msprobe lists for each tensor."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from cubesim.errors import CubeSimError
from cubesim.files.msprobe import DumpedTensor
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32
from cubesim.torch.tensors import map_leaves
from cubesim.torch.triage.readings import leaves
from cubesim.torch.triage.records import Records

_NAN, _INF, _MINUS_INF, _SATURATED = "NaN", "Inf", "-Inf", "float16's largest value"
_LOWEST = {each.name: each.min_value for each in (FLOAT16, BFLOAT16, FLOAT32)}
_UNINITIALISED = re.compile(r"empty|resize")


def first_overflow(records: Records) -> tuple[int, str, str, bool] | None:
    """Its place among the records, the record's name, what it holds, and whether its inputs had overflowed."""
    deliberate: set[str] = set()
    has_masked = False
    for position, name in enumerate(_in_order_of_ending(records)):
        with suppress(CubeSimError):  # a damaged record is reported as unjudged
            parts, parsed = records[name].parts, records.names[name]
            is_gradient = parsed.direction == "parameters_grad"
            outputs = [x for x in leaves(dict(parts) if is_gradient else parts.get("output")) if x]
            made = _specials(outputs)
            if not made or _UNINITIALISED.search(parsed.subject):
                continue
            given = [parts.get(each) for each in ("input", "kwargs", "parameters")]
            if parsed.direction == "backward" and parsed.going("forward") in records.names:
                given += [records[parsed.going("forward")].parts.get(each) for each in ("input", "kwargs")]
            inputs = [x for x in leaves(given) if x]
            held, numbers = _specials(inputs), _numbers(given)
            # A mask's -Inf is asked for by number, comes in with a tensor, or is a sum with the lowest finite value.
            masks = _MINUS_INF in held or any(map(_is_mask, [*inputs, *outputs]))
            if masks or min(numbers, default=0) <= FLOAT16.min_value:
                has_masked |= made == {_MINUS_INF}
                made.discard(_MINUS_INF)
            asked = {_INF: math.inf in numbers, _SATURATED: FLOAT16.max_value in numbers, _NAN: False}
            deliberate |= {each for each in made if asked.get(each)}
            made -= {each for each in deliberate if asked[each] or each in held}
            if found := next((each for each in (_NAN, _INF, _MINUS_INF, _SATURATED) if each in made), None):
                unmasked = _specials(x for x in inputs if not _is_mask(x))
                excused = deliberate | {_MINUS_INF} if has_masked else deliberate
                return position, name, found, bool(unmasked - excused)
    return None


def _in_order_of_ending(records: Records) -> Iterator[str]:
    """msprobe may list a module when it starts, ahead of the calls inside it."""
    waiting = {name: len(children) for name, children in records.children.items()}
    listed = set()
    for name in records.names:
        listed.add(name)
        while name in listed and not waiting.get(name):
            listed.remove(name)
            yield name
            name = records.parents.get(name, "")
            waiting[name] = waiting.get(name, 0) - 1
    yield from (name for name in records.names if name in listed)


def _range(x: DumpedTensor) -> tuple[float, float]:
    """Mean and Norm tell nothing, since msprobe may compute them in the tensor's own type."""
    try:
        return float(x.statistics["Min"]), float(x.statistics["Max"])
    except (KeyError, TypeError, ValueError, OverflowError):
        return 0, 1


def _specials(tensors: Iterable[DumpedTensor]) -> set[str]:
    found = set()
    for x in tensors:
        low, high = _range(x)
        tests = {
            _NAN: math.isnan(low) or math.isnan(high),
            _INF: high == math.inf,
            _MINUS_INF: low == -math.inf,
            _SATURATED: high == FLOAT16.max_value and _format_name(x) == FLOAT16.name,
        }
        found |= {name for name, holds in tests.items() if holds}
    return found


def _is_mask(x: DumpedTensor) -> bool:
    low, high = _range(x)
    return high == 0 and low <= _LOWEST.get(_format_name(x), -math.inf)


def _format_name(x: DumpedTensor) -> str:
    return x.dtype.lower().removeprefix("torch.")


def _numbers(arguments: Any) -> list[float]:
    found: list[float] = []
    map_leaves(lambda x: found.append(x) if isinstance(x, float) else None, arguments)
    return found
