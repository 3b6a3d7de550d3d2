"""Each element's error against float64, in a unit that makes the errors of a correct result alike.

The unit is the larger of the element's own size and the size that is typical of its row and column, since a sum that
cancels has its neighbours' error. Half an ULP of the output is left out, so that noise far below the last place shows.
"""

import math
from typing import NamedTuple

import numpy as np

from cubesim.analysis.diagnose.groups import Chunk, chunks_of_tiles
from cubesim.analysis.diagnose.subject import values_at
from cubesim.formats.arrays import bits_of, format_of
from cubesim.formats.blocks import part
from cubesim.formats.catalog import BFLOAT16, FLOAT32, FLOAT64, Format
from cubesim.formats.codec import decode, encode
from cubesim.formats.convert import convert_value, widen
from cubesim.formats.rounding import Conversion
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import F64, Value, constant, copysign, maximum, minimum, where
from cubesim.report.metrics import is_finite, same, ulp

_FEWEST_IN_LINE = 8  # a shorter row or column has no typical size of its own
_RMS_OVER_GEOMETRIC_MEAN = 1.9  # of a normal distribution
_BINADES_TO_MEAN = 2  # from the mean of the lower exponents: more than a normal distribution has
_MOST_COLUMN_BINADES = 8  # above the matrix: where values span the whole range, the product would mean nothing
_SAMPLED, _FEWEST_TO_SPLIT, _UNLIKE = 1 << 14, 64, 3
_NEAR_LIMIT = 0.9  # from here, Inf counts as the first value that rounds to it
_SMALLEST_NORMAL = 2.0**FLOAT32.min_exponent
_NOTHING = np.zeros(())
_INFINITE_BITS, _SIZE_BITS = 0x7F80, 0x7FFF  # of bfloat16


class Allowance(NamedTuple):
    """What float32 arithmetic may cost any element: relative * (|reference| + nearby * typical + sizes) + ULPs."""

    relative: float = 0
    nearby: float = 0
    sizes: np.ndarray = _NOTHING
    ulps: float = 0  # of `working`
    working: Format = FLOAT32


