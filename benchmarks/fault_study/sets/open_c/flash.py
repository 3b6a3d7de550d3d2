"""The online softmax that the attention kernels share."""

from typing import Any

import numpy as np

from benchmarks.fault_study.jobs import Run, garbage, spans
from benchmarks.fault_study.sets.open_c.common import empty, size


def flash(
    run: Run, q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float, hidden: Any = False, bias: Any = 0
) -> tuple[np.ndarray, np.ndarray]:
    """One head's output and log-sum-exp. A query that sees no key gives zeros."""
    dtype, shape = q.dtype, (len(q), len(k))
    q, k, v = run.wide(q), run.wide(k), run.wide(v)
    hidden, bias = np.broadcast_to(hidden, shape), np.broadcast_to(run.wide(bias), shape)
    out, lse = empty(run, len(q), v.shape[1]), empty(run, len(q))
    for rows in spans(len(q), run.tile_m):
        largest = np.full((size(rows), 1), -np.inf, run.working)
        total, result = np.zeros_like(largest), np.zeros_like(out[rows])
        visited = [keys for keys in run.blocks(len(k)) if not hidden[rows, keys].all()]
        for step, keys in enumerate(visited):
            scores, mask, values = q[rows] @ k[keys].T, hidden[rows, keys], v[keys]
            spare = run.k_block - size(keys)
            if run.fault == "single_row_reads_early" and size(rows) == 1:
                scores = q[rows.start - run.tile_m, None] @ k[keys].T
            if run.fault == "head_padding_not_cleared":
                scores[32:] += (garbage(size(rows), 8) @ garbage(8, size(keys)))[32:]
            if run.fault == "scores_in_input_type":
                scores = run.rounded(scores, dtype)
            if run.fault == "mask_buffer_race" and rows.start and step == 1:
                mask = hidden[rows, visited[0]]
            factor = scale * 1.44269504**step if run.fault == "log2e_compounds" else scale
            scores = np.where(mask, -np.inf, scores * factor + bias[rows, keys])
            if run.fault == "key_padding_unmasked":
                scores, values = np.pad(scores, ((0, 0), (0, spare))), np.pad(values, ((0, spare), (0, 0)))
            if run.fault == "value_padding_not_cleared":
                left_over = garbage(run.k_block, v.shape[1]).view(dtype)[:spare, : v.shape[1]]
                scores = np.pad(scores, ((0, 0), (0, spare)), constant_values=-np.inf)
                values = np.vstack([values, run.wide(left_over)])
            previous, largest = largest, np.maximum(largest, scores.max(1, keepdims=True))
            shift = largest if run.fault == "hidden_block_unguarded" else np.where(largest == -np.inf, 0, largest)
            p, decay = np.exp(scores - shift), np.exp(previous - shift)
            total = decay * total + p.sum(1, keepdims=True)
            if run.fault == "output_not_rescaled":
                decay[:] = 1
            if run.fault == "rescale_counts_one_head":
                decay[size(rows) // 4 :] = 1
            result = decay * result + run.rounded(p, dtype) @ values
        if run.fault == "row_sum_takes_neighbour":
            total = total + total[np.minimum(np.arange(size(rows)) ^ 1, size(rows) - 1)]
        out[rows], lse[rows] = result / np.where(total == 0, 1, total), (largest + np.log(total))[:, 0]
    return out, lse


def ahead(queries: int, keys: int) -> np.ndarray:
    """How far each key lies after each query, when the last two are aligned."""
    return np.arange(keys) - np.arange(queries)[:, None] - (keys - queries)
