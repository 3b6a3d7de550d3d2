"""The npu_* operators are glue. These check each form of argument against float64, on CPU tensors."""

import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional

import cubesim
from cubesim.torch.npu.operators import NPU_OPERATORS
from cubesim.torch.settings import Settings
from cubesim.torch.simulation import replay

COMPRESSED = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def run(name, *args, chip="910b", judged=True, **kwargs):
    """Whatever form the result has, `diagnose` must find it exact."""
    operator = NPU_OPERATORS[f"npu_{name}"]
    result = replay(Settings.parse(chip), lambda: operator(*args, **kwargs))[0]
    assert not judged or cubesim.diagnose(result, operator, *args, chip=chip, **kwargs).verdict == "exact"
    return result


def halves(*shape):
    return torch.randn(shape).half()


def integers(*shape):
    return torch.randint(-8, 8, shape, dtype=torch.int8)


def packed(x):
    return run("convert_weight_to_int4pack", x.int().contiguous(), judged=False)


def assert_near(found, wanted, within=3e-3):
    assert found.shape == wanted.shape
    assert (found.double() - wanted).norm() <= within * wanted.double().norm()


def attention(q, k, v, hidden=None):
    """Of [..., heads, tokens, size], with a scale of 1/4."""
    mask = None if hidden is None else ~hidden
    return functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), mask, scale=0.25, enable_gqa=True
    )


def assert_gradients_near(function, reference, *tensors):
    leaves, doubles = ([x.to(dtype).detach().requires_grad_() for x in tensors] for dtype in (torch.half, torch.double))
    wanted = reference(*doubles)
    grad = halves(*wanted.shape)

    def forward_and_backward():
        y = function(*leaves)
        return y, *torch.autograd.grad(y, leaves, grad)

    found = replay(Settings.parse(), forward_and_backward)[0]
    for pair in zip(found, (wanted, *torch.autograd.grad(wanted, doubles, grad.double())), strict=True):
        assert_near(*pair)


def test_norms_and_activations_with_their_gradients():
    ops, x, angles = torch.ops.npu, halves(2, 3, 16), (halves(1, 3, 16), halves(1, 3, 16))
    norm = lambda x, gamma: functional.rms_norm(x, (16,), gamma, 1e-6)  # noqa: E731
    assert_gradients_near(lambda *tensors: ops.npu_rms_norm(*tensors)[0], norm, x, halves(16))
    assert_gradients_near(lambda x: ops.npu_swiglu(x, 0), lambda x: functional.silu(x[:1]) * x[1:], x)
    rotations = {
        "half": lambda x: torch.cat([-x[..., 8:], x[..., :8]], -1),
        "interleave": lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2),
    }
    for mode, rotated in rotations.items():
        reference = lambda x, cos, sin, rotated=rotated: x * cos + rotated(x) * sin  # noqa: E731
        assert_gradients_near(lambda *tensors, mode=mode: ops.npu_rotary_mul(*tensors, mode), reference, x, *angles)
    y, rstd, total = run("add_rms_norm", x, x, x[0, 0])
    assert_near(y, norm(2 * x.double(), x[0, 0].double()))
    assert rstd.shape == (2, 3, 1) and torch.equal(total, 2 * x)
    with pytest.raises(RuntimeError, match="derivative for npu::npu_add_rms_norm"):
        run("add_rms_norm", x.requires_grad_(), x, x[0, 0], judged=False)[0].sum().backward()


@pytest.mark.parametrize("softmax_layout", ["", "TND"])
def test_training_attention_on_sequences_end_to_end(softmax_layout):
    q, k, v = halves(8, 4, 16), halves(8, 2, 16), halves(8, 2, 16)
    options = {"atten_mask": COMPRESSED, "sparse_mode": 3, "scale": 0.25, "softmax_layout": softmax_layout}
    options |= {"actual_seq_qlen": [3, 8], "actual_seq_kvlen": [3, 8]}
    hidden = COMPRESSED[:8, :8] | (torch.block_diag(torch.ones(3, 3), torch.ones(5, 5)) == 0)
    assert_gradients_near(
        lambda *tensors: torch.ops.npu.npu_fusion_attention(*tensors, 4, "TND", **options)[0],
        lambda *tensors: attention(*(x.transpose(0, 1) for x in tensors), hidden).transpose(0, 1),
        *(q, k, v),
    )
    maxima = run("fusion_attention", q, k, v, 4, "TND", **options)[1]
    scores = torch.einsum("tnd,snd->nts", q.double(), k.double().repeat_interleave(2, 1)) / 4
    wanted = scores.masked_fill(hidden, -np.inf).amax(-1)
    wanted = wanted.T if softmax_layout else torch.cat([wanted[:, :3].flatten(), wanted[:, 3:].flatten()]).view(8, 4)
    assert_near(maxima, wanted[..., None].expand(8, 4, 8))


