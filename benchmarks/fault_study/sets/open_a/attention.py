"""Attention with an online softmax: dense, paged and latent, and its gradients."""

from functools import partial
from itertools import product

import ml_dtypes
import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, garbage, recipe, spans

HIDDEN = -3e38


def _online(run: Run, scores: np.ndarray, v: np.ndarray, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    """`softmax(scores) @ v` and the log-sum-exp, block by block."""
    top = np.full((len(scores), 1), HIDDEN, run.working)
    total, out = np.zeros_like(top), np.zeros((len(scores), v.shape[1]), run.working)
    blocks = spans(len(v), 2 * run.k_block)
    if run.fault == "key_tail_dropped":
        blocks = blocks[:-1]
    for step, block in enumerate(blocks[::-1] if run.descending else blocks):
        new_top = np.maximum(top, scores[:, block].max(1, keepdims=True))
        p, decay = np.exp(scores[:, block] - new_top), np.exp(top - new_top)
        total = (1 if run.fault == "total_not_rescaled" else decay) * total + p.sum(1, keepdims=True)
        if run.fault == "output_not_rescaled":
            decay[:] = 1
        if run.fault == "rescale_covers_half_the_rows":
            decay[len(decay) // 2 :] = 1
        values = v[blocks[0] if run.fault == "stale_v_buffer" and step == 2 else block][: p.shape[1]]
        out = decay * out + run.rounded(p, ml_dtypes.float8_e4m3fn if run.fault == "weights_in_fp8" else dtype) @ values
        if run.fault == "running_output_in_bf16":
            out = run.rounded(out, ml_dtypes.bfloat16)
        top = new_top
    return out / total, top + np.log(total)


def _head(run: Run, scores: np.ndarray, v: np.ndarray, dtype: type) -> np.ndarray:
    """One head's output, with the keys split over cores if the tiling says so."""
    if run.fault == "padding_keys_unmasked":
        padding = -len(v) % 128
        scores, v = np.pad(scores, ((0, 0), (0, padding))), np.pad(v, ((0, padding), (0, 0)))
    if run.fault == "last_key_dropped":
        scores, v = scores[:, :-1], v[:-1]
    if run.fault == "scores_in_bf16":
        scores = run.rounded(scores, ml_dtypes.bfloat16)
    splits = 4 if run.fault in ("splits_averaged", "split_lse_stride") else run.splits
    parts = [_online(run, scores[:, keys], v[keys], dtype) for keys in spans(len(v), -(-len(v) // splits))]
    outs, lse = (np.stack(column) for column in zip(*parts, strict=True))
    if run.fault == "splits_averaged":
        lse[:] = 0
    if run.fault == "split_lse_stride":
        lse = lse.swapaxes(0, 1).reshape(lse.shape)
    weights = np.exp(lse - lse.max(0))
    return (outs * weights).sum(0) / weights.sum(0)


def _hidden(fault: str | None, queries: int, keys: int, options: dict) -> np.ndarray:
    shift = keys - queries if fault != "causal_top_left" else 0
    ahead = np.arange(keys) - np.arange(queries)[:, None] - shift
    hidden = np.zeros((queries, keys), bool)
    if options.get("causal") and fault != "causal_ignored":
        hidden |= ahead > {"causal_sees_next_key": 1, "causal_hides_own_key": -1}.get(fault, 0)
    if "window" in options and fault != "window_ignored":
        hidden |= -ahead > options["window"][0] + (fault == "window_one_too_wide")
    if "mask" in options:
        mask = options["mask"]
        if fault == "mask_offset_missing":
            mask = mask[:, np.arange(keys) % 128]
        hidden |= ~mask if fault == "mask_inverted" else mask
    return hidden


def _scores(
    run: Run, q: np.ndarray, k: np.ndarray, hidden: np.ndarray | bool, bias: np.ndarray | int = 0
) -> np.ndarray:
    size = q.shape[1]
    scale = {"scale_hard_coded": 1 / 24, "scale_of_padded_head": (size + -size % 32) ** -0.5}.get(run.fault, size**-0.5)
    if run.fault == "exp2_without_log2e":
        scale *= float(np.log(2))
    products, bias = run.wide(q) @ run.wide(k).T, run.wide(bias)
    return np.where(
        hidden, HIDDEN, (products + bias) * scale if run.fault == "bias_scaled" else products * scale + bias
    )


def _by_torch(options: dict, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    bias = torch.tensor(np.float32(options.get("bias", 0))).to(q.dtype)
    hidden = torch.from_numpy(_hidden(None, q.shape[2], k.shape[2], options))
    return scaled_dot_product_attention(q, k, v, torch.where(hidden, -torch.inf, bias), enable_gqa=True)


def _dense(data: Data, heads: tuple[int, int], queries: int, keys: int, size: int, **options: object) -> Job:
    q, (k, v) = data.floats(1, heads[0], queries, size), data.floats(2, 1, heads[1], keys, size)

    def kernel(run: Run) -> np.ndarray:
        out, hidden = np.zeros(q.shape, run.working), _hidden(run.fault, queries, keys, options)
        for head in range(heads[0]):
            shared = head % heads[1] if run.fault == "heads_interleaved" else head * heads[1] // heads[0]
            bias = options["bias"][0, 0 if run.fault == "first_heads_bias" else head] if "bias" in options else 0
            scores = _scores(run, q[0, head], k[0, shared], hidden, bias)
            out[0, head] = _head(run, scores, run.wide(v[0, shared]), data.dtype)
        if run.fault == "output_in_bsnd":
            out = out.swapaxes(1, 2).reshape(out.shape)
        if run.fault == "zeroing_overtakes_output":
            out[0, 1, 16:20] = 0
        return run.store(out, data.dtype)

    return Job(cubesim.attention, (q, k, v), kernel, partial(_by_torch, options), options)


def _masked(data: Data) -> Job:
    mask = data.random.random((48, 300)) < 0.3
    return _dense(data, (2, 2), 48, 300, 64, mask=mask, bias=data.floats(1, 2, 48, 300))


for name, build in {
    "attention": partial(_dense, heads=(4, 2), queries=64, keys=420, size=80),
    "attention_long": partial(_dense, heads=(2, 1), queries=16, keys=3050, size=64),
    "attention_causal": partial(_dense, heads=(2, 2), queries=100, keys=260, size=64, causal="bottom_right"),
    "attention_window": partial(_dense, heads=(2, 1), queries=200, keys=200, size=64, causal=True, window=(96, 0)),
    "attention_masked": _masked,
}.items():
    recipe("attention", name=name)(build)


def _from_pages(run: Run, cache: np.ndarray, table: np.ndarray, lengths: list[int], sequence: int) -> np.ndarray:
    pages, length = table[sequence], lengths[sequence]
    if run.fault == "pages_assumed_contiguous":
        pages = (pages[0] + np.arange(len(pages))) % len(cache)
    if run.fault == "last_page_stale":
        pages = np.where(np.arange(len(pages)) == (length - 1) // 128, table[sequence - 1, 0], pages)
    if run.fault == "whole_last_page_read":
        length += -length % 128
    if run.fault == "first_sequences_length":
        length = lengths[0]
    return run.wide(cache[pages]).reshape(-1, *cache.shape[2:])[:length]


@recipe("attention", dtypes=NARROW)
def attention_paged(data: Data) -> Job:
    q, (k, v) = data.floats(2, 4, 4, 64), data.floats(2, 8, 128, 2, 64)
    table, lengths = data.random.permutation(8).reshape(2, 4).astype(np.int32), [300, 470]

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros(q.shape, run.working)
        for sequence, head in product(range(2), range(4)):
            keys, values = (_from_pages(run, cache, table, lengths, sequence)[:, head // 2] for cache in (k, v))
            out[sequence, head] = _head(run, _scores(run, q[sequence, head], keys, False), values, data.dtype)
        return run.store(out, data.dtype)

    return Job(cubesim.attention, (q, k, v), kernel, options={"block_table": table, "kv_lengths": lengths})


@recipe("attention", dtypes=NARROW, chips=("910b",))
def mla(data: Data) -> Job:
    q, q_rope = data.floats(2, 16, 512), data.floats(2, 16, 64)
    k, k_rope = data.floats(6, 128, 512), data.floats(6, 128, 64)
    table, lengths = data.random.permutation(6).reshape(2, 3).astype(np.int32), [200, 330]

    def kernel(run: Run) -> np.ndarray:
        out = np.zeros(q.shape, run.working)
        for sequence in range(2):
            latent, rope = (_from_pages(run, cache, table, lengths, sequence) for cache in (k, k_rope))
            if run.fault == "rope_part_dropped":
                rope[:] = 0
            if run.fault == "rope_pitch_wrong":
                rope = np.resize(rope, (len(rope), 128))[:, :64]
            scores = _scores(run, np.hstack([q[sequence], q_rope[sequence]]), np.hstack([latent, rope]), False)
            if run.fault == "scale_without_rope":
                scores *= (576 / 512) ** 0.5
            out[sequence] = _head(run, scores, latent, data.dtype)
        return run.store(out, data.dtype)

    return Job(cubesim.mla, (q, q_rope, k, k_rope, table, lengths), kernel)


@recipe("attention gradients")
def attention_backward(data: Data) -> Job:
    (dy, q), (k, v) = data.floats(2, 1, 2, 150, 64), data.floats(2, 1, 1, 150, 64)
    options = {"causal": True}

    def kernel(run: Run) -> tuple:
        dq, dk, dv = (np.zeros(x.shape, run.working) for x in (q, k, v))
        keys, values = run.wide(k[0, 0]), run.wide(v[0, 0])
        if run.fault == "dq_workspace_not_cleared":
            dq[0, 1, 128:] = garbage(22, 64)
        for head in range(2):
            scores, grad = _scores(run, q[0, head], keys, _hidden(None, 150, 150, options)), run.wide(dy[0, head])
            out, lse = _online(run, scores, values, data.dtype)
            if run.fault == "output_read_with_wrong_stride":
                out = out.T.reshape(out.shape)
            delta = (grad * run.rounded(out, data.dtype)).sum(1, keepdims=True)
            if run.fault == "delta_missing":
                delta[:] = 0
            if run.fault == "lse_in_bf16":
                lse = run.rounded(lse, ml_dtypes.bfloat16)
            if run.fault == "mask_missing_in_backward":
                scores = _scores(run, q[0, head], keys, False)
            if run.fault == "shared_heads_overwrite":
                dk[:], dv[:] = 0, 0
            for rows in spans(150, run.tile_m):
                saved = slice(rows.stop - rows.start) if run.fault == "first_tiles_statistics" else rows
                p = np.exp(scores[rows] - lse[saved])
                ds = run.rounded((grad[rows] @ values.T - delta[saved]) * p, data.dtype)
                dq[0, head, rows] += ds @ keys
                if run.fault != "query_tail_skipped" or rows.stop < 150:
                    dk[0, 0] += ds.T @ run.wide(q[0, head, rows])
                    dv[0, 0] += run.rounded(p, data.dtype).T @ grad[rows]
        gradients = dq / 8, dk if run.fault == "dk_not_scaled" else dk / 8, dv
        return tuple(run.store(gradient, data.dtype) for gradient in gradients)

    def by_torch(dy, *inputs):
        return torch.autograd.grad(_by_torch(options, *(x.requires_grad_() for x in inputs)), inputs, dy)

    return Job(cubesim.attention_backward, (dy, q, k, v), kernel, by_torch, options)
