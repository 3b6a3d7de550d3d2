"""What the operators that work on whole rows share: finding the rows, and running a program or a formula on them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cubesim.engine.rows import Extent, RowProgram, Slot
from cubesim.errors import as_integer, invalid
from cubesim.formats.arguments import as_axis
from cubesim.formats.arrays import allocate
from cubesim.formats.blocks import ceil_div, chunks, round_up
from cubesim.formats.catalog import FLOAT32, FLOAT64, Format
from cubesim.formats.convert import cast, widen
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim
from cubesim.hardware.stock.vector import Order, RowSum
from cubesim.jit.elementwise import copy
from cubesim.ops.plan import Plan
from cubesim.ops.precision import narrowing
from cubesim.ops.traits import Mistake, Route
from cubesim.ops.vector.call import (
    REFERENCE_ELEMENTS,
    Operand,
    float_format,
    operand_steps,
    vector_claims,
    working_format,
)

_GATHERED_ELEMENTS = 1 << 20  # of strided rows, copied at one time
_SHARED = (Extent.COLUMN, Extent.ALL)
_BLOCKS = (8, 16, 32, 64, 128, 256, 512, 1024)  # that kernels cut rows into


Axes: TypeAlias = int | tuple[int, ...] | None


def as_axes(axis: Any) -> Axes:
    """One axis, several, or None for all."""
    if type(axis) is int or axis is None:
        return axis
    return tuple([as_integer(each, "axis") for each in (axis if isinstance(axis, tuple | list) else [axis])])


class Rows(NamedTuple):
    """An array's shape, and the axes along which its rows run."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @classmethod
    def along(cls, shape: tuple[int, ...], axis: Axes) -> "Rows":
        given = range(len(shape)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
        axes = sorted(as_axis(each, len(shape)) for each in given)
        if len(set(axes)) < len(axes):
            raise invalid(f"axis names an axis twice: {axis}")
        return cls(shape, tuple(axes))

    @property
    def length(self) -> int:
        return math.prod([self.shape[axis] for axis in self.axes])

    @property
    def others(self) -> tuple[int, ...]:
        """The extents of the other axes."""
        return tuple([extent for axis, extent in enumerate(self.shape) if axis not in self.axes])

    @property
    def kept(self) -> tuple[int, ...]:
        """The shape of one value for each row, with the rows' axes kept as 1."""
        return tuple([1 if axis in self.axes else extent for axis, extent in enumerate(self.shape)])

    def last(self, x: np.ndarray) -> np.ndarray:
        """A view with the rows' axes last."""
        return np.moveaxis(x, self.axes, range(-len(self.axes), 0))


@dataclass(frozen=True)
class ChosenRows:
    """The input `table[choices]`, which is made only a chunk at a time."""

    table: np.ndarray
    choices: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.choices.shape, self.table.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.table.dtype


class RowKernel:
    """A program on rows of one shape. Its inputs and results have that shape, or `rows.kept`, or serve every row."""

    def __init__(self, rows: Rows, program: RowProgram) -> None:
        self.rows, self.program = rows, program
        self._count = math.prod(rows.others)
        self._rows_are_last = not rows.axes or rows.axes[0] == len(rows.others)
        self._results = [(rows.kept if x.extent is Extent.ROW else rows.shape, x.format) for x in program.outputs]

    def run(self, *inputs: np.ndarray) -> Any:
        """The result, or a tuple if there are several."""
        outputs = [allocate(*result) for result in self._results]
        if self._rows_are_last and all(type(x) is not ChosenRows and x.flags.c_contiguous for x in inputs):
            self.program.run(self._count, *inputs, *outputs)
        else:
            for count, parts, targets in self._chunks(inputs, outputs, _GATHERED_ELEMENTS):
                results = [x if x.flags.c_contiguous else np.empty(x.shape, x.dtype) for x in targets]
                self.program.run(count, *map(_contiguous, parts), *results)
                for result, target in zip(results, targets, strict=True):
                    if result is not target:
                        copy(result, target)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def reference(self, formula: Callable[..., Any], inputs: Mapping[str, np.ndarray]) -> Any:
        """The results in float64, by a NumPy formula that takes the inputs by name, as [rows, length]."""
        return self._evaluate(formula, inputs, [FLOAT64] * len(self._results))

    def rounded(self, formula: Callable[..., Any], inputs: Mapping[str, np.ndarray]) -> Any:
        """Likewise, and cast to the results' formats. It stands for a kernel that takes other steps."""
        return self._evaluate(formula, inputs, [format for _, format in self._results])

    def _evaluate(self, formula: Callable[..., Any], inputs: Mapping[str, np.ndarray], formats: list[Format]) -> Any:
        outputs = [allocate(shape, format) for (shape, _), format in zip(self._results, formats, strict=True)]
        for count, parts, targets in self._chunks(list(inputs.values()), outputs, REFERENCE_ELEMENTS):
            matrices = {
                name: widen(x).reshape(1 if slot.extent in _SHARED else count, -1)
                for name, x, slot in zip(inputs, parts, self.program.inputs, strict=True)
            }
            with np.errstate(all="ignore"):
                results = formula(**matrices)
            for target, result, format in zip(
                targets, results if len(targets) > 1 else [results], formats, strict=True
            ):
                target[...] = (result if format == FLOAT64 else cast(result, format)).reshape(target.shape)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _chunks(
        self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], limit: int
    ) -> Iterator[tuple[int, list[np.ndarray], list[np.ndarray]]]:
        """Some whole rows at a time: their number, and views of the inputs and outputs."""
        rows, slots = self.rows, self.program.inputs
        for chunk in chunks(rows.others, weight=rows.length, limit=limit):
            index: Any = (*chunk, ...)
            parts = [_part(rows, x, slot, index) for x, slot in zip(inputs, slots, strict=True)]
            yield math.prod([each.stop - each.start for each in chunk]), parts, [rows.last(x)[index] for x in outputs]


