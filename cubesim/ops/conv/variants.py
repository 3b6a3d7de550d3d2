"""Other ways to a convolution's result, right and wrong."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from cubesim.engine.arithmetic import Recipe
from cubesim.engine.im2col import Sliding, correlate_transposed
from cubesim.engine.vector_math import VectorUnit, apply, vector_unit
from cubesim.formats.arrays import allocate, as_array, bits_of
from cubesim.formats.blocks import part
from cubesim.ops.conv.geometry import Geometry
from cubesim.ops.matmul.variants import other_math_types
from cubesim.ops.plan import Plan
from cubesim.ops.precision import HALVES
from cubesim.ops.traits import Arguments, Mistake, Roles, Route

_SPATIAL_AXES = {1: ("position",), 2: ("row", "column"), 3: ("plane", "row", "column")}
_PADDING_VALUES = {"edge": "repeated the edge", "wrap": "wrapped round", "reflect": "mirrored the image"}


@cache
def conv_roles(rank: int, factors: tuple[str, str], addends: tuple[str, ...] = ()) -> Roles:
    """The result is a filter if no factor is one."""
    layouts = tuple("filter" if name == "w" else "image" for name in factors)
    axes = ("image" if "w" in factors else "filter", "channel", *_SPATIAL_AXES[rank])
    return Roles(factors=factors, addends=addends, axes=axes, layouts=layouts, image_rank=rank)


def reversed_channels(image: str, filter_axis: int, arguments: Arguments) -> Iterator[Route]:
    """The same sums in another order: each group's channels reversed, in the image and along this axis of `w`."""
    x, w, groups = as_array(arguments[image], image), as_array(arguments["w"], "w"), arguments["groups"]
    channel_axis = 1 - w.ndim
    order = np.arange(x.shape[channel_axis]).reshape(groups, -1)[:, ::-1]
    if order.shape[1] > 1:
        reordered = w.take(order[0] if filter_axis == 1 else order.ravel(), filter_axis)
        yield Route("input channels reversed", {image: x.take(order.ravel(), channel_axis), "w": reordered})


def forward_routes(plan: Plan, arguments: Arguments) -> Iterator[Route]:
    return reversed_channels("x", 1, arguments)


def taps_added_narrow(
    recipe: Recipe,
    sliding: Sliding,
    x: np.ndarray,
    w: np.ndarray,
    bias: np.ndarray | None,
    shape: tuple[int, ...],
    plan: Plan,
) -> Iterator[Route]:
    """For `correlate_transposed` of these arrays: as kernels do that scatter each tap's sums into the output."""

    def run() -> np.ndarray:
        total, term = np.zeros(shape, plan.format.dtype), allocate(shape, recipe.format)
        unit = vector_unit(plan.chip, plan.format)
        for tap in np.ndindex(w.shape[3:]):
            padding = tuple(low - i * step for low, i, step in zip(sliding.padding, tap, sliding.dilation, strict=True))
            one_tap = part(w, tuple(slice(i, i + 1) for i in tap))
            correlate_transposed(recipe, sliding._replace(padding=padding), x, one_tap, None, term)
            apply(VectorUnit.add, unit, [total, term], total)
        if bias is not None:
            apply(VectorUnit.add, unit, [total, bias.reshape(-1, *[1] * len(sliding.stride))], total)
        return total.reshape(plan.shape)

    if plan.format in HALVES and 0 not in shape:
        yield Route("taps added in the output's type", run=run)


def reversed_batch(plan: Plan, arguments: Arguments) -> Iterator[Route]:
    """For the gradients that sum over the batch."""
    x, grad_output, w = (as_array(arguments[name], name) for name in ("x", "grad_output", "w"))
    if x.ndim == w.ndim and len(x) > 1:
        yield Route("images reversed", {"x": x[::-1], "grad_output": grad_output[::-1]})


