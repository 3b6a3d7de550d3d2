"""A set of probes is one matrix product, `d = a @ b.T`. Both operands have K as their last axis."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from cubesim.formats.arrays import bits_of, format_of
from cubesim.formats.catalog import Format
from cubesim.formats.convert import cast, widen
from cubesim.formats.mx import MXArray
from cubesim.hardware.chip import Chip
from cubesim.ops.matmul.mmad import mmad
from cubesim.ops.matmul.mx import mx_matmul
from cubesim.probe.kinds import Kind

Operand: TypeAlias = np.ndarray | MXArray

# A model must reproduce all of these.
REQUIRED = ("targeted", "normal", "wide", "cancelling", "carrying")
# Subnormals, overflow, Inf and NaN. Differences here are reported, but leave the fit standing.
EXTREME = ("limits", "extreme")
# These hold one probe per row of `a` and `b`, so only the diagonal of `d` has a meaning.
DIAGONAL = ("targeted", "limits", "operands", "conv")


@dataclass(frozen=True, eq=False)
class ProbeSet:
    kind: Kind
    role: str
    a: Operand
    b: Operand

    @property
    def name(self) -> str:
        return f"{self.kind.name}_{self.role}"

    def simulate(self, chip: Chip) -> np.ndarray:
        """The accumulators."""
        if isinstance(self.a, MXArray) and isinstance(self.b, MXArray):
            return mx_matmul(self.a, self.b.T, chip=chip)
        return mmad(self.a, self.b.T, chip=chip, hf32=self.kind.name == "hf32")


@dataclass(frozen=True, eq=False)
class Observation:
    """A set, and what the device made of it: float32, or narrower where the library offers no more."""

    probes: ProbeSet
    d: np.ndarray

    @property
    def outputs(self) -> np.ndarray:
        return self._meaningful(self.d)

    def differences(self, chip: Chip) -> int:
        """How many outputs `chip` gets wrong. NaNs are compared by class."""
        expected = cast(self._meaningful(self.probes.simulate(chip)), format_of(self.d, "d"), saturate=chip.saturate)
        both_nan = np.isnan(widen(expected)) & np.isnan(widen(self.outputs))
        return int(np.count_nonzero((bits_of(expected) != bits_of(self.outputs)) & ~both_nan))

    def _meaningful(self, d: np.ndarray) -> np.ndarray:
        return d.diagonal() if self.probes.role in DIAGONAL else d


def operand(values: np.ndarray, format: Format, scale_exponents: np.ndarray | None = None) -> Operand:
    """float64 values as elements of `format`, with an MX scale for every block if exponents are given."""
    elements = cast(values, format)
    if scale_exponents is None:
        return elements
    return MXArray.from_block_scales(elements, (scale_exponents + 127).astype(np.uint8))


def values_of(x: Operand) -> np.ndarray:
    return x.dequantize("float64") if isinstance(x, MXArray) else widen(x)
