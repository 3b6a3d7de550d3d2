"""Operators with no accumulators to go by: torch's kernels pass, and faint faults do not."""

import numpy as np
import pytest

import cubesim
from cubesim import attention, cast, diagnose, vector
from cubesim.formats.convert import widen
from tests.analysis.diagnose.test_verdict import normal


def fused(x, gamma, w):
    return vector.swiglu(cubesim.matmul(vector.rms_norm(x, gamma), w))


def masked_scores(a, b, mask):
    return vector.add(cubesim.matmul(a, b), mask)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("data", ["normal", "positive", "outliers"])
def test_the_kernels_of_torch_pass(data, dtype):
    torch = pytest.importorskip("torch")
    functional, random = torch.nn.functional, torch.manual_seed(0)

    def draw(*shape, scale=1):
        x = (torch.rand if data == "positive" else torch.randn)(shape, generator=random)
        x[..., 5::50] *= 30 if data == "outliers" else 1
        return (scale * x).to(getattr(torch, dtype))

    x, gamma, w = draw(20, 512), draw(512), draw(512, 32, scale=0.04)
    q, k, v = draw(1, 2, 8, 64), draw(1, 2, 600, 64), draw(1, 2, 600, 64)
    gate, up = (functional.rms_norm(x, (512,), gamma, 1e-6) @ w).chunk(2, -1)
    calls = [
        (functional.layer_norm(x, (512,), gamma, gamma), vector.layer_norm, x, gamma, gamma),
        (x.softmax(-1), vector.softmax, x),
        (x.sum(-1), vector.sum, x),
        (functional.gelu(x, approximate="tanh"), vector.gelu, x),
        (functional.silu(gate) * up, fused, x, gamma, w),
    ]
    for call in calls:
        diagnosis = diagnose(*call)
        assert diagnosis.passed, diagnosis
    diagnosis = diagnose(functional.scaled_dot_product_attention(q, k, v), attention, q, k, v, chip="910b")
    assert diagnosis.passed, diagnosis


@pytest.mark.parametrize(
    "place", [np.s_[40:41, 0:64], np.s_[0:64, 5:6], np.s_[32:48, 16:32], np.s_[0:64, 0:64]], ids=str
)
def test_a_gain_that_few_elements_show_is_found_in_its_row_column_or_tile(place):
    args = normal("bf16", 64, 128), normal("bf16", 128), cast(widen(normal("fp32", 128, 128)) / 11, "bf16")
    output = widen(fused(*args))
    output[place] *= 1.04
    diagnosis = diagnose(cast(output, "bf16"), fused, *args)
    assert diagnosis.verdict == "bug"
    assert np.count_nonzero(diagnosis.wrong[place]) >= 0.9 * diagnosis.wrong_count
    assert diagnosis.wrong[place].mean() > 0.5


def test_a_truncating_cast_is_a_bias():
    x, gamma = normal("bf16", 16, 256), normal("bf16", 256)
    exact = vector.rms_norm.reference(x, gamma)
    assert diagnose(cast(exact, "bf16", rounding="away"), vector.rms_norm, x, gamma).passed
    assert diagnose(cast(exact, "bf16", rounding="truncate"), vector.rms_norm, x, gamma).verdict == "bug"


def test_attention_that_drops_a_key_or_sees_its_padding():
    q, k, v = (normal("bf16", 1, 2, length, 64, seed=seed) for seed, length in enumerate((16, 4096, 4096)))
    assert diagnose(attention(q, k[:, :, 1:], v[:, :, 1:]), attention, q, k, v).verdict == "bug"
    k[:, :, 2020:] = v[:, :, 2020:] = 0
    padded = attention(q, k[:, :, :2048], v[:, :, :2048])
    assert diagnose(padded, attention, q, k[:, :, :2020], v[:, :, :2020]).verdict == "bug"


