"""The one table from torch's operators to cubesim's, shared by torch mode, the device and triage.

An entry takes the `Settings` and then the torch operator's own arguments, and returns a `Lowering`. It raises
`CubeSimError` for arguments that it has no model of. In-place and `out=` forms share the plain form's entry.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from cubesim.hardware.evidence import Claim, Evidence
from cubesim.ops.plan import Call, Operator


class OperatorCall(NamedTuple):
    """`operator(*args, **kwargs)`, as `predict` and `diagnose` take it."""

    operator: Operator[Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _unchanged(result: Any) -> Any:
    return result


class Lowering(NamedTuple):
    """A call of a torch operator as calls of cubesim's."""

    calls: tuple[OperatorCall, ...]
    # Makes torch's result from the results of the calls, one argument for each, which hold tensors.
    finish: Callable[..., Any] = _unchanged

    def prepare(self) -> list[Call]:
        return [operator.prepare(*args, **kwargs) for operator, args, kwargs in self.calls]


class Entry(NamedTuple):
    lower: Callable[..., Lowering]
    on_cube: bool  # if such an operator falls to torch, the user is warned
    claims: tuple[Claim, ...]


Lower = TypeVar("Lower", bound=Callable[..., Lowering])

# By qualified name without the overload: "aten::mm", "npu::npu_rms_norm".
TABLE: dict[str, Entry] = {}


def entry(*names: str, on_cube: bool = False, assumed: str = "") -> Callable[[Lower], Lower]:
    """Put the function in the table. `assumed` says what stands in for a vendor's kernel that was not read."""

    def register(lower: Lower) -> Lower:
        for name in names:
            claim = Claim(name.partition("::")[2].lstrip("_"), assumed, Evidence.ASSUMED)
            TABLE[name] = Entry(lower, on_cube, (claim,) if assumed else ())
        return lower

    return register


def one_call(operator: Operator[Any], *args: Any, finish: Callable[..., Any] = _unchanged, **kwargs: Any) -> Lowering:
    return Lowering((OperatorCall(operator, args, kwargs),), finish)
