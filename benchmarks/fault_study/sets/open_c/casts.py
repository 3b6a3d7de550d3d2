"""Casts and quantisers."""

import ml_dtypes
import numpy as np

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, recipe, spans
from benchmarks.fault_study.sets.open_c.common import codes, empty, size


@recipe("casts, quantisers", NARROW)
def per_token_quantiser(data: Data) -> Job:
    x = data.floats(76, 264)

    def kernel(run: Run) -> tuple[np.ndarray, np.ndarray]:
        values, scaled = run.wide(x), empty(run, *x.shape)
        scales = (values if run.fault == "maximum_without_abs" else np.abs(values)).max(1) / 127
        for rows in spans(len(x), run.tile_m):
            loaded = slice(size(rows)) if run.fault == "scale_without_start_row" else rows
            scaled[rows] = values[rows] / scales[loaded, None]
        if run.fault == "quotient_narrowed_then_cut":
            scaled = np.trunc(run.rounded(scaled, data.dtype))
        return codes(run, scaled), run.store(scales, np.float32)

    return Job(cubesim.dynamic_quant, (x,), kernel)


@recipe("casts, quantisers")
def unsigned_quantiser(data: Data) -> Job:
    x, scale = data.floats(60, 144), data.scales(144) * 2
    offset = data.random.integers(100, 150, 144).astype(np.float32)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x)
        scaled = (values * scale if run.fault == "scale_inverted" else values / scale) + offset
        if run.fault == "cast_truncates":
            scaled = np.trunc(scaled)
        if run.fault == "negatives_lose_sign":
            scaled = np.abs(scaled)
        if run.fault == "narrowing_wraps":
            scaled = np.rint(scaled) % 256
        return codes(run, scaled, np.uint8)

    return Job(cubesim.quantize, (x, scale, offset, "uint8"), kernel, exact=True)


@recipe("casts, quantisers", chips=("950",))
def e5m2_cast(data: Data) -> Job:
    x = data.floats(50, 160, scale=150)

    def kernel(run: Run) -> np.ndarray:
        values, top = run.wide(x), 448 if run.fault == "clamped_to_e4m3_range" else 57344
        if run.fault == "cast_through_bf16":
            values = run.rounded(values, ml_dtypes.bfloat16)
        return run.store(np.clip(values, -top, top), ml_dtypes.float8_e5m2)

    return Job(cubesim.cast, (x, "e5m2"), kernel, options={"saturate": True}, exact=True)
