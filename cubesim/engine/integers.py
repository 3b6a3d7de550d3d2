"""The integer dot product of the values in each 32-bit word.

A word holds four int8 where the CPU has an instruction for them (VNNI, or Arm's sdot), and otherwise two int16.
"""

from cubesim.jit.target import target
from cubesim.jit.values import I8, I16, I32, U16, Value, intrinsic

# VNNI takes one operand unsigned, so there B is packed with 128 added to every byte.
BYTE_BIAS = 0x80808080


def has_biased_dot() -> bool:
    return ("avx512vnni" if target().has_avx512 else "avxvnni") in target().features


def products_per_word() -> int:
    return 4 if has_biased_dot() or "dotprod" in target().features else 2


def a_words(values: Value) -> Value:
    """A run of int8 along K, as a row of A is packed."""
    if products_per_word() == 2:
        values = values.shuffle([quad + i for quad in range(0, values.lanes, 4) for i in (0, 2, 1, 3)]).to(I16)
    return values.view(I32)


def b_words(quads: Value) -> list[Value]:
    """Words of four int8 along K, one for each column, as one or two rows of B are packed."""
    if products_per_word() == 2:
        return [half.view(I32) for half in _even_and_odd_bytes(quads)]
    return [quads ^ BYTE_BIAS if has_biased_dot() else quads]


def dot(total: Value, a: Value, b: Value) -> Value:
    """Add the products of each packed word, including B's bias, for a whole register."""
    if has_biased_dot():
        return intrinsic(f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", I32, total.lanes, total, b, a)
    if products_per_word() == 4:
        return intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, 4, total, a.view(I8), b.view(I8))
    return unbiased_dot(total, a, b)


def unbiased_dot(total: Value, a: Value, b: Value) -> Value:
    """Add the true products of each packed word, for any number of lanes."""
    if products_per_word() == 2:
        return total + _pair_sums(a.view(I16), b.view(I16))
    b = b ^ BYTE_BIAS if has_biased_dot() else b
    even, odd = map(_pair_sums, _even_and_odd_bytes(a), _even_and_odd_bytes(b))
    return total + even + odd


def _even_and_odd_bytes(words: Value) -> tuple[Value, Value]:
    return (words.view(U16) << 8).view(I16) >> 8, words.view(I16) >> 8


def _pair_sums(x: Value, y: Value) -> Value:
    """The pattern of x86's pmaddwd, and of Arm's smull with addp."""
    products = x.to(I32) * y.to(I32)
    return products.shuffle(range(0, x.lanes, 2)) + products.shuffle(range(1, x.lanes, 2))
