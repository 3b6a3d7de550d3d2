"""K schedules: the order in which a kernel feeds K to its accumulators, output tile by output tile."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple, TypeAlias, TypeVar

from cubesim.errors import as_integer, invalid
from cubesim.formats.blocks import blocks, ceil_div

T = TypeVar("T")
# One accumulator, fed with these K ranges in this order.
Partial: TypeAlias = tuple[range, ...]

_ORDERS = ("row", "z", "n")
_BAND = 3  # tiles across one band of the Z and N orders
_FRACTAL = 16  # every instruction starts at a multiple of this in K


@dataclass(frozen=True)
class Subtotal:
    """Partials that are added to each other, in order, before their sum is added as one."""

    partials: tuple[Partial, ...]


class Region(NamedTuple):
    """A block of the output. Its first partial starts at the bias, and the partials are added in fp32 in order."""

    rows: slice
    columns: slice
    partials: tuple[Partial | Subtotal, ...]


@dataclass(frozen=True)
class Schedule:
    """What `schedule=` takes."""

    def regions(self, m: int, n: int, k: int, cores: int) -> Iterable[Region]:
        """Blocks that cover an [m, n] output once."""
        raise NotImplementedError

    def after(self, m: int, n: int) -> "Schedule":
        """The schedule of the next group, once a group with an [m, n] output has been handed to the cores."""
        return self


@dataclass(frozen=True)
class Plain(Schedule):
    """One accumulator, K ascending."""

    def regions(self, m: int, n: int, k: int, cores: int) -> Iterable[Region]:
        return (Region(slice(0, m), slice(0, n), ((range(k),),)),)


@dataclass(frozen=True)
class Slices(Schedule):
    """Every `length` values of K have an accumulator of their own, and the results are added in ascending order."""

    length: int = 512

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", as_integer(self.length, "length", 1))

    def regions(self, m: int, n: int, k: int, cores: int) -> Iterable[Region]:
        return (Region(slice(0, m), slice(0, n), self._slices(k)),)

    def _slices(self, k: int) -> tuple[Partial, ...]:
        return tuple((range(each.start, each.stop),) for each in blocks(k, self.length)) or ((range(0),),)


@dataclass(frozen=True)
class SlicesOverCores(Slices):
    """Each core adds up a consecutive run of the slices, and the cores' totals are added in ascending order."""

    length: int = 384

    def regions(self, m: int, n: int, k: int, cores: int) -> Iterable[Region]:
        slices = self._slices(k)
        totals = tuple(Subtotal(slices[first:stop]) for first, stop in _shares(len(slices), min(len(slices), cores)))
        return (Region(slice(0, m), slice(0, n), totals),)


@dataclass(frozen=True)
class Tiled(Schedule):
    """A schedule that cuts the output into tasks of one tile each, and K into pieces.

    `tile` is (M, N, K). `order` numbers the tasks: "row", or "z" or "n" for serpentine bands of three tile rows or
    columns. Task t runs on core (`first_task` + t) mod the chip's core count.
    """

    _: KW_ONLY
    tile: tuple[int, int, int] = (128, 256, 256)
    order: str = "z"
    first_task: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.tile, tuple | list) or len(self.tile) != 3:
            raise invalid(f"tile must be three integers (M, N, K), got {self.tile!r}")
        tile = tuple(as_integer(extent, f"tile {axis}", 1) for axis, extent in zip("MNK", self.tile, strict=True))
        if tile[2] % _FRACTAL:
            raise invalid(f"tile K must be a multiple of {_FRACTAL}, got {tile[2]}")
        if str(self.order).lower() not in _ORDERS:
            raise invalid(f"order must be one of {', '.join(_ORDERS)}, got {self.order!r}")
        object.__setattr__(self, "tile", tile)
        object.__setattr__(self, "order", self.order.lower())
        object.__setattr__(self, "first_task", as_integer(self.first_task, "first_task", 0))

    def tasks(self, m: int, n: int) -> int:
        """The number of tiles in an [m, n] output."""
        return ceil_div(m, self.tile[0]) * ceil_div(n, self.tile[1])

    def after(self, m: int, n: int) -> Schedule:
        return replace(self, first_task=self.first_task + self.tasks(m, n))

    def regions(self, m: int, n: int, k: int, cores: int) -> Iterable[Region]:
        height, width, k_block = self.tile
        if k <= k_block or not m * n:
            return Plain().regions(m, n, k, cores)
        down, across = ceil_div(m, height), ceil_div(n, width)
        grid = [
            [self._partials(self._task(i, j, down, across), down * across, k, cores) for j in range(across)]
            for i in range(down)
        ]
        return tile_regions(grid, height, width, m, n)

    def _partials(self, task: int, tasks: int, k: int, cores: int) -> tuple[Partial, ...]:
        raise NotImplementedError

    def _task(self, i: int, j: int, down: int, across: int) -> int:
        """The task that computes tile (i, j)."""
        if self.order == "row":
            return i * across + j
        if self.order == "n":
            i, j, down, across = j, i, across, down
        band, row = divmod(i, _BAND)
        column = across - 1 - j if band % 2 else j
        return band * _BAND * across + column * min(_BAND, down - band * _BAND) + row

    def _rotated(self, first: int, stop: int, turn: int, k: int) -> Partial:
        """The pieces from `first` up to `stop`, starting `turn` pieces in and wrapping round."""
        start = first + turn % (stop - first)
        low, middle, high = (min(piece * self.tile[2], k) for piece in (first, start, stop))
        return (range(middle, high), range(low, middle)) if middle > low else (range(low, high),)

    def _shuffled(self, task: int, k: int, cores: int) -> tuple[Partial, ...]:
        return (self._rotated(0, ceil_div(k, self.tile[2]), (self.first_task + task) % cores, k),)


