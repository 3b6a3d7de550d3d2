"""Refusing those of a vendor interface's arguments that cubesim has no model of."""

from typing import Any

from cubesim.errors import invalid


def refuse_unmodelled(**arguments: Any) -> None:
    for name, argument in arguments.items():
        if argument is not None:
            raise invalid(f"cubesim does not model {name}; pass None")


def refuse_unless(name: str, value: Any, *modelled: Any) -> None:
    if not isinstance(value, int | float | str) or value not in modelled:
        raise invalid(f"cubesim models {name} {' or '.join(map(repr, modelled))}, got {value!r:.40}")
