"""The K schedule that CATLASS's dynamic matmul picks at run time, and schedules by name."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from cubesim.engine.schedules import Plain, Region, Schedule, Shuffled, Slices, SlicesOverCores, SplitK, StreamK, Tiled
from cubesim.errors import invalid
from cubesim.formats.blocks import ceil_div, round_up

ScheduleLike: TypeAlias = Schedule | str | None

_STEP = 16
_L1_BYTES = 524032
_L0C_ELEMENTS = 32768
_L2_BYTES = 192 * 2**20
_HUGE = 65536
_WIDE, _TALL = (128, 256), (256, 128)
_M, _N = 0, 1


@dataclass(frozen=True, kw_only=True)
class Dynamic(Schedule):
    """Split-K, stream-K or a shuffle, and its tile, chosen from the shape and the operands' storage order."""

    a_column_major: bool = False
    b_column_major: bool = False

    def regions(self, m: int, n: int, k: int, cores: int) -> Iterable[Region]:
        return (self.choose(m, n, k, cores) if m * n * k else Plain()).regions(m, n, k, cores)

    def choose(self, m: int, n: int, k: int, cores: int) -> Tiled:
        """The schedule for this shape."""
        order = "z" if m > n else "n"
        tall = self.a_column_major and m > 1 and (self.b_column_major or m > n or n == 1)
        fixed = (*(_TALL if tall else _WIDE), 256)
        tasks = Tiled(tile=fixed).tasks(m, n)
        if (tasks <= cores // 2 and k > 5120) or (tasks <= 2 and k > 1024):
            cap = cores if k >= 12288 else 16 if k > 4096 else 8 if k > 2048 else 4
            return SplitK(max(1, min(cores // tasks, cap)), shuffled=True, tile=fixed, order=order)
        if cores < tasks < 8 * cores and 0 < 5 * (tasks % cores) < 4 * cores and k > 3072:
            return StreamK(tile=fixed, order=order)
        traffic = m * k * ceil_div(n, 256) + k * n * ceil_div(m, 128)
        if m * n > 2048**2 and n > 256 and n % 256 and 2 * (traffic + m * n) >= _L2_BYTES and traffic < 16 * m * n:
            few = n > 1024 and ceil_div(m, 128) * ceil_div(n, 3072) < 8 * cores
            return Shuffled(tile=(128, 256 if few else 3072, 256), order=order)
        height, width = self._searched(m, n, k, cores)
        k_block = next((each for each in (1024, 512, 256, 128) if _fits(height, width, each)), 256)
        return Shuffled(tile=(height, width, k_block), order=order)

    def _searched(self, m: int, n: int, k: int, cores: int) -> tuple[int, int]:
        # The original takes both terms in 32 bits.
        inputs, outputs = (m * k + k * n) % 2**32, m * n % 2**32
        output_bound = 10 * inputs < outputs and n >= 256
        start = _TALL if m > n and (10 * inputs > outputs or n < 256) else _WIDE
        reset = _WIDE if m < n or output_bound else _TALL
        if self.a_column_major and self.b_column_major:
            width, height = _both_row_major(n, m, k, cores)
            return _WIDE if output_bound else (height, width)
        if self.a_column_major:
            return reset if max(m, n) >= _HUGE else _Search(m, n, cores, start).halved()
        if self.b_column_major:
            return reset if k >= _HUGE else _Search(m, n, cores, start).balanced()
        return _both_row_major(m, n, k, cores)


def _fits(height: int, width: int, k_block: int) -> bool:
    return 4 * k_block * (height + width) <= _L1_BYTES and height * width <= _L0C_ELEMENTS


class _Search:
    """An output tile, adjusted one side at a time so that the last round of tasks keeps more cores busy."""

    def __init__(self, m: int, n: int, cores: int, tile: tuple[int, int]) -> None:
        self.extents, self.cores, self.tile = (m, n), cores, tile

    def tasks(self, tile: tuple[int, int]) -> int:
        return ceil_div(self.extents[_M], tile[_M]) * ceil_div(self.extents[_N], tile[_N])

    def capacity(self) -> int:
        """The tasks that the present number of rounds has room for."""
        return round_up(self.tasks(self.tile), self.cores)

    def resized(self, axis: int, side: int) -> tuple[int, int]:
        return (side, self.tile[_N]) if axis == _M else (self.tile[_M], side)

    def clip(self) -> None:
        m, n = self.extents
        self.tile = min(self.tile[_M], round_up(m, _STEP)), min(self.tile[_N], round_up(n, _STEP))

    def shrink(self, axis: int, floor: int) -> None:
        capacity = self.capacity()
        while self.tile[axis] > floor and self.tasks(lower := self.resized(axis, self.tile[axis] - _STEP)) <= capacity:
            self.tile = lower
        self.clip()

    def grow(self, axis: int) -> None:
        capacity, side = self.capacity() - self.cores, self.tile[axis]
        while _fits(*(larger := self.resized(axis, side := side + _STEP)), 256):
            if self.tasks(larger) <= capacity:
                self.tile = larger

    def balanced(self) -> tuple[int, int]:
        longer = _M if self.tile == _TALL else _N
        self.shrink(longer, 64)
        self.shrink(1 - longer, 64)
        longer = _N if self.extents[_M] < self.extents[_N] else _M
        self.grow(longer)
        self.shrink(1 - longer, 64)
        self.shrink(longer, 64)
        return self.tile

    def halved(self) -> tuple[int, int]:
        self.clip()
        (height, width), tasks = self.tile, self.tasks(self.tile)
        half_height, half_width = (max(_STEP, side // 2 // _STEP * _STEP) for side in self.tile)
        if tasks <= self.cores // 4:
            return half_height, half_width
        if tasks <= self.cores // 2:
            return (half_height, width) if height > width else (height, half_width)
        return self.tile


def _both_row_major(m: int, n: int, k: int, cores: int) -> tuple[int, int]:
    if max(k, n) >= _HUGE:
        return _WIDE
    search = _Search(m, n, cores, (128, min(256, round_up(n, _STEP))))
    if n < 256:
        search.grow(_M)
    elif k <= 128 and search.tasks((64, 512)) <= search.capacity() - cores:
        return 64, 512
    search.shrink(_M, 32)
    return search.tile


_BY_NAME: dict[str, Schedule] = {
    "plain": Plain(),
    "shuffled": Shuffled(),
    "split_k": SplitK(),
    "slices": Slices(),
    "slices_over_cores": SlicesOverCores(),
    "stream_k": StreamK(),
    "dynamic": Dynamic(),
}


def get_schedule(schedule: Any) -> Schedule:
    """The schedule itself, the one with this name and its default fields, or `Plain()` for None."""
    if schedule is None:
        return _BY_NAME["plain"]
    if isinstance(schedule, Schedule) and type(schedule) not in (Schedule, Tiled):
        return schedule
    if isinstance(schedule, str) and (name := schedule.lower().replace("-", "_")) in _BY_NAME:
        return _BY_NAME[name]
    raise invalid(
        f"schedule must be a value such as cubesim.schedules.SplitK(4) or one of {', '.join(_BY_NAME)}, "
        f"got {schedule!r}"
    )