@dataclass(frozen=True)
class Shuffled(Tiled):
    """One accumulator a tile. Core c starts at piece c of K and wraps round."""

    def _partials(self, task: int, tasks: int, k: int, cores: int) -> tuple[Partial, ...]:
        return self._shuffled(task, k, cores)


@dataclass(frozen=True)
class SplitK(Tiled):
    """K is cut into `factor` slices of whole pieces, each with its own accumulator.

    Without a `factor` it follows from the shape and the core count, as in CATLASS's split-K kernel. With `shuffled`,
    each slice starts at the piece that its core's number gives.
    """

    factor: int | None = None
    shuffled: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.factor is not None:
            object.__setattr__(self, "factor", as_integer(self.factor, "factor", 1))

    def _partials(self, task: int, tasks: int, k: int, cores: int) -> tuple[Partial, ...]:
        pieces = ceil_div(k, self.tile[2])
        count = min(self.factor or _split_factor(tasks, k, cores), pieces)
        turns = ((self.first_task + i * tasks + task) % cores if self.shuffled else 0 for i in range(count))
        return tuple(
            self._rotated(first, stop, turn, k)
            for (first, stop), turn in zip(_shares(pieces, count), turns, strict=True)
        )


@dataclass(frozen=True)
class StreamK(Tiled):
    """Full rounds of tasks are shuffled. The pieces of the tasks left over are shared evenly among all cores."""

    def _partials(self, task: int, tasks: int, k: int, cores: int) -> tuple[Partial, ...]:
        pieces, left_over = ceil_div(k, self.tile[2]), tasks % cores
        origin = (task - (tasks - left_over)) * pieces
        if origin < 0:
            return self._shuffled(task, k, cores)
        spans = (
            (max(first - origin, 0), min(stop - origin, pieces)) for first, stop in _shares(left_over * pieces, cores)
        )
        return tuple(self._rotated(first, stop, core, k) for core, (first, stop) in enumerate(spans) if first < stop)


def k_ranges(partials: Iterable[Partial | Subtotal]) -> Iterator[range]:
    for partial in partials:
        yield from k_ranges(partial.partials) if isinstance(partial, Subtotal) else partial


def tile_regions(
    grid: Sequence[Sequence[tuple[Partial | Subtotal, ...]]], height: int, width: int, m: int, n: int
) -> list[Region]:
    """From the partials of each tile of an [m, n] output. Neighbours that are alike become one region."""
    return [
        Region(rows, columns, partials)
        for rows, strip in _runs(grid, height, m)
        for columns, partials in _runs(strip, width, n)
    ]


def _shares(total: int, parts: int) -> Iterator[tuple[int, int]]:
    """The bounds of `parts` near-equal shares, the larger ones first."""
    return pairwise(i * (total // parts) + min(i, total % parts) for i in range(parts + 1))


def _split_factor(tasks: int, k: int, cores: int) -> int:
    cap = 2 if k <= 1024 else 4 if k <= 2048 else 8 if k <= 4096 else 16
    factor = max(1, min(cores // tasks, cap))
    while tasks < cores and factor < cap and ceil_div(tasks * factor, cores) >= factor:
        factor += 1
    return max(factor, 4 if k > 32768 else 2 if k > 8192 else 1)


def _runs(items: Sequence[T], step: int, extent: int) -> Iterator[tuple[slice, T]]:
    """Each run of equal items, with the slice of the axis that it covers at `step` elements an item."""
    start = 0
    for item, run in groupby(items):
        stop = min(start + step * len(list(run)), extent)
        yield slice(start, stop), item
        start = stop
