"""Every call of every step and rank, in this process or on an executor."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import closing, suppress
from typing import Any, NamedTuple

from cubesim.analysis.sweep.executors import check_executor, evaluated
from cubesim.errors import CubeSimError, invalid
from cubesim.files.msprobe import find_dumps, read_dump
from cubesim.hardware.lookup import ChipLike
from cubesim.report.display import counted
from cubesim.torch.settings import Settings
from cubesim.torch.triage.judging import answer
from cubesim.torch.triage.outputs import Answer
from cubesim.torch.triage.overflow import first_overflow
from cubesim.torch.triage.readings import leaves
from cubesim.torch.triage.records import Question, Records
from cubesim.torch.triage.report import NOT_SAVED, JudgedCall, Overflow, Place, Triage

Track = Callable[[Iterable[Any], str, int], Iterable[Any]]

_ADVICE = " (if memory ran out, use fewer workers)"


class _Job(NamedTuple):
    """It holds the names of files and no tensor, so a worker must see the dump at the same path."""

    name: str
    question: Question
    settings: Settings

    def evaluate(self) -> tuple[str, Answer]:
        return self.name, answer(self.question, self.settings)._replace(diagnosis=None)


def triage(
    dump: str | os.PathLike[str],
    chip: ChipLike = "910b",
    *,
    cube_math_type: int | str | Mapping[str, int | str] | None = None,
    executor: Executor | None = None,
    track: Track | None = None,
) -> Triage:
    """Replay each call of an msprobe dump on its recorded inputs, and judge its recorded outputs as `diagnose` does.

    `dump` is a dump.json, or a folder with any number of them below it. `cube_math_type` is as in `simulate`.
    `executor` is any `concurrent.futures.Executor` whose workers see the same files. `track(items, description, total)`
    wraps the work on each dump.json: pass `rich.progress.track` for a progress bar.
    """
    check_executor(executor)
    settings, paths = Settings.parse(chip, cube_math_type=cube_math_type), find_dumps(dump)
    calls: list[JudgedCall] = []
    overflows, notes, containers = [], [], 0
    for path in (each.absolute() for each in paths):
        whole = Place(path.name, path, None)
        try:
            records = Records(read_dump(path, salvage=True), is_first_step=not whole.step)
        except (CubeSimError, OSError) as error:
            if len(paths) == 1:
                raise
            calls.append(_unjudged(whole, f"a dump.json cannot be read: {error}"))
            continue
        names = [name for name in records.names if not records.is_judged_by_its_calls(name)]
        calls += _judged(records, names, settings, executor, track)
        calls += [_unjudged(whole, gap) for gap in _gaps(records)]
        notes += records.notes
        containers += len(records.names) - len(names)
        if found := first_overflow(records):
            position, name, value, inherited = found
            overflow = Overflow(name, path, records.module_of(name), value, inherited)
            overflows.append(((whole.step or 0, position), overflow))
    first = min(overflows, key=lambda each: each[0])[1] if overflows else None
    return Triage(tuple(calls), first, settings, containers, tuple(notes))


def _judged(
    records: Records, names: list[str], settings: Settings, executor: Executor | None, track: Track | None
) -> Iterator[JudgedCall]:
    path, jobs, answers = records.dump.path, {}, {}
    for name in names:
        try:
            jobs[name] = _Job(name, _with_values(records, name), settings)
        except CubeSimError as error:
            answers[name] = Answer("unjudged", str(error))
    with closing(evaluated(list(jobs.values()), executor, _ADVICE)) as results:
        answers.update(track(results, "/".join(path.parts[-3:-1]), len(jobs)) if track else results)
    for name in names:
        found = answers[name]
        replay = (jobs[name].question, settings) if found.verdict == "bug" else None
        yield JudgedCall(name, path, records.module_of(name), found.verdict, found.reason, found.tensor, replay)


def _with_values(records: Records, name: str) -> Question:
    own = [x for x in leaves(dict(records[name].parts)) if x and math.prod(x.shape)]
    if not all(x.saved for x in own):
        raise invalid(NOT_SAVED)
    if any(x.sharded for x in own):
        raise invalid("its tensors are shards of DTensors")
    return records.question(name)


def _gaps(records: Records) -> Iterator[str]:
    """Why calls may be missing from dump.json, which msprobe writes later than their tensors."""
    if records.dump.truncated:
        yield "dump.json breaks off, so that its later calls are lost"
        return
    unlisted = set(records.dump.files())
    for name in records.names:
        with suppress(CubeSimError):
            unlisted.difference_update(x.file_name for x in leaves(dict(records[name].parts)) if x)
    if unlisted := {name for name in unlisted if name.endswith(".pt") and not name.startswith(".")}:
        yield f"the run ended before it listed every call: {counted(len(unlisted), 'file')}, such as {min(unlisted)}"
    elif not records.names:
        yield "dump.json lists no call"


def _unjudged(place: Place, reason: str) -> JudgedCall:
    return JudgedCall(place.name, place.dump, None, "unjudged", reason)
