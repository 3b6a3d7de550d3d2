"""What all the device's ways through a quantised product share: the request, the plan and the float64 reference."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from cubesim.engine.arithmetic import REFERENCE, Recipe
from cubesim.engine.dense import multiply
from cubesim.formats.arrays import allocate, format_of
from cubesim.formats.blocks import Chunk, chunks, part
from cubesim.formats.catalog import FLOAT32, FLOAT64, Format, get_format
from cubesim.formats.convert import widen
from cubesim.formats.rounding import Conversion
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.ops.matmul.product import Signature
from cubesim.ops.plan import Plan
from cubesim.ops.products import Factor, Product, matrix_products
from cubesim.ops.quant.fixpipe import unrounded_fixpipe
from cubesim.ops.quant.operands import Operands, holds_words
from cubesim.ops.quant.param import short_scales
from cubesim.ops.vector.call import operand_steps, vector_claims

# What a chunk of the output weighs against the chunk limit, for the temporaries that stand beside it.
_REFERENCE_WEIGHT = 4


class Request(NamedTuple):
    """A call of quant_matmul without its data."""

    a: Signature
    b: Signature
    bias: Signature | None
    scales: tuple[tuple[str, Signature], ...]  # as `Scales` holds them
    group_size: int | None
    scale_unit: str | None
    kernel: str
    chip: Chip
    output: Format | None

    def scale(self, name: str) -> Signature | None:
        return dict(self.scales).get(name)

    @property
    def formats(self) -> tuple[Format, Format]:
        return get_format(self.a[1], "the dtype of a"), get_format(self.b[1], "the dtype of b")

    @property
    def bias_format(self) -> Format | None:
        return self.bias and get_format(self.bias[1], "the dtype of bias")

    @property
    def has_float_bias(self) -> bool:
        return self.bias_format is not None and not self.bias_format.is_integer

    def rounding_steps(self, working: Format = FLOAT32) -> dict[str, tuple[Conversion, ...]]:
        """How the scales reach the `working` format, and a float bias float32."""
        steps = {name: operand_steps(placeholder(each), name, working) for name, each in self.scales}
        if self.bias is not None and self.has_float_bias:
            steps["bias"] = operand_steps(placeholder(self.bias), "bias")
        return steps


@dataclass(frozen=True)
class Pipeline:
    """One way from quantised operands to the result. `recipe` is that of the cube's products."""

    plan: Plan
    recipe: Recipe

    @property
    def accumulator_format(self) -> Format | None:
        """The format in which `run` gives the accumulators. None where other correct kernels have other ones."""
        return None

    def run(self, operands: Operands, format: Format) -> np.ndarray:
        out = allocate(operands.shape, format)
        for chunk in self.chunks(operands):
            self.fill(operands, chunk, out[chunk])
        return out

    def chunks(self, operands: Operands) -> Iterator[Chunk]:
        return chunks(operands.shape, len(operands.shape) - 2)

    def fill(self, operands: Operands, chunk: Chunk, out: np.ndarray) -> None:
        raise NotImplementedError

    def reference(self, operands: Operands) -> np.ndarray:
        return reference(operands)

    def casts(self, out: np.ndarray) -> tuple[Conversion, ...]:
        """The last rounding of a result that was computed in float32."""
        return () if format_of(out, "out") == FLOAT32 else self.plan.output_steps[-1:]

    def products(self, operands: Operands) -> Iterator[Product]:
        def factor(codes: np.ndarray, scale: str, offset: str = "") -> Factor:
            given = [operands.scales.get(name) for name in (scale, offset)]
            values = [each and _as_numbers(each.values).swapaxes(-1, -2) for each in given]
            lines = max(each.lines_per_value if each else 1 for each in given)
            return Factor(codes, (), values[0], values[1], (lines, operands.group_size or 1))

        left, right = factor(operands.a, "a_scale"), factor(operands.b.swapaxes(-1, -2), "b_scale", "b_offset")
        return matrix_products(left, right, operands.bias, scaled=operands.has_integer_bias)


def reference(operands: Operands, **fixpipe_options: Any) -> np.ndarray:
    """The product in float64, whatever the operands' dtypes. With options, Fixpipe applies `b_scale`."""
    out = allocate(operands.shape, FLOAT64)
    with np.errstate(all="ignore"):
        for chunk in chunks(out.shape, out.ndim - 2, _REFERENCE_WEIGHT):
            a, b = operands.factors(chunk)
            total, term = out[chunk], allocate(out[chunk].shape, FLOAT64)
            total[...] = widen(operands.addend(chunk))
            start = (
                widen(part(operands.bias, chunk)) if operands.bias is not None and operands.has_integer_bias else None
            )
            for i, group in enumerate(operands.groups()):
                multiply(REFERENCE, a[..., group], b[..., group, :], start, term)
                if "b_offset" in operands.scales:
                    term += _row_sums(a[..., group]) * widen(operands.scale("b_offset", chunk, i))
                b_scale = operands.scale("b_scale", chunk, i)
                if fixpipe_options:
                    term = unrounded_fixpipe(term, **fixpipe_scale(b_scale), **fixpipe_options)
                else:
                    term *= widen(_as_numbers(b_scale))
                term *= widen(operands.scale("a_scale", chunk, i))
                total += term
    return out


def fixpipe_scale(b_scale: np.ndarray) -> dict[str, Any]:
    return {"param" if holds_words(b_scale.dtype) else "scale": b_scale}


def with_claims(plan: Plan, *claims: Claim) -> Plan:
    """`plan` with these claims, and those of the vector unit."""
    return replace(plan, claims=tuple(dict.fromkeys((*plan.claims, *claims, *vector_claims(plan.chip)))))


def steps_claim(kernel: str, evidence: Evidence = Evidence.SOURCE, note: str = "") -> Claim:
    return Claim("dequantisation", f"each step rounded, in the order of {kernel}", evidence, note)


def placeholder(signature: Signature) -> np.ndarray:
    """An array to plan with, which takes no memory."""
    return np.broadcast_to(np.zeros((), signature[1]), signature[0])


def _as_numbers(scales: np.ndarray) -> np.ndarray:
    return short_scales(scales) if holds_words(scales.dtype) else scales


def _row_sums(a: np.ndarray) -> np.ndarray:
    ones = np.broadcast_to(np.float32(1), (a.shape[-1], 1))
    return multiply(REFERENCE, a, ones, None, allocate((*a.shape[:-1], 1), FLOAT64))
