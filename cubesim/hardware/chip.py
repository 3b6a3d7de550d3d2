"""The record that carries every hardware choice."""

from dataclasses import dataclass, field, fields
from typing import Any

from cubesim.errors import invalid
from cubesim.formats.catalog import FLOAT32, Format, Rounding, with_fraction_bits
from cubesim.formats.rounding import Conversion
from cubesim.hardware.accumulation import Accumulation
from cubesim.hardware.evidence import Claim, Evidence, Support
from cubesim.hardware.stock.attention import AttentionKernels
from cubesim.hardware.stock.conv import ConvKernels
from cubesim.hardware.stock.matmul import MatmulKernels
from cubesim.hardware.stock.vector import VectorKernels

INTEGER_KINDS = ("int8", "int4", "sparse")
FLOAT_KINDS = ("fp16", "bf16", "fp32", "hf32", "fp8", "hifloat8", "mxfp8", "mxfp4")


@dataclass(frozen=True)
class Unit:
    """How the cube multiplies one kind of operand."""

    kind: str
    channel_block: int  # the vendor's C0: elements in 32 bytes
    accumulation: Accumulation
    evidence: Evidence
    note: str = ""
    rivals: tuple[Accumulation, ...] = ()  # other models that the evidence leaves open

    @property
    def claim(self) -> Claim:
        if self.kind in INTEGER_KINDS:
            rule = f"exact, saturating int32 (group={self.accumulation.group})"
        else:
            rule = str(self.accumulation)
        return Claim(f"{self.kind} accumulation", rule, self.evidence, self.note)


@dataclass(frozen=True)
class Chip:
    """A chip. Get one, or a variant of one, from `get_chip`."""

    name: str
    arch: int
    soc_names: tuple[str, ...]
    cores: int
    fused_multiply_add: bool  # on the vector unit
    # What the vendor's stock kernels do. These follow from `arch`, so chip files do not list them.
    matmul: MatmulKernels = field(repr=False)
    conv: ConvKernels = field(repr=False)
    vector: VectorKernels = field(repr=False)
    attention: AttentionKernels = field(repr=False)
    hf32_fraction_bits: int = 23
    conv_hf32_rounding: Rounding = Rounding.EVEN
    matmul_hf32_rounding: Rounding = Rounding.AWAY
    mmad_hf32_rounding: Rounding = Rounding.EVEN
    hf32_flushes_subnormals: bool = False
    saturate: bool = False
    vector_flushes_subnormals: bool = False  # in exp, ln, sqrt and divide
    lerp_rounds_scalar: bool = True  # a scalar weight is rounded to the arrays' type instead of float32
    fixpipe_shifts: bool = False  # int32 accumulators, before their scale
    fixpipe_scales_any_float: bool = False  # otherwise only int32 to float16 is scaled
    usual_parts: tuple[tuple[int, str], ...] = field(default=(), repr=False)  # a SoC name for each core count
    units: tuple[Unit, ...] = field(default=(), repr=False)
    support: tuple[Support, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return f"Ascend {self.name.upper()}"

    def __post_init__(self) -> None:
        vars(self)["_hash"] = hash(self.__reduce__()[1])  # every call looks its chip up

    def __hash__(self) -> int:
        return vars(self)["_hash"]

    def __reduce__(self) -> tuple[Any, ...]:
        # String hashes differ between processes, so the cached one must not travel.
        return Chip, tuple(getattr(self, each.name) for each in fields(self))

    @property
    def soc_name(self) -> str:
        """The family's usual part with the nearest core count, as a device reports it."""
        return min(self.usual_parts, key=lambda part: abs(part[0] - self.cores))[1]

    def has(self, kind: str) -> bool:
        return any(unit.kind == kind for unit in self.units)

    def require_cube(self) -> None:
        if not self.units:
            raise invalid(f"{self} is modelled for lerp only; use chip '910b' or '950'")

    def unit(self, kind: str) -> Unit:
        """The unit for this kind of operand, or a refusal that lists the kinds there are."""
        for unit in self.units:
            if unit.kind == kind:
                return unit
        self.require_cube()
        raise invalid(f"{self} has no {kind} products; it multiplies {', '.join(unit.kind for unit in self.units)}")

    def cast(self, format: Format, rounding: Rounding | None = None) -> Conversion:
        """The chip's cast to a float format, by default with its usual rounding. float32 never saturates."""
        return Conversion(format, rounding or format.usual_rounding, self.saturate and format.bits < 32)

    def hf32(self, rounding: Rounding) -> Conversion:
        """What float32 operands go through in HF32 mode."""
        self.unit("hf32")
        format = with_fraction_bits(FLOAT32, self.hf32_fraction_bits)
        return Conversion(format, rounding, flush=self.hf32_flushes_subnormals)

    def claim(self, parameter: str) -> Claim:
        """A field's value with its evidence."""
        return next(each for each in self.support if each.parameter == parameter).claim(self)

    def claims(self) -> tuple[Claim, ...]:
        """Every parameter with its evidence."""
        return (*(self.claim(each.parameter) for each in self.support), *(unit.claim for unit in self.units))