def conv_mistakes(
    shapes: Geometry, sliding: Sliding, run: Callable[[Sliding], Any], plan: Plan, arguments: Arguments
) -> Iterator[Mistake]:
    """`run` gives the result, in its usual shape, when the kernel slides in another way."""
    yield from other_math_types(plan, arguments, ("fp32", "hf32", "bf16"))
    if "w" in plan.operand_steps:
        yield from _misread_filter(arguments)
    ones, zeros = (1,) * shapes.rank, (0,) * shapes.rank
    all_before = tuple(low + high for low, high in zip(shapes.low, shapes.high, strict=True))
    others = [
        ("wrong_attribute", "The stride was 1", sliding._replace(stride=ones)),
        ("wrong_attribute", "The strides were in reverse order", sliding._replace(stride=shapes.stride[::-1])),
        ("wrong_attribute", "The dilation was ignored", sliding._replace(dilation=ones)),
        ("wrong_attribute", "The dilations were in reverse order", sliding._replace(dilation=shapes.dilation[::-1])),
        ("wrong_padding", "There was no padding before the image", sliding._replace(padding=zeros)),
        ("wrong_padding", "All the padding came before the image", sliding._replace(padding=all_before)),
        ("wrong_padding", "The two sides' paddings were exchanged", sliding._replace(padding=shapes.high)),
        ("wrong_padding", "The axes' paddings were in reverse order", sliding._replace(padding=shapes.low[::-1])),
    ]
    others += [
        (
            "wrong_attribute",
            "The stride and the dilation were exchanged",
            sliding._replace(stride=shapes.dilation, dilation=shapes.stride),
        ),
        *_along_each_axis(shapes, sliding),
    ]
    tried = {sliding}
    for cause, explanation, other in others:
        if other not in tried:
            tried.add(other)
            yield Mistake(cause, explanation, run=partial(run, other))


def _along_each_axis(shapes: Geometry, sliding: Sliding) -> Iterator[tuple[str, str, Sliding]]:
    """One attribute is off by one, or is another axis's: along one axis, or along all."""
    attributes = {"padding": shapes.low, "stride": shapes.stride, "dilation": shapes.dilation}
    for name, own in attributes.items():
        cause, least = ("wrong_padding", 0) if name == "padding" else ("wrong_attribute", 1)
        alone = (
            (*own[:axis], value, *own[axis + 1 :])
            for axis, x in enumerate(own)
            for value in (least, x - 1, x + 1, 2 * x, *own)
        )
        together = (tuple(x + step for x in own) for step in (-1, 1))
        for other in (*alone, *together, *((x,) * len(own) for x in own)):
            if min(other) >= least:
                words = "padding before the image" if name == "padding" else name
                change: dict[str, Any] = {name: other}
                yield cause, f"The {words} was {other}, not {own}", sliding._replace(**change)


def padding_mistakes(shapes: Geometry, x: np.ndarray) -> Iterator[Mistake]:
    """For a forward convolution. `x` is the image as it was given."""
    if not any(shapes.low + shapes.high) or not x.size:
        return
    widths = [(0, 0)] * (x.ndim - shapes.rank) + list(zip(shapes.low, shapes.high, strict=True))
    for mode, words in _PADDING_VALUES.items():
        padded = np.pad(bits_of(x), widths, mode).view(x.dtype)  # type: ignore[call-overload]
        yield Mistake("wrong_padding", f"The padding {words} instead of holding zeros", {"x": padded, "padding": 0})


def _misread_filter(arguments: Arguments) -> Iterator[Mistake]:
    w = as_array(arguments["w"], "w")
    taps = tuple(range(2, w.ndim))
    misread = {
        "had its two channel axes exchanged": w.swapaxes(0, 1).reshape(w.shape),
        "was stored with its taps first, as HWIO": w.transpose(*taps, 1, 0).reshape(w.shape),
        "had its taps transposed": w.swapaxes(-1, max(2, w.ndim - 2)).reshape(w.shape),
        "had its two last axes' lengths exchanged": w.reshape(w.swapaxes(-1, -2).shape).swapaxes(-1, -2),
        "had its taps reversed": np.flip(w, taps),
        "was read with its taps first, as HWIO": w.reshape(*w.shape[2:], *w.shape[1::-1]).transpose(
            -1, -2, *range(len(taps))
        ),
        **{f"had its taps reversed along axis {axis} alone": np.flip(w, axis) for axis in taps if len(taps) > 1},
    }
    for words, variant in misread.items():
        yield Mistake("transposed_operand", f"The filter {words}", {"w": variant})
