"""Attention for some query rows, one span of key blocks at a time, so that no whole score matrix exists."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np

from cubesim.engine import softmax
from cubesim.engine.dense import multiply
from cubesim.engine.softmax import PEAK, TOTAL, Scoring, Softmax, Span
from cubesim.engine.sums import RUN
from cubesim.engine.vector_math import vector_unit
from cubesim.formats.arrays import bits_of
from cubesim.formats.blocks import blocks, ceil_div
from cubesim.formats.catalog import FLOAT32, Format
from cubesim.formats.convert import convert
from cubesim.formats.rounding import Conversion
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim
from cubesim.hardware.stock.attention import Kernel
from cubesim.jit.elementwise import elementwise
from cubesim.jit.threads import abandoned, scratch
from cubesim.ops.attention.geometry import UNBOUNDED, shifted
from cubesim.ops.plan import Plan
from cubesim.ops.precision import Cube, narrowing
from cubesim.ops.vector.call import vector_claims

SPAN_SCORES = 1 << 18
GATHERED_ELEMENTS = 1 << 21  # of paged keys
_shared_softmax = cache(Softmax)
_FIRST_STATE = np.array([-math.inf, 0, 0, 0], np.float32)


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A kernel on a chip, for tensors of one format."""

    kernel: Kernel
    format: Format
    cube: Cube
    softmax: Softmax

    def rounded(self, x: np.ndarray) -> np.ndarray:
        """A tensor as the device holds it."""
        return x if x.dtype == self.format.dtype else convert(x, *self.entry_steps)

    @property
    def entry_steps(self) -> tuple[Conversion, ...]:
        """What a float64 tensor goes through."""
        return Conversion(FLOAT32), *narrowing(FLOAT32, self.format, self.cube.chip)

    def plan(self, operator: str, shape: tuple[int, ...], keys: int, size: int, *claims: Claim) -> Plan:
        """Its depth is that of the product with the values."""
        kernel, notes = self.kernel, []
        if size > kernel.widest_head:
            notes.append(f"the kernel refuses head sizes above {kernel.widest_head}; its steps are carried on here")
        if self.format == FLOAT32 and not kernel.takes_float32:
            notes.append("the kernel refuses float32; its steps are carried on here")
        product = self.cube.plan(operator, shape, min(keys, kernel.block), notes=tuple(notes))
        vector = vector_claims(self.cube.chip, multiply_add=kernel.fuses_total, approximate=True)
        return replace(
            product,
            format=self.format,
            operand_steps={},
            output_steps=() if self.format == FLOAT32 else (self.softmax.result,),
            depth=keys,
            roundings=ceil_div(keys, kernel.block) * (product.roundings + 2),
            claims=tuple(dict.fromkeys((kernel.claim, *claims, *product.claims, *vector))),
        )


@lru_cache(maxsize=256)
def set_up(chip: Chip, kernel: Kernel, format: Format, scale_bias: bool = False, amla: bool = False) -> Pipeline:
    weights, result = (
        Conversion(FLOAT32) if format == FLOAT32 else chip.cast(format, rounding)
        for rounding in (kernel.weight_rounding, kernel.result_rounding)
    )
    steps = _shared_softmax(
        vector_unit(chip, kernel.working),
        Scoring(kernel.hidden_score, kernel.adds_hidden_score, scale_bias),
        padding_score=kernel.hidden_score if kernel.pads_with_hidden else -math.inf,
        weights=weights,
        result=result,
        block_sum=kernel.block_sum,
        fuses_total=kernel.fuses_total,
        zero_hidden_rows=kernel.zero_hidden_rows,
        amla=amla,
    )
    return Pipeline(kernel, format, Cube.set_up(chip, (format, format)).writing(kernel.working, FLOAT32), steps)


