"""What the engine computes, and the types and panel sizes that follow from it."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from cubesim.engine.integers import products_per_word
from cubesim.formats.catalog import FLOAT32, FLOAT64, INT32, Format, Rounding, get_format, with_fraction_bits
from cubesim.formats.rounding import Conversion
from cubesim.hardware.accumulation import Accumulation, Aligned, Exact, Fused, Window
from cubesim.jit.target import target
from cubesim.jit.values import F32, F64, I32, Type

MX_BLOCK = 32
BLOCK_EXTRAS = 2  # an MX block that is packed as integers ends in its scale, and in what B's bias adds to its sum
PANEL_ROWS = 6
MAX_COLUMNS = 512
# Elements between rows of accumulators; not a power of two, so that rows fall into different cache sets.
ACCUMULATOR_STRIDE = MAX_COLUMNS + 16


@dataclass(frozen=True)
class Arithmetic:
    """How products are summed. Without a model, they are summed in plain float64, for references."""

    model: Accumulation | None = None
    saturate: bool = False
    integer: bool = False
    min_exponents: tuple[int, int] = (-126, -126)  # of the operands' formats, which window models need
    scaled: bool = False  # MX scales can take operands out of float32's range
    few_bits: bool = False  # products fit float32

    def swapped(self) -> "Arithmetic":
        """The arithmetic of the transposed product."""
        return replace(self, min_exponents=self.min_exponents[::-1])

    @property
    def group(self) -> int | None:
        """Products per step, or None if all of K is one step."""
        return None if self.model is None or isinstance(self.model, Exact) else self.model.group

    @property
    def is_exact(self) -> bool:
        return self.model is not None and self.group is None

    @property
    def step_rounding(self) -> Conversion:
        """The rounding that ends a step."""
        assert self.model is not None
        format = FLOAT32
        if isinstance(self.model, Window):
            format = get_format(self.model.accumulator)
            format = with_fraction_bits(format, self.model.result_bits or format.fraction_bits)
        rounding = getattr(self.model, "rounding", Rounding.EVEN)
        return Conversion(format, rounding, self.saturate, self.model.flush_results)

    @property
    def rounds_as_float32(self) -> bool:
        """Whether a step rounds as the CPU's own float32 does, subnormals included."""
        step = self.step_rounding
        return (step.format, step.rounding, step.flush) == (FLOAT32, Rounding.EVEN, False)

    @property
    def is_fma_chain(self) -> bool:
        """Whether float32 FMA instructions are the model."""
        chain = isinstance(self.model, Fused) and self.model.group == 1 and not self.integer and not self.scaled
        return chain and self.rounds_as_float32 and target().has("fma")

    @property
    def is_exact_in_float32(self) -> bool:
        """Whether the quick kernel runs in float32 and needs no proof."""
        model = self.model
        if not isinstance(model, Window):
            return self.is_fma_chain
        as_gpus_do = model.align == model.rounding == Rounding.TRUNCATE and not model.late_join
        in_range = model.accumulator == "float32" and model.alignment_bits <= 26 and (model.min_exponent or 0) <= 0
        sum_fits_int32 = (model.group or 0) << (model.alignment_bits + 2) <= 2**31
        return self.few_bits and as_gpus_do and in_range and sum_fits_int32

    @property
    def sums_blocks_as_integers(self) -> bool:
        """Whether MX blocks are small integers times a scale (fp4), so that the int8 dot product can sum them."""
        model = self.model
        in_blocks = self.scaled and self.few_bits and not (self.group or 1) % MX_BLOCK
        return in_blocks and isinstance(model, Aligned) and not model.flush_results

    @property
    def minds_tiny_values(self) -> bool:
        """Whether the quick kernel's rounding is wrong for subnormal sums."""
        if self.model is None or self.integer:
            return False
        if self.sums_blocks_as_integers:
            return True
        return not (self.is_fma_chain or (self.rounds_as_float32 and target().has_avx512))

    @property
    def element(self) -> Type:
        """What packed panels hold. Integers go several to a word."""
        if self.integer or self.sums_blocks_as_integers:
            return I32
        return F32 if self.is_exact_in_float32 else F64

    @property
    def accumulator(self) -> Type:
        return I32 if self.integer else F64 if self.model is None else F32

    @property
    def accumulator_format(self) -> Format:
        return {I32: INT32, F32: FLOAT32, F64: FLOAT64}[self.accumulator]

    @property
    def products_per_element(self) -> int:
        return products_per_word() if self.element == I32 else 1

    def packed_length(self, k: Any) -> Any:
        """The elements that a row or column of this many products takes in a panel."""
        elements = k // self.products_per_element
        return elements + k // MX_BLOCK * BLOCK_EXTRAS if self.sums_blocks_as_integers else elements

    @property
    def lanes(self) -> int:
        return target().vector_bytes // self.element.size

    @property
    def panel_columns(self) -> int:
        """As many as let a panel's accumulators fill three quarters of the registers."""
        return target().vector_registers // 8 * self.lanes


@dataclass(frozen=True)
class Recipe:
    """From stored operands to stored result: roundings on the way in, arithmetic, roundings on the way out."""

    arithmetic: Arithmetic
    a_steps: tuple[Conversion, ...] = ()
    b_steps: tuple[Conversion, ...] = ()
    output_steps: tuple[Conversion, ...] = ()
    output_format: Format | None = None  # by default the accumulator's
    b_format: Format | None = None  # what B's codes mean, if not what its dtype says
    _hash: int = field(init=False, repr=False, compare=False)  # every call looks its recipe up

    def __post_init__(self) -> None:
        parts = (self.arithmetic, self.a_steps, self.b_steps, self.output_steps, self.output_format, self.b_format)
        object.__setattr__(self, "_hash", hash(parts))

    def __hash__(self) -> int:
        return self._hash

    @property
    def format(self) -> Format:
        return self.output_format or self.arithmetic.accumulator_format

    @property
    def raw(self) -> "Recipe":
        """The same product, giving its accumulators."""
        return _raw(self)

    def rounded_by(self, step: Conversion) -> "Recipe":
        """The same product, giving its accumulators after this one rounding."""
        return replace(self, output_steps=(step,), output_format=step.format)


@lru_cache(maxsize=256)
def _raw(recipe: Recipe) -> Recipe:
    return replace(recipe, output_steps=(), output_format=None)


REFERENCE = Recipe(Arithmetic())
