"""Outputs of the vector unit."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from benchmarks.recordings.cube import CATLASS
from benchmarks.recordings.recording import DEFAULT, Recording, Sources, differing
from cubesim import Chip, get_chip, vector

_LANES, _RUN = 64, 512


def gemv_910b(sources: Sources) -> Recording:
    """Two fp32 GEMVs on a 910B3's vector unit, row-major and column-major (CATLASS's history)."""
    data = _gemv_files(sources) if sources.has(CATLASS) else sources.extract("910b_fp32_vector_gemv", CATLASS)

    def by_rows(chip: Chip, total: Callable[[np.ndarray], np.ndarray]) -> int:
        a, x, y = data["rm_matrix"], data["rm_x"], data["rm_y"]
        for run in range(0, len(x), _RUN):
            lanes = np.zeros((len(a), _LANES), np.float32)
            for start in range(run, min(run + _RUN, len(x)), _LANES):
                columns, used = slice(start, start + _LANES), lanes[:, : len(x) - start]
                used[...] = vector.mul_add(a[:, columns], x[columns], used, chip=chip)
            y = vector.add(y, total(lanes))
        return differing(y, data["rm_device"])

    def by_columns(chip: Chip) -> int:
        y = vector.mul(data["cm_y"], 0.5)  # alpha and beta are not committed; they follow from the golden
        for column, factor in zip(data["cm_matrix"].T, vector.mul(data["cm_x"], 1.5), strict=True):
            y = vector.mul_add(column, factor, y, chip=chip)
        return differing(y, data["cm_device"])

    chip = get_chip("910B3")
    fused = replace(chip, fused_multiply_add=True)
    models = {
        DEFAULT: lambda: (by_rows(chip, vector.reduce_sum), by_columns(chip)),
        "fused multiply-add": lambda: (by_rows(fused, vector.reduce_sum), by_columns(fused)),
        "lanes summed left to right": lambda: (by_rows(chip, lambda lanes: lanes.cumsum(1)[:, -1]), by_columns(chip)),
    }
    return Recording(f"of {len(data['rm_y']):,} and {len(data['cm_y']):,} outputs, those that differ", (0, 0), models)


def _gemv_files(sources: Sources) -> dict[str, np.ndarray]:
    files = {"matrix": "input/matrix_gm", "x": "input/vector_gm", "y": "input/vector_y_gm", "device": "output/our_res"}
    data = {
        f"{order}_{name}": sources.read(
            CATLASS, f"{commit}:examples/04_gemv_aiv/02_fp32_{order}_gemv_aiv/data/{file}.bin", "f4"
        )
        for order, commit in (("rm", "98e20b4b5f78"), ("cm", "7ff6ce8f03b1"))
        for name, file in files.items()
    }
    data["rm_matrix"] = data["rm_matrix"].reshape(len(data["rm_y"]), -1)
    data["cm_matrix"] = data["cm_matrix"].reshape(-1, len(data["cm_y"])).T
    return data


def sinh(sources: Sources) -> Recording:
    """Two fp16 sinh kernels built for the 910B: through Exp, and through Exp and Reciprocal (SinhCustom)."""

    def pair(name: str, repository: str, *blobs: str) -> list[np.ndarray]:
        if sources.has(repository):
            return [sources.read(repository, blob, "f2") for blob in blobs]
        return [sources.extract("fp16_sinh", repository)[f"{name}_{part}"] for part in ("x", "device")]

    x, device = pair("exp_exp", "sam28403/SinhCustom", "e033048f", "5bcf4535")
    other_x, other_device = pair("exp_reciprocal", "XinyiLiu577086410/SinhCustom", "5c70777f", "4a45cfdc")

    def counts(reciprocal: Callable[[np.ndarray], np.ndarray]) -> tuple[int, int]:
        growing = vector.exp(other_x)
        return (
            differing(vector.mul(vector.sub(vector.exp(x), vector.exp(-x)), 0.5), device),
            differing(vector.mul(vector.sub(growing, reciprocal(growing)), 0.5), other_device),
        )

    models = {
        DEFAULT: lambda: counts(vector.reciprocal),
        "a division for Reciprocal": lambda: counts(lambda x: vector.divide(1, x)),
    }
    return Recording(f"of {len(x):,} and {len(other_x):,} outputs, those that differ", (0, 0), models)


def _ulps_off(result: np.ndarray, printed: str) -> list[int]:
    """The device's values less the result's, where they differ."""
    gaps = np.array(printed.split(), np.float32).view(np.int32) - result.ravel().view(np.int32)
    return gaps[gaps != 0].tolist()


def exp_910b(sources: Sources) -> Recording:
    """fp32 exp and 1/x at the ends of the range on a 910B3 (ascend_fla_dev)."""
    x = np.float32([-80, -85, -87, -87.3, -88, -88.7, -89, -95, -100, -103, -104, -110, 80, 85, 87, 88, 88.7, 89])
    powers = """
        1.8048513285848406e-35 1.2160992719555806e-37 1.6458114537543937e-38 1.2192433092680476e-38
        6.054602886494416e-39 3.006635794144578e-39 2.2273639090442967e-39 5.521115949439779e-42
        3.783505853677006e-44 1.401298464324817e-45 0 0 5.540622484676759e34 8.223012393018281e36
        6.076030347399616e37 1.6516362661361307e38 3.325976864406685e38 inf"""
    divisors = np.float32([1.18e-38, 6.05e-39, 3e-39, 2.23e-39])
    inverses = "8.474576894043213e37 1.6528926599990289e38 3.3333324830735454e38 inf"

    def gaps(chip: Chip) -> tuple[list[int], list[int]]:
        return _ulps_off(vector.exp(x, chip=chip), powers), _ulps_off(vector.divide(1, divisors, chip=chip), inverses)

    flushing = replace(get_chip("910B3"), vector_flushes_subnormals=True)
    models = {DEFAULT: lambda: gaps(get_chip("910B3")), "subnormals flushed": lambda: gaps(flushing)}
    return Recording("of 18 and 4 values, the ULPs by which some differ", ([], []), models)


def exp_950(sources: Sources) -> Recording:
    """fp32 exp and divide on a 950 (PyPTO's API pages)."""
    eighths = np.arange(8, dtype=np.float32) / 8
    powers = "54.598148 61.867809 70.105408 79.439842 90.017128 102.002769 115.584282 130.974152"
    dividends = np.float32([[29], [45], [29]]) + eighths
    divisors = np.float32([[1.25], [1.25], [1.75]]) + np.float32([[2], [2], [0]]) * eighths
    quotients = """
        23.200001 19.416666 16.714285 14.6875 13.111111 11.85 10.818182 9.958333
        36 30.083332 25.857143 22.6875 20.222221 18.25 16.636364 15.291666
        16.571428 16.642857 16.714285 16.785715 16.857143 16.928572 17 17.071428"""

    def gaps() -> tuple[list[int], list[int]]:
        results = vector.exp(4 + eighths, chip="950"), vector.divide(dividends, divisors, chip="950")
        return _ulps_off(results[0], powers), _ulps_off(results[1], quotients)

    return Recording("of 8 and 24 values, the ULPs by which some differ", ([], []), {DEFAULT: gaps})
