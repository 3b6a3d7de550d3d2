import pytest

pytest.importorskip("torch")

import cubesim
from benchmarks.fault_study.jobs import RECIPES
from benchmarks.fault_study.runner import judge
from benchmarks.fault_study.trials import FAULTS, Setting


def test_every_fault_is_labelled_with_causes_that_exist():
    assert {cause for fault in FAULTS for cause in fault.causes} <= {cause.value for cause in cubesim.Cause}


def test_every_operator_has_a_job():
    ops = {Setting(name, recipe.dtypes[0], "normal", recipe.chips[0]).job.op for name, recipe in RECIPES.items()}
    public = [getattr(module, name) for module in (cubesim, cubesim.vector) for name in module.__all__]
    assert {op for op in public if isinstance(op, type(cubesim.matmul))} <= ops


@pytest.mark.parametrize(
    ("job", "name"),
    [("matmul", "k_tail_dropped"), ("conv2d", "padding_on_one_side"), ("rms_norm_small", "eps_hard_coded")],
)
def test_a_sample_passes_when_correct_and_is_explained_when_faulty(job, name):
    job = f"open_a/{job}"
    setting = Setting(job, "fp16", "normal", "910b")
    for source in ("tiling1", "torch"):
        assert not setting.beyond_rounding(setting.output(source))
        assert judge(setting, source, setting.output(source)).right
    fault = next(fault for fault in FAULTS if (fault.job, fault.name) == (job, name))
    assert setting.beyond_rounding(setting.output(name))
    assert judge(setting, name, setting.output(name), fault).right