def test_rows_with_every_key_hidden_may_follow_either_convention_and_no_other():
    q, k, v = (normal("bf16", 1, 2, length, 64, seed=seed) for seed, length in enumerate((40, 8, 8)))
    options = {"causal": "bottom_right", "chip": "910b"}
    for zeros in (True, False):
        output = attention(q, k, v, zero_hidden_rows=not zeros, **options)
        assert diagnose(output, attention, q, k, v, zero_hidden_rows=zeros, **options).passed
        output[:, 1, :32] = normal("bf16", 32, 64) / 4
        diagnosis = diagnose(output, attention, q, k, v, zero_hidden_rows=zeros, **options)
        assert diagnosis.verdict == "bug"
        assert diagnosis.location.startswith("heads 1:2 of 2, queries 0:32 of 40")


def test_large_elements_excuse_no_others():
    a, b = normal("bf16", 48, 64), normal("bf16", 64, 48)
    mask = cast(np.triu(np.full((48, 48), -1e9), 1), "bf16")
    assert diagnose(mask, masked_scores, a, b, mask).wrong_count > 0.9 * 48 * 49 / 2
    assert diagnose(mask, cubesim.addmm, mask, a, b).wrong_count > 0.9 * 48 * 49 / 2


def test_a_simulation_that_happens_to_be_exact_does_not_condemn_another_order():
    def total(x):
        return vector.add(vector.add(x[0], x[1]), x[2])

    x = np.float16([[-1], [1.001], [0.0014]])  # the first sum is exact, and the other order's is not
    x = np.hstack([x, normal("fp16", 3, 15)])
    assert diagnose(x[0] + (x[1] + x[2]), total, x).passed


def test_the_other_chip_s_lerp_is_named():
    start, end = normal("fp32", 500), normal("fp32", 500, seed=1)
    diagnosis = diagnose(cubesim.lerp(start, end, 0.3, chip="950"), cubesim.lerp, start, end, 0.3)
    assert (diagnosis.verdict, diagnosis.cause) == ("rounding", "chip")


def test_a_kernel_may_avoid_an_overflow_that_the_simulation_has():
    def scaled_square(x):
        return vector.mul(vector.mul(x, x), 2.0**-10)

    x = cast(200 * widen(normal("fp32", 500)), "fp16")
    assert np.isinf(scaled_square(x)).any()
    assert diagnose(cast(widen(x) ** 2 / 1024, "fp16"), scaled_square, x).verdict == "rounding"
    assert diagnose(cast(np.minimum(widen(x) ** 2, 65504) / 1024, "fp16"), scaled_square, x).verdict == "bug"


def test_rows_that_cancel_excuse_no_larger_rows():
    reference = widen(normal("fp32", 32, 32)) * np.repeat([1e-3, 1], 16)[:, None]
    simulated = cast(reference + 1e-4 * widen(normal("fp32", 32, 32, seed=1)), "bf16")
    output = cast(reference + 1e-4 * widen(normal("fp32", 32, 32, seed=2)), "bf16")
    assert diagnose(output, expected=simulated, reference=reference).passed
    output[20] = cast(1.05 * reference[20], "bf16")
    assert diagnose(output, expected=simulated, reference=reference).region[0] == slice(20, 21)


def test_nothing_passes_for_being_as_wrong_as_a_simulation_that_lost_everything():
    def round_trip(x):
        return vector.sub(vector.add(x, 512.0), 512.0)

    x = normal("bf16", 500)
    assert diagnose(normal("bf16", 500, seed=1) / 2, round_trip, x).verdict == "unjudged"
    assert diagnose(x, round_trip, x).verdict == "rounding"


def test_an_activation_inside_a_function_may_cancel_in_its_tail():
    def gated(x, y):
        return vector.mul(vector.gelu(x), y)

    x, y = 8 * normal("fp32", 40, 64), normal("fp32", 40, 64, seed=1)
    by_tanh = x / 2 * (1 + np.tanh(np.float32(np.sqrt(2 / np.pi)) * (x + np.float32(0.044715) * x**3)))
    assert diagnose(by_tanh * y, gated, x, y).verdict == "rounding"
    assert diagnose((by_tanh + np.float32(1e-4)) * y, gated, x, y).verdict == "bug"


