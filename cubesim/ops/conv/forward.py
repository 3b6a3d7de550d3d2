"""aclnnConvolution, forward."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from cubesim.engine.arithmetic import REFERENCE, Recipe
from cubesim.engine.im2col import Sliding, correlate
from cubesim.errors import invalid
from cubesim.formats.arrays import allocate, as_array
from cubesim.formats.blocks import round_up
from cubesim.formats.catalog import BFLOAT16, FLOAT32, Format, get_format
from cubesim.formats.convert import convert
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.ops.conv.geometry import Attributes, Geometry, geometry
from cubesim.ops.conv.precision import beyond_aclnn, check_formats, compute_format, order_claims, tie_rule
from cubesim.ops.conv.products import conv_products
from cubesim.ops.conv.variants import conv_mistakes, conv_roles, forward_routes, padding_mistakes
from cubesim.ops.matmul.product import Signature, signature
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import HALVES, Cube, CubeMathType, Steps, as_start, get_cube_math_type, narrowing, promote
from cubesim.ops.products import Factor, Product
from cubesim.ops.traits import Arguments, Mistake

_WHOLE_INPUT_NOTE = "The kernel covers the input, so the device runs a matmul, with matmul's K order and HF32 ties."
_LONG_STRIDE_NOTE = "The device runs this as a matmul without HF32. That path seems to drop a bias; cubesim adds it."
_LONG_STRIDE = 64
_PLAIN_ORDER = Claim("K order", "channel, tap", Evidence.SOURCE, "rerouted to matmul")
_POINTWISE_LIMIT = 65536


@dataclass(frozen=True)
class Request:
    """A convolution call without its data. Shapes include the batch axis."""

    x: Signature
    w: Signature
    bias: Signature | None
    attributes: Attributes
    math_type: CubeMathType
    chip: Chip
    output: Format | None
    unbatched: bool
    reroute: bool

    def check(self) -> tuple[Geometry, tuple[Format, Format], Format | None]:
        """The shapes, and the formats of the operands and of the bias."""
        sources = get_format(self.x[1], "the dtype of x"), get_format(self.w[1], "the dtype of w")
        bias = self.bias and get_format(self.bias[1], "the dtype of bias")
        transposed = self.attributes.output_padding is not None
        check_formats(self.chip, transposed, dict(zip("xw", sources, strict=True)), bias, self.output)
        shapes = geometry(self.x[0], self.w[0], self.attributes, self.chip)
        if self.bias and self.bias[0] != shapes.output[1:2]:
            raise invalid(
                f"bias must have one value per output channel, shape {shapes.output[1:2]}, got {self.bias[0]}"
            )
        return shapes, sources, bias


@dataclass(frozen=True)
class PlannedConv:
    plan: Plan
    recipe: Recipe
    shapes: Geometry
    sliding: Sliding

    transposed: ClassVar[bool] = False

    def compute(self, recipe: Recipe, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        out = allocate(self.shapes.output, recipe.format)
        if out.size:
            self.fill(recipe, x, w, as_start(bias, self.plan.operand_steps.get("bias", ()), recipe), out)
        return out.reshape(self.plan.shape)

    def fill(self, recipe: Recipe, x: np.ndarray, w: np.ndarray, start: np.ndarray | None, out: np.ndarray) -> None:
        correlate(recipe, self.sliding, x, by_group(w, self.shapes.groups), start, out)

    def call(self, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None) -> Call:
        def products() -> Iterator[Product]:
            image, filters = Factor(x, self.recipe.a_steps), Factor(w, self.recipe.b_steps)
            start = None if bias is None else convert(bias, *self.plan.operand_steps["bias"], to=FLOAT32)
            return conv_products(self.shapes, image, filters, start, self.transposed)

        def slid(sliding: Sliding) -> np.ndarray:
            return replace(self, sliding=sliding).call(x, w, bias).run()

        def mistakes(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
            yield from conv_mistakes(self.shapes, self.sliding, slid, plan, arguments)
            if not self.transposed:
                yield from padding_mistakes(self.shapes, as_array(arguments["x"], "x"))

        return Call(
            self.plan,
            lambda: self.compute(self.recipe, x, w, bias),
            lambda: self.compute(REFERENCE, x, w, bias),
            lambda: self.compute(self.recipe.raw, x, w, bias),
            conv_roles(self.shapes.rank, ("x", "w"), ("bias",)),
            forward_routes,
            mistakes,
            products=products,
            accumulators_as=lambda step: self.compute(self.recipe.rounded_by(step), x, w, bias),
        )


def by_group(w: np.ndarray, groups: int) -> np.ndarray:
    return w.reshape(groups, w.shape[0] // groups, *w.shape[1:])


def prepare_convolution(
    planner: Callable[[Request], PlannedConv],
    x: Any,
    w: Any,
    bias: Any,
    attributes: Attributes,
    cube_math_type: Any,
    chip: ChipLike,
    out_dtype: Any,
    reroute: bool = True,
) -> Call:
    x, w = as_array(x, "x"), as_array(w, "w")
    bias = None if bias is None else as_array(bias, "bias")
    unbatched = x.ndim == len(attributes.stride) + 1
    x = x[None] if unbatched else x
    output = None if out_dtype is None else get_format(out_dtype, "out_dtype")
    math_type = get_cube_math_type(cube_math_type)
    request = Request(
        signature(x), signature(w), signature(bias), attributes, math_type, get_chip(chip), output, unbatched, reroute
    )
    return planner(request).call(x, w, bias)


@lru_cache(maxsize=512)
def plan_forward(request: Request) -> PlannedConv:
    shapes, sources, bias = request.check()
    math_type = request.math_type
    compute, output = compute_format(math_type, *sources), request.output or promote(*sources)

    # The operator hands two kinds of shape to matmul.
    may_reroute = request.reroute and shapes.is_plain and compute.bits > 8
    whole_input = may_reroute and shapes.rank > 1 and shapes.input[2:] == shapes.kernel
    one_signal = shapes.rank == 1 and shapes.input[1] == 1
    long_stride = may_reroute and one_signal and shapes.stride == shapes.kernel and shapes.stride[0] >= _LONG_STRIDE
    rerouted = whole_input or long_stride
    notes = (_WHOLE_INPUT_NOTE,) if whole_input else (_LONG_STRIDE_NOTE,) if long_stride else ()

    keeps_float32 = whole_input and compute in HALVES and output == FLOAT32 and math_type != CubeMathType.USE_FP16
    hf32 = None if long_stride else tie_rule(math_type, as_matmul=whole_input)
    cube = Cube.set_up(request.chip, sources, compute, hf32).writing(FLOAT32 if keeps_float32 else compute, output)

    channel_block = None if rerouted else cube.unit.channel_block
    padded_channels = round_up(shapes.weight[1], min(channel_block or 1, cube.recipe.arithmetic.group or 1))
    plan = cube.plan(
        f"conv{shapes.rank}d",
        shapes.output[1:] if request.unbatched else shapes.output,
        math.prod(shapes.weight[1:]),
        ("x", "w"),
        padded_k=padded_channels * math.prod(shapes.kernel),
        more_steps={} if bias is None else {"bias": _bias_steps(bias, compute, cube, shapes, rerouted)},
        claims=(_PLAIN_ORDER,) if rerouted else order_claims(shapes, transposed=False),
        notes=notes + beyond_aclnn(False, sources),
    )
    return PlannedConv(plan, cube.recipe, shapes, shapes.sliding(channel_block))


def _bias_steps(bias: Format, compute: Format, cube: Cube, shapes: Geometry, rerouted: bool) -> Steps:
    chip = cube.chip
    is_pointwise = shapes.rank == 3 and shapes.is_plain and set(shapes.kernel + shapes.stride) == {1}
    if (
        chip.conv.pointwise_3d_kernel
        and is_pointwise
        and not rerouted
        and math.prod(shapes.input[2:]) < _POINTWISE_LIMIT
    ):
        # This kernel multiplies the bias by ones, so HF32 rounds it.
        entry = (chip.hf32(chip.conv_hf32_rounding),) if cube.unit.kind == "hf32" else ()
        return narrowing(bias, FLOAT32, chip) + entry
    stays_wide = compute.bits == 8 or (compute == BFLOAT16 and chip.conv.float32_bias_with_bfloat16)
    return narrowing(bias, FLOAT32 if stays_wide else compute, chip)


def _operator(rank: int) -> Operator[...]:
    def conv(
        x: Any,
        w: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        cube_math_type: int | str = 0,
        chip: ChipLike = "910b",
        out_dtype: Any = None,
        reroute: bool = True,
    ) -> Call:
        """A convolution as aclnnConvolution computes it, with torch's arguments and layouts.

        `padding` also takes both sides of each axis: (left, right) in 1-D, (top, bottom, left, right) in 2-D. The
        output has the operands' dtype, or float32 if they differ. The operator hands a few shapes to matmul;
        `reroute=False` keeps them on the convolution kernel, as a kernel of your own would.
        """
        attributes = Attributes.parse(rank, stride, padding, dilation, groups, transposed=False)
        return prepare_convolution(plan_forward, x, w, bias, attributes, cube_math_type, chip, out_dtype, bool(reroute))

    conv.__name__ = conv.__qualname__ = f"conv{rank}d"
    return Operator(conv)


conv1d, conv2d, conv3d = _operator(1), _operator(2), _operator(3)
