"""Memory access inside a kernel. Nothing need be aligned, and nothing is bounds-checked."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from cubesim.jit.flow import stack_slot
from cubesim.jit.values import BOOL, I8, I32, I64, Operand, Type, Value, as_value, builder, call_llvm, constant, mangled

_POINTER = ir.PointerType()


class Pointer:
    """A typed address: `p + n` moves by elements, `p[i]` is one element, `p.load(lanes)` a vector."""

    def __init__(self, address: Value | Any, type: Type) -> None:
        self.ir = builder().inttoptr(address.ir, _POINTER) if isinstance(address, Value) else address
        self.type = type

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self.ir, I64.llvm()), I64)

    def __add__(self, elements: Value | int) -> Pointer:
        moved = builder().gep(self.ir, [as_value(elements, I64).ir], source_etype=self.type.llvm())
        return Pointer(moved, self.type)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        (self + index).store(as_value(value, self.type))

    def load(self, lanes: int = 1, mask: Value | None = None) -> Value:
        """Read all lanes, or those where `mask` is true, with zeros in the others."""
        if mask is None:
            return Value(builder().load(self.ir, align=1, typ=self.type.llvm(lanes)), self.type, lanes)
        zeros = constant(0, self.type, lanes)
        name = f"llvm.masked.load.{mangled(zeros)}.p0"
        return Value(call_llvm(name, zeros.ir.type, self.ir, constant(1, I32).ir, mask.ir, zeros.ir), self.type, lanes)

    def store(self, value: Value, mask: Value | None = None) -> None:
        """Write all lanes, or those where `mask` is true."""
        if value.type.bits != self.type.bits:
            raise TypeError(f"cannot store {value.type} through a pointer to {self.type}")
        if mask is None:
            builder().store(value.ir, self.ir, align=1)
        else:
            name = f"llvm.masked.store.{mangled(value)}.p0"
            call_llvm(name, ir.VoidType(), value.ir, self.ir, constant(1, I32).ir, mask.ir)

    def prefetch(self) -> None:
        """Start bringing this cache line into the L2 cache. The address need not be valid."""
        for_reading, level, of_data = (constant(number, I32).ir for number in (0, 2, 1))
        call_llvm("llvm.prefetch.p0", ir.VoidType(), self.ir, for_reading, level, of_data)

    def copy_from(self, source: Pointer, count: Value | int) -> None:
        self._fill("llvm.memcpy.p0.p0.i64", source.ir, count)

    def clear(self, count: Value | int) -> None:
        self._fill("llvm.memset.p0.i64", constant(0, I8).ir, count)

    def _fill(self, name: str, source: Any, count: Value | int) -> None:
        size = as_value(count, I64) * self.type.size
        call_llvm(name, ir.VoidType(), self.ir, source, size.ir, constant(0, BOOL).ir)

    def load_atomic(self) -> Value:
        return Value(builder().load_atomic(self.ir, "seq_cst", self.type.size, typ=self.type.llvm()), self.type)

    def atomic_add(self, amount: Value | int) -> None:
        builder().atomic_rmw("add", self.ir, as_value(amount, self.type).ir, "seq_cst")

    def compare_and_swap(self, expected: Value, new: Value) -> Value:
        """Whether the swap took place."""
        return Value(builder().extract_value(builder().cmpxchg(self.ir, expected.ir, new.ir, "seq_cst"), 1), BOOL)


def _untyped(pointer: Any) -> Any:
    return builder().inttoptr(builder().ptrtoint(pointer, I64.llvm()), _POINTER)


def local_array(type: Type, count: int) -> Pointer:
    """Uninitialised space on the stack. A vector of it does not straddle cache lines."""
    slot = stack_slot(ir.ArrayType(type.llvm(), count))
    if count * type.size >= 64:
        slot.align = 64
    return Pointer(_untyped(slot), type)
