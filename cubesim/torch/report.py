"""A model's errors by module, as a table and a plot."""

import math
import os
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from cubesim.errors import as_integer, invalid
from cubesim.hardware.evidence import Claim
from cubesim.report.display import Heading, Printable, Section, Table, counted
from cubesim.report.plots import check_plot_path, new_figure, save_figure
from cubesim.torch.settings import Settings

_LOCAL, _ACCUMULATED, _OVERFLOW = "#3b7ea1", "#d1603d", "#b00020"
_NAMED_IN_PLOT = 12
_LONGEST_LABEL = 44


@dataclass(frozen=True)
class Row:
    """One kind of operation in one module. Errors are relative L2, of the worst call; None with the trace off."""

    module: str
    operation: str
    backward: bool
    calls: int = 1
    local: float | None = None  # against float64 on the operands that the operation had
    accumulated: float | None = None  # against the whole program in float64
    overflows: int | None = None  # results that became Inf or NaN here, or were clipped
    underflows: int | None = None  # results too small for the format, which became 0

    @property
    def label(self) -> str:
        return f"{self.operation} grad" if self.backward else self.operation

    def joined(self, other: "Row") -> "Row":
        merges: dict[str, Callable[..., Any]] = {"local": max, "accumulated": max, "overflows": sum, "underflows": sum}
        if self.local is None:
            merges = {}
        merged = {name: merge([getattr(self, name), getattr(other, name)]) for name, merge in merges.items()}
        return replace(self, calls=self.calls + other.calls, **merged)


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
    claims: tuple[Claim, ...]
    restarts: tuple[str, ...]
    sort: str
    top: int | None
    name_width: int | None = 30  # longer module names are broken at their dots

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

    def to_dict(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "chip": settings.chip.name,
            "cube_math_type": {"conv": int(settings.conv), "matmul": int(settings.matmul)},
            "mx": settings.mx and {"activations": settings.mx.activations.name, "weights": settings.mx.weights.name},
            "rows": [asdict(row) for row in self.rows],
            "not_simulated": [asdict(each) for each in self.not_simulated],
            "restarts": list(self.restarts),
            "assumptions": [claim.to_dict() for claim in self.claims],
        }

    def sections(self) -> Iterator[Section]:
        yield Heading(self._title())
        yield f"{str(self.settings)[0].upper()}{str(self.settings)[1:]}."
        yield from self._findings()
        shown = self.rows[: self.top]
        if shown and self._measured:
            cells = [(self._fitted(row.module), row.label, row.local, row.accumulated, row.overflows) for row in shown]
            yield Table(("module", "operation", "local", "accumulated", "overflows"), cells, "ll")
        elif shown:
            yield Table(
                ("module", "operation", "calls"),
                [(self._fitted(row.module), row.label, row.calls) for row in shown],
                "ll",
            )
        if more := len(self.in_order) - len(shown):
            yield f"{counted(more, 'more row')}; report(top=None) shows all."
        if self.restarts:
            yield f"float64 could not follow {', '.join(self.restarts)}: accumulated error starts from 0 there."
        if self.not_simulated:
            yield Heading("Not simulated", good=False)
            yield from (f"- {each}" for each in self.not_simulated)
        if self.claims:
            yield Heading("This rests on")
            yield from (f"- {each.subject}: {each.value} ({each.evidence})" for each in self.claims)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of both errors along the model, beside the worst rows. It is saved if there is a path."""
        check_plot_path(path)
        if not self._measured:
            raise invalid("there are no errors to plot: the trace was off, or nothing was simulated")
        figure = new_figure(11, 4.4)
        left, right = figure.subplots(1, 2, width_ratios=(2, 1))
        _draw_along_model(left, self.in_order)
        _draw_worst(right, sorted(self.in_order, key=_ORDERS["local"])[:_NAMED_IN_PLOT])
        figure.suptitle(textwrap.fill(f"{self.settings.chip}: {self.settings}", 110), parse_math=False)
        return save_figure(figure, path)

    def _repr_html_(self) -> str:
        return Printable._repr_html_(replace(self, name_width=None))

    def _fitted(self, name: str) -> str:
        lines = [""]
        for part in re.split(r"(?=\.)", name):
            if self.name_width and lines[-1] and len(lines[-1] + part) > self.name_width:
                lines.append("  ")
            lines[-1] += part
        return "\n".join(lines)

    @property
    def _measured(self) -> bool:
        return any(row.local is not None for row in self.in_order)

    def _title(self) -> str:
        simulated = sum(row.calls for row in self.in_order)
        skipped = sum(each.calls for each in self.not_simulated)
        return f"{self.settings.chip}: {counted(simulated, 'operation')} simulated, {skipped:,} not"

    def _findings(self) -> Iterator[str]:
        if self.in_order and not self._measured:
            yield "Errors were not measured, since trace=False."
        first = next((row for row in self.in_order if row.overflows or row.accumulated == math.inf), None)
        if first is not None and first.overflows:
            yield f"The first overflow is in {first.module} ({first.label})."
        elif first is not None:
            yield f"The accumulated error is already infinite on entry to {first.module} ({first.label})."


def _drawable(error: float | None) -> float:
    """A log scale has no place for 0 or Inf."""
    return error if error and error < math.inf else math.nan


def _draw_along_model(axes: Any, rows: tuple[Row, ...]) -> None:
    from matplotlib.ticker import MaxNLocator

    places = range(1, len(rows) + 1)
    axes.plot(places, [_drawable(row.accumulated) for row in rows], ".-", color=_ACCUMULATED, label="accumulated")
    axes.plot(places, [_drawable(row.local) for row in rows], ".", color=_LOCAL, label="local")
    if overflowed := [place for place, row in zip(places, rows, strict=True) if row.overflows]:
        axes.vlines(overflowed, 0, 1, _OVERFLOW, transform=axes.get_xaxis_transform(), lw=1, label="overflow")
    if turn := next((place for place, row in zip(places, rows, strict=True) if row.backward), 0):
        axes.axvline(turn - 0.5, color="grey", ls=":", label="backward begins")
    if any(_drawable(row.local) > 0 or _drawable(row.accumulated) > 0 for row in rows):
        axes.set_yscale("log")
    axes.set(xlabel="operations, in order of execution", ylabel="relative L2 error", xlim=(0, len(rows) + 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False, ncols=4, loc="lower left", bbox_to_anchor=(0, 1))
    axes.spines[["top", "right"]].set_visible(False)


def _draw_worst(axes: Any, rows: list[Row]) -> None:
    errors = [_drawable(row.local) for row in rows]
    longest = max((error for error in errors if error > 0), default=1)
    lengths = [longest if row.overflows else row.local for row in rows]
    bars = axes.barh(range(len(rows)), lengths, color=[_OVERFLOW if row.overflows else _LOCAL for row in rows])
    values = [counted(row.overflows, "overflow") if row.overflows else f"{row.local:.1e}" for row in rows]
    axes.bar_label(bars, values, padding=3, fontsize="small")
    labels = [f"{row.module} ({row.label})" for row in rows]
    labels = [label if len(label) <= _LONGEST_LABEL else f"…{label[1 - _LONGEST_LABEL :]}" for label in labels]
    axes.set_yticks(range(len(rows)), labels, fontsize="small", parse_math=False)
    axes.invert_yaxis()
    axes.set(xlabel="worst local errors", xlim=(0, 1.5 * longest), xticks=[])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
