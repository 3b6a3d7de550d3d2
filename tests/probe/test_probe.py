"""The probe kit, with simulated devices and with the real runner on CPU torch."""

import ast
import json
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import cubesim
from cubesim import Aligned, CubeSimError, Evidence, Fused, TwoStep, Window, get_chip
from cubesim.cli import main
from cubesim.probe.fit import fit_probes
from cubesim.probe.kit import make_probes
from tests.oracles import exact as oracle
from tests.probe.device import SimulatedNpu, draw_device, fresh_operands, manifest, product, run_kit

# Made by earlier releases on simulated devices. They must keep opening: add new ones, and never rewrite these.
FIXTURES = Path(__file__).parents[1] / "fixtures" / "probe"
STORED = {
    "fp16": Window(8, 24, late_join=True),
    "hf32": TwoStep(4, "truncate", flush_results=True),
    "mxfp4": Aligned(32, "floor"),
}
DRAWS = 160 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 16


@pytest.fixture
def kit(tmp_path):
    def make(kinds, chip=None, **options):
        make_probes(tmp_path / "kit", kinds)
        if chip is not None:
            run_kit(tmp_path / "kit", get_chip(chip), **options)
        return tmp_path / "kit"

    return make


def models(fit):
    return {name: each.model for name, each in fit.kinds.items()}


def refusal(capsys, *words):
    capsys.readouterr()
    assert main(["probe", *map(str, words)]) == 2
    output = capsys.readouterr()
    assert not output.out
    assert output.err.count("\n") == 1
    return output.err


@pytest.mark.parametrize("seed", range(100, 100 + DRAWS))
def test_blind_fit_of_a_random_device(kit, seed):
    kind, device = draw_device(seed)
    # Through a 16-bit output, what happens at the ends of float32's range may be out of sight.
    narrow = kind in ("fp16", "bf16") and seed // 8 % 2 == 0
    folder = kit(kind, device, narrow=narrow)
    assert main(["probe", "fit", str(folder), "--chip", "950"]) == 0
    fitted = get_chip(folder / "chip.json")
    assert fitted.unit(kind).evidence == Evidence.RECORDED
    for _, a, b in fresh_operands(kind, extremes=not narrow):
        oracle.assert_same(product(fitted, kind, a, b), product(device, kind, a, b))


def test_hoppers_published_parameters_are_found(kit):
    hopper = get_chip("950", accumulation="hopper")
    fit = fit_probes(kit("bf16 hf32 fp8", hopper), chip="950")
    assert models(fit) == {
        "bf16": Window(16, 25, min_exponent=-133),
        "hf32": Window(8, 25, min_exponent=-133, operand_bits=10),
        "fp8": Window(32, 13, result_bits=13),  # fp8 products never reach the exponent floor
    }
    assert fit.to_dict()["kinds"]["bf16"]["nan_bits"] == ["0x7fffffff"]


def test_a_group_shorter_than_an_fp4_block_is_found(kit):
    fit = fit_probes(kit("mxfp4", get_chip("950", accumulation=Aligned(16))), chip="950")
    assert models(fit) == {"mxfp4": Aligned(16)}


@pytest.mark.parametrize(("name", "other"), [("Ascend910B3", "950"), ("Ascend950PR_9599", "910b")])
def test_the_runner_on_a_simulated_npu(kit, name, other):
    device, folder = get_chip(name), kit(None)
    SimulatedNpu(pytest.importorskip("torch"), device, name).record(folder)
    fit = fit_probes(folder)
    assert fit.passed
    assert models(fit) == {unit.kind: unit.accumulation for unit in device.units if "f" in unit.kind}
    differing = {role for each in fit.kinds.values() for role, count in each.differences.items() if count}
    assert differing == ({"long"} if device.name == "950" else set())  # its stock matmul splits that K
    assert fit.chip.cores == device.cores
    for parameter in ("hf32_fraction_bits", "matmul_hf32_rounding", "conv_hf32_rounding", "saturate"):
        assert fit.chip.claim(parameter).evidence == Evidence.RECORDED
        assert getattr(fit.chip, parameter) == getattr(device, parameter)
    assert fit.chip.claim("mmad_hf32_rounding") == device.claim("mmad_hf32_rounding")
    assert max(map(len, str(fit).splitlines())) <= 80
    if other == "950":
        assert fit_probes(folder, chip=other).chip.hf32_fraction_bits == 11
    else:
        with pytest.raises(CubeSimError, match="has no fp8"):
            fit_probes(folder, chip=other)


