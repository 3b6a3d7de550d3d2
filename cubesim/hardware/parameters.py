"""Checking and changing a chip's parameters."""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from cubesim.errors import as_integer, invalid
from cubesim.formats.catalog import FLOAT32, Rounding, get_rounding
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Evidence, Support

CHOSEN = "chosen by the caller"
HF32_ROUNDINGS = ("conv_hf32_rounding", "matmul_hf32_rounding", "mmad_hf32_rounding")

_SWITCHES = tuple(each.name for each in fields(Chip) if each.type is bool)
_LARGEST = {"cores": 1024, "hf32_fraction_bits": FLOAT32.fraction_bits}


def check_parameter(name: str, value: Any) -> Any:
    """`value` as the `Chip` field of this name holds it."""
    if name in HF32_ROUNDINGS:
        return get_hf32_rounding(value, name)
    if name in _LARGEST:
        return as_integer(value, name, 1, _LARGEST[name])
    if name not in _SWITCHES:
        raise invalid(f"a chip has no parameter {name!r}; it has {', '.join((*_LARGEST, *HF32_ROUNDINGS, *_SWITCHES))}")
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise invalid(f"{name} must be true or false, got {value!r}")
    return bool(value)


def get_hf32_rounding(rounding: Any, name: str) -> Rounding:
    mode = get_rounding(rounding, name)
    if mode not in (Rounding.EVEN, Rounding.AWAY, Rounding.TRUNCATE):
        raise invalid(f"{name} must be even, away or truncate for HF32, got {rounding!r}")
    return mode


def override(chip: Chip, evidence: Evidence = Evidence.ASSUMED, note: str = CHOSEN, **values: Any) -> Chip:
    """`chip` with these fields set and their evidence replaced, except where a caller chooses the present value."""
    values = {name: check_parameter(name, value) for name, value in values.items()}
    changed = [name for name, value in values.items() if getattr(chip, name) != value or note != CHOSEN]
    support = {each.parameter: each for each in chip.support}
    support |= {name: Support(name, evidence, note) for name in changed}
    return replace(chip, **values, support=tuple(support.values()))
