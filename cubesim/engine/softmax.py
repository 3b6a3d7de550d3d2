"""The vector unit's half of attention: an online softmax over a span of key blocks.

numba walks the rows and blocks. The generated pieces, one set for each `Softmax`, each make one pass along a block.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from cubesim.engine import amla, vector_math
from cubesim.engine.block_sum import Summing, sum_block, summing
from cubesim.engine.sums import RUN
from cubesim.engine.vector_math import VectorUnit, store
from cubesim.formats.blocks import ceil_div, round_up
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Rounding
from cubesim.formats.codec import encode, storage_type
from cubesim.formats.convert import convert_value
from cubesim.formats.rounding import Conversion, round_in_range
from cubesim.hardware.stock.attention import BlockSum
from cubesim.jit.compiler import Body, kernel
from cubesim.jit.flow import Variable, loop
from cubesim.jit.loops import call, numba_kernel
from cubesim.jit.memory import Pointer
from cubesim.jit.records import pack
from cubesim.jit.target import target
from cubesim.jit.values import F32, F64, I32, U8, Value, maximum, vector, where

MAX_BLOCK = 1 << 20  # its scores fit a thread's scratch memory
# The float32 values that each row carries from block to block.
PEAK, TOTAL, _PREVIOUS_PEAK, _RESIDUE = range(4)
STATE_WORDS = 4


@dataclass(frozen=True)
class Scoring:
    """From the cube's product to the score that the softmax sees."""

    hidden_score: float
    adds_hidden_score: bool = False
    scale_bias: bool = False  # the bias is added before the scale

    def score(self, product: Value, scale: Value, bias: Value | None, hidden: Value) -> Value:
        if bias is None:
            score = product * scale
        else:  # a bias of -Inf hides its key
            score = maximum(self.hidden_score, (product + bias) * scale if self.scale_bias else product * scale + bias)
        if self.adds_hidden_score:
            return where(hidden, maximum(self.hidden_score, score + self.hidden_score), score)
        return where(hidden, self.hidden_score, score)


@dataclass(frozen=True, eq=False)
class Softmax:
    """What differs between the attention kernels. It hashes by identity, for speed: keep one of each."""

    unit: VectorUnit
    scoring: Scoring
    padding_score: float
    weights: Conversion  # of the probabilities before they meet the values
    result: Conversion
    block_sum: BlockSum
    fuses_total: bool
    zero_hidden_rows: bool
    amla: bool = False  # rescale by adding to the exponent instead of multiplying


@dataclass(frozen=True)
class Pieces:
    """The addresses of a `Softmax`'s generated code."""

    score: int
    weigh: int
    update: int
    rescale: int
    summing: Summing
    weight_bytes: int


class Span(NamedTuple):
    """Scores of `rows` by `keys`. Rows of scores, mask, bias and weights hold `RUN` spare elements at their end."""

    rows: int
    keys: int
    block: int
    queries: int  # rows of one head
    # The band of each head's first row. Each next row's lies one key later.
    first_seen: int
    last_seen: int
    scale: int  # a float64's bits


