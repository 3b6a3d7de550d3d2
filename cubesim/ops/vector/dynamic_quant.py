"""Quantisation with a scale that is found for each row."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from cubesim.engine.rows import Extent, RowProgram, Slot
from cubesim.engine.vector_math import VectorUnit, vector_unit
from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.catalog import FLOAT32, FLOAT64, Format, get_format
from cubesim.formats.convert import widen
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.traits import Arguments, Mistake, Roles, Route
from cubesim.ops.vector.call import Operand, as_number
from cubesim.ops.vector.expressions import LARGEST, SMALLEST, Expression, number, operand
from cubesim.ops.vector.quantize import OTHER_ROUNDINGS, saturating_steps
from cubesim.ops.vector.reductions import reduce_max, reduce_min
from cubesim.ops.vector.rowwise import ChosenRows, RowKernel, Rows, float32_plan, shortened_lengths

_SMALLEST_SCALE = 1e-12  # of the 910B's asymmetric form
_SYMMETRIC = Roles(scales=("smooth",), outputs=("codes", "scales"), determined=True, approximate=1)
_ASYMMETRIC = replace(_SYMMETRIC, outputs=("codes", "scales", "offsets"))


@Operator
def dynamic_quant(
    x: Any,
    dtype: Any = "int8",
    *,
    smooth: Any = None,
    group_ends: Any = None,
    symmetric: bool = True,
    per_tensor: bool = False,
    dst_type_max: float = 0,
    chip: ChipLike = "910b",
) -> Call:
    """`(codes, scales)` with a float32 scale for each row, as aclnnDynamicQuant computes them: `x ≈ codes * scale`.

    `dtype` is int8 or int4, or on the 950 also e4m3fn, e5m2 or hifloat8. A row's largest magnitude becomes the type's
    largest value, or `dst_type_max`. `smooth` first multiplies each column; with `group_ends`, it has a row for each
    group of rows. Unless `symmetric`, the result is `(codes, scales, offsets)`, and `x ≈ (codes - offset) * scale`.
    """
    inputs = {"x": (x := as_array(x, "x"))}
    if not x.ndim or not x.shape[-1] or (per_tensor and not x.size):
        raise invalid(f"x must have rows of at least one value, got shape {x.shape}")
    if group_ends is not None and (smooth is None or per_tensor):
        raise invalid("group_ends chooses rows of smooth, so it needs smooth, and a scale for each row")
    if smooth is not None:
        inputs["smooth"] = _smoothing(x, as_array(smooth, "smooth"), group_ends)
    plan, quantizer, kernel = _plan(
        tuple([(name, each.shape, each.dtype) for name, each in inputs.items()]),
        get_format(dtype),
        bool(symmetric),
        bool(per_tensor),
        dst_type_max and as_number(dst_type_max, "dst_type_max").item(),
        get_chip(chip),
    )

    def all_inputs() -> dict[str, np.ndarray]:
        return inputs | _extremes(**inputs) if per_tensor else inputs

    def shaped(results: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        return results[0], *[each.ravel()[:1] if per_tensor else each[..., 0] for each in results[1:]]

    def run(**changes: Any) -> tuple[np.ndarray, ...]:
        chosen = replace(quantizer, **changes).kernel(kernel.rows, inputs, plan.chip) if changes else kernel
        return shaped(chosen.run(*all_inputs().values()))

    def faulty(**changes: Any) -> tuple[np.ndarray, ...]:
        return shaped(kernel.rounded(partial(quantizer.in_float64, **changes), all_inputs()))

    def routes(plan: Plan, arguments: Arguments) -> Iterator[Route]:
        for divides, codes in ((False, "times an inverse"), (True, "divided by the scale")):
            for scale in ("product", "quotient", "inverse") if symmetric else ("product", "quotient"):
                if (divides, scale) != (quantizer.divides, quantizer.scale):
                    yield Route(
                        f"x {codes}, and the scale as the {scale}", run=partial(run, divides=divides, scale=scale)
                    )

    def mistakes(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
        limit, length = quantizer.limit, kernel.rows.length
        if plan.format.is_integer:
            for cause, explanation, rounding in OTHER_ROUNDINGS:
                yield Mistake(cause, explanation, run=partial(faulty, rounding=rounding))
            explanation = f"The largest value was mapped to {limit + 1:g}, not {limit:g}"
            yield Mistake("wrong_scale", explanation, run=partial(run, limit=limit + 1))
        if symmetric:
            explanation = "The scale came from the largest value, not the largest magnitude"
            yield Mistake("wrong_scale", explanation, run=partial(faulty, magnitude=np.positive))
            yield Mistake("wrong_scale", "The inverse of the scale was returned", run=lambda: _inverted(*run()))
        for kept in shortened_lengths(length):
            explanation = f"The scale came from only the first {kept} of {length} values"
            yield Mistake("dropped_k_range", explanation, run=partial(faulty, kept=kept))

    def reference() -> tuple[np.ndarray, ...]:
        return shaped(kernel.reference(quantizer.in_float64, all_inputs()))

    roles, expression = _SYMMETRIC if symmetric else _ASYMMETRIC, partial(quantizer.expression, kernel.rows, inputs)
    return Call(plan, run, reference, None, roles, routes, mistakes, expression=expression)


@dataclass(frozen=True)
class _Quantizer:
    format: Format
    limit: float  # the code of a row's largest value
    symmetric: bool
    per_tensor: bool  # the tensor's extremes are inputs, and stand for each row's
    divides: bool  # x by the scale; otherwise it multiplies by an inverse
    scale: str  # the "product" of the range and 1 / limit, their "quotient", or the "inverse" of limit / range

    def kernel(self, rows: Rows, operands: dict[str, Any], chip: Chip) -> RowKernel:
        p = RowProgram(vector_unit(chip), rows.length)
        z = p.input(format_of(operands["x"], "x"))
        if (smooth := operands.get("smooth")) is not None:
            extent = Extent.ELEMENT if smooth.shape == rows.shape else Extent.COLUMN
            z = p.mul(z, p.input(format_of(smooth, "smooth"), extent))
        if self.per_tensor:
            high, low = (p.copy(p.input(FLOAT64, Extent.ALL)) for _ in range(2))
            peak = p.apply(VectorUnit.maximum, p.apply(VectorUnit.abs, high), p.apply(VectorUnit.abs, low))
        elif self.symmetric:
            peak = p.largest(p.apply(VectorUnit.abs, z))
        else:
            high, low = p.largest(p.copy(z)), p.smallest(p.copy(z))
        codes, *statistics = self._symmetric(p, z, peak) if self.symmetric else self._asymmetric(p, z, high, low)
        p.output(codes, self.format, saturating_steps(self.format))
        for each in statistics:
            p.output(each)
        return RowKernel(rows, p)

    def _symmetric(self, p: RowProgram, z: Slot, peak: Slot) -> tuple[Slot, ...]:
        inverse = p.divide(self.limit, peak)
        scale = p.divide(1, inverse) if self.scale == "inverse" else self._scale(p, peak, self.limit)
        return p.divide(z, scale) if self.divides else p.mul(z, inverse), scale

    def _asymmetric(self, p: RowProgram, z: Slot, high: Slot, low: Slot) -> tuple[Slot, ...]:
        scale = self._scale(p, p.sub(high, low), 2 * self.limit + 1)
        if not self.divides:
            scale = p.apply(VectorUnit.maximum, scale, _SMALLEST_SCALE)
        offset = p.sub(self.limit, p.divide(high, scale))
        return p.add(p.divide(z, scale) if self.divides else p.mul(z, p.divide(1, scale)), offset), scale, offset

    def _scale(self, p: RowProgram, span: Slot, steps: float) -> Slot:
        return p.mul(span, 1 / steps) if self.scale == "product" else p.divide(span, steps)

    def expression(self, rows: Rows, inputs: dict[str, Any], result: str) -> Expression | None:
        if self.per_tensor or isinstance(smooth := inputs.get("smooth"), ChosenRows):
            return None
        z = operand("x", inputs["x"], rows)
        z = z if smooth is None else (z * operand("smooth", smooth, rows, "scale")).named("the smoothed x")
        if self.symmetric:
            span, steps = LARGEST.of(abs(z), "the largest magnitude", "scale"), self.limit
        else:
            high = LARGEST.of(z, "the largest value")
            span, steps = high - SMALLEST.of(z, "the smallest value"), 2 * self.limit + 1
        terms = {"scales": (span / number(steps, "the range of the codes", "scale")).named("the scale", "scale")}
        terms["codes"] = z / terms["scales"]
        if not self.symmetric:
            terms["offsets"] = (self.limit - high / terms["scales"]).named("the offset", "zero point")
            terms["codes"] += terms["offsets"]
        return Expression.along(rows, terms[result], result == "codes")

    def in_float64(
        self,
        x: Any,
        smooth: Any = 1,
        high: Any = None,
        low: Any = None,
        magnitude: Any = np.abs,
        kept: int | None = None,
        rounding: Any = np.positive,
    ) -> tuple[np.ndarray, ...]:
        """With unrounded codes, so that they give x back. The last three parameters are for mistakes."""
        z = x * smooth
        seen = z[:, :kept] if high is None else np.hstack([high, low]).repeat(len(z), 0)
        if self.symmetric:
            scale = magnitude(seen).max(1, keepdims=True) / self.limit
            return rounding(np.where(scale == 0, 0, z / scale)), scale
        high, low = seen.max(1, keepdims=True), seen.min(1, keepdims=True)
        scale = np.maximum((high - low) / (2 * self.limit + 1), _SMALLEST_SCALE)
        offset = self.limit - high / scale
        return rounding(z / scale + offset), scale, offset


@lru_cache(maxsize=512)
def _plan(
    signatures: tuple[Any, ...], format: Format, symmetric: bool, per_tensor: bool, limit: float, chip: Chip
) -> tuple[Plan, _Quantizer, RowKernel]:
    operands, kernels = {name: Operand(shape, dtype) for name, shape, dtype in signatures}, chip.vector
    if format not in kernels.quantized_formats:
        raise invalid(
            f"dtype is {format}, but dynamic_quant on {chip} gives {', '.join(map(str, kernels.quantized_formats))}"
        )
    if not (symmetric or format.is_integer):
        raise invalid(f"the asymmetric form gives int8 or int4, got {format}")
    if limit and (format.is_integer or not 0 < limit <= format.max_value):
        raise invalid(
            f"dst_type_max must be 0, or for an 8-bit float at most its largest value; got {limit} for {format}"
        )
    claims = (kernels.claim("dynamic_quant_divides"),)
    plan = float32_plan("dynamic_quant", chip, operands, FLOAT32, roundings=3, claims=claims, approximate=True)
    plan = replace(plan, format=format, output_steps=saturating_steps(format))
    scale = "product" if symmetric or kernels.dynamic_quant_divides else "quotient"
    quantizer = _Quantizer(
        format, limit or format.max_value, symmetric, per_tensor, kernels.dynamic_quant_divides, scale
    )
    return plan, quantizer, quantizer.kernel(Rows.along(plan.shape, -1), operands, chip)


def _smoothing(x: np.ndarray, smooth: np.ndarray, group_ends: Any) -> Any:
    """One row, or one for each of x's."""
    if group_ends is None:
        if smooth.shape != x.shape[-1:]:
            raise invalid(f"smooth must have one value per column, shape {x.shape[-1:]}, got {smooth.shape}")
        return smooth
    ends, rows = as_array(group_ends, "group_ends"), x.size // x.shape[-1]
    if ends.ndim != 1 or ends.dtype.kind not in "iu" or smooth.shape != (len(ends), x.shape[-1]):
        raise invalid(
            f"group_ends must be integers, and smooth [groups, {x.shape[-1]}]; got {ends.dtype} of shape {ends.shape}, "
            f"and shape {smooth.shape}"
        )
    counts: np.ndarray = np.diff(ends.astype(np.int64), prepend=0)
    if (counts < 0).any() or counts.sum() != rows:
        raise invalid(f"group_ends must rise to x's {rows} rows, as np.cumsum(sizes) does; got {ends}")
    groups = np.arange(len(ends), dtype=np.min_scalar_type(len(ends)))
    return ChosenRows(smooth, groups.repeat(counts).reshape(x.shape[:-1]))


def _extremes(x: np.ndarray, smooth: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """Of all of `x * smooth`, in float64. Rounding keeps the order, so it can come after."""
    columns = np.stack([each.reference(x, tuple(range(x.ndim - 1))) for each in (reduce_max, reduce_min)])
    with np.errstate(all="ignore"):
        candidates = columns if smooth is None else columns * widen(smooth)
    return {"high": np.array(candidates.max()), "low": np.array(candidates.min())}


def _inverted(codes: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    with np.errstate(all="ignore"):
        return codes, 1 / scales
