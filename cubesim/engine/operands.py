"""From an operand's stored codes to the elements that micro-kernels multiply."""

from collections.abc import Callable
from dataclasses import dataclass

from cubesim.engine.addressing import Rows
from cubesim.engine.arithmetic import MAX_COLUMNS, MX_BLOCK, Arithmetic
from cubesim.engine.copiers import transposed
from cubesim.engine.integers import b_words
from cubesim.formats.catalog import E8M0, Format
from cubesim.formats.codec import decode, decode_integer, storage_type
from cubesim.formats.convert import convert_value
from cubesim.formats.rounding import Conversion
from cubesim.jit.flow import loop, when
from cubesim.jit.memory import Pointer, local_array
from cubesim.jit.target import target
from cubesim.jit.values import I8, I32, U8, U32, Value, where

CACHE_LINE = 64
SCALE_STRIDE = MAX_COLUMNS + CACHE_LINE  # between the fetched scale bytes of consecutive blocks of B
_PREFETCH_ROWS = 64


@dataclass(frozen=True)
class Decoding:
    """How one operand's codes become elements."""

    arithmetic: Arithmetic
    format: Format
    steps: tuple[Conversion, ...]
    scaled: bool
    k_major: bool = False  # B is read as its transpose, whose rows run along K

    def value(self, codes: Value) -> Value:
        return convert_value(decode(codes, self.format), self.steps)

    def integers(self, codes: Value) -> Value:
        """As int8. A 4-bit float gives the multiple of its smallest value."""
        format = self.format
        if format.is_integer:
            return decode_integer(codes, format)
        size = whole = codes.view(I8) & 7
        for code in range(2 << format.fraction_bits, 8):  # below these, a code is its own multiple
            exponent, fraction = divmod(code, 1 << format.fraction_bits)
            whole = where(size == code, (fraction + (1 << format.fraction_bits)) << (exponent - 1), whole)
        return where(codes & 8 != 0, -whole, whole)

    def scale(self, codes: Value) -> Value:
        """In float32: the factor of a block's values, or of its `integers`."""
        scale = decode(codes, E8M0)
        return scale * self.format.smallest if self.arithmetic.sums_blocks_as_integers else scale


class CodeReader:
    """Reads some columns of B's codes, K by K, as rows of a panel. MX scales are left to the caller.

    `see` is shown each vector of codes.
    """

    def __init__(
        self, decoding: Decoding, codes: Rows, column: Value, columns: int, see: Callable[[Value], None] | None = None
    ) -> None:
        self._decoding, self._stride, self._columns, self._see = decoding, codes.stride, columns, see
        self._type, self._as_integers = storage_type(decoding.format), decoding.arithmetic.element == I32
        self._start = codes.address + column * (codes.stride if decoding.k_major else self._type.size)
        self._per_word, self.line_length = max(4 // self._type.size, 1), CACHE_LINE // self._type.size
        self.k_per_read = self._per_word if decoding.k_major or self._as_integers else 1
        self._words = local_array(I32, CACHE_LINE // 4 * columns)

    def prepare(self, k: Value) -> None:
        """Call this with every multiple of `line_length`, before reading on from there."""
        if not self._decoding.k_major:
            return
        side = target().vector_bytes // 4
        with when(k & (self.line_length - 1) == 0):
            for column in loop(0, self._columns, side):
                corner = self._start + column * self._stride + k * self._type.size
                for i in range(side):
                    Pointer(corner + (side + i) * self._stride, U8).prefetch()
                for word in loop(0, CACHE_LINE // 4, side):
                    lines = [(Pointer(corner + i * self._stride, I32) + word).load(side) for i in range(side)]
                    for i, line in enumerate(transposed(lines)):
                        if self._see:
                            self._see(line)
                        (self._words + ((word + i) * self._columns + column)).store(line)

    def read(self, first: Value, index: Value) -> list[Value]:
        """The panel's rows for `k_per_read` of K, after `index` such reads from `first` on."""
        decoding = self._decoding
        if decoding.k_major:
            word = (first & (self.line_length - 1)) // self._per_word + index
            words = (self._words + word * self._columns).load(self._columns).view(U32)
            if self._as_integers:
                return b_words(decoding.integers(words.view(U8)).view(I32))
            return [self._value((words >> i).to(self._type)) for i in range(0, 32, self._type.bits)]
        rows = [self._row(first + index * self.k_per_read + i) for i in range(self.k_per_read)]
        if self._as_integers:
            return b_words(decoding.integers(_interleaved(*rows)).view(I32))
        return [self._value(rows[0])]

    def _value(self, codes: Value) -> Value:
        return self._decoding.value(codes)

    def _row(self, k: Value) -> Value:
        address = self._start + k * self._stride
        codes = Pointer(address, self._type).load(self._columns)
        if self._see:
            Pointer(address + _PREFETCH_ROWS * self._stride, U8).prefetch()
            self._see(codes)
        return codes


def scale_codes(scales: Value | int, k: Value, column: Value, columns: int) -> Value:
    """The scale bytes of B's block at `k`."""
    return (Pointer(scales + k // MX_BLOCK * SCALE_STRIDE, U8) + column).load(columns)


def _interleaved(first: Value, second: Value, third: Value, fourth: Value) -> Value:
    both = range(2 * first.lanes)
    order = [row * first.lanes + column for column in range(first.lanes) for row in range(4)]
    return first.shuffle(both, second).shuffle(order, third.shuffle(both, fourth))
