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
from cubesim.formats.catalog import BFLOAT16, FLOAT32, FLOAT64, Format
from cubesim.formats.codec import decode, encode
from cubesim.formats.convert import convert_value, widen
from cubesim.formats.rounding import Conversion
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import F64, Value, constant, copysign, maximum, minimum, where
from cubesim.report.metrics import is_finite, same, ulp

_FEWEST_IN_LINE = 8  # a shorter row or column has no typical size of its own
_RMS_OVER_GEOMETRIC_MEAN = 1.9  # of a normal distribution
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

    def with_typical_sizes(self) -> "Errors":
        """From geometric means, which a few large elements hardly move."""
        shape = self.reference.shape
        by_row, by_column = np.zeros((2, *shape[:2], 1)), np.zeros((2, shape[0], 1, shape[2]))
        for chunk in chunks_of_tiles(shape):
            logs = np.log2(abs(self.reference[chunk]))
            counted = np.isfinite(logs)
            terms = np.stack([np.where(counted, logs, 0), counted])
            by_row[:, chunk[0], chunk[1]] += terms.sum(3, keepdims=True)
            by_column[:, chunk[0], :, chunk[2]] += terms.sum(2, keepdims=True)
        by_matrix = by_row.sum(2, keepdims=True)
        whole = _mean(by_matrix.sum(1, keepdims=True), 1, FLOAT32.min_exponent)
        matrix = _mean(by_matrix, _FEWEST_IN_LINE, whole)
        rows, columns = (_mean(each, _FEWEST_IN_LINE, matrix) for each in (by_row, by_column))
        return self._replace(rows=_RMS_OVER_GEOMETRIC_MEAN * np.exp2(rows), columns=np.exp2(columns - matrix))

    def of(self, result: np.ndarray, allowance: Allowance) -> np.ndarray:
        """The signed errors beyond the allowance, as bfloat16. They are infinite for an unmatched NaN or Inf."""
        numbers = (np.array(float(each)) for each in (allowance.relative, allowance.nearby, allowance.ulps))
        arrays = [result, self.simulated, self.reference, allowance.sizes, self.rows, self.columns, *numbers]
        settings = tuple(format_of(x, "a result") for x in arrays), self.clamps, allowance.working
        return elementwise(_error, settings, arrays, np.empty(result.shape, BFLOAT16.dtype))

    def units_at(self, points: np.ndarray) -> np.ndarray:
        """What an error of 1 amounts to, at flat indices."""
        rows, columns = (values_at(np.broadcast_to(x, self.reference.shape), points) for x in (self.rows, self.columns))
        return np.fmax(abs(values_at(self.reference, points)), rows * columns)

    def signs(self, chunk: Chunk) -> np.ndarray:
        return np.copysign(np.float32(1), self.reference[chunk], dtype=np.float32, casting="same_kind")


def size_bits(errors: np.ndarray) -> np.ndarray:
    """The errors' sizes as integers, which order as the sizes do."""
    return bits_of(errors) & np.uint16(_SIZE_BITS)


def drop_infinite(errors: np.ndarray) -> np.ndarray:
    """A legal result's NaN or Inf excuses no other value."""
    bits_of(errors)[size_bits(errors) >= _INFINITE_BITS] = 0
    return errors


def in_float32(errors: np.ndarray) -> np.ndarray:
    return widen(errors.view(BFLOAT16.dtype), FLOAT32)


def _mean(sums: np.ndarray, fewest: int, otherwise: np.ndarray | float) -> np.ndarray:
    total, count = sums
    return np.where(count >= fewest, total / np.maximum(count, 1), otherwise)


def _error(formats: tuple[Format, ...], clamps: bool, working: Format, *codes: Value) -> Value:
    values = (decode(code, format).to(F64) for code, format in zip(codes, formats, strict=True))
    result, simulated, reference, sizes, row, column, relative, nearby, ulps = values
    format, typical = formats[0], row * column
    # Where the device must do as the simulation does and not as float64 does, that is the value to meet.
    target = where(is_finite(reference) | ~is_finite(simulated), reference, simulated)
    if clamps:
        target = minimum(maximum(target, format.min_value), format.max_value)
    elif format != FLOAT64:
        largest = constant(format.max_value, F64, result.lanes)
        limit = largest + 0.5 * ulp(largest, format)
        overflowed = (result * target == math.inf) if format.inf_code else (result != result)
        result = where(overflowed & is_finite(target), copysign(maximum(abs(target), limit), target), result)
    allowed = relative * (abs(target) + nearby * typical + abs(sizes)) + 0.5 * ulp(target, format)
    allowed += ulps * ulp(maximum(abs(target), abs(simulated)) * (1 + 2.0**-working.fraction_bits), working)
    allowed += where(relative > 0, constant(_SMALLEST_NORMAL, F64, result.lanes), 0)  # subnormals may be flushed
    size = (abs(result - target) - allowed) / maximum(maximum(abs(target), typical), _SMALLEST_NORMAL)
    size = where(size != size, math.inf, maximum(size, 0))
    # Whether a NaN or an Inf comes of Inf - Inf depends on the order.
    as_lost = ~is_finite(result) & ~is_finite(simulated) & ((result != result) | (simulated != simulated))
    matched = same(result, reference) | as_lost | (~is_finite(result) & same(result, simulated))
    error = copysign(where(matched, 0, size), result - target)
    return encode(convert_value(error, (Conversion(FLOAT32), Conversion(BFLOAT16))), BFLOAT16)
