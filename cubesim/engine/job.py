"""The records that describe a product to the nest."""

from dataclasses import dataclass
from typing import NamedTuple

from cubesim.engine.fetch import Source
from cubesim.engine.proof import Kernels
from cubesim.engine.store import Destination

# Fetched rows are filled with zeros to a whole number of the widest vectors or panels.
FETCH_MULTIPLE = 64


class Arrays(NamedTuple):
    """An address for each array, or 0."""

    a: int
    b: int
    c: int
    out: int
    a_scales: int
    b_scales: int


@dataclass(frozen=True)
class Grid:
    """Each matrix is cut into `down` by `across` tasks, and each task's K into blocks."""

    tasks: int
    rows: int
    columns: int
    k: int
    down: int
    across: int
    k_block: int
    slab_rows: int  # rows of A that are fetched at once
    panel_rows: int


@dataclass(frozen=True)
class Operand:
    codes: Source
    scales: Source  # or absent
    packer: int
    k_major: int  # B's codes are fetched as its transpose
    k_multiple: int  # the packer reads K in runs of this length
    # The distances in bytes between fetched rows of codes and of scales, and between A's packed rows or B's panels.
    code_stride: int
    scale_stride: int
    packed_stride: int
    packed_part: int = 0  # the bytes that `ROWS_AT_ONCE` of K take in a panel of B
    column_multiple: int = 1  # and the columns of B in runs of this


@dataclass(frozen=True)
class Output:
    start: Source  # what the accumulators start from; absent for zero
    destination: Destination
    range_check: int  # the `accumulator_check`
    direct_stride: int  # between the output's rows, if micro-kernels can write there themselves, or else 0


@dataclass(frozen=True)
class Scratch:
    """The parts of a thread's scratch memory, as byte offsets."""

    a_codes: int
    b_codes: int
    a_scales: int
    b_scales: int
    a_panel: int
    b_block: int
    initial: int  # a panel's accumulators before the first K block,
    updated: int  # after the current one,
    kept: int  # and all of the task's between K blocks
    storage: int


@dataclass(frozen=True)
class Job:
    grid: Grid
    a: Operand
    b: Operand
    output: Output
    kernels: Kernels
    scratch: Scratch
