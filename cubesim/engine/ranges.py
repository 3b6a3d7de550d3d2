"""Watch for extreme values, which only the general micro-kernel can take."""

from cubesim.engine.arithmetic import ACCUMULATOR_STRIDE, Arithmetic
from cubesim.formats.catalog import FLOAT32, Format
from cubesim.formats.codec import storage_type
from cubesim.jit.compiler import Body, kernel
from cubesim.jit.flow import Variable, loop
from cubesim.jit.memory import Pointer
from cubesim.jit.target import target
from cubesim.jit.values import U32, Value, constant, maximum, minimum

# Between these powers of two, no product or sum of a panel can overflow float32 or have a bit below its normal range.
OPERAND_EXPONENTS = (-40, 45)
SCALE_EXPONENTS = (-24, 29)  # these keep any MX element within those
_ACCUMULATOR_EXPONENTS = (-100, 126)
# This many ordinary products cannot take ordinary accumulators to their limits.
SAFE_K = 2**15
# Below this, no K block can reach int32's limits.
_INTEGER_HEADROOM = 2**30


class RangeWatch:
    """Tells whether any float code that it has seen is NaN, too large, or too small without being zero."""

    def __init__(self, arithmetic: Arithmetic, format: Format, exponents: tuple[int, int], lanes: int) -> None:
        self._type = storage_type(format)
        self._low, high = ((exponent - format.min_exponent + 1) << format.fraction_bits for exponent in exponents)
        self._high = min(high, format.inf_code or format.nan_code or high)
        self._watches_low = arithmetic.minds_tiny_values and self._low > 0
        self._largest = Variable(constant(0, self._type, lanes))
        self._below_smallest = Variable(constant(-1, self._type, lanes))

    def see(self, x: Value) -> None:
        size = x.view(self._type) & ((1 << (self._type.bits - 1)) - 1)
        self._largest.value = maximum(self._largest.value, size)
        if self._watches_low:
            self._below_smallest.value = minimum(self._below_smallest.value, size - 1)  # zero wraps to the top

    def met_extreme(self) -> Value:
        extreme = self._largest.value >= self._high
        if self._watches_low:
            extreme |= self._below_smallest.value < self._low - 1
        return extreme.any()


@kernel
def accumulator_check(arithmetic: Arithmetic) -> Body:
    lanes = target().vector_bytes // 4

    def any_extreme(accumulators: Value, rows: Value, columns: Value) -> Value:
        watch = RangeWatch(arithmetic, FLOAT32, _ACCUMULATOR_EXPONENTS, lanes)
        spread = Variable(constant(0, U32, lanes))
        for row in loop(0, rows):
            for column in loop(0, columns, lanes):
                values = (Pointer(accumulators, U32) + (row * ACCUMULATOR_STRIDE + column)).load(lanes)
                watch.see(values)
                spread.value = maximum(spread.value, values + _INTEGER_HEADROOM)
        return (spread.value >= 2 * _INTEGER_HEADROOM).any() if arithmetic.integer else watch.met_extreme()

    return any_extreme
