"""What an operator tells the analyses about itself, so that they never go by its name or its parameters' names."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from cubesim.formats.catalog import FLOAT32, Format

if TYPE_CHECKING:
    from cubesim.ops.plan import Plan

Arguments: TypeAlias = Mapping[str, Any]
UNCHANGED: Arguments = MappingProxyType({})


@dataclass(frozen=True)
class Roles:
    """The part that each argument plays, by parameter name. An argument that is absent or None plays none."""

    factors: tuple[str, ...] = ()  # the left and right operands of a sum of products
    addends: tuple[str, ...] = ()  # added to that sum
    scales: tuple[str, ...] = ()  # multiply a factor, an addend or the sum
    summands: tuple[str, ...] = ()  # the result is a weighted sum of these: a reduction's x, attention's v
    outputs: tuple[str, ...] = ()  # the names of several results, in order
    axes: tuple[str, ...] = ()  # the names of the output's last axes: ("batch", "head", "query", "channel")
    determined: bool = False  # the device has no freedom: any other bit is a bug
    approximate: int = 0  # exp, ln, sqrt and divide on the way to one output, each of which may be an ULP off
    working: Format = FLOAT32  # the format that they are computed in, and whose ULP that is
    selector: str | None = None  # the parameter that takes one of `outputs`, and makes it the only result
    layouts: tuple[str, ...] = ()  # for each factor: "matrix" (the default), "image" or "filter"
    image_rank: int = 0  # the spatial axes of a convolution's output, which follow its channels


class Route(NamedTuple):
    """Another way to the same result that a correct kernel might take."""

    name: str
    changes: Arguments = UNCHANGED  # the same operator with these arguments changed
    run: Callable[[], Any] | None = None  # or a result that no arguments give
    # Where its values differ, they do so by convention and not by rounding: either is right, and nothing between.
    # Such a route comes first.
    convention: bool = False
    # It loses as much as a fault would, so it excuses only an output that has nearly all its bits.
    if_followed: bool = False


class Mistake(NamedTuple):
    """A fault that is particular to one operator, such as a causal mask at the wrong corner."""

    cause: str
    explanation: str
    changes: Arguments = UNCHANGED
    run: Callable[[], Any] | None = None


Routes: TypeAlias = Callable[["Plan", Arguments], Iterable[Route]]
Mistakes: TypeAlias = Callable[["Plan", Arguments], Iterable[Mistake]]


def nothing(plan: "Plan", arguments: Arguments) -> tuple[()]:
    return ()