def test_the_real_runner_on_cpu_torch(kit):
    torch = pytest.importorskip("torch")
    folder = kit("fp16,fp32,hf32")
    command = [sys.executable, "-I", str(folder / "run.py"), "--device", "cpu"]
    subprocess.run(command, check=True, capture_output=True)
    with np.load(folder / "recording.npz") as recording:
        header = json.loads(recording["header"].tobytes())
        a, b, d = (
            torch.from_numpy(recording[f"fp16_normal.{part}"]).view(torch.half).reshape(64, -1) for part in "abd"
        )
    assert (header["version"], header["device"]["type"]) == (1, "cpu")
    assert header["device"]["versions"]["torch"] == torch.__version__
    assert header["skipped"]["hf32_wide"] == "a CPU has no HF32"
    torch.testing.assert_close(d.double(), a.double() @ b.double().T, rtol=2e-3, atol=1e-3)

    before = (folder / "recording.npz").read_bytes()
    again = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (again.returncode, again.stderr.count("\n"), "exists" in again.stderr) == (2, 1, True)
    assert (folder / "recording.npz").read_bytes() == before
    fit = fit_probes(folder)
    assert list(fit.kinds) == ["fp16", "fp32"]
    if fit.kinds["fp32"].fits:  # that depends on the CPU's BLAS
        x, y = torch.randn(64, 96), torch.randn(96, 64)
        assert torch.equal(cubesim.matmul(x, y, chip=fit.chip), x @ y)


def test_the_runner_stands_alone(kit):
    tree = ast.parse((kit("fp32") / "run.py").read_text(), feature_version=(3, 8))
    imported = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    imported |= {each.name for node in ast.walk(tree) if isinstance(node, ast.Import) for each in node.names}
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names == {"numpy"}


def interleaved(chip, kind, a, b):
    """Even positions first, then odd ones: outside every family."""
    order = np.r_[0 : a.shape[1] : 2, 1 : a.shape[1] : 2]
    return product(chip, kind, a[:, order], b[:, order])


def test_a_device_outside_the_family_fits_no_model(kit, capsys):
    folder = kit("fp32", "910b", multiply=interleaved)
    assert main(["probe", "fit", str(folder), "--chip", "910b"]) == 1
    assert "fp32: no model fits" in capsys.readouterr().out
    assert not (folder / "chip.json").exists()
    with pytest.raises(CubeSimError, match="no model fits"):
        fit_probes(folder, chip="910b").save(folder / "chip.json")


def flip_a_bit(path):
    bits = np.fromfile(path, np.uint32)
    bits[0] ^= 1
    bits.tofile(path)


@pytest.mark.parametrize("role", ["targeted", "normal", "wide", "cancelling", "carrying"])
def test_one_wrong_bit_rejects_that_kind_alone(kit, role):
    folder = kit("fp16,fp32", "910b")
    flip_a_bit(folder / "results" / f"fp32_{role}.bin")
    fit = fit_probes(folder, chip="910b")
    assert not fit
    assert (fit.chip.unit("fp16").evidence, fit.chip.unit("fp32").evidence) == (Evidence.RECORDED, Evidence.ASSUMED)
    assert "no model fits" in fit.chip.unit("fp32").note


@pytest.mark.parametrize(("role", "words"), [("extreme", "extreme values"), ("long", "long K")])
def test_other_differences_travel_with_the_chip(kit, role, words):
    folder = kit("fp32", "910b")
    flip_a_bit(folder / "results" / f"fp32_{role}.bin")
    fit = fit_probes(folder, chip="910b")
    assert (fit.passed, fit.kinds["fp32"].differences[role]) == (True, 1)
    assert words in fit.chip.unit("fp32").note


def test_hf32_that_was_never_switched_on_is_not_recorded(kit):
    fit = fit_probes(kit("hf32", replace(get_chip(), hf32_fraction_bits=23)), chip="910b")
    assert (fit.passed, fit.has_findings, fit.chip) == (False, False, get_chip())
    assert "HF32 was off" in str(fit)


