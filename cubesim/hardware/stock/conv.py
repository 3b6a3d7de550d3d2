"""Each chip's convolution kernels, as the vendor's ops-nn repository has them."""

from dataclasses import dataclass, fields

from cubesim.hardware.evidence import Evidence, Support
from cubesim.hardware.stock.record import StockKernels


@dataclass(frozen=True, kw_only=True)
class ConvKernels(StockKernels):
    """`Chip.conv`."""

    pointwise_3d_kernel: bool  # it keeps the bias in float32, and multiplies it by ones
    float32_bias_with_bfloat16: bool
    transposed_3d_late_bias: bool  # the vector unit adds it, after the result has been written
    transposed_1d_as_matmul: bool  # for an input of length 1
    transposed_empty_axes: bool  # whether an input with no positions is accepted
    transposed_longest_reach: int | None  # the limit on dilation * (kernel - 1) - padding


_SUPPORT = tuple(Support(each.name, Evidence.SOURCE) for each in fields(ConvKernels) if each.name != "support")

ON_910B = ConvKernels(
    pointwise_3d_kernel=True,
    float32_bias_with_bfloat16=True,
    transposed_3d_late_bias=True,
    transposed_1d_as_matmul=False,
    transposed_empty_axes=True,
    transposed_longest_reach=255,
    support=_SUPPORT,
)

ON_950 = ConvKernels(
    pointwise_3d_kernel=False,
    float32_bias_with_bfloat16=False,
    transposed_3d_late_bias=False,
    transposed_1d_as_matmul=True,
    transposed_empty_axes=False,
    transposed_longest_reach=None,
    support=_SUPPORT,
)
