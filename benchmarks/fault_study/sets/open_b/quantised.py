"""Products of integer, MX and sparse operands."""

import ml_dtypes
import numpy as np

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, recipe, spans
from benchmarks.fault_study.sets.open_b.tiles import gemm, integer_gemm, tiles, with_pitch


@recipe("quantised", NARROW)
def w8a8(data: Data) -> Job:
    m, k, n = 100, 384, 208
    a, b, bias = data.integers(m, k), data.integers(k, n), data.floats(n, dtype=np.float32)
    a_scale, b_scale = data.scales(m), data.scales(n)

    def kernel(run: Run) -> np.ndarray:
        out, previous = np.zeros((m, n), run.working), b_scale
        for rows, columns in tiles(run, m, n):
            acc, channels = run.wide(integer_gemm(run, a[rows], b[:, columns])), run.wide(b_scale[columns])
            if run.fault == "scale_read_before_ready" and rows.start and columns.start:
                channels = previous[: len(channels)]
            if run.fault == "accumulator_through_fp16":
                acc = run.rounded(acc, np.float16)
            tokens, previous = run.wide(a_scale[rows, None]), channels
            if run.fault == "token_scale_as_scalar":
                tokens = a_scale[0]
            if run.fault == "bias_before_token_scale":
                out[rows, columns] = (acc * channels + bias[columns]) * tokens
            else:
                out[rows, columns] = acc * channels * tokens + run.wide(bias[columns])
        return run.store(out, data.dtype)

    options = {"a_scale": a_scale, "b_scale": b_scale, "out_dtype": data.dtype}
    return Job(cubesim.quant_matmul, (a, b, bias), kernel, options=options)


@recipe("quantised", NARROW)
def w8a8_static(data: Data) -> Job:
    m, k, n = 70, 320, 144
    a, b, scale = data.integers(m, k), data.integers(k, n), data.scales(n) / 64
    bias = -11 * b.sum(0, dtype=np.int32)  # the activations' zero point, folded

    def kernel(run: Run) -> np.ndarray:
        acc = integer_gemm(run, a, b)
        if run.fault != "integer_bias_dropped":
            acc += bias
        factor = run.wide(scale)
        if run.fault == "scale_narrowed":
            factor = run.rounded(factor, ml_dtypes.bfloat16)
        return run.store(run.wide(acc) * factor, data.dtype)

    return Job(cubesim.quant_matmul, (a, b, bias), kernel, options={"b_scale": scale, "out_dtype": data.dtype})


@recipe("quantised", NARROW)
def w4a16(data: Data) -> Job:
    m, k, n, size = 24, 512, 160, 128
    a, codes = data.floats(m, k), data.integers(k, n, bits=4)
    scale, offset = data.scales(4, n, dtype=data.dtype), data.random.integers(-2, 3, (4, n)).astype(data.dtype)

    def kernel(run: Run) -> np.ndarray:
        values, group = codes, np.arange(k) // size
        if run.fault == "group_index_divided_first":
            group = np.arange(k) // 32 * (32 // size)
        if run.fault == "nibble_encoding":
            values = ((codes + 8) ^ 8) - 8
        if run.fault == "nibbles_swapped":
            values = codes[:, np.arange(n) ^ 1]
        shift = run.wide(offset[group])
        if run.fault == "offset_subtracted":
            shift = -shift
        weights = run.rounded((run.wide(values) + shift) * run.wide(scale[group]), data.dtype)
        return run.store(gemm(run, a, weights), data.dtype)

    options = {"b_scale": scale, "b_offset": offset, "group_size": size}
    return Job(cubesim.quant_matmul, (a, cubesim.cast(codes, "int4")), kernel, options=options)


@recipe("quantised", NARROW, ("950",))
def fp8_blocks(data: Data) -> Job:
    m, k, n, size = 60, 576, 256, 128
    a, b = (cubesim.cast(data.floats(*shape, scale=16), "e4m3", saturate=True) for shape in [(m, k), (k, n)])
    a_scale, b_scale = data.scales(m, 5), data.scales(5, 2)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((m, n), run.working)
        left = with_pitch(a_scale, k // size) if run.fault == "scale_pitch_rounded_down" else a_scale
        for group, part in enumerate(spans(k, size)):
            tokens = left[:, 0 if run.fault == "activation_scale_stays" else group, None]
            out += gemm(run, a[:, part], b[part]) * (run.wide(tokens) * run.wide(b_scale[group].repeat(size)))
        return run.store(out, data.dtype)

    options = {"a_scale": a_scale, "b_scale": b_scale, "group_size": size, "out_dtype": data.dtype}
    return Job(cubesim.quant_matmul, (a, b), kernel, options=options)


def decode(run: Run, elements: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """MX rows as numbers, from their elements and one scale byte for each 32."""
    return np.ldexp(run.wide(elements), scales.view(np.uint8).astype(int).repeat(32, 1)[:, : elements.shape[1]] - 127)


@recipe("mx, sparse", chips=("950",))
def mxfp8(data: Data) -> Job:
    m, k, n = 72, 336, 120
    a, w = (cubesim.mx_quantize(data.floats(rows, k), "e4m3") for rows in (m, n))

    def kernel(run: Run) -> np.ndarray:
        left, right = a.block_scales().view(np.uint8), w.block_scales().view(np.uint8).copy()
        if run.fault == "partial_block_has_no_scale":
            right[:, k // 32 :] = 0
        if run.fault == "scale_rows_not_paired":
            left = with_pitch(np.pad(left, ((0, 0), (0, 1))), left.shape[1])
        return run.store(gemm(run, decode(run, a.elements, left), decode(run, w.elements, right).T), data.dtype)

    return Job(cubesim.mx_matmul, (a, w.mT), kernel, options={"out_dtype": data.dtype})


@recipe("mx, sparse", chips=("950",))
def mxfp4(data: Data) -> Job:
    m, k, n = 80, 256, 150
    a, w = (cubesim.mx_quantize(data.floats(rows, k), "e2m1") for rows in (m, n))

    def kernel(run: Run) -> np.ndarray:
        elements, scales = run.wide(w.elements), w.block_scales()
        if run.fault == "tail_tile_starts_mid_byte":
            elements[139:] = elements[138:-1].copy()
        if run.fault == "subnormal_code_decoded_as_normal":
            elements = np.where(np.abs(elements) == 0.5, 1.5 * elements, elements)
        left = decode(run, a.elements, a.block_scales())
        return run.store(gemm(run, left, decode(run, elements, scales).T), data.dtype)

    return Job(cubesim.mx_matmul, (a, w.mT), kernel, options={"out_dtype": data.dtype})


@recipe("mx, sparse", ("fp16",), ("910b",))
def sparse(data: Data) -> Job:
    m, k, n = 48, 256, 144
    a, dense = data.integers(m, k), data.integers(n, k)
    dense[data.random.random((n, k)) < 0.4] = 0
    weights = cubesim.sparse_compress(dense, prune=True)

    def kernel(run: Run) -> np.ndarray:
        index = (weights.index[..., None] >> np.arange(0, 8, 2) & 3).reshape(n, k // 2)
        if run.fault == "index_tile_not_advanced":
            index[run.tile_n :] = index[: n - run.tile_n]
        slot = np.arange(k // 2)
        position = slot // 2 * 4 + index + (0 if run.fault == "second_index_not_offset" else slot % 2)
        expanded = np.zeros((n, k), np.int32)
        np.add.at(expanded, (np.arange(n)[:, None], position), weights.values)
        return integer_gemm(run, a, expanded.T)

    return Job(cubesim.sparse_matmul, (a, weights), kernel, exact=True)
