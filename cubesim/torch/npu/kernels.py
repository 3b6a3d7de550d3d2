"""The device's kernels. Nearly all are one: view the arguments as CPU tensors, and call torch mode's dispatcher."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _dispatch_has_kernel_for_dispatch_key
from torch.library import Library

from cubesim.torch.npu.memory import CPU, follow, resize_storage, to_device, to_host
from cubesim.torch.npu.state import Device, check_index
from cubesim.torch.routes import Kind, route_of

KEY, AUTOGRAD_KEY = "PrivateUse1", "AutogradPrivateUse1"

_aten = torch.ops.aten
# Their CPU kernels touch no values.
_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"}
# Tensors after the first may be on the CPU.
_TAKE_CPU_INDICES = {"index", "index_put_", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"}



class Kernel:
    """One operator overload on the device."""

    def __init__(self, device: Device, op: Any) -> None:
        self._device, self._op, self._mutates = device, op, op._schema.is_mutable
        self._mixes_devices = op.overloadpacket.__name__ in _TAKE_CPU_INDICES
        self._is_gelu = op.overloadpacket.__name__.startswith("gelu")
        self._draws = torch.Tag.nondeterministic_seeded in op.tags

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # as in torch mode, and for its reasons
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
                return self._run(args, kwargs)
        finally:
            torch.set_num_threads(threads)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_gelu:
            self._device.follow_compatible_mode()
        if self._mixes_devices and args[0].is_cpu:
            raise self._on_two_devices()
        aliases: dict[int, tuple[Tensor, Tensor]] = {}  # by the device tensor's id
        host_args = tuple(self._down(each, aliases) for each in args)
        host_kwargs = {name: self._down(each, aliases) for name, each in kwargs.items()}
        run = self._device.thread.dispatcher.run
        try:
            if self._draws:
                with self._device.drawing():
                    result = run(self._op, host_args, host_kwargs)
            else:
                result = run(self._op, host_args, host_kwargs)
        finally:
            for x, alias in aliases.values() if self._mutates else ():
                follow(x, alias)
        return _up(result, {id(alias): x for x, alias in aliases.values()})

    def _down(self, item: Any, aliases: dict[int, tuple[Tensor, Tensor]]) -> Any:
        if isinstance(item, Tensor):
            if not item.is_cpu:
                if id(item) not in aliases:
                    aliases[id(item)] = item, to_host(item)
                return aliases[id(item)][1]
            if item.ndim and not self._mixes_devices:
                raise self._on_two_devices()
            aliases[id(item)] = item, item
        elif isinstance(item, list):
            return [self._down(each, aliases) for each in item]
        elif isinstance(item, torch.device):
            check_index(item)
            return CPU
        return item

    def _on_two_devices(self) -> RuntimeError:
        return RuntimeError(f"Expected all tensors to be on the same device, but {self._op} got npu:0 and cpu")


def _up(result: Any, arguments: dict[int, Tensor]) -> Any:
    if isinstance(result, Tensor):
        return arguments[id(result)] if id(result) in arguments else to_device(result)
    if isinstance(result, tuple | list):
        return type(result)(_up(each, arguments) for each in result)
    return result


def register_kernels(device: Device) -> tuple[Library, ...]:
    """They last as long as the result is kept."""
    aten, others = Library("aten", "IMPL"), Library("_", "IMPL")
    others.fallback(lambda op, /, *args, **kwargs: Kernel(device, op)(*args, **kwargs), KEY)
    own = {
        "aten::copy_": _copy,
        "aten::_copy_from": lambda source, target, non_blocking=False: _copy(target, source),
        "aten::_to_copy": _to_copy,
        "aten::resize_": partial(_resize, Kernel(device, _aten.resize_.default)),
        "aten::set_": lambda x: x.set_(x.new_empty(0)),
        "aten::record_stream": lambda x, stream: None,
    }
    for name in torch._C._dispatch_get_all_op_names():
        if name in own:
            aten.impl(name, own[name], KEY)
        elif name.startswith("aten::") and (op := _needing_a_kernel(name)):
            is_metadata = op.overloadpacket.__name__ in _METADATA
            aten.impl(op, partial(op._op_dk, DispatchKey.CPU) if is_metadata else Kernel(device, op), KEY)
    return aten, others


def _needing_a_kernel(name: str) -> Any:
    """Torch prefers a composite kernel to the fallback: products would escape the table, and gradients' bits change."""
    on_cpu = _dispatch_has_kernel_for_dispatch_key(name, DispatchKey.CPU)
    if not on_cpu and _dispatch_has_kernel_for_dispatch_key(name, DispatchKey.CompositeImplicitAutograd):
        return None
    base, _, overload = name.removeprefix("aten::").partition(".")
    op = getattr(getattr(_aten, base), overload or "default")
    # A composite would pass its number on as a kind of tensor that does not survive the way through Python.
    types = {each.name: str(each.type) for each in op._schema.arguments}
    takes_a_number = "number" in types.values() and "device" not in types
    return op if on_cpu or takes_a_number or route_of(op).kind in (Kind.SIMULATE, Kind.OPEN) else None


def _on_host(x: Any) -> Any:
    return to_host(x) if isinstance(x, Tensor) and x.is_npu else x


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    with torch._C.DisableTorchFunction():
        _on_host(target).copy_(_on_host(source))
    return target


def _to_copy(x: Tensor, *, device: Any = None, dtype: Any = None, **options: Any) -> Tensor:
    check_index(device)
    if device is None and dtype == torch.float64 != x.dtype:
        warnings.warn("the npu has no cast to float64, and gives float32 in its place", stacklevel=2)
        dtype = torch.float32
    to_npu = device is None or device.type == "npu"
    options |= {"non_blocking": False, "pin_memory": None, "device": CPU if to_npu else device}
    with torch._C.DisableTorchFunction():
        result = _aten._to_copy.default(_on_host(x), dtype=dtype, **options)
        return to_device(result) if to_npu else result


def _resize(resize: Kernel, x: Tensor, size: list[int], **options: Any) -> Tensor:
    nbytes = (x.storage_offset() + torch.Size(size).numel()) * x.element_size()
    if list(x.shape) != size and nbytes > x.untyped_storage().nbytes():
        resize_storage(x.untyped_storage(), nbytes)
    return resize(x, size, **options)
