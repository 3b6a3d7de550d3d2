"""Integer, weight-only, MX and sparse products, and Fixpipe."""

import ml_dtypes
import numpy as np
import torch

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, cut, recipe, spans
from benchmarks.fault_study.sets.open_a.gemm import gemm


@recipe("quantised", dtypes=("fp32",))
def int8_matmul(data: Data) -> Job:
    a, b = data.integers(80, 328), data.integers(328, 160)

    def kernel(run: Run) -> np.ndarray:
        out = gemm(run, a.view(np.uint8) if run.fault == "int8_read_unsigned" else a, b).astype(np.int32)
        return out.astype(np.int16).astype(np.int32) if run.fault == "sum_wraps_at_16_bits" else out

    return Job(cubesim.matmul, (a, b), kernel, lambda a, b: a.int() @ b.int(), exact=True)


def _dequantise(run: Run, acc: np.ndarray, a_scale: np.ndarray, b_scale: np.ndarray) -> np.ndarray:
    a_scale, b_scale = run.wide(a_scale), run.wide(b_scale)
    if run.fault == "token_scale_offset_missing":
        a_scale = np.resize(a_scale[: run.tile_m], len(a_scale))
    if run.fault == "channel_scale_in_bf16":
        b_scale = run.rounded(b_scale, ml_dtypes.bfloat16)
    if run.fault == "per_tensor_scale":
        b_scale[:] = b_scale[0]
    scale = np.tile(b_scale, (len(acc), 1))
    if run.fault == "channel_scale_stale":
        scale[:64, 128:] = b_scale[: len(b_scale) - 128]
    if run.fault == "accumulator_through_fp16":
        acc = run.rounded(acc, np.float16)
    out = acc * scale * a_scale[:, None]
    if run.fault == "token_scale_races":
        out[70, :64] = acc[70, :64] * b_scale[:64]
    return out


@recipe("quantised", dtypes=NARROW)
def w8a8(data: Data) -> Job:
    a, b, bias = data.integers(100, 512), data.integers(512, 200), data.floats(200, dtype=np.float32)
    options = {"a_scale": data.scales(100), "b_scale": data.scales(200), "out_dtype": data.dtype}

    def kernel(run: Run) -> np.ndarray:
        acc, scales = gemm(run, a, b), (options["a_scale"], options["b_scale"])
        if run.fault == "bias_before_scales":
            return run.store(_dequantise(run, acc + bias, *scales), data.dtype)
        return run.store(_dequantise(run, acc, *scales) + bias, data.dtype)

    return Job(cubesim.quant_matmul, (a, b, bias), kernel, options=options)


@recipe("quantised", dtypes=NARROW)
def w8a8_blocks(data: Data) -> Job:
    a, b, a_scale, b_scale = data.integers(48, 512), data.integers(512, 256), data.scales(48, 4), data.scales(4, 2)

    def kernel(run: Run) -> np.ndarray:
        a_scales = run.wide(a_scale.reshape(4, 48).T if run.fault == "group_scales_transposed" else a_scale)
        out = np.zeros((48, 256), run.working)
        for group, block in enumerate(spans(512, 128)):
            b_scales = b_scale[max(group - 1, 0) if run.fault == "group_scale_lags" else group].repeat(128)
            out += gemm(run, a[:, block], b[block]) * (a_scales[:, [group]] * b_scales)
        return run.store(out, data.dtype)

    options = {"a_scale": a_scale, "b_scale": b_scale, "group_size": 128, "out_dtype": data.dtype}
    return Job(cubesim.quant_matmul, (a, b), kernel, options=options)


@recipe("quantised", dtypes=NARROW)
def w4a16(data: Data) -> Job:
    a, b = data.floats(40, 448), data.integers(448, 128, bits=4)
    scale, offset = data.scales(4, 128, dtype=data.dtype), data.random.integers(-2, 3, (4, 128)).astype(data.dtype)

    def kernel(run: Run) -> np.ndarray:
        codes, groups = b, np.arange(448) // 128
        if run.fault == "int4_unsigned":
            codes = b & 15
        if run.fault == "nibbles_swapped":
            codes = b[:, np.arange(128) ^ 1]
        if run.fault == "int4_packed_along_k":
            codes = b.reshape(224, 2, 64, 2).swapaxes(1, 3).reshape(448, 128)
        if run.fault == "group_count_floored":
            groups = np.minimum(groups, 2)
        sign = -1 if run.fault == "offset_subtracted" else 1
        weights = (run.wide(codes) + sign * run.wide(offset)[groups]) * run.wide(scale)[groups]
        return run.store(gemm(run, a, run.rounded(weights, data.dtype)), data.dtype)

    options = {"b_scale": scale, "b_offset": offset, "group_size": 128}
    return Job(cubesim.quant_matmul, (a, b.astype(ml_dtypes.int4)), kernel, options=options)


