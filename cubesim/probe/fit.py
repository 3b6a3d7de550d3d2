"""From a recording to a chip."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cubesim.errors import CubeSimError, invalid
from cubesim.formats.catalog import FLOAT32, Rounding
from cubesim.formats.convert import widen
from cubesim.hardware.chip import Chip, Unit
from cubesim.hardware.chips import ASCEND_910B, ASCEND_950
from cubesim.hardware.evidence import Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.hardware.parameters import override
from cubesim.probe.kinds import KINDS
from cubesim.probe.reading import Reader
from cubesim.probe.recording import Recording, read_recording
from cubesim.probe.report import ProbeFit
from cubesim.probe.search import KindFit, fit_kind, with_model
from cubesim.probe.sets import EXTREME, REQUIRED, Observation


def fit_probes(
    path: str | os.PathLike[str],
    *,
    chip: ChipLike | None = None,
    progress: Callable[[list[str]], Iterable[str]] = iter,
) -> ProbeFit:
    """Identify a device's arithmetic from a kit that it has run, or from the recording alone.

    `chip` supplies whatever was not recorded or does not fit. By default it is the recorded device's.
    """
    recording = read_recording(Path(path))
    base = _base(recording, chip)
    complete, notes = _complete(recording)
    if not complete:
        raise invalid(f"{recording.path} has nothing to fit. {' '.join(notes)}")
    for name in complete:
        base.unit(name)

    saturation: dict[str, Any] = _saturation(complete)
    trial = override(base, **saturation, hf32_flushes_subnormals=False)
    if "hf32" in complete:
        bits, mode = _hf32_rule(complete["hf32"]["operands"])
        trial = override(trial, hf32_fraction_bits=bits, mmad_hf32_rounding=mode)
        if bits == FLOAT32.fraction_bits:
            notes.append("hf32: the operands were not rounded, so HF32 was off. Its results are left out.")
            del complete["hf32"]
    conv = complete.get("hf32", {}).pop("conv", None)
    fits = {name: fit_kind(KINDS[name], complete[name], trial) for name in progress(list(complete))}

    measured = saturation if any(fit.fits and "extreme" in fit.outputs for fit in fits.values()) else {}
    if "hf32" in fits and not fits["hf32"].wrong("operands"):
        # The runner goes through the matmul operator, and raw results come from the bare instruction.
        measured["matmul_hf32_rounding" if recording.device else "mmad_hf32_rounding"] = trial.mmad_hf32_rounding
        measured["hf32_fraction_bits"] = trial.hf32_fraction_bits
        if "flush_inputs" in fits["hf32"].tested:
            measured["hf32_flushes_subnormals"] = fits["hf32"].model.flush_inputs
        if conv is not None:
            mode = _hf32_rule(conv)[1]
            if conv.differences(with_model(get_chip(trial, hf32_rounding=mode), KINDS["hf32"], fits["hf32"].model)):
                notes.append(f"conv2d does not round its operands to {trial.hf32_fraction_bits} bits as matmul does.")
            else:
                measured["conv_hf32_rounding"] = mode
    source = ", ".join(filter(None, (recording.device or "raw results", recording.date)))
    fitted = override(base, Evidence.RECORDED, source, **measured)
    units = (_recorded(unit, fits.get(unit.kind), source) for unit in fitted.units)
    return ProbeFit(recording, replace(fitted, units=tuple(units)), fits, tuple(measured), tuple(notes))


def _base(recording: Recording, chip: ChipLike | None) -> Chip:
    if chip is not None:
        return get_chip(chip)
    if not recording.device:
        raise invalid(f"{recording.path} does not say which chip made it; pass --chip 910b or --chip 950")
    if not recording.device.lower().startswith("ascend"):
        return ASCEND_910B if all(map(ASCEND_910B.has, recording.observations)) else ASCEND_950
    try:
        return get_chip(recording.device)
    except CubeSimError:
        raise invalid(f"the recorded device {recording.device!r} is unknown; name the nearest with --chip") from None


def _complete(recording: Recording) -> tuple[dict[str, dict[str, Observation]], list[str]]:
    """The kinds that have every set that a fit needs, and why the others are left out."""
    complete, notes = {}, []
    for name in KINDS:
        found = recording.observations.get(name, {})
        needed = (*REQUIRED, "operands") if name == "hf32" else REQUIRED
        missing = [f"{name}_{role}" for role in needed if role not in found]
        if not missing:
            complete[name] = dict(found)
        elif missing[0] in recording.skipped:
            notes.append(f"{name} was skipped: {recording.skipped[missing[0]].rstrip('.')}.")
        elif found:
            notes.append(f"{name} lacks the results of {', '.join(missing)}.")
    return complete, notes


def _saturation(observations: Mapping[str, Mapping[str, Observation]]) -> dict[str, bool]:
    """The extreme sets hold NaNs, which only saturation removes."""
    outputs = [widen(by_role["extreme"].d) for by_role in observations.values() if "extreme" in by_role]
    return {"saturate": all(np.isfinite(d).all() for d in outputs)} if outputs else {}


def _hf32_rule(observation: Observation) -> tuple[int, Rounding]:
    return Reader(KINDS["hf32"], [observation]).operand_rounding()


def _recorded(unit: Unit, fit: KindFit | None, source: str) -> Unit:
    if fit is None:
        return unit
    if not fit.fits:
        return replace(unit, evidence=Evidence.ASSUMED, note=f"no model fits the recording ({source})")
    note = source
    if fit.wrong(*EXTREME):
        note += "; the device differs on some extreme values"
    elif not fit.checked(*EXTREME):
        note += "; extreme values were not probed"
    if fit.wrong("long"):
        note += "; the device takes a long K in another order"
    return Unit(unit.kind, unit.channel_block, fit.model, Evidence.RECORDED, note)
