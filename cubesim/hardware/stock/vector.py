"""Each chip's vector instructions and the kernels made of them. The sources are in the vendor's ops-nn."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum

from cubesim.formats.catalog import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, HIFLOAT8, INT4, INT8, Format, Rounding
from cubesim.hardware.evidence import Evidence, Support
from cubesim.hardware.stock.record import StockKernels

RECORDED, SOURCE, ASSUMED = Evidence.RECORDED, Evidence.SOURCE, Evidence.ASSUMED


class Order(StrEnum):
    """The ways to sum a row. `engine/sums.py` defines them."""

    TREE = "tree"
    LANES = "lanes"
    HALVING = "halving"
    FOLD = "fold"
    RUNS = "runs"
    CHAIN = "chain"


@dataclass(frozen=True, repr=False)
class RowSum:
    """How a kernel sums rows of up to `longest` values."""

    order: Order
    evidence: Evidence
    longest: float = math.inf
    # Rows beyond this many 16-bit or float32 values are summed in pieces, which are added from left to right.
    piece_limits: tuple[int, int] | None = None

    def __repr__(self) -> str:
        return self.order + ("" if self.longest == math.inf else f" up to {self.longest}")


@dataclass(frozen=True, kw_only=True)
class VectorKernels(StockKernels):
    """`Chip.vector`. Of several `RowSum`s, the first that is long enough applies."""

    lerp_formats: tuple[Format, ...] = (FLOAT16, BFLOAT16, FLOAT32)
    reciprocal: str = "an 8-bit table"
    gelu_ignores_approximate: bool = False  # torch's gelu is always the tanh form
    norms_refine_rsqrt: bool = False  # otherwise they take the root and divide
    plain_sums: tuple[RowSum, ...] = ()
    rms_norm_sums: tuple[RowSum, ...] = ()
    add_rms_norm_sums: tuple[RowSum, ...] = ()
    add_rms_norm_rounds_early: bool = False  # to 16 bits after the add and before gamma; 1 / N precedes the sum
    layer_norm_sums: tuple[RowSum, ...] = ()
    layer_norm_scales_exactly: bool = False  # terms by a power of two, and their sum by what is left of 1 / N
    layer_norm_bfloat16_rounding: Rounding = Rounding.EVEN
    softmax_sums: tuple[RowSum, ...] = ()
    dynamic_quant_divides: bool = False  # by the scale; otherwise it multiplies by an inverse
    quantized_formats: tuple[Format, ...] = ()
    triton_keeps_bfloat16_wide: bool = False  # from one elementwise operation to the next, in float32


_SHARED_SUPPORT = (
    Support("lerp_formats", SOURCE),
    Support("gelu_ignores_approximate", SOURCE),
    Support("norms_refine_rsqrt", SOURCE),
    Support("plain_sums", ASSUMED, "the order of the chip's norms; ReduceSum and ReduceMean were not read"),
    Support("rms_norm_sums", SOURCE),
    Support("add_rms_norm_rounds_early", SOURCE),
    Support("dynamic_quant_divides", SOURCE),
    Support("quantized_formats", SOURCE),
)
_ONLY_BFLOAT16 = "the public kernel takes bfloat16 rows of 1024 or 4096; the one for other rows is not public"
_FOLD = (RowSum(Order.FOLD, SOURCE, 16384), RowSum(Order.FOLD, ASSUMED))

ON_910B = VectorKernels(
    gelu_ignores_approximate=True,
    plain_sums=(RowSum(Order.LANES, ASSUMED),),
    rms_norm_sums=(RowSum(Order.LANES, SOURCE, 2000), RowSum(Order.HALVING, SOURCE, piece_limits=(12288, 10240))),
    add_rms_norm_sums=(
        RowSum(Order.LANES, ASSUMED, 2000),
        RowSum(Order.LANES, SOURCE, 12288),
        RowSum(Order.LANES, ASSUMED),
    ),
    add_rms_norm_rounds_early=True,
    layer_norm_sums=(RowSum(Order.RUNS, ASSUMED),),
    layer_norm_bfloat16_rounding=Rounding.AWAY,
    softmax_sums=(RowSum(Order.FOLD, ASSUMED),),
    quantized_formats=(INT8, INT4),
    triton_keeps_bfloat16_wide=True,
    support=(
        *_SHARED_SUPPORT,
        Support("triton_keeps_bfloat16_wide", Evidence.FITTED, "six of Triton-Ascend's own tests pass only so"),
        Support("reciprocal", RECORDED, "for positive normal float16; assumed for other values"),
        Support("add_rms_norm_sums", SOURCE, "for rows of 2001 to 12288"),
        Support("layer_norm_sums", ASSUMED, "a hardware accumulator adds the trees, in an order that is not stated"),
        Support("layer_norm_scales_exactly", ASSUMED, _ONLY_BFLOAT16),
        Support("layer_norm_bfloat16_rounding", ASSUMED, _ONLY_BFLOAT16),
        Support("softmax_sums", ASSUMED, "the kernel is not public, so the 950's steps stand in"),
    ),
)

ON_950 = VectorKernels(
    norms_refine_rsqrt=True,
    plain_sums=(RowSum(Order.FOLD, ASSUMED),),
    rms_norm_sums=_FOLD,
    add_rms_norm_sums=(RowSum(Order.FOLD, ASSUMED),),
    layer_norm_sums=_FOLD,
    layer_norm_scales_exactly=True,
    softmax_sums=_FOLD,
    dynamic_quant_divides=True,
    quantized_formats=(INT8, INT4, E4M3, E5M2, HIFLOAT8),
    support=(
        *_SHARED_SUPPORT,
        Support("reciprocal", ASSUMED, "the 910B's table"),
        Support("triton_keeps_bfloat16_wide", ASSUMED),
        Support("add_rms_norm_sums", ASSUMED, "as RmsNorm"),
        Support("layer_norm_sums", SOURCE, "4096 or more rows of 8192 or more go to a kernel that was not read"),
        Support("layer_norm_scales_exactly", SOURCE),
        Support("layer_norm_bfloat16_rounding", SOURCE),
        Support("softmax_sums", SOURCE, "along the last axis; assumed for others"),
    ),
)

ON_910 = replace(ON_910B, lerp_formats=(FLOAT16, FLOAT32))  # the only operator that is modelled for it
