"""The orders in which attention kernels sum a block's weights."""

from typing import NamedTuple

import numpy as np

from cubesim.engine.sums import ORDER_CODES, RUN, Adder, adder, lanes, sum_in_pieces, tree
from cubesim.engine.vector_math import VectorUnit
from cubesim.formats.blocks import ceil_div, round_up
from cubesim.hardware.stock.attention import BlockSum
from cubesim.hardware.stock.vector import Order
from cubesim.jit.compiler import Body, kernel
from cubesim.jit.loops import call, pointer
from cubesim.jit.memory import Pointer
from cubesim.jit.values import F32, Value

_BY_TREE = ORDER_CODES[Order.TREE]


class Summing(NamedTuple):
    """A `BlockSum`, and the generated code that it calls."""

    order: int
    adder: Adder
    trees_of_8: int


def summing(unit: VectorUnit, order: BlockSum) -> Summing:
    return Summing(order, adder(unit), _trees_of_8().address)


def sum_block(summing: Summing, values: int, length: int, block: int) -> None:
    """Sum a block's weights with their padding, in place and into the first."""
    adder, order, padded = summing.adder, summing.order, round_up(length, RUN)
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
        call(summing.trees_of_8, values, last_run)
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