@recipe("grouped", dtypes=NARROW)
def grouped_w8a8(data: Data) -> Job:
    a, b, ends = data.integers(120, 256), data.integers(3, 256, 96), [33, 70, 120]
    a_scale, b_scale = data.scales(120), data.scales(3, 96)

    def kernel(run: Run) -> np.ndarray:
        parts = []
        for group, (start, end) in enumerate(zip([0, *ends[:-1]], ends, strict=True)):
            tokens = a_scale[: end - start] if run.fault == "token_scales_restart" else a_scale[start:end]
            channels = b_scale[group - 1 if run.fault == "other_experts_scales" and group == 2 else group]
            parts.append(_dequantise(run, gemm(run, a[start:end], b[group]), tokens, channels))
        return run.store(np.concatenate(parts), data.dtype)

    options = {"a_scale": a_scale, "b_scale": b_scale, "out_dtype": data.dtype}
    return Job(cubesim.grouped_matmul, (a, b, ends), kernel, options=options)


@recipe("quantised", dtypes=("fp16",))
def fixpipe(data: Data) -> Job:
    acc, scale = data.floats(64, 96, scale=3000, dtype=np.float32).astype(np.int32), data.scales(96)

    def kernel(run: Run) -> np.ndarray:
        scales = cut(np.roll(scale, 16) if run.fault == "scales_shifted" else scale, 10)
        out = run.wide(acc) * scales
        return run.store(out if run.fault == "relu_lost" else np.maximum(out, 0), np.float16)

    return Job(cubesim.fixpipe, (acc, "fp16"), kernel, options={"scale": scale, "relu": True})


def _mx(data: Data, elements: str) -> Job:
    def operand(lines: int) -> cubesim.MXArray:
        spread = 2.0 ** data.random.integers(-1, 2, (lines, 9)).repeat(32, 1)
        return cubesim.mx_quantize((data.floats(lines, 288, dtype=np.float64) * spread).astype(np.float32), elements)

    a, w = operand(72), operand(144)

    def kernel(run: Run) -> np.ndarray:
        a_codes, blocks = run.wide(a.elements), np.arange(288) // 32
        a_bytes, w_bytes = (x.block_scales().view(np.uint8).astype(int) for x in (a, w))
        if run.fault == "scale_pairs_swapped":
            a_bytes[:, :8] = a_bytes[:, np.arange(8) ^ 1]
        if run.fault == "scale_pitch_unpadded":
            w_bytes = np.pad(w_bytes, ((0, 0), (0, 1)), mode="edge").reshape(-1)[: w_bytes.size].reshape(-1, 9)
        if run.fault == "scale_bias_128":
            a_bytes -= 1
        if run.fault == "scale_count_floored":
            blocks = np.minimum(blocks, 7)
        if run.fault == "fp4_nibbles_swapped":
            a_codes = a_codes[:, np.arange(288) ^ 1]
        if run.fault == "fp4_subnormals_flushed":
            a_codes[np.abs(a_codes) < 1] = 0
        left, right = (
            a_codes * 2.0 ** (a_bytes[:, blocks] - 127),
            run.wide(w.elements) * 2.0 ** (w_bytes[:, blocks] - 127),
        )
        return run.store(gemm(run, left, right.T), data.dtype)

    return Job(cubesim.mx_matmul, (a, w.mT), kernel, options={"out_dtype": data.dtype})


recipe("mx, sparse", chips=("950",), name="mxfp8")(lambda data: _mx(data, "e4m3"))
recipe("mx, sparse", chips=("950",), name="mxfp4")(lambda data: _mx(data, "e2m1"))


@recipe("mx, sparse", dtypes=("fp32",), chips=("910b",))
def sparse(data: Data) -> Job:
    a, w = data.integers(48, 256), data.integers(80, 64, 4)
    w[data.random.random(w.shape).argsort(-1) < 2] = 0
    weights = cubesim.sparse_compress(w.reshape(80, 256))

    def kernel(run: Run) -> np.ndarray:
        shifts = np.array([6, 4, 2, 0] if run.fault == "index_bits_reversed" else [0, 2, 4, 6])
        index = (weights.index[..., None] >> shifts & 3).reshape(80, 128)
        if run.fault == "index_block_stale":
            index[:, 96:] = index[:, 32:64]
        second = 0 if run.fault == "second_index_from_zero" else np.arange(128) % 2
        dense = np.zeros((80, 256), np.int32)
        np.add.at(dense, (np.arange(80)[:, None], np.arange(128) // 2 * 4 + second + index), weights.values)
        return gemm(run, a, dense.T).astype(np.int32)

    return Job(cubesim.sparse_matmul, (a, weights), kernel, exact=True)


@recipe("reductions")
def atomic_add(data: Data) -> Job:
    memory, *addends = data.floats(5, 48, 128)

    def kernel(run: Run) -> np.ndarray:
        total = run.wide(memory)
        for arrival, addend in enumerate(addends[::-1] if run.descending else addends):
            updated = run.rounded(total + run.wide(addend), data.dtype)
            if run.fault == "update_lost" and arrival == 2:
                updated[7] = total[7]
            total = updated
        return run.store(total, data.dtype)

    return Job(cubesim.atomic_add, (memory, *addends), kernel, lambda *terms: torch.stack(terms).sum(0))
