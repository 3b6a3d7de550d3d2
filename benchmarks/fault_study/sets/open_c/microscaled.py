"""MX quantisation and products, and the 2:4 sparse product."""

from itertools import pairwise

import ml_dtypes
import numpy as np

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, recipe, spans
from benchmarks.fault_study.sets.open_c.common import dot, empty, moved, read, size, tiles


def _expand(run: Run, elements: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Elements times their scale bytes' values, with blocks along the last axis."""
    factors = np.where(scales == 255, np.nan, np.exp2(scales - 127.0))
    return run.wide(elements) * run.wide(factors).repeat(32, -1)[..., : elements.shape[-1]]


def _bytes(x: cubesim.MXArray) -> np.ndarray:
    return x.block_scales().view(np.uint8).copy()


@recipe("mx, sparse", NARROW, ("950",))
def mxfp8_matmul(data: Data) -> Job:
    m, k, n = 80, 208, 152
    a, w = cubesim.mx_quantize(data.floats(m, k), "e4m3"), cubesim.mx_quantize(data.floats(n, k), "e4m3")

    def kernel(run: Run) -> np.ndarray:
        out, a_bytes, w_bytes = empty(run, m, n), _bytes(a), _bytes(w)
        if run.fault == "short_block_has_no_scale":
            w_bytes[:, k // 32 :] = 0
        if run.fault == "scale_pairs_not_interleaved":
            plain = np.pad(w_bytes, ((0, 0), (0, 1))).T
            w_bytes = plain.reshape(4, n, 2).swapaxes(0, 1).reshape(n, 8)
        left, right = _expand(run, a.elements, a_bytes), _expand(run, w.elements, w_bytes).T
        for rows, columns in tiles(run, m, n):
            total = dot(run, left[rows], right[:, columns])
            if run.fault == "spare_scale_byte_unwritten":
                spare = np.resize(np.int32([7, -1, 300, 12, 0, 41, 2, 9]).view(np.uint8), m)[rows, None]
                total += _expand(run, np.zeros((size(rows), 1)), spare)
            out[rows, columns] = total
        return run.store(out, data.dtype)

    return Job(cubesim.mx_matmul, (a, w.mT), kernel, options={"out_dtype": data.dtype})


@recipe("mx, sparse", NARROW, ("950",))
def mxfp4_experts(data: Data) -> Job:
    m, k, n, ends = 96, 192, 153, [30, 71, 96]
    a, w = cubesim.mx_quantize(data.floats(m, k), "e2m1"), cubesim.mx_quantize(data.floats(3, n, k), "e2m1")
    stored, a_bytes, w_bytes = w.elements.astype(np.float32), _bytes(a), _bytes(w)

    def kernel(run: Run) -> np.ndarray:
        out, left = empty(run, m, n), _expand(run, a.elements, a_bytes)
        for group, (start, stop) in enumerate(pairwise([0, *ends])):
            lines = n + n % 2 if run.fault == "packed_offset_rounds_other_axis" else n
            for rows, columns in tiles(run, stop - start, n):
                elements = read(stored, (group * lines + columns.start) * k, size(columns), k, k)
                if run.fault == "tail_strip_pitch" and size(columns) < run.tile_n:
                    strips = elements.reshape(-1, k // 32, 32).swapaxes(0, 1)
                    pitch = 32 * (size(columns) + -size(columns) % 16)
                    elements = np.hstack([read(strips, i * pitch, size(columns), 32, 32) for i in range(k // 32)])
                rows = moved(rows, start)
                out[rows, columns] = dot(run, left[rows], _expand(run, elements, w_bytes[group, columns]).T)
        return run.store(out, data.dtype)

    return Job(cubesim.grouped_matmul, (a, w.mT, ends), kernel, options={"out_dtype": data.dtype})


@recipe("mx, sparse", chips=("950",))
def mxfp8_quantiser(data: Data) -> Job:
    m, n = 70, 256
    x = data.floats(m, n)
    x[-3:] = 0  # padding tokens

    def kernel(run: Run) -> tuple[np.ndarray, np.ndarray]:
        elements, scales = np.zeros((m, n), ml_dtypes.float8_e4m3fn), np.zeros((m, n // 32), np.uint8)
        for rows in spans(m, run.tile_m):
            blocks = run.wide(x[rows]).reshape(size(rows), -1, 32)
            logs = np.log2(np.abs(blocks).max(-1).astype(np.float64))
            exponents = np.maximum((np.rint if run.fault == "exponent_rounded" else np.floor)(logs) - 8, -127)
            inverse = run.wide(np.exp2(-exponents))
            if run.fault == "smallest_scale_inverted":
                inverse[exponents == -127] = np.inf
            scaled = (blocks * inverse[..., None]).reshape(-1, n)
            elements[rows] = scaled if run.fault == "saturation_off" else np.clip(scaled, -448, 448)
            scales[rows] = exponents + 127
        return elements, scales

    def wrap(output: tuple[np.ndarray, np.ndarray]) -> cubesim.MXArray:
        return cubesim.MXArray.from_block_scales(*output, axis=1)

    return Job(cubesim.mx_quantize, (x, "e4m3"), kernel, exact=True, wrap=wrap)


@recipe("mx, sparse", ("fp16",), ("910b",))
def sparse_int8(data: Data) -> Job:
    m, k, n = 72, 256, 136
    a, weights = data.integers(m, k), cubesim.sparse_compress(data.integers(n, k), prune=True)
    indices = (weights.index[..., None] >> np.uint8([0, 2, 4, 6]) & 3).reshape(n, k // 2)

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros((m, n), np.int32)
        for block in run.blocks(k):
            kept = np.arange(block.start // 2, block.stop // 2)
            local = np.arange(len(kept))
            picks = local // 2 * 4 + local % 2 + indices[:, local if run.fault == "index_pointer_stays" else kept]
            dense = np.zeros((n, size(block)), np.float32)
            np.add.at(dense, (np.arange(n)[:, None], picks), weights.values[:, kept])
            out += (a[:, block] @ dense.T).astype(np.int32)
        return out

    return Job(cubesim.sparse_matmul, (a, weights), kernel, exact=True)
