"""The device's kernels. Nearly all are one: view the arguments as CPU tensors, and call torch mode's dispatcher."""

import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _dispatch_has_kernel_for_dispatch_key
from torch.library import Library

from cubesim.errors import CubeSimError
from cubesim.torch.dispatch import Arguments, Dispatcher, Keywords
from cubesim.torch.npu.definition import uncompiled
from cubesim.torch.npu.memory import (
    CPU,
    CPU_KEYS,
    NPU,
    follow,
    new_alias,
    plain_to_device,
    set_storage,
    to_device,
    to_host,
)
from cubesim.torch.npu.state import Device, check_index
from cubesim.torch.routes import Kind, is_exact, route_of
from cubesim.torch.tensors import tensors_in, written_tensors

KEY, AUTOGRAD_KEY = "PrivateUse1", "AutogradPrivateUse1"

_aten = torch.ops.aten
# Their CPU kernels touch no values.
_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
_ARITHMETIC = (_aten.add.Tensor, _aten.sub.Tensor, _aten.mul.Tensor, _aten.pow.Tensor_Scalar)
_MOVES = (_aten._to_copy.default, _aten.cat.default, _aten.clone.default, _aten.neg.default)
_SERIAL_ELEMENTS = 32768
_COPIES = {"copy_", "_to_copy"}
# Tensors after the first may be on the CPU.
_TAKE_CPU_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"}


class Refusal(CubeSimError, RuntimeError):
    """Code for a card expects a RuntimeError."""


def on_the_host(function: Callable[..., Any], *args: Any) -> Any:
    """Call it as torch mode would: on one of torch's threads, and below the CPU's autocast."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch._C.DisableTorchFunction():
            if not torch.is_autocast_enabled("cpu"):
                return function(*args)
            with torch._C._DisableAutocast():
                return function(*args)
    finally:
        torch.set_num_threads(threads)


class Kernel:
    """An operator overload that only reads its arguments."""

    def __init__(self, device: Device, op: Any) -> None:
        self._device, self._op, self._name = device, op, op.overloadpacket.__name__
        self._mixes_devices = self._name in _TAKE_CPU_INDICES | _COPIES
        self._draws = torch.Tag.nondeterministic_seeded in op.tags

    @uncompiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return on_the_host(self.run, self._device.thread.dispatcher, args, kwargs)

    def run(self, dispatcher: Dispatcher, args: Arguments, kwargs: Keywords) -> Any:
        if self._name == "_to_copy":
            kwargs = _as_the_card_casts(args[0], kwargs)
        result = self._compute(dispatcher, *self._on_host(args, kwargs, to_host))
        if kwargs and (kwargs.get("device") or NPU).type != "npu":
            return result
        return to_device(result) if type(result) is Tensor else _each_tensor(to_device, result)

    def _compute(self, dispatcher: Dispatcher, args: Arguments, kwargs: Keywords) -> Any:
        device = self._device
        if self._name.startswith("gelu"):
            device.follow_compatible_mode()
        if self._name.startswith("convolution") and not args[1].numel():  # no channels, and so no arithmetic
            return self._op(*args, **kwargs)
        try:
            with device.drawing() if self._draws else nullcontext():
                return dispatcher.run(self._op, args, kwargs)
        except CubeSimError as error:
            raise Refusal(f"{self._name}: {error}", error.status) from None

    def _on_host(self, args: Arguments, kwargs: Keywords, alias: Any) -> tuple[Arguments, Keywords]:
        if self._mixes_devices and args[0].is_cpu and self._name not in _COPIES:
            raise self._on_two_devices()
        down = self._down
        return tuple([down(x, alias) for x in args]), kwargs and {name: down(x, alias) for name, x in kwargs.items()}

    def _down(self, item: Any, alias: Callable[[Tensor], Tensor]) -> Any:
        if isinstance(item, Tensor):
            if not item.is_cpu and not item.is_meta:
                return alias(item)
            if item.ndim and not self._mixes_devices:
                raise self._on_two_devices()
        elif type(item) is list:
            return [self._down(each, alias) for each in item]
        elif type(item) is torch.device and item.type == "npu":
            check_index(item)
            return CPU
        return item

    def _on_two_devices(self) -> RuntimeError:
        return RuntimeError(f"Expected all tensors to be on the same device, but {self._op} got npu:0 and cpu")


class _Light(Kernel):
    """Most calls of a decoding step are small and exact on any CPU. Those go straight to torch."""

    def __init__(self, device: Device, op: Any) -> None:
        super().__init__(device, op)
        self._native, self._is_arithmetic = op._op, op in _ARITHMETIC

    @uncompiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        aliases = _small_aliases(args)
        if aliases is None or (self._is_arithmetic and not is_exact(self._name, args, kwargs)):
            return super().__call__(*args, **kwargs)
        if kwargs and ("device" in kwargs or kwargs.get("dtype") is torch.float64):
            return super().__call__(*args, **kwargs)
        result = self._native(*aliases, **kwargs)
        if self._is_arithmetic and result.is_floating_point():
            self._device.trace.exact += 1
        return plain_to_device(result)


def _small_aliases(items: Any) -> list[Any] | None:
    """None unless every tensor is on the device, and too small for torch to start its threads."""
    aliases = []
    for item in items:
        if isinstance(item, Tensor):
            if item.is_cpu or item.numel() > _SERIAL_ELEMENTS:
                return None
            item = to_host(item)
        elif type(item) is list and (item := _small_aliases(item)) is None:
            return None
        aliases.append(item)
    return aliases


class _Writing(Kernel):
    """In place, or with `out=`. The operator may resize what it writes to, and returns that."""

    def run(self, dispatcher: Dispatcher, args: Arguments, kwargs: Keywords) -> Any:
        host_args, host_kwargs = self._on_host(args, kwargs, new_alias)
        written = written_tensors(self._op, args, kwargs)
        aliases = written_tensors(self._op, host_args, host_kwargs)
        try:
            result = self._compute(dispatcher, host_args, host_kwargs)
        finally:
            for x, alias in zip(written, aliases, strict=True):
                if x is not alias:
                    follow(x, alias)
        originals = dict(zip(map(id, aliases), written, strict=True))
        return _each_tensor(lambda x: originals[id(x)] if id(x) in originals else to_device(x), result)


def _as_the_card_casts(x: Tensor, options: Keywords) -> Keywords:
    if options.get("dtype") is torch.float64 is not x.dtype and options.get("device") is None:
        _warn_of_float64()
        options = options | {"dtype": torch.float32}
    return options | {"pin_memory": None, "non_blocking": False}


def _warn_of_float64() -> None:
    """At the line that asked for it. Torch's GradScaler does, but torch_npu's does not."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = ((level, name) for level, name in enumerate(modules, 1) if not name.startswith("cubesim."))
    level, caller = next(callers, (1, ""))  # autograd's thread has none
    if caller != "torch.amp.grad_scaler":
        warnings.warn("the npu has no cast to float64, and gives float32 in its place", stacklevel=level)


