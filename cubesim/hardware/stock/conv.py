"""Each chip's convolution kernels."""

from dataclasses import dataclass

from cubesim.hardware.stock.record import StockKernels


@dataclass(frozen=True, kw_only=True)
class ConvKernels(StockKernels):
    """`Chip.conv`."""


ON_910B = ConvKernels()
ON_950 = ConvKernels()
