import dataclasses
import json

import pytest

from cubesim import Aligned, CubeSimError, Evidence, Fused, Window, get_chip
from cubesim.cli import main
from cubesim.hardware.lookup import soc_name


@pytest.mark.parametrize(
    ("name", "family", "cores"),
    [
        *(("910b", "910b", 24), ("910B", "910b", 24), (2201, "910b", 24), ("Ascend910_9391", "910b", 24)),
        *(("Atlas A2", "910b", 24), ("a3", "910b", 24)),
        *(("Ascend910B3", "910b", 20), ("Ascend950PR", "950", 32), (3510, "950", 32), (950, "950", 32)),
        *(("A5", "950", 32), ("910C", "910b", 24), ("Ascend910_9363", "910b", 20), ("Ascend910ProB", "910", 30)),
        *(("Ascend950PR_9579", "950", 28), ("Ascend950PR_957bx", "950", 28), ("Ascend950DT_9581x", "950", 32)),
        *(("Ascend950DT_95A1", "950", 36), ("950pr_9599", "950", 36), ("Ascend950DT_950y", "950", 8)),
        ("Ascend950PR_950z", "950", 4),
    ],
)
def test_names(name, family, cores):
    assert (get_chip(name).name, get_chip(name).cores) == (family, cores)


@pytest.mark.parametrize(
    ("name", "reported"),
    [
        *(("910b", "Ascend910B1"), ("910b4", "Ascend910B4"), ("A3", "Ascend910_9391"), (3510, "Ascend950PR_9589")),
        *(("950dt_95a1", "Ascend950DT_95A1"), (get_chip("Ascend910B4"), "Ascend910B3"), ("910", "Ascend910A")),
    ],
)
def test_the_name_that_a_device_reports(name, reported):
    assert soc_name(name) == reported and get_chip(reported) == get_chip(name)


def test_adders_that_a_device_ruled_out_are_no_rivals():
    assert (get_chip().unit("fp16").evidence, get_chip().unit("fp16").rivals) == (Evidence.RECORDED, ())
    open_kinds = [("910b", "bf16"), ("910b", "hf32"), ("950", "fp16"), ("950", "bf16")]
    for chip, kind in open_kinds:
        rivals = get_chip(chip).unit(kind).rivals
        assert rivals and not any(isinstance(rival, Aligned) for rival in rivals)


def test_a_stock_kernels_field_needs_its_evidence():
    assert get_chip("950").matmul.claim("tiling").evidence == Evidence.SOURCE
    with pytest.raises(TypeError, match="tiling"):
        dataclasses.replace(get_chip().matmul, support=get_chip().matmul.support[1:])


def test_records_are_frozen_and_overrides_lose_their_evidence():
    chip = get_chip("910b")
    with pytest.raises(dataclasses.FrozenInstanceError):
        chip.cores = 1
    assert chip.unit("fp32").evidence == Evidence.FITTED
    changed = get_chip(chip, accumulation=Aligned(), hf32_rounding="truncate")
    assert changed.unit("fp32").accumulation == Aligned(4)
    assert changed.unit("fp32").evidence == changed.claim("matmul_hf32_rounding").evidence == Evidence.ASSUMED
    assert changed.unit("int8") == chip.unit("int8")


@pytest.mark.parametrize(
    "bad",
    [
        lambda: get_chip("310p"),
        lambda: get_chip("Ascend950PR_9561"),  # no count is known for it
        lambda: get_chip(cores=0),
        lambda: get_chip(hf32_rounding="floor"),
        lambda: get_chip(accumulation="volta"),
        lambda: get_chip(accumulation={"int8": "fma"}),
        lambda: Fused(0),
        lambda: Window(16, 60),
    ],
)
def test_refusals(bad):
    with pytest.raises(CubeSimError):
        bad()


def test_the_chips_command(capsys):
    assert main(["chips", "--chip", "950", "--json"]) == 0
    (chip,) = json.loads(capsys.readouterr().out)
    evidence = {parameter["subject"]: parameter["evidence"] for parameter in chip["parameters"]}
    assert (chip["arch"], evidence["mxfp8 accumulation"], evidence["fp16 accumulation"]) == (3510, "fitted", "assumed")
    assert main(["chips", "--chip", "nope"]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