def test_a_kernel_that_wrote_nothing_proves_nothing(kit):
    fit = fit_probes(kit("hf32", "910b", multiply=lambda *each: np.zeros_like(product(*each))), chip="910b")
    assert (fit.passed, fit.has_findings, fit.parameters) == (False, False, ())


def test_json_output(kit, capsys):
    folder = kit("fp32", "910b")
    assert main(["probe", "make", str(folder), "--kinds", "FP32", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["sets"] == manifest(folder)
    assert main(["probe", "fit", str(folder), "--chip", "950", "--json", "--output", str(folder / "mine")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["kinds"]["fp32"]["model"]["group"] == 4
    assert report["kinds"]["fp32"]["sets"]["wide"] == {"outputs": 4096, "differ": 0}
    assert get_chip(report["chip_file"]).unit("fp32").accumulation == Fused(4)


def test_refusals(kit, capsys, tmp_path):
    folder = kit("fp32")
    assert "fp16, bf16" in refusal(capsys, "make", tmp_path / "other", "--kinds", "int8")
    assert "other contents" in refusal(capsys, "make", folder, "--kinds", "fp16")
    assert [entry["kind"] for entry in manifest(folder)] == ["fp32"] * 9
    assert "No such file" in refusal(capsys, "fit", tmp_path / "missing")
    assert "run.py on the device first" in refusal(capsys, "fit", folder)

    run_kit(folder, get_chip())
    fit = ("fit", folder, "--chip", "910b")
    assert "--chip" in refusal(capsys, "fit", folder)
    assert "will not replace" in refusal(capsys, *fit, "--output", folder / "probes.json")
    assert "not a folder" in refusal(capsys, *fit, "--output", folder / "missing" / "chip.json")
    shutil.copy(FIXTURES / "simulated_recording_v1.npz", folder / "recording.npz")
    assert "both" in refusal(capsys, *fit)
    assert fit_probes(folder / "results", chip="910b").passed
    (folder / "recording.npz").unlink()
    wide = folder / "results" / "fp32_wide.bin"
    wide.write_bytes(wide.read_bytes()[:8192])
    assert "fp32_wide has 8192 bytes, but 64x64 float32 takes 16384" in refusal(capsys, *fit)
    wide.rename(wide.with_name("out.bin"))
    assert "out.bin is named after none" in refusal(capsys, *fit)
    wide.with_name("out.bin").unlink()
    assert "lacks the results of fp32_wide" in refusal(capsys, *fit)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "upgrade cubesim"),
        ({"format": "other"}, "not a cubesim-probe-recording"),
        ({"sets": 3}, "'sets' must be a list"),
        ({"sets": [{"name": "fp16_wide"}]}, "'m' is missing"),
        ({"device": {"name": "Ascend310P", "versions": {}}}, "--chip"),
        (None, "zip"),
    ],
)
def test_bad_recordings(tmp_path, capsys, change, words):
    stored, path = FIXTURES / "simulated_recording_v1.npz", tmp_path / "recording.npz"
    if change is None:
        path.write_bytes(stored.read_bytes()[:50_000])
    else:
        with np.load(stored) as arrays:
            header = json.dumps(json.loads(arrays["header"].tobytes()) | change)
            np.savez(path, **{**arrays, "header": np.frombuffer(header.encode(), np.uint8)})
    assert words in refusal(capsys, "fit", path)


def test_a_version_1_recording_still_fits():
    fit = fit_probes(FIXTURES / "simulated_recording_v1.npz")
    assert (fit.passed, models(fit)) == (True, STORED)
    assert (fit.chip.hf32_fraction_bits, fit.chip.matmul_hf32_rounding) == (11, "away")


def test_version_1_raw_results_still_fit(tmp_path):
    with zipfile.ZipFile(FIXTURES / "simulated_results_v1.zip") as archive:
        archive.extractall(tmp_path)
    fit = fit_probes(tmp_path, chip="950")
    assert (fit.passed, models(fit)) == (True, {"mxfp4": STORED["mxfp4"]})


def test_a_version_1_chip_file_still_opens():
    chip = get_chip(FIXTURES / "simulated_chip_v1.json")
    assert {kind: chip.unit(kind).accumulation for kind in STORED} == STORED
    assert (chip.arch, chip.hf32_fraction_bits, chip.unit("hf32").evidence) == (3510, 11, Evidence.RECORDED)
