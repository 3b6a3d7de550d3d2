"""The result of `triage`."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from cubesim.analysis.diagnose import Diagnosis
from cubesim.errors import CubeSimError
from cubesim.files.msprobe import read_stack
from cubesim.report.display import Heading, Printable, Section, Table, counted, percent
from cubesim.torch.settings import Settings
from cubesim.torch.triage.judging import ONLY_RESHAPED, VERDICTS, answer
from cubesim.torch.triage.records import Name, Question

NOT_SAVED = "the dump has no values of its tensors"

_INHERITED = "Its inputs had overflowed already, so the trouble began in something that the dump leaves out."
_SHOWN, _KINDS_SHOWN = 8, 4
_LIBRARY_FRAME = re.compile(r"File [^,]*[/\\](torch|torch_npu|msprobe)[/\\]")


@dataclass(frozen=True)
class Place:
    """A record of a dump."""

    name: str  # msprobe's, such as "Functional.linear.3.forward"
    dump: Path  # the dump.json that lists it
    module: str | None  # such as "model.layers.0.mlp.up_proj"

    @property
    def step(self) -> int | None:
        return _number("step", self.dump)

    @property
    def rank(self) -> int | None:
        return _number("rank", self.dump)

    @property
    def source(self) -> str | None:
        """The line of the model that made the call, read from stack.json."""
        with suppress(CubeSimError):
            frames = read_stack(self.dump, Name.parse(self.name).going("forward"))
            return next((" ".join(each.split()) for each in frames if not _LIBRARY_FRAME.match(each)), None)
        return None

    def facts(self) -> list[tuple[str, str]]:
        facts = {"module": self.module, "dump": str(self.dump), "source": self.source}
        return [(name, text) for name, text in facts.items() if text]

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "dump": str(self.dump), "step": self.step, "rank": self.rank, "module": self.module}


@dataclass(frozen=True)
class JudgedCall(Place):
    verdict: str  # as a `Diagnosis` has it
    reason: str
    tensor: str | None = None  # the file of the result that the verdict is about
    replay: tuple[Question, Settings] | None = field(default=None, repr=False, compare=False)

    @property
    def passed(self) -> bool:
        return self.verdict in ("exact", "rounding")

    @cached_property
    def diagnosis(self) -> Diagnosis | None:
        """Of a bug in floats. It holds the tensors, so it is made on first use, from the dump's files."""
        return answer(*self.replay).diagnosis if self.replay else None

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"verdict": self.verdict, "reason": self.reason, "tensor": self.tensor}


@dataclass(frozen=True)
class Overflow(Place):
    """A call whose output holds NaN, Inf or a saturated value that no mask explains."""

    value: str
    inherited: bool  # its inputs had overflowed already, in something that the dump leaves out

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"value": self.value, "inherited": self.inherited, "source": self.source}


