"""Run an unmodified PyTorch model on the simulated chip."""

from importlib.util import find_spec

from cubesim.errors import CubeSimError

if find_spec("torch") is None:
    raise CubeSimError("cubesim.torch needs PyTorch: pip install torch")

_TESTED = "2.13"

try:
    from cubesim.torch.report import Row, Skipped, TraceReport
    from cubesim.torch.simulation import NotSimulatedWarning, simulate
    from cubesim.torch.spread import Shift, Spread, spread
    from cubesim.torch.trace import Trace
except (ImportError, AttributeError) as error:
    from torch import __version__

    if __version__.startswith(f"{_TESTED}."):
        raise
    raise CubeSimError(f"cubesim.torch uses private hooks of torch {_TESTED} that torch {__version__} lacks") from error

__all__ = ["NotSimulatedWarning", "Row", "Shift", "Skipped", "Spread", "Trace", "TraceReport", "simulate", "spread"]