@cache
def pieces(softmax: Softmax, masked: bool, biased: bool) -> np.ndarray:
    unit, weights, by_amla = softmax.unit, softmax.weights, softmax.amla
    generated = (
        _score(unit, softmax.scoring, softmax.padding_score, masked, biased),
        _weigh(unit, weights, by_amla),
        _update(unit, softmax.fuses_total, weights if by_amla else None),
        _rescale(unit, by_amla),
    )
    score, weigh, update, rescale = (each.address for each in generated)
    return pack(Pieces(score, weigh, update, rescale, summing(unit, softmax.block_sum), weights.format.bits // 8))


@numba_kernel
def weigh_span(
    pieces: Pieces, span: Span, scores: int, mask: int, bias: int, weights: int, states: int, decays: int, scratch: int
) -> None:
    """From scores to unnormalised weights and each block's decay [rows, blocks]. It moves the rows' states on."""
    blocks = ceil_div(span.keys, span.block)
    for row in range(span.rows):
        state, query = states + 4 * STATE_WORDS * row, row % span.queries
        for block in range(blocks):
            key = block * span.block
            at, length = row * (span.keys + RUN) + key, min(span.block, span.keys - key)
            first = min(max(span.first_seen + query - key, 0), length)
            last = min(max(span.last_seen + query - key, -1), length)
            call(
                pieces.score, scores + 4 * at, mask + at, bias + 4 * at, length, first, last, span.scale, state, scratch
            )
            call(pieces.weigh, scratch, length, state, weights + pieces.weight_bytes * at)
            sum_block(pieces.summing, scratch, length, span.block)
            call(pieces.update, scratch, state, decays + 4 * (row * blocks + block))


@numba_kernel
def rescale_span(
    pieces: Pieces, rows: int, width: int, first_block: int, blocks: int, products: int, decays: int, outputs: int
) -> None:
    """Fold the blocks' products [blocks, rows, width] into the running outputs."""
    for row in range(rows):
        for block in range(first_block, blocks):
            product, decay = products + 4 * width * (block * rows + row), decays + 4 * (row * blocks + block)
            call(pieces.rescale, outputs + 4 * width * row, product, width, decay)


def _lanes() -> int:
    return target().vector_bytes // 4


@kernel
def _score(unit: VectorUnit, scoring: Scoring, padding_score: float, masked: bool, biased: bool) -> Body:
    """Writes a block's scores, padded to whole runs, and raises the peak. The band is keys `first` to `last`."""
    lanes = _lanes()

    def body(
        products: Value, mask: Value, bias: Value, length: Value, first: Value, last: Value, scale: Value, state: Value,
        scores: Value,
    ) -> None:  # fmt: skip
        row, factor = Pointer(state, F32), unit.round(scale.view(F64).to(F32))
        # A NaN score makes the sum NaN whether or not it reaches the maximum.
        largest = Variable(row[PEAK].splat(lanes))
        for i in loop(0, round_up(length, RUN), lanes):
            key = vector(range(lanes), I32) + i.to(I32)
            hidden = (key < first.to(I32)) | (key > last.to(I32))
            if masked:
                hidden |= (Pointer(mask, U8) + i).load(lanes) != 0
            added = (Pointer(bias, F32) + i).load(lanes) if biased else None
            score = scoring.score((Pointer(products, F32) + i).load(lanes), factor, added, hidden)
            score = where(key < length.to(I32), unit.round(score), padding_score)
            (Pointer(scores, F32) + i).store(score)
            largest.value = maximum(score, largest.value)
        row[_PREVIOUS_PEAK] = row[PEAK]
        row[PEAK] = vector_math.tree(largest.value, maximum)

    return body


@kernel
def _weigh(unit: VectorUnit, rounding: Conversion, by_amla: bool) -> Body:
    """Turns a block's scores into weights in place, and writes those rounded."""
    lanes, format = _lanes(), rounding.format

    def body(scores: Value, length: Value, state: Value, weights: Value) -> None:
        values, peak = Pointer(scores, F32), Pointer(state, F32)[PEAK]
        factor = amla.terms(unit, rounding, peak)[2] if by_amla else None
        for i in loop(0, round_up(length, RUN), lanes):
            weight = unit.exp(unit.sub((values + i).load(lanes), peak))
            (values + i).store(weight)
            code = _weight_code(weight, rounding) if factor is None else store(weight * factor, (rounding,), format)
            (Pointer(weights, storage_type(format)) + i).store(code)

    return body


def _weight_code(weight: Value, conversion: Conversion) -> Value:
    """`store` for a value from 0 to 1, in fewer steps. NaN may give any code, since it makes its row's total NaN."""
    format = conversion.format
    if format == BFLOAT16:
        return (round_in_range(weight, format.fraction_bits, conversion.rounding).bits >> 16).to(storage_type(format))
    if format == FLOAT16 and conversion.rounding is Rounding.AWAY:
        # The lowest bit lifts each tie, and nothing else, past the midpoint, so the CPU's own cast will do.
        return encode(convert_value((weight.bits | 1).view(F32), (Conversion(format),)), format)
    return store(weight, (conversion,), format)


@kernel
def _update(unit: VectorUnit, fused: bool, amla_weights: Conversion | None) -> Body:
    """Adds a block's sum to the row's total, and writes what `_rescale` needs."""

    def body(block_sum: Value, state: Value, out: Value) -> None:
        row, added = Pointer(state, F32), Pointer(block_sum, F32)[0]
        decay = unit.exp(unit.sub(row[_PREVIOUS_PEAK], row[PEAK]))
        row[TOTAL] = unit.mul_add(decay, row[TOTAL], added) if fused else unit.add(unit.mul(decay, row[TOTAL]), added)
        Pointer(out, F32)[0] = (
            decay
            if amla_weights is None
            else amla.step(unit, amla_weights, row[_PREVIOUS_PEAK], row[PEAK], row + _RESIDUE)
        )

    return body


@kernel
def _rescale(unit: VectorUnit, by_amla: bool) -> Body:
    lanes = _lanes()

    def body(output: Value, product: Value, width: Value, decay: Value) -> None:
        factor, whole = Pointer(decay, F32)[0], width - width % lanes
        for start, stop, step in ((0, whole, lanes), (whole, width, 1)):
            for i in loop(start, stop, step):
                old, new = ((Pointer(address, F32) + i).load(step) for address in (output, product))
                kept = (store(old, (), FLOAT32).bits + factor.bits).view(F32) if by_amla else unit.mul(old, factor)
                (Pointer(output, F32) + i).store(unit.add(kept, new))

    return body


def normalise(softmax: Softmax, *codes: Value) -> Value:
    """The formula of the result, from the bits of the output, the total and the peak."""
    output, total, peak = (code.view(F32) for code in codes)
    if softmax.amla:
        # Adding to the bit pattern of a zero can leave anything, which the kernel clears by its size.
        output = where(abs(output) <= 1e10, output, 0)
        total *= amla.terms(softmax.unit, softmax.weights, peak)[2]
    result = softmax.unit.divide(output, total)
    if softmax.zero_hidden_rows:
        result = where(_is_hidden(softmax, total, peak), 0, result)
    return store(result, (softmax.result,), softmax.result.format)


def row_sum(softmax: Softmax, *codes: Value) -> Value:
    """The formula of the saved sum, from the bits of the total and the peak. Inf stands for a row of zeros."""
    total, peak = (code.view(F32) for code in codes)
    if softmax.zero_hidden_rows:
        total = where(_is_hidden(softmax, total, peak), math.inf, total)
    return store(total, (), FLOAT32)


def _is_hidden(softmax: Softmax, total: Value, peak: Value) -> Value:
    return (peak == softmax.scoring.hidden_score) & (total == total)  # NaN scores do not reach the peak
