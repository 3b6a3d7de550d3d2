"""Kernels that write a as a few digits, each an integer as narrow as the weights, and leave the weights as they are.

The 910B's stock operators do so for int8 by int4, and for 16-bit a with few rows, as in decoding.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from cubesim.engine.arithmetic import Recipe
from cubesim.engine.dense import multiply
from cubesim.engine.vector_math import VectorUnit, apply, vector_unit
from cubesim.errors import invalid
from cubesim.formats.arrays import allocate
from cubesim.formats.blocks import Chunk, chunks, in_blocks, part
from cubesim.formats.catalog import FLOAT16, FLOAT32, INT8, INT32, Format, Rounding
from cubesim.formats.convert import cast, widen
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Evidence
from cubesim.jit.values import Value
from cubesim.ops.matmul.product import PlannedProduct
from cubesim.ops.precision import HALVES, Cube, narrowing
from cubesim.ops.quant.digits import INT4_UNITS, INT8_FIRST, INT8_SECOND, LANES, expand
from cubesim.ops.quant.operands import NOTHING, Operands, Scales, holds_words
from cubesim.ops.quant.param import SHORT_SCALE_STEPS, short_scales
from cubesim.ops.quant.pipeline import Pipeline, Request, reference, steps_claim, with_claims
from cubesim.ops.quant.weights import plan_weight_only
from cubesim.ops.vector.call import float_format
from cubesim.ops.vector.reductions import reduce_sum

_MOST_ROWS, _LONGEST_K, _MOST_COLUMNS = 64, 13696, 32000
_EIGHT, _ZERO = np.array(8, np.int8), np.array(0, np.float32)


def stock_kernel_expands(request: Request) -> bool:
    """Whether the stock operator takes one of these kernels."""
    (a, b), b_scale = request.formats, request.scale("b_scale")
    if not request.chip.matmul.expands_activations or not b.is_integer or a == b or b_scale is None:
        return False
    if a == INT8:
        return request.scale_unit != "vector" and _can_split(request)
    (k, n), size = request.b[0][-2:], request.group_size
    if request.output not in (None, *HALVES) or len(request.b[0]) > 2 or b_scale[0][-1] == 1 < n:
        return False
    rows = math.prod(request.a[0][:-1])
    if b == INT8:
        return size is None and rows <= _MOST_ROWS and k % 32 == n % 32 == 0
    return size is not None and size in (64, 128) and rows <= size // 8 and k % size == n % 64 == 0


def plan_expansion(request: Request, product: PlannedProduct) -> Pipeline:
    a, b = request.formats
    if not b.is_integer or a == b:
        raise invalid(f"kernel='expanded' is for a that is wider than its integer weights, got {a} and {b}")
    cube = Cube.set_up(request.chip, (INT8, INT8))  # int4 sums are as exact as int8 ones
    plan = cube.plan("quant_matmul", product.plan.shape, product.plan.depth)
    planner = _plan_split if a == INT8 else _plan_digits
    return planner(request, replace(product, plan=plan, recipe=cube.recipe))


# 16-bit a


@dataclass(frozen=True)
class ExpandedActivations(Pipeline):
    """Each row of a, or each group of a row, is divided by its largest value and written as digits."""

    working: Format
    int4: bool

    def chunks(self, operands: Operands) -> Iterator[Chunk]:
        """Some rows at a time for their digits, and of those some columns for the sums of every digit and group."""
        *outer, n = operands.shape
        sums = 8 * len(operands.groups())
        for rows in chunks(tuple(outer), weight=8 * operands.a.shape[-1]):
            count = math.prod(each.stop - each.start for each in rows)
            yield from ((*rows, columns) for (columns,) in chunks((n,), weight=count * sums))

    def fill(self, operands: Operands, chunk: Chunk, out: np.ndarray) -> None:
        a, b = operands.factors(chunk)
        size = operands.group_size
        x = in_blocks(a, size) if size else a[..., None, :]  # [..., rows, groups, size]
        weights = in_blocks(b, size, -2) if size else b[..., None, :, :]
        chip, groups = self.plan.chip, x.shape[-2]
        unit, addend = vector_unit(chip), operands.addend(chunk)
        digits, largest = expand(unit, x, self.int4)
        sums = _digit_sums(self.recipe, digits, weights, out.shape)
        row_sums = _row_sums(x, chip).swapaxes(-2, -3) if "b_offset" in operands.scales else _ZERO
        scale, offset = self._by_group(operands, "b_scale", chunk), self._by_group(operands, "b_offset", chunk)
        factors = [largest.swapaxes(-2, -3), row_sums, offset, scale]
        if groups == 1 and not self.int4:
            addend = addend[..., None, :, :] if addend.ndim > 2 else addend
            apply(_int8_row, unit, [*sums, *factors, addend], out[..., None, :, :], self.casts(out))
            return
        terms = apply(_int4_group if self.int4 else _int8_group, unit, sums + factors, allocate(sums[0].shape, FLOAT32))
        total = terms[..., 0, :, :]
        with np.errstate(all="ignore"):
            for group in range(1, groups):
                total += terms[..., group, :, :]
        apply(VectorUnit.add, unit, [total, addend], out, self.casts(out))

    def _by_group(self, operands: Operands, name: str, chunk: Chunk) -> np.ndarray:
        if name not in operands.scales:
            return operands.scale(name, chunk)
        values = operands.scales[name].select(chunk[:-2], chunk[-1])[..., None, :]
        return values if values.dtype == self.working.dtype else cast(values, self.working)


def _plan_digits(request: Request, product: PlannedProduct) -> ExpandedActivations:
    plan, (working, b), (k, n) = plan_weight_only(request, product), request.formats, request.b[0][-2:]
    kernel = "the vendor's kernel for few rows"
    if b != INT8:
        claim = steps_claim(kernel, Evidence.ASSUMED, "its digits are from source; the sum over groups is not")
    elif k > _LONGEST_K or n > _MOST_COLUMNS or request.group_size:
        claim = steps_claim(kernel, Evidence.ASSUMED, "at this shape the device takes a similar kernel")
    else:
        claim = steps_claim(kernel)
    plan = replace(
        with_claims(plan, claim),
        output_steps=tuple(request.chip.cast(step.format, Rounding.AWAY) for step in plan.output_steps),
        roundings=8,
        notes=(f"a is expanded into {'two int8' if b == INT8 else 'three int4'} digits, and b is not dequantised",),
    )
    return ExpandedActivations(plan, product.recipe, working, b != INT8)


def _digit_sums(recipe: Recipe, digits: np.ndarray, b: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Each digit's product with b, as [..., groups, rows, columns]. They are one product, so that b is read once."""
    count, *batch, rows, groups, size = digits.shape
    by_group = digits.transpose(*range(1, len(batch) + 1), -2, 0, -3, -1).reshape(*batch, groups, count * rows, size)
    sums = multiply(recipe, by_group, b, None, allocate((*shape[:-2], groups, count * rows, shape[-1]), INT32))
    return [sums[..., i * rows : (i + 1) * rows, :] for i in range(count)]


