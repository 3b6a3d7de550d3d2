"""Faults of a flash attention kernel, each planted in a float64 one of a few lines."""

import numpy as np
import pytest

from cubesim import attention, attention_backward, diagnose
from cubesim.formats.convert import widen
from tests.analysis.diagnose.causes.planting import assert_named, named, normal, replaced

Q, K, V = normal("fp16", 1, 4, 40, 64), normal("fp16", 1, 2, 300, 64), normal("fp16", 1, 2, 300, 64, seed=1)
KEY, ROW = np.arange(300), np.arange(40)[:, None]
CAUSAL = KEY > ROW + 260


def kernel(hidden=CAUSAL, scale=1 / 8, heads=(0, 0, 1, 1), k=K, v=V, rescale=(True, True)):
    scores = np.where(hidden, -1e30, scale * (widen(Q) @ widen(k)[:, heads].mT))
    top, total, output = -1e30, 0, 0
    for start in range(0, k.shape[2], 128):
        own = scores[..., start : start + 128]
        old, top = top, np.maximum(top, own.max(-1, keepdims=True))
        weights, decay = np.exp(own - top), np.exp(old - top)
        output = output * decay ** rescale[0] + weights @ widen(v)[:, heads, start : start + 128]
        total = total * decay ** rescale[1] + weights.sum(-1, keepdims=True)
    return output / total


