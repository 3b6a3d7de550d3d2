"""Both operands quantised: the cube sums their products, and Fixpipe or the vector unit scales the sums."""

import math
from dataclasses import dataclass, replace

import numpy as np

from cubesim.engine.dense import multiply
from cubesim.engine.fixpipe import Stages, write_out
from cubesim.engine.vector_math import VectorUnit, apply, vector_unit
from cubesim.errors import invalid
from cubesim.formats.arrays import allocate, bits_of
from cubesim.formats.blocks import Chunk, ceil_div, part
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8, Format
from cubesim.jit.values import Value
from cubesim.ops.matmul.product import PlannedProduct
from cubesim.ops.precision import HALVES, narrowing
from cubesim.ops.quant.fixpipe import fixpipe
from cubesim.ops.quant.operands import NOTHING, ONE, Operands, holds_words
from cubesim.ops.quant.param import pack_quant_param, short_scales
from cubesim.ops.quant.pipeline import (
    Pipeline,
    Request,
    fixpipe_scale,
    placeholder,
    reference,
    steps_claim,
    with_claims,
)
from cubesim.ops.vector.call import float_format


@dataclass(frozen=True)
class ScaledSums(Pipeline):
    fixpipe_format: Format | None  # what Fixpipe writes, if it applies b_scale
    on_vector_unit: bool

    @property
    def accumulator_format(self) -> Format | None:
        if self.fixpipe_format:
            return None
        return FLOAT32 if self.on_vector_unit else self.plan.format

    def fill(self, operands: Operands, chunk: Chunk, out: np.ndarray) -> None:
        chip, (a, b) = self.plan.chip, operands.factors(chunk)
        start = part(operands.bias, chunk) if operands.bias is not None and operands.has_integer_bias else None
        if not self.on_vector_unit and not self.fixpipe_format:
            multiply(self.recipe, a, b, start, out)
            return
        sums, unit = allocate(out.shape, self.recipe.format), vector_unit(chip)
        if operands.group_size:
            total = allocate(out.shape, FLOAT32)
            for i, group in enumerate(operands.groups()):
                multiply(self.recipe, a[..., group], b[..., group, :], None, sums)
                scales = operands.scale("b_scale", chunk, i), operands.scale("a_scale", chunk, i)
                apply(_add_group, unit, [sums, *scales, total if i else NOTHING], total)
            apply(VectorUnit.add, unit, [total, operands.addend(chunk)], out, self.casts(out))
            return
        multiply(self.recipe, a, b, start, sums)
        b_scale = operands.scale("b_scale", chunk)
        if self.fixpipe_format:
            sums, b_scale = self._through_fixpipe(sums, b_scale, self.fixpipe_format), ONE
        if self.on_vector_unit:
            terms = [sums, b_scale, operands.scale("a_scale", chunk), operands.addend(chunk)]
            apply(_dequantise, unit, terms, out, self.casts(out))
        else:
            bits_of(out)[...] = bits_of(sums)

    def _through_fixpipe(self, sums: np.ndarray, b_scale: np.ndarray, format: Format) -> np.ndarray:
        if holds_words(b_scale.dtype) or format not in HALVES:
            return fixpipe.prepare(sums, format, chip=self.plan.chip, **fixpipe_scale(b_scale)).run()
        # The usual case skips packing the scales into words, which costs as much as a decoding step's product.
        stages, casts = Stages(scale=short_scales(b_scale)), self.plan.output_steps[:1]
        return write_out(sums, stages, False, casts, allocate(sums.shape, format))

    def reference(self, operands: Operands) -> np.ndarray:
        if not self.fixpipe_format:
            return reference(operands)
        shifts = self.plan.chip.fixpipe_shifts and self.recipe.format == INT32
        return reference(operands, out_dtype=self.fixpipe_format, shifts=shifts)


def plan_scaled_sums(request: Request, product: PlannedProduct) -> ScaledSums:
    chip, format, accumulator = request.chip, request.output, product.plan.format
    if request.scale("b_offset"):
        raise invalid(f"b_offset needs float16 or bfloat16 a, got {request.a[1]}; fold it into the bias")
    if request.bias and not request.has_float_bias:
        if request.group_size or accumulator != INT32:
            raise invalid(f"bias must hold floats unless the sum is one int32 accumulator, got {request.bias[1]}")
        if request.bias_format != INT32:
            raise invalid(f"bias must be int32, which starts the accumulator, or a float type, got {request.bias[1]}")
    in_fixpipe = _uses_fixpipe(request, accumulator)
    after_fixpipe = request.has_float_bias or request.scale("a_scale") is not None
    on_vector_unit = after_fixpipe or (not in_fixpipe and (bool(request.scales) or format not in (None, accumulator)))
    format = float_format(format, FLOAT16) if on_vector_unit else format or (FLOAT16 if in_fixpipe else accumulator)
    plan = replace(product.plan, operator="quant_matmul", format=format, operand_steps=request.rounding_steps())

    fixpipe_format = None
    if in_fixpipe:
        if request.group_size:
            raise invalid("Fixpipe scales a finished sum, so its scales cannot change along K; use scale_unit='vector'")
        fixpipe_format = FLOAT16 if on_vector_unit else format
        shape, dtype = request.scale("b_scale") or ((), FLOAT32.dtype)
        shape = (*shape[:-1], plan.shape[-1]) if shape and shape[-1] > 1 else shape
        one = pack_quant_param(1, signed=format != UINT8) if holds_words(dtype) else np.float32(1)
        sums, scale = placeholder((plan.shape, accumulator.dtype)), fixpipe_scale(np.broadcast_to(one, shape))
        stage = fixpipe.plan(sums, fixpipe_format, chip=chip, **scale)
        steps = {**plan.operand_steps, "b_scale": stage.operand_steps.get("scale", ())}
        claims = plan.claims + stage.claims
        plan = replace(plan, operand_steps=steps, output_steps=stage.output_steps, claims=claims, notes=stage.notes)
    if on_vector_unit:
        plan = with_claims(plan, steps_claim("the vendor's kernels"))
        plan = replace(plan, output_steps=plan.output_steps + narrowing(FLOAT32, format, chip))
    if on_vector_unit or in_fixpipe:
        groups = ceil_div(plan.depth, request.group_size) if request.group_size else 1
        plan = replace(plan, roundings=plan.roundings + groups * (len(request.scales) + 1))
    return ScaledSums(plan, product.recipe, fixpipe_format, on_vector_unit)


def _uses_fixpipe(request: Request, accumulator: Format) -> bool:
    if request.scale_unit:
        return request.scale_unit == "fixpipe"
    b_scale = request.scale("b_scale")
    if request.output in (INT8, UINT8) or (b_scale and holds_words(b_scale[1])):
        return True
    is_static = b_scale and not (request.scale("a_scale") or request.has_float_bias or request.group_size)
    if request.kernel == "catlass" or not b_scale or not is_static or accumulator != INT32:
        return False
    if request.output == BFLOAT16:
        return request.chip.fixpipe_scales_any_float and math.prod(b_scale[0]) == 1
    return request.output in (None, FLOAT16)


def _dequantise(unit: VectorUnit, acc: Value, b_scale: Value, a_scale: Value, bias: Value) -> Value:
    return acc * b_scale * a_scale + bias


def _add_group(unit: VectorUnit, acc: Value, b_scale: Value, a_scale: Value, total: Value) -> Value:
    return total + acc * (a_scale * b_scale)
