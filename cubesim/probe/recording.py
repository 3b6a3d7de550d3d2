"""Read what a device answered: the runner's recording, or raw results beside a kit."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cubesim.errors import CubeSimError, as_integer, invalid
from cubesim.files.reading import load
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Format, get_format
from cubesim.formats.mx import MXArray
from cubesim.json_fields import check_header, field, parse_json
from cubesim.probe import kit, runner
from cubesim.probe.kinds import KINDS
from cubesim.probe.sets import Observation, Operand, ProbeSet

MAX_EXTENT = 1 << 14


@dataclass(frozen=True)
class Recording:
    """`device` is empty for raw results, which say nothing of where they came from."""

    path: Path
    observations: Mapping[str, Mapping[str, Observation]]  # by kind, then by role
    device: str
    versions: Mapping[str, str]
    date: str
    skipped: Mapping[str, str]  # why, by the set's name


def read_recording(path: Path) -> Recording:
    """`path` is a kit, its folder of results, or a recording."""
    if not path.is_dir():
        return _from_runner(path)
    if path.resolve().name == kit.RESULTS and not (path / runner.MANIFEST).exists():
        return _from_results(path.resolve().parent, path)
    recorded, results = path / runner.RECORDING, path / kit.RESULTS
    has_results = any(results.glob("*.bin"))
    if recorded.exists() and has_results:
        raise invalid(f"{path} has both a recording and raw results; name {recorded} or {results}")
    if not recorded.exists() and not has_results:
        hint = f"run {path / kit.RUNNER} on the device first, or put your own kernel's outputs in {results}"
        raise invalid(f"{path} has no {runner.RECORDING}; {hint}")
    return _from_results(path, results) if has_results else _from_runner(recorded)


def _from_runner(path: Path) -> Recording:
    def read(name: str, part: str) -> np.ndarray:
        return load(path, key=f"{name}.{part}", form="npz")

    with _reading(path):
        header = parse_json(load(path, key="header", form="npz").tobytes())
        check_header(header, runner.RECORDING_FORMAT, runner.RECORDING_VERSION)
        observations = _observations(field(header, "sets", list), read)
        device = field(header, "device", dict)
        versions, skipped = (
            {name: str(text) for name, text in each.items()}
            for each in (field(device, "versions", dict), field(header, "skipped", dict))
        )
        return Recording(path, observations, field(device, "name", str), versions, field(header, "date", str), skipped)


def _from_results(folder: Path, results: Path) -> Recording:
    def read(name: str, part: str) -> np.ndarray:
        path = results / f"{name}.bin" if part == "d" else folder / kit.INPUTS / f"{name}.{part}.bin"
        return load(path, dtype="uint8", form="raw")

    with _reading(folder / runner.MANIFEST):
        manifest = parse_json((folder / runner.MANIFEST).read_bytes())
        check_header(manifest, kit.FORMAT, kit.VERSION)
        sets = {field(entry, "name", str): entry for entry in field(manifest, "sets", list)}
    names = sorted(each.stem for each in results.glob("*.bin"))
    with _reading(results):
        for name in names:
            if name not in sets:
                raise invalid(f"{name}.bin is named after none of the kit's sets, such as {next(iter(sets))}.bin")
        return Recording(results, _observations([sets[name] for name in names], read), "", {}, "", {})


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except CubeSimError as error:
        raise invalid(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def _observations(entries: Any, read: Callable[[str, str], np.ndarray]) -> dict[str, dict[str, Observation]]:
    found: dict[str, dict[str, Observation]] = {name: {} for name in KINDS}
    for entry in entries:
        m, n, k = (as_integer(field(entry, extent), extent, 1, MAX_EXTENT) for extent in "mnk")
        name, role, kind = field(entry, "name", str), field(entry, "role", str), KINDS.get(field(entry, "kind", str))
        if kind is None:
            raise invalid(f"the kind of {name} is none of {', '.join(KINDS)}")
        a, b = (
            _operand(read, name, side, get_format(field(entry, side, str)), (rows, k), kind.scaled)
            for side, rows in (("a", m), ("b", n))
        )
        data = read(name, "d")
        format = get_format(field(entry, "d", str)) if "d" in entry else _output_format(data.size, m * n, kind.a)
        d = _typed(data, format, (m, n), f"the result of {name}")
        found[kind.name][role] = Observation(ProbeSet(kind, role, a, b), d)
    return {name: by_role for name, by_role in found.items() if by_role}


def _output_format(size: int, count: int, operands: Format) -> Format:
    """Raw results are float32, or have the type of 16-bit operands."""
    return operands if operands in (FLOAT16, BFLOAT16) and size == 2 * count else FLOAT32


def _operand(
    read: Callable[[str, str], np.ndarray], name: str, side: str, format: Format, shape: tuple[int, int], scaled: bool
) -> Operand:
    if scaled:
        return MXArray.from_bytes(read(name, side), read(name, f"{side}_scales"), format, shape)
    return _typed(read(name, side), format, shape, f"operand {side} of {name}")


def _typed(data: np.ndarray, format: Format, shape: tuple[int, int], what: str) -> np.ndarray:
    size = shape[0] * shape[1] * format.dtype.itemsize
    if data.nbytes != size:
        raise invalid(f"{what} has {data.nbytes} bytes, but {shape[0]}x{shape[1]} {format} takes {size}")
    return data.view(format.dtype).reshape(shape)
