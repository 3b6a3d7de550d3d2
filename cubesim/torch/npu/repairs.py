"""What a backend in C++ would get from its allocator and its hooks. Without these, torch raises or crashes."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.utils._device
from torch import Tensor, UntypedStorage
from torch._C import StorageBase

from cubesim.torch.npu.memory import device_storage, host_of, resize_storage
from cubesim.torch.npu.state import DeviceGenerator, check_index

FACTORIES = (
    "empty", "empty_strided", "zeros", "ones", "full", "tensor", "arange", "rand", "randn", "randint", "randperm",
    "empty_like", "zeros_like", "ones_like", "full_like",
)  # fmt: skip


def _is_npu(device: Any) -> bool:
    return device is not None and torch.device(device).type == "npu"


def repair_storages() -> None:
    """Torch has no allocator for the device, and crashes where it would call one."""

    def create(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if not _is_npu(device):
            return StorageBase.__new__(cls, *args, **kwargs, **({} if device is None else {"device": device}))
        check_index(device)
        return device_storage(UntypedStorage(*args, **kwargs))

    def on_device(name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(UntypedStorage, name)

        def method(storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
            return (replacement if _is_npu(storage.device) else original)(storage, *args, **kwargs)

        setattr(UntypedStorage, name, method)

    def item(storage: UntypedStorage, index: Any) -> Any:
        part = host_of(storage)[index]
        return device_storage(part) if isinstance(index, slice) else part

    UntypedStorage.__new__ = staticmethod(create)  # type: ignore[method-assign]
    on_device("new", lambda storage: device_storage(UntypedStorage()))
    on_device("resize_", resize_storage)
    on_device("__getitem__", item)


def repair_pinned_memory() -> None:
    """There is none, and copies do not need it."""
    Tensor.pin_memory = lambda self, device=None: self.clone()  # type: ignore[method-assign]
    for name in FACTORIES:
        replace_function(name, _without_pinning)


def replace_function(name: str, wrap: Callable[[Any], Any]) -> None:
    """Wrap `torch.NAME`, so that TorchScript, pickle and `with torch.device(...)` still know it."""
    torch.utils._device._device_constructors()  # it caches the originals, which are what a mode is handed
    wrapper = wrap(getattr(torch, name))
    wrapper.__module__, wrapper.__qualname__ = "torch", name
    torch.jit._builtins._register_builtin(wrapper, f"aten::{name}")
    setattr(torch, name, wrapper)


def _without_pinning(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(factory)
    def wrapper(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        return factory(*args, **kwargs)

    return wrapper


def repair_generators() -> None:
    original = torch.Generator

    class AnyGenerator(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, x: Any) -> bool:
            return isinstance(x, original)

    class Generator(original, metaclass=AnyGenerator):  # type: ignore[misc, valid-type]
        def __new__(cls, device: Any = "cpu") -> Any:
            return DeviceGenerator() if _is_npu(device) else original(device)

    torch.Generator = Generator  # type: ignore[misc]


def repair_compile() -> None:
    """Inductor's own error for a device that it does not know is a bare KeyError."""
    backend: Any = torch._TorchCompileInductorWrapper
    original = backend.__call__

    def compile_graph(self: Any, graph: Any, inputs: list[Any], **options: Any) -> Any:
        if any(isinstance(x, Tensor) and _is_npu(x.device) for x in inputs):
            raise NotImplementedError("cubesim does not model Inductor's npu kernels; use backend='aot_eager'")
        return original(self, graph, inputs, **options)

    backend.__call__ = compile_graph


def repair_distributed() -> None:
    """Torch's own error for a backend that it does not know is a bare assertion."""

    def refuse(*_: Any) -> None:
        raise NotImplementedError("cubesim does not model HCCL: it simulates one device")

    if torch.distributed.is_available():
        torch.distributed.Backend.register_backend("hccl", refuse, devices=["npu"])


def repair_printing() -> None:
    """Torch would format the values on the device, in float64."""
    original = torch._tensor_str._tensor_str
    torch._tensor_str._tensor_str = lambda self, indent: original(self.cpu() if _is_npu(self.device) else self, indent)
