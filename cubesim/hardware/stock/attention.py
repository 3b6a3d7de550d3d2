"""Each chip's attention kernels. A kernel is a record of its choices; some depend on the call's shape."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Format, Rounding
from cubesim.hardware.evidence import Claim, Evidence, Support
from cubesim.hardware.stock.record import StockKernels

_MINUS_3E38 = float.fromhex("-0x1.c363ccp127")  # in float32
_MINUS_1E12 = float.fromhex("-0x1.d1a94ap39")


class BlockSum(IntEnum):
    """The order in which a block's weights are summed. A run is 64 values."""

    RUNS = 0  # a tree for each run, added left to right; one tree for 256 or 512 keys
    LANES = 1  # runs added lane by lane, then a tree; trees of 8 first make one run of the first 512 keys
    LANES_OR_HALVES = 2  # but 1024 keys as a tree for each run, whose two halves are added before a last tree
    QUARTERS = 3  # each quarter from left to right, then (Q0 + Q2) + (Q1 + Q3)
    WIDE_LANES = 4  # runs of 128 added lane by lane, in pairs if there are four, then a tree


class Shape(NamedTuple):
    """What a kernel's tiling looks at. Lengths are the longest sequence's."""

    format: Format
    batch: int
    heads: int
    group: int  # query heads for each key head
    queries: int
    keys: int
    size: int
    value_size: int
    layout: str
    page_size: int | None
    masked: bool  # by an array
    causal: bool
    windowed: bool
    biased: bool
    high_performance: bool
    cores: int

    @property
    def changes_scores(self) -> bool:
        return self.masked or self.causal or self.windowed or self.biased


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """An online softmax."""

    name: str
    source: str
    evidence: Evidence = Evidence.SOURCE
    block: int  # keys
    block_sum: BlockSum
    working: Format = FLOAT32  # of the scores, the sums and the running output
    hidden_score: float = -FLOAT32.max_value
    adds_hidden_score: bool = False  # instead of replacing the score
    pads_with_hidden: bool = False  # a block's last run is filled up with hidden scores, which count in its sum
    weight_rounding: Rounding = Rounding.AWAY
    result_rounding: Rounding = Rounding.AWAY
    fuses_total: bool = False  # decay * total + sum is one multiply-add, where the chip has that
    zero_hidden_rows: bool = True  # a query with every key hidden gives 0
    # Under a causal mask or a window, a tile of queries visits only the keys that some of them see.
    query_tile: int = 128
    stops_at_last_seen: bool = True
    aligns_first_block: bool = False  # to a multiple of `block`
    widest_head: int = 768
    takes_float32: bool = True

    def tiled(self, shape: Shape) -> "Kernel":
        """The variant that runs a call of this shape."""
        return self

    @property
    def claim(self) -> Claim:
        return Claim(
            "attention pipeline", f"online softmax over blocks of {self.block} keys", self.evidence, self.source
        )


class _Flash910B(Kernel):
    def tiled(self, shape: Shape) -> Kernel:
        if 1024 < shape.keys <= 1040:
            return replace(self, block=640)
        if 2048 < shape.keys <= 2304 and shape.size == 64 and shape.layout == "BNSD":
            return replace(self, block=768)
        return self if shape.queries % 8 else replace(self, block_sum=BlockSum.LANES_OR_HALVES)


class _Flash950(Kernel):
    def tiled(self, shape: Shape) -> Kernel:
        if shape.format == FLOAT32 or shape.size > 256:
            return self
        few_tiles = shape.batch * shape.heads * ceil_div(shape.queries, self.query_tile) < shape.cores
        if shape.changes_scores:
            return replace(self, query_tile=64) if few_tiles else self
        aligned = shape.size == shape.value_size == 64 and shape.queries % 128 == 0 and shape.keys % 256 == 0
        block = 256 if aligned or (few_tiles and shape.keys > 1024) else self.block
        return replace(self, block=block, block_sum=self.block_sum if few_tiles else BlockSum.QUARTERS)


