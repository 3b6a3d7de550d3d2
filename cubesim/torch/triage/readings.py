"""What a recorded call may have computed.

A dump leaves things out: strides, a module's settings, the autograd node that a backward record is of. So one record
has several readings, the likeliest first, and it is right if it is right under any.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from cubesim.errors import invalid
from cubesim.files.msprobe import DumpedCall, DumpedTensor
from cubesim.json_fields import typed
from cubesim.torch.tensors import HALVES
from cubesim.torch.triage.apis import CAST, CASTS, LINEAR_THEN_BIAS, plain_form

_ARITHMETIC = re.compile(r"\w+\.(__r?)?(add|sub|mul|div|truediv)(__)?")
_TAKES_INPLACE = re.compile(r"Functional\.(\w*lu6?|hard\w+|threshold|mish)")
_NO_ARITHMETIC_KEYWORDS = ("device", "out", "memory_format", "layout", "pin_memory", "non_blocking", "requires_grad")
_DTYPES = {name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}

Tensors = list[DumpedTensor | None]


class Forward(NamedTuple):
    """A call whose tensors are still on disk."""

    api: str
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: Tensors
    in_place: bool = False

    @property
    def inputs(self) -> list[DumpedTensor]:
        return [x for x in leaves([self.args, self.kwargs]) if x]


class Term(NamedTuple):
    """A forward call, or a gradient of one."""

    forward: Forward
    output_gradients: Tensors | None = None
    # The inputs whose gradients are meant. None means all that the call's last autograd node passes on.
    inputs: Tensors | None = None


# Its terms add up. Only the gradient of a parameter that was used more than once has several.
Reading = tuple[Term, ...]


def leaves(item: Any) -> Tensors:
    """The tensors in nested lists and dicts, in order, with None for any other value."""
    if isinstance(item, list | dict):
        return [x for each in (item.values() if isinstance(item, dict) else item) for x in leaves(each)]
    return [item if isinstance(item, DumpedTensor) else None]


def dtype_of(x: DumpedTensor) -> torch.dtype:
    if (dtype := _DTYPES.get(x.dtype.removeprefix("torch."))) is None:
        raise invalid(f"torch has no dtype {x.dtype!r:.40}")
    return dtype


def part_of(call: DumpedCall, name: str) -> list[Any]:
    if not isinstance(part := call.parts.get(name), list):
        hint = ": the run ended in it, or data_mode left it out" if name == "output" else ""
        raise invalid(f"the dump lacks its {name}{hint}")
    return part


def forward_of(api: str, call: DumpedCall) -> Forward:
    args, outputs = part_of(call, "input"), leaves(part_of(call, "output"))
    if not (first := next(filter(None, outputs), None)):
        raise invalid("it returns no tensor")
    if api in CASTS:
        return Forward(CAST, [*args[:1], dtype_of(first)], {}, outputs)
    given = typed(call.parts.get("kwargs", {}), dict, "its input_kwargs")
    kwargs = {
        name: _named_type(str(x)) if name in ("dtype", "output_dtype") else _restored(x, first)
        for name, x in given.items()
        if name not in _NO_ARITHMETIC_KEYWORDS
    }
    if kwargs.get("dst_type") == torch.int32:  # which is how int4 is packed
        kwargs["dst_type"] = torch.quint4x2
    plain, args = plain_form(api), [_restored(x, first) for x in args]
    flagged = kwargs.get("inplace") or (_TAKES_INPLACE.fullmatch(api) and args and args[-1] is True)
    return Forward(plain, args, kwargs, outputs, bool(plain != api or flagged or "out" in given))


def _named_type(text: str) -> torch.dtype | int | None:
    """torch_npu has numbers for the types that torch lacks."""
    return int(text) if text.isdecimal() else _DTYPES.get(text.removeprefix("torch."))


def _restored(argument: Any, output: DumpedTensor) -> Any:
    """msprobe writes {} for a dtype that is not passed as `dtype=`."""
    return dtype_of(output) if argument == {} else argument


def variants(forward: Forward) -> Iterator[Forward]:
    """The call, and what else torch or a correct device may have made of it."""
    yield forward
    match forward.args:
        case [DumpedTensor(shape=[_, _, _, *_]), _, DumpedTensor()] if forward.api == "Functional.linear":
            yield forward._replace(api=LINEAR_THEN_BIAS)  # what torch does if the input is strided
        case [DumpedTensor() as x, int() | float() as number] if _ARITHMETIC.fullmatch(forward.api):
            if dtype_of(x) in HALVES and (rounded := torch.tensor(float(number)).to(dtype_of(x)).item()) != number:
                yield forward._replace(args=[x, rounded])


def backward_readings(forward: Forward, output_gradients: Tensors) -> Iterator[Reading]:
    """msprobe records the last autograd node of a call. Where torch_npu has its own, that node is the whole call."""
    for each in variants(forward):
        yield (Term(each, output_gradients),)
        yield (Term(each, output_gradients, [x for x in each.inputs if x.requires_grad]),)
