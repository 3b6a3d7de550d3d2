"""Triton kernels give the bits of cubesim's operators. These tests need Triton; `.ci/run` installs it."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import cubesim
from cubesim import CubeSimError, vector
from cubesim.triton import simulate
from tests.test_docs import TRITON_PAGE, run_examples

BF16, FP16, FP32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


def normal(*shape, dtype=FP32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_bits(result, expected):
    assert result.dtype == expected.dtype
    assert torch.equal(result.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))


@triton.jit
def matmul_kernel(a, b, c, M, N, K, BLOCK: tl.constexpr, PRECISION: tl.constexpr, ACCUMULATOR: tl.constexpr):
    rows, columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), ACCUMULATOR)
    for start in range(0, K, BLOCK):
        ks = start.to(tl.int64) + tl.arange(0, BLOCK)
        left = tl.load(a + rows[:, None] * K + ks[None, :], rows[:, None] < M and ks[None, :] < K, 0.0)
        right = tl.load(b + ks[:, None] * N + columns[None, :], (ks[:, None] < K) & (columns[None, :] < N), 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=ACCUMULATOR)
    tl.store(c + rows[:, None] * N + columns[None, :], total, (rows[:, None] < M) & (columns[None, :] < N))


def matmul(a, b, dtype=FP32, precision=None, accumulator=tl.float32):
    (m, k), n = a.shape, b.shape[1]
    c = torch.empty(m, n, dtype=dtype)
    matmul_kernel[triton.cdiv(m, 32), triton.cdiv(n, 32)](a, b, c, m, n, k, 32, precision, accumulator)
    return c


@pytest.mark.parametrize(
    ("dtype", "precision", "chip"),
    [
        (BF16, None, "910b"),
        (FP16, "hf32", "910b"),
        (FP32, None, "910b"),
        (FP32, "hf32", "910b"),
        (FP32, "tf32", "950"),
        (E4M3, None, "950"),
    ],
)
def test_dots_are_the_cubes(dtype, precision, chip):
    a, b = normal(40, 100, dtype=dtype), normal(100, 33, dtype=dtype, seed=1)
    with simulate(chip):
        result = matmul(a, b, precision=precision)
    assert_bits(result, cubesim.mmad(a, b, chip=chip, hf32=bool(precision) and dtype == FP32))


def test_an_int8_dot_is_exact():
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((20, 70), (70, 9)))
    with simulate():
        assert torch.equal(matmul(a, b, torch.int32, accumulator=tl.int32), a.int() @ b.int())


def test_a_16_bit_accumulator_is_rounded_after_every_dot():
    a, b = normal(32, 64, dtype=FP16), normal(64, 32, dtype=FP16, seed=1)
    first = cubesim.mmad(a[:, :32], b[:32]).half().float()
    with simulate():
        assert_bits(matmul(a, b, FP16, accumulator=tl.float16), cubesim.mmad(a[:, 32:], b[32:], first).half())


@pytest.mark.parametrize("element", ["e4m3", "e2m1"])
def test_a_scaled_dot_is_an_mx_product(element):
    @triton.jit
    def kernel(a, a_scale, b, b_scale, c, BYTES: tl.constexpr, FORMAT: tl.constexpr):
        rows, ks, blocks = tl.arange(0, 16)[:, None], tl.arange(0, BYTES)[None, :], tl.arange(0, 2)[None, :]
        left, right = tl.load(a + rows * BYTES + ks), tl.load(b + rows * BYTES + ks)
        scales = tl.load(a_scale + rows * 2 + blocks), tl.load(b_scale + rows * 2 + blocks)
        tl.store(c + rows * 16 + rows.T, tl.dot_scaled(left, scales[0], FORMAT, right.T, scales[1], FORMAT))

    a, b = (cubesim.mx_quantize(normal(16, 64, seed=seed).numpy(), element) for seed in (0, 1))
    stored = [(x.packed() if element == "e2m1" else x.elements, x.scales) for x in (a, b)]
    operands = [torch.from_numpy(part.view(np.uint8)) for parts in stored for part in parts]
    c = torch.empty(16, 16)
    with simulate("950"):
        kernel[(1,)](*operands, c, operands[0].shape[1], element)
    assert_bits(c, torch.from_numpy(cubesim.mx_matmul(a, b.mT)))


def applied(function, x, dtype=None, shape=None, chip="910b"):
    """`function` of one block, a row of 64."""

    @triton.jit
    def kernel(x, y, N: tl.constexpr):
        tl.store(y + tl.arange(0, N), function(tl.load(x + tl.arange(0, 64))))

    y = torch.empty(shape or 64, dtype=dtype or x.dtype)
    with simulate(chip):
        kernel[(1,)](x, y, len(y))
    return y


@triton.jit
def polynomial(x):
    return tl.where(x > -0.5, tl.maximum(x * x + x, 0.25), -x)


@triton.jit
def root(x):
    return tl.sqrt(x)


@triton.jit
def cubed_in_a_loop(x):
    power = x
    for _ in range(2):
        power *= x
    return power


@triton.jit
def silu(x):
    wide = x.to(tl.float32)
    return wide / (1 + tl.exp(-wide))


@triton.jit
def total(x):
    return x.sum(0, keep_dims=True)


@triton.jit
def running_total(x):
    return tl.cumsum(x, 0, reverse=True, dtype=x.dtype)


@triton.jit
def place_of_largest(x):
    return tl.argmax(x, 0, keep_dims=True)


@triton.jit
def later_unless_negative(earlier, later):
    if later < 0:
        later = earlier
    return later


@triton.jit
def filled_forward(x):
    return tl.associative_scan(x.reshape(2, 32), 1, later_unless_negative).reshape(64)


@triton.jit
def truncated(x):
    return x.to(tl.bfloat16, fp_downcast_rounding="rtz")


@triton.jit
def same(x):
    return x


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_elementwise_operations_round_to_even_in_their_type(dtype):
    x = normal(64, dtype=dtype)
    assert_bits(applied(polynomial, x, chip="950"), torch.where(x > -0.5, (x * x + x).clamp(min=0.25), -x))
    assert_bits(applied(root, x.abs()), vector.sqrt(x.abs()))
    assert_bits(applied(silu, x), vector.silu(x))


def test_the_910b_rounds_a_bfloat16_expression_once_and_a_loop_every_time():
    x = normal(64, dtype=BF16)
    once = (x.float() * x.float() + x.float()).bfloat16()
    assert not torch.equal(once, x * x + x)
    assert_bits(applied(polynomial, x), torch.where(x > -0.5, once.clamp(min=0.25), -x))
    assert_bits(applied(cubed_in_a_loop, x), x * x * x)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_sums_of_16_bit_values_run_in_float32(dtype):
    x = normal(64, dtype=dtype)
    assert_bits(applied(total, x, shape=1), vector.reduce_sum(x.float(), keepdims=True).to(dtype))
    assert_bits(applied(running_total, x), torch.from_numpy(x.float().numpy()[::-1].cumsum()[::-1].copy()).to(dtype))


def test_any_combining_function():
    x = normal(64, dtype=BF16)
    assert applied(place_of_largest, x, torch.int32, 1) == x.argmax()
    expected = x.reshape(2, 32).clone()
    for column in range(1, 32):
        expected[:, column] = torch.where(expected[:, column] < 0, expected[:, column - 1], expected[:, column])
    assert_bits(applied(filled_forward, x), expected.flatten())


def test_casts():
    x = normal(64) * 100
    assert_bits(applied(same, x, BF16), x.bfloat16())
    assert_bits(applied(truncated, x, BF16), cubesim.cast(x, "bf16", rounding="truncate"))
    assert_bits(applied(same, x, E4M3, chip="950"), x.to(E4M3))
    assert_bits(applied(same, x, torch.int8), x.int().to(torch.int8))
    with pytest.raises(CubeSimError, match="910B cannot cast to or from fp8e4nv"):
        applied(same, x, E4M3)


def test_the_ascend_extensions():
    from triton.language.extra.cann import extension, libdevice

    @triton.jit
    def saturated(x):
        return extension.cast(x, tl.int8, overflow_mode="saturate")

    @triton.jit
    def tanh(x):
        return libdevice.tanh(x)

    x = normal(64) * 100
    assert_bits(applied(saturated, x, torch.int8), x.clamp(-128, 127).to(torch.int8))
    assert_bits(applied(tanh, x / 100), (x / 100).double().tanh().float())


@pytest.mark.parametrize("dtype", [BF16, torch.int32])
def test_atomic_adds_to_one_address_take_turns(dtype):
    @triton.jit
    def kernel(x, y):
        tl.atomic_add(y + tl.arange(0, 8) % 2, tl.load(x + tl.arange(0, 8)))

    x, y = (normal(8) * 9).to(dtype), torch.zeros(2, dtype=dtype)
    with simulate():
        kernel[(1,)](x, y)
    assert_bits(y, ((x[0:2] + x[2:4]) + x[4:6]) + x[6:8])


@triton.jit
def ragged(x, y, n, USE: tl.constexpr):
    lanes = tl.arange(0, 16)
    values = tl.load(x + lanes, mask=lanes < n)
    if USE == "sum":
        tl.store(y, tl.sum(values))
    elif USE == "max":
        tl.store(y, tl.max(values))
    elif USE == "argmax":
        tl.store(y, tl.argmax(values, 0))
    elif USE == "times zero":
        tl.store(y + lanes, values.to(tl.float32) * (lanes < n))
    elif USE == "dot":
        block = tl.broadcast_to(values[None, :], (16, 16)).to(tl.float16)
        tl.store(y, tl.max(tl.dot(block, tl.zeros((16, 16), tl.float16))))
    elif USE == "where":
        tl.store(y, tl.sum(tl.where(lanes < n, values, 0)))
    elif USE == "masked store":
        tl.store(y + lanes, values + values, mask=lanes < n)


@pytest.mark.parametrize("dtype", [FP32, torch.int32])
@pytest.mark.parametrize("use", ["sum", "max", "argmax", "times zero", "dot"])
def test_garbage_from_a_masked_load_must_not_be_stored(use, dtype):
    x, y = torch.ones(10, dtype=dtype), torch.zeros(16, dtype=dtype)
    with simulate(), pytest.raises(CubeSimError, match=r"stores garbage.*without `other`.*values = tl\.load"):
        ragged[(1,)](x, y, 10, use)
    with simulate(masked_loads="zero"):
        ragged[(1,)](x, y, 10, use)


@pytest.mark.parametrize(("use", "first"), [("where", 10), ("masked store", 2)])
def test_garbage_that_is_left_out_does_no_harm(use, first):
    y = torch.zeros(16)
    with simulate():
        ragged[(1,)](torch.ones(10), y, 10, use)
    assert y[0] == first


def test_access_outside_the_tensors_is_an_error():
    with simulate():
        with pytest.raises(CubeSimError, match="load from outside"):
            ragged[(1,)](torch.ones(10), torch.zeros(16), 16, "sum")
        with pytest.raises(CubeSimError, match="stores outside"):
            ragged[(1,)](torch.ones(16), torch.zeros(10), 16, "masked store")


def test_an_autotuner_takes_its_first_configuration():
    @triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})], key=[])
    @triton.heuristics({"TWICE": lambda args: 2 * args["BLOCK"]})
    @triton.jit
    def kernel(y, BLOCK: tl.constexpr, TWICE: tl.constexpr):
        tl.store(y + tl.program_id(0), TWICE)

    y = torch.zeros(4)
    with simulate():
        kernel[lambda meta: (8 // meta["BLOCK"],)](y)
    assert y.tolist() == [8, 8, 0, 0]


def test_hooks_are_undone_even_after_an_error():
    owners = (tl, tl.core, tl.tensor, tl.dtype, triton.JITFunction, triton.KernelInterface, triton.runtime.driver)
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(CubeSimError), simulate(), simulate("950"):
        ragged[(1,)](torch.ones(10), torch.zeros(16), 10, "sum")
    assert [dict(vars(owner)) for owner in owners] == before


def test_each_thread_keeps_its_chip():
    a, b, results = normal(32, 32), normal(32, 32, seed=1), {}
    both_inside = threading.Barrier(2)

    def run(chip):
        with simulate(chip):
            both_inside.wait(10)
            results[chip] = matmul(a, b, precision="hf32")

    threads = [threading.Thread(target=run, args=(chip,)) for chip in ("910b", "950")]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    for chip in ("910b", "950"):
        assert_bits(results[chip], cubesim.mmad(a, b, chip=chip, hf32=True))


def test_a_launcher_with_a_reference_is_an_operator():
    @cubesim.operator(reference=lambda a, b: a @ b)
    def launcher(a, b, chip="910b"):
        with simulate(chip):
            return matmul(a, b, BF16)

    a, b = normal(32, 80, dtype=BF16), normal(80, 32, dtype=BF16, seed=1)
    expected = cubesim.predict(cubesim.matmul, a, b).metrics.relative_l2
    assert cubesim.predict(launcher, a, b).metrics.relative_l2 == pytest.approx(expected)
    assert cubesim.diagnose(a @ b, launcher, a, b).passed
    assert cubesim.diagnose(a[:, :64] @ b[:64], launcher, a, b).verdict == "bug"


def test_the_guides_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(TRITON_PAGE)


def test_another_release_is_refused_by_name():
    code = "import triton; triton.__version__ = '3.60.1'; import cubesim.triton"
    assert "cannot use 3.60.1" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_tritons_interpreter_mode_makes_no_difference():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "dots or sums or combining"]
    assert subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True).returncode == 0


@triton.jit
def on_a_ragged_row(out, x, n, USE: tl.constexpr):
    lanes = tl.arange(0, 8)
    row = tl.load(x + lanes, lanes < n)
    if USE == "flip":
        tl.store(out + lanes - (8 - n), row.flip(0), lanes >= 8 - n)
    elif USE == "atomic mask":
        tl.atomic_add(out + lanes, 1, row > 0)
    else:
        tl.store(out + lanes, tl.histogram(row, 8, lanes < n if USE == "masked histogram" else None), lanes < n)


def test_garbage_follows_flips_histograms_and_atomic_masks():
    x = torch.tensor([0, 1, 1, 4, 2], dtype=torch.int32)
    with simulate():
        for use, expected in (("flip", x.flip(0)), ("masked histogram", x.bincount())):
            out = torch.zeros_like(x)
            on_a_ragged_row[(1,)](out, x, 5, use)
            assert out.tolist() == expected.tolist()
        for use in ("atomic mask", "histogram"):
            with pytest.raises(CubeSimError, match="garbage"):
                on_a_ragged_row[(1,)](out, x, 5, use)


def test_a_scalar_argument_has_its_annotated_type():
    @triton.jit
    def kernel(out, wide: tl.int64, large, scale: tl.float64):
        tl.store(out, wide * wide)
        tl.store(out + 1, large * 2)
        tl.store(out + 2, scale * 2**30)

    out = torch.zeros(3, dtype=torch.int64)
    with simulate("950"):
        kernel[(1,)](out, 100_000, 2**31, 0.7)
    assert out.tolist() == [10**10, 2**32, int(0.7 * 2**30)]


def test_tensor_descriptors():
    @triton.jit
    def kernel(out, x):
        tile = tl.make_tensor_descriptor(x, [10, 8], [8, 1], [16, 16]).load([0, 0])
        tl.make_tensor_descriptor(out, [10, 8], [8, 1], [16, 16]).store([0, 0], tile * 2)

    x, out = normal(10, 8, dtype=BF16), torch.empty(10, 8, dtype=BF16)
    with simulate():
        kernel[(1,)](out, x)
    assert_bits(out, x * 2)
