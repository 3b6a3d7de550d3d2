"""Small tiled kernels in plain NumPy. Each `if run.fault == ...` is a row of faults.csv."""

from benchmarks.fault_study.kernels import attention, casts, conv, elementwise, fused, matmul, quantised, rows

__all__ = ["attention", "casts", "conv", "elementwise", "fused", "matmul", "quantised", "rows"]
