"""Products in groups along M or K, of floats or of int8 with scales, whose binaries make their own data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from cubesim.catlass import host
from cubesim.catlass.families.gemm import matrix
from cubesim.catlass.fills import UNIT, WITHIN_5, Fill, Integers, Rand, random_group_ends
from cubesim.catlass.problem import Buffer, Data, Problem, tolerance
from cubesim.engine.schedules import Schedule, Shuffled
from cubesim.formats.catalog import FLOAT16, FLOAT32, INT8, Format
from cubesim.hardware.chip import Chip
from cubesim.ops.matmul.grouped import grouped_matmul
from cubesim.ops.quant.matmul import quant_matmul
from cubesim.ops.vector.casts import cast

WITHIN_16 = Integers(16)

# From a group's A and B, its number and its rows, to its part of the output.
GroupProduct = Callable[[np.ndarray, np.ndarray, int, slice], np.ndarray]


@dataclass(frozen=True)
class Grouping:
    """Along "m", each group takes its rows of A and its own B. Along "k", it takes its part of K and its own output."""

    groups: int
    m: int
    n: int
    k: int
    axis: str = "m"
    equal: bool = False  # otherwise the ends are random

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.m, self.n) if self.axis == "m" else (self.groups, self.m, self.n)

    def operands(self, rand: Rand, fill: Fill, format: Format, layouts: str) -> Data:
        stack = (self.groups,) if self.axis == "m" else ()
        a = matrix(rand, fill, format, layouts[0], self.m, self.k)
        return {"a": a, "b": matrix(rand, fill, format, layouts[1], *stack, self.k, self.n)}

    def ends(self, seed: int) -> Data:
        extent = self.m if self.axis == "m" else self.k
        if self.equal:
            return {"ends": np.arange(1, self.groups + 1) * (extent // self.groups)}
        return {"ends": random_group_ends(seed, self.groups, extent)}

    def apply(self, data: Data, format: Format, product: GroupProduct) -> np.ndarray:
        """What no group writes is zero."""
        a, b, parts = data["a"], data["b"], list[tuple[slice | int, np.ndarray]]()
        for group, (start, end) in enumerate(pairwise([0, *data["ends"]])):
            part = slice(start, end)
            if start < end and self.axis == "m":
                parts.append((part, product(a[part], b[group], group, part)))
            elif start < end:
                parts.append((group, product(a[:, part], b[part], group, slice(None))))
        if not parts:
            return cast(np.zeros(self.shape, np.float32), format)  # a pipeline needs a step to be diagnosed
        if parts[0][1].shape == self.shape:
            return parts[0][1]
        out = np.zeros_like(parts[0][1], format.dtype, "C", shape=self.shape)
        for place, values in parts:
            out[place] = values
        return out

    def compared(self, data: Data) -> np.ndarray | None:
        return np.arange(self.m)[:, None] < data["ends"][-1] if self.axis == "m" else None


def shuffled_by_depth(m: int, n: int, k: int) -> Schedule:
    return Shuffled(tile=(256, 128, 256), order="z") if k > n else Shuffled(order="n")


def grouped_gemm(
    chip: Chip,
    groups: int,
    m: int,
    n: int,
    k: int,
    uniform: bool = False,
    *,
    layouts: str,
    values: Fill,
    axis: str = "m",
    schedule: Schedule | Callable[[int, int, int], Schedule] | None = None,
    skips_empty: bool = False,  # an empty group takes its tasks, but its output is neither written nor compared
) -> Problem:
    grouping = Grouping(groups, m, n, k, axis)
    order = schedule(m, n, k) if callable(schedule) else schedule

    def draw(seed: int) -> Data:
        return grouping.operands(Rand(seed), WITHIN_5 if uniform else values, FLOAT16, layouts) | grouping.ends(seed)

    def device(data: Data) -> np.ndarray:
        operands = data["a"], data["b"], data["ends"]
        return grouped_matmul(
            *operands, counts=False, axis=axis, chip=chip, schedule=order, count_empty_groups=skips_empty
        )

    return Problem(
        draw,
        device,
        lambda data: {"golden": grouping.apply(data, FLOAT32, lambda a, b, *_: host.sequential_sum(a, b))},
        (Buffer(FLOAT16, grouping.shape),),
        tolerance(k),
        compared=_filled_groups if skips_empty else grouping.compared,
    )


def _filled_groups(data: Data) -> np.ndarray:
    return np.diff(data["ends"], prepend=0)[:, None, None] > 0


def per_token_dequant(
    chip: Chip,
    m: int,
    n: int,
    k: int,
    groups: int = 1,
    layout_a: str = "R",
    layout_b: str = "R",
    *,
    scales: Format,
    out: Format,
    values: Fill = WITHIN_16,
    axis: str = "m",
    equal: bool = True,
) -> Problem:
    grouping = Grouping(groups, m, n, k, axis, equal)

    def draw(seed: int) -> Data:
        rand = Rand(seed)
        data = grouping.operands(rand, values, INT8, layout_a + layout_b)
        data["channel_scales"] = rand.fill(UNIT, scales, groups, n)
        data["token_scales"] = rand.fill(UNIT, scales, *grouping.shape[:-1])
        return data | grouping.ends(seed)

    def scales_of(data: Data, group: int, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        return data["channel_scales"][group], data["token_scales"][rows if axis == "m" else group]

    def device(data: Data) -> np.ndarray:
        def product(a: np.ndarray, b: np.ndarray, group: int, rows: slice) -> np.ndarray:
            channel, token = scales_of(data, group, rows)
            return quant_matmul(a, b, a_scale=token, b_scale=channel, chip=chip, out_dtype=out)

        return grouping.apply(data, out, product)

    def references(data: Data) -> Data:
        def product(a: np.ndarray, b: np.ndarray, group: int, rows: slice) -> np.ndarray:
            channel, token = map(host.single, scales_of(data, group, rows))
            return host.integer_product(a, b) * channel * token[:, None]

        return {"golden": grouping.apply(data, FLOAT32, product)}

    return Problem(draw, device, references, (Buffer(out, grouping.shape),), tolerance(k), compared=grouping.compared)


def fixpipe_dequant(chip: Chip, groups: int, m: int, n: int, k: int, per_channel: bool) -> Problem:
    grouping = Grouping(groups, m, n, k, equal=True)

    def draw(seed: int) -> Data:
        rand = Rand(seed)
        tensor_scale = rand.fill(UNIT, FLOAT32, 1).reshape(())
        data = grouping.operands(rand, WITHIN_16, INT8, "RR") | grouping.ends(seed)
        return data | {"scale": rand.fill(UNIT, FLOAT32, n) if per_channel else tensor_scale}

    def device(data: Data) -> np.ndarray:
        product = partial(quant_matmul, b_scale=data["scale"], scale_unit="fixpipe", chip=chip)
        return grouping.apply(data, FLOAT16, lambda a, b, *_: product(a, b))

    def references(data: Data) -> Data:
        return {"golden": grouping.apply(data, FLOAT32, lambda a, b, *_: host.integer_product(a, b) * data["scale"])}

    return Problem(draw, device, references, (Buffer(FLOAT16, (m, n)),), tolerance(k), compared=grouping.compared)
