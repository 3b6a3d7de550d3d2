"""What a fit found."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.arrays import bits_of
from cubesim.formats.catalog import FLOAT32
from cubesim.formats.convert import widen
from cubesim.hardware.accumulation import Aligned, TwoStep, Window
from cubesim.hardware.chip import Chip
from cubesim.hardware.chipfile import describe_model, save_chip
from cubesim.probe.recording import Recording
from cubesim.probe.search import KindFit
from cubesim.probe.sets import EXTREME, REQUIRED
from cubesim.report.display import Heading, Printable, Section, Table, counted

_PROPERTIES = ("kind", "model", "group", "window", "rounding", "C joins", "subnormal\nin/out", "product\n>= 2^128")
_ROLES_BY_COLUMN: dict[str, tuple[str, ...]] = {role: (role,) for role in REQUIRED}
_ROLES_BY_COLUMN |= {"targeted": ("targeted", "operands"), "extreme": EXTREME, "long K": ("long",)}


@dataclass(frozen=True, repr=False)
class ProbeFit(Printable):
    """`chip` is the base chip with everything that fits marked as recorded."""

    recording: Recording
    chip: Chip
    kinds: Mapping[str, KindFit]
    parameters: tuple[str, ...]  # the chip's other fields that were measured
    notes: tuple[str, ...]

    @property
    def passed(self) -> bool:
        """Whether a model fits every recorded kind."""
        return bool(self.kinds) and all(fit.fits for fit in self.kinds.values())

    @property
    def has_findings(self) -> bool:
        return "hf32_fraction_bits" in self.parameters or any(fit.fits for fit in self.kinds.values())

    def __bool__(self) -> bool:
        return self.passed

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the chip file."""
        if not self.has_findings:
            raise invalid("no model fits the recording, so there is no chip to save")
        save_chip(path, self.chip)

    def sections(self) -> Iterator[Section]:
        recording, fits = self.recording, self.kinds.values()
        good = [fit for fit in fits if fit.fits]
        device = recording.device or "Raw results"
        yield Heading(f"{device}: a model fits {len(good)} of {counted(len(fits), 'operand kind')}", self.passed)
        if recording.device:
            yield ", ".join((recording.date, *(f"{name} {version}" for name, version in recording.versions.items())))
        if good:
            yield Table(_PROPERTIES, [_properties(fit) for fit in good], "llrlllll")
        if self.parameters:
            rows = [[name, str(getattr(self.chip, name))] for name in sorted(self.parameters)]
            yield Table(["parameter", "value"], rows, "ll")
        if fits:
            yield Heading("Outputs that differ from the model")
            counts = [
                [name, *(fit.wrong(*roles) if fit.checked(*roles) else None for roles in _ROLES_BY_COLUMN.values())]
                for name, fit in self.kinds.items()
            ]
            yield Table(["kind", *_ROLES_BY_COLUMN], counts)
        yield from (f"- {note}" for note in self._notes())

    def to_dict(self) -> dict[str, Any]:
        recording = self.recording
        return {
            "passed": self.passed,
            "device": recording.device or None,
            "date": recording.date or None,
            "versions": dict(recording.versions),
            "base": self.chip.name,
            "parameters": {name: getattr(self.chip, name) for name in self.parameters},
            "kinds": {
                name: {
                    "fits": fit.fits,
                    "model" if fit.fits else "nearest": describe_model(fit.model),
                    "tested": list(fit.tested),
                    "sets": {role: {"outputs": fit.checked(role), "differ": fit.wrong(role)} for role in fit.outputs},
                    "nan_bits": self._nan_bits(name),
                }
                for name, fit in self.kinds.items()
            },
            "notes": list(self._notes()),
        }

    def _nan_bits(self, kind: str) -> list[str]:
        extreme = self.recording.observations[kind].get("extreme")
        codes = () if extreme is None else np.unique(bits_of(extreme.d)[np.isnan(widen(extreme.d))])
        return [f"{code:#x}" for code in codes]

    def _notes(self) -> Iterator[str]:
        for name, fit in self.kinds.items():
            if not fit.fits:
                yield f"{name}: no model fits. The nearest found is {fit.model}."
                continue
            if isinstance(fit.model, Window):
                yield f"{name} in full: {fit.model}."
            if fit.wrong(*EXTREME):
                yield f"{name}: the model does not hold for all subnormals, overflows, Inf and NaN."
            if fit.wrong("long"):
                yield f"{name}: a long K is taken in another order, as when it is split. Pass schedule= to model that."
        yield from self.notes
        if self.has_findings:
            yield f"Everything else is as on the {self.chip}."


def _properties(fit: KindFit) -> list[Any]:
    model = fit.model

    def switch(name: str, when_on: str) -> str:
        return "-" if name not in fit.tested else when_on if getattr(model, name) else "kept"

    window = "none"
    if isinstance(model, Window | Aligned):
        window = f"{getattr(model, 'alignment_bits', FLOAT32.fraction_bits)} {model.align}"
    late = isinstance(model, TwoStep | Aligned) or getattr(model, "late_join", False)
    return [
        fit.kind.name,
        model.name,
        model.group or "K",
        window,
        str(getattr(model, "rounding", "even")),
        "after" if late else "in sum",
        f"{switch('flush_inputs', '0')}/{switch('flush_results', '0')}",
        switch("products_overflow", "Inf"),
    ]
