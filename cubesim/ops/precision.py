"""Which numbers enter the cube: dtype promotion, `cube_math_type`, and the casts around a product."""

import operator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np

from cubesim.engine.arithmetic import Arithmetic, Recipe
from cubesim.errors import invalid
from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import (
    BFLOAT16,
    E1M2,
    E2M1,
    E4M3,
    E5M2,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HIFLOAT8,
    INT4,
    INT8,
    INT32,
    Format,
    with_fraction_bits,
)
from cubesim.formats.convert import cast, convert, widen
from cubesim.formats.rounding import Conversion
from cubesim.hardware.accumulation import Window
from cubesim.hardware.chip import INTEGER_KINDS, Chip, Unit
from cubesim.hardware.evidence import Claim
from cubesim.ops.plan import Plan

Steps = tuple[Conversion, ...]

HALVES = (FLOAT16, BFLOAT16)
WIDE_FLOATS = (FLOAT32, FLOAT16, BFLOAT16, FLOAT64)
_KINDS = {
    FLOAT32: "fp32", FLOAT16: "fp16", BFLOAT16: "bf16", E4M3: "fp8", E5M2: "fp8", HIFLOAT8: "hifloat8",
    INT8: "int8", INT4: "int4",
}  # fmt: skip


class CubeMathType(IntEnum):
    """How float32 operands enter the cube."""

    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    USE_FP32_ADD = 4

    @property
    def allows_hf32(self) -> bool:
        return self in (1, 3)


_MATH_TYPES: dict[int | str, CubeMathType] = {
    key: member for member in CubeMathType for key in (member.value, str(member.value), member.name)
}


def get_cube_math_type(value: Any) -> CubeMathType:
    """From a number or the vendor's name."""
    try:
        return _MATH_TYPES[value.strip().upper() if isinstance(value, str) else operator.index(value)]
    except (KeyError, TypeError):
        known = ", ".join(f"{member.value} ({member.name})" for member in CubeMathType)
        raise invalid(f"cube_math_type must be one of {known}, got {value!r}") from None


def launched(format: Format) -> Format:
    """The format that an array has on the device: a host rounds float64 to float32 before a launch."""
    return FLOAT32 if format == FLOAT64 else format


def promote(*formats: Format) -> Format:
    """The operands' common format, or float32 if they differ."""
    distinct = {launched(format) for format in formats}
    return distinct.pop() if len(distinct) == 1 else FLOAT32


def narrowing(source: Format, format: Format, chip: Chip) -> Steps:
    """The roundings of a device cast from an array of `source`, if it needs any."""
    steps = (Conversion(FLOAT32),) if source == FLOAT64 else ()
    if format in (launched(source), FLOAT32, FLOAT64):
        return steps
    return (*steps, chip.cast(format))


def require_format(name: str, format: Format, allowed: tuple[Format, ...], where: str) -> None:
    if format not in allowed:
        names = ", ".join(each.name for each in allowed if each != FLOAT64)
        raise invalid(f"{name} is {format}, but {where} takes {names}")


def kind_of(a: Format, b: Format, chip: Chip) -> str:
    """The unit that multiplies these operands as they are."""
    chip.require_cube()
    for name, format in (("a", a), ("b", b)):
        if not chip.has(_KINDS.get(launched(format), "")):
            hint = "; 4-bit floats need scales, so use mx_matmul" if format in (E2M1, E1M2) else ""
            offered = ", ".join(each.name for each, kind in _KINDS.items() if chip.has(kind))
            raise invalid(f"{name} is {format}, which the cube of {chip} lacks; it takes {offered}{hint}")
    if _KINDS[launched(a)] != _KINDS[launched(b)]:
        hint = "; quant_matmul takes mixed widths" if a.is_integer or b.is_integer else ""
        raise invalid(f"the cube cannot multiply {a} by {b}: cast one of them{hint}")
    return _KINDS[launched(a)]


