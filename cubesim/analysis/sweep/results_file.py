"""The results file of a sweep: one JSON object a line, only ever appended to.

Every release reads every format so far. Within a format, a field may be added but never renamed or given a new meaning.
"""

import codecs
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, BinaryIO

from cubesim.analysis.sweep.results import Result, Sweep
from cubesim.errors import CubeSimError, about, invalid
from cubesim.json_fields import field, parse_json, shown
from cubesim.report.metrics import Metrics

FILE_VERSION = 1
_LINE_START = b'{"cubesim_sweep": '
_REQUIRED_FIELDS = {"key": str, "name": str, "seed": int, "shape": list, "release": str}
_OPTIONAL_FIELDS = {
    "dtype": str, "digest": str, "metrics": dict, "passed": bool, "reason": str, "standard": str, "baseline": str,
}  # fmt: skip
_METRIC_FIELDS = tuple(each.name for each in fields(Metrics))


def load_sweep(path: str | os.PathLike[str]) -> Sweep:
    """Every result in a sweep's results file, whichever release wrote it. Nothing runs, and the file is not changed."""
    with open(path, "rb") as stream:
        results, _ = _read(stream)
    standards = dict.fromkeys(result.standard for result in results if result.standard)
    return Sweep(tuple(results), " or ".join(standards) or None)


@contextmanager
def appending(path: str | os.PathLike[str]) -> Iterator[tuple[list[Result], Callable[[Result], None]]]:
    """The results that the file has, and a function that adds one."""

    def append(result: Result) -> None:
        record: dict[str, Any] = {"cubesim_sweep": FILE_VERSION} | result.to_dict()
        if result.metrics:  # JSON has no Inf or NaN
            record["metrics"] = {name: x if math.isfinite(x) else str(x) for name, x in record["metrics"].items()}
        stream.write(json.dumps(record, allow_nan=False).encode() + b"\n")
        stream.flush()

    with open(path, "a+b") as stream:
        _lock(stream)
        stream.seek(0)
        results, end = _read(stream)
        if end < stream.tell():
            stream.truncate(end)
        stream.seek(max(end - 1, 0))
        if stream.read() not in (b"", b"\n", b"\r"):
            stream.write(b"\n")
        yield results, append


def _lock(stream: BinaryIO) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            # Unlike flock, this lock does not pass to forked workers, which may outlive a killed sweep.
            fcntl.lockf(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise CubeSimError(f"{stream.name} is in use by another sweep") from None


def _read(stream: BinaryIO) -> tuple[list[Result], int]:
    """The results, and the length of the file without a last line that a crash cut short."""
    content = stream.read()
    lines = content.splitlines(keepends=True)
    cut = lines.pop() if lines and _is_cut_short(lines[-1]) else b""
    results = []
    for number, line in enumerate(lines, 1):
        with about(f"{stream.name}, line {number}"):
            if line.removeprefix(codecs.BOM_UTF8).strip():
                results.append(_parse(line))
    return results, len(content) - len(cut)


def _is_cut_short(line: bytes) -> bool:
    """Whether it is the start of one result, and holds no whole one."""
    if line.endswith((b"\n", b"\r")) or not _LINE_START.startswith(line[: len(_LINE_START)]):
        return False
    try:
        json.JSONDecoder().raw_decode(line.decode("latin-1"))
    except (ValueError, RecursionError):
        return line.count(_LINE_START) <= 1
    return False


def _parse(line: bytes) -> Result:
    """A metric that its release did not measure is NaN, and a field from a later release is passed over."""
    if b"\0" in line:  # lines appended to it would be unreadable
        raise invalid("not a sweep result in UTF-8")
    with about("not a sweep result"):
        record = parse_json(line)
        version = field(record, "cubesim_sweep", int)
    if version != FILE_VERSION:
        raise invalid(f"format {version} needs a later cubesim; this one reads format {FILE_VERSION}")
    with about("not a sweep result"):
        values = {name: field(record, name, kind) for name, kind in _REQUIRED_FIELDS.items()}
        for name, kind in _OPTIONAL_FIELDS.items():
            if record.get(name) is not None:
                values[name] = field(record, name, kind)
        if "metrics" in values:
            values["metrics"] = Metrics(*(_metric(values["metrics"], name) for name in _METRIC_FIELDS))
    values["shape"] = tuple(values["shape"])
    return Result(**values)


def _metric(metrics: dict[str, Any], name: str) -> Any:
    value = metrics.get(name, "nan")
    if type(value) not in (int, float) and value not in ("inf", "-inf", "nan"):
        raise invalid(f"{name!r} must be a number, got {shown(value)}")
    return float(value) if isinstance(value, str) else value
