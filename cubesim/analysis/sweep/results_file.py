"""The results file of a sweep: one JSON object a line, only ever appended to.

Every release reads every format so far. Within a format, a field may be added but never renamed or given a new meaning.
"""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, BinaryIO

from cubesim.analysis.sweep.results import Result, Sweep
from cubesim.errors import CubeSimError
from cubesim.report.metrics import Metrics

FILE_VERSION = 1
_LINE_START = b'{"cubesim_sweep": '
_RESULT_FIELDS = frozenset(field.name for field in fields(Result))
_METRIC_FIELDS = tuple(field.name for field in fields(Metrics))


def load_sweep(path: str | os.PathLike[str]) -> Sweep:
    """Every result in a sweep's results file, whichever release wrote it. Nothing runs, and the file is not changed."""
    with open(path, "rb") as stream:
        results = tuple(_read(stream))
    standards = dict.fromkeys(result.standard for result in results if result.standard)
    return Sweep(results, " or ".join(standards) or None)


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
        results = list(_read(stream))
        end = stream.tell()
        if stream.read():  # a line that was cut short
            stream.truncate(end)
        stream.seek(max(end - 1, 0))
        if stream.read() not in (b"", b"\n"):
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


def _read(stream: BinaryIO) -> Iterator[Result]:
    """Stops before a last line that a crash cut short."""
    for number, line in enumerate(stream, 1):
        try:
            if line.strip():
                yield _parse(line)
        except CubeSimError as error:
            raise CubeSimError(f"{stream.name}, line {number}: {error}") from None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            if line.endswith(b"\n") or not _LINE_START.startswith(line[: len(_LINE_START)]):
                raise CubeSimError(f"{stream.name}, line {number}: not a sweep result") from None
            stream.seek(-len(line), os.SEEK_CUR)
            return


def _parse(line: bytes) -> Result:
    """A metric that its release did not measure is NaN, and a field from a later release is passed over."""
    record = json.loads(line)
    if (version := record["cubesim_sweep"]) != FILE_VERSION:
        raise CubeSimError(f"format {version} needs a later cubesim; this one reads format {FILE_VERSION}")
    metrics = None
    if stored := record["metrics"]:
        values = (stored.get(name, "nan") for name in _METRIC_FIELDS)
        metrics = Metrics(*(x if isinstance(x, int) else float(x) for x in values))  # type: ignore[arg-type]
    record |= {"shape": tuple(record["shape"]), "metrics": metrics, "release": str(record["release"])}
    return Result(**{name: record[name] for name in record.keys() & _RESULT_FIELDS})
