"""The operands of a quantised product, and which of their elements each scale belongs to."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cubesim.errors import as_integer, invalid
from cubesim.formats.arguments import check_broadcasts_to
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.blocks import ALL, Chunk, blocks, ceil_div, part
from cubesim.ops.matmul.product import Shape
from cubesim.ops.vector.call import as_number

# Absent terms, which change no bit: -0 is the addend that leaves the sign of a zero alone.
ONE, NOTHING = np.array(1, np.float32), np.array(-0.0, np.float32)


class Scales(NamedTuple):
    """Values shaped [..., groups along K, lines], where a line is a row of a or a column of b. Any extent may be 1."""

    values: np.ndarray
    lines_per_value: int = 1

    def select(self, batch: Chunk, lines: slice) -> np.ndarray:
        """The values for these lines, shaped [..., groups or 1, lines or 1]."""
        if self.lines_per_value == 1:
            return part(self.values, (*batch, ALL, lines))
        index = np.arange(lines.start, lines.stop) // self.lines_per_value
        return part(self.values, (*batch, ALL, ALL)).take(index, -1)


@dataclass(frozen=True)
class Operands:
    a: np.ndarray
    b: np.ndarray
    bias: np.ndarray | None
    scales: dict[str, Scales]  # those of a_scale, b_scale, b_offset and correction that are given
    group_size: int | None  # None unless a scale changes along K
    shape: Shape  # of the output

    @classmethod
    def parse(
        cls,
        a: np.ndarray,
        b: np.ndarray,
        bias: Any,
        shape: Shape,
        group_size: Any,
        block_size: Any,
        given: dict[str, Any],
    ) -> "Operands":
        if bias is not None:
            bias = as_array(bias, "bias")
            check_broadcasts_to(bias.shape, "bias", shape)
        group_size = None if group_size is None else as_integer(group_size, "group_size", 1)
        block_size = group_size if block_size is None else as_integer(block_size, "block_size", 1)
        scales = {
            name: _as_scales(x, name, a if name == "a_scale" else b, shape[:-2], group_size, block_size)
            for name, x in given.items()
            if x is not None
        }
        if group_size and all(each.values.shape[-2] == 1 for each in scales.values()):
            group_size = None
        return cls(a, b, bias, scales, group_size, shape)

    def groups(self) -> list[slice]:
        return blocks(self.a.shape[-1], self.group_size) if self.group_size else [ALL]

    def factors(self, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        """The rows of a and the columns of b that make this chunk of the output."""
        *batch, rows, columns = chunk
        return part(self.a, (*batch, rows, ALL)), part(self.b, (*batch, ALL, columns))

    def scale(self, name: str, chunk: Chunk, group: int = 0) -> np.ndarray:
        """One group's values, which broadcast to the chunk. If there are none, a value that changes nothing."""
        if name not in self.scales:
            return ONE if name.endswith("scale") else NOTHING
        values = self.scales[name].select(chunk[:-2], chunk[-2 if name == "a_scale" else -1])
        if values.shape[-2] > 1:
            values = values[..., group : group + 1, :]
        return values.swapaxes(-1, -2) if name == "a_scale" else values

    def addend(self, chunk: Chunk) -> np.ndarray:
        """A float bias. An integer one starts the accumulators instead."""
        return NOTHING if self.bias is None or self.has_integer_bias else part(self.bias, chunk)

    @property
    def has_integer_bias(self) -> bool:
        return self.bias is not None and self.bias.dtype == np.int32


def holds_words(dtype: np.dtype) -> bool:
    """Whether scales of this dtype are Fixpipe's packed parameters."""
    return dtype.itemsize == 8 and dtype.kind in "iu"


def _as_scales(
    given: Any, name: str, operand: np.ndarray, batch: Shape, group_size: int | None, block_size: int | None
) -> Scales:
    """Read the granularity from the shape."""
    values = as_number(given, name) if isinstance(given, int | float) else as_array(given, name)
    format_of(values, name)
    shape, of_a = values.shape, name == "a_scale"
    lines, k = operand.shape[-2:] if of_a else operand.shape[:-3:-1]
    if values.ndim < 2 or (values.ndim < operand.ndim and shape[-1] == lines and not group_size):
        values = values.reshape(*shape[:-1], 1, *(shape[-1:] or (1,)))
    elif of_a:
        values = values.swapaxes(-1, -2)
    groups = max(ceil_div(k, group_size), 1) if group_size and name != "correction" else 1
    line_blocks = ceil_div(lines, block_size) if block_size else 1
    # A flat list of blocks could as well be meant as one of groups.
    if values.shape[-2] not in (1, groups) or values.shape[-1] not in (1, lines, line_blocks if len(shape) > 1 else 1):
        pairs = dict.fromkeys([(groups, lines), (groups, line_blocks)] if group_size or block_size else [])
        accepted = ", ".join([f"({lines},)", *(str(pair[::-1] if of_a else pair) for pair in pairs)])
        hint = "" if group_size else "; scales that change along K need group_size"
        owner = "a" if of_a else "b"
        raise invalid(f"{name} has shape {shape}; {owner} {operand.shape} takes one value or {accepted}{hint}")
    if values.ndim > 2:
        check_broadcasts_to(values.shape[:-2], f"the batch of {name}", batch)
    return Scales(values, 1 if values.shape[-1] in (1, lines) else block_size or 1)