def test_without_a_mask_no_mode_hides_anything():
    q = halves(1, 2, 5, 16)
    assert_near(run("fusion_attention", q, q, q, 2, "BNSD", scale=0.25, sparse_mode=2)[0], attention(q, q, q))


def test_inference_attention_on_pages_with_rope():
    q, cache, table = halves(3, 2, 24), halves(2, 128, 24), torch.tensor([[1], [0]], dtype=torch.int32)
    out, lse = run(
        "fused_infer_attention_score", q[..., :16], cache[..., :16], cache[..., :16], query_rope=q[..., 16:],
        key_rope=cache[..., 16:], num_heads=2, num_key_value_heads=1, input_layout="TND_NTD", scale=0.25,
        block_table=table, block_size=128, actual_seq_lengths=[1, 3], actual_seq_lengths_kv=[7, 5],
        atten_mask=COMPRESSED.to(torch.int8), sparse_mode=3, softmax_lse_flag=True,
    )  # fmt: skip
    for rows, keys in ((slice(0, 1), cache[1:, :7]), (slice(1, 3), cache[:1, :5])):
        hidden = COMPRESSED[: keys.shape[1], : keys.shape[1]][rows.start - rows.stop :]
        assert_near(out[:, rows], attention(q[rows].transpose(0, 1), keys, keys[..., :16], hidden))
    assert lse.shape == (3, 2, 1)


def test_packing_has_the_first_value_in_the_lowest_bits():
    values = torch.tensor([[1, 2, 3, 4, 5, 6, -1, 7]])
    assert packed(values).tolist() == [[0x7F654321]]
    assert run("quantize", values / 2, torch.tensor([2.0]), None, torch.quint4x2, -1, False).tolist() == [[0x7F654321]]
    assert run("trans_quant_param", torch.tensor([1 + 2**-11]), judged=False).tolist() == [1 << 46 | 0x3F800000]


def test_quantised_products():
    a, b, scale, per_token = integers(4, 64), integers(64, 16), torch.rand(16) / 64, torch.rand(4)
    wanted = a.double() @ b.double() * scale
    assert (run("quant_matmul", a, b, scale) - wanted).abs().max() < 0.51
    for x1, x2 in ((a, b), (packed(a), packed(b)), (packed(a), packed(b.T).T)):
        found = run("quant_matmul", x1, x2, scale, pertoken_scale=per_token, output_dtype=torch.float16)
        assert_near(found, wanted * per_token[:, None])
    x, scales, offsets = halves(4, 64), halves(2, 16), halves(2, 16)
    weight = (b + offsets.double().repeat_interleave(32, 0)) * scales.repeat_interleave(32, 0)
    operands = x, packed(b), scales, offsets
    assert_near(run("weight_quant_batchmatmul", *operands, antiquant_group_size=32), x.double() @ weight)
    found = run("weight_quant_batchmatmul", *operands, torch.tensor([0.25]), antiquant_group_size=32)
    assert (found - x.double() @ weight / 4).abs().max() < 0.55


def test_quantisers_feed_the_products():
    x, w = halves(4, 64), halves(16, 64)
    (a, a_scale), (b, b_scale) = run("dynamic_quant", x), run("dynamic_quant", w)
    found = run("quant_matmul", a, b.T, b_scale, pertoken_scale=a_scale, output_dtype=torch.bfloat16)
    assert_near(found, x.double() @ w.double().T, 0.02)
    for dtype, within in ((292, 0.08), (296, 0.3)):
        (a, a_scale), (b, b_scale) = (run("dynamic_mx_quant", each, dst_type=dtype, chip="950") for each in (x, w))
        found = run(
            "quant_matmul", a, b.T, b_scale.transpose(0, 1), pertoken_scale=a_scale, x1_dtype=dtype, x2_dtype=dtype,
            scale_dtype=293, pertoken_scale_dtype=293, group_sizes=[1, 1, 32], output_dtype=torch.float32, chip="950",
        )  # fmt: skip
        assert_near(found, x.double() @ w.double().T, within)


