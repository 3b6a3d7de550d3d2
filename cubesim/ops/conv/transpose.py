"""aclnnConvolution, transposed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from cubesim.engine.arithmetic import Recipe
from cubesim.engine.dense import multiply
from cubesim.engine.im2col import correlate_transposed
from cubesim.engine.vector_math import VectorUnit, apply, vector_unit
from cubesim.errors import CubeSimError, Status, invalid
from cubesim.formats.arrays import allocate
from cubesim.formats.blocks import ceil_div, round_up
from cubesim.formats.catalog import FLOAT32
from cubesim.formats.rounding import Conversion
from cubesim.hardware.lookup import ChipLike
from cubesim.ops.conv.forward import PlannedConv, Request, by_group, prepare_convolution
from cubesim.ops.conv.geometry import Attributes
from cubesim.ops.conv.precision import beyond_aclnn, compute_format, order_claims, tie_rule
from cubesim.ops.conv.variants import reversed_channels, taps_added_narrow
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import HALVES, Cube, CubeMathType, narrowing, promote
from cubesim.ops.traits import Arguments, Route

_AS_MATMUL = "The input has length 1, so the device runs a matmul, with matmul's HF32 ties."
_LATE_BIAS = "The bias is added by the vector unit, after the result has been rounded."


@dataclass(frozen=True)
class _Transposed(PlannedConv):
    as_matmul: bool
    # The roundings after a bias that is added to the written result, or None if it starts the accumulators.
    after_bias: tuple[Conversion, ...] | None

    transposed = True

    def fill(self, recipe: Recipe, x: np.ndarray, w: np.ndarray, start: np.ndarray | None, out: np.ndarray) -> None:
        if self.as_matmul:
            multiply(recipe, x[..., 0], w.reshape(len(w), -1), start, out.reshape(len(out), -1))
        else:
            correlate_transposed(recipe, self.sliding, x, by_group(w, self.shapes.groups).swapaxes(1, 2), start, out)

    def call(self, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None) -> Call:
        def routes(plan: Plan, arguments: Arguments) -> Iterator[Route]:
            weights = by_group(w, self.shapes.groups).swapaxes(1, 2)
            yield from reversed_channels("x", 0, arguments)
            yield from taps_added_narrow(self.recipe, self.sliding, x, weights, bias, self.shapes.output, plan)

        call = super().call(x, w, bias)._replace(routes=routes)
        steps = self.after_bias
        if bias is None or steps is None:
            return call

        def run() -> np.ndarray:
            written, plan = self.compute(self.recipe, x, w, None), self.plan
            out = written if plan.format == self.recipe.format else allocate(plan.shape, plan.format)
            return apply(VectorUnit.add, vector_unit(plan.chip), [written, bias[:, None, None, None]], out, steps)

        return call._replace(run=run, accumulators=None, accumulators_as=None)


@lru_cache(maxsize=512)
def _plan(request: Request) -> PlannedConv:
    shapes, sources, bias = request.check()
    chip, math_type = request.chip, request.math_type
    compute, output = compute_format(math_type, *sources), request.output or promote(*sources)
    if bias is not None and min(source.bits for source in sources) == 8:
        raise invalid("a transposed convolution of 8-bit floats takes no bias")
    if compute in HALVES and output == FLOAT32 and math_type != CubeMathType.USE_FP16:
        message = f"a transposed convolution of {compute} has no kernel for out_dtype float32"
        raise CubeSimError(message, Status.RUNTIME_ERROR)

    as_matmul = chip.conv.transposed_1d_as_matmul and shapes.input[2:] == (1,) and shapes.is_plain and compute.bits > 8
    as_matmul &= request.attributes.output_padding == (0,) and (bias is None or shapes.kernel == (1,))
    late_bias = bias is not None and chip.conv.transposed_3d_late_bias and shapes.rank == 3
    cube = Cube.set_up(chip, sources, compute, tie_rule(math_type, as_matmul))
    cube = cube.writing(compute, compute if late_bias else output)
    # The most taps that reach one output.
    taps = math.prod(
        ceil_div(k, s // math.gcd(s, d)) for k, s, d in zip(shapes.kernel, shapes.stride, shapes.dilation, strict=True)
    )
    channels, group = shapes.weight[0] // shapes.groups, cube.recipe.arithmetic.group or 1
    notes = (_AS_MATMUL,) if as_matmul else (_LATE_BIAS,) if late_bias else ()
    plan = cube.plan(
        f"conv_transpose{shapes.rank}d",
        shapes.output[1:] if request.unbatched else shapes.output,
        channels * taps,
        ("x", "w"),
        padded_k=round_up(channels, group) * taps,
        more_steps={} if bias is None else {"bias": narrowing(bias, FLOAT32, chip)},
        claims=() if as_matmul else order_claims(shapes, transposed=True),
        notes=notes + beyond_aclnn(True, sources),
    )
    after_bias = None
    if late_bias and bias is not None:
        added = promote(compute, bias)
        after_bias = narrowing(FLOAT32, added, chip) + narrowing(added, output, chip)
        plan = replace(plan, format=output, output_steps=plan.output_steps + after_bias)
    return _Transposed(plan, cube.recipe, shapes, shapes.sliding(cube.unit.channel_block), as_matmul, after_bias)


def _operator(rank: int) -> Operator[...]:
    def conv_transpose(
        x: Any,
        w: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
        *,
        cube_math_type: int | str = 0,
        chip: ChipLike = "910b",
        out_dtype: Any = None,
    ) -> Call:
        """A transposed convolution as aclnnConvolution computes it, with torch's arguments and layouts.

        In 2-D, `padding` also takes (top, bottom, left, right).
        """
        attributes = Attributes.parse(rank, stride, padding, dilation, groups, True, output_padding)
        return prepare_convolution(_plan, x, w, bias, attributes, cube_math_type, chip, out_dtype)

    conv_transpose.__name__ = conv_transpose.__qualname__ = f"conv_transpose{rank}d"
    return Operator(conv_transpose)


conv_transpose1d, conv_transpose2d, conv_transpose3d = _operator(1), _operator(2), _operator(3)
