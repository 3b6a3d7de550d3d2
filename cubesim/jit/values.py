"""Scalars and vectors of a kernel, with NumPy-like operators that emit LLVM instructions."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from llvmlite import ir

current_builder: ContextVar[ir.IRBuilder] = ContextVar("current_builder")
builder = current_builder.get


@dataclass(frozen=True)
class Type:
    """An element type; `kind` is "f", "i" (signed) or "u"."""

    kind: str
    bits: int

    @property
    def size(self) -> int:
        return self.bits // 8

    def llvm(self, lanes: int = 1) -> ir.Type:
        floats = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}
        element = floats[self.bits]() if self.kind == "f" else ir.IntType(self.bits)
        return element if lanes == 1 else ir.VectorType(element, lanes)


BOOL = Type("u", 1)
I8, I16, I32, I64 = (Type("i", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("u", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("f", bits) for bits in (16, 32, 64))

Operand: TypeAlias = "Value | int | float"


def _operator(signed: str, unsigned: str, floating: str | None = None, *, reflected: bool = False) -> Any:
    def apply(self: Value, other: Operand) -> Value:
        left, right = unify(other, self) if reflected else unify(self, other)
        name = {"i": signed, "u": unsigned, "f": floating}[left.type.kind]
        if not name:
            raise TypeError(f"no such operator for {left.type}")
        return Value(getattr(builder(), name)(left.ir, right.ir), left.type, left.lanes)

    return apply


def _comparison(symbol: str) -> Any:
    def apply(self: Value, other: Operand) -> Value:
        left, right = unify(self, other)
        floating = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"i": "icmp_signed", "u": "icmp_unsigned", "f": floating}[left.type.kind]
        return Value(getattr(builder(), name)(symbol, left.ir, right.ir), BOOL, left.lanes)

    return apply


class Value:
    """A scalar (one lane) or vector. Types never widen silently, and floats are never fused or reordered."""

    __slots__ = ("ir", "lanes", "type")

    def __init__(self, llvm_value: Any, type: Type, lanes: int = 1) -> None:
        self.ir, self.type, self.lanes = llvm_value, type, lanes

    __add__ = __radd__ = _operator("add", "add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "mul", "fmul")
    __sub__ = _operator("sub", "sub", "fsub")
    __rsub__ = _operator("sub", "sub", "fsub", reflected=True)
    __truediv__ = _operator("", "", "fdiv")
    __rtruediv__ = _operator("", "", "fdiv", reflected=True)
    __floordiv__ = _operator("sdiv", "udiv")  # as in C: only for operands that are not negative
    __mod__ = _operator("srem", "urem")
    __and__ = __rand__ = _operator("and_", "and_")
    __or__ = __ror__ = _operator("or_", "or_")
    __xor__ = __rxor__ = _operator("xor", "xor")
    __lshift__ = _operator("shl", "shl")  # undefined from the type's width on
    __rlshift__ = _operator("shl", "shl", reflected=True)
    __rshift__ = _operator("ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    __eq__: Any = _comparison("==")
    __ne__: Any = _comparison("!=")

    def __bool__(self) -> NoReturn:
        raise TypeError("a kernel value is not known at compile time: use when() or where()")

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return Value(builder().fneg(self.ir), self.type, self.lanes) if self.type.kind == "f" else 0 - self

    def __abs__(self) -> Value:
        return elementwise_intrinsic("fabs", self) if self.type.kind == "f" else maximum(self, -self)

    def __getitem__(self, lane: Value | int) -> Value:
        return Value(builder().extract_element(self.ir, as_value(lane, I64).ir), self.type)

    @property
    def bits(self) -> Value:
        """The bit pattern, as signed integers of the same width."""
        return self.view(Type("i", self.type.bits))

    def view(self, type: Type) -> Value:
        """The same bits as another type; the lane count follows from the widths."""
        lanes = self.lanes * self.type.bits // type.bits
        return Value(builder().bitcast(self.ir, type.llvm(lanes)), type, lanes)

    def to(self, type: Type) -> Value:
        """Convert as C does: integers wrap, floats round to nearest, float to integer truncates and must fit."""
        source, wider = self.type, type.bits > self.type.bits
        if source.kind == "f" and type.kind == "f":
            name = "fpext" if wider else "fptrunc"
        elif source.kind == "f":
            name = "fptosi" if type.kind == "i" else "fptoui"
        elif type.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        else:
            name = ("sext" if source.kind == "i" else "zext") if wider else "trunc"
        return Value(getattr(builder(), name)(self.ir, type.llvm(self.lanes)), type, self.lanes)

    def splat(self, lanes: int) -> Value:
        """A scalar in every lane."""
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"cannot combine {self.lanes} lanes with {lanes}")
        first = builder().insert_element(self.type.llvm(lanes)(None), self.ir, I32.llvm()(0))
        return Value(builder().shuffle_vector(first, first, I32.llvm(lanes)(None)), self.type, lanes)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes from this vector followed by `other`."""
        second = self if other is None else other
        picked = builder().shuffle_vector(self.ir, second.ir, ir.VectorType(I32.llvm(), len(lanes))(list(lanes)))
        return Value(picked, self.type, len(lanes))

    def any(self) -> Value:
        return self.view(Type("u", self.lanes)) != 0

    def all(self) -> Value:
        return ~(~self).any()

    def max(self) -> Value:
        """The largest lane of an integer vector."""
        name = "smax" if self.type.kind == "i" else "umax"
        return intrinsic(f"llvm.vector.reduce.{name}.{mangled(self)}", self.type, 1, self)

    def sum(self) -> Value:
        """The wrapping sum of an integer vector's lanes."""
        return intrinsic(f"llvm.vector.reduce.add.{mangled(self)}", self.type, 1, self)


