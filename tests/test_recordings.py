"""cubesim gives what real devices gave, and the recordings can tell it from a rival."""

import pytest
import torch

from benchmarks.recordings import attention, cube, statistics, vector_unit
from benchmarks.recordings.recording import DEFAULT, Sources

ALIGNED = "aligned(group=16)"
drawn_on_x86 = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="the inputs come from torch's AVX sampler"
)


@pytest.mark.parametrize(
    ("build", "rival"),
    [
        (cube.conv_hf32, "HF32 truncated"),
        (cube.tik_conv, "two_step(group=16)"),
        pytest.param(attention.attention_950, "a truncating Fixpipe", marks=drawn_on_x86),
    ],
)
def test_published_values(build, rival):
    recording = build(Sources())
    assert recording.models[DEFAULT]() == recording.device != recording.models[rival]()


@pytest.mark.parametrize("build", [cube.gemm_910b, vector_unit.gemv_910b, vector_unit.sinh])
def test_published_files(build, vectors):
    recording = build(Sources(vectors=vectors))
    default, *rivals = (model() for model in recording.models.values())
    assert default == recording.device
    assert recording.device not in rivals


@drawn_on_x86
def test_one_output_of_a_950_is_unexplained():
    models = cube.matmul_950(Sources()).models
    assert (models[DEFAULT](), models["two_step(group=16)"]()) == (1, 0)


def test_exp_and_divide_are_within_an_ulp():
    assert vector_unit.exp_910b(Sources()).models[DEFAULT]() == ([1, -1], [-1])
    assert vector_unit.exp_950(Sources()).models[DEFAULT]() == ([-1], [-1, -1])


@pytest.mark.parametrize(
    ("build", "tolerance", "rival"),
    [
        (statistics.fp32_910b, 0.6, "fused(group=8)"),
        (statistics.effective_bits, 0.1, "fused(group=8)"),
        (statistics.bf16_error_ratio, 0.01, ALIGNED),
        (statistics.mx_950, 15, None),  # the host's unknown order of K moves each count about this much
    ],
)
def test_statistics(build, tolerance, rival):
    recording = build(Sources())
    device = pytest.approx(recording.device, abs=tolerance)
    assert recording.models[DEFAULT]() == device
    assert rival is None or recording.models[rival]() != device


def test_a_950_differs_from_a_host_in_bf16_too_seldom_for_an_aligned_adder():
    recording = statistics.bf16_950(Sources(), runs=1)
    counts = recording.models[DEFAULT]()
    assert min(counts) <= recording.device <= max(counts)
    assert min(recording.models[ALIGNED]()) > 10 * recording.device
