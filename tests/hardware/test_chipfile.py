"""Chip files."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import cubesim
from cubesim import CubeSimError, Evidence, Fused, get_chip
from cubesim.cli import main
from cubesim.hardware.chipfile import describe_model, save_chip
from tests.probe.device import draw_device

HEAD = {"format": "cubesim-chip", "version": 1, "arch": 2201}
CHIPS = [
    *map(get_chip, ("910b", "950", "910", "Ascend910B3")),
    get_chip("950", accumulation="hopper", saturate=True),
    *(draw_device(seed)[1] for seed in range(24)),
]


def write(path, **entries):
    path.write_text(json.dumps(HEAD | entries))
    return path


@pytest.mark.parametrize("chip", CHIPS)
def test_a_saved_chip_comes_back_equal(tmp_path, chip):
    save_chip(tmp_path / "chip", chip)
    assert get_chip(tmp_path / "chip") == get_chip(str(tmp_path / "chip")) == chip


def test_a_file_of_release_0_1_0_keeps_its_values_and_evidence():
    path = Path(__file__).with_name("chip_0.1.0.json")
    stored, chip = json.loads(path.read_text()), get_chip(path)
    claims = {claim.subject: claim for claim in chip.claims()}
    for name, entry in stored["parameters"].items():
        assert (getattr(chip, name), claims[name].evidence, claims[name].note) == tuple(entry.values())
    for kind, entry in stored["units"].items():
        unit = chip.unit(kind)
        assert {**describe_model(unit.accumulation), "evidence": unit.evidence, "note": unit.note} == entry
    assert (chip.cores, chip.matmul, chip.vector) == (20, get_chip().matmul, get_chip().vector)


def test_what_a_file_leaves_out_is_built_in(tmp_path):
    chip = get_chip(write(tmp_path / "c.json", units={"fp16": {"model": "fused", "rounding": "floor"}}), cores=3)
    assert (chip.unit("fp16").accumulation, chip.unit("fp16").evidence) == (Fused(16, "floor"), Evidence.ASSUMED)
    assert (chip.unit("bf16"), chip.hf32_fraction_bits, chip.cores) == (get_chip().unit("bf16"), 11, 3)


@pytest.mark.parametrize("earlier", ["fma", "exact", "hopper", Fused(64)])
def test_a_model_without_a_group_ignores_earlier_overrides(earlier):
    chip = get_chip(get_chip(accumulation=earlier), accumulation="fused")
    assert [chip.unit(kind).accumulation.group for kind in ("fp16", "fp32", "hf32")] == [16, 4, 8]


def test_a_model_without_a_group_takes_the_recorded_one(tmp_path):
    path = write(tmp_path / "c.json", units={"fp16": {"model": "aligned", "group": 32, "evidence": "recorded"}})
    assert get_chip(path, accumulation="fused").unit("fp16").accumulation == Fused(32)


def test_a_switch_is_not_any_truthy_value():
    assert get_chip(saturate=np.True_).saturate is get_chip(saturate=1).saturate is True
    with pytest.raises(CubeSimError, match="saturate must be true or false"):
        get_chip(saturate="false")


def test_a_rewritten_file_is_never_stale(tmp_path):
    path, x = tmp_path / "chip.json", np.full((2, 2), 1 + 2.0**-11, np.float32)
    for bits, expected in ((11, 1 + 2.0**-11), (10, 1), (11, 1 + 2.0**-11)):
        write(path, parameters={"hf32_fraction_bits": {"value": bits}})
        os.utime(path, (0, 0))  # same size, inode and time
        assert cubesim.mmad(x, np.eye(2, dtype=np.float32), chip=str(path), hf32=True)[0, 0] == expected
    path.unlink()
    with pytest.raises(CubeSimError, match="cannot read the chip file"):
        get_chip(str(path))


def test_a_name_comes_before_a_file_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "950")
    assert (get_chip("950").arch, get_chip("./950").arch, get_chip(tmp_path / "950").arch) == (3510, 2201, 2201)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    path = tmp_path / "chip.json"
    save_chip(path, get_chip("950"))
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert get_chip(path) == get_chip("950")


def test_the_command_line_takes_a_chip_file(tmp_path, capsys):
    path = write(tmp_path / "c.json", units={"fp16": {"model": "aligned", "evidence": "recorded", "note": "[/b] lab"}})
    assert main(["chips", "--chip", str(path)]) == 0
    assert "[/b] lab" in capsys.readouterr().out
    assert main(["predict", "matmul", "8x64:fp16", "64x8:fp16", "--cube-math-type", "0", "--chip", str(path)]) == 0
    assert "aligned(group=16)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"version": 2}, "upgrade cubesim"),
        ({"version": "1"}, "positive integer"),
        ({"format": "other"}, "not a cubesim-chip"),
        ({"arch": 90}, "arch must be"),
        ({"unit": {}}, "unknown key 'unit'"),
        ({"parameters": []}, "must be an object"),
        ({"parameters": {"name": {"value": "x"}}}, "no parameter 'name'"),
        ({"parameters": {"cores": 20}}, "must be an object"),
        ({"parameters": {"cores": {"value": 0}}}, "at least 1"),
        ({"parameters": {"saturate": {"value": "false"}}}, "true or false"),
        ({"parameters": {"saturate": {"value": True, "evidence": []}}}, "evidence for saturate"),
        ({"parameters": {"hf32_fraction_bits": {"value": 24}}}, "at most 23"),
        ({"parameters": {"conv_hf32_rounding": {"value": "floor"}}}, "even, away or truncate"),
        ({"units": {"fp8": {"model": "fused"}}}, "unknown key 'fp8'"),
        ({"units": {"fp16": {"model": "tree"}}}, "fused, two_step"),
        ({"units": {"fp16": {"model": "fused", "align": "even"}}}, "unknown key 'align'"),
        ({"units": {"fp16": {"model": "fused", "group": 1.5}}}, "fp16: group must be an integer"),
        ({"units": {"fp16": {"model": "fused", "flush_inputs": "no"}}}, "true or false"),
        ({"units": {"fp16": {"model": "window", "accumulator": [1]}}}, "accumulator"),
        ({"units": {"int8": {"model": "aligned"}}}, "exact"),
        ({"arch": 3510, "units": {"mxfp8": {"model": "window"}}}, "do not cover"),
    ],
)
def test_bad_entries(tmp_path, entries, words):
    with pytest.raises(CubeSimError, match=f"chip file .*c.json: .*{words}"):
        get_chip(write(tmp_path / "c.json", **entries))


@pytest.mark.parametrize(
    ("data", "words"),
    [(b"", "not JSON"), (b"\xff\x00\x93", "not JSON"), (b"[" * 100_000, "not JSON"), (b" " * (1 << 20), "larger")],
    ids=["empty", "binary", "nested", "huge"],
)
def test_other_files(tmp_path, data, words):
    (tmp_path / "c").write_bytes(data)
    with pytest.raises(CubeSimError, match=words):
        get_chip(tmp_path / "c")
