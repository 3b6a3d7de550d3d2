"""The shapes and attributes of a convolution, checked as aclnnConvolution checks them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from cubesim.engine.im2col import Sliding
from cubesim.errors import CubeSimError, Status, as_integer, invalid
from cubesim.formats.arrays import check_size
from cubesim.hardware.chip import Chip

MAX_ATTRIBUTE = 2**31 - 1

Extents = tuple[int, ...]


class Attributes(NamedTuple):
    """What the caller gave, as tuples with one entry per spatial axis. Padding may have two, or be a word."""

    stride: Extents
    padding: Extents | str
    dilation: Extents
    groups: int
    output_padding: Extents | None  # None for a forward convolution

    @classmethod
    def parse(
        cls, rank: int, stride: Any, padding: Any, dilation: Any, groups: Any, transposed: bool, output_padding: Any = 0
    ) -> "Attributes":
        if isinstance(padding, str):
            if transposed or padding not in ("same", "valid"):
                words = "integers" if transposed else "integers, 'same' or 'valid'"
                raise invalid(f"padding must be {words}, got {padding!r}")
        else:
            two_sided = rank == 2 or (rank == 1 and not transposed)
            padding = _per_axis(padding, "padding", 0, (rank, 2 * rank) if two_sided else (rank,))
        return cls(
            _per_axis(stride, "stride", 1, (rank,)),
            padding,
            _per_axis(dilation, "dilation", 1, (rank,)),
            as_integer(groups, "groups", 1),
            _per_axis(output_padding, "output_padding", 0, (rank,)) if transposed else None,
        )


def _per_axis(value: Any, name: str, lowest: int, lengths: tuple[int, ...]) -> Extents:
    if value is None:
        raise CubeSimError(f"{name} is required, got None", Status.PARAM_NULLPTR)
    if not isinstance(value, tuple | list) and not getattr(value, "ndim", 0):
        return (as_integer(value, name, lowest, MAX_ATTRIBUTE),) * lengths[0]
    if len(value) not in lengths:
        raise invalid(f"{name} must be an integer or {' or '.join(map(str, lengths))} of them, got {value!r}")
    return tuple(as_integer(each, name, lowest, MAX_ATTRIBUTE) for each in value)


@dataclass(frozen=True)
class Geometry:
    """A convolution whose shapes fit together. Shapes include the batch axis."""

    input: Extents
    weight: Extents
    output: Extents
    stride: Extents
    low: Extents
    high: Extents
    dilation: Extents
    groups: int

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def kernel(self) -> Extents:
        return self.weight[2:]

    @property
    def is_plain(self) -> bool:
        """No groups, padding or dilation."""
        return self.groups == 1 and not any(self.low + self.high) and set(self.dilation) == {1}

    def sliding(self, channel_block: int | None) -> Sliding:
        return Sliding(self.stride, self.low, self.dilation, self.groups, channel_block)


def geometry(x: Extents, w: Extents, attributes: Attributes, chip: Chip) -> Geometry:
    stride, _, dilation, groups, output_padding = attributes
    rank = len(stride)
    if len(x) != rank + 2 or len(w) != rank + 2:
        raise invalid(
            f"a {rank}-D convolution needs w with {rank + 2} axes and x with as many or one fewer, got {x}, {w}"
        )
    if 0 in w[2:]:
        raise invalid(f"the kernel's extents must be at least 1, got w of shape {w}")
    reach = tuple(d * (k - 1) for d, k in zip(dilation, w[2:], strict=True))
    low, high = _padding(attributes, reach)
    axes = list(zip(x[2:], stride, reach, low, high, strict=True))
    if w[0] % groups:
        raise invalid(f"groups is {groups}, which does not divide the first axis of w, {w[0]}")
    if x[1] != (w[1] * groups if output_padding is None else w[0]):
        rule = f"w.shape[1] * groups = {w[1] * groups}" if output_padding is None else f"w.shape[0] = {w[0]}"
        raise invalid(f"x has {x[1]} channels, but must have {rule} (shapes {x} and {w})")

    if output_padding is None:
        if 0 not in x and any(length + lo + hi <= span for length, _, span, lo, hi in axes):
            raise invalid(f"the dilated kernel {tuple(span + 1 for span in reach)} is larger than the padded x, {x}")
        output = (x[0], w[0], *((length + lo + hi - span - 1) // s + 1 for length, s, span, lo, hi in axes))
    else:
        extents = ((length - 1) * s - lo - hi + span + 1 for length, s, span, lo, hi in axes)
        output = (x[0], w[1] * groups, *(n + extra for n, extra in zip(extents, output_padding, strict=True)))
    result = Geometry(x, w, output, stride, low, high, dilation, groups)
    if output_padding is not None:
        _check_transposed(result, output_padding, reach, chip)
    if min(output) < 0 or (0 in output[2:] and 0 not in x):
        raise invalid(f"the output would have shape {output}: x, {x}, is too small for this kernel and padding")
    if 0 in x + w and 0 not in output:
        raise invalid(f"x or w is empty (shapes {x} and {w}), so the output must be too, but it has shape {output}")
    check_size(output, "the output")
    return result


def _padding(attributes: Attributes, reach: Extents) -> tuple[Extents, Extents]:
    padding = attributes.padding
    if not isinstance(padding, str):
        return (padding, padding) if len(padding) == len(reach) else (padding[::2], padding[1::2])
    if padding == "valid":
        return (0,) * len(reach), (0,) * len(reach)
    if set(attributes.stride) != {1}:
        raise invalid(f"padding='same' needs stride 1, got {attributes.stride}")
    return tuple(span // 2 for span in reach), tuple(span - span // 2 for span in reach)


def _check_transposed(shapes: Geometry, output_padding: Extents, reach: Extents, chip: Chip) -> None:
    if any(extra >= max(s, d) for extra, s, d in zip(output_padding, shapes.stride, shapes.dilation, strict=True)):
        raise invalid(f"output_padding must be below the stride or the dilation, got {output_padding}")
    if not shapes.input[1] or (0 in shapes.input[1:] and not chip.conv.transposed_empty_axes):
        raise invalid(f"x has shape {shapes.input}, but a transposed convolution on {chip} cannot take that empty axis")
    longest = chip.conv.transposed_longest_reach
    if longest is None or 0 in shapes.input + shapes.weight:
        return
    lowest = 0 if shapes.rank == 3 else -math.inf
    for side in (shapes.low, shapes.high):
        margins = tuple(span - pad for span, pad in zip(reach, side, strict=True))[-2:]
        if not lowest <= min(margins) <= max(margins) <= longest:
            limit = f"from 0 to {longest}" if shapes.rank == 3 else f"at most {longest}"
            raise invalid(f"on {chip}, dilation * (kernel - 1) - padding must be {limit}, got {margins}")