@dataclass(frozen=True, repr=False)
class Triage(Printable):
    """The verdict on each call of a dump. Printing it gives the first bug and a summary."""

    calls: tuple[JudgedCall, ...]  # by step, by rank, and then as they ran
    first_overflow: Overflow | None
    settings: Settings
    containers: int  # records of modules that are judged by the calls inside them, and so are not in `calls`
    notes: tuple[str, ...]

    @cached_property
    def bugs(self) -> tuple[JudgedCall, ...]:
        return tuple(call for call in self.calls if call.verdict == "bug")

    @cached_property
    def unjudged(self) -> tuple[JudgedCall, ...]:
        return tuple(call for call in self.calls if call.verdict == "unjudged")

    @property
    def first_bug(self) -> JudgedCall | None:
        return self.bugs[0] if self.bugs else None

    @property
    def verdict(self) -> str:
        """The worst of the calls'."""
        return max((call.verdict for call in self.calls), key=VERDICTS.index, default="unjudged")

    @property
    def passed(self) -> bool:
        """Whether every call was judged, and is right."""
        return self.verdict in ("exact", "rounding")

    def sections(self) -> Iterator[Section]:
        judged = len(self.calls) - len(self.unjudged)
        if bug := self.first_bug:
            yield Heading(f"first bug: {bug.name}", False)
            yield Table(("", ""), [*bug.facts(), ("tensor", str(bug.tensor))], "ll")
            yield from bug.diagnosis.sections() if bug.diagnosis else [bug.reason]
        elif judged:
            gaps = ", but the dump was not judged in full" if self.unjudged else ""
            yield Heading(f"no bug in {counted(judged, 'judged call')}{gaps}", self.passed or None)
        elif not self.first_overflow:
            yield Heading("no call could be judged", False)
        if overflow := self.first_overflow:
            yield Heading(f"first {overflow.value}: {overflow.name}", False)
            yield _INHERITED if overflow.inherited else "It is in the call's output, and not in its inputs."
            yield Table(("", ""), overflow.facts(), "ll")
        if len(self.bugs) > 1:
            yield Heading(counted(len(self.bugs), "bug"))
            groups = _grouped(self.bugs, lambda call: Name.parse(call.name).subject)
            rows = [(len(each), each[0].name, each[0].reason) for each in groups.values()]
            yield Table(("calls", "the first of its kind", ""), rows[:_SHOWN], "rll")
        yield from self._summary(judged)

    def _summary(self, judged: int) -> Iterator[Section]:
        listed = [call for call in self.calls if call.name != call.dump.name]  # the others stand for lost calls
        share = f"{percent(judged, len(listed))} of {counted(len(listed), 'listed call')}"
        yield Heading(f"{share} judged, as on {self.settings.chip}")
        by_dump = _grouped(self.calls, lambda call: call.dump)
        dumps = list(by_dump)
        if len(dumps) > _SHOWN:
            dumps = list(_grouped(self.bugs, lambda call: call.dump))[:_SHOWN]
        rows = [("/".join(dump.parts[-3:-1]), *_counts(by_dump[dump]).values()) for dump in dumps]
        if len(by_dump) > 1:
            rows.append((f"all {len(by_dump):,}", *_counts(self.calls).values()))
        yield Table(("dump", *VERDICTS), rows)
        if self.unjudged:
            groups = sorted(_grouped(self.unjudged, lambda call: call.reason.partition(": ")[0]).values(), key=len)
            yield Heading("not judged")
            yield Table(
                ("calls", "why", "which"), [(len(each), each[0].reason, _kinds(each)) for each in groups[::-1]], "rll"
            )
        if notes := self._all_notes():
            yield Heading("notes")
            yield from (f"- {note}" for note in notes)

    def _all_notes(self) -> list[str]:
        notes = list(self.notes)
        if any(call.reason == NOT_SAVED for call in self.unjudged):
            notes.append(self._what_to_dump())
        if self.containers:
            notes.append(f"Not counted: {counted(self.containers, 'record')} of modules, judged by the calls inside.")
        if reshaped := sum(call.reason == ONLY_RESHAPED for call in self.calls):
            notes.append(
                f"In {counted(reshaped, 'backward call')} msprobe recorded only a reshape. A linear layer's "
                'gradients are judged from its module\'s records, which levels "mix" and "L0" have.'
            )
        return notes

    def _what_to_dump(self) -> str:
        options: dict[str, Any] = {"task": "tensor", "level": "mix"}
        if not (found := self.first_overflow):
            why = "The statistics show no NaN, Inf or overflow, and cannot show a wrong value. To judge the calls"
        else:
            why = "To tell an overflow from a bug"
            options |= {key: [each] for key, each in (("step", found.step), ("rank", found.rank)) if each is not None}
            if found.inherited:
                options["risk_level"] = "ALL"  # or msprobe leaves out casts
            elif (name := Name.parse(found.name)).direction:
                options["tensor"] = {"list": [name.subject if name.is_module else f"{name.subject}.{name.number}."]}
        return f"{why}, dump again with {json.dumps(options)}."

    def to_dict(self) -> dict[str, Any]:
        bug = self.first_bug
        return {
            "verdict": self.verdict,
            "chip": self.settings.chip.name,
            "first_bug": bug
            and bug.to_dict() | {"source": bug.source, "diagnosis": bug.diagnosis and bug.diagnosis.to_dict()},
            "first_overflow": self.first_overflow and self.first_overflow.to_dict(),
            "counts": _counts(self.calls),
            "notes": self._all_notes(),
            "calls": [call.to_dict() for call in self.calls],
        }


def _number(prefix: str, dump: Path) -> int | None:
    """From the folders' names: step3/rank0/dump.json."""
    found = (re.fullmatch(rf"{prefix}([0-9]+)", part) for part in dump.parts[-3:-1])
    return next((int(each[1]) for each in found if each), None)


def _grouped(calls: tuple[JudgedCall, ...], key: Callable[[JudgedCall], Any]) -> dict[Any, list[JudgedCall]]:
    groups = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    return groups


def _counts(calls: Iterable[JudgedCall]) -> dict[str, int]:
    return dict.fromkeys(VERDICTS, 0) | Counter(call.verdict for call in calls)


def _kinds(calls: list[JudgedCall]) -> str:
    kinds = [kind for kind, _ in Counter(Name.parse(call.name).kind for call in calls).most_common()]
    return ", ".join(kinds[:_KINDS_SHOWN]) + (", ..." if len(kinds) > _KINDS_SHOWN else "")