@np.errstate(all="ignore")
def _row_sums(x: np.ndarray, chip: Chip) -> np.ndarray:
    """Runs of 64 are added to each other, in halves if the row is long, and the 64 results as a tree."""
    x = cast(x, FLOAT32)
    if x.shape[-1] >= 4096:
        *runs, tail = np.split(x, range(LANES, x.shape[-1] + 1, LANES), -1)
        while half := len(runs) // 2:
            runs = [runs[i] + runs[half + i] for i in range(half)] + runs[2 * half :]
        x = np.concatenate([runs[0], tail], -1)
    return reduce_sum.prepare(x, keepdims=True, order="lanes", chip=chip).run()


def _int8_group(
    unit: VectorUnit, first: Value, second: Value, largest: Value, row_sum: Value, offset: Value, scale: Value
) -> Value:
    product = first * float(1 / INT8_FIRST) + second * float(1 / INT8_SECOND)
    return (product * largest + row_sum * offset) * scale


def _int8_row(unit: VectorUnit, *values: Value) -> Value:
    """A row that is one group, and then its bias."""
    return unit.add(_int8_group(unit, *values[:-1]), values[-1])


def _int4_group(unit: VectorUnit, *values: Value) -> Value:
    *digits, largest, row_sum, offset, scale = values
    first, second, third = (digit * float(1 / size) for digit, size in zip(digits, INT4_UNITS, strict=True))
    return row_sum * (scale * offset) + (first + second + third) * scale * largest


# int8 a


