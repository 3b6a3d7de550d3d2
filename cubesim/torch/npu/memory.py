"""Device tensors are plain tensors whose storage points at CPU memory.

A storage's attribute `host` is a CPU tensor on that memory, which keeps it alive.
"""

from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey, DispatchKeySet

CPU, NPU = torch.device("cpu"), torch.device("privateuseone", 0)
CPU_KEYS = DispatchKeySet(DispatchKey.CPU)

_set = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
_storage_at: Any = torch._C._construct_storage_from_data_pointer
_swap_memory = vars(torch._C.StorageBase)["_swap_data_ptr_"]
_empty, _without_memory = torch.empty, torch._C._acc.create_empty_tensor


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return _empty(0, dtype=torch.uint8, device=CPU).set_(storage)


def host_of(storage: UntypedStorage) -> UntypedStorage:
    try:
        return storage.host.untyped_storage()  # type: ignore[attr-defined]
    except AttributeError:  # torch made it itself, around a pointer
        return _storage_at(storage.data_ptr(), CPU, storage.nbytes())


def device_storage(host: UntypedStorage) -> UntypedStorage:
    storage = _storage_at(host.data_ptr(), NPU, host.nbytes())
    storage.host = _bytes_of(host)
    return storage


def new_alias(x: Tensor) -> Tensor:
    """A CPU tensor on the same memory, which an operator may reshape."""
    whole = _empty(0, dtype=x.dtype, device=CPU).set_(host_of(x.untyped_storage()))
    alias = whole.as_strided(x.shape, x.stride(), x.storage_offset())  # which refuses a storage that has been freed
    torch._C._set_neg(alias, x.is_neg())
    torch._C._set_conj(alias, x.is_conj())
    return alias


def to_host(x: Tensor) -> Tensor:
    """A CPU tensor on the same memory, to be read. Most are as the operator that made them left them."""
    host = getattr(x.untyped_storage(), "host", None)
    if host is None or host.dtype is not x.dtype or x.is_neg() or x.is_conj():
        return new_alias(x)
    shape, strides = x.shape, x.stride()
    if shape == host.shape and strides == host.stride() and x.data_ptr() == host.data_ptr():
        return host
    return host.as_strided(shape, strides, x.storage_offset())


def to_device(x: Tensor) -> Tensor:
    """A device tensor on the same memory."""
    if x.layout is not torch.strided or x.is_quantized or x.is_nested:
        raise NotImplementedError("cubesim's npu device has no sparse, nested or quantized tensors")
    if x.is_neg() or x.is_conj() or x._is_zerotensor():
        x = x.clone()
    return plain_to_device(x)


def plain_to_device(x: Tensor) -> Tensor:
    """`to_device`, for a tensor that is known to need none of its checks."""
    result, host = _without_memory(x.shape, x.dtype), x.untyped_storage()
    storage = result.untyped_storage()
    _swap_memory(storage, _storage_at(host.data_ptr(), NPU, host.nbytes()))
    storage.host = x  # type: ignore[attr-defined]
    if x.storage_offset() or result.stride() != x.stride():
        _lay_out(result, storage, x)
    return result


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


def set_storage(x: Tensor, storage: UntypedStorage, offset: int, shape: list[int], strides: Any = ()) -> Tensor:
    """Torch's own `set_` would grow the storage with an allocator that is not there."""
    like = torch.empty_strided(shape, strides, device="meta") if strides else _empty(shape, device="meta")
    nbytes = (offset + like.untyped_storage().nbytes() // like.itemsize) * x.itemsize
    if like.numel() and nbytes > storage.nbytes() and storage.device == NPU:
        resize_storage(storage, nbytes)
    return _set(CPU_KEYS, x, storage, offset, shape, like.stride())


def _move(storage: UntypedStorage, host: UntypedStorage) -> None:
    """Every view of the storage goes along."""
    _swap_memory(storage, _storage_at(0, NPU, 0))  # torch swaps only with an empty storage, or one of the same size
    _swap_memory(storage, device_storage(host))
    storage.host = _bytes_of(host)  # type: ignore[attr-defined]


def _lay_out(x: Tensor, storage: UntypedStorage, like: Tensor) -> None:
    _set(CPU_KEYS, x, storage, like.storage_offset(), like.shape, like.stride())
