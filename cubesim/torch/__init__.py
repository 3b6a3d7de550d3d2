"""Run an unmodified PyTorch model on the simulated chip."""

from importlib.util import find_spec

from cubesim.errors import CubeSimError

if find_spec("torch") is None:
    raise CubeSimError("cubesim.torch needs PyTorch: pip install torch")

from cubesim.torch import hooks  # noqa: F401  # first, since it checks for what the others import
from cubesim.torch.report import Row, Skipped, TraceReport
from cubesim.torch.simulation import NotSimulatedWarning, simulate
from cubesim.torch.spread import Shift, Spread, spread
from cubesim.torch.trace import Trace

__all__ = ["NotSimulatedWarning", "Row", "Shift", "Skipped", "Spread", "Trace", "TraceReport", "simulate", "spread"]
