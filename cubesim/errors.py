"""The one exception that cubesim raises for input it refuses."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any


class Status(IntEnum):
    """The vendor's aclnn status codes."""

    SUCCESS = 0
    PARAM_NULLPTR = 161001
    PARAM_INVALID = 161002
    RUNTIME_ERROR = 361001
    INNER_NULLPTR = 561103


class CubeSimError(ValueError):
    """Refused input. `status` is the code that the aclnn operator would return, if it has one."""

    def __init__(self, message: str, status: Status | None = None) -> None:
        super().__init__(message)
        self.status = status


def invalid(message: str) -> CubeSimError:
    """The refusal of a dtype, shape or attribute."""
    return CubeSimError(message, Status.PARAM_INVALID)


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Start each refusal with what it concerns, such as a file's name."""
    try:
        yield
    except CubeSimError as error:
        raise CubeSimError(f"{subject}: {error}", error.status) from None


def check_not_lfs_pointer(head: bytes) -> None:
    """Refuse the stub that a clone without Git LFS has in place of a large file."""
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise CubeSimError("it is a Git LFS pointer, not the data; fetch that with 'git lfs pull'")


def as_integer(value: Any, name: str, low: int | None = None, high: int | None = None) -> int:
    """`value` as an int within the inclusive bounds."""
    if value is None:
        raise CubeSimError(f"{name} is required, got None", Status.PARAM_NULLPTR)
    try:
        number = operator.index(value)
    except TypeError:
        raise invalid(f"{name} must be an integer, got {value!r}") from None
    if low is not None and number < low:
        raise invalid(f"{name} must be at least {low}, got {number}")
    if high is not None and number > high:
        raise invalid(f"{name} must be at most {high}, got {number}")
    return number
