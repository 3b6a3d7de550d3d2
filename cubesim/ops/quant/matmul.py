"""Quantised matmul: narrow operands on the cube, scales on the vector unit or in Fixpipe."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cubesim.engine.vector_math import VectorUnit, apply, vector_unit
from cubesim.errors import as_integer, invalid
from cubesim.formats.arguments import check_broadcasts_to
from cubesim.formats.arrays import allocate, as_array, bits_of, format_of
from cubesim.formats.catalog import (
    BFLOAT16,
    E4M3,
    E5M2,
    FLOAT16,
    FLOAT32,
    HIFLOAT8,
    INT4,
    INT8,
    INT32,
    UINT8,
    Format,
    get_format,
)
from cubesim.formats.convert import cast, widen
from cubesim.formats.tiles import ALL, Tile, part, small_tiles
from cubesim.hardware.chip import INTEGER_KINDS
from cubesim.hardware.lookup import ChipLike
from cubesim.jit.values import Value
from cubesim.ops.matmul.mmad import mmad
from cubesim.ops.plan import Call, Operator
from cubesim.ops.precision import narrowing
from cubesim.ops.quant.fixpipe import fixpipe
from cubesim.ops.quant.operands import NOTHING, ROLES, Operands, Scales, as_scales, or_one, with_vector_claims
from cubesim.ops.quant.weights import scale_weights
from cubesim.ops.vector.call import (
    float_format,
    in_float64,
    operand_steps,
    vector_chip,
)

_PARTNERS = {
    **dict.fromkeys((INT8, FLOAT16, BFLOAT16), (INT8, INT4)),
    **dict.fromkeys((E4M3, E5M2), (E4M3, E5M2)),
    INT4: (INT4,),
    HIFLOAT8: (HIFLOAT8,),
}


@Operator
def quant_matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    a_scale: Any = None,
    b_scale: Any = None,
    b_offset: Any = None,
    group_size: int | None = None,
    block_size: int | None = None,
    scale_unit: str | None = None,
    chip: ChipLike = "910b",
    out_dtype: Any = None,
) -> Call:
    """`a @ b` of quantised operands, dequantised as the device does. Batch axes broadcast.

    int8 x int8, int8 x int4, int4 x int4 and the 950's 8-bit floats give `acc * b_scale * a_scale + bias`, each step
    in float32, cast to `out_dtype` (float16 by default). An int32 bias starts the accumulator instead.
    `scale_unit="fixpipe"` applies `b_scale`, numbers or packed words, on the way out of the cube.
    A float16 or bfloat16 `a` multiplies `(b + b_offset) * b_scale`, computed in a's type.

    A scale is one value, or one per row of `a` or column of `b`. With `group_size` it may change along K, as
    [m, groups] or [groups, n]; `block_size` rows or columns (by default `group_size`) may then share a value.
    """
    a, b, chip = as_array(a, "a"), as_array(b, "b"), vector_chip(chip)
    bias = None if bias is None else as_array(bias, "bias")
    product = mmad.plan(a, _placeholder(b.shape, _cube_format(format_of(a, "a"), format_of(b, "b"))), chip=chip)
    group_size = None if group_size is None else as_integer(group_size, "group_size", 1)
    block_size = group_size if block_size is None else as_integer(block_size, "block_size", 1)
    given = {"a_scale": a_scale, "b_scale": b_scale, "b_offset": b_offset}
    scales = {
        name: as_scales(x, name, a if name == "a_scale" else b, product.shape[:-2], group_size, block_size)
        for name, x in given.items()
        if x is not None
    }
    grouped = any(each.grouped for each in scales.values())
    if bias is not None:
        check_broadcasts_to(bias.shape, "bias", product.shape)
    format = None if out_dtype is None else get_format(out_dtype, "out_dtype")
    steps = {name: operand_steps(each.values, name) for name, each in scales.items()}
    steps |= {} if bias is None or bias.dtype == INT32.dtype else {"bias": operand_steps(bias, "bias")}
    plan = replace(product, operator="quant_matmul", operand_steps=steps)
    operands = Operands(a, b, bias, scales, group_size if grouped else None, plan)
    in_fixpipe = _uses_fixpipe(scale_unit, scales, format)
    if a.itemsize == 1:
        return _scale_results(operands, format, in_fixpipe)
    if in_fixpipe or a_scale is not None:
        raise invalid(f"with {a.dtype} a, only b is scaled, on the vector unit; a_scale and Fixpipe take no part")
    return scale_weights(operands, format)


def _scale_results(operands: Operands, format: Format | None, in_fixpipe: bool) -> Call:
    plan, chip, scales = operands.plan, operands.plan.chip, operands.scales
    start, bias = _split_bias(operands)
    if "b_offset" in scales:
        raise invalid(f"b_offset needs float16 or bfloat16 a, got {operands.a.dtype}; fold it into the bias")
    on_vector = (
        bias is not None
        or "a_scale" in scales
        or (not in_fixpipe and (bool(scales) or format not in (None, plan.format)))
    )
    if on_vector:
        format = float_format(format, FLOAT16)
    format = format or (FLOAT16 if in_fixpipe else plan.format)

    def through_fixpipe(acc: np.ndarray, scale: np.ndarray | None) -> Call:
        param, scale = (scale, None) if scale is not None and _holds_words(scale) else (None, scale)
        return fixpipe.prepare(acc, FLOAT16 if on_vector else format, scale=scale, param=param, chip=chip)

    if in_fixpipe:
        if operands.group_size:
            raise invalid("Fixpipe scales a finished sum, so its scales cannot change along K; use scale_unit='vector'")
        acc = _placeholder(plan.shape, plan.format)
        stage = through_fixpipe(acc, operands.scales_by_group("b_scale", operands.whole())[0]).plan
        steps = {**plan.operand_steps, "b_scale": stage.operand_steps.get("scale", ())}
        claims = plan.claims + stage.claims
        plan = replace(plan, operand_steps=steps, output_steps=stage.output_steps, claims=claims, notes=stage.notes)
    if on_vector:
        claims = with_vector_claims(plan)
        plan = replace(plan, output_steps=plan.output_steps + narrowing(FLOAT32, format, chip), claims=claims)
    roundings = plan.roundings + len(operands.groups()) * (len(scales) + 1) * (on_vector or in_fixpipe)
    plan = replace(plan, format=format, roundings=roundings)
    unit = vector_unit(chip)

    def accumulate(tile: Tile, group: slice) -> np.ndarray:
        a, b = operands.factors(tile, group)
        b = widen(b, INT8) if b.dtype == INT4.dtype != a.dtype else b
        return mmad(a, b, None if start is None else part(start, tile), chip=chip)

    def fill(out: np.ndarray, tile: Tile) -> None:
        casts = narrowing(FLOAT32, format_of(out, "out"), chip)
        a_scales, b_scales = (operands.scales_by_group(name, tile) for name in ("a_scale", "b_scale"))
        addend = NOTHING if bias is None else part(bias, tile)
        if operands.group_size:
            total = allocate(out.shape, FLOAT32)
            for i, group in enumerate(operands.groups()):
                inputs = [accumulate(tile, group), or_one(b_scales[i]), or_one(a_scales[i]), total if i else NOTHING]
                apply(_add_group, unit, inputs, total)
            apply(VectorUnit.add, unit, [total, addend], out, casts)
            return
        acc, b_scale = accumulate(tile, ALL), b_scales[0]
        if in_fixpipe:
            acc, b_scale = through_fixpipe(acc, b_scale).run(), None
        if on_vector:
            apply(_dequantise, unit, [acc, or_one(b_scale), or_one(a_scales[0]), addend], out, casts)
        else:
            bits_of(out)[...] = bits_of(acc)

    def run(format: Format) -> np.ndarray:
        out = allocate(plan.shape, format)
        for tile in small_tiles(plan.shape, len(plan.shape) - 2):
            fill(out[tile], tile)
        return out

    def reference() -> np.ndarray:
        whole, total = operands.whole(), np.zeros(plan.shape)
        a_scales, b_scales = (operands.scales_by_group(name, whole) for name in ("a_scale", "b_scale"))
        for group, a_scale, b_scale in zip(operands.groups(), a_scales, b_scales, strict=True):
            acc = np.matmul(*map(widen, operands.factors(whole, group))) + (0 if start is None else start)
            if in_fixpipe:
                acc = cast(acc, INT32) if plan.kind in INTEGER_KINDS else acc
                acc, b_scale = through_fixpipe(acc, b_scale).reference(), None
            total += acc * widen(or_one(b_scale)) * widen(or_one(a_scale))
        return total if bias is None else total + widen(bias)

    accumulators = None if in_fixpipe else partial(run, FLOAT32 if on_vector else format)
    return Call(plan, partial(run, format), lambda: in_float64(reference), accumulators, ROLES)


def _dequantise(unit: VectorUnit, acc: Value, b_scale: Value, a_scale: Value, bias: Value) -> Value:
    return acc * b_scale * a_scale + bias


def _add_group(unit: VectorUnit, acc: Value, b_scale: Value, a_scale: Value, total: Value) -> Value:
    return total + acc * (a_scale * b_scale)


def _cube_format(a: Format, b: Format) -> Format:
    """The format in which b enters the cube."""
    if b not in _PARTNERS.get(a, ()):
        raise invalid(
            f"a is {a} and b is {b}; quant_matmul takes int8, float16 or bfloat16 x int8 or int4, int4 x int4, "
            "and 8-bit floats on the 950"
        )
    return a if b.is_integer else b


def _split_bias(operands: Operands) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The bias as (the accumulator's first value, the last addend), one of which is None."""
    bias = operands.bias
    if bias is None or not format_of(bias, "bias").is_integer:
        return None, bias
    if operands.group_size or operands.plan.format != INT32:
        raise invalid(f"bias must hold floats unless the sum is one int32 accumulator, got {bias.dtype}")
    if bias.dtype != INT32.dtype:
        raise invalid(f"bias must be int32, which starts the accumulator, or a float type, got {bias.dtype}")
    return bias, None


def _uses_fixpipe(scale_unit: str | None, scales: dict[str, Scales], format: Format | None) -> bool:
    if scale_unit not in (None, "vector", "fixpipe"):
        raise invalid(f"scale_unit must be 'vector' or 'fixpipe', got {scale_unit!r}")
    packed = [name for name, each in scales.items() if _holds_words(each.values)]
    for name in packed:
        # torch hands words over as int64, but a list of whole numbers is int64 too.
        if name != "b_scale" or scale_unit == "vector" or (not scale_unit and scales[name].values.dtype == np.int64):
            raise invalid(
                f"{name} holds 64-bit integers; pass floats, or packed words as b_scale with scale_unit='fixpipe'"
            )
    return scale_unit == "fixpipe" if scale_unit else bool(packed) or format in (INT8, UINT8)


def _holds_words(x: np.ndarray) -> bool:
    return x.dtype in (np.uint64, np.int64)


def _placeholder(shape: tuple[int, ...], format: Format) -> np.ndarray:
    """An array to plan with, which takes no memory."""
    return np.broadcast_to(np.zeros((), format.dtype), shape)