class OnlineSoftmax:
    """The running peak, total and output of queries shaped [..., heads, queries, size].

    The leading axes are shared with the keys and values; all heads meet the same ones.
    """

    def __init__(self, pipeline: Pipeline, scale: float, q: np.ndarray, value_size: int) -> None:
        self._pipeline, self._shape, self._value_size = pipeline, q.shape[:-1], value_size
        (self._scale_bits,) = struct.unpack("q", struct.pack("d", scale))
        self._q = pipeline.rounded(q).reshape(*q.shape[:-3], -1, q.shape[-1])
        self._rows = math.prod(self._shape)
        self._states = np.empty((*self._shape, softmax.STATE_WORDS), np.float32)
        self._states[...] = _FIRST_STATE
        self._outputs: np.ndarray | None = None

    @property
    def peaks(self) -> np.ndarray:
        return self._states[..., PEAK, None]

    @property
    def totals(self) -> np.ndarray:
        return self._states[..., TOTAL, None]

    @property
    def outputs(self) -> np.ndarray:
        assert self._outputs is not None
        return self._outputs.reshape(*self._shape, self._value_size)

    def spans(self, keys: slice, gathered: bool) -> Iterator[slice]:
        """The runs of whole blocks to absorb at once. `gathered` says that their keys and values will be copied."""
        block = self._pipeline.kernel.block
        count = SPAN_SCORES // (self._rows * max(block, self._value_size))
        if gathered or self._q.dtype == np.float32:  # which may stand for float64
            size = math.prod(self._q.shape[:-2]) * max(self._q.shape[-1], self._value_size)
            count = min(count, GATHERED_ELEMENTS // (size * block))
        for span in blocks(keys.stop - keys.start, max(count, 1) * block):
            if not abandoned():
                yield shifted(span, keys.start)

    def absorb(
        self,
        k: np.ndarray,
        v: np.ndarray,
        mask: np.ndarray | None = None,
        bias: np.ndarray | None = None,
        band: tuple[int, int] = (-UNBOUNDED, UNBOUNDED),
    ) -> None:
        """Take in one span. `mask` and `bias` broadcast to [..., heads, queries, keys]; `band` is the first query's."""
        pipeline, rows, keys = self._pipeline, self._rows, k.shape[-2]
        recipe, block, k, v = pipeline.cube.recipe, pipeline.kernel.block, pipeline.rounded(k), pipeline.rounded(v)
        pieces, count = softmax.pieces(pipeline.softmax, mask is not None, bias is not None), ceil_div(keys, block)
        shape = (*self._q.shape[:-1], keys + RUN)
        scores, weights = np.empty(shape, np.float32), np.empty(shape, v.dtype)
        decays = np.empty((rows, count), np.float32)
        multiply(recipe, self._q, k.swapaxes(-1, -2), None, scores[..., :keys])
        span = Span(rows, keys, block, self._shape[-1], *band, self._scale_bits)
        mask = None if mask is None else self._by_score(mask, keys, np.bool_)
        bias = None if bias is None else self._by_score(convert(bias, Conversion(FLOAT32)), keys, np.float32)
        softmax.weigh_span.run(pieces, *span, scores, mask, bias, weights, self._states, decays, scratch())

        products = np.empty((count, *shape[:-1], self._value_size), np.float32)
        whole = keys // block if count > 1 else 0
        if whole:
            by_block = weights[..., : whole * block].reshape(*shape[:-1], whole, block).swapaxes(-2, -3)
            values = v[..., : whole * block, :].reshape(*v.shape[:-2], whole, block, -1)
            multiply(recipe, by_block, values, None, np.moveaxis(products[:whole], 0, -3))
        if whole < count:
            multiply(recipe, weights[..., whole * block : keys], v[..., whole * block :, :], None, products[-1])
        first_block = 0
        if self._outputs is None:
            self._outputs, first_block = products[0], 1
        if first_block < count:
            sizes = rows, self._value_size, first_block, count
            softmax.rescale_span.run(pieces, *sizes, products, decays, self._outputs)

    def absorb_hidden(self) -> bool:
        """Take in blocks of hidden keys with finite values, which only add +0, unless a row has seen no key yet."""
        if self._outputs is None or not (self.peaks > self._pipeline.kernel.hidden_score).all():
            return False
        codes = bits_of(self._outputs)
        codes[codes == 1 << 31] = 0
        return True

    def finish(self, out: np.ndarray) -> None:
        elementwise(softmax.normalise, (self._pipeline.softmax,), [self.outputs, self.totals, self.peaks], out)

    def save_statistics(self, row_max: np.ndarray, row_sum: np.ndarray) -> None:
        row_max[...] = self.peaks
        elementwise(softmax.row_sum, (self._pipeline.softmax,), [self.totals, self.peaks], row_sum)

    def _by_score(self, x: np.ndarray, keys: int, dtype: type) -> np.ndarray:
        laid_out: np.ndarray = np.empty((*self._shape, keys + RUN), dtype)
        laid_out[..., :keys] = x
        return laid_out
