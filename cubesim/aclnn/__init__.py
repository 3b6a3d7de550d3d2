"""The vendor's aclnn operators: their names, argument order, two calls and status codes, over cubesim's operators.

For each operator X there are `aclnnXGetWorkspaceSize(*arguments, chip=...)`, which checks and plans, and
`aclnnX(workspace, size, executor, stream)`, which writes the outputs. Both return status codes. `run("X", *arguments)`
does both, and raises `CubeSimError` instead.
"""

import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from cubesim.aclnn.table import OPERATORS
from cubesim.aclnn.tensors import MAY_BE_NONE, WRITTEN, Output
from cubesim.errors import CubeSimError, Status, invalid
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.ops.plan import Call, Operator, Plan

__all__ = ["OPERATORS", "Executor", "Output", "aclGetRecentErrMsg", "optional", "outputs", "parameters", "run"]

_recent = threading.local()


@dataclass(frozen=True)
class Executor:
    """A planned call. It reads its tensors when it runs, and may run any number of times."""

    name: str
    call: Call = field(repr=False)

    @property
    def plan(self) -> Plan:
        return self.call.plan


class Planned(NamedTuple):
    """What the first call returns. The simulator allocates for itself, so `workspace_size` is 0."""

    status: Status
    workspace_size: int
    executor: Executor | None


@cache
def parameters(name: str) -> tuple[str, ...]:
    """The operator's arguments, by the vendor's names and in the vendor's order."""
    return tuple(inspect.signature(OPERATORS[_known(name)]).parameters)[1:]


def outputs(name: str) -> tuple[str, ...]:
    """The arguments that the operator writes, in the order in which `run` returns them."""
    return _marked(_known(name), WRITTEN)


def optional(name: str) -> tuple[str, ...]:
    """The arguments that may be None, at least in some calls."""
    return _marked(_known(name), MAY_BE_NONE)


@cache
def _marked(name: str, mark: str) -> tuple[str, ...]:
    found = inspect.signature(OPERATORS[name]).parameters.values()
    return tuple(each.name for each in found if mark in getattr(each.annotation, "__metadata__", ()))


@Operator
def run(name: str, /, *arguments: Any, chip: ChipLike | None = None) -> Call:
    """Both calls of the operator with this name. Returns its outputs; an `Output()` in place of one is allocated."""
    name = _known(name)
    names = parameters(name)
    if len(arguments) != len(names):
        raise invalid(f"aclnn{name} takes {len(names)} arguments ({', '.join(names)}), got {len(arguments)}")
    for parameter, argument in zip(names, arguments, strict=True):
        if argument is None and parameter not in optional(name):
            raise CubeSimError(f"{parameter} is required, got None", Status.PARAM_NULLPTR)
    usual = "950" if "Mx" in name else "910b"
    return OPERATORS[name](get_chip(usual if chip is None else chip), *arguments)


def aclGetRecentErrMsg() -> str | None:
    """Why this thread's last call was refused. Reading it clears it."""
    return _recent.__dict__.pop("message", None)


def _known(name: Any) -> str:
    if (short := str(name).removeprefix("aclnn")) not in OPERATORS:
        raise invalid(f"unknown aclnn operator {name!r}; use {', '.join(OPERATORS)}")
    return short


def _refused(error: CubeSimError) -> Status:
    _recent.message = str(error)
    return error.status or Status.PARAM_INVALID


def _two_calls(name: str) -> dict[str, Callable[..., Any]]:
    def first(*arguments: Any, chip: ChipLike | None = None) -> Planned:
        try:
            call = run.prepare(name, *arguments, chip=chip)
        except CubeSimError as error:
            return Planned(_refused(error), 0, None)
        # Planning unpacks some operands, so each run plans again and sees the tensors as they are then.
        return Planned(Status.SUCCESS, 0, Executor(name, call._replace(run=lambda: run(name, *arguments, chip=chip))))

    def second(workspace: Any, workspace_size: int, executor: Executor | None, stream: Any = None) -> Status:
        try:
            if executor is None:
                raise CubeSimError("executor is required, got None", Status.PARAM_NULLPTR)
            if not isinstance(executor, Executor) or executor.name != name:
                raise invalid(f"executor must come from aclnn{name}GetWorkspaceSize, got {executor!r}")
            executor.call.run()
        except CubeSimError as error:
            return _refused(error)
        return Status.SUCCESS

    first.__doc__ = f"Check and plan ({', '.join(parameters(name))}). Returns (status, workspace_size, executor)."
    second.__doc__ = "Write the planned call's outputs and return the status. `workspace` and `stream` are ignored."
    calls: dict[str, Callable[..., Any]] = {f"aclnn{name}GetWorkspaceSize": first, f"aclnn{name}": second}
    for public_name, function in calls.items():
        function.__name__ = function.__qualname__ = public_name
    return calls


_CALLS = {public_name: call for name in OPERATORS for public_name, call in _two_calls(name).items()}
globals().update(_CALLS)
__all__ += list(_CALLS)
