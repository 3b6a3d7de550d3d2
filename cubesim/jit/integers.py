"""Integer helpers that run alike in Python, in numba loops and on generated values."""

from typing import Any, TypeVar

_Number = TypeVar("_Number", bound=Any)


def ceil_div(number: _Number, divisor: Any) -> _Number:
    """The quotient, rounded up, for a positive divisor."""
    quotient: _Number = (number + divisor - 1) // divisor
    return quotient


def round_up(number: _Number, multiple: Any) -> _Number:
    rounded: _Number = ceil_div(number, multiple) * multiple
    return rounded