class _Literal(ir.Value):
    """A constant given as LLVM text; llvmlite's own spell out every lane, which slows tracing down."""

    def __init__(self, type: ir.Type, text: str) -> None:
        self.type, self._text = type, text

    def get_reference(self) -> str:
        return self._text

    def __str__(self) -> str:
        return f"{self.type} {self._text}"


def _literal(number: float, type: Type) -> str:
    return str(type.llvm()(float(number) if type.kind == "f" else int(number) & ((1 << type.bits) - 1)))


def constant(number: float, type: Type, lanes: int = 1) -> Value:
    literal = _literal(number, type)
    text = literal.partition(" ")[2] if lanes == 1 else f"splat ({literal})"
    return Value(_Literal(type.llvm(lanes), text), type, lanes)


def vector(numbers: Sequence[float], type: Type) -> Value:
    text = ", ".join(_literal(number, type) for number in numbers)
    return Value(_Literal(type.llvm(len(numbers)), f"<{text}>"), type, len(numbers))


def as_value(operand: Operand, type: Type) -> Value:
    return operand if isinstance(operand, Value) else constant(operand, type)


def unify(*operands: Operand, lanes: int = 1) -> list[Value]:
    """Give Python numbers the others' type, and scalars the others' lanes. Numbers alone are 64-bit integers."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    type = values[0].type if values else I64
    if any(value.type != type for value in values):
        raise TypeError(f"mixed types {[value.type for value in values]}: convert with .to() or .view()")
    lanes = max([lanes, *(value.lanes for value in values)])
    return [x.splat(lanes) if isinstance(x, Value) else constant(x, type, lanes) for x in operands]


def mangled(value: Value) -> str:
    element = f"{'f' if value.type.kind == 'f' else 'i'}{value.type.bits}"
    return element if value.lanes == 1 else f"v{value.lanes}{element}"


def call_llvm(name: str, result: ir.Type, *arguments: Any) -> Any:
    module = builder().module
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def intrinsic(name: str, type: Type, lanes: int, *arguments: Value) -> Value:
    return Value(call_llvm(name, type.llvm(lanes), *(argument.ir for argument in arguments)), type, lanes)


def elementwise_intrinsic(name: str, *operands: Operand) -> Value:
    """LLVM's `llvm.<name>` on operands of one type."""
    values = unify(*operands)
    return intrinsic(f"llvm.{name}.{mangled(values[0])}", values[0].type, values[0].lanes, *values)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    first, second = unify(if_true, if_false, lanes=condition.lanes)
    return Value(builder().select(condition.ir, first.ir, second.ir), first.type, first.lanes)


def maximum(first: Operand, second: Operand) -> Value:
    """The larger; `second` if either is NaN."""
    left, right = unify(first, second)
    return where(left > right, left, right)


def minimum(first: Operand, second: Operand) -> Value:
    """The smaller; `second` if either is NaN."""
    left, right = unify(first, second)
    return where(left < right, left, right)


def copysign(magnitude: Operand, sign: Value) -> Value:
    return elementwise_intrinsic("copysign", magnitude, sign)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c` with one rounding on every CPU (through the C library, slowly, where there is no instruction)."""
    return elementwise_intrinsic("fma", a, b, c)


def leading_zeros(value: Value) -> Value:
    return intrinsic(f"llvm.ctlz.{mangled(value)}", value.type, value.lanes, value, constant(0, BOOL))
