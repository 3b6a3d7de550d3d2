"""Pictures of a result's error: where it is, and how large."""

import io
import math
import os
import textwrap
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cubesim.atomic import atomic_write
from cubesim.engine.scan import Terms, scores
from cubesim.errors import CubeSimError, invalid
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.blocks import ceil_div, chunks
from cubesim.formats.catalog import Format, get_format
from cubesim.jit.values import Value
from cubesim.report.display import percent
from cubesim.report.metrics import ranked, ulp

TILE = 16
_CHUNK_ELEMENTS = 1 << 18
_TITLE_WIDTH = 100
_MOST_CELLS = 512  # along one side of the heat map; beyond that a cell shows the worst of several elements
_MOST_GRID_LINES = 48
_MOST_MARKS = 50  # so few NaNs are circled, lest they be missed
_LOWEST_OCTAVE, _HIGHEST_OCTAVE = -4, 40  # of the ULP histogram; the end bins take whatever lies beyond
_INK, _BAR, _GOOD, _ALARM = "#333333", "#d1603d", "#3b7ea1", "#00b7eb"
_FILE_TYPES = ("png", "svg", "pdf", "jpg", "jpeg")


def new_figure(width: float, height: float) -> Any:
    """A matplotlib figure of this size in inches. It needs no display, and shows itself in a notebook."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise CubeSimError("plots need matplotlib: pip install matplotlib") from None
    figure = Figure((width, height), dpi=110, layout="constrained")
    figure._repr_png_ = partial(_png, figure)  # type: ignore[attr-defined]
    return figure


def check_plot_path(path: str | os.PathLike[str] | None) -> None:
    """Refuse early what would fail only after the work is done."""
    if path is None:
        return
    if Path(path).suffix[1:].lower() not in _FILE_TYPES:
        raise invalid(f"a plot's file name must end in .{', .'.join(_FILE_TYPES)}, got {os.fspath(path)!r}")
    if not Path(path).parent.is_dir():
        raise invalid(f"the plot's folder {os.fspath(Path(path).parent)!r} does not exist")
    new_figure(1, 1)


def save_figure(figure: Any, path: str | os.PathLike[str] | None) -> Any:
    """Write the figure if there is a path, and return it."""
    if path is not None:
        check_plot_path(path)
        with atomic_write(path) as stream:
            figure.savefig(stream, format=Path(path).suffix[1:].lower())
    return figure


def plot_errors(actual: Any, reference: Any, path: str | os.PathLike[str] | None = None, **options: Any) -> Any:
    """A figure of `draw_errors`, saved if there is a path."""
    figure = new_figure(10, 4.4)
    draw_errors(figure, actual, reference, **options)
    return save_figure(figure, path)


def draw_errors(
    figure: Any,
    actual: Any,
    reference: Any,
    *,
    title: str = "",
    format: Any = None,
    region: tuple[slice, ...] | None = None,
    image_rank: int = 0,
) -> None:
    """A heat map of the absolute error with the cube's tile grid, beside a histogram of the error in ULPs.

    The last axis runs across the map, or for an image its last `image_rank`. `region` is outlined.
    """
    actual, reference = as_array(actual, "actual"), as_array(reference, "reference")
    if actual.shape != reference.shape or not actual.size:
        raise invalid(f"a plot needs two arrays of one shape with elements, got {actual.shape} and {reference.shape}")
    format = format_of(actual, "actual") if format is None else get_format(format, "format")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    actual, reference = np.atleast_2d(actual), np.atleast_2d(reference)
    split = max(0, actual.ndim - (image_rank or 1))
    _draw_heat_map(left, actual, reference, split)
    if region is not None:
        _outline(left, actual.shape, region, split)
    _draw_histogram(right, actual, reference, format)
    figure.suptitle(textwrap.fill(title, _TITLE_WIDTH), parse_math=False)


def draw_bars(figure: Any, panels: dict[str, dict[str, float]], label: str, title: str) -> None:
    """One panel of named bars beside another, on one scale."""
    grid = figure.subplots(1, len(panels), sharex=True, squeeze=False)
    for axes, (name, values) in zip(grid[0], panels.items(), strict=True):
        bars = axes.barh(list(values), [value if value < math.inf else 0 for value in values.values()], color=_GOOD)
        axes.bar_label(bars, [f"{value:.1f}" if value < math.inf else "exact" for value in values.values()], padding=3)
        axes.invert_yaxis()
        axes.set(xlabel=label, xmargin=0.15)
        axes.set_title(name, fontsize="medium", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(textwrap.fill(title, _TITLE_WIDTH), parse_math=False)


def _draw_histogram(axes: Any, actual: np.ndarray, reference: np.ndarray, format: Format) -> None:
    octaves = np.zeros(_HIGHEST_OCTAVE - _LOWEST_OCTAVE + 1, np.int64)
    unmatched = 0
    for chunk in chunks(actual.shape, limit=_CHUNK_ELEMENTS):
        ulps = scores(_error_terms, (actual[chunk], reference[chunk]), format).reshape(-1)
        finite = ulps[ulps < math.inf]
        unmatched += ulps.size - finite.size
        # Bin n holds (2^(n-1), 2^n], so that a correctly rounded tie stays within half an ULP.
        exponents = ((finite.view(np.int64) - 1) >> 52) - 1022
        octaves += np.bincount(exponents.clip(_LOWEST_OCTAVE, _HIGHEST_OCTAVE) - _LOWEST_OCTAVE, minlength=octaves.size)
    exponents = np.arange(_LOWEST_OCTAVE, _HIGHEST_OCTAVE + 1)
    rounded = exponents < 0
    for chosen, colour, label in ((rounded, _GOOD, "within ½ ULP"), (~rounded, _BAR, "beyond")):
        label = f"{label}: {percent(int(octaves[chosen].sum()), actual.size)}"
        edges = 2.0 ** (exponents[chosen] - 1)
        axes.bar(edges, octaves[chosen], edges, align="edge", color=colour, ec="white", lw=0.5, label=label)
    last = max(2, exponents[octaves > 0].max(initial=0))
    axes.set_xscale("log", base=2)
    axes.set(xlim=(2.0 ** (_LOWEST_OCTAVE - 1), 2.0**last), ylim=(0.5, 30 * actual.size), yscale="log")
    axes.set(xlabel=f"error in {format} ULPs", ylabel="elements")
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if 1 <= x < 1000 else f"$2^{{{math.log2(x):.0f}}}$")
    axes.legend(frameon=False, loc="upper right", title=f"NaN or Inf: {unmatched:,}" if unmatched else None)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_heat_map(axes: Any, actual: np.ndarray, reference: np.ndarray, split: int) -> None:
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm
    from matplotlib.ticker import LogLocator

    extents = math.prod(actual.shape[:split]), math.prod(actual.shape[split:])
    steps = [_power_of_two(extent / _MOST_CELLS) for extent in extents]
    cells = _worst_per_cell(actual, reference, split, steps)
    errors = cells[(cells > 0) & (cells < math.inf)]
    # The scale starts at the typical error, so that rounding noise is pale and whatever exceeds it stands out.
    low, high = np.quantile(errors, (0.5, 1)) if errors.size else (1.0, 1.0)
    low, high = (low, max(high, 10 * low)) if 2 * errors.size > cells.size else (errors.min(initial=high) / 10, high)
    colours = colormaps["magma_r"].with_extremes(bad=_ALARM, under="white")
    shown = np.where(cells == 0, low / 2, np.maximum(cells, low))
    bottom, right = (count * step - 0.5 for count, step in zip(cells.shape, steps, strict=True))
    image = axes.imshow(
        shown, colours, LogNorm(low, high), aspect="auto", interpolation="nearest", extent=(-0.5, right, bottom, -0.5)
    )
    axes.set(xlim=(-0.5, extents[1] - 0.5), ylim=(extents[0] - 0.5, -0.5))
    rows, columns = np.nonzero(np.isinf(cells))
    if rows.size <= _MOST_MARKS:
        middles = ((at + 0.5) * step - 0.5 for at, step in ((columns, steps[1]), (rows, steps[0])))
        axes.scatter(*middles, s=70, facecolors="none", edgecolors=_ALARM, linewidths=1.5, clip_on=False)
    if errors.size:
        bar = axes.figure.colorbar(
            image, label="|error| (worst in each cell)" if max(steps) > 1 else "|error|", pad=0.02
        )
        bar.set_ticks(LogLocator(subs=(1, 2, 5) if high < 200 * low else (1,)))
        bar.ax.yaxis.set_major_formatter("{x:g}")
        bar.minorticks_off()
    pitches = [TILE * _power_of_two(extent / TILE / _MOST_GRID_LINES) for extent in extents]
    names = _axes_name(actual.shape, range(split)), _axes_name(actual.shape, range(split, actual.ndim))
    for axis, extent, pitch, name in zip((axes.yaxis, axes.xaxis), extents, pitches, names, strict=True):
        axis.set_ticks(range(0, extent, pitch * _power_of_two(extent / pitch / 8) if extent > 2 * TILE else 4))
        axis.set_ticks(np.arange(pitch, extent, pitch) - 0.5, minor=True)
        axis.remove_overlapping_locs = False
        axis.set_label_text(name)
    axes.tick_params(which="minor", length=0)
    axes.grid(which="minor", color=_INK, linewidth=0.4, alpha=0.45)
    grid = (
        f"{TILE}x{TILE} tiles"
        if max(pitches) == TILE
        else f"grid every {pitches[0] // TILE}x{pitches[1] // TILE} tiles"
    )
    keys = {grid: True, "white: exact": (cells == 0).any(), "blue: NaN or Inf": np.isinf(cells).any()}
    axes.set_title("; ".join(key for key, shown in keys.items() if shown), fontsize="small", loc="left")


def _worst_per_cell(actual: np.ndarray, reference: np.ndarray, split: int, steps: list[int]) -> np.ndarray:
    rows, columns = math.prod(actual.shape[:split]), math.prod(actual.shape[split:])
    cells = np.zeros((ceil_div(rows, steps[0]), ceil_div(columns, steps[1])))
    done = 0
    for chunk in chunks(actual.shape, limit=_CHUNK_ELEMENTS):
        # A chunk is some whole rows, or a part of one.
        errors = scores(_error_terms, (actual[chunk], reference[chunk]), None)
        errors = errors.reshape(-1, min(columns, errors.size))
        corner = divmod(done, columns)
        done += errors.size
        for axis in (1, 0):
            starts = np.arange(-(corner[axis] % steps[axis]), errors.shape[axis], steps[axis]).clip(0)
            errors = np.maximum.reduceat(errors, starts, axis)
        part = cells[corner[0] // steps[0] :, corner[1] // steps[1] :][: errors.shape[0], : errors.shape[1]]
        np.maximum(part, errors, out=part)
    return cells


def _outline(axes: Any, shape: tuple[int, ...], region: tuple[slice, ...], split: int) -> None:
    from matplotlib.patches import Rectangle

    spans = [
        range(extent)[part]
        for extent, part in zip(shape, (*[slice(None)] * (len(shape) - len(region)), *region), strict=True)
    ]
    if not all(spans):
        return
    columns = math.prod(shape[split:])
    (top, left), (bottom, right) = (
        divmod(int(np.ravel_multi_index([span[end] for span in spans], shape)), columns) for end in (0, -1)
    )
    corner = left - 0.5, top - 0.5
    axes.add_patch(Rectangle(corner, right - left + 1, bottom - top + 1, fill=False, ec="#00a000", lw=2, clip_on=False))


def _axes_name(shape: tuple[int, ...], axes: range) -> str:
    if len(shape) == 2:
        return "row" if axes[0] == 0 else "column"
    extents = "x".join(str(shape[axis]) for axis in axes)
    return f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes[0]} to {axes[-1]} ({extents}), flattened"


def _power_of_two(least: float) -> int:
    return 1 << max(0, math.ceil(math.log2(least)))


def _png(figure: Any) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png")
    return stream.getvalue()


def _error_terms(format: Format | None, a: Value, g: Value) -> Terms:
    """The error, in ULPs if there is a format."""
    error = abs(a - g) if format is None else abs(a - g) / ulp(g, format)
    return ranked(error, a, g)