@dataclass(frozen=True)
class SplitActivations(Pipeline):
    """a is `16 * high + low + 8`. Fixpipe scales each half's sums to float16, where the groups are added."""

    def chunks(self, operands: Operands) -> Iterator[Chunk]:
        *outer, n = operands.shape
        for rows in chunks(tuple(outer), weight=operands.a.shape[-1]):
            count = math.prod(each.stop - each.start for each in rows)
            yield from ((*rows, columns) for (columns,) in chunks((n,), weight=4 * count))

    def fill(self, operands: Operands, chunk: Chunk, out: np.ndarray) -> None:
        (a, b), chip, rows = operands.factors(chunk), self.plan.chip, out.shape[-2]
        # One more row, of eights, gives the correction that the caller did not.
        eights = np.broadcast_to(_EIGHT, (*a.shape[:-2], 1, a.shape[-1]))
        stacked = np.concatenate([a >> 4, (a & 15) - _EIGHT, eights], -2)
        batch, columns = out.shape[:-2], out.shape[-1]
        sums, halves = allocate((*batch, 2 * rows + 1, columns), INT32), allocate((*batch, 2 * rows, columns), FLOAT16)
        scales, own_correction = _short(operands), np.zeros((*batch, 1, columns))
        for i, group in enumerate(operands.groups()):
            multiply(self.recipe, stacked[..., group], b[..., group, :], None, sums)
            scale = scales.scale("b_scale", chunk, i)
            apply(_add_scaled, vector_unit(chip, FLOAT16), [sums[..., :-1, :], scale, halves if i else NOTHING], halves)
            own_correction += sums[..., -1:, :] * scale
        correction = operands.scale("correction", chunk) if "correction" in operands.scales else own_correction
        terms = [halves[..., :rows, :], halves[..., rows:, :], correction, operands.scale("a_scale", chunk)]
        apply(_join_halves, vector_unit(chip), [*terms, operands.addend(chunk)], out, self.casts(out))

    def reference(self, operands: Operands) -> np.ndarray:
        out = reference(operands)
        if "correction" in operands.scales:  # it stands for the product of a row of eights, whether or not it is that
            *batch, _, n = operands.shape
            b_scale = {name: each for name, each in operands.scales.items() if name == "b_scale"}
            eights = np.broadcast_to(_EIGHT, (1, operands.a.shape[-1]))
            exact = reference(Operands(eights, operands.b, None, b_scale, operands.group_size, (*batch, 1, n)))
            with np.errstate(all="ignore"):
                for chunk in chunks(out.shape):
                    excess = widen(operands.scale("correction", chunk)) - part(exact, chunk)
                    out[chunk] += excess * widen(operands.scale("a_scale", chunk))
        return out


def _can_split(request: Request) -> bool:
    a_scale = request.scale("a_scale")
    if request.scale("b_offset") or (a_scale and a_scale[0][-2] > 1) or (request.bias and not request.has_float_bias):
        return False
    return request.output is None or not request.output.is_integer


def _plan_split(request: Request, product: PlannedProduct) -> SplitActivations:
    if not _can_split(request):
        raise invalid("the kernel that splits int8 a takes no b_offset, int32 bias, integer output or a_scale along K")
    format, steps = float_format(request.output, FLOAT16), request.rounding_steps()
    if (b_scale := request.scale("b_scale")) is not None:
        steps["b_scale"] = () if holds_words(b_scale[1]) else SHORT_SCALE_STEPS
    plan = replace(
        with_claims(product.plan, steps_claim("QuantBatchMatmulV4")),
        format=format,
        operand_steps=steps,
        output_steps=narrowing(FLOAT32, format, request.chip),
        roundings=6,
        notes=("a is split into two int4 halves, whose scaled sums are rounded to float16",),
    )
    return SplitActivations(plan, product.recipe)


def _short(operands: Operands) -> Operands:
    """With b_scale as Fixpipe reads it."""
    if "b_scale" not in operands.scales:
        return operands
    values, lines = operands.scales["b_scale"]
    return replace(operands, scales={"b_scale": Scales(short_scales(values), lines)})


def _add_scaled(unit: VectorUnit, acc: Value, scale: Value, total: Value) -> Value:
    return unit.add(total, unit.round(acc * scale))


def _join_halves(unit: VectorUnit, high: Value, low: Value, correction: Value, a_scale: Value, bias: Value) -> Value:
    return (high * 16 + low + correction) * a_scale + bias
