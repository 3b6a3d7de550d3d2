"""Each chip's matmul kernels."""

from dataclasses import dataclass

from cubesim.hardware.stock.record import StockKernels


@dataclass(frozen=True, kw_only=True)
class MatmulKernels(StockKernels):
    """`Chip.matmul`."""


ON_910B = MatmulKernels()
ON_950 = MatmulKernels()