def _each_tensor(function: Callable[[Tensor], Tensor], result: Any) -> Any:
    if isinstance(result, tuple | list):
        return type(result)([_each_tensor(function, each) for each in result])
    return function(result) if isinstance(result, Tensor) else result


@cache
def _kernel(device: Device, op: Any) -> Kernel:
    if op in (*_ARITHMETIC, *_MOVES) and not device.chip.saturate:
        return _Light(device, op)
    return (_Writing if op._schema.is_mutable else Kernel)(device, op)


def detour(device: Device, dispatcher: Dispatcher, op: Any, args: Arguments, kwargs: Keywords) -> Any:
    """In a `simulate` block, its dispatcher takes the place of the device's."""
    devices = [x.device for x in tensors_in((*args, *kwargs.values()))] + [kwargs.get("device") or CPU]
    if not hasattr(op, "overloadpacket") or all(each.type != "npu" for each in devices):
        return dispatcher.run(op, args, kwargs)
    if op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket.__name__ in (*_METADATA, "_unsafe_view"):
        return op(*args, **kwargs)
    return on_the_host(_kernel(device, op).run, dispatcher, args, kwargs)


def register_kernels(device: Device) -> tuple[Library, ...]:
    """They last as long as the result is kept."""
    aten, others = Library("aten", "IMPL"), Library("_", "IMPL")
    others.fallback(lambda op, /, *args, **kwargs: _kernel(device, op)(*args, **kwargs), KEY)
    copy, addmv = _kernel(device, _aten.copy_.default), _kernel(device, _aten.addmv.default)
    own = {
        "aten::copy_": copy,
        "aten::_copy_from": lambda source, target, non_blocking=False: copy(target, source),
        "aten::_to_copy": _kernel(device, _aten._to_copy.default),
        "aten::addmv": lambda *tensors, **factors: addmv(*_promoted(tensors), **factors),
        "aten::resize_": _resize,
        "aten::set_": lambda x: x.set_(x.new_empty(0)),
        "aten::set_.source_Storage_storage_offset": set_storage,
        "aten::record_stream": lambda x, stream: None,
    }
    for name in torch._C._dispatch_get_all_op_names():
        if name in own:
            aten.impl(name, own[name], KEY)
        elif name.startswith("aten::") and (op := _needing_a_kernel(name)):
            is_metadata = op.overloadpacket.__name__ in _METADATA
            aten.impl(op, partial(op._handle.redispatch_boxed, CPU_KEYS) if is_metadata else _kernel(device, op), KEY)
    return aten, others


def _needing_a_kernel(name: str) -> Any:
    """Torch prefers a composite kernel to the fallback: products would escape the table, and gradients' bits change."""
    if _dispatch_has_kernel_for_dispatch_key(name, DispatchKey.PrivateUse1):  # one of the layers
        return None
    on_cpu = _dispatch_has_kernel_for_dispatch_key(name, DispatchKey.CPU)
    if not on_cpu and _dispatch_has_kernel_for_dispatch_key(name, DispatchKey.CompositeImplicitAutograd):
        return None
    base, _, overload = name.removeprefix("aten::").partition(".")
    op = getattr(getattr(_aten, base), overload or "default")
    # A composite would pass its number on as a kind of tensor that does not survive the way through Python.
    types = {each.name: str(each.type) for each in op._schema.arguments}
    takes_a_number = "number" in types.values() and "device" not in types
    if on_cpu or takes_a_number or base == "clone":
        return op
    return op if route_of(op).kind in (Kind.SIMULATE, Kind.OPEN) else None


def _promoted(tensors: tuple[Tensor, ...]) -> list[Tensor]:
    """As aclnnAddmv takes them. The CPU's kernel wants one dtype."""
    dtype = reduce(torch.promote_types, (x.dtype for x in tensors))
    return [x.to(dtype) for x in tensors]


def _resize(x: Tensor, size: list[int], memory_format: Any = None) -> Tensor:
    if list(x.shape) == size and memory_format is None:
        return x
    strides = torch.empty(size, device="meta", memory_format=memory_format).stride()
    return set_storage(x, x.untyped_storage(), int(x.storage_offset()), size, strides)
