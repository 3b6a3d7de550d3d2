"""Loads, stores and atomics, kept within the kernel's tensors."""

from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import interpreter, ir
from triton.runtime.interpreter import TensorHandle

from cubesim.errors import invalid
from cubesim.triton.garbage import kernel_line, mark, refuse_garbage
from cubesim.triton.handles import dtype_of, handle_of, values_of

_ATOMICS: dict[str, Any] = {
    "ADD": np.add,
    "MAX": np.maximum,
    "UMAX": np.maximum,
    "MIN": np.minimum,
    "UMIN": np.minimum,
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "XCHG": lambda old, new: new,
}


class Memory:
    """The builder's methods that touch memory."""

    bounds: list[tuple[int, int]]  # the addresses at which each tensor's storage starts and stops
    makes_pointers: bool  # from integers, which may lead to other tensors
    has_garbage: bool
    leaves_garbage: bool  # in the masked lanes of the load that is running
    create_fadd: Any
    constant: Any

    def create_int_to_ptr(self, source: TensorHandle, pointer_type: Any) -> TensorHandle:
        self.makes_pointers = True
        return TensorHandle(source.data.view(np.uint64), pointer_type.scalar)

    def create_masked_load(self, pointers: TensorHandle, mask: Any, other: Any, *_: Any, **__: Any) -> TensorHandle:
        active, element = mask if isinstance(mask, np.ndarray) else mask.data, pointers.get_element_ty()
        refuse_garbage("loads from an address that is", active, pointers)
        refuse_garbage("loads under a mask that is", True, mask)
        stored = np.dtype(f"u{dtype_of(element).itemsize}")
        fill = np.zeros(pointers.data.shape, stored) if other is None else other.data.view(stored)
        outside = self._outside(pointers, active, stored.itemsize)
        loaded = interpreter.load(pointers.data, active if outside is None else active & ~outside, fill, stored)
        result = handle_of(loaded.view(dtype_of(element)), element)
        if self.leaves_garbage and not active.all():
            lanes = ~active if outside is None else ~active | outside
            mark(result, lanes, f"the masked load without `other` at {kernel_line()}")
        elif outside is not None:
            mark(result, outside, f"the load from outside the kernel's tensors at {kernel_line()}")
        elif other is not None and "garbage" in other.attr:
            mark(result, other.attr["garbage"].lanes & ~active, other.attr["garbage"].origin)
        self.has_garbage |= "garbage" in result.attr
        return result

    def create_tensor_pointer_load(self, block: Any, checked_axes: Any, padding: Any, *_: Any) -> TensorHandle:
        pointers, active = block.materialize_pointers(checked_axes)
        other = None
        if padding is not None:
            value = self.constant(np.nan if padding == ir.PADDING_OPTION.PAD_NAN else 0, pointers.get_element_ty())
            other = TensorHandle(np.broadcast_to(value.data, active.shape), value.dtype)
        return self.create_masked_load(pointers, active, other)

    def create_masked_store(self, pointers: TensorHandle, value: TensorHandle, mask: Any, *_: Any) -> None:
        active = mask if isinstance(mask, np.ndarray) else mask.data
        refuse_garbage("stores", active, value)
        refuse_garbage("stores to an address that is", active, pointers)
        refuse_garbage("stores under a mask that is", True, mask)
        if self._outside(pointers, active, value.data.itemsize) is not None:
            raise invalid(f"{kernel_line()} stores outside the kernel's tensors")
        interpreter.store(pointers.data, value.data, active)

    def create_atomic_rmw(self, operation: Any, pointers: TensorHandle, value: Any, mask: Any, *_: Any) -> TensorHandle:
        def update(old: TensorHandle) -> TensorHandle:
            if operation.name == "FADD":
                return self.create_fadd(old, value)
            return handle_of(_ATOMICS[operation.name](values_of(old), values_of(value)), value.dtype)

        refuse_garbage("stores", mask.data, value)
        refuse_garbage("stores under a mask that is", True, mask)
        return self._in_turn(pointers, value, mask.data, update)

    def create_atomic_cas(self, pointers: TensorHandle, expected: Any, value: TensorHandle, *_: Any) -> TensorHandle:
        def update(old: TensorHandle) -> TensorHandle:
            return TensorHandle(np.where(old.data == expected.data, value.data, old.data), value.dtype)

        refuse_garbage("stores", True, expected, value)
        return self._in_turn(pointers, value, np.ones(pointers.data.shape, bool), update)

    def _in_turn(self, pointers: TensorHandle, value: TensorHandle, active: np.ndarray, update: Any) -> TensorHandle:
        """Lanes that share an address update it in their order. Gives what each lane found there."""
        pointers = TensorHandle(pointers.data, tl.pointer_type(value.dtype.scalar), pointers.attr)
        found, waiting = TensorHandle(np.zeros_like(value.data), value.dtype), np.flatnonzero(active)
        while waiting.size:
            first = np.unique(pointers.data.flat[waiting], return_index=True)[1]
            turn = np.zeros(active.shape, bool)
            turn.flat[waiting[first]] = True
            found = self.create_masked_load(pointers, turn, found)
            self.create_masked_store(pointers, update(found), turn)
            waiting = np.delete(waiting, first)
        return found

    def _outside(self, pointers: TensorHandle, active: np.ndarray, size: int) -> np.ndarray | None:
        """The active lanes that lie in no tensor, if there are any."""
        if self.makes_pointers:
            return None
        addresses = pointers.data
        low, high = int(addresses.min()), int(addresses.max()) + size
        if any(start <= low and high <= stop for start, stop in self.bounds):
            return None
        outside = active
        for start, stop in self.bounds:
            if start < high and low < stop:
                outside = outside & ((addresses < start) | (addresses > stop - size))
        return outside if outside.any() else None
