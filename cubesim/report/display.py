"""Reports that read the same in a terminal, a log and a notebook."""

import html
import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

WIDTH = 80
_COLOURS = {True: "green", False: "red"}
_STATUS = {True: "pass", False: "FAIL"}
_CELL_COLOURS = {word: _COLOURS[passed] for passed, word in _STATUS.items()}


@dataclass(frozen=True)
class Heading:
    """A bold line, green or red if `good` is set. What follows it starts on the next line."""

    text: str
    good: bool | None = None


@dataclass(frozen=True)
class Table:
    """Cells are text or numbers, and a row of one cell is a subheading.

    `align` has "l" or "r" for each column: by default, all but the first are "r".
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    align: str = "l"

    def side(self, column: int) -> Any:
        return "left" if self.align[column : column + 1] == "l" else "right"

    def cells(self) -> list[list[str]]:
        return [[cell if isinstance(cell, str) else number(cell) for cell in row] for row in self.rows]


Section: TypeAlias = Heading | Table | str


def number(value: float | None) -> str:
    """Counts in full; anything else to three digits."""
    if value is None:
        return "-"
    if isinstance(value, int):
        return f"{value:,}"
    if value == 0:
        return "0"
    if 999.5 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:.3g}" if 0.01 <= abs(value) < 1e6 else f"{value:.2e}"


def percent(part: float, whole: float = 1) -> str:
    """A share that reads 0% or 100% only if it is."""
    share = part / whole if whole else 0
    return f"{share:.0%}" if share in (0, 1) else "<0.1%" if share < 0.001 else f"{min(share, 0.999):.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def status(passed: bool) -> str:
    return _STATUS[passed]


class Printable(ABC):
    """A report. Its text is never read as markup."""

    @abstractmethod
    def sections(self) -> Iterable[Section]:
        """Headings, tables and paragraphs. A paragraph that starts with "- " is an item of a list."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The same facts as plain Python values."""

    def __str__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=WIDTH, height=25, color_system=None, force_jupyter=False).print(self)
        return text.getvalue().removesuffix("\n")

    def __repr__(self) -> str:
        return str(self)

    def __rich_console__(self, console: Any, options: Any) -> Iterator[Any]:
        from rich.text import Text

        previous: Section | None = None
        for section in self.sections():
            after_heading = isinstance(previous, Heading) and not isinstance(section, Heading)
            if previous is not None and not after_heading and not (_is_text(previous) and _is_text(section)):
                yield ""
            for segments in console.render_lines(_for_terminal(section), options, pad=False):
                line = Text.assemble(*((segment.text, segment.style) for segment in segments))
                line.rstrip()
                yield line
            previous = section

    def _repr_html_(self) -> str:
        return f"<div>{''.join(map(_for_notebook, self.sections()))}</div>"


def _is_text(section: Section) -> bool:
    return isinstance(section, str)


def _visible(text: str) -> str:
    """Control characters in a user's names must not reach the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)


def _for_terminal(section: Section) -> Any:
    from rich.table import Table as Grid
    from rich.text import Text

    if isinstance(section, Heading):
        return Text(_visible(section.text), "bold" if section.good is None else f"bold {_COLOURS[section.good]}")
    if isinstance(section, str):
        if not section.startswith("- "):
            return Text(_visible(section))
        item = Grid.grid()
        item.add_column(width=2)
        item.add_column(overflow="fold")
        item.add_row("-", Text(_visible(section[2:])))
        return item
    grid = Grid(box=None, pad_edge=False, header_style="dim", show_header=any(section.columns))
    for index, name in enumerate(section.columns):
        grid.add_column(Text(_visible(name)), justify=section.side(index), overflow="fold")
    for row in section.cells():
        grid.add_row(
            *(Text(_visible(cell), _CELL_COLOURS.get(cell, "")) for cell in row), style="bold" if len(row) == 1 else ""
        )
    return grid


def _for_notebook(section: Section) -> str:
    if isinstance(section, Heading):
        colour = "inherit" if section.good is None else _COLOURS[section.good]
        return f'<p style="font-weight:bold;color:{colour}">{html.escape(section.text)}</p>'
    if isinstance(section, str):
        return f'<p style="margin:0.2em 0;white-space:pre-wrap">{html.escape(section)}</p>'

    def row(tag: str, cells: Sequence[str]) -> str:
        styled = (
            f'<{tag} style="text-align:{section.side(index)};color:{_CELL_COLOURS.get(cell, "inherit")}">'
            f"{html.escape(cell)}</{tag}>"
            for index, cell in enumerate(cells)
        )
        return f"<tr>{''.join(styled)}</tr>"

    head = f"<thead>{row('th', section.columns)}</thead>" if any(section.columns) else ""
    body = "".join(row("td" if len(cells) > 1 else "th", cells) for cells in section.cells())
    return f"<table>{head}<tbody>{body}</tbody></table>"
