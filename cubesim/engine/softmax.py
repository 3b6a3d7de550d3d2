"""The vector unit's half of attention: an online softmax over a span of key blocks.

numba walks the rows and blocks. The generated pieces, one set for each `Softmax`, each make one pass along a block.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from cubesim.engine import vector_math
from cubesim.engine.sums import ORDER_CODES, RUN, Adder, adder, lanes, sum_in_pieces, tree
from cubesim.engine.vector_math import VectorUnit, store
from cubesim.formats.blocks import ceil_div, round_up
from cubesim.formats.catalog import BFLOAT16, FLOAT32, Rounding
from cubesim.formats.codec import storage_type
from cubesim.formats.rounding import Conversion, round_to, round_to_integer
from cubesim.hardware.stock.attention import BlockSum
from cubesim.hardware.stock.vector import Order
from cubesim.jit.compiler import Body, kernel
from cubesim.jit.flow import Variable, loop
from cubesim.jit.loops import call, numba_kernel, pointer
from cubesim.jit.memory import Pointer
from cubesim.jit.records import pack
from cubesim.jit.target import target
from cubesim.jit.values import F32, F64, I32, U8, Value, constant, maximum, minimum, vector, where

MAX_BLOCK = 1 << 20  # its scores fit a thread's scratch memory
# The float32 values that each row carries from block to block.
PEAK, TOTAL, _PREVIOUS_PEAK, _RESIDUE = range(4)
STATE_WORDS = 4
_BY_TREE = ORDER_CODES[Order.TREE]
_LN2 = float.fromhex("0x1.62e43p-1")  # in float32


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


@dataclass(frozen=True)
class Softmax:
    """What differs between the attention kernels."""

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
    trees_of_8: int
    adder: Adder
    block_sum: int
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
    unit, weights, amla = softmax.unit, softmax.weights, softmax.amla
    generated = (
        _score(unit, softmax.scoring, softmax.padding_score, masked, biased),
        _weigh(unit, weights, amla),
        _update(unit, softmax.fuses_total, weights if amla else None),
        _rescale(unit, amla),
        _trees_of_8(),
    )
    score, weigh, update, rescale, trees = (each.address for each in generated)
    return pack(Pieces(score, weigh, update, rescale, trees, adder(unit), softmax.block_sum, weights.format.bits // 8))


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
            _sum_block(pieces, scratch, length, span.block)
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


def _sum_block(pieces: Pieces, values: int, length: int, block: int) -> None:
    """Sum a block's weights with their padding, in place and into the first."""
    adder, order, padded = pieces.adder, pieces.block_sum, round_up(length, RUN)
    x = pointer(values, np.float32)
    if order == BlockSum.QUARTERS:
        quarter, zero = ceil_div(block, 4), np.float32(0)
        q0, q1, q2, q3 = zero, zero, zero, zero
        for i in range(min(quarter, length)):
            q0 += x[i]
            q1 += x[i + quarter] if i + quarter < length else zero
            q2 += x[i + 2 * quarter] if i + 2 * quarter < length else zero
            q3 += x[i + 3 * quarter] if i + 3 * quarter < length else zero
        x[0] = (q0 + q2) + (q1 + q3)
    elif order == BlockSum.RUNS:
        if length in (256, 512):
            tree(adder, values, length)
        else:
            sum_in_pieces(adder, _BY_TREE, values, padded, RUN)
    elif order == BlockSum.WIDE_LANES:
        for half in range(0, 2 * RUN, RUN):
            if length == 512:
                call(adder.add_run, values + 4 * (256 + half), values + 4 * (384 + half), RUN)
            for start in range(2 * RUN + half, 384 if length == 512 else padded, 2 * RUN):
                call(adder.add_run, values + 4 * half, values + 4 * start, RUN)
        tree(adder, values, min(padded, 2 * RUN))
    elif order == BlockSum.LANES_OR_HALVES and length == 1024:
        for run in range(16):
            tree(adder, values + 4 * RUN * run, RUN)
        for run in range(8):
            x[run] = x[RUN * run] + x[RUN * (run + 8)]
        tree(adder, values, 8)
    elif length < 512:
        lanes(adder, values, padded)
    else:
        last_run = values + 4 * (512 - RUN)
        call(pieces.trees_of_8, values, last_run)
        lanes(adder, last_run, padded - (512 - RUN))
        x[0] = x[512 - RUN]


