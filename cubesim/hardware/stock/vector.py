"""Each chip's vector instructions and the kernels made of them."""

from dataclasses import dataclass

from cubesim.hardware.stock.record import StockKernels


@dataclass(frozen=True, kw_only=True)
class VectorKernels(StockKernels):
    """`Chip.vector`."""


ON_910B = VectorKernels()
ON_950 = VectorKernels()
ON_910 = VectorKernels()
