"""Weight-only quantisation: the vector unit rebuilds 16-bit weights, and the cube multiplies those."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from cubesim.engine.vector_math import VectorUnit, apply, vector_unit
from cubesim.errors import invalid
from cubesim.formats.arrays import allocate, format_of
from cubesim.formats.catalog import FLOAT32, FLOAT64, Format
from cubesim.formats.convert import cast, convert_code, widen
from cubesim.formats.tiles import ALL, Tile, part, small_tiles
from cubesim.jit.elementwise import elementwise
from cubesim.jit.values import Value
from cubesim.ops.matmul.mmad import mmad
from cubesim.ops.plan import Call
from cubesim.ops.precision import Steps, narrowing
from cubesim.ops.quant.operands import NOTHING, ONE, ROLES, Operands, with_vector_claims
from cubesim.ops.vector.call import allocate_for, float_format, in_float64, operand_steps


def scale_weights(operands: Operands, format: Format | None) -> Call:
    chip, working, bias = operands.plan.chip, format_of(operands.a, "a"), operands.bias
    format = float_format(format, working)
    if bias is not None and format_of(bias, "bias").is_integer:
        raise invalid(f"with {working} a, bias must hold floats, got {bias.dtype}")
    steps = {name: operand_steps(each.values, name, working) for name, each in operands.scales.items()}
    plan = replace(
        operands.plan,
        format=format,
        operand_steps={**operands.plan.operand_steps, **steps},
        output_steps=narrowing(FLOAT32, format, chip),
        claims=with_vector_claims(operands.plan),
        notes=(f"b is dequantised to {working} before the product",),
    )
    batch_axes = len(plan.shape) - 2
    batches = [x.shape[:-2] for x in (operands.b, *(each.values for each in operands.scales.values()))]
    weights_shape = (*np.broadcast_shapes((1,) * batch_axes, *batches), plan.shape[-1])

    def products(format: Format, casts: Steps) -> np.ndarray:
        scales = {name: replace(each, values=cast(each.values, working)) for name, each in operands.scales.items()}
        rounded, step = replace(operands, scales=scales), partial(apply, _on_device, vector_unit(chip, working))
        out, start = allocate(plan.shape, format), None if bias is None else cast(bias, FLOAT32)
        # What shares the weights is the inner loop, so that each is dequantised once.
        for own in small_tiles(weights_shape, batch_axes, weight=operands.a.shape[-1]):
            block = (*(ALL if n == 1 else each for n, each in zip(weights_shape[:-1], own, strict=False)), ALL, own[-1])
            a, b = operands.factors(block)[0], _weights(rounded, block, working, step)
            for tile in small_tiles(out[block].shape, batch_axes + 1):
                c = None if start is None else part(part(start, block), tile)
                acc = mmad(part(a, (*tile[:-1], ALL)), part(b, (*tile[:-2], ALL, tile[-1])), c, chip=chip)
                elementwise(convert_code, (FLOAT32, casts, format), [acc], out[block][tile])
        return out

    def reference(a: np.ndarray) -> np.ndarray:
        return a @ _weights(operands, operands.whole(), FLOAT64, _in_numpy) + (0 if bias is None else widen(bias))

    return Call(
        plan,
        lambda: products(format, plan.output_steps),
        lambda: in_float64(reference, operands.a),
        lambda: products(FLOAT32, ()),
        ROLES,
    )


def _weights(operands: Operands, tile: Tile, format: Format, step: Callable[..., object]) -> np.ndarray:
    """The tile's columns of b, filled in by `step([b, offset, scale], out)` on arrays [..., groups, k, n]."""
    b = operands.factors(tile)[1]
    terms = [
        operands.scales[name].select(tile[:-2], tile[-1]) if name in operands.scales else absent.reshape(1, 1)
        for name, absent in (("b_offset", NOTHING), ("b_scale", ONE))
    ]
    out = allocate_for((*np.broadcast_shapes(*(x.shape[:-2] for x in (b, *terms))), *b.shape[-2:]), format, [b])
    size = operands.group_size or max(b.shape[-2], 1)
    whole, rest = divmod(b.shape[-2], size)
    for first, count, length in ((0, whole, size), (whole, 1, rest)):
        if count and length:
            ks, groups = slice(first * size, first * size + count * length), slice(first, first + count)
            source, target = (x[..., ks, :].reshape(*x.shape[:-2], count, length, x.shape[-1]) for x in (b, out))
            step([source, *(part(x, (groups, ALL))[..., None, :] for x in terms)], target)
    return out


def _on_device(unit: VectorUnit, weight: Value, offset: Value, scale: Value) -> Value:
    return unit.mul(unit.add(weight, offset), scale)


def _in_numpy(inputs: list[np.ndarray], out: np.ndarray) -> None:
    weight, offset, scale = map(widen, inputs)
    np.multiply(weight + offset, scale, out=out)