@kernel
def _trees_of_8() -> Body:
    """From 512 values to one run, which may overlap them."""

    def body(values: Value, out: Value) -> None:
        sums = []
        for run in range(8):
            x = (Pointer(values, F32) + RUN * run).load(RUN)
            while x.lanes > 8:
                x = x.shuffle(range(0, x.lanes, 2)) + x.shuffle(range(1, x.lanes, 2))
            sums.append(x)
        for run, x in enumerate(sums):
            (Pointer(out, F32) + 8 * run).store(x)

    return body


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
def _weigh(unit: VectorUnit, rounding: Conversion, amla: bool) -> Body:
    """Turns a block's scores into weights in place, and writes those rounded."""
    lanes, format = _lanes(), rounding.format

    def body(scores: Value, length: Value, state: Value, weights: Value) -> None:
        values, peak = Pointer(scores, F32), Pointer(state, F32)[PEAK]
        factor = _amla_terms(unit, rounding, peak)[2] if amla else None
        for i in loop(0, round_up(length, RUN), lanes):
            weight = unit.exp(unit.sub((values + i).load(lanes), peak))
            (values + i).store(weight)
            code = store(weight if factor is None else weight * factor, (rounding,), format)
            (Pointer(weights, storage_type(format)) + i).store(code)

    return body


@kernel
def _update(unit: VectorUnit, fused: bool, amla_weights: Conversion | None) -> Body:
    """Adds a block's sum to the row's total, and writes what `_rescale` needs."""

    def body(block_sum: Value, state: Value, out: Value) -> None:
        row, added = Pointer(state, F32), Pointer(block_sum, F32)[0]
        decay = unit.exp(unit.sub(row[_PREVIOUS_PEAK], row[PEAK]))
        row[TOTAL] = unit.mul_add(decay, row[TOTAL], added) if fused else unit.add(unit.mul(decay, row[TOTAL]), added)
        Pointer(out, F32)[0] = decay if amla_weights is None else _amla_step(unit, amla_weights, row)

    return body


@kernel
def _rescale(unit: VectorUnit, amla: bool) -> Body:
    lanes = _lanes()

    def body(output: Value, product: Value, width: Value, decay: Value) -> None:
        factor, whole = Pointer(decay, F32)[0], width - width % lanes
        for start, stop, step in ((0, whole, lanes), (whole, width, 1)):
            for i in loop(start, stop, step):
                old, new = ((Pointer(address, F32) + i).load(step) for address in (output, product))
                kept = (store(old, (), FLOAT32).bits + factor.bits).view(F32) if amla else unit.mul(old, factor)
                (Pointer(output, F32) + i).store(unit.add(kept, new))

    return body


def normalise(softmax: Softmax, *codes: Value) -> Value:
    """The formula of the result, from the bits of the output, the total and the peak."""
    output, total, peak = (code.view(F32) for code in codes)
    if softmax.amla:
        # Adding to the bit pattern of a zero can leave anything, which the kernel clears by its size.
        output = where(abs(output) <= 1e10, output, 0)
        total *= _amla_terms(softmax.unit, softmax.weights, peak)[2]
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


def _amla_terms(unit: VectorUnit, weights: Conversion, peak: Value) -> tuple[Value, Value, Value]:
    """AMLA splits exp(peak) into 2^-n and a factor near 1: n, the factor, and the factor in the weights' format."""
    inverse = 1 / constant(_LN2, F32)
    power = round_to_integer(peak * -inverse, Rounding.AWAY)
    factor = unit.exp((power + peak * inverse) * _LN2)
    rounding = Rounding.AWAY if weights.format == BFLOAT16 else Rounding.EVEN
    return power, factor, round_to(factor, weights.format, rounding, weights.saturate)


def _amla_step(unit: VectorUnit, weights: Conversion, row: Pointer) -> Value:
    """The integer that, added to a float32's bits, moves it from the scale of the previous peak to that of the new."""
    before = row[_PREVIOUS_PEAK]
    power, factor, rounded = _amla_terms(unit, weights, row[PEAK])
    previous, current = row[_RESIDUE], unit.divide(factor, rounded)
    row[_RESIDUE] = where(before == -math.inf, 1, current)
    correction = (unit.divide(previous, current) - 1) * 1.5 + 1e-6
    step = (correction + unit.maximum(power - _amla_terms(unit, weights, before)[0], -30)) * 2.0**23
    step = where(step != step, 0, minimum(maximum(step, -(2.0**31)), 2.0**31 - 128))
    return round_to_integer(step, Rounding.AWAY).to(I32)
