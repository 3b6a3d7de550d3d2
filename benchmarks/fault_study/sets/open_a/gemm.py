"""The tiled product that the matmul, quantised and convolution kernels share."""

from itertools import product

import ml_dtypes
import numpy as np

from benchmarks.fault_study.jobs import Run, cut, garbage, spans

RACING_TILE = 1  # a race strikes one tile only


def gemm(run: Run, a: np.ndarray, b: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    """The accumulators of `bias + a @ b`. float32 holds the study's int8 sums exactly."""
    a, b = _load(run, a), _load(run, b)
    (m, k), n = a.shape, b.shape[1]
    bias = np.zeros(n, run.working) if bias is None or run.fault == "bias_missing" else run.wide(bias)
    if run.fault == "b_read_transposed":
        b = b.T.reshape(k, n)
    if run.fault == "a_pitch_aligned":
        a = np.resize(a, (m, k + -k % 16))[:, :k]
    if run.fault == "k_one_short":
        a[:, -1] = 0
    out = np.zeros((m, n), run.working)
    previous = np.zeros((run.tile_m, run.tile_n), run.working)
    for tile, (rows, columns) in enumerate(product(spans(m, run.tile_m), spans(n, run.tile_n))):
        height, width = out[rows, columns].shape
        b_tile, start = b[:, columns], bias[columns]
        if run.fault == "n_tail_skipped" and width < run.tile_n:
            continue
        if run.fault == "b_offset_halved":
            b_tile = b[:, columns.start // 2 :][:, :width]
        if run.fault == "bias_overwritten" and tile == RACING_TILE:
            start = bias[:width]
        if run.fault == "accumulator_not_cleared" and tile == RACING_TILE:
            start = start + previous[:height, :width]
        out[rows, columns] = previous[:height, :width] = _tile(run, a[rows], b_tile, start, tile == RACING_TILE)
    return _write(run, out)


def _load(run: Run, x: np.ndarray) -> np.ndarray:
    if run.fault == "hf32_left_on":
        return cut(x, 10, nearest=True)
    if run.fault == "operands_through_bf16":
        return run.rounded(x, ml_dtypes.bfloat16)
    return run.wide(x)


def _tile(run: Run, a: np.ndarray, b: np.ndarray, start: np.ndarray, racing: bool) -> np.ndarray:
    blocks = run.blocks(len(b))
    if run.fault == "k_tail_dropped":
        blocks = blocks[:-1]
    partials = np.zeros((run.splits, len(a), b.shape[1]), run.working)
    partials[0] += start
    for step, block in enumerate(blocks):
        a_block, b_block, acc = a[:, block], b[block].copy(), partials[step * run.splits // len(blocks)]
        if run.fault == "stale_a_buffer" and racing and step == 3:
            a_block = a[:, blocks[1]]
        if run.fault == "b_buffer_overwritten" and racing and step == 2:
            b_block[:16] = b[blocks[4]][:16]
        if run.fault == "atomic_overtaken" and racing and step in (2, 3):
            continue
        if run.fault == "accumulator_reset":
            acc[:] = start
        if run.fault == "bias_every_block" and step:
            acc += start
        acc += a_block @ b_block
        if run.fault == "accumulator_in_fp16":
            acc[:] = run.rounded(acc, np.float16)
    padding = -len(b) % 16
    if run.fault == "k_padding_garbage":
        partials[0] += garbage(len(a), padding) @ garbage(padding, b.shape[1])
    if run.fault == "k_padding_nan" and racing:
        partials[0, 5::16] = np.nan
    return partials.sum(0)


def _write(run: Run, out: np.ndarray) -> np.ndarray:
    m, n = out.shape
    if run.fault == "atomic_left_on":
        out += garbage(m, n)
    if run.fault == "relu_left_on":
        out = np.maximum(out, 0)
    if run.fault == "store_overruns_row":
        out[1:, : -n % 16] = 0
    if run.fault == "output_in_nz":
        out = out.reshape(m, n // 16, 16).swapaxes(0, 1).reshape(m, n)
    if run.fault == "second_half_misplaced":  # two vector cores share the last tile, and disagree on its middle
        tail = out[m - m % run.tile_m :]
        tail[len(tail) // 2 :] = tail[: len(tail) - len(tail) // 2].copy()
    return out
