"""The checked options of a simulation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.catalog import Format
from cubesim.formats.mx import BLOCK_SIZE, get_element_format, mx_quantize
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.ops.matmul.mx import mx_matmul
from cubesim.ops.precision import CubeMathType, get_cube_math_type

# What torch_npu passes unless it is configured.
_MATH_TYPES = {"conv": CubeMathType.USE_HF32, "matmul": CubeMathType.KEEP_DTYPE}


@dataclass(frozen=True)
class Microscaling:
    """How linear layers quantise their operands."""

    activations: Format
    weights: Format
    scale_alg: int
    skip: tuple[str, ...]

    def __str__(self) -> str:
        kept = f", except {', '.join(self.skip)}" if self.skip else ""
        return f"MX {self.activations} activations by {self.weights} weights (scale_alg {self.scale_alg}){kept}"

    def patterns_for(self, module: str) -> set[str]:
        """The patterns of `skip` that name this module or one around it."""
        return {each for each in self.skip if fnmatchcase(module, each) or fnmatchcase(module, f"{each}.*")}


@dataclass(frozen=True)
class Settings:
    chip: Chip
    conv: CubeMathType
    matmul: CubeMathType
    mx: Microscaling | None

    @classmethod
    def parse(cls, chip: ChipLike | None, math_type: Any, mx: Any, scale_alg: int, skip: Any) -> "Settings":
        chip = get_chip(("910b" if mx is None else "950") if chip is None else chip)
        if mx is None and (scale_alg or skip):
            raise invalid("mx_scale_alg and mx_skip need mx, such as mx='mxfp8'")
        microscaling = None if mx is None else _microscaling(chip, mx, scale_alg, skip)
        return cls(chip, **_math_types(math_type), mx=microscaling)

    def __str__(self) -> str:
        linears = f"; linear layers {self.mx}" if self.mx else ""
        return f"convolutions {self.conv.name}, matmuls {self.matmul.name}{linears}"


def _math_types(value: Any) -> dict[str, CubeMathType]:
    if not isinstance(value, Mapping):
        value = {} if value is None else dict.fromkeys(_MATH_TYPES, value)
    if not set(value) <= set(_MATH_TYPES):
        raise invalid(f"the keys of cube_math_type must be 'conv' or 'matmul', got {list(value)}")
    return _MATH_TYPES | {key: get_cube_math_type(each) for key, each in value.items()}


def _microscaling(chip: Chip, mx: Any, scale_alg: int, skip: Any) -> Microscaling:
    pair = mx if isinstance(mx, tuple | list) else (mx, mx)
    if len(pair) != 2:
        raise invalid(f"mx must be one format or a pair (activations, weights), got {mx!r}")
    patterns = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
    if not all(isinstance(each, str) for each in patterns):
        raise invalid(f"mx_skip must be module names or patterns such as 'lm_head' or '*.attn', got {skip!r}")
    formats = get_element_format(pair[0], "mx"), get_element_format(pair[1], "mx")
    # The operators refuse a wrong chip, pair or scale_alg: have them do so before the model runs.
    a, b = (mx_quantize(np.zeros((1, BLOCK_SIZE), np.float16), each, scale_alg=scale_alg) for each in formats)
    mx_matmul.plan(a, b.mT, chip=chip)
    return Microscaling(*formats, scale_alg, patterns)
