"""Traced torch tensors. The tape holds arrays, and each call takes them to torch and back."""

import sys
from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cubesim.formats.arrays import as_array, is_tensor, to_tensor
from cubesim.ops.compose.tape import leaves, mapped
from cubesim.ops.compose.traced import Member, Traced, calling_line, is_narrow_float, read_only, shares_first, zeroing

if TYPE_CHECKING:
    from cubesim.ops.compose.recorder import Recorder

_DESCRIPTIONS = frozenset({"shape", "dtype", "device", "ndim", "is_cuda", "requires_grad", "element_size"})
_NARROWING = tuple(map(Member, ("float", "half", "bfloat16")))
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
_OTHERS = ("lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "abs", "invert")


@dataclass(frozen=True)
class InTorch:
    """A torch function, or a tensor's `Member`, on arrays."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensor_args, tensor_kwargs = mapped(_as_tensor, (args, kwargs))
        result = self.function(*tensor_args, **tensor_kwargs)
        if type(result).__module__ == "torch.return_types":
            result = namedtuple("Results", result.__match_args__)(*result)

        def back(x: Any) -> Any:
            if not is_tensor(x):
                return x
            x = as_array(x, "a tensor")
            return read_only(x) if shares_first(x, args) and not args[0].flags.writeable else x

        return mapped(back, result)

    def in_float64(self, *args: Any, **kwargs: Any) -> Any:
        """The arrays are float64 already."""
        torch = sys.modules["torch"]
        args, kwargs = mapped(
            lambda x: torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x, (args, kwargs)
        )
        result = InTorch(Member("double"))(args[0]) if self.function in _NARROWING else self(*args, **kwargs)
        if is_narrow_float(result) and not any(isinstance(x, np.ndarray) for x in leaves((args, kwargs))):
            return self(*args, **kwargs | {"dtype": torch.float64})  # torch's default is float32
        return result


class TracedTensor(Traced):
    """Writes are assignments to the array, so that no torch call changes anything."""

    __hash__ = object.__hash__

    @classmethod
    def made(cls, recorder: "Recorder", function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("out") is not None or kwargs.get("inplace"):
            raise calling_line().refusal("cubesim does not follow torch's out= or inplace=; assign the result")
        torch = sys.modules["torch"]
        function = {torch.from_numpy: torch.as_tensor, torch.tensor: _new_tensor}.get(function, function)
        return cls.like(recorder.numpy(InTorch(zeroing(function, torch)), *args, **kwargs))

    @classmethod
    def like(cls, tree: Any) -> Any:
        def as_tensor(x: Any) -> Any:
            return cls(x.recorder, x.slot, x.value) if isinstance(x, Traced) and x.slot.dtype is not None else x

        return mapped(as_tensor, tree)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = next(each for each in leaves((args, kwargs)) if isinstance(each, cls))
        name = getattr(function, "__name__", "")
        if name == "__setitem__" or name.removesuffix("__").endswith("_"):
            raise calling_line().refusal("cubesim does not follow this write; assign the result to a new tensor")
        return cls.made(first.recorder, function, *args, **kwargs or {})

    def untraced(self) -> Any:
        return _as_tensor(self.value)

    def __getitem__(self, index: Any) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        return self.like(super().__getitem__(index if any(each is ... for each in index) else (*index, ...)))

    def __getattr__(self, name: str) -> Any:
        self.refuse_hidden(name)
        member = getattr(self.untraced(), name)
        if name in _DESCRIPTIONS:
            return member
        if name.endswith("_"):
            return partial(self._in_place, name.removesuffix("_"))
        read = partial(self.made, self.recorder, Member(name), self)
        return read if callable(member) else read()

    def _in_place(self, name: str, /, *args: Any, **kwargs: Any) -> "TracedTensor":
        if name in ("copy", "fill", "zero"):
            self[...] = args[0] if args else 0
        else:
            self[...] = self.made(self.recorder, Member(name), self, *args, **kwargs)
        return self

    def numpy(self) -> Traced:
        return Traced(self.recorder, self.slot, self.value)


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args: self.made(self.recorder, Member(name), self, *args)


def _updating(name: str) -> Callable[..., Any]:
    return lambda self, other: self._in_place(name, other)


for _name in (*_BINARY, *_OTHERS, *(f"r{name}" for name in _BINARY)):
    setattr(TracedTensor, f"__{_name}__", _method(f"__{_name}__"))
for _name in _BINARY:
    setattr(TracedTensor, f"__i{_name}__", _updating(f"__{_name}__"))


def _new_tensor(x: Any, **options: Any) -> Any:
    """`torch.tensor`, which warns if it is given a tensor."""
    return sys.modules["torch"].as_tensor(x, **options).clone()


def _as_tensor(x: Any) -> Any:
    """On the same memory where it can be. torch has no read-only tensors, and no negative strides."""
    if not isinstance(x, np.ndarray | np.generic):
        return x
    x = np.asarray(x).view()
    try:
        x.flags.writeable = True
        return to_tensor(x)
    except ValueError:
        return to_tensor(x.copy())
