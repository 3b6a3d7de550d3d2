"""Other ways to a convolution's result, right and wrong."""

from collections.abc import Iterator

import numpy as np

from cubesim.formats.arrays import as_array
from cubesim.ops.plan import Plan
from cubesim.ops.traits import Arguments, Mistake, Roles, Route

IMAGE_AXES = {1: ("channel", "x"), 2: ("channel", "y", "x"), 3: ("channel", "z", "y", "x")}  # by rank
FORWARD_ROLES = {rank: Roles(factors=("x", "w"), addends=("bias",), axes=axes) for rank, axes in IMAGE_AXES.items()}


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


def transposed_routes(plan: Plan, arguments: Arguments) -> Iterator[Route]:
    return reversed_channels("x", 0, arguments)


def input_gradient_routes(plan: Plan, arguments: Arguments) -> Iterator[Route]:
    return reversed_channels("grad_output", 1 if arguments["transposed"] else 0, arguments)


def reversed_batch(plan: Plan, arguments: Arguments) -> Iterator[Route]:
    """For the gradients that sum over the batch."""
    x, grad_output, w = (as_array(arguments[name], name) for name in ("x", "grad_output", "w"))
    if x.ndim == w.ndim and len(x) > 1:
        yield Route("images reversed", {"x": x[::-1], "grad_output": grad_output[::-1]})


def misread_filter(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
    w = as_array(arguments["w"], "w")
    taps = tuple(range(2, w.ndim))
    misread = {
        "had its two channel axes exchanged": w.swapaxes(0, 1).reshape(w.shape),
        "was stored with its taps first, as HWIO": w.transpose(*taps, 1, 0).reshape(w.shape),
        "had its taps transposed": w.swapaxes(-1, max(2, w.ndim - 2)).reshape(w.shape),
        "had its taps reversed": np.flip(w, taps),
    }
    for words, variant in misread.items():
        yield Mistake("transposed_operand", f"The filter {words}", {"w": variant})
