"""Float products whose binaries make their own data."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cubesim import vector
from cubesim.catlass import host
from cubesim.catlass.families.epilogues import CAST, Epilogue
from cubesim.catlass.fills import WITHIN_5, Fill, Integers, Rand
from cubesim.catlass.problem import Buffer, Data, Problem, Rule, require, tolerance
from cubesim.engine.dynamic_schedule import Dynamic
from cubesim.engine.schedules import Plain, Schedule, Shuffled
from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import FLOAT16, FLOAT32, INT8, Format
from cubesim.hardware.chip import Chip
from cubesim.hardware.layouts import from_layout, layout_shape
from cubesim.ops.matmul.dense import matmul
from cubesim.ops.matmul.mmad import mmad
from cubesim.ops.quant.fixpipe import fixpipe
from cubesim.ops.quant.matmul import quant_matmul

# Row-major, column-major, and the cube's own blocked layout.
_LAYOUTS = {"R": "ND", "C": "transposed", "Z": "zN"}


def matrix(rand: Rand, fill: Fill, format: Format, layout: str, *shape: int) -> np.ndarray:
    """An operand of this logical shape, filled in the order in which it is stored."""
    stored = rand.fill(fill, format, *layout_shape(_LAYOUTS[layout], shape, format))
    return from_layout(stored, _LAYOUTS[layout], shape)


def shuffled_by_shape(m: int, n: int, k: int) -> Schedule:
    return Shuffled(order="z" if m > n else "n")


def gemm(
    chip: Chip,
    m: int,
    n: int,
    k: int,
    batch: int | None = None,
    uniform: bool = False,
    *,
    layouts: str = "RR",
    format: Format = FLOAT16,
    out: Format | None = None,
    values: Fill = WITHIN_5,
    schedule: Schedule | Callable[[int, int, int], Schedule] | None = None,
    epilogue: Epilogue = CAST,
) -> Problem:
    stack = () if batch is None else (batch,)
    values = WITHIN_5 if uniform else values
    order = schedule(m, n, k) if callable(schedule) else schedule
    output = Buffer(out or format, (*stack, m, n))

    def draw(seed: int) -> Data:
        rand = Rand(seed)
        data = {
            "a": matrix(rand, values, format, layouts[0], *stack, m, k),
            "b": matrix(rand, values, format, layouts[1], *stack, k, n),
        }
        if epilogue.operand:
            data["x"] = rand.fill(values, format, *({"m": m, "n": n}[axis] for axis in epilogue.operand))
        return data

    def operands(data: Data, starts: bool) -> tuple[np.ndarray | None, list[np.ndarray]]:
        """The accumulator's first value, and what is left for the epilogue."""
        return (host.single(data["x"]), []) if starts else (None, [data["x"]] if epilogue.operand else [])

    def device(data: Data) -> np.ndarray:
        start, rest = operands(data, epilogue.device_starts_at_operand)
        if epilogue.device is fixpipe and k > 1:  # as one step, whose faults diagnose can solve for
            return matmul(data["a"], data["b"], start, chip=chip, schedule=order or Plain(), out_dtype=output.format)
        product = mmad(data["a"], data["b"], start, chip=chip, schedule=order)
        return epilogue.device(product, *rest, chip=chip, out_dtype=output.format)

    def references(data: Data) -> Data:
        start, rest = operands(data, epilogue.host_starts_at_operand)
        total = host.sequential_sum(data["a"], data["b"], start)
        return {"golden": host.piecewise(epilogue.host, total, *rest, out=total)}

    return Problem(draw, device, references, (output,), tolerance(k))


def small_gemm(chip: Chip, m: int, n: int, k: int) -> Problem:
    tiles = ceil_div(m, 128) * ceil_div(n, 256)
    require(tiles <= chip.cores, f"m and n must make at most {chip.cores} tiles of 128x256, one per core, got {tiles}")
    return gemm(chip, m, n, k)


def blocked_gemm(chip: Chip, m: int, n: int, k: int) -> Problem:
    require(k % 16 == n % 16 == 0, f"k and n must be multiples of 16 for B in zN, got {k} and {n}")
    return gemm(chip, m, n, k, layouts="RZ", schedule=Shuffled(order="z"))


