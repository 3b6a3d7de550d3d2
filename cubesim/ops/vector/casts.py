"""HF32 on its own."""

from typing import Any

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, format_of, tensors_in_tensors_out
from cubesim.formats.catalog import FLOAT32
from cubesim.formats.convert import convert
from cubesim.formats.rounding import Conversion
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.hardware.parameters import get_hf32_rounding


@tensors_in_tensors_out
def to_hf32(x: Any, *, chip: ChipLike = "910b", rounding: str | None = None) -> np.ndarray:
    """The float32 values that the cube multiplies in HF32 mode: 11 fraction bits on the 910B, 10 on the 950.

    `rounding` is "even" (the default, unless the chip overrides it), "away" (as matmul does) or "truncate" (as the
    vendor's convolution golden does). Inf and NaN pass unchanged. Wider input is first rounded to float32.
    """
    x, chip = as_array(x, "x"), get_chip(chip)
    mode = chip.mmad_hf32_rounding if rounding is None else get_hf32_rounding(rounding, "rounding")
    if format_of(x, "x").is_integer:
        raise invalid(f"x must hold floats, got {x.dtype}")
    return convert(x, Conversion(FLOAT32), chip.hf32(mode), to=FLOAT32)
