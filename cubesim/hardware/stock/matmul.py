"""Each chip's matmul kernels, as the vendor's ops-nn repository has them."""

from dataclasses import dataclass
from typing import Literal

from cubesim.hardware.evidence import Evidence, Support
from cubesim.hardware.stock.record import StockKernels


@dataclass(frozen=True, kw_only=True)
class MatmulKernels(StockKernels):
    """`Chip.matmul`."""

    # How K is split: by MatMulV3's stream-K rules, or in a kernel that a closed library picks for most shapes.
    tiling: Literal["stream_k", "closed_selector"]
    # The cube_math_types under which a product of 16-bit operands reaches the vector unit in float32.
    addmm_float32_product: tuple[int, ...]
    baddbmm_float32_product: tuple[int, ...]
    addmm_bias_with_float32_output: bool  # whether c can start the accumulators when 16-bit operands give float32
    expands_activations: bool  # quantised kernels split a into integers as narrow as the weights


ON_910B = MatmulKernels(
    tiling="closed_selector",
    addmm_float32_product=(0, 3),
    baddbmm_float32_product=(0,),
    addmm_bias_with_float32_output=False,
    expands_activations=True,
    support=(
        Support("tiling", Evidence.SOURCE, "MatMulV2 and the choice between it and MatMulV3 are not public"),
        Support("addmm_float32_product", Evidence.SOURCE),
        Support("baddbmm_float32_product", Evidence.SOURCE),
        Support("addmm_bias_with_float32_output", Evidence.SOURCE),
        Support("expands_activations", Evidence.SOURCE),
    ),
)

ON_950 = MatmulKernels(
    tiling="stream_k",
    addmm_float32_product=(),
    baddbmm_float32_product=(),
    addmm_bias_with_float32_output=True,
    expands_activations=False,
    support=(
        Support("tiling", Evidence.SOURCE),
        Support("addmm_float32_product", Evidence.SOURCE),
        Support("baddbmm_float32_product", Evidence.SOURCE),
        Support("addmm_bias_with_float32_output", Evidence.SOURCE),
        Support("expands_activations", Evidence.ASSUMED, "taken to work as the 910B's general kernels do"),
    ),
)
