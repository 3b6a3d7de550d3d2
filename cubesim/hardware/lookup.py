"""From what users pass as `chip=` to a `Chip`."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from cubesim.errors import invalid
from cubesim.formats.catalog import Rounding
from cubesim.hardware.accumulation import FMA, GPUS, MODELS, Accumulation, Window
from cubesim.hardware.chip import FLOAT_KINDS, Chip, Unit
from cubesim.hardware.chipfile import built_in, load_chip
from cubesim.hardware.chips import ASCEND_950, CHIPS, CORES_BY_950_SUFFIX, FAMILY_PARTS, NICKNAMES, PART_CORES
from cubesim.hardware.evidence import Evidence
from cubesim.hardware.parameters import CHOSEN, HF32_ROUNDINGS, get_hf32_rounding, override

ChipLike: TypeAlias = Chip | str | int | os.PathLike[str]

_BY_NAME = {
    name.lower().removeprefix("ascend"): replace(chip, cores=PART_CORES[name]) if name in PART_CORES else chip
    for chip in CHIPS
    for name in (chip.name, str(chip.arch), *chip.soc_names)
}
_BY_NAME |= {nickname: _BY_NAME[name] for nickname, name in NICKNAMES.items()}
_950_PARTS = {start: replace(ASCEND_950, cores=cores) for start, cores in CORES_BY_950_SUFFIX.items()}
_950_PART_NAME = re.compile(rf"(?:950pr|950dt|910)_(?=\w{{4}}x?$)({'|'.join(_950_PARTS)})")


def get_chip(
    name: ChipLike = "910b",
    *,
    hf32_rounding: str | None = None,
    accumulation: Accumulation | str | Mapping[str, Accumulation | str] | None = None,
    saturate: bool | None = None,
    cores: int | None = None,
    hf32_flushes_subnormals: bool | None = None,
) -> Chip:
    """The chip with this name, SoC name, arch number or Atlas series, or in this chip file, with any overrides.

    `hf32_rounding` ("even", "away" or "truncate") replaces every operator's own rule. `accumulation` applies to all
    float operands: a model record, or "fma", "exact", "fused", "aligned", "two_step", "ampere" or "hopper". A mapping
    from operand kind ("fp16", "hf32", ...) to any of those changes these kinds alone. A GPU brings its tf32: 10
    fraction bits, truncated unless `hf32_rounding` says otherwise.
    """
    chip = name if isinstance(name, Chip) else _named(name)
    if accumulation is not None:
        chip = _with_accumulation(chip, accumulation)
    if hf32_rounding is not None:
        chip = _with_hf32_rounding(chip, get_hf32_rounding(hf32_rounding, "hf32_rounding"))
    if saturate is not None:
        chip = override(chip, saturate=saturate)
    if cores is not None:
        chip = override(chip, cores=cores)
    if hf32_flushes_subnormals is not None:
        chip = override(chip, hf32_flushes_subnormals=hf32_flushes_subnormals)
    return chip


def soc_name(name: ChipLike = "910b") -> str:
    """What a device reports: the part that `name` names, or else the chip's usual one."""
    chip = get_chip(name)
    word = _bare(name) if isinstance(name, str) else ""
    if _950_PART_NAME.match(word) and word.startswith("950"):
        series, suffix = word.split("_")
        return f"Ascend{series.upper()}_{suffix.replace('a', 'A')}"
    parts = {_bare(part): FAMILY_PARTS.get(part, part) for part in chip.soc_names}
    return parts.get(NICKNAMES.get(word, word)) or chip.soc_name


def _bare(name: Any) -> str:
    return re.sub(r"^(ascend|atlas|dav)[ _-]?", "", str(name).strip().lower())


def _named(name: Any) -> Chip:
    if type(name) is str and name in _BY_NAME:
        return _BY_NAME[name]
    if isinstance(name, os.PathLike):
        return load_chip(name)
    word = _bare(name)
    if word in _BY_NAME:
        return _BY_NAME[word]
    if part := _950_PART_NAME.match(word):
        return _950_PARTS[part[1]]
    if isinstance(name, str) and (os.path.exists(name) or (name.isprintable() and name.endswith(".json"))):
        return load_chip(name)
    known = ", ".join(f"{chip.name} (arch {chip.arch})" for chip in CHIPS)
    raise invalid(f"unknown chip {name!r}; use {known}, a SoC name such as Ascend910B3, or a chip file's path")


def _with_accumulation(chip: Chip, accumulation: Any) -> Chip:
    if isinstance(accumulation, Mapping):
        choices = dict(accumulation)
        for kind in choices:
            if chip.unit(kind).kind not in FLOAT_KINDS:
                raise invalid(f"accumulation models are for float operands; {kind} sums are exact")
    else:
        choices = dict.fromkeys(FLOAT_KINDS, accumulation)
    units = (_unit_with(chip, unit, choices[unit.kind]) if unit.kind in choices else unit for unit in chip.units)
    chip = replace(chip, units=tuple(unit for unit in units if unit is not None))
    model = chip.unit("hf32").accumulation if "hf32" in choices and chip.has("hf32") else None
    if not isinstance(model, Window) or model.operand_bits is None:
        return chip
    # A model that cuts its own operands must not get them already rounded.
    return _with_hf32_rounding(override(chip, hf32_fraction_bits=model.operand_bits), Rounding.TRUNCATE)


def _with_hf32_rounding(chip: Chip, mode: Rounding) -> Chip:
    return override(chip, Evidence.ASSUMED, CHOSEN, **dict.fromkeys(HF32_ROUNDINGS, mode))


def _unit_with(chip: Chip, unit: Unit, choice: Any) -> Unit | None:
    """The unit under another model, or None if the model does not cover its operands."""
    word = choice.lower() if isinstance(choice, str) else None
    model: Accumulation
    if word in GPUS:
        row = GPUS[word].get(unit.kind)
        note = f"NVIDIA {word.title()} as MMA-Sim models it; not an Ascend rule"
        return None if row is None else Unit(unit.kind, unit.channel_block, row, Evidence.GOLDEN, note)
    if word == "fma":
        model = replace(FMA, products_overflow=True)
    elif word in MODELS and word != "window":
        model = MODELS[word]()
    elif isinstance(choice, Accumulation) and type(choice) is not Accumulation:
        model = choice
    else:
        names = ", ".join(["fma", *(name for name in MODELS if name != "window"), *GPUS])
        raise invalid(f"accumulation must be a model record or one of {names}, got {choice!r}")
    if isinstance(model, Window) and unit.kind.startswith("mx"):
        return None
    if model.group is None and model.name != "exact":
        model = replace(model, group=_own_group(chip, unit))
    return unit if model == unit.accumulation else Unit(unit.kind, unit.channel_block, model, Evidence.ASSUMED, CHOSEN)


def _own_group(chip: Chip, unit: Unit) -> int | None:
    """The hardware's group length, recorded or else built in: never that of an earlier override."""
    recorded = unit.accumulation.group if unit.evidence == Evidence.RECORDED else None
    return recorded or built_in(chip.arch).unit(unit.kind).accumulation.group
