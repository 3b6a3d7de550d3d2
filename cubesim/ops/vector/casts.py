"""Casts and the MX quantiser, as operators. Their float64 reference is the input itself."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.blocks import in_blocks
from cubesim.formats.catalog import (
    BFLOAT16,
    E1M2,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    Format,
    Rounding,
    get_format,
    get_rounding,
)
from cubesim.formats.convert import cast_formula, cast_settings, convert, widen
from cubesim.formats.mx import BLOCK_SIZE, MXArray, get_element_format, prepare_mx_quantize
from cubesim.formats.rounding import Conversion
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.hardware.parameters import get_hf32_rounding
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.traits import Arguments, Mistake, Roles, nothing
from cubesim.ops.vector.call import ElementwiseKernel, rounded_to
from cubesim.ops.vector.elementwise import rounded_once
from cubesim.ops.vector.expressions import SUM, Expression, operand, step
from cubesim.ops.vector.rowwise import Rows

_DETERMINED = Roles(determined=True)
LOOKALIKES = {FLOAT16: BFLOAT16, BFLOAT16: FLOAT16, E4M3: E5M2, E5M2: E4M3, E2M1: E1M2, E1M2: E2M1}
_OTHER_ROUNDINGS = {
    Rounding.EVEN: ("rounding_mode", "rounded with ties to even"),
    Rounding.AWAY: ("rounding_mode", "rounded with ties away from zero"),
    Rounding.TRUNCATE: ("truncated_output", "truncated"),
    Rounding.FLOOR: ("truncated_output", "rounded down"),
    Rounding.CEIL: ("truncated_output", "rounded up"),
    Rounding.ODD: ("rounding_mode", "rounded to odd"),
}


@Operator
def cast(
    x: Any, dtype: Any, *, rounding: str | None = None, saturate: bool | None = None, chip: ChipLike = "910b"
) -> Call:
    """Convert `x` to `dtype` with one rounding, as the vector unit's Cast does.

    `rounding` defaults to the format's usual mode: "away" for hifloat8, "truncate" for e8m0, otherwise "even".

    Floats overflow to Inf (e4m3fn to NaN). With `saturate=True`, or on a saturating chip, overflow and Inf give the
    largest value and NaN gives 0. The 4-bit floats always saturate; float32 and float64 never do. Zero keeps its sign
    where it has one. Integers saturate; with `saturate=False` they keep the low bits of finite values. NaN gives 0
    either way.
    """
    x, saturate = as_array(x, "x"), None if saturate is None else bool(saturate)
    mode = None if rounding is None else get_rounding(rounding)
    plan, kernel = _plan_cast(x.shape, x.dtype, get_format(dtype), mode, saturate, get_chip(chip))
    return Call(plan, partial(kernel.run, x), partial(_unrounded, x), None, _DETERMINED, nothing, _cast_mistakes)


@lru_cache(maxsize=512)
def _plan_cast(
    shape: tuple[int, ...], dtype: np.dtype, format: Format, mode: Rounding | None, saturate: bool | None, chip: Chip
) -> tuple[Plan, ElementwiseKernel]:
    if saturate is None and chip.saturate:
        saturate = True
    settings = cast_settings(get_format(dtype, "the dtype of x"), format, mode, saturate)
    plan = Plan("cast", chip, shape, format, output_steps=() if format.is_integer else (Conversion(*settings[1:]),))
    return plan, ElementwiseKernel(cast_formula, settings, shape, format)


@Operator
def to_hf32(x: Any, *, chip: ChipLike = "910b", rounding: str | None = None) -> Call:
    """The float32 values that the cube multiplies in HF32 mode: 11 fraction bits on the 910B, 10 on the 950.

    `rounding` is "even" (the default, unless the chip overrides it), "away" (as matmul does) or "truncate" (as the
    vendor's convolution golden does). Inf and NaN pass unchanged. Wider input is first rounded to float32.
    """
    x, chip = as_array(x, "x"), get_chip(chip)
    mode = chip.mmad_hf32_rounding if rounding is None else get_hf32_rounding(rounding, "rounding")
    if format_of(x, "x").is_integer:
        raise invalid(f"x must hold floats, got {x.dtype}")
    steps = Conversion(FLOAT32), chip.hf32(mode)
    plan = Plan("to_hf32", chip, x.shape, FLOAT32, output_steps=steps, claims=(chip.claim("hf32_fraction_bits"),))
    run = partial(convert, x, *steps, to=FLOAT32)
    return Call(plan, run, partial(_unrounded, x), roles=_DETERMINED, mistakes=_hf32_mistakes)


@Operator
def mx_quantize(
    x: Any,
    dtype: Any,
    *,
    axis: int = -1,
    block_size: int = BLOCK_SIZE,
    scale_alg: int = 0,
    rounding: str = "even",
    dst_type_max: float = 0,
    max_low_bound: float = 0,
    chip: ChipLike = "950",
) -> Call:
    """Quantise `x` to e4m3fn, e5m2, e2m1 or e1m2 in blocks along `axis`, as the 950's aclnnDynamicMxQuant does.

    The result is an `MXArray`. `scale_alg` 0 is the OCP rule, which may clip a block's largest value. 1 (8-bit types)
    rounds the scale up instead, taking that value as at least `max_low_bound`. 2 (e2m1) rounds it up past
    `dst_type_max`: 6 to 12, or 0 for 6. `rounding` is "even", or for 4-bit types also "away" or "floor". A block with
    Inf or NaN gets scale byte 255 and zero elements. float64 is first rounded to float32.
    """
    x, chip = as_array(x, "x"), get_chip(chip)
    if not chip.has("mxfp8"):
        raise invalid(f"only the 950 has mx_quantize, got {chip}")
    _, run = prepare_mx_quantize(x, dtype, axis, block_size, scale_alg, rounding, dst_type_max, max_low_bound)
    plan = Plan("mx_quantize", chip, x.shape, get_element_format(dtype))
    expression = partial(_mx_expression, x, run)
    return Call(plan, run, partial(_unrounded, x), roles=_DETERMINED, mistakes=_mx_mistakes, expression=expression)


def _mx_expression(x: np.ndarray, run: Callable[[], MXArray], result: str) -> Expression | None:
    """Of the elements, if the blocks are whole. Each is a row."""
    right = run()
    axis, size, limit = right.axis, right.block_size, right.format.max_value
    if result != "elements" or x.shape[axis] % size:
        return None
    rows = Rows((*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :]), (axis + 1,))
    scales = np.expand_dims(right.block_scales().view(E8M0.dtype), axis + 1)
    # As a statistic of one value, it is solved for.
    scale = SUM.of(operand("the scale", scales, Rows(rows.kept, rows.axes), "scale"), "the block's scale", "scale")
    scaled = operand("x", x.reshape(rows.shape), rows) / scale
    return Expression.along(rows, step(np.clip, scaled, -limit, limit))


def _unrounded(x: np.ndarray, *_: Any, **__: Any) -> np.ndarray:
    return convert(x, to=FLOAT64)


# Some of their options refuse float64 input.
cast.unquantized = mx_quantize.unquantized = _unrounded


def _other_roundings(modes: tuple[Rounding, ...], used: Rounding) -> Iterator[Mistake]:
    for mode in modes:
        if mode is not used:
            cause, words = _OTHER_ROUNDINGS[mode]
            yield Mistake(cause, f"The values were {words}", {"rounding": mode})


def _cast_mistakes(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
    format, x = plan.format, as_array(arguments["x"], "x")

    def after(change: Callable[[np.ndarray], np.ndarray]) -> Callable[[], np.ndarray]:
        options = {"rounding": arguments["rounding"], "saturate": plan.chip.saturate or arguments["saturate"]}
        return partial(rounded_once, format, change, x, **options)

    yield from _other_roundings(tuple(_OTHER_ROUNDINGS), get_rounding(arguments["rounding"] or format.usual_rounding))
    yield Mistake("saturated_output", "Values out of range were clamped", {"saturate": True})
    if format.is_integer:
        yield Mistake("saturated_output", "Values out of range wrapped around", {"saturate": False})
        half_up = after(lambda x: np.floor(x + 0.5))
        yield Mistake("rounding_mode", "A half was added and the sum rounded down, so ties go up", run=half_up)
    else:
        yield Mistake("saturated_output", "Values out of range were not clamped", {"saturate": False})
        flushed = after(lambda x: x * (abs(x) >= 2.0**format.min_exponent))
        yield Mistake("operand_precision", f"Values below the normal range of {format} were flushed", run=flushed)
    for between in (FLOAT16, BFLOAT16):
        if between not in (format, format_of(x, "x")):
            explanation = f"The values were rounded to {between} on the way"
            yield Mistake("output_precision", explanation, run=after(partial(rounded_to, between)))
    yield from _other_formats(format, lambda other: cast.prepare(**{**arguments, "dtype": other}).run())


def _other_formats(format: Format, run: Callable[[Format], np.ndarray]) -> Iterator[Mistake]:
    if other := LOOKALIKES.get(format):
        yield Mistake("operand_format", f"The bits are those of {other}", run=lambda: run(other).view(format.dtype))


def _hf32_mistakes(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
    step = plan.output_steps[-1]
    for mistake in _other_roundings((Rounding.EVEN, Rounding.AWAY, Rounding.TRUNCATE), step.rounding):
        yield mistake._replace(cause="hf32_rule")


def _mx_mistakes(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
    if plan.format.bits == 4:
        yield from _other_roundings((Rounding.EVEN, Rounding.AWAY, Rounding.FLOOR), get_rounding(arguments["rounding"]))

    def with_scales(change: Callable[[np.ndarray, np.ndarray, int], np.ndarray]) -> MXArray:
        """`change` takes the right scales' exponents, each block's largest magnitude, and their axis."""
        right, x = mx_quantize.prepare(**arguments).run(), widen(as_array(arguments["x"], "x"), FLOAT32)
        axis, size = right.axis, right.block_size
        exponents = change(right.block_scales() - 127.0, in_blocks(abs(x), size, axis).max(axis + 1), axis)
        scales = np.nan_to_num(exponents + 127).clip(0, 254).astype(np.uint8)
        x = x / widen(scales.view(E8M0.dtype), FLOAT32).take(np.arange(x.shape[axis]) // size, axis)
        elements = cast.prepare(x, right.dtype, rounding=arguments["rounding"], saturate=True).run()
        return MXArray.from_block_scales(elements, scales, axis, size)

    def shared(times: int, own: np.ndarray, _: np.ndarray, axis: int) -> np.ndarray:
        return in_blocks(own + 127, times, axis).max(axis + 1).take(np.arange(own.shape[axis]) // times, axis) - 127

    for times in (2, 4):
        run = partial(with_scales, partial(shared, times))
        yield Mistake("wrong_attribute", f"Each {times} blocks shared one scale", run=run)
    limit = plan.format.max_value
    for words, rule in {
        f"that of the largest magnitude over {limit:g}": lambda _, peaks, axis: np.floor(np.log2(peaks / limit)),
        "rounded to the nearest": lambda _, peaks, axis: np.rint(np.log2(peaks)) - np.floor(np.log2(limit)),
        "one too high": lambda own, *_: own + 1,
        "one too low": lambda own, *_: own - 1,
    }.items():
        yield Mistake("wrong_scale", f"Each scale's exponent was {words}", run=partial(with_scales, rule))

    def flushed() -> MXArray:
        right = mx_quantize.prepare(**arguments).run()
        return replace(right, elements=convert(right.elements, Conversion(right.format, flush=True), to=right.format))

    yield Mistake("output_precision", "Subnormal elements were flushed to zero", run=flushed)

    def with_other_exponents(change: int) -> MXArray:
        right = mx_quantize.prepare(**arguments).run()
        return MXArray.from_block_scales(
            right.elements, right.block_scales() + np.int8(change).view(np.uint8), right.axis, right.block_size
        )

    for change in (1, -1):
        explanation = f"The scales were stored with an exponent bias of {127 + change}"
        yield Mistake("wrong_scale", explanation, run=partial(with_other_exponents, change))
    usual = {"dst_type_max": 0, "max_low_bound": 0}
    if arguments["scale_alg"]:
        yield Mistake("wrong_scale", "The scales were rounded down (scale_alg 0)", usual | {"scale_alg": 0})
    elif plan.format.bits == 8 or plan.format.exponent_bits == 2:
        other = 1 if plan.format.bits == 8 else 2
        yield Mistake("wrong_scale", f"The scales were rounded up (scale_alg {other})", {"scale_alg": other})
