"""The checked options of a simulation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np

from cubesim.errors import as_integer, invalid
from cubesim.formats.catalog import Format
from cubesim.formats.mx import BLOCK_SIZE, get_element_format
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.ops.matmul.mx import mx_matmul
from cubesim.ops.precision import CubeMathType, get_cube_math_type
from cubesim.ops.vector.casts import mx_quantize

# What torch_npu passes unless it is configured.
_MATH_TYPES = {"conv": CubeMathType.USE_HF32, "matmul": CubeMathType.KEEP_DTYPE}
_INTEGER_SCHEMES = ("w8a8", "w8a16", "w4a16")
_GROUP_SIZE, _GROUP_MULTIPLE = 128, 32


@dataclass(frozen=True)
class Quantisation:
    """How linear layers quantise their operands."""

    scheme: str  # "mx", or one of the integer schemes
    skip: tuple[str, ...]
    group_size: int | None = None  # weights that share a scale along K, if not all do
    mx_formats: tuple[Format, Format] | None = None  # of activations and weights
    mx_scale_alg: int = 0

    def __str__(self) -> str:
        kept = f", except {', '.join(self.skip)}" if self.skip else ""
        if self.mx_formats:
            activations, weights = self.mx_formats
            return f"MX {activations} activations by {weights} weights (scale_alg {self.mx_scale_alg}){kept}"
        scales = f"in groups of {self.group_size}" if self.group_size else "per channel"
        return f"{self.scheme.upper()} with weights scaled {scales}{kept}"

    @cached_property
    def role(self) -> str:
        return f"{self.scheme} linear"

    @property
    def keyword(self) -> str:
        return "mx" if self.mx_formats else "quant"

    def patterns_for(self, module: str) -> set[str]:
        return matching_patterns(module, self.skip)


@dataclass(frozen=True)
class Settings:
    chip: Chip
    conv: CubeMathType
    matmul: CubeMathType
    quantisation: Quantisation | None = None

    @classmethod
    def parse(
        cls,
        chip: ChipLike | None = None,
        *,
        cube_math_type: Any = None,
        mx: Any = None,
        mx_scale_alg: int = 0,
        mx_skip: Any = (),
        quant: str | None = None,
        quant_group_size: int | None = None,
        quant_skip: Any = (),
    ) -> "Settings":
        """From the options of `simulate`."""
        chip = get_chip(("910b" if mx is None else "950") if chip is None else chip)
        if mx is None and (mx_scale_alg or mx_skip):
            raise invalid("mx_scale_alg and mx_skip need mx, such as mx='mxfp8'; with quant, use quant_skip")
        if quant is None and (quant_group_size is not None or quant_skip):
            raise invalid("quant_group_size and quant_skip need quant, such as quant='w4a16'")
        if mx is not None and quant is not None:
            raise invalid("mx and quant both say how to quantise linear layers: pass one of them")
        quantisation = None
        if mx is not None:
            quantisation = _microscaling(chip, mx, mx_scale_alg, as_patterns(mx_skip, "mx_skip"))
        elif quant is not None:
            quantisation = _integers(quant, quant_group_size, as_patterns(quant_skip, "quant_skip"))
        return cls(chip, **_math_types(cube_math_type), quantisation=quantisation)

    def __str__(self) -> str:
        linears = f"; linear layers {self.quantisation}" if self.quantisation else ""
        return f"convolutions {self.conv.name}, matmuls {self.matmul.name}{linears}"

    def to_dict(self) -> dict[str, Any]:
        own, mx, quant = self.quantisation, None, None
        if own and own.mx_formats:
            mx = {"activations": own.mx_formats[0].name, "weights": own.mx_formats[1].name}
        elif own:
            quant = {"scheme": own.scheme, "group_size": own.group_size}
        math_types = {"conv": int(self.conv), "matmul": int(self.matmul)}
        return {"chip": self.chip.name, "cube_math_type": math_types, "mx": mx, "quant": quant}


def as_patterns(given: Any, name: str) -> tuple[str, ...]:
    patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(each, str) for each in patterns):
        raise invalid(f"{name} must be module names or patterns such as 'lm_head' or '*.attn', got {given!r}")
    return patterns


def matching_patterns(module: str, patterns: Iterable[str]) -> set[str]:
    """The patterns that name this module or one around it."""
    return {each for each in patterns if fnmatchcase(module, each) or fnmatchcase(module, f"{each}.*")}


def _math_types(value: Any) -> dict[str, CubeMathType]:
    if not isinstance(value, Mapping):
        value = {} if value is None else dict.fromkeys(_MATH_TYPES, value)
    if not set(value) <= set(_MATH_TYPES):
        raise invalid(f"the keys of cube_math_type must be 'conv' or 'matmul', got {list(value)}")
    return _MATH_TYPES | {key: get_cube_math_type(each) for key, each in value.items()}


def _microscaling(chip: Chip, mx: Any, scale_alg: int, skip: tuple[str, ...]) -> Quantisation:
    pair = mx if isinstance(mx, tuple | list) else (mx, mx)
    if len(pair) != 2:
        raise invalid(f"mx must be one format or a pair (activations, weights), got {mx!r}")
    formats = get_element_format(pair[0], "mx"), get_element_format(pair[1], "mx")
    # The operators refuse a wrong chip, pair or scale_alg: have them do so before the model runs.
    a, b = (mx_quantize(np.zeros((1, BLOCK_SIZE), np.float16), each, scale_alg=scale_alg) for each in formats)
    mx_matmul.plan(a, b.mT, chip=chip)
    return Quantisation("mx", skip, mx_formats=formats, mx_scale_alg=scale_alg)


def _integers(quant: Any, group_size: int | None, skip: tuple[str, ...]) -> Quantisation:
    scheme = str(quant).lower()
    if scheme not in _INTEGER_SCHEMES:
        raise invalid(f"quant must be one of {', '.join(_INTEGER_SCHEMES)}, got {quant!r}")
    if group_size is None:
        return Quantisation(scheme, skip, _GROUP_SIZE if scheme == "w4a16" else None)
    if as_integer(group_size, "quant_group_size", 0) % _GROUP_MULTIPLE:
        raise invalid(f"quant_group_size must be a multiple of {_GROUP_MULTIPLE}, or 0 for none; got {group_size}")
    if group_size and scheme == "w8a8":
        raise invalid("w8a8 has one scale for each output channel, so it takes no quant_group_size")
    return Quantisation(scheme, skip, group_size or None)
