"""From fetched codes to the panels that micro-kernels read: decoding, operand rounding and MX scaling.

An A panel is a few rows, each contiguous along K. A B block is a series of panels, each holding `panel_columns`
columns for every K in turn. A packer returns whether it met an extreme value.
"""

from cubesim.engine.addressing import Rows
from cubesim.engine.arithmetic import MX_BLOCK
from cubesim.engine.integers import BYTE_BIAS, a_words, b_words, dot, has_biased_dot
from cubesim.engine.operands import CodeReader, Decoding, scale_codes
from cubesim.engine.ranges import OPERAND_EXPONENTS, RangeWatch
from cubesim.formats.catalog import FLOAT32, FLOAT64
from cubesim.formats.codec import storage_type
from cubesim.jit.compiler import Body, kernel
from cubesim.jit.flow import Variable, loop
from cubesim.jit.integers import ceil_div
from cubesim.jit.memory import Pointer
from cubesim.jit.target import target
from cubesim.jit.values import F32, F64, I32, U8, Value, constant, minimum, where


class _Packer:
    """Finishes vectors of panel elements, watching their range."""

    def __init__(self, decoding: Decoding, lanes: int) -> None:
        self._arithmetic = arithmetic = decoding.arithmetic
        wide = arithmetic.element == F64 and (decoding.scaled or (decoding.format == FLOAT64 and not decoding.steps))
        self._type = F64 if wide else F32
        self._watch = RangeWatch(arithmetic, FLOAT64 if wide else FLOAT32, OPERAND_EXPONENTS, lanes)

    def element(self, value: Value, scale: Value | None) -> Value:
        if self._arithmetic.element == I32:
            return value
        if scale is not None:
            value = value.to(self._type) * scale.to(self._type)
        if self._arithmetic.model is not None:
            self._watch.see(value.to(self._type))
        return value.to(self._arithmetic.element)

    def block_scale(self, scale: Value, all_zero: Value) -> Value:
        """The word for the scale of a block of integers. A block of zeros has a tiny one, which is not extreme."""
        scale = where(all_zero, scale * 0, scale)
        self._watch.see(scale)
        return scale.bits

    def met_extreme(self) -> Value:
        return self._watch.met_extreme()


@kernel
def a_packer(decoding: Decoding) -> Body:
    arithmetic, lanes = decoding.arithmetic, target().vector_bytes // 4

    def pack(codes: Rows, scales: Rows, rows: Value, k: Value, panel: Rows) -> Value:
        packer = _Packer(decoding, 1 if arithmetic.element == I32 else lanes)
        for row in loop(0, rows):
            source = Pointer(codes.address + row * codes.stride, storage_type(decoding.format))
            to = Pointer(panel.address + row * panel.stride, arithmetic.element)
            if arithmetic.integer:
                _pack_integer_row(decoding, source, to, k)
                continue
            run = MX_BLOCK if decoding.scaled else lanes
            for first in loop(0, k, run):
                scale = None
                if decoding.scaled:
                    scale = decoding.scale(Pointer(scales.address + row * scales.stride, U8)[first // MX_BLOCK])
                if scale is not None and arithmetic.sums_blocks_as_integers:
                    values = decoding.integers((source + first).load(MX_BLOCK))
                    _pack_integer_block(
                        values, packer.block_scale(scale, (values == 0).all()), to + arithmetic.packed_length(first)
                    )
                    continue
                for i in range(0, run, lanes):
                    (to + (first + i)).store(packer.element(decoding.value((source + (first + i)).load(lanes)), scale))
        return packer.met_extreme()

    return pack


def _pack_integer_row(decoding: Decoding, source: Pointer, to: Pointer, k: Value) -> None:
    """Copy a row, and put after it what B's bias adds to each of its sums."""
    arithmetic = decoding.arithmetic
    lanes, per_word = arithmetic.lanes, arithmetic.products_per_element
    excess = Variable(constant(0, I32, lanes))
    for word in loop(0, k // per_word, lanes):
        words = a_words(decoding.integers((source + per_word * word).load(per_word * lanes)))
        (to + word).store(words)
        if has_biased_dot():
            excess.value = dot(excess.value, words, constant(BYTE_BIAS, I32, lanes))
    to[k // per_word] = excess.value.sum()


def _pack_integer_block(values: Value, scale: Value, to: Pointer) -> None:
    words = a_words(values)
    to.store(words)
    to[words.lanes] = scale
    # Less what B's bias adds. Summed as unsigned bytes, which x86 does in one instruction.
    to[words.lanes + 1] = 128 * (128 * MX_BLOCK - (values.view(U8) ^ 128).to(I32).sum()) if has_biased_dot() else 0


@kernel
def b_packer(decoding: Decoding, width: int) -> Body:
    """`width` is a panel's, or less for a matrix that is narrower than one."""
    arithmetic = decoding.arithmetic

    def pack(codes: Rows, scales: Value, k: Value, columns: Value, panels: Rows) -> Value:
        packer = _Packer(decoding, width)
        for column in loop(0, columns, width):
            panel = Pointer(panels.address + column // width * panels.stride, arithmetic.element)
            reader = CodeReader(decoding, codes, column, width)
            run = MX_BLOCK if decoding.scaled else reader.line_length
            for first in loop(0, k, run):
                reader.prepare(first)
                scale = decoding.scale(scale_codes(scales, first, column, width)) if decoding.scaled else None
                to, nonzero = (
                    Variable(arithmetic.packed_length(first) * arithmetic.panel_columns),
                    Variable(constant(0, I32, width)),
                )
                for index in loop(0, ceil_div(minimum(k - first, run), reader.k_per_read)):
                    for row in reader.read(first, index):
                        (panel + to.value).store(packer.element(row, scale))
                        to.value += arithmetic.panel_columns
                        if arithmetic.sums_blocks_as_integers:
                            nonzero.value |= row ^ b_words(constant(0, I32, width))[0]
                if scale is not None and arithmetic.sums_blocks_as_integers:
                    (panel + to.value).store(packer.block_scale(scale, nonzero.value == 0))
        return packer.met_extreme()

    return pack
