"""aclnnConvolutionBackward."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cubesim.engine.arithmetic import Recipe
from cubesim.engine.blocking import up
from cubesim.engine.im2col import correlate, correlate_transposed, correlate_weights
from cubesim.errors import invalid
from cubesim.formats.arrays import allocate, as_array, format_of
from cubesim.formats.catalog import FLOAT32, FLOAT64, Format, get_format
from cubesim.formats.convert import convert, convert_code
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.jit.elementwise import elementwise
from cubesim.ops.conv.forward import by_group
from cubesim.ops.conv.geometry import Attributes, geometry
from cubesim.ops.conv.precision import compute_format, order_claims, tie_rule
from cubesim.ops.conv.variants import IMAGE_AXES, input_gradient_routes, misread_filter, reversed_batch
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import HALVES, WIDE_FLOATS, Cube, get_cube_math_type, launched, narrowing, require_format
from cubesim.ops.traits import Roles
from cubesim.ops.vector.reductions import reduce_sum

_WEIGHT_ORDER = Claim("K order of dw", "image, output position", Evidence.ASSUMED, "the 910B is not deterministic here")
_BIAS_ORDER = Claim("order of dbias", "a binary tree in float32", Evidence.ASSUMED)
_SUMMED_AT_ONCE = 1 << 21


class Gradients(NamedTuple):
    """Those that were not asked for are None."""

    dx: Any
    dw: Any
    dbias: Any


@Operator
def conv_backward(
    grad_output: Any,
    x: Any,
    w: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
    output_padding: Any = 0,
    output_mask: tuple[bool, bool, bool] = (True, True, True),
    only: str | None = None,
    cube_math_type: int | str = 0,
    chip: ChipLike = "910b",
    out_dtype: Any = None,
) -> Call:
    """The gradients `(dx, dw, dbias)` of a 1-D to 3-D convolution, by default with the dtypes of `x`, `w` and `w`.

    `output_mask` says which to compute. With `only="dx"`, "dw" or "dbias", the result is that one array.
    """
    dy, x, w = as_array(grad_output, "grad_output"), as_array(x, "x"), as_array(w, "w")
    chip, math_type = get_chip(chip), get_cube_math_type(cube_math_type)
    formats = {name: format_of(array, name) for name, array in (("grad_output", dy), ("x", x), ("w", w))}
    for name, format in formats.items():
        require_format(name, format, WIDE_FLOATS, "conv_backward")
    if not 3 <= w.ndim <= 5:
        raise invalid(f"w must have 3 to 5 axes, got shape {w.shape}")
    if only not in (None, *Gradients._fields):
        raise invalid(f"only must be one of {', '.join(Gradients._fields)}, got {only!r}")
    if not isinstance(output_mask, tuple | list) or len(output_mask) != 3:
        raise invalid(f"output_mask must be three booleans, got {output_mask!r}")
    input_shape = x.shape
    if x.ndim == dy.ndim == w.ndim - 1:
        x, dy = x[None], dy[None]
    attributes = Attributes.parse(w.ndim - 2, stride, padding, dilation, groups, transposed, output_padding)
    shapes = geometry(x.shape, w.shape, attributes, chip)
    if dy.shape != shapes.output:
        raise invalid(f"grad_output must have the convolution's output shape {shapes.output}, got {dy.shape}")

    compute, hf32 = compute_format(math_type, *formats.values()), tie_rule(math_type)
    output = None if out_dtype is None else get_format(out_dtype, "out_dtype")
    input_format, weight_format = output or launched(formats["x"]), output or launched(formats["w"])
    require_format("out_dtype", weight_format, (FLOAT32, *HALVES), "conv_backward")
    input_cube = Cube.set_up(chip, (formats["grad_output"], formats["w"]), compute, hf32)
    input_cube = input_cube.writing(compute, input_format)
    # The array that is read through im2col, and the one with a value per window.
    windowed, per_window = ("grad_output", "x") if transposed else ("x", "grad_output")
    weight_cube = Cube.set_up(chip, (formats[windowed], formats[per_window]), compute, hf32).writing(
        FLOAT32, weight_format
    )
    sliding = shapes.sliding(input_cube.unit.channel_block)

    def input_gradient(recipe: Recipe) -> np.ndarray:
        out, weights = allocate(x.shape, recipe.format), by_group(w, shapes.groups)
        if out.size and transposed:
            correlate(recipe, sliding, dy, weights, None, out)
        elif out.size:
            correlate_transposed(recipe, sliding, dy, weights.swapaxes(1, 2), None, out)
        return out.reshape(input_shape)

    def weight_gradient(recipe: Recipe) -> np.ndarray:
        out = allocate(w.shape, recipe.format)
        windows, factors = (dy, x) if transposed else (x, dy)
        return correlate_weights(recipe, sliding, windows, factors, out) if out.size else out

    bias_steps = narrowing(FLOAT32, weight_format, chip)
    per_channel = len(dy) * math.prod(dy.shape[2:])

    def bias_gradient() -> np.ndarray:
        sums = _channel_sums(dy, FLOAT32, lambda terms: reduce_sum(terms, chip=chip))
        return convert(sums, *bias_steps, to=weight_format)

    taps = math.prod(shapes.kernel)
    channels = dy.shape[1] // shapes.groups
    slots = up(channels, input_cube.recipe.arithmetic.group or 1) * taps
    positions = len(x) * math.prod((x if transposed else dy).shape[2:])
    plans = (
        input_cube.plan(
            "conv_backward", input_shape, channels * taps, ("grad_output", "w"), slots=slots,
            claims=order_claims(shapes, not transposed),
        ),
        weight_cube.plan("conv_backward", w.shape, positions, (windowed, per_window), claims=(_WEIGHT_ORDER,)),
        Plan(
            "conv_backward", chip, dy.shape[1:2], weight_format, output_steps=bias_steps, depth=per_channel,
            roundings=per_channel.bit_length(), claims=(_BIAS_ORDER,),
        ),
    )  # fmt: skip
    axes = IMAGE_AXES[shapes.rank]
    calls = Gradients(
        Call.of_recipe(plans[0], input_cube.recipe, input_gradient)._replace(
            roles=Roles(factors=("grad_output", "w"), axes=axes), routes=input_gradient_routes, mistakes=misread_filter
        ),
        Call.of_recipe(plans[1], weight_cube.recipe, weight_gradient)._replace(
            roles=Roles(factors=(windowed, per_window), axes=("filter", *axes)), routes=reversed_batch
        ),
        Call(
            plans[2],
            bias_gradient,
            lambda: _channel_sums(dy, FLOAT64, lambda terms: terms.sum(-1)),
            roles=Roles(summands=("grad_output",), axes=("channel",)),
            routes=reversed_batch,
        ),
    )
    if only is not None:
        return getattr(calls, only)
    wanted = [call if flag else None for call, flag in zip(calls, output_mask, strict=True)]
    claims = dict.fromkeys(claim for call in wanted if call for claim in call.plan.claims)
    return Call(
        replace(plans[0], claims=tuple(claims)),
        lambda: Gradients(*(call and call.run() for call in wanted)),
        lambda: Gradients(*(call and call.reference() for call in wanted)),
        roles=Roles(outputs=Gradients._fields),
    )


def _channel_sums(dy: np.ndarray, format: Format, row_sums: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Lay a few channels at a time out as rows of `format`, and sum those."""
    sums, length = allocate(dy.shape[1:2], format), len(dy) * math.prod(dy.shape[2:])
    count = max(_SUMMED_AT_ONCE // (length or 1), 1)
    for first in range(0, len(sums), count):
        some = dy.swapaxes(0, 1)[first : first + count]
        terms = elementwise(
            convert_code, (format_of(dy, "grad_output"), (), format), [some], allocate(some.shape, format)
        )
        sums[first : first + count] = row_sums(terms.reshape(len(some), length))
    return sums