@pytest.mark.parametrize(
    ("cause", "words", "output"),
    [
        ("mask_ignored", "ignored", kernel(False)),
        ("mask_ignored", "keys 288:300", kernel(CAUSAL & (KEY < 288))),
        ("mask_misaligned", "top left", kernel(KEY > ROW)),
        ("mask_misaligned", "1 too early", kernel(KEY >= ROW + 260)),
        ("mask_misaligned", "7 too late", kernel(KEY > ROW + 267)),
        ("dropped_key_block", "128:256", kernel(CAUSAL | (KEY // 128 == 1))),
        ("dropped_key_block", "77:78", replaced(kernel(), np.s_[:, 2], kernel(CAUSAL | (KEY == 77)))),
        ("missing_scale", "0.125", kernel(scale=1)),
        ("wrong_scale", "was 0.0883", kernel(scale=128**-0.5)),
        ("wrong_head", "keys and values were those of", kernel(heads=(0, 1, 0, 1))),
        ("missing_rescale", "128 keys, the output", kernel(rescale=(False, True))),
        ("missing_rescale", "128 keys, the sum", kernel(rescale=(True, False))),
        ("stale_buffer", "values 0:128 were used in place of 128:256", kernel(v=V[:, :, np.r_[:128, :128, 256:300]])),
        ("constant_gain", "0.99", kernel() * 0.99),
    ],
    ids=named,
)
def test_faults_under_a_causal_mask(cause, words, output):
    assert_named(cause, words, output, attention, Q, K, V, causal="bottom_right")


def test_unmasked_tails():
    padded = (np.pad(x, [(0, 0), (0, 0), (0, 20), (0, 0)]) for x in (K, V))
    assert_named("unmasked_tail", "with zeros", kernel(False, 1 / 8, (0, 0, 1, 1), *padded), attention, Q, K, V)
    old = (np.concatenate([x, normal("fp16", 1, 2, 84, 64, seed=seed)], 2) for seed, x in enumerate((K, V)))
    assert_named(
        "unmasked_tail", "300 are padded with old data", kernel(False, 1 / 8, (0, 0, 1, 1), *old), attention, Q, K, V
    )
    assert_named("unmasked_tail", "not masked", kernel(KEY >= 256), attention, Q, K, V, kv_lengths=[200])


def test_the_rest_of_the_last_page_is_not_masked():
    pages, table = [x[0].swapaxes(0, 1)[:256].reshape(4, 64, 2, 64) for x in (K, V)], [[2, 0, 3]]
    device = attention(Q, *pages, block_table=table, kv_lengths=[192])
    assert_named("unmasked_tail", "not masked", device, attention, Q, *pages, block_table=table, kv_lengths=[150])


def test_faults_in_the_gradients():
    dy = normal("fp16", *Q.shape, seed=2)
    right, short = (attention_backward(each, Q, K, V) for each in (dy, replaced(dy, np.s_[:, :, 32:], 0)))
    for name in ("dk", "dv"):
        diagnosis = diagnose(right._replace(**{name: getattr(short, name)}), attention_backward, dy, Q, K, V)
        assert (diagnosis.cause, "queries 32:40 of 40" in diagnosis.explanation) == ("dropped_k_range", True)
    stale = right._replace(dq=replaced(right.dq, np.s_[:, 1], right.dq + right.dq[:, :1]))
    assert diagnose(stale, attention_backward, dy, Q, K, V).cause == "uncleared_accumulator"


def test_running_sums_that_are_not_reset_between_tiles():
    right, share = kernel(False), np.linspace(0.3, 0.6, 40)[:, None]
    device = replaced(right, np.s_[:, :, 16:], share * right + (1 - share) * np.roll(right, 16, 2))
    assert_named("uncleared_accumulator", "blend", device, attention, Q, K, V)


def test_a_first_block_that_is_wholly_hidden_gives_nan():
    device = replaced(attention(Q, K, V, window=(150, 0)), np.s_[:, :, 18:], np.nan)
    assert_named("wrong_mask", "first 128 keys", device, attention, Q, K, V, window=(150, 0))


def test_a_window_that_is_one_too_wide():
    device = kernel(CAUSAL | (KEY < ROW + 260 - 65))
    assert_named("mask_misaligned", "first visible key lay 1 too early", device, attention, Q, K, V, window=(64, 0))


def test_faults_in_the_scores():
    assert_named(
        "dropped_k_range", "channels 48:64", kernel(False, k=replaced(K, np.s_[..., 48:], 0)), attention, Q, K, V
    )
    unhidden = attention(Q, K, V, bias=np.float32(CAUSAL * -3))
    assert_named("wrong_mask", "only added -3", unhidden, attention, Q, K, V, causal="bottom_right")
    assert_named("mask_misaligned", "another range", kernel(KEY > ROW % 8 * 9 + 100), attention, Q, K, V, causal=True)


def test_splits_that_are_merged_in_another_base():
    powers = [np.exp(widen(Q) @ widen(K)[:, [0, 0, 1, 1], keys].mT / 8) for keys in np.s_[:256, 256:]]
    weights = np.concatenate([each * each.sum(-1, keepdims=True) ** (np.log2(np.e) - 1) for each in powers], -1)
    device = weights @ widen(V)[:, [0, 0, 1, 1]] / weights.sum(-1, keepdims=True)
    assert_named("missing_rescale", "in base 2", device, attention, Q, K, V)


def test_a_block_of_values_that_no_input_holds():
    device = kernel(False, v=replaced(V, np.s_[:, :, 96:192], normal("fp16", *V.shape, seed=5)))
    assert_named("stale_buffer", "other data took the place", device, attention, Q, K, V)


def test_keys_are_looked_up_in_the_cache():
    pages, lengths = [x[0].swapaxes(0, 1)[:288].reshape(9, 32, 2, 64) for x in (K, V)], {"kv_lengths": [150]}
    device = attention(Q, *pages, block_table=[[2, 8, 3, 6, 1]], **lengths)
    words = "pages 8:9, in place of 0:1"
    assert_named("wrong_page", words, device, attention, Q, *pages, block_table=[[2, 0, 3, 6, 1]], **lengths)
    q, k, v = (x[0].swapaxes(0, 1) for x in (Q, K, V))
    packed = {"layout": "TND", "q_lengths": [20, 20], "kv_lengths": [170, 130]}
    device = attention(q, *(x[np.r_[:170, 20:150]] for x in (k, v)), **packed)
    assert_named("wrong_offset", "from token 20 on, not 170", device, attention, q, k, v, **packed)


def test_faults_in_what_the_forward_pass_saved():
    dy, q, k, v = Q[:, 2:, :24], Q[:, :2, :24], K[:, :1, :48], V[:, :1, :48]
    output, row_max, row_sum = attention(q, k, v, statistics="max_sum")
    for cause, changes in (
        ("wrong_head", {"row_max": row_max[:, [0, 0]], "row_sum": row_sum[:, [0, 0]]}),
        ("wrong_stride", {"output": output.swapaxes(1, 2).reshape(output.shape)}),
    ):
        assert diagnose(attention_backward(dy, q, k, v, **changes), attention_backward, dy, q, k, v).cause == cause


def test_the_last_query_has_the_scores_of_the_tile_before():
    q, k, v = (normal("fp16", 1, 1, 33, 64, seed=seed) for seed in range(3))
    powers = np.tril(np.exp(widen(q)[:, :, np.r_[:32, 16]] @ widen(k).mT / 8))
    device = powers @ widen(v) / powers.sum(-1, keepdims=True)
    assert_named("stale_buffer", "16 before", device, attention, q, k, v, causal=True)


def test_faults_in_the_blocks_of_scores():
    compounded = kernel(False, np.log2(np.e) ** (KEY // 64) / 8)
    assert_named("wrong_scale", "log2(e) again", compounded, attention, Q, K, V)
    powers = np.exp(widen(Q) @ widen(K)[:, (0, 0, 1, 1)].mT / 8)
    sums, totals = powers @ widen(V)[:, (0, 0, 1, 1)], np.add.reduceat(powers, [0, 128, 256], -1)
    assert_named("missing_step", "never divided", sums / totals.max(-1, keepdims=True), attention, Q, K, V)


def test_old_data_pads_the_head():
    q, k, v = (normal("fp16", 1, 1, 64, 40, seed=seed) for seed in range(3))
    noise = normal("fp32", 64, 8) @ normal("fp32", 8, 64) * np.linspace(0.04, 0.2, 64, dtype=np.float32)[:, None]
    assert_named("k_padding", "40 channels", attention(q, k, v, bias=noise), attention, q, k, v)


def test_a_log_sum_exp_that_is_never_stored():
    right = attention(Q, K, V, statistics="lse")
    device = right.output, normal("fp32", *right[1].shape)
    assert diagnose(device, attention, Q, K, V, statistics="lse").cause == "unwritten_output"


def test_old_keys_in_the_last_block_add_to_dq():
    dy, q, k, v = (normal("fp16", 1, 1, length, 32, seed=seed) for seed, length in enumerate((24, 24, 80, 80)))
    saved = dict(zip(("output", "row_max", "row_sum"), attention(q, k, v, statistics="max_sum"), strict=True))
    dq = attention_backward(dy, q, k[:, :, np.r_[:80, 16:64]], v[:, :, np.r_[:80, 16:64]], **saved).dq
    diagnosis = diagnose(attention_backward(dy, q, k, v)._replace(dq=dq), attention_backward, dy, q, k, v)
    assert diagnosis.cause == "unmasked_tail", diagnosis
    assert "still holds keys and values 16:64" in diagnosis.explanation
