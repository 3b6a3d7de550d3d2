"""The operands of a quantised product, and which of their elements each scale belongs to."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.arguments import check_broadcasts_to
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.tiles import ALL, Tile, part
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.ops.matmul.mmad import MATRIX_AXES
from cubesim.ops.plan import Plan
from cubesim.ops.traits import Roles
from cubesim.ops.vector.call import as_number, vector_claims

ROLES = Roles(factors=("a", "b"), addends=("bias",), scales=("a_scale", "b_scale"), axes=MATRIX_AXES)
# Absent terms, which change no bit: -0 is the addend that leaves the sign of a zero alone.
ONE, NOTHING = np.array(1, np.float32), np.array(-0.0, np.float32)
_ORDER = Claim("dequantisation", "each step rounded, in the order of the CATLASS kernels", Evidence.SOURCE)


@dataclass(frozen=True)
class Scales:
    """Values shaped [..., groups along K, lines], where a line is a row of a or a column of b. Any extent may be 1."""

    values: np.ndarray
    lines_per_value: int = 1

    @property
    def grouped(self) -> bool:
        return self.values.shape[-2] > 1

    def select(self, batch: Tile, lines: slice) -> np.ndarray:
        """The values for these lines, shaped [..., groups or 1, lines or 1]."""
        if self.lines_per_value == 1:
            return part(self.values, (*batch, ALL, lines))
        index = np.arange(lines.start, lines.stop) // self.lines_per_value
        return part(self.values, (*batch, ALL, ALL)).take(index, -1)


def as_scales(
    given: Any, name: str, operand: np.ndarray, batch: tuple[int, ...], group_size: int | None, block_size: int | None
) -> Scales:
    """Read the granularity from the shape. `name` starts with the operand's, a or b."""
    values = as_number(given, name) if isinstance(given, int | float) else as_array(given, name)
    format_of(values, name)
    shape, of_a = values.shape, name.startswith("a")
    depth, lines = operand.shape[-2:][:: -1 if of_a else 1]
    if values.ndim < 2 or (values.ndim < operand.ndim and shape[-1] == lines and not group_size):
        values = values.reshape(*shape[:-1], 1, *(shape[-1:] or (1,)))
    elif of_a:
        values = values.swapaxes(-1, -2)
    groups = max(-(-depth // group_size), 1) if group_size else 1
    blocks = -(-lines // block_size) if block_size else 1
    # A flat list of blocks could as well be meant as one of groups.
    if values.shape[-2] not in (1, groups) or values.shape[-1] not in (1, lines, blocks if len(shape) > 1 else 1):
        pairs = dict.fromkeys([(groups, lines), (groups, blocks)] if group_size or block_size else [])
        accepted = ", ".join([f"({lines},)", *(str(pair[::-1] if of_a else pair) for pair in pairs)])
        hint = "" if group_size else "; scales that change along K need group_size"
        raise invalid(f"{name} has shape {shape}; {name[0]} {operand.shape} takes one value or {accepted}{hint}")
    if values.ndim > 2:
        check_broadcasts_to(values.shape[:-2], f"the batch of {name}", batch)
    return Scales(values, 1 if values.shape[-1] in (1, lines) else block_size or 1)


@dataclass(frozen=True)
class Operands:
    a: np.ndarray
    b: np.ndarray
    bias: np.ndarray | None
    scales: dict[str, Scales]
    group_size: int | None
    plan: Plan  # of the product alone

    def groups(self) -> list[slice]:
        size = self.group_size
        return [slice(start, start + size) for start in range(0, self.a.shape[-1], size)] if size else [ALL]

    def factors(self, tile: Tile, group: slice = ALL) -> tuple[np.ndarray, np.ndarray]:
        *batch, rows, columns = tile
        return part(self.a, (*batch, rows, ALL))[..., group], part(self.b, (*batch, ALL, columns))[..., group, :]

    def scales_by_group(self, name: str, tile: Tile) -> list[np.ndarray | None]:
        """For each group, values that broadcast to the tile."""
        count = len(self.groups())
        if name not in self.scales:
            return [None] * count
        values = self.scales[name].select(tile[:-2], tile[-2 if name == "a_scale" else -1])
        lines = [values[..., i : i + 1, :] for i in range(values.shape[-2])]
        lines = [line.swapaxes(-1, -2) for line in lines] if name == "a_scale" else lines
        return list(lines) if len(lines) == count else [lines[0]] * count

    def whole(self) -> Tile:
        return tuple([slice(0, extent) for extent in self.plan.shape])


def or_one(scale: np.ndarray | None) -> np.ndarray:
    return ONE if scale is None else scale


def with_vector_claims(plan: Plan) -> tuple[Claim, ...]:
    return tuple(dict.fromkeys((*plan.claims, _ORDER, *vector_claims(plan.chip))))
