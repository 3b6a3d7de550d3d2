"""Each chip's attention kernels."""

from dataclasses import dataclass

from cubesim.hardware.stock.record import StockKernels


@dataclass(frozen=True, kw_only=True)
class AttentionKernels(StockKernels):
    """`Chip.attention`."""


ON_910B = AttentionKernels()
ON_950 = AttentionKernels()