def test_each_way_to_list_groups():
    x, w, bias = halves(6, 16), halves(3, 16, 8), halves(3, 8)
    parts = list(x.split([2, 0, 4]))
    wanted = [each.double() @ w[at].double() + bias[at] for at, each in enumerate(parts)]
    for kind, groups in enumerate(([2, 2, 6], [2, 0, 4], [[0, 2], [2, 4], [1, 0]])):
        options = {"group_list": torch.tensor(groups), "group_list_type": kind, "group_type": 0, "split_item": 2}
        assert_near(*run("grouped_matmul", [x], [w], bias=[bias], **options), torch.cat(wanted))
    for found in (
        run("grouped_matmul", [x], list(w), bias=list(bias), group_list=[2, 2, 6], split_item=1),
        run("grouped_matmul", parts, list(w), bias=list(bias), group_type=-1),
    ):
        assert_near(torch.cat(found), torch.cat(wanted))
        assert [len(each) for each in found] == [2, 0, 4]
    (found,) = run("grouped_matmul", [x.T], [x], group_list=torch.tensor([2, 6]), group_type=2, split_item=3)
    assert_near(found, torch.stack([each.double().T @ each.double() for each in parts[::2]]))
    found = run("grouped_matmul", [x, x[:, :8]], [w[0], w[1, :8]], group_type=-1, judged=False)
    assert_near(found[1], x[:, :8].double() @ w[1, :8].double())


def test_quantised_groups():
    a, b, scale, per_token = integers(6, 64), integers(2, 64, 16), torch.rand(2, 16), torch.rand(6)
    options = {"group_list": torch.tensor([2, 6]), "group_type": 0, "split_item": 3, "output_dtype": torch.bfloat16}
    wanted = torch.cat([rows.double() @ b[at].double() * scale[at] for at, rows in enumerate(a.split([2, 4]))])
    found = run("grouped_matmul", [a], [b], scale=[scale], per_token_scale=[per_token], **options)
    assert_near(*found, wanted * per_token[:, None])
    options["output_dtype"] = None
    assert_near(*run("grouped_matmul", [a.half()], [packed(b)], antiquant_scale=[scale.half()], **options), wanted)
    (x, x_scale), (w, w_scale) = (
        run("dynamic_mx_quant", each.half(), axis=axis, dst_type=292, chip="950") for each, axis in ((a, -1), (b, -2))
    )
    options |= {"output_dtype": torch.float32, "scale_dtype": 293, "chip": "950"}
    wanted = torch.cat([rows.double() @ b[at].double() for at, rows in enumerate(a.split([2, 4]))])
    assert_near(*run("grouped_matmul", [x], [w], scale=[w_scale], per_token_scale=[x_scale], **options), wanted)


X, Q = torch.ones(2, 64).half(), torch.ones(1, 2, 4, 16).half()


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "message"),
    [
        ("fusion_attention", (Q, Q, Q, 2, "BNSD"), {"keep_prob": 0.9}, "keep_prob"),
        ("fusion_attention", (Q, Q, Q, 2, "BNSD"), {"atten_mask": COMPRESSED[:4, :4], "sparse_mode": 2}, "2048"),
        ("fusion_attention", (Q[0], Q[0], Q[0], 4, "TND"), {}, "actual_seq_qlen"),
        ("fused_infer_attention_score", (Q, Q, Q), {"antiquant_scale": X}, "antiquant_scale"),
        ("fused_infer_attention_score", (Q, Q[:, :1], Q[:, :1]), {"num_heads": 2, "input_layout": "BNSD"}, "heads"),
        ("weight_quant_batchmatmul", (X, X.T.char(), X[0, :2]), {"antiquant_group_size": 48}, "multiple of 32"),
        ("weight_quant_batchmatmul", (X, X.T.char(), X[0, :2]), {"quant_offset": X[0]}, "needs quant_scale"),
        ("grouped_matmul", ([X], [X.T, X.T]), {"group_list": [2, 1]}, "do not decrease"),
        ("grouped_matmul", ([X], [X.T[None]]), {"group_list": torch.tensor([2])}, "group_type"),
        ("dynamic_quant", (X.float(),), {}, "16-bit"),
        ("dynamic_mx_quant", (X,), {}, "910B"),
    ],
)
def test_refusals(name, args, kwargs, message):
    with pytest.raises(cubesim.CubeSimError, match=message):
        run(name, *args, **kwargs)


def test_predict_takes_an_operator_as_the_one_that_it_stands_for():
    operator, x = pickle.loads(pickle.dumps(NPU_OPERATORS["npu_swiglu"])), halves(4, 64)
    assert str(cubesim.predict(operator, x, chip="950")) == str(
        cubesim.predict(cubesim.vector.swiglu, x, -1, chip="950")
    )