def dynamic_gemm(chip: Chip, m: int, n: int, k: int, layout_a: str, layout_b: str) -> Problem:
    schedule = Dynamic(a_column_major=layout_a == "C", b_column_major=layout_b == "C")
    problem = gemm(chip, m, n, k, layouts=layout_a + layout_b, schedule=schedule)
    return replace(problem, device=lambda data: vector.mul(data["a"], data["b"], chip=chip)) if k == 1 else problem


def double_checked_gemm(chip: Chip, m: int, n: int, k: int) -> Problem:
    """An output that misses the tolerance still passes if it is about as close to float64 as the golden is."""
    problem = gemm(chip, m, n, k, format=FLOAT32)
    ratios = Rule("catlass_metrics", {"limits": (5, 1.5, 1.5)}, "truth", "golden")
    return replace(
        problem,
        truth=lambda data: {"truth": matmul.reference(data["a"], data["b"])},
        rules=(*problem.rules, ratios),
        any_rule=True,
    )


def weight_only_gemm(chip: Chip, m: int, n: int, k: int, *, offset: float, scale: float) -> Problem:
    def draw(seed: int) -> Data:
        rand = Rand(seed)
        return {"a": rand.fill(WITHIN_5, FLOAT16, m, k), "b": rand.fill(Integers(8), INT8, k, n)}

    def references(data: Data) -> Data:
        halves = (np.arange(256).astype(np.int8) + np.float16(offset)) * np.float16(scale)
        b = host.piecewise(halves.take, data["b"], out=np.empty((k, n), np.float16))
        return {"golden": host.sequential_sum(data["a"], b)}

    return Problem(
        draw,
        lambda data: quant_matmul(data["a"], data["b"], b_offset=offset, b_scale=scale, chip=chip),
        references,
        (Buffer(FLOAT16, (m, n)),),
        tolerance(k),
    )


class _Strided:
    """A batch of matrices in a flat buffer with gaps."""

    def __init__(
        self, name: str, shape: tuple[int, int, int], layout: str, leading: int | None, stride: int | None
    ) -> None:
        outer, inner = shape[1:] if layout == "R" else shape[:0:-1]
        leading = leading or inner
        stride = stride or leading * outer
        span = (outer - 1) * leading + inner
        require(leading >= inner, f"ld{name} must be at least {inner}, got {leading}")
        require(stride >= span, f"stride_{name} must be at least {span}, got {stride}")
        self.shape, self.steps = shape, (stride, leading, 1) if layout == "R" else (stride, 1, leading)
        self.length = (shape[0] - 1) * stride + span

    def view(self, flat: np.ndarray) -> np.ndarray:
        return as_strided(flat, self.shape, [step * flat.strides[0] for step in self.steps])

    def store(self, matrices: np.ndarray) -> np.ndarray:
        flat = np.zeros(self.length, matrices.dtype)
        self.view(flat)[...] = matrices
        return flat


def strided_gemm(
    chip: Chip, batch: int, m: int, n: int, k: int, layout_a: str = "R", layout_b: str = "R", **steps: int
) -> Problem:
    a, b, c = (
        _Strided(name, (batch, *shape), layout, steps.get(f"ld{name}"), steps.get(f"stride_{name}"))
        for name, shape, layout in (("a", (m, k), layout_a), ("b", (k, n), layout_b), ("c", (m, n), "R"))
    )

    def draw(seed: int) -> Data:
        rand = Rand(seed)
        return {
            "a": a.view(rand.fill(WITHIN_5, FLOAT16, a.length)),
            "b": b.view(rand.fill(WITHIN_5, FLOAT16, b.length)),
        }

    return Problem(
        draw,
        lambda data: matmul(data["a"], data["b"], chip=chip, schedule=Plain()),
        lambda data: {"golden": c.store(host.sequential_sum(data["a"], data["b"]))},
        (Buffer(FLOAT16, (c.length,)),),
        tolerance(k),
        to_stored=c.store,
        from_stored=c.view,
        compared=lambda data: c.store(np.ones(c.shape, bool)),
    )
