"""Gates, rotary embeddings and elementwise operators."""

from itertools import product
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import Data, Job, Run, recipe, spans
from benchmarks.fault_study.sets.open_c.common import empty, gelu, misread, read, rotary_tables, silu, size, turned
from cubesim import vector


@recipe("swiglu, rotary")
def gated_silu(data: Data) -> Job:
    m, n = 90, 408
    x = data.floats(m, 2 * n, scale=2)

    def kernel(run: Run) -> np.ndarray:
        out = empty(run, m, n)
        for rows in spans(m, run.tile_m // 8):
            offset = rows.start * 2 * n
            if run.fault == "offset_in_16_bits":
                offset %= 2**16
            gate, up = np.split(run.wide(read(x, offset, size(rows), 2 * n, 2 * n)), 2, 1)
            if run.fault == "halves_swapped":
                gate, up = up, gate
            if run.fault == "clamp_left_on":
                gate, up = np.minimum(gate, 7), np.clip(up, -7, 7)
            if run.fault == "other_variants_defaults":
                gate, up = 1.702 * gate, (up + 1) / 1.702
            out[rows] = silu(gate) * up
            if run.fault == "column_tail_stored_unmasked":
                out[rows.start, : -n % run.tile_n] *= rows.start == 0
        return run.store(out, data.dtype)

    return Job(vector.swiglu, (x,), kernel, lambda x: functional.silu(x[:, :n]) * x[:, n:])


def _rotary(data: Data, mode: str, table_dtype: Any) -> Job:
    x = data.floats(2, 40, 4, 64)
    cos, sin = rotary_tables((np.arange(40) + np.array([[0], [173]]))[..., None], 64, mode, table_dtype)

    def kernel(run: Run) -> np.ndarray:
        out = run.wide(x)
        for batch, tokens in product(range(2), spans(40, run.tile_m // 4)):
            table = 0 if run.fault == "tables_of_first_batch" else batch
            values, c, s = run.wide(x[batch, tokens]), run.wide(cos[table, tokens]), run.wide(sin[table, tokens])
            if run.fault == "tables_narrowed_to_bf16":
                c, s = run.rounded(c, ml_dtypes.bfloat16), run.rounded(s, ml_dtypes.bfloat16)
            result = values * c + turned(values, "interleave" if run.fault == "pairs_for_halves" else mode) * s
            if run.fault == "partner_already_rotated":
                result[..., 1::2] = (values * c + turned(result, mode) * s)[..., 1::2]
            stored = slice(32 if run.fault == "second_half_not_stored" else 64)
            out[batch, tokens, :, stored] = result[..., stored]
        return run.store(out, data.dtype)

    return Job(vector.rotary, (x, cos, sin, mode), kernel, options={"out_dtype": data.dtype})


@recipe("swiglu, rotary")
def rotary_halves(data: Data) -> Job:
    return _rotary(data, "half", data.dtype)


@recipe("swiglu, rotary")
def rotary_pairs(data: Data) -> Job:
    return _rotary(data, "interleave", np.float32)


@recipe("elementwise")
def tanh_gelu(data: Data) -> Job:
    x = data.floats(37, 331, scale=2)

    def kernel(run: Run) -> np.ndarray:
        out, flat = empty(run, x.size), x.ravel()
        for span in spans(x.size, 16 * run.tile_n):
            if run.fault == "copy_rounded_down":
                span = slice(span.start, span.stop - size(span) % (32 // x.itemsize))
            values = run.wide(flat[span])
            out[span] = gelu(values)
            if run.fault == "tanh_argument_unclamped":
                e = np.exp(1.5957691 * (values + 0.044715 * values**3))
                out[span] = 0.5 * values * (1 + (e - 1) / (e + 1))
        return run.store(out.reshape(x.shape), data.dtype)

    return Job(vector.gelu, (x,), kernel, lambda x: functional.gelu(x, approximate="tanh"))


@recipe("elementwise")
def logistic(data: Data) -> Job:
    x = data.floats(48, 200, scale=3)

    def kernel(run: Run) -> np.ndarray:
        out = 1 / (1 + np.exp(-run.wide(x)))
        if run.fault == "reciprocal_estimate":
            out = run.wide(vector.reciprocal(1 + np.exp(-run.wide(x))))
        return run.store(out, data.dtype)

    return Job(vector.sigmoid, (x,), kernel, torch.sigmoid)


@recipe("elementwise")
def tensor_lerp(data: Data) -> Job:
    start, end, weight = data.floats(9000), data.floats(9000), data.random.random(9000).astype(data.dtype)

    def kernel(run: Run) -> np.ndarray:
        out = empty(run, 9000)
        for span in spans(9000, 16 * run.tile_n):
            low, high, w = run.wide(start[span]), run.wide(end[span]), run.wide(weight[span])
            near = w < 0.5
            step = np.where(near, w, w - 1) * (high - low)
            if run.fault == "select_mask_misplaced":
                near[-64:] = near[:64]
            out[span] = np.where(near, low, high) + step
        return run.store(out, data.dtype)

    return Job(cubesim.lerp, (start, end, weight), kernel, torch.lerp)


@recipe("elementwise")
def broadcast_add(data: Data) -> Job:
    x, y = data.floats(3, 80, 56), data.floats(80, 56)

    def kernel(run: Run) -> np.ndarray:
        out, flat = empty(run, 240, 56), x.reshape(240, 56)
        for rows in spans(240, run.tile_m):
            period = run.tile_m if run.fault == "broadcast_period_of_tile" else 80
            out[rows] = run.wide(flat[rows]) + run.wide(y[np.arange(240)[rows] % period])
        return run.store(out.reshape(x.shape), data.dtype)

    return Job(vector.add, (x, y), kernel, torch.add)


@recipe("elementwise")
def leaky_rectifier(data: Data) -> Job:
    x = data.floats(64, 130)

    def kernel(run: Run) -> np.ndarray:
        values, slope = run.wide(x), run.wide(0.2)
        if run.fault == "scalar_read_in_tensor_type":
            slope = run.wide(misread(np.float32([0.2]), data.dtype))
        return run.store(np.where(values < 0, values * slope, values), data.dtype)

    return Job(vector.leaky_relu, (x, 0.2), kernel, functional.leaky_relu)
