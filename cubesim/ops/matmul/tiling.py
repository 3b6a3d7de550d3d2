"""How the stock matmul splits K on each chip, read from the tiling code of the vendor's MatMulV3."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from cubesim.engine.schedules import Partial, Region, Schedule, SlicesOverCores, Subtotal, tile_regions
from cubesim.formats.blocks import blocks, ceil_div, round_up
from cubesim.hardware.accumulation import Exact, Window
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.ops.plan import Plan
from cubesim.ops.precision import Cube

_SUBJECT, _ONE_PASS = "K schedule", "one ascending pass"
_ITEM_SIZES = {"fp16": 2, "bf16": 2, "fp32": 4, "hf32": 4}

_TILE = 256
_BAND = 4  # tile rows that the 950 numbers together
_FP32_SLICE = 1024
_WHOLE_OPERAND_BYTES = 384 * 1024  # three quarters of L1
_LONG_K = 27392
_PIECE_BYTES = 768

_ESTIMATE = "so the result is an estimate of its bits"
_ON_VECTOR_UNIT = f"The device runs this on the vector unit, in an unknown order, {_ESTIMATE}."
_UNKNOWN_LENGTHS = f"MatMulV3 probably splits K at this shape, into lengths that cubesim does not model, {_ESTIMATE}."
_SELECTOR = "A closed library chooses the kernel: MatMulV2, which is not public, or MatMulV3, which splits K here"
_AS_WRITTEN = "It does not if b is stored transposed; linear models that."


class Request(NamedTuple):
    """What the tiling rules look at."""

    batch: int
    m: int
    n: int
    k: int
    fp32_add: bool  # cube_math_type 4
    b_transposed: bool  # as in a linear layer
    biased: bool
    equal_batches: bool = True  # neither operand is broadcast


class Tiling(NamedTuple):
    """The order of K, if it is not one ascending pass, and what that rests on."""

    schedule: Schedule | None = None
    claims: tuple[Claim, ...] = ()
    notes: tuple[str, ...] = ()


def stock_tiling(cube: Cube, request: Request) -> Tiling:
    # An exact sum or a GPU's adder stands for another machine, which has none of this tiling.
    if cube.unit.kind not in _ITEM_SIZES or isinstance(cube.unit.accumulation, Exact | Window) or 0 in request[:4]:
        return Tiling()
    return _stream_k(cube, request) if cube.chip.matmul.tiling == "stream_k" else _closed_selector(cube, request)


def splits_k(plan: Plan) -> bool:
    return any(claim.subject == _SUBJECT and claim.value != _ONE_PASS for claim in plan.claims)


def _claims(order: str, evidence: Evidence, note: str = "") -> tuple[Claim, ...]:
    return (Claim(_SUBJECT, order, evidence, note),)


# The 950


def _stream_k(cube: Cube, request: Request) -> Tiling:
    cores, size, plain_fp32 = cube.chip.cores, _ITEM_SIZES[cube.unit.kind], cube.unit.kind == "fp32"
    batch, m, n, k = request[:4]
    if plain_fp32 and request.fp32_add and (1 in (m, n) or (request.b_transposed and not request.biased)):
        return Tiling(notes=(_ON_VECTOR_UNIT,))

    def split(schedule: Schedule, order: str) -> Tiling:
        return Tiling(schedule, (*_claims(order, Evidence.SOURCE), cube.chip.claim("cores")))

    side = 32 if plain_fp32 else _TILE
    few_tiles = batch * ceil_div(m, side) * ceil_div(n, side) <= cores // 2
    if few_tiles and request.equal_batches and round_up(k, 256) >= max(8192, 256 * cores) // size:
        share = cores // batch
        down, across = (_evened(ceil_div(extent, _TILE), share) for extent in (m, n))
        length = ceil_div(k, share // (down * across))
        return split(_EveryTile(length, plain_fp32), f"slices of {length}, each on its own core")

    tiles = (m // _TILE) * (n // _TILE)
    left_over = tiles % cores
    whole_tiles = batch == 1 and m % _TILE == n % _TILE == 0
    if whole_tiles and k >= max(8192, 128 * cores) // size and tiles >= cores and 0 < left_over <= cores // 2:
        length = ceil_div(k, cores // left_over)
        return split(_LastRound(length, plain_fp32), f"slices of {length} in the last {left_over} tiles")

    if plain_fp32 and k >= 2 * _FP32_SLICE and not _held_whole(m, n, k, cores) and not _held_whole(n, m, k, cores):
        return split(_EveryTile(k, plain_fp32), f"slices of {_FP32_SLICE}, the last with the remainder")
    return Tiling(claims=_claims(_ONE_PASS, Evidence.SOURCE))


def _evened(tiles: int, cores: int) -> int:
    return cores // 2 if cores // 3 < tiles < cores // 2 else tiles


def _held_whole(own: int, other: int, k: int, cores: int) -> bool:
    """Whether a float32 operand of `own` lines stays in L1 while the cores go through the other's tiles."""
    return ceil_div(other, _TILE) > cores and 4 * round_up(own, 16) * round_up(k, 16) <= _WHOLE_OPERAND_BYTES