def _part(rows: Rows, x: Any, slot: Slot, index: Any) -> np.ndarray:
    if isinstance(x, ChosenRows):
        return x.table.take(x.choices[index], 0)
    return x if slot.extent in _SHARED else rows.last(x)[index]


@dataclass(frozen=True)
class ChipSum:
    """The way that the `RowSum`s in one field of a chip's record sum rows of one length."""

    order: Order
    piece: int | None
    claim: Claim

    @classmethod
    def of(cls, chip: Chip, field: str, length: int, format: Format) -> "ChipSum":
        found: RowSum = next(each for each in getattr(chip.vector, field) if length <= each.longest)
        piece = found.piece_limits and _piece_length(length, found.piece_limits[format.bits > 16])
        words = found.order + (f" in pieces of {piece}" if piece else "")
        return cls(found.order, piece, Claim("sum order", words, found.evidence, chip.vector.claim(field).note))

    def __call__(self, program: RowProgram, terms: Slot) -> Slot:
        return program.reduce(terms, self.order, self.piece)


def float32_plan(
    name: str,
    chip: Chip,
    operands: Mapping[str, Operand],
    output: Format | None,
    *,
    roundings: int,
    claims: tuple[Claim, ...],
    approximate: bool = False,
) -> Plan:
    """The plan of a float32 kernel whose result has the first operand's shape, and by default its type."""
    chip.require_cube()
    first, x = next(iter(operands.items()))
    format = float_format(output, working_format({first: x}))
    steps = {name: operand_steps(each, name) for name, each in operands.items()}
    claims = (*vector_claims(chip, approximate=approximate), *claims)
    return Plan(
        name, chip, x.shape, format, steps, narrowing(FLOAT32, format, chip), roundings=roundings, claims=claims
    )


def with_kernels(chip: Chip, **fields: Any) -> dict[str, Chip]:
    """The change of arguments that gives a chip other vector kernels."""
    return {"chip": replace(chip, vector=replace(chip.vector, **fields))}


def other_orders(field: str, plan: Plan) -> Iterator[Route]:
    """The routes that sum in another order than this field of the chip's record says."""
    own = next(claim for claim in plan.claims if claim.subject == "sum order")
    for order in (Order.LANES, Order.TREE, Order.CHAIN):
        if order != own.value:
            yield Route(f"sum order {order}", with_kernels(plan.chip, **{field: (RowSum(order, own.evidence),)}))


def other_axis(rows: Rows, reduces: bool = False) -> Iterator[Mistake]:
    """Rows taken along another axis. For an operator that `reduces` them, only one of the same length fits."""
    for axis, extent in enumerate(rows.shape):
        if rows.axes != (axis,) and extent > 1 and (extent == rows.length or not reduces):
            yield Mistake("wrong_attribute", f"The rows were taken along axis {axis}", {"axis": axis})


def padded_lengths(length: int) -> list[int]:
    """What a row's length is often rounded up to."""
    return sorted({round_up(length, multiple) for multiple in (*_BLOCKS, 1 << (length - 1).bit_length())} - {length})


def shortened_lengths(length: int) -> list[int]:
    """What is left of a row without its last block, or with only its first block or half."""
    kept = {length // 2, *(each for block in _BLOCKS for each in ((length - 1) // block * block, block))}
    return sorted((each for each in kept if 0 < each < length), reverse=True)


def _piece_length(length: int, limit: int) -> int | None:
    """Even pieces in multiples of 16, shortened until the last is empty or holds at least 16."""
    if length <= limit:
        return None
    piece = 16 * ceil_div(length, 16 * ceil_div(length, limit))
    while 0 < length % piece < 16 < piece:
        piece -= 16
    return piece


def _contiguous(x: np.ndarray) -> np.ndarray:
    return x if x.flags.c_contiguous else copy(x, np.empty(x.shape, x.dtype))
