"""Weight-only quantisation: the vector unit rebuilds 16-bit weights, and the cube multiplies those."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from cubesim.engine.dense import multiply
from cubesim.engine.vector_math import VectorUnit, apply, vector_unit
from cubesim.errors import invalid
from cubesim.formats.blocks import ALL, Chunk, chunks, part
from cubesim.formats.catalog import FLOAT16, FLOAT32, Format
from cubesim.formats.convert import cast
from cubesim.jit.values import Value
from cubesim.ops.matmul.product import PlannedProduct
from cubesim.ops.plan import Plan
from cubesim.ops.precision import narrowing
from cubesim.ops.quant.operands import NOTHING, ONE, Operands, holds_words
from cubesim.ops.quant.pipeline import Pipeline, Request, steps_claim, with_claims
from cubesim.ops.vector.call import allocate_for, float_format


@dataclass(frozen=True)
class RebuiltWeights(Pipeline):
    working: Format  # a's

    def chunks(self, operands: Operands) -> Iterator[Chunk]:
        """Chunks of the weights, each with all the rows that meet it, so that none is rebuilt twice."""
        batch_axes = len(operands.shape) - 2
        batches = [x.shape[:-2] for x in (operands.b, *(each.values for each in operands.scales.values()))]
        batch = np.broadcast_shapes((1,) * batch_axes, *batches) if batch_axes else ()
        for *own, columns in chunks((*batch, operands.shape[-1]), batch_axes, weight=operands.a.shape[-1]):
            yield (*(ALL if extent == 1 else each for extent, each in zip(batch, own, strict=True)), ALL, columns)

    def fill(self, operands: Operands, chunk: Chunk, out: np.ndarray) -> None:
        start = None if operands.bias is None else cast(part(operands.bias, chunk), FLOAT32)
        multiply(self.recipe, operands.factors(chunk)[0], self._weights(operands, chunk), start, out)

    def _weights(self, operands: Operands, chunk: Chunk) -> np.ndarray:
        chip, b, k = self.plan.chip, operands.factors(chunk)[1], operands.b.shape[-2]
        offset, scale = (
            cast(operands.scales[name].select(chunk[:-2], chunk[-1]), self.working)
            if name in operands.scales
            else absent.reshape(1, 1)
            for name, absent in (("b_offset", NOTHING), ("b_scale", ONE))
        )
        batch = np.broadcast_shapes(b.shape[:-2], offset.shape[:-2], scale.shape[:-2])
        weights = allocate_for((*batch, *b.shape[-2:]), self.working, [b])
        # The vector unit has no bfloat16 arithmetic, so those weights are computed in float32 and then cast.
        computed = FLOAT16 if self.working == FLOAT16 else FLOAT32
        unit, casts = vector_unit(chip, computed), narrowing(computed, self.working, chip)
        size = operands.group_size or max(k, 1)
        whole, rest = divmod(k, size)
        for first, count, length in ((0, whole, size), (whole, 1, rest)):  # the whole groups, then a short last one
            if count and length:
                ks, groups = slice(first * size, first * size + count * length), slice(first, first + count)
                codes, target = (x[..., ks, :].reshape(*x.shape[:-2], count, length, x.shape[-1]) for x in (b, weights))
                terms = [part(x, (groups, ALL))[..., None, :] for x in (offset, scale)]
                apply(_rebuild, unit, [codes, *terms], target, casts)
        return weights


def plan_weight_only(request: Request, product: PlannedProduct) -> Plan:
    """Check a call whose a is 16-bit, and plan all but its kernel."""
    working = request.formats[0]
    has_words = any(holds_words(dtype) for _, (_, dtype) in request.scales)
    if has_words or request.scale_unit == "fixpipe" or request.scale("a_scale"):
        raise invalid(f"with {working} a, only b is scaled, on the vector unit; a_scale and Fixpipe take no part")
    if request.bias and not request.has_float_bias:
        raise invalid(f"with {working} a, bias must hold floats, got {request.bias[1]}")
    format = float_format(request.output, working)
    return replace(
        product.plan,
        operator="quant_matmul",
        format=format,
        operand_steps=request.rounding_steps(working),
        output_steps=narrowing(FLOAT32, format, request.chip),
    )


def plan_rebuilt_weights(request: Request, product: PlannedProduct) -> RebuiltWeights:
    plan, working = plan_weight_only(request, product), request.formats[0]
    claims = [steps_claim("the vendor's general kernel")]
    if request.kernel == "stock":
        claims.append(request.chip.matmul.claim("expands_activations"))
    plan = replace(with_claims(plan, *claims), notes=(f"b is dequantised to {working} before the product",))
    recipe = replace(product.recipe, output_steps=plan.output_steps, output_format=plan.format)
    return RebuiltWeights(plan, recipe, working)


def _rebuild(unit: VectorUnit, code: Value, offset: Value, scale: Value) -> Value:
    return unit.mul(unit.add(code, offset), scale)
