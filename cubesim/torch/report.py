"""A model's errors by module, as a table."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple

from cubesim.errors import as_integer, invalid
from cubesim.hardware.evidence import Claim
from cubesim.report.display import Heading, Printable, Section, Table, counted, number, percent
from cubesim.report.plots import check_plot_path, save_figure
from cubesim.torch.plots import draw
from cubesim.torch.settings import Settings

_NUMBERED = re.compile(r"(?<![^._])\d+(?![^.])")  # as in "layers.7.mlp" and "block_7"


class ComputedBy(StrEnum):
    CHIP = "chip"  # a cubesim operator
    EXACT = "exact"  # torch, where one IEEE add or multiply leaves no choice
    CAST = "cast"  # torch, likewise
    TORCH = "torch"  # torch, with bits that a device need not give


class Counts(NamedTuple):
    """Calls of float operators, apart from casts and those that only move values."""

    simulated: int
    exact: int
    in_torch: int

    def __str__(self) -> str:
        in_torch = f"{self.in_torch:,} left to torch ({percent(self.in_torch, sum(self))})"
        return f"{counted(self.simulated, 'operation')} simulated, {self.exact:,} exact on any CPU, {in_torch}"


@dataclass(frozen=True)
class Row:
    """One kind of operation in one module. Errors are relative L2, of the worst call; None with the trace off."""

    module: str
    operation: str
    backward: bool
    computed_by: ComputedBy
    calls: int = 1
    local: float | None = None  # against float64 on the operands that the operation had
    accumulated: float | None = None  # against the whole program in float64
    overflows: int | None = None  # results that became Inf or NaN here, or were clipped
    underflows: int | None = None  # results too small for the format, which became 0

    @property
    def label(self) -> str:
        return f"{self.operation} grad" if self.backward else self.operation

    @property
    def place(self) -> str:
        return f"{self.module} ({self.label})"


@dataclass(frozen=True)
class Skipped:
    """A matrix operation that torch computed instead of the chip."""

    module: str
    operation: str
    reason: str
    calls: int

    def __str__(self) -> str:
        return f"{self.operation} in {self.module}, {counted(self.calls, 'call')}: {self.reason}"


_ORDERS: dict[str, Callable[[Row], Any]] = {
    "local": lambda row: (-(row.overflows or 0), -(row.local or 0)),
    "accumulated": lambda row: -(row.accumulated or 0),
    "order": lambda row: 0,
}


@dataclass(frozen=True, repr=False)
class TraceReport(Printable):
    settings: Settings
    in_order: tuple[Row, ...]  # as they first ran
    not_simulated: tuple[Skipped, ...]
    counts: Counts
    first_overflow: Row | None
    claims: tuple[Claim, ...]
    restarts: tuple[str, ...]
    sort: str
    top: int | None
    group: bool
    name_width: int | None = 26  # longer module names are broken at their dots

    def __post_init__(self) -> None:
        if not isinstance(self.sort, str) or self.sort not in _ORDERS:
            raise invalid(f"sort must be one of {', '.join(_ORDERS)}, got {self.sort!r}")
        if self.top is not None:
            as_integer(self.top, "top", 0)

    @property
    def rows(self) -> list[Row]:
        """All of them, sorted."""
        return sorted(self.in_order, key=_ORDERS[self.sort])

    @property
    def overflows(self) -> int:
        return sum(row.overflows or 0 for row in self.in_order)

    @property
    def in_torch(self) -> Counter[str]:
        """The calls of each operation that torch computed with bits of its own, apart from `not_simulated`."""
        calls: Counter[str] = Counter()
        for row in self.in_order:
            if row.computed_by is ComputedBy.TORCH:
                calls[row.label] += row.calls
        return calls

    def to_dict(self) -> dict[str, Any]:
        return self.settings.to_dict() | {
            "counts": self.counts._asdict(),
            "first_overflow": self.first_overflow and asdict(self.first_overflow),
            "rows": [asdict(row) for row in self.rows],
            "not_simulated": [asdict(each) for each in self.not_simulated],
            "restarts": list(self.restarts),
            "assumptions": [claim.to_dict() for claim in self.claims],
        }

    def sections(self) -> Iterator[Section]:
        yield Heading(f"{self.settings.chip}: {self.counts}")
        yield from self._findings()
        groups = self._groups()
        if shown := groups[: self.top]:
            yield self._table(shown)
        if any(len(rows) > 1 for rows in shown):
            yield "xN: the first of N such rows in repeated layers; report(group=False) shows each."
        if more := len(groups) - len(shown):
            yield f"{counted(more, 'more row')}; report(top=None) shows all."
        if self.restarts:
            yield f"float64 could not follow {', '.join(self.restarts)}: accumulated error starts from 0 there."
        if self.counts.in_torch:
            yield Heading("Not simulated", good=False if self.not_simulated else None)
            yield from (f"- {each}" for each in self.not_simulated)
        if in_torch := self.in_torch:
            yield f"- in torch's own arithmetic: {', '.join(f'{name} {n:,}' for name, n in in_torch.most_common())}"
        yield Heading("This rests on")
        yield f"- {self.settings}"
        yield from (f"- {each.subject}: {each.value} ({each.evidence})" for each in self.claims)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of both errors along the model, beside the worst rows. It is saved if there is a path."""
        check_plot_path(path)
        if not (rows := self._measured):
            raise invalid("there are no errors to plot: the trace was off, or nothing was simulated")
        title = f"{self.settings.chip}: {self.settings}"
        return save_figure(draw(title, rows, sorted(rows, key=_ORDERS["local"])), path)

    def _repr_html_(self) -> str:
        return Printable._repr_html_(replace(self, name_width=None))

    @property
    def _measured(self) -> list[Row]:
        return [row for row in self.in_order if row.local is not None]

    def _findings(self) -> Iterator[str]:
        rows = self._measured
        if self.first_overflow:
            yield f"The first overflow is in {self.first_overflow.place}."
        elif infinite := next((row for row in rows if row.accumulated == math.inf), None):
            yield f"The accumulated error is first infinite in {infinite.place}."
        elif rows:
            worst = min(rows, key=_ORDERS["local"])
            underflows = f", with {counted(worst.underflows, 'underflow')}" if worst.underflows else ""
            yield f"Nothing overflows. The largest local error is {number(worst.local)}, in {worst.place}{underflows}."
        elif self.in_order:
            yield "Errors and overflows were not measured, since trace=False."

    def _groups(self) -> list[list[Row]]:
        groups: dict[tuple[str, str], list[Row]] = {}
        for row in self.rows:
            module = _NUMBERED.sub("*", row.module) if self.group else row.module
            groups.setdefault((module, row.label), []).append(row)
        return list(groups.values())

    def _table(self, groups: list[list[Row]]) -> Table:
        columns = ("local", "accumulated", "overflows") if self._measured else ("calls",)
        cells = []
        for first, *others in groups:
            label = f"{first.label} x{len(others) + 1}" if others else first.label
            cells.append((self._fitted(first.module), label, *(getattr(first, name) for name in columns)))
        return Table(("module", "operation", *columns), cells, "ll")

    def _fitted(self, name: str) -> str:
        lines = [""]
        for part in re.split(r"(?=\.)", name):
            if self.name_width and lines[-1] and len(lines[-1] + part) > self.name_width:
                lines.append("  ")
            lines[-1] += part
        return "\n".join(lines)
