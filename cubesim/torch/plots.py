"""The figure of a model's errors."""

import math
import textwrap
from typing import TYPE_CHECKING, Any

from cubesim.report.display import counted
from cubesim.report.plots import new_figure

if TYPE_CHECKING:
    from cubesim.torch.report import Row

_LOCAL, _ACCUMULATED, _OVERFLOW = "#3b7ea1", "#d1603d", "#b00020"
_NAMED = 12
_LONGEST_LABEL = 44


def draw(title: str, in_order: list["Row"], worst_first: list["Row"]) -> Any:
    figure = new_figure(11, 4.4)
    left, right = figure.subplots(1, 2, width_ratios=(2, 1))
    _draw_along_model(left, in_order)
    _draw_worst(right, worst_first[:_NAMED])
    figure.suptitle(textwrap.fill(title, 110), parse_math=False)
    return figure


def _drawable(error: float | None) -> float:
    """A log scale has no place for 0 or Inf."""
    return error if error and error < math.inf else math.nan


def _draw_along_model(axes: Any, rows: list["Row"]) -> None:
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


def _draw_worst(axes: Any, rows: list["Row"]) -> None:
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