@pytest.mark.parametrize("key", [1234, 4095])
def test_a_noisier_route_does_not_excuse_a_dropped_key_when_decoding(key):
    random = np.random.default_rng(1)
    q, k, v = (cubesim.cast(random.standard_normal((1, 4, n, 128)), "bf16") for n in (1, 4096, 4096))
    device = cubesim.attention(q, np.delete(k, key, 2), np.delete(v, key, 2))
    assert cubesim.diagnose(device, cubesim.attention, q, k, v).cause == "dropped_key_block"


@pytest.mark.parametrize("gain", [0.992, 1.016])
def test_a_gain_shows_through_heavy_tails(gain):
    def gated(x, gamma, w, gain=1):
        product = vector.mul(cubesim.mmad(vector.rms_norm(x, gamma), w), gain)
        return vector.swiglu(cast(product, "bf16"))

    operands = normal("bf16", 32, 512), normal("bf16", 512), normal("bf16", 512, 128)
    assert diagnose(gated(*operands, gain), gated, *operands).verdict == "bug"


def test_an_activation_may_take_its_product_in_16_bits_but_a_sum_may_not():
    def activated(a, b):
        return vector.gelu(cubesim.mmad(a, b), out_dtype="fp16")

    def split(a, b):
        return vector.add(cubesim.mmad(a[:, :64], b[:64]), cubesim.mmad(a[:, 64:], b[64:]), out_dtype="fp16")

    a, b = normal("fp16", 48, 128), cast(widen(normal("fp32", 128, 64)) / 11, "fp16")
    diagnosis = diagnose(vector.gelu(cubesim.matmul(a, b)), activated, a, b)
    assert (diagnosis.verdict, diagnosis.cause) == ("rounding", "other_route")
    halves = cubesim.matmul(a[:, :64], b[:64]), cubesim.matmul(a[:, 64:], b[64:])
    assert diagnose(vector.add(*halves), split, a, b).verdict == "bug"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_gradients_of_torch_s_plain_convolution_pass_and_other_16_bit_sums_do_not(dtype):
    torch = pytest.importorskip("torch")
    random = torch.manual_seed(0)
    dy, x, w = (
        torch.randn(s, generator=random).to(getattr(torch, dtype)) for s in [(9, 32, 7, 7)] * 2 + [(32, 32, 3, 3)]
    )

    def gradients(dy, x):
        return torch.ops.aten.convolution_backward(dy, x, w, [32], [1, 1], [2, 2], [2, 2], False, [0, 0], 1, [True] * 3)

    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        ascending, descending = gradients(dy, x), gradients(dy.flip(0), x.flip(0))
    diagnosis = diagnose(ascending, cubesim.conv_backward, dy, x, w, 1, 2, 2)
    assert diagnosis.passed, diagnosis
    assert diagnose(descending[1], cubesim.conv_backward, dy, x, w, 1, 2, 2, only="dw").verdict == "bug"


@pytest.mark.parametrize("seed", [3200, 5070, 5200])
def test_torch_s_attention_gradients_pass_where_its_quick_exp_shows(seed):
    torch = pytest.importorskip("torch")
    random, length = torch.manual_seed(seed), seed % 1000
    shape, causal = ((2, 70, 64), True) if length == 70 else ((1, 200, 32), False)
    q, k, v, dy = ((torch.randn(1, *shape, generator=random) + 5).half().requires_grad_() for _ in range(4))
    output = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    gradients = torch.autograd.grad(output, (q, k, v), dy)
    diagnosis = diagnose(gradients, cubesim.attention_backward, *(x.detach() for x in (dy, q, k, v)), causal=causal)
    assert diagnosis.passed, diagnosis


def test_one_term_s_rounding_is_not_taken_for_a_missing_term():
    torch = pytest.importorskip("torch")
    random = torch.manual_seed(3070)
    q, k, v, dy = ((2 * torch.rand(1, 2, 70, 64, generator=random)).bfloat16().requires_grad_() for _ in range(4))
    gradients = torch.autograd.grad(
        torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True), (q, k, v), dy
    )
    diagnosis = diagnose(gradients, cubesim.attention_backward, *(x.detach() for x in (dy, q, k, v)), causal=True)
    assert diagnosis.passed, diagnosis
