"""Run unmodified Triton-Ascend kernels on the CPU, with the chip's arithmetic."""

from importlib import import_module
from importlib.util import find_spec

from cubesim.errors import CubeSimError

if find_spec("triton") is None or find_spec("torch") is None:
    raise CubeSimError("cubesim.triton needs torch's CPU build, and then: pip install triton-ascend==3.6.0.post4")
if not (_release := import_module("triton").__version__).startswith("3.6."):
    raise CubeSimError(f"cubesim.triton stands on private parts of Triton 3.6, and cannot use {_release}")

from cubesim.triton.simulation import simulate

__all__ = ["simulate"]