class _Infer910B(Kernel):
    def tiled(self, shape: Shape) -> Kernel:
        packed = shape.layout == "TND"
        if packed and shape.size == shape.value_size <= 256 and not shape.windowed and shape.page_size in (None, 128):
            if shape.group > 1 and not shape.high_performance:
                return _INFER_TND
            plain = shape.group == 1 and shape.format == FLOAT16 and not shape.changes_scores and not shape.page_size
            if plain and shape.high_performance:
                source = f"{_INFER_TND.source}, wholly in float16"
                return replace(_INFER_TND, source=source, working=FLOAT16, block_sum=BlockSum.WIDE_LANES)
        block = self.block
        if not packed and shape.queries <= 16:
            block = 1024 if shape.causal or shape.windowed else 8192 >> min(shape.group // 5, 2)
        if shape.page_size and shape.page_size < block:
            block -= block % shape.page_size
        kernel = replace(
            self, block=block, result_rounding=Rounding.EVEN if shape.format == BFLOAT16 else Rounding.AWAY
        )
        if (shape.size, shape.value_size) in ((64, 64), (128, 128), (192, 128)):
            return kernel
        return replace(
            kernel, evidence=Evidence.ASSUMED, source=f"{self.source}; this head size may go to an older one"
        )


@dataclass(frozen=True, kw_only=True)
class AttentionKernels(StockKernels):
    """`Chip.attention`."""

    default: str
    kernels: tuple[Kernel, ...] = field(repr=False)
    latent: Kernel | None = field(repr=False)  # of `mla`
    backward_tile: int = 512  # queries and keys; tiles' products are added in float32
    backward_rounding: Rounding = Rounding.AWAY


_INFER_TND = Kernel(
    name="infer",
    source="FusedInferAttentionScore's TND kernel",
    block=512,
    block_sum=BlockSum.RUNS,
    hidden_score=_MINUS_3E38,
    adds_hidden_score=True,
    weight_rounding=Rounding.EVEN,
    result_rounding=Rounding.EVEN,
    takes_float32=False,
)
_CATLASS = Kernel(
    name="catlass",
    source="CATLASS example 49",
    block=128,
    block_sum=BlockSum.RUNS,
    hidden_score=_MINUS_3E38,
    pads_with_hidden=True,
    fuses_total=True,
    zero_hidden_rows=False,
    stops_at_last_seen=False,
    aligns_first_block=True,
    widest_head=128,
    takes_float32=False,
)
_FLASH_950 = _Flash950(name="flash", source="FlashAttentionScore", block=128, block_sum=BlockSum.RUNS)

ON_910B = AttentionKernels(
    default="flash",
    kernels=(
        _Flash910B(name="flash", source="FlashAttentionScore", block=1024, block_sum=BlockSum.LANES),
        _Infer910B(
            name="infer",
            source="FusedInferAttentionScore's general kernel, without its split of keys over cores",
            block=512,
            block_sum=BlockSum.LANES,
            hidden_score=_MINUS_1E12,
            aligns_first_block=True,
            widest_head=576,
            takes_float32=False,
        ),
        replace(_CATLASS, evidence=Evidence.ASSUMED, source="CATLASS example 49, which is written for the 950"),
    ),
    latent=Kernel(
        name="mla",
        source="CATLASS example 19",
        block=128,
        block_sum=BlockSum.RUNS,
        hidden_score=float("-inf"),
        weight_rounding=Rounding.EVEN,
        result_rounding=Rounding.EVEN,
        fuses_total=True,
        zero_hidden_rows=False,
        takes_float32=False,
    ),
    support=(
        Support("default", Evidence.SOURCE, "where torch_npu sends scaled_dot_product_attention"),
        Support("kernels", Evidence.SOURCE, "each names its own source"),
        Support("latent", Evidence.SOURCE),
        Support("backward_tile", Evidence.ASSUMED, "one kernel's tile; the device's atomic adds have no fixed order"),
        Support("backward_rounding", Evidence.SOURCE, "FlashAttentionScoreGrad"),
    ),
)
ON_950 = AttentionKernels(
    default="catlass",
    kernels=(
        _FLASH_950,
        replace(
            _FLASH_950, name="infer", evidence=Evidence.ASSUMED, source="as FlashAttentionScore", takes_float32=False
        ),
        _CATLASS,
    ),
    latent=None,
    support=(
        Support("default", Evidence.SOURCE, "the kernel of CATLASS example 49"),
        Support("kernels", Evidence.SOURCE, "each names its own source"),
        Support("latent", Evidence.SOURCE, "CATLASS example 19 is written for the 910B"),
        Support("backward_tile", Evidence.ASSUMED, "as on the 910B"),
        Support("backward_rounding", Evidence.ASSUMED, "as on the 910B"),
    ),
)
