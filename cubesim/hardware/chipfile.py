"""Chips as JSON files.

A file names a built-in chip by its arch number and replaces the parameters and units that it lists. Saved files list
them all, so that their results stay the same when a later release changes a default.
"""

import json
import os
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any

from cubesim.atomic import atomic_write
from cubesim.errors import CubeSimError, about, invalid
from cubesim.hardware.accumulation import MODELS, Accumulation, Fused, Window
from cubesim.hardware.chip import INTEGER_KINDS, Chip, Unit
from cubesim.hardware.chips import CHIPS
from cubesim.hardware.evidence import Evidence
from cubesim.hardware.parameters import check_parameter, override
from cubesim.json_fields import check_header, check_keys, parse_json, typed

FORMAT, VERSION = "cubesim-chip", 1
MAX_BYTES = 1 << 18

_BASIS = ("evidence", "note")


def save_chip(path: str | os.PathLike[str], chip: Chip) -> None:
    """Write a file that `chip=` and `get_chip` accept."""
    if not isinstance(chip, Chip):
        raise invalid(f"chip must be a Chip, as get_chip returns, got {chip!r}")
    parameters = {
        each.parameter: {"value": getattr(chip, each.parameter), "evidence": each.evidence, "note": each.note}
        for each in chip.support
    }
    units: dict[str, Any] = dict.fromkeys(unit.kind for unit in built_in(chip.arch).units)
    for unit in chip.units:
        units[unit.kind] = {**describe_model(unit.accumulation), "evidence": unit.evidence, "note": unit.note}
    document = {"format": FORMAT, "version": VERSION, "arch": chip.arch, "parameters": parameters, "units": units}
    with atomic_write(path) as stream:
        stream.write(f"{json.dumps(document, indent=2)}\n".encode())


def load_chip(path: str | os.PathLike[str]) -> Chip:
    """Reads the file on every call: a timestamp can miss a quick rewrite. Only the parsing is cached."""
    try:
        with open(path, "rb") as stream:
            return _parse(stream.read(MAX_BYTES + 1))
    except OSError as error:
        raise invalid(f"cannot read the chip file {os.fspath(path)}: {error.strerror}") from None
    except CubeSimError as error:
        raise invalid(f"chip file {os.fspath(path)}: {error}") from None


def built_in(arch: Any) -> Chip:
    for chip in CHIPS:
        if chip.arch == arch:
            return chip
    raise invalid(f"arch must be one of {', '.join(str(chip.arch) for chip in CHIPS)}, got {arch!r}")


def describe_model(model: Accumulation) -> dict[str, Any]:
    return {"model": model.name, **{field.name: getattr(model, field.name) for field in fields(model)}}


@lru_cache(maxsize=32)
def _parse(text: bytes) -> Chip:
    if len(text) > MAX_BYTES:
        raise invalid(f"it is larger than {MAX_BYTES >> 10} KiB, so it is not a chip file")
    document = parse_json(text)
    check_header(document, FORMAT, VERSION)
    check_keys(document, "the file", ("format", "version", "arch", "parameters", "units"))
    chip = built_in(document.get("arch"))
    for name, entry in typed(document.get("parameters", {}), dict, "parameters").items():
        check_keys(entry, name, ("value", *_BASIS))
        evidence, note = _basis(entry, name)
        chip = override(chip, evidence, note, **{name: check_parameter(name, entry.get("value"))})
    entries = document.get("units", {})
    check_keys(entries, "units", tuple(unit.kind for unit in chip.units))
    units = (_unit(unit, entries[unit.kind]) if unit.kind in entries else unit for unit in chip.units)
    return replace(chip, units=tuple(unit for unit in units if unit is not None))


def _unit(default: Unit, entry: Any) -> Unit | None:
    if entry is None:
        return None
    kind = default.kind
    name = typed(typed(entry, dict, kind).get("model"), str, f"the model of {kind}")
    if name not in MODELS:
        raise invalid(f"the model of {kind} must be one of {', '.join(MODELS)}, got {name!r}")
    known = {field.name: field.default for field in fields(MODELS[name])}
    check_keys(entry, kind, ("model", *known, *_BASIS))
    settings = {key: value for key, value in entry.items() if key in known}
    for key, value in settings.items():
        if isinstance(known[key], bool):
            typed(value, bool, f"{key} of {kind}")
    if settings.get("group") is None and name != "exact":
        settings["group"] = default.accumulation.group
    with about(kind):
        model = MODELS[name](**settings)
    if kind in INTEGER_KINDS and model != Fused(default.accumulation.group):
        raise invalid(f"{kind} sums are exact, so their model cannot change, got {model}")
    if kind.startswith("mx") and isinstance(model, Window):
        raise invalid(f"window models do not cover {kind}")
    evidence, note = _basis(entry, kind)
    if model == default.accumulation and evidence != Evidence.RECORDED:
        return replace(default, evidence=evidence, note=note)  # only a recording rules its rivals out
    return Unit(kind, default.channel_block, model, evidence, note)


def _basis(entry: dict[str, Any], name: str) -> tuple[Evidence, str]:
    level = entry.get("evidence", Evidence.ASSUMED)
    if level not in tuple(Evidence):
        raise invalid(f"the evidence for {name} must be one of {', '.join(Evidence)}, got {level!r}")
    return Evidence(level), typed(entry.get("note", ""), str, f"the note on {name}")