@dataclass(frozen=True)
class _EveryTile(Schedule):
    """Slices of `length`. A long slice of plain float32 is itself summed in parts."""

    length: int
    plain_fp32: bool

    def regions(self, m: int, n: int, k: int, cores: int) -> Iterable[Region]:
        return (Region(slice(0, m), slice(0, n), self.slices(k)),)

    def slices(self, k: int) -> tuple[Partial | Subtotal, ...]:
        return tuple(self._slice(each.start, each.stop) for each in blocks(k, self.length))

    def _slice(self, start: int, stop: int) -> Partial | Subtotal:
        if not self.plain_fp32 or stop - start < 2 * _FP32_SLICE:
            return (range(start, stop),)
        starts = range(start, stop - _FP32_SLICE + 1, _FP32_SLICE)
        return Subtotal(tuple((range(*bounds),) for bounds in zip(starts, [*starts[1:], stop], strict=True)))


@dataclass(frozen=True)
class _LastRound(_EveryTile):
    """Only the tiles that do not fill a round of the cores are sliced."""

    def regions(self, m: int, n: int, k: int, cores: int) -> Iterable[Region]:
        down, across = m // _TILE, n // _TILE
        first_sliced = down * across // cores * cores
        sliced, whole = self.slices(k), ((range(k),),)
        grid = [
            [sliced if _tile_number(i, j, down, across) >= first_sliced else whole for j in range(across)]
            for i in range(down)
        ]
        return tile_regions(grid, _TILE, _TILE, m, n)


def _tile_number(i: int, j: int, down: int, across: int) -> int:
    """Down each column of a band, then across. Odd bands run right to left, and the last takes the rows left over."""
    last_band = max(down // _BAND - 1, 0)
    band = min(i // _BAND, last_band)
    top = band * _BAND
    height = down - top if band == last_band else _BAND
    column = across - 1 - j if band % 2 else j
    return top * across + column * height + i - top


# The 910B


def _closed_selector(cube: Cube, request: Request) -> Tiling:
    """MatMulV3's rules, which decide only where public code forces that kernel."""
    cores, size = cube.chip.cores, _ITEM_SIZES[cube.unit.kind]
    batch, m, n, k = request[:4]
    unknown = _claims(_ONE_PASS, Evidence.ASSUMED, cube.chip.matmul.claim("tiling").note)
    if batch > 1:
        return Tiling(claims=unknown)

    may_hold_a = size == 2 and m <= 256 and k % 128 == n % 128 == 0 and n >= 6144
    in_strips = may_hold_a and ((9216 <= k <= 20480 and n < 65536) or (6144 <= k < 65536 and n < 16384))
    few_tiles = ceil_div(m, 128) * ceil_div(n, 128) < cores / 2
    listed_linear = request.b_transposed and cores == 24 and k % 16384 == 0 and 1280 <= min(m, n) <= max(m, n) <= 8192
    on_one_core = listed_linear or (k >= _LONG_K and not few_tiles)
    asked_for = size == 4 and request.fp32_add and k >= 2048
    unless_transposed = few_tiles and k >= 384 * cores and not request.b_transposed
    always = asked_for or k >= _LONG_K or (cube.unit.kind == "fp32" and max(m, n) <= 64 and k >= 6144)

    writes_float32 = size == 2 and not cube.recipe.output_steps
    forced = asked_for or writes_float32 or (in_strips and 9216 <= k <= 20480 and 9216 < n <= 32768)
    table = "unless the shape is in the vendor's table of tuned tilings"
    if in_strips or on_one_core:
        return Tiling(None, unknown, (_UNKNOWN_LENGTHS if forced else f"{_SELECTOR}. The result is for one pass.",))
    if not always and not unless_transposed:
        return Tiling(claims=_claims(_ONE_PASS, Evidence.SOURCE, table) if forced else unknown)
    schedule = SlicesOverCores(_PIECE_BYTES // size)
    if not forced:
        return Tiling(None, unknown, (f"{_SELECTOR}. The result is for one pass; for MatMulV3's, pass {schedule}.",))
    claims = _claims(f"slices of {schedule.length}, shared among the cores", Evidence.SOURCE, table)
    notes = () if always else (f"MatMulV3 splits K across cores at this shape. {_AS_WRITTEN}",)
    return Tiling(schedule, (*claims, cube.chip.claim("cores")), notes)
