"""Casts and quantisers. Each has one right result, so these follow the steps in docs/reference."""

from functools import partial

import ml_dtypes
import numpy as np
import torch

import cubesim
from benchmarks.fault_study.jobs import Data, Job, Run, cut, recipe

FAMILY = "casts, quantisers"


def _cast(data: Data, name: str, scale: float) -> Job:
    x, dtype = data.floats(100, 500, scale=scale, dtype=np.float32), np.dtype(name)
    limits = ml_dtypes.finfo(dtype)

    def kernel(run: Run) -> np.ndarray:
        wide = x
        if run.fault == "cast_ties_away":
            wide = np.where(np.abs(x) < float(limits.tiny), x, cut(x, limits.nmant, nearest=True))
        if run.fault == "cast_through_fp16":
            wide = x.astype(np.float16).astype(np.float32)
        if run.fault == "subnormals_flushed":
            wide = np.where(np.abs(x) < float(limits.tiny), x * 0, x)
        if run.fault == "overflow_saturates":
            wide = np.clip(x, float(limits.min), float(limits.max))
        return run.store(wide, dtype)

    return Job(cubesim.cast, (x, name), kernel, lambda x, name: x.to(getattr(torch, name)), exact=True)


for name, scale in {"float16": 2e4, "bfloat16": 1, "float8_e5m2": 1e-3}.items():
    recipe(FAMILY, dtypes=("fp32",), name=f"cast_{name}")(partial(_cast, name=name, scale=scale))


@recipe(FAMILY, dtypes=("fp32",))
def to_hf32(data: Data) -> Job:
    x, bits = data.floats(64, 200), 11 if data.chip == "910b" else 10

    def kernel(run: Run) -> np.ndarray:
        return cut(x, bits, nearest=run.fault != "hf32_truncates")

    return Job(cubesim.to_hf32, (x,), kernel, options={"rounding": "away"}, exact=True)


def _to_int8(run: Run, x: np.ndarray) -> np.ndarray:
    if run.fault == "codes_through_fp16":
        x = x.astype(np.float16)
    codes = np.trunc(x) if run.fault == "codes_truncated" else np.rint(x)
    if run.fault == "codes_wrap":
        return codes.astype(np.int32).astype(np.int8)
    return np.clip(codes, -127 if run.fault == "clamped_at_127" else -128, 127).astype(np.int8)


@recipe(FAMILY)
def quantize(data: Data) -> Job:
    x, scale, offset = data.floats(64, 200), data.scales(200), np.float32(data.random.integers(-9, 9, 200))

    def kernel(run: Run) -> np.ndarray:
        wide = x.astype(np.float32)
        return _to_int8(run, (wide + offset) / scale if run.fault == "offset_before_scale" else wide / scale + offset)

    def by_torch(x, scale, offset):
        return (x.float() / scale + offset).round().clamp(-128, 127).to(torch.int8)

    return Job(cubesim.quantize, (x, scale, offset), kernel, by_torch, exact=True)


@recipe(FAMILY)
def dynamic_quant(data: Data) -> Job:
    x, smooth = data.floats(48, 600), data.random.uniform(0.5, 2, 600).astype(data.dtype)

    def kernel(run: Run) -> tuple:
        wide = x.astype(np.float32) * (1 if run.fault == "smoothing_skipped" else smooth.astype(np.float32))
        seen = wide[:, :512] if run.fault == "max_misses_tail" else wide
        top = (seen if run.fault == "max_without_abs" else np.abs(seen)).max(-1, keepdims=True)
        largest = np.float32(128 if run.fault == "range_of_128" else 127)
        scale = top * (1 / largest)
        used = np.resize(top[:32], top.shape) if run.fault == "row_offset_missing" else top
        return _to_int8(run, wide * (largest / used) if data.chip == "910b" else wide / (used * (1 / largest))), scale[
            :, 0
        ]

    return Job(cubesim.dynamic_quant, (x,), kernel, options={"smooth": smooth}, exact=True)


@recipe(FAMILY, chips=("950",))
def mx_quantize(data: Data) -> Job:
    x = data.floats(48, 256)

    def kernel(run: Run) -> tuple:
        blocks = x.astype(np.float64).reshape(48, 8, 32)
        top = np.abs(blocks).max(-1, keepdims=True)
        if run.fault == "blocks_of_64":
            top = top.reshape(48, 4, 2).max(-1).repeat(2, -1)[..., None]
        exponent = np.ceil(np.log2(top / 448)) if run.fault == "scale_rounded_up" else np.floor(np.log2(top)) - 8
        scaled = blocks / 2**exponent
        elements = scaled if run.fault == "elements_not_clamped" else np.clip(scaled, -448, 448)
        return elements.reshape(x.shape).astype(ml_dtypes.float8_e4m3fn), (exponent[..., 0] + 127).astype(np.uint8)

    def wrap(output: tuple) -> cubesim.MXArray:
        return cubesim.MXArray.from_block_scales(*output, axis=1)

    return Job(cubesim.mx_quantize, (x, "e4m3"), kernel, exact=True, wrap=wrap)
