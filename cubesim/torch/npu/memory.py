"""Device tensors are plain tensors whose storage points at CPU memory. The CPU's storage is its attribute `host`."""

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey, _construct_storage_from_data_pointer

CPU = torch.device("cpu")
_set = torch.ops.aten.set_.source_Storage_storage_offset
_empty = torch.empty  # as it is before the device wraps it


def npu() -> torch.device:
    return torch.device("privateuseone", 0)


def host_of(storage: UntypedStorage) -> UntypedStorage:
    try:
        return storage.host  # type: ignore[attr-defined]
    except AttributeError:  # torch made it itself, around a pointer
        return _construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())


def device_storage(host: UntypedStorage) -> UntypedStorage:
    storage = _construct_storage_from_data_pointer(host.data_ptr(), npu(), host.nbytes())
    storage.host = host  # type: ignore[attr-defined]
    return storage


def to_host(x: Tensor) -> Tensor:
    """A CPU tensor on the same memory."""
    alias = _empty(0, dtype=x.dtype, device=CPU)
    alias.set_(host_of(x.untyped_storage()), x.storage_offset(), x.shape, x.stride())
    if x.is_neg() or x.is_conj():
        torch._C._set_neg(alias, x.is_neg())
        torch._C._set_conj(alias, x.is_conj())
    return alias


def to_device(x: Tensor) -> Tensor:
    """A device tensor on the same memory."""
    if x.layout != torch.strided or x.is_quantized or x.is_nested:
        raise NotImplementedError("cubesim's npu device has no sparse, nested or quantized tensors")
    if x.is_neg() or x.is_conj() or x._is_zerotensor():
        x = x.clone()
    return _lay_out(torch._C._acc.create_empty_tensor((0,), x.dtype), device_storage(x.untyped_storage()), x)


def follow(x: Tensor, alias: Tensor) -> None:
    """After an operator wrote to the `alias` of `x`: it may have reshaped it, or moved its memory."""
    storage, host = x.untyped_storage(), alias.untyped_storage()
    if storage.data_ptr() != host.data_ptr() or storage.nbytes() != host.nbytes():
        _move(storage, host)
    if x.shape != alias.shape or x.stride() != alias.stride() or x.storage_offset() != alias.storage_offset():
        _lay_out(x, storage, alias)


def resize_storage(storage: UntypedStorage, nbytes: int) -> UntypedStorage:
    """By a copy, since the memory may be a NumPy array's, which cannot grow."""
    host, kept = UntypedStorage(nbytes), min(nbytes, storage.nbytes())
    if kept:
        host[:kept].copy_(host_of(storage)[:kept])
    _move(storage, host)
    return storage


def _move(storage: UntypedStorage, host: UntypedStorage) -> None:
    """Every view of the storage goes along."""
    for each in (None, host):  # torch swaps only with an empty storage, or one of the same size
        storage._swap_data_ptr_(device_storage(UntypedStorage() if each is None else each))
    storage.host = host  # type: ignore[attr-defined]


def _lay_out(x: Tensor, storage: UntypedStorage, like: Tensor) -> Tensor:
    with torch._C._AutoDispatchBelowADInplaceOrView():
        _set._op_dk(DispatchKey.CPU, x, storage, like.storage_offset(), like.shape, like.stride())
    return x
