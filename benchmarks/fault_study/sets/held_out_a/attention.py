"""Flash attention, paged decoding and gradients."""

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import cubesim
from benchmarks.fault_study.jobs import NARROW, Data, Job, Run, garbage, recipe, spans
from benchmarks.fault_study.sets.held_out_a.common import product, strided

HIDDEN = -3e38


def _online(run: Run, scores: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The output and log-sum-exp of an online softmax. Rows with nothing to see give 0."""
    largest, total, out = run.wide(np.full((*scores.shape[:-1], 1), HIDDEN)), 0, 0
    for index, block in enumerate(run.blocks(scores.shape[-1])):
        s = scores[..., block]
        previous, largest = largest, np.maximum(largest, s.max(-1, keepdims=True))
        p, decay = np.exp(s - largest), np.exp(previous - largest)
        if run.fault == "state_reset_on_diagonal":
            decay[..., block, :] = 0
        if run.fault == "small_rescale_skipped":
            decay = np.where(decay > 0.9, 1, decay)
        total = total * decay + p.sum(-1, keepdims=True)
        if run.fault == "output_not_rescaled":
            decay = 1
        if run.fault == "rescale_buffer_flipped" and index == 1:
            decay = np.roll(decay, 2, -2)
        out = out * decay + run.rounded(p, v.dtype) @ run.wide(v[..., block, :])
    seen = True if run.fault == "hidden_rows_uniform" else largest > HIDDEN / 2
    return np.where(seen, out / total, 0), largest + np.log(total)


@recipe("attention")
def causal_prefill(data: Data) -> Job:
    q, k, v = (data.floats(1, heads, 150, 48) for heads in (4, 2, 2))

    def kernel(run: Run) -> np.ndarray:
        heads = np.arange(4) % 2 if run.fault == "kv_head_modulo" else np.arange(4) // 2
        scale = 64**-0.5 if run.fault == "scale_of_padded_size" else 48**-0.5
        queries = q.swapaxes(1, 2).reshape(q.shape) if run.fault == "assumes_contiguous" else q
        s = product(run, queries, k[:, heads].swapaxes(2, 3)) * scale
        if run.fault == "scores_in_input_type":
            s = run.rounded(s, q.dtype)
        visible = np.tri(150, k=int(run.fault == "diagonal_off_by_one"), dtype=bool)
        out, _ = _online(run, np.where(visible, s, HIDDEN), v[:, heads])
        return run.store(out, q.dtype)

    def stock(*args: torch.Tensor) -> torch.Tensor:
        return sdpa(*args, is_causal=True, enable_gqa=True)

    return Job(cubesim.attention, (q, k, v), kernel, stock, {"causal": True})


@recipe("attention", NARROW)
def chunked_window(data: Data) -> Job:
    q, k, v = (data.floats(1, 2, length, 64) for length in (80, 230, 230))

    def kernel(run: Run) -> np.ndarray:
        distance = np.arange(80)[:, None] + (0 if run.fault == "top_left_corner" else 150) - np.arange(230)
        visible = (distance >= 0) & (distance <= (95 if run.fault == "window_one_short" else 96))
        if run.fault == "first_block_rounded_up":
            visible[:64, :64] = False
        s = product(run, q, k.swapaxes(2, 3)) * 0.125
        return run.store(_online(run, np.where(visible, s, HIDDEN), v)[0], q.dtype)

    return Job(cubesim.attention, (q, k, v), kernel, options={"causal": "bottom_right", "window": (96, 0)})


@recipe("attention", NARROW)
def masked_cross(data: Data) -> Job:
    q, k, v = (data.floats(2, 2, length, 32) for length in (70, 170, 170))
    mask = data.random.random((2, 1, 70, 170)) < 0.3
    mask[1, :, 66:] = True

    def kernel(run: Run) -> np.ndarray:
        hidden, values = mask.copy(), v
        if run.fault == "mask_ignores_split_start":
            hidden[..., 128:] = mask[..., :42]
        if run.fault == "mask_of_first_batch":
            hidden[1] = mask[0]
        s = np.where(hidden, HIDDEN, product(run, q, k.swapaxes(2, 3)) * 32**-0.5)
        if run.fault == "padded_keys_in_sum":
            s, values = np.pad(s, [(0, 0)] * 3 + [(0, 22)]), np.pad(v, ((0, 0), (0, 0), (0, 22), (0, 0)))
        out = _online(run, s, values)[0]
        if run.fault == "output_uses_q_pitch":
            out = strided(out, (280, 32), 96).reshape(out.shape)
        return run.store(out, q.dtype)

    return Job(cubesim.attention, (q, k, v), kernel, options={"mask": mask, "zero_hidden_rows": True})


@recipe("attention", NARROW)
def paged_decode(data: Data) -> Job:
    q, k, v = data.floats(4, 8, 1, 64), data.floats(24, 64, 1, 64), data.floats(24, 64, 1, 64)
    table, lengths = data.random.permutation(24).reshape(4, 6).astype(np.int32), [300, 70, 384, 201]

    def kernel(run: Run) -> np.ndarray:
        out, pages = [], strided(table, (4, 6), 5) if run.fault == "table_pitch" else table
        for batch, length in enumerate(lengths):
            if run.fault == "last_page_read_whole":
                length += -length % 64
            keys, values = (cache[pages[batch]].reshape(-1, 64)[:length] for cache in (k, v))
            s = product(run, q[batch, :, 0], keys.T) * 0.125
            splits = [_online(run, s[:, part], values[part]) for part in spans(length, 128)]
            partial, lse = map(np.stack, zip(*splits, strict=True))
            if run.fault == "split_lse_stride":
                lse = lse.swapaxes(0, 1).reshape(lse.shape)
            weights = np.exp(lse - lse.max(0))
            if run.fault == "merge_in_base_two":
                weights = np.exp2(lse - lse.max(0))
            merged = (partial * weights).sum(0) / weights.sum(0)
            if run.fault == "empty_split_nan" and length <= 256:
                merged += np.exp(-np.inf + np.inf)
            out.append(merged[:, None])
        return run.store(np.stack(out), q.dtype)

    return Job(cubesim.attention, (q, k, v), kernel, options={"block_table": table, "kv_lengths": lengths})


@recipe("attention", NARROW)
def packed_sequences(data: Data) -> Job:
    q, k, v = (data.floats(190, 2, 32) for _ in range(3))
    lengths = [45, 110, 35]

    def kernel(run: Run) -> tuple[np.ndarray, np.ndarray]:
        out, lse = run.wide(np.zeros(q.shape)), run.wide(np.zeros((190, 2)))
        for batch, (start, length) in enumerate(zip([0, 45, 155], lengths, strict=True)):
            rows = slice(start, start + length)
            first = start // 2 if run.fault == "query_offset_unpacked" else start
            s = product(run, q[first : first + length].swapaxes(0, 1), k[rows].transpose(1, 2, 0)) * 32**-0.5
            result, statistic = _online(run, s, v[rows].swapaxes(0, 1))
            out[rows] = result.swapaxes(0, 1)
            place = batch if run.fault == "lse_offset_by_batch" else start
            lse[place : place + length] = statistic[..., 0].T
        return run.store(out, q.dtype), lse

    options = {"layout": "TND", "q_lengths": lengths, "kv_lengths": lengths, "statistics": "lse"}
    return Job(cubesim.attention, (q, k, v), kernel, options=options)


@recipe("attention", NARROW, ("910b",))
def latent_decode(data: Data) -> Job:
    q, q_rope = data.floats(2, 16, 192), data.floats(2, 16, 64)
    k, k_rope = data.floats(6, 128, 192), data.floats(6, 128, 64)
    table, lengths = data.random.permutation(6).reshape(2, 3).astype(np.int32), [333, 150]

    def kernel(run: Run) -> np.ndarray:
        out = []
        for batch, length in enumerate(lengths):
            keys, ropes = (np.concatenate(cache[table[batch]])[:length] for cache in (k, k_rope))
            s = product(run, q[batch], keys.T) + product(run, q_rope[batch], ropes.T)
            s *= 192**-0.5 if run.fault == "scale_omits_rope" else 1 / 16
            if run.fault == "split_count_stale":
                s, keys = s[:, :256], keys[:256]
            out.append(_online(run, s, keys)[0])
            if run.fault == "nan_past_length" and batch == 1:
                out[-1] += 0 * np.nan
        return run.store(np.stack(out), q.dtype)

    return Job(cubesim.mla, (q, q_rope, k, k_rope, table, lengths), kernel)


def _gradient_job(data: Data, kv_heads: int, keys: int, causal: bool) -> Job:
    dy, q = data.floats(1, 4, 100, 40), data.floats(1, 4, 100, 40)
    k, v = data.floats(1, kv_heads, keys, 40), data.floats(1, kv_heads, keys, 40)
    mask = ~np.tri(100, keys, dtype=bool) if causal else data.random.random((100, keys)) < 0.2
    scale, share = 40**-0.5, 4 // kv_heads

    def kernel(run: Run) -> tuple[np.ndarray, ...]:
        all_k, all_v = k.repeat(share, 1), v.repeat(share, 1)
        raw = product(run, q, all_k.swapaxes(2, 3)) * scale
        s = np.where(mask, HIDDEN, raw)
        out, lse = _online(run, s, all_v)
        delta = (run.wide(dy) * run.rounded(out, q.dtype)).sum(-1, keepdims=True)
        if run.fault == "statistics_of_first_block":
            lse[:, :, 64:], delta[:, :, 64:] = lse[:, :, :36], delta[:, :, :36]
        if run.fault == "delta_drops_size_tail":
            delta = (run.wide(dy) * out)[..., :32].sum(-1, keepdims=True)
        if run.fault == "mask_disabled":
            s = raw
        if run.fault == "last_key_block_unmasked":
            s[..., 128:] = raw[..., 128:]
        p = np.exp(s - lse)
        ds = run.rounded(p * (product(run, dy, all_v.swapaxes(2, 3)) - delta), q.dtype)
        if run.fault == "diagonal_block_skipped":
            p[:, :, 64:, 64:], ds[:, :, 64:, 64:] = 0, 0
        dq = product(run, ds, all_k) * scale
        dk = product(run, ds.swapaxes(2, 3), q) * (1 if run.fault == "dk_unscaled" else scale)
        dv = product(run, run.rounded(p, q.dtype).swapaxes(2, 3), dy)
        if run.fault == "dq_update_lost":
            dq[0, 2, 16:32] -= product(run, ds[0, 2, 16:32, :64], all_k[0, 2, :64]) * scale
        if run.fault == "dq_workspace_dirty":
            dq += garbage(*dq.shape)
        if run.fault == "dk_dv_share_buffer":
            dk[0, 1, 64:96] = dv[0, 1, 64:96]
        if run.fault == "size_tail_fractal_misread":
            dk[..., 32:] = np.roll(dk[..., 32:], 8, 2)
        dk, dv = (each.reshape(1, kv_heads, share, keys, 40) for each in (dk, dv))
        if run.fault == "shared_heads_overwrite":
            dk, dv = dk[:, :, -1:], dv[:, :, -1:]
        return tuple(run.store(each, q.dtype) for each in (dq, dk.sum(2), dv.sum(2)))

    def stock(dy: torch.Tensor, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        out = sdpa(*(each.requires_grad_() for each in inputs), attn_mask=torch.tensor(~mask), enable_gqa=True)
        return torch.autograd.grad(out, inputs, dy)

    options = {"causal": True} if causal else {"mask": mask}
    return Job(cubesim.attention_backward, (dy, q, k, v), kernel, stock, options)


@recipe("attention gradients", NARROW)
def causal_gradients(data: Data) -> Job:
    return _gradient_job(data, 2, 100, True)


@recipe("attention gradients")
def masked_gradients(data: Data) -> Job:
    return _gradient_job(data, 4, 140, False)
