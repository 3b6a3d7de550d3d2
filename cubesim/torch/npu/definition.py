"""How a function becomes an npu_* operator: a table entry, `torch.ops.npu.NAME`, and one that the analyses take."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from cubesim.errors import invalid
from cubesim.formats.arrays import to_tensor
from cubesim.hardware.lookup import ChipLike
from cubesim.ops.plan import Call, Operator
from cubesim.torch.settings import Settings
from cubesim.torch.table import Lowering, entry
from cubesim.torch.tensors import map_leaves, tensors_in

# Takes the gradient of the first result, the results, and the arguments by name. Returns gradients by name.
Derivative = Callable[[Tensor, Any, dict[str, Any]], Mapping[str, Tensor | None]]

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

NPU_OPERATORS: dict[str, "NpuOperator"] = {}

_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    list[Tensor]: "Tensor[]",
    list[int]: "int[]",
    **{x: x.__name__ for x in (int, float, bool, str)},
}
_TYPES |= {annotation | None: f"{name}?" for annotation, name in _TYPES.items()}

library = torch.library.Library("npu", "FRAGMENT")


def uncompiled(kernel: Kernel) -> Kernel:
    """Where `torch.compile` runs part of a model eagerly, it would trace the Python of any kernel that it comes to."""
    function: Any = kernel.func if isinstance(kernel, partial) else kernel
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return kernel


@dataclass(frozen=True)
class Stored:
    """A lowering's `finish`, where torch_npu stores a result otherwise than cubesim's operator returns it."""

    write: Callable[..., Any]
    read: Callable[[Any], Any]  # the way back

    def __call__(self, *results: Any) -> Any:
        return self.write(*results)


class NpuOperator(Operator[...]):
    """Calling it runs it on the device. To `predict` and `diagnose` it is the cubesim operator that it stands for."""

    # Those of the device, once there is one.
    usual_settings: Callable[[], Settings] | None = None

    def __init__(self, lower: Callable[..., Lowering], returns: str) -> None:
        self.__name__ = self.__qualname__ = lower.__name__
        self.__doc__, self._lower, self._returns = lower.__doc__, lower, returns
        self._parameters = list(inspect.signature(lower).parameters.values())[1:]
        chip = inspect.Parameter("chip", inspect.Parameter.KEYWORD_ONLY, default=None)
        self.__signature__ = inspect.Signature([*self._parameters, chip])
        self.prepare = self._prepare
        self._reference = lambda *args, **kwargs: self._prepare(*args, **kwargs).reference()
        self.derivative: Derivative | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(torch.ops.npu, self.__name__)(*args, **kwargs)

    def __getattr__(self, overload: str) -> Any:
        if overload.startswith("_"):
            raise AttributeError(overload)
        return getattr(getattr(torch.ops.npu, self.__name__), overload)

    def __reduce__(self) -> Any:
        return _named, (self.__name__,)

    def __repr__(self) -> str:
        return f"<cubesim's torch_npu.{self.__name__}>"

    def lower(self, /, *args: Any, chip: ChipLike | None = None, **kwargs: Any) -> Lowering:
        """On arrays, or tensors of any device."""
        usual = NpuOperator.usual_settings
        settings = usual() if usual and chip is None else Settings.parse(chip)
        args, kwargs = map_leaves(_cpu_tensor, (args, kwargs))
        return self._lower(settings, *args, **kwargs)

    def read_output(self, output: Any, /, *args: Any, **kwargs: Any) -> Any:
        """What this call returned on a device, in the form in which its cubesim operator returns it."""
        finish = self.lower(*args, **kwargs).finish
        return finish.read(map_leaves(_cpu_tensor, output)) if isinstance(finish, Stored) else output

    def _prepare(self, /, *args: Any, **kwargs: Any) -> Call:
        calls = self.lower(*args, **kwargs).calls
        if not calls:
            raise invalid(f"{self.__name__} only rearranges bits, so compare its result for equality")
        if len(calls) > 1:
            raise invalid(
                f"this call of {self.__name__} is {len(calls)} products of unlike shapes; judge one at a time"
            )
        operator, args, kwargs = calls[0]
        arguments = operator.__signature__.bind(*args, **kwargs).arguments
        return operator.prepare(*args, **kwargs)._replace(delegate=(operator, arguments))

    def schema(self, overload: str = "", more: str = "", returns: str = "", **types: str) -> str:
        """In torch's notation. An overload may have `more` parameters, and other `types` for some."""
        texts = []
        for each in self._parameters:
            if each.kind is each.KEYWORD_ONLY and "*" not in texts:
                texts.append("*")
            default = "" if each.default is each.empty else f"={each.default!r}"
            texts.append(f"{types.get(each.name) or _TYPES[each.annotation]} {each.name}{default}")
        name = f"{self.__name__}.{overload}" if overload else self.__name__
        return f"{name}({', '.join(texts)}{more}) -> {returns or self._returns}"

    def define(self, overload: str = "", **types: str) -> None:
        if define(self.schema(overload, **types)):
            op = getattr(getattr(torch.ops.npu, self.__name__), overload or "default")
            library.impl(op, partial(self._above_autograd, op), "Autograd")

    @uncompiled
    def _above_autograd(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in((*args, *kwargs.values()))
        if not torch.is_grad_enabled() or not any(x.requires_grad for x in tensors):
            with torch._C._AutoDispatchBelowAutograd():
                return op(*args, **kwargs)
        bound = self.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        result = _Recorded.apply(self, bound.arguments, lambda: op(*args, **kwargs), *tensors)
        return list(result) if self._returns == "Tensor[]" else result


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: NpuOperator, arguments: dict[str, Any], run: Any, *tensors: Tensor) -> Any:
        result = run()
        results = tensors_in([result])
        ctx.operator, ctx.count = operator, len(tensors)
        if operator.derivative:
            ctx.names = [name for name, x in arguments.items() if isinstance(x, Tensor)]
            ctx.options = {name: x for name, x in arguments.items() if not isinstance(x, Tensor)}
            ctx.save_for_backward(*tensors, *results)
            ctx.mark_non_differentiable(*results[1:])
        return tuple(result) if isinstance(result, list) else result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.operator.derivative is None:
            raise RuntimeError(f"derivative for npu::{ctx.operator.__name__} is not implemented, on a card or here")
        saved = ctx.saved_tensors
        arguments = dict(zip(ctx.names, saved[: ctx.count], strict=True), **ctx.options)
        gradients = ctx.operator.derivative(grads[0], saved[ctx.count :], arguments)
        for name, is_needed in zip(ctx.names, ctx.needs_input_grad[3:], strict=True):
            if is_needed and name not in gradients:
                raise NotImplementedError(f"cubesim does not model the gradient of {ctx.operator.__name__} for {name}")
        return None, None, None, *map(gradients.get, ctx.names)


def npu_operator(returns: str, *, on_cube: bool = False, assumed: str = "") -> Callable[[Any], NpuOperator]:
    """The function has the vendor's name and, after the `Settings`, the vendor's parameters, which give the schema."""

    def register(lower: Callable[..., Lowering]) -> NpuOperator:
        operator = NPU_OPERATORS[lower.__name__] = NpuOperator(lower, returns)
        entry(f"npu::{lower.__name__}", on_cube=on_cube, assumed=assumed)(lower)
        operator.define()
        return operator

    return register


def define(schema: str, composite: Callable[..., Any] | None = None) -> bool:
    """False if a real torch_npu has done so, as where a dump is judged on the machine that made it."""
    name = schema.partition("(")[0]
    if torch._C._dispatch_has_kernel(f"npu::{name}"):
        return False
    library.define(schema)
    if composite:
        library.impl(name, composite, "CompositeImplicitAutograd")
    return True


def _named(name: str) -> NpuOperator:
    from cubesim.torch.npu import operators  # noqa: F401  # which defines them

    return NPU_OPERATORS[name]


def _cpu_tensor(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return to_tensor(x if x.flags.writeable else x.copy("K"))
    return x.detach().cpu() if isinstance(x, Tensor) else x
