"""A wrong output as matrices, and the small patches of them that causes are solved on."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from cubesim.analysis.diagnose.subcalls import Subcalls
from cubesim.analysis.diagnose.subject import values_at
from cubesim.formats.arrays import format_of
from cubesim.formats.blocks import blocks
from cubesim.formats.catalog import FLOAT64, Format
from cubesim.formats.convert import convert
from cubesim.formats.rounding import Conversion
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import F64, Value
from cubesim.ops.invocation import Invocation
from cubesim.ops.products import Head, Label, Product, dots
from cubesim.ops.traits import Roles
from cubesim.report.metrics import ulp

AtPoints: TypeAlias = Callable[[np.ndarray], np.ndarray]  # from flat indices to float64

FRACTAL = 16
TILE_SIZES = (16, 32, 64, 128, 256, 512, 1024)
_OPERAND_ELEMENTS = 1 << 20  # of one patch, on each side
_FEWEST_LINES, _FARTHEST_LINES = 4, 1 << 16


@dataclass(frozen=True, eq=False)
class Matrix:
    """A 2-D part of the output, by flat index, and how it is computed if the operator says."""

    start: int
    strides: tuple[int, int]
    shape: tuple[int, int]
    form: Product | Head | None = None
    number: int = -1  # its place among the call's products

    @classmethod
    def of(cls, form: Product | Head, number: int, flags: np.ndarray) -> "Matrix":
        """`flags` is any C-ordered array of bytes with the output's shape."""
        view = form.place(flags)
        return cls(view.ctypes.data - flags.ctypes.data, view.strides, view.shape, form, number)  # type: ignore[arg-type]

    @property
    def label(self) -> Label:
        return self.form.label if self.form else Label()

    @cached_property
    def k(self) -> int:
        if isinstance(self.form, Head):
            return len(self.form.keys_and_values()[0])
        return self.form.k if self.form else 1

    @property
    def most_lines(self) -> int:
        """How many rows, or columns, of the operands to hold at once."""
        return max(_FEWEST_LINES, _OPERAND_ELEMENTS // max(self.k, 1))

    def view(self, flags: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, flags.dtype, flags, self.start, self.strides)

    def locate(self, point: int) -> tuple[int, int] | None:
        """The row and column of a flat index, if it lies in this matrix."""
        rest, place = point - self.start, [0, 0]
        for axis in sorted((0, 1), key=lambda axis: -self.strides[axis]):
            if self.shape[axis] > 1:
                place[axis], rest = divmod(rest, self.strides[axis])
        inside = not rest and 0 <= place[0] < self.shape[0] and 0 <= place[1] < self.shape[1]
        return (place[0], place[1]) if inside else None


@dataclass(frozen=True, eq=False)
class Mismatch:
    """`wrong` marks what is still to be explained, and shrinks as faults are found."""

    subcalls: Subcalls
    device: np.ndarray
    expected: np.ndarray
    unrounded: AtPoints
    noise: AtPoints
    wrong: np.ndarray
    products: tuple[Matrix, ...] = ()
    held: dict[Any, Any] = field(default_factory=dict)  # the whole arrays of one guess at a time
    inexactness: float = 0  # of the products, which leave out roundings such as that of dequantised weights

    @property
    def invocation(self) -> Invocation:
        return self.subcalls.invocation

    @cached_property
    def format(self) -> Format:
        return format_of(self.expected, "the output")

    @cached_property
    def steps(self) -> tuple[Conversion, ...]:
        """The roundings of an unrounded value to a float output."""
        if self.format.is_integer:
            return ()
        steps = self.invocation.plan.output_steps
        steps = tuple(step for step in steps if not step.format.is_integer)
        return steps if steps and steps[-1].format == self.format else (*steps, Conversion(self.format))

    @cached_property
    def plain(self) -> Matrix:
        """The whole output, with its last axis as columns."""
        columns = self.expected.shape[-1]
        return Matrix(0, (columns, 1), (self.expected.size // columns, columns))

    @property
    def roles(self) -> Roles:
        return self.invocation.call.roles

    def given(self, names: tuple[str, ...]) -> dict[str, np.ndarray]:
        """Those of these arguments that are arrays."""
        arguments = self.invocation.arguments
        return {name: x for name in names if isinstance(x := arguments.get(name), np.ndarray)}

    def operand_name(self, side: int) -> str:
        factors = self.roles.factors
        return factors[side] if len(factors) == 2 else ("the left operand", "the right operand")[side]

    def rounded(self, values: np.ndarray, steps: tuple[Conversion, ...] | None = None) -> np.ndarray:
        if self.format.is_integer:
            return np.clip(np.rint(values), self.format.min_value, self.format.max_value)
        return convert(values, *(self.steps if steps is None else steps), to=FLOAT64)

    def spacing(self, values: np.ndarray) -> np.ndarray:
        """Between neighbouring outputs near these float64 values; 0 at NaN and Inf."""
        format = min([step.format for step in self.steps] or [self.format], key=lambda each: each.fraction_bits)
        return finite(elementwise(_spacing, (format,), [values], np.empty(values.shape)))

    def mark(self, packed: np.ndarray) -> None:
        """Set `wrong` from `np.packbits` of a mask."""
        flags = self.wrong.reshape(-1)
        for chunk in blocks(flags.size, _OPERAND_ELEMENTS):
            flags[chunk] = np.unpackbits(packed[chunk.start // 8 :], count=chunk.stop - chunk.start)

    def holding(self, point: int) -> tuple[Matrix, int, int]:
        """The matrix that a flat index lies in, with its row and column there."""
        places = ((matrix, matrix.locate(point)) for matrix in (*self.products, self.plain))
        return next((matrix, *place) for matrix, place in places if place)

    def neighbours(self, matrix: Matrix, most: int) -> Iterator[Matrix]:
        """The other products with the same K and columns: the first, and then the nearest."""
        nearest = sorted(self.products, key=lambda other: (other.number > 0) * abs(other.number - matrix.number))
        others = (other for other in nearest[: most + 1] if other is not matrix)
        return (other for other in others if other.shape[1] == matrix.shape[1] and other.k == matrix.k)


@dataclass(frozen=True, eq=False)
class Patch:
    """Some rows by some columns of a matrix. Its arrays are float64 [rows, columns]."""

    mismatch: Mismatch
    matrix: Matrix
    rows: np.ndarray
    columns: np.ndarray
    # What a fault that was already found in these elements makes of them.
    earlier: "Predict | None" = None

    @classmethod
    def around(cls, mismatch: Mismatch, point: int, earlier: "Predict | None") -> tuple["Patch", "Patch"]:
        """The wrong elements of the fractal that holds a point, which probably share a fault, and a wider patch."""
        matrix, row, column = mismatch.holding(point)
        wrong, (m, n), most = matrix.view(mismatch.wrong), matrix.shape, matrix.most_lines
        height, width = (min(FRACTAL * max(1, FRACTAL // other), most) for other in (n, m))
        top, left = row // height * height, column // width * width
        cell = wrong[top : top + height, left : left + width]
        rows, columns = top + np.flatnonzero(cell.any(1)), left + np.flatnonzero(cell.any(0))
        density = wrong[np.ix_(rows, columns)].mean()

        def alike(lines: np.ndarray, across: np.ndarray, middle: int) -> np.ndarray:
            first = max(middle - _FARTHEST_LINES, 0)
            found = first + np.flatnonzero(lines[first : middle + _FARTHEST_LINES, across].mean(1) >= density / 2)
            wanted = min(most, 128 if lines.shape[1] > 4 else 1024)
            return np.union1d(found[np.argsort(abs(found - middle), kind="stable")[:wanted]], [middle])

        wide = alike(wrong, columns, row), alike(wrong.T, rows, column)
        return cls(mismatch, matrix, rows, columns, earlier), cls(mismatch, matrix, *wide, earlier)

    @classmethod
    def lattice(cls, mismatch: Mismatch, matrix: Matrix, lines: int) -> "Patch":
        """Rows and columns from all over a matrix, wrong or not."""
        lines = min(lines, matrix.most_lines)
        return cls(mismatch, matrix, spread(matrix.shape[0], lines), spread(matrix.shape[1], lines))

    def thinned(self, rows: int, columns: int) -> "Patch":
        """With at most this many rows and columns, evenly spread."""
        if len(self.rows) <= rows and len(self.columns) <= columns:
            return self
        return replace(
            self, rows=self.rows[spread(len(self.rows), rows)], columns=self.columns[spread(len(self.columns), columns)]
        )

    @property
    def product(self) -> Product | None:
        """Its matrix as a sum of one or more products, if it is that."""
        return self.matrix.form if isinstance(self.matrix.form, Product) and self.matrix.k else None

    @cached_property
    def points(self) -> np.ndarray:
        return self.matrix.start + self.rows[:, None] * self.matrix.strides[0] + self.columns * self.matrix.strides[1]

    @cached_property
    def wrong(self) -> np.ndarray:
        return self.mismatch.wrong.reshape(-1)[self.points]

    @cached_property
    def device(self) -> np.ndarray:
        return values_at(self.mismatch.device, self.points)

    @cached_property
    def expected(self) -> np.ndarray:
        if self.earlier:
            return self.mismatch.rounded(self.unrounded)
        return values_at(self.mismatch.expected, self.points)

    @cached_property
    def unrounded(self) -> np.ndarray:
        """The best estimate of what was rounded to `expected`."""
        if self.earlier:
            values = self.earlier(replace(self, earlier=None))
            return np.full(self.points.shape, np.nan if values is None else values)
        values, expected = self.mismatch.unrounded(self.points), self.expected
        astray = (self.mismatch.rounded(values) != expected) & np.isfinite(expected)
        if astray.any():
            reach = 0.24 * self.mismatch.spacing(expected)
            values = np.where(astray, np.fmin(np.fmax(values, expected - reach), expected + reach), values)
        return values

    @cached_property
    def noise(self) -> np.ndarray:
        return finite(np.broadcast_to(self.mismatch.noise(self.points), self.points.shape).astype(np.float64))

    @cached_property
    def spacing(self) -> np.ndarray:
        return self.mismatch.spacing(self.device)

    @cached_property
    def slack(self) -> np.ndarray:
        """How far a device's value may lie from the right one that it was rounded from."""
        return np.maximum(self.noise + self.spacing / 2, 1e-150)

    @cached_property
    def error(self) -> np.ndarray:
        """Zero where either side is not finite."""
        return finite(self.device - self.unrounded)

    @cached_property
    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """[rows, k] and [columns, k]. For attention, the keys' weights and the values."""
        form = self.matrix.form
        assert form
        left, right = (form.left, form.right) if isinstance(form, Product) else (form.weights, form.values)
        return finite(left(self.rows)), finite(right(self.columns))

    @cached_property
    def addend(self) -> np.ndarray:
        form = self.matrix.form
        values = form.addend(self.rows, self.columns) if isinstance(form, Product) and form.addend else 0.0
        return np.broadcast_to(values, self.points.shape)

    @cached_property
    def total(self) -> np.ndarray:
        """The result in float64, from the factors."""
        return dots(self.factors[0], self.factors[1]) + self.addend


Predict: TypeAlias = Callable[[Patch], np.ndarray | None]


def finite(x: np.ndarray) -> np.ndarray:
    """With zeros for NaN and Inf."""
    return x if math.isfinite(x.sum()) else np.where(np.isfinite(x), x, 0)


def rms(x: np.ndarray, axis: Any = None) -> Any:
    return np.sqrt(np.square(x).sum(axis, keepdims=axis is not None) / (x.size if axis is None else x.shape[axis]))


def spread(length: int, most: int) -> np.ndarray:
    """Up to `most` indices below `length`, evenly spread."""
    return np.linspace(0, length - 1, min(length, most)).astype(np.int64)


def _spacing(format: Format, code: Value) -> Value:
    return ulp(code.view(F64), format)