@dataclass(frozen=True)
class Cube:
    """The cube, set up for one pair of operands."""

    chip: Chip
    unit: Unit
    recipe: Recipe
    claims: tuple[Claim, ...]

    @classmethod
    def set_up(
        cls, chip: Chip, sources: tuple[Format, Format], compute: Format | None = None, hf32: str | None = None
    ) -> "Cube":
        """Cast both operands to `compute`, if given. `hf32` names the chip's rounding rule, to switch HF32 on."""
        formats = (compute or launched(sources[0]), compute or launched(sources[1]))
        kind = kind_of(*formats, chip)
        a_steps, b_steps = (narrowing(*pair, chip) for pair in zip(sources, formats, strict=True))
        if kind != "fp32" or hf32 is None:
            return cls.of_unit(chip, chip.unit(kind), formats, (a_steps, b_steps))
        entry = chip.hf32(getattr(chip, hf32))
        cube = cls.of_unit(chip, chip.unit("hf32"), formats, ((*a_steps, entry), (*b_steps, entry)))
        return replace(cube, claims=(chip.claim("hf32_fraction_bits"), chip.claim(hf32), *cube.claims))

    @classmethod
    def of_unit(
        cls, chip: Chip, unit: Unit, formats: tuple[Format, Format], casts: tuple[Steps, Steps] = ((), ())
    ) -> "Cube":
        """For operands that `casts` bring to `formats`."""
        model = unit.accumulation
        if unit.kind in INTEGER_KINDS:
            return cls(chip, unit, Recipe(Arithmetic(model, integer=True)), (unit.claim,))
        arithmetic, steps = Arithmetic(model, chip.saturate, scaled=unit.kind.startswith("mx")), list(casts)
        if isinstance(model, Window):
            exponents = formats[0].min_exponent, formats[1].min_exponent
            bits = sum((format == FLOAT32 and model.operand_bits) or format.fraction_bits for format in formats)
            arithmetic = replace(arithmetic, min_exponents=exponents, few_bits=bits < FLOAT32.fraction_bits)
        for side, format in enumerate(formats):
            if isinstance(model, Window) and model.operand_bits and format == FLOAT32:
                steps[side] += (Conversion(with_fraction_bits(FLOAT32, model.operand_bits), cut_nan=True),)
            if model.flush_inputs:
                steps[side] += (Conversion(format, flush=True),)
        return cls(chip, unit, Recipe(arithmetic, steps[0], steps[1]), (unit.claim, chip.claim("saturate")))

    def writing(self, written: Format, output: Format) -> "Cube":
        """With the kernel writing `written`, which is then cast to `output`."""
        steps = narrowing(FLOAT32, written, self.chip) + narrowing(written, output, self.chip)
        return replace(self, recipe=replace(self.recipe, output_steps=steps, output_format=output))

    def plan(
        self,
        operator: str,
        shape: tuple[int, ...],
        k: int,
        names: tuple[str, str] = ("a", "b"),
        *,
        padded_k: int | None = None,
        more_steps: dict[str, Steps] | None = None,
        claims: tuple[Claim, ...] = (),
        notes: tuple[str, ...] = (),
    ) -> Plan:
        """`padded_k` counts K with the zeros that pad it, where it has any."""
        recipe, group = self.recipe, self.recipe.arithmetic.group
        steps = min(ceil_div(padded_k or k, group), k) if group else 1
        return Plan(
            operator,
            self.chip,
            shape,
            recipe.format,
            {names[0]: recipe.a_steps, names[1]: recipe.b_steps, **(more_steps or {})},
            recipe.output_steps,
            self.unit.kind,
            self.unit.accumulation,
            k,
            0 if recipe.arithmetic.integer else steps,
            self.claims + claims,
            notes,
        )


def start_steps(format: Format, name: str, integer: bool) -> Steps:
    """Check the format of a bias or accumulator, and return its roundings."""
    if integer:
        if not format.is_integer:
            raise invalid(f"{name} is {format}, but integer products start from int32")
        return ()
    require_format(name, format, WIDE_FLOATS, "a float accumulator")
    return (Conversion(FLOAT32),) if format == FLOAT64 else ()


def as_start(x: np.ndarray | None, steps: Steps, recipe: Recipe) -> np.ndarray | None:
    """A bias as the accumulators that a product under `recipe` starts from."""
    format = recipe.arithmetic.accumulator_format
    if x is None or (x.dtype == format.dtype and not steps):
        return x
    if format == FLOAT64:
        return widen(x)
    if format == FLOAT32:
        return convert(x, *steps, to=FLOAT32)
    narrow = cast(x, INT32)
    if (widen(narrow) != widen(x)).any():
        raise invalid("the bias holds values outside int32")
    return narrow
