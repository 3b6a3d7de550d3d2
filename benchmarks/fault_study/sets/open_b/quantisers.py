"""Casts and quantisers."""

import ml_dtypes
import numpy as np

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, recipe, spans
from benchmarks.fault_study.sets.open_b.tiles import to_int8


@recipe("casts, quantisers")
def per_token_quant(data: Data) -> Job:
    x = data.floats(70, 300)

    def kernel(run: Run) -> tuple:
        rows = run.wide(x)
        sizes = rows if run.fault == "maximum_without_abs" else np.abs(rows)
        scale = np.max([sizes[:, block].max(-1) for block in run.blocks(300)], 0) / 127
        codes = np.zeros_like(rows)
        for tile in spans(70, run.tile_m):
            own = scale[: tile.stop - tile.start] if run.fault == "scale_without_row_offset" else scale[tile]
            codes[tile] = rows[tile] / own[:, None]
        if run.fault == "codes_truncated":
            codes = np.trunc(codes)
        return to_int8(run, codes), scale

    return Job(cubesim.dynamic_quant, (x,), kernel)


@recipe("casts, quantisers")
def static_quant(data: Data) -> Job:
    x, scale = data.floats(60, 256), data.scales(256) * 3
    offset = data.random.integers(-10, 11, 256).astype(np.float32)

    def kernel(run: Run) -> np.ndarray:
        codes = run.wide(x) / run.wide(scale) + run.wide(offset)
        if run.fault == "codes_wrap":
            return np.rint(codes).astype(np.int32).astype(np.int8)
        if run.fault == "rounded_through_fp16":
            codes = run.rounded(codes, np.float16)
        return to_int8(run, codes)

    return Job(cubesim.quantize, (x, scale, offset), kernel, exact=True)


@recipe("casts, quantisers", chips=("950",))
def fp8_cast(data: Data) -> Job:
    x = data.floats(50, 256, scale=150)

    def kernel(run: Run) -> np.ndarray:
        values = run.wide(x)
        if run.fault != "not_clamped" and run.working is not np.float64:
            values = np.clip(values, -448, 448)
        return run.store(values, ml_dtypes.float8_e4m3fn)

    return Job(cubesim.cast, (x, "e4m3"), kernel, options={"saturate": True}, exact=True)


@recipe("casts, quantisers", NARROW, ("950",))
def mxfp4_quant(data: Data) -> Job:
    x = data.floats(40, 256)

    def kernel(run: Run) -> tuple:
        blocks = run.wide(x).reshape(40, -1, 32)
        largest = np.abs(blocks).max(-1, keepdims=True)
        exponent = np.frexp(largest)[1] - 3
        if run.fault == "exponent_after_division":
            exponent = np.frexp(largest / 6)[1] - 1
        values = np.clip(np.ldexp(blocks, -exponent), -6, 6).reshape(x.shape)
        if run.fault == "ties_away":
            values = np.nextafter(values, 2 * values)
        return values.astype(ml_dtypes.float4_e2m1fn), (exponent[..., 0] + 127).astype(np.uint8)

    def wrap(output: tuple) -> cubesim.MXArray:
        return cubesim.MXArray.from_block_scales(*output, axis=1)

    return Job(cubesim.mx_quantize, (x, "e2m1"), kernel, exact=True, wrap=wrap)
