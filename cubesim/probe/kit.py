"""Write the kit: raw inputs, a manifest that describes them, and the runner."""

import json
import os
from collections.abc import Iterable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

from cubesim.atomic import atomic_write
from cubesim.errors import invalid
from cubesim.formats.catalog import FLOAT32, get_format
from cubesim.formats.mx import MXArray
from cubesim.probe.kinds import KINDS, Kind
from cubesim.probe.runner import MANIFEST
from cubesim.probe.samples import random_sets
from cubesim.probe.sets import ProbeSet
from cubesim.probe.targeted import Questions

FORMAT, VERSION = "cubesim-probe-kit", 1
RUNNER, INPUTS, RESULTS = "run.py", "inputs", "results"


def make_probes(directory: str | os.PathLike[str], kinds: Iterable[str] | str | None = None) -> list[dict[str, Any]]:
    """Write the kit for these operand kinds, by default all, and return the manifest's sets."""
    folder, entries = Path(directory), []
    contents: dict[Path, bytes] = {}
    for kind in _chosen(kinds):
        for probes in probe_sets(kind):
            parts = dict(_parts(probes))
            contents |= {Path(INPUTS, f"{probes.name}.{part}.bin"): data for part, data in parts.items()}
            entries.append(_entry(probes) | {"bytes": {part: len(data) for part, data in parts.items()}})
    contents[Path(RUNNER)] = files(__package__).joinpath("runner.py").read_bytes()
    contents[Path(MANIFEST)] = json.dumps({"format": FORMAT, "version": VERSION, "sets": entries}, indent=1).encode()
    for name, data in contents.items():
        if (folder / name).exists() and (folder / name).read_bytes() != data:
            raise invalid(f"{folder / name} exists with other contents; write the kit to a new folder")
    for subfolder in (INPUTS, RESULTS):
        (folder / subfolder).mkdir(parents=True, exist_ok=True)
    for name, data in contents.items():  # the manifest comes last, so a kit that has one is whole
        with atomic_write(folder / name) as stream:
            stream.write(data)
    return entries


def probe_sets(kind: Kind) -> Iterator[ProbeSet]:
    ask = Questions(kind)
    yield ask.as_set("targeted", ask.targeted())
    yield ask.as_set("limits", ask.limits())
    if kind.a == FLOAT32:
        yield ask.as_set("operands", ask.operands())
    if kind.name == "hf32":
        yield ask.as_set("conv", ask.operands())
    yield from random_sets(kind)


def _chosen(kinds: Iterable[str] | str | None) -> list[Kind]:
    words = KINDS if kinds is None else kinds.replace(",", " ").split() if isinstance(kinds, str) else kinds
    names = {str(word).lower() for word in words}
    if not names or not names <= KINDS.keys():
        raise invalid(f"kinds must be some of {', '.join(KINDS)}, got {kinds!r}")
    return [kind for name, kind in KINDS.items() if name in names]


def _parts(probes: ProbeSet) -> Iterator[tuple[str, bytes]]:
    for side, x in (("a", probes.a), ("b", probes.b)):
        if isinstance(x, MXArray):
            yield from ((side, x.packed().tobytes()), (f"{side}_scales", x.block_scales().tobytes()))
        else:
            yield side, x.tobytes()


def _entry(probes: ProbeSet) -> dict[str, Any]:
    (m, k), (n, _) = probes.a.shape, probes.b.shape
    a, b = (get_format(x.dtype).name for x in (probes.a, probes.b))
    return {"name": probes.name, "kind": probes.kind.name, "role": probes.role, "m": m, "n": n, "k": k, "a": a, "b": b}
