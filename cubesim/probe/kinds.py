"""The kinds of operand that the kit probes."""

from dataclasses import dataclass

from cubesim.formats.catalog import BFLOAT16, E2M1, E4M3, E5M2, FLOAT16, FLOAT32, HIFLOAT8, Format


@dataclass(frozen=True)
class Kind:
    name: str
    a: Format
    b: Format
    max_group: int  # four times the 32 bytes that the cube takes at once

    @property
    def k(self) -> int:
        """Room for three of the longest groups."""
        return 3 * self.max_group

    @property
    def scaled(self) -> bool:
        return self.name.startswith("mx")

    @property
    def top_exponent(self) -> int:
        """Of the largest power of two that is a product of two elements."""
        return self.a.max_exponent + self.b.max_exponent


# e5m2 by e4m3 has the widest range of the fp8 pairs that every device multiplies.
KINDS = {
    kind.name: kind
    for kind in (
        Kind("fp16", FLOAT16, FLOAT16, 64),
        Kind("bf16", BFLOAT16, BFLOAT16, 64),
        Kind("fp32", FLOAT32, FLOAT32, 32),
        Kind("hf32", FLOAT32, FLOAT32, 32),
        Kind("fp8", E5M2, E4M3, 128),
        Kind("hifloat8", HIFLOAT8, HIFLOAT8, 128),
        Kind("mxfp8", E5M2, E4M3, 128),
        Kind("mxfp4", E2M1, E2M1, 256),
    )
}
