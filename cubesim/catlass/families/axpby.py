"""The BLAS-style examples, `alpha * A @ B + beta * X`. As upstream, their tolerance follows the size of X."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cubesim import vector
from cubesim.catlass import host
from cubesim.catlass.fills import Rand, Uniform
from cubesim.catlass.problem import Buffer, Data, Problem, require, tolerance
from cubesim.engine.schedules import Schedule, Shuffled
from cubesim.formats.catalog import FLOAT16, FLOAT32, Format
from cubesim.formats.convert import cast
from cubesim.hardware.chip import Chip
from cubesim.ops.matmul.mmad import mmad
from cubesim.ops.quant.fixpipe import fixpipe

Tile = tuple[int, int, int]

_VALUES = Uniform(-1, 1)
_LANES, _RUN = 64, 512


def axpby(chip: Chip, m: int, n: int, k: int, *, tile: Tile) -> Problem:
    return _independent_products(chip, [(m, n, k)], FLOAT32, tile, (m, n))


def cube_gemv(chip: Chip, m: int, n: int) -> Problem:
    return _independent_products(chip, [(m, 1, n)], FLOAT32, (32, 1, 512), (m,))


def grouped_axpby(chip: Chip, groups: int, m_list: list[int], n_list: list[int], k_list: list[int]) -> Problem:
    for name, sizes in {"m_list": m_list, "n_list": n_list, "k_list": k_list}.items():
        require(len(sizes) == groups, f"{name} must have {groups} entries, one per group, got {len(sizes)}")
    shapes = list(zip(m_list, n_list, k_list, strict=True))
    return _independent_products(chip, shapes, FLOAT16, (128, 256, 256), (sum(m * n for m, n, _ in shapes),))


def vector_gemv(chip: Chip, m: int, n: int) -> Problem:
    def device(data: Data) -> np.ndarray:
        a, x = data["a"].reshape(m, n), vector.mul(data["b"], data["alpha"], chip=chip)
        total = vector.mul(data["x"], data["beta"], chip=chip)
        for run in range(0, n, _RUN):
            lanes = vector.mul(a[:, run : run + _LANES], x[run : run + _LANES], chip=chip)
            for start in range(run + _LANES, min(run + _RUN, n), _LANES):
                columns, used = slice(start, start + _LANES), lanes[:, : n - start]
                used[...] = vector.mul_add(a[:, columns], x[columns], used, chip=chip)
            total = vector.add(vector.reduce_sum(lanes, chip=chip), total, chip=chip)
        return total

    return replace(cube_gemv(chip, m, n), device=device)


def _independent_products(
    chip: Chip, shapes: list[Tile], format: Format, tile: Tile, shape: tuple[int, ...]
) -> Problem:
    """Each buffer holds the products' matrices end to end."""
    extents = {"a": [(m, k) for m, _, k in shapes], "b": [(k, n) for _, n, k in shapes]}
    extents["x"] = [(m, n) for m, n, _ in shapes]
    sizes = {name: [rows * columns for rows, columns in each] for name, each in extents.items()}

    def draw(seed: int) -> Data:
        rand = Rand(seed)
        factors = {name: rand.fill(_VALUES, FLOAT32, len(shapes)) for name in ("alpha", "beta")}
        return factors | {name: rand.fill(_VALUES, format, sum(each)) for name, each in sizes.items()}

    def products(data: Data) -> Iterator[tuple[np.ndarray, ...]]:
        matrices = (map(np.reshape, np.split(data[name], np.cumsum(sizes[name])), extents[name]) for name in "abx")
        return zip(data["alpha"][:, None], data["beta"][:, None], *matrices, strict=True)

    def device(data: Data) -> np.ndarray:
        schedule: Schedule = Shuffled(tile=tile, order="row")
        results = []
        for alpha, beta, a, b, x in products(data):
            product = fixpipe(mmad(a, b, chip=chip, schedule=schedule), format, chip=chip)
            terms = (vector.mul(term, cast(by, format), chip=chip) for term, by in ((product, alpha), (x, beta)))
            results.append(vector.add(*terms, chip=chip))
            schedule = schedule.after(*x.shape)
        return np.concatenate(results, axis=None).reshape(shape)

    def references(data: Data) -> Data:
        results = [
            beta * host.single(x) + host.sequential_sum(alpha * host.single(a), host.single(b))
            for alpha, beta, a, b, x in products(data)
        ]
        return {"golden": np.concatenate(results, axis=None).reshape(shape)}

    return Problem(draw, device, references, (Buffer(format, shape),), tolerance(sum(sizes["x"])))
