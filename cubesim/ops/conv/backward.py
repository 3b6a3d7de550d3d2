"""aclnnConvolutionBackward."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cubesim.engine.arithmetic import REFERENCE, Recipe
from cubesim.engine.im2col import Sliding, correlate, correlate_transposed, correlate_weights
from cubesim.errors import invalid
from cubesim.formats.arrays import allocate, as_array, format_of
from cubesim.formats.blocks import blocks, round_up
from cubesim.formats.catalog import FLOAT32, FLOAT64, Format, get_format
from cubesim.formats.convert import cast, convert, convert_code, widen
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.jit.elementwise import elementwise
from cubesim.ops.conv.forward import by_group
from cubesim.ops.conv.geometry import Attributes, Geometry, geometry
from cubesim.ops.conv.precision import compute_format, order_claims, tie_rule
from cubesim.ops.conv.products import bias_gradient_products, conv_products, weight_gradient_products
from cubesim.ops.conv.variants import conv_mistakes, conv_roles, reversed_batch, reversed_channels, taps_added_narrow
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import (
    HALVES,
    WIDE_FLOATS,
    Cube,
    CubeMathType,
    get_cube_math_type,
    launched,
    narrowing,
    require_format,
)
from cubesim.ops.products import Factor, Product
from cubesim.ops.traits import Arguments, Roles, Route, Routes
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

    output = None if out_dtype is None else get_format(out_dtype, "out_dtype")
    require_format("out_dtype", output or FLOAT32, (FLOAT32, *HALVES), "conv_backward")
    arrays = {"grad_output": dy, "x": x, "w": w}
    backward = _Backward(arrays, formats, shapes, input_shape, bool(transposed), math_type, chip, output)
    gradients = Gradients(backward.dx, backward.dw, backward.dbias)
    if only is not None:
        return getattr(gradients, only)()
    calls = [gradient() if wanted else None for gradient, wanted in zip(gradients, output_mask, strict=True)]
    claims = dict.fromkeys(claim for call in calls if call for claim in call.plan.claims)
    return Call(
        replace((calls[0] or backward.dx()).plan, claims=tuple(claims)),
        lambda: Gradients(*(call and call.run() for call in calls)),
        lambda: Gradients(*(call and call.reference() for call in calls)),
        roles=Roles(outputs=Gradients._fields, selector="only"),
    )


@dataclass(frozen=True)
class _Backward:
    """Checked operands, with a method that gives each gradient's call."""

    arrays: dict[str, np.ndarray]  # with their batch axes
    formats: dict[str, Format]
    shapes: Geometry
    input_shape: tuple[int, ...]  # as given
    transposed: bool
    math_type: CubeMathType
    chip: Chip
    output: Format | None

    def dx(self) -> Call:
        dy, x, w, shapes = self.arrays["grad_output"], self.arrays["x"], self.arrays["w"], self.shapes
        names = ("grad_output", "w")
        cube = self._cube(names).writing(self._compute_format(), self._output_format("x"))

        def compute(recipe: Recipe, sliding: Sliding) -> np.ndarray:
            out, weights = allocate(x.shape, recipe.format), by_group(w, shapes.groups)
            if out.size and self.transposed:
                correlate(recipe, sliding, dy, weights, None, out)
            elif out.size:
                correlate_transposed(recipe, sliding, dy, weights.swapaxes(1, 2), None, out)
            return out.reshape(self.input_shape)

        channels, taps = dy.shape[1] // shapes.groups, math.prod(shapes.kernel)
        plan = cube.plan(
            "conv_backward",
            self.input_shape,
            channels * taps,
            names,
            padded_k=round_up(channels, cube.recipe.arithmetic.group or 1) * taps,
            claims=order_claims(shapes, not self.transposed),
        )

        def routes(plan: Plan, arguments: Arguments) -> Iterator[Route]:
            yield from reversed_channels("grad_output", 1 if self.transposed else 0, arguments)
            if not self.transposed:
                sliding, weights = shapes.sliding(cube.unit.channel_block), by_group(w, shapes.groups).swapaxes(1, 2)
                yield from taps_added_narrow(cube.recipe, sliding, dy, weights, None, x.shape, plan)

        return self._call(plan, cube, names, compute, routes, partial(conv_products, transposed=not self.transposed))

    def dw(self) -> Call:
        # The array that is read through im2col, and the one with a value per window.
        names = ("grad_output", "x") if self.transposed else ("x", "grad_output")
        windowed, per_window = (self.arrays[name] for name in names)
        cube, shape = self._cube(names).writing(FLOAT32, self._output_format("w")), self.shapes.weight

        def compute(recipe: Recipe, sliding: Sliding) -> np.ndarray:
            out = allocate(shape, recipe.format)
            return correlate_weights(recipe, sliding, windowed, per_window, out) if out.size else out

        positions = len(per_window) * math.prod(per_window.shape[2:])
        plan = cube.plan("conv_backward", shape, positions, names, claims=(_WEIGHT_ORDER,))
        routes = partial(self._batch_routes, _Backward.dw, False)
        return self._call(plan, cube, names, compute, routes, weight_gradient_products)

    def dbias(self) -> Call:
        dy, format = self.arrays["grad_output"], self._output_format("w")
        steps, terms = narrowing(FLOAT32, format, self.chip), len(dy) * math.prod(dy.shape[2:])
        plan = Plan(
            "conv_backward", self.chip, dy.shape[1:2], format, output_steps=steps, depth=terms,
            roundings=terms.bit_length(), claims=(_BIAS_ORDER,),
        )  # fmt: skip

        def run() -> np.ndarray:
            sums = _channel_sums(dy, FLOAT32, lambda rows: reduce_sum.prepare(rows, chip=self.chip).run())
            return convert(sums, *steps, to=format)

        roles = Roles(summands=("grad_output",), axes=("channel",))
        reference = partial(_channel_sums, dy, FLOAT64, lambda rows: rows.sum(-1))
        routes = partial(self._batch_routes, _Backward.dbias, True)
        return Call(plan, run, reference, None, roles, routes, products=partial(bias_gradient_products, dy))

    def _batch_routes(
        self, gradient: Callable[["_Backward"], Call], rounds_terms: bool, plan: Plan, arguments: Arguments
    ) -> Iterator[Route]:
        def image_by_image() -> np.ndarray:
            total = np.zeros(plan.shape, plan.format.dtype)
            for image in blocks(len(self.arrays["x"]), 1):
                arrays = self.arrays | {name: self.arrays[name][image] for name in ("grad_output", "x")}
                term = gradient(replace(self, arrays=arrays)).reference()
                total = cast(widen(total) + (widen(cast(term, plan.format)) if rounds_terms else term), plan.format)
            return total

        yield from reversed_batch(plan, arguments)
        if plan.format in HALVES and len(self.arrays["x"]) > 1:
            name = f"images added in {plan.format}, as by torch on a CPU without oneDNN"
            yield Route(name, run=image_by_image, if_followed=True)

    def _compute_format(self) -> Format:
        return compute_format(self.math_type, *self.formats.values())

    def _output_format(self, name: str) -> Format:
        return self.output or launched(self.formats[name])

    def _cube(self, names: tuple[str, str]) -> Cube:
        sources = self.formats[names[0]], self.formats[names[1]]
        return Cube.set_up(self.chip, sources, self._compute_format(), tie_rule(self.math_type))

    def _call(
        self,
        plan: Plan,
        cube: Cube,
        names: tuple[str, str],
        compute: Callable[[Recipe, Sliding], np.ndarray],
        routes: Routes,
        products: Callable[[Geometry, Factor, Factor], Iterator[Product]],
    ) -> Call:
        recipe, sliding = cube.recipe, self.shapes.sliding(cube.unit.channel_block)
        left, right = Factor(self.arrays[names[0]], recipe.a_steps), Factor(self.arrays[names[1]], recipe.b_steps)
        return Call(
            plan,
            lambda: compute(recipe, sliding),
            lambda: compute(REFERENCE, sliding),
            lambda: compute(recipe.raw, sliding),
            conv_roles(self.shapes.rank, names),
            routes,
            partial(conv_mistakes, self.shapes, sliding, partial(compute, recipe)),
            products=lambda: products(self.shapes, left, right),
        )


def _channel_sums(dy: np.ndarray, format: Format, row_sums: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Lay a few channels at a time out as rows of `format`, and sum those."""
    sums, length = allocate(dy.shape[1:2], format), len(dy) * math.prod(dy.shape[2:])
    for channels in blocks(len(sums), max(_SUMMED_AT_ONCE // (length or 1), 1)):
        some = dy.swapaxes(0, 1)[channels]
        terms = allocate(some.shape, format)
        elementwise(convert_code, (format_of(dy, "grad_output"), (), format), [some], terms)
        sums[channels] = row_sums(terms.reshape(len(some), length))
    return sums