class Errors(NamedTuple):
    """All arrays are [matrices, rows, columns], or broadcast to that. `rows * columns` is the typical size."""

    simulated: np.ndarray
    reference: np.ndarray
    clamps: bool  # the output saturates
    rows: np.ndarray = _NOTHING
    columns: np.ndarray = _NOTHING
    least: float = 0  # no unit is smaller

    def with_typical_sizes(self) -> "Errors":
        """From geometric means, which a few large elements hardly move.

        Where many are large, as under an additive mask, the mean of those below the first mean takes its place.
        """
        first = self._mean_exponents((np.array(math.inf),) * 3)
        lower = self._mean_exponents(first)
        rows, columns, matrix = (np.minimum(a, b + _BINADES_TO_MEAN) for a, b in zip(first, lower, strict=True))
        columns = np.minimum(columns - matrix, _MOST_COLUMN_BINADES)
        sized = self._replace(rows=_RMS_OVER_GEOMETRIC_MEAN * np.exp2(rows, dtype=float), columns=np.exp2(columns))
        return sized._replace(least=sized._least_unit())

    def sample(self) -> np.ndarray:
        """Flat indices that stand for all elements, but for those that a mask zeroes."""
        size = self.reference.size
        points = np.random.default_rng(0).integers(size, size=_SAMPLED) if size > _SAMPLED else np.arange(size)
        return points[values_at(self.reference, points) != 0]

    def _least_unit(self) -> float:
        """Whole rows may be small by cancellation. Their errors, large for their size, must not excuse larger rows."""
        points, format = self.sample(), format_of(self.simulated, "the output")
        errors, units = (
            abs(values_at(self.simulated, points) - values_at(self.reference, points)),
            self.units_at(points),
        )
        by_size = np.argsort(units)
        by_size = by_size[np.isfinite(errors + units)[by_size]]
        if format.is_integer or len(by_size) < _FEWEST_TO_SPLIT:
            return 0
        small, large = np.array_split(by_size, 2)[0], np.array_split(by_size, 4)[-1]
        of_small, of_large = (np.quantile(errors[each] / units[each], 0.9) for each in (small, large))
        of_large = max(of_large, 2.0 ** -(format.fraction_bits + 2))
        return float(np.quantile(errors[small], 0.9) / of_large) if of_small > _UNLIKE * of_large else 0

    def _mean_exponents(self, ceilings: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        """For each row, column and matrix, of the elements up to its ceiling. Zeros do not count."""
        matrices, rows, columns = shape = self.reference.shape
        shapes = (matrices, rows, 1), (matrices, 1, columns), (matrices, 1, 1)
        sums = [np.zeros((2, *each), np.float32) for each in shapes]
        for chunk in chunks_of_tiles(shape):
            exponents = np.log2(abs(self.reference[chunk])).astype(np.float32, copy=False)
            finite = np.isfinite(exponents)
            exponents = np.where(finite, np.clip(exponents, FLOAT32.min_exponent, FLOAT32.max_exponent), 0)
            for total, ceiling, axes in zip(sums, ceilings, (2, 1, (1, 2)), strict=True):
                counted = (finite & (exponents <= part(ceiling, chunk) + 1)).astype(np.float32)
                part(total[0], chunk)[...] += (exponents * counted).sum(axes, keepdims=True)
                part(total[1], chunk)[...] += counted.sum(axes, keepdims=True)
        matrix = _mean(sums[2], _mean(sums[2].sum(1, keepdims=True), np.float32(FLOAT32.min_exponent)))
        by_row = _mean(sums[0], matrix) if columns >= _FEWEST_IN_LINE else matrix
        return by_row, _mean(sums[1], matrix) if rows >= _FEWEST_IN_LINE else matrix, matrix

    def of(self, result: np.ndarray, allowance: Allowance) -> np.ndarray:
        """The signed errors beyond the allowance, as bfloat16. They are infinite for an unmatched NaN or Inf."""
        numbers = (np.array(float(each)) for each in (allowance.relative, allowance.nearby, allowance.ulps, self.least))
        arrays = [result, self.simulated, self.reference, allowance.sizes, self.rows, self.columns, *numbers]
        settings = tuple(format_of(x, "a result") for x in arrays), self.clamps, allowance.working
        return elementwise(_error, settings, arrays, np.empty(result.shape, BFLOAT16.dtype))

    def units_at(self, points: np.ndarray) -> np.ndarray:
        """What an error of 1 amounts to, at flat indices."""
        rows, columns = (values_at(np.broadcast_to(x, self.reference.shape), points) for x in (self.rows, self.columns))
        return np.fmax(abs(values_at(self.reference, points)), np.maximum(rows * columns, self.least))

    def signs(self, chunk: Chunk) -> np.ndarray:
        return np.copysign(np.float32(1), self.reference[chunk], dtype=np.float32, casting="same_kind")


def size_bits(errors: np.ndarray) -> np.ndarray:
    """The errors' sizes as integers, which order as the sizes do."""
    return bits_of(errors) & np.uint16(_SIZE_BITS)


def count_errors(errors: np.ndarray) -> int:
    return sum(int(np.count_nonzero(size_bits(errors[chunk]))) for chunk in chunks_of_tiles(errors.shape))


def drop_infinite(errors: np.ndarray) -> np.ndarray:
    """A legal result's NaN or Inf excuses no other value."""
    bits_of(errors)[size_bits(errors) >= _INFINITE_BITS] = 0
    return errors


def in_float32(errors: np.ndarray) -> np.ndarray:
    return widen(errors.view(BFLOAT16.dtype), FLOAT32)


def _mean(sums: np.ndarray, otherwise: np.ndarray | np.float32) -> np.ndarray:
    total, count = sums
    return np.where(count > 0, total / np.maximum(count, 1), otherwise)


def _error(formats: tuple[Format, ...], clamps: bool, working: Format, *codes: Value) -> Value:
    values = (decode(code, format).to(F64) for code, format in zip(codes, formats, strict=True))
    result, simulated, reference, sizes, row, column, relative, nearby, ulps, least = values
    format, typical = formats[0], row * column
    # Where the device must do as the simulation does and not as float64 does, that is the value to meet.
    target = where(is_finite(reference) | ~is_finite(simulated), reference, simulated)
    # Whether an overflow on the way ends as NaN or as Inf depends on the order.
    as_lost = ~is_finite(result) & ~is_finite(simulated) & ((result != result) | (simulated != simulated))
    as_lost &= ~same(simulated, reference)
    matched = same(result, reference) | as_lost | (~is_finite(result) & same(result, simulated))
    if clamps:
        target = minimum(maximum(target, format.min_value), format.max_value)
    elif format != FLOAT64:
        largest = constant(format.max_value, F64, result.lanes)
        limit = largest + 0.5 * ulp(largest, format)
        overflowed = (result * target == math.inf) if format.inf_code else (result != result)
        near_limit = is_finite(target) & (abs(target) > _NEAR_LIMIT * limit)
        result = where(overflowed & near_limit, copysign(maximum(abs(target), limit), target), result)
    allowed = 0.5 * ulp(minimum(abs(target), abs(result)), format)
    allowed += relative * (abs(target) + nearby * typical + abs(sizes))
    allowed += ulps * ulp(abs(target) * (1 + 2.0**-working.fraction_bits), working)
    # Intermediate values may be flushed in float32, or underflow in the output's format.
    underflow = 0 if format.is_integer or format.bits < 16 else max(_SMALLEST_NORMAL, 2 * format.smallest)
    allowed += where(relative > 0, constant(underflow, F64, result.lanes), 0)
    size = (abs(result - target) - allowed) / maximum(maximum(abs(target), typical), maximum(least, _SMALLEST_NORMAL))
    size = where(size != size, math.inf, maximum(size, 0))
    error = copysign(where(matched, 0, size), result - target)
    return encode(convert_value(error, (Conversion(FLOAT32), Conversion(BFLOAT16))), BFLOAT16)
