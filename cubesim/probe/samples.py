"""The random sets, on which a fit is confirmed."""

from collections.abc import Iterator

import numpy as np

from cubesim.formats.catalog import E4M3, FLOAT16, FLOAT32, Format
from cubesim.formats.mx import BLOCK_SIZE
from cubesim.probe.kinds import Kind
from cubesim.probe.sets import Operand, ProbeSet, operand

ROWS = 64
LONG_ROWS, LONG_K = 32, 4096  # beyond any kernel's K tile


def random_sets(kind: Kind) -> Iterator[ProbeSet]:
    rng = np.random.default_rng([0, *kind.name.encode()])
    formats = kind.a, kind.b
    usual = (E4M3, E4M3) if kind.b == E4M3 else formats

    def normal(format: Format, rows: int, k: int) -> Operand:
        return encode(rng.standard_normal((rows, k)), format, rng.integers(-1, 2, (rows, k // BLOCK_SIZE)))

    def wide(format: Format, k: int) -> tuple[np.ndarray, np.ndarray]:
        # Sums of float16 products must stay within float16, which may be all that the library writes.
        low, high = (-12, 5) if format == FLOAT16 else (max(format.min_exponent - 1, -14), min(format.max_exponent, 14))
        values = spread(rng.integers(low, high + 1, (ROWS, k)), format)
        # Sparse rows let small terms reach the result.
        values[rng.random(values.shape) > np.linspace(1, 0.1, ROWS)[:, None]] = 0
        return values, rng.integers(-9, 10, (ROWS, k // BLOCK_SIZE))

    def cancelling(format: Format, sign: int) -> Operand:
        """The exact sum is zero, so the result is all rounding error, and a narrow output still shows its last bit."""
        values, scales = wide(format, kind.k // 2)
        return encode(np.hstack([values, sign * values]), format, np.hstack([scales, scales]))

    def carrying(format: Format, sign: int) -> Operand:
        """The last products of K, of one sign and mostly large: the sum outgrows a narrow window, and is rounded."""
        top = min(format.max_exponent - 1, 2 if format == FLOAT16 else 7)
        shape = ROWS, kind.k
        small = spread(rng.integers(max(format.min_exponent, top - 22), top + 1, shape), format)
        values = np.where(rng.random(shape) < 0.1, abs(small), np.ldexp(rng.uniform(1.6, 1.9, shape), top))
        values[::2] *= sign
        return encode(ending(values), format, np.zeros((ROWS, kind.k // BLOCK_SIZE), int))

    def ending(values: np.ndarray) -> np.ndarray:
        """Only the last 4 to 128 values of each row, so that one group makes the whole result."""
        lengths = 4 << np.arange(len(values)) // 2 % 6
        return np.where(np.arange(kind.k, 0, -1) <= lengths[:, None], values, 0)

    def extreme(format: Format) -> Operand:
        """Rows of several sizes, whose pairings underflow and overflow. The last hold NaN and Inf."""
        ends = FLOAT32 if kind.scaled else format
        low, high = ends.min_exponent, ends.max_exponent
        sizes = np.repeat(
            [low - 2, low // 2 - 12, low // 2 - 6, low // 2 - 1, high // 2 - 1, high - 2, 0, 0], ROWS // 8
        )
        exponents = rng.integers(-2, 3, (ROWS, kind.k))
        values = spread(exponents if kind.scaled else exponents + sizes[:, None], format)
        values[1::4][rng.random(values[1::4].shape) > 0.15] = 0
        values[::2] = ending(values[::2])
        scales = np.maximum(sizes[:, None] + rng.integers(-2, 3, (ROWS, kind.k // BLOCK_SIZE)), -127)
        for row, special in enumerate((np.nan, np.inf, -np.inf, np.inf), ROWS - 4):
            values[row, rng.integers(kind.k)] = special
        scales[-1, 1] = 128  # NaN
        x = encode(values, format, scales)
        if format == FLOAT32:
            np.asarray(x).view(np.uint32)[-5, 3] = 0x7F800001  # a NaN that becomes Inf if its low bits are masked
        return x

    def spread(exponents: np.ndarray, format: Format) -> np.ndarray:
        sizes = np.minimum(np.ldexp(rng.uniform(1, 2, exponents.shape), exponents), format.max_value)
        return sizes * rng.choice([-1, 1], exponents.shape)

    def encode(values: np.ndarray, format: Format, scales: np.ndarray) -> Operand:
        return operand(values, format, scales if kind.scaled else None)

    def widely(format: Format) -> Operand:
        values, scales = wide(format, kind.k)
        return encode(values, format, scales)

    yield ProbeSet(kind, "normal", *(normal(format, ROWS, kind.k) for format in usual))
    yield ProbeSet(kind, "wide", *map(widely, formats))
    yield ProbeSet(kind, "cancelling", *map(cancelling, formats, (1, -1)))
    yield ProbeSet(kind, "carrying", *map(carrying, formats, (-1, 1)))
    yield ProbeSet(kind, "extreme", *map(extreme, formats))
    yield ProbeSet(kind, "long", *(normal(format, LONG_ROWS, LONG_K) for format in usual))
